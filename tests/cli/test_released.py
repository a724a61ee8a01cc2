"""Run folders that a released version wrote open, evaluate, predict and resume as they did then."""

import json
from pathlib import Path

import numpy as np
import pytest

import minidnn as md
from tests import released
from tests.cli.test_train import metrics

pytestmark = pytest.mark.usefixtures("no_plots")

TASKS = ["classes", "regression"]


@pytest.fixture(autouse=True)
def old_runs(folder):
    released.unpack(folder)


def stored(path):
    return json.loads((released.FORMAT_1 / path).read_text())


def assert_predicts_as_released(run, task, tolerance):
    x, _ = released.pictures() if task == "classes" else released.table()
    for name, expected in stored("predictions.json")[task].items():
        net = md.load(f"{run}/{name}.safetensors", device="cpu", precision="fp32")
        np.testing.assert_allclose(net.predict(x[:6]), expected, rtol=tolerance)


@pytest.mark.parametrize("task", TASKS)
def test_the_models_predict_and_evaluate_as_they_did(cli, task):
    assert_predicts_as_released(f"{task}-finished", task, 1e-5)
    report = json.loads(cli("eval", f"{task}-finished", "--json", "--precision", "fp32").out)
    result = stored(f"{task}-finished/result.json")
    assert (report["split"], report["accuracy"]) == ("validation", result["val_accuracy"])
    assert report["loss"] == pytest.approx(result["val_loss"], rel=1e-5)


def test_predict_reads_the_photos_as_it_did(cli):
    photos = [f"photos/{released.CLASSES[number % 3]}/{number}.png" for number in range(6)]
    lines = cli("predict", "classes-finished", *photos, "--json", "--precision", "fp32").out.splitlines()
    found = [json.loads(line)["probabilities"] for line in lines]
    np.testing.assert_allclose(found, stored("predictions.json")["classes"]["best"], rtol=1e-5)


@pytest.mark.parametrize("state", ["stopped", "finished"])
@pytest.mark.parametrize("task", TASKS)
def test_a_run_resumes_to_the_finished_result(cli, task, state):
    """Another instruction set sums in another order, so some thirty steps agree closely and not to the bit."""
    run = f"{task}-{state}"
    cli("train", "--resume", run)
    result, expected = json.loads(Path(run, "result.json").read_text()), stored(f"{task}-finished/result.json")
    for key in ("epochs", "best_epoch", "val_accuracy", "val_loss"):
        assert result[key] == (expected[key] and pytest.approx(expected[key], rel=1e-3))
    losses = [[float(row["loss"]) for row in metrics(path)] for path in (run, released.FORMAT_1 / f"{task}-finished")]
    np.testing.assert_allclose(*losses, rtol=1e-3)
    assert_predicts_as_released(run, task, 1e-3)


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(cli):
    for name in ("best.safetensors", "last.safetensors", "metrics.csv"):
        Path("classes-stopped", name).unlink()
    cli("train", "--resume", "classes-stopped")
    assert len(metrics("classes-stopped")) == 6
