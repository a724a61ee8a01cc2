"""The suites of a GPU. PyTorch compiles for a minute and is timed for a second, so many rows get ready at once."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

from benchmarks import architectures
from benchmarks.arena import Arena, Entry, WorkerError, say
from benchmarks.contest import Context, row, with_mean
from benchmarks.job import Job, Task
from benchmarks.report import Row
from benchmarks.suites import BATCH, PAPER, TRAINING


class Bout(NamedTuple):
    work: str
    job: Job
    target: float
    panel: str = ""
    network: str = ""


type Suite = Callable[[Context], Iterator[Bout]]


def _pretrained(context: Context, task: Task, size: int, panel: str) -> Iterator[Bout]:
    for name in context.only:
        work = f"{'Training' if task == 'step' else 'Predicting with'} {name}, batch {size}"
        yield Bout(work, context.job(task, architectures.blueprint(name, context.side), size), 2, panel, name)


def pretrained(context: Context) -> Iterator[Bout]:
    """Training steps of the pretrained networks."""
    return _pretrained(context, "step", BATCH, TRAINING)


def prediction(context: Context) -> Iterator[Bout]:
    """The pretrained networks' predictions."""
    for size in (1, BATCH):
        yield from _pretrained(context, "predict", size, f"Predicting {size}")


def train(context: Context) -> Iterator[Bout]:
    """Training steps of the paper's networks, by default and in fp32."""
    for name, (recipe, size) in PAPER.items():
        work, job = f"Training {name}, batch {size}", context.recipe_job("step", recipe, size)
        yield Bout(work, job, 2, TRAINING, name)
        yield Bout(f"{work}, both in fp32", replace(job, precision="fp32"), 1)


def batches(context: Context) -> Iterator[Bout]:
    """The paper's networks at small and large batches."""
    for (name, (recipe, _)), size in itertools.product(PAPER.items(), (32, 1024)):
        yield Bout(f"Training {name}, batch {size}", context.recipe_job("step", recipe, size), 1)


def _recipe(context: Context, recipe: str) -> Iterator[Bout]:
    job = context.recipe_job("step", recipe)
    yield Bout(f"Training {recipe}, batch {job.batch_size}", job, 2, TRAINING, recipe)


def cifar10(context: Context) -> Iterator[Bout]:
    """A training step of cifar10.yaml."""
    return _recipe(context, "cifar10.yaml")


def resnet(context: Context) -> Iterator[Bout]:
    """A training step of stl10-resnet.yaml."""
    return _recipe(context, "stl10-resnet.yaml")


def inference(context: Context) -> Iterator[Bout]:
    """Predictions with the paper's networks."""
    for (name, (recipe, _)), size in itertools.product(PAPER.items(), (1, 256)):
        yield Bout(f"Predicting with {name}, batch {size}", context.recipe_job("predict", recipe, size), 1)


SUITES: dict[str, Suite] = {
    suite.__name__: suite for suite in (train, cifar10, pretrained, prediction, resnet, batches, inference)
}
MEANS = {"pretrained": "Training these", "prediction": "Predicting with these"}


def rows(context: Context, names: Sequence[str], compiled: Sequence[str], at_once: int) -> Iterator[Row | WorkerError]:
    """A row that fails gives its error, and the others go on."""
    bouts = [(name, bout) for name in names for bout in SUITES[name](context)]
    results = (result for group in itertools.batched(bouts, at_once) for result in _contest(context, group, compiled))
    errors: list[WorkerError] = []

    def finished(count: int) -> Iterator[Row]:
        for result in itertools.islice(results, count):
            if isinstance(result, Row):
                yield result
            else:
                errors.append(result)

    for name in names:
        own = finished(sum(suite == name for suite, _ in bouts))
        yield from with_mean(own, MEANS[name], 2) if name in MEANS else own
    yield from errors


def _contest(
    context: Context, bouts: Sequence[tuple[str, Bout]], compiled: Sequence[str]
) -> Iterator[Row | WorkerError]:
    """Each bout has workers of its own. Nothing is timed until all are ready, and then one bout at a time."""
    searching = threading.Lock()
    with ExitStack() as stack, ThreadPoolExecutor(len(bouts)) as pool:
        arenas = [stack.enter_context(closing(Arena(context.arena.notes, searching))) for _ in bouts]
        for arena, (suite, _) in zip(arenas, bouts, strict=True):
            arena.compiling = suite in compiled
        futures = [pool.submit(_enter, arena, bout) for arena, (_, bout) in zip(arenas, bouts, strict=True)]
        pool.shutdown()
        for arena, (_, bout), future in zip(arenas, bouts, futures, strict=True):
            try:
                ours, *peers = entries = future.result()
                for entry in entries:
                    entry.take_probe()  # The first was taken on a shared card.
                arena.race(entries, context.rounds, context.seconds)
                yield row(bout.work, ours, peers, bout.target).charted(bout.panel, bout.network)
            except WorkerError as error:
                say(str(error))
                yield WorkerError(f"{bout.work} failed: {error.gist}")


def _enter(arena: Arena, bout: Bout) -> list[Entry]:
    """On a card with bf16, fp32 cannot be PyTorch's fastest."""
    job = replace(bout.job, threads=1)
    in_bf16 = job.precision != "fp32" and arena.has_bf16(replace(job, side="pytorch"))
    peers = arena.peers(bout.work, job, ["bf16" if in_bf16 else "fp32"])
    return [arena.enter(job), *peers]
