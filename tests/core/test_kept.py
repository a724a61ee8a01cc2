"""What a network has been given or has learnt is never changed or lost in silence."""

import copy
import pickle

import numpy as np
import pytest

import minidnn as md
from minidnn.engine import inference
from tests.core.examples import assert_close, assert_same_bits, build, data, shaken, state

QUIET = {"progress": False}
STILL = {"optimizer": md.SGD(0), **QUIET}
CHAIN = [md.Dense(16), md.Arctan(), md.Dense(16), md.Arctan(), md.Dense(16), md.Arctan(), md.Dense(2)]


def small(layers, shape, **options):
    return md.Network(layers, shape, **{"device": "cpu", "precision": "fp32", "threads": 1, **options})


def blobs(count=200, offset=0.0, spread=1.0):
    y = np.arange(count) % 2
    return offset + spread * (np.random.default_rng(0).normal(size=(count, 3)) + 3 * y[:, None]), y


@pytest.mark.parametrize(("loss", "init"), [("cross_entropy", md.Calibrated()), ("mse", md.Equalized())])
def test_given_weights_keep_their_function(loss, init, tmp_path):
    x, y = blobs(offset=40)
    y = y if loss != "mse" else np.stack([y, y], axis=1) * 1000.0
    net = small(CHAIN, 3, loss=loss, init=init, weights=state(small(CHAIN, 3, seed=1)))
    net.save(tmp_path / "model")
    before = net.predict(x)
    for each in (net, md.load(tmp_path / "model", precision="fp32", threads=1)):
        each.fit(x, y, **STILL)
        np.testing.assert_array_equal(each.predict(x), before)


def test_set_parameters_keeps_a_trained_function_but_not_a_first_draw_from_its_normalisation():
    x, y = blobs(offset=2)
    teacher = small(CHAIN, 3, normalization=(0, 1))
    teacher.fit(x, y, epochs=10, **QUIET)
    trained, drawn = (small(CHAIN, 3, init=md.Calibrated()) for _ in range(2))
    trained.set_parameters(teacher.parameters())
    drawn.set_parameters({"dense2.weight": np.eye(16)})
    for net in (trained, drawn):
        net.fit(x, y, **STILL)
    np.testing.assert_array_equal(trained.predict(x), teacher.predict(x))
    assert drawn.normalization.mean == pytest.approx(x.mean(axis=0))
    np.testing.assert_array_equal(drawn.parameters()["dense2.weight"], np.eye(16))


def test_a_loop_of_ones_own_keeps_its_targets_units():
    x = blobs()[0]
    net = small([md.Dense(1)], 3, loss="mse")
    net.adapt(x)
    net.set_parameters({"dense1.weight": [[20], [0], [0]], "dense1.bias": [100]})
    y = net.predict(x)
    assert net.gradients(x, y)[0] == 0
    net.fit(x, y, **STILL)
    np.testing.assert_array_equal(net.predict(x), y)


def test_adapt_takes_given_weights_that_predict_nothing_for_a_first_draw():
    x = blobs()[0]
    y = 3e5 + 5e4 * x[:, :2]
    drawn = small(CHAIN, 3, loss="mse", init=md.Calibrated(0.01))
    given = small(CHAIN, 3, loss="mse", init=drawn.init, weights=state(drawn))
    for net in (drawn, given):
        net.adapt(x, y)
    np.testing.assert_array_equal(given.predict(x), drawn.predict(x))
    scales = {"normalization": drawn.normalization, "target_normalization": drawn.target_normalization}
    copied = small(CHAIN, 3, loss="mse", weights=state(drawn), **scales)
    np.testing.assert_array_equal(copied.predict(x), drawn.predict(x))


def test_fine_tuning_keeps_what_still_holds():
    x, y = blobs(offset=40)
    ported = small(CHAIN, 3, class_names=["cat", "dog"])
    ported.set_parameters(state(small(CHAIN, 3, seed=1)))
    tuned = ported.fine_tune(2, frozen="features", keep_head=True)
    tuned.fit(x, y, **STILL)
    np.testing.assert_array_equal(tuned.predict(x), ported.predict(x))
    assert tuned.class_names == ("cat", "dog")
    with pytest.raises(md.InputError, match="own order"):
        ported.fine_tune(["dog", "cat"], keep_head=True)
    numbers = small(CHAIN, 3, loss="mse", target_normalization=(100, 20))
    assert numbers.fine_tune(2, loss="binary_cross_entropy", keep_head=True).target_normalization is None


def test_calibration_leaves_frozen_layers_alone():
    net = small(CHAIN, 3, init=md.Calibrated(0.01), frozen=["dense2"])
    before = net.parameters()
    net.adapt(*blobs())
    changed = [name for name, array in net.parameters().items() if (array != before[name]).any()]
    assert changed == ["dense3.weight"]


def test_the_normalisation_can_be_given_read_and_set():
    x, y = blobs()
    net = small([md.Dropout(0), md.Dense(2)], 3, normalization=([1, 2, 3], 4))
    net.fit(x, y, **QUIET)
    assert_close(net.output(x, 0), (x - [1, 2, 3]) / 4)
    assert [list(part) for part in net.normalization] == [[1, 2, 3], [4, 4, 4]]
    net.normalization = md.Normalization(mean=1, std=[1, 2, 4])
    assert_close(net.output(x, 0), (x - 1) / [1, 2, 4])
    for bad, message in [(([1, 2], 1), "2 means"), ((0, 0), "std must be"), ((np.nan, 1), "is nan")]:
        with pytest.raises(md.InputError, match=message):
            net.normalization = bad


def test_fine_tuning_keeps_trained_statistics_and_measures_new_ones(tmp_path):
    net = shaken(small([md.Conv(4, 3), md.BatchNorm(), md.ReLU(), md.Dense(3), md.BatchNorm()], (6, 6, 3)))
    net.fine_tune(2).save(tmp_path / "model")
    tuned = md.load(tmp_path / "model", precision="fp32", threads=1)
    x, y = data(tuned, 4)
    tuned.fit(x, y, **STILL)
    old, new, inputs = net.statistics(), tuned.statistics(), tuned.output(x, 0).reshape(-1, 4)
    assert_close(new["batch_norm1.mean"], 0.9 * old["batch_norm1.mean"] + 0.1 * inputs.mean(axis=0))
    assert_close(new["batch_norm2.variance"], tuned.output(x, "dense1").var(axis=0, ddof=1))


def test_statistics_come_from_enough_samples_at_any_size(monkeypatch):
    monkeypatch.setattr(inference, "HOST_BATCH", (256, 1))  # As if one image filled a batch.
    net = small([md.Dense(5), md.BatchNorm(), md.Dense(2)], (4, 4, 1))
    x, y = data(net, 30)
    net.fit(x, y, batch_size=2, **QUIET)
    inputs = net.output(x, 0).astype(float)
    assert_close(net.statistics(), {"batch_norm1.mean": inputs.mean(0), "batch_norm1.variance": inputs.var(0, ddof=1)})


@pytest.mark.parametrize("count", [641, 642])
def test_a_short_last_batch_does_not_drag_the_statistics(count):
    x = np.random.default_rng(0).normal(size=(count, 50))
    x[640:] = 0
    net = small([md.BatchNorm(), md.Dense(2)], 50)
    net.fit(x, np.arange(count) % 2, epochs=6, shuffle=False, **STILL)
    assert net.statistics()["batch_norm1.variance"].mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("optimizer", [md.SGD(0.01), md.AdamW(0.01)])
def test_a_step_that_diverges_changes_nothing(optimizer, target):
    layers = [md.Dense(4), md.BatchNorm(), md.Dense(1)]
    net, unharmed = (md.Network(layers, 3, loss="mse", **target.where) for _ in range(2))
    x, y = data(net, 6)
    for each in (net, unharmed):
        each.train_step(x, y, optimizer)
    for bad in ((x, y * 1e30), (x * 1e30, y)):
        with pytest.raises(md.DivergenceError, match="at step 2"):
            net.train_step(*bad, optimizer)
    assert net.train_step(x, y, optimizer) == unharmed.train_step(x, y, optimizer)
    assert_same_bits(state(net), state(unharmed))


def test_targets_on_any_scale_are_learnt_and_answered_in_their_units(tmp_path):
    x = blobs()[0]
    y = np.stack([300_000 + 50_000 * x[:, 0], 1e-4 * x[:, 1], 1.7e9 + 10 * x[:, 2]], axis=1)
    net = small([md.Dense(16), md.Tanh(), md.Dense(3)], 3, loss="mse")
    net.fit(x, y, epochs=60, optimizer=md.SGD(0.05), **QUIET)
    net.save(tmp_path / "model")
    errors = md.load(tmp_path / "model").predict(x) - y
    unexplained = np.square(errors).mean(axis=0) / y.var(axis=0)
    assert (unexplained < 0.05).all()
    metrics = net.evaluate(x, y)
    wanted = np.square(errors).mean(), np.abs(errors).mean(), 1 - unexplained.mean()
    assert (metrics.loss, metrics.mean_absolute_error, metrics.r2) == pytest.approx(wanted, rel=1e-3)


def test_the_training_loss_is_in_the_targets_units():
    x = blobs()[0]
    net = small([md.Dense(1)], 3, loss="mse")
    losses = net.fit(x, 5e4 * x[:, 0], **STILL)[0].loss, net.train_step(x, 5e4 * x[:, 0], md.SGD(0))
    assert losses == pytest.approx([net.evaluate(x, 5e4 * x[:, 0]).loss] * 2, rel=1e-4)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_feature_far_from_zero_is_learnt(dtype, tmp_path):
    import onnxruntime

    x, y = blobs(offset=1.7e9, spread=10)
    x = x.astype(dtype)
    net = small(CHAIN, 3)
    assert net.fit(x, y, epochs=5, validation=(x, y), **QUIET).best.val_accuracy > 0.95
    net.save(tmp_path / "model")
    np.testing.assert_array_equal(md.load(tmp_path / "model", precision="fp32", threads=1).predict(x), net.predict(x))
    net.export(tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x.astype(np.float64)})
    assert_close(exported, net.predict(x))


def test_a_loop_on_gradients_learns_from_raw_bytes():
    x, y = blobs(offset=100, spread=10)
    net, x = md.Network(CHAIN, 3, threads=1), x.astype(np.uint8)
    for _ in range(40):
        gradients = net.gradients(x, y)[1]
        net.set_parameters({name: array - 0.05 * gradients[name] for name, array in net.parameters().items()})
    assert net.evaluate(x, y).accuracy > 0.95


def test_images_that_were_standardised_are_refused_and_noisy_ones_are_not():
    on_bytes, on_unit = build(), build()
    x = data(on_bytes, 5)[0]
    on_bytes.adapt(x)
    on_unit.adapt(x / 255)
    standard = (x / 255 - 0.45) / 0.225
    for net, wrong in [
        (on_bytes, standard),
        (on_bytes, x - 120.0),
        (on_bytes, x / 127.5 - 1),
        (on_unit, standard - 0.2),
    ]:
        with pytest.raises(md.InputError, match="another scale"):
            net.predict(wrong)
    noise = np.random.default_rng(0).normal(0, 0.3, x.shape)
    assert np.isfinite([on_unit.predict(x / 255 + noise), on_bytes.predict(x + 255 * noise)]).all()


def test_a_subclass_that_would_come_back_as_its_base_is_not_saved(tmp_path):
    class Squashed(md.Dense):
        def lower(self, graph, x):
            return md.Tanh().lower(graph, super().lower(graph, x))

    with pytest.raises(md.InputError, match=r"layer 1\.1 is a Squashed, which would come back as Dense"):
        small([md.Residual([Squashed(3)])], 3).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    with pytest.raises(md.InputError, match="'dense' is Dense"):
        type("Other", (md.Dense,), {}, kind="dense")


def test_resuming_notices_any_changed_image(tmp_path):
    x, y = data(build(), 100)
    md.Trainer(build(), x, y, md.Settings()).save(tmp_path / "last")
    x[1, 2, 3, 0] ^= 1
    with pytest.raises(md.InputError, match="data changed"):
        md.Trainer(build(), x, y, md.Settings()).restore(tmp_path / "last")


def test_balanced_weights_choose_the_best_epoch_by_balanced_accuracy(monkeypatch):
    net = build()
    x, y = data(net, 40)
    predicted = net.predict(x).argmax(axis=1)
    recalls = [(predicted[y == label] == label).mean() for label in range(4)]
    assert net.evaluate(x, y).balanced_accuracy == pytest.approx(np.mean(recalls))
    for weights, best in (("balanced", 2), (None, 1)):
        scores = iter([md.Metrics(1.0, 0.95, 0.33), md.Metrics(1.0, 0.9, 0.8)])
        monkeypatch.setattr(md.Trainer, "_measure", lambda *_, scores=scores: next(scores))
        assert net.fit(x, y, epochs=2, validation=(x, y), class_weights=weights, **QUIET).best.number == best


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_is_whole_and_its_own(clone):
    net = build("resnet", class_names=list("abcd"), flip_average=True, frozen=[0])
    x, y = data(net, 8)
    net.fit(x, y, **QUIET)
    net.temperature = 2
    other, before = clone(net), net.predict(x)
    np.testing.assert_array_equal(other.predict(x), before)
    assert (other.class_names, other.step, other.frozen, other.precision) == (net.class_names, 1, net.frozen, "fp32")
    other.fit(x, y, **QUIET)
    np.testing.assert_array_equal(net.predict(x), before)
    assert (net.temperature, other.temperature) == (2, 1)


def test_the_backbone_can_learn_at_a_lower_rate():
    slow, plain = build("smooth"), build("smooth")
    x, y = data(slow, 8)
    before = slow.parameters()
    slow.fit(x, y, backbone_rate=0.25, optimizer=md.SGD(1, l2=0.1), **QUIET)
    plain.fit(x, y, optimizer=md.SGD(1, l2=0.1), **QUIET)
    changes = {name: array - before[name] for name, array in plain.parameters().items()}
    wanted = {name: change * (1 if name.startswith("dense1") else 0.25) for name, change in changes.items()}
    assert_close({name: array - before[name] for name, array in slow.parameters().items()}, wanted)
