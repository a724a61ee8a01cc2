"""The user's cache folder, and the memory-mapped files in it that hold decoded images.

An entry is one file: the rows, then a record for each row. It is replaced whole, so a reader sees the old entry or the
new one, and a process that has mapped the old one keeps it.
"""

import fcntl
import hashlib
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, repeat, takewhile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from minidnn.data.parts import Shape
from minidnn.errors import InputError
from minidnn.util.files import StrPath, atomic_file
from minidnn.util.interrupts import Interrupts

MAX_BYTES = 20 << 30
MAX_IDLE_SECONDS = 30 * 24 * 3600
IN_USE_SECONDS = 3600  # An entry touched this recently is another split of this data set, or is still being written.
STAMP_BYTES = 16
_NO_STAMP = bytes(STAMP_BYTES)
# The stamp says what the row was made from, and `origin` is a hash of that. `seal` is `origin` xor the row's own hash.
_RECORD = np.dtype([("stamp", f"V{STAMP_BYTES}"), ("origin", "<u8"), ("seal", "<u8")])
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.rows|\.[0-9a-f]{32}\.rows\.[0-9a-f]{8}\.partial")

Row = tuple[NDArray[Any], int]  # With the hash of what it was made from.
MakeRows = Callable[[list[int]], Iterator[Row | None]]


@dataclass(frozen=True, eq=False)
class Entry:
    rows: NDArray[Any]
    identities: NDArray[np.uint64]  # For each row, its own hash and that of what it was made from.
    made: NDArray[np.bool_]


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


def check_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(0, f"they need {needed / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free")


def cached_rows(key: bytes, stamps: Sequence[bytes], shape: Shape, dtype: np.dtype[Any], make: MakeRows) -> Entry:
    """A read-only map of a row for each stamp.

    `make` is asked for those that the entry `key` lacks, or holds damaged. For one that it cannot make it yields None:
    that row is zeros, and is asked for again next time. Ctrl-C keeps the rows made so far.
    """
    folder = cache_folder() / "decoded"
    path = folder / f"{key.hex()}.rows"
    row_bytes = math.prod(shape) * dtype.itemsize
    interrupts = Interrupts()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # The pictures may be private.
        with locked(path.with_suffix(".lock")), ExitStack() as stack:
            path.touch()
            old = stack.enter_context(path.open("rb"))
            records = _sound_records(old, row_bytes)
            places = _places(stamps, records)
            missing = [index for index, place in enumerate(places) if place is None]
            made = takewhile(lambda _: not interrupts.pending, make(missing) if missing else ())
            in_order = len(records) == len(stamps) and all(place in (None, i) for i, place in enumerate(places))
            news = _unless_all_fail(made) if in_order else made
            if news is not None:
                _make_room(folder, len(stamps) * (row_bytes + _RECORD.itemsize))
                new = stack.enter_context(atomic_file(path))
                with interrupts.deferred(), interrupts.impatient(True):
                    records = _write(new, stamps, row_bytes, news, old, records, places)
            else:
                records[missing] = np.zeros(1, _RECORD)
            # Mapped from the open file, so it is these rows whatever another process does to the name.
            rows = np.memmap(old if news is None else new, dtype, "r", shape=(len(stamps), *shape))
    except OSError as error:
        raise InputError(
            f"cannot keep decoded images in {folder}: {error.strerror}; set MINIDNN_CACHE to a folder that has room"
        ) from None
    if interrupts.pending:
        raise KeyboardInterrupt
    identities = np.stack([records["seal"] ^ records["origin"], records["origin"]], axis=1)
    return Entry(rows, identities, records["stamp"] != np.void(_NO_STAMP))


def _sound_records(file: IO[bytes], row_bytes: int) -> NDArray[np.void]:
    """The entry's records, blank where the row does not match. Rows are read, not mapped, to keep memory small."""
    count, rest = divmod(os.fstat(file.fileno()).st_size, row_bytes + _RECORD.itemsize)
    if rest:
        return np.zeros(0, _RECORD)
    hashes = np.fromiter((xxh3_64_intdigest(file.read(row_bytes)) for _ in range(count)), np.uint64, count)
    records = np.frombuffer(file.read(), _RECORD).copy()
    records[records["seal"] ^ records["origin"] != hashes] = np.zeros(1, _RECORD)
    return records


def _places(stamps: Sequence[bytes], records: NDArray[np.void]) -> list[int | None]:
    """Where the entry has each stamp's row."""
    known = records["stamp"].tolist()
    places = {each: place for place, each in enumerate(known) if each != _NO_STAMP}
    # A file that is listed twice has two rows, and each keeps its place.
    return [
        index if each in places and known[index : index + 1] == [each] else places.get(each)
        for index, each in enumerate(stamps)
    ]


def _unless_all_fail(made: Iterator[Row | None]) -> Iterator[Row | None] | None:
    """The same rows, or None if there is none: a few files that stay bad must not cost a new entry at every load."""
    for failures, row in enumerate(made):
        if row is not None:
            return chain(repeat(None, failures), [row], made)
    return None


def _write(
    file: IO[bytes],
    stamps: Sequence[bytes],
    row_bytes: int,
    made: Iterator[Row | None],
    old: IO[bytes],
    old_records: NDArray[np.void],
    places: list[int | None],
) -> NDArray[np.void]:
    """Writes, and doesn't store through a map, where a full disk would be a signal instead of an error."""
    records = np.zeros(len(stamps), _RECORD)
    for index, place in enumerate(places):
        if place is not None:
            file.write(os.pread(old.fileno(), row_bytes, place * row_bytes))
            records[index] = old_records[place]
        elif (row := next(made, None)) is not None:
            content, origin = row[0].tobytes(), row[1]
            file.write(content)
            records[index] = (stamps[index], origin, origin ^ xxh3_64_intdigest(content))
        else:
            file.seek(row_bytes, os.SEEK_CUR)
    file.write(records.tobytes())
    file.flush()
    return records


def _make_room(folder: Path, needed: int) -> None:
    """Removes what killed processes left, what has long been unused, and the oldest entries beyond the budget."""
    files = []
    for path in folder.iterdir():
        if _OWN_FILE.fullmatch(path.name):
            with suppress(FileNotFoundError):  # Another process is tidying too.
                status = path.stat()
                files.append((time.time() - status.st_mtime, status.st_size, path))
    total = needed
    for idle, size, path in sorted(files):
        total += size
        if idle >= IN_USE_SECONDS and (path.suffix == ".partial" or idle > MAX_IDLE_SECONDS or total > MAX_BYTES):
            path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)
    check_room(folder, needed)
