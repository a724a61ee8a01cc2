"""What a training run is told to do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from minidnn.plan.task import Task
from minidnn.plan.values import Value
from minidnn.training.optimizers import SGD, Optimizer
from minidnn.training.schedules import Constant, Schedule, Trend, as_schedule
from minidnn.util.specs import (
    BelowOne,
    Count,
    Flag,
    NonNegative,
    Share,
    Spec,
    list_of,
    number,
    one_of,
    optional,
    refuse,
    spec_of,
    whole,
)
from minidnn.util.tensors import DType

Pixels = Annotated[int, whole(0, 2**15)]


@dataclass(frozen=True, repr=False)
class Augment(Spec):
    """Random changes to each training image, drawn from the seed and the step.

    flip        mirrors half of the images, left to right
    shift       moves an image by up to this many pixels each way; what is uncovered is the mean
    cutout      the side of a square that is set to the mean
    brightness  adds up to this many standard deviations, either way
    contrast    multiplies by a factor within this much of 1
    crop        fills the input with a random part of the image, of at least this share of its area
    mixup       blends pairs of images, and their labels, with a lesser share of u^(1 / mixup) / 2 for a uniform u
    """

    flip: Flag = False
    shift: Pixels = 0
    cutout: Pixels = 0
    brightness: NonNegative = 0.0
    contrast: Share = 0.0
    crop: Share = 0.0
    mixup: NonNegative = 0.0

    def op_fields(self) -> dict[str, Any]:
        return {**self.to_fields(), "flip": 0.5 * self.flip}


def _epochs(name: str, value: Any) -> Any:
    if isinstance(value, str) and value != "auto":
        raise refuse(name, "a whole number or 'auto'", value)
    return value if isinstance(value, str) else whole(1)(name, value)


def _class_weights(name: str, value: Any) -> Any:
    return (one_of("balanced") if isinstance(value, str) else list_of(number(0)))(name, value)


@dataclass(frozen=True, repr=False)
class Settings(Spec):
    """The arguments of `Network.fit`.

    epochs         "auto" chooses by the number of samples: see `epochs_for`
    class_weights  a factor on each class's loss; "balanced" gives every class the same total
    average        the decay, per step, of a running average of the weights that is validated and kept
    patience       stop after this many epochs in a row without a new best
    backbone_rate  a factor on the learning rate of all before the last convolution or dense layer
    inner_rate     a further one, on those between the first such layer and the last
    solve_head     the first epoch takes no steps, but solves the last layer on the features as they are
    head_penalty   for that, a factor on half its squared weights; by default, chosen by cross-validation
    """

    title: ClassVar[str] = "training"

    epochs: Annotated[int | Literal["auto"], _epochs] = 1
    batch_size: Count = 64
    optimizer: Annotated[Optimizer, spec_of(Optimizer)] = SGD()  # noqa: RUF009 (specs are immutable)
    schedule: Annotated[Schedule, lambda _, value: as_schedule(value)] = Constant()  # noqa: RUF009
    augment: Annotated[Augment | None, optional(spec_of(Augment))] = None
    label_smoothing: BelowOne = 0.0
    class_weights: Annotated[Sequence[float] | Literal["balanced"] | None, optional(_class_weights)] = None
    average: Annotated[float | None, optional(number(0, 1, below=True))] = None
    patience: Annotated[int | None, optional(whole(1))] = None
    shuffle: Flag = True
    backbone_rate: NonNegative = 1.0
    inner_rate: NonNegative = 1.0
    solve_head: Flag = False
    head_penalty: Annotated[float | None, optional(number(0, above=True))] = None

    def task(self, rows: int, source_type: DType, source_channels: int, start: Value | None = None) -> Task:
        """The program for a whole batch."""
        return Task(
            "train",
            rows,
            source_type,
            source_channels,
            start,
            optimizer=self.optimizer,
            augment=self.augment,
            smoothing=self.label_smoothing,
            weighted=self.class_weights is not None,
            averaged=self.average is not None,
            rate_factors=(self.backbone_rate, self.backbone_rate * self.inner_rate, 1),
        )

    def rates(self, steps: NDArray[Any], total: int, trend: Trend, updates: int) -> NDArray[np.float32]:
        """The table of `Rates` (include/minidnn/update.h) for these steps of a run, the first after `updates`."""
        rates = np.zeros((len(steps), 4), np.float32)
        rates[:, 0] = self.optimizer.lr * self.schedule.factors(steps, total, trend)
        rates[:, 1], rates[:, 2] = self.optimizer.corrections(updates + 1 + np.arange(len(steps)))
        if self.average is not None:
            # Corrected as Adam's moments are, so that the untrained first weights have no share in the average.
            rates[:, 3] = (1 - self.average) / (1 - self.average ** (steps + 1))
        return rates

    def epochs_for(self, samples: int) -> int:
        """Under "auto", a small set gets many passes, and the work on a large one grows with the root of its size."""
        return min(100, math.ceil(5000 / math.sqrt(samples))) if self.epochs == "auto" else self.epochs
