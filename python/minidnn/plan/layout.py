"""Where things lie on a device: how far channels are padded, and each variable's place in the flat buffers."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from minidnn.plan.values import Shape, Value, Variable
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
    is_host: bool = True


class Layout:
    """The flat buffer holds trained weights, then the other variables of trained layers, then frozen layers.

    So weight decay and the update each cover a prefix. Running statistics lie inside the updated prefix: their
    gradient is always zero, so the optimiser leaves them alone, while a weight average takes them in for free.

    `thin` is the input, if it is to be padded no further than to the input's multiple.
    """

    def __init__(
        self, variables: Mapping[str, Variable], traits: Traits, frozen: Collection[Variable], thin: Value | None
    ) -> None:
        self.variables, self.traits, self.frozen, self._thin = variables, traits, frozenset(frozen), thin
        trained = [variable for variable in variables.values() if variable not in self.frozen]
        self.offsets: dict[Variable, int] = {}  # In elements.
        self.size = 0
        self.decayed = self._place([variable for variable in trained if variable.role == "weight"])
        self.trained = self._place([variable for variable in trained if variable.role != "weight"])
        self._place([variable for variable in variables.values() if variable in self.frozen])
        if self.size > INT32_MAX:
            raise SpecError(f"the network has {self.size:,} parameters, and the limit is {INT32_MAX:,}")

    def channels(self, value: Value) -> int:
        thin = value is self._thin
        return round_up(value.c, self.traits.input_channel_multiple if thin else self.traits.channel_multiple)

    def padded(self, variable: Variable) -> Shape:
        h, w, inputs, outputs = variable.block
        inputs = self.channels(variable.reads) if variable.reads else inputs
        return h, w, inputs, round_up(outputs, self.traits.channel_multiple)

    def stretches(self, head_apart: bool) -> list[tuple[range, bool]]:
        """The parts of the trained prefix, and whether each is the head's: the last weight and what comes after it."""
        if not head_apart:
            return [(range(self.trained), True)]
        variables = list(self.variables.values())
        last = max((i for i, variable in enumerate(variables) if variable.role == "weight"), default=0)
        head = [self.offsets[variable] for variable in variables[last:]]
        parts = []
        for first, end in ((0, self.decayed), (self.decayed, self.trained)):
            middle = min((offset for offset in head if first <= offset < end), default=end)
            parts += [(range(first, middle), False), (range(middle, end), True)]
        return [(part, is_head) for part, is_head in parts if part]

    def _place(self, variables: list[Variable]) -> int:
        multiple = math.lcm(ALIGNMENT // 2, self.traits.channel_multiple)  # Aligned in the bf16 mirror too.
        for variable in variables:
            self.offsets[variable] = self.size
            self.size += round_up(math.prod(self.padded(variable)), multiple)
        return self.size
