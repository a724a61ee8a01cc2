"""fit, train_step and the trainer."""

import io
import itertools
import os
import signal
import sys

import numpy as np
import pytest

import minidnn as md
from minidnn.training import display as progress
from minidnn.training import feed, first_look, statistics, trainer
from tests.core.examples import assert_close, assert_same_bits, build, data, shaken, state
from tests.core.reference_network import ReferenceNetwork

EVERYTHING = md.Settings(
    epochs=3,
    batch_size=8,
    optimizer=md.AdamW(0.01, clip=0.5),
    schedule=md.Plateau(0.5, patience=1, threshold=0.5),
    augment=md.Augment(flip=True, shift=1, cutout=2, brightness=0.1, contrast=0.1),
    label_smoothing=0.1,
    class_weights="balanced",
    average=0.8,
)


def figures(history):
    return [{**vars(epoch), "seconds": None} for epoch in history]


@pytest.fixture
def single_steps(monkeypatch, ctrl_c):
    """Makes every tick one step, and calls `hook(count)` after each."""

    def install(hook):
        counter, run = itertools.count(1), feed.Feed.run
        monkeypatch.setattr(trainer, "TICK_SECONDS", 0)
        monkeypatch.setattr(feed.Feed, "run", lambda *arguments: (run(*arguments), hook(next(counter)))[0])

    return install


@pytest.fixture
def plain_statistics(monkeypatch):
    """Leaves the running statistics as the steps made them, however few those were."""
    monkeypatch.setattr(statistics, "SETTLED", 1)


@pytest.mark.usefixtures("plain_statistics")
def test_fit_is_train_step_over_the_batches():
    """65 samples leave a batch of one."""
    fitted, stepped, optimizer = build("smooth"), build("smooth"), md.SGD(0.05)
    x, y = data(fitted, 65)
    history = fitted.fit(x, y, epochs=2, batch_size=32, optimizer=optimizer, shuffle=False, progress=False)
    stepped.adapt(x)
    for epoch in history:
        losses = [stepped.train_step(x[i : i + 32], y[i : i + 32], optimizer) for i in (0, 32, 64)]
        assert epoch.loss == pytest.approx(np.average(losses, weights=[32, 32, 1]))
    assert_same_bits(state(fitted), state(stepped))
    assert fitted.step == stepped.step == 6


@pytest.mark.parametrize("optimizer", [md.AdamW(0.01, epsilon=1e-3, clip=0.3), md.SGD(0.1, nesterov=True, clip=0.3)])
@pytest.mark.usefixtures("plain_statistics")
def test_every_option_against_numpy(optimizer):
    net = shaken(build("smooth", seed=5))
    x, y = data(net, 12)
    net.adapt(x)
    expected, start = ReferenceNetwork(net), state(net)
    augment = {"flip": 0.5, "shift": 1, "cutout": 2, "brightness": 0.1, "contrast": 0.1}
    weights, first, second, average = 12 / 4 / np.bincount(y), {}, {}, {}
    for step, lr in enumerate(optimizer.lr * np.array([1, 1, 0.5, 0.5])):
        rows = slice(0, 8) if step % 2 == 0 else slice(8, 12)
        expected.loss(x[rows], y[rows], step, augment, smoothing=0.1, weights=weights)
        norm = np.sqrt(sum(np.square(gradient).sum() for gradient in expected.gradients.values()))
        assert norm > 0.3
        for key, gradient in expected.gradients.items():
            g, w = gradient * 0.3 / norm, expected.values[key]
            if isinstance(optimizer, md.SGD):
                g = g + 1e-4 * w * (w.ndim > 1)
                first[key] = 0.9 * first.get(key, 0) + g
                expected.values[key] = w - lr * (g + 0.9 * first[key])
            else:
                first[key] = 0.9 * first.get(key, 0) + 0.1 * g
                second[key] = 0.999 * second.get(key, 0) + 0.001 * g * g
                spread = np.sqrt(second[key] / (1 - 0.999 ** (step + 1))) + 1e-3
                expected.values[key] = w - lr * (
                    first[key] / (1 - 0.9 ** (step + 1)) / spread + 0.01 * w * (w.ndim > 1)
                )
        average = {key: 0.8 * average.get(key, 0) + 0.2 * value for key, value in expected.values.items()}

    changes = {"epochs": 2, "optimizer": optimizer, "schedule": md.Drops([0.5], 0.5), "shuffle": False}
    history = net.fit(x, y, **vars(EVERYTHING) | changes, validation=(x, y), progress=False)
    for values in (net.parameters(), net.statistics()):
        wanted = {key: average[key] / (1 - 0.8**4) - start[key] for key in values}
        assert_close({key: values[key] - start[key] for key in values}, wanted)
    assert history.column("lr") == [optimizer.lr, optimizer.lr / 2]
    assert net.evaluate(x, y) == md.Metrics(history[-1].val_loss, history[-1].val_accuracy)


@pytest.mark.parametrize("average", [None, 0.5])
def test_a_short_run_measures_its_statistics(target, average):
    layers = [md.Conv(3, 2), md.BatchNorm(), md.ReLU(), md.Conv(4, 1), md.BatchNorm(momentum=0), md.Dense(2)]
    net = md.Network(layers, (5, 4, 1), **target.where)
    x, y = data(net, 12)
    history = net.fit(x, y, batch_size=8, average=average, validation=(x, y), progress=False)
    inputs, statistics = net.output(x, 0).reshape(-1, 3).astype(float), net.statistics()
    wanted = {"batch_norm1.mean": inputs.mean(0), "batch_norm1.variance": inputs.var(0, ddof=1)}
    assert_close(statistics, wanted, 1e-4 if net.precision == "fp32" else 0.01)
    assert (statistics["batch_norm2.variance"] == 1).all()
    assert history[0].val_loss == net.evaluate(x, y).loss


def test_a_longer_run_keeps_its_running_statistics():
    net = md.Network([md.BatchNorm(), md.Dense(1)], (1,), loss="mse", threads=1)
    x = np.repeat([1.0, -1.0], 44) + np.tile([0.5, -0.5], 44)
    net.fit(x, x, batch_size=2, shuffle=False, progress=False)
    assert net.statistics()["batch_norm1.mean"] == pytest.approx((2 * 0.9**22 - 0.9**44 - 1) / x.std(), rel=1e-4)


def test_each_epoch_shuffles_anew_and_sees_every_sample(monkeypatch):
    seen, run = [], feed.Feed.run
    monkeypatch.setattr(
        feed.Feed, "run", lambda self, order, rates: (seen.extend(order.flat), run(self, order, rates))[1]
    )
    net = build("mlp")
    x, y = data(net, 50)
    net.fit(x, y, epochs=2, batch_size=8, progress=False)
    net.fit(x, y, batch_size=8, progress=False)
    epochs = np.reshape(seen, (3, 50))
    assert (np.sort(epochs) == np.arange(50)).all() and len({tuple(order) for order in epochs}) == 3


def test_results_do_not_depend_on_ticks_chunks_or_residence(target, monkeypatch):
    results = []
    for tick, chunk, resident_share in ((1e6, 2**20, 0.7), (0, 2**20, 0.7), (1e6, 100, 0)):
        monkeypatch.setattr(trainer, "TICK_SECONDS", tick)
        for name, value in (
            ("HOST_CHUNK_BYTES", chunk),
            ("DEVICE_CHUNK_BYTES", chunk),
            ("RESIDENT_SHARE", resident_share),
        ):
            monkeypatch.setattr(feed, name, value)
        net = md.Network([md.Dense(4), md.Dropout(0.2), md.Dense(3)], (3,), **target.where)
        history = net.fit(*data(net, 35), batch_size=4, class_weights=[1, 2, 3], progress=False)
        results.append((state(net), figures(history)))
    for values, history in results[1:]:
        assert_same_bits(values, results[0][0])
        assert history == results[0][1]


@pytest.mark.parametrize("settings", [EVERYTHING, md.Settings(3, 8, schedule=md.OneCycle())], ids=["all", "plain"])
def test_a_run_resumed_after_every_step_gives_the_same_bits(settings, tmp_path, single_steps):
    whole = build("smooth", frozen=[0])
    x, y = data(whole, 20)
    wanted = md.Trainer(whole, x, y, settings, validation=(x[:7], y[:7]), progress=False).run()

    single_steps(lambda _: os.kill(os.getpid(), signal.SIGINT))
    path, net, stops = tmp_path / "last.safetensors", build("smooth", frozen=[0]), 0
    run = md.Trainer(net, x, y, settings, validation=(x[:7], y[:7]), progress=False)
    run.save(path)
    while not run.finished:
        net = md.load(path, device="cpu", precision="fp32", threads=1) if stops % 2 else build("smooth", frozen=[0])
        run = md.Trainer(net, x, y, settings, validation=(x[:7], y[:7]), progress=False)
        run.restore(path)
        try:
            run.run()
        except KeyboardInterrupt:
            stops += 1
        run.save(path)
    assert stops == 9 and figures(run.history) == figures(wanted)
    assert_same_bits(state(net), state(whole))
    assert_same_bits(state(md.load(path)), state(whole))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert run.seconds == pytest.approx(sum(run.history.column("seconds")))


def test_resuming_from_a_callbacks_checkpoint(tmp_path):
    whole, resumed = build("resnet"), build("resnet")
    x, y = data(whole, 20)
    md.Trainer(whole, x, y, EVERYTHING, callbacks=[lambda run, epoch: run.save(tmp_path / f"{epoch.number}")]).run()
    run = md.Trainer(resumed, x.astype(np.float64), y, EVERYTHING)
    run.restore(tmp_path / "2")
    assert len(run.run()) == 3
    assert_same_bits(state(resumed), state(whole))


def test_resuming_refuses_another_run(tmp_path):
    net, path = build(), tmp_path / "last"
    x, y = data(net, 10)
    md.Trainer(net, x, y, md.Settings()).save(path)
    for run, message in [
        (md.Trainer(build(), x, y, md.Settings(batch_size=3)), r"batch_size changed \(64 then, 3 now\)"),
        (md.Trainer(build(), x, y[::-1], md.Settings()), "data changed"),
        (md.Trainer(build(seed=1), x, y, md.Settings()), "seed changed"),
        (md.Trainer(build("resnet"), x, y, md.Settings()), "layers changed"),
    ]:
        with pytest.raises(md.InputError, match=message):
            run.restore(path)
    net.save(path)
    with pytest.raises(md.InputError, match="no training state"):
        md.Trainer(net, x, y, md.Settings()).restore(path)


def test_divergence_names_the_step_and_keeps_the_last_good_weights(tmp_path):
    net = md.Network([md.Dense(4), md.Dense(1)], (2,), loss="mse")
    x, y = data(net, 8)
    settings = md.Settings(50, 4, md.SGD(3))
    run = md.Trainer(net, x, y, settings, callbacks=[lambda run, _: run.save(tmp_path / "last")], progress=False)
    with pytest.raises(md.DivergenceError, match=r"at step \d+, in epoch \d+; try a lower learning rate than 3"):
        run.run()
    with pytest.raises(md.DivergenceError):
        run.save(tmp_path / "last")
    assert len(run.history) > 0
    assert_same_bits(state(net), state(md.load(tmp_path / "last")))
    with pytest.raises(md.DivergenceError, match=r"at step \d+; try a lower"):
        for _ in range(50):
            net.train_step(x, y, md.SGD(3))
    assert all(np.isfinite(array).all() for array in state(net).values())


def test_automatic_epochs_follow_the_number_of_samples():
    auto = md.Settings("auto", 1000, schedule=md.Drops([0.5], 0.5))
    assert [auto.epochs_for(count) for count in (1, 2500, 5000, 100_000, 2**31)] == [100, 100, 71, 16, 1]
    net = md.Network([md.Dense(1)], (1,), loss="mse", threads=1)
    history = md.Trainer(net, *data(net, 40_000), auto, progress=False).run()
    assert history.column("lr") == [0.01] * 12 + [0.005] * 13


@pytest.mark.parametrize(("count", "best"), [(10, [True, True, False, True]), (30, [True, False, False, False])])
def test_a_few_validation_samples_do_not_pick_an_early_epoch_by_one(count, best, monkeypatch):
    scores = iter(md.Metrics(1.0, right / count) for right in (9, 8, 7, 8))
    monkeypatch.setattr(md.Trainer, "_measure", lambda *_: next(scores))
    net = build("paper")
    history = net.fit(*data(net, 8), epochs=4, validation=data(net, count), progress=False)
    assert history.column("best") == best


def test_stopping_early():
    net = build("paper")
    x, y = data(net, 8)
    still = {"epochs": 9, "optimizer": md.SGD(0), "progress": False}
    history = net.fit(x, y, validation=(x, y), patience=2, **still)
    assert history.column("best") == [True, False, False] and history.best is history[0]
    assert len(net.fit(x, y, callbacks=[lambda run, epoch: epoch.number == 4 and run.stop()], **still)) == 4
    linear = md.Network([md.Dense(1)], (1,), loss="mse")
    assert len(linear.fit([1.0], [2.0], patience=3, **still)) == 4


def test_a_changed_rate_keeps_the_momentum_and_another_optimizer_starts_afresh():
    first, second = build(), build()
    x, y = data(first, 4)
    first.fit(x, y, epochs=2, optimizer=md.SGD(0.5), schedule=md.Drops([0.5], 0.5), shuffle=False, progress=False)
    for lr in (0.5, 0.25):
        second.train_step(x, y, md.SGD(lr))
    assert_same_bits(state(first), state(second))
    before = first.parameters()["dense2.bias"]
    first.train_step(x, y, md.AdamW(0.01))
    assert np.abs(first.parameters()["dense2.bias"] - before) == pytest.approx(0.01, rel=1e-3)  # Adam's first step.


def test_an_init_sees_the_data_once(monkeypatch):
    calls = []
    net = build(init=md.Calibrated())
    monkeypatch.setattr(first_look, "calibrate", lambda _, x, y, __: calls.append((net.normalization, len(x), len(y))))
    x, y = data(net, 5)
    net.adapt(x)
    assert not calls
    net.train_step(x, y, md.SGD())
    net.fit(x, y, progress=False)
    assert calls == [(net.normalization, 5, 5)]


def test_fine_tuning():
    net = build("resnet", resize="rule")
    net.fit(*data(net, 8), progress=False)
    tuned = net.fine_tune(["a", "b"], frozen="features")
    assert (tuned.outputs, tuned.class_names, tuned.resize) == (2, ("a", "b"), "rule")
    x, y = data(tuned, 8, seed=1)
    head = tuned.parameters()["dense1.weight"]
    tuned.fit(x, y, progress=False)
    np.testing.assert_array_equal(tuned.output(x, -2), net.output(x, -2))
    assert not np.array_equal(head, tuned.parameters()["dense1.weight"])
    assert net.fine_tune(7, frozen=["conv1"]).frozen == ("conv1",)
    with pytest.raises(md.InputError, match="did you mean 'conv1'"):
        net.fine_tune(2, frozen=["conv"])
    with pytest.raises(md.InputError, match="nothing to train"):
        net.fine_tune(2, frozen=net.layer_names).fit(x, y)


def test_progress(capsys, monkeypatch):
    net = build()
    x, y = data(net, 8)
    net.fit(x, y, epochs=2, validation=(x, y))
    out, err = capsys.readouterr()
    device, _, last = err.splitlines()
    assert len(last) <= 80
    assert not out and "on cpu" in device and "fp32" in device
    assert last.startswith("epoch 2/2: loss") and "; validation " in last and last.endswith("images/s")

    terminal, clock = io.StringIO(), itertools.count()
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress.time, "perf_counter", lambda: next(clock))
    monkeypatch.setattr(sys, "stderr", terminal)
    net.fit(x, y, batch_size=2)
    assert all(text in terminal.getvalue() for text in ("\x1b[", "50%", "images/s, loss", "left"))

    notebook = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stdout", notebook)
    net.fit(x, y, batch_size=2)
    assert "\repoch 1/1 ━" in notebook.getvalue() and notebook.getvalue().count("\n") == 2


def test_history_plots(tmp_path):
    net = build()
    x, y = data(net, 8)
    history = net.fit(x, y, epochs=2, validation=(x, y), progress=False)
    figure = history.plot(tmp_path / "curves.png", title=r"$\nonsense$")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert list(figure.axes[1].lines[1].get_ydata()) == history.column("val_accuracy")
    assert repr(history).startswith("History(2 epochs") and "conv2: Conv(9, 3) -> 6x5x9" in repr(net)


def test_xor_is_learnt():
    x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    net = md.Network([md.Dense(16), md.Arctan()] * 4 + [md.Dense(2)], (2,), threads=1)
    net.fit(x, y, epochs=100, optimizer=md.SGD(0.03), progress=False)
    assert net.evaluate(x, y).loss < 0.05


def test_mnist_is_learnt():
    mnist = md.data.load("mnist", validation=0)
    layers = [md.Conv(16, 5), md.ReLU(), md.MaxPool(2), md.Conv(32, 3), md.ReLU(), md.MaxPool(2), md.Dense(64)]
    net = md.Network([*layers, md.ReLU(), md.Dense(10)], (28, 28, 1), threads=1)
    options = {"optimizer": md.AdamW(0.01), "schedule": md.OneCycle(), "batch_size": 32, "progress": False}
    net.fit(mnist.train.x[:10000], mnist.train.y[:10000], **options)
    assert net.evaluate(mnist.test.x[:2000], mnist.test.y[:2000]).accuracy > 0.95
