"""Sets the gradient's drop over the layers with the paper's single β."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from minidnn.engine.model import Front, model_of
from minidnn.errors import InputError
from minidnn.nn.init import Equalized, draw
from minidnn.training.calibration import batch_size, ratios, squared_norms
from minidnn.training.first_look import meet
from minidnn.training.probe import Probe, stages
from minidnn.util import specs

BETA_TOLERANCE = 0.005
BETA_TRIES = 30


def beta_for_drop(net: Front, x: ArrayLike, y: ArrayLike, drop: float) -> float:
    """The β with which `Equalized` gives this network, with its seed, the wanted drop on these samples.

    `drop` is the squared norm of the gradient at the first layer over that at the last hidden one.
    """
    drop = specs.number(0, above=True)("drop", drop)
    model = model_of(net)
    hidden = stages(model.graph)[:-1]
    if len(hidden) < 2:
        raise InputError("a drop needs at least two hidden layers")
    init = model.blueprint.init if isinstance(model.blueprint.init, Equalized) else Equalized()
    unit = draw(replace(init, beta=1.0), model.graph, model.seed)
    probe, ends = Probe(model, x, y, parameter_gradients=False), [hidden[0], hidden[-1]]
    probe.set_parameters(unit)
    probe.model.note(calibrated=True, given=())
    meet(probe.model, probe.samples, probe.targets)
    names = [stage.layer.weight.name for stage in stages(model.graph)]
    size = batch_size(model)
    batches = [slice(first, first + size) for first in range(0, probe.samples.count, size)]

    def miss(beta: float) -> float:
        probe.set_parameters({name: unit[name] * math.sqrt(beta) for name in names})
        squares = np.concatenate([squared_norms(trace, ends) for trace in map(probe.run, batches)])
        return math.log(ratios(squares, ends)[0] / drop)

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
