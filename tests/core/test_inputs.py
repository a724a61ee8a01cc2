"""The arrays that users bring, the memory that they ask for, and the processes and threads that they use."""

import multiprocessing
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidnn as md
from minidnn.engine import engine
from minidnn.engine.model import model_of
from tests.core.examples import assert_close, assert_same_bits, build, data, state


def trained(x, y, **options):
    net = build(**options)
    net.fit(x, y, batch_size=8, progress=False)
    return state(net) | {"predictions": net.predict(x)}


class OnDisk:
    """As an HDF5 data set: read by slices or ascending rows, and never whole."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, rows):
        assert isinstance(rows, slice) or (np.diff(rows) > 0).all()
        return self.array[rows]


def test_any_kind_of_array_gives_the_same_bits(tmp_path):
    x, y = data(build(), 20)
    np.save(tmp_path / "x.npy", x)
    read_only = x.copy()
    read_only.flags.writeable = False
    wanted = trained(x, y)
    for same in (
        *[x.astype(dtype) for dtype in (np.float32, np.float64, np.float16, np.int64, ">f4")],
        *[np.asfortranarray(x), np.repeat(x, 2, axis=0)[::2], read_only, np.load(tmp_path / "x.npy", mmap_mode="r")],
        *[x.tolist(), OnDisk(x)],
    ):
        assert_same_bits(trained(same, y), wanted)
    for labels in (y.astype(np.uint8), y.astype(float), y[:, None], y.tolist(), np.repeat(y, 2)[::2]):
        assert_same_bits(trained(x, labels), wanted)


def test_grey_images_feed_a_colour_input():
    x, y = data(build(), 20)
    wanted = trained(np.repeat(x[..., :1], 3, axis=3), y)
    assert_same_bits(trained(x[..., 0], y), wanted)
    assert_same_bits(trained(x[..., :1], y), wanted)


def test_a_large_array_is_never_copied_whole():
    x = np.broadcast_to(np.random.default_rng(0).random((32, 32, 1)), (40_000, 32, 32, 1))
    net = md.Network([md.GlobalAvgPool(), md.Dense(2)], (32, 32, 1), device="cpu", threads=1)
    tracemalloc.start()
    net.fit(x, np.zeros(len(x), int), batch_size=256, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.size  # A quarter of what float32 would take.


def with_value(array, value):
    changed = array.astype(type(value))
    changed[3] = value
    return changed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x, with_value(y, 4)), r"y\[3\] is 4, .* from 0 to 3"),
        (lambda x, y: (x, with_value(y, -1)), r"y\[3\] is -1"),
        (lambda x, y: (x, with_value(y, 2**32)), r"y\[3\] is 4294967296"),
        (lambda x, y: (x, with_value(y, 0.5)), r"y\[3\] is 0.5"),
        (lambda x, y: (x, with_value(y, np.nan)), r"y\[3\] is nan"),
        (lambda x, y: (x, np.eye(4)[y]), "one-hot"),
        (lambda x, y: (x, y * 1j), "real numbers"),
        (lambda x, y: (x, y[:-1]), r"5 samples, but y has shape \(4,\)"),
        (lambda x, y: (with_value(x, np.nan), y), r"x\[3, 0, 0, 0\] is nan"),
        (lambda x, y: (with_value(x, 1e300), y), "finite float32"),
        (lambda x, y: (x.transpose(0, 3, 1, 2), y), "NCHW"),
        (lambda x, y: (x[0], y), "add an axis"),
        (lambda x, y: (x[:, 1:], y), r"takes \(samples, 10, 9, 3\)"),
        (lambda x, y: (x[:0], y[:0]), "no samples"),
        (lambda x, y: (x * 1j, y), "real numbers"),
        (lambda x, y: ([x[0], x[1, 1:]], y), "not an array"),
        (lambda x, y: (np.ma.masked_less(x, 9), y), "masked"),
        (lambda x, y: (None, y), "real numbers"),
    ],
)
def test_bad_arrays_are_refused_before_any_kernel_runs(change, message, monkeypatch):
    net = build()
    good = data(net, 5)
    x, y = change(*good)
    monkeypatch.delattr(engine.Step, "run")
    for call in (net.fit, net.evaluate, net.gradients, lambda x, y: net.train_step(x, y, md.SGD())):
        with pytest.raises(md.InputError, match=message):
            call(x, y)
    with pytest.raises(md.InputError, match="validation"):
        net.fit(*good, validation=(x, y))
    assert net.normalization is None


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("paper", {"epochs": 0}, "epochs must be a whole number"),
        ("paper", {"optimizer": "adam"}, "did you mean 'adamw'"),
        ("paper", {"class_weights": [1, 2]}, "2 class weights"),
        ("paper", {"validation": [1, 2, 3]}, "a pair"),
        ("paper", {"callbacks": [1]}, "callbacks must be"),
        ("mlp", {"augment": md.Augment(True)}, "needs images"),
        ("mlp", {"batch_size": 1}, "residual1.batch_norm1 would normalise one sample"),
        ("mlp", {"label_smoothing": 0.1}, "for classes"),
    ],
)
def test_bad_settings(name, options, message):
    net = build(name)
    with pytest.raises(md.InputError, match=message):
        net.fit(*data(net, 4), **options)


def test_set_parameters_is_all_or_nothing():
    net = build()
    before = state(net)
    for bad, message in [
        ({"conv1.weights": 0}, "did you mean 'conv1.weight'"),
        ({"dense2.bias": np.zeros(5)}, r"must have shape \(4,\)"),
        ({"dense2.bias": [0, 0, np.inf, 0]}, r"dense2.bias\[2\] is inf"),
    ]:
        with pytest.raises(md.InputError, match=message):
            net.set_parameters({"conv1.bias": np.ones(6), **bad})
    assert_same_bits(state(net), before)


def test_normalisation_is_set_once():
    net = md.Network([md.Dropout(0), md.Dense(1)], 3, loss="mse")
    x = np.random.default_rng(0).normal([5, 1e4, 7], [0.1, 300, 0], (50, 3)).astype(np.float32)
    np.testing.assert_array_equal(net.output(x, 0), x)
    net.train_step(x, np.zeros(50), md.SGD())
    net.fit(2 * x[:9], np.zeros(9), optimizer=md.SGD(0), progress=False)
    assert_close(net.output(x, 0), (x - x.mean(0, float)) / np.where(x.std(0), x.std(0, float), 1))
    net.adapt(2 * x)
    np.testing.assert_allclose(net.normalization.mean, 2 * x.mean(0), rtol=1e-5)


def test_images_on_another_scale():
    on_bytes, on_unit = build(), build()
    x, y = data(on_bytes, 5)
    on_bytes.adapt(x)
    on_unit.adapt(x / 255)
    for call in (lambda: on_bytes.predict(x / 255), lambda: on_unit.predict(x), lambda: on_unit.fit(x * 1.0, y)):
        with pytest.raises(md.InputError, match="another scale"):
            call()
    fresh = build()
    with pytest.raises(md.InputError, match="validation x is on another scale"):
        fresh.fit(x, y, validation=(x / 255, y))
    assert fresh.normalization is None
    dark = x // 200
    np.testing.assert_array_equal(on_bytes.predict(dark), on_bytes.predict(dark.astype(np.float32)))


def test_predictions_repeat_and_do_not_depend_on_the_batch(hardware):
    net = build("resnet", device=hardware.backend)
    x, y = data(net, 23)
    net.fit(x[:3], y[:3], progress=False)  # Fewer samples than a batch.
    first, metrics = net.predict(x), net.evaluate(x, y)
    for batch_size in range(1, engine.CACHED_STEPS + 3):
        assert_close(net.predict(x, batch_size), first)
        assert net.evaluate(x, y, batch_size) == md.Metrics(pytest.approx(metrics.loss, rel=1e-5), metrics.accuracy)
    np.testing.assert_array_equal(net.predict(x), first)
    assert net.predict(x[:0]).shape == (0, 4)


def test_a_batch_over_65535(hardware):
    net = md.Network([md.Dense(1)], (1,), loss="mse", device=hardware.backend)
    x = np.linspace(-1, 1, 70_000, dtype=np.float32)
    residual = net.predict(x, 70_000)[:, 0] - x.astype(float)
    loss, gradients = net.gradients(x, x)
    assert loss == pytest.approx(np.square(residual).mean(), rel=1e-4)
    assert gradients["dense1.weight"].item() == pytest.approx(2 * (residual * x).mean(), rel=1e-4)


def test_a_tensor_past_the_limit_is_refused_with_a_batch_that_fits():
    net = md.Network([md.Conv(1024, 1), md.GlobalAvgPool(), md.Dense(2)], (64, 64, 1), device="cpu")
    x = np.zeros((600, 64, 64), np.uint8)
    with pytest.raises(md.OutOfMemoryError, match=r"600 needs a tensor of 2,516,582,400 .* batch size of \d+ fits"):
        net.fit(x, np.zeros(600), batch_size=600)


def test_too_little_memory_names_the_size_and_a_batch_that_fits():
    class Small:
        def __init__(self, device):
            self.device = device

        def __getattr__(self, name):
            return (lambda: 2_000_000) if name == "free_memory" else getattr(self.device, name)

    net = build()
    model = model_of(net)
    model.device = Small(model.device)
    x, y = data(net, 1000)
    with pytest.raises(md.OutOfMemoryError, match=r"1,000 needs [\d.]+ MB more memory, and 2 MB is free") as caught:
        net.fit(x, y, batch_size=1000)
    fitting = int(re.search(r"a batch size of (\d+) fits", str(caught.value))[1])
    assert len(net.fit(x, y, batch_size=fitting, progress=False)) == 1
    with pytest.raises(md.OutOfMemoryError, match="parameters need"):
        engine.Engine(md.Network([md.Dense(1000)], (1000,)).graph, model.device, model.loss, 0)


def test_threads():
    shared = build("resnet")
    x, y = data(shared, 24)
    wanted = {size: shared.predict(x[:size]) for size in (5, 9, 24)}
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(trained, x, y, threads=2) for _ in range(2)]
        sizes = [5, 9, 24] * 20
        for size, result in zip(sizes, pool.map(lambda size: shared.predict(x[:size]), sizes), strict=True):
            np.testing.assert_array_equal(result, wanted[size])
    for run in runs:
        assert_same_bits(run.result(), trained(x, y, threads=2))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_goes_on_training():
    net = build(threads=2)
    x, y = data(net, 16)
    net.fit(x, y, progress=False)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(net.fit(x, y, progress=False)[0].loss), daemon=True)
    child.start()
    assert results.get(timeout=120) == net.fit(x, y, progress=False)[0].loss
    child.join()
