"""Choosing a device, and opening the back end that drives it."""

import functools
import logging
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from minidnn import _native
from minidnn.errors import DeviceError, InputError

LIBRARIES = Path(_native.__file__).parent / "backends"
MAX_THREADS = 1024
NVIDIA_DRIVER = Path("/dev/nvidiactl")


class FullDeviceError(DeviceError):
    """The device exists, but has too little free memory to be opened."""


@dataclass(frozen=True)
class Backend:
    """A back end's library and its options: all that is needed to open a device, in either precision."""

    name: str
    library: Path
    options: Mapping[str, int] = field(default_factory=dict)

    def open(self, bf16: bool = False) -> _native.Device:
        """A new device. One that has no bf16 arithmetic stays in fp32, and its `bf16` says so."""
        try:
            return _native.open_device(str(self.library), {**self.options, "bf16": int(bf16)})
        except RuntimeError as error:
            raise DeviceError(f"cannot use device '{self.name}': {error}") from None
        except MemoryError as error:
            raise FullDeviceError(f"cannot use device '{self.name}': {error}; another job may have filled it") from None


def choose(device: str | Backend = "auto", threads: int | None = None) -> Backend:
    """The back end for `cpu`, `cuda`, `cuda:N` or `auto`, which is CUDA where it works and else the CPU."""
    if isinstance(device, Backend):
        return device
    if device == "auto":
        fallback = cpu(threads)
        try:
            first = cuda(0)
            first.open()
        except DeviceError as error:
            if NVIDIA_DRIVER.exists():
                _warn_once(f"running on the CPU: {error}")
            return fallback
        return first
    if device == "cpu":
        return cpu(threads)
    if match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", str(device)):
        return cuda(int(match[1] or 0))
    raise InputError(f"unknown device {device!r}; use 'auto', 'cpu', 'cuda' or 'cuda:N'")


def cuda(index: int = 0) -> Backend:
    library = LIBRARIES / "cuda.so"
    if not library.exists():
        raise DeviceError("cannot use CUDA: minidnn was built without nvcc; put nvcc on PATH and install it again")
    return Backend(f"cuda:{index}", library, {"index": index})


def cpu(threads: int | None = None, instruction_set: str | None = None) -> Backend:
    """The CPU, with the named instruction set, else the one in MINIDNN_ISA, else the fastest."""
    supported = _native.instruction_sets()
    instruction_set = instruction_set or os.environ.get("MINIDNN_ISA") or supported[0]
    library = LIBRARIES / f"cpu_{instruction_set}.so"
    if instruction_set.endswith(".so"):  # Another build of the kernels, such as the tests' software twin.
        library = Path(instruction_set)
    elif instruction_set not in supported:
        raise DeviceError(f"this processor cannot run {instruction_set!r} kernels; it has {', '.join(supported)}")
    if threads is None:
        threads = usable_cores()
    if threads not in range(1, MAX_THREADS + 1):
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return Backend("cpu", library, {"threads": int(threads)})


def usable_cores() -> int:
    """The physical cores that this process may run on, within its container's CPU quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # Two hardware threads of one core share the multipliers and the L2 cache that the kernels fill.
    cores = {_read(f"/sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list") or str(i) for i in allowed}
    return min(len(cores), _quota_cores(), MAX_THREADS)


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _quota_cores(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """The tightest CPU quota on this process's control group and its ancestors, in cores."""
    limits = [f"{_read(f'{root}/cpu/cpu.cfs_quota_us')} {_read(f'{root}/cpu/cpu.cfs_period_us')}"]  # Version 1.
    match = re.search(r"^0::(.*)$", _read(membership), re.MULTILINE)
    group = Path(match[1] if match else "/")
    limits += [_read(f"{root}{folder}/cpu.max") for folder in (group, *group.parents)]
    quotas = (re.fullmatch(r"(\d+) (\d+)", limit) for limit in limits)
    return min((math.ceil(int(quota[1]) / int(quota[2])) for quota in quotas if quota), default=MAX_THREADS)


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
