"""The self-check passes sound devices, and stops at a faulty one."""

import dataclasses

import numpy as np
import pytest

import minidnn as md
from minidnn import _native
from minidnn.diagnostics import selfcheck
from minidnn.engine import devices
from minidnn.errors import DeviceError
from tests.kernels import targets


@pytest.fixture(autouse=True)
def nothing_passed_yet(monkeypatch):
    monkeypatch.setattr(selfcheck, "_passed", set())


@pytest.fixture
def card():
    """The CPU under a GPU's name, so that networks check it."""
    return dataclasses.replace(devices.cpu(1), name="cuda:0")


@pytest.fixture
def ops_built(monkeypatch):
    """The names of the ops built so far."""
    names, build = [], _native.op
    monkeypatch.setattr(_native, "op", lambda name, **fields: names.append(name) or build(name, **fields))
    return names


def plant(monkeypatch, backend, op_name, spoil):
    """Makes that back end, and no other, run `spoil(fields)` in place of an op."""
    open_, build, opened = devices.Backend.open, _native.op, []

    def open_and_note(self, bf16=False):
        device = open_(self, bf16)
        opened.append(self.name)
        return device

    # The check finishes with the reference, and then opens its subject to train on it.
    def op(name, **fields):
        return build(name, **(spoil(fields) if name == op_name and opened[-1] == backend.name else fields))

    monkeypatch.setattr(devices.Backend, "open", open_and_note)
    monkeypatch.setattr(_native, "op", op)


@pytest.mark.parametrize("sound", [t for t in targets.every_target() if "threads" not in t.name], ids=str)
def test_sound_devices_pass_with_room_to_spare(sound):
    report = selfcheck.check(sound.backend, sound.precision == "bf16")
    assert max(c.error / c.tolerance for c in report.comparisons) < 0.5, report
    assert str(report).startswith("ok: ")
    forced = "winograd 8" if sound.device.is_host else "tile 2"
    assert any(forced in comparison.name for comparison in report.comparisons)


def test_the_full_check_runs_every_op_on_every_instruction_set(ops_built):
    reports = selfcheck.full("cpu")
    assert all(report.passed for report in reports)
    for name in _native.instruction_sets():
        assert any(name in report.subject for report in reports)
    assert set(ops_built) == set(_native.ops())


def test_a_network_checks_its_card_once(card, ops_built):
    md.Network([md.Dense(2)], 3, device=card)
    assert "ConvBackward" in ops_built
    ops_built.clear()
    md.Network([md.Dense(2)], 3, device=card)
    assert not ops_built


FAULTS = {
    "no bias gradient": ("ConvBackward", lambda fields: fields | {"dbias": None}, "bias: off by"),
    "no slope": ("ConvBackward", lambda fields: fields | {"epilogue": None}, "the change in conv1"),
    "no momentum": ("Update", lambda fields: fields | {"momentum": 0}, "the change in"),
    "no dropout": ("PointwiseBackward", lambda fields: fields | {"drop": 0}, "the change in"),
    "nan": ("Update", lambda fields: fields | {"decay": np.nan}, "not finite"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_card_stops_every_network(monkeypatch, card, fault):
    op_name, spoil, symptom = FAULTS[fault]
    plant(monkeypatch, card, op_name, spoil)
    for _ in range(2):
        with pytest.raises(DeviceError, match="self-check of 'cuda:0' failed") as caught:
            md.Network([md.Dense(2)], 3, device=card)
        assert symptom in str(caught.value)


def test_the_full_check_reports_on_a_faulty_card(monkeypatch, card):
    plant(monkeypatch, card, *FAULTS["no momentum"][:2])
    reports = selfcheck.full(card)
    precisions = 1 + card.open(bf16=True).bf16
    assert all(report.passed for report in reports[:-precisions])
    assert all(str(report).startswith("FAILED: ") for report in reports[-precisions:])


def test_a_kernel_error_becomes_a_device_error(monkeypatch, card):
    def fail(_):
        raise RuntimeError("an illegal memory access")

    plant(monkeypatch, card, "Update", fail)
    with pytest.raises(DeviceError, match=r"a kernel failed during the self-check of .*illegal memory access"):
        selfcheck.quick(card, False)
