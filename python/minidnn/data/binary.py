"""Folders of IDX (MNIST's format), STL-10 or CIFAR-10 files."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from minidnn.data.parts import SPLIT_WORDS, Arrays, Part, Shape, natural_key
from minidnn.errors import InputError

MAX_UNPACKED_BYTES = 8 << 30  # Of one compressed array, which cannot be memory-mapped.
_CHUNK_BYTES = 1 << 20

_SPLIT = "|".join(SPLIT_WORDS)
_IDX_NAME = re.compile(rf"(?:.*-)?({_SPLIT})-(images|labels)-idx\d-ubyte")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_STL_NAME = re.compile(rf"({_SPLIT})-(x|y)-bin")
_STL_IMAGE = (3, 96, 96)
_CIFAR_NAME = re.compile(r"data-batch-\d+-bin|test-batch-bin")
_CIFAR_IMAGE = (3, 32, 32)


def plain_name(name: str) -> str:
    """One spelling for the names that mirrors and unpacking tools give to the same file."""
    return re.sub("[._]", "-", name.lower().removesuffix(".gz"))


def read_binary_folder(folder: Path) -> dict[str, Part]:
    """The splits that the files in `folder` hold; none, if it has no files of these formats."""
    with reading(folder):
        paths = [path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir()]
    # Of a file that is there both packed and unpacked, the unpacked one comes last and wins.
    files = {plain_name(path.name): path for path in sorted(paths, key=lambda path: (path.suffix != ".gz", path))}
    return _idx_parts(files) or _stl_parts(files) or _cifar_parts(files)


@contextmanager
def reading(where: object, *damage: type[Exception]) -> Iterator[None]:
    """Reports the failures of reading and unpacking as faults of the file."""
    failures: tuple[type[Exception], ...] = (OSError, zlib.error, *damage)
    try:
        yield
    except InputError:
        raise
    except EOFError:
        raise InputError(f"{where}: the file is cut short; download or copy it again") from None
    except failures as error:
        raise InputError(f"{where}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def read_array(stream: IO[bytes], shape: Shape, dtype: np.dtype[Any], where: object) -> NDArray[Any]:
    """The rest of `stream`. Memory grows with what it really holds, not with what its header promised."""
    promised = math.prod(shape) * dtype.itemsize
    if promised > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{where}: its header promises {promised:,} bytes, above the limit of {MAX_UNPACKED_BYTES >> 30} GiB for "
            "compressed data; if it really holds that much, store it uncompressed"
        )
    data = bytearray()
    while len(data) <= promised and (chunk := stream.read(_CHUNK_BYTES)):
        data += chunk
    check_size(shape, dtype, len(data), where)
    return np.frombuffer(data, dtype).reshape(shape)


def check_size(shape: Shape, dtype: np.dtype[Any], held: int, where: object) -> None:
    promised = math.prod(shape) * dtype.itemsize
    if held != promised:
        found = f"only {held:,}" if held < promised else "more"
        raise InputError(f"{where}: its header promises {promised:,} bytes, but it holds {found}; get the file again")
    if not promised or not shape:
        raise InputError(f"{where}: it holds no samples (its shape is {shape})")


def read_idx(path: Path) -> NDArray[Any]:
    with reading(path), _open(path) as file:
        # By content, since browsers unpack a download and leave its name.
        packed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        stream = cast("IO[bytes]", gzip.GzipFile(fileobj=file)) if packed else file
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not 1 <= magic[3] <= 4:
            raise InputError(f"{path}: not an IDX file: it starts with {magic!r}")
        sides = stream.read(4 * magic[3])
        if len(sides) < 4 * magic[3]:
            raise EOFError
        shape, dtype = struct.unpack(f">{magic[3]}I", sides), np.dtype(_IDX_TYPES[magic[2]])
        if packed:
            return read_array(stream, shape, dtype, path)
        check_size(shape, dtype, path.stat().st_size - file.tell(), path)
        return np.memmap(file, dtype, "r", file.tell(), shape)


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    if not path.is_file():
        raise InputError(f"{path}: not a regular file, or a link to nothing")
    with path.open("rb") as file:
        start = file.read(256)
        if not start:
            raise InputError(f"{path}: the file is empty; download or copy it again")
        if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", start, re.IGNORECASE):
            raise InputError(f"{path}: this is a web page, probably a server's error, not data; download it again")
        file.seek(0)
        yield file


def _records(path: Path, size: int) -> NDArray[np.uint8]:
    """A file with no header, as rows of `size` bytes."""
    with reading(path), _open(path) as file:
        count, rest = divmod(path.stat().st_size, size)
        if rest or path.suffix == ".gz":
            raise InputError(f"{path}: not a whole number of {size:,}-byte records; it is cut short or still packed")
        return np.memmap(file, np.uint8, "r", shape=(count, size))


def _pairs(files: dict[str, Path], pattern: re.Pattern[str]) -> Iterator[tuple[str, Path, Path]]:
    """Each split with its file of images and its file of labels."""
    found: dict[tuple[str, bool], Path] = {}
    for name, path in files.items():
        if match := pattern.fullmatch(name):
            other = found.setdefault((SPLIT_WORDS[match[1]], match[2] in ("labels", "y")), path)
            if other != path:
                raise InputError(f"{other} and {path} are for the same split; give each data set its own folder")
    for (split, is_labels), path in found.items():
        if (split, not is_labels) not in found:
            raise InputError(f"{path}: the file of its {'images' if is_labels else 'labels'} is missing")
        if is_labels:
            yield split, found[split, False], path


def _idx_parts(files: dict[str, Path]) -> dict[str, Part]:
    parts = {}
    for split, images, labels in _pairs(files, _IDX_NAME):
        transposed = plain_name(images.name).startswith("emnist-")
        samples = Arrays((images,), partial(read_idx, images), transposed)
        parts[split] = Part(str(labels), np.array(read_idx(labels)), samples)
    return parts


def _stl_parts(files: dict[str, Path]) -> dict[str, Part]:
    def read(path: Path) -> NDArray[np.uint8]:
        # Stored as [image][channel][column][row].
        return _records(path, math.prod(_STL_IMAGE)).reshape(-1, *_STL_IMAGE).transpose(0, 3, 2, 1)

    return {
        split: Part(
            str(labels),
            np.array(_records(labels, 1)[:, 0]),
            Arrays((images,), partial(read, images)),
            _class_names(files.get("class-names-txt"), first=1),
        )
        for split, images, labels in _pairs(files, _STL_NAME)
    }


def _cifar_parts(files: dict[str, Path]) -> dict[str, Part]:
    def part(paths: tuple[Path, ...]) -> Part:
        # A record is a label, then the red, green and blue planes.
        batches = [_records(path, 1 + math.prod(_CIFAR_IMAGE)) for path in paths]
        images = [batch[:, 1:].reshape(-1, *_CIFAR_IMAGE).transpose(0, 2, 3, 1) for batch in batches]
        labels = np.concatenate([batch[:, 0] for batch in batches])
        samples = Arrays(paths, lambda: np.ascontiguousarray(np.concatenate(images)))
        return Part(str(paths[0]), labels, samples, _class_names(files.get("batches-meta-txt"), first=0))

    splits: dict[str, list[Path]] = {}
    for name in sorted(filter(_CIFAR_NAME.fullmatch, files), key=natural_key):
        splits.setdefault("test" if name.startswith("test") else "train", []).append(files[name])
    return {split: part(tuple(paths)) for split, paths in splits.items()}


def _class_names(path: Path | None, first: int) -> dict[int, str] | None:
    if path is None:
        return None
    with reading(path, UnicodeError):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    return dict(enumerate(filter(None, map(str.strip, lines)), first))
