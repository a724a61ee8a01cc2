"""What the CUDA kernels must pass beyond the common cases: sanitizers, every tile, and the paper's own layers."""

import functools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minidnn as md
from minidnn.errors import InputError
from minidnn.util import tensors
from tests import cuda_sweep, cuda_tools, emulator
from tests.core.examples import assert_close, data
from tests.kernels import harness, targets, test_conv, test_pointwise, test_pool

CARDS = [target for target in targets.every_target() if target.name.startswith(("emulator", "gpu"))]
PAPER = {"A.1": md.models.stl10, "A.2": md.models.mnist}

on_every_card = pytest.mark.parametrize("card", CARDS, ids=str)
on_every_bf16_card = pytest.mark.parametrize("card", [card for card in CARDS if card.precision == "bf16"], ids=str)


@pytest.mark.parametrize("precision", cuda_sweep.TILES)
def test_every_kernel_and_tile_under_sanitizers(precision):
    cuda_tools.require_sanitizers()
    command = [sys.executable, "-m", "tests.cuda_sweep", "emulator", precision]
    environment = emulator.sanitizer_environment()
    run = subprocess.run(command, cwd=emulator.ROOT, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, f"{run.stdout[-200:]}\n{run.stderr[:3000]}"
    assert run.stdout.endswith("passed\n")


@pytest.mark.parametrize("choice", [choice for gpu in targets.gpus() for choice in cuda_sweep.forced(gpu)], ids=str)
def test_every_tile_on_a_real_card(choice):
    for case in cuda_sweep.RAGGED + test_conv.MID_CASES if choice.device.bf16 == (choice.precision == "bf16") else ():
        assert harness.check(case, choice)


@on_every_card
def test_the_sweep_leaves_out_no_tile(card):
    count = cuda_sweep.TILES["bf16" if card.device.bf16 else "fp32"]
    with pytest.raises(InputError, match=f"'tile' must be under {count}"):
        harness.check(cuda_sweep.RAGGED[0], card.with_options(tile=count))


@on_every_card
@settings(max_examples=40)
@given(st.data())
def test_any_geometry_with_any_tile_and_split(card, source):
    """Batches are long enough for a tile of the data gradient to hold one position, one line or several."""

    def draw(low, high):
        return source.draw(st.integers(low, high))

    window, padding = (draw(1, 4), draw(1, 4)), tuple(draw(0, 2) for _ in range(4))
    images = source.draw(st.sampled_from([1, 3, 23, 64, 70]))
    x = (images, *(side + draw(0, 2) for side in window), draw(1, 12))
    shape = {"x": x, "w": (*window, draw(1, 20)), "stride": draw(1, 3), "padding": padding}
    choice = card.with_options(
        tile=source.draw(
            st.sampled_from(cuda_sweep.PLAIN_TILES[: cuda_sweep.TILES["bf16" if card.device.bf16 else "fp32"]])
        ),
        split=draw(0, 5),
    )
    for build in (test_conv.conv_forward, test_conv.conv_backward):
        assert harness.check(harness.Case(build.__name__, "drawn", build, shape), choice)


@on_every_bf16_card
@settings(max_examples=30)
@given(st.data())
def test_any_3x3_layer_with_any_halo_tile(card, source):
    """The emulator also refuses a bank conflict, which a wrong key would cause."""

    def draw(low, high):
        return source.draw(st.integers(low, high))

    shape = {"padding": tuple(draw(0, 3) for _ in range(4)), "pool": source.draw(st.booleans())}
    images, channels = (draw(1, 5), draw(4, 12), draw(4, 20)), 32 * draw(1, 2)
    choice = card.with_options(tile=source.draw(st.sampled_from(cuda_sweep.HALO_TILES)))
    forward = shape | {"x": (*images, channels), "w": (3, 3, 8)}
    backward = shape | {"x": (*images, 8), "w": (3, 3, channels), "outputs": ("dx",)}
    for case in (
        *harness.cases(test_conv.conv_forward, {"drawn": forward}),
        *harness.cases(test_conv.conv_backward, {"drawn": backward}),
    ):
        assert harness.check(case, choice)


@on_every_bf16_card
@pytest.mark.parametrize("tile", cuda_sweep.HALO_TILES)
@pytest.mark.parametrize("case", cuda_sweep.HALO, ids=str)
def test_halo_tiles(card, tile, case):
    cuda_sweep.check_halo(case, card.with_options(tile=tile))


@on_every_bf16_card
@pytest.mark.parametrize("tile", cuda_sweep.THIN_TILES)
@pytest.mark.parametrize("layer", cuda_sweep.FIRST_LAYERS, ids=str)
def test_first_layer_tiles(card, tile, layer):
    cuda_sweep.check_first_layer(card.with_options(tile=tile), *layer)


@on_every_bf16_card
def test_arctan_is_within_a_rounding_of_every_bf16_value(card):
    x = tensors.from_bf16(np.arange(1 << 16, dtype=np.uint16)).reshape(1, 1, -1, 8)
    y = md.ops.pointwise_forward(x, activation=("arctan", 1.7), device=card.device)["y"]
    with np.errstate(invalid="ignore"):
        expected = np.arctan(x.astype(float)) / 1.7
    harness.assert_close("y", y, expected, 2.0**-125, harness.BF16_EPSILON / 2 + 4e-5)  # A card flushes denormals.


@functools.cache
def _layer_cases(name, batch):
    """Both passes of each layer, fused as a training step fuses them."""
    sites = [site for site in PAPER[name](device="cpu").graph.sites if not isinstance(site.layer, md.Arctan)]
    cases = []
    for site, after in zip(sites, [*sites[1:], sites[-1]], strict=True):
        layer, own = site.layer, {"x": (batch, site.input.h, site.input.w, site.input.c), "activation": ("arctan", 1.7)}
        if isinstance(layer, md.MaxPool):
            builds = test_pool.pool_forward, test_pool.pool_backward
            own |= {"size": layer.size, "stride": layer.stride}
        elif isinstance(layer, md.Dropout):
            builds = test_pointwise.pointwise_forward, test_pointwise.pointwise_backward
            own |= {"drop": layer.p, "stream": md.ops.Stream(key=1, step=2)}
        else:
            builds = test_conv.conv_forward, test_conv.conv_backward
            window = (layer.size,) * 2 if isinstance(layer, md.Conv) else (site.input.h, site.input.w)
            own |= {
                "w": (*window, site.output.c),
                "pool": isinstance(after.layer, md.MaxPool) and after.layer.size == 2,
            }
        cases += [case for build in builds for case in harness.cases(build, {f"{name}-{site.name}": own})]
    return cases


@on_every_card
@pytest.mark.parametrize("name", PAPER)
def test_every_layer_of_the_papers_networks(card, name):
    for case in _layer_cases(name, 1 if card.name.startswith("emulator") else 16):
        assert harness.check(case, card)


def _step_of_a2(pool, **where):
    """The loss, and how each parameter moves."""
    paper = md.models.mnist(device="cpu")
    layers = [pool(2) if isinstance(layer, md.MaxPool) else layer for layer in paper.layers]
    net = md.Network(layers, paper.input_shape, **where)
    before = net.parameters()
    loss = net.train_step(*data(net, 2), md.SGD(lr=0.01))
    return loss, {name: values - before[name] for name, values in net.parameters().items()}


@on_every_card
@pytest.mark.parametrize("pool", [md.MaxPool, md.AvgPool])
def test_a_step_of_a2_is_the_cpus(card, pool):
    """The whole graph at once, with its branches and its shared memory arena."""
    loss, move = _step_of_a2(pool, **card.where)
    expected_loss, expected_move = _step_of_a2(pool, device="cpu", precision="fp32")
    tolerance = 2.0**-5 if card.device.bf16 else 1e-3
    assert loss == pytest.approx(expected_loss, rel=tolerance / 5)
    # bf16 changes the winners of a few windows, and so single elements of the four convolutions before a max pool.
    for name in list(move)[:8] if card.device.bf16 and pool is md.MaxPool else ():
        expected = expected_move.pop(name)
        assert np.linalg.norm(move.pop(name) - expected) < 0.15 * np.linalg.norm(expected), name
    for name, expected in expected_move.items():
        assert_close({name: move[name]}, {name: expected}, tolerance)
