"""Looks inside one batch's forward and backward pass: every layer's output, and the gradient there."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn.engine.model import Model
from minidnn.engine.step import Step
from minidnn.nn.batch_norm import BatchNorm
from minidnn.nn.conv import Convolution
from minidnn.nn.layer_norm import LayerNorm
from minidnn.plan.graph import Graph
from minidnn.plan.node import Function, Node
from minidnn.plan.values import Value


class Stage(NamedTuple):
    """A convolution or dense layer, and the first activation that its output reaches before any other such layer."""

    layer: Convolution
    activation: Node | None
    is_normalized: bool  # Whether a normalisation comes between the two.

    @property
    def name(self) -> str:
        return self.layer.label

    @property
    def function(self) -> Function | None:
        return self.activation.activation if self.activation else None


def normalizes(graph: Graph, node: Node) -> bool:
    return isinstance(graph.site(node.label).layer, BatchNorm | LayerNorm)


def stages(graph: Graph) -> list[Stage]:
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)

    def stage(layer: Convolution) -> Stage:
        reached: list[Node] = [layer]
        for count, node in enumerate(reached):
            if node.activation:
                return Stage(layer, node, any(normalizes(graph, each) for each in reached[:count]))
            reached += [after for after in readers[node.y] if not (isinstance(after, Convolution) or after in reached)]
        return Stage(layer, None, any(normalizes(graph, each) for each in reached))

    return [stage(node) for node in graph.nodes if isinstance(node, Convolution)]


def sum_of_squares(rows: NDArray[np.float32]) -> NDArray[np.float64]:
    """Of each row. A vanishing gradient's squares are too small for float32."""
    return np.asarray(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


class Trace:
    """Reads from the device on demand, so it holds only until the probe's next run. Layers go by name or index."""

    def __init__(self, model: Model, step: Step) -> None:
        self._model, self._step = model, step
        self.rows = step.task.rows
        self.loss = float(step.log()[0, 0]) / self.rows

    def input(self, layer: int | str) -> NDArray[np.float32]:
        return self._step.value(self._model.graph.site(layer).input)

    def output(self, layer: int | str, rows: int | None = None) -> NDArray[np.float32]:
        """With `rows`, for at most that many of the first samples."""
        return self._step.value(self._model.graph.site(layer).output, rows)

    def gradient(self, layer: int | str) -> NDArray[np.float32]:
        """Of the mean loss, with respect to the layer's output."""
        return self._step.gradient(self._model.graph.site(layer).output)

    def mean_squares(self) -> tuple[dict[Value, float], dict[Value, float]]:
        """Of every value, and of the gradient at every node's output."""
        plan, step = self._step.plan, self._step
        signals = {value: float(np.square(step.value(value), dtype=np.float64).mean()) for value in plan.values}
        gradients = {value: float(np.square(step.gradient(value), dtype=np.float64).mean()) for value in plan.gradients}
        return signals, gradients

    def parameter_gradients(self) -> dict[str, NDArray[np.float32]]:
        return self._model.store.read(self._model.variables(), "gradients")


class Probe:
    """A copy of a model in fp32, with data at hand. It runs unfused, with no dropout, through every layer."""

    def __init__(self, model: Model, x: ArrayLike, y: ArrayLike, *, parameter_gradients: bool = True) -> None:
        # Frozen layers get no parameter gradients, which saves a third of a pass.
        self.model = model.twin(() if parameter_gradients else [stage.name for stage in stages(model.graph)])
        self.samples = self.model.check_inputs(x)
        self.targets = self.model.check_targets(y, self.samples)

    def set_parameters(self, values: Mapping[str, ArrayLike]) -> None:
        """Change the copy, and not the model."""
        self.model.store.write(self.model.check_variables(values))

    def run(self, rows: slice | NDArray[Any] = slice(None)) -> Trace:
        """One pass, with these samples as its batch."""
        targets = self.model.encode(self.targets[rows])
        step = self.model.cached(self.samples.task("trace", len(targets)))
        step.write("source", self.samples.take(rows))
        step.write("targets", targets)
        step.run()
        return Trace(self.model, step)
