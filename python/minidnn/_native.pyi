"""The native runtime: memory, and programs made of the ops in include/minidnn/ops/."""

from collections.abc import Sequence
from typing import Any, Literal

from numpy.typing import NDArray

type _DType = Literal["u8", "u16", "i32", "f32", "bf16"]

class Tensor:
    """A contiguous NHWC view of a buffer. On the host, bf16 values are their bits as uint16."""

    @property
    def shape(self) -> tuple[int, int, int, int]: ...
    @property
    def dtype(self) -> _DType: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def address(self) -> int: ...
    def write(self, array: NDArray[Any], /) -> None:
        """Copy in a contiguous array of the same type and size, after all earlier work."""
    def read(self) -> NDArray[Any]:
        """Wait for all earlier work, and copy the tensor out."""

class Buffer:
    @property
    def nbytes(self) -> int: ...
    def view(self, offset: int, dtype: _DType, shape: Sequence[int], /) -> Tensor:
        """The tensor with these four extents that starts `offset` bytes in, a multiple of 16."""

class Op: ...

def op(name: str, /, **fields: Any) -> Op:
    """An op by its name and fields. A nested struct is a dict, an activation is (name, parameter)."""

def ops() -> list[str]:
    """The name of every op."""

class Program:
    def run(self, times: int = 1) -> None:
        """Replay the ops with the GIL released. On a GPU this returns before they finish."""
    def profile(self, repeats: int, /) -> list[tuple[str, float]]:
        """Run the ops `repeats` times; give each one's kernel and median seconds."""

class Device:
    """An open back end. Its properties are the `Traits` of include/minidnn/device.h."""

    @property
    def description(self) -> str: ...
    @property
    def is_host(self) -> bool: ...
    @property
    def threads(self) -> int: ...
    @property
    def bf16(self) -> bool: ...
    @property
    def activation_type(self) -> Literal["f32", "bf16"]: ...
    @property
    def channel_multiple(self) -> int: ...
    @property
    def input_channel_multiple(self) -> int: ...
    def allocate(self, nbytes: int, /) -> Buffer:
        """Zero-filled memory, or MemoryError."""
    def free_memory(self) -> int: ...
    def synchronize(self) -> None: ...
    def peak(self) -> tuple[float, float]:
        """FLOP/s and bytes/s."""
    def fuses_pool(self, window: dict[str, int], h: int, w: int, channels: int, filters: int, /) -> bool: ...
    def compile(self, ops: Sequence[Op], /) -> Program:
        """Check the ops (ValueError) and make them ready to run."""

def open_device(library: str, options: dict[str, int], /) -> Device: ...
def instruction_sets() -> list[str]:
    """The CPU back ends that this processor can run, the fastest first."""

def evaluate(activation: tuple[str, float], table: bytes, x: NDArray[Any], /) -> tuple[NDArray[Any], NDArray[Any]]:
    """An activation's values and slopes at x, in float32 on the host. `table` is for the one of that name."""

def activations() -> dict[str, tuple[bool, bool]]:
    """For each activation: whether it is monotonic, and whether its slope follows from its output."""
