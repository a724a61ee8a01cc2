"""A network's variables on its device: the flat buffers, and unpadded named arrays going in and out of them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn import _native
from minidnn.plan.layout import ALIGNMENT, Layout
from minidnn.plan.values import Variable
from minidnn.util import tensors
from minidnn.util.tensors import DType

FLAT_SPACES = ("parameters", "mirror", "gradients", "velocity", "second_moment", "average")


class Store:
    """Each flat buffer is allocated when first used, so a model that only predicts holds no training state."""

    def __init__(self, device: _native.Device, layout: Layout) -> None:
        self.buffers: dict[str, _native.Buffer] = {}
        self.version = 0  # Rises whenever the parameters change.
        self._device, self._layout = device, layout
        self._mirrored = layout.traits.activation_type == "bf16"

    def nbytes(self, space: str) -> int:
        length = self._layout.size if space in ("parameters", "mirror") else self._layout.trained
        return max(tensors.nbytes(_dtype(space), [length]), ALIGNMENT)

    def buffer(self, space: str) -> _native.Buffer:
        if space not in self.buffers:
            self.buffers[space] = self._device.allocate(self.nbytes(space))
        return self.buffers[space]

    def block(self, variable: Variable, space: str = "parameters") -> NDArray[np.float32]:
        """One variable in its four-axis shape."""
        _, _, inputs, outputs = variable.block
        return np.ascontiguousarray(self._view(variable, space).read()[:, :, :inputs, :outputs])

    def read(self, variables: Iterable[Variable], space: str = "parameters") -> dict[str, NDArray[np.float32]]:
        return {variable.name: self.block(variable, space).reshape(variable.shape) for variable in variables}

    def write(self, values: Mapping[str, NDArray[Any]], space: str = "parameters") -> None:
        for name, array in values.items():
            variable = self._layout.variables[name]
            for target in self._targets(space):
                tensors.write(self._view(variable, target), array.reshape(variable.block))

    def flat(self, space: str) -> _native.Tensor:
        """The part of a buffer that training changes."""
        return self.buffer(space).view(0, _dtype(space), (1, 1, 1, self._layout.trained))

    def write_flat(self, space: str, values: NDArray[np.float32]) -> None:
        for target in self._targets(space):
            tensors.write(self.flat(target), values)

    def is_finite(self) -> bool:
        """Whether the trained parameters are. It reads them in parts, since a copy would add to the peak memory."""
        buffer, size, most = self.buffer("parameters"), self._layout.trained, 1 << 20
        parts = (buffer.view(4 * first, "f32", (1, 1, 1, min(most, size - first))) for first in range(0, size, most))
        return all(np.isfinite(part.read()).all() for part in parts)

    def vectors(self) -> _native.Tensor | None:
        """The stretch of the parameters that holds the trained layers' vectors and running statistics, if any."""
        first, end = self._layout.decayed, self._layout.trained
        return self.buffer("parameters").view(4 * first, "f32", (1, 1, 1, end - first)) if end > first else None

    def clear(self, space: str) -> None:
        if space in self.buffers:
            self.write_flat(space, np.zeros(self._layout.trained, np.float32))

    def swap_with_average(self) -> None:
        parameters, average = self.flat("parameters").read(), self.flat("average").read()
        self.write_flat("parameters", average)
        self.write_flat("average", parameters)

    def _targets(self, space: str) -> tuple[str, ...]:
        """The buffers that a write to this one must reach."""
        if space != "parameters":
            return (space,)
        self.version += 1
        return (space, "mirror") if self._mirrored else (space,)

    def _view(self, variable: Variable, space: str) -> _native.Tensor:
        offset = tensors.nbytes(_dtype(space), [self._layout.offsets[variable]])
        return self.buffer(space).view(offset, _dtype(space), self._layout.padded(variable))


def _dtype(space: str) -> DType:
    return "bf16" if space == "mirror" else "f32"
