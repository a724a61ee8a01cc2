"""The command line under mpiexec."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minidnn as md
from tests import tools
from tests.cli.test_train import train

pytestmark = pytest.mark.usefixtures("no_plots")


def on_two_ranks(*arguments):
    command = [tools.mpiexec(), "-n", "2", sys.executable, "-m", "minidnn", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, stdin=subprocess.DEVNULL)


def test_one_rank_prints_and_writes():
    job = on_two_ranks("train", "tiny.yaml", "precision=fp32")
    assert job.returncode == 0, job.stderr
    assert (job.stdout.count("Test accuracy"), job.stderr.count("epoch 3/3"), job.stderr.count("data:")) == (1, 1, 1)
    assert [folder.name for folder in Path("runs").iterdir()] == ["tiny-1"]
    assert json.loads(Path("runs/tiny-1/result.json").read_text())["test_accuracy"] == 1
    alone = md.load(f"{train('precision=fp32').folder}/last.safetensors").parameters()
    for name, array in md.load("runs/tiny-1/last.safetensors").parameters().items():
        np.testing.assert_allclose(array, alone[name], atol=1e-4)


def test_ranks_resume_a_run_of_one():
    run = Path(train().folder)
    (run / "result.json").unlink()
    job = on_two_ranks("train", "--resume", run)
    assert job.returncode == 0, job.stderr
    assert json.loads((run / "result.json").read_text())["epochs"] == 3


@pytest.mark.parametrize(("override", "words"), [("train.lr=x", "must be a number"), ("out=.", "not an empty folder")])
def test_a_fault_on_all_ranks_or_on_the_first_ends_the_job(override, words):
    job = on_two_ranks("train", "tiny.yaml", override)
    assert job.returncode != 0
    assert words in job.stderr
    assert "Traceback" not in job.stderr
