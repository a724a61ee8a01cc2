"""The world of an MPI job. A rank that fails or leaves early ends the job, so that the others never hang."""

import atexit
import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from minidnn import _native
from minidnn.errors import MinidnnError
from minidnn.parallel import World


class _Goodbye:
    """What a rank sends as it exits."""


class MpiWorld(World):
    def __init__(self) -> None:
        self._comm = MPI.COMM_WORLD.Dup()  # The user's own messages never mix with ours.
        self.rank, self.size = self._comm.rank, self._comm.size
        machine = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        super().__init__(machine.rank, sum(bool(cores & other) for other in machine.allgather(cores)))
        machine.Free()

        self._failure: BaseException | None = None
        self._pid = os.getpid()
        self._print_exception, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._on_exit)

    def gather[T](self, value: T) -> list[T]:
        self._abort_if_failed()
        values: list[Any] = self._comm.allgather(value)
        if _Goodbye in map(type, values):
            raise MinidnnError(f"rank {list(map(type, values)).index(_Goodbye)} exited while the others were at work")
        return values

    def from_root(self, array: NDArray[Any]) -> NDArray[Any]:
        self._comm.Bcast(array)
        return array

    def sum(self, array: NDArray[np.float64]) -> NDArray[np.float64]:
        total = np.empty_like(array)
        self._comm.Allreduce(array, total)
        return total

    def any(self, flag: bool) -> bool:
        return bool(self.sum(np.array([flag], np.float64))[0])

    def summing(self, device: _native.Device, tensor: _native.Tensor) -> Callable[[], None]:
        def in_place() -> None:
            device.synchronize()
            memory = MPI.buffer.fromaddress(tensor.address, tensor.nbytes)
            self._comm.Allreduce(MPI.IN_PLACE, [memory, MPI.FLOAT])

        def through_host() -> None:
            array = tensor.read()
            self._comm.Allreduce(MPI.IN_PLACE, array)
            tensor.write(array)

        return in_place if device.is_host or _is_cuda_aware() else through_host

    def abort(self, code: int = 1) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # The launcher drops output that it has not yet forwarded.
        self._comm.Abort(code)

    @contextmanager
    def together(self, *shared: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except shared:
            raise
        except BaseException as error:
            self._failure = error
            raise

    def _abort_if_failed(self) -> None:
        if self._failure is not None:
            print(f"rank {self.rank} left training: {self._failure!r}", file=sys.stderr)
            self.abort()

    def _on_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._print_exception(kind, error, trace)
        if not isinstance(error, KeyboardInterrupt) and os.getpid() == self._pid:  # Rank 0 may still be saving.
            self.abort()

    def _on_exit(self) -> None:
        if os.getpid() == self._pid and not MPI.Is_finalized():
            self._abort_if_failed()
            if not all(isinstance(value, _Goodbye) for value in self._comm.allgather(_Goodbye())):
                print(f"rank {self.rank} exited while the others were at work", file=sys.stderr)
                self.abort()


def _is_cuda_aware() -> bool:
    """Whether MPI is certain to take a GPU's pointers now, by an extension that mpi4py does not wrap.

    Open MPI before 5 answers with how it was compiled, even where the support is switched off.
    """
    vendor, version = MPI.get_vendor()
    if not (vendor == "MPICH" or (vendor == "Open MPI" and version[0] >= 5)):
        return False
    libraries = ctypes.CDLL(None), ctypes.CDLL(MPI.__file__)
    queries = [library.MPIX_Query_cuda_support for library in libraries if hasattr(library, "MPIX_Query_cuda_support")]
    return bool(queries) and queries[0]() == 1
