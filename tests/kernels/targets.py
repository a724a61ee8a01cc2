"""The devices that the kernels are tested on. To add one, add a line to `every_target`."""

import dataclasses
import functools
from collections.abc import Callable

from minidnn import _native
from minidnn.engine import devices
from minidnn.errors import DeviceError
from tests import wide_cpu


@dataclasses.dataclass(eq=False)
class Target:
    """A back end in one precision. It is built and opened when a test first needs it."""

    name: str
    make_backend: Callable[[], devices.Backend]
    precision: str = "fp32"
    guard_bytes: int = 256  # 0 leaves each tensor at the very edges of its buffer, for AddressSanitizer to watch.
    runs: int = 2  # Every run must give the bits of the first.

    @functools.cached_property
    def backend(self):
        return self.make_backend()

    @functools.cached_property
    def device(self):
        return self.backend.open(bf16=self.precision == "bf16")

    @property
    def where(self):
        """The keyword arguments that put a network or a call of minidnn.ops here."""
        return {"device": self.backend, "precision": self.precision}

    def with_options(self, **options):
        """The same target with some of its back end's choices forced."""

        def make_backend():
            return dataclasses.replace(self.backend, options={**self.backend.options, **options})

        name = "-".join([self.name, *(f"{key}{value}" for key, value in options.items())])
        return dataclasses.replace(self, name=name, make_backend=make_backend)

    def __str__(self):
        return self.name


def _emulator():
    from tests import emulator

    return emulator.backend()


def _always_fast(build):
    """The build in its fast precision, which by rule it would use only for layers larger than most tests'."""
    return dataclasses.replace(build.with_options(int16=1), name=f"{build.name}-bf16", precision="bf16")


@functools.cache
def cpu_builds():
    """Each build of the CPU kernels that can run here, the fastest first, on two threads; then their fast precisions.

    The software twin stands in for whatever this processor lacks of AVX-512.
    """
    builds = [Target(name, functools.partial(devices.cpu, 2, name)) for name in _native.instruction_sets()]
    builds += [fast for fast in map(_always_fast, builds) if fast.device.bf16]
    twin, names = Target("wide", wide_cpu.backend), [build.name for build in builds]
    builds += [] if "avx512" in names else [twin]
    return builds + ([] if "avx512-bf16" in names else [_always_fast(twin)])


@functools.cache
def gpus():
    try:
        devices.cuda().open()
    except DeviceError:
        return []
    return [Target(f"gpu-{precision}", devices.cuda, precision) for precision in ("fp32", "bf16")]


@functools.cache
def hardware():
    """The targets that are fast enough for mid-sized work."""
    crowd = min(2 * devices.usable_cores() + 3, devices.MAX_THREADS)
    return [*cpu_builds(), *(cpu_builds()[0].with_options(threads=count) for count in (1, crowd)), *gpus()]


@functools.cache
def every_target():
    return [*hardware(), *(Target(f"emulator-{precision}", _emulator, precision) for precision in ("fp32", "bf16"))]
