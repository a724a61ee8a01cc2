"""The references and the harness are only worth trusting if they are right, and notice what is wrong."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

from minidnn import _native
from minidnn.nn.blueprint import Blueprint
from minidnn.nn.layer import Layer
from minidnn.util import tensors
from tests import reference
from tests.kernels import harness, targets, test_pointwise


# The known answers of Random123, by Salmon, Moraes, Dror and Shaw.
@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            0x299F31D0_A4093822,
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox(counter, key, words):
    assert reference.philox(key, *counter).tolist() == words


def test_every_op_has_cases():
    from tests.kernels.cases import CASES  # It imports this file.

    with mock.patch.object(_native, "op", side_effect=_native.op) as build:
        for case in {case.definition: case for case in reversed(CASES)}.values():
            assert harness.check(case, targets.cpu_builds()[0])
        built = {call.args[0] for call in build.call_args_list}
    assert built == set(_native.ops()) - {"Advance"}  # test_programs.py has the clock.


def test_every_layer_is_in_a_network_that_is_checked_whole():
    from tests.core.test_networks import NETWORKS

    graphs = [Blueprint(layers, shape).graph() for layers, shape, _ in NETWORKS.values()]
    assert {site.layer.kind for graph in graphs for site in graph.sites} == set(Layer.kinds)


def _set(launch, tensor, index, value):
    """Writes one fp32 element, counted from the start of the tensor, which need not be inside it."""
    whole, inside = launch.memory[tensor]
    floats = whole.read().ravel().view(np.float32)
    floats[inside.start // 4 + index] = value
    whole.write(floats.view(np.uint8))


FAULTS = {
    "values are wrong": lambda launch, x, y, run: _set(launch, y, 0, tensors.read(y).flat[0] + 0.01),
    "is nan": lambda launch, x, y, run: _set(launch, y, 0, np.nan),
    "wrote around y": lambda launch, x, y, run: _set(launch, y, y.nbytes // 4, 0),
    "in or around an input": lambda launch, x, y, run: _set(launch, x, 0, 0),
    "padding values are not zero": lambda launch, x, y, run: _set(launch, y, 19, 1e-30),
    "did not repeat": lambda launch, x, y, run: run and _set(launch, y, 0, 0),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_harness_catches_planted_faults(monkeypatch, message):
    compile_honestly = harness.CheckedLaunch.compile

    @dataclasses.dataclass
    class Faulty:
        launch: harness.CheckedLaunch
        name: str
        fields: dict
        runs: int = 0

        def run(self):
            compile_honestly(self.launch, self.name, self.fields).run()
            FAULTS[message](self.launch, self.fields["x"], self.fields["y"], self.runs)
            self.runs += 1

    monkeypatch.setattr(harness.CheckedLaunch, "compile", lambda *arguments: Faulty(*arguments))
    with pytest.raises(AssertionError, match=message):
        harness.check(test_pointwise.CASES[0], targets.cpu_builds()[0])
