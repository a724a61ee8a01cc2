"""What is compared with what on a CPU, and the targets. Each suite yields rows of the report."""

import itertools
import shutil
import statistics
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec

from benchmarks import architectures, networks
from benchmarks.arena import PeerCrash, say
from benchmarks.contest import Context, Unavailable, fastest, row, with_mean
from benchmarks.job import Job, Task
from benchmarks.report import Row
from minidnn import _native
from minidnn.engine import devices

type Suite = Callable[[Context], Iterator[Row]]

PAPER = {"A.2": ("mnist.yaml", 128), "A.1": ("stl10.yaml", 64)}
BATCH = 32
LEAST_RANDOM_SECONDS = 0.005
WITHIN_5_PERCENT = 1 / 1.05
TRAINING = "Training"


def _pretrained(context: Context, task: Task, batch_size: int) -> Iterator[tuple[str, Job]]:
    for name in context.only:
        yield name, context.job(task, architectures.blueprint(name, context.side), batch_size)


def pretrained(context: Context) -> Iterator[Row]:
    """Training steps of the pretrained networks."""
    rows = (
        context.versus(f"Training {name}, batch {BATCH}", job, 1.5).charted(TRAINING, name)
        for name, job in _pretrained(context, "step", BATCH)
    )
    return with_mean(rows, "Training these", 2)


def prediction(context: Context) -> Iterator[Row]:
    """Their predictions, against the fastest of OpenVINO, ONNX Runtime and PyTorch."""
    rows = (
        context.versus(f"Predicting with {name}, batch {size}", job, 1).charted(f"Predicting {size}", name)
        for size in (1, BATCH)
        for name, job in _pretrained(context, "predict", size)
    )
    return with_mean(rows, "Predicting with these", 1.3)


def memory(context: Context) -> Iterator[Row]:
    """The most memory that training them adds after the imports."""
    for name, job in _pretrained(context, "step", BATCH):
        yield context.memory(f"Memory for training {name}, batch {BATCH}", job)


def train(context: Context) -> Iterator[Row]:
    """Training steps of the paper's networks, by default and in fp32."""
    arena = context.arena
    has_bf16 = devices.choose(context.device, context.threads).open(bf16=True).bf16
    for name, (recipe, batch_size) in PAPER.items():
        job, work = context.recipe_job("step", recipe, batch_size), f"Training {name}, batch {batch_size}"
        with arena.contest():
            peers = arena.peers(work, job, ("fp32", "bf16"))
            ours = arena.enter(job)
            in_fp32 = [arena.enter(replace(job, precision="fp32"))] if has_bf16 else []
            arena.race([ours, *in_fp32, *peers], context.rounds, context.seconds, by_precision=True)
        fp32 = [peer for peer in peers if peer.job.precision == "fp32"]
        yield row(work, ours, peers, 3).charted(TRAINING, name)
        if fastest(peers) not in fp32:
            yield row(f"{work}, against fp32", ours, fp32, 4)
        for entry in in_fp32:
            yield row(f"{work}, both in fp32", entry, fp32, 3)


def avx2(context: Context) -> Iterator[Row]:
    """The paper's networks with both sides held to AVX2."""
    if "avx2" not in _native.instruction_sets()[1:]:
        raise Unavailable("the processor has no wider vectors than AVX2 to give up")
    for name, (recipe, batch_size) in PAPER.items():
        job = replace(context.recipe_job("step", recipe, batch_size), hold_to_avx2=True)
        yield context.versus(f"Training {name}, batch {batch_size}, AVX2", job, 2.5)


def cifar10(context: Context) -> Iterator[Row]:
    """A training step of cifar10.yaml."""
    job = context.recipe_job("step", "cifar10.yaml")
    yield context.versus(f"Training cifar10.yaml, batch {job.batch_size}", job, 1)


def resnet(context: Context) -> Iterator[Row]:
    """A training step of stl10-resnet.yaml."""
    job = context.recipe_job("step", "stl10-resnet.yaml")
    yield context.versus(f"Training stl10-resnet.yaml, batch {job.batch_size}", job, 2)


def inference(context: Context) -> Iterator[Row]:
    """Predictions with the paper's networks."""
    for (name, (recipe, _)), size in itertools.product(PAPER.items(), (1, BATCH)):
        job, work = context.recipe_job("predict", recipe, size), f"Predicting with {name}, batch {size}"
        yield context.versus(work, job, 1.5).charted(f"Predicting {size}", name)


def random(context: Context) -> Iterator[Row]:
    """Training steps of random networks that take PyTorch 5 ms or more."""
    arena, rows = context.arena, []
    for blueprint, batch_size in itertools.islice(networks.draws(context.seed), 20 * context.networks):
        job, work = context.job("step", blueprint, batch_size), f"Batch {batch_size} of {networks.describe(blueprint)}"
        try:
            with arena.contest():
                peers = arena.peers(work, job, ("fp32", "bf16"), LEAST_RANDOM_SECONDS)
                if min(peer.probe for peer in peers) < LEAST_RANDOM_SECONDS:
                    say("  too small; drawing another")
                    continue
                ours = arena.enter(job)
                arena.race([ours, *peers], context.rounds, context.seconds / 5)
        except PeerCrash as crash:
            arena.note(f"{work}: {crash}, so another network was drawn")
            continue
        each = row(work, ours, peers, 1)
        rows.append(replace(each, minor=True, detail=each.detail | {"network": job.blueprint_fields}))
        yield rows[-1]
        if len(rows) == context.networks:
            break
    if not rows:
        raise Unavailable("PyTorch takes under 5 ms on every network drawn")
    work, mean = f"Training {len(rows)} random networks", statistics.geometric_mean(each.ratio for each in rows)
    yield Row(f"{work}, geometric mean", "", mean, 2).charted(TRAINING, "Random networks")
    yield replace(min(rows, key=lambda each: each.ratio), work=f"{work}, the worst", minor=False)


def recipe(context: Context) -> Iterator[Row]:
    """The time of mnist-fast.yaml to its final accuracy, with a new seed each round."""
    whole = context.versus("All of mnist-fast.yaml", context.recipe_job("recipe", "mnist-fast.yaml"), 3, steps=1)
    for variant, accuracies in whole.detail["accuracies"].items():
        shown = ", ".join(f"{accuracy:.2%}" for accuracy in accuracies)
        context.arena.note(f"{whole.work}, test accuracy by seed, {variant}: {shown}")
    yield whole


def startup(context: Context) -> Iterator[Row]:
    """From the command to the end of its first step."""
    job = context.recipe_job("start", PAPER["A.2"][0])
    sides = [(job, ()), (replace(job, side="pytorch", precision="fp32"), ())]
    yield context.fresh("From `minidnn train mnist.yaml` to its first step", "a PyTorch script", sides, 2)


def epoch(context: Context) -> Iterator[Row]:
    """What the training loop adds to bare steps."""
    arena, job = context.arena, context.recipe_job("step", PAPER["A.2"][0])
    with arena.contest():
        bare, fit, command = (arena.enter(replace(job, task=task)) for task in ("step", "epoch", "command"))
        arena.race([bare, fit, command], context.rounds, 0, steps=max(1, round(20 * context.seconds / bare.probe)))
    for work, entry in [("`fit`", fit), ("`minidnn train`, with validation", command)]:
        yield replace(row(f"A step of A.2 in {work}", entry, [bare], WITHIN_5_PERCENT), against="our bare steps")


def scaling(context: Context) -> Iterator[Row]:
    """Two threads against one."""
    for name, (recipe, batch_size) in PAPER.items():
        job = context.recipe_job("step", recipe, batch_size)
        with context.arena.contest():
            one, two = (context.arena.enter(replace(job, threads=count)) for count in (1, 2))
            context.arena.race([one, two], context.rounds, context.seconds)
        yield replace(row(f"Training {name} on 2 threads", two, [one], 1.85), against="1 thread")


def ranks(context: Context) -> Iterator[Row]:
    """Two MPI ranks of one thread against one."""
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if not (mpiexec and find_spec("mpi4py")):
        raise Unavailable("it needs mpi4py and mpiexec; run: pip install mpi4py mpich")
    job = replace(context.recipe_job("epoch", *PAPER["A.2"]), threads=1)
    yield context.fresh("Training A.2 on 2 ranks", "1 rank", [(job, (mpiexec, "-n", "2")), (job, ())], 1.7)


def by_name(*suites: Suite) -> dict[str, Suite]:
    return {suite.__name__: suite for suite in suites}


FOR_THE_DOCS = by_name(pretrained, prediction, memory, train, inference, random, startup, scaling)
ON_CPU = FOR_THE_DOCS | by_name(avx2, resnet, cifar10, recipe, epoch, ranks)
