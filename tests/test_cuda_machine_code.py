"""The installed back end's machine code has the instructions that the design counts on, and no spills."""

import os
import re
import subprocess

import pytest

from minidnn.engine import devices
from tests.cuda_sweep import TILES
from tests.cuda_tools import binary_utility, lacking

LIBRARY = devices.LIBRARIES / "cuda.so"
PASSES = 3


def dump(*options):
    if not LIBRARY.exists():
        lacking("a build with CUDA")
    environment = {**os.environ, "NVDISASM_PATH": str(binary_utility("nvdisasm").parent)}
    return subprocess.check_output([binary_utility("cuobjdump"), *options, LIBRARY], env=environment, text=True)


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
    assert len(usage) > PASSES * sum(TILES.values())
    assert [name for name, stack, local in usage if int(stack) or int(local)] == []


def test_products_use_tensor_cores_and_asynchronous_copies(architectures):
    for architecture in architectures:
        kernels = dump("--dump-sass", f"--gpu-architecture=sm_{architecture}").split("Function : ")[1:]
        bf16, fp32 = ([code for code in kernels if tile in code.split("\n")[0]] for tile in ("MmaTile", "FmaTile"))
        assert (len(bf16), len(fp32)) == (PASSES * TILES["bf16"], PASSES * TILES["fp32"])
        for code in fp32:
            assert "LDS.128" in code or "LDS.U.128" in code
            assert ("LDGSTS" in code) == (architecture >= 80)
        for code in bf16 if architecture >= 80 else ():
            for instruction in ("HMMA.16816.F32.BF16", "LDSM.16.M", "LDGSTS.E.BYPASS.128", "STG.E.128"):
                assert instruction in code, f"sm_{architecture}: no {instruction} in {code.split()[0]}"
