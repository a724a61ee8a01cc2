"""Ops whose tensors are not yet bound to memory, and the emitter that nodes write them to."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from minidnn.plan.layout import Layout
from minidnn.plan.values import Shape, Value, Variable
from minidnn.util import tensors
from minidnn.util.tensors import DType

ARENA = "arena"

type Fields = dict[str, Any]
type Phase = Literal["input", "forward", "loss", "backward", "update"]
type Reader = Callable[[Variable], NDArray[Any]]
type Recipe = Callable[[Reader], NDArray[Any]]


@dataclass(eq=False)
class Ref:
    """A tensor in the buffer named `space`. Those in the arena get their offsets once all ops are known."""

    space: str
    dtype: DType
    shape: Shape
    offset: int = 0
    base: "Ref | None" = None  # The tensor whose memory this one sees, from `offset` bytes into it.

    @property
    def owner(self) -> "Ref":
        return self.base or self

    def reshaped(self, shape: Shape) -> "Ref":
        return Ref(self.space, self.dtype, shape, self.offset if self.base else 0, self.owner)

    def rows(self, rows: range) -> "Ref":
        part = self.reshaped((len(rows), *self.shape[1:]))
        part.offset += tensors.nbytes(self.dtype, (rows.start, *self.shape[1:]))
        return part

    @property
    def address(self) -> int:
        return self.offset + (self.base.offset if self.base else 0)

    @property
    def nbytes(self) -> int:
        return tensors.nbytes(self.dtype, self.shape)


def refs_in(fields: Mapping[str, Any]) -> Iterator[Ref]:
    """The tensors whose memory these fields use."""
    for value in fields.values():
        if isinstance(value, Ref):
            yield value.owner
        elif isinstance(value, dict):
            yield from refs_in(value)


@dataclass(frozen=True)
class PlannedOp:
    """An op of include/minidnn/ops/. `flops` counts a matrix product's multiplications and additions, unpadded."""

    name: str
    fields: Fields
    layer: str
    phase: Phase
    flops: int


class Emitter:
    """Collects the ops of one program, and hands out the tensors that they use."""

    def __init__(self, layout: Layout, rows: int, seed: int, first: int, steady: bool, learns: bool) -> None:
        self.layout, self.rows = layout, rows
        self.steady = steady  # Whether the weights stay the same from run to run.
        self.learns = learns  # Whether the variables' gradients are wanted.
        self.ops: list[PlannedOp] = []
        self.recipes: dict[Ref, Recipe] = {}
        self.clock = Ref("clock", "i32", (1, 1, 1, 2))
        self.layer = ""
        self.phase: Phase = "input"
        self.first = first  # The place of row 0 in the whole batch.
        self._seed = seed

    def op(self, name: str, flops: int = 0, /, **fields: Any) -> None:
        self.ops.append(PlannedOp(name, fields, self.layer, self.phase, flops))

    def temporary(self, value: Value, dtype: DType | None = None) -> Ref:
        """A batch of that value's shape, in the arena."""
        shape = (self.rows, value.h, value.w, self.layout.channels(value))
        return Ref(ARENA, dtype or self.layout.traits.activation_type, shape)

    def scratch(self, *shape: int) -> Ref:
        """An fp32 tensor in the arena, unpadded. Missing axes are leading ones."""
        n, h, w, c = (1, 1, 1, *shape)[-4:]
        return Ref(ARENA, "f32", (n, h, w, c))

    def per_channel(self, value: Value) -> Ref:
        return self.scratch(self.layout.channels(value))

    def variable(self, variable: Variable) -> Ref:
        """A variable as kernels read it: on a bf16 device, a weight comes from the mirror."""
        if self._dtype(variable) == "bf16":
            return Ref("mirror", "bf16", self.layout.padded(variable), 2 * self.layout.offsets[variable])
        return Ref("parameters", "f32", self.layout.padded(variable), 4 * self.layout.offsets[variable])

    def gradient(self, variable: Variable | None) -> Ref | None:
        """Where a variable's gradient goes, unless it is absent or frozen."""
        if variable is None or not self.learns or variable in self.layout.frozen:
            return None
        return Ref("gradients", "f32", self.layout.padded(variable), 4 * self.layout.offsets[variable])

    def derived(self, like: Variable, recipe: Recipe, use: str = "folded") -> Ref:
        """A tensor that stands in for a variable. The host computes it anew when the variables have changed."""
        ref = Ref(f"{use} {like.name}", self._dtype(like), self.layout.padded(like))
        self.recipes[ref] = recipe
        return ref

    def constant(self, channels: int, fill: float) -> Ref:
        """A vector that holds `fill` in that many channels, and zero in their padding."""
        shape = (1, 1, 1, tensors.round_up(channels, self.layout.traits.channel_multiple))
        return self.fixed(f"{channels} channels at {fill}", np.full(channels, fill), shape)

    def fixed(self, name: str, values: NDArray[Any], shape: Shape) -> Ref:
        """An fp32 tensor that always holds these values. All programs share the one of that name."""
        ref = Ref(name, "f32", shape)
        self.recipes[ref] = lambda _: values
        return ref

    def stream(self, place: int) -> Fields:
        """The random stream of the layer at that place in the graph; the input's is 0."""
        return {"clock": self.clock, "key": (self._seed * 0x9E3779B97F4A7C15 + place) % 2**64, "first": self.first}

    def _dtype(self, variable: Variable) -> DType:
        return self.layout.traits.activation_type if variable.role == "weight" else "f32"
