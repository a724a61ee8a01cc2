"""Checks the user's inputs before any kernel runs, and reads them in pieces, so that none is ever copied whole."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.errors import InputError
from minidnn.nn.preprocessing import Normalization
from minidnn.plan.task import Goal, Task
from minidnn.plan.values import Value
from minidnn.util.arrays import as_numbers, finite_range
from minidnn.util.specs import INT32_MAX
from minidnn.util.tensors import HOST_TYPES, DType

PIECE_VALUES = 2**20
MEASURED_VALUES = 2**22  # Past this, and MEASURED_SAMPLES, a random subset gives the same figures to a fraction of 1%.
MEASURED_SAMPLES = 256
BYTE_SCALE = 32  # Images that reach this are taken to run to 255,
UNIT_SCALE = 4  # and those with fractions that stay within this, to have been scaled down or standardised.


class Samples:
    """A value of the graph, most often its input, for many samples: of the right shape, and all finite.

    Bytes stay bytes. Any other type is read as float32, once `origin` has been taken off in float64.
    """

    def __init__(self, x: Any, value: Value, name: str = "x") -> None:
        # A view of a file, such as a data set's split or an HDF5 array, would be read whole by np.asarray.
        has_type = isinstance(getattr(x, "dtype", None), np.dtype)
        self._lazy = has_type and not isinstance(x, np.ndarray) and len(x.shape) > 1
        if self._lazy:
            as_numbers(name, x[:1])
        self.array = x if self._lazy else as_numbers(name, x)
        self.value, self.name = value, name
        self.origin: NDArray[np.float64] | None = None
        self.channels = _source_channels(name, tuple(self.array.shape), value)
        self.count: int = self.array.shape[0]
        self.shape = (value.h, value.w, self.channels)
        if self.count > INT32_MAX:
            raise InputError(f"{name} has {self.count:,} samples, and the limit is {INT32_MAX:,}")
        if self.array.dtype.kind == "f":
            self.range  # noqa: B018 (measuring it refuses what is not finite)

    @property
    def dtype(self) -> DType:
        return "u8" if self.array.dtype == np.uint8 and self.origin is None else "f32"

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape) * HOST_TYPES[self.dtype].itemsize

    @functools.cached_property
    def range(self) -> tuple[float, float]:
        """The least and the greatest value."""
        ends = [end for first, piece in self.pieces() for end in finite_range(self.name, piece, first)]
        return min(ends, default=0.0), max(ends, default=0.0)

    @property
    def peak(self) -> float:
        return max(map(abs, self.range))

    def task(self, goal: Goal, rows: int, **options: Any) -> Task:
        """A task for a batch of that many of these."""
        return Task(goal, rows, self.dtype, self.channels, start=self.value, **options)

    def read(self, rows: slice | NDArray[Any]) -> NDArray[Any]:
        """These samples in their own type, as [n, h, w, channels]."""
        if self._lazy and not isinstance(rows, slice):
            ascending, places = np.unique(rows, return_inverse=True)
            return np.asarray(self.array[ascending])[places].reshape(-1, *self.shape)
        return np.asarray(self.array[rows]).reshape(-1, *self.shape)

    def take(self, rows: slice | NDArray[Any]) -> NDArray[Any]:
        """The same, as a program's source holds them."""
        values = self.read(rows) if self.origin is None else self.read(rows) - self.origin[: self.channels]
        return np.ascontiguousarray(values, HOST_TYPES[self.dtype])

    def pieces(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Runs of samples as the user gave them, each with its first row."""
        rows = max(1, PIECE_VALUES // math.prod(self.shape))
        for first in range(0, self.count, rows):
            yield first, np.asarray(self.array[first : first + rows])

    def some(self, count: int) -> NDArray[np.int64]:
        """At most that many rows, drawn at random but always the same."""
        return np.random.default_rng(0).choice(self.count, min(count, self.count), replace=False)

    def require_some(self) -> None:
        if not self.count:
            raise InputError(f"{self.name} has no samples")

    def measure(self) -> Normalization:
        """Each channel's mean and standard deviation."""
        size = math.prod(self.shape)
        is_image = size > self.channels  # A vector's rare features could be missing from a subset.
        rows = np.sort(self.some(max(MEASURED_SAMPLES, MEASURED_VALUES // size) if is_image else self.count))
        parts = np.array_split(rows, min(len(rows), -(-len(rows) * size // PIECE_VALUES)))
        return Normalization.measure((self.read(part).reshape(-1, self.channels) for part in parts), self.value.c)

    def check_scale(self, known: Normalization) -> None:
        """Refuse images that are plainly on another scale than those that set the normalisation."""
        if not known.peak:
            return
        if self.dtype == "u8":  # Reading them all would cost as much as a small network's prediction.
            wrong = known.peak > 20 * 255 or (20 * known.peak <= 255 and self._is_far_above(known.peak))
        else:
            wrong = self._is_far_above(known.peak) or self._is_scaled_down(known.peak) or self._is_centred(known)
        if wrong:
            raise InputError(
                f"{self.name} is on another scale than the training data: its values run from {self.range[0]:.4g} to "
                f"{self.range[1]:.4g}, and those reached {known.peak:.4g}; pass it as in training, since the model "
                "normalises its input itself"
            )

    def _is_far_above(self, peak: float) -> bool:
        return self.peak >= max(BYTE_SCALE, 20 * peak)

    def _is_scaled_down(self, peak: float) -> bool:
        """Whole numbers may be a dark picture."""
        if peak < BYTE_SCALE or self.peak > UNIT_SCALE:
            return False
        return any((piece != np.rint(piece)).any() for _, piece in self.pieces())

    def _is_centred(self, known: Normalization) -> bool:
        """Noise may take a picture below zero too, but it leaves the mean where it was."""
        if known.least is None or known.least < 0 or self.range[0] > -min((known.peak or 0) / 4, UNIT_SCALE / 16):
            return False
        if self.range[0] > -self.range[1] / 8:
            return False
        return bool(self.read(self.some(MEASURED_SAMPLES)).mean(dtype=np.float64) < known.mean.mean() / 4)


def _source_channels(name: str, shape: tuple[int, ...], value: Value) -> int:
    sample = shape[1:]
    if shape and sample == value.shape:
        return value.c
    grey = [()] * (value.c == 1) if value.flat else [(value.h, value.w), (value.h, value.w, 1)]
    if shape and sample in grey:
        return 1
    if not value.flat and sample in ((value.size,), (value.h * value.w,)):  # Rows of pixels.
        return sample[0] // (value.h * value.w)
    hint = ""
    if shape == value.shape or (shape and shape in grey):
        hint = f"; for one sample, add an axis: {name}[None]"
    elif not value.flat and sample in ((value.c, value.h, value.w), (1, value.h, value.w)):
        hint = f"; it looks channels-first (NCHW), so pass {name}.transpose(0, 2, 3, 1)"
    wanted = ", ".join(map(str, value.shape))
    raise InputError(f"{name} has shape {shape}, but the network takes (samples, {wanted}){hint}")
