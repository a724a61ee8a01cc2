"""A network's bare program on random data, with what each op costs, for timing."""

from dataclasses import dataclass, replace

import numpy as np

from minidnn import _native
from minidnn.engine.model import Front, model_of
from minidnn.engine.samples import Samples
from minidnn.errors import InputError
from minidnn.nn.custom_loss import CustomLoss
from minidnn.plan.emitter import Phase, PlannedOp, refs_in
from minidnn.plan.task import Task
from minidnn.training.settings import Settings
from minidnn.util.tensors import HOST_TYPES

BATCHES = 4  # Of data, which the steps cycle through.


@dataclass(frozen=True)
class OpCost:
    """`flops` are those of a direct convolution. `bytes` is the least traffic: each tensor read or written once."""

    layer: str
    phase: Phase
    op: str
    flops: int
    bytes: int


@dataclass(frozen=True)
class Workload:
    """Running a training program changes the network's weights. Use the network for nothing else meanwhile."""

    program: _native.Program
    device: _native.Device
    costs: tuple[OpCost, ...]
    in_slices: bool  # Whether the same layers come again for each slice of the batch.


def prepare(net: Front, batch_size: int, training: bool = True, settings: Settings | None = None) -> Workload:
    """The program that `fit` with these settings, or else `predict`, runs for each batch."""
    settings = replace(settings or Settings(), batch_size=batch_size)
    model = model_of(net)
    if training and isinstance(model.loss, CustomLoss):
        raise InputError("a step with a Python function for its loss is not one program, so it cannot be timed by op")
    x, generator = model.graph.input, np.random.default_rng(model.seed)
    if training:
        model.use_optimizer(settings.optimizer)
        task = replace(settings.task(batch_size, "u8", x.c), batches=BATCHES)
    else:
        task = Task("output", batch_size, "u8", x.c)
    step = model.compile(task)
    count = task.table_rows
    images = generator.integers(0, 256, (count, *x.shape), np.uint8)
    if model.preprocessing.inputs is None:
        model.preprocess(inputs=Samples(images, x).measure())
    step.write("source", images)
    if training:
        targets = step.plan.spaces["targets"]
        limit = model.outputs if targets.dtype == "i32" else 2
        step.write("targets", generator.integers(limit, size=targets.shape).astype(HOST_TYPES[targets.dtype]))
        if task.weighted:
            step.write("class weights", np.ones(model.outputs, np.float32))
        # A small rate: labels that are noise can send the weights to NaN, and with them the timings.
        step.start_at(0, np.array([min(settings.optimizer.lr, 1e-4), 1, 1, 0.01], np.float32))
    step.run()
    costs = (OpCost(op.layer, op.phase, op.name, op.flops, _traffic(op, task.batches)) for op in step.plan.ops)
    return Workload(step.program, model.device, tuple(costs), len(step.plan.slices) > 1)


def _traffic(op: PlannedOp, batches: int) -> int:
    total = 0
    for ref in refs_in(op.fields):
        if ref.space in ("source", "targets", "order"):
            total += ref.nbytes // batches
        else:
            updated = op.name == "Update" and ref.space not in ("gradients", "mirror")
            total += ref.nbytes * (2 if updated else 1)
    return total
