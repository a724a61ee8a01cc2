"""Writing a file so that a crash or a full disk leaves the old one whole."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

type StrPath = str | os.PathLike[str]


@contextmanager
def atomic_file(path: StrPath) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` once the block has ended well. A symbolic link is written through."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # Renaming would replace a device or a pipe.
        raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a regular file", os.fspath(path))
    partial = target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("x+b") as file:
            with suppress(OSError):  # There may be no old file, and some file systems have no modes.
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, os.fspath(partial)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()
    # The rename is only safe from a power cut once the folder is on disk too. Some network shares refuse that.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_atomically(path: StrPath, data: bytes) -> None:
    with atomic_file(path) as file:
        file.write(data)
