"""The user's cache folder, and the memory-mapped files in it that hold decoded images.

An entry is one file: the rows, then a stamp for each row that says what it was made from. It is replaced whole, so a
reader sees the old entry or the new one, and a process that has mapped the old one keeps it.
"""

import fcntl
import hashlib
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data.parts import Shape
from minidnn.errors import InputError
from minidnn.training.interrupts import Interrupts
from minidnn.util.files import StrPath, atomic_file

MAX_BYTES = 20 << 30
MAX_IDLE_SECONDS = 30 * 24 * 3600
IN_USE_SECONDS = 3600  # An entry touched this recently is another split of this data set, or is still being written.
STAMP_BYTES = 16
_NO_STAMP = bytes(STAMP_BYTES)

MakeRows = Callable[[list[int]], Iterator[NDArray[Any] | None]]


def cache_folder() -> Path:
    if folder := os.environ.get("MINIDNN_CACHE"):
        return Path(folder).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("minidnn")


def stamp(*facts: object) -> bytes:
    return hashlib.blake2b(ascii(facts).encode(), digest_size=STAMP_BYTES).digest()


def file_stamp(path: StrPath) -> bytes:
    """Changes when the file does. Tools put back modification times, but none can put back the change time."""
    try:
        status = os.stat(path)  # noqa: PTH116  A Path for each of a million files would double the time.
    except OSError:
        return _NO_STAMP
    return stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, os.path.basename(path))  # noqa: PTH119


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lets one process do the work while others wait for its result. Where locks are missing, each does it."""
    with path.open("a") as file:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached_rows(
    key: bytes, stamps: Sequence[bytes], shape: Shape, dtype: np.dtype[Any], make: MakeRows
) -> NDArray[Any]:
    """A read-only map of a row for each stamp.

    `make` is asked for those that the entry `key` lacks. For one that it cannot make it yields None: that row is
    zeros, and is asked for again next time. Ctrl-C keeps the rows made so far.
    """
    folder = cache_folder() / "decoded"
    path = folder / f"{key.hex()}.rows"
    row_bytes = math.prod(shape) * dtype.itemsize
    interrupts = Interrupts()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # The pictures may be private.
        with locked(path.with_suffix(".lock")), ExitStack() as stack:
            path.touch()
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            known = _stamps_in(file, row_bytes)
            if known != list(stamps) or _NO_STAMP in known:
                _make_room(folder, len(stamps) * (row_bytes + STAMP_BYTES))
                old, file = file, stack.enter_context(atomic_file(path))
                with interrupts.deferred(), interrupts.impatient(True):
                    _write(file, stamps, row_bytes, _until(interrupts, make), old, known)
            # Mapped from the open file, so it is these rows whatever another process does to the name.
            rows = np.memmap(file, dtype, "r", shape=(len(stamps), *shape))
    except OSError as error:
        raise InputError(
            f"cannot keep decoded images in {folder}: {error.strerror}; set MINIDNN_CACHE to a folder that has room"
        ) from None
    if interrupts.pending:
        raise KeyboardInterrupt
    return rows


def _until(interrupts: Interrupts, make: MakeRows) -> MakeRows:
    return lambda missing: takewhile(lambda _: not interrupts.pending, make(missing))


def _stamps_in(file: IO[bytes], row_bytes: int) -> list[bytes]:
    rows, rest = divmod(os.fstat(file.fileno()).st_size, row_bytes + STAMP_BYTES)
    file.seek(rows * row_bytes)
    return [] if rest else [file.read(STAMP_BYTES) for _ in range(rows)]


def _write(
    file: IO[bytes], stamps: Sequence[bytes], row_bytes: int, make: MakeRows, old: IO[bytes], known: list[bytes]
) -> None:
    """Writes, and doesn't store through a map, where a full disk would be a signal instead of an error."""
    places = {each: place for place, each in enumerate(known) if each != _NO_STAMP}
    made = make([index for index, each in enumerate(stamps) if each not in places])
    written = list(stamps)
    for index, each in enumerate(stamps):
        if each in places:
            file.write(os.pread(old.fileno(), row_bytes, places[each] * row_bytes))
        elif (row := next(made, None)) is not None:
            file.write(row.tobytes())
        else:
            file.seek(row_bytes, os.SEEK_CUR)
            written[index] = _NO_STAMP
    file.writelines(written)
    file.flush()


def _make_room(folder: Path, needed: int) -> None:
    """Removes what killed processes left, what has long been unused, and the oldest entries beyond the budget."""
    files = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # Another process is tidying too.
            status = path.stat()
            files.append((time.time() - status.st_mtime, status.st_size, path))
    total = needed
    for idle, size, path in sorted(files):
        total += size
        if path.suffix == ".lock" or idle < IN_USE_SECONDS:
            continue
        if path.suffix == ".partial" or idle > MAX_IDLE_SECONDS or total > MAX_BYTES:
            path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(0, f"they need {needed / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free")
