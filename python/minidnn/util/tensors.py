"""Moving NumPy arrays to and from a device's tensors, whose channels are padded and whose values may be bf16."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import _native

type DType = Literal["u8", "u16", "i32", "f32", "bf16"]

# How each type travels on the host. NumPy has no bf16, so those are their bits.
HOST_TYPES: dict[DType, np.dtype[Any]] = {
    "u8": np.dtype(np.uint8),
    "u16": np.dtype(np.uint16),
    "i32": np.dtype(np.int32),
    "f32": np.dtype(np.float32),
    "bf16": np.dtype(np.uint16),
}


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def nbytes(dtype: DType, shape: Sequence[int]) -> int:
    return HOST_TYPES[dtype].itemsize * math.prod(shape)


def to_bf16(values: ArrayLike) -> NDArray[np.uint16]:
    """The bits of the nearest bf16 values, with ties to even."""
    floats = np.asarray(values, np.float32)
    bits = floats.view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(floats), 0x7FC0, rounded).astype(np.uint16)  # Rounding could carry a NaN to zero.


def from_bf16(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def pad(array: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """The array in the leading corner of zeros of that shape. Missing axes are leading ones: [c] is [1, 1, 1, c]."""
    array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
    if array.shape == tuple(shape):
        return array
    padded = np.zeros(shape, array.dtype)
    padded[tuple(slice(extent) for extent in array.shape)] = array
    return padded


def zeros(device: _native.Device, dtype: DType, shape: Sequence[int]) -> _native.Tensor:
    """A tensor with a buffer of its own."""
    return device.allocate(nbytes(dtype, shape)).view(0, dtype, shape)


def write(tensor: _native.Tensor, values: ArrayLike) -> None:
    """Set a tensor, converting the values to its type and padding them to its shape."""
    array = to_bf16(values) if tensor.dtype == "bf16" else np.asarray(values, HOST_TYPES[tensor.dtype])
    tensor.write(np.ascontiguousarray(pad(array, tensor.shape)))


def read(tensor: _native.Tensor) -> NDArray[Any]:
    """A copy of a tensor, padding included; bf16 comes as float32."""
    array = tensor.read()
    return from_bf16(array) if tensor.dtype == "bf16" else array


def format_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
