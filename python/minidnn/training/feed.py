"""Keeps a training program supplied with batches, so that many steps run between two looks at the log."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn import _native
from minidnn.engine.engine import Engine
from minidnn.engine.samples import Samples
from minidnn.engine.step import Step
from minidnn.nn.custom_loss import CustomLoss
from minidnn.parallel import World
from minidnn.plan.task import Task

MAX_STEPS = 4096  # In one call.
HOST_CHUNK_BYTES = 2**20  # Stays in the cache between being gathered and being used.
DEVICE_CHUNK_BYTES = 2**25
RESIDENT_SHARE = 0.7  # Of the free memory, for the data and the training program together.


class Feed:
    """The data is resident on a GPU where it fits. Otherwise it streams: the host gathers the rows of the next few
    batches into a chunk, while the device works on the chunk before.

    `task` is the training task for a whole batch. The batch left at the end of an epoch has a program of its own.
    """

    def __init__(
        self,
        engine: Engine,
        task: Task,
        samples: Samples,
        targets: NDArray[Any],
        class_weights: NDArray[np.float32] | None,
        world: World,
    ) -> None:
        self._engine, self._samples, self._targets, self._world = engine, samples, targets, world
        whole = self._share(replace(task, steps=min(MAX_STEPS, samples.count // task.rows)))
        steps = self._resident_steps(task, whole)
        self.resident = steps is not None
        self._steps = steps or self._streamed_steps(task, whole)
        for step in self._steps.values():
            if class_weights is not None and step.task.rows:
                step.write("class weights", class_weights)
        self._exchange: Callable[[], None] | None = None
        if world.size > 1:
            self._exchange = world.summing(engine.device, engine.store.flat("gradients"))

    def run(self, order: NDArray[np.int32], rates: NDArray[np.float32]) -> NDArray[np.float64]:
        """Take a step for each row of sample numbers. Returns this rank's part of the log."""
        engine, step = self._engine, self._steps[order.shape[1]]
        task = step.task
        order = np.ascontiguousarray(order[:, task.first : task.first + task.rows])
        step.start_at(engine.step, rates)
        if self.resident and task.rows:
            step.write("order", order)
        # A streamed chunk's order is the identity, and the clock's cursor wraps around it.
        for first in range(0, len(order), task.batches):
            chunk = order[first : first + task.batches]
            if not self.resident and task.rows:
                step.write("source", self._samples.take(chunk.ravel()))
                step.write("targets", self._targets[chunk.ravel()])
            step.run(len(chunk), self._exchange)
        engine.step += len(order)
        engine.updates += len(order)
        return step.log()[: len(order)].astype(np.float64) if task.rows else np.zeros((len(order), 2))

    def _resident_steps(self, task: Task, whole: Task) -> dict[int, Step] | None:
        """The programs for each size of batch, with the data uploaded, or None if it must stream."""
        engine, count = self._engine, self._samples.count
        resident = replace(whole, batches=whole.steps, samples=count)
        if engine.device.is_host or isinstance(engine.loss, CustomLoss) or not whole.rows:
            return None
        if not engine.fits(engine.plan(resident), share=RESIDENT_SHARE):
            return None
        try:
            step = engine.compile(resident)
            upload(step, self._samples, self._targets)
            shared = {space: step.buffers[space] for space in ("source", "targets")}
            return {task.rows: step, **self._last_step(task, count, shared)}
        except MemoryError:  # The back end's scratch is not in the plan. Returning frees the data's buffers.
            return None

    def _streamed_steps(self, task: Task, whole: Task) -> dict[int, Step]:
        chunk = HOST_CHUNK_BYTES if self._engine.device.is_host else DEVICE_CHUNK_BYTES
        batches = min(whole.steps, max(1, chunk // (self._samples.sample_bytes * max(whole.rows, 1))))
        return {task.rows: self._engine.compile(replace(whole, batches=batches)), **self._last_step(task, 0, {})}

    def _last_step(self, task: Task, samples: int, shared: dict[str, _native.Buffer]) -> dict[int, Step]:
        """Empty if the batches come out even."""
        if rest := self._samples.count % task.rows:
            short = replace(task, rows=rest, samples=samples, share=rest / task.rows)
            return {rest: self._engine.compile(self._share(short), shared)}
        return {}

    def _share(self, task: Task) -> Task:
        if self._world.size == 1:
            return task
        mine = self._world.share(task.rows)
        return replace(task, rows=len(mine), first=mine.start, global_rows=task.rows)


def upload(step: Step, samples: Samples, targets: NDArray[Any]) -> None:
    """Fill a program's tables with all the data, a piece at a time."""
    rows = max(16, DEVICE_CHUNK_BYTES // samples.sample_bytes // 16 * 16)  # A view starts on 16 bytes.
    for first in range(0, samples.count, rows):
        piece = samples.take(slice(first, first + rows))
        step.buffers["source"].view(first * samples.sample_bytes, samples.dtype, piece.shape).write(piece)
    step.write("targets", targets)
