"""Runs that are stopped, killed, short of disk or diverging lose nothing that they had saved."""

import errno
import itertools
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minidnn as md
from minidnn import runs
from minidnn.config import Config
from minidnn.formats import modelfile
from minidnn.nn.losses import Metrics
from minidnn.runs import saving as checkpoints
from tests.cli.test_train import metrics, train

pytestmark = pytest.mark.usefixtures("no_plots")

# Everything that has state or draws random numbers.
RECIPE = (
    "layers=[conv: {filters: 4, size: 3}, batch_norm, relu, dropout: 0.2, dense: classes]",
    "train.optimizer=adamw",
    "train.augment={shift: 1, flip: true}",
    "train.average=0.8",
    "train.schedule.plateau={patience: 1, threshold: 0.9}",
)


@pytest.fixture
def every_epoch(monkeypatch):
    """Save after each epoch, however short."""
    monkeypatch.setattr(checkpoints, "SAVING_SHARE", math.inf)


def outcome(folder):
    """All of a run but its timings."""
    rows = [{**row, "seconds": None} for row in metrics(folder)]
    last = {name: np.array(array) for name, array in modelfile.read(Path(folder, "last.safetensors")).tensors.items()}
    return rows, last, Path(folder, "best.safetensors").read_bytes(), sorted(p.name for p in Path(folder).iterdir())


@pytest.mark.usefixtures("every_epoch")
def test_a_kill_between_any_two_writes(monkeypatch):
    """Files change by renames alone, so the folder before each rename is all that a kill can leave."""
    rename, numbers = Path.replace, itertools.count()

    def copy_then_rename(source, target):
        shutil.copytree("whole", f"killed/{next(numbers)}")
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_then_rename)
        train(*RECIPE, "out=whole")
    assert next(numbers) >= 10
    for folder in Path("killed").iterdir():
        if (folder / "config.yaml").exists():
            runs.resume(folder, progress=False)
        else:
            train(*RECIPE, f"out={folder}")
        np.testing.assert_equal(outcome(folder), outcome("whole"))


def test_saving_several_epochs_at_once_gives_the_same_files(monkeypatch):
    third_is_best = itertools.cycle(Metrics(1.0, accuracy) for accuracy in (0.0, 0.0, 1.0, 0.0, 0.0, 0.0))
    monkeypatch.setattr(md.Trainer, "_measure", lambda *_: next(third_is_best))
    folders = []
    for share in (1e-9, math.inf):
        monkeypatch.setattr(checkpoints, "SAVING_SHARE", share)
        result = train(*RECIPE, "train.epochs=6")
        assert result.best_epoch == 3
        folders.append(result.folder)
    np.testing.assert_equal(*map(outcome, folders))


@pytest.mark.parametrize(("function", "call"), [("describe", 3), ("write", 3), ("write", 4)])
@pytest.mark.usefixtures("every_epoch")
def test_a_second_ctrl_c_while_saving(monkeypatch, function, call):
    real, calls = getattr(modelfile, function), itertools.count(1)

    def interrupted(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(modelfile, function, interrupted)
        train(*RECIPE, "train.epochs=2", "data.validation=0", "out=run")
    runs.resume("run", progress=False)
    np.testing.assert_equal(outcome("run"), outcome(train(*RECIPE, "train.epochs=2", "data.validation=0").folder))


# The command, which halts itself a few steps into its second epoch, so that the signal finds it there on any machine.
HALTING = """
import itertools, signal
from minidnn import cli
from minidnn.training import feed
from minidnn.training import trainer
trainer.TICK_SECONDS, run, ticks = 0, feed.Feed.run, itertools.count()
feed.Feed.run = lambda *arguments: (next(ticks) == 9 and signal.raise_signal(signal.SIGSTOP)) or run(*arguments)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` turns it off.
cli.main()
"""


@pytest.mark.parametrize(
    ("stop", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_a_real_process_is_stopped_and_resumed(cli, stop, code):
    command = [sys.executable, "-c", HALTING, "train", "tiny.yaml", *RECIPE, "out=stopped"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            assert "still going" in cli("train", "--resume", "stopped", code=1).err
            process.send_signal(stop)
        finally:
            process.send_signal(signal.SIGCONT)
        err = process.stderr.read()
    assert process.returncode == code
    assert "Traceback" not in err
    assert ("minidnn train --resume stopped" in err) == (stop != signal.SIGKILL)
    step = md.load("stopped/last.safetensors").step  # An epoch has seven.
    assert step == 7 if stop == signal.SIGKILL else step in (10, 11)
    cli("train", "--resume", "stopped")
    np.testing.assert_equal(outcome("stopped"), outcome(train(*RECIPE).folder))


@pytest.mark.usefixtures("every_epoch")
def test_a_full_disk_keeps_the_last_checkpoint(cli, monkeypatch):
    sync = os.fsync

    def full_after_one_epoch(descriptor):
        if Path("full/metrics.csv").exists() and not os.path.isdir(descriptor):  # noqa: PTH112
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_after_one_epoch)
        err = cli("train", "tiny.yaml", *RECIPE, "out=full", code=1).err
    assert ".safetensors: No space left on device" in err
    assert "the last good checkpoint is" in err
    assert len(metrics("full")) == 1
    cli("train", "--resume", "full")
    np.testing.assert_equal(outcome("full"), outcome(train(*RECIPE).folder))


def test_divergence_keeps_the_last_good_checkpoint(cli):
    unstable = ("layers=[dense: 8, dense: classes]", "loss=mse", "train.lr=0.5", "train.batch_size=120")
    err = cli("train", "tiny.yaml", *unstable, "train.epochs=50", "train.schedule=constant", "out=run", code=1).err
    assert "step" in err
    assert "lower" in err
    assert "the last good checkpoint is" in err
    assert 1 <= len(metrics("run")) < 50
    assert not Path("run/result.json").exists()
    for name in ("best", "last"):
        assert all(np.isfinite(array).all() for array in md.load(f"run/{name}.safetensors").parameters().values())


def test_resume_refuses_changed_data_and_follows_moved_data(cli):
    train("out=run")
    before = outcome("run")
    arrays = dict(np.load("tiny.npz"))
    Path("tiny.npz").rename("moved.npz")
    arrays["x_train"][57, 3, 3] += 1
    np.savez("tiny.npz", **arrays)
    assert "not the data that run was trained on" in cli("train", "--resume", "run", code=1).err
    cli("train", "--resume", "run", "data.source=moved.npz")
    np.testing.assert_equal(outcome("run"), before)
    assert Config.load("run/config.yaml").source.name == "moved.npz"


def test_what_else_resume_refuses(cli):
    train("out=run")
    assert "not a run folder" in cli("train", "--resume", "nowhere", code=1).err
    assert "can change only" in cli("train", "--resume", "run", "train.lr=1", code=1).err
    assert "leave CONFIG out" in cli("train", "tiny.yaml", "--resume", "run", code=2).err
    config = Path("run/config.yaml").read_text()
    for old, new in (("lr: 0.05", "lr: 0.5"), ("filters: 4", "filters: 5")):
        Path("run/config.yaml").write_text(config.replace(old, new))
        assert "error: " in cli("train", "--resume", "run", code=1).err
    Path("run/config.yaml").write_text(config)
    Path("run/last.safetensors").write_bytes(Path("run/last.safetensors").read_bytes()[:-9])
    assert "last.safetensors" in cli("train", "--resume", "run", code=1).err
