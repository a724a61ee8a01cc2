"""Softmax with cross-entropy, and squared error."""

import numpy as np
import pytest

from minidnn.ops import Stream
from tests.kernels.harness import assert_close, assert_is_gradient, call, cases, check, draw, normal, op
from tests.reference import f64, mixed


def expected_softmax_loss(
    logits, labels=None, *, order=None, weights=None, smoothing=0, scale=None, mixup=0, stream=None, fp32_input=True
):
    (logits,) = f64(logits)
    rows, classes = logits.shape
    shifted = logits - logits.max(1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    results = {"probabilities": np.exp(log_p)}
    if labels is not None:
        labels = labels if order is None else labels[order]
        targets = (1 - smoothing) * (labels[:, None] == np.arange(classes)) + smoothing / classes
        targets = mixed(targets if weights is None else targets * weights[labels, None], mixup, stream)
        slope = np.exp(log_p) * targets.sum(1, keepdims=True) - targets
        results["gradient"] = slope * (1 / rows if scale is None else scale)
        results["log"] = np.array([-(targets * log_p).sum(), (logits.argmax(1) == labels).sum()])
    return results


def expected_squared_loss(y, targets, *, order=None, scale=None, mixup=0, stream=None, fp32_input=True):
    y, targets = f64(y, targets if order is None else targets[order])
    targets = mixed(targets, mixup, stream)
    gradient = 2 * (y - targets) / y.shape[1] * (1 / len(y) if scale is None else scale)
    return {"gradient": gradient, "log": np.array([((y - targets) ** 2).mean(1).sum(), 0])}


def _compare_log(actual, expected, tolerance):
    assert_close("the loss", actual[:1], expected["log"][:1])
    assert actual[1] == expected["log"][1], "the count of correct samples"


def _rounded(arguments):
    return () if arguments.get("fp32_input", True) else ("logits", "y")


def _batch(rng, n, samples):
    return {} if samples is None else {"order": rng.integers(samples, size=n)}


@op(expected_softmax_loss, rounded=_rounded, compare={"log": _compare_log})
def softmax_loss(rng, n, classes, spread=3, offset=0, ties=False, samples=None, labels=True, weights=False, **rest):
    logits = normal(rng, n, classes) * spread + offset
    arguments = {"logits": np.rint(logits) if ties else logits} | rest
    if labels:
        arguments |= {"labels": rng.integers(classes, size=samples or n)} | _batch(rng, n, samples)
    return arguments | ({"weights": normal(rng, classes) ** 2} if weights else {})


@op(expected_squared_loss, rounded=_rounded, compare={"log": _compare_log})
def squared_loss(rng, n, width, samples=None, **rest):
    return {"y": normal(rng, n, width), "targets": normal(rng, samples or n, width)} | _batch(rng, n, samples) | rest


SMALL = {"n": 13, "classes": 10}
MIXED = {"samples": 50, "mixup": 0.8, "stream": Stream(key=0xFEDCBA9876543210, step=11, first=6)}
CASES = cases(
    softmax_loss,
    {
        **{f"{classes}-classes": {"n": 7, "classes": classes} for classes in (2, 3, 16, 33, 1000)},
        "one-class": {"n": 3, "classes": 1},
        "one-row": {"n": 1, "classes": 10},
        "many-rows": {"n": 1100, "classes": 5},
        "ordered": SMALL | {"samples": 50},
        "smoothing": SMALL | {"smoothing": 0.1},
        "weights": SMALL | {"weights": True},
        "everything": {"n": 37, "classes": 41, "samples": 9, "smoothing": 0.2, "weights": True, "scale": 0.01},
        "activation-type": SMALL | {"fp32_input": False, "smoothing": 0.1},
        **{f"mixup-of-{n}": MIXED | {"n": n, "classes": 41, "smoothing": 0.1, "weights": True} for n in (1, 13, 300)},
        "mixup-of-two-classes": MIXED | {"n": 13, "classes": 2},
        "huge": SMALL | {"spread": 1e4, "smoothing": 0.1},
        "astronomical": SMALL | {"spread": 1e30},
        "all-far-above-zero": SMALL | {"offset": 1e5, "smoothing": 0.1},
        "all-below-the-padding": SMALL | {"offset": -1000},
        "ties": {"n": 200, "classes": 3, "spread": 0.5, "ties": True},
        "ties-far-apart": {"n": 400, "classes": 70, "spread": 0.3, "ties": True},
        "no-labels": SMALL | {"labels": False, "outputs": ("probabilities",)},
        "log-only": SMALL | {"outputs": ()},
        "gradient-only": SMALL | {"outputs": ("gradient",)},
    },
) + cases(
    squared_loss,
    {
        **{f"{width}-outputs": {"n": 7, "width": width} for width in (1, 5, 16, 300)},
        "one-row": {"n": 1, "width": 3},
        "many-rows": {"n": 1100, "width": 2},
        "ordered": {"n": 13, "width": 3, "samples": 50, "scale": 0.01},
        **{f"mixup-of-{n}": MIXED | {"n": n, "width": 11} for n in (1, 13, 300)},
        "activation-type": {"n": 13, "width": 3, "fp32_input": False},
        "log-only": {"n": 13, "width": 3, "outputs": ()},
    },
)
LONG_CASES = cases(softmax_loss, {"batch-66000": {"n": 66_000, "classes": 2}})
LONG_CASES += cases(squared_loss, {"batch-66000": {"n": 66_000, "width": 1}})


# By a network's loss: its outputs and targets give the summed loss in log[0], and the gradient of its mean.
LOSSES = {
    "cross_entropy": expected_softmax_loss,
    "mse": lambda outputs, targets: expected_squared_loss(outputs, np.reshape(targets, outputs.shape)),
}


@pytest.mark.parametrize("case", CASES + LONG_CASES, ids=str)
def test_loss(target, case):
    assert check(case, target)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("column", [0, 1, 2])
def test_a_diverged_logit_shows_in_the_loss(target, value, column):
    logits = np.zeros((2, 3))
    logits[1, column] = value
    results = call(target, softmax_loss, logits=logits, labels=[0, 1])
    assert not np.isfinite(results["log"][0])
    np.testing.assert_allclose(results["probabilities"][0], 1 / 3, rtol=1e-6)


def test_the_references_gradients():
    y, wanted, weights = draw((6, 4), (6, 4), 4)
    for loss in (
        lambda y: expected_softmax_loss(y, np.arange(6) % 4, weights=weights**2, smoothing=0.1, scale=1),
        lambda y: expected_squared_loss(y, wanted, scale=1),
    ):
        assert_is_gradient(loss(y)["gradient"], lambda y, loss=loss: loss(y)["log"][0], y)
