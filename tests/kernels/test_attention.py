"""Multi-head attention."""

import numpy as np
import pytest

import minidnn as md
from tests.kernels.harness import BF16_EPSILON, assert_is_gradient, call, cases, check, draw, normal, op
from tests.kernels.test_conv import convolve
from tests.reference import f64


def _by_head(x, heads):
    """From [n, h, w, c] to [n, heads, tokens, head size]."""
    return x.reshape(len(x), -1, heads, x.shape[3] // heads).swapaxes(1, 2)


def _by_token(x, like):
    return x.swapaxes(1, 2).reshape(*like.shape[:3], -1)


def _softmax(qkv, heads):
    q, k, v = (_by_head(part, heads) for part in np.split(*f64(qkv), 3, axis=3))
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])
    log_sum = np.logaddexp.reduce(scores, axis=3, keepdims=True)
    return q, k, v, np.exp(scores - log_sum), log_sum


def expected_forward(qkv, heads):
    _, _, v, p, log_sum = _softmax(qkv, heads)
    return {"y": _by_token(p @ v, qkv), "log_sum": log_sum[:, None, :, :, 0]}


def expected_backward(qkv, heads, dy):
    q, k, v, p, _ = _softmax(qkv, heads)
    dy = _by_head(*f64(dy), heads)
    dp = dy @ v.swapaxes(2, 3)
    dscores = p * (dp - (dp * p).sum(3, keepdims=True)) / np.sqrt(q.shape[3])
    parts = dscores @ k, dscores.swapaxes(2, 3) @ q, p.swapaxes(2, 3) @ dy
    return {"dqkv": np.concatenate([_by_token(part, qkv) for part in parts], axis=3)}


def run_forward(launch, qkv, heads):
    n, h, w, c = qkv.shape
    sums = (n, 1, heads, h * w)
    return launch.run(
        "AttentionForward",
        qkv=launch.put(qkv),
        heads=heads,
        head_size=c // 3 // heads,
        log_sum=launch.optional("log_sum", sums, "f32", sums),
        y=launch.result("y", (n, h, w, c // 3)),
    )


def run_backward(launch, qkv, heads, dy):
    forward = expected_forward(qkv, heads)
    return launch.run(
        "AttentionBackward",
        qkv=launch.put(qkv),
        heads=heads,
        head_size=dy.shape[3] // heads,
        log_sum=launch.table(forward["log_sum"], "f32"),
        y=launch.put(forward["y"]),
        dy=launch.put(dy),
        dqkv=launch.result("dqkv", qkv.shape),
    )


def _slack(device, arguments, output):
    """A fast device rounds the softmax before its product, and backward also y and the scores' gradient."""
    roundings = {"log_sum": 1, "y": 1, "dqkv": 3}[output]
    return roundings * BF16_EPSILON / 2 if device.bf16 else 0


DETAILS = {"rounded": lambda arguments: ("qkv", "dy"), "slack": _slack}


def _qkv(rng, n, tokens, heads, size, sharpness, offset):
    """`sharpness` multiplies the scores, and `offset` is added to them all."""
    h, w = tokens if isinstance(tokens, tuple) else (1, tokens)
    qkv = normal(rng, n, h, w, 3, heads, size)
    qkv[:, :, :, 0] *= sharpness
    if offset:
        qkv[:, :, :, 0, :, 0] = np.sqrt(abs(offset) * np.sqrt(size))
        qkv[:, :, :, 1, :, 0] = np.sign(offset) * qkv[:, :, :, 0, :, 0]
    return qkv.reshape(n, h, w, -1)


@op(expected_forward, run=run_forward, **DETAILS)
def attention_forward(rng, tokens, heads, size, n=2, sharpness=1, offset=0, outputs=("log_sum",)):
    return {"qkv": _qkv(rng, n, tokens, heads, size, sharpness, offset), "heads": heads, "outputs": outputs}


@op(expected_backward, run=run_backward, **DETAILS)
def attention_backward(rng, tokens, heads, size, n=2, sharpness=1, offset=0):
    qkv = _qkv(rng, n, tokens, heads, size, sharpness, offset)
    return {"qkv": qkv, "heads": heads, "dy": normal(rng, *qkv.shape[:3], heads * size)}


def _both(table):
    return cases(attention_forward, table) + cases(attention_backward, table)


SMALL = {"tokens": 19, "heads": 2, "size": 8}
CASES = _both(
    {
        **{f"head-of-{size}": {"tokens": 21, "heads": 3, "size": size} for size in (1, 5, 16, 20, 64)},
        "largest-head": {"n": 1, "tokens": 9, "heads": 1, "size": 256},
        "one-token": SMALL | {"tokens": 1},
        "pixels": SMALL | {"tokens": (3, 4)},
        "whole-tiles": {"n": 1, "tokens": 64, "heads": 2, "size": 32},
        "many-tokens": {"n": 1, "tokens": 150, "heads": 2, "size": 12},
        **{f"large-head-of-{size}": {"n": 1, "tokens": 70, "heads": 2, "size": size} for size in (80, 131)},
        "sharp": SMALL | {"sharpness": 8},
        # Without the largest score taken off, or with a padding key's score of 0 let in, these lose everything.
        "far-above-zero": SMALL | {"offset": 100},
        "far-below-zero": SMALL | {"offset": -100},
    }
) + cases(attention_forward, {"no-log-sum": SMALL | {"outputs": ()}})
MID_CASES = _both(
    {"mid": {"tokens": 257, "heads": 3, "size": 64}, "long": {"n": 1, "tokens": 600, "heads": 1, "size": 24}}
)


def attention_layer(net, layer, x, name):
    first, second = f"{name}.conv1", f"{name}.conv2"
    qkv, through_first = convolve(net, x, first, (1, 1))
    qkv = net.outputs[first] = net.rounded(qkv)
    attended = net.rounded(expected_forward(qkv, layer.heads)["y"])
    net.outputs[second], through_second = convolve(net, attended, second, (1, 1))
    net.nodes += 2

    def backward(dy):
        dqkv = expected_backward(qkv, layer.heads, net.rounded(through_second(dy)))["dqkv"]
        net.output_gradients[first], net.output_gradients[second] = dqkv, dy
        return through_first(net.rounded(dqkv))

    return net.outputs[second], backward


LAYERS = {md.Attention: attention_layer}
TRANSFORMER = [
    md.PatchEmbedding(10, 3),
    md.PositionEmbedding(),
    md.Residual([md.LayerNorm(), md.Attention(2), md.ChannelScale(0.3)]),
    md.Residual([md.LayerNorm(), md.Conv(20, 1), md.GELU(), md.Conv(10, 1)]),
    md.PositionEmbedding(class_token=False),
    md.LayerNorm(),
    md.ClassToken(),
    md.Dense(4),
]
NETWORKS = {"transformer": (TRANSFORMER, (7, 9, 3), "cross_entropy")}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_attention(target, case):
    assert check(case, target)


@pytest.mark.parametrize("case", MID_CASES, ids=str)
def test_mid_sized(hardware, case):
    assert check(case, hardware)


def test_nan_stays_in_its_head_and_sample(target):
    qkv = np.ones((2, 1, 6, 3 * 10))
    qkv[0, 0, 4, 10 + 5] = np.nan  # The second head's first key channel.
    spoilt = np.isnan(call(target, attention_forward, qkv=qkv, heads=2)["y"])
    assert spoilt[0, :, :, 5:].all()
    assert not spoilt[0, :, :, :5].any()
    assert not spoilt[1].any()


def test_the_references_gradients():
    qkv, dy = draw((2, 1, 5, 18), (2, 1, 5, 6))
    gradient = expected_backward(qkv, 2, dy)["dqkv"]
    assert_is_gradient(gradient, lambda qkv: (expected_forward(qkv, 2)["y"] * dy).sum(), qkv)


@pytest.mark.parametrize(("heads", "cause"), [(7, "7 heads cannot share equally"), (1, "the limit is 256")])
def test_heads_that_do_not_fit_are_refused(heads, cause):
    with pytest.raises(md.InputError, match=rf"layer 1, Attention\({heads}\): .*{cause}"):
        md.Network([md.Attention(heads), md.ClassToken()], (1, 4, 300))
