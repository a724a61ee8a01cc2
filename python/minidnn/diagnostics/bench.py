"""Where a step's time goes: each op's work, its time, and how near that is to the device's roofline."""

import statistics
import time
from dataclasses import dataclass, replace
from typing import Literal

from minidnn.diagnostics import workload
from minidnn.engine.model import Front, model_of
from minidnn.training.settings import Settings
from minidnn.util import specs

type Timed = tuple[workload.OpCost, str, float]  # With its kernel and its seconds.

SAMPLE_SECONDS = 0.005  # Shorter steps are timed several at once, so that the wait for a GPU is a small share.


@dataclass(frozen=True)
class Row:
    """One op. `roofline` is the least time that the peaks allow, as a share of the time that it took.

    The FLOPs are a direct convolution's and the peak traffic is main memory's, so Winograd or a cache can pass 1.
    """

    layer: str
    phase: str
    op: str
    kernel: str
    flops: int
    bytes: int
    seconds: float
    roofline: float
    bound: Literal["compute", "memory"]


@dataclass(frozen=True)
class Profile:
    """`seconds` is a whole step's. On a GPU, where ops overlap, that can be less than the rows' sum."""

    device: str
    precision: str
    batch_size: int
    peak_flops: float
    peak_bytes_per_second: float
    rows: tuple[Row, ...]
    seconds: float

    @property
    def flops(self) -> int:
        return sum(row.flops for row in self.rows)

    @property
    def images_per_second(self) -> float:
        return self.batch_size / self.seconds


def profile(
    net: Front, batch_size: int, *, training: bool = True, settings: Settings | None = None, repeats: int = 15
) -> Profile:
    """Time a training step, which changes the weights, or a prediction. Each time is a median of `repeats`."""
    repeats = specs.whole(1)("repeats", repeats)
    model = model_of(net)
    with model.lock:
        work = workload.prepare(net, batch_size, training, settings)
        peaks = work.device.peak()
        steps = max(1, int(SAMPLE_SECONDS / step_seconds(work, 1)))
        seconds = statistics.median(step_seconds(work, steps) for _ in range(repeats))
        timed = [(cost, *timing) for cost, timing in zip(work.costs, work.program.profile(repeats), strict=True)]
    rows = tuple(_row(*each, *peaks) for each in (_over_all_slices(timed) if work.in_slices else timed))
    return Profile(model.device.description, model.precision, batch_size, *peaks, rows, seconds)


def step_seconds(work: workload.Workload, steps: int) -> float:
    """The mean wall time of that many steps in a row."""
    work.device.synchronize()
    start = time.perf_counter()
    work.program.run(steps)
    work.device.synchronize()
    return (time.perf_counter() - start) / steps


def _over_all_slices(timed: list[Timed]) -> list[Timed]:
    totals: dict[tuple[str, str, str], Timed] = {}
    for cost, kernel, seconds in timed:
        key = cost.layer, cost.phase, cost.op
        if key in totals:
            earlier, kernel, more = totals[key]
            cost = replace(cost, flops=cost.flops + earlier.flops, bytes=cost.bytes + earlier.bytes)
            seconds += more
        totals[key] = cost, kernel, seconds
    return list(totals.values())


def _row(cost: workload.OpCost, kernel: str, seconds: float, peak_flops: float, peak_bytes: float) -> Row:
    computing, moving = cost.flops / peak_flops, cost.bytes / peak_bytes
    roofline = max(computing, moving) / seconds if seconds > 0 else 0.0  # An op can be too quick for the clock.
    bound: Literal["compute", "memory"] = "compute" if computing > moving else "memory"
    return Row(cost.layer, cost.phase, cost.op, kernel, cost.flops, cost.bytes, seconds, roofline, bound)
