"""Grid search, alone and on two ranks."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minidnn as md
from minidnn import runs, sweep
from minidnn.config import Config
from minidnn.sweep import plot
from minidnn.sweep.grid import split_values
from minidnn.util import figures as saving
from tests import tools
from tests.cli.samples import bars
from tests.core.examples import assert_same_bits

GRID = ["train.lr=1e30,0.0001,0.05", "seed=0,1", "train.epochs=2"]


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Even building a trial's figure takes longer than its training."""
    monkeypatch.setattr(md.History, "plot", lambda *_, **__: None)
    save = saving.save
    monkeypatch.setattr(
        saving, "save", lambda figure, path: figure and Path(path).parent.name == "drawn" and save(figure, path)
    )


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def figures(ranking):
    return [(trial.values, trial.val_accuracy, trial.val_loss, trial.failure) for trial in ranking.trials]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1, 2,3", ["1", "2", "3"]),
        ("[1, 2],{a: [3, 4], b: ']'}", ["[1, 2]", "{a: [3, 4], b: ']'}"]),
        ("'a,b',anna's,c", ["a,b", "anna's", "c"]),
    ],
)
def test_values_are_split_outside_brackets_and_quotes(text, values):
    assert split_values(text) == values


def test_it_ranks_over_seeds_and_goes_on_after_divergence(cli):
    out = cli("sweep", "tiny.yaml", *GRID, "out=drawn").out
    assert "Best: train.lr=0.05" in out
    settings, trials = table("drawn/results.csv"), table("drawn/trials.csv")
    assert [(row["train.lr"], row["failed"]) for row in settings] == [("0.05", "0"), ("0.0001", "0"), ("1e30", "2")]
    assert ["diverged" in row["failure"] for row in trials] == [True] * 2 + [False] * 4
    assert Image.open("drawn/sweep.png").format == Image.open("drawn/curves.png").format == "PNG"
    ranking = sweep.Ranking(Path(), [sweep.Trial(Path(f"drawn/trial-{n}"), {"seed": str(n)}) for n in (1, 5, 6)])
    losses = [[float(row["loss"]) for row in table(f"drawn/trial-{number}/metrics.csv")] for number in (5, 6)]
    lines = plot.curves(ranking).axes[0].lines
    np.testing.assert_allclose(lines[0].get_ydata(), np.mean(losses, axis=0))

    alone = [runs.train(Config.load("tiny.yaml", ["train.epochs=2", f"seed={seed}"])).val_loss for seed in (0, 1)]
    assert float(settings[0]["val_loss"]) == pytest.approx(np.mean(alone))
    assert float(settings[0]["val_loss_std"]) == pytest.approx(np.std(alone, ddof=1))
    assert runs.train(Config.load("drawn/best.yaml")).val_loss == alone[0]


def test_the_order_of_settings():
    def trial(name, seed, accuracy=None, loss=None):
        return sweep.Trial(Path(), {"key": name, "seed": seed}, accuracy, loss, failure=None if loss else "diverged")

    trials = [trial("unstable", "0", 1.0, 0.1), trial("unstable", "1"), trial("worse", "0", 0.5, 0.1)]
    trials += [trial("tied", "0", 0.75, 0.9), trial("$best", "0", 0.5, 0.5), trial("$best", "1", 1.0, 0.5)]
    assert [s.values["key"] for s in sweep.Ranking(Path(), trials).settings] == ["$best", "tied", "worse", "unstable"]
    regression = sweep.Ranking(Path(), [trial("a", "0", loss=2.0), trial("b", "0", loss=1.0)])
    assert (regression.best.label, regression.measure) == ("key=b", "val_loss")


def test_balanced_accuracy_ranks_once_a_trial_balances_its_classes(cli):
    x, y = bars(90, seed=0)
    np.savez("tiny.npz", x=x, y=np.minimum(y, 1))
    assert "balanced" in cli("sweep", "tiny.yaml", "train.class_weights=null,auto", "out=grid").out
    assert all(row["val_balanced_accuracy"] for row in table("grid/results.csv"))
    trials = [
        sweep.Trial(Path(), {"key": "majority"}, 0.95, 0.1, val_balanced_accuracy=0.5),
        sweep.Trial(Path(), {"key": "both"}, 0.9, 0.2, val_balanced_accuracy=0.9, balanced=True),
    ]
    assert sweep.Ranking(Path(), trials).best.label == "key=both"


def test_a_stopped_sweep_resumes_to_the_same_result(cli, monkeypatch):
    grid = ["train.lr=1e30,0.05", "train.momentum=0,0.9"]
    whole = sweep.run("tiny.yaml", grid, progress=False)
    save = md.Trainer.save

    def interrupted(trainer, path, extra):
        save(trainer, path, extra)
        if path.parent.name == "trial-4":
            trainer.interrupt()

    with monkeypatch.context() as patch:
        patch.setattr(md.Trainer, "save", interrupted)
        assert "minidnn sweep --resume cut" in cli("sweep", "tiny.yaml", *grid, "out=cut", code=130).err
    assert not Path("cut/trial-4/result.json").exists()
    assert "already holds a sweep" in cli("sweep", "tiny.yaml", *grid, "out=cut", code=1).err
    assert "can change only" in cli("sweep", "--resume", "cut", "train.lr=1", code=1).err

    Path("tiny.yaml").unlink()
    Path("tiny.npz").rename("moved.npz")
    np.savez("tiny.npz", **dict(zip(("x_train", "y_train"), bars(120, seed=5), strict=True)))
    assert "not the data" in cli("sweep", "--resume", "cut", code=1).err
    assert "1 of 4 trials to run" in cli("sweep", "--resume", "cut", "data.source=moved.npz").err
    assert figures(sweep.resume("cut", ["data.source=moved.npz"])) == figures(whole)
    assert_same_bits(md.load("cut/trial-4").parameters(), md.load(whole.folder / "trial-4").parameters())


def test_when_every_trial_fails(cli):
    assert "every trial" in cli("sweep", "tiny.yaml", "train.lr=1e30,1e31", "out=all", code=1).err
    assert len(table("all/trials.csv")) == 2
    assert not Path("all/best.yaml").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train.lr=0.1"], "nothing to sweep"),
        (["train.lr"], "key=a,b,c"),
        (["train.lr=0.1,x"], "override 'train.lr=x'"),
        (["train.lr=0.1,"], "empty"),
        (["train.lr=0.1,0.1"], "twice"),
        (["seed=0,1", "seed=2"], "twice"),
        (["train.momentun=0,0.9"], "did you mean 'momentum'"),
        (["out=a,b"], "one value"),
        (["seed=0,1", "out=."], "not an empty folder"),
        (["data.validation=0.1,0"], "no validation split"),
        (["layers.-1.dense.units=classes,7"], "has 7 outputs"),
        ([f"{key}={','.join(map(str, range(1, 41)))}" for key in ("seed", "train.epochs")], "1,600 trials"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(cli, folder, arguments, words):
    assert words in cli("sweep", "tiny.yaml", *arguments, code=1).err
    assert {path.name for path in folder.iterdir()} - {"cache"} == {"tiny.yaml", "tiny.npz"}


@pytest.mark.parametrize("plan", [None, "{", "[]", '{"trials": {"../x": {}}, "data": {}}', '{"trials": 1, "data": 1}'])
def test_a_folder_that_is_no_sweep(cli, plan):
    if plan:
        Path("sweep.json").write_text(plan)
    assert ("damaged" if plan else "not a sweep") in cli("sweep", "--resume", ".", code=1).err


def test_ranks_share_the_trials():
    script = """if True:
        import minidnn
        from minidnn import parallel
        from minidnn.util import figures as saving
        from minidnn.sweep import plot
        from minidnn import runs
        from minidnn.cli import main
        rank, resume = parallel.world().rank, runs.resume
        minidnn.History.plot = plot.ranking = plot.curves = saving.save = lambda *_, **__: None
        runs.resume = lambda folder, *a, **k: (folder / f"rank-{rank}").touch() or resume(folder, *a, **k)
        main(["sweep", "tiny.yaml", "train.lr=0.05,1e30,0.01"])
    """
    command = [tools.mpiexec(), "-n", "2", sys.executable, "-c", script]
    job = subprocess.run(command, capture_output=True, text=True, timeout=300, stdin=subprocess.DEVNULL)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("Best: ") == 1
    (shared,) = Path("runs").iterdir()
    assert [path.name for path in sorted(shared.glob("*/rank-*"))] == ["rank-0", "rank-1", "rank-0"]
    assert [bool(row["failure"]) for row in table(shared / "trials.csv")] == [False, True, False]
    alone = runs.train(Config.load("tiny.yaml"))
    assert json.loads((shared / "trial-1/result.json").read_text())["val_loss"] == alone.val_loss
