"""Saving a run as it goes, in an order that makes a kill at any moment safe, and at a cost that stays small."""

import time
from dataclasses import astuple, fields

from minidnn.data import Dataset
from minidnn.engine.model import model_of
from minidnn.errors import InputError
from minidnn.formats import modelfile
from minidnn.network import load
from minidnn.runs import splits
from minidnn.runs.folder import RunFolder
from minidnn.training.history import Epoch
from minidnn.training.trainer import Trainer
from minidnn.util.files import write_atomically
from minidnn.util.text import to_csv

# The most of a run's time that goes to saving. Epochs too short for that are saved several at once.
SAVING_SHARE = 0.02


def recover_best(folder: RunFolder, trainer: Trainer) -> None:
    """See that a restored run has its best model. The checkpoint is that model, if it was saved as that epoch ended."""
    best = trainer.history.best
    if best is None or folder.best.exists():
        return
    if best.number < len(trainer.history) or modelfile.read(folder.last).header["training"]["step"]:
        raise InputError(
            f"{folder.path} has lost its best model, that of epoch {best.number}; put {folder.best.name} back, "
            f"or begin a new run with start.model={folder.last}"
        )
    load(folder.last, device="cpu", threads=1).save(folder.best)


class Checkpoints:
    def __init__(self, folder: RunFolder, trainer: Trainer, dataset: Dataset) -> None:
        self._folder, self._trainer, self._dataset = folder, trainer, dataset
        self._unsaved_best: modelfile.ModelFile | None = None
        self._epochs_seen = len(trainer.history)
        self._saved_step = trainer.net.step
        self._due = 0.0

    def after_epoch(self, epoch: Epoch) -> None:
        if epoch.best:
            self._unsaved_best = modelfile.describe(model_of(self._trainer.net))
        self._epochs_seen = epoch.number
        if self._trainer.finished or time.monotonic() >= self._due:
            self._save()

    def after_interrupt(self) -> None:
        # A second Ctrl-C can cut `after_epoch` short. A checkpoint then would be ahead of the best model on disk.
        if self._trainer.net.step > self._saved_step and self._epochs_seen == len(self._trainer.history):
            self._save()

    def after_divergence(self) -> None:
        if self._trainer.history:
            self._write_best()
            self.write_metrics()

    def write_metrics(self) -> None:
        header = ["epoch", *(field.name for field in fields(Epoch)[1:])]
        write_atomically(self._folder.metrics, to_csv([header, *map(astuple, self._trainer.history)]))

    def _save(self) -> None:
        identity = splits.identity(self._dataset)  # Slow the first time only, so it is not timed.
        start = time.monotonic()
        # The best model first: after a kill between the two, the resumed run repeats the epochs and writes both.
        # But a model with no checkpoint beside it is never written over, so the first time the checkpoint leads.
        if self._folder.last.exists():
            self._write_best()
        self._trainer.save(self._folder.last, identity)
        self._write_best()
        self._saved_step = self._trainer.net.step
        self.write_metrics()
        self._due = start + (time.monotonic() - start) / SAVING_SHARE

    def _write_best(self) -> None:
        if self._unsaved_best is not None:
            modelfile.write(self._folder.best, self._unsaved_best)
            self._unsaved_best = None
