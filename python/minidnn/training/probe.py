"""Looks inside one batch's forward and backward pass: every layer's output, and the gradient there."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import _native, ops
from minidnn.engine.engine import Engine, Step
from minidnn.network import Network
from minidnn.plan.emitter import Ref
from minidnn.plan.graph import Graph, Value
from minidnn.plan.nodes import Convolution, Function, Node
from minidnn.plan.program import Task
from minidnn.util import tensors


class Stage(NamedTuple):
    """A convolution or dense layer, and the first activation that its output reaches before any other such layer."""

    layer: Convolution
    activation: Node | None

    @property
    def name(self) -> str:
        return self.layer.label

    @property
    def function(self) -> Function | None:
        return self.activation.activation if self.activation else None


def stages(graph: Graph) -> list[Stage]:
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)

    def activation_after(layer: Node) -> Node | None:
        reached = [layer]
        for node in reached:
            if node.activation:
                return node
            reached += [after for after in readers[node.y] if not (isinstance(after, Convolution) or after in reached)]
        return None

    return [Stage(node, activation_after(node)) for node in graph.nodes if isinstance(node, Convolution)]


def evaluate(function: Function, x: NDArray[Any], device: _native.Device) -> tuple[NDArray[Any], NDArray[Any]]:
    """An activation and its derivative at x, by the kernels that training uses."""
    kernel: dict[str, Any] = {"activation": (function.name, function.parameter), "device": device}
    images = x.reshape(-1, 1, 1, x.shape[-1])
    y = ops.pointwise_forward(images, **kernel)["y"]
    slope = ops.pointwise_backward(np.ones_like(y), at=y if function.slope_from_output else images, **kernel)["dx"]
    return y.reshape(x.shape), slope.reshape(x.shape)


def sum_of_squares(rows: NDArray[np.float32]) -> NDArray[np.float64]:
    """Of each row. A vanishing gradient's squares are too small for float32."""
    return np.asarray(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


def ready(net: Network, x: ArrayLike, y: ArrayLike, **changes: Any) -> Network:
    """The network as training on this data would find it, normalised and calibrated; a copy, unless it already is."""
    if net.normalization and net.calibrated and not changes:
        return net
    options = {**vars(net.blueprint), "weights": net.parameters() | net.statistics(), **changes}
    copy = Network(**options, device=net.backend, precision="fp32")
    copy.engine.set_normalization(net.normalization)
    copy.calibrated = net.calibrated
    samples = copy.check_inputs(x)
    copy.meet(samples, copy.check_targets(y, samples))
    return copy


class Trace:
    """Reads from the device on demand, so it holds only until the probe's next run. Layers go by name or index."""

    def __init__(self, engine: Engine, step: Step) -> None:
        self._engine, self._step = engine, step
        self.rows = step.plan.task.rows
        self.loss = float(step.log()[0, 0]) / self.rows

    def input(self, layer: int | str) -> NDArray[np.float32]:
        return self._read(self._step.plan.values, self._engine.graph.site(layer).input)

    def output(self, layer: int | str, rows: int | None = None) -> NDArray[np.float32]:
        """With `rows`, for at most that many of the first samples."""
        return self._read(self._step.plan.values, self._engine.graph.site(layer).output, rows)

    def gradient(self, layer: int | str) -> NDArray[np.float32]:
        """Of the mean loss, with respect to the layer's output."""
        return self._read(self._step.plan.gradients, self._engine.graph.site(layer).output)

    def parameter_gradients(self) -> dict[str, NDArray[np.float32]]:
        variables = self._engine.graph.variables.values()
        return self._engine.store.read((v for v in variables if v.role != "statistic"), "gradients")

    def _read(self, refs: Mapping[Value, Ref], value: Value, rows: int | None = None) -> NDArray[np.float32]:
        ref = replace(refs[value], shape=(min(rows or self.rows, self.rows), *refs[value].shape[1:]))
        return tensors.read(self._step.tensor(ref))[..., : value.c].reshape(-1, *value.shape)


class Probe:
    """A copy of a network in fp32, with data at hand. It runs unfused, with no dropout, through every layer."""

    def __init__(self, net: Network, x: ArrayLike, y: ArrayLike, *, parameter_gradients: bool = True) -> None:
        self.samples = net.check_inputs(x)
        self.targets = net.check_targets(y, self.samples)
        # Frozen layers get no parameter gradients, which saves a third of a pass.
        weighted = net.graph.variables_of(net.graph.site(stage.name) for stage in stages(net.graph))
        self._net, self._engine = net, net.fp32_engine(() if parameter_gradients else weighted)
        self.device = self._engine.device

    def set_parameters(self, values: Mapping[str, ArrayLike]) -> None:
        """Change the copy, and not the network."""
        self._engine.store.write(self._net.check_variables(values))

    def run(self, rows: slice | NDArray[Any] = slice(None)) -> Trace:
        """One pass, with these samples as its batch."""
        targets = np.ascontiguousarray(self.targets[rows])
        step = self._engine.cached(Task("trace", len(targets), self.samples.dtype, self.samples.channels))
        step.write("source", self.samples.take(rows))
        step.write("targets", targets)
        step.run()
        return Trace(self._engine, step)
