"""What a list of layers costs, worked out with no device and no weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from minidnn.engine.store import FLAT_SPACES
from minidnn.nn.blueprint import Blueprint
from minidnn.nn.layer import Layer
from minidnn.nn.losses import CrossEntropy
from minidnn.plan.graph import Lowerable
from minidnn.plan.layout import Traits
from minidnn.plan.program import Plan
from minidnn.plan.task import Task
from minidnn.training.settings import Settings
from minidnn.util.tensors import format_bytes
from minidnn.util.text import aligned


@dataclass(frozen=True)
class Row:
    """A block's row counts nothing itself: the rows of its layers follow it. `flops` is one sample's forward pass."""

    number: str
    name: str
    layer: Lowerable
    shape: tuple[int, ...]
    parameters: int
    flops: int


@dataclass(frozen=True, repr=False)
class Summary:
    """FLOPs are those of convolutions and dense layers, for one sample. Bytes are for a batch, in fp32 with SGD."""

    rows: tuple[Row, ...]
    parameters: int
    flops: int
    training_flops: int
    batch_size: int
    training_bytes: int
    inference_bytes: int

    def __repr__(self) -> str:
        return "\n".join([*map(str.rstrip, aligned(self.table(), left=2)), self.memory])

    def table(self) -> list[tuple[str, ...]]:
        """A header, and the figures as text."""
        table: list[tuple[str, ...]] = [("", "layer", "output", "parameters", "FLOPs")]
        for row in self.rows:
            counts = (f"{count:,}" if count else "" for count in (row.parameters, row.flops))
            table.append((row.number, str(row.layer), "x".join(map(str, row.shape)), *counts))
        return [*table, ("", "total", "", f"{self.parameters:,}", f"{self.flops:,}")]

    @property
    def memory(self) -> str:
        training, inference = format_bytes(self.training_bytes), format_bytes(self.inference_bytes)
        return f"at batch {self.batch_size:,}: {training} to train, {inference} to predict"


def summarize(layers: Sequence[Layer], input_shape: Sequence[int], batch_size: int = 64) -> Summary:
    graph, settings = Blueprint(layers, input_shape).graph(), Settings(batch_size=batch_size)
    flops: Counter[str] = Counter()
    for node in graph.nodes:
        flops[node.label] += node.flops
    rows = tuple(
        Row(
            site.number,
            site.name,
            site.layer,
            site.output.shape,
            sum(variable.size for variable in site.tensors if variable.role != "statistic"),
            flops[site.name],
        )
        for site in graph.sites
    )
    layout = graph.layout(Traits())
    training = Plan(graph, layout, CrossEntropy().emit, 0, settings.task(batch_size, "u8", graph.input.c))
    inference = Plan(graph, layout, CrossEntropy().emit, 0, Task("output", batch_size, "u8", graph.input.c))

    def memory(plan: Plan) -> int:
        sizes = (4 * layout.size if space in FLAT_SPACES else ref.nbytes for space, ref in plan.spaces.items())
        return plan.arena_bytes + sum(sizes)

    return Summary(
        rows,
        parameters=sum(row.parameters for row in rows),
        flops=sum(row.flops for row in rows),
        training_flops=sum(op.flops for op in training.ops) // batch_size,
        batch_size=batch_size,
        training_bytes=memory(training),
        inference_bytes=memory(inference),
    )
