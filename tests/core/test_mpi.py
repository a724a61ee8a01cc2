"""Data-parallel training on real local ranks."""

import os
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import minidnn as md
from minidnn import parallel
from minidnn.engine import devices
from minidnn.formats import modelfile
from tests import emulator, tools
from tests.core import mpi_job
from tests.core.examples import assert_close, assert_same_bits, state


def launch(ranks, job, folder):
    command = [tools.mpiexec(), "-n", str(ranks), sys.executable, "-m", mpi_job.__name__, job, folder]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "240"}
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=300)


def test_three_ranks_give_the_result_of_one(tmp_path):
    alone = mpi_job.start(callbacks=[lambda run, epoch: epoch.number == 1 and run.save(tmp_path / "one-rank")])
    history = alone.run()
    result = launch(3, "train", tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("epoch 3/3") == 2 and "3 ranks" in result.stderr  # Rank 0 alone prints.

    taken_over = mpi_job.start()
    taken_over.restore(tmp_path / "stopped")
    assert taken_over.net.step == 1
    taken_over.run()
    for net in (md.load(tmp_path / "whole"), md.load(tmp_path / "resumed"), taken_over.net):
        assert_close(state(net), state(alone.net), 1e-5)
    for theirs, ours in zip(modelfile.read(tmp_path / "whole").header["training"]["history"], history, strict=True):
        assert theirs | {"seconds": 0} == pytest.approx(vars(ours) | {"seconds": 0}, rel=1e-5)

    small = mpi_job.start(settings=mpi_job.SMALL_BATCHES)
    small.run()
    assert_close(state(md.load(tmp_path / "idle")), state(small.net), 1e-5)

    first, *others = (md.load(tmp_path / f"normed-{rank}") for rank in range(3))
    for other in others:
        assert other.step == 6
        assert_same_bits(state(other), state(first))


def test_a_rank_saves_the_weights_that_it_alone_has(tmp_path):
    result = launch(2, "save_apart", tmp_path)
    assert result.returncode == 0, result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["joint-0", "own-0", "own-1"]


@pytest.mark.parametrize(
    ("vendor", "trusted"), [("Open MPI/4", False), ("Open MPI/5", True), ("MPICH/4", True), ("Other/9", False)]
)
def test_device_pointers_go_only_to_an_mpi_whose_answer_is_about_this_run(vendor, trusted, monkeypatch):
    name, version = vendor.split("/")
    library = SimpleNamespace(get_vendor=lambda: (name, (int(version), 1, 6)), __file__="MPI.so")
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=library))
    module = runpy.run_module("minidnn.parallel.mpi")
    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(MPIX_Query_cuda_support=lambda: 1))
    assert module["_is_cuda_aware"]() == trusted


def test_gradients_pass_through_the_host_on_the_emulator(tmp_path):
    emulator.backend()  # Built here, where the ranks' time limit does not count it.
    result = launch(2, "train_on_the_emulator", tmp_path)
    assert result.returncode == 0, result.stderr
    alone = mpi_job.start(settings=replace(mpi_job.SETTINGS, epochs=1))
    alone.run()
    assert_close(state(md.load(tmp_path / "whole")), state(alone.net))


def test_ranks_that_pad_differently_are_refused(tmp_path):
    emulator.backend()
    result = launch(2, "mix_devices", tmp_path)
    assert result.returncode and "cannot train together" in result.stderr


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("fail_in_callback", "ZeroDivisionError"),
        ("catch_and_exit", "rank 0 left training: KeyboardInterrupt"),
        ("leave_early", "rank 1 exited while the others were at work"),
        ("differ", "the ranks differ in their network"),
    ],
)
def test_a_failing_rank_ends_the_job(job, message, tmp_path):
    result = launch(2, job, tmp_path)
    assert result.returncode and message in result.stderr and "TIMEOUT" not in result.stdout + result.stderr


def test_a_launcher_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(md.MinidnnError, match=r"minidnn\[mpi\].*pip install mpi4py"):
        parallel._launched.__wrapped__()


def test_a_lone_slurm_task_needs_no_mpi(monkeypatch):
    monkeypatch.setenv("PMIX_RANK", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert parallel._launched.__wrapped__().size == 1


def test_ranks_share_the_cores_and_take_a_card_each(monkeypatch):
    class Card(devices.Backend):
        def open(self, bf16=False):
            if self.options["index"] >= 2:
                raise md.DeviceError("no such card")

    monkeypatch.setattr(devices, "usable_cores", lambda: 8)
    monkeypatch.setattr(devices, "cuda", lambda index: Card(f"cuda:{index}", Path(), {"index": index}))
    assert parallel.World(1, 4).choose("cpu", None).options["threads"] == 2
    assert parallel.World(1, 4).choose("cpu", 3).options["threads"] == 3
    assert [parallel.World(rank, 4).choose("auto", None).options["index"] for rank in range(4)] == [0, 1, 0, 1]
