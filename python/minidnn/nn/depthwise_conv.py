"""Depthwise convolution."""

from collections.abc import Sequence
from dataclasses import dataclass

from minidnn.nn.activations import SiLU
from minidnn.nn.conv import Convolution, folded_operands
from minidnn.nn.layer import Example, Layer
from minidnn.nn.pool import Pooling
from minidnn.nn.window import Extent, Padding, slide
from minidnn.plan.emitter import Emitter, Ref
from minidnn.plan.exporter import Exporter
from minidnn.plan.graph import Graph
from minidnn.plan.layout import Layout
from minidnn.plan.node import Mode, Node, Output
from minidnn.plan.values import Value, Variable
from minidnn.util.specs import Flag


@dataclass(frozen=True, repr=False)
class DepthwiseConv(Layer, kind="depthwise_conv"):
    """A convolution with one square filter for each channel, which reads that channel alone."""

    size: Extent
    stride: Extent = 1
    padding: Padding = 0
    bias: Flag = True

    def lower(self, graph: Graph, x: Value) -> Value:
        window, h, w = slide(x, self.size, self.stride, self.padding, "filter")
        shape, block = (self.size, self.size, x.c), (self.size, self.size, 1, x.c)
        weight = graph.declare(Variable("weight", "weight", shape, block))
        bias = graph.vector("bias", x.c) if self.bias else None
        return graph.add(Depthwise(x=x, y=Value(h, w, x.c), window=window, weight=weight, bias=bias, pixels=h * w))

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example([cls(7, padding=3), SiLU()], (20, 20, 24)),
            Example([cls(5, stride=2, padding=2)], (20, 20, 24)),
        ]


@dataclass(eq=False, kw_only=True)
class Depthwise(Convolution):
    @property
    def writes_fp32(self) -> bool:
        return False

    def prefers_thin_input(self, waste: float) -> bool:
        return False

    def absorb(self, after: Node, mode: Mode, layout: Layout) -> bool:
        return not isinstance(after, Pooling) and super().absorb(after, mode, layout)

    def forward(self, emit: Emitter, inputs: Sequence[Ref], y: Output, backward: bool) -> None:
        weight, bias = folded_operands(emit, self.weight, self.bias, self.folded)
        emit.op(
            "DepthwiseForward",
            emit.rows * self.flops,
            x=inputs[0],
            w=weight,
            bias=bias,
            window=self.window._asdict(),
            epilogue=y.epilogue,
            y=y.tensor,
        )

    def backward(self, emit: Emitter, inputs: Sequence[Ref], dy: Ref, gradients: Sequence[Output]) -> None:
        (dx,), dw = gradients, emit.gradient(self.weight)
        emit.op(
            "DepthwiseBackward",
            emit.rows * self.flops * (bool(dx.tensor) + bool(dw)),
            x=inputs[0],
            w=emit.variable(self.weight),
            dy=dy,
            window=self.window._asdict(),
            epilogue=dx.epilogue,
            dx=dx.tensor,
            dw=dw,
            dbias=emit.gradient(self.bias),
        )

    def export(self, out: Exporter) -> str:
        weight = out.variables[self.weight.name].transpose(2, 0, 1)[:, None]
        operands = [out.constant(weight, self.weight.name)]
        operands += [out.variable(self.bias)] if self.bias else []
        geometry = self.window.onnx_attributes(self.x, self.y)
        return out.op("Conv", out.read(self.x, flat=False), *operands, group=self.x.c, **geometry)
