"""How weights are first drawn. Biases start at zero."""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

from minidnn.nn.activations import Activation
from minidnn.plan.graph import Graph
from minidnn.plan.values import Variable
from minidnn.util.specs import Positive, SpecError, Variant, one_of, whole

type Values = dict[str, NDArray[np.float32]]


class Init(Variant, family="init"):
    """Unless it says otherwise, draws each weight from a normal distribution with mean zero."""

    def weight_variance(self, fan_in: int, fan_out: int, activation: Activation | None) -> float:
        raise NotImplementedError

    def draw_weights(self, graph: Graph, generator: "np.random.Generator", leaving: Container[str]) -> Values:
        values = {}
        for weight, activation in governing_activations(graph).items():
            if weight.name not in leaving:
                h, w, channels, filters = weight.block
                fan_out = filters if len(weight.shape) == 2 else h * w * (filters if weight.reads else 1)
                values[weight.name] = generator.standard_normal(weight.shape, np.float32)
                values[weight.name] *= math.sqrt(self.weight_variance(h * w * channels, fan_out, activation))
        return values

    def to_data(self) -> dict[str, Any]:
        return {"method": self.kind, **self.to_fields()}


@dataclass(frozen=True, repr=False)
class Equalized(Init, kind="equalized"):
    """Gradient equalization: the variance is Zβ/n, with Z = 1 / Var{max f′, min f′}, or 1 with no activation."""

    beta: Positive = 0.7
    variance: Annotated[Literal["sample", "population"], one_of("sample", "population")] = "sample"
    fan: Annotated[Literal["in", "out"], one_of("in", "out")] = "in"

    def z(self, activation: Activation | None) -> float:
        if activation is None:
            return 1.0
        spread = float(np.var(activation.slope_range, ddof=1 if self.variance == "sample" else 0))
        if not spread:
            raise SpecError(f"the slope of {activation} never changes, so it has no Z; choose another init, such as He")
        return 1 / spread

    def weight_variance(self, fan_in: int, fan_out: int, activation: Activation | None) -> float:
        return self.z(activation) * self.beta / (fan_in if self.fan == "in" else fan_out)


@dataclass(frozen=True, repr=False)
class Calibrated(Init, kind="calibrated"):
    """Drawn as `Equalized(beta)`, then rescaled on the first training data that the network meets.

    The squared norm of the gradient at each hidden layer's pre-activation then follows the exponential from `drop` at
    the first layer to 1 at the last hidden one. `samples` is the most that all its passes read together.
    """

    drop: Positive = 1.0
    beta: Positive = 0.7
    samples: Annotated[int, whole(128, 2**20)] = 1280

    def weight_variance(self, fan_in: int, fan_out: int, activation: Activation | None) -> float:
        return Equalized(self.beta).weight_variance(fan_in, fan_out, activation)


class Xavier(Init, kind="xavier"):
    """The variance is 2 / (fan-in + fan-out)."""

    def weight_variance(self, fan_in: int, fan_out: int, activation: Activation | None) -> float:
        return 2 / (fan_in + fan_out)


class He(Init, kind="he"):
    """The variance is 2 / fan-in."""

    def weight_variance(self, fan_in: int, fan_out: int, activation: Activation | None) -> float:
        return 2 / fan_in


def governing_activations(graph: Graph) -> dict[Variable, Activation | None]:
    """For each weight, the next activation; for those after the last one, that one."""
    governing: dict[Variable, Activation | None] = {}
    waiting: list[Variable] = []
    activation = None
    for site in graph.sites:
        waiting += [variable for variable in site.tensors if variable.role == "weight"]
        if isinstance(site.layer, Activation):
            activation = site.layer
            governing.update(dict.fromkeys(waiting, activation))
            waiting = []
    return governing | dict.fromkeys(waiting, activation)


def draw(init: Init, graph: Graph, seed: int, leaving: Container[str] = ()) -> Values:
    """The first value of every variable, but for those that are to be left."""
    generator = np.random.default_rng(seed)
    values = init.draw_weights(graph, generator, leaving)
    for name, variable in graph.variables.items():
        if variable.role != "weight" and name not in leaving:
            values[name] = np.full(variable.shape, variable.fill, np.float32)
            if variable.deviation:
                values[name] += variable.deviation * generator.standard_normal(variable.shape, np.float32)
    return values
