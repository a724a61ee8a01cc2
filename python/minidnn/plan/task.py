"""What tells one of a network's programs from another, and what the planner asks of a loss and an optimiser."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

from minidnn.plan.emitter import Emitter, Fields, Ref
from minidnn.plan.node import Mode
from minidnn.plan.values import Value, Variable
from minidnn.util.tensors import DType

type Goal = Literal["output", "statistics", "sensitivity", "gradients", "trace", "train"]


class Augmentation(Protocol):
    def op_fields(self) -> Fields: ...


class UpdateRule(Protocol):
    kind: ClassVar[str]
    state: ClassVar[tuple[str, ...]]

    @property
    def clip(self) -> float | None: ...
    def op_fields(self) -> Fields: ...


@dataclass(frozen=True)
class Task:
    """
    output       a value, as in inference
    statistics   sets the `measured` running statistics from the batch
    sensitivity  the backward pass through the layers as they are in inference, unfused, for values' gradients alone
    gradients    with the batch's statistics, and no dropout
    trace        the same unfused, keeping every value and its gradient
    train        with dropout and running statistics, and an update if there is an optimiser
    """

    goal: Goal
    rows: int
    source_type: DType
    source_channels: int
    start: Value | None = None  # What the source holds; the network's input by default.
    output: Value | None = None  # The network's own by default.
    mirrored: bool = False
    measured: frozenset[Variable] = frozenset()

    # In place of a loss, the table "output gradient" starts the backward pass, which goes on to `start`.
    given_gradient: bool = False
    watched: tuple[Value, ...] = ()  # Values that are kept with their gradients.

    # The sizes of the tables that feed it.
    steps: int = 1  # Of rates and of the log.
    batches: int = 1  # Of the order.
    samples: int = 0  # Of the source and targets; `rows * batches` by default.

    optimizer: UpdateRule | None = None
    augment: Augmentation | None = None
    smoothing: float = 0.0
    weighted: bool = False
    averaged: bool = False
    rate_factors: tuple[float, float, float] = (1, 1, 1)  # For the first layer, those between, and the last.
    share: float = 1.0  # Of a whole batch, for an epoch's short last one.
    checked: bool = False  # Whether the update waits until the host has seen the table "gradient squares".

    # Where ranks share a batch: its size, and the place of this rank's first row in it.
    global_rows: int = 0
    first: int = 0

    @property
    def table_rows(self) -> int:
        return self.samples or self.rows * self.batches

    @property
    def mode(self) -> Mode:
        return Mode(
            backward=self.goal not in ("output", "statistics"),
            dropout=self.goal == "train",
            batch_statistics=self.goal in ("gradients", "trace", "train"),
            running_share=self.share if self.goal == "train" else 0.0,
            measured=self.measured,
        )


# Writes a loss's op, given the outputs, their number, and the fields that every loss op has.
type Objective = Callable[[Emitter, Task, Ref, int, Fields], None]
