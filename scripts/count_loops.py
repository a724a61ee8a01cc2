"""Counts the instructions in the main loop of each tensor-core product: python -m scripts.count_loops [LIBRARY [SM]]

It reads the machine code, so it needs cuobjdump and nvdisasm but no card. By default it reads sm_90's in the installed
back end.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from minidnn.engine import devices
from tests.cuda_tools import binary_utility

PASSES = {"Forward": "forward", "DataGradient": "dx", "WeightGradient": "dw"}
FEEDS = ["", "halo ", "thin "]  # As in cuda/tiles.h.
KERNEL = re.compile(rf"gemm.*\d({'|'.join(PASSES)})I.*MmaTileILi(\d+)ELi(\d+)E.*FeedE(\d)E")
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][^;]*);")


class Loop(NamedTuple):
    kernel: str  # As a profile names it.
    instructions: int
    products: int  # HMMAs.
    idle: int  # The most instructions between a barrier and the next HMMA.

    @property
    def ratio(self) -> float:
        return self.instructions / self.products


def dump(library: Path, *options: str) -> str:
    environment = {**os.environ, "NVDISASM_PATH": str(binary_utility("nvdisasm").parent)}
    return subprocess.check_output([binary_utility("cuobjdump"), *options, library], env=environment, text=True)


def loops(machine_code: str) -> Iterator[Loop]:
    """Each kernel's loops, the longest first: where it has two, the shorter is for layers with no padding."""
    for function in machine_code.split("Function : ")[1:]:
        if match := KERNEL.search(function.partition("\n")[0]):
            name = f"{PASSES[match[1]]} {FEEDS[int(match[4])]}{match[2]}x{match[3]}"
            code = {int(address, 16): text for address, text in INSTRUCTION.findall(function)}
            yield from sorted(_loops_in(name, code), reverse=True)


def _loops_in(name: str, code: dict[int, str]) -> Iterator[Loop]:
    for end, text in code.items():
        if jump := re.match(r"BRA.*0x([0-9a-f]+)", text):
            body = [code[address] for address in code if int(jump[1], 16) <= address <= end]
            marks = "".join("H" if line.startswith("HMMA") else "B" if line.startswith("BAR") else "." for line in body)
            if "H" in marks and "B" in marks:
                idle = max(len(gap) for gap in re.findall(r"B([^H]*)H", 2 * marks))
                yield Loop(name, len(body), marks.count("H"), idle)


def main(library: str | Path = devices.LIBRARIES / "cuda.so", architecture: str = "90") -> None:
    print(f"{'kernel':24}instructions  HMMA  ratio  after a barrier")
    for loop in sorted(
        loops(dump(Path(library), "--dump-sass", f"--gpu-architecture=sm_{architecture}")), reverse=True
    ):
        print(f"{loop.kernel:24}{loop.instructions:12}{loop.products:6}{loop.ratio:7.2f}{loop.idle:17}")


if __name__ == "__main__":
    main(*sys.argv[1:])
