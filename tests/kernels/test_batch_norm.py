"""Batch normalisation with the batch's own statistics."""

import numpy as np
import pytest

import minidnn as md
from tests import reference
from tests.kernels import targets
from tests.kernels.harness import (
    assert_close,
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


def expected_forward(x, gamma, beta, *, epsilon=1e-5, momentum=0.1, running=None, **epilogue):
    (x,) = f64(x)
    mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    results = {"mean": mean, "inverse_std": (variance + epsilon) ** -0.5}
    if running is not None:
        count = x[..., 0].size
        old_mean, old_variance = f64(*running)
        results["running_mean"] = (1 - momentum) * old_mean + momentum * mean
        results["running_var"] = (1 - momentum) * old_variance + momentum * variance * count / max(count - 1, 1)
    return results | reference.epilogue((x - mean) * results["inverse_std"] * gamma + beta, **epilogue)


def expected_backward(x, dy, gamma, mean, inverse_std, **epilogue):
    x, dy = f64(x, dy)
    normal = (x - mean) * inverse_std
    dx = (dy - dy.mean((0, 1, 2)) - normal * (dy * normal).mean((0, 1, 2))) * gamma * inverse_std
    return {
        "dx": reference.grad_epilogue(dx, **epilogue),
        "dgamma": (dy * normal).sum((0, 1, 2)),
        "dbeta": dy.sum((0, 1, 2)),
    }


def _values(rng, x, mean, spread, outlier):
    values = (normal(rng, *x) * rng.uniform(0.5, 2, x[3]) * spread + normal(rng, x[3]) + mean).astype(np.float32)
    values[0, 0, 0] += outlier
    return values


@op(expected_forward, any_padding=("inverse_std",))
def batch_norm_forward(rng, x, mean=0, spread=1, outlier=0, running=True, epsilon=1e-5, **rest):
    c = x[3]
    arguments = {"x": _values(rng, x, mean, spread, outlier), "gamma": normal(rng, c), "beta": normal(rng, c)}
    arguments |= {"epsilon": epsilon, "momentum": 0.3} | epilogue(rng, x, **rest)
    return arguments | ({"running": (normal(rng, c), normal(rng, c) ** 2)} if running else {})


@op(expected_backward)
def batch_norm_backward(rng, x, mean=0, spread=1, outlier=0, epsilon=1e-5, outputs=("dx",), **rest):
    values = _values(rng, x, mean, spread, outlier)
    return grad_epilogue(rng, x, **rest) | {
        "x": values,
        "dy": normal(rng, *x) + 0.5,
        "gamma": normal(rng, x[3]),
        "mean": values.mean((0, 1, 2), float).astype(np.float32),
        "inverse_std": np.float32((values.var((0, 1, 2), float) + epsilon) ** -0.5),
        "outputs": outputs,
    }


def _both(table):
    return cases(batch_norm_forward, table) + cases(batch_norm_backward, table)


CASES = (
    _both(
        {
            "one-channel": {"x": (3, 5, 7, 1)},
            "ragged": {"x": (3, 7, 5, 37)},
            "dense": {"x": (9, 1, 1, 300)},
            "wide": {"x": (4, 1, 1, 2100)},
            "many-pixels": {"x": (5, 23, 21, 8)},
            "three-values": {"x": (3, 1, 1, 20)},
            "one-value": {"x": (1, 1, 1, 20), "epsilon": 1e-2},
            "large-epsilon": {"x": (2, 4, 4, 9), "epsilon": 0.5},
            # E[x^2] - E[x]^2 in fp32 loses all the variance's digits here.
            "large-mean": {"x": (4, 13, 11, 10), "mean": 500},
            # And shifting by the first value does no better here.
            "first-is-an-outlier": {"x": (8, 25, 25, 3), "outlier": 1000},
        }
    )
    + cases(batch_norm_forward, epilogues(x=(2, 3, 5, 19)))
    + cases(batch_norm_backward, grad_epilogues(x=(2, 3, 5, 19)))
    + cases(
        batch_norm_forward,
        {
            "no-running": {"x": (2, 3, 5, 19), "running": False},
            "constant": {"x": (3, 5, 7, 9), "spread": 0, "epsilon": 1e-2},
        },
    )
    + cases(batch_norm_backward, {"no-dx": {"x": (2, 3, 5, 19), "outputs": ()}})
)
LONG_CASES = _both({"batch-66000": {"x": (66_000, 1, 1, 2)}})
MID_CASES = _both(
    {
        "mid": {"x": (9, 25, 24, 72), "activation": "relu", "addend": True},
        "mid-large-mean": {"x": (64, 48, 48, 4), "mean": 300},
    }
)


def batch_norm_layer(net, layer, x, name):
    gamma, beta, *running = (net.values[f"{name}.{part}"] for part in ("weight", "bias", "mean", "variance"))
    if not net.trains(name):
        scale = gamma / np.sqrt(running[1] + layer.epsilon)
        return (x - running[0]) * scale + beta, lambda dy: dy * scale
    result = expected_forward(x, gamma, beta, epsilon=layer.epsilon, momentum=layer.momentum, running=running)
    if net.step is not None:
        net.values[f"{name}.mean"], net.values[f"{name}.variance"] = result["running_mean"], result["running_var"]

    def backward(dy):
        back = expected_backward(x, dy, gamma, result["mean"], result["inverse_std"])
        net.gradients[f"{name}.weight"], net.gradients[f"{name}.bias"] = back["dgamma"], back["dbeta"]
        return back["dx"]

    return result["y"], backward


LAYERS = {md.BatchNorm: batch_norm_layer}


@pytest.mark.parametrize("case", CASES + LONG_CASES, ids=str)
def test_batch_norm(target, case):
    assert check(case, target)


@pytest.mark.parametrize("case", MID_CASES, ids=str)
def test_mid_sized(hardware, case):
    assert check(case, hardware)


def test_the_references_gradients():
    x, dy, gamma, beta = draw((3, 2, 4, 5), (3, 2, 4, 5), 5, 5)

    def loss(x=x, gamma=gamma, beta=beta):
        return (expected_forward(x, gamma, beta)["y"] * dy).sum()

    forward = expected_forward(x, gamma, beta)
    gradients = expected_backward(x, dy, gamma, forward["mean"], forward["inverse_std"])
    assert_is_gradient(gradients["dx"], loss, x)
    assert_is_gradient(gradients["dgamma"], lambda gamma: loss(gamma=gamma), gamma)
    assert_is_gradient(gradients["dbeta"], lambda beta: loss(beta=beta), beta)


@pytest.mark.parametrize("activation", ["silu", "gelu", "hard_swish"])
@pytest.mark.parametrize("build", targets.cpu_builds(), ids=str)
def test_the_cpu_works_the_activations_input_out_again(build, activation):
    x, dy, gamma, beta = draw((3, 7, 5, 21), (3, 7, 5, 21), 21, 21)
    layers = [md.BatchNorm(), md.Layer.from_data(activation)]
    weights = {"batch_norm1.weight": gamma, "batch_norm1.bias": beta}
    actual = md.ops.run_layers(layers, x, dy, weights=weights, **build.where)
    forward = expected_forward(x, gamma, beta)
    gradient = reference.grad_epilogue(dy, activation, forward["pre"])
    expected = expected_backward(x, gradient, gamma, forward["mean"], forward["inverse_std"])
    for name, own in {"dx": "dx", "dgamma": "batch_norm1.weight", "dbeta": "batch_norm1.bias"}.items():
        assert_close(name, actual[own], expected[name])
