"""The installed back end's machine code has the instructions that the design counts on, and no spills."""

import functools
import re

import pytest

from minidnn.engine import devices
from scripts import count_loops
from tests import test_cuda_graph
from tests.cuda_tools import lacking

LIBRARY = devices.LIBRARIES / "cuda.so"
KERNELS = {"bf16": 11 + 9 + 7, "fp32": 3 * 3}  # Forward, dx and dw.

# The most instructions for each HMMA in sm_90's main loops: for any layer, and then for one with no padding.
MOST_INSTRUCTIONS = {
    "256x64": [3, 2.6],
    "128x128": [2.8, 2.5],
    "halo 256x64": [2.3],
    "halo 128x128": [2.3],
    "halo 256x32": [3],
    "128x64": [3.5, 3],
    "320x32": [4.2, 3],
    "128x32": [6.3],
    "64x64": [4.7],
    "64x32": [7.3],
    "thin 256x64": [5.3],
    "thin 256x32": [8.9],
}
LARGE_LAYER = 2e9  # FLOPs of one pass.


@functools.cache
def dump(*options):
    if not LIBRARY.exists():
        lacking("a build with CUDA")
    return count_loops.dump(LIBRARY, *options)


def machine_code(architecture):
    return dump("--dump-sass", f"--gpu-architecture=sm_{architecture}")


@pytest.fixture(scope="module")
def architectures():
    return sorted({int(number) for number in re.findall(r"sm_(\d+)\w*\.cubin", dump("--list-elf"))})


def test_a_general_build_serves_every_card_since_turing(architectures):
    if len(architectures) == 1:
        lacking("a build for more than one card")
    assert architectures in ([75, 80, 90, 100, 120], [75, 80, 90])  # Blackwell needs CUDA 12.8.
    assert "sm_80.ptx" in dump("--list-ptx")


def test_no_kernel_uses_local_memory():
    usage = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", dump("--dump-resource-usage"))
    assert len(usage) > sum(KERNELS.values())
    assert [name for name, stack, local in usage if int(stack) or int(local)] == []


def test_products_use_tensor_cores_and_asynchronous_copies(architectures):
    for architecture in architectures:
        kernels = machine_code(architecture).split("Function : ")[1:]
        bf16, fp32 = ([code for code in kernels if tile in code.split("\n")[0]] for tile in ("MmaTile", "FmaTile"))
        assert (len(bf16), len(fp32)) == (KERNELS["bf16"], KERNELS["fp32"])
        for code in fp32:
            assert "LDS.128" in code or "LDS.U.128" in code
            assert ("LDGSTS" in code) == (architecture >= 80)
        for code in bf16 if architecture >= 80 else ():
            for instruction in ("HMMA.16816.F32.BF16", "LDSM.16.M", "LDGSTS.E.BYPASS", "STG.E.128"):
                assert instruction in code, f"sm_{architecture}: no {instruction} in {code.split()[0]}"


@pytest.fixture(scope="module")
def ratios(architectures):
    """Of each kernel's loops, by its name in a profile."""
    if 90 not in architectures:
        lacking("a build for sm_90")
    found = {}
    for loop in count_loops.loops(machine_code(90)):
        assert loop.idle <= 30, f"{loop.kernel}: tensor cores wait after a barrier"
        found.setdefault(loop.kernel, []).append(loop.ratio)
    return found


def test_main_loops_do_not_grow(ratios):
    assert len(ratios) == KERNELS["bf16"]
    for kernel, own in ratios.items():
        most = MOST_INSTRUCTIONS[kernel.partition(" ")[2]]
        assert all(ratio <= limit for ratio, limit in zip(own, most, strict=True)), f"{kernel}: {own}"


@pytest.mark.parametrize("recipe", ["mnist", "stl10", "cifar10"])
def test_large_layers_spend_at_most_three_instructions_on_an_hmma(ratios, recipe):
    ops, launches = test_cuda_graph.step(recipe)
    counts = {}
    for launch in launches:
        op = ops[launch.op]
        if launch.name in ratios and op.flops >= LARGE_LAYER * (1 if op.phase == "forward" else 2):
            window = op.fields["window"]
            # An unpadded layer's data gradient is a padded convolution.
            padded = window["top"] or (launch.name.startswith("dx") and window["h"] > window["stride"])
            counts[op.layer, launch.name] = ratios[launch.name][0 if padded else -1]
    assert counts
    assert {layer: ratio for layer, ratio in counts.items() if ratio > 3} == {}
