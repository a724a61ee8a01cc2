"""Batch normalisation's running statistics in a run too short to have set them."""

import math

import numpy as np

from minidnn.engine import inference
from minidnn.engine.model import Model
from minidnn.engine.samples import Samples
from minidnn.nn.batch_norm import Normalizing

SETTLED = 0.01  # Running statistics are trusted once their first values have no more than this share in them.
SAMPLES = 256


def trained_norms(model: Model) -> list[Normalizing]:
    norms = (node for node in model.graph.nodes if isinstance(node, Normalizing))
    return [node for node in norms if node.trained not in model.layout.frozen]


def settle(model: Model, samples: Samples, batch_size: int) -> None:
    """After only a few steps, running statistics are mostly their first values, and predictions are nonsense.

    Until that has passed, measure them on some of these samples. Statistics that were given are left to run.
    """
    given = set(model.card.given)
    moving = [node for node in trained_norms(model) if node.momentum]
    fresh = [node for node in moving if given.isdisjoint((node.norm.mean.name, node.norm.variance.name))]
    if not fresh or (1 - min(node.momentum for node in fresh)) ** model.step <= SETTLED:
        return
    size = max(inference.default_batch_size(model, samples), batch_size)
    chosen = samples.some(size * math.ceil(SAMPLES / size))
    size = min(size, len(chosen))
    step = model.cached(samples.task("statistics", size, measured=frozenset(node.norm.mean for node in fresh)))
    found = []
    for rows in chosen[: len(chosen) // size * size].reshape(-1, size):
        step.write("source", samples.take(rows))
        step.run()
        found.append(model.store.read(variable for node in fresh for variable in (node.norm.mean, node.norm.variance)))
    for node in fresh if len(found) > 1 else ():
        names, count = (node.norm.mean.name, node.norm.variance.name), size * node.pixels
        means, variances = (np.array([batch[name] for batch in found], np.float64) for name in names)
        # The squares within the batches, and those between them.
        squares = (count - 1) * variances.sum(axis=0) + count * len(found) * means.var(axis=0)
        model.store.write(dict(zip(names, (means.mean(axis=0), squares / (count * len(found) - 1)), strict=True)))
