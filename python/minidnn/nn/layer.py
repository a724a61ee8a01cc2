"""The layers. Each is an immutable spec that checks its arguments, and lowers itself to nodes of the graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from minidnn.plan.graph import Graph, Value
from minidnn.plan.nodes import Convolution, Norm, Normalization, Pointwise, Pooling, Window
from minidnn.util.specs import (
    BelowOne,
    Count,
    Flag,
    NonNegative,
    Positive,
    Share,
    Spec,
    SpecError,
    Variant,
    optional,
    refuse,
    whole,
    within,
)

MAX_LAYERS = 2000  # Those inside blocks included.
MAX_NESTING = 16
MAX_EXTENT = 2**15  # Of a window, a stride or padding.
MAX_POOL_CELLS = 2**16  # The winner's place is kept in 16 bits.


def _padding(name: str, value: Any) -> Any:
    if isinstance(value, str) and value != "same":
        raise refuse(name, "a whole number or 'same'", value)
    return value if isinstance(value, str) else whole(0, MAX_EXTENT)(name, value)


Extent = Annotated[int, whole(1, MAX_EXTENT)]
Padding = Annotated[int | Literal["same"], _padding]


class Layer(Variant, family="layer"):
    @property
    def inner(self) -> Sequence["Layer"]:
        """The layers inside a block."""
        return ()

    def lower(self, graph: Graph, x: Value) -> Value:
        """Add this layer's variables and nodes to the graph, and return its output."""
        raise NotImplementedError


def _slide(x: Value, size: int, stride: int, padding: int | str, what: str) -> tuple[Window, int, int]:
    """A square window over x, and the output's height and width."""
    if isinstance(padding, str):
        h, w = -(-x.h // stride), -(-x.w // stride)
        top, left = (max((out - 1) * stride + size - extent, 0) // 2 for out, extent in ((h, x.h), (w, x.w)))
        return Window(size, size, stride, top, left), h, w
    if min(x.h, x.w) + 2 * padding < size:
        raise SpecError(
            f"its input is {x.h}x{x.w}, smaller than the {size}x{size} {what}; add padding or remove a pooling layer"
        )
    h, w = ((extent + 2 * padding - size) // stride + 1 for extent in (x.h, x.w))
    return Window(size, size, stride, padding, padding), h, w


def _cover(x: Value) -> Window:
    if max(x.h, x.w) > MAX_EXTENT:
        raise SpecError(f"its input is {x.h}x{x.w}, and it can cover at most {MAX_EXTENT:,} pixels each way")
    return Window(x.h, x.w)


def _convolve(graph: Graph, x: Value, window: Window, y: Value, bias: bool) -> Value:
    weight = graph.weight(x, window.h, window.w, y.c, matrix=y.flat)
    vector = graph.vector("bias", y.c) if bias else None
    return graph.add(Convolution(x=x, y=y, window=window, weight=weight, bias=vector, pixels=y.h * y.w))


def _pool(graph: Graph, x: Value, window: Window, y: Value, average: bool) -> Value:
    if not average and window.h * window.w > MAX_POOL_CELLS:
        raise SpecError(f"its window is {window.h}x{window.w}, over {MAX_POOL_CELLS:,} cells; pool in two stages")
    return graph.add(Pooling(x=x, y=y, window=window, average=average))


@dataclass(frozen=True, repr=False)
class Conv(Layer, kind="conv"):
    """A convolution with square filters. `padding="same"` gives ceil(input / stride) pixels each way."""

    filters: Count
    size: Extent
    stride: Extent = 1
    padding: Padding = 0
    bias: Flag = True

    def lower(self, graph: Graph, x: Value) -> Value:
        window, h, w = _slide(x, self.size, self.stride, self.padding, "filter")
        return _convolve(graph, x, window, Value(h, w, self.filters), self.bias)


@dataclass(frozen=True, repr=False)
class Dense(Layer, kind="dense"):
    """A fully connected layer. It flattens its input in height, width, channel order."""

    units: Count
    bias: Flag = True

    def lower(self, graph: Graph, x: Value) -> Value:
        return _convolve(graph, x, _cover(x), Value(1, 1, self.units, flat=True), self.bias)


@dataclass(frozen=True, repr=False)
class _Pool(Layer):
    average: ClassVar[bool]

    size: Extent
    stride: Annotated[int | None, optional(whole(1, MAX_EXTENT))] = None
    padding: Padding = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stride is None:
            object.__setattr__(self, "stride", self.size)
        if isinstance(self.padding, int) and self.padding >= self.size:
            with within("padding"):
                raise refuse(f"{type(self).__name__}'s padding", f"smaller than its size, {self.size}", self.padding)

    def __repr__(self) -> str:
        return super().__repr__().replace(f", stride={self.size},", ",").replace(f", stride={self.size})", ")")

    def lower(self, graph: Graph, x: Value) -> Value:
        window, h, w = _slide(x, self.size, self.stride or self.size, self.padding, "window")
        return _pool(graph, x, window, Value(h, w, x.c), self.average)


class MaxPool(_Pool, kind="max_pool"):
    """The largest value of each window. The stride is the size unless given."""

    average = False


class AvgPool(_Pool, kind="avg_pool"):
    """The mean of each window, padding left out. The stride is the size unless given."""

    average = True


class _GlobalPool(Layer):
    average: ClassVar[bool]

    def lower(self, graph: Graph, x: Value) -> Value:
        return _pool(graph, x, _cover(x), Value(1, 1, x.c, flat=True), self.average)


class GlobalAvgPool(_GlobalPool, kind="global_avg_pool"):
    """Each channel's mean over the whole image."""

    average = True


class GlobalMaxPool(_GlobalPool, kind="global_max_pool"):
    """Each channel's largest value over the whole image."""

    average = False


@dataclass(frozen=True, repr=False)
class Dropout(Layer, kind="dropout"):
    """In training, zeroes each value with probability p and scales the others by 1 / (1 - p)."""

    p: BelowOne = 0.5

    def __repr__(self) -> str:
        return f"Dropout({self.p})"

    def lower(self, graph: Graph, x: Value) -> Value:
        return graph.add(Pointwise(x=x, y=replace(x), drop=self.p))


@dataclass(frozen=True, repr=False)
class BatchNorm(Layer, kind="batch_norm"):
    """Batch normalisation. `momentum` is the batch's share of the running statistics; `scale` is gamma at first."""

    momentum: Share = 0.1
    epsilon: Positive = 1e-5
    scale: NonNegative = 1.0

    def lower(self, graph: Graph, x: Value) -> Value:
        norm = Norm(
            gamma=graph.vector("weight", x.c, self.scale),
            beta=graph.vector("bias", x.c),
            mean=graph.vector("mean", x.c, trained=False),
            variance=graph.vector("variance", x.c, 1.0, trained=False),
            epsilon=self.epsilon,
        )
        return graph.add(Normalization(x=x, y=replace(x), norm=norm, momentum=self.momentum))


@dataclass(frozen=True, repr=False)
class Residual(Layer, kind="residual"):
    """layers(x) + x.

    If the layers change the shape, or with `projection`, x passes through a strided 1x1 convolution (a dense layer,
    if they end in a vector), and a batch normalisation if they have one.
    """

    layers: Annotated[Sequence[Layer], lambda _, layers: layers_from_data(layers)]
    projection: Flag = False

    @property
    def inner(self) -> Sequence[Layer]:
        return self.layers

    def __str__(self) -> str:
        return f"Residual({len(self.layers)} layer{'s' * (len(self.layers) > 1)})"

    def lower(self, graph: Graph, x: Value) -> Value:
        y = graph.chain(self.layers, x)
        last, other = y, x
        if self.projection or (x.h, x.w, x.c) != (y.h, y.w, y.c):
            last, other = graph.chain(self._shortcut(x, y), x, "shortcut."), y
        # The branch that runs last is the sum's x, so that its op can do the adding.
        return graph.add(Pointwise(x=last, addend=other, y=replace(y)))

    def _shortcut(self, x: Value, y: Value) -> list[Layer]:
        norm = [replace(layer, scale=1.0) for layer in self.layers if isinstance(layer, BatchNorm)][:1]
        if y.flat:
            return [Dense(y.c, bias=not norm), *norm]
        stride = max(-(-x.h // y.h), -(-x.w // y.w))
        if (-(-x.h // stride), -(-x.w // stride)) != (y.h, y.w):
            raise SpecError(
                f"its layers turn {x.h}x{x.w} pixels into {y.h}x{y.w}, which no stride does to the shortcut; "
                "give them padding='same'"
            )
        return [Conv(y.c, 1, stride, bias=not norm), *norm]


@dataclass(frozen=True, repr=False)
class Repeat(Spec):
    """The arguments of `repeat` in plain data."""

    times: Annotated[int, whole(1, MAX_LAYERS)]
    layers: Any


def layers_from_data(data: Any, classes: int | None = None) -> tuple[Layer, ...]:
    """Layers from a list of layers or of their plain data.

    `{"repeat": {"times": n, "layers": [...]}}` is written out, and `classes` replaces that word as an argument.
    """
    return _read_layers(data, classes, 0)


def _read_layers(data: Any, classes: int | None, depth: int) -> tuple[Layer, ...]:
    if not isinstance(data, list | tuple) or not data:
        raise refuse("layers", "a list of at least one layer", data)
    layers: list[Layer] = []
    count = 0
    for index, entry in enumerate(data):
        with within(index):
            added = _read_entry(entry, classes, depth)
            count += sum(_count(layer, depth) for layer in added)
            _check_limits(count, depth)
            layers += added
    return tuple(layers)


def _read_entry(entry: Any, classes: int | None, depth: int) -> tuple[Layer, ...]:
    _check_limits(0, depth)
    if not isinstance(entry, Mapping) or len(entry) != 1:
        return (Layer.from_data(entry),)

    def resolve(value: Any) -> Any:
        if isinstance(value, list | tuple) and kind in ("repeat", Residual.kind):
            return _read_layers(value, classes, depth + 1)
        return classes if classes is not None and isinstance(value, str) and value == "classes" else value

    ((kind, arguments),) = entry.items()
    with within(kind):
        if isinstance(arguments, Mapping):
            arguments = dict(arguments)
            for key, value in arguments.items():
                with within(key):
                    arguments[key] = resolve(value)
        else:
            arguments = resolve(arguments)
        if kind == "repeat":
            repeat = Repeat.from_fields(arguments)
            with within("layers"):
                layers = layers_from_data(repeat.layers)
            _check_limits(repeat.times * sum(_count(layer, depth) for layer in layers), depth)
            return layers * repeat.times
    return (Layer.from_data({kind: arguments}),)


def _count(layer: Layer, depth: int) -> int:
    _check_limits(0, depth)
    return 1 + sum(_count(inner, depth + 1) for inner in layer.inner)


def _check_limits(count: int, depth: int) -> None:
    if depth > MAX_NESTING:
        raise SpecError(f"blocks are nested more than {MAX_NESTING} deep, which is the limit")
    if count > MAX_LAYERS:
        raise SpecError(f"the network has more than {MAX_LAYERS:,} layers, which is the limit")
