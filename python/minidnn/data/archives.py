"""Zip and tar archives, unpacked once into the cache. Only plain files are made, and only there."""

import lzma
import os
import posixpath
import re
import shutil
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from minidnn.data import cache
from minidnn.data.binary import reading
from minidnn.data.parts import listed
from minidnn.data.tree import MAX_DEPTH
from minidnn.errors import InputError
from minidnn.util.progress import progress_bar

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
ALWAYS_ALLOWED_BYTES = 1 << 30
MAX_GROWTH = 100  # Beyond that, an archive may unpack to this many times its own size.
_LEAST_BYTES = 4096  # What a file or a folder takes on a disk, however empty.
_CHUNK_BYTES = 1 << 20
# RuntimeError is for passwords and for unknown compression.
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, lzma.LZMAError, zlib.error, RuntimeError, ValueError)


class Unpacker:
    """Writes the files that come out of `archive` into `folder`, within the limit."""

    def __init__(self, archive: Path, folder: Path, show: Callable[[int, int], None]) -> None:
        self.archive, self.show = archive, show
        self._folder, self._made = folder, {""}
        self._limit = max(ALWAYS_ALLOWED_BYTES, MAX_GROWTH * archive.stat().st_size)
        self._free = shutil.disk_usage(folder).free
        self._total = 0

    def reserve(self, size: int) -> None:
        """Counts a file before any of it is written."""
        self._total += max(size, _LEAST_BYTES)
        if self._total > self._limit:
            raise InputError(
                f"{self.archive}: it unpacks to more than the limit of {ALWAYS_ALLOWED_BYTES >> 30} GiB and "
                f"{MAX_GROWTH} times its own size; if you trust it, unpack it yourself and give the folder"
            )
        if self._total > self._free:
            raise InputError(
                f"{self.archive}: it unpacks to more than the {self._free / 1e6:,.0f} MB that are free in "
                f"{cache.cache_folder()}; set MINIDNN_CACHE to a folder that has room"
            )

    def place(self, name: str) -> Path:
        """Where a file of this name goes. Its folders are made."""
        pieces = [piece for piece in name.replace("\\", "/").split("/") if piece not in ("", ".")]
        if ".." in pieces or not 0 < len(pieces) <= MAX_DEPTH:
            raise InputError(f"{self.archive}: {listed([name])} leads out of the archive or too deep; pack it again")
        for depth in range(1, len(pieces)):
            if (parent := "/".join(pieces[:depth])) not in self._made:
                self.reserve(0)
                (self._folder / parent).mkdir(exist_ok=True)
                self._made.add(parent)
        return self._folder / "/".join(pieces)

    def write(self, name: str, content: IO[bytes]) -> None:
        with self.place(name).open("wb") as file:
            shutil.copyfileobj(content, file, _CHUNK_BYTES)


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def unpacked_archive(archive: Path, progress: bool) -> Path:
    return unpacked(archive, _unzip if archive.suffix.lower() == ".zip" else _untar, progress)


def unpacked(archive: Path, unpack: Callable[[Unpacker], None], progress: bool, variant: str = "") -> Path:
    """The folder in the cache that `unpack` has filled. It does so again if either side has changed since."""
    entries = cache.cache_folder() / "unpacked"
    entry = entries / cache.stamp(str(archive.resolve()), variant).hex()
    folder, seal = entry / archive.name, entry / ".seal"
    packed = cache.file_stamp(archive)
    try:
        entries.mkdir(0o700, parents=True, exist_ok=True)  # The pictures may be private.
        with cache.locked(entry.with_suffix(".lock")):
            if not (seal.is_file() and seal.read_bytes() == _seal(packed, folder)):
                shutil.rmtree(entry, ignore_errors=True)
                _remove_unused(entries)
                folder.mkdir(parents=True)
                try:
                    with reading(archive, *_DAMAGE), progress_bar(f"Unpacking {archive.name}", progress) as show:
                        unpack(Unpacker(archive, folder, show))
                except BaseException:
                    shutil.rmtree(entry, ignore_errors=True)
                    raise
                seal.write_bytes(_seal(packed, folder))
            os.utime(entry)
    except OSError as error:
        raise InputError(
            f"cannot unpack {archive} in {entries}: {error.strerror}; set MINIDNN_CACHE to a folder that has room"
        ) from None
    return folder


def _seal(packed: bytes, folder: Path) -> bytes:
    stamps = [cache.file_stamp(f"{parent}/{name}") for parent, _, names in os.walk(folder) for name in names]
    return cache.stamp(packed, b"".join(sorted(stamps)).hex())


def _remove_unused(entries: Path) -> None:
    for entry in entries.iterdir():
        with suppress(OSError):  # Another process is tidying too.
            if (
                re.fullmatch("[0-9a-f]{32}", entry.name)
                and time.time() - entry.stat().st_mtime > cache.MAX_IDLE_SECONDS
            ):
                entry.with_suffix(".lock").unlink()  # A folder that has no lock is not ours.
                shutil.rmtree(entry)


def _unzip(unpacker: Unpacker) -> None:
    with zipfile.ZipFile(unpacker.archive) as archive:
        members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
        for member in members:
            # Only of these does zipfile never unpack more than the stated size, even into memory.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f"{unpacker.archive}: it is not compressed in zip's usual way; unpack it yourself")
            unpacker.reserve(member.file_size)
        for done, member in enumerate(members, 1):
            with archive.open(member) as content:
                unpacker.write(_zip_name(member), content)
            unpacker.show(done, len(members))


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without the flag that says so, and zipfile then takes them for code page 437."""
    if not member.flag_bits & 0x800:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def _untar(unpacker: Unpacker) -> None:
    links, size = [], unpacker.archive.stat().st_size
    with unpacker.archive.open("rb") as file:
        try:
            archive = tarfile.open(fileobj=file)  # noqa: SIM115
        except tarfile.ReadError:
            raise InputError(f"{unpacker.archive}: damaged, or not a tar archive; download or copy it again") from None
        with archive:
            for member in archive:
                unpacker.reserve(member.size)
                if member.isfile() and (content := archive.extractfile(member)):
                    unpacker.write(member.name, content)
                elif member.islnk() or member.issym():
                    links.append(member)
                unpacker.show(file.tell(), size)
            # tarfile stops in silence at a header that is cut or damaged. A whole archive ends in zeros, and reading
            # them has the decompressor check its sum.
            assert archive.fileobj is not None
            rest = archive.fileobj.read(16 * _CHUNK_BYTES)
            if not rest or rest.strip(b"\0"):
                raise EOFError
    for link in links:
        _link(unpacker, link)


def _link(unpacker: Unpacker, link: tarfile.TarInfo) -> None:
    """Makes a link to one of the archive's own files a second name of that file."""
    start = posixpath.dirname(link.name) if link.issym() else ""
    target = posixpath.normpath(posixpath.join(start, link.linkname))
    if target.startswith(("/", "../")) or not unpacker.place(target).is_file():
        raise InputError(
            f"{unpacker.archive}: {listed([link.name])} is a link to something that is not a file in the archive; "
            "pack it again with tar --dereference"
        )
    os.link(unpacker.place(target), unpacker.place(link.name))
