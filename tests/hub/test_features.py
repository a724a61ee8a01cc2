"""Frozen features are computed once, and change no result."""

import numpy as np
import pytest

import minidnn as md
from minidnn.engine import inference
from minidnn.training import features

X = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8)
Y = np.arange(40) % 2


def tuned(*extra):
    layers = [md.Conv(8, 3), md.BatchNorm(), md.ReLU(), *extra, md.GlobalAvgPool(), md.Dense(3)]
    start = md.Network(layers, X.shape[1:], normalization=(128, 64), device="cpu", precision="fp32", threads=1)
    return start.fine_tune(2, frozen="features")


@pytest.fixture
def seen(monkeypatch):
    """The images that have been run forward, apart from training steps, each as its first row."""
    images, forward = [], inference.forward

    def spy(model, samples, rows, *others):
        if samples.value is model.graph.input:
            images.extend({bytes(image[0]) for image in samples.read(rows)})
        return forward(model, samples, rows, *others)

    monkeypatch.setattr(inference, "forward", spy)
    return images


def halve_the_filters(trainer, _):
    trainer.net.set_parameters({"conv1.weight": trainer.net.parameters()["conv1.weight"] / 2})


@pytest.mark.parametrize(
    ("extra", "options", "passes"),
    [
        ([], {}, 40),
        ([md.Dropout(0.5)], {}, 40),
        ([], {"augment": md.Augment(flip=True)}, 3 * 10),
        ([], {"callbacks": [halve_the_filters]}, 3 * 40),
    ],
    ids=["plain", "dropout", "augmented", "changed"],
)
def test_fit_computes_them_once_and_learns_the_same(seen, monkeypatch, extra, options, passes):
    def fit():
        net = tuned(*extra)
        history = net.fit(
            X[:30], Y[:30], epochs=3, batch_size=8, validation=(X[30:], Y[30:]), progress=False, **options
        )
        return [net.parameters()["dense1.weight"], history.column("val_loss")]

    once = fit()
    assert len(seen) == passes
    monkeypatch.setattr(features, "last_frozen", lambda *_: None)
    for ours, theirs in zip(once, fit(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


def test_frozen_batch_norms_train_as_they_predict():
    layers = [md.Conv(8, 3), md.Residual([md.Conv(8, 1), md.BatchNorm()]), md.GlobalAvgPool(), md.Dense(3)]
    start = md.Network(layers, X.shape[1:], normalization=(128, 64), device="cpu", precision="fp32", threads=1)
    net = start.fine_tune(2, frozen="batch_norms")
    loss, gradients = net.gradients(X, Y)
    assert loss == pytest.approx(net.evaluate(X, Y).loss, rel=1e-5)
    assert [name for name in gradients if not gradients[name].any()] == [
        "residual1.batch_norm1.weight",
        "residual1.batch_norm1.bias",
    ]


def solve(net, rows, **options):
    train, held = rows[:30], rows[30:]
    validation, settings = (X[held], Y[held]), md.Settings(solve_head=True)
    return md.Trainer(net, X[train], Y[train], settings, validation=validation, progress=False, **options)


def test_the_cache_serves_any_draw_of_the_splits_and_only_the_same_network(seen):
    def computed(net, rows):
        seen.clear()
        solve(net, rows, feature_cache="set").run()
        return len(seen)

    shuffled, cached, fresh = np.random.default_rng(0).permutation(40), tuned(), tuned()
    assert computed(tuned(), np.arange(37)) == 37
    assert computed(cached, shuffled) == 3
    solve(fresh, shuffled).run()
    np.testing.assert_allclose(cached.predict(X), fresh.predict(X), atol=1e-3)

    other = tuned()
    other.set_parameters({"batch_norm1.mean": np.full(8, 0.5)})
    assert computed(other, shuffled) == 40
    other.normalization = (100, 64)
    assert computed(other, shuffled) == 40


def test_an_interrupted_pass_keeps_its_work_and_changes_no_weight(seen, monkeypatch):
    monkeypatch.setattr(inference, "HOST_BATCH", (4, 2**23))
    trainer, spy = solve(tuned(), np.arange(40), feature_cache="set"), inference.forward
    before = trainer.net.parameters()

    def interrupting(*arguments):
        if len(seen) == 8:
            trainer.interrupt()
        return spy(*arguments)

    monkeypatch.setattr(inference, "forward", interrupting)
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert len(seen) == 12
    np.testing.assert_equal(trainer.net.parameters(), before)
    trainer.run()
    assert len(seen) == 40
    whole = solve(tuned(), np.arange(40))
    whole.run()
    np.testing.assert_equal(trainer.net.parameters(), whole.net.parameters())
