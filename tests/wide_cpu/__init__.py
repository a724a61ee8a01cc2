"""The CPU kernels with AVX-512's vector width, panels and int16 products, compiled to run on any processor."""

import fcntl
import functools
import subprocess
from pathlib import Path

from minidnn.engine.devices import Backend

HERE = Path(__file__).parent
BUILD = HERE.parent.parent / "build" / "wide_cpu"


@functools.cache
def backend():
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for arguments in (["-S", HERE, "-B", BUILD], ["--build", BUILD, "--parallel", "2"]):
            subprocess.run(["cmake", *arguments], check=True)
    return Backend("cpu", BUILD / "cpu_wide.so", {"threads": 2})
