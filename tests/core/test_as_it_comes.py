"""The forms in which users have their data, and the answers that they want back."""

import io

import numpy as np
import pytest
from PIL import Image

import minidnn as md
from tests import tools
from tests.core.examples import assert_close, assert_same_bits, build, data, state

NAMES = ("cat", "dog 2", "dog 10", "Emu")


def fitted(*arguments, name="paper", **options):
    net = build(name)
    net.fit(*arguments, batch_size=8, progress=False, **options)
    return net


def test_text_labels_rows_of_pixels_and_splits_train_as_arrays_do():
    x, y = data(build(), 24)
    wanted, text = state(fitted(x, y, class_weights=[1, 3, 1, 1])), np.array(NAMES)[y]
    split = md.data.Split("train", x, y)
    for arguments, weights in [
        ((x, text), {"dog 2": 3}),
        ((x, text.astype(object).tolist()), {1: 3}),
        ((x.reshape(24, -1), y), {1: 3}),
        ((split,), {1: 3}),
        ((md.data.Dataset(split, classes=NAMES),), {"dog 2": 3}),
    ]:
        assert_same_bits(state(fitted(*arguments, class_weights=weights)), wanted)
    net = fitted(x, text, validation=split)
    assert net.class_names == NAMES and net.evaluate(x, text) == net.evaluate(split)
    with pytest.raises(md.InputError, match="no class 'cats'; did you mean 'cat'"):
        net.evaluate(x[:1], ["cats"])
    with pytest.raises(md.InputError, match="no class 'cow'"):
        net.fit(x, y, class_weights={"cow": 2})
    with pytest.raises(md.InputError, match="2 different labels, but the network has 4"):
        fitted(x[:2], ["a", "b"])


def test_a_data_frames_columns_go_by_name(tmp_path):
    pandas = tools.module("pandas")
    x, y = data(build("mlp"), 16)
    frame = pandas.DataFrame({"size": x[:, 0], "is new": x[:, 1] > 2, "rooms": x[:, 2].astype(int)})
    numbers = frame.to_numpy(float)
    net = fitted(frame, pandas.DataFrame(y), name="mlp", validation=(frame.iloc[:, ::-1], y))
    assert_same_bits(state(net), state(fitted(numbers, y, name="mlp")))
    net.save(tmp_path / "model")
    loaded = md.load(tmp_path / "model", threads=1)
    assert_close(loaded.predict(frame.iloc[:, ::-1].assign(note="text")), net.predict(numbers))
    with pytest.raises(md.InputError, match="no column 'rooms'"):
        net.predict(frame.rename(columns={"rooms": "doors"}))
    with pytest.raises(md.InputError, match="the column 'size' has text"):
        net.predict(frame.assign(size="large"))
    with pytest.raises(md.InputError, match=r"takes \(samples, 3\)"):
        net.predict(numbers[:, :1])
    assert net.evaluate([(frame.iloc[:, ::-1], y)]) == net.evaluate(numbers, y)
    targets = pandas.DataFrame(y, columns=["price", "days"])
    with pytest.raises(md.InputError, match="epochs"):
        (net := build("mlp")).fit(frame.add_prefix("other "), targets, epochs=0)
    md.Trainer(net, frame, targets, md.Settings(), progress=False).run()
    assert net.evaluate(frame.iloc[:, ::-1], targets.iloc[:, ::-1]) == net.evaluate(numbers, y)
    labels = pandas.Series(np.array(NAMES)[np.arange(16) % 4], dtype="category")
    assert fitted(data(build(), 16)[0], labels).class_names == NAMES


def test_a_share_that_is_held_out_is_never_trained_on(monkeypatch):
    seen = []
    monkeypatch.setattr("minidnn.Trainer.run", lambda run: seen.extend([split.samples for split in run._data.splits]))
    x, y = data(build(), 40)
    fitted(np.tile(x, (3, 1, 1, 1)), np.tile(y, 3), validation=0.25)
    trained, held = ({row.tobytes() for row in samples.take(slice(None))} for samples in seen)
    assert (len(trained), len(held), trained & held) == (30, 10, set())


def test_classify_takes_paths_bytes_and_images(tmp_path):
    x = data(build(), 8)[0]
    net = fitted(x, np.array(NAMES)[np.arange(8) % 4])
    Image.fromarray(x[0]).save(tmp_path / "a.png")
    Image.fromarray(x[1]).save(file := io.BytesIO(), "png")
    results = net.classify([tmp_path / "a.png", file.getvalue(), Image.fromarray(x[2])])
    for result, row in zip(results, net.predict(x[:3]), strict=True):
        assert (result.label, result.probability) == (NAMES[row.argmax()], pytest.approx(row.max()))
        assert result.probabilities == pytest.approx(dict(zip(NAMES, row, strict=True)))
        assert list(result.probabilities.values()) == sorted(result.probabilities.values(), reverse=True)
    assert net.classify(str(tmp_path / "a.png"))[0].label == results[0].label
    with pytest.raises(md.InputError) as caught:
        net.classify([b"no picture" * 1000])
    assert len(str(caught.value)) < 200


def test_several_labels_are_scored_as_the_kernel_trains_them(target):
    net = md.Network([md.Dense(3)], 5, loss="binary_cross_entropy", **target.where)
    x = np.random.default_rng(0).normal(size=(40, 5))
    y = x[:, :3] > 0.3
    trained = net.fit(x, y, optimizer=md.SGD(0), progress=False)[0]
    chances = 1 / (1 + np.exp(-net.logits(x).astype(float)))
    assert_close(net.predict(x), chances)
    wanted = -np.log(np.where(y, chances, 1 - chances)).mean(), ((chances > 0.5) == y).mean()
    metrics = net.evaluate(x, y)
    assert (metrics.loss, metrics.accuracy) == pytest.approx(wanted)
    assert (trained.loss, trained.accuracy) == pytest.approx(wanted, rel=1e-4)
    net.fit(x, y, epochs=15, optimizer=md.SGD(1), class_weights="balanced", progress=False)
    assert net.evaluate(x, y).balanced_accuracy > 0.9


def planted(count, seed):
    """Noise with a red, green or blue square somewhere in it, and that square's corner."""
    generator = np.random.default_rng(seed)
    x, y = generator.integers(0, 128, (count, 24, 24, 3), np.uint8), np.arange(count) % 3
    corners = generator.integers(0, 5, (count, 2)) * 4
    for image, label, (row, column) in zip(x, y, corners, strict=True):
        image[row : row + 8, column : column + 8, label] = 255
    return x, y, corners


def convolutional():
    block = md.Residual([md.Conv(8, 3, padding="same"), md.BatchNorm(), md.ReLU()])
    return [md.Conv(8, 3), md.BatchNorm(), md.ReLU(), md.MaxPool(2), block, md.GlobalAvgPool(), md.Dense(3)]


def flattening():
    return [md.Conv(8, 5, 2), md.Arctan(), md.Conv(8, 3), md.Arctan(), md.Dense(3)]


def transformer():
    attending = md.Residual([md.LayerNorm(), md.Attention(2)])
    mixing = md.Residual([md.LayerNorm(), md.Conv(32, 1), md.GELU(), md.Conv(16, 1)])
    start = [md.PatchEmbedding(16, 4), md.PositionEmbedding()]
    return [*start, *[attending, mixing] * 2, md.LayerNorm(), md.ClassToken(), md.Dense(3)]


@pytest.mark.parametrize("layers", [convolutional, flattening, transformer])
def test_the_heat_map_lands_on_a_planted_object(layers):
    net = md.Network(layers(), (24, 24, 3), init=md.Xavier(), threads=1, class_names=["red", "green", "blue"])
    net.fit(*planted(256, 0)[:2], epochs=6, batch_size=16, optimizer=md.AdamW(0.003), progress=False)
    x, y, corners = planted(40, 1)
    assert net.evaluate(x, y).accuracy > 0.9
    maps = net.heat_map(x)
    assert maps.shape == (40, 24, 24) and maps.min() >= 0 and (maps.max(axis=(1, 2)) == 1).all()
    hottest = np.stack(np.unravel_index(maps.reshape(40, -1).argmax(axis=1), (24, 24)), axis=1)
    assert ((hottest >= corners) & (hottest < corners + 8)).all(axis=1).mean() > 2 / 3  # By chance, a ninth.
    np.testing.assert_array_equal(net.heat_map(x, np.array(net.class_names)[y]), net.heat_map(x, y))
    assert not np.array_equal(net.heat_map(x, "red"), net.heat_map(x, y))


def test_a_heat_map_needs_a_grid():
    net = md.Network([md.Dense(2)], (4, 4, 1))
    with pytest.raises(md.InputError, match="needs a network that starts with a convolution"):
        net.heat_map(data(net, 1)[0])


def test_a_notebook_shows_the_curves_with_the_best_epoch():
    net = build()
    x, y = data(net, 8)
    history = net.fit(x, y, epochs=2, validation=(x, y), progress=False)
    figure = history.plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert list(figure.axes[0].lines[-1].get_xdata()) == [history.best.number] * 2
