"""On the CPU, a prediction runs in memory of its own, and each thread may take a few samples through all of it."""

import dataclasses

import numpy as np
import pytest

import minidnn as md
from tests.core.reference_network import ReferenceNetwork
from tests.kernels import targets
from tests.kernels.harness import assert_close, normal

BLOCK = md.Residual([md.Conv(40, 1), md.ReLU(), md.Conv(20, 3, padding=1)])
NETWORK = [md.Conv(20, 3), md.BatchNorm(), md.ReLU(), BLOCK, BLOCK, md.MaxPool(2), md.Dense(24), md.Tanh(), md.Dense(5)]


def _network(**options):
    backend = targets.cpu_builds()[0].backend
    backend = dataclasses.replace(backend, options={**backend.options, **options})
    return md.Network(NETWORK, (10, 9, 3), device=backend, precision="fp32")


@pytest.mark.parametrize(("threads", "group"), [(1, 0), (2, 0), (1, 4), (2, 1), (3, 4), (2, 11), (2, 100)])
def test_every_sample_gets_its_own_result(threads, group):
    net, x = _network(threads=threads, group=group), normal(np.random.default_rng(0), 11, 10, 9, 3)
    for _ in range(2):
        assert_close("logits", net.logits(x), ReferenceNetwork(net).forward(x).reshape(11, 5))
        net.set_parameters({name: -values for name, values in net.parameters().items()})


@pytest.mark.parametrize("layer", [0, 3, 5])
def test_an_inner_layer_can_be_the_result(layer):
    x = normal(np.random.default_rng(0), 7, 10, 9, 3)
    assert_close("output", _network(threads=2, group=2).output(x, layer), _network(threads=1, group=0).output(x, layer))
