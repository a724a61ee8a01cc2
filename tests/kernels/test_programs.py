"""What holds across ops: the clock and its tables, the checks before a program runs, and safety under misuse."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from minidnn import _native
from minidnn.errors import InputError
from minidnn.ops.launch import Launch
from minidnn.util import tensors
from tests.kernels import targets
from tests.kernels.harness import assert_close
from tests.kernels.test_loss import expected_softmax_loss, expected_squared_loss
from tests.kernels.test_pointwise import dropout_factors


def unsigned(values):
    return np.asarray(values, np.int64) % 2**32


@pytest.mark.parametrize("start", [0, 2**31 - 2, -2], ids=["zero", "past-int32", "past-uint32"])
def test_replay_follows_the_clock(target, start):
    """Four steps of one program, with tables of different lengths and garbage for samples and labels."""
    launch = Launch(**target.where)
    rng = np.random.default_rng(0)
    rows, classes, length = 4, 3, 32
    source, logits = rng.integers(256, size=(11, 1, 1, 1)), rng.standard_normal((rows, classes), np.float32)
    order, labels, other_order = (rng.integers(-(2**31), 2**31, shape) for shape in [(3, rows + 3), (11, 1), (2, rows)])
    targets_, rates = rng.standard_normal((6, classes), np.float32), rng.random((7, 4), np.float32)
    clock = launch.table([0, start], "i32")
    batch = {"clock": clock, "order": launch.table(order, "i32")}
    logs = [launch.table(np.full((5, 2), -1), "f32") for _ in range(2)]
    y, parameters = launch.put(np.zeros((rows, 1))), launch.put(np.zeros(length), "f32")
    one, zero = launch.put(np.ones(1), "f32"), launch.put(np.zeros(1), "f32")
    outputs, dropped = launch.put(logits, "f32"), launch.put(np.zeros((rows, length)))
    fields = {
        "Gather": {
            "source": launch.table(source, "u8"),
            "batch": batch,
            "channels": 1,
            "scale": one,
            "shift": zero,
            "y": y,
        },
        "PointwiseForward": {
            "x": launch.put(np.ones((rows, length))),
            "drop": 0.5,
            "stream": {"clock": clock, "key": 9},
            "y": dropped,
        },
        "SoftmaxLoss": {
            "logits": outputs,
            "classes": classes,
            "labels": launch.table(labels, "i32"),
            "batch": batch,
            "log": logs[0],
        },
        "SquaredLoss": {
            "y": outputs,
            "targets": launch.table(targets_, "f32"),
            "batch": {"clock": clock, "order": launch.table(other_order, "i32")},
            "log": logs[1],
        },
        "Update": {
            "gradient": launch.put(np.ones(length), "f32"),
            "clock": clock,
            "rates": launch.table(rates, "f32"),
            "parameters": parameters,
            "velocity": launch.put(np.zeros(length), "f32"),
        },
        "Advance": {"clock": clock},
    }
    program = launch.device.compile([_native.op(name, **own) for name, own in fields.items()])

    expected_logs, travelled = np.full((2, 5, 2), -1.0), 0
    for step in range(4):
        program.run()
        cursor = unsigned(start + step)
        samples = unsigned(order[cursor % 3, :rows]) % 11
        assert np.array_equal(tensors.read(y)[..., :1], source[samples])
        assert np.array_equal(tensors.read(dropped), dropout_factors((rows, 1, 1, length), 0.5, (9, step, 0)))
        expected_logs[0, cursor % 5] = expected_softmax_loss(logits, unsigned(labels[samples, 0]) % classes)["log"]
        other_samples = unsigned(other_order[cursor % 2]) % 6
        expected_logs[1, cursor % 5] = expected_squared_loss(logits, targets_[other_samples])["log"]
        assert_close("the logs", np.stack([log.read()[:, 0, 0] for log in logs]), expected_logs)
        travelled += rates[cursor % 7, 0]
        assert_close("the parameters", parameters.read().ravel(), np.full(length, -travelled))
    assert unsigned(clock.read().ravel()).tolist() == [4, unsigned(start + 4)]


def test_a_profile_runs_the_ops_and_names_their_kernels(target):
    launch = Launch(**target.where)
    clock = launch.clock()
    program = launch.device.compile([_native.op("Advance", clock=clock)] * 2)
    rows = program.profile(3)
    assert [bool(kernel) and seconds >= 0 for kernel, seconds in rows] == [True, True]
    assert clock.read().ravel().tolist() == [6, 6]


def test_fresh_memory_is_zero(target):
    for _ in range(2):  # The second allocation may well reuse the first.
        tensor = tensors.zeros(target.device, "u8", (1, 1, 1, 5000))
        assert not tensor.read().any()
        tensor.write(np.full(5000, 7, np.uint8))
        del tensor


def test_ill_formed_ops_are_refused_by_name():
    here, elsewhere = Launch("cpu", "fp32"), Launch("cpu", "fp32")
    x = here.put(np.ones((1, 4, 4, 16)))
    for y, cause in [
        (None, "PointwiseForward needs"),
        (x, "overlap nothing"),
        (here.put(np.ones((1, 4, 3, 16))), "PointwiseForward needs"),
        (elsewhere.put(np.ones((1, 4, 4, 16))), "on the program's device"),
        ("y", "PointwiseForward.y has the wrong type"),
    ]:
        with pytest.raises(InputError, match=cause):
            here.compile("PointwiseForward", {"x": x, "y": y})


@pytest.mark.parametrize("fuzzed", [t for t in targets.every_target() if "threads" not in t.name], ids=str)
def test_no_call_crashes_the_interpreter(fuzzed):
    rounds = 1500 if fuzzed in targets.hardware() else 400
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.kernels.fuzz", fuzzed.name, str(rounds)]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, f"{run.stdout[-600:]}\n{run.stderr[-2000:]}"
    ran, _, refused, _ = run.stdout.splitlines()[-1].split()
    assert min(int(ran), int(refused)) > rounds / 10
