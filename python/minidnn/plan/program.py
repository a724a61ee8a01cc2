"""A whole program, from gathering a batch to updating the weights, as a list of ops."""

from dataclasses import dataclass
from typing import Literal

from minidnn.plan import arena, fusion
from minidnn.plan.backward import Backward
from minidnn.plan.emitter import ARENA, Emitter, Ref, refs_in
from minidnn.plan.graph import Value
from minidnn.plan.layout import Layout
from minidnn.plan.nodes import Convolution, Fields, Mode, Node
from minidnn.training.optimizers import Optimizer
from minidnn.training.settings import Augment, Settings
from minidnn.util.tensors import DType

Loss = Literal["cross_entropy", "mse"]

_MODES = {
    "probabilities": Mode(),
    "output": Mode(),
    "statistics": Mode(batch_statistics=True, running_statistics=True, afresh=True),
    "gradients": Mode(batch_statistics=True),
    "trace": Mode(batch_statistics=True),
    "train": Mode(dropout=True, batch_statistics=True, running_statistics=True),
}


@dataclass(frozen=True)
class Task:
    """Everything that tells one of a network's programs from another."""

    # "statistics" sets batch normalisation's running ones from the batch. A trace is gradients, unfused.
    goal: Literal["probabilities", "output", "statistics", "gradients", "trace", "train"]
    rows: int
    source_type: DType
    source_channels: int
    output: Value | None = None  # For the goal "output"; the network's own by default.
    mirrored: bool = False

    # The sizes of the tables that feed it.
    steps: int = 1  # Of rates and of the log.
    batches: int = 1  # Of the order.
    samples: int = 0  # Of the source and targets; `rows * batches` by default.

    optimizer: Optimizer | None = None
    augment: Augment | None = None
    smoothing: float = 0.0
    weighted: bool = False
    averaged: bool = False

    # Where ranks share a batch: its size, and the place of this rank's first row in it.
    global_rows: int = 0
    first: int = 0


def training_task(settings: Settings, rows: int, source_type: DType, source_channels: int) -> Task:
    return Task(
        "train",
        rows,
        source_type,
        source_channels,
        optimizer=settings.optimizer,
        augment=settings.augment,
        smoothing=settings.label_smoothing,
        weighted=settings.class_weights is not None,
        averaged=settings.average is not None,
    )


class Plan:
    """The ops of a task, with the arena packed. A rank with no rows of a batch only updates."""

    def __init__(self, layout: Layout, loss: Loss, seed: int, task: Task) -> None:
        self.task = task
        self.result: Ref | None = None  # What an inference program computes.
        self.values: dict[Value, Ref] = {}
        self.gradients: dict[Value, Ref] = {}
        self._layout, self._loss = layout, loss
        self._trains = task.goal in ("gradients", "trace", "train")
        self._emit = emit = Emitter(layout, task.rows, seed, task.first, steady=not self._trains)
        self.samples = task.samples or task.rows * task.batches
        self._batch = {"clock": emit.clock, "order": Ref("order", "i32", (task.batches, 1, 1, task.rows))}

        if task.rows:
            self._compute()
        if task.optimizer:
            self._update(task.optimizer)

        self.ops, self.recipes = emit.ops, emit.recipes
        kept = [*self.values.values(), *self.gradients.values()] if task.goal == "trace" else []
        self.arena_bytes = arena.pack(self.ops, [*kept, self.result] if self.result else kept)
        # The tensors that have a buffer to themselves, by its name; for the flat buffers, any one of their views.
        self.spaces = {ref.space: ref for op in self.ops for ref in refs_in(op.fields) if ref.space != ARENA}

    def _compute(self) -> None:
        task, layout, emit = self.task, self._layout, self._emit
        mode, fused = _MODES[task.goal], task.goal != "trace"
        nodes = fusion.leading_to(layout.graph.nodes, task.output or layout.graph.output)
        nodes = [node.in_mode(mode, layout) for node in nodes]
        if fused:
            nodes = fusion.fuse(nodes, mode, layout)

        wanted: set[Value] = set()  # The values that need a gradient.
        for node in nodes if self._trains else ():
            if not fused or emit.gradient(node.trained) or not wanted.isdisjoint(node.inputs):
                wanted.add(node.y)

        self._gather()
        slopes = self._forward(nodes, wanted)
        output = nodes[-1].y
        emit.layer, emit.phase = self._loss, "loss"
        if self._trains:
            loss_gradient = self._measure_loss(output)
            emit.phase = "backward"
            backward = Backward(emit, self.values, slopes, wanted, fused)
            backward.run(nodes, loss_gradient)
            self.gradients = backward.gradients
        elif task.goal == "probabilities":
            self.result = Ref(ARENA, "f32", (task.rows, 1, 1, output.c))
            emit.op("SoftmaxLoss", logits=self.values[output], classes=output.c, probabilities=self.result)
        else:
            self.result = self.values[output]

    def _gather(self) -> None:
        task, emit, x = self.task, self._emit, self._layout.graph.input
        emit.layer = "input"
        y = self.values[x] = emit.temporary(x)
        per_channel = (1, 1, 1, y.shape[3])
        emit.op(
            "Gather",
            source=Ref("source", task.source_type, (self.samples, x.h, x.w, task.source_channels)),
            batch=self._batch,
            channels=x.c,
            scale=Ref("input scale", "f32", per_channel),
            shift=Ref("input shift", "f32", per_channel),
            augment=task.augment.op_fields() if task.augment else {"flip": float(task.mirrored)},
            stream=emit.stream(0) if task.augment else None,
            y=y,
        )

    def _forward(self, nodes: list[Node], wanted: set[Value]) -> dict[Value, Fields]:
        """Returns, for each activated value, the epilogue that applies its derivative."""
        emit = self._emit
        emit.phase = "forward"
        slopes: dict[Value, Fields] = {}
        for node in nodes:
            emit.layer = node.label
            is_logits = node is nodes[-1] and isinstance(node, Convolution) and not (node.has_epilogue or node.pool)
            y = self.values[node.y] = emit.temporary(node.y, "f32" if is_logits else None)
            epilogue: Fields = {"addend": self.values[node.addend]} if node.addend else {}
            if function := node.activation:
                epilogue["activation"] = (function.name, function.parameter)
                if node.y in wanted and not function.slope_from_output:
                    epilogue["pre"] = emit.temporary(node.y)
                slopes[node.y] = {"activation": epilogue["activation"], "at": epilogue.get("pre", y)}
            node.forward(emit, self.values[node.x], epilogue, y, node.y in wanted)
        return slopes

    def _measure_loss(self, output: Value) -> Ref:
        task, emit = self.task, self._emit
        gradient = emit.temporary(output)
        common = {
            "batch": self._batch,
            "scale": 1 / (task.global_rows or task.rows),
            "gradient": gradient,
            "log": Ref("log", "f32", (task.steps, 1, 1, 2)),
        }
        if self._loss == "mse":
            targets = Ref("targets", "f32", (self.samples, 1, 1, output.c))
            emit.op("SquaredLoss", y=self.values[output], targets=targets, **common)
        else:
            emit.op(
                "SoftmaxLoss",
                logits=self.values[output],
                classes=output.c,
                labels=Ref("targets", "i32", (self.samples, 1, 1, 1)),
                weights=Ref("class weights", "f32", (1, 1, 1, output.c)) if task.weighted else None,
                smoothing=task.smoothing,
                **common,
            )
        return gradient

    def _update(self, optimizer: Optimizer) -> None:
        layout, emit = self._layout, self._emit
        emit.layer, emit.phase = optimizer.kind, "update"

        def flat(space: str, dtype: DType = "f32") -> Ref:
            return Ref(space, dtype, (1, 1, 1, layout.trained))

        clipping: Fields = {}
        if optimizer.clip:
            clipping = {"sum_of_squares": Ref(ARENA, "f32", (1, 1, 1, 1)), "max_norm": optimizer.clip}
            emit.op("SumOfSquares", x=flat("gradients"), sum=clipping["sum_of_squares"])
        emit.op(
            "Update",
            gradient=flat("gradients"),
            clock=emit.clock,
            rates=Ref("rates", "f32", (self.task.steps, 1, 1, 4)),
            decayed=layout.decayed,
            parameters=flat("parameters"),
            average=flat("average") if self.task.averaged else None,
            mirror=flat("mirror", "bf16") if layout.traits.activation_type == "bf16" else None,
            **{name: flat(name) for name in optimizer.state},
            **optimizer.op_fields(),
            **clipping,
        )
        emit.op("Advance", clock=emit.clock)
