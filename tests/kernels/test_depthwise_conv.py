"""Depthwise convolution."""

import numpy as np
import pytest

import minidnn as md
from minidnn.ops.launch import window
from tests import reference
from tests.kernels.harness import (
    assert_is_gradient,
    call,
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


def expected_forward(x, w, bias=0, *, stride=1, padding=0, **epilogue):
    x, w = f64(x, w)
    windows = reference.Windows(x.shape, w.shape[:2], stride, padding)
    padded = windows.pad(x)
    return reference.epilogue(sum(padded[seen] * w[cell] for cell, seen in windows) + bias, **epilogue)


def expected_backward(x, w, dy, *, stride=1, padding=0, **epilogue):
    x, w, dy = f64(x, w, dy)
    windows = reference.Windows(x.shape, w.shape[:2], stride, padding)
    padded = windows.pad(x)
    dx, dw = np.zeros_like(padded), np.zeros_like(w)
    for cell, seen in windows:
        dx[seen] += dy * w[cell]
        dw[cell] = (dy * padded[seen]).sum((0, 1, 2))
    return {"dx": reference.grad_epilogue(dx[windows.inside], **epilogue), "dw": dw, "dbias": dy.sum((0, 1, 2))}


def _operands(launch, x, w, stride, padding):
    fields, (rows, columns) = window(x.shape[1:3], w.shape[:2], stride, padding)
    weights = launch.put(w[:, :, None])
    return {"x": launch.put(x), "w": weights, "window": fields}, (len(x), rows, columns, x.shape[3])


def run_forward(launch, x, w, bias=None, *, stride=1, padding=0, activation="identity", addend=None):
    operands, shape = _operands(launch, x, w, stride, padding)
    return launch.run(
        "DepthwiseForward",
        bias=launch.given("bias", bias, shape[3:], "f32"),
        epilogue=launch.epilogue(activation, addend, shape),
        y=launch.result("y", shape),
        **operands,
    )


def run_backward(launch, x, w, dy, *, stride=1, padding=0, activation="identity", at=None, addend=None):
    operands, _ = _operands(launch, x, w, stride, padding)
    return launch.run(
        "DepthwiseBackward",
        dy=launch.put(dy),
        epilogue=launch.grad_epilogue(activation, at, addend, x.shape),
        dx=launch.optional("dx", x.shape),
        dw=launch.optional("dw", w.shape, "f32"),
        dbias=launch.optional("dbias", x.shape[3:], "f32"),
        **operands,
    )


def _arguments(rng, x, size, stride, padding):
    windows = reference.Windows(x, size, stride, padding)
    arguments = {"x": normal(rng, *x), "w": normal(rng, *windows.size, x[3])}
    return arguments | {"stride": stride, "padding": padding}, (x[0], windows.rows, windows.columns, x[3])


@op(expected_forward, run=run_forward)
def depthwise_forward(rng, x, size, stride=1, padding=0, bias=True, **rest):
    arguments, y = _arguments(rng, x, size, stride, padding)
    return arguments | epilogue(rng, y, **rest) | ({"bias": normal(rng, x[3])} if bias else {})


@op(expected_backward, run=run_backward)
def depthwise_backward(rng, x, size, stride=1, padding=0, outputs=("dx", "dw", "dbias"), **rest):
    arguments, y = _arguments(rng, x, size, stride, padding)
    return arguments | {"dy": normal(rng, *y), "outputs": outputs} | grad_epilogue(rng, x, **rest)


def _both(table):
    return cases(depthwise_forward, table) + cases(depthwise_backward, table)


def _random_shape(seed):
    rng = np.random.default_rng(seed)
    size, padding = rng.integers(1, 10, 2).tolist(), rng.integers(0, 5, 4).tolist()
    x = (
        int(rng.integers(1, 4)),
        size[0] + int(rng.integers(6)),
        size[1] + int(rng.integers(40)),
        int(rng.integers(1, 20)),
    )
    return {"x": x, "size": tuple(size), "stride": int(rng.integers(1, 5)), "padding": tuple(padding)}


SMALL = {"x": (2, 4, 5, 19), "size": 3, "padding": 1}
CASES = (
    _both(
        {
            **{f"{k}x{k}": {"x": (2, 8, 17, 20), "size": k, "padding": k // 2} for k in (1, 3, 5, 7)},
            **{f"{k}x{k}-stride-2": {"x": (2, 9, 32, 9), "size": k, "stride": 2, "padding": k // 2} for k in (3, 5)},
            "padded-after-only": {"x": (2, 8, 8, 5), "size": 3, "stride": 2, "padding": (0, 1, 0, 1)},
            "unread-edges": {"x": (2, 7, 7, 5), "size": 2, "stride": 3},
            "all-padding-at-the-edges": {"x": (1, 2, 3, 3), "size": 2, "padding": 4},
            "larger-than-the-input": {"x": (3, 1, 2, 40), "size": 7, "padding": 3},
            "many-taps": {"x": (1, 3, 40, 3), "size": (2, 17), "padding": (0, 0, 5, 8)},
            "many-rows": {"x": (7, 23, 15, 8), "size": 5, "padding": 2},
            **{f"random-{seed}": _random_shape(seed) for seed in range(8)},
        }
    )
    + cases(depthwise_forward, {"no-bias": SMALL | {"bias": False}} | epilogues(**SMALL))
    + cases(depthwise_backward, {f"only-{name}": SMALL | {"outputs": (name,)} for name in ("dx", "dw")})
    + cases(depthwise_backward, grad_epilogues(**SMALL))
)
MID_CASES = _both({"mid": {"x": (5, 29, 30, 72), "size": 5, "padding": 2, "activation": "silu", "addend": True}})


def depthwise_layer(net, layer, x, name):
    w, window = net.parameter(f"{name}.weight"), {"stride": layer.stride, "padding": reference.padding_of(layer, x)}

    def backward(dy):
        result = expected_backward(x, w, dy, **window)
        net.gradients[f"{name}.weight"] = result["dw"]
        if layer.bias:
            net.gradients[f"{name}.bias"] = result["dbias"]
        return result["dx"]

    return expected_forward(x, w, net.values.get(f"{name}.bias", 0), **window)["y"], backward


LAYERS = {md.DepthwiseConv: depthwise_layer}
MOBILE = [
    md.DepthwiseConv(2),
    md.Conv(6, 1),
    md.HardSwish(),
    md.DepthwiseConv(3, 2, "same", bias=False),
    md.BatchNorm(),
    md.LeakyReLU(0.1),
    md.SqueezeExcite(3, gate=md.HardSigmoid()),
    md.Residual([md.DepthwiseConv(3, padding=1), md.SiLU(), md.SqueezeExcite(2, md.SiLU()), md.Conv(6, 1)]),
    md.DepthwiseConv(1),
    md.MaxPool(2),
    md.Sigmoid(),
    md.Dense(4),
]
NETWORKS = {"mobile": (MOBILE, (9, 8, 3), "cross_entropy")}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_depthwise(target, case):
    assert check(case, target)


@pytest.mark.parametrize("case", MID_CASES, ids=str)
def test_mid_sized(hardware, case):
    assert check(case, hardware)


def test_nan_reaches_only_the_windows_that_hold_it(target):
    x, w = np.ones((1, 6, 20, 3)), np.ones((3, 3, 3))
    x[0, 2, 14, 1] = np.nan
    y = call(target, depthwise_forward, x=x, w=w, padding=1)["y"]
    assert np.array_equal(y, expected_forward(x, w, padding=1)["y"], equal_nan=True)


def test_the_references_gradients():
    x, w, dy = draw((2, 6, 5, 3), (3, 2, 3), (2, 3, 3, 3))

    def loss(x=x, w=w):
        return (expected_forward(x, w, stride=2, padding=1)["y"] * dy).sum()

    gradients = expected_backward(x, w, dy, stride=2, padding=1)
    assert_is_gradient(gradients["dx"], loss, x)
    assert_is_gradient(gradients["dw"], lambda w: loss(w=w), w)
