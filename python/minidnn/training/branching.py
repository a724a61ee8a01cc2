"""How rescaling weights changes the gradients of a network with shortcuts or normalisations."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from minidnn.plan.graph import Graph
from minidnn.plan.node import Node
from minidnn.plan.values import Value
from minidnn.training.probe import Stage, Trace, normalizes

type Vector = NDArray[np.float64]

ROUNDS = 6
LONGEST_STEP = 1.0  # Of a round, in the logarithm of a weight's variance.
DAMPING = 0.02  # Keeps a profile that cannot be reached from driving a branch's weights to zero.


def is_chain(graph: Graph) -> bool:
    return not any(len(node.inputs) > 1 or normalizes(graph, node) for node in graph.nodes)


class Branching:
    """A model of the mean squares, fitted to one pass, on which Gauss-Newton finds the factors.

    A weight multiplies the signal's and the gradient's mean square alike. A normalisation resets the first, and
    divides the second by what it was. Where paths meet, their mean squares add. Everything here is a logarithm of
    the change, in a vector whose later entries are its derivatives by each weight's.
    """

    def __init__(self, graph: Graph, hidden: Sequence[Stage], pinned: Collection[str]) -> None:
        self._graph, self._hidden = graph, hidden
        self._places = {stage.layer: i for i, stage in enumerate(hidden) if stage.layer.weight.name not in pinned}

    def factors(self, trace: Trace, excess: Vector) -> Vector:
        """For each hidden layer's weights, to remove as much as they can of every squared norm's excess."""
        signals, gradients = trace.mean_squares()
        change = np.zeros(len(self._hidden))
        for _ in range(ROUNDS):
            norms = self._predict(change, signals, gradients)
            errors, slopes = np.log(excess) + (norms - norms[-1])[:, 0], (norms - norms[-1])[:, 1:]
            curvature = slopes.T @ slopes + DAMPING * np.eye(len(change))
            step = np.linalg.solve(curvature, -slopes.T @ errors - DAMPING * change)
            change += step * min(1, LONGEST_STEP / max(np.abs(step).max(), 1e-12))
        return np.exp(change / 2)

    def _predict(self, change: Vector, signals: dict[Value, float], gradients: dict[Value, float]) -> Vector:
        graph, nothing = self._graph, np.zeros(1 + len(change))

        def own(node: Node) -> Vector:
            if node not in self._places:
                return nothing
            place = self._places[node]
            return np.append(change[place], np.arange(len(change)) == place)

        forward = {graph.input: nothing}
        for node in graph.nodes:
            parts = [(signals[value], forward[value]) for value in (node.x, node.addend) if value]
            forward[node.y] = nothing if normalizes(graph, node) else _summed(parts) + own(node)

        backward = {graph.output: nothing}
        arriving: dict[Value, list[tuple[float | None, Vector]]] = defaultdict(list)
        for node in reversed(graph.nodes):
            if node.y is not graph.output:
                backward[node.y] = _summed(_shared_out(arriving.pop(node.y), gradients[node.y]))
            passed = backward[node.y] + own(node) - (forward[node.x] if normalizes(graph, node) else 0)
            for value in node.inputs:  # Only a sum hands its gradient on as it is, so that its part is known.
                arriving[value].append((gradients[node.y] if node.addend else None, passed))
        return np.array([backward[stage.layer.y] for stage in self._hidden])


def _shared_out(parts: list[tuple[float | None, Vector]], whole: float) -> list[tuple[float, Vector]]:
    """The parts whose size is not known share what the others leave."""
    known = [size for size, _ in parts if size is not None]
    rest = max(whole - sum(known), 0) / max(len(parts) - len(known), 1)
    return [(rest if size is None else size, change) for size, change in parts]


def _summed(parts: list[tuple[float, Vector]]) -> Vector:
    """The change of a sum, from each part's size and change."""
    sizes, changes = np.array([size for size, _ in parts]) + 1e-300, np.array([change for _, change in parts])
    logarithms = np.log(sizes / sizes.sum()) + changes[:, 0]
    total = np.logaddexp.reduce(logarithms)
    return np.append(total, np.exp(logarithms - total) @ changes[:, 1:])
