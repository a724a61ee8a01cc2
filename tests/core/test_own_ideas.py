"""Activations, losses and schedules that are Python functions, and batches that the user's own code makes."""

import pickle

import numpy as np
import onnxruntime
import pytest

import minidnn as md
from tests.core.examples import assert_close, assert_same_bits, build, data, state

QUIET = {"progress": False}


def mish(x):
    return x * np.tanh(np.log1p(np.exp(x)))


FUNCTIONS = {
    "mish": mish,
    "arctan": lambda x: np.arctan(x) / 1.7,
    "softplus": lambda x: np.log1p(np.exp(x)),
    "kinks": lambda x: np.clip(x, -0.3, 6),
    "jump": lambda x: np.where(x > 0.7, x, 0),
    "squared relu": lambda x: np.maximum(x, 0) ** 2,
    "logarithm": lambda x: np.sign(x) * np.log1p(np.abs(x)),
}


@pytest.fixture(scope="module")
def layer():
    return md.Elementwise(mish)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_derivative_are_followed(name):
    function, x = FUNCTIONS[name], np.random.default_rng(0).standard_cauchy(4000).clip(-500, 500).astype(np.float32)
    values, slopes = md.Elementwise(function).function(x)
    exact, step = x.astype(float), 1e-6
    np.testing.assert_allclose(values, function(exact), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(values[abs(x) < 10], function(exact[abs(x) < 10]), rtol=0, atol=1e-4)
    np.testing.assert_allclose(slopes, (function(exact + step) - function(exact - step)) / (2 * step), 1e-3, 2e-3)


def test_only_a_rising_function_moves_behind_a_pool(layer):
    assert md.Elementwise(np.arctan).function.monotonic
    assert not layer.function.monotonic


def test_a_copy_of_a_built_in_activation_trains_as_that_does():
    own = md.Elementwise(lambda x: 1 / (1 + np.exp(-x)))  # Not 0 at 0, so padding must be cleared.
    assert md.Equalized().z(own) == pytest.approx(md.Equalized().z(md.Sigmoid()), rel=1e-3)
    built_in = md.Network([md.Conv(5, 3), md.Sigmoid(), md.MaxPool(2), md.Dense(3)], (8, 8, 1), precision="fp32")
    copy = md.Network(md.with_activation(built_in.layers, own), (8, 8, 1), precision="fp32")
    copy.set_parameters(built_in.parameters())
    for net in (built_in, copy):
        net.fit(*data(net, 32), batch_size=8, **QUIET)
    assert_close(state(copy), state(built_in))


def test_an_activation_is_saved_as_data_and_exported(layer, tmp_path):
    net = md.Network([md.Conv(5, 3), layer, md.Dense(7), layer, md.Dense(3)], (6, 6, 1), precision="fp32", threads=1)
    x, y = data(net, 8)
    net.fit(x, y, **QUIET)
    net.save(tmp_path / "model")
    net.export(tmp_path / "model.onnx")
    loaded = md.load(tmp_path / "model", precision="fp32", threads=1)
    assert loaded.layers == net.layers and repr(loaded.layers[1]) == "Elementwise(mish)"
    for other in (loaded, pickle.loads(pickle.dumps(net))):
        np.testing.assert_array_equal(other.predict(x), net.predict(x))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_close(session.run(None, {"input": x.astype(np.float32)})[0], net.predict(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.sin, "bends too often"),
        (np.sqrt, "not finite at -"),
        (lambda x: x.sum(), "a real number for each"),
        (lambda x: max(x, 0), "must take a NumPy array"),
        (lambda x: x - x.mean(), "bends too often|cannot be followed"),
        ("mish", "a function of a NumPy array"),
    ],
)
def test_a_function_that_cannot_be_followed_is_refused(function, message):
    with pytest.raises(md.InputError, match=message):
        md.Elementwise(function)


def cross_entropy(outputs, labels):
    return np.log(np.exp(outputs).sum(axis=1)) - outputs[np.arange(len(labels)), labels]


def squared_error(outputs, targets):
    return np.square(outputs - targets), 2 * (outputs - targets)


@pytest.mark.parametrize(
    ("name", "loss"), [("resnet", md.CustomLoss(cross_entropy, "cross_entropy")), ("mlp", squared_error)]
)
def test_a_copy_of_a_built_in_loss_trains_as_that_does(name, loss, target):
    built_in, own = build(name, **target.where), build(name, loss=loss, **target.where)
    x, y = data(built_in, 20)
    y = y * 1000 + 5000 if name == "mlp" else y
    if name == "mlp":
        y[:, 1] = y[::-1, 0]  # One scale for both, which the built-in loss would otherwise weigh apart.
    if built_in.precision != "fp32":  # A difference in the last place may then round apart, so compare one step.
        x, y = x[:8], y[:8] if name != "mlp" else np.stack([y[:8, 0], y[7::-1, 0]], axis=1)
    wanted, got = (net.fit(x, y, batch_size=8, validation=(x, y), **QUIET)[0] for net in (built_in, own))
    assert (got.loss, got.val_loss) == pytest.approx((wanted.loss, wanted.val_loss), rel=1e-3)
    assert (got.accuracy, got.val_accuracy) == pytest.approx((wanted.accuracy, wanted.val_accuracy))
    assert_close(state(own), state(built_in))
    assert own.train_step(x, y, md.SGD()) == pytest.approx(built_in.train_step(x, y, md.SGD()), rel=1e-3)


def test_a_model_opens_for_prediction_without_its_functions(tmp_path):
    def upper_quantile(outputs, targets):
        return np.maximum(0.9 * (targets - outputs), 0.1 * (outputs - targets))

    net, path = md.Network([md.Dense(1)], 1, loss=upper_quantile, threads=1), tmp_path / "last"
    x, y = np.zeros(1000), np.arange(1000.0) * 100
    settings = md.Settings(20, 100, md.SGD(0.05), lambda share: 1 - share)
    run = md.Trainer(net, x, y, settings, **QUIET)
    assert run.run().column("lr")[9] == pytest.approx(0.05 * (1 - 99 / 200))
    assert net.predict([0]).item() == pytest.approx(90_000, rel=0.02)
    run.save(path)
    run.restore(path)
    with pytest.raises(md.InputError, match="schedule changed"):
        md.Trainer(net, x, y, md.Settings(20, 100, md.SGD(0.05), lambda share: 1)).restore(path)
    loaded = md.load(path)
    assert loaded.predict([0]) == net.predict([0])
    with pytest.raises(md.InputError, match="the Python function 'upper_quantile'"):
        loaded.fit(x, y)
    assert loaded.fine_tune(1, loss=upper_quantile, keep_head=True).evaluate(x, y) == net.evaluate(x, y)


def test_outputs_that_are_not_in_the_targets_units_are_not_scaled():
    net = md.Network([md.Dense(1)], 1, loss=lambda log_rates, counts: np.exp(log_rates) - counts * log_rates)
    net.fit(np.zeros(40), np.arange(0.5, 40), epochs=150, optimizer=md.SGD(0.003), **QUIET)
    assert net.predict([0]).item() == pytest.approx(np.log(20), abs=0.01)


def test_batches_in_order_are_normalised_as_a_whole_and_may_have_text_labels():
    x, labels = np.arange(2000.0).reshape(-1, 10, 1), np.repeat(["early", "late"], 1000).reshape(-1, 10)
    net, batches = md.Network([md.Dense(2)], 1), [[*batch] for batch in zip(x, labels, strict=True)]
    history = net.fit(batches, validation=batches[::199], epochs=2, **QUIET)
    assert net.normalization.mean == 999.5 and net.class_names == ("early", "late") and history.best.val_accuracy == 1


def test_functions_that_give_the_wrong_thing():
    net = md.Network([md.Dense(2)], 3, loss=lambda outputs, targets: np.square(outputs - targets).mean())
    with pytest.raises(md.InputError, match="a value for each of 4 samples, and not their mean"):
        net.fit(np.eye(4, 3), np.eye(4, 2))
    with pytest.raises(md.InputError, match="like='cross_entropy'"):
        net.fit(np.eye(4, 3), [0, 1, 0, 1])
    with pytest.raises(md.InputError, match=r"factor at 0\.5625 must be"):
        md.Settings(schedule=lambda share: 0.5 - share)


class Loader:
    """As a DataLoader: read anew each epoch, with lists for batches and channels first."""

    def __init__(self, x, y):
        self.x, self.y = x.transpose(0, 3, 1, 2), y

    def __iter__(self):
        return ([self.x[first : first + 8], self.y[first : first + 8]] for first in range(0, len(self.y), 8))


@pytest.mark.parametrize("form", [lambda loader: loader, iter, lambda loader: list(map(tuple, loader))])
def test_batches_train_as_arrays_do(form):
    on_arrays, on_batches = build("smooth"), build("smooth")
    x, y = data(on_arrays, 20)
    options = {"epochs": 2, "schedule": md.Cosine(), "class_weights": {1: 2}, "augment": md.Augment(flip=True), **QUIET}
    wanted = on_arrays.fit(x, y, batch_size=8, shuffle=False, validation=(x, y), **options)
    got = on_batches.fit(form(Loader(x, y)), validation=form(Loader(x, y)), **options)
    assert_same_bits(state(on_batches), state(on_arrays))
    assert [str(epoch) for epoch in got] == [str(epoch) for epoch in wanted]
    assert on_batches.evaluate(form(Loader(x, y))) == on_arrays.evaluate(x, y)
    with pytest.raises(md.InputError, match="y is missing"):
        on_batches.fit(x)
