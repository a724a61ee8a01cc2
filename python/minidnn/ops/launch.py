"""One kernel call on NumPy arrays: checks them, puts them on a device, runs the op and fetches its outputs."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import _native
from minidnn.engine import devices
from minidnn.errors import InputError, OutOfMemoryError
from minidnn.util import tensors
from minidnn.util.arrays import as_numbers
from minidnn.util.specs import whole

type Array = NDArray[Any]
type Device = str | devices.Backend | _native.Device
type Activation = str | tuple[str, float]
type Padding = int | tuple[int, int, int, int]
type Outputs = dict[str, Array]

IMAGES = ("n", "h", "w", "channels")


class Stream(NamedTuple):
    """What random draws depend on: a layer's key, the training step, and the place of row 0 in the global batch."""

    key: int = 0
    step: int = 0
    first: int = 0


def checked(name: str, values: ArrayLike, shape: Sequence[int | str]) -> Array:
    """The values as an array of numbers with that shape, in which a string names an extent that is free."""
    array = as_numbers(name, values)
    pairs = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or not all(isinstance(want, str) or have == want for have, want in pairs):
        raise InputError(f"{name} must have the shape [{', '.join(map(str, shape))}], not {list(array.shape)}")
    if not array.size:
        raise InputError(f"{name} is empty: its shape is {list(array.shape)}")
    return array


def indices(name: str, values: ArrayLike, shape: Sequence[int | str], limit: int) -> Array:
    array = checked(name, values, shape)
    if array.dtype.kind == "f" or array.min() < 0 or array.max() >= limit:
        raise InputError(f"{name} must hold whole numbers from 0 to {limit - 1}")
    return array


def window(
    extent: Sequence[int], size: Sequence[int], stride: int, padding: Padding
) -> tuple[dict[str, int], tuple[int, int]]:
    """An op's window over an input of that height and width, and the height and width of its output."""
    edges = tuple(padding) if isinstance(padding, Sequence) else (padding,) * 4
    if len(edges) != 4:
        raise InputError(f"padding must be one number or (top, bottom, left, right), not {padding!r}")
    top, bottom, left, right = (whole(0)("padding", edge) for edge in edges)
    h, w = (whole(1)("size", side) for side in size)
    stride = whole(1)("stride", stride)
    rows, columns = extent[0] + top + bottom, extent[1] + left + right
    if rows < h or columns < w:
        raise InputError(f"the padded input is {rows}x{columns}, smaller than the {h}x{w} window; add padding")
    fields = {"h": h, "w": w, "stride": stride, "top": top, "left": left}
    return fields, ((rows - h) // stride + 1, (columns - w) // stride + 1)


def open_device(device: Device, precision: str) -> _native.Device:
    if precision not in ("fp32", "bf16"):
        raise InputError(f"precision must be 'fp32' or 'bf16', not {precision!r}")
    return device if isinstance(device, _native.Device) else devices.choose(device).open(precision == "bf16")


def _activation(activation: Activation) -> tuple[str, float]:
    name, parameter = activation if isinstance(activation, tuple) and len(activation) == 2 else (activation, 1.0)
    if not isinstance(name, str) or name not in _native.activations():
        raise InputError(f"unknown activation {name!r}; use one of {', '.join(_native.activations())}")
    return name, parameter


class Launch:
    """The tensors of one op. `wanted` picks its outputs from those `offered`."""

    def __init__(
        self, device: Device, precision: str, wanted: Collection[str] = (), offered: Sequence[str] = ()
    ) -> None:
        if isinstance(wanted, str) or not set(wanted) <= set(offered):
            raise InputError(f"outputs must be a list of names among {', '.join(offered)}, not {wanted!r}")
        self.device = open_device(device, precision)
        self.wanted = wanted
        self.results: dict[str, tuple[_native.Tensor, tuple[int, ...]]] = {}

    def allocate(self, dtype: tensors.DType, shape: Sequence[int]) -> _native.Tensor:
        try:
            return tensors.zeros(self.device, dtype, shape)
        except (MemoryError, TypeError):  # The bindings refuse sizes that overflow as the wrong type.
            raise OutOfMemoryError(f"no room on the device for a {dtype} tensor of {list(shape)}") from None

    def padded(self, shape: Sequence[int], multiple: int | None = None) -> tuple[int, ...]:
        """Four extents for [c], [n, c] or [n, h, w, c], with the channels rounded up to the device's multiple."""
        leading = (*shape[:-1], 1, 1, 1)[:3]
        return (*leading, tensors.round_up(shape[-1], multiple or self.device.channel_multiple))

    def put(
        self, array: Array, dtype: tensors.DType | None = None, stored: Sequence[int] | None = None
    ) -> _native.Tensor:
        """An input: by default in the activation type, with its channels padded."""
        tensor = self.allocate(dtype or self.device.activation_type, stored or self.padded(array.shape))
        tensors.write(tensor, array.reshape(self.padded(array.shape, 1)))
        return tensor

    def table(self, values: ArrayLike, dtype: tensors.DType) -> _native.Tensor:
        """An input that is never padded."""
        array = np.asarray(values)
        return self.put(array, dtype, self.padded(array.shape, 1))

    def given(
        self, name: str, values: ArrayLike | None, shape: Sequence[int], dtype: tensors.DType | None = None
    ) -> _native.Tensor | None:
        """An optional input whose shape is known."""
        return None if values is None else self.put(checked(name, values, shape), dtype)

    def result(
        self, name: str, shape: Sequence[int], dtype: tensors.DType | None = None, stored: Sequence[int] | None = None
    ) -> _native.Tensor:
        tensor = self.allocate(dtype or self.device.activation_type, stored or self.padded(shape))
        self.results[name] = tensor, tuple(shape)
        return tensor

    def optional(
        self, name: str, shape: Sequence[int], dtype: tensors.DType | None = None, stored: Sequence[int] | None = None
    ) -> _native.Tensor | None:
        return self.result(name, shape, dtype, stored) if name in self.wanted else None

    def state(self, name: str, array: Array) -> _native.Tensor:
        """An fp32 vector that the op changes in place."""
        tensor = self.put(array, "f32")
        self.results[name] = tensor, array.shape
        return tensor

    def clock(self, step: int = 0) -> _native.Tensor:
        return self.table(np.array([step % 2**32, 0], np.uint32).view(np.int32), "i32")

    def stream(self, stream: Stream | None) -> dict[str, Any]:
        return {} if stream is None else {"clock": self.clock(stream.step), "key": stream.key, "first": stream.first}

    def batch(self, order: ArrayLike | None, samples: int, rows: int | str = "n") -> tuple[dict[str, Any], int]:
        """An op's batch, by default of all the samples in turn, and its size."""
        if order is None and isinstance(rows, int) and rows != samples:
            raise InputError(f"there are {rows} rows but {samples} labels or targets; give `order` to pair them")
        array = np.arange(samples) if order is None else indices("order", order, [rows], samples)
        return {"clock": self.clock(), "order": self.table(array, "i32")}, len(array)

    def epilogue(self, activation: Activation, addend: ArrayLike | None, shape: Sequence[int]) -> dict[str, Any]:
        addend_tensor = self.given("addend", addend, shape)
        return {"activation": _activation(activation), "addend": addend_tensor, "pre": self.optional("pre", shape)}

    def grad_epilogue(
        self, activation: Activation, at: ArrayLike | None, addend: ArrayLike | None, shape: Sequence[int]
    ) -> dict[str, Any]:
        name, parameter = _activation(activation)
        if name == "identity":
            at = None
        elif at is None:
            side = "output" if _native.activations()[name][1] else "input"
            raise InputError(f"the slope of {name} needs `at`, the activation's {side}")
        addend_tensor = self.given("addend", addend, shape)
        return {"activation": (name, parameter), "addend": addend_tensor, "at": self.given("at", at, shape)}

    def compile(self, name: str, fields: dict[str, Any]) -> _native.Program:
        try:
            return self.device.compile([_native.op(name, **fields)])
        except (TypeError, ValueError) as error:
            raise InputError(str(error)) from None

    def run(self, name: str, /, **fields: Any) -> dict[str, Array]:
        self.compile(name, fields).run()
        return {key: self.fetch(tensor, shape) for key, (tensor, shape) in self.results.items()}

    def fetch(self, tensor: _native.Tensor, shape: tuple[int, ...]) -> Array:
        corner = tuple(slice(extent) for extent in self.padded(shape, 1))
        return np.ascontiguousarray(tensors.read(tensor)[corner]).reshape(shape)
