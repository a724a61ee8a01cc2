"""A block whose input is added to its output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from minidnn.nn.batch_norm import BatchNorm
from minidnn.nn.conv import Conv, Dense
from minidnn.nn.layer import Layer, layers_from_data
from minidnn.nn.pointwise import Pointwise
from minidnn.plan.graph import Graph
from minidnn.plan.values import Value
from minidnn.util.specs import Flag, SpecError, optional


@dataclass(frozen=True, repr=False)
class Residual(Layer, kind="residual"):
    """layers(x) + shortcut(x).

    With no shortcut given, x is added as it is. If the layers change the shape, or with `projection`, it first passes
    through a strided 1x1 convolution (a dense layer, if they end in a vector), and a batch normalisation if they have
    one.
    """

    is_block = True

    layers: Annotated[Sequence[Layer], lambda _, layers: layers_from_data(layers)]
    projection: Flag = False
    shortcut: Annotated[Sequence[Layer] | None, optional(lambda _, layers: layers_from_data(layers))] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.projection and self.shortcut:
            raise SpecError("Residual takes a projection or a shortcut, not both", ("projection",))

    @property
    def inner(self) -> Sequence[Layer]:
        return (*self.layers, *(self.shortcut or ()))

    def __str__(self) -> str:
        return f"Residual({len(self.layers)} layer{'s' * (len(self.layers) > 1)})"

    def lower(self, graph: Graph, x: Value) -> Value:
        y = graph.chain(self.layers, x)
        last, other = y, x
        if self.shortcut or self.projection or not _alike(x, y):
            last, other = graph.chain(self.shortcut or self._projection(x, y), x, "shortcut."), y
            if not _alike(last, y):
                raise SpecError(f"its layers give {y} and its shortcut gives {last}, which cannot be added")
        # The branch that runs last is the sum's x, so that its op can do the adding.
        return graph.add(Pointwise(x=last, addend=other, y=replace(y)))

    def _projection(self, x: Value, y: Value) -> list[Layer]:
        norm = [replace(layer, scale=1.0) for layer in self.layers if isinstance(layer, BatchNorm)][:1]
        if y.flat:
            return [Dense(y.c, bias=not norm), *norm]
        stride = max(-(-x.h // y.h), -(-x.w // y.w))
        if (-(-x.h // stride), -(-x.w // stride)) != (y.h, y.w):
            raise SpecError(
                f"its layers turn {x.h}x{x.w} pixels into {y.h}x{y.w}, which no stride does to the shortcut; "
                "give them padding='same'"
            )
        return [Conv(y.c, 1, stride, bias=not norm), *norm]


def _alike(a: Value, b: Value) -> bool:
    return (a.h, a.w, a.c) == (b.h, b.w, b.c)
