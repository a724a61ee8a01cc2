"""Weights under which a plain network starts as a rotation, so that each direction of a signal survives any depth."""

import functools
import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from minidnn.nn.activations import Activation
from minidnn.nn.batch_norm import BatchNorm
from minidnn.nn.init import Init, Values, governing_activations
from minidnn.nn.layer_norm import LayerNorm
from minidnn.plan.graph import Graph

# The inner pre-activations' variance, times the depth. The layers' small bends then add up alike at any depth.
SPREAD = 10.0

_POINTS = np.linspace(-6, 6, 241)  # For means over a normal distribution.
_SHARES = np.exp(-np.square(_POINTS) / 2)


class Orthogonal(Init, kind="orthogonal"):
    """Orthogonal weights, in a convolution's centre tap alone, with each gain worked out from the activation.

    The first and the last layer give a variance of 1, and those between so little that the activation barely bends.
    One that is not odd, such as ReLU, gets its units in mirrored pairs: the next layer reads f(u) - f(-u), which is.
    """

    def draw_weights(self, graph: Graph, generator: "np.random.Generator", leaving: Container[str]) -> Values:
        governing, values, signal = governing_activations(graph), {}, _Signal()
        order = {weight: place for place, weight in enumerate(governing)}
        for site in graph.sites:
            if isinstance(site.layer, Activation):
                signal.activation = site.layer
            elif isinstance(site.layer, BatchNorm | LayerNorm):
                signal = _Signal(1.0, None, signal.is_paired)
            for weight in (variable for variable in site.tensors if variable in order):
                first, last = order[weight] == 0, order[weight] == len(order) - 1
                variance = 1.0 if first or last else min(1.0, SPREAD / len(order))
                paired = not last and weight.block[3] > 1 and _needs_pairs(governing[weight])
                if weight.name not in leaving:
                    centred = not first and len(weight.shape) > 2 and getattr(site.layer, "stride", 0) == 1
                    reads_pairs = signal.is_paired and weight.block[2] > 1
                    block = _block(generator, weight.block, centred, reads_pairs, paired and bool(weight.reads))
                    gain = math.sqrt(variance / _mean_square(signal.activation, signal.variance, reads_pairs))
                    values[weight.name] = (gain * block).astype(np.float32).reshape(weight.shape)
                signal = _Signal(variance, None, paired and bool(weight.reads))
        return values


@dataclass
class _Signal:
    """What the next weight reads: values of that variance, through that activation."""

    variance: float = 1.0
    activation: Activation | None = None
    is_paired: bool = False


def _block(
    generator: "np.random.Generator", shape: tuple[int, ...], centred: bool, reads_pairs: bool, gives_pairs: bool
) -> NDArray[np.float64]:
    """A filter that keeps the mean square of a unit. The second half of some units mirrors the first."""
    h, w, inputs, outputs = shape
    rows, columns = inputs // 2 if reads_pairs else inputs, outputs // 2 if gives_pairs else outputs
    if centred:
        core = np.zeros((h, w, rows, columns))
        core[(h - 1) // 2, (w - 1) // 2] = _orthogonal(generator, rows, columns)
    else:
        core = _orthogonal(generator, h * w * rows, columns).reshape(h, w, rows, columns)
    if reads_pairs:  # A unit that is left over starts unread,
        core = np.concatenate([core, -core, 0 * core[:, :, : inputs % 2]], axis=2)
    if gives_pairs:  # and as a copy of the first.
        core = np.concatenate([core, -core, core[..., : outputs % 2]], axis=3)
    return core


def _orthogonal(generator: "np.random.Generator", rows: int, columns: int) -> NDArray[np.float64]:
    q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # Without this, the draw would not be uniform.
    return np.asarray(q if rows >= columns else q.T * math.sqrt(columns / rows), np.float64)


@functools.lru_cache(maxsize=64)
def _needs_pairs(activation: Activation | None) -> bool:
    """Whether it is neither odd nor even. Pairs would cancel an even one."""
    if activation is None:
        return False
    values = activation.function(_POINTS)[0]
    return not (np.allclose(values, -values[::-1], atol=1e-3) or np.allclose(values, values[::-1], atol=1e-3))


@functools.lru_cache(maxsize=64)
def _mean_square(activation: Activation | None, variance: float, paired: bool) -> float:
    """Of what the next layer reads of a unit, or of a pair, for normal pre-activations."""
    x = math.sqrt(variance) * _POINTS
    values = activation.function(x)[0].astype(np.float64) if activation else x
    return max(float(np.average(np.square(values - values[::-1] if paired else values), weights=_SHARES)), 1e-12)
