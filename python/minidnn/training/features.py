"""A value that training cannot change, computed once for each sample, and kept between runs where asked."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.engine import inference
from minidnn.engine.model import Model
from minidnn.engine.samples import Samples
from minidnn.nn.pointwise import Dropout
from minidnn.plan.values import Value
from minidnn.util.progress import progress_bar

MAX_MAP_BYTES = 2**28  # Features that are not yet pooled may be far larger than the samples.


def last_frozen(model: Model, count: int) -> Value | None:
    """The last value that frozen layers alone compute, with no dropout, if that many samples of it can be kept."""
    graph, found = model.graph, None
    random = {site.name.partition(".")[0] for site in graph.sites if isinstance(site.layer, Dropout)}
    has_weights = False
    for site in graph.top[:-1]:
        variables = graph.variables_of([site])
        if site.name in random or not all(variable in model.layout.frozen for variable in variables):
            break
        has_weights |= bool(variables)
        value = site.output
        if has_weights and (value.size == value.c or 4 * count * value.size <= MAX_MAP_BYTES):
            found = value
    return found


def compute(
    model: Model,
    value: Value,
    splits: Sequence[Samples],
    cache: str | None = None,
    progress: bool = False,
    stopped: Callable[[], bool] = lambda: False,
) -> list[Samples]:
    """The value for each split, in inference. Once `stopped`, the rest are zeros.

    `cache` names the data. Its splits share an entry, so that another draw of them computes nothing.
    """
    starts = np.cumsum([0, *(split.count for split in splits)])

    def make(wanted: Sequence[int]) -> Iterator[NDArray[np.float32]]:
        with progress_bar(f"Computing the features of {len(wanted):,} samples", progress) as show:
            numbers, done = np.asarray(wanted), 0
            for split, start in zip(splits, starts, strict=False):
                rows = numbers[(numbers >= start) & (numbers < start + split.count)] - start
                for batch in _batches(model, value, split, rows):
                    show(done := done + len(batch), len(wanted))
                    yield from batch
                    if stopped():
                        return

    if cache is None:
        table = np.zeros((starts[-1], *value.shape), np.float32)
        for index, row in enumerate(make(range(len(table)))):
            table[index] = row
    else:
        table = _cached(model, value, splits, cache, make)
    model.release_programs()
    return [
        Samples(table[start : start + split.count], value, f"the features of {split.name}")
        for split, start in zip(splits, starts, strict=False)
    ]


def _batches(model: Model, value: Value, samples: Samples, rows: NDArray[Any]) -> Iterator[NDArray[np.float32]]:
    """A short batch is filled up: one program then serves, and no sample's bits depend on which others were cached."""
    count = math.ceil(samples.count / inference.default_batch_size(model, samples))
    size = math.ceil(samples.count / count)
    for first in range(0, len(rows), size):
        batch = rows[first : first + size]
        yield inference.forward(model, samples, np.resize(batch, size), value)[: len(batch)]


def _cached(
    model: Model,
    value: Value,
    splits: Sequence[Samples],
    name: str,
    make: Callable[[Sequence[int]], Iterator[NDArray[np.float32]]],
) -> NDArray[np.float32]:
    """An entry is known by all that the value depends on, and each of its rows by its sample's values."""
    from minidnn.data import cache, hashing

    graph = model.graph
    sites = graph.top[: 1 + [site.output for site in graph.top].index(value)]
    layers = model.blueprint.to_fields()["layers"][: len(sites)]
    weights = [hashing.array_hash(model.store.block(variable)) for variable in graph.variables_of(sites)]
    normalization = [array.tolist() for array in model.preprocessing.inputs or ()]
    arithmetic = model.backend.name.partition(":")[0], model.precision
    key = cache.stamp(name, graph.input.shape, layers, weights, normalization, arithmetic)
    stamps = [b"features" + each.tobytes() for split in splits for each in hashing.sample_hashes(split.array)]
    dtype = np.dtype(np.float32)
    return cache.cached_rows(key, stamps, value.shape, dtype, lambda wanted: ((row, 0) for row in make(wanted))).rows
