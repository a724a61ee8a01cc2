"""The references and the harness are only worth trusting if they are right, and notice what is wrong."""

import dataclasses

import numpy as np
import pytest

from minidnn import _native
from minidnn.util import tensors
from tests import reference
from tests.kernels import harness, targets, test_pointwise
from tests.kernels.harness import ACTIVATIONS, name_of


# The known answers of Random123, by Salmon, Moraes, Dror and Shaw.
@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            0x299F31D0_A4093822,
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox(counter, key, words):
    assert reference.philox(key, *counter).tolist() == words


def test_every_activation_has_a_reference_and_cases():
    assert set(_native.activations()) == set(reference.ACTIVATIONS) == set(map(name_of, ACTIVATIONS))


def assert_is_gradient(gradient, loss, point):
    direction = np.random.default_rng(1).standard_normal(point.shape)
    slope = (loss(point + 1e-6 * direction) - loss(point - 1e-6 * direction)) / 2e-6
    assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-6)


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


def test_convolution_is_a_sum_over_each_window():
    x, w = draw((2, 6, 7, 3), (2, 3, 3, 4))
    y = reference.conv_forward(x, w, stride=2, padding=(1, 0, 2, 0))["y"]
    assert y.shape == (2, 3, 4, 4)
    assert y[1, 2, 3, 1] == pytest.approx((x[1, 3:5, 4:7] * w[..., 1]).sum())


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=name_of)
def test_slopes(activation):
    x, dy = draw((2, 3, 3, 5), (2, 3, 3, 5))
    dx = reference.pointwise_backward(dy, activation=activation, at=reference.slope_argument(x, activation))["dx"]
    assert_is_gradient(dx, lambda x: (reference.activate(x, activation) * dy).sum(), x)


def test_convolution_gradients():
    x, w, bias, dy = draw((2, 9, 8, 3), (2, 3, 3, 4), 4, (2, 2, 2, 4))
    window = {"stride": 2, "padding": (1, 0, 2, 1)}

    def forward(x=x, w=w, bias=bias):
        return reference.conv_forward(x, w, bias, pool=True, **window)

    gradients = reference.conv_backward(x, w, dy, argmax=forward()["argmax"], **window)
    assert_is_gradient(gradients["dx"], lambda x: (forward(x=x)["y"] * dy).sum(), x)
    assert_is_gradient(gradients["dw"], lambda w: (forward(w=w)["y"] * dy).sum(), w)
    assert_is_gradient(gradients["dbias"], lambda bias: (forward(bias=bias)["y"] * dy).sum(), bias)


@pytest.mark.parametrize("average", [False, True])
def test_pooling_gradients(average):
    x, dy = draw((2, 7, 6, 3), (2, 4, 3, 3))
    window = {"size": 3, "stride": 2, "padding": 1}
    argmax = reference.pool_forward(x, average=average, **window).get("argmax")
    dx = reference.pool_backward(dy, x.shape, argmax=argmax, **window)["dx"]
    assert_is_gradient(dx, lambda x: (reference.pool_forward(x, average=average, **window)["y"] * dy).sum(), x)


def test_batch_norm_gradients():
    x, dy, gamma, beta = draw((3, 2, 4, 5), (3, 2, 4, 5), 5, 5)

    def loss(x=x, gamma=gamma, beta=beta):
        return (reference.batch_norm_forward(x, gamma, beta)["y"] * dy).sum()

    forward = reference.batch_norm_forward(x, gamma, beta)
    gradients = reference.batch_norm_backward(x, dy, gamma, forward["mean"], forward["inverse_std"])
    assert_is_gradient(gradients["dx"], loss, x)
    assert_is_gradient(gradients["dgamma"], lambda gamma: loss(gamma=gamma), gamma)
    assert_is_gradient(gradients["dbeta"], lambda beta: loss(beta=beta), beta)


def test_loss_gradients():
    y, wanted, weights = draw((6, 4), (6, 4), 4)
    for loss in (
        lambda y: reference.softmax_loss(y, np.arange(6) % 4, weights=weights**2, smoothing=0.1, scale=1),
        lambda y: reference.squared_loss(y, wanted, scale=1),
    ):
        assert_is_gradient(loss(y)["gradient"], lambda y, loss=loss: loss(y)["log"][0], y)


def _set(launch, tensor, index, value):
    """Writes one fp32 element, counted from the start of the tensor, which need not be inside it."""
    whole, inside = launch.memory[tensor]
    floats = whole.read().ravel().view(np.float32)
    floats[inside.start // 4 + index] = value
    whole.write(floats.view(np.uint8))


FAULTS = {
    "values are wrong": lambda launch, x, y, run: _set(launch, y, 0, tensors.read(y).flat[0] + 0.01),
    "is nan": lambda launch, x, y, run: _set(launch, y, 0, np.nan),
    "wrote around y": lambda launch, x, y, run: _set(launch, y, y.nbytes // 4, 0),
    "in or around an input": lambda launch, x, y, run: _set(launch, x, 0, 0),
    "padding values are not zero": lambda launch, x, y, run: _set(launch, y, 19, 1e-30),
    "did not repeat": lambda launch, x, y, run: run and _set(launch, y, 0, 0),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_harness_catches_planted_faults(monkeypatch, message):
    compile_honestly = harness.CheckedLaunch.compile

    @dataclasses.dataclass
    class Faulty:
        launch: harness.CheckedLaunch
        name: str
        fields: dict
        runs: int = 0

        def run(self):
            compile_honestly(self.launch, self.name, self.fields).run()
            FAULTS[message](self.launch, self.fields["x"], self.fields["y"], self.runs)
            self.runs += 1

    monkeypatch.setattr(harness.CheckedLaunch, "compile", lambda *arguments: Faulty(*arguments))
    with pytest.raises(AssertionError, match=message):
        harness.check(test_pointwise.CASES[0], targets.cpu_builds()[0])
