"""Runs every CUDA kernel on ragged shapes, for a sanitizer to watch: python -m tests.cuda_sweep gpu|emulator PRECISION

The emulator is the sanitized one, and needs `emulator.sanitizer_environment()`. Each case is printed before it runs.
"""

import sys

from minidnn.engine import devices
from tests import emulator
from tests.kernels import harness, test_conv
from tests.kernels.cases import CASES
from tests.kernels.targets import Target

TILES = {"bf16": 7, "fp32": 3}

# Between them these end in a partial tile along every axis of every pass, after a whole one.
SHAPES = {
    "tall": {"x": (3, 10, 9, 9), "w": (3, 3, 10), "padding": 1, "activation": "silu", "addend": True},
    "wide": {"x": (1, 3, 4, 130), "w": (2, 1, 133)},
    "strided": {"x": (2, 8, 7, 10), "w": (3, 4, 18), "stride": 2, "padding": (1, 0, 2, 1)},
    "skipped-taps": {"x": (70, 3, 4, 5), "w": (3, 3, 7)},
    "pooled": {"x": (3, 11, 12, 3), "w": (2, 2, 12), "pool": True, "activation": "relu"},
    "dense": {"x": (5, 2, 3, 21), "w": (2, 3, 10)},
}
RAGGED = harness.cases(test_conv.conv_forward, SHAPES) + harness.cases(test_conv.conv_backward, SHAPES)


def forced(target):
    """The target with each tile, whole and split."""
    tiles = range(TILES[target.precision])
    return [target.with_options(tile=tile, split=split) for tile in tiles for split in (1, 3)]


def main(where, precision):
    backend = devices.cuda() if where == "gpu" else emulator.backend(sanitize=True)
    target = Target(where, lambda: backend, precision, guard_bytes=0, runs=1)
    runs = [(target, case) for case in CASES if not case.op.startswith("conv")]
    runs += [(choice, case) for choice in forced(target) for case in RAGGED]
    for choice, case in runs:
        print(choice, case, flush=True)
        harness.check(case, choice)
    print(f"{len(runs)} passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
