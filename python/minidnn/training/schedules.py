"""Learning-rate schedules. Each gives a factor on the optimiser's rate; a share is a share of the run's steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minidnn.util.specs import BelowOne, Count, Share, SpecError, Variant, function_or_none, list_of, number

Factor = Annotated[float, number(0, 1, above=True)]


class Trend(NamedTuple):
    """What a schedule remembers of the losses so far."""

    factor: float = 1.0
    lowest: float = math.inf
    stalled: int = 0


class Schedule(Variant, family="schedule"):
    def factors(self, steps: NDArray[np.int64], total: int, trend: Trend) -> NDArray[np.float64]:
        """The factor at each of these steps, counted from 0, of a run of `total` steps."""
        return np.full(len(steps), trend.factor)

    def observe(self, trend: Trend, loss: float) -> Trend:
        """The trend after one more epoch, given its validation loss or else its training loss."""
        return trend


class Constant(Schedule, kind="constant"):
    """The optimiser's own rate throughout."""


@dataclass(frozen=True, repr=False)
class Plateau(Schedule, kind="plateau"):
    """Multiplies the rate by `factor` once `patience` epochs in a row fail to cut the loss by the share `threshold`."""

    factor: Factor = 0.2
    patience: Count = 2
    threshold: BelowOne = 0.01

    def observe(self, trend: Trend, loss: float) -> Trend:
        if loss < trend.lowest * (1 - self.threshold):
            return Trend(trend.factor, loss)
        if trend.stalled + 1 < self.patience:
            return trend._replace(stalled=trend.stalled + 1)
        return Trend(trend.factor * self.factor, trend.lowest)


@dataclass(frozen=True, repr=False)
class Drops(Schedule, kind="drops"):
    """Multiplies the rate by `factor` at each of the shares `at`."""

    at: Annotated[Sequence[float], list_of(number(0, 1))] = (0.6, 0.85)
    factor: Factor = 0.2

    def factors(self, steps: NDArray[np.int64], total: int, trend: Trend) -> NDArray[np.float64]:
        points = sorted(round(share * total) for share in self.at)
        return np.asarray(self.factor ** np.searchsorted(points, steps, side="right"), np.float64)


def _ease(start: float, end: float, progress: NDArray[np.float64]) -> NDArray[np.float64]:
    """Half a cosine wave from start to end."""
    return np.asarray(end + (start - end) * (1 + np.cos(np.pi * progress)) / 2)


@dataclass(frozen=True, repr=False)
class Cosine(Schedule, kind="cosine"):
    """Rises in a line over the share `warmup`, then falls along a cosine toward `final`."""

    warmup: BelowOne = 0.05
    final: Share = 0.0

    def factors(self, steps: NDArray[np.int64], total: int, trend: Trend) -> NDArray[np.float64]:
        rise = int(self.warmup * total)
        falling = _ease(1, self.final, (steps - rise) / (total - rise))
        return np.where(steps < rise, (steps + 1) / (rise + 1), falling)


@dataclass(frozen=True, repr=False)
class OneCycle(Schedule, kind="one_cycle"):
    """Rises along a cosine from `start` over the share `warmup`, then falls along another toward `final`."""

    warmup: BelowOne = 0.3
    start: Share = 0.04
    final: Share = 0.0

    def factors(self, steps: NDArray[np.int64], total: int, trend: Trend) -> NDArray[np.float64]:
        rise = int(self.warmup * total)
        falling = _ease(1, self.final, (steps - rise) / (total - rise))
        return np.where(steps < rise, _ease(self.start, 1, steps / max(rise, 1)), falling)


@dataclass(frozen=True, repr=False)
class CustomSchedule(Schedule, kind="python"):
    """`function(share)` gives the factor once that share of the run's steps is done.

    A checkpoint keeps `samples` of it, by which it knows the function again.
    """

    function: Annotated[Callable[[float], float] | None, function_or_none] = None
    samples: Annotated[Sequence[float], list_of(number(0))] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.function is not None:
            object.__setattr__(self, "samples", tuple(self.factors(np.arange(16), 16, Trend()).tolist()))

    def to_fields(self) -> dict[str, Any]:
        return {"samples": list(self.samples)}

    def factors(self, steps: NDArray[np.int64], total: int, trend: Trend) -> NDArray[np.float64]:
        if self.function is None:
            raise SpecError("this schedule needs its Python function; give that as the schedule")
        shares = (steps / total).tolist()
        return np.array(
            [number(0)(f"the schedule's factor at {share:g}", _scalar(self.function(share))) for share in shares]
        )


def _scalar(value: Any) -> Any:
    """np.where gives an array even of one number."""
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def as_schedule(value: Any) -> Schedule:
    if callable(value) and not isinstance(value, type):
        return CustomSchedule(value)
    return Schedule.from_data(value or Constant())
