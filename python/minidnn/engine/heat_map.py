"""Where in a picture a prediction was decided.

A map is made on the last grid of cells that all of the prediction passes through or, in a transformer, on the tokens
that its last few attention layers read. A cell's heat is how much of the output would be lost, to first order, if the
picture's average cell stood in its place.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minidnn.engine import inference
from minidnn.engine.model import Model
from minidnn.engine.samples import Samples
from minidnn.errors import InputError
from minidnn.nn.attention import Attention
from minidnn.plan.graph import Graph
from minidnn.plan.values import Value
from minidnn.util.arrays import as_numbers, as_text
from minidnn.util.specs import refuse

FINE_ENOUGH = 4  # Cells each way. A coarser grid serves only where there is no other.
ATTENTION_LAYERS = 4
BLUR = 0.7  # In cells.
BATCH_ELEMENTS = 2**22  # In all the tensors that a backward pass keeps.


class Grid(NamedTuple):
    """A value whose last cells lie in rows and columns, with the pixel at the centre of each row and column."""

    value: Value
    rows: NDArray[np.float64]
    columns: NDArray[np.float64]

    @property
    def cells(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def is_tokens(self) -> bool:
        return (self.value.h, self.value.w) != (len(self.rows), len(self.columns))


def heat_maps(model: Model, samples: Samples, label: Any) -> NDArray[np.float32]:
    """[samples, height, width] from 0 to 1, for the outputs that `label` names, or else for each sample's largest."""
    (grid, watched), x = _choose(model.graph), model.graph.input
    size = max(1, BATCH_ELEMENTS // sum(node.y.size for node in model.graph.nodes))
    rows, columns = _spreading(grid.rows, x.h), _spreading(grid.columns, x.w)
    labels = None if label is None else _numbers(model, label, samples.count)
    maps = np.empty((samples.count, x.h, x.w), np.float32)
    for batch in inference.batches(model, samples, size):
        wanted = _largest(model, samples, batch) if labels is None else labels[batch]
        gradient = (np.arange(model.outputs) == wanted[:, None]).astype(np.float32)
        if model.loss.task == "classes":  # What raises every logit alike decides nothing.
            gradient -= 1 / model.outputs
        parts = _heat(model, samples, batch, grid, watched, gradient)
        # A token that holds all of a head's attention decides the answer, whichever way a small change would move it.
        heat = np.abs(parts).sum(axis=0) if grid.is_tokens and labels is None else np.maximum(parts.sum(axis=0), 0)
        maps[batch] = rows @ heat @ columns.T
    peaks = maps.max(axis=(1, 2), keepdims=True, initial=0)
    return np.asarray(np.divide(maps, peaks, out=maps, where=peaks > 0))


def _largest(model: Model, samples: Samples, batch: slice) -> NDArray[Any]:
    answers = model.loss.answers(inference.outputs(model, samples, batch, model.card.flip_average))
    return np.asarray(answers.argmax(axis=1))


def _numbers(model: Model, label: Any, count: int) -> NDArray[Any]:
    text = as_text(label)
    numbers = as_numbers("label", label) if text is None else model.class_numbers(text, "label")
    if numbers.shape not in ((), (count,)) or not np.isin(numbers, np.arange(model.outputs)).all():
        raise refuse("label", f"a class's name or a number below {model.outputs}, or one for each sample", label)
    return np.broadcast_to(numbers, count)


def _heat(
    model: Model, samples: Samples, batch: slice, grid: Grid, watched: tuple[Value, ...], gradient: NDArray[np.float32]
) -> NDArray[Any]:
    """[watched, samples, rows, columns]"""
    count = len(gradient)
    features = Samples(inference.forward(model, samples, batch, grid.value), grid.value, "the features")
    step = model.cached(features.task("sensitivity", count, given_gradient=True, watched=watched))
    step.write("source", features.take(slice(None)))
    step.write("output gradient", gradient)
    step.run()
    heat = []
    for value in watched:
        both = step.value(value), step.gradient(value)
        cells, slopes = (array.reshape(count, -1, value.c)[:, -grid.cells :] for array in both)
        heat.append((slopes * (cells - cells.mean(axis=1, keepdims=True))).sum(axis=2))
    return np.reshape(heat, (-1, count, len(grid.rows), len(grid.columns)))


def _choose(graph: Graph) -> tuple[Grid, tuple[Value, ...]]:
    """The grid that the backward pass goes back to, and the values on which heat is measured."""
    grids = [grid for grid in _grids(graph) if grid.cells > 1]
    if not grids:
        raise InputError("a heat map needs a network that starts with a convolution, a pool or a patch embedding")
    attended = [site.input for site in graph.sites if isinstance(site.layer, Attention)][-ATTENTION_LAYERS:]
    if attended and grids[-1].is_tokens:
        places = {node.y: place for place, node in enumerate(graph.nodes)}
        earlier = [grid for grid in grids if places[grid.value] <= places[attended[0]]]
        return earlier[-1], tuple(attended)
    fine = [grid for grid in grids if min(len(grid.rows), len(grid.columns)) >= FINE_ENOUGH]
    grid = fine[-1] if fine else grids[0]
    return grid, (grid.value,)


def _grids(graph: Graph) -> Iterator[Grid]:
    """Those that no shortcut goes round, from the input on."""
    last_read = {value: index for index, node in enumerate(graph.nodes) for value in node.inputs}
    x = graph.input
    grids, reach = {x: Grid(x, np.arange(x.h, dtype=float), np.arange(x.w, dtype=float))}, last_read[x]
    for index, node in enumerate(graph.nodes):
        before, y, window = grids[node.x], node.y, getattr(node, "window", None)
        if y.h * y.w == 1:
            grids[y] = Grid(y, before.rows[:1], before.columns[:1])
        elif window and not before.is_tokens:
            rows = _centres(before.rows, y.h, window.h, window.stride, window.top)
            grids[y] = Grid(y, rows, _centres(before.columns, y.w, window.w, window.stride, window.left))
        else:
            grids[y] = before._replace(value=y)
        if reach <= index:
            yield grids[y]
        reach = max(reach, last_read.get(y, 0))


def _centres(before: NDArray[np.float64], count: int, size: int, stride: int, padding: int) -> NDArray[np.float64]:
    spacing = before[1] - before[0] if len(before) > 1 else 1
    return np.asarray(before[0] + spacing * (np.arange(count) * stride - padding + (size - 1) / 2))


def _spreading(centres: NDArray[np.float64], pixels: int) -> NDArray[np.float32]:
    """[pixels, cells]: weights that fall away over about a cell, so that neighbours that agree beat a lone cell."""
    spacing = np.ptp(centres) / (len(centres) - 1) if len(centres) > 1 else pixels
    distances = (np.arange(pixels)[:, None] - centres) / (BLUR * spacing)
    return np.asarray(np.exp(-np.square(distances) / 2), np.float32)
