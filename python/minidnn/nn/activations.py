"""The activation layers. To add one, write its functor in include/minidnn/activations.h and its class here."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from minidnn import _native
from minidnn.nn.layer import Example, Layer
from minidnn.nn.pointwise import Pointwise
from minidnn.plan.graph import Graph
from minidnn.plan.node import Function, OnnxOp
from minidnn.plan.values import Value
from minidnn.util.specs import BelowOne, Positive


class Activation(Layer):
    """Its `kind` names a functor in include/minidnn/activations.h."""

    @property
    def parameter(self) -> float:
        """What the functor is built from."""
        return 0.0

    @property
    def function(self) -> Function:
        return Function(self.kind, self.parameter, *_native.activations()[self.kind], self.export)

    @property
    def slope_range(self) -> tuple[float, float]:
        """The least and the greatest derivative, which set the equalized initialisation."""
        return _slope_range(self)

    def export(self, op: OnnxOp, x: str) -> str:
        """The same function in ONNX's operators."""
        raise NotImplementedError

    def lower(self, graph: Graph, x: Value) -> Value:
        function = self.function
        y = graph.add(Pointwise(x=x, y=replace(x), activation=function))
        if function([0])[0].item() == 0:
            return y
        return graph.add(Pointwise(x=y, y=replace(y), clears_padding=True))

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example([cls()], (7, 6, 21))]


@functools.lru_cache(maxsize=64)
def _slope_range(activation: Activation) -> tuple[float, float]:
    slopes = activation.function(np.sinh(np.linspace(-10, 10, 40_001)))[1]
    return round(float(slopes.min()), 6), round(float(slopes.max()), 6)


@dataclass(frozen=True, repr=False)
class Arctan(Activation, kind="arctan"):
    """arctan(x) / gamma"""

    gamma: Positive = 1.7

    def __repr__(self) -> str:
        return f"Arctan({self.gamma})"

    @property
    def parameter(self) -> float:
        return self.gamma

    @property
    def slope_range(self) -> tuple[float, float]:
        return 0.0, 1 / self.gamma

    def export(self, op: OnnxOp, x: str) -> str:
        return op("Div", op("Atan", x), self.gamma)


class ReLU(Activation, kind="relu"):
    """max(x, 0)"""

    def export(self, op: OnnxOp, x: str) -> str:
        return op("Relu", x)


class Tanh(Activation, kind="tanh"):
    """tanh(x)"""

    def export(self, op: OnnxOp, x: str) -> str:
        return op("Tanh", x)


class GELU(Activation, kind="gelu"):
    """x Φ(x), with the exact normal distribution."""

    def export(self, op: OnnxOp, x: str) -> str:
        return op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, 2**0.5)), 1.0)), 0.5)


class SiLU(Activation, kind="silu"):
    """x sigmoid(x)"""

    def export(self, op: OnnxOp, x: str) -> str:
        return op("Mul", x, op("Sigmoid", x))


class Sigmoid(Activation, kind="sigmoid"):
    """1 / (1 + exp(-x))"""

    def export(self, op: OnnxOp, x: str) -> str:
        return op("Sigmoid", x)


class HardSigmoid(Activation, kind="hard_sigmoid"):
    """x / 6 + 1 / 2, held between 0 and 1."""

    @property
    def slope_range(self) -> tuple[float, float]:
        return 0.0, 1 / 6

    def export(self, op: OnnxOp, x: str) -> str:
        return op("HardSigmoid", x, alpha=1 / 6, beta=0.5)


class HardSwish(Activation, kind="hard_swish"):
    """x hard_sigmoid(x)"""

    @property
    def slope_range(self) -> tuple[float, float]:
        return -0.5, 1.5  # Just inside x = ∓3.

    def export(self, op: OnnxOp, x: str) -> str:
        return op("HardSwish", x)


@dataclass(frozen=True, repr=False)
class LeakyReLU(Activation, kind="leaky_relu"):
    """x above 0, and slope * x below it."""

    slope: BelowOne = 0.01

    @property
    def parameter(self) -> float:
        return self.slope

    def export(self, op: OnnxOp, x: str) -> str:
        return op("LeakyRelu", x, alpha=self.slope)
