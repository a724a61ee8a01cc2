"""What each rank runs in test_mpi.py: python -m tests.core.mpi_job JOB FOLDER."""

import sys
from dataclasses import replace
from pathlib import Path

import minidnn as md
from minidnn import parallel
from tests import emulator
from tests.core.examples import build, data

SETTINGS = md.Settings(
    epochs=3,
    batch_size=8,
    optimizer=md.SGD(0.05, clip=1),
    augment=md.Augment(flip=True, shift=1, brightness=0.2),
    class_weights="balanced",
    average=0.5,
)
SMALL_BATCHES = md.Settings(batch_size=2)  # The third rank never has a row.


def start(name="paper", callbacks=(), settings=SETTINGS, **options):
    """With three ranks, batches split 3, 3, 2, and the last one 1, 1, 0."""
    net = build(name, **options)
    x, y = data(net, 18)
    return md.Trainer(net, x, y, settings, validation=data(net, 2, seed=1), callbacks=callbacks)


def train(folder, world):
    whole = start()
    whole.run()
    whole.save(folder / "whole")

    # Only the last rank hears the signal, yet all stop at the same step.
    stopped = start()
    if world.rank == world.size - 1:
        stopped.interrupt()
    try:
        stopped.run()
    except KeyboardInterrupt:
        stopped.save(folder / "stopped")

    resumed = start()
    resumed.restore(folder / "one-rank")
    resumed.run()
    resumed.save(folder / "resumed")

    idle = start(settings=SMALL_BATCHES)
    idle.run()
    idle.save(folder / "idle")

    normed = start("resnet", [lambda run, epoch: epoch.number == 2 and run.stop()])
    normed.run()
    with parallel.alone():
        normed.net.save(folder / f"normed-{world.rank}")


def save_apart(folder, world):
    run = start()
    run.run()
    run.net.save(folder / f"joint-{world.rank}")
    run.net.train_step(*data(run.net, 4, seed=world.rank), md.SGD())
    run.net.save(folder / f"own-{world.rank}")


def train_on_the_emulator(folder, world):
    run = start(settings=replace(SETTINGS, epochs=1), device=emulator.backend())
    run.run()
    run.save(folder / "whole")


def fail_in_callback(folder, world):
    start(callbacks=[lambda *_: 1 / 0]).run()


def catch_and_exit(folder, world):
    """Ctrl-C stops all ranks together, but this one comes from rank 0's callback alone."""

    def give_up(*_):
        raise KeyboardInterrupt

    try:
        start(callbacks=[give_up]).run()
    except KeyboardInterrupt:
        sys.exit(1)


def leave_early(folder, world):
    if world.is_root:
        start().run()


def differ(folder, world):
    start(seed=world.rank).run()


def mix_devices(folder, world):
    start(device="cpu" if world.is_root else emulator.backend()).run()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), parallel.world())
