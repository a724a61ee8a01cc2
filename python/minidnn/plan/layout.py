"""Where things lie on a device: how far channels are padded, and each variable's place in the flat buffers."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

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
    threads: int = 1
    is_fast: bool = False  # Whether it may round to 16 bits.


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

    def stretches(self, factors: tuple[float, float, float]) -> list[tuple[range, float]]:
        """The trained prefix in parts with one factor each: the first weight's, that of those between, or the last's.

        Any other variable goes with the weight before it.
        """
        weights = sum(variable.role == "weight" for variable in self.variables.values())
        starts, seen = {}, 0
        for variable in self.variables.values():
            seen += variable.role == "weight"
            if variable not in self.frozen:
                starts[self.offsets[variable]] = factors[2 if seen == weights else int(seen > 1)]
        changes = [next(run) for _, run in groupby(sorted(starts.items()), key=itemgetter(1))]
        ends = [*(start for start, _ in changes[1:]), self.trained]
        return [(range(start, end), factor) for (start, factor), end in zip(changes, ends, strict=True)]

    def _place(self, variables: list[Variable]) -> int:
        multiple = math.lcm(ALIGNMENT // 2, self.traits.channel_multiple)  # Aligned in the bf16 mirror too.
        for variable in variables:
            self.offsets[variable] = self.size
            self.size += round_up(math.prod(self.padded(variable)), multiple)
        return self.size
