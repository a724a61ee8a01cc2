"""Multi-head self-attention."""

from collections.abc import Sequence
from dataclasses import dataclass

from minidnn.nn.conv import Conv
from minidnn.nn.layer import Example, Layer
from minidnn.plan.emitter import Emitter, Fields, Ref
from minidnn.plan.exporter import Exporter
from minidnn.plan.graph import Graph
from minidnn.plan.layout import Layout
from minidnn.plan.node import Mode, Node, Output
from minidnn.plan.values import Value
from minidnn.util.specs import Count, SpecError

MAX_HEAD_SIZE = 256


@dataclass(frozen=True, repr=False)
class Attention(Layer, kind="attention"):
    """Self-attention among a sample's tokens or pixels, with the channels shared out among the heads.

    Inside it, `conv1` gives the queries, keys and values side by side, and `conv2` is the projection.
    """

    heads: Count

    def lower(self, graph: Graph, x: Value) -> Value:
        if x.c % self.heads:
            raise SpecError(f"its input has {x.c} channels, which {self.heads} heads cannot share equally")
        if x.c > self.heads * MAX_HEAD_SIZE:
            raise SpecError(
                f"each head would have {x.c // self.heads} channels, and the limit is {MAX_HEAD_SIZE}; use more heads"
            )
        qkv = graph.chain([Conv(3 * x.c, 1)], x)
        attended = graph.add(Attending(x=qkv, y=Value(x.h, x.w, x.c), heads=self.heads))
        return graph.chain([Conv(x.c, 1)], attended)

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example([cls(2)], (1, 70, 2 * size)) for size in (5, 64, 80)]


@dataclass(eq=False, kw_only=True)
class Attending(Node):
    heads: int
    _results: Fields | None = None

    @property
    def head_size(self) -> int:
        return self.y.c // self.heads

    @property
    def tokens(self) -> int:
        return self.y.h * self.y.w

    @property
    def flops(self) -> int:
        return 4 * self.tokens**2 * self.y.c

    def absorb(self, after: Node, mode: Mode, layout: Layout) -> bool:
        return False  # Its ops have no epilogue.

    def forward(self, emit: Emitter, inputs: Sequence[Ref], y: Output, backward: bool) -> None:
        log_sum = emit.scratch(emit.rows, 1, self.heads, self.tokens) if backward else None
        self._results = {"y": y.tensor, "log_sum": log_sum}
        emit.op(
            "AttentionForward",
            emit.rows * self.flops,
            qkv=inputs[0],
            heads=self.heads,
            head_size=self.head_size,
            **self._results,
        )

    def backward(self, emit: Emitter, inputs: Sequence[Ref], dy: Ref, gradients: Sequence[Output]) -> None:
        emit.op(
            "AttentionBackward",
            2 * emit.rows * self.flops,
            qkv=inputs[0],
            heads=self.heads,
            head_size=self.head_size,
            dy=dy,
            dqkv=gradients[0].tensor,
            **(self._results or {}),
        )

    def export(self, out: Exporter) -> str:
        """Queries, keys and values are each [n, heads, head size, tokens]."""
        heads = self.heads
        qkv = out.op("Reshape", out.names[self.x], [0, 3 * heads, self.head_size, self.tokens])
        q, k, v = (out.op("Slice", qkv, [part * heads], [(part + 1) * heads], [1]) for part in range(3))
        q = out.op("Transpose", out.op("Mul", q, self.head_size**-0.5), perm=[0, 1, 3, 2])
        weights = out.op("Softmax", out.op("MatMul", q, k))
        y = out.op("MatMul", v, out.op("Transpose", weights, perm=[0, 1, 3, 2]))
        return out.op("Reshape", y, [0, self.y.c, self.y.h, self.y.w])
