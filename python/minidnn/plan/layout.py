"""Where things lie on a device: how far channels are padded, and each variable's place in the flat buffers."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from minidnn.plan.graph import Graph, Shape, Value, Variable
from minidnn.util.specs import INT32_MAX, SpecError
from minidnn.util.tensors import DType, round_up

ALIGNMENT = 64  # Bytes; a cache line.


@dataclass(frozen=True)
class Traits:
    """All that planning knows of a device. The defaults stand for a CPU, where no device is open."""

    activation_type: DType = "f32"
    channel_multiple: int = 16
    input_channel_multiple: int = 1
    fuses_pool: Callable[[dict[str, int], int, int, int, int], bool] = lambda *_: True


class Layout:
    """The flat buffer holds trained weights, then the other variables of trained layers, then frozen layers.

    So weight decay and the update each cover a prefix. Running statistics lie inside the updated prefix: their
    gradient is always zero, so the optimiser leaves them alone, while a weight average takes them in for free.
    """

    def __init__(self, graph: Graph, traits: Traits, frozen: Collection[Variable] = ()) -> None:
        self.graph, self.traits, self.frozen = graph, traits, frozenset(frozen)
        readers = [node for node in graph.nodes if graph.input in node.inputs]
        waste = round_up(graph.input.c, traits.channel_multiple) / graph.input.c
        self._thin_input = all(node.prefers_thin_input(waste) and node.addend is not graph.input for node in readers)

        trained = [variable for variable in graph.variables.values() if variable not in self.frozen]
        self.offsets: dict[Variable, int] = {}  # In elements.
        self.size = 0
        self.decayed = self._place([variable for variable in trained if variable.role == "weight"])
        self.trained = self._place([variable for variable in trained if variable.role != "weight"])
        self._place([variable for variable in graph.variables.values() if variable in self.frozen])
        if self.size > INT32_MAX:
            raise SpecError(f"the network has {self.size:,} parameters, and the limit is {INT32_MAX:,}")

    def channels(self, value: Value) -> int:
        thin = value is self.graph.input and self._thin_input
        return round_up(value.c, self.traits.input_channel_multiple if thin else self.traits.channel_multiple)

    def padded(self, variable: Variable) -> Shape:
        h, w, _, c = variable.block
        return h, w, self.channels(variable.reads) if variable.reads else 1, round_up(c, self.traits.channel_multiple)

    def _place(self, variables: list[Variable]) -> int:
        multiple = math.lcm(ALIGNMENT // 2, self.traits.channel_multiple)  # Aligned in the bf16 mirror too.
        for variable in variables:
            self.offsets[variable] = self.size
            self.size += round_up(math.prod(self.padded(variable)), multiple)
        return self.size
