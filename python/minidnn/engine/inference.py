"""Running a network forward over any number of samples, and scoring what comes out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from minidnn.engine.engine import Engine
from minidnn.engine.samples import Samples
from minidnn.plan.graph import Value
from minidnn.plan.program import Task

# A default batch's most rows, and the most elements in its largest tensor. Larger ones are no faster.
HOST_BATCH = (256, 2**23)
DEVICE_BATCH = (1024, 2**26)
SETTLED = 0.01  # Running statistics are trusted once their first values have no more than this share in them.


@dataclass(frozen=True)
class Metrics:
    """The mean loss, without smoothing, class weights or L2, and the share of right answers (None in regression)."""

    loss: float
    accuracy: float | None


class Inference:
    """Hold the engine's lock while using it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        rows, elements = HOST_BATCH if engine.device.is_host else DEVICE_BATCH
        self._batch_size = min(rows, 1 << max(1, elements // engine.widest).bit_length() - 1)

    def batches(self, samples: range, batch_size: int | None) -> Iterator[slice]:
        size = batch_size or self._batch_size
        return (slice(first, min(first + size, samples.stop)) for first in samples[::size])

    def compute(
        self,
        goal: Literal["probabilities", "output"],
        samples: Samples,
        batch_size: int | None,
        flip_average: bool = False,
        value: Value | None = None,
    ) -> NDArray[np.float32]:
        """The probabilities, or a value of the graph, for every sample."""
        result = np.empty((samples.count, *(value or self._engine.graph.output).shape), np.float32)
        for rows in self.batches(range(samples.count), batch_size):
            views = self._run(goal, samples, rows, flip_average, value)
            result[rows] = (np.mean(views, axis=0) if flip_average else views[0]).reshape(-1, *result.shape[1:])
        return result[:, 0, 0] if value is None and result.ndim > 2 else result

    def score(self, samples: Samples, targets: NDArray[Any], rows: slice, flip_average: bool) -> NDArray[np.float64]:
        """One batch's sum of losses, and its count of right answers."""
        outputs = np.array(self._run("output", samples, rows, flip_average, None), np.float64)[:, :, 0, 0]
        wanted = targets[rows]
        with np.errstate(invalid="ignore", over="ignore"):  # A diverged network scores NaN, which its caller reports.
            if self._engine.loss == "mse":
                return np.array([np.square(outputs.mean(axis=0) - wanted).mean(axis=1).sum(), 0])
            # Logarithms throughout: a confident mistake's probability underflows.
            outputs -= outputs.max(axis=2, keepdims=True)
            outputs -= np.log(np.exp(outputs).sum(axis=2, keepdims=True))
            logs = np.logaddexp(*outputs) - np.log(2) if flip_average else outputs[0]
            return np.array([-logs[np.arange(len(logs)), wanted].sum(), (logs.argmax(axis=1) == wanted).sum()])

    def settle_statistics(self, samples: Samples) -> None:
        """After only a few steps, running statistics are mostly their first values, and predictions are nonsense.

        Until that has passed, measure them on a batch of these samples.
        """
        engine = self._engine
        moving = [node.momentum for node in engine.trained_norms if node.momentum]
        if moving and (1 - min(moving)) ** engine.step > SETTLED:
            rows = np.random.default_rng(0).choice(samples.count, min(samples.count, self._batch_size), replace=False)
            step = engine.cached(Task("statistics", len(rows), samples.dtype, samples.channels))
            step.write("source", samples.take(rows))
            step.run()

    def metrics(self, totals: NDArray[np.float64], count: int) -> Metrics:
        loss, accuracy = (totals / count).tolist()
        return Metrics(loss, None if self._engine.loss == "mse" else accuracy)

    def _run(
        self,
        goal: Literal["probabilities", "output"],
        samples: Samples,
        rows: slice,
        flip_average: bool,
        value: Value | None,
    ) -> list[NDArray[np.float32]]:
        """A batch's result as [n, h, w, c], and that of its mirror image if asked."""
        x, channels = samples.take(rows), (value or self._engine.graph.output).c
        views = []
        for mirrored in (False, True)[: 1 + flip_average]:
            step = self._engine.cached(Task(goal, len(x), samples.dtype, samples.channels, value, mirrored))
            step.write("source", x)
            step.run()
            views.append(step.result()[..., :channels])
        return views
