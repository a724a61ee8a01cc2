"""Convolutions and dense layers. A shape is x=(n, h, w, channels) and w=(height, width, filters)."""

import numpy as np
import pytest

import minidnn as md
from minidnn import ops
from minidnn.ops.launch import Launch
from tests import reference
from tests.kernels import targets, test_pool
from tests.kernels.harness import (
    BF16_EPSILON,
    assert_close,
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
    truncation,
)
from tests.reference import Windows, f64


def expected_forward(x, w, bias=0, *, stride=1, padding=0, pool=False, fp32_output=False, **epilogue):
    """With `pool`, also "candidates": the four values that each output was chosen from."""
    x, w = f64(x, w)
    windows = Windows(x.shape, w.shape[:2], stride, padding)
    padded = windows.pad(x)
    v = sum(np.tensordot(padded[seen], w[cell], 1) for cell, seen in windows) + bias
    if not pool:
        return reference.epilogue(v, **epilogue)
    return test_pool.expected_forward(v, 2, **epilogue) | {"candidates": Windows(v.shape, 2, 2, 0).stacked(v)}


def expected_backward(x, w, dy, *, stride=1, padding=0, argmax=None, **epilogue):
    x, w, dy = f64(x, w, dy)
    windows = Windows(x.shape, w.shape[:2], stride, padding)
    if argmax is not None:
        dy = test_pool.expected_backward(dy, (len(x), windows.rows, windows.columns, w.shape[3]), 2, argmax=argmax)[
            "dx"
        ]
    padded = windows.pad(x)
    dx, dw = np.zeros_like(padded), np.zeros_like(w)
    for cell, seen in windows:
        dx[seen] += np.tensordot(dy, w[cell].T, 1)
        dw[cell] = np.tensordot(padded[seen], dy, [(0, 1, 2), (0, 1, 2)])
    return {"dx": reference.grad_epilogue(dx[windows.inside], **epilogue), "dw": dw, "dbias": dy.sum((0, 1, 2))}


def _slack(device, arguments, name):
    if not device.bf16:
        return 0
    if device.activation_type == "f32":
        # It rounds its operands, transformed or not, no worse than bf16 would. That errs in proportion to the largest
        # sums, which a saturating activation leaves several times as large as the largest output.
        return 2 * BF16_EPSILON
    height, width, inputs, filters = arguments["w"].shape
    if name in ("dw", "dbias"):
        return truncation(arguments["dy"].size // filters)
    return truncation(height * width * (filters if name == "dx" else inputs))


def _is_fused(device, arguments):
    """False for a convolution with a pool that the device does not fuse."""
    if not arguments.get("pool") and "argmax" not in arguments:
        return True
    geometry = {"stride": arguments["stride"], "padding": arguments["padding"], "dx": "dx" in arguments["outputs"]}
    return ops.fuses_pool(arguments["x"].shape, arguments["w"].shape, **geometry, device=device)


def _compare_argmax(actual, expected, tolerance):
    """Rounding may pick either of two that are nearly equal."""
    assert actual.max() < 4
    chosen = np.take_along_axis(expected["candidates"], actual[None].astype(int), 0)[0]
    assert_close("the value at argmax", chosen, expected["candidates"].max(0), *tolerance)


def _inputs(rng, x, w, stride, padding, pool):
    """The arguments of both passes, and the shape of y. The filter is scaled so that activations do not saturate."""
    top, bottom, left, right = (padding,) * 4 if isinstance(padding, int) else padding
    rows, columns = (x[1] + top + bottom - w[0]) // stride + 1, (x[2] + left + right - w[1]) // stride + 1
    filters = normal(rng, w[0], w[1], x[3], w[2]) / np.float32(np.sqrt(w[0] * w[1] * x[3]))
    arguments = {"x": normal(rng, *x), "w": filters, "stride": stride, "padding": padding}
    return arguments, (x[0], rows // (1 + pool), columns // (1 + pool), w[2])


@op(expected_forward, slack=_slack, applies=_is_fused, any_padding=("argmax",), compare={"argmax": _compare_argmax})
def conv_forward(rng, x, w, stride=1, padding=0, pool=False, bias=True, fp32_output=False, **rest):
    arguments, shape = _inputs(rng, x, w, stride, padding, pool)
    arguments |= {"pool": pool, "fp32_output": fp32_output} | epilogue(rng, shape, **rest)
    return arguments | ({"bias": normal(rng, w[2])} if bias else {})


@op(expected_backward, slack=_slack, applies=_is_fused)
def conv_backward(rng, x, w, stride=1, padding=0, pool=False, outputs=("dx", "dw", "dbias"), at_is_x=False, **rest):
    arguments, shape = _inputs(rng, x, w, stride, padding, pool)
    arguments |= {"dy": normal(rng, *shape), "outputs": outputs} | grad_epilogue(rng, x, **rest)
    if at_is_x:
        arguments["x"] = arguments["at"]
    return arguments | ({"argmax": rng.integers(4, size=shape)} if pool else {})


def _random_shape(seed):
    rng = np.random.default_rng(seed)

    def draw(low, high):
        return int(rng.integers(low, high + 1))

    height = draw(1, 7)
    width = height if seed % 3 else draw(1, 7)
    padding = tuple(draw(0, 3) for _ in range(4)) if seed % 2 else (0,) * 4
    rows, columns = max(height - sum(padding[:2]), 1) + draw(0, 9), max(width - sum(padding[2:]), 1) + draw(0, 9)
    x = (draw(1, 3), rows, columns, draw(1, 36))
    return {"x": x, "w": (height, width, draw(1, 50)), "stride": max(draw(-1, 3), 1), "padding": padding}


SHAPES = {
    **{f"{k}x{k}": {"x": (2, 11, 10, 9), "w": (k, k, 19)} for k in range(1, 8)},
    **{f"{k}x{k}-same": {"x": (1, 9, 13, 17), "w": (k, k, 7), "padding": k // 2} for k in (3, 5, 7)},
    **{
        f"{k}x{k}-stride2": {"x": (2, 12, 11, 10), "w": (k, k, 18), "stride": 2, "padding": k // 2}
        for k in (1, 2, 3, 4, 5, 7)
    },
    "7x7-stride3": {"x": (2, 17, 19, 32), "w": (7, 7, 70), "stride": 3, "padding": 1},
    "1x5": {"x": (2, 4, 9, 6), "w": (1, 5, 11)},
    "7x1": {"x": (1, 9, 5, 12), "w": (7, 1, 5), "padding": (3, 3, 0, 0)},
    "2x3": {"x": (3, 6, 7, 5), "w": (2, 3, 21), "padding": 1},
    "stride-past-the-filter": {"x": (2, 14, 13, 7), "w": (2, 2, 9), "stride": 5},
    "stride-leaves-a-margin": {"x": (1, 11, 12, 8), "w": (3, 3, 8), "stride": 3},
    "asymmetric-padding": {"x": (2, 7, 8, 11), "w": (4, 4, 13), "padding": (1, 2, 3, 0)},
    "asymmetric-padding-stride2": {"x": (2, 8, 8, 16), "w": (3, 3, 16), "stride": 2, "padding": (0, 1, 0, 1)},
    "padding-past-the-filter": {"x": (2, 3, 4, 5), "w": (3, 3, 6), "padding": (9, 4, 5, 10)},
    "1x1-padded": {"x": (2, 5, 4, 8), "w": (1, 1, 8), "padding": 2},
    "filter-past-the-input": {"x": (3, 2, 1, 9), "w": (5, 5, 10), "padding": 2},
    "one-value": {"x": (1, 1, 1, 1), "w": (1, 1, 1)},
    "one-row": {"x": (1, 3, 150, 4), "w": (3, 3, 5)},
    "one-column": {"x": (1, 150, 3, 4), "w": (3, 3, 5)},
    "many-small-images": {"x": (37, 4, 4, 8), "w": (3, 3, 16)},
    "whole-tiles": {"x": (2, 10, 10, 64), "w": (3, 3, 64)},
    "ragged-tiles": {"x": (1, 7, 6, 70), "w": (3, 3, 135), "padding": 1},
    "dense": {"x": (5, 1, 1, 77), "w": (1, 1, 10)},
    "dense-one-row": {"x": (1, 1, 1, 700), "w": (1, 1, 150)},
    "dense-many-rows": {"x": (300, 1, 1, 20), "w": (1, 1, 33)},
    "dense-after-images": {"x": (7, 3, 3, 21), "w": (3, 3, 40)},
    "dense-after-wide-images": {"x": (3, 9, 11, 5), "w": (9, 11, 12)},
    "covering-but-padded": {"x": (3, 3, 3, 8), "w": (3, 3, 9), "padding": 1},
    "one-output-but-not-dense": {"x": (3, 4, 4, 8), "w": (3, 3, 9), "stride": 2},
    **{f"random{seed}": _random_shape(seed) for seed in range(18)},
}

# Without a data gradient, the input's channels may stay unpadded.
FIRST_LAYERS = {
    f"first-{channels}ch-{name}": {"x": (2, 15, 14, channels)} | settings
    for channels in (1, 3)
    for name, settings in {
        "3x3": {"w": (3, 3, 64)},
        "5x5-same": {"w": (5, 5, 24), "padding": 2},
        "7x7-stride2": {"w": (7, 7, 13), "stride": 2, "padding": 3},
        "1x1": {"w": (1, 1, 5)},
        "mostly-padding": {"w": (3, 3, 16), "stride": 298, "padding": 300},
        "2x3-margins": {"w": (2, 3, 20), "stride": 4, "padding": (0, 5, 3, 0)},
        "dense": {"w": (15, 14, 30)},
    }.items()
}

POOLED = {
    f"pool-{name}": settings | {"pool": True}
    for name, settings in {
        "even": {"x": (2, 10, 14, 16), "w": (3, 3, 32)},
        "odd": {"x": (3, 11, 9, 19), "w": (3, 3, 21)},
        "same": {"x": (2, 13, 8, 33), "w": (3, 3, 17), "padding": 1},
        "one-window": {"x": (5, 4, 4, 16), "w": (3, 3, 16)},
        "5x5": {"x": (2, 12, 13, 18), "w": (5, 5, 20), "padding": (2, 1, 0, 2)},
        "4x4": {"x": (1, 12, 13, 16), "w": (4, 4, 9)},
        "2x2": {"x": (1, 12, 13, 16), "w": (2, 2, 9)},
        "1x1": {"x": (2, 6, 7, 16), "w": (1, 1, 16)},
        "stride2": {"x": (2, 13, 12, 16), "w": (3, 3, 16), "stride": 2, "padding": 1},
        "1ch": {"x": (2, 15, 16, 1), "w": (5, 5, 24)},
        "3ch": {"x": (2, 11, 12, 3), "w": (3, 3, 40), "padding": 1},
    }.items()
}

# Each of these tends to take a kernel of its own, and so an epilogue of its own.
PATHS = {
    "3x3": {"x": (2, 7, 6, 17), "w": (3, 3, 18), "padding": 1},
    "stride2": {"x": (2, 7, 8, 9), "w": (3, 3, 10), "stride": 2},
    "1x1-stride2": {"x": (2, 5, 6, 9), "w": (1, 1, 10), "stride": 2},
    "dense": {"x": (3, 2, 2, 150), "w": (2, 2, 12)},
    "pool": POOLED["pool-odd"],
}
FULL = {"activation": "silu", "addend": True}


def _forward_table(shapes):
    return {name: own | {"outputs": ("argmax",) if own.get("pool") else ()} for name, own in shapes.items()}


CASES = cases(
    conv_forward,
    _forward_table(SHAPES | FIRST_LAYERS | POOLED)
    | epilogues(**PATHS["3x3"])
    | {f"{name}-full-epilogue": own | FULL | {"outputs": ("pre",)} for name, own in PATHS.items()}
    | {f"{name}-arctan-no-bias": own | {"activation": ("arctan", 1.3), "bias": False} for name, own in PATHS.items()}
    | {f"{name}-fp32-output": own | {"fp32_output": True} for name, own in PATHS.items()}
    | {"fp32-output-tanh": PATHS["dense"] | {"fp32_output": True, "activation": "tanh"}},
) + cases(
    conv_backward,
    SHAPES
    | POOLED
    | {f"{name}-weights": own | {"outputs": ("dw", "dbias")} for name, own in (FIRST_LAYERS | POOLED).items()}
    | grad_epilogues(**PATHS["3x3"])
    | {f"{name}-full-epilogue": own | FULL for name, own in PATHS.items()}
    | {f"{name}-at-is-x": own | {"activation": ("arctan", 1.7), "at_is_x": True} for name, own in PATHS.items()}
    | {f"{name}-only-{one}": own | {"outputs": (one,)} for name, own in PATHS.items() for one in ("dx", "dw")}
    | {"no-bias": PATHS["3x3"] | {"outputs": ("dx", "dw")}},
)

# More rows than a CUDA grid's second and third dimensions can count.
LONG = {"batch-66000": {"x": (66_000, 1, 1, 3), "w": (1, 1, 2)}}
LONG_CASES = cases(conv_forward, LONG) + cases(conv_backward, LONG)

# These span several cache blocks, and give every thread several.
MID_SIZED = {
    "mid-64": {"x": (9, 26, 26, 64), "w": (3, 3, 64), "activation": ("arctan", 1.7)},
    "mid-pool": {"x": (7, 21, 24, 64), "w": (3, 3, 96), "padding": 1, "pool": True, "activation": "relu"},
    "mid-256": {"x": (11, 8, 7, 256), "w": (3, 3, 200), "padding": 1, "addend": True},
    "mid-5x5": {"x": (3, 19, 23, 80), "w": (5, 5, 72), "padding": 2},
    "mid-stride2": {"x": (6, 24, 23, 64), "w": (3, 3, 128), "stride": 2, "padding": 1},
    "mid-1x1": {"x": (8, 16, 16, 256), "w": (1, 1, 136)},
    "mid-first": {"x": (5, 64, 60, 3), "w": (5, 5, 64)},
    "mid-dense": {"x": (130, 3, 3, 256), "w": (3, 3, 520)},
    "mid-batch-66000": {"x": (66_000, 2, 3, 1), "w": (2, 2, 2)},
}
MID_CASES = cases(conv_forward, _forward_table(MID_SIZED)) + cases(conv_backward, MID_SIZED)

CHOICES = [(winograd, team) for winograd in (0, 4, 6, 8) for team in (0, 1)]
FORCED = [[build.with_options(winograd=w, team=t) for build in targets.cpu_builds()] for w, t in CHOICES]


def _forced():
    """Each case under every choice that applies to it. The builds, which share the source, take it in turns."""
    for number, case in enumerate(CASES + MID_CASES):
        height, width, _ = case.settings["w"]
        taps = -(-height // case.settings.get("stride", 1))
        for turn, ((side, _), builds) in enumerate(zip(CHOICES, FORCED, strict=True)):
            if not side or (height == width and 2 <= taps < side):
                forced = builds[(number + turn) % len(builds)]
                yield pytest.param(forced, case, id=f"{forced}-{case}")


def convolve(net, x, name, size, **window):
    """The part of any layer that is a convolution with the parameters NAME.weight and, if there is one, NAME.bias."""
    w = net.parameter(f"{name}.weight")
    filters = w.reshape(*size, x.shape[3], -1)

    def backward(dy):
        result = expected_backward(x, filters, dy, **window)
        net.gradients[f"{name}.weight"] = result["dw"].reshape(w.shape)
        if f"{name}.bias" in net.values:
            net.gradients[f"{name}.bias"] = result["dbias"]
        return result["dx"]

    return expected_forward(x, filters, net.values.get(f"{name}.bias", 0), **window)["y"], backward


def conv_layer(net, layer, x, name):
    return convolve(net, x, name, (layer.size,) * 2, stride=layer.stride, padding=reference.padding_of(layer, x))


def dense_layer(net, layer, x, name):
    return convolve(net, x, name, x.shape[1:3])


LAYERS = {md.Conv: conv_layer, md.Dense: dense_layer}


@pytest.mark.parametrize("case", CASES + LONG_CASES, ids=str)
def test_conv(target, case):
    if not check(case, target):
        pytest.skip("this device does not fuse this pool")


@pytest.mark.parametrize("case", MID_CASES, ids=str)
def test_mid_sized(hardware, case):
    if not check(case, hardware):
        pytest.skip("this device does not fuse this pool")


@pytest.mark.parametrize(("forced", "case"), list(_forced()))
def test_forced_choices(forced, case):
    if not check(case, forced):
        pytest.skip("this device does not fuse this pool")


@pytest.mark.parametrize("channels", [3, 32])
def test_a_fused_pool_picks_the_first_of_equals_and_keeps_nan(target, channels):
    x, w = np.zeros((2, 10, 10, channels)), np.ones((3, 3, channels, 32))
    if not ops.fuses_pool(x.shape, w.shape, device=target.device):
        pytest.skip("this device does not fuse this pool")
    x[1, 3, 3, 0] = np.nan  # In its pooling window, only the last convolution sees this corner.
    results = call(target, conv_forward, x=x, w=w, bias=np.ones(32), pool=True, outputs=["argmax"])
    assert (results["y"][0] == 1).all()
    assert (results["argmax"][0] == 0).all()
    assert np.isnan(results["y"][1, :2, :2]).all()


def test_steady_weights_follow_every_write(target):
    """A device may keep the transformed filter, but only until the host or another program writes to it."""
    launch = Launch(target.backend, target.precision)
    rng = np.random.default_rng(0)
    x, first, second, third = (rng.integers(-2, 3, size=shape) for shape in [(1, 8, 8, 32), *[(3, 3, 32, 32)] * 3])
    w, y = launch.put(first), launch.result("y", (1, 6, 6, 32), "f32")
    fields = {"x": launch.put(x), "w": w, "window": {"h": 3, "w": 3}, "steady_weights": True, "y": y}
    convolve = launch.compile("ConvForward", fields)
    overwrite = launch.compile("PointwiseForward", {"x": launch.put(third), "y": w})
    for change, filters in [
        (convolve.run, first),
        (lambda: w.write(launch.put(second).read()), second),
        (overwrite.run, third),
    ]:
        change()
        convolve.run()
        assert np.array_equal(np.rint(y.read()), expected_forward(x, filters)["y"])


def test_the_reference_is_a_sum_over_each_window():
    x, w = draw((2, 6, 7, 3), (2, 3, 3, 4))
    y = expected_forward(x, w, stride=2, padding=(1, 0, 2, 0))["y"]
    assert y.shape == (2, 3, 4, 4)
    assert y[1, 2, 3, 1] == pytest.approx((x[1, 3:5, 4:7] * w[..., 1]).sum())


def test_the_references_gradients():
    x, w, bias, dy = draw((2, 9, 8, 3), (2, 3, 3, 4), 4, (2, 2, 2, 4))
    window = {"stride": 2, "padding": (1, 0, 2, 1)}

    def forward(x=x, w=w, bias=bias):
        return expected_forward(x, w, bias, pool=True, **window)

    gradients = expected_backward(x, w, dy, argmax=forward()["argmax"], **window)
    assert_is_gradient(gradients["dx"], lambda x: (forward(x=x)["y"] * dy).sum(), x)
    assert_is_gradient(gradients["dw"], lambda w: (forward(w=w)["y"] * dy).sum(), w)
    assert_is_gradient(gradients["dbias"], lambda bias: (forward(bias=bias)["y"] * dy).sum(), bias)
