"""Max and average pooling."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

from minidnn.nn.layer import Example, Layer
from minidnn.nn.window import MAX_EXTENT, Extent, Padding, Window, cover, slide
from minidnn.plan.emitter import Emitter, Ref
from minidnn.plan.exporter import Exporter
from minidnn.plan.graph import Graph
from minidnn.plan.node import Node, Output
from minidnn.plan.values import Value
from minidnn.util.specs import SpecError, optional, refuse, whole, within

MAX_POOL_CELLS = 2**16  # The winner's place is kept in 16 bits.


@dataclass(frozen=True, repr=False)
class _Pool(Layer):
    average: ClassVar[bool]

    size: Extent
    stride: Annotated[int | None, optional(whole(1, MAX_EXTENT))] = None
    padding: Padding = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stride is None:
            object.__setattr__(self, "stride", self.size)
        if isinstance(self.padding, int) and self.padding >= self.size:
            with within("padding"):
                raise refuse(f"{type(self).__name__}'s padding", f"smaller than its size, {self.size}", self.padding)

    def __repr__(self) -> str:
        """Without the stride, where that is the size."""
        return re.sub(rf", stride={self.size}\b", "", super().__repr__())

    def lower(self, graph: Graph, x: Value) -> Value:
        window, h, w = slide(x, self.size, self.stride or self.size, self.padding, "window")
        return _pool(graph, x, window, Value(h, w, x.c), self.average)

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example([cls(3, stride=2, padding=1)], (7, 6, 21))]


class MaxPool(_Pool, kind="max_pool"):
    """The largest value of each window. The stride is the size unless given."""

    average = False


class AvgPool(_Pool, kind="avg_pool"):
    """The mean of each window, padding left out. The stride is the size unless given."""

    average = True


class _GlobalPool(Layer):
    average: ClassVar[bool]

    def lower(self, graph: Graph, x: Value) -> Value:
        return _pool(graph, x, cover(x), Value(1, 1, x.c, flat=True), self.average)

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example([cls()], (7, 6, 21))]


class GlobalAvgPool(_GlobalPool, kind="global_avg_pool"):
    """Each channel's mean over the whole image."""

    average = True


class GlobalMaxPool(_GlobalPool, kind="global_max_pool"):
    """Each channel's largest value over the whole image."""

    average = False


def _pool(graph: Graph, x: Value, window: Window, y: Value, average: bool) -> Value:
    if not average and window.h * window.w > MAX_POOL_CELLS:
        raise SpecError(f"its window is {window.h}x{window.w}, over {MAX_POOL_CELLS:,} cells; pool in two stages")
    return graph.add(Pooling(x=x, y=y, window=window, average=average))


@dataclass(eq=False, kw_only=True)
class Pooling(Node):
    window: Window
    average: bool
    _argmax: Ref | None = None

    @property
    def picks_largest(self) -> bool:
        return not self.average

    @property
    def halves(self) -> bool:
        """Whether it is the 2x2 max pool that a convolution may take in."""
        unpadded = (self.y.h, self.y.w) == (self.x.h // 2, self.x.w // 2)
        return not self.average and self.window == Window(2, 2, 2) and unpadded

    def forward(self, emit: Emitter, inputs: Sequence[Ref], y: Output, backward: bool) -> None:
        self._argmax = emit.temporary(self.y, "u16") if backward and not self.average else None
        emit.op(
            "PoolForward",
            x=inputs[0],
            window=self.window._asdict(),
            average=self.average,
            argmax=self._argmax,
            epilogue=y.epilogue,
            y=y.tensor,
        )

    def backward(self, emit: Emitter, inputs: Sequence[Ref], dy: Ref, gradients: Sequence[Output]) -> None:
        (dx,), window = gradients, self.window._asdict()
        emit.op("PoolBackward", dy=dy, window=window, argmax=self._argmax, epilogue=dx.epilogue, dx=dx.tensor)

    def export(self, out: Exporter) -> str:
        kind, x = "AveragePool" if self.average else "MaxPool", out.read(self.x, flat=False)
        if self.y.flat:
            return out.op("Flatten", out.op(f"Global{kind}", x))
        return out.op(kind, x, **self.window.onnx_attributes(self.x, self.y))
