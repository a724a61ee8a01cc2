"""A sigmoid for each class, with binary cross-entropy."""

import numpy as np
import pytest

from minidnn.ops import Stream
from tests import reference
from tests.kernels.harness import assert_close, assert_is_gradient, call, cases, check, draw, normal, op
from tests.reference import f64


def expected_sigmoid_loss(logits, targets=None, *, order=None, weights=1, smoothing=0, scale=None, **mixing):
    (logits,) = f64(logits)
    log_p, log_q = -np.logaddexp(0, -logits), -np.logaddexp(0, logits)
    results = {"probabilities": np.exp(log_p)}
    if targets is not None:
        (targets,) = f64(targets if order is None else targets[order])
        t = reference.mixed(targets, mixing.get("mixup", 0), mixing.get("stream")) * (1 - smoothing) + smoothing / 2
        slope = (1 - t) * np.exp(log_p) - weights * t * np.exp(log_q)
        results["gradient"] = slope / logits.shape[1] * (1 / len(logits) if scale is None else scale)
        loss = -(weights * t * log_p + (1 - t) * log_q).mean(1).sum()
        results["log"] = np.array([loss, ((logits > 0) == (targets > 0.5)).mean(1).sum()])
    return results


def _compare_log(actual, expected, tolerance):
    assert_close("the loss", actual[:1], expected["log"][:1])
    assert_close("the share of right labels", actual[1:], expected["log"][1:])


def _rounded(arguments):
    return () if arguments.get("fp32_input", True) else ("logits",)


@op(expected_sigmoid_loss, rounded=_rounded, compare={"log": _compare_log})
def sigmoid_loss(rng, n, classes, spread=3, samples=None, soft=False, weights=False, **rest):
    targets = rng.random((samples or n, classes), np.float32)
    arguments = {"logits": normal(rng, n, classes) * spread, "targets": targets if soft else np.rint(targets)} | rest
    if samples:
        arguments["order"] = rng.integers(samples, size=n)
    return arguments | ({"weights": normal(rng, classes) ** 2} if weights else {})


SMALL = {"n": 13, "classes": 10}
CASES = cases(
    sigmoid_loss,
    {
        **{f"{classes}-classes": {"n": 7, "classes": classes} for classes in (1, 3, 16, 33, 1000)},
        "many-rows": {"n": 1100, "classes": 5},
        "soft-targets": SMALL | {"soft": True},
        "everything": {"n": 37, "classes": 41, "samples": 9, "smoothing": 0.2, "weights": True, "scale": 0.01},
        "mixup": SMALL | {"samples": 50, "weights": True, "mixup": 0.8, "stream": Stream(7, 11, 5)},
        "activation-type": SMALL | {"fp32_input": False},
        "astronomical": SMALL | {"spread": 1e30},
        "log-only": SMALL | {"outputs": ()},
    },
)

LOSSES = {"binary_cross_entropy": expected_sigmoid_loss}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_sigmoid_loss(target, case):
    assert check(case, target)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_diverged_logit_shows_in_the_loss(target, value):
    results = call(target, sigmoid_loss, logits=np.array([[0, value, 0]]), targets=np.zeros((1, 3)))
    assert not np.isfinite(results["log"][0])


def test_the_references_gradients():
    logits, targets, weights = draw((6, 4), (6, 4), 4)

    def loss(logits):
        return expected_sigmoid_loss(logits, targets > 0, weights=weights**2, smoothing=0.1, scale=1)

    assert_is_gradient(loss(logits)["gradient"], lambda logits: loss(logits)["log"][0], logits)
