"""The optimisers' settings. Their rules are in include/minidnn/update.h, and their state lives with the network."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from minidnn.util.specs import BelowOne, Flag, NonNegative, Positive, Variant, number, optional

Clip = Annotated[float | None, optional(number(0, above=True))]


class Optimizer(Variant, family="optimizer"):
    """`clip` is the largest norm of the whole gradient. Decay applies to convolution and dense weights only."""

    state: ClassVar[tuple[str, ...]]  # The flat buffers that it keeps, named as the Update op names them.

    lr: float
    clip: float | None

    def op_fields(self) -> dict[str, Any]:
        raise NotImplementedError

    def corrections(self, updates: NDArray[np.int64] | int) -> tuple[Any, Any]:
        """The factors on the two moments at these updates, counted from 1."""
        return 1.0, 1.0


@dataclass(frozen=True, repr=False)
class SGD(Optimizer, kind="sgd"):
    """g += l2 * w; v = momentum * v + g; w -= lr * v, or lr * (momentum * v + g) with `nesterov`."""

    state = ("velocity",)

    lr: NonNegative = 0.01
    momentum: BelowOne = 0.9
    l2: NonNegative = 1e-4
    nesterov: Flag = False
    clip: Clip = None

    def op_fields(self) -> dict[str, Any]:
        return {"momentum": self.momentum, "nesterov": self.nesterov, "decay": self.l2}


@dataclass(frozen=True, repr=False)
class AdamW(Optimizer, kind="adamw"):
    """Adam with decoupled weight decay. `momentum` is its β₁."""

    state = ("velocity", "second_moment")

    lr: NonNegative = 1e-3
    momentum: BelowOne = 0.9
    beta2: BelowOne = 0.999
    epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.01
    clip: Clip = None

    def op_fields(self) -> dict[str, Any]:
        return {"momentum": self.momentum, "beta2": self.beta2, "epsilon": self.epsilon, "decay": self.weight_decay}

    def corrections(self, updates: NDArray[np.int64] | int) -> tuple[Any, Any]:
        return 1 / (1 - self.momentum**updates), 1 / (1 - self.beta2**updates)
