"""Running a model forward over any number of samples. Hold its lock meanwhile."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.engine.engine import Engine
from minidnn.engine.model import Model
from minidnn.engine.samples import Samples
from minidnn.plan.values import Value

# A default batch's most rows, and the most elements in its largest tensor. Larger ones are no faster.
HOST_BATCH = (256, 2**23)
DEVICE_BATCH = (1024, 2**26)


def default_batch_size(engine: Engine, samples: Samples) -> int:
    rows, elements = HOST_BATCH if engine.device.is_host else DEVICE_BATCH
    fitting = max(1, elements // engine.widest(samples.value))
    return min(rows, 1 << (fitting.bit_length() - 1))


def batches(engine: Engine, samples: Samples, batch_size: int | None, part: range | None = None) -> Iterator[slice]:
    """The batches of all the samples, or of a part of them."""
    size, part = batch_size or default_batch_size(engine, samples), range(samples.count) if part is None else part
    return (slice(first, min(first + size, part.stop)) for first in part[::size])


def forward(
    engine: Engine, samples: Samples, rows: slice | NDArray[Any], value: Value, mirrored: bool = False
) -> NDArray[np.float32]:
    """A value of the graph, for one batch."""
    x = samples.take(rows)
    step = engine.cached(samples.task("output", len(x), output=value, mirrored=mirrored))
    step.write("source", x)
    step.run()
    return step.value(value)


def values(engine: Engine, samples: Samples, value: Value, batch_size: int | None = None) -> NDArray[np.float32]:
    """A value of the graph, for every sample."""
    result = np.empty((samples.count, *value.shape), np.float32)
    for rows in batches(engine, samples, batch_size):
        result[rows] = forward(engine, samples, rows, value)
    return result


def outputs(model: Model, samples: Samples, rows: slice | NDArray[Any], flip_average: bool) -> NDArray[np.float64]:
    """One batch's outputs, as a loss takes them: at the model's temperature. Only the input can be mirrored."""
    flips = flip_average and samples.value is model.graph.input and samples.value.w > 1
    views = [forward(model, samples, rows, model.graph.output, mirrored) for mirrored in (False, True)[: 1 + flips]]
    return model.decode(np.reshape(views, (len(views), -1, model.outputs)))


def all_outputs(model: Model, samples: Samples) -> NDArray[np.float64]:
    """The same for every sample, as the model predicts by default."""
    each = [outputs(model, samples, rows, model.card.flip_average) for rows in batches(model, samples, None)]
    return np.concatenate(each, axis=1)


def predict(model: Model, samples: Samples, batch_size: int | None, flip_average: bool) -> NDArray[Any]:
    """The answers, in float32 unless the targets need more digits."""
    scale = model.preprocessing.targets
    answers = np.empty((samples.count, model.outputs), np.float64 if scale and scale.origin is not None else np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        for rows in batches(model, samples, batch_size):
            answers[rows] = model.loss.answers(outputs(model, samples, rows, flip_average))
    return answers


def scores(
    model: Model, samples: Samples, targets: NDArray[Any], rows: slice | NDArray[Any], flip_average: bool
) -> NDArray[np.float64]:
    """One batch's rows for the loss's `metrics`."""
    with np.errstate(invalid="ignore", over="ignore"):  # A diverged network scores NaN, which its caller reports.
        return model.loss.score(outputs(model, samples, rows, flip_average), targets[rows])
