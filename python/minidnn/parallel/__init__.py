"""The processes that train together. Without an MPI launcher that is a world of one, whose exchanges do nothing."""

import contextvars
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn import _native
from minidnn.engine import devices
from minidnn.engine.devices import Backend
from minidnn.errors import DeviceError, MinidnnError

# Set by Open MPI, by MPICH, Intel MPI and Slurm's PMI, and by MVAPICH. PMIx launchers give only a rank.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")

_alone = contextvars.ContextVar("alone", default=False)


class World:
    """Every rank must make the same exchanges in the same order.

    `local_rank` is this process's place among the ranks on its machine, and `core_sharers` how many of them may run
    on its cores.
    """

    rank = 0
    size = 1

    def __init__(self, local_rank: int = 0, core_sharers: int = 1) -> None:
        self.local_rank, self.core_sharers = local_rank, core_sharers

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def choose(self, device: str | Backend, threads: int | None) -> Backend:
        """As `devices.choose`, but with this rank's own GPU or its share of the cores."""
        if threads is None and self.core_sharers > 1:
            threads = max(1, devices.usable_cores() // self.core_sharers)
        if device in ("auto", "cuda"):
            # The last card that opens gives their number; ranks past it share.
            for last in range(self.local_rank, 0, -1):
                try:
                    devices.cuda(last).open()
                except DeviceError:
                    continue
                return devices.cuda(self.local_rank % (last + 1))
        return devices.choose(device, threads)

    def share(self, count: int) -> range:
        """This rank's part of that many things. The first ranks take the odd ones, so rank 0 is never empty."""
        return range(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def broadcast[T](self, value: T) -> T:
        """Rank 0's value."""
        return self.gather(value if self.is_root else None)[0]  # type: ignore[return-value]

    def barrier(self) -> None:
        self.gather(None)

    def from_root(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def sum(self, array: NDArray[np.float64]) -> NDArray[np.float64]:
        return array

    def any(self, flag: bool) -> bool:
        return flag

    def summing(self, device: _native.Device, tensor: _native.Tensor) -> Callable[[], None]:
        """A function that replaces an f32 tensor with its sum over the ranks."""
        return lambda: None

    def abort(self, code: int = 1) -> None:
        """End every rank, if there are others."""

    @contextmanager
    def together(self, *shared: type[BaseException]) -> Iterator[None]:
        """Marks a stretch where the others would wait for ever if this rank left, but by an error that all raise."""
        yield


def world() -> World:
    launched = _launched()
    return World(launched.local_rank, launched.core_sharers) if _alone.get() else launched


@contextmanager
def alone() -> Iterator[None]:
    """Inside, this rank trains and saves by itself. It keeps its GPU or its share of the cores."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


@functools.cache
def _launched() -> World:
    size = next((os.environ[name] for name in SIZE_VARIABLES if name in os.environ), None)
    if size is None and "PMIX_RANK" in os.environ:
        size = os.environ.get("SLURM_STEP_NUM_TASKS")  # Slurm may start even a lone task through PMIx.
    if size == "1" or (size is None and "PMIX_RANK" not in os.environ):
        return World()
    try:
        from minidnn.parallel.mpi import MpiWorld
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second when it finds no MPI library.
        raise MinidnnError(
            f"started by an MPI launcher, but MPI cannot be loaded ({error}); "
            "it needs the extra minidnn[mpi], so run: pip install mpi4py"
        ) from None
    joined = MpiWorld()
    if size is not None and str(joined.size) != size:
        raise MinidnnError(
            f"the launcher started {size} ranks, but MPI sees {joined.size}; use the mpiexec of mpi4py's MPI library"
        )
    return joined
