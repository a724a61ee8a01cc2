"""What a step becomes on an H100: its launches, their traffic and the edges between them."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minidnn import _native
from minidnn.config import Config
from minidnn.config.recipes import RECIPES
from minidnn.engine import devices
from minidnn.engine.model import model_of
from minidnn.training.settings import Settings
from minidnn.util import tensors
from scripts import graph_dump
from tests import cuda_sweep, emulator
from tests.emulator import dumps
from tests.kernels import harness, targets

BATCHES = {"mnist": 128, "stl10": 64, "cifar10": 512, "stl10-resnet": 64}
CARDS = [target for target in targets.every_target() if target.name.startswith(("emulator", "gpu"))]


@functools.cache
def step(recipe, **options):
    """The planned ops, and the launches."""
    config = Config.load(RECIPES / f"{recipe}.yaml")
    with dumps.launches() as launches:
        model = model_of(config.network(10, device=emulator.backend(**options), precision="bf16"))
        ops = model.compile(Settings().task(BATCHES[recipe], "u8", 3)).plan.ops
    return ops, launches


@pytest.mark.parametrize("recipe", BATCHES)
def test_a_weight_gradient_blocks_nothing_but_the_update(recipe):
    ops, launches = step(recipe)
    gradients = [i for i, launch in enumerate(launches) if launch.name.startswith("dw")]
    assert len(gradients) == sum(op.name == "ConvBackward" for op in ops)
    for first in gradients:
        own = {first, first + 1} if launches[first + 1].name.startswith("sum of") else {first}
        waiting = [launch for i, launch in enumerate(launches) if i not in own and own.intersection(launch.after)]
        assert {ops[launch.op].phase for launch in waiting} == {"update"}
        assert len(launches[first].after) == 1  # For its dy.


@pytest.mark.parametrize(
    ("recipe", "most_launches", "most_megabytes"), [("cifar10", 65, 3800), ("mnist", 44, 320), ("stl10", 58, 880)]
)
def test_a_steps_launches_and_bytes_do_not_grow(recipe, most_launches, most_megabytes):
    _, launches = step(recipe)
    assert len(launches) <= most_launches
    assert sum(launch.bytes for launch in launches) <= most_megabytes * 1e6


# The launches of each, less the one that gathers x, with a product's tile left out.
EXPECTED = {
    "residual": "forward normalise forward normalise forward dx dw dx dx dw dx dx dw",
    "pool before": "forward normalise forward dx dw dx dx dw",
    "pool after": "fold normalise unpool dx",
    "sum and pool": "forward normalise unpool dx dx dw",
    "dropout": "forward forward forward dx dw dx dw dx dw",
    "dense after": "normalise forward dx dw dx",
    "depthwise": "normalise depthwise normalise dx dx dw sum dx",
    "wide": "forward normalise forward dx dw dx dx dw",
    "many slices": "forward merge normalise forward dx dw merge dx dx dw",
}


@pytest.mark.parametrize("card", CARDS, ids=str)
@pytest.mark.parametrize("name", cuda_sweep.FUSED)
def test_sharing_kernels_changes_no_result(card, name):
    launches = cuda_sweep.check_fused(name, card)
    assert " ".join(launch.name.split()[0] for launch in launches if launch.name != "gather") == EXPECTED[name]


@pytest.mark.parametrize("name", cuda_sweep.FUSED)
def test_shared_kernels_agree_with_the_cpu(name):
    actual = cuda_sweep.run_fused(name, emulator.backend(split=1))
    for key, expected in cuda_sweep.run_fused(name, devices.cpu(1)).items():
        harness.assert_close(key, actual[key], expected)


def test_ops_stay_apart_if_the_second_overwrites_the_firsts_input():
    device = emulator.backend().open()
    x, w, y = (tensors.zeros(device, "f32", shape) for shape in [(1, 1, 300, 8), (1, 3, 8, 8), (1, 1, 300, 8)])
    x.write(np.ones(x.shape, np.float32))
    w.write(np.ones(w.shape, np.float32))
    convolve = _native.op("ConvForward", x=x, w=w, window={"h": 1, "w": 3, "left": 1}, y=y)
    with graph_dump.launches() as launches:
        device.compile([convolve, _native.op("PointwiseForward", x=y, y=x)]).run()
    assert launches[-1].name == "pointwise"
    assert (x.read()[0, 0, 1:-1] == 24).all()


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.integers(0, 9)] * 2, st.integers(1, 3)), min_size=2, max_size=12))
def test_edges_are_the_hazards_and_no_more(copies):
    """Each op copies a stretch of one buffer, unless that would overlap itself."""
    device = emulator.backend().open()
    buffer = device.allocate(12 * 32)
    spans = [(set(range(x, x + n)), set(range(y, y + n))) for x, y, n in copies if abs(x - y) >= n]
    views = [[buffer.view(32 * min(rows), "f32", (1, 1, len(rows), 8)) for rows in pair] for pair in spans]
    with graph_dump.launches() as launches:
        device.compile([_native.op("PointwiseForward", x=x, y=y) for x, y in views])
    ancestors = []
    for (read, written), launch in zip(spans, launches, strict=True):
        earlier = enumerate(spans[: len(ancestors)])
        hazards = {i for i, (x, y) in earlier if y & (read | written) or x & written}
        implied = set().union(*(ancestors[i] for i in hazards))
        assert set(launch.after) == hazards - implied
        ancestors.append(hazards | implied)
