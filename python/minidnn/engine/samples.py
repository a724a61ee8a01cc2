"""Checks the user's arrays before any kernel runs, and reads them in pieces, so that none is ever copied whole."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.errors import InputError
from minidnn.plan.graph import Value
from minidnn.util.specs import FLOAT32_MAX, INT32_MAX
from minidnn.util.tensors import HOST_TYPES, DType

PIECE_VALUES = 2**20


def as_numbers(name: str, values: Any) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "buif":
        raise InputError(f"{name} must hold real numbers, not {array.dtype.name} values")
    if array is not values and hasattr(values, "filled") and np.ma.is_masked(values):
        raise InputError(f"{name} has masked values; fill or drop them")
    return array


def finite_range(name: str, piece: NDArray[Any], first_row: int = 0) -> tuple[float, float]:
    """The least and greatest value, which float32 must be able to hold."""
    low, high = float(piece.min()), float(piece.max())
    if not -FLOAT32_MAX <= low <= high <= FLOAT32_MAX:
        where = np.argwhere(~(np.abs(piece.astype(np.float64)) <= FLOAT32_MAX))[0]
        index = ", ".join(map(str, [first_row + where[0], *where[1:]]))
        raise InputError(f"{name}[{index}] is {piece[tuple(where)]}; every value must be a finite float32")
    return low, high


class Samples:
    """Inputs of the right shape, all finite. Bytes stay bytes; any other type is read as float32."""

    def __init__(self, x: Any, value: Value, name: str = "x") -> None:
        # A view of a file, such as a data set's split or an HDF5 array, would be read whole by np.asarray.
        self._lazy = (
            not isinstance(x, np.ndarray) and isinstance(getattr(x, "dtype", None), np.dtype) and len(x.shape) > 1
        )
        if self._lazy:
            as_numbers(name, x[:1])
        self.array = x if self._lazy else as_numbers(name, x)
        self.name = name
        self.channels = _source_channels(name, tuple(self.array.shape), value)
        self.count: int = self.array.shape[0]
        self.dtype: DType = "u8" if self.array.dtype == np.uint8 else "f32"
        self.shape = (value.h, value.w, self.channels)
        self._peak: float | None = None
        if self.count > INT32_MAX:
            raise InputError(f"{name} has {self.count:,} samples, and the limit is {INT32_MAX:,}")
        if self.array.dtype.kind == "f":
            self.peak()

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape) * HOST_TYPES[self.dtype].itemsize

    def take(self, rows: slice | NDArray[Any]) -> NDArray[Any]:
        """These samples, contiguous, as [n, h, w, channels]."""
        if self._lazy and not isinstance(rows, slice):
            ascending, places = np.unique(rows, return_inverse=True)
            taken = np.asarray(self.array[ascending])[places]
        else:
            taken = self.array[rows]
        return np.ascontiguousarray(taken, HOST_TYPES[self.dtype]).reshape(-1, *self.shape)

    def pieces(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Runs of samples as the user gave them, each with its first row."""
        rows = max(1, PIECE_VALUES // math.prod(self.shape))
        for first in range(0, self.count, rows):
            yield first, np.asarray(self.array[first : first + rows])

    def peak(self) -> float:
        """The largest magnitude."""
        if self._peak is None:
            ends = (end for first, piece in self.pieces() for end in finite_range(self.name, piece, first))
            self._peak = max(map(abs, ends), default=0.0)
        return self._peak

    def has_fractions(self) -> bool:
        return self.array.dtype.kind == "f" and any((piece != np.rint(piece)).any() for _, piece in self.pieces())

    def require_some(self) -> None:
        if not self.count:
            raise InputError(f"{self.name} has no samples")


def _source_channels(name: str, shape: tuple[int, ...], value: Value) -> int:
    sample = shape[1:]
    if shape and sample == value.shape:
        return value.c
    grey = [()] * (value.c == 1) if value.flat else [(value.h, value.w), (value.h, value.w, 1)]
    if shape and sample in grey:
        return 1
    hint = ""
    if shape == value.shape or (shape and shape in grey):
        hint = f"; for one sample, add an axis: {name}[None]"
    elif not value.flat and sample in ((value.c, value.h, value.w), (1, value.h, value.w)):
        hint = f"; it looks channels-first (NCHW), so pass {name}.transpose(0, 2, 3, 1)"
    wanted = ", ".join(map(str, value.shape))
    raise InputError(f"{name} has shape {shape}, but the network takes (samples, {wanted}){hint}")


def check_labels(y: Any, count: int, classes: int, name: str = "y") -> NDArray[np.int32]:
    if classes < 2:
        raise InputError("a classifier needs an output for each class, and this has one; for regression use loss='mse'")
    labels = _one_per_sample(name, y, count)
    if labels.shape[1:] not in ((), (1,)):
        hint = f"; for one-hot rows, pass {name}.argmax(1)" if labels.shape[1:] == (classes,) else ""
        raise InputError(f"{name} has shape {labels.shape}, but it must hold one label a sample{hint}")
    labels = labels.reshape(count)
    wrong = (labels < 0) | (labels >= classes)
    if labels.dtype.kind == "f":
        wrong |= labels != np.rint(labels)
    if wrong.any():
        row = wrong.argmax()
        raise InputError(
            f"{name}[{row}] is {labels[row]}, but with {classes} outputs a label is a whole number "
            f"from 0 to {classes - 1}"
        )
    return np.ascontiguousarray(labels, np.int32)


def check_targets(y: Any, count: int, outputs: int, name: str = "y") -> NDArray[np.float32]:
    targets = _one_per_sample(name, y, count)
    if targets.shape[1:] != (outputs,) and (targets.ndim, outputs) != (1, 1):
        raise InputError(f"{name} has shape {targets.shape}, but the network gives (samples, {outputs})")
    finite_range(name, targets)
    return np.ascontiguousarray(targets, np.float32).reshape(count, outputs)


def _one_per_sample(name: str, y: Any, count: int) -> NDArray[Any]:
    array = as_numbers(name, y)
    if array.shape[:1] != (count,):
        raise InputError(f"there are {count:,} samples, but {name} has shape {array.shape}; give one entry a sample")
    return array
