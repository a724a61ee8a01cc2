"""A network's bare program on random data, with what each op costs, for timing."""

from dataclasses import dataclass, replace

import numpy as np

from minidnn import _native
from minidnn.network import Network
from minidnn.plan.emitter import Phase, PlannedOp, refs_in
from minidnn.plan.program import Task, training_task
from minidnn.training.settings import Settings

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


def prepare(net: Network, batch_size: int, training: bool = True, settings: Settings | None = None) -> Workload:
    """The program that `fit` with these settings, or else `predict`, runs for each batch."""
    settings = replace(settings or Settings(), batch_size=batch_size)
    x, engine, generator = net.graph.input, net.engine, np.random.default_rng(net.seed)
    if training:
        engine.use_optimizer(settings.optimizer)
        task = replace(training_task(settings, batch_size, "u8", x.c), batches=BATCHES)
    else:
        task = Task("output" if net.loss == "mse" else "probabilities", batch_size, "u8", x.c)
    step = engine.compile(task)
    count = step.plan.samples
    images = generator.integers(0, 256, (count, *x.shape), np.uint8)
    if net.normalization is None:
        net.adapt(images)
    step.write("source", images)
    if training:
        if net.loss == "mse":
            step.write("targets", generator.standard_normal((count, net.outputs), np.float32))
        else:
            step.write("targets", generator.integers(0, net.outputs, count, np.int32))
        if task.weighted:
            step.write("class weights", np.ones(net.outputs, np.float32))
        # A small rate: labels that are noise can send the weights to NaN, and with them the timings.
        step.start_at(0, np.array([min(settings.optimizer.lr, 1e-4), 1, 1, 0.01], np.float32))
    step.run()
    costs = (OpCost(op.layer, op.phase, op.name, op.flops, _traffic(op, task.batches)) for op in step.plan.ops)
    return Workload(step.program, engine.device, tuple(costs))


def _traffic(op: PlannedOp, batches: int) -> int:
    total = 0
    for ref in refs_in(op.fields):
        if ref.space in ("source", "targets", "order"):
            total += ref.nbytes // batches
        else:
            updated = op.name == "Update" and ref.space not in ("gradients", "mirror")
            total += ref.nbytes * (2 if updated else 1)
    return total
