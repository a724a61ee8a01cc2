"""A PyTorch model's tensors, turned into layers that have them for weights.

A layer takes its sizes from its tensors. Each tensor is used once, or dropped by name; one left over is an error,
since it belongs to a part that would otherwise be missing in silence.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.errors import InputError
from minidnn.nn.activations import Activation
from minidnn.nn.batch_norm import BatchNorm
from minidnn.nn.conv import Conv, Dense
from minidnn.nn.depthwise_conv import DepthwiseConv
from minidnn.nn.layer import Layer
from minidnn.nn.layer_norm import LayerNorm
from minidnn.nn.scale import ChannelScale, SqueezeExcite
from minidnn.plan.graph import Graph

type Array = NDArray[np.float32]

_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}


class Tensors:
    def __init__(self, path: Path) -> None:
        from safetensors import SafetensorError, deserialize

        try:
            self._stored: dict[str, dict[str, Any]] = dict(deserialize(path.read_bytes()))  # type: ignore[no-untyped-call]
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is damaged or cut short ({error}); delete it, and download it again") from None
        self._unused = set(self._stored)
        self._bound: dict[int, tuple[Layer, str, dict[str, Array]]] = {}  # By identity: equal layers are many.

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._stored or module in self._stored

    def rank(self, module: str) -> int:
        """How many axes its weight has, or 0 if it has none."""
        return len(self._stored.get(f"{module}.weight", {"shape": ()})["shape"])

    def members(self, module: str) -> list[str]:
        """The modules of a numbered list, in order."""
        pattern = re.compile(rf"{re.escape(module)}\.(\d+)\.")
        count = len({match[1] for name in self._stored if (match := pattern.match(name))})
        if not count:
            raise InputError(f"its weights have no {module!r}, which its architecture needs")
        return [f"{module}.{index}" for index in range(count)]

    def rename(self, pattern: str, replacement: str) -> None:
        self._stored = {re.sub(pattern, replacement, name): tensor for name, tensor in self._stored.items()}
        self._unused = {re.sub(pattern, replacement, name) for name in self._unused}

    def drop(self, pattern: str) -> None:
        self._unused = {name for name in self._unused if not re.fullmatch(pattern, name)}

    def take(self, name: str, rank: int | None = None) -> Array:
        if name not in self._unused:
            raise InputError(f"its weights have no {name!r}, which its architecture needs")
        self._unused.remove(name)
        tensor = self._stored[name]
        kind, shape, data = tensor["dtype"], tensor["shape"], tensor.pop("data")
        if rank not in (None, len(shape)) or 0 in shape:
            raise InputError(f"its tensor {name!r} has the shape {tuple(shape)}, which does not fit its architecture")
        if kind == "BF16":  # NumPy lacks it. It is the upper half of a float32.
            return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
        if kind not in _FLOATS:
            raise InputError(f"its tensor {name!r} is of type {kind}; give a model that is not quantised")
        return np.frombuffer(data, _FLOATS[kind]).astype(np.float32, copy=False).reshape(shape)

    def affine(self, module: str) -> dict[str, Array]:
        """A convolution's or linear layer's weight, as [height, width, inputs, outputs], and its bias if it has one."""
        if self.rank(module) == 2:
            weight = self.take(f"{module}.weight").T[None, None]
        else:
            weight = self.take(f"{module}.weight", 4).transpose(2, 3, 1, 0)
        arrays = {"weight": np.ascontiguousarray(weight)}
        if self.has(f"{module}.bias"):
            arrays["bias"] = self.take(f"{module}.bias", 1)
        return arrays

    def bind[L: Layer](self, layer: L, module: str, arrays: dict[str, Array]) -> L:
        """Give the layer these variables, named as inside it."""
        self._bound[id(layer)] = layer, module, arrays
        return layer

    def conv(self, module: str, stride: int = 1, padding: int | str | None = None) -> Conv:
        """With no `padding`, half the filter. A linear layer becomes a 1x1 convolution."""
        arrays = self.affine(module)
        size, _, _, filters = arrays["weight"].shape
        return self.bind(Conv(filters, size, stride, _padding(size, padding), "bias" in arrays), module, arrays)

    def depthwise(self, module: str, stride: int = 1, padding: int | str | None = None) -> DepthwiseConv:
        arrays = self.affine(module)
        size, _, group, _ = arrays["weight"].shape
        if group == 1:  # Otherwise its shape is refused with the rest.
            arrays["weight"] = arrays["weight"][:, :, 0]
        return self.bind(DepthwiseConv(size, stride, _padding(size, padding), "bias" in arrays), module, arrays)

    def dense(self, module: str) -> Dense:
        arrays = self._matrix(module)
        return self.bind(Dense(arrays["weight"].shape[1], "bias" in arrays), module, arrays)

    def batch_norm(self, module: str, epsilon: float = 1e-5) -> BatchNorm:
        self._unused.discard(f"{module}.num_batches_tracked")
        names = {"weight": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
        arrays = {ours: self.take(f"{module}.{theirs}") for ours, theirs in names.items()}
        return self.bind(BatchNorm(epsilon=epsilon), module, arrays)

    def layer_norm(self, module: str, epsilon: float) -> LayerNorm:
        arrays = {name: self.take(f"{module}.{name}") for name in ("weight", "bias")}
        return self.bind(LayerNorm(epsilon), module, arrays)

    def channel_scale(self, name: str) -> ChannelScale:
        return self.bind(ChannelScale(), name, {"weight": self.take(name)})

    def squeeze_excite(self, reduce: str, expand: str, activation: Activation, gate: Activation) -> SqueezeExcite:
        arrays = inside("dense1", self._matrix(reduce)) | inside("dense2", self._matrix(expand))
        return self.bind(SqueezeExcite(arrays["dense1.weight"].shape[1], activation, gate), reduce, arrays)

    def variables(self, graph: Graph) -> dict[str, Array]:
        """The value of each of the graph's variables, once all its layers have been made here."""
        if unused := sorted(self._unused):
            more = f" and {len(unused) - 1:,} more" if len(unused) > 1 else ""
            raise InputError(f"its weights have {unused[0]!r}{more}, which belong to a variant that minidnn lacks")
        values = {}
        for site in graph.sites:
            _, module, arrays = self._bound.get(id(site.layer), (None, "", {}))
            for name, array in inside(site.name, arrays).items():
                if name not in graph.variables or array.shape != graph.variables[name].shape:
                    raise InputError(f"the shape of its {module!r} does not fit the layers around it")
                if not np.isfinite(array).all():
                    raise InputError(f"its {module!r} has values that are not finite")
                values[name] = array
        if missing := [name for name in graph.variables if name not in values]:
            raise InputError(f"its weights do not fit its architecture: there are none for {missing[0]}")
        return values

    def _matrix(self, module: str) -> dict[str, Array]:
        arrays = self.affine(module)
        return arrays | {"weight": arrays["weight"].reshape(-1, arrays["weight"].shape[3])}


def inside(layer: str, arrays: dict[str, Array]) -> dict[str, Array]:
    return {f"{layer}.{name}": array for name, array in arrays.items()}


def side_by_side(parts: Sequence[dict[str, Array]]) -> dict[str, Array]:
    """One affine map that gives the outputs of them all. A missing bias is zero."""
    biases = [part.get("bias", np.zeros(part["weight"].shape[3], np.float32)) for part in parts]
    return {"weight": np.concatenate([part["weight"] for part in parts], axis=3), "bias": np.concatenate(biases)}


def _padding(size: int, padding: int | str | None) -> Any:
    return size // 2 if padding is None else padding
