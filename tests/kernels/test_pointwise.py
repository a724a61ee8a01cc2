"""Activations, dropout, and per-channel scales."""

import math

import numpy as np
import pytest

import minidnn as md
from minidnn.ops import Stream
from tests import reference
from tests.kernels.harness import (
    ACTIVATIONS,
    BF16_EPSILON,
    assert_is_gradient,
    call,
    cases,
    check,
    draw,
    epilogue,
    epilogues,
    grad_epilogue,
    grad_epilogues,
    name_of,
    normal,
    op,
)
from tests.reference import f64


def dropout_factors(shape, drop, stream):
    """0 where an element is dropped, and 1 / (1 - drop) where it survives."""
    if not drop:
        return np.ones(shape)
    key, step, first = stream or (0, 0, 0)
    n, h, w, c = shape
    row, pixel, group = np.ogrid[:n, : h * w, : math.ceil(c / 8)]
    words = np.moveaxis(reference.philox(key, group, pixel, first + row, step), 0, -1)
    draws = np.stack([words % 65536, words // 65536], -1).reshape(n, h, w, -1)[..., :c]
    drop = float(np.float32(drop))
    return (draws >= int(drop * 65536)) / (1 - drop)


def expected_forward(x, *, scale=1, shift=0, drop=0, stream=None, **epilogue):
    (x,) = f64(x)
    return reference.epilogue((x * scale + shift) * dropout_factors(x.shape, drop, stream), **epilogue)


def expected_backward(dy, *, scale=1, drop=0, stream=None, **epilogue):
    return {"dx": reference.grad_epilogue(dy * dropout_factors(dy.shape, drop, stream) * scale, **epilogue)}


@op(expected_forward)
def pointwise_forward(rng, x, affine=False, drop=0, stream=None, **rest):
    arguments = {"x": normal(rng, *x) * 2, "drop": drop, "stream": stream} | epilogue(rng, x, **rest)
    return arguments | ({"scale": normal(rng, x[3]), "shift": normal(rng, x[3])} if affine else {})


@op(expected_backward)
def pointwise_backward(rng, x, affine=False, drop=0, stream=None, **rest):
    arguments = {"dy": normal(rng, *x), "drop": drop, "stream": stream} | grad_epilogue(rng, x, **rest)
    return arguments | ({"scale": normal(rng, x[3])} if affine else {})


def _both(table):
    return cases(pointwise_forward, table) + cases(pointwise_backward, table)


STREAM = Stream(key=0xFEDCBA9876543210, step=7, first=3)
EVERYTHING = {"affine": True, "drop": 0.3, "stream": STREAM, "activation": "silu", "addend": True}
CASES = (
    cases(pointwise_forward, epilogues(x=(2, 3, 5, 19)))
    + cases(pointwise_backward, grad_epilogues(x=(2, 3, 5, 19)))
    + _both(
        {
            "one-value": {"x": (1, 1, 1, 1), "affine": True},
            "affine": {"x": (3, 7, 5, 37), "affine": True},
            **{f"dropout-{c}ch": {"x": (3, 2, 3, c), "drop": 0.5, "stream": STREAM} for c in (1, 4, 9, 24, 70)},
            "dropout-dense": {"x": (33, 1, 1, 515), "drop": 0.5, "stream": Stream(1)},
            "dropout-slight": {"x": (4, 5, 5, 16), "drop": 0.01, "stream": STREAM},
            "dropout-heavy": {"x": (4, 5, 5, 16), "drop": 0.95, "stream": STREAM},
            "dropout-late-step": {"x": (2, 3, 3, 8), "drop": 0.5, "stream": Stream(5, 2**32 - 1, 2**31 - 3)},
            "everything": {"x": (5, 4, 3, 21)} | EVERYTHING,
        }
    )
)
LONG_CASES = _both({"batch-66000": {"x": (66_000, 1, 1, 2), "drop": 0.5, "stream": STREAM}})
MID_CASES = _both({"mid": {"x": (9, 25, 24, 72)} | EVERYTHING})


def dropout_layer(net, layer, x, name):
    factors = 1 if net.step is None else dropout_factors(x.shape, layer.p, net.stream())
    return x * factors, lambda dy: dy * factors


def activation_layer(net, layer, x, name):
    function, slope = reference.ACTIVATIONS[layer.kind]
    kinks = reference.KINKS.get(layer.kind)
    if kinks is None:
        # A slope that is worked out from the output suffers from its rounding, most of all where that saturates.
        activation = layer.kind, layer.parameter
        at = net.rounded(reference.slope_argument(x, activation))
        return function(x, layer.parameter), lambda dy: reference.grad_epilogue(dy, activation, at)
    net.decisions[name] = np.searchsorted(kinks, x)
    net.note_margins(np.abs(x[x != 0][:, None] - kinks))
    edges = np.array([-np.inf, *kinks, np.inf])

    def backward(dy):
        piece = net.decisions[name]
        return dy * slope(np.clip(x, edges[piece] + 1e-12, edges[piece + 1] - 1e-12), layer.parameter)

    return function(x, layer.parameter), backward


LAYERS = {md.Dropout: dropout_layer, md.Activation: activation_layer}


@pytest.mark.parametrize("case", CASES + LONG_CASES, ids=str)
def test_pointwise(target, case):
    assert check(case, target)


@pytest.mark.parametrize("case", MID_CASES, ids=str)
def test_mid_sized(hardware, case):
    assert check(case, hardware)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=name_of)
def test_activations_hold_over_their_whole_range(target, activation):
    """Each value against its own size, which a tolerance set by the largest would not check."""
    sizes = np.outer(2.0 ** np.arange(-40, 100), 1 + np.arange(8) / 8).ravel()  # All exact in bf16.
    x = np.concatenate([sizes, -sizes, [0, np.nan]]).reshape(1, 1, 1, -1)
    y = call(target, pointwise_forward, x=x, activation=activation)["y"]
    rounding = BF16_EPSILON / 2 if target.device.activation_type == "bf16" else 0
    floor = 1e-6 if activation in ("gelu", "silu", "sigmoid", "hard_sigmoid", "hard_swish") else 0  # Tails cancel.
    np.testing.assert_allclose(y, reference.activate(x, activation), rtol=2e-6 + rounding, atol=floor)


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_slopes_hold_far_from_zero(target, activation):
    at = np.outer([-1, 1], 2.0 ** np.arange(-10, 100)).reshape(1, 1, 1, -1)
    arguments = {"dy": np.ones_like(at), "at": at, "activation": activation}
    rounding = BF16_EPSILON / 2 if target.device.activation_type == "bf16" else 0
    expected = expected_backward(**arguments)["dx"]
    np.testing.assert_allclose(call(target, pointwise_backward, **arguments)["dx"], expected, rounding, 1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=name_of)
def test_the_references_slopes(activation):
    x, dy = draw((2, 3, 3, 5), (2, 3, 3, 5))
    dx = expected_backward(dy, activation=activation, at=reference.slope_argument(x, activation))["dx"]
    assert_is_gradient(dx, lambda x: (reference.activate(x, activation) * dy).sum(), x)
