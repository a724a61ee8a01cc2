"""A large step on the CPU keeps less: it takes its batch in slices, or its batch normalisations do some work again."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import minidnn as md
from benchmarks import architectures
from minidnn import _native
from minidnn.diagnostics import bench
from minidnn.engine.model import model_of
from minidnn.plan import arena, slicing
from minidnn.plan.layout import Traits
from minidnn.plan.program import Plan
from minidnn.util import tensors
from tests.core import test_plan
from tests.core.examples import assert_close, data
from tests.core.reference_network import ReferenceNetwork
from tests.kernels import targets, test_shared_norms

on_every_build = pytest.mark.parametrize("build", targets.cpu_builds(), ids=str)
FAST = [build for build in targets.cpu_builds() if build.precision == "bf16"]
SEPARATE = [
    md.Conv(12, 3),
    md.Tanh(),
    md.Dropout(0.3),
    *architectures.transformer(16, 2, 2, 2),
    md.Dropout(),
    md.Dense(3),
]


@contextlib.contextmanager
def every_step_large():
    with mock.patch.object(arena, "LARGE_BYTES", 2), mock.patch.object(slicing, "WEIGHT_MULTIPLE", 0):
        yield


def planned(net, rows):
    return model_of(net).plan(md.Settings().task(rows, "f32", net.input_shape[-1]))


@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy", "mse"])
def test_slices_train_as_the_whole_batch_does(loss):
    """With dropout and mixup, whose draws go by a row's place in the batch, and a shorter last slice and batch."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((50, 8, 8, 3), np.float32)
    y = rng.integers(3, size=50) if loss == "cross_entropy" else rng.random((50, 3)).round()

    def train():
        net = md.Network(SEPARATE, (8, 8, 3), loss=loss, device="cpu", precision="fp32", threads=2)
        history = net.fit(x, y, epochs=2, batch_size=27, augment=md.Augment(mixup=1.0), progress=False)
        return [epoch.loss for epoch in history], net.parameters(), planned(net, 27).slices

    expected_losses, expected, whole = train()
    with every_step_large():
        losses, actual, parts = train()
    assert (whole, parts) == ([range(27)], [range(12), range(12, 24), range(24, 27)])
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=1e-5, err_msg=name)


def test_a_profile_has_each_layer_once_with_all_its_slices():
    def rows():
        profile = bench.profile(md.Network(SEPARATE, (8, 8, 3), device="cpu", threads=1), 8, repeats=1)
        return [(row.layer, row.op, row.flops) for row in profile.rows if row.flops]

    expected = rows()
    with every_step_large():
        assert rows() == expected


@settings(max_examples=120, suppress_health_check=[HealthCheck.too_slow])
@given(test_plan.networks, test_plan.shapes, st.sampled_from([3, 4, 17]))
def test_in_fp32_any_network_has_the_same_gradients(layers, shape, rows):
    test_plan.planned_or_skipped(layers, "gradients", shape=shape)

    def gradients():
        net = md.Network(layers, shape, loss="mse", device="cpu", precision="fp32", threads=2)
        rng = np.random.default_rng(0)
        x = rng.standard_normal((rows, *shape), np.float32)
        return net.gradients(x, rng.standard_normal(net.predict(x).shape))

    expected_loss, expected = gradients()
    with every_step_large():
        loss, actual = gradients()
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    largest = max((np.abs(values).max() for values in expected.values()), default=0)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=1e-4 * largest + 1e-7, err_msg=name)


@pytest.mark.parametrize("middle", test_shared_norms.MIDDLES)
@pytest.mark.parametrize(("winograd", "images"), [(0, 4), (0, 3), (6, 4)])
def test_any_convolution_makes_its_input_again(middle, winograd, images):
    net = test_shared_norms.network(test_shared_norms.MIDDLES[middle], winograd=winograd)
    x, y = data(net, images)
    net.adapt(x)
    reference = ReferenceNetwork(net)
    reference.loss(x, y)
    with every_step_large():
        actual = net.gradients(x, y)[1]
        assert sum("again" in op.fields for op in planned(net, images).ops) >= 2
    largest = max(np.abs(values).max() for values in reference.gradients.values())
    for name, values in reference.gradients.items():
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=1e-4 * largest, err_msg=name)


def test_a_chain_of_residual_sums_keeps_one_in_three():
    block = [md.Residual([*architectures.normalized(8, 3), md.Tanh(), *architectures.normalized(8, 1)]), md.Tanh()]
    layers = [*architectures.normalized(8, 1), *block * 7, md.Conv(8, 1), md.Dense(3)]
    net = md.Network(layers, (5, 5, 3), device="cpu", precision="fp32", threads=2)
    x, y = data(net, 4)
    expected = net.gradients(x, y)[1]
    with every_step_large():
        net = md.Network(layers, (5, 5, 3), device="cpu", precision="fp32", threads=2)
        assert_close(net.gradients(x, y)[1], expected, 1e-5)
        sums = [op.layer for op in planned(net, 4).ops if "again" in op.fields and "addend" in op.fields["epilogue"]]
    assert [layer.partition(".")[0] for layer in sums] == [f"residual{number}" for number in (6, 7, 3, 4, 1)]


def test_making_an_input_again_takes_no_pass_of_its_own():
    with every_step_large():
        profile = bench.profile(test_shared_norms.network(test_shared_norms.MIDDLES["depthwise"]), 4, repeats=1)
    assert [row.kernel for row in profile.rows if "again" in row.kernel] == ["batch norm again, applied late"] * 2


@pytest.mark.parametrize("build", FAST, ids=str)
def test_half_precision_keeps_the_gradients_of_smooth_layers(build):
    inner = [*architectures.normalized(24, 1), md.SiLU(), md.DepthwiseConv(3, padding=1, bias=False), md.BatchNorm()]
    block = md.Residual([*inner, md.Tanh(), *architectures.normalized(16, 3)])
    backend = dataclasses.replace(build.backend, options={**build.backend.options, "winograd": 0})
    layers = [*architectures.normalized(16, 3), md.Tanh(), block, md.Tanh(), block, md.GlobalAvgPool(), md.Dense(3)]
    net = md.Network(layers, (9, 9, 3), device=backend, precision="bf16")
    x, y = data(net, 6)
    net.adapt(x)
    reference = ReferenceNetwork(net)
    reference.loss(x, y)
    with every_step_large():
        assert sum("standardized" in op.fields for op in planned(net, 6).ops) == 7
        assert_close(net.gradients(x, y)[1], reference.gradients, 5e-3)


@on_every_build
def test_standardized_values_are_ieee_halves(build):
    """Each channel has its own scale, so that with a large epsilon some are denormal. The last has a NaN."""
    device, shape = build.device, (1, 1, 500, 32)
    values = np.random.default_rng(0).standard_normal(shape, np.float32) * np.logspace(-8, 2, 32, dtype=np.float32)
    values[..., 0, -1] = np.nan
    x, y, again = (tensors.zeros(device, "f32", shape) for _ in range(3))
    vectors = {name: tensors.zeros(device, "f32", (1, 1, 1, 32)) for name in ("gamma", "beta", "mean", "inverse_std")}
    halves = tensors.zeros(device, "u16", shape)
    x.write(values)
    tensors.write(vectors["gamma"], np.ones(32))
    first = _native.op("BatchNormForward", x=x, y=y, standardized=halves, epsilon=1.0, **vectors)
    device.compile([first, _native.op("BatchNormForward", x=halves, y=again, again=True, epsilon=1.0, **vectors)]).run()
    expected = ((values - vectors["mean"].read()) * vectors["inverse_std"].read()).astype(np.float16)
    for actual in (halves.read().view(np.float16), y.read(), again.read()):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("name", "share"),
    [("ResNet-50", 0.43), ("MobileNetV3-Large", 0.43), ("EfficientNet-B0", 0.54), ("DINOv2-Small", 0.3)],
)
def test_the_common_networks_keep_half_or_less(name, share):
    blueprint = architectures.blueprint(name)
    graph, task = blueprint.graph(), md.Settings().task(32, "u8", 3)

    def arena_bytes():
        layout = graph.layout(Traits(channel_multiple=8, threads=2, is_fast=True))
        return Plan(graph, layout, blueprint.loss.emit, 0, task).arena_bytes

    with mock.patch.object(arena, "LARGE_BYTES", 1 << 50):
        plain = arena_bytes()
    assert arena_bytes() <= share * plain
