"""The graph that a list of layers stands for: values, variables and the nodes between them, before any fusion."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import ClassVar, Protocol

from minidnn.plan.layout import Layout, Traits
from minidnn.plan.node import Node
from minidnn.plan.values import Value, Variable
from minidnn.util.specs import INT32_MAX, SpecError, suggest
from minidnn.util.tensors import round_up


class Lowerable(Protocol):
    """All that a graph knows of a layer."""

    kind: ClassVar[str]

    def lower(self, graph: "Graph", x: Value) -> Value: ...


@dataclass(eq=False)
class Site:
    """A layer in its place. `number` counts from 1, as in "9" or, inside a block, "3.1"."""

    name: str
    number: str
    layer: Lowerable
    input: Value
    output: Value
    tensors: list[Variable] = field(default_factory=list)


class _PlacedError(SpecError):
    """An error that already names its layer."""


class Graph:
    """Layers add their nodes and variables to it, through their `lower`."""

    def __init__(self, layers: Sequence[Lowerable], input_shape: tuple[int, ...]) -> None:
        h, w, c = (1, 1, *input_shape)[-3:]
        self.input = Value(h, w, c, flat=len(input_shape) == 1)
        _check_size("the input", self.input.size)
        self.nodes: list[Node] = []
        self.sites: list[Site] = []  # A block comes before the layers inside it.
        self.variables: dict[str, Variable] = {}
        self._open: list[Site] = []
        self._lowered = 0
        self._seen: dict[str, Counter[str]] = defaultdict(Counter)  # The kinds of layer so far, in each scope.
        self.output = self.chain(layers, self.input)
        self.top = [site for site in self.sites if "." not in site.name]
        self._by_name = {site.name: site for site in self.sites}

    @property
    def current(self) -> Site:
        """The layer being lowered."""
        return self._open[-1]

    def chain(self, layers: Sequence[Lowerable], x: Value, branch: str = "") -> Value:
        """Lower the layers one after another, inside the current one if there is one."""
        scope = f"{self.current.name}.{branch}" if self._open else ""
        place = f"{self.current.number}.{branch}" if self._open else ""
        seen = self._seen[scope]
        for index, layer in enumerate(layers):
            seen[layer.kind] += 1
            site = Site(f"{scope}{layer.kind}{seen[layer.kind]}", f"{place}{seen.total()}", layer, x, x)
            self.sites.append(site)
            self._open.append(site)
            try:
                x = site.output = layer.lower(self, x)
                _check_size("its output", x.size)
            except SpecError as error:
                message = str(error) if isinstance(error, _PlacedError) else f"layer {site.number}, {layer}: {error}"
                raise _PlacedError(message, (index,)) from None
            self._open.pop()
            self._lowered += 1
        return x

    def add(self, node: Node) -> Value:
        node.label = self.current.name
        node.place = self._lowered + 1
        self.nodes.append(node)
        return node.y

    def declare(self, variable: Variable) -> Variable:
        """Make it the current layer's. The variable that is returned has its full name."""
        _check_size(f"its {variable.name}", math.prod(variable.block))
        variable = replace(variable, name=f"{self.current.name}.{variable.name}")
        self.variables[variable.name] = variable
        self.current.tensors.append(variable)
        return variable

    def weight(self, x: Value, h: int, w: int, filters: int, *, matrix: bool = False) -> Variable:
        block = (h, w, x.c, filters)
        shape = (h * w * x.c, filters) if matrix else block
        return self.declare(Variable("weight", "weight", shape, block, reads=x))

    def vector(self, name: str, length: int, fill: float = 0.0, *, trained: bool = True) -> Variable:
        return self.declare(Variable(name, "vector" if trained else "statistic", (length,), (1, 1, 1, length), fill))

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
        names = {site.name for site in sites}
        inside = (site for site in self.sites if not names.isdisjoint(_scopes(site.name)))
        return [variable for site in inside for variable in site.tensors]

    def layout(self, traits: Traits, frozen: Collection[Variable] = (), input_gradient: bool = False) -> Layout:
        """An input that has no gradient is padded less, if all that read it prefer that."""
        x = self.input
        waste = round_up(x.c, traits.channel_multiple) / x.c
        readers = [node for node in self.nodes if x in node.inputs]
        thin = not input_gradient and all(node.prefers_thin_input(waste) and node.addend is not x for node in readers)
        return Layout(self.variables, traits, frozen, x if thin else None)


def _scopes(name: str) -> Iterable[str]:
    """A layer's name, and those of the blocks around it."""
    return accumulate(name.split("."), lambda outer, inner: f"{outer}.{inner}")


def _check_size(what: str, size: int) -> None:
    if size > INT32_MAX:
        raise SpecError(f"{what} has {size:,} elements, and a tensor holds at most {INT32_MAX:,}; make it smaller")
