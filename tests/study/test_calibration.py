"""Calibrated weights and the single β, measured on unseen data by the float64 reference network."""

import numpy as np
import pytest

import minidnn as md
from minidnn.config import Config
from minidnn.training.probe import Probe
from tests.core.examples import assert_same_bits, block, build, data, state
from tests.core.reference_network import ReferenceNetwork


def dense(depth, width, activation, **options):
    return md.Network([*[md.Dense(width), activation] * depth, md.Dense(10)], 32, device="cpu", threads=1, **options)


def convolutional(activation, **options):
    layers = [md.Conv(16, 3), activation, md.Conv(16, 3), activation, md.MaxPool(2), md.Conv(32, 2), activation]
    layers += [md.Dense(64), activation, md.Dropout(), md.Dense(64), activation, md.Dense(10)]
    return md.Network(layers, (10, 10, 3), device="cpu", threads=1, **options)


def profile(net, x, y):
    """Each hidden layer's squared norm over the last one's."""
    expected = ReferenceNetwork(net)
    expected.loss(x, y)
    names = [name for name in net.layer_names if name.startswith(("conv", "dense"))][:-1]
    squares = np.array([(expected.output_gradients[name] ** 2).sum() for name in names])
    return squares / squares[-1]


def assert_calibrates(net, drop, unseen):
    net.adapt(*data(net, 2000))
    measured = profile(net, *data(net, unseen, seed=1))
    np.testing.assert_allclose(measured, drop ** np.linspace(1, 0, len(measured)), rtol=0.1)


@pytest.mark.parametrize("drop", [1, 0.01])
@pytest.mark.parametrize("activation", [md.Arctan(), md.ReLU()], ids=str)
def test_convolutions(activation, drop):
    assert_calibrates(convolutional(activation, init=md.Calibrated(drop)), drop, 300)


def test_a_hundred_layers_of_arctan():
    net = dense(99, 128, md.Arctan(), init=md.Calibrated())
    labels = np.arange(1000) % 10  # The classes' gradients differ, so both sets must have the same mix.
    net.adapt(data(net, 1000)[0], labels)
    np.testing.assert_allclose(profile(net, data(net, 500, seed=1)[0], labels[:500]), 1, rtol=0.1)


def test_a_hundred_layers_of_relu_on_the_batch_that_was_seen():
    """On other samples the error is that of sampling, which experiments/drop.py measures."""
    net = dense(99, 64, md.ReLU(), init=md.Calibrated(0.01))
    x, y = data(net, 128)
    net.adapt(x, y)
    np.testing.assert_allclose(profile(net, x, y), 0.01 ** np.linspace(1, 0, 99), rtol=0.1)


@pytest.mark.parametrize("activation", [md.Tanh(), md.GELU(), md.SiLU()], ids=str)
def test_other_activations_in_regression(activation):
    assert_calibrates(dense(4, 256, activation, init=md.Calibrated(0.1), loss="mse"), 0.1, 1000)


def test_it_costs_at_most_twenty_batches(monkeypatch):
    seen, run = [], Probe.run
    monkeypatch.setattr(Probe, "run", lambda probe, rows: seen.extend(rows) or run(probe, rows))
    net = dense(30, 16, md.ReLU(), init=md.Calibrated())  # So narrow that the noise never lets it stop early.
    net.adapt(*data(net, 5120))
    assert len(seen) == len(set(seen)) == 20 * 64


@pytest.mark.parametrize("count", [1, 7])
def test_a_small_batch_is_enough_for_itself(count):
    net = dense(6, 32, md.Arctan(), init=md.Calibrated(0.1))
    net.adapt(data(net, 50)[0])
    x, y = data(net, count)
    net.train_step(x, y, md.SGD(lr=0))
    np.testing.assert_allclose(profile(net, x, y), 0.1 ** np.linspace(1, 0, 6), rtol=0.1)


def test_it_happens_once_and_only_rescales_the_inner_weights():
    net, twin = build(init=md.Calibrated(0.5)), build(init=md.Calibrated(0.5))
    x, y = data(net, 40)
    drawn = state(net)
    assert_same_bits(drawn, state(build(init=md.Equalized())))
    net.fit(x, y, optimizer=md.SGD(lr=0), progress=False)
    twin.adapt(x, y)
    assert_same_bits(state(net), state(twin))
    assert [name for name in drawn if (drawn[name] != state(net)[name]).any()] == ["conv2.weight", "dense1.weight"]
    net.save("model.safetensors")
    loaded = md.load("model.safetensors")
    loaded.train_step(*data(net, 9, seed=1), md.SGD(lr=0))
    assert loaded.init == md.Calibrated(0.5)
    assert_same_bits(state(loaded), state(twin))


def test_in_a_config(cli, no_plots):
    overrides = ["init.method=calibrated", "init.drop=0.1", "layers.3=dense: 16"]
    assert Config.load("tiny.yaml", overrides).init() == md.Calibrated(drop=0.1)
    assert "Test accuracy: 100.00%" in cli("train", "tiny.yaml", *overrides).out


BRANCHED = {
    "normalised": [md.Dense(32), md.BatchNorm(), md.ReLU()] * 5,
    "shortcuts": [md.Dense(32), md.Arctan(), *[md.Residual([md.Dense(32), md.Arctan(), md.Dense(32)])] * 3],
    "both": [
        md.Conv(8, 3, 2),
        md.BatchNorm(),
        md.ReLU(),
        block(8),
        md.ReLU(),
        block(16, 2),
        md.ReLU(),
        md.GlobalAvgPool(),
    ],
}


@pytest.mark.parametrize(("name", "drop"), [("normalised", 0.1), ("shortcuts", 10), ("both", 1), ("both", 0.1)])
def test_normalisations_and_shortcuts(name, drop):
    mnist = md.data.load("mnist", validation=0)
    net = md.Network([*BRANCHED[name], md.Dense(10)], (28, 28, 1), init=md.Calibrated(drop), threads=1)
    net.adapt(mnist.train.x[:2000], mnist.train.y[:2000])
    squares = md.gradient_flow(net, mnist.test.x[:512], mnist.test.y[:512]).column("norm")[:-1] ** 2
    np.testing.assert_allclose(squares / squares[-1], drop ** np.linspace(1, 0, len(squares)), rtol=0.2)


def test_a_branch_that_starts_switched_off_is_left_alone():
    off = md.Residual([md.Dense(8), md.BatchNorm(scale=0)])
    net = md.Network([md.Dense(8), md.Tanh(), off, md.Dense(8), md.Tanh(), md.Dense(2)], 3, init=md.Calibrated(0.1))
    before = net.parameters()
    net.adapt(np.random.default_rng(0).normal(size=(200, 3)), np.arange(200) % 2)
    changed = [name for name, array in net.parameters().items() if (array != before[name]).any()]
    assert "dense2.weight" in changed and "residual1.dense1.weight" not in changed


def test_a_failure_names_the_layer_and_leaves_the_network_to_be_calibrated():
    net = dense(3, 32, md.ReLU(), init=md.Calibrated(0.1))
    x, y = data(net, 20)
    with pytest.raises(md.InputError, match="the gradient at dense3 is zero"):
        net.adapt(np.ones_like(x), y)
    net.adapt(x, y)
    np.testing.assert_allclose(profile(net, x, y), 0.1 ** np.linspace(1, 0, 3), rtol=0.1)


@pytest.mark.parametrize("drop", [0, -1, float("nan"), "0.1"])
def test_a_bad_drop(drop):
    with pytest.raises(md.InputError, match="drop must be a number above 0"):
        md.Calibrated(drop)
    with pytest.raises(md.InputError, match="drop must be a number above 0"):
        md.beta_for_drop(build(), *data(build(), 4), drop)


@pytest.mark.parametrize("drop", [0.01, 1])
@pytest.mark.parametrize("activation", [md.Arctan(), md.ReLU()], ids=str)
def test_one_beta_sets_the_two_ends(activation, drop):
    net = convolutional(activation, seed=3)
    x, y = data(net, 150)  # A whole batch and a short one.
    net = convolutional(activation, seed=3, init=md.Equalized(md.beta_for_drop(net, x, y, drop)))
    net.adapt(x)
    assert profile(net, x, y)[0] == pytest.approx(drop, rel=0.01)


def test_a_drop_that_no_beta_gives():
    net = md.Network([md.Dense(8), md.Tanh(), md.Dense(8), md.Tanh(), md.Dense(2)], 4)
    with pytest.raises(md.InputError, match=r"no β gives|cannot set"):
        md.beta_for_drop(net, *data(net, 8), 1e30)
