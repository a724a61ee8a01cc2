"""Dropout, and the node for all that is done to each value by itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from numpy.typing import NDArray

from minidnn.nn.layer import Example, Layer
from minidnn.plan.emitter import Emitter, Fields, Reader, Ref
from minidnn.plan.exporter import Exporter
from minidnn.plan.graph import Graph
from minidnn.plan.layout import Layout
from minidnn.plan.node import Mode, Node, Output
from minidnn.plan.values import Value, Variable
from minidnn.util.specs import BelowOne


@dataclass(frozen=True, repr=False)
class Dropout(Layer, kind="dropout"):
    """In training, zeroes each value with probability p and scales the others by 1 / (1 - p)."""

    p: BelowOne = 0.5

    def __repr__(self) -> str:
        return f"Dropout({self.p})"

    def lower(self, graph: Graph, x: Value) -> Value:
        return graph.add(Pointwise(x=x, y=replace(x), drop=self.p))

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example([cls(0.3)], (7, 6, 21))]


class Affine(Protocol):
    """A scale and a shift for each channel, which the host works out from variables that do not change meanwhile."""

    @property
    def gamma(self) -> Variable:
        """One of those variables, with a value for each channel."""

    def scale(self, read: Reader) -> NDArray[Any]: ...

    def shift(self, read: Reader, bias: NDArray[Any] | float = 0.0) -> NDArray[Any]:
        """Where `bias` is added before the scale."""


@dataclass(eq=False, kw_only=True)
class Pointwise(Node):
    """Dropout, a fixed scale and shift, or only an epilogue."""

    drop: float = 0.0
    affine: Affine | None = None
    clears_padding: bool = False
    _scale: Ref | None = None

    @property
    def is_bare(self) -> bool:
        return not (self.drop or self.affine or self.clears_padding)

    def in_mode(self, mode: Mode, layout: Layout) -> Node:
        is_padded = layout.channels(self.x) > self.x.c
        return replace(self, drop=self.drop if mode.dropout else 0.0, clears_padding=self.clears_padding and is_padded)

    def forward(self, emit: Emitter, inputs: Sequence[Ref], y: Output, backward: bool) -> None:
        shift = None
        if self.affine:
            self._scale = emit.derived(self.affine.gamma, self.affine.scale, "scale")
            shift = emit.derived(self.affine.gamma, self.affine.shift, "shift")
        elif self.clears_padding:
            self._scale, shift = emit.constant(self.x.c, 1.0), emit.constant(self.x.c, 0.0)
        fields = {"scale": self._scale, "shift": shift, **self._mask(emit)}
        emit.op("PointwiseForward", x=inputs[0], epilogue=y.epilogue, y=y.tensor, **fields)

    def backward(self, emit: Emitter, inputs: Sequence[Ref], dy: Ref, gradients: Sequence[Output]) -> None:
        (dx,) = gradients
        emit.op("PointwiseBackward", dy=dy, scale=self._scale, epilogue=dx.epilogue, dx=dx.tensor, **self._mask(emit))

    def export(self, out: Exporter) -> str:
        return out.read(self.x, self.y.flat)

    def _mask(self, emit: Emitter) -> Fields:
        return {"drop": self.drop, "stream": emit.stream(self.place)} if self.drop else {}
