"""On the CPU, a convolution does the passes of the batch normalisations beside it. No network may be able to tell."""

import dataclasses

import numpy as np
import pytest

import minidnn as md
from minidnn.diagnostics import workload
from tests.kernels import targets

MIDDLES = {
    "1x1": [md.Conv(40, 1)],
    "1x1-stride2": [md.Conv(24, 1, stride=2)],
    "3x3": [md.Conv(24, 3, padding=1)],
    "3x3-stride2": [md.Conv(24, 3, stride=2, padding=1)],
    "5x5-unpadded": [md.Conv(16, 5)],
    "padding-past-the-filter": [md.Conv(16, 3, padding=7)],
    "pooled": [md.Conv(24, 3, padding=1), md.MaxPool(2)],
    "residual": [md.Residual([md.Conv(16, 1), md.BatchNorm(), md.SiLU(), md.Conv(20, 3, padding=1), md.BatchNorm()])],
    "depthwise": [md.DepthwiseConv(5, padding=2)],
    "depthwise-stride2": [md.DepthwiseConv(3, stride=2, padding=1)],
    "depthwise-unread-rows": [md.DepthwiseConv(2, stride=4)],
    "dense": [md.Dense(32)],
}


def network(middle, **options):
    backend = targets.cpu_builds()[0].backend
    backend = dataclasses.replace(backend, options={**backend.options, "team": 0, "block": 6, **options})
    layers = [md.Conv(20, 3), md.BatchNorm(), md.SiLU(), *middle, md.BatchNorm(), md.Tanh(), md.Conv(8, 1), md.Dense(3)]
    return md.Network(layers, (15, 13, 3), device=backend, precision="fp32")


@pytest.mark.parametrize("middle", MIDDLES)
@pytest.mark.parametrize(("winograd", "images"), [(0, 4), (0, 3), (6, 4), (8, 2)])
def test_training_is_as_with_each_op_alone(middle, winograd, images):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((images, 15, 13, 3), np.float32), np.arange(images) % 3
    shared, alone = (network(MIDDLES[middle], winograd=winograd, share_norms=share) for share in (1, 0))
    (_, expected), (_, actual) = alone.gradients(x, y), shared.gradients(x, y)
    largest = max(np.abs(values).max() for values in expected.values())
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=1e-4 * largest, err_msg=name)


def test_both_passes_are_shared_in_both_directions():
    program = workload.prepare(network(MIDDLES["3x3"]), 4).program
    norms = [kernel for kernel, _ in program.profile(1) if kernel.startswith("batch norm")]
    assert norms == ["batch norm, summed early, applied late"] * 4
