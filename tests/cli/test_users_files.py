"""No command writes over a file that it cannot make again."""

import json
from pathlib import Path

import numpy as np
import pytest

import minidnn as md
from minidnn.config import Config
from minidnn.training.feed import Feed
from tests.cli.samples import TINY, bars
from tests.cli.test_train import train

pytestmark = pytest.mark.usefixtures("no_plots")


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def refusal(cli, folder, *command):
    """The message of a command that must fail, and leave the folder as it was."""
    before = contents(folder)
    err = cli(*command, code=1).err
    assert contents(folder) == before
    return err


@pytest.mark.parametrize("kept", [(), ("best.safetensors",), ("best.safetensors", "metrics.csv", "result.json")])
def test_resume_on_a_finished_run_without_its_checkpoint(cli, kept):
    train("out=run")
    for file in Path("run").iterdir():
        if file.name not in ("config.yaml", *(kept or ["metrics.csv"])):
            file.unlink()
    assert "no last.safetensors" in refusal(cli, "run", "train", "--resume", "run")


@pytest.mark.parametrize("own", ["config", "comment", "metrics.csv", "result.json"])
def test_resume_on_ones_own_folder(cli, own):
    resolved = Config.load("tiny.yaml").to_yaml()
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text({"config": TINY, "comment": f"# Mine.\n{resolved}"}.get(own, resolved))
    if "." in own:
        Path("mine", own).write_text("mine")
    assert "not a stopped run" in refusal(cli, "mine", "train", "--resume", "mine")
    assert "not an empty folder" in refusal(cli, "mine", "train", "tiny.yaml", "out=mine")


def test_resume_makes_a_lost_best_model_again_from_the_checkpoint(cli):
    train("out=run", "data.validation=0")
    best = Path("run/best.safetensors").read_bytes()
    Path("run/best.safetensors").unlink()
    cli("train", "--resume", "run")
    assert Path("run/best.safetensors").read_bytes() == best


def test_resume_refuses_a_run_whose_best_model_is_gone_for_good(cli):
    (x, y), (held, labels) = bars(60, seed=0), bars(30, seed=1)
    np.savez("tiny.npz", x_train=x, y_train=y, x_val=held, y_val=(labels + 1) % 3)  # Each epoch is worse.
    assert train("out=run").best_epoch == 1
    Path("run/best.safetensors").unlink()
    assert "lost its best model, that of epoch 1" in refusal(cli, "run", "train", "--resume", "run")


def test_a_sweep_does_not_train_over_a_trials_model(cli):
    cli("sweep", "tiny.yaml", "seed=0,1", "out=grid")
    for name in ("last.safetensors", "result.json"):
        Path("grid/trial-2", name).unlink()
    assert "no last.safetensors" in refusal(cli, "grid", "sweep", "--resume", "grid")


def test_a_run_that_fails_before_its_first_checkpoint_leaves_its_folder_free(cli, monkeypatch):
    def no_memory(*_):
        raise md.OutOfMemoryError("a batch size of 8 fits")

    with monkeypatch.context() as patch:
        patch.setattr(Feed, "run", no_memory)
        assert "8 fits" in cli("train", "tiny.yaml", "out=run", code=1).err
    assert "diverged" in cli("train", "tiny.yaml", "out=run", "train.lr=1e30", code=1).err
    cli("train", "tiny.yaml", "out=run", "train.batch_size=8")
    assert Config.load("run/config.yaml").settings().batch_size == 8
    assert json.loads(Path("run/result.json").read_text())["epochs"] == 3


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("eval", "classes.csv"),
        ("eval", "confusion.png"),
        ("gradients", "gradients.csv"),
        ("gradients", "gradients.png"),
    ],
)
def test_only_an_earlier_report_is_replaced(cli, command, name):
    train("out=run")
    Path("mine").mkdir()
    Path("mine", name).write_text("name,teacher\n")
    assert f"{name} is not from an earlier report" in refusal(cli, "mine", command, "run", "--out", "mine")
    Path("mine", name).rename("mine/notes.csv")
    cli(command, "run", "--out", "mine")
    Path("mine", name).touch()  # The picture, which this test does not draw.
    cli(command, "run", "--out", "mine")
    assert Path("mine/notes.csv").read_text() == "name,teacher\n"


def test_only_an_earlier_export_is_replaced(cli):
    train("out=run")
    Path("mine.onnx").write_bytes(b"\x08\x08\x12\x07pytorch")
    assert "not an earlier export" in refusal(cli, ".", "export", "run", "mine.onnx")
    for _ in range(2):
        cli("export", "run", "ours.onnx")
