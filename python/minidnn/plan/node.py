"""What every kind of node offers: what it can absorb, its forward and backward ops, and its ONNX form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import _native
from minidnn.plan.emitter import Emitter, Fields, Ref
from minidnn.plan.exporter import Exporter
from minidnn.plan.layout import Layout
from minidnn.plan.values import Value, Variable

TABLE_PIECES = 32

type OnnxOp = Callable[..., str]  # (operator, *inputs) -> its output's name; numbers become constants


class Function(NamedTuple):
    """An activation, with the properties that its functor declares."""

    name: str
    parameter: float
    monotonic: bool
    slope_from_output: bool
    export: Callable[[OnnxOp, str], str]
    table: bytes = b""  # The float32 rows of activations::Table.

    def __call__(self, x: ArrayLike) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Its values and slopes, by the code that the kernels use."""
        return _native.evaluate((self.name, self.parameter), self.table, np.asarray(x, np.float32))

    def fields(self, emit: Emitter) -> Fields:
        """What names it in an epilogue."""
        fields: Fields = {"activation": (self.name, self.parameter)}
        if self.table:
            rows = np.frombuffer(self.table, np.float32).reshape(-1, 1, 1, TABLE_PIECES)
            fields["table"] = emit.fixed(f"table {hash(self.table)}", rows, (len(rows), 1, 1, TABLE_PIECES))
        return fields


class Output(NamedTuple):
    """Where an op puts a result, and the epilogue that it applies first. An unwanted gradient has no tensor."""

    tensor: Ref | None
    epilogue: Fields


@dataclass(frozen=True)
class Mode:
    """How the layers that differ between training and inference behave."""

    backward: bool = False  # Whether a backward pass follows, which needs the variables unfolded.
    dropout: bool = False
    batch_statistics: bool = False
    running_share: float = 0.0  # Of a whole batch's part in the running statistics.
    measured: frozenset[Variable] = frozenset()  # Running statistics that the batch's own replace.


@dataclass(eq=False, kw_only=True)
class Node:
    """y = activation(op(x, *others) + addend).

    Each program works on its own copies, so `forward` may keep tensors on the node for `backward`.
    """

    is_view: ClassVar[bool] = False  # Whether y is x's memory in another shape, which needs no op.

    x: Value
    y: Value
    others: tuple[Value, ...] = ()  # All different, and none of them x.
    addend: Value | None = None
    activation: Function | None = None
    label: str = ""
    place: int = 0  # Its layer's, which keys its random stream.

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.x, *self.others

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (*self.operands, self.addend) if self.addend else self.operands

    @property
    def trained(self) -> Variable | None:
        """One of the variables that its backward op has gradients for."""
        return None

    @property
    def flops(self) -> int:
        """Of one sample's forward pass."""
        return 0

    @property
    def has_epilogue(self) -> bool:
        return bool(self.addend or self.activation)

    @property
    def is_bare(self) -> bool:
        """Whether it does nothing apart from its epilogue."""
        return False

    @property
    def picks_largest(self) -> bool:
        """Whether each output is the largest of some inputs, so that a monotonic activation may follow it instead."""
        return False

    @property
    def writes_fp32(self) -> bool:
        """Whether its op can give a program's result in fp32 on any device."""
        return False

    def applies_own_slope(self, layout: Layout) -> bool:
        """Whether its backward op applies its activation's derivative, so that nothing need be stored for that."""
        return False

    def prefers_thin_input(self, waste: float) -> bool:
        """Whether to pad the input to input_channel_multiple only; full padding grows it by the factor `waste`."""
        return False

    def in_mode(self, mode: Mode, layout: Layout) -> "Node":
        """A copy that behaves as the mode says."""
        return replace(self)

    def absorb(self, after: "Node", mode: Mode, layout: Layout) -> bool:
        """Take on the work of the only node that reads y, if the op can."""
        if self.is_view or not after.is_bare or self.activation or (self.addend and after.addend):
            return False
        self.addend, self.activation = self.addend or after.addend, after.activation
        return True

    def forward(self, emit: Emitter, inputs: Sequence[Ref], y: Output, backward: bool) -> None:
        """Write the forward ops. `inputs` hold the operands, and `backward` says whether that pass will follow."""
        raise NotImplementedError

    def backward(self, emit: Emitter, inputs: Sequence[Ref], dy: Ref, gradients: Sequence[Output]) -> None:
        """Write the ops for the gradient of each operand, and of its variables unless they are frozen."""
        raise NotImplementedError

    def export(self, out: Exporter) -> str:
        """Add the op as it runs in inference, without its epilogue, and return its output's name."""
        raise NotImplementedError
