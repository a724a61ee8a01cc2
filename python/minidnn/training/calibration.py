"""Sets the gradient's drop over the layers from data: with one factor a layer, or with the paper's single β."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn.errors import InputError
from minidnn.network import Network
from minidnn.nn.init import Equalized, draw
from minidnn.training.probe import Probe, Stage, Trace, evaluate, ready, stages, sum_of_squares
from minidnn.util import specs

Vector: TypeAlias = NDArray[np.float64]

STANDARD_ERROR = 0.025  # Of the least certain layer, at which no more samples are read.
NEAR = 0.3  # A correction of up to this much, in the logarithm, is trusted without measuring again.
DEEP = 12  # Hidden layers, past which a bounded activation is kept nearly linear.
SAMPLED_VALUES = 1024  # Pre-activations of a layer from which its response to a rescaling is predicted.
BETA_TOLERANCE = 0.005
BETA_TRIES = 30

_GRID = np.sinh(np.linspace(-40, 40, 4000)) * 1e-6  # Even in the logarithm, from 1e-6 to 1e11 on both sides of zero.


def calibrate(net: Network, x: Any, y: Any, drop: float, samples: int) -> None:
    """Rescale the hidden layers' weights. Fresh batches are pooled until they show an error, or rule one out."""
    hidden = stages(net.graph)[:-1]
    if len(hidden) < 2:
        return
    probe, drawn = Probe(net, x, y, parameter_gradients=False), net.parameters()
    response = _Response(probe, hidden)
    wanted = drop ** np.linspace(1, 0, len(hidden))
    factors = np.ones(len(hidden))

    def weights() -> dict[str, NDArray[np.float32]]:
        names = (stage.layer.weight.name for stage in hidden)
        return {name: drawn[name] * factor for name, factor in zip(names, factors.tolist(), strict=True)}

    if len(hidden) > DEEP and response.is_bounded(hidden[0]):
        # Weights that make up for the average sample's saturation would amplify a fainter sample's gradient at every
        # layer, and a few such samples would then decide each norm. The first layer's scale is free to prevent that.
        factors[0] = (DEEP / len(hidden)) ** 2
        probe.set_parameters(weights())

    pooled: list[Vector] = []
    batches = _batches(probe, net, samples)
    for number, rows in enumerate(batches):
        trace = probe.run(rows)
        pooled.append(_squared_norms(trace, hidden))
        squares = np.concatenate(pooled)
        excess, noise = _ratios(squares, hidden) / wanted, _standard_errors(squares)
        # A correction empties the pool, so the second half of the samples is kept for the last one.
        if number < len(batches) // 2 and (np.abs(np.log(excess)) > NEAR + 2 * noise).any():
            factors[1:] *= response.factors(trace, excess)
            probe.set_parameters(weights())
            pooled.clear()
        elif noise.max() < STANDARD_ERROR or len(squares) >= probe.samples.count:
            break
    factors[1:] *= response.factors(trace, excess)
    net.set_parameters(weights())


def beta_for_drop(net: Network, x: ArrayLike, y: ArrayLike, drop: float) -> float:
    """The β with which `Equalized` gives this network, with its seed, the wanted drop on these samples.

    `drop` is the squared norm of the gradient at the first layer over that at the last hidden one.
    """
    drop = specs.number(0, above=True)("drop", drop)
    hidden = stages(net.graph)[:-1]
    if len(hidden) < 2:
        raise InputError("a drop needs at least two hidden layers")
    init = net.init if isinstance(net.init, Equalized) else Equalized()
    unit = draw(replace(init, beta=1.0), net.graph, net.seed)
    probe, ends = (
        Probe(ready(net, x, y, init=init, weights=unit), x, y, parameter_gradients=False),
        [hidden[0], hidden[-1]],
    )
    names = [stage.layer.weight.name for stage in stages(net.graph)]
    size = _batch_size(net)
    batches = [slice(first, first + size) for first in range(0, probe.samples.count, size)]

    def miss(beta: float) -> float:
        probe.set_parameters({name: unit[name] * math.sqrt(beta) for name in names})
        squares = np.concatenate([_squared_norms(trace, ends) for trace in map(probe.run, batches)])
        return math.log(_ratios(squares, ends)[0] / drop)

    # The secant method on log β, kept inside the bracket. In a linear network, the drop goes as β to this power.
    power, beta, low, high = len(hidden) - 1.0, init.beta, 0.0, math.inf
    error = miss(beta)
    for _ in range(BETA_TRIES):
        low, high = (low, beta) if error > 0 else (beta, high)
        if abs(error) < BETA_TOLERANCE or high < low * (1 + 1e-5):  # A very deep network's drop is ragged in β.
            return beta
        guess = beta * math.exp(np.clip(-error / power, -1, 1))
        guess = guess if low < guess < high else math.sqrt(low * high)
        guess_error = miss(guess)
        power = max((guess_error - error) / math.log(guess / beta), 0.1)
        beta, error = guess, guess_error
    raise InputError(
        f"no β gives a drop of {drop:g}: the search ended at β = {beta:.3g}, with {drop * math.exp(error):.3g}"
    )


class _Response:
    """Predicts, from one pass, how rescaling changes the gradient's gain from each layer to the one before.

    Scaling a layer's weights by s multiplies the gain through it by s², but it also scales the pre-activations of
    every later layer, and so their slopes. Correcting each layer by its own error alone takes dozens of passes in a
    deep arctan network. A layer's slopes depend only on the layers before it, though, so one sweep from the input
    solves for all the factors.
    """

    def __init__(self, probe: Probe, hidden: Sequence[Stage]) -> None:
        self._hidden = hidden
        functions = {stage.function for stage in hidden}
        self._tables = {
            f: np.array(evaluate(f, _GRID, probe.device) if f else (_GRID, np.ones_like(_GRID)), np.float64)
            for f in functions
        }

    def is_bounded(self, stage: Stage) -> bool:
        return bool(np.abs(self._tables[stage.function][0]).max() < math.sqrt(_GRID[-1]))

    def factors(self, trace: Trace, excess: Vector) -> Vector:
        """For the weights of each hidden layer after the first, to remove the excess of every layer's squared norm."""
        factors, stretch = [], 1.0  # The stretch is what happens to the present layer's pre-activations.
        for stage, gain in zip(self._hidden, excess[:-1] / excess[1:], strict=False):
            some = trace.output(stage.name, -(-SAMPLED_VALUES // stage.layer.y.size)).ravel()
            values = np.sort(some[:: len(some) // SAMPLED_VALUES | 1]).astype(np.float64)
            signal, slope = self._mean_squares(stage, stretch * values) / self._mean_squares(stage, values)
            factors.append(1 / math.sqrt(gain * slope))
            stretch = factors[-1] * math.sqrt(signal)
        return np.array(factors)

    def _mean_squares(self, stage: Stage, x: Vector) -> Vector:
        """Of the activation and of its slope."""
        curves = (np.interp(x, _GRID, table) for table in self._tables[stage.function])
        return np.array([curve @ curve + 1e-300 for curve in curves])


def _batch_size(net: Network) -> int:
    """A trace keeps every layer's output, which calls for small batches; a narrow network is quicker in large ones."""
    return 128 if sum(node.y.size for node in net.graph.nodes) < 2**17 else 32


def _batches(probe: Probe, net: Network, samples: int) -> list[NDArray[np.intp]]:
    """Random batches, each with the classes in the data's proportions, since the gradient depends on the class."""
    count, generator = probe.samples.count, np.random.default_rng([net.seed, 2])
    order = generator.permutation(count)
    if net.loss != "mse":
        order = order[np.argsort(probe.targets[order], kind="stable")]
    size, batches = min(_batch_size(net), count), samples // _batch_size(net)
    starts = generator.permutation(-(-count // size))  # Each gives other samples.
    places = (np.arange(size) * len(starts) + start for start in np.resize(starts, batches))
    return [order[place * count // (size * len(starts))] for place in places]


def _squared_norms(trace: Trace, layers: Sequence[Stage]) -> Vector:
    """[samples, layers], of the gradient of each sample's own loss."""
    gradients = (trace.gradient(stage.name).reshape(trace.rows, -1) for stage in layers)
    return np.stack([sum_of_squares(gradient) for gradient in gradients], axis=1) * trace.rows**2


def _ratios(squares: Vector, layers: Sequence[Stage]) -> Vector:
    """Each layer's mean over the last one's."""
    means = squares.mean(axis=0)
    for stage, mean in zip(layers[::-1], means[::-1], strict=True):
        if not 0 < mean < math.inf:
            fault, advice = (
                ("is zero", "check that the inputs vary, or try a larger")
                if mean == 0
                else ("overflows", "try a smaller")
            )
            raise InputError(f"cannot set the gradient's drop: the gradient at {stage.name} {fault}; {advice} beta")
    return np.asarray(means / means[-1])


def _standard_errors(squares: Vector) -> Vector:
    """Of those ratios, relative to them."""
    shares = squares / squares.mean(axis=0)
    return np.asarray((shares - shares[:, -1:]).std(axis=0) / math.sqrt(len(squares)))
