"""What a list of layers costs, worked out with no device and no weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from minidnn.engine.store import FLAT_SPACES
from minidnn.nn.blueprint import Blueprint
from minidnn.nn.layer import Layer
from minidnn.plan.layout import Layout, Traits
from minidnn.plan.program import Plan, Task, training_task
from minidnn.training.settings import Settings
from minidnn.util.tensors import format_bytes
from minidnn.util.text import aligned


@dataclass(frozen=True)
class Row:
    """A block's row counts nothing itself: the rows of its layers follow it. `flops` is one sample's forward pass."""

    number: str
    name: str
    layer: Layer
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
        table: list[tuple[str, ...]] = [("", "layer", "output", "parameters", "FLOPs")]
        for row in self.rows:
            counts = (f"{count:,}" if count else "" for count in (row.parameters, row.flops))
            table.append((row.number, str(row.layer), "x".join(map(str, row.shape)), *counts))
        table.append(("", "total", "", f"{self.parameters:,}", f"{self.flops:,}"))
        memory = (
            f"at batch {self.batch_size:,}: {format_bytes(self.training_bytes)} to train, "
            f"{format_bytes(self.inference_bytes)} to predict"
        )
        return "\n".join([*map(str.rstrip, aligned(table, left=2)), memory])


def summarize(layers: Sequence[Layer], input_shape: Sequence[int], batch_size: int = 64) -> Summary:
    graph, settings = Blueprint(layers, input_shape).graph(), Settings(batch_size=batch_size)
    flops = {node.label: node.flops for node in graph.nodes}
    rows = tuple(
        Row(
            site.number,
            site.name,
            site.layer,
            site.output.shape,
            sum(variable.size for variable in site.tensors if variable.role != "statistic"),
            flops.get(site.name, 0),
        )
        for site in graph.sites
    )
    layout = Layout(graph, Traits())
    training = Plan(layout, "cross_entropy", 0, training_task(settings, batch_size, "u8", graph.input.c))
    inference = Plan(layout, "cross_entropy", 0, Task("probabilities", batch_size, "u8", graph.input.c))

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
