"""What a config leaves to its data, and the figures and probabilities that come of it."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import minidnn as md
from minidnn import runs
from minidnn.config import Config
from minidnn.data import Split
from minidnn.nn.losses import BinaryCrossEntropy, CrossEntropy
from minidnn.study import confidence, reports
from tests.cli.samples import bars, class_folders
from tests.cli.test_mirrors import DOWN, LEFT, RIGHT, UP, arrows
from tests.cli.test_train import train

pytestmark = pytest.mark.usefixtures("no_plots")

# images.yaml, on small pictures.
SMALL = ["input=[32, 32, 3]", "device=cpu", "threads=1"]


def photo_recipe(cli, *overrides):
    return cli("train", "images.yaml", *SMALL, "data.source=set.npz", "out=run", *overrides)


def result(folder="run"):
    return json.loads(Path(folder, "result.json").read_text())


def test_the_photo_recipe_learns_left_from_right(cli):
    (x, y), (x_test, y_test) = arrows([LEFT, RIGHT], 64, seed=0), arrows([LEFT, RIGHT], 30, seed=1)
    np.savez("set.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    assert "not flipped" in photo_recipe(cli, "train.epochs=30").err
    assert result()["test_accuracy"] > 0.9
    assert (md.load("run").flip_average, Config.load("run/config.yaml").settings().augment.flip) == (False, False)


@pytest.mark.parametrize(
    ("turns", "overrides", "flip", "average"),
    [
        ([UP, DOWN], [], True, True),
        ([UP, DOWN], ["train.augment.flip=false"], False, False),
        ([LEFT, RIGHT], ["train.augment.flip=true"], True, False),
        ([LEFT, RIGHT], ["flip_average=true"], False, True),
    ],
)
def test_flips_are_chosen_only_where_they_are_left_open(turns, overrides, flip, average):
    Path("open.yaml").write_text(Config.load("images.yaml", [*SMALL, *overrides]).to_yaml())  # As a sweep does.
    config = Config.load("open.yaml").for_data(
        md.data.Dataset(Split("train", *arrows(turns, 20, 0)), classes=("a", "b"))
    )
    assert (config.settings().augment.flip, config.values.flip_average) == (flip, average)
    assert "auto" not in config.to_yaml().replace("epochs: auto", "").replace("precision: auto", "")


@pytest.mark.parametrize(("turns", "epochs"), [([UP, DOWN], 1), ([LEFT, RIGHT], 10)])
def test_a_pretrained_network_is_fine_tuned_where_its_features_would_not_do(turns, epochs):
    Path("open.yaml").write_text(Config.load("photos.yaml").to_yaml())
    dataset = md.data.Dataset(Split("train", *arrows(turns, 20, 0)), classes=("a", "b"))
    assert Config.load("open.yaml").for_data(dataset).settings().epochs == epochs


@pytest.mark.parametrize("overrides", [[], ["loss=mse"]])
def test_the_photo_recipe_serves_regression(cli, overrides):
    x, _ = arrows([UP], 60, seed=0)
    y = 300_000 + 1000 * x.mean(axis=(1, 2, 3))
    np.savez("set.npz", x=x, y=y)
    assert "Validation mean absolute error" in photo_recipe(cli, "train.epochs=2", "data.validation=20", *overrides).out
    report, net = json.loads(cli("eval", "run", "--json").out), md.load("run")
    held = md.data.load("set.npz", net.input_shape, validation=20, regression=True).validation
    errors = net.predict(held.x) - held.y
    assert report["mean_absolute_error"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    assert report["r2"] == pytest.approx(1 - np.square(errors).mean() / held.y.var(), rel=1e-3, abs=1e-4)
    assert result()["val_r2"] == pytest.approx(report["r2"])
    assert "R²" in cli("eval", "run").out
    Image.fromarray(x[0]).save("one.png")
    (header, (_, number)) = csv.reader(cli("predict", "run", "one.png", "--csv").out.splitlines())
    assert (header[0], float(number)) == ("path", pytest.approx(net.predict(x[:1])[0, 0]))
    assert "leave --top out" in cli("predict", "run", "one.png", "--top", 2, code=1).err


def test_several_labels_a_sample(cli):
    rng = np.random.default_rng(0)
    y = rng.random((150, 3)) < 0.4
    x = rng.integers(100, size=(150, 8, 8, 1)) + 150 * np.pad(y.repeat(2, 1), [(0, 0), (0, 2)])[..., None, None]
    np.savez("tiny.npz", x=x.astype(np.uint8), y=y)
    assert "labels (3): 0, 1, 2" in cli("train", "tiny.yaml", "train.epochs=12", "train.lr=0.2", "out=run").err
    assert md.load("run").loss == Config.load("run/config.yaml").values.loss.kind == "binary_cross_entropy"
    report = json.loads(cli("eval", "run", "--json").out)
    assert [label["average_precision"] for label in report["classes"]] == [1, 1, 1]
    assert "average" in cli("eval", "run").out
    for name, labels in (("both", [1, 0, 1]), ("none", [0, 0, 0])):
        Image.fromarray(x[(y == labels).all(axis=1)][0, ..., 0].astype(np.uint8)).save(f"{name}.png")
    _, *rows = csv.reader(cli("predict", "run", "both.png", "none.png", "--csv").out.splitlines())
    assert sorted(row[:2] for row in rows) == [["both.png", "0"], ["both.png", "2"], ["none.png", ""]]
    assert json.loads(cli("predict", "run", "none.png", "--json").out)["labels"] == []


@settings(max_examples=25)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4)), min_size=1, max_size=12))
def test_average_precision_is_the_sum_over_thresholds(samples):
    actual, scores = map(np.array, zip(*samples, strict=True))
    steps = [actual[scores >= least].mean() * actual[scores == least].sum() for least in np.unique(scores)]
    expected = pytest.approx(sum(steps) / actual.sum()) if actual.any() else None
    assert reports._class_figures("a", actual, scores > 2, scores / 4).average_precision == expected


def test_rare_classes_are_weighed_and_favoured_once(cli):
    x, y = bars(300, seed=0)
    kept = (y == 0) | (np.arange(300) < np.where(y == 1, 60, 12))
    np.savez("tiny.npz", x=x[kept], y=y[kept])
    out = cli("train", "tiny.yaml", "train.class_weights=auto", "data.validation=0", "out=run").err
    assert "rare classes weigh more" in out
    best, last = (md.load(f"run/{name}.safetensors").parameters()["dense1.bias"] for name in ("best", "last"))
    assert best[0] == last[0]
    assert 0 < (best - last)[1] < (best - last)[2]
    finished = Path("run/best.safetensors").read_bytes()
    Path("run/result.json").unlink()
    runs.resume("run", progress=False)
    assert Path("run/best.safetensors").read_bytes() == finished
    assert "Validation balanced accuracy" in cli("train", "tiny.yaml").out
    np.savez("tiny.npz", x=x, y=y)
    assert not train("train.class_weights=auto").balanced


@pytest.mark.parametrize("loss", [CrossEntropy(), BinaryCrossEntropy()])
@pytest.mark.parametrize("temperature", [0.4, 1.0, 2.5])
def test_the_temperature_that_made_the_labels_is_found(loss, temperature):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(3000, 4))
    if loss.task == "classes":
        targets = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    else:
        targets = (logits + rng.logistic(size=logits.shape) > 0).astype(np.float32)
    assert confidence.fit_temperature(loss, temperature * logits[None], targets) == pytest.approx(temperature, rel=0.06)


def test_the_calibration_error_by_hand():
    probabilities, came_true = np.array([0.9, 0.9, 0.9, 0.9, 0.5, 1.0]), np.array([1, 1, 0, 0, 1, 1], bool)
    assert confidence.calibration_error(probabilities, came_true) == pytest.approx((4 * 0.4 + 0.5) / 6)


def test_a_run_fits_a_temperature_where_it_has_enough_validation(cli):
    assert train("train.label_smoothing=0.3").temperature == 1
    fitted = train("train.label_smoothing=0.3", "data.validation=60", "train.epochs=6", "out=run")
    assert md.load("run").temperature == fitted.temperature < 0.6
    best, last = (json.loads(cli("eval", f"run/{name}.safetensors", "--json").out) for name in ("best", "last"))
    assert best["calibration_error"] < 0.05 < 0.15 < last["calibration_error"]
    assert best["loss"] == pytest.approx(fitted.test_loss)


def test_every_mistake_is_listed_and_output_fits_80_columns(cli):
    names = [f"a class with a very long name indeed, and the number {number}" for number in range(4)]
    class_folders("photos", names, count=20)
    Path("photos/notes.txt").touch()
    _, out, err = cli("train", "tiny.yaml", "data.source=photos", "train.lr=0", "out=run")
    assert "1 other file passed over" in err
    assert all(name in " ".join(err.split()) for name in names)
    accuracy = json.loads(cli("eval", "run", "photos", "--json").out)["accuracy"]
    out += cli("eval", "run", "photos").out + cli("summary", "images.yaml").out + cli("gradients", "run").out
    assert len(Path("run/best-eval/mistakes.csv").read_text().splitlines()) - 1 == round(80 * (1 - accuracy)) > 40
    assert max(map(len, out.splitlines())) <= 80


def test_summary_and_bench_take_a_model_and_notice_a_bad_start(cli):
    train("out=run")
    assert cli("summary", "run", "train.batch_size=16").out == cli("summary", "tiny.yaml").out
    assert "at batch 5" in cli("bench", "run/last.safetensors", "train.batch_size=5", "--repeats", 1).out
    assert "'start.model=gone': gone: no such file" in cli("summary", "tiny.yaml", "start.model=gone", code=1).err
    assert "is not that of the model" in cli("summary", "images.yaml", "start.model=run", code=1).err


def test_heat_maps_lie_on_what_decided(cli):
    net = md.Network([md.Conv(1, 1), md.ReLU(), md.GlobalAvgPool(), md.Dense(2)], (12, 12, 1), device="cpu")
    net.set_parameters({"conv1.weight": np.full((1, 1, 1, 1), 0.01), "dense1.weight": [[-1, 1]]})
    net.save("bright.safetensors")
    image = np.zeros((12, 12), np.uint8)
    image[2:4, 8:10] = 255
    for name in ("a", "b"):
        Path("new", name).mkdir(parents=True)
        Image.fromarray(image).save(f"new/{name}/1.png")
    cli("predict", "bright.safetensors", "new", "--heat-maps", "heat")
    assert sorted(map(str, Path("heat").rglob("*.png"))) == ["heat/a/1.png.heat.png", "heat/b/1.png.heat.png"]
    photo, heat = np.hsplit(np.asarray(Image.open("heat/a/1.png.heat.png").resize((24, 12), Image.Resampling.BOX)), 2)
    np.testing.assert_array_equal(photo[..., 0], image)
    np.testing.assert_array_equal(heat[..., 0] > 150, image > 0)  # The picture alone would reach 102.


def test_a_tables_columns_are_matched_by_name(cli):
    rows = np.random.default_rng(0).normal(size=(80, 2)) @ [[1, 0, 3], [0, 1, -1]]
    np.savetxt("first.csv", rows, delimiter=",", header="a,b,True", comments="")
    np.savetxt("turned.csv", rows[:, ::-1], delimiter=",", header="True,b,a", comments="")
    line = ["input=[2]", "layers=[dense: classes]", "data.label_columns=True", "train.epochs=20"]
    assert "numbers to predict (1): True" in cli("train", "tiny.yaml", *line, "data.source=first.csv", "out=run").err
    assert json.loads(cli("eval", "run", "turned.csv", "--json").out)["r2"] > 0.99
    assert train(*line, "data.source=turned.csv", "start.model=run", "train.lr=0").val_r2 > 0.99
    Path("run/best.safetensors").rename("alone.safetensors")
    report = cli("eval", "alone.safetensors", "turned.csv", "data.label_columns=True", "--json").out
    assert json.loads(report)["r2"] > 0.99
    assert "only keys such as" in cli("eval", "alone.safetensors", "turned.csv", "seed=1", code=2).err
