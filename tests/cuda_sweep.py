"""Runs every CUDA kernel on ragged shapes, for a sanitizer to watch: python -m tests.cuda_sweep gpu|emulator PRECISION

The emulator is the sanitized one, and needs `emulator.sanitizer_environment()`. Each case is printed before it runs.
"""

import sys

import numpy as np

import minidnn as md
from minidnn.engine import devices
from minidnn.plan.graph import Graph
from minidnn.util import tensors
from scripts import graph_dump
from tests import emulator
from tests.kernels import harness, test_conv
from tests.kernels.cases import CASES
from tests.kernels.targets import Target

TILES = {"bf16": 11, "fp32": 3}
# Tile 6 is a halo tile in two passes, and a plain one in the weight gradient.
PLAIN_TILES, HALO_TILES, THIN_TILES = range(7), range(6, 9), range(9, 11)


def _both_passes(shapes):
    return harness.cases(test_conv.conv_forward, shapes) + harness.cases(test_conv.conv_backward, shapes)


# Between them these end in a partial tile along every axis of every pass, after a whole one.
RAGGED = _both_passes(
    {
        "tall": {"x": (3, 10, 9, 9), "w": (3, 3, 10), "padding": 1, "activation": "silu", "addend": True},
        "wide": {"x": (1, 3, 4, 170), "w": (2, 1, 133)},
        "strided": {"x": (2, 8, 7, 10), "w": (3, 4, 18), "stride": 2, "padding": (1, 0, 2, 1)},
        "skipped-taps": {"x": (70, 3, 4, 5), "w": (3, 3, 7)},
        "pooled": {"x": (3, 11, 12, 3), "w": (2, 2, 12), "pool": True, "activation": "relu"},
        "dense": {"x": (5, 2, 3, 21), "w": (2, 3, 10)},
        "patches": {"x": (3, 8, 6, 9), "w": (2, 2, 10), "stride": 2},
        "flat": {"x": (2, 12, 11, 72), "w": (1, 1, 200)},
    }
)

# Every halo tile takes these in the pass that they name.
HALO = [
    *harness.cases(
        test_conv.conv_forward,
        {
            "three-buffers": {"x": (3, 10, 9, 96), "w": (3, 3, 10), "padding": (1, 0, 2, 1)},
            "long-lines": {"x": (2, 4, 130, 32), "w": (3, 3, 8)},
            "pooled": {"x": (3, 9, 14, 32), "w": (3, 3, 136), "pool": True, "outputs": ("argmax",)},
        },
    ),
    *harness.cases(
        test_conv.conv_backward,
        {
            "padded": {"x": (3, 10, 9, 10), "w": (3, 3, 96), "padding": (1, 3, 0, 1), "outputs": ("dx",)},
            "unpadded": {"x": (1, 17, 16, 136), "w": (3, 3, 32), "activation": "silu", "outputs": ("dx",)},
        },
    ),
]

# An input's shape, and a layer's filters, size, stride and padding.
FIRST_LAYERS = [((3, 10, 11, 3), 72, 3, 1, 1), ((2, 13, 12, 4), 9, 7, 2, 3), ((2, 6, 5, 1), 20, 2, 1, 0)]


def _norm_block(filters):
    return [md.Conv(filters, 3, padding=1, bias=False), md.BatchNorm(), md.SiLU()]


# An input's shape, and layers whose ops share kernels in each of the ways that cuda/fusion.h lists. Nothing that
# jumps with rounding comes after a batch normalisation's sums, but for one maximum.
FUSED = {
    "residual": ((5, 12, 10, 3), [*_norm_block(40), md.Residual(_norm_block(40)), md.Conv(9, 1)]),
    "pool before": ((3, 10, 12, 9), [md.Conv(20, 3, bias=False), md.MaxPool(2), md.BatchNorm(), md.Conv(9, 2, 2)]),
    "pool after": ((7, 10, 12, 9), [md.BatchNorm(), md.SiLU(), md.AvgPool(2)]),
    "sum and pool": ((5, 3, 4, 20), [md.Residual(_norm_block(20)), md.GlobalMaxPool()]),
    "dropout": ((5, 3, 4, 9), [md.Conv(20, 2), md.Arctan(), md.Dropout(), md.Dense(9), md.Dropout(), md.Dense(3)]),
    "dense after": ((5, 2, 3, 9), [md.BatchNorm(), md.Dense(9)]),
    "depthwise": ((5, 9, 10, 72), [md.BatchNorm(), md.SiLU(), md.DepthwiseConv(3, 2, 1, bias=False), md.BatchNorm()]),
    "wide": ((5, 9, 7, 9), [md.Conv(200, 1, bias=False), md.BatchNorm(), md.Tanh(), md.Conv(9, 1)]),
    "many slices": ((67, 16, 16, 3), [md.Conv(8, 1, bias=False), md.BatchNorm(), md.Conv(3, 1)]),
}


def forced(target):
    """The target with each tile that takes any shape, whole and split."""
    return [
        target.with_options(tile=tile, split=split)
        for tile in PLAIN_TILES[: TILES[target.precision]]
        for split in (1, 3)
    ]


def _normal(*shape):
    """Exact in bf16."""
    return tensors.from_bf16(tensors.to_bf16(np.random.default_rng(shape).standard_normal(shape)))


def check_halo(case, target):
    with graph_dump.launches() as launches:
        assert harness.check(case, target)
    assert "halo" in launches[0].name


def check_first_layer(target, shape, filters, size, stride, padding):
    x, w, layer = (
        _normal(*shape),
        _normal(size, size, shape[3], filters),
        md.Conv(filters, size, stride, padding, False),
    )
    with graph_dump.launches() as launches:
        y = md.ops.run_layers([layer], x, weights={"conv1.weight": w}, device=target.device)["y"]
    assert "thin" in launches[1].name
    harness.assert_close("y", y, test_conv.expected_forward(x, w, stride=stride, padding=padding)["y"])


def run_fused(name, device):
    """Both passes of those layers."""
    shape, layers = FUSED[name]
    dy = _normal(shape[0], *Graph(layers, shape[1:]).output.shape)
    return md.ops.run_layers(layers, _normal(*shape), dy, device=device)


def check_fused(name, target):
    """Returns the launches. bf16 may round a few values the other way, after sums that were added in another order."""
    choice = target.with_options(split=1, tile=2 if target.precision == "fp32" else 5)  # Of 64 rows.
    with graph_dump.launches() as launches:
        actual = run_fused(name, choice.device)
    for key, expected in run_fused(name, choice.with_options(fuse=0).device).items():
        share = harness.BF16_EPSILON if target.device.bf16 else harness.FP32_TOLERANCE
        harness.assert_close(key, actual[key], expected, share)
    return launches


def main(where, precision):
    backend = devices.cuda() if where == "gpu" else emulator.backend(sanitize=True)
    target = Target(where, lambda: backend, precision, guard_bytes=0, runs=1)
    runs = [(harness.check, case, target) for case in CASES if not case.op.startswith("conv")]
    runs += [(harness.check, case, choice) for choice in forced(target) for case in RAGGED]
    runs += [(check_fused, name, target) for name in FUSED]
    crowded = target.with_options(multiprocessors=3)  # Blocks that stay on a multiprocessor then take several turns.
    runs += [(check_fused, name, crowded) for name in FUSED]
    if target.device.bf16:
        runs += [(check_halo, case, target.with_options(tile=tile)) for tile in HALO_TILES for case in HALO]
        runs += [(check_first_layer, target.with_options(tile=t), *layer) for t in THIN_TILES for layer in FIRST_LAYERS]
    for check, *arguments in runs:
        print(*arguments, flush=True)
        check(*arguments)
    print(f"{len(runs)} passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
