"""The way into tokens, which are values of [1, tokens, channels], and out again: patches, positions, a class token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from minidnn.nn.conv import convolve
from minidnn.nn.layer import Example, Layer
from minidnn.nn.pool import Pooling
from minidnn.nn.window import Extent, Window
from minidnn.plan.emitter import Emitter, Ref
from minidnn.plan.exporter import Exporter
from minidnn.plan.graph import Graph
from minidnn.plan.node import Node, Output
from minidnn.plan.values import Value, Variable
from minidnn.util.specs import Count, Flag, SpecError

FIRST_DEVIATION = 0.02  # Of the positions and the class token: small beside the patches.


@dataclass(frozen=True, repr=False)
class PatchEmbedding(Layer, kind="patch_embedding"):
    """Makes a token of each square of `size` pixels, row by row. Pixels past the last whole square are left out."""

    channels: Count
    size: Extent

    def lower(self, graph: Graph, x: Value) -> Value:
        h, w = x.h // self.size, x.w // self.size
        if not h * w:
            raise SpecError(f"its input is {x.h}x{x.w}, smaller than a patch; make the patches smaller")
        grid = convolve(graph, x, Window(self.size, self.size, self.size), Value(h, w, self.channels), bias=True)
        return graph.add(Reshaping(x=grid, y=Value(1, h * w, self.channels)))

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example([cls(21, 4)], (13, 12, 3))]


@dataclass(frozen=True, repr=False)
class PositionEmbedding(Layer, kind="position_embedding"):
    """Adds a learnt vector to each token or pixel, after putting a learnt class token before them if asked to."""

    class_token: Flag = True

    def lower(self, graph: Graph, x: Value) -> Value:
        tokens = x.h * x.w + self.class_token
        positions = Variable("positions", "vector", (tokens, x.c), (1, 1, tokens, x.c), deviation=FIRST_DEVIATION)
        token = Variable("token", "vector", (x.c,), (1, 1, 1, x.c), deviation=FIRST_DEVIATION)
        node = Positioning(
            x=x,
            y=Value(1, tokens, x.c),
            positions=graph.declare(positions),
            token=graph.declare(token) if self.class_token else None,
        )
        return graph.add(node)

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example([cls()], (3, 4, 21))]


class ClassToken(Layer, kind="class_token"):
    """The first token, as a vector."""

    def lower(self, graph: Graph, x: Value) -> Value:
        return graph.add(FirstPixel(x=x, y=Value(1, 1, x.c, flat=True), window=Window(1, 1), average=True))

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example([cls()], (1, 9, 21))]


@dataclass(eq=False, kw_only=True)
class Reshaping(Node):
    """The same pixels in another height and width."""

    is_view: ClassVar[bool] = True

    def export(self, out: Exporter) -> str:
        return out.op("Reshape", out.names[self.x], [0, self.y.c, self.y.h, self.y.w])


@dataclass(eq=False, kw_only=True)
class Positioning(Node):
    positions: Variable
    token: Variable | None

    @property
    def trained(self) -> Variable:
        return self.positions

    def forward(self, emit: Emitter, inputs: Sequence[Ref], y: Output, backward: bool) -> None:
        emit.op(
            "PositionForward",
            x=inputs[0],
            token=emit.variable(self.token) if self.token else None,
            positions=emit.variable(self.positions),
            epilogue=y.epilogue,
            y=y.tensor,
        )

    def backward(self, emit: Emitter, inputs: Sequence[Ref], dy: Ref, gradients: Sequence[Output]) -> None:
        (dx,) = gradients
        emit.op(
            "PositionBackward",
            dy=dy,
            class_token=self.token is not None,
            epilogue=dx.epilogue,
            dx=dx.tensor,
            dpositions=emit.gradient(self.positions),
            dtoken=emit.gradient(self.token),
        )

    def export(self, out: Exporter) -> str:
        """The class token is a token of zeros, with the learnt one added to its position."""
        tokens = out.op("Reshape", out.names[self.x], [0, self.x.c, 1, self.x.h * self.x.w])
        positions = np.array(out.variables[self.positions.name])
        if self.token:
            tokens = out.op("Pad", tokens, [0, 0, 0, 1, 0, 0, 0, 0])
            positions[0] += out.variables[self.token.name]
        return out.op("Add", tokens, out.constant(positions.T[None, :, None], self.positions.name))


@dataclass(eq=False, kw_only=True)
class FirstPixel(Pooling):
    """A pool with a single window of one pixel."""

    def export(self, out: Exporter) -> str:
        return out.op("Flatten", out.op("Slice", out.read(self.x, flat=False), [0, 0], [1, 1], [2, 3]))
