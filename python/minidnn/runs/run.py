"""One run, from its config to its result. Every file is written atomically, so a kill at any moment is safe."""

import json
import os
import shlex
import signal
import sys
import textwrap
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, cast

from minidnn import parallel
from minidnn.config import Config
from minidnn.data import Dataset
from minidnn.engine.model import model_of
from minidnn.errors import DivergenceError, InputError
from minidnn.network import Network, load
from minidnn.nn.losses import Metrics
from minidnn.runs import splits
from minidnn.runs.finishing import finish
from minidnn.runs.folder import RunFolder
from minidnn.runs.saving import Checkpoints, recover_best
from minidnn.training.trainer import Trainer
from minidnn.util.files import write_atomically
from minidnn.util.text import printable

# What a resumed run may change: where it computes, and where its data now lies.
RESUME_KEYS = ("device", "precision", "threads", "data.source", "data.image_folder")
_NAMED_CLASSES, COLUMNS = 20, 80


@dataclass(frozen=True)
class Result:
    """What result.json holds. The figures are the best model's, and None without that split or where none applies."""

    folder: str
    test_accuracy: float | None
    test_balanced_accuracy: float | None
    test_loss: float | None
    test_mean_absolute_error: float | None
    test_r2: float | None
    val_accuracy: float | None
    val_balanced_accuracy: float | None
    val_loss: float | None
    val_mean_absolute_error: float | None
    val_r2: float | None
    balanced: bool  # Whether the classes were weighed to be equal, so that balanced accuracy chose the best epoch.
    temperature: float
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
    run = _Run.new(config, progress)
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
                "for other settings, begin a new run from its model with start.model=..."
            )
    with ExitStack() as held:
        if world.is_root:
            held.enter_context(folder.locked())
        config = Config.load(folder.config, overrides)
        if not folder.last.exists():  # It was killed before its first checkpoint.
            return _Run.new(config, progress).train(folder)
        # A model that the run began from may be gone by now, and the checkpoint has all that it gave.
        net = load(folder.last, **config.placement) if config.values.start else None
        dataset = splits.stored(folder, config, net, progress and world.is_root)
        splits.check_unchanged(folder, config, dataset)
        run = _Run(config, dataset, net or config.network_for(dataset), progress)
        run.trainer.restore(folder.last)
        if world.is_root:
            recover_best(folder, run.trainer)
        return run.train(folder)


class _Run:
    def __init__(self, config: Config, dataset: Dataset, net: Network, progress: bool) -> None:
        self.config, self.dataset, self.progress = config, dataset, progress
        self.world = parallel.world()
        self.feature_cache = str(config.source.resolve() if isinstance(config.source, Path) else config.source)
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
                feature_cache=self.feature_cache,
            )

    @classmethod
    def new(cls, config: Config, progress: bool) -> "_Run":
        start = config.start_model()
        dataset = splits.drawn(config, start, progress and parallel.world().is_root)
        config = config.for_data(dataset)
        return cls(config, dataset, config.network_for(dataset, start), progress)

    def train(self, folder: RunFolder) -> Result:
        self.checkpoints = Checkpoints(folder, self.trainer, self.dataset)
        if self.world.is_root:
            if not folder.last.exists():
                splits.store(folder, self.dataset)
            write_atomically(folder.config, self.config.to_yaml().encode())
        self._introduce_data()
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
        net, history = self.trainer.net, self.trainer.history
        best, balanced = history.best, self.trainer.settings.class_weights == "balanced"
        assert best is not None
        self.checkpoints.write_metrics()  # A kill may have come just after the last checkpoint.
        solved_on = self.feature_cache if self.trainer.settings.solve_head and best.number == 1 else None
        found = finish(folder, model_of(net), self.dataset, balanced, solved_on, self.progress)
        figures: dict[str, Any] = {
            f"{prefix}_{field.name}": getattr(found.get(split), field.name, None)
            for prefix, split in (("val", "validation"), ("test", "test"))
            for field in fields(Metrics)
        }
        result = Result(
            folder=str(folder.path),
            **figures,
            balanced=balanced,
            temperature=net.temperature,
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

    def _introduce_data(self) -> None:
        dataset, settings = self.dataset, self.trainer.settings
        sizes = (f"{len(split):,} {split.name}" for split in (dataset.train, dataset.validation, dataset.test) if split)
        unused = dataset.passed_over
        passed_over = f"; {unused:,} other file{'s' * (unused != 1)} passed over" if unused else ""
        lines = [f"data: {', '.join(sizes)} samples{passed_over}"]
        if names := dataset.classes or dataset.targets:
            kind = "numbers to predict" if dataset.task == "numbers" else dataset.task
            more = ", ..." * (len(names) > _NAMED_CLASSES)
            lines.append(f"{kind} ({len(names):,}): {', '.join(names[:_NAMED_CLASSES])}{more}")
        if settings.class_weights == "balanced":
            lines.append("rare classes weigh more, and balanced accuracy chooses the best epoch")
        if self.config.stopped_flipping:
            lines.append("mirroring these images changes their labels, so they are not flipped")
        for line in lines:
            for part in textwrap.wrap(printable(line), COLUMNS, subsequent_indent="  ", break_on_hyphens=False):
                self._say(part)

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
