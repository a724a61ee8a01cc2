"""What the CPU's scaled 16-bit integers must get right beyond ordinary values."""

import dataclasses

import numpy as np
import pytest

import minidnn as md
from minidnn import _native, ops
from minidnn.engine import devices
from tests import wide_cpu
from tests.kernels.harness import normal

REAL = [name for name in _native.instruction_sets() if name != "baseline"]


@pytest.fixture(params=[*REAL, *(["wide"] if "avx512" not in REAL else [])])
def backend(request):
    found = wide_cpu.backend() if request.param == "wide" else devices.cpu(2, request.param)
    forced = _with(found, int16=1)
    if not forced.open(bf16=True).bf16:
        pytest.skip("this processor has AVX-512 without VNNI")
    return forced


def _with(backend, **options):
    return dataclasses.replace(backend, options={**backend.options, **options})


def _products(backend, x, w, dy):
    """The three results of a 1x1 convolution, each with its exact value and the product of its operands' norms."""
    where = {"device": backend, "precision": "bf16"}
    y = ops.conv_forward(x[None, None], w[None, None], **where)["y"]
    gradients = ops.conv_backward(x[None, None], w[None, None], dy[None, None], outputs=["dx", "dw"], **where)
    for actual, left, right in [(y, x, w), (gradients["dx"], dy, w.T), (gradients["dw"], x.T, dy)]:
        a, b = left.astype(np.float64), right.astype(np.float64)
        with np.errstate(invalid="ignore"):
            yield actual[0, 0], a @ b, np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))


def _assert_rounded_only(backend, x, w, dy):
    """Each operand errs by at most 0.29 / 32767 of its norm, as a deviation."""
    for actual, exact, norms in _products(backend, x, w, dy):
        assert (np.abs(actual - exact) <= 1e-4 * norms).all()


@pytest.mark.parametrize("size", [1e-30, 1e-22, 1e-17, 1, 1e18, 1e30])
def test_values_whose_squares_leave_fp32(backend, size):
    rng = np.random.default_rng(0)
    x, w, dy = normal(rng, 301, 528), normal(rng, 528, 80), normal(rng, 301, 80)
    _assert_rounded_only(backend, x * np.float32(size), w, dy)
    _assert_rounded_only(backend, x, w, dy * np.float32(size))


def test_rows_and_columns_keep_scales_of_their_own(backend):
    rng = np.random.default_rng(0)
    rows, columns = (np.float32(10) ** rng.integers(-12, 12, shape).astype(np.float32) for shape in [(99, 1), 48])
    x = normal(rng, 99, 64) * rows
    x[5] = 0
    _assert_rounded_only(backend, x, normal(rng, 64, 48) * columns, normal(rng, 99, 48))


@pytest.mark.parametrize("pattern", ["equal", "one value"])
def test_the_largest_sums_and_elements_do_not_overflow(backend, pattern):
    x = np.ones((256, 256), np.float32) if pattern == "equal" else np.eye(256, dtype=np.float32)
    for actual, exact, _ in _products(backend, 3 * x, -x, 7 * x):
        np.testing.assert_allclose(actual, exact, rtol=1e-3)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", range(3))
def test_what_is_not_finite_reaches_the_same_results(backend, operand, value):
    rng = np.random.default_rng(0)
    operands = [normal(rng, 61, 288), normal(rng, 288, 32), normal(rng, 61, 32)]
    operands[operand][17, 20] = value
    for actual, exact, _ in _products(backend, *operands):
        assert np.array_equal(np.isfinite(actual), np.isfinite(exact))


@pytest.mark.parametrize(
    ("side", "channels", "most"), [(0, 272, 3e-4), (4, 272, 5e-4), (6, 272, 1.2e-3), (8, 64, 2.3e-3)]
)
def test_winograd_is_no_worse_than_bf16(backend, side, channels, most):
    rng = np.random.default_rng(0)
    x, w = np.maximum(normal(rng, 1, 14, 14, channels), 0), normal(rng, 3, 3, channels, 32)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), axis=(1, 2))
    exact = np.tensordot(windows, w, [(4, 5, 3), (0, 1, 2)])
    actual = ops.conv_forward(x, w, device=_with(backend, winograd=side), precision="bf16")["y"]
    assert 2e-5 < np.linalg.norm(actual - exact) / np.linalg.norm(exact) < most


def test_a_prediction_has_the_same_bits_at_any_batch_size_and_on_any_threads(backend):
    layers = [md.Conv(32, 3), md.ReLU(), md.Conv(64, 3), md.ReLU(), md.MaxPool(2), md.Conv(272, 3, stride=2), md.GELU()]
    layers += [md.Conv(48, 1), md.Dense(300), md.ReLU(), md.Dense(10)]
    x = normal(np.random.default_rng(0), 50, 20, 20, 3)
    by_rule = dataclasses.replace(backend, options={"threads": 1})
    backend = by_rule if by_rule.open(bf16=True).bf16 else backend
    results = [
        md.Network(layers, x.shape[1:], device=_with(backend, threads=threads)).logits(x, batch_size)
        for threads, batch_size in [(1, 50), (2, 1), (3, 7)]
    ]
    assert np.array_equal(results[0], results[1])
    assert np.array_equal(results[0], results[2])


@pytest.mark.parametrize("before", [[], [md.Dropout(0.1), md.MaxPool(1)]], ids=["first", "after other layers"])
@pytest.mark.parametrize("layer", [md.Dense(32), md.Conv(32, 1)], ids=["dense", "conv"])
def test_a_first_layer_resolves_small_features_beside_large_ones(backend, before, layer):
    x = normal(np.random.default_rng(0), 64, 1, 2, 64) / 1000
    x[..., 0] = 4
    outputs = []
    for precision in ("fp32", "bf16"):
        net = md.Network([*before, layer, md.Dense(2)], x.shape[1:], device=backend, precision=precision)
        outputs.append(net.output(x, len(before)))
    assert np.abs(outputs[1] - outputs[0]).max() < 1e-3 * outputs[0].std(axis=0).mean()
