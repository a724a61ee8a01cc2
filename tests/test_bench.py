"""The profile's counts and arithmetic. Its times are only required to be times."""

import dataclasses
import json

import pytest

import minidnn as md
from minidnn.diagnostics import bench
from minidnn.errors import InputError

CONV_FLOPS, DENSE_FLOPS = 2 * 6 * 6 * 3 * 3 * 3 * 8, 2 * 3 * 3 * 8 * 5  # Of one image, forward.


def network(**options):
    return md.Network([md.Conv(8, 3), md.ReLU(), md.MaxPool(2), md.Dense(5)], (8, 8, 3), **options)


def test_a_training_step_has_a_row_for_each_layer_and_pass():
    profile = bench.profile(network(device="cpu"), 4, repeats=3)
    assert {(row.layer.partition("+")[0], row.phase): row.flops for row in profile.rows if row.flops} == {
        ("conv1", "forward"): 4 * CONV_FLOPS,
        ("dense1", "forward"): 4 * DENSE_FLOPS,
        ("dense1", "backward"): 8 * DENSE_FLOPS,
        ("conv1", "backward"): 4 * CONV_FLOPS,  # The first layer has no data gradient.
    }
    assert {row.phase for row in profile.rows} == {"input", "forward", "loss", "backward", "update"}
    assert profile.images_per_second == 4 / profile.seconds
    for row in profile.rows:
        least = {"compute": row.flops / profile.peak_flops, "memory": row.bytes / profile.peak_bytes_per_second}
        assert row.roofline * row.seconds == pytest.approx(max(least.values())) == least[row.bound]
        assert row.kernel
    assert json.loads(json.dumps(dataclasses.asdict(profile), allow_nan=False))["batch_size"] == 4


def test_a_prediction_leaves_the_weights_alone():
    net = network(device="cpu")
    before = net.parameters()
    assert bench.profile(net, 2, training=False, repeats=1).flops == 2 * (CONV_FLOPS + DENSE_FLOPS)
    assert all((before[name] == values).all() for name, values in net.parameters().items())


@pytest.mark.parametrize(("batch_size", "repeats", "name"), [(0, 1, "batch_size"), (1, 0, "repeats")])
def test_bad_counts_are_refused(batch_size, repeats, name):
    with pytest.raises(InputError, match=name):
        bench.profile(network(device="cpu"), batch_size, repeats=repeats)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 1), (5, 1), (6, 1), (7, 2)])
def test_a_pool_does_not_cost_a_layer_winograd(size, stride):
    layers = [md.Conv(32, 1), md.Conv(32, size, stride), md.MaxPool(2), md.Dense(2)]
    rows = bench.profile(md.Network(layers, (40, 40, 3), device="cpu"), 8, repeats=1).rows
    assert [row.kernel.split()[0] for row in rows if row.layer.startswith("conv2")] == ["winograd"] * 2
