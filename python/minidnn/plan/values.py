"""The tensors that flow through a network, and the variables that it keeps."""

import math
from dataclasses import dataclass
from typing import Literal

type Shape = tuple[int, int, int, int]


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
    """A named array of the model.

    A weight is drawn by the initialisation, decays, and reaches kernels in the activation type. A vector is trained
    too, but stays in fp32 and does not decay. A statistic is measured.
    """

    name: str
    role: Literal["weight", "vector", "statistic"]
    shape: tuple[int, ...]  # As users see it.
    block: Shape  # The same elements as kernels see them, before the last axis is padded.
    fill: float = 0.0  # The first value, apart from a weight's,
    deviation: float = 0.0  # and that of the normal noise on it.
    reads: Value | None = None  # A weight's input, whose padding its third axis shares.

    @property
    def size(self) -> int:
        return math.prod(self.shape)
