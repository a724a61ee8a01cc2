"""Layer normalisation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from minidnn.nn.layer import Example, Layer
from minidnn.plan.emitter import Emitter, Fields, Ref
from minidnn.plan.exporter import Exporter
from minidnn.plan.graph import Graph
from minidnn.plan.node import Node, Output
from minidnn.plan.values import Value, Variable
from minidnn.util.specs import Positive


@dataclass(frozen=True, repr=False)
class LayerNorm(Layer, kind="layer_norm"):
    """Normalises each pixel, token or vector over its channels, and then scales and shifts each channel."""

    epsilon: Positive = 1e-6

    def lower(self, graph: Graph, x: Value) -> Value:
        gamma, beta = graph.vector("weight", x.c, 1.0), graph.vector("bias", x.c)
        return graph.add(LayerNormalizing(x=x, y=replace(x), gamma=gamma, beta=beta, epsilon=self.epsilon))

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example([cls()], (7, 6, 21)), Example([cls()], (1, 9, 1030))]


@dataclass(eq=False, kw_only=True)
class LayerNormalizing(Node):
    gamma: Variable
    beta: Variable
    epsilon: float
    _statistics: Fields = field(default_factory=dict)

    @property
    def trained(self) -> Variable:
        return self.gamma

    def forward(self, emit: Emitter, inputs: Sequence[Ref], y: Output, backward: bool) -> None:
        pixels = (emit.rows, self.x.h, self.x.w, 1)
        self._statistics = {"mean": emit.scratch(*pixels), "inverse_std": emit.scratch(*pixels)} if backward else {}
        emit.op(
            "LayerNormForward",
            x=inputs[0],
            channels=self.x.c,
            gamma=emit.variable(self.gamma),
            beta=emit.variable(self.beta),
            epsilon=self.epsilon,
            epilogue=y.epilogue,
            y=y.tensor,
            **self._statistics,
        )

    def backward(self, emit: Emitter, inputs: Sequence[Ref], dy: Ref, gradients: Sequence[Output]) -> None:
        (dx,) = gradients
        emit.op(
            "LayerNormBackward",
            x=inputs[0],
            dy=dy,
            channels=self.x.c,
            gamma=emit.variable(self.gamma),
            epilogue=dx.epilogue,
            dx=dx.tensor,
            dgamma=emit.gradient(self.gamma),
            dbeta=emit.gradient(self.beta),
            **self._statistics,
        )

    def export(self, out: Exporter) -> str:
        """ONNX normalises the last axis, so an image's channels go there and back."""
        x = out.names[self.x] if self.x.flat else out.op("Transpose", out.names[self.x], perm=[0, 2, 3, 1])
        y = out.op("LayerNormalization", x, out.variable(self.gamma), out.variable(self.beta), epsilon=self.epsilon)
        return y if self.x.flat else out.op("Transpose", y, perm=[0, 3, 1, 2])
