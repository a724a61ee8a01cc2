"""The graph that a list of layers stands for: values, variables and the nodes between them, before any fusion."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias

from minidnn.util.specs import INT32_MAX, SpecError, suggest

if TYPE_CHECKING:
    from minidnn.nn.layer import Layer
    from minidnn.plan.nodes import Node

Shape: TypeAlias = tuple[int, int, int, int]


@dataclass(frozen=True, eq=False)
class Value:
    """One sample's share of a tensor that flows through the network. Users see a flat one as a vector."""

    h: int
    w: int
    c: int
    flat: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.c,) if self.flat else (self.h, self.w, self.c)

    @property
    def size(self) -> int:
        return self.h * self.w * self.c

    def __str__(self) -> str:
        return "x".join(map(str, self.shape))


@dataclass(frozen=True, eq=False)
class Variable:
    """A named array of the model: a drawn, decayed weight, a trained vector, or a running statistic."""

    name: str
    role: Literal["weight", "vector", "statistic"]
    shape: tuple[int, ...]  # As users see it.
    block: Shape  # The same elements as kernels see them, before padding.
    fill: float = 0.0
    reads: Value | None = None  # A weight's input, whose padding it shares.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Site:
    """A layer in its place. `number` counts from 1, as in "9" or, inside a block, "3.1"."""

    name: str
    number: str
    layer: "Layer"
    input: Value
    output: Value
    tensors: list[Variable] = field(default_factory=list)


class _PlacedError(SpecError):
    """An error that already names its layer."""


class Graph:
    """Layers add their nodes and variables to it, through `Layer.lower`."""

    def __init__(self, layers: Sequence["Layer"], input_shape: tuple[int, ...]) -> None:
        h, w, c = (1, 1, *input_shape)[-3:]
        self.input = Value(h, w, c, flat=len(input_shape) == 1)
        _check_size("the input", self.input.size)
        self.nodes: list[Node] = []
        self.sites: list[Site] = []  # A block comes before the layers inside it.
        self.variables: dict[str, Variable] = {}
        self._open: list[Site] = []
        self.output = self.chain(layers, self.input)
        self.top = [site for site in self.sites if "." not in site.name]
        self._by_name = {site.name: site for site in self.sites}
        if self.output.h * self.output.w != 1:
            last = self.top[-1]
            raise SpecError(
                f"layer {last.number}, {last.layer}: the network's output is {self.output}, not a vector; "
                "end it with Dense or GlobalAvgPool",
                (len(layers) - 1,),
            )

    @property
    def current(self) -> Site:
        """The layer being lowered."""
        return self._open[-1]

    def chain(self, layers: Sequence["Layer"], x: Value, branch: str = "") -> Value:
        """Lower the layers one after another, inside the current one if there is one."""
        scope = f"{self.current.name}.{branch}" if self._open else ""
        place = f"{self.current.number}.{branch}" if self._open else ""
        seen: Counter[str] = Counter()
        for index, layer in enumerate(layers):
            seen[layer.kind] += 1
            site = Site(f"{scope}{layer.kind}{seen[layer.kind]}", f"{place}{index + 1}", layer, x, x)
            self.sites.append(site)
            self._open.append(site)
            try:
                x = site.output = layer.lower(self, x)
                _check_size("its output", x.size)
            except SpecError as error:
                message = str(error) if isinstance(error, _PlacedError) else f"layer {site.number}, {layer}: {error}"
                raise _PlacedError(message, (index,)) from None
            self._open.pop()
        return x

    def add(self, node: "Node") -> Value:
        node.label = self.current.name
        node.place = len(self.nodes) + 1
        self.nodes.append(node)
        return node.y

    def weight(self, x: Value, h: int, w: int, filters: int, *, matrix: bool = False) -> Variable:
        block = (h, w, x.c, filters)
        _check_size("its weight", math.prod(block))
        shape = (h * w * x.c, filters) if matrix else block
        return self._declare(Variable(f"{self.current.name}.weight", "weight", shape, block, reads=x))

    def vector(self, name: str, length: int, fill: float = 0.0, *, trained: bool = True) -> Variable:
        name = f"{self.current.name}.{name}"
        return self._declare(Variable(name, "vector" if trained else "statistic", (length,), (1, 1, 1, length), fill))

    def site(self, layer: int | str) -> Site:
        """A layer by its index in the network's list, or by name."""
        if isinstance(layer, str):
            if layer not in self._by_name:
                raise SpecError(f"the network has no layer {layer!r}{suggest(layer, self._by_name)}")
            return self._by_name[layer]
        if isinstance(layer, bool) or layer not in range(-len(self.top), len(self.top)):
            raise SpecError(f"the network has no layer {layer!r}; give a name, or an index below {len(self.top)}")
        return self.top[int(layer)]

    def variables_of(self, sites: Iterable[Site]) -> list[Variable]:
        """Those of these layers, and of the layers inside them."""
        prefixes = tuple(f"{site.name}." for site in sites)
        return [variable for name, variable in self.variables.items() if name.startswith(prefixes)]

    def _declare(self, variable: Variable) -> Variable:
        self.variables[variable.name] = variable
        self.current.tensors.append(variable)
        return variable


def _check_size(what: str, size: int) -> None:
    if size > INT32_MAX:
        raise SpecError(f"{what} has {size:,} elements, and a tensor holds at most {INT32_MAX:,}; make it smaller")
