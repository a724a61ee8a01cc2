"""What is compared with what, and the targets. Each suite yields rows of the report."""

import itertools
import shutil
import statistics
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from benchmarks import networks
from benchmarks.arena import Arena, Entry, PeerCrash, once, say
from benchmarks.job import Job, Task
from benchmarks.report import Row
from minidnn import Settings, _native, devices
from minidnn.config import Config
from minidnn.nn.blueprint import Blueprint

PAPER = {"A.2": ("mnist.yaml", 128), "A.1": ("stl10.yaml", 64)}
LEAST_RANDOM_SECONDS = 0.005
WITHIN_5_PERCENT = 1 / 1.05


class Unavailable(Exception):
    """A suite cannot run on this machine."""


@dataclass
class Suites:
    arena: Arena
    device: str
    threads: int
    rounds: int
    seconds: float  # Of one turn.
    seed: int
    networks: int
    resnet_recipe: str
    fast_recipe: str

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    def train(self) -> Iterator[Row]:
        """Training steps of the paper's networks, by default and in fp32."""
        has_bf16 = devices.choose(self.device, self.threads).open(bf16=True).bf16
        for name, (recipe, batch_size) in PAPER.items():
            job, work = self._job("step", recipe, batch_size), f"Training {name}, batch {batch_size}"
            with self.arena.contest():
                peers = self.arena.peers(work, job, ("fp32", "bf16"))
                ours = [
                    self.arena.enter(replace(job, precision=p)) for p in (("auto", "fp32") if has_bf16 else ("auto",))
                ]
                self.arena.race([*ours, *peers], self.rounds, self.seconds)
            fp32, bf16 = ([peer for peer in peers if peer.job.precision == p] for p in ("fp32", "bf16"))
            yield _row("train", work, ours[0], peers, 2, headline=True)
            yield _row("train", f"{work}, fp32", ours[-1], fp32, 3 if self.on_cpu else 1, headline=has_bf16)
            if bf16 and min(peers, key=_median) not in bf16:
                yield _row("train", f"{work}, against bf16", ours[0], bf16, 1)
            if self.on_cpu and _native.instruction_sets()[0] == "avx2":  # Holding both sides to it changes nothing.
                yield _row("train", f"{work}, AVX2 (the same timings)", ours[0], peers, 2.5)

    def avx2(self) -> Iterator[Row]:
        """The same with both sides held to AVX2."""
        if "avx2" not in _native.instruction_sets()[1:]:
            raise Unavailable("the processor has no wider vectors than AVX2 to give up")
        for name, (recipe, batch_size) in PAPER.items():
            job = replace(self._job("step", recipe, batch_size), hold_to_avx2=True)
            yield self._versus("avx2", f"Training {name}, batch {batch_size}, AVX2", job, 2.5)

    def batches(self) -> Iterator[Row]:
        """The same at small and large batches."""
        for (name, (recipe, _)), batch_size in itertools.product(PAPER.items(), (32, 1024)):
            yield self._versus(
                "batches", f"Training {name}, batch {batch_size}", self._job("step", recipe, batch_size), 1
            )

    def resnet(self) -> Iterator[Row]:
        """A training step of the residual network."""
        job = self._job("step", self.resnet_recipe)
        yield self._versus("resnet", f"Training the residual network, batch {job.batch_size}", job, 2)

    def inference(self) -> Iterator[Row]:
        """Predictions, against the faster of PyTorch and, on a CPU, ONNX Runtime."""
        for (name, (recipe, _)), batch_size in itertools.product(PAPER.items(), (1, 256)):
            job = self._job("predict", recipe, batch_size)
            yield self._versus("inference", f"Inference on {name}, batch {batch_size}", job, 1.5 if self.on_cpu else 1)

    def random(self) -> Iterator[Row]:
        """Training steps of random networks that take PyTorch 5 ms or more."""
        ratios: list[float] = []
        for blueprint, batch_size in itertools.islice(networks.draws(self.seed), 20 * self.networks):
            job = Job("step", blueprint.to_fields(), Settings().to_fields(), batch_size, threads=self.threads)
            work = f"Batch {batch_size} of {networks.describe(blueprint)}"
            try:
                with self.arena.contest():
                    peers = self.arena.peers(work, job, ("fp32", "bf16"), LEAST_RANDOM_SECONDS)
                    if min(peer.probe for peer in peers) < LEAST_RANDOM_SECONDS:
                        say("  too small; drawing another")
                        continue
                    ours = self.arena.enter(job)
                    self.arena.race([ours, *peers], self.rounds, self.seconds / 5)
            except PeerCrash as crash:
                self.arena.note(f"{work}: {crash}, so another network was drawn")
                continue
            row = _row("random", work, ours, peers, 0.9)
            yield replace(row, detail=row.detail | {"network": job.blueprint_fields})
            ratios.append(row.ratio)
            if len(ratios) == self.networks:
                break
        if not ratios:
            raise Unavailable("PyTorch takes under 5 ms on every network drawn")
        work, against = f"Training {len(ratios)} random networks", "PyTorch's fastest on each"
        yield Row("random", f"{work}, geometric mean", against, statistics.geometric_mean(ratios), 1.5, headline=True)
        yield Row("random", f"{work}, the worst", against, min(ratios), 0.9)

    def recipe(self) -> Iterator[Row]:
        """The fast MNIST recipe's time to its final accuracy, with a new seed each round."""
        job = self._job("recipe", self.fast_recipe)
        row = self._versus("recipe", f"All of {self.fast_recipe}", job, 3, steps=1)
        for variant, accuracies in row.detail["accuracies"].items():
            self.arena.notes.append(
                f"{row.work}, test accuracy by seed, {variant}: {', '.join(f'{a:.2%}' for a in accuracies)}"
            )
        yield row

    def memory(self) -> Iterator[Row]:
        """The most memory that training A.1 adds after the imports."""
        job = self._job("epoch", *PAPER["A.1"])
        peer = replace(job, task="step", side="pytorch", precision="fp32", keep_memory=False)
        variants = [peer] + [replace(peer, precision="bf16")] * self.arena.has_bf16(peer)
        ours, (theirs, variant) = once(job, 3)["bytes"], min((once(v, 2)["bytes"], v.variant) for v in variants)
        if not ours:
            raise Unavailable("this system has no /proc/self/status")
        yield Row("memory", "Memory added by training A.1", variant, theirs / ours, 2, ours, theirs, "bytes")

    def startup(self) -> Iterator[Row]:
        """From the command to the end of its first step."""
        job = self._job("start", PAPER["A.2"][0])
        sides = [(job, ()), (replace(job, side="pytorch", precision="fp32"), ())]
        yield self._fresh("startup", "From `minidnn train mnist.yaml` to its first step", "a PyTorch script", sides, 2)

    def epoch(self) -> Iterator[Row]:
        """What the training loop adds to bare steps."""
        job = self._job("step", PAPER["A.2"][0])
        with self.arena.contest():
            bare, fit, command = (self.arena.enter(replace(job, task=task)) for task in ("step", "epoch", "command"))
            self.arena.race([bare, fit, command], self.rounds, 0, steps=max(1, round(20 * self.seconds / bare.probe)))
        for work, entry in [("`fit`", fit), ("`minidnn train`, with validation", command)]:
            row = _row("epoch", f"An epoch of A.2 in {work}", entry, [bare], WITHIN_5_PERCENT)
            yield replace(row, against="our bare steps")

    def scaling(self) -> Iterator[Row]:
        """Two threads against one."""
        for name, (recipe, batch_size) in PAPER.items():
            with self.arena.contest():
                one, two = (self.arena.enter(replace(self._job("step", recipe, batch_size), threads=n)) for n in (1, 2))
                self.arena.race([one, two], self.rounds, self.seconds)
            yield replace(_row("scaling", f"Training {name} on 2 threads", two, [one], 1.85), against="1 thread")

    def ranks(self) -> Iterator[Row]:
        """Two MPI ranks of one thread against one."""
        mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
        if not (mpiexec and find_spec("mpi4py")):
            raise Unavailable("it needs mpi4py and mpiexec; run: pip install mpi4py mpich")
        job = replace(self._job("epoch", *PAPER["A.2"]), threads=1)
        yield self._fresh("ranks", "Training A.2 on 2 ranks", "1 rank", [(job, (mpiexec, "-n", "2")), (job, ())], 1.7)

    def _job(self, task: Task, recipe: str, batch_size: int | None = None) -> Job:
        config = Config.load(recipe)
        layers, settings = config.layers(config.count_classes()), config.settings()
        blueprint = Blueprint(layers, config.input_shape, config.init(), config.values.loss, config.values.seed)
        where: dict[str, Any] = {"device": self.device, "threads": self.threads, "source": str(config.source)}
        fields = blueprint.to_fields(), settings.to_fields()
        return Job(task, *fields, batch_size or settings.batch_size, str(config.path.absolute()), **where)

    def _versus(self, suite: str, work: str, job: Job, target: float, steps: int | None = None) -> Row:
        """Our default against the fastest peer. On a GPU with bf16, fp32 cannot be that."""
        only_bf16 = not self.on_cpu and self.arena.has_bf16(job)
        with self.arena.contest():
            peers = self.arena.peers(work, job, ("bf16",) if only_bf16 else ("fp32", "bf16"))
            ours = self.arena.enter(job)
            self.arena.race([ours, *peers], self.rounds, self.seconds, steps)
        return _row(suite, work, ours, peers, target, headline=True)

    def _fresh(
        self, suite: str, work: str, against: str, sides: Sequence[tuple[Job, Sequence[str]]], target: float
    ) -> Row:
        """A contest with a new process for every turn: an idle MPI rank would spin through the other side's."""
        say(work)
        is_start, steps = sides[0][0].task == "start", max(1, round(12 * self.seconds))
        turns = [[once(job, steps, launcher) for job, launcher in sides] for _ in range(self.rounds)]
        samples = [[turn[side]["wall" if is_start else "seconds"] for turn in turns] for side in (0, 1)]
        ours, theirs = map(statistics.median, samples)
        detail = {"seconds": {"minidnn": samples[0], against: samples[1]}}
        batch_size = 0 if is_start else sides[0][0].batch_size
        return Row(suite, work, against, theirs / ours, target, ours, theirs, batch_size=batch_size, detail=detail)


def _median(entry: Entry) -> float:
    return entry.median


def _row(suite: str, work: str, ours: Entry, others: Sequence[Entry], target: float, headline: bool = False) -> Row:
    best = min(others, key=_median)
    entries = {"minidnn": ours} | {entry.job.variant: entry for entry in others}
    detail: dict[str, Any] = {"seconds": {name: entry.seconds for name, entry in entries.items()}}
    if is_whole_run := ours.job.task == "recipe":
        detail["accuracies"] = {
            name: [m.accuracy for m in entry.measurements if m.accuracy is not None] for name, entry in entries.items()
        }
    figures = best.median / ours.median, target, ours.median, best.median
    batch_size = 0 if is_whole_run else ours.job.batch_size
    return Row(suite, work, best.job.variant, *figures, batch_size=batch_size, headline=headline, detail=detail)


def by_name(*suites: Callable[[Suites], Iterator[Row]]) -> dict[str, Callable[[Suites], Iterator[Row]]]:
    return {suite.__name__: suite for suite in suites}


ON_GPU = by_name(Suites.train, Suites.resnet, Suites.batches, Suites.inference)
ON_CPU = by_name(
    *(Suites.train, Suites.avx2, Suites.resnet, Suites.inference, Suites.recipe, Suites.random),
    *(Suites.memory, Suites.startup, Suites.epoch, Suites.scaling, Suites.ranks),
)
