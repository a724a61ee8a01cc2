"""A factor for each channel: learnt, or computed for each sample by squeeze-and-excitation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from minidnn.nn.activations import Activation, ReLU, Sigmoid, SiLU
from minidnn.nn.conv import Dense
from minidnn.nn.layer import Example, Layer
from minidnn.nn.pointwise import Pointwise
from minidnn.nn.pool import GlobalAvgPool
from minidnn.plan.emitter import Emitter, Reader, Ref
from minidnn.plan.exporter import Exporter
from minidnn.plan.graph import Graph
from minidnn.plan.layout import Layout
from minidnn.plan.node import Mode, Node, Output
from minidnn.plan.values import Value, Variable
from minidnn.util.specs import Count, NonNegative, refuse


@dataclass(frozen=True, repr=False)
class ChannelScale(Layer, kind="channel_scale"):
    """Multiplies each channel by a learnt factor, which is `scale` at first."""

    scale: NonNegative = 1.0

    def lower(self, graph: Graph, x: Value) -> Value:
        return graph.add(Scaling(x=x, y=replace(x), gamma=graph.vector("weight", x.c, self.scale)))

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example([cls()], (7, 6, 21))]


def _activation(name: str, value: Any) -> Activation:
    layer = Layer.from_data(value)
    if not isinstance(layer, Activation):
        raise refuse(name, "an activation, such as relu", value)
    return layer


@dataclass(frozen=True, repr=False)
class SqueezeExcite(Layer, kind="squeeze_excite"):
    """Multiplies each channel by gate(dense(activation(dense(the channels' means)))), with `units` in between."""

    units: Count
    activation: Annotated[Activation, _activation] = ReLU()  # noqa: RUF009 (specs are immutable)
    gate: Annotated[Activation, _activation] = Sigmoid()  # noqa: RUF009

    def lower(self, graph: Graph, x: Value) -> Value:
        gate = graph.chain([GlobalAvgPool(), Dense(self.units), self.activation, Dense(x.c), self.gate], x)
        return graph.add(Gating(x=x, others=(gate,), y=replace(x)))

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example([cls(6, SiLU())], (side, side, 21)) for side in (4, 40)]


@dataclass(eq=False, kw_only=True)
class Scaling(Node):
    """It is its own `Affine` where the factors do not change, so that a convolution before it can take them in."""

    gamma: Variable

    @property
    def trained(self) -> Variable:
        return self.gamma

    def scale(self, read: Reader) -> NDArray[Any]:
        return read(self.gamma)

    def shift(self, read: Reader, bias: NDArray[Any] | float = 0.0) -> NDArray[Any]:
        return np.asarray(bias * read(self.gamma))

    def in_mode(self, mode: Mode, layout: Layout) -> Node:
        if mode.backward and self.gamma not in layout.frozen:
            return replace(self)
        return Pointwise(x=self.x, y=self.y, label=self.label, affine=self)

    def forward(self, emit: Emitter, inputs: Sequence[Ref], y: Output, backward: bool) -> None:
        emit.op("ScaleForward", x=inputs[0], scale=emit.variable(self.gamma), epilogue=y.epilogue, y=y.tensor)

    def backward(self, emit: Emitter, inputs: Sequence[Ref], dy: Ref, gradients: Sequence[Output]) -> None:
        (dx,) = gradients
        emit.op(
            "ScaleBackward",
            x=inputs[0],
            scale=emit.variable(self.gamma),
            dy=dy,
            epilogue=dx.epilogue,
            dx=dx.tensor,
            dscale=emit.gradient(self.gamma),
        )

    def export(self, out: Exporter) -> str:
        factors = out.variables[self.gamma.name]
        shaped = factors[None] if self.x.flat else factors[None, :, None, None]
        return out.op("Mul", out.names[self.x], out.constant(shaped, self.gamma.name))


@dataclass(eq=False, kw_only=True)
class Gating(Node):
    """x times its other operand, which is a vector for each sample."""

    def forward(self, emit: Emitter, inputs: Sequence[Ref], y: Output, backward: bool) -> None:
        x, gate = inputs
        emit.op("ScaleForward", x=x, scale=gate, epilogue=y.epilogue, y=y.tensor)

    def backward(self, emit: Emitter, inputs: Sequence[Ref], dy: Ref, gradients: Sequence[Output]) -> None:
        (x, gate), (dx, dgate) = inputs, gradients
        emit.op(
            "ScaleBackward",
            x=x,
            scale=gate,
            dy=dy,
            epilogue=dx.epilogue,
            scale_epilogue=dgate.epilogue,
            dx=dx.tensor,
            dscale=dgate.tensor,
        )

    def export(self, out: Exporter) -> str:
        gate = out.names[self.others[0]]
        if not self.x.flat:  # OpenCV 4.6 cannot unsqueeze two axes.
            gate = out.op("Reshape", gate, [0, self.x.c, 1, 1])
        return out.op("Mul", out.names[self.x], gate)
