"""`summary`, `bench` and `doctor`, and what all commands do about failures."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from minidnn.config import Config
from minidnn.diagnostics import selfcheck


def test_summary_counts_the_classes_of_the_data(cli):
    assert f"{4 * 10 + 37 * 3}" in cli("summary", "tiny.yaml").out
    assert "4,331,306" in cli("summary", "stl10.yaml").out
    assert "1,159,626" in cli("summary", "mnist.yaml", "data=null", "layers.-1.dense.units=10").out
    assert "1,159,626" in cli("summary", "mnist.yaml", "data=null").out
    assert "there is no data" in cli("train", "mnist.yaml", "data=null", code=1).err


def test_bench(cli):
    out = cli("bench", "tiny.yaml", "--repeats", "2").out
    assert all(word in out for word in ("conv1", "forward", "backward", "roofline", "at batch 16", "images/s"))
    profile = json.loads(cli("bench", "tiny.yaml", "train.batch_size=5", "--inference", "--json").out)
    assert profile["batch_size"] == 5
    assert "backward" not in {row["phase"] for row in profile["rows"]}
    assert 5 * 2 * 6 * 6 * 9 * 4 in [row["flops"] for row in profile["rows"]]


def test_doctor(cli):
    out = cli("doctor", "--device", "cpu").out
    assert all(word in out for word in ("cpu_baseline", "\ncpu: ", "\ncuda"))
    assert "minidnn not installed" not in out


def test_doctor_fails_if_a_check_does(cli, monkeypatch):
    monkeypatch.setattr(selfcheck, "full", lambda device: [SimpleNamespace(passed=False)])
    assert "self-check failed" in cli("doctor", code=1).err


@pytest.mark.parametrize(
    ("raised", "code", "err"),
    [
        (PermissionError(13, "Permission denied", "a.yaml"), 1, "error: a.yaml: Permission denied\n"),
        (MemoryError(), 1, "error: out of memory\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_no_traceback(cli, monkeypatch, raised, code, err):
    def fail(*_):
        raise raised

    monkeypatch.setattr(Config, "load", fail)
    assert cli("summary", "a.yaml", code=code).err == err


def test_usage(cli):
    assert "minidnn train mnist.yaml" in cli("train", code=2).err
    assert all(name in cli("--help").out for name in ("train", "eval", "predict", "export", "bench", "doctor"))


def minidnn(*arguments, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [sys.executable, "-m", "minidnn", *arguments]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, env=environment, **options)


def test_output_that_nobody_reads():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed:
        process = minidnn("summary", "tiny.yaml", stdout=closed)
    assert (process.returncode, process.stderr) == (1, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk():
    with Path("/dev/full").open("w") as full:
        process = minidnn("summary", "tiny.yaml", stdout=full)
    assert (process.returncode, process.stderr) == (1, "error: No space left on device\n")


@pytest.mark.parametrize(("module", "code"), [("numpy", -signal.SIGINT), ("ruamel.yaml", 130)])
def test_ctrl_c_during_an_import(module, code):
    script = f"""
import signal, sys, minidnn_command
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, what: event == "import" and what[0] == {module!r} and signal.raise_signal(signal.SIGINT))
minidnn_command.main()
"""
    process = subprocess.run([sys.executable, "-c", script, "train", "tiny.yaml"], capture_output=True, text=True)
    assert (process.returncode, process.stderr.strip()) == (code, "")


def test_slow_imports_wait_until_training_is_over():
    script = """
import sys, minidnn.cli
from minidnn import Trainer
Trainer.run = lambda self: sys.exit(str(sorted({"matplotlib", "onnx", "pooch", "mpi4py"} & sys.modules.keys())))
minidnn.cli.main(["train", "tiny.yaml"])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.endswith("\n[]\n")
