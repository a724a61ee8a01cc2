"""One run, from its config to its result. Every file is written atomically, so a kill at any moment is safe."""

import json
import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import cast

import numpy as np

from minidnn import parallel
from minidnn.config import Config
from minidnn.data import Dataset
from minidnn.engine.model import model_of
from minidnn.errors import DivergenceError, InputError
from minidnn.network import Network, load
from minidnn.runs.folder import RunFolder
from minidnn.runs.saving import Checkpoints, belongs_to, recover_best
from minidnn.training.trainer import Trainer
from minidnn.util.files import atomic_file, write_atomically
from minidnn.util.text import printable

# What a resumed run may change: where it computes, and where its data now lies.
RESUME_KEYS = ("device", "precision", "threads", "data.source")
_START_ANEW = "begin a new run from its model with start.model=..."


@dataclass(frozen=True)
class Result:
    """What result.json holds. The accuracies and losses are the best model's, and None without that split."""

    folder: str
    test_accuracy: float | None
    test_loss: float | None
    val_accuracy: float | None
    val_loss: float | None
    best_epoch: int
    epochs: int
    train_seconds: float
    device: str
    device_description: str
    precision: str


def train(config: Config, *, progress: bool = True) -> Result:
    """Train into the config's `out`, or a new folder under runs/."""
    world = parallel.world()
    folder = RunFolder(config.out) if config.out else None
    if folder and world.is_root:
        folder.check_unused()  # Before the wait for the data; again below, under the lock.
    dataset = config.dataset(progress and world.is_root)
    run = _Run(config, dataset, config.network_for(dataset), progress)
    with ExitStack() as held:
        if world.is_root:
            folder = folder or RunFolder.numbered(config.path.stem)
            folder.path.mkdir(parents=True, exist_ok=True)
            held.enter_context(folder.locked())
            folder.check_unused()
        return run.train(cast(RunFolder, world.broadcast(folder)))


def resume(path: str | os.PathLike[str], overrides: Sequence[str] = (), *, progress: bool = True) -> Result:
    """Continue a stopped run to the result that it would have had."""
    world, folder = parallel.world(), RunFolder(Path(path))
    folder.check_resumable()
    for assignment in overrides:
        if assignment.partition("=")[0] not in RESUME_KEYS:
            raise InputError(
                f"override {assignment!r}: a resumed run can change only {', '.join(RESUME_KEYS)}; "
                f"for other settings, {_START_ANEW}"
            )
    with ExitStack() as held:
        if world.is_root:
            held.enter_context(folder.locked())
        config = Config.load(folder.config, overrides)
        if not folder.last.exists():  # It was killed before its first checkpoint.
            dataset = config.dataset(progress and world.is_root)
            return _Run(config, dataset, config.network_for(dataset), progress).train(folder)
        # A model that the run began from may be gone by now, and the checkpoint has all that it gave.
        net = load(folder.last, **config.placement) if config.values.start else None
        dataset = config.dataset(progress and world.is_root, net.input_shape if net else None)
        if not belongs_to(folder, dataset):
            raise InputError(
                f"{config.source}: this is not the data that {folder.path} was trained on; "
                f"put the old data back, or {_START_ANEW}"
            )
        run = _Run(config, dataset, net or config.network_for(dataset), progress)
        run.trainer.restore(folder.last)
        if world.is_root:
            recover_best(folder, run.trainer)
        return run.train(folder)


class _Run:
    def __init__(self, config: Config, dataset: Dataset, net: Network, progress: bool) -> None:
        self.config, self.dataset, self.progress = config, dataset, progress
        self.world = parallel.world()
        held_out, settings = dataset.validation, config.settings(dataset.classes)
        with config.document.located("data", "source"):
            if net.normalization is None:
                net.adapt(dataset.train.x)
            if test := dataset.test:  # Now, and not once the training is over.
                model_of(net).check_targets(test.y, model_of(net).check_inputs(test.x, "test x"), "test y")
        with config.document.located("train"):
            self.trainer = Trainer(
                net,
                dataset.train.x,
                dataset.train.y,
                settings,
                validation=None if held_out is None else (held_out.x, held_out.y),
                callbacks=[lambda _, epoch: self.checkpoints.after_epoch(epoch)],
                progress=progress,
            )

    def train(self, folder: RunFolder) -> Result:
        self.checkpoints = Checkpoints(folder, self.trainer, self.dataset)
        if self.world.is_root:
            if not folder.last.exists():
                with atomic_file(folder.held_out) as file:
                    np.save(file, np.zeros(0, np.uint64))
            write_atomically(folder.config, self.config.to_yaml().encode())
        splits = [split for split in (self.dataset.train, self.dataset.validation, self.dataset.test) if split]
        classes = f" in {len(self.dataset.classes):,} classes" if self.dataset.classes else ""
        self._say(f"data: {', '.join(f'{len(split):,} {split.name}' for split in splits)} samples{classes}")
        self._say(f"writing to {folder.path}")
        with _stop_on_sigterm(self.trainer):
            try:
                self.trainer.run()
            except KeyboardInterrupt:
                if self.world.is_root:
                    self.checkpoints.after_interrupt()
                self._say(f"stopped; continue with: minidnn train --resume {shlex.quote(str(folder.path))}")
                self.world.barrier()  # The launcher may end the job as soon as one rank leaves.
                raise
            except (DivergenceError, OSError) as error:
                if self.world.is_root and isinstance(error, DivergenceError):
                    self.checkpoints.after_divergence()
                if folder.last.exists():
                    self._say(f"the last good checkpoint is {folder.last}")
                raise
        with parallel.alone():
            result = self._finish(folder) if self.world.is_root else None
        return cast(Result, self.world.broadcast(result))

    def _finish(self, folder: RunFolder) -> Result:
        net, history, test = self.trainer.net, self.trainer.history, self.dataset.test
        best = history.best
        assert best is not None
        self.checkpoints.write_metrics()  # A kill may have come just after the last checkpoint.
        metrics = load(folder.best, **self.config.placement).evaluate(test.x, test.y) if test else None
        result = Result(
            folder=str(folder.path),
            test_accuracy=metrics.accuracy if metrics else None,
            test_loss=metrics.loss if metrics else None,
            val_accuracy=best.val_accuracy,
            val_loss=best.val_loss,
            best_epoch=best.number,
            epochs=len(history),
            train_seconds=self.trainer.seconds,
            device=net.device,
            device_description=net.device_description,
            precision=net.precision,
        )
        write_atomically(folder.result, f"{json.dumps(asdict(result), indent=2)}\n".encode())
        history.plot(folder.curves, folder.path.absolute().name)
        return result

    def _say(self, line: str) -> None:
        if self.progress and self.world.is_root:
            print(printable(line), file=sys.stderr)


@contextmanager
def _stop_on_sigterm(trainer: Trainer) -> Iterator[None]:
    """Treat SIGTERM, which job schedulers send, as Ctrl-C; once the run is saved, let it take its course."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = False

    def handle(*_: object) -> None:
        nonlocal received
        received = True
        trainer.interrupt()

    previous = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        if received:
            signal.raise_signal(signal.SIGTERM)
