"""Solving the last layer, against Newton's method in float64, and on tasks that need no tuning."""

import numpy as np
import pytest

import minidnn as md
from minidnn.errors import InputError


def probe(features, outputs, loss="cross_entropy"):
    """A network whose features are its input."""
    layers = [md.ChannelScale(), md.Dense(outputs)]
    return md.Network(layers, features, loss=loss, normalization=(0, 1), device="cpu", precision="fp32", threads=1)


def solved(x, y, outputs, loss="cross_entropy", **settings):
    net = probe(x.shape[1], outputs, loss)
    net.fit(x, y, solve_head=True, progress=False, **settings)
    return net


def clusters(counts, features=24, distance=0.5, seed=0):
    centres = np.random.default_rng(99).normal(0, distance, (len(counts), features))
    y = np.repeat(np.arange(len(counts)), counts)
    return (centres[y] + np.random.default_rng(seed).normal(size=(len(y), features))).astype(np.float32), y


def newton(x, targets, penalty, loss):
    """The answers at the minimum of the objective that docs/pretrained.md states."""
    x = x - x.mean(axis=0, dtype=np.float64)
    x = np.column_stack([x / np.sqrt(x.var(axis=0).sum()), np.ones(len(x))])
    outputs = targets.shape[1]
    w, ridge = np.zeros((x.shape[1], outputs)), np.append(np.full(x.shape[1] - 1, penalty), 0)
    for _ in range(25):
        z = x @ w
        if loss == "mse":
            answers, slope, curvature = z, 2 * (z - targets), np.tile(2 * np.eye(outputs), (len(x), 1, 1))
        elif loss == "cross_entropy":
            answers = np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)
            slope, curvature = answers - targets, answers[:, :, None] * (np.eye(outputs) - answers[:, None])
        else:
            answers = 1 / (1 + np.exp(-z))
            slope, curvature = answers - targets, (answers * (1 - answers))[:, :, None] * np.eye(outputs)
        hessian = np.einsum("ni,nj,nab->iajb", x, x, curvature).reshape(w.size, -1) + np.diag(ridge.repeat(outputs))
        w -= np.linalg.lstsq(hessian, (x.T @ slope + ridge[:, None] * w).ravel(), rcond=1e-12)[0].reshape(w.shape)
    return answers


@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy", "mse"])
def test_it_finds_the_minimum(loss, monkeypatch):
    monkeypatch.setattr("minidnn.training.head.BATCH_VALUES", 1)  # Two batches, of unequal sizes.
    x, y = clusters([150, 100, 50], features=6)
    x, targets = 40 * x + 300, np.eye(3, dtype=np.float32)[y]
    net = solved(x, y if loss == "cross_entropy" else targets, 3, loss, head_penalty=0.5)
    np.testing.assert_allclose(net.predict(x), newton(x, targets, 0.5, loss), atol=5e-3)


@pytest.mark.parametrize(("each", "distance"), [(2, 1.0), (20, 0.15), (20, 1.0), (1500, 0.15)])
def test_the_chosen_penalty_is_nearly_as_good_as_the_best_in_hindsight(each, distance):
    train, test = clusters([each] * 4, distance=distance), clusters([500] * 4, distance=distance, seed=1)
    losses = [solved(*train, 4, head_penalty=4.0**power).evaluate(*test).loss for power in range(-6, 5)]
    assert solved(*train, 4).evaluate(*test).loss < min(losses) + 0.1 * (max(losses) - min(losses)) + 0.01


def test_rare_classes_are_learnt():
    train, test = clusters([400, 20, 4], distance=0.7), clusters([300] * 3, distance=0.7, seed=1)
    predicted = solved(*train, 3, class_weights="balanced").predict(test[0]).argmax(axis=1)
    assert min((predicted[test[1] == label] == label).mean() for label in range(3)) > 0.85


def test_numbers_come_in_their_own_units_and_noise_is_not_learnt():
    generator = np.random.default_rng(0)
    x, fresh = generator.normal(size=(2, 60, 40)).astype(np.float32)
    exact = solved(x, 3e5 + 1e4 * x[:, 0], 1, "mse", class_weights="balanced")
    assert exact.evaluate(fresh, 3e5 + 1e4 * fresh[:, 0]).r2 > 0.99
    assert solved(x, generator.normal(size=60), 1, "mse").predict(fresh).std() < 0.3


@pytest.mark.parametrize("x", [np.eye(2), np.ones((2, 2))], ids=["distinct", "equal"])
def test_one_sample_a_class_and_a_class_with_none(x):
    answers = solved(x, [0, 1], 3, class_weights="balanced").predict(x)
    assert answers[:, 2].max() < 0.05
    assert answers[0, 0] == pytest.approx(answers[1, 1], abs=0.01)


def test_later_epochs_take_steps_through_the_whole_schedule_and_resume_exactly(tmp_path):
    x, y = clusters([20, 20])
    optimizer, schedule = md.AdamW(0.01), md.Cosine()
    settings = md.Settings(epochs=3, batch_size=8, optimizer=optimizer, schedule=schedule, average=0.5, solve_head=True)
    save = lambda trainer, epoch: trainer.save(tmp_path / str(epoch.number))  # noqa: E731
    whole = md.Trainer(probe(24, 2), x, y, settings, callbacks=[save], progress=False)
    history = whole.run()
    first = md.load(tmp_path / "1", device="cpu", precision="fp32")
    np.testing.assert_array_equal(first.predict(x), solved(x, y, 2).predict(x))
    assert history[0].loss == pytest.approx(first.evaluate(x, y).loss)

    plain = probe(24, 2).fit(x, y, epochs=2, batch_size=8, optimizer=optimizer, schedule=schedule, progress=False)
    assert (history.column("lr"), whole.net.step) == ([0, *plain.column("lr")], 10)
    resumed = md.Trainer(probe(24, 2), x, y, settings, progress=False)
    resumed.restore(tmp_path / "1")
    resumed.run()
    np.testing.assert_equal(resumed.net.parameters(), whole.net.parameters())


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        ([md.Conv(2, 1), md.GlobalAvgPool()], {}, "ends in a dense layer"),
        ([md.Conv(2, 1), md.Dense(2)], {}, "after a pool"),
        ([md.Conv(2, 1), md.GlobalAvgPool(), md.Dense(2)], {"frozen": [-1]}, "dense1, which is frozen"),
    ],
)
def test_a_network_that_it_cannot_serve_is_refused(layers, options, message):
    with pytest.raises(InputError, match=message):
        md.Network(layers, (3, 3, 1), device="cpu", **options).fit(np.ones((2, 3, 3, 1)), [0, 1], solve_head=True)
