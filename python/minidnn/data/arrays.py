"""Stored arrays of samples: the type that they are kept in, and how they are laid out for an input."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data.parts import Shape
from minidnn.errors import InputError

MAP_FROM_BYTES = 1 << 30  # Smaller arrays are read, so that saving over the file cannot pull them from under a run.
_LEAST_SIDE = 8  # Of a picture that is recognised in a row.


def narrowed(x: NDArray[Any], file: Path) -> NDArray[Any]:
    """The same values as uint8, if they are stored as integers and fit it, else as float32 if that rounds none."""
    if x.dtype.kind not in "biuf":
        raise InputError(f"{file}: samples must be numbers, not {x.dtype}")
    if x.dtype in (np.uint8, np.float32):
        return x
    if x.dtype.kind != "f" and x.min() >= 0 and x.max() <= 255:
        return np.asarray(x, np.uint8)
    with np.errstate(over="ignore"):
        narrow = np.asarray(x, np.float32)
    return narrow if np.array_equal(narrow, x) else np.asanyarray(x, np.float64)


def picture_shape(values: int) -> Shape | None:
    """The square picture, grey or in colour, that has this many values."""
    for channels in (1, 3):
        side = math.isqrt(values // channels)
        if side >= _LEAST_SIDE and side * side * channels == values:
            return side, side, channels
    return None


def arranged(x: NDArray[Any], shape: Shape, file: Path, check_planes: bool) -> NDArray[Any]:
    """`x` as rows of features for an input of one dimension, or as NHWC images that can be fitted to `shape`."""
    given, size = x.shape[1:], math.prod(x.shape[1:])
    if len(given) == 3 and given != shape and given[0] in (1, 3) and given[2] > 4 and given[2:] != shape[2:]:
        raise InputError(f"{file}: samples of shape {given} have channels first; save x.transpose(0, 2, 3, 1)")
    if len(given) < 2 and len(shape) == 3:
        fits = size in (math.prod(shape), math.prod(shape[:2]))
        if sides := shape if fits else picture_shape(size):
            x = x.reshape(len(x), *sides[:2], -1)
            if check_planes and _holds_planes(x):
                raise InputError(
                    f"{file}: each row holds a red, a green and a blue plane, not pixel after pixel; "
                    f"save x.reshape(-1, 3, {sides[0]}, {sides[1]}).transpose(0, 2, 3, 1)"
                )
            return arranged(x, shape, file, check_planes)
    elif len(shape) in (1, 2):
        if size == math.prod(shape):
            return x.reshape(len(x), *shape)
    elif len(given) <= 3:
        x = x if len(given) in (1, 3) else x[..., None]
        convertible = (2, 3, 4) if x.dtype == np.uint8 else (3,)
        if not shape or x.shape[3] in (1, shape[2]) or (x.shape[3] in convertible and shape[2] in (1, 3)):
            return x
    raise InputError(
        f"{file}: samples of shape {given} cannot be fitted to {f'an input of {shape}' if shape else 'a network'}"
    )


def _holds_planes(x: NDArray[Any]) -> bool:
    """Whether colour pictures are plainly smoother when their values are taken as planes, as CIFAR's pickles have."""
    height, width, channels = x.shape[1:]
    if channels != 3 or min(height, width) < _LEAST_SIDE:
        return False

    def roughness(pictures: NDArray[Any]) -> float:
        return float(abs(np.diff(pictures, axis=1)).mean() + abs(np.diff(pictures, axis=2)).mean())

    some = np.asarray(x[:: max(1, len(x) // 32)], np.float64)
    return roughness(some.reshape(-1, 3, height, width).transpose(0, 2, 3, 1)) < 0.7 * roughness(some)
