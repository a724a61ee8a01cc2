"""Batch normalisation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.nn.layer import Example, Layer
from minidnn.nn.pointwise import Pointwise
from minidnn.plan.emitter import Emitter, Fields, Reader, Ref
from minidnn.plan.exporter import Exporter
from minidnn.plan.graph import Graph
from minidnn.plan.layout import Layout
from minidnn.plan.node import Mode, Node, Output
from minidnn.plan.values import Value, Variable
from minidnn.util.specs import NonNegative, Positive, Share


@dataclass(frozen=True, repr=False)
class BatchNorm(Layer, kind="batch_norm"):
    """Batch normalisation. `momentum` is the batch's share of the running statistics; `scale` is gamma at first."""

    momentum: Share = 0.1
    epsilon: Positive = 1e-5
    scale: NonNegative = 1.0

    def lower(self, graph: Graph, x: Value) -> Value:
        norm = Norm(
            gamma=graph.vector("weight", x.c, self.scale),
            beta=graph.vector("bias", x.c),
            mean=graph.vector("mean", x.c, trained=False),
            variance=graph.vector("variance", x.c, 1.0, trained=False),
            epsilon=self.epsilon,
        )
        return graph.add(Normalizing(x=x, y=replace(x), norm=norm, momentum=self.momentum))

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example([cls()], (7, 6, 21))]


@dataclass(frozen=True)
class Norm:
    """The variables of a batch normalisation, and what it does with its running statistics."""

    gamma: Variable
    beta: Variable
    mean: Variable
    variance: Variable
    epsilon: float

    def scale(self, read: Reader) -> NDArray[Any]:
        return np.asarray(read(self.gamma) / np.sqrt(read(self.variance) + self.epsilon))

    def shift(self, read: Reader, bias: NDArray[Any] | float = 0.0) -> NDArray[Any]:
        return np.asarray(read(self.beta) + (bias - read(self.mean)) * self.scale(read))


@dataclass(eq=False, kw_only=True)
class Normalizing(Node):
    """Batch normalisation with the batch's own statistics."""

    norm: Norm
    momentum: float
    _batch: Fields | None = None

    @property
    def trained(self) -> Variable:
        return self.norm.gamma

    @property
    def pixels(self) -> int:
        """How many values each sample adds to a channel's statistics."""
        return self.x.h * self.x.w

    def in_mode(self, mode: Mode, layout: Layout) -> Node:
        if self.norm.mean in mode.measured:
            return replace(self, momentum=1.0)
        if mode.batch_statistics and self.norm.gamma not in layout.frozen:
            # A short batch of images still has many values a channel; one of vectors counts by its size.
            share = mode.running_share if self.pixels == 1 else float(mode.running_share > 0)
            return replace(self, momentum=self.momentum * share)
        return Pointwise(x=self.x, y=self.y, label=self.label, affine=self.norm)

    def applies_own_slope(self, layout: Layout) -> bool:
        function = self.activation
        needs_input = function is not None and not function.slope_from_output and not function.table
        return needs_input and not self.addend and layout.traits.is_host

    def forward(self, emit: Emitter, inputs: Sequence[Ref], y: Output, backward: bool) -> None:
        self._batch = {"mean": emit.per_channel(self.x), "inverse_std": emit.per_channel(self.x)}
        runs = self.momentum and emit.rows * self.pixels > 1  # One value says nothing of the variance.
        emit.op(
            "BatchNormForward",
            x=inputs[0],
            gamma=emit.variable(self.norm.gamma),
            beta=emit.variable(self.norm.beta),
            epsilon=self.norm.epsilon,
            momentum=self.momentum,
            running_mean=emit.variable(self.norm.mean) if runs else None,
            running_var=emit.variable(self.norm.variance) if runs else None,
            epilogue=y.epilogue,
            y=y.tensor,
            **self._batch,
        )

    def backward(self, emit: Emitter, inputs: Sequence[Ref], dy: Ref, gradients: Sequence[Output]) -> None:
        (dx,) = gradients
        slope: Fields = {}
        if self.activation and self.applies_own_slope(emit.layout):
            slope = {"beta": emit.variable(self.norm.beta), **self.activation.fields(emit)}
        emit.op(
            "BatchNormBackward",
            x=inputs[0],
            dy=dy,
            gamma=emit.variable(self.norm.gamma),
            epilogue=dx.epilogue,
            dx=dx.tensor,
            dgamma=emit.gradient(self.norm.gamma),
            dbeta=emit.gradient(self.norm.beta),
            **(self._batch or {}),
            **slope,
        )

    def export(self, out: Exporter) -> str:
        norm = self.norm
        operands = map(out.variable, (norm.gamma, norm.beta, norm.mean, norm.variance))
        return out.op("BatchNormalization", out.names[self.x], *operands, epsilon=norm.epsilon)
