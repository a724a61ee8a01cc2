"""What the suites share: their jobs, a race against the fastest peer, and the rows that come of it."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.arena import Arena, Entry, once, say
from benchmarks.job import Job, Task
from benchmarks.report import Row
from minidnn import Settings
from minidnn.config import Config
from minidnn.nn.blueprint import Blueprint


class Unavailable(Exception):
    """A suite cannot run on this machine."""


@dataclass
class Context:
    """The arena, and the command's options of the same names."""

    arena: Arena
    device: str
    threads: int
    rounds: int
    seconds: float  # Of one turn.
    seed: int
    networks: int
    only: Sequence[str]
    side: int

    def job(self, task: Task, blueprint: Blueprint, batch_size: int, settings: Settings | None = None) -> Job:
        fields = blueprint.to_fields(), (settings or Settings()).to_fields()
        return Job(task, *fields, batch_size, device=self.device, threads=self.threads)

    def recipe_job(self, task: Task, recipe: str, batch_size: int | None = None) -> Job:
        config = Config.load(recipe)
        layers, settings = config.layers(config.count_classes()), config.settings()
        blueprint = Blueprint(layers, config.input_shape, config.init(), seed=config.values.seed)
        job = self.job(task, blueprint, batch_size or settings.batch_size, settings)
        return replace(job, recipe=str(config.path.absolute()), source=str(config.source))

    def versus(self, work: str, job: Job, target: float | None, steps: int | None = None) -> Row:
        """Our default against the fastest peer."""
        with self.arena.contest():
            peers = self.arena.peers(work, job, ("fp32", "bf16"))
            ours = self.arena.enter(job)
            self.arena.race([ours, *peers], self.rounds, self.seconds, steps)
        return row(work, ours, peers, target)

    def memory(self, work: str, job: Job) -> Row:
        """The most that two training steps add to a fresh process, against PyTorch with its own allocator."""
        say(work)
        peer = replace(job, task="step", side="pytorch", keep_memory=False)
        peer = replace(peer, precision="bf16" if self.arena.has_bf16(peer) else "fp32")
        ours, theirs = once(replace(job, task="epoch"), 1)["bytes"], once(peer, 1)["bytes"]
        if not ours:
            raise Unavailable("this system has no /proc/self/status")
        return Row(work, peer.variant, theirs / ours, 2, ours, theirs, "bytes")

    def fresh(self, work: str, against: str, sides: Sequence[tuple[Job, Sequence[str]]], target: float) -> Row:
        """A contest with a new process for every turn: an idle MPI rank would spin through the other side's."""
        say(work)
        is_start, steps = sides[0][0].task == "start", max(1, round(12 * self.seconds))
        turns = [[once(job, steps, launcher) for job, launcher in sides] for _ in range(self.rounds)]
        samples = [[turn[side]["wall" if is_start else "seconds"] for turn in turns] for side in (0, 1)]
        ours, theirs = map(statistics.median, samples)
        detail = {"seconds": {"minidnn": samples[0], against: samples[1]}}
        return Row(work, against, theirs / ours, target, ours, theirs, detail=detail)


def fastest(entries: Sequence[Entry]) -> Entry:
    return min(entries, key=lambda entry: entry.median)


def row(work: str, ours: Entry, others: Sequence[Entry], target: float | None) -> Row:
    """Ours against the fastest of the others, by their medians."""
    best = fastest(others)
    entries = {"minidnn": ours} | {entry.job.variant: entry for entry in others}
    detail: dict[str, Any] = {"seconds": {name: entry.seconds for name, entry in entries.items()}}
    if ours.job.task == "recipe":
        detail["accuracies"] = {
            name: [m.accuracy for m in entry.measurements if m.accuracy is not None] for name, entry in entries.items()
        }
    return Row(work, best.job.variant, best.median / ours.median, target, ours.median, best.median, detail=detail)


def with_mean(rows: Iterator[Row], work: str, target: float | None) -> Iterator[Row]:
    """The rows as they come, and then their geometric mean."""
    ratios = []
    for each in rows:
        ratios.append(each.ratio)
        yield each
    if len(ratios) > 1:
        yield Row(f"{work}, geometric mean of {len(ratios)}", "", statistics.geometric_mean(ratios), target)
