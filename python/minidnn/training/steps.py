"""One batch at a time, for a loop of the user's own."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.engine.model import Arrays, Model
from minidnn.engine.samples import Samples
from minidnn.errors import DivergenceError
from minidnn.training.first_look import meet
from minidnn.training.optimizers import Optimizer

LARGEST_CHANGE = 1e30  # Of a weight in one step; far enough below float32's limit for momentum to add to it.


def diverged(what: str, lr: float) -> DivergenceError:
    return DivergenceError(f"training diverged: {what}; try a lower learning rate than {lr:g}, or clip the gradient")


def train_step(model: Model, samples: Samples, targets: NDArray[Any], optimizer: Optimizer) -> float:
    """One update, unless the loss or its gradient is not finite. Returns the mean loss before it."""
    model.use_optimizer(optimizer)
    meet(model, samples, targets)
    step = model.cached(samples.task("train", samples.count, optimizer=_without_rate(optimizer), checked=True))
    step.write("source", samples.take(slice(None)))
    step.write("targets", model.encode(targets))
    step.start_at(model.step, np.array([optimizer.lr, *optimizer.corrections(model.updates + 1), 0], np.float32))
    vectors = model.store.vectors()  # The forward pass moves the running statistics among them.
    before, loss = vectors.read() if vectors else None, math.nan

    def check() -> None:
        nonlocal loss
        loss = float(step.log()[0, 0]) / samples.count
        change = optimizer.lr * math.sqrt(step.read("gradient squares").item())
        if math.isfinite(loss) and change < LARGEST_CHANGE and (not vectors or np.isfinite(vectors.read()).all()):
            return
        if vectors and before is not None:
            vectors.write(before)
        what = "the gradient or the statistics overflowed" if math.isfinite(loss) else f"the loss became {loss}"
        raise diverged(f"{what} at step {model.step + 1:,}", optimizer.lr)

    step.run(before_update=check)
    model.step += 1
    model.updates += 1
    if model.card.temperature != 1:
        model.note(temperature=1.0)
    return loss * model.loss_unit


def gradients(model: Model, samples: Samples, targets: NDArray[Any]) -> tuple[float, Arrays]:
    """The mean loss that training lowers, and its gradients."""
    step = model.cached(samples.task("gradients", samples.count))
    step.write("source", samples.take(slice(None)))
    step.write("targets", model.encode(targets))
    step.run()
    zeros = {variable.name: np.zeros(variable.shape, np.float32) for variable in model.variables()}
    trained = (variable for variable in model.variables() if variable not in model.layout.frozen)
    return float(step.log()[0, 0]) / samples.count, zeros | model.store.read(trained, "gradients")


@functools.lru_cache(maxsize=16)
def _without_rate(optimizer: Optimizer) -> Optimizer:
    """The rate is read from a table, so a loop that changes it keeps its program."""
    return replace(optimizer, lr=0.0)  # type: ignore[call-arg]
