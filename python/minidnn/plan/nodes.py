"""The kinds of node. Each says what it can absorb, and writes its own forward and backward ops."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minidnn.plan.emitter import Emitter, Reader, Ref
from minidnn.plan.graph import Value, Variable
from minidnn.plan.layout import Layout

Fields: TypeAlias = dict[str, Any]
OnnxOp: TypeAlias = Callable[..., str]  # (operator, *inputs) -> its output's name; numbers become constants

FEW_CHANNELS = 7  # Padding these to a whole vector never pays.
WINOGRAD_GAIN = 0.45  # Its speed-up of a first layer, for each window that reads a pixel. Measured.


class Window(NamedTuple):
    h: int
    w: int
    stride: int = 1
    top: int = 0
    left: int = 0


class Function(NamedTuple):
    """An activation, with the properties that its functor declares."""

    name: str
    parameter: float
    monotonic: bool
    slope_from_output: bool
    export: Callable[[OnnxOp, str], str]


@dataclass(frozen=True)
class Norm:
    """The variables of a batch normalisation."""

    gamma: Variable
    beta: Variable
    mean: Variable
    variance: Variable
    epsilon: float

    def scale(self, read: Reader) -> NDArray[Any]:
        return np.asarray(read(self.gamma) / np.sqrt(read(self.variance) + self.epsilon))

    def shift(self, read: Reader, bias: NDArray[Any] | float = 0.0) -> NDArray[Any]:
        return np.asarray(read(self.beta) + (bias - read(self.mean)) * self.scale(read))


@dataclass(frozen=True)
class Mode:
    """How the layers that differ between training and inference behave."""

    dropout: bool = False
    batch_statistics: bool = False
    running_statistics: bool = False
    afresh: bool = False  # Whether the batch's statistics replace the running ones.


@dataclass(eq=False, kw_only=True)
class Node:
    """y = activation(op(x) + addend). Each program works on its own copies, so `forward` may keep tensors on it."""

    x: Value
    y: Value
    addend: Value | None = None
    activation: Function | None = None
    label: str = ""
    place: int = 0

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x, self.addend) if self.addend else (self.x,)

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

    def prefers_thin_input(self, waste: float) -> bool:
        """Whether to pad the input to input_channel_multiple only; full padding grows it by the factor `waste`."""
        return False

    def in_mode(self, mode: Mode, layout: Layout) -> "Node":
        """A copy that behaves as the mode says."""
        return replace(self)

    def absorb(self, after: "Node", mode: Mode, layout: Layout) -> bool:
        """Take on the work of the only node that reads y, if the op can."""
        if not after.is_bare or self.activation or (self.addend and after.addend):
            return False
        self.addend, self.activation = self.addend or after.addend, after.activation
        return True

    def forward(self, emit: Emitter, x: Ref, epilogue: Fields, y: Ref, backward: bool) -> None:
        """Write the forward op. `backward` says whether the backward one will follow."""
        raise NotImplementedError

    def backward(self, emit: Emitter, x: Ref, dy: Ref, epilogue: Fields, dx: Ref | None) -> None:
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class Pointwise(Node):
    """Dropout, a batch normalisation with fixed statistics, or only an epilogue."""

    drop: float = 0.0
    norm: Norm | None = None
    _scale: Ref | None = None

    @property
    def is_bare(self) -> bool:
        return not self.drop and not self.norm

    def in_mode(self, mode: Mode, layout: Layout) -> Node:
        return replace(self, drop=self.drop if mode.dropout else 0.0)

    def forward(self, emit: Emitter, x: Ref, epilogue: Fields, y: Ref, backward: bool) -> None:
        self._scale = emit.derived(self.norm.gamma, self.norm.scale) if self.norm else None
        shift = emit.derived(self.norm.beta, self.norm.shift) if self.norm else None
        emit.op("PointwiseForward", x=x, scale=self._scale, shift=shift, epilogue=epilogue, y=y, **self._mask(emit))

    def backward(self, emit: Emitter, x: Ref, dy: Ref, epilogue: Fields, dx: Ref | None) -> None:
        emit.op("PointwiseBackward", dy=dy, scale=self._scale, epilogue=epilogue, dx=dx, **self._mask(emit))

    def _mask(self, emit: Emitter) -> Fields:
        return {"drop": self.drop, "stream": emit.stream(self.place)} if self.drop else {}


@dataclass(eq=False, kw_only=True)
class Pooling(Node):
    window: Window
    average: bool
    _argmax: Ref | None = None

    @property
    def halves(self) -> bool:
        """Whether it is the 2x2 max pool that a convolution may take in."""
        unpadded = (self.y.h, self.y.w) == (self.x.h // 2, self.x.w // 2)
        return not self.average and self.window == Window(2, 2, 2) and unpadded

    def forward(self, emit: Emitter, x: Ref, epilogue: Fields, y: Ref, backward: bool) -> None:
        self._argmax = emit.temporary(self.y, "u16") if backward and not self.average else None
        window = self.window._asdict()
        emit.op("PoolForward", x=x, window=window, average=self.average, argmax=self._argmax, epilogue=epilogue, y=y)

    def backward(self, emit: Emitter, x: Ref, dy: Ref, epilogue: Fields, dx: Ref | None) -> None:
        emit.op("PoolBackward", dy=dy, window=self.window._asdict(), argmax=self._argmax, epilogue=epilogue, dx=dx)


@dataclass(eq=False, kw_only=True)
class Convolution(Node):
    """A dense layer too: its window covers the whole input."""

    window: Window
    weight: Variable
    bias: Variable | None
    pixels: int  # Of the output, before any pooling.
    pool: bool = False
    folded: Norm | None = None
    _argmax: Ref | None = None

    @property
    def trained(self) -> Variable:
        return self.weight

    @property
    def flops(self) -> int:
        return 2 * self.pixels * self.weight.size

    def prefers_thin_input(self, waste: float) -> bool:
        gain = WINOGRAD_GAIN * self.window.h * self.window.w / self.window.stride**2  # It needs whole vectors.
        return self.x.c <= FEW_CHANNELS or (self.pixels > 1 and waste > gain)

    def absorb(self, after: Node, mode: Mode, layout: Layout) -> bool:
        if not self.has_epilogue and not self.pool:
            if isinstance(after, Pointwise) and after.norm and not self.folded and not mode.batch_statistics:
                self.folded = after.norm
                return True
            if isinstance(after, Pooling) and after.halves:
                channels = layout.channels(self.x), layout.channels(self.y)
                self.pool = layout.traits.fuses_pool(self.window._asdict(), self.x.h, self.x.w, *channels)
                return self.pool
        return super().absorb(after, mode, layout)

    def forward(self, emit: Emitter, x: Ref, epilogue: Fields, y: Ref, backward: bool) -> None:
        weight, bias = self._operands(emit)
        self._argmax = emit.temporary(self.y, "u16") if backward and self.pool else None
        emit.op(
            "ConvForward",
            emit.rows * self.flops,
            x=x,
            w=weight,
            bias=bias,
            window=self.window._asdict(),
            pool=self.pool,
            argmax=self._argmax,
            steady_weights=emit.steady,
            epilogue=epilogue,
            y=y,
        )

    def backward(self, emit: Emitter, x: Ref, dy: Ref, epilogue: Fields, dx: Ref | None) -> None:
        dw = emit.gradient(self.weight)
        emit.op(
            "ConvBackward",
            emit.rows * self.flops * (bool(dx) + bool(dw)),
            x=x,
            w=emit.variable(self.weight),
            dy=dy,
            window=self.window._asdict(),
            argmax=self._argmax,
            epilogue=epilogue,
            dx=dx,
            dw=dw,
            dbias=emit.gradient(self.bias),
        )

    def _operands(self, emit: Emitter) -> tuple[Ref, Ref | None]:
        weight, bias, norm = self.weight, self.bias, self.folded
        if norm is None:
            return emit.variable(weight), emit.variable(bias) if bias else None
        return (
            emit.derived(weight, lambda read: read(weight) * norm.scale(read)),
            emit.derived(norm.mean, lambda read: norm.shift(read, read(bias) if bias else 0.0)),
        )


@dataclass(eq=False, kw_only=True)
class Normalization(Node):
    """Batch normalisation with the batch's own statistics."""

    norm: Norm
    momentum: float
    running: bool = False
    _batch: Fields | None = None

    @property
    def trained(self) -> Variable:
        return self.norm.gamma

    def in_mode(self, mode: Mode, layout: Layout) -> Node:
        if mode.batch_statistics and self.norm.gamma not in layout.frozen:
            momentum = float(self.momentum > 0) if mode.afresh else self.momentum
            return replace(self, running=mode.running_statistics, momentum=momentum)
        return Pointwise(x=self.x, y=self.y, label=self.label, norm=self.norm)

    def forward(self, emit: Emitter, x: Ref, epilogue: Fields, y: Ref, backward: bool) -> None:
        self._batch = {"mean": emit.per_channel(self.x), "inverse_std": emit.per_channel(self.x)}
        emit.op(
            "BatchNormForward",
            x=x,
            gamma=emit.variable(self.norm.gamma),
            beta=emit.variable(self.norm.beta),
            epsilon=self.norm.epsilon,
            momentum=self.momentum,
            running_mean=emit.variable(self.norm.mean) if self.running else None,
            running_var=emit.variable(self.norm.variance) if self.running else None,
            epilogue=epilogue,
            y=y,
            **self._batch,
        )

    def backward(self, emit: Emitter, x: Ref, dy: Ref, epilogue: Fields, dx: Ref | None) -> None:
        emit.op(
            "BatchNormBackward",
            x=x,
            dy=dy,
            gamma=emit.variable(self.norm.gamma),
            epilogue=epilogue,
            dx=dx,
            dgamma=emit.gradient(self.norm.gamma),
            dbeta=emit.gradient(self.norm.beta),
            **(self._batch or {}),
        )
