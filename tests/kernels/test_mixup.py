"""The losses of a batch that was mixed. test_gather.py has the batch itself."""

import numpy as np
import pytest

from minidnn.ops import Stream
from tests import reference
from tests.kernels.harness import cases, check, normal, op
from tests.kernels.test_loss import expected_squared_loss

MIXUP, STREAM = 0.8, Stream(key=0xFEDCBA9876543210, step=11, first=6)


def _shared_fields(launch, shape, order, samples):
    return {
        "batch": launch.batch(order, samples)[0],
        "mixup": MIXUP,
        "stream": launch.stream(STREAM),
        "gradient": launch.result("gradient", shape),
        "log": launch.result("log", [2], "f32", (1, 1, 1, 2)),
    }


def expected_softmax(logits, labels, order, weights, smoothing):
    log_p = logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)
    classes, labels = logits.shape[1], labels[order]
    targets = ((1 - smoothing) * np.eye(classes)[labels] + smoothing / classes) * weights[labels, None]
    targets = reference.mixed(targets, MIXUP, STREAM)
    log = np.array([-(targets * log_p).sum(), (logits.argmax(1) == labels).sum()])
    return {"gradient": np.exp(log_p) * targets.sum(1, keepdims=True) - targets, "log": log}


def run_softmax(launch, logits, labels, order, weights, smoothing):
    return launch.run(
        "SoftmaxLoss",
        logits=launch.put(logits, "f32"),
        classes=logits.shape[1],
        labels=launch.table(labels[:, None], "i32"),
        weights=launch.table(weights, "f32"),
        smoothing=smoothing,
        **_shared_fields(launch, logits.shape, order, len(labels)),
    )


def expected_squared(y, targets, order):
    return expected_squared_loss(y, reference.mixed(targets[order], MIXUP, STREAM), scale=1)


def run_squared(launch, y, targets, order):
    fields = _shared_fields(launch, y.shape, order, len(targets))
    return launch.run("SquaredLoss", y=launch.put(y, "f32"), targets=launch.table(targets, "f32"), **fields)


@op(expected_softmax, run=run_softmax)
def softmax_loss(rng, n, width):
    arguments = {"logits": normal(rng, n, width) * 3, "labels": rng.integers(width, size=50), "smoothing": 0.1}
    return arguments | {"order": rng.integers(50, size=n), "weights": normal(rng, width) ** 2}


@op(expected_squared, run=run_squared)
def squared_loss(rng, n, width):
    return {"y": normal(rng, n, width), "targets": normal(rng, 50, width), "order": rng.integers(50, size=n)}


SHAPES = {f"mixup-{n}x{width}": {"n": n, "width": width} for n, width in [(1, 3), (13, 2), (300, 41)]}
CASES = cases(softmax_loss, SHAPES) + cases(squared_loss, SHAPES)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_mixed_targets(target, case):
    assert check(case, target)
