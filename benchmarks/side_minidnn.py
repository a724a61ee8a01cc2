"""minidnn's side of each task."""

import itertools
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.job import CHECKED_SAMPLES, QUIET_RATE, Job, Measurement, Runner, logits_of, looping
from minidnn import Trainer
from minidnn.diagnostics import bench, workload

VALIDATION_RATIO = 11  # Training images to each validation image, as MNIST is split by default.


def result(job: Job) -> list[float]:
    """What every side must agree on: the logits of a prediction, or else the loss of a training step."""
    net, (x, y) = job.network(precision="fp32"), job.samples(CHECKED_SAMPLES)
    return logits_of(net.predict(x)) if job.task == "predict" else [net.gradients(x, y)[0]]


def step(job: Job) -> Runner:
    work = workload.prepare(job.network(), job.batch_size, job.task == "step", job.settings)
    return Runner(lambda steps: Measurement(bench.step_seconds(work, steps)))


def predict(job: Job) -> Runner:
    if job.device != "cpu":  # The peer's batch is on the card already, so ours is too.
        return step(job)
    net, (x, _) = job.network(), job.samples(job.batch_size, np.uint8)
    net.adapt(x)
    return looping(lambda: net.predict(x, batch_size=job.batch_size))


def epoch(job: Job) -> Runner:
    net, optimizer = job.network(), job.settings.optimizer
    quiet = optimizer.from_fields({**optimizer.to_fields(), "lr": QUIET_RATE})
    settings = replace(job.settings, epochs=1, optimizer=quiet)

    def run(steps: int) -> Measurement:
        x, y = job.samples(steps * job.batch_size, np.uint8)
        start = time.perf_counter()
        Trainer(net, x, y, settings, progress=False).run()
        return Measurement((time.perf_counter() - start) / steps)

    run(1)
    return Runner(run)


def command(job: Job) -> Runner:
    from minidnn import runs
    from minidnn.config import Config

    def run(steps: int) -> Measurement:
        count, classes = steps * job.batch_size, job.blueprint.graph().output.c
        held_out = max(count // VALIDATION_RATIO, 1)
        x, _ = job.samples(count + held_out, np.uint8)
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "data.npz")
            np.savez(source, x=x, y=np.arange(len(x)) % classes)
            overrides = [f"data.source={source}", f"data.validation={held_out}", f"out={folder}/run", "train.epochs=1"]
            overrides += [f"train.batch_size={job.batch_size}", f"train.lr={QUIET_RATE}", *_placement(job)]
            return Measurement(runs.train(Config.load(job.recipe, overrides), progress=False).train_seconds / steps)

    return Runner(run)


def recipe(job: Job) -> Runner:
    from minidnn.config import Config

    dataset, seeds = Config.load(job.recipe).dataset(), itertools.count()
    train, test = dataset.train, dataset.test

    def run(_: int) -> Measurement:
        net = job.network(seed=next(seeds))
        start = time.perf_counter()
        Trainer(net, train.x, train.y, job.settings, progress=False).run()
        return Measurement(time.perf_counter() - start, net.evaluate(test.x, test.y).accuracy if test else None)

    return Runner(run)


def start(job: Job) -> Runner:
    """The real command, cut short once it has reported on its first step."""
    from minidnn import cli
    from minidnn.training import display

    display.Lines.advance = lambda *_: os._exit(0)  # type: ignore[method-assign]
    cli.main(["train", job.recipe, *_placement(job)])
    raise RuntimeError("the command ended without taking a step")


def _placement(job: Job) -> list[str]:
    return [f"device={job.device}", f"precision={job.precision}", f"threads={job.threads}"]
