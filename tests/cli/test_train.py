"""`minidnn train` and its run folder."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minidnn as md
from minidnn import runs
from minidnn.config import Config
from tests.cli.samples import bars, class_folders


def metrics(folder):
    with Path(folder, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def train(*overrides):
    return runs.train(Config.load("tiny.yaml", overrides), progress=False)


def test_the_run_folder(cli):
    _, out, err = cli("train", "tiny.yaml", "train.epochs=4")
    run = Path("runs/tiny-1")
    files = [
        "best.safetensors",
        "config.yaml",
        "curves.png",
        "held-out.npy",
        "last.safetensors",
        "metrics.csv",
        "result.json",
    ]
    assert sorted(file.name for file in run.iterdir()) == files
    result, rows = json.loads((run / "result.json").read_text()), metrics(run)
    assert [row["epoch"] for row in rows] == ["1", "2", "3", "4"]
    assert result["train_seconds"] == pytest.approx(sum(float(row["seconds"]) for row in rows))
    assert result["val_loss"] == float(rows[result["best_epoch"] - 1]["val_loss"])
    x, y = bars(30, seed=1)
    assert result["test_accuracy"] == np.mean(md.load(run / "best.safetensors").predict(x).argmax(1) == y) == 1
    assert Config.load(run / "config.yaml").settings().epochs == 4
    assert Image.open(run / "curves.png").width > 400
    assert "Test accuracy: 100.00%" in out
    assert "108 train, 12 validation, 30 test" in err
    assert "cpu" in err
    assert result["precision"] == md.load(run).precision
    assert result["precision"] in err
    assert "\x1b" not in out + err
    assert "\r" not in out + err


@pytest.mark.usefixtures("no_plots")
class TestWithoutPlots:
    def test_it_trains_as_the_python_api_does(self):
        dataset = md.data.load("tiny.npz", (8, 8, 1))
        layers = [md.Conv(4, 3), md.Arctan(), md.MaxPool(2), md.Dropout(0.1), md.Dense(3)]
        net = md.Network(layers, (8, 8, 1), device="cpu", threads=1)
        options = {"epochs": 3, "batch_size": 16, "optimizer": md.SGD(lr=0.05), "schedule": md.Plateau()}
        net.fit(dataset.train.x, dataset.train.y, validation=(dataset.validation.x, dataset.validation.y), **options)
        np.testing.assert_equal(md.load(f"{train().folder}/last.safetensors").parameters(), net.parameters())

    def test_the_resolved_config_repeats_the_run_from_any_folder(self, monkeypatch):
        first = Path(train("seed=4", "train.augment.shift=1", "out=first").folder).absolute()
        monkeypatch.chdir(first)
        again = Path(runs.train(Config.load("config.yaml"), progress=False).folder)
        assert again == Path("runs/config-1")
        assert (again / "best.safetensors").read_bytes() == (first / "best.safetensors").read_bytes()

    def test_the_test_split_never_steers_training(self):
        first = train()
        arrays = dict(np.load("tiny.npz"))
        np.savez("tiny.npz", **{**arrays, "y_test": (arrays["y_test"] + 1) % 3})
        second = train()
        assert (first.test_accuracy, second.test_accuracy) == (1, 0)
        assert len({Path(run.folder, "best.safetensors").read_bytes() for run in (first, second)}) == 1

    @pytest.mark.parametrize(("factor", "words"), [(np.nan, "test x[0, 0, 0, 0] is nan"), (1 / 255, "another scale")])
    def test_a_bad_test_split_is_refused_before_training(self, cli, factor, words):
        arrays = dict(np.load("tiny.npz"))
        np.savez("tiny.npz", **{**arrays, "x_test": arrays["x_test"] * factor})
        assert words in cli("train", "tiny.yaml", code=1).err
        assert not Path("runs").exists()

    def test_the_test_figures_are_those_of_the_best_model_and_not_the_last(self):
        (x, y), (held, labels) = bars(60, seed=0), bars(30, seed=1)
        wrong = (labels + 1) % 3  # So every epoch is worse than the one before.
        alike = held.astype(np.float32) + 1e-4  # Copies would be left out.
        np.savez("tiny.npz", x_train=x, y_train=y, x_val=held, y_val=wrong, x_test=alike, y_test=wrong)
        result = train("train.epochs=9", "train.patience=2")
        assert (result.best_epoch, result.epochs) == (1, 3)
        assert result.test_loss == pytest.approx(float(metrics(result.folder)[0]["val_loss"]), rel=1e-4)

    def test_with_no_other_split_the_best_is_the_last(self):
        class_folders("photos", ["a", "b"])
        result = train("data.source=photos", "data.validation=0")
        written = json.loads(Path(result.folder, "result.json").read_text())
        assert (written["test_accuracy"], written["val_accuracy"], written["best_epoch"]) == (None, None, 3)
        assert metrics(result.folder)[0]["val_loss"] == ""

    def test_regression(self, cli):
        x = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
        y = x @ [[1, 0], [0, 2], [-1, 0], [0, 0]]
        np.savez("line.npz", x_train=x[:150], y_train=y[:150], x_test=x[150:], y_test=y[150:])
        line = ["input=[4]", "layers=[dense: classes]", "loss=mse", "data.source=line.npz", "train.epochs=15"]
        assert "Test loss" in cli("train", "tiny.yaml", *line).out
        report = json.loads(cli("eval", "runs/tiny-1", "--json").out)
        assert report["accuracy"] is None
        assert report["loss"] < 1e-3
        assert (
            "tiny.yaml:10: label smoothing" in cli("train", "tiny.yaml", *line, "train.label_smoothing=0.1", code=1).err
        )
        config = Config.load("tiny.yaml", [*line, "start.model=runs/tiny-1"])  # Going on keeps the last layer.
        np.testing.assert_equal(config.network_for(config.dataset()).parameters(), md.load("runs/tiny-1").parameters())
        assert "not images" in cli("predict", "runs/tiny-1", ".", code=1).err

    def test_no_run_overwrites_a_folder(self, cli):
        assert [train().folder for _ in range(2)] == ["runs/tiny-1", "runs/tiny-2"]
        Path("notes").mkdir()
        Path("notes/config.yaml").write_text("mine")
        before = {file: file.read_bytes() for file in Path("runs/tiny-1").iterdir()}
        assert "already holds a run" in cli("train", "tiny.yaml", "out=runs/tiny-1", "seed=1", code=1).err
        assert "not an empty folder" in cli("train", "tiny.yaml", "out=notes", code=1).err
        assert "not an empty folder" in cli("train", "tiny.yaml", "out=tiny.yaml", code=1).err
        assert "Not a directory" in cli("train", "tiny.yaml", "out=tiny.yaml/run", code=1).err
        assert {file: file.read_bytes() for file in Path("runs/tiny-1").iterdir()} == before
        assert Path("notes/config.yaml").read_text() == "mine"
        Path("empty").mkdir()
        assert train("out=empty").epochs == 3

    def test_starting_from_a_saved_model_on_other_classes(self, cli):
        first = md.load(f"{train().folder}/best.safetensors")
        class_folders("photos", ["yes", "no"])
        start = ["start.model=runs/tiny-1/best.safetensors", "data.source=photos"]
        for more in (["start.frozen=features"], ["start.frozen=[conv1]", "layers=null", "input=null"]):
            tuned = md.load(f"{train(*start, *more).folder}/best.safetensors")
            assert tuned.class_names == ("no", "yes")
            np.testing.assert_equal(tuned.parameters()["conv1.weight"], first.parameters()["conv1.weight"])
        thawed = md.load(f"{train(*start).folder}/best.safetensors")
        assert not np.array_equal(thawed.parameters()["conv1.weight"], first.parameters()["conv1.weight"])
        assert "tiny.yaml:2: 'layers' is not that" in cli("train", "tiny.yaml", *start, "layers.1=relu", code=1).err
        assert "override 'start.frozen=[conv]'" in cli("train", "tiny.yaml", *start, "start.frozen=[conv]", code=1).err

    def test_starting_from_a_saved_model_on_its_own_classes_keeps_the_last_layer(self):
        path = f"{train().folder}/best.safetensors"
        config = Config.load("tiny.yaml", [f"start.model={path}"])
        np.testing.assert_equal(config.network_for(config.dataset()).parameters(), md.load(path).parameters())
