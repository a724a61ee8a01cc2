"""photos.yaml, from the command line, on a tiny backbone."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minidnn as md
from minidnn.config import Config
from tests.cli.conftest import cli  # noqa: F401
from tests.hub import cases

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def picture(path, colour, generator):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((generator.integers(-40, 40, (40, 30, 3)) + colour).astype(np.uint8)).save(path)


@pytest.fixture
def train(cli, tiny, tmp_path, monkeypatch):  # noqa: F811
    """Runs the recipe, and returns what it printed and its result."""
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    for split, counts in {"train": (30, 10, 3), "test": (3, 3, 3)}.items():
        for (name, colour), count in zip(COLOURS.items(), counts, strict=True):
            for index in range(count):
                picture(Path("photos", split, name, f"{index}.png"), colour, generator)
    usual = ["photos.yaml", f"start.model={tiny('dinov2')}", "data.source=photos", "device=cpu", "threads=1"]

    def run(out, *overrides):
        outcome = cli("train", *usual, f"out={out}", *overrides)
        return outcome.err, json.loads(Path(out, "result.json").read_text())

    return run


def test_its_backbone_is_pinned_to_one_that_ci_checks():
    assert Config.load("photos.yaml").start in cases.REAL


def test_a_second_run_computes_no_features_and_the_model_stands_alone(train, cli):  # noqa: F811
    printed, result = train("first")
    assert "features of 43 samples" in printed and "features of 9 samples" in printed
    assert (result["test_accuracy"], result["balanced"], result["epochs"]) == (1, True, 1)
    assert "features" not in train("second", "seed=1")[0]

    Path("dinov2/model.safetensors").unlink()
    net = md.load("first", device="cpu", threads=1)
    test = md.data.load_split("photos", net.input_shape, classes=net.class_names, rule=net.image_fit)
    assert net.evaluate(test.x, test.y).loss == pytest.approx(result["test_loss"], abs=1e-3)
    assert "100.00%" in cli("eval", "first").out
    cli("train", "--resume", "first")
    assert json.loads(Path("first/result.json").read_text())["test_loss"] == pytest.approx(result["test_loss"])


def test_more_epochs_tune_the_backbone_too(train):
    result = train("tuned", "train.epochs=2")[1]
    assert (result["test_accuracy"], result["epochs"]) == (1, 2)
    before, after = (md.load(path, device="cpu").parameters() for path in ("dinov2", "tuned/last.safetensors"))
    changes = [np.abs(after[name] - before[name]).max() for name in before]
    assert 0 < min(changes) <= max(changes) < 2e-3


@pytest.mark.parametrize(("loss", "figure"), [("mse", "val_r2"), ("binary_cross_entropy", "val_accuracy")])
def test_it_serves_numbers_and_several_labels(train, loss, figure):
    generator, lines = np.random.default_rng(0), ["file,red,green"]
    for index in range(60):
        has = generator.integers(0, 2, 2)
        picture(Path("mixed", f"{index}.png"), (*(50 + 150 * has), 100), generator)
        lines.append(",".join([f"{index}.png", *map(str, has * 1000.5 if loss == "mse" else has)]))
    Path("mixed/labels.csv").write_text("\n".join(lines))
    overrides = ["data.source=mixed/labels.csv", "data.label_columns=[red, green]", "data.validation=12"]
    assert train("run", *overrides)[1][figure] > 0.95
