"""Layer normalisation."""

import numpy as np
import pytest

import minidnn as md
from tests import reference
from tests.kernels.harness import (
    assert_is_gradient,
    cases,
    check,
    draw,
    epilogue,
    epilogues,
    grad_epilogue,
    grad_epilogues,
    normal,
    op,
)
from tests.reference import f64


def _statistics(x, epsilon):
    return x.mean(3, keepdims=True), (x.var(3, keepdims=True) + epsilon) ** -0.5


def expected_forward(x, gamma, beta, *, epsilon=1e-6, **epilogue):
    (x,) = f64(x)
    mean, inverse_std = _statistics(x, epsilon)
    results = reference.epilogue((x - mean) * inverse_std * gamma + beta, **epilogue)
    return results | {"mean": mean, "inverse_std": inverse_std}


def expected_backward(x, dy, gamma, *, epsilon=1e-6, **epilogue):
    x, dy = f64(x, dy)
    mean, inverse_std = _statistics(x, epsilon)
    unit, g = (x - mean) * inverse_std, dy * gamma
    dx = (g - g.mean(3, keepdims=True) - unit * (g * unit).mean(3, keepdims=True)) * inverse_std
    sums = {"dgamma": (dy * unit).sum((0, 1, 2)), "dbeta": dy.sum((0, 1, 2))}
    return sums | {"dx": reference.grad_epilogue(dx, **epilogue)}


def run_forward(launch, x, gamma, beta, *, epsilon, activation, addend=None):
    pixels = (*x.shape[:3], 1)
    return launch.run(
        "LayerNormForward",
        x=launch.put(x),
        channels=x.shape[3],
        gamma=launch.put(gamma, "f32"),
        beta=launch.put(beta, "f32"),
        epsilon=epsilon,
        mean=launch.optional("mean", pixels, "f32", pixels),
        inverse_std=launch.optional("inverse_std", pixels, "f32", pixels),
        epilogue=launch.epilogue(activation, addend, x.shape),
        y=launch.result("y", x.shape),
    )


def run_backward(launch, x, dy, gamma, *, epsilon, activation, at=None, addend=None):
    mean, inverse_std = _statistics(*f64(x), epsilon)
    return launch.run(
        "LayerNormBackward",
        x=launch.put(x),
        dy=launch.put(dy),
        channels=x.shape[3],
        gamma=launch.put(gamma, "f32"),
        mean=launch.table(mean, "f32"),
        inverse_std=launch.table(inverse_std, "f32"),
        epilogue=launch.grad_epilogue(activation, at, addend, x.shape),
        dx=launch.optional("dx", x.shape),
        dgamma=launch.optional("dgamma", gamma.shape, "f32"),
        dbeta=launch.optional("dbeta", gamma.shape, "f32"),
    )


def _arguments(rng, x, mean, spread, epsilon):
    values = normal(rng, *x) * rng.uniform(0.5, 2, (*x[:3], 1)) * spread + normal(rng, *x[:3], 1) + mean
    return {"x": values.astype(np.float32), "gamma": normal(rng, x[3]), "epsilon": epsilon}


@op(expected_forward, run=run_forward)
def layer_norm_forward(rng, x, mean=0, spread=1, epsilon=1e-6, outputs=("mean", "inverse_std"), **rest):
    arguments = _arguments(rng, x, mean, spread, epsilon) | {"beta": normal(rng, x[3])}
    return arguments | epilogue(rng, x, outputs=outputs, **rest)


@op(expected_backward, run=run_backward)
def layer_norm_backward(rng, x, mean=0, spread=1, epsilon=1e-6, outputs=("dx", "dgamma", "dbeta"), **rest):
    arguments = _arguments(rng, x, mean, spread, epsilon) | {"dy": normal(rng, *x) + 0.5, "outputs": outputs}
    return arguments | grad_epilogue(rng, x, **rest)


def _both(table):
    return cases(layer_norm_forward, table) + cases(layer_norm_backward, table)


SMALL = {"x": (2, 3, 5, 19)}
CASES = (
    _both(
        {
            **{f"{c}-channels": {"x": (3, 2, 3, c)} for c in (3, 16, 37, 384)},
            "wide": {"x": (3, 1, 1, 2100)},
            "wide-tokens": {"x": (1, 3, 9, 1030)},
            "many-pixels": {"x": (5, 23, 21, 8)},
            "large-epsilon": SMALL | {"epsilon": 0.5},
            # E[x^2] - E[x]^2 in fp32 loses the variance's digits here, and zeros of padding would swamp it.
            "large-mean": {"x": (2, 3, 5, 21), "mean": 100},
        }
    )
    + cases(layer_norm_forward, epilogues(**SMALL))
    + cases(layer_norm_forward, {"no-statistics": SMALL | {"outputs": ()}, "one-channel": {"x": (2, 2, 2, 1)}})
    + cases(layer_norm_forward, {"constant": SMALL | {"spread": 0, "epsilon": 1e-2}})
    + cases(layer_norm_backward, grad_epilogues(**SMALL))
    + cases(layer_norm_backward, {"only-dx": SMALL | {"outputs": ("dx",)}})
    + cases(layer_norm_backward, {"no-dx": SMALL | {"outputs": ("dgamma", "dbeta")}})
)
MID_CASES = _both({"mid": {"x": (9, 25, 24, 100), "activation": "relu", "addend": True}})


def layer_norm_layer(net, layer, x, name):
    gamma, beta = net.values[f"{name}.weight"], net.values[f"{name}.bias"]

    def backward(dy):
        result = expected_backward(x, dy, gamma, epsilon=layer.epsilon)
        net.gradients[f"{name}.weight"], net.gradients[f"{name}.bias"] = result["dgamma"], result["dbeta"]
        return result["dx"]

    return expected_forward(x, gamma, beta, epsilon=layer.epsilon)["y"], backward


LAYERS = {md.LayerNorm: layer_norm_layer}
BLOCK = [md.DepthwiseConv(3, padding=1), md.LayerNorm(), md.Conv(16, 1), md.GELU(), md.Conv(7, 1), md.ChannelScale(0.5)]
HEAD = [md.GlobalAvgPool(), md.LayerNorm(1e-2), md.SqueezeExcite(3, md.Tanh()), md.ChannelScale(), md.Dense(4)]
NETWORKS = {"convnext": ([md.Conv(7, 2, 2), md.LayerNorm(), md.Residual(BLOCK), *HEAD], (8, 6, 3), "cross_entropy")}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_layer_norm(target, case):
    assert check(case, target)


@pytest.mark.parametrize("case", MID_CASES, ids=str)
def test_mid_sized(hardware, case):
    assert check(case, hardware)


def test_the_references_gradients():
    x, dy, gamma, beta = draw((3, 2, 4, 5), (3, 2, 4, 5), 5, 5)

    def loss(x=x, gamma=gamma, beta=beta):
        return (expected_forward(x, gamma, beta)["y"] * dy).sum()

    gradients = expected_backward(x, dy, gamma)
    assert_is_gradient(gradients["dx"], loss, x)
    assert_is_gradient(gradients["dgamma"], lambda gamma: loss(gamma=gamma), gamma)
    assert_is_gradient(gradients["dbeta"], lambda beta: loss(beta=beta), beta)
