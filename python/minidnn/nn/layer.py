"""What every layer offers, and lists of layers read from plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from minidnn.plan.graph import Graph
from minidnn.plan.values import Value
from minidnn.util.specs import Spec, SpecError, Variant, refuse, whole, within

MAX_LAYERS = 50_000  # Those inside blocks included.
MAX_NESTING = 16


class Example(NamedTuple):
    """A few layers and an input for them. Nothing in them may jump with rounding, as ReLU after a product would."""

    layers: Sequence["Layer"]
    input_shape: tuple[int, ...]


class Layer(Variant, family="layer"):
    """An immutable spec that checks its arguments, and lowers itself to nodes of the graph."""

    is_block: ClassVar[bool] = False  # Whether its arguments that are lists hold layers.

    @property
    def inner(self) -> Sequence["Layer"]:
        """The layers inside a block."""
        return ()

    def lower(self, graph: Graph, x: Value) -> Value:
        """Add this layer's variables and nodes to the graph, and return its output."""
        raise NotImplementedError

    @classmethod
    def examples(cls) -> Sequence[Example]:
        """What the self-check runs forward and backward on a device, to trust this layer's kernels."""
        return ()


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
        if isinstance(value, list | tuple) and (kind == "repeat" or Layer.kinds.get(kind, Layer).is_block):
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
