"""Convolution, and with it the dense layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from minidnn.nn.activations import SiLU
from minidnn.nn.layer import Example, Layer
from minidnn.nn.pointwise import Affine, Pointwise
from minidnn.nn.pool import Pooling
from minidnn.nn.window import Extent, Padding, Window, cover, slide
from minidnn.plan.emitter import Emitter, Ref
from minidnn.plan.exporter import Exporter
from minidnn.plan.graph import Graph
from minidnn.plan.layout import Layout
from minidnn.plan.node import Mode, Node, Output
from minidnn.plan.values import Value, Variable
from minidnn.util.specs import Count, Flag

FEW_CHANNELS = 7  # Padding these to a whole vector never pays.
WINOGRAD_GAIN = 0.45  # Its speed-up of a first layer, for each window that reads a pixel. Measured.


@dataclass(frozen=True, repr=False)
class Conv(Layer, kind="conv"):
    """A convolution with square filters. `padding="same"` gives ceil(input / stride) pixels each way."""

    filters: Count
    size: Extent
    stride: Extent = 1
    padding: Padding = 0
    bias: Flag = True

    def lower(self, graph: Graph, x: Value) -> Value:
        window, h, w = slide(x, self.size, self.stride, self.padding, "filter")
        return convolve(graph, x, window, Value(h, w, self.filters), self.bias)

    @classmethod
    def examples(cls) -> Sequence[Example]:
        """Shapes that end in a partial tile each way, after at least one whole one."""
        return [
            Example([cls(136, 3, padding=1), SiLU()], (9, 9, 24)),
            Example([cls(20, 2, stride=2, padding=1)], (9, 9, 136)),
            Example([cls(72, 1)], (9, 9, 40)),
        ]


@dataclass(frozen=True, repr=False)
class Dense(Layer, kind="dense"):
    """A fully connected layer. It flattens its input in height, width, channel order."""

    units: Count
    bias: Flag = True

    def lower(self, graph: Graph, x: Value) -> Value:
        return convolve(graph, x, cover(x), Value(1, 1, self.units, flat=True), self.bias)

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example([cls(40), SiLU()], (2, 2, 70))]


def convolve(graph: Graph, x: Value, window: Window, y: Value, bias: bool) -> Value:
    weight = graph.weight(x, window.h, window.w, y.c, matrix=y.flat)
    vector = graph.vector("bias", y.c) if bias else None
    return graph.add(Convolution(x=x, y=y, window=window, weight=weight, bias=vector, pixels=y.h * y.w))


def folded_operands(
    emit: Emitter, weight: Variable, bias: Variable | None, affine: Affine | None
) -> tuple[Ref, Ref | None]:
    """A filter and its bias, with the scale and shift that follow them multiplied in."""
    if affine is None:
        return emit.variable(weight), emit.variable(bias) if bias else None
    return (
        emit.derived(weight, lambda read: read(weight) * affine.scale(read)),
        emit.derived(affine.gamma, lambda read: affine.shift(read, read(bias) if bias else 0.0), "folded shift"),
    )


@dataclass(eq=False, kw_only=True)
class Convolution(Node):
    """A dense layer too: its window covers the whole input."""

    window: Window
    weight: Variable
    bias: Variable | None
    pixels: int  # Of the output, before any pooling.
    pool: bool = False
    folded: Affine | None = None
    _argmax: Ref | None = None

    @property
    def trained(self) -> Variable:
        return self.weight

    @property
    def flops(self) -> int:
        return 2 * self.pixels * self.weight.size

    @property
    def writes_fp32(self) -> bool:
        return not self.has_epilogue and not self.pool

    def prefers_thin_input(self, waste: float) -> bool:
        gain = WINOGRAD_GAIN * self.window.h * self.window.w / self.window.stride**2  # It needs whole vectors.
        return self.x.c <= FEW_CHANNELS or (self.pixels > 1 and waste > gain)

    def absorb(self, after: Node, mode: Mode, layout: Layout) -> bool:
        if not self.has_epilogue and not self.pool:
            if isinstance(after, Pointwise) and after.affine and not self.folded and not mode.backward:
                self.folded = after.affine
                return True
            if isinstance(after, Pooling) and after.halves:
                channels = layout.channels(self.x), layout.channels(self.y)
                self.pool = layout.traits.fuses_pool(self.window._asdict(), self.x.h, self.x.w, *channels)
                return self.pool
        return super().absorb(after, mode, layout)

    def forward(self, emit: Emitter, inputs: Sequence[Ref], y: Output, backward: bool) -> None:
        weight, bias = folded_operands(emit, self.weight, self.bias, self.folded)
        self._argmax = emit.temporary(self.y, "u16") if backward and self.pool else None
        emit.op(
            "ConvForward",
            emit.rows * self.flops,
            x=inputs[0],
            w=weight,
            bias=bias,
            window=self.window._asdict(),
            pool=self.pool,
            argmax=self._argmax,
            steady_weights=emit.steady,
            epilogue=y.epilogue,
            y=y.tensor,
        )

    def backward(self, emit: Emitter, inputs: Sequence[Ref], dy: Ref, gradients: Sequence[Output]) -> None:
        (dx,), dw = gradients, emit.gradient(self.weight)
        emit.op(
            "ConvBackward",
            emit.rows * self.flops * (bool(dx.tensor) + bool(dw)),
            x=inputs[0],
            w=emit.variable(self.weight),
            dy=dy,
            window=self.window._asdict(),
            argmax=self._argmax,
            epilogue=dx.epilogue,
            dx=dx.tensor,
            dw=dw,
            dbias=emit.gradient(self.bias),
        )

    def export(self, out: Exporter) -> str:
        weight = out.variables[self.weight.name].reshape(self.weight.block).transpose(3, 2, 0, 1)
        operands = [out.constant(weight.reshape(self.y.c, -1) if self.y.flat else weight, self.weight.name)]
        operands += [out.variable(self.bias)] if self.bias else []
        if self.y.flat:
            return out.op("Gemm", out.read(self.x, flat=True), *operands, transB=1)
        return out.op("Conv", out.read(self.x, flat=False), *operands, **self.window.onnx_attributes(self.x, self.y))
