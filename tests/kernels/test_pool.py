"""Max and average pooling."""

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
from tests.reference import Windows, f64


def expected_forward(x, size, *, stride=None, padding=0, average=False, **epilogue):
    (x,) = f64(x)
    windows = Windows(x.shape, size, stride, padding)
    values, inside = windows.stacked(x), windows.stacked(np.ones(x.shape, bool))
    if average:
        return reference.epilogue(values.sum(0) / inside.sum(0), **epilogue)
    largest = np.where(inside, values, -np.inf).max(0)  # NaN, if there is one.
    winners = inside & ((values == largest) | np.isnan(values))
    return reference.epilogue(largest, **epilogue) | {"argmax": winners.argmax(0)}


def expected_backward(dy, x_shape, size, *, stride=None, padding=0, argmax=None, **epilogue):
    (dy,) = f64(dy)
    windows = Windows(x_shape, size, stride, padding)
    counts = windows.stacked(np.ones((1, *x_shape[1:3], 1))).sum(0)
    dx = windows.pad(np.zeros(x_shape))
    for place, (_, seen) in enumerate(windows):
        dx[seen] += dy / counts if argmax is None else np.where(argmax == place, dy, 0)
    return {"dx": reference.grad_epilogue(dx[windows.inside], **epilogue)}


def _values(rng, shape, choices):
    return normal(rng, *shape) if choices is None else rng.choice(np.float32(choices), shape)


@op(expected_forward, any_padding=("argmax",))
def pool_forward(rng, x, size, stride=None, padding=0, average=False, choices=None, **rest):
    arguments = {"x": _values(rng, x, choices), "size": size, "stride": stride, "padding": padding, "average": average}
    return arguments | epilogue(rng, expected_forward(**arguments)["y"].shape, **rest)


@op(expected_backward)
def pool_backward(rng, x, size, stride=None, padding=0, average=False, choices=None, **rest):
    window = {"size": size, "stride": stride, "padding": padding}
    argmax = expected_forward(_values(rng, x, choices), **window)["argmax"]
    arguments = {"dy": normal(rng, *argmax.shape), "x_shape": x, "argmax": None if average else argmax}
    return arguments | window | grad_epilogue(rng, x, **rest)


def _random_shape(seed):
    rng = np.random.default_rng(seed)
    height, width, stride, n = rng.integers(1, 5, size=4).tolist()
    padding = tuple(rng.integers([height, height, width, width]).tolist())
    x = (n, *rng.integers([height, width, 1], [13, 13, 40]).tolist())
    return {"x": x, "size": (height, width), "stride": stride, "padding": padding}


SHAPES = {
    "2x2": {"x": (3, 8, 6, 32), "size": 2},
    "2x2-odd": {"x": (2, 7, 9, 19), "size": 2},
    "2x2-overhanging": {"x": (2, 7, 9, 5), "size": 2, "padding": (0, 1, 0, 1)},
    "3x3-overlapping": {"x": (2, 17, 17, 9), "size": 3, "stride": 2},
    "3x3-same": {"x": (1, 6, 7, 70), "size": 3, "stride": 1, "padding": 1},
    "1x1": {"x": (2, 5, 3, 3), "size": 1},
    "stride-past-the-window": {"x": (2, 12, 11, 8), "size": 2, "stride": 4},
    "window-past-the-input": {"x": (3, 2, 1, 11), "size": 5, "stride": 1, "padding": 2},
    "global": {"x": (4, 6, 5, 130), "size": (6, 5)},
    "global-past-256-cells": {"x": (2, 19, 23, 10), "size": (19, 23)},
    **{f"random{seed}": _random_shape(seed) for seed in range(8)},
}
EDGE_VALUES = {
    f"{name}-{shape}": SHAPES[shape] | {"choices": choices}
    for shape in ("2x2-odd", "3x3-same")
    for name, choices in {
        "ties": [-1, 0, 0, 1],
        "signed-zeros": [-0.0, 0.0],
        "negative": [-3, -2],
        "nan": [np.nan, -np.nan, np.inf, *range(12)],
        "minus-infinity": [-np.inf] * 7 + [-1],
    }.items()
}


def _tables(shapes):
    maxima = {f"max-{name}": own for name, own in shapes.items()}
    means = {f"average-{name}": own | {"average": True} for name, own in shapes.items() if "choices" not in own}
    forward = {name: own | {"outputs": ("argmax",)} for name, own in maxima.items()}
    return cases(pool_forward, forward | means) + cases(pool_backward, maxima | means)


FULL = {"activation": "silu", "addend": True}
CASES = (
    _tables(SHAPES | EDGE_VALUES)
    + cases(pool_forward, epilogues(**SHAPES["2x2-odd"]))
    + cases(pool_backward, grad_epilogues(**SHAPES["2x2-odd"]))
    + cases(
        pool_forward,
        {
            "nan-through-relu": EDGE_VALUES["nan-2x2-odd"] | {"activation": "relu"},
            "overlapping-full": SHAPES["3x3-overlapping"] | FULL | {"outputs": ("pre", "argmax")},
            "global-full": SHAPES["global"] | FULL | {"average": True, "outputs": ("pre",)},
        },
    )
    + cases(
        pool_backward,
        {
            "overlapping-full": SHAPES["3x3-overlapping"] | FULL,
            "gaps-full": SHAPES["stride-past-the-window"] | FULL,
            "global-full": SHAPES["global"] | FULL | {"average": True},
        },
    )
)
LONG_CASES = _tables({"batch-66000": {"x": (66_000, 1, 2, 1), "size": (1, 2)}})
MID_CASES = _tables({"mid": {"x": (9, 25, 24, 72), "size": 3, "stride": 2}})


def _pool(net, x, name, size, average, **window):
    result = expected_forward(x, size, average=average, **window)
    if not average:
        argmax = net.decisions[name] = result["argmax"]
        won = expected_backward(np.ones(argmax.shape), x.shape, size, argmax=argmax, **window)["dx"]
        gaps = result["y"] - expected_forward(np.where(won, -np.inf, x), size, **window)["y"]
        net.note_margins(gaps[result["y"] != 0])
    return result["y"], lambda dy: expected_backward(dy, x.shape, size, argmax=net.decisions.get(name), **window)["dx"]


def windowed_layer(net, layer, x, name):
    window = {"stride": layer.stride, "padding": reference.padding_of(layer, x)}
    return _pool(net, x, name, layer.size, isinstance(layer, md.AvgPool), **window)


def global_layer(net, layer, x, name):
    return _pool(net, x, name, x.shape[1:3], isinstance(layer, md.GlobalAvgPool), stride=1)


LAYERS = {
    md.MaxPool: windowed_layer,
    md.AvgPool: windowed_layer,
    md.GlobalMaxPool: global_layer,
    md.GlobalAvgPool: global_layer,
}


@pytest.mark.parametrize("case", CASES + LONG_CASES, ids=str)
def test_pool(target, case):
    assert check(case, target)


@pytest.mark.parametrize("case", MID_CASES, ids=str)
def test_mid_sized(hardware, case):
    assert check(case, hardware)


@pytest.mark.parametrize("average", [False, True])
def test_the_references_gradients(average):
    x, dy = draw((2, 7, 6, 3), (2, 4, 3, 3))
    window = {"size": 3, "stride": 2, "padding": 1}
    argmax = expected_forward(x, average=average, **window).get("argmax")
    dx = expected_backward(dy, x.shape, argmax=argmax, **window)["dx"]
    assert_is_gradient(dx, lambda x: (expected_forward(x, average=average, **window)["y"] * dy).sum(), x)
