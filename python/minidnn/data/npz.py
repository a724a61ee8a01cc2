"""NumPy's .npz archives. Their headers are checked before anything is allocated, and nothing is unpickled."""

import re
import struct
import sys
import tokenize
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data.arrays import MAP_FROM_BYTES
from minidnn.data.binary import check_size, read_array, reading
from minidnn.data.parts import SPLIT_WORDS, Arrays, Part, Task, warn
from minidnn.errors import InputError

_SPLIT = "|".join(SPLIT_WORDS)
_ROLES = {
    "x": "x|images?|imgs|data|features|inputs?|arr0",
    "y": "y|labels?|targets?|arr1",
    "names": "classes|(?:class|label|target)names",
}
# What zipfile and NumPy's header parser raise on damage; RuntimeError is for passwords and unknown compression.
_DAMAGE = (zipfile.BadZipFile, ValueError, RuntimeError, SyntaxError, TypeError, struct.error, tokenize.TokenError)


def read_npz(path: Path) -> dict[str, Part]:
    with reading(path, *_DAMAGE), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    found = _recognise(keys, path)
    names = None
    if key := found.get(("train", "names")):
        stored = _member(path, key)
        if stored.dtype.kind in "SU":
            names = dict(enumerate(stored.reshape(-1).tolist()))
    parts = {}
    for split in dict.fromkeys(SPLIT_WORDS.values()):
        x, y = found.get((split, "x")), found.get((split, "y"))
        if x and y:
            labels, samples = _member(path, y), Arrays((path,), partial(_member, path, x))
            parts[split] = Part(f"{path}[{y}]", labels, samples, names, _task(labels))
        elif x and split == "test":
            warn(f"{path}[{x}] is left out: it has no labels")
        elif x or y:
            raise InputError(f"{path}: found no {'labels' if x else 'samples'} to go with {x or y!r} among {keys}")
    if not parts:
        raise InputError(f"{path}: expected arrays named x and y, or x_train, y_train, x_test and y_test; found {keys}")
    return parts


def _task(labels: NDArray[Any]) -> Task:
    if labels.dtype.kind not in "biuf":
        return "classes"
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all():
        return "classes" if (labels.sum(axis=1) == 1).all() else "labels"
    return "numbers" if labels.dtype.kind == "f" and (labels > np.floor(labels)).any() else "classes"


def _recognise(keys: list[str], path: Path) -> dict[tuple[str, str], str]:
    """The key of each split and role."""
    found: dict[tuple[str, str], str] = {}
    for key in keys:
        for role, words in _ROLES.items():
            if match := re.fullmatch(f"({_SPLIT})?(?:{words})({_SPLIT})?", re.sub("[-_. ]", "", key.lower())):
                other = found.setdefault((SPLIT_WORDS[match[1] or match[2] or "train"], role), key)
                if other != key:
                    raise InputError(f"{path}: {other!r} and {key!r} could be the same thing; keep one")
    if len(keys) > 2 and "arr_2" in keys:
        raise InputError(f"{path}: its arrays have no names; save it with np.savez(file, x_train=..., y_train=...)")
    return found


def _member(path: Path, key: str) -> NDArray[Any]:
    where = f"{path}[{key}]"
    with reading(where, *_DAMAGE), zipfile.ZipFile(path) as archive:
        info = archive.getinfo(f"{key}.npy")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{where}: compressed in a way that NumPy does not write; save it with np.savez")
        with archive.open(info) as stream:
            if np.lib.format.read_magic(stream) != (1, 0):  # Later versions are for record arrays.
                raise InputError(f"{where}: not a plain array of numbers or text")
            shape, by_column, dtype = np.lib.format.read_array_header_1_0(stream)
            if dtype.kind not in "biufSU":
                raise InputError(f"{where}: holds {dtype} values; only numbers and text are read, and never a pickle")
            header = stream.tell()
            check_size(shape, dtype, info.file_size - header, where)
            shape = shape[::-1] if by_column else shape
            if info.compress_type == zipfile.ZIP_STORED and info.file_size >= MAP_FROM_BYTES:
                while stream.read(1 << 20):  # At the end, zipfile compares the checksum.
                    pass
                array: NDArray[Any] = np.memmap(path, dtype, "r", _data_offset(path, info) + header, shape)
            else:
                array = read_array(stream, shape, dtype, where)
    # NumPy fails with an internal error when it meets such a character.
    if dtype.kind == "U" and array.view(f"{dtype.byteorder}u4").max() > sys.maxunicode:
        raise InputError(f"{where}: its text is damaged")
    return array.T if by_column else array


def _data_offset(path: Path, info: zipfile.ZipInfo) -> int:
    """Where a member's bytes start: after its local header, which ends with the lengths of two further fields."""
    local_header = struct.Struct("<26xHH")
    with path.open("rb") as file:
        file.seek(info.header_offset)
        lengths: tuple[int, ...] = local_header.unpack(file.read(local_header.size))
    return info.header_offset + local_header.size + sum(lengths)
