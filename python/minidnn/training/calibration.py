"""Sets the gradient's drop over the layers from data, with one factor a layer."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.engine.model import Model
from minidnn.errors import InputError
from minidnn.nn.init import Calibrated
from minidnn.training.branching import Branching, is_chain
from minidnn.training.probe import Probe, Stage, Trace, stages, sum_of_squares

type Vector = NDArray[np.float64]

STANDARD_ERROR = 0.025  # Of the least certain layer, at which no more samples are read.
NEAR = 0.3  # A correction of up to this much, in the logarithm, is trusted without measuring again.
DEEP = 12  # Hidden layers, past which a bounded activation is kept nearly linear.
SAMPLED_VALUES = 1024  # Pre-activations of a layer from which its response to a rescaling is predicted.

_GRID = np.sinh(np.linspace(-40, 40, 4000)) * 1e-6  # Even in the logarithm, from 1e-6 to 1e11 on both sides of zero.


def calibrate(model: Model, x: Any, y: Any, init: Calibrated) -> None:
    """Rescale the hidden layers' weights. Fresh batches are pooled until they show an error, or rule one out.

    Weights that were given, and those of frozen layers, stay as they are.
    """
    hidden = stages(model.graph)[:-1]
    if len(hidden) < 2:
        return
    probe, drawn = Probe(model, x, y, parameter_gradients=False), model.state()
    pinned = {*model.card.given, *(variable.name for variable in model.layout.frozen)}
    names = [stage.layer.weight.name for stage in hidden]
    if pinned.issuperset(names):
        return
    wanted, factors = init.drop ** np.linspace(1, 0, len(hidden)), np.ones(len(hidden))

    def weights() -> dict[str, NDArray[np.float32]]:
        pairs = zip(names, factors.tolist(), strict=True)
        return {name: drawn[name] * factor for name, factor in pairs if name not in pinned}

    batches = _batches(probe, init.samples)
    if is_chain(model.graph):
        response: _Response | Branching = _Response(hidden)
    else:
        # A branch that starts switched off, as with BatchNorm(scale=0), has no gradient to set.
        reached = squared_norms(probe.run(batches[0]), hidden).max(axis=0) > 0
        if reached.sum() < 2:
            return
        hidden, wanted, factors = (
            list(compress(hidden, reached)),
            wanted[reached] / wanted[reached][-1],
            factors[reached],
        )
        names = list(compress(names, reached))
        response = Branching(model.graph, hidden, pinned)
    if isinstance(response, _Response) and len(hidden) > DEEP and response.is_bounded(hidden[0]):
        # Weights that make up for the average sample's saturation would amplify a fainter sample's gradient at every
        # layer, and a few such samples would then decide each norm. The first layer's scale is free to prevent that.
        factors[0] = (DEEP / len(hidden)) ** 2
        probe.set_parameters(weights())

    pooled: list[Vector] = []
    for number, rows in enumerate(batches):
        trace = probe.run(rows)
        pooled.append(squared_norms(trace, hidden))
        squares = np.concatenate(pooled)
        excess, noise = ratios(squares, hidden) / wanted, _standard_errors(squares)
        # A correction empties the pool, so the second half of the samples is kept for the last one.
        if number < len(batches) // 2 and (np.abs(np.log(excess)) > NEAR + 2 * noise).any():
            factors *= response.factors(trace, excess)
            probe.set_parameters(weights())
            pooled.clear()
        elif noise.max() < STANDARD_ERROR or len(squares) >= probe.samples.count:
            break
    factors *= response.factors(trace, excess)
    model.store.write(model.check_variables(weights()))


class _Response:
    """Predicts, from one pass, how rescaling changes the gradient's gain from each layer to the one before.

    Scaling a layer's weights by s multiplies the gain through it by s², but it also scales the pre-activations of
    every later layer, and so their slopes. Correcting each layer by its own error alone takes dozens of passes in a
    deep arctan network. A layer's slopes depend only on the layers before it, though, so one sweep from the input
    solves for all the factors.
    """

    def __init__(self, hidden: Sequence[Stage]) -> None:
        self._hidden = hidden
        functions = {stage.function for stage in hidden}
        self._tables = {f: np.array(f(_GRID) if f else (_GRID, np.ones_like(_GRID)), np.float64) for f in functions}

    def is_bounded(self, stage: Stage) -> bool:
        return bool(np.abs(self._tables[stage.function][0]).max() < math.sqrt(_GRID[-1]))

    def factors(self, trace: Trace, excess: Vector) -> Vector:
        """For each hidden layer's weights, to remove the excess of every layer's squared norm."""
        factors, stretch = [1.0], 1.0  # The stretch is what happens to the present layer's pre-activations.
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


def batch_size(model: Model) -> int:
    """A trace keeps every layer's output, which calls for small batches; a narrow network is quicker in large ones."""
    return 128 if sum(node.y.size for node in model.graph.nodes) < 2**17 else 32


def _batches(probe: Probe, samples: int) -> list[NDArray[np.intp]]:
    """Random batches, each with the classes in the data's proportions, since the gradient depends on the class."""
    model, count = probe.model, probe.samples.count
    generator = np.random.default_rng([model.seed, 2])
    order = generator.permutation(count)
    if model.loss.task == "classes":
        order = order[np.argsort(probe.targets[order], kind="stable")]
    size, batches = min(batch_size(model), count), samples // batch_size(model)
    starts = generator.permutation(-(-count // size))  # Each gives other samples.
    places = (np.arange(size) * len(starts) + start for start in np.resize(starts, batches))
    return [order[place * count // (size * len(starts))] for place in places]


def squared_norms(trace: Trace, layers: Sequence[Stage]) -> Vector:
    """[samples, layers], of the gradient of each sample's own loss."""
    gradients = (trace.gradient(stage.name).reshape(trace.rows, -1) for stage in layers)
    return np.stack([sum_of_squares(gradient) for gradient in gradients], axis=1) * trace.rows**2


def ratios(squares: Vector, layers: Sequence[Stage]) -> Vector:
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
