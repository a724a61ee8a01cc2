"""The 64-bit hashes by which a sample is known again. Models store them, so they must never change."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from minidnn.errors import InputError

_PIECE_VALUES = 1 << 20
_ODD = np.uint64(0x9E3779B97F4A7C15)


def holds_pictures(x: Any) -> bool:
    return len(x.shape) > 2


def sample_hashes(x: Any) -> NDArray[np.uint64]:
    """A hash of each sample. Equal pictures have equal hashes; equal rows of features are told apart by their order."""
    hashes = np.empty(len(x), np.uint64)
    step = max(1, _PIECE_VALUES // max(1, math.prod(x.shape[1:])))
    for start in range(0, len(x), step):
        # Features are stored in the narrowest type that holds them, which one more row can change.
        piece: Any = np.ascontiguousarray(x[start : start + step], None if holds_pictures(x) else np.float64)
        hashes[start : start + step] = [xxh3_64_intdigest(row) for row in piece.reshape(len(piece), -1)]
    return hashes if holds_pictures(x) else hashes + _earlier_equals(hashes) * _ODD


def array_hash(array: NDArray[Any]) -> int:
    return xxh3_64_intdigest(np.ascontiguousarray(array).data)


def file_hash(path: str) -> int:
    state = xxh3_64()
    try:
        with Path(path).open("rb", buffering=0) as file:
            while chunk := file.read(1 << 16):
                state.update(chunk)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return state.intdigest()


def _earlier_equals(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    counts = np.empty_like(values)
    counts[order] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return counts
