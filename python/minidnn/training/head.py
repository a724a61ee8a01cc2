"""Solving a network's last layer on fixed features: a convex problem, with its one constant cross-validated.

The head minimises the sum of the samples' losses plus penalty / 2 times its squared weights, on features that are
centred and scaled to a mean square norm of 1. So the penalty is a prior, which fades by itself as the samples grow.

Class weights do not enter that sum: a rare class is soon fitted exactly, and its weight then does nothing. Their
logarithms are added to the biases instead, which is the same change of odds.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.engine.model import Model
from minidnn.engine.samples import Samples
from minidnn.engine.step import Step
from minidnn.errors import InputError
from minidnn.nn.blueprint import Blueprint
from minidnn.nn.conv import Dense
from minidnn.nn.preprocessing import Normalization
from minidnn.plan.graph import Site
from minidnn.training.feed import upload
from minidnn.util.minimize import Vector, minimize

PENALTIES = [4.0**power for power in range(-6, 7)]
FIRST = PENALTIES.index(1 / 64)  # Near the best for most sets of photos.
FOLDS = 5
ENOUGH_HELD = 800  # Samples, after which no more folds are needed to compare penalties.
ROUGH, FINE = 1e-3, 1e-6  # The solver's tolerances: in a fold, and at the end.
BATCH_VALUES = 2**21
LEAST_WEIGHT = 1e-12  # Stands for 0, whose logarithm is not finite.

Rows = NDArray[np.int32]


def head_of(model: Model) -> Site:
    head = model.graph.top[-1]
    reads_features = head.input.size == head.input.c and head.input is not model.graph.input
    if not (isinstance(head.layer, Dense) and head.layer.bias and reads_features):
        raise InputError(
            "solve_head needs a network that ends in a dense layer, with a bias, after a pool or another vector; "
            "for this one, turn solve_head off"
        )
    if any(variable in model.layout.frozen for variable in head.tensors):
        raise InputError(f"solve_head would change {head.name}, which is frozen")
    return head


def solve(
    model: Model,
    features: Samples,
    targets: NDArray[Any],
    class_weights: NDArray[np.float32] | None,
    penalty: float | None,
    stopped: Callable[[], bool],
) -> dict[str, NDArray[Any]]:
    """The head's weight and bias. Once `stopped`, it soon returns with nothing."""
    try:
        weight, bias = _solve(_Problem(model, features, model.encode(targets), class_weights, stopped), penalty)
    except _StoppedError:
        return {}
    name = head_of(model).name
    return {f"{name}.weight": weight, f"{name}.bias": bias}


class _StoppedError(Exception):
    pass


def _solve(problem: "_Problem", penalty: float | None) -> tuple[Vector, Vector]:
    point = np.zeros(problem.size)
    if penalty is None:
        penalty, point = _cross_validate(problem, problem.folds(), point)
    weight, bias = problem.adjusted(problem.fit(problem.rows, penalty, point, FINE))
    weight = weight / problem.scale.std[:, None]
    return weight, bias - np.einsum("i,ij", problem.scale.mean, weight)


def _cross_validate(problem: "_Problem", folds: list[tuple[Rows, Rows]], zero: Vector) -> tuple[float, Vector]:
    """Walk to weaker penalties, or else to stronger ones, while the held loss falls. Returns a solution too."""
    if not folds:
        return PENALTIES[FIRST], zero

    def attempt(index: int, starts: list[Vector]) -> tuple[float, list[Vector]]:
        loss, points = 0.0, []
        for (fitted, held), start in zip(folds, starts, strict=True):
            points.append(problem.fit(fitted, PENALTIES[index], start, ROUGH))
            loss += problem.held_loss(held, points[-1])
        return loss, points

    best = FIRST
    lowest, points = attempt(best, [zero] * len(folds))
    for direction in (-1, 1):
        while 0 <= best + direction < len(PENALTIES):
            loss, next_points = attempt(best + direction, points)
            if not loss < lowest:
                break
            best, lowest, points = best + direction, loss, next_points
        if best != FIRST:
            break
    return PENALTIES[best], points[0]


class _Problem:
    """The head as a network of its own, in fp32, with the data on its device. A point is its weights and biases."""

    def __init__(
        self,
        model: Model,
        features: Samples,
        targets: NDArray[Any],
        class_weights: NDArray[np.float32] | None,
        stopped: Callable[[], bool],
    ) -> None:
        blueprint = Blueprint([Dense(model.outputs)], (features.channels,), loss=model.loss, seed=model.seed)
        self._head = head = Model(blueprint, model.backend, "fp32")
        self._features, self._targets = Samples(features.array.reshape(features.count, -1), head.graph.input), targets
        self._class_weights, self._stopped = class_weights, stopped
        self.rows, self.size = np.arange(features.count, dtype=np.int32), (features.channels + 1) * model.outputs
        each = self._features.measure()
        self.scale = Normalization(each.mean, np.full(features.channels, self._spread(each.mean)))
        head.preprocess(inputs=self.scale)
        self._features.origin = self.scale.origin
        self._steps: dict[tuple[int, bool], Step] = {}
        self._tables: dict[str, Any] = {}
        self._batch_size = max(256, BATCH_VALUES // max(features.channels, model.outputs))
        self._terms = 1 if model.loss.task == "classes" else model.outputs  # The other losses are means over outputs.

    def folds(self) -> list[tuple[Rows, Rows]]:
        """The rows to fit and the rows to hold. A class is spread over the folds, but a lone sample is never held."""
        groups = self._targets if self._head.loss.task == "classes" else np.zeros_like(self.rows)
        order = np.random.default_rng(self._head.seed).permutation(self.rows)
        order = order[np.argsort(groups[order], kind="stable")]
        spare = order[np.bincount(groups)[groups[order]] > 1]
        needed = math.ceil(FOLDS * ENOUGH_HELD / max(len(spare), 1))
        held = [np.sort(spare[first::FOLDS]) for first in range(min(FOLDS, needed, len(spare)))]
        return [(np.setdiff1d(self.rows, rows), rows) for rows in held]

    def fit(self, rows: Rows, penalty: float, start: Vector, tolerance: float) -> Vector:
        def objective(point: Vector) -> tuple[float, Vector]:
            weight, bias = self._split(point)
            loss, gradient = self._measure(rows, weight, bias, weighted=False)
            gradient[: weight.size] += penalty * weight.ravel()
            return loss + penalty / 2 * float(np.square(weight).sum()), gradient

        return minimize(objective, start, tolerance)

    def held_loss(self, rows: Rows, point: Vector) -> float:
        return self._measure(rows, *self.adjusted(point), weighted=self._class_weights is not None)[0]

    def adjusted(self, point: Vector) -> tuple[Vector, Vector]:
        """The weights, and the biases with the class weights in them."""
        weight, bias = self._split(point)
        if self._class_weights is not None:
            bias = bias + np.log(np.maximum(self._class_weights, LEAST_WEIGHT))
        return weight, bias

    def _split(self, point: Vector) -> tuple[Vector, Vector]:
        matrix = point.reshape(-1, self._head.outputs)
        return matrix[:-1], matrix[-1]

    def _spread(self, mean: NDArray[Any]) -> float:
        """The root mean square of the features' distances from their mean, or 1 if they are all the same."""
        pieces = (piece.reshape(len(piece), -1) for _, piece in self._features.pieces())
        squares = math.fsum(np.square(piece - mean, dtype=np.float64).sum() for piece in pieces)
        return math.sqrt(squares / self._features.count) if squares > 1e-30 else 1.0

    def _measure(self, rows: Rows, weight: Vector, bias: Vector, weighted: bool) -> tuple[float, Vector]:
        """The sum of these samples' losses, and its gradient."""
        if self._stopped():
            raise _StoppedError
        store, variables = self._head.store, self._head.variables()
        store.write({variable.name: values for variable, values in zip(variables, (weight, bias), strict=True)})
        loss, gradient = 0.0, np.zeros(weight.size + bias.size)
        for first in range(0, len(rows), self._batch_size):
            batch = rows[first : first + self._batch_size]
            step = self._step(len(batch), weighted)
            step.write("order", batch)
            step.run()
            loss += float(step.log()[0, 0])
            means = store.read(variables, "gradients")
            gradient += len(batch) * np.concatenate([means[variable.name].ravel() for variable in variables])
        return self._terms * loss, self._terms * gradient

    def _step(self, rows: int, weighted: bool) -> Step:
        """All the programs read one copy of the data."""
        if (rows, weighted) not in self._steps:
            task = self._features.task("gradients", rows, samples=self._features.count, weighted=weighted)
            step = self._steps[rows, weighted] = self._head.compile(task, self._tables)
            if weighted and self._class_weights is not None:
                step.write("class weights", self._class_weights)
            if not self._tables:
                upload(step, self._features, self._targets)
                self._tables = {table: step.buffers[table] for table in ("source", "targets")}
        return self._steps[rows, weighted]
