"""Training on batches that the user's own code makes, as a PyTorch DataLoader does."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from minidnn import parallel
from minidnn.engine.model import Front, Model, model_of
from minidnn.errors import InputError
from minidnn.training.display import Display
from minidnn.training.settings import Settings
from minidnn.training.splits import Data, Labelled
from minidnn.training.trainer import Trainer
from minidnn.util.arrays import as_numbers
from minidnn.util.tensors import format_bytes

FIRST_IMAGES = 256
SPREAD_VALUES = 2**22


def are_batches(x: Any) -> bool:
    return isinstance(x, Iterable) and not isinstance(x, str | bytes) and not hasattr(x, "shape")


def pairs(model: Model, batches: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Each batch's inputs, with their channels last, and its targets."""
    value = model.graph.input
    for number, batch in enumerate(batches):
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError(f"y is missing, and item {number} of x is not a batch, (inputs, targets)")
        x = as_numbers(f"batch {number}", model.own_columns(batch[0], f"batch {number}"))
        is_channels_first = x.shape[1:] != value.shape and x.shape[1:] in (
            (value.c, value.h, value.w),
            (1, value.h, value.w),
        )
        yield np.moveaxis(x, 1, -1) if is_channels_first else x, np.asarray(batch[1])


def kept(model: Model, batches: Iterable[Any]) -> list[tuple[Any, Any]]:
    """All of them, in memory. They are copied, since a generator may fill the same arrays again."""
    limit, size, copies = model.host_memory() // 4, 0, []
    for x, y in pairs(model, batches):
        size += x.nbytes
        if size > limit:
            raise InputError(f"the batches come to over {format_bytes(limit)}; give an object that can be read anew")
        copies.append((x.copy(), y.copy()))
    return copies


def joined(batches: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    if not batches:
        raise InputError("there are no batches")
    try:
        return np.concatenate([x for x, _ in batches]), np.concatenate([y for _, y in batches])
    except ValueError:
        raise InputError("the batches differ in more than their number of samples") from None


def _sample(model: Model, batches: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Batches that set the normalisation, and a short run's statistics.

    The first few serve where images must be loaded. Rows of features are often in order, so theirs come from all over.
    """
    chosen, stride, is_cheap = [], 1, model.graph.input.flat or isinstance(batches, list)
    for number, (x, y) in enumerate(pairs(model, batches)):
        if number % stride:
            continue
        chosen.append((x.copy(), y.copy()))
        enough = len(chosen) * len(x) >= FIRST_IMAGES
        if enough and not is_cheap:
            break
        if enough and len(chosen) * x.size > SPREAD_VALUES and len(chosen) > 8:
            chosen, stride = chosen[::2], 2 * stride
    return chosen


class BatchTrainer(Trainer):
    """An epoch is one pass over the batches, in their order and at their sizes."""

    def __init__(self, net: Front, batches: Iterable[Any], settings: Settings, **options: Any) -> None:
        if settings.class_weights == "balanced" or settings.solve_head or parallel.world().size > 1:
            raise InputError("balanced class weights, solve_head and MPI need all the data as arrays, and not batches")
        model = model_of(net)
        self._batches = kept(model, batches) if isinstance(batches, Iterator) else batches
        first = _sample(model, self._batches)
        super().__init__(net, *joined(first), settings, **options)
        self._batch_size = len(first[0][0])
        self._epoch_steps = len(self._batches) if isinstance(self._batches, Sized) else sum(1 for _ in self._batches)
        self._count = self._epoch_steps * self._batch_size
        self.epochs = self._step_epochs = settings.epochs_for(self._count)

    def _feed(self) -> tuple[Data, Any]:
        return self._data, None

    def _take_steps(self, feed: Any, display: Display) -> None:
        model, position, seen = self._model, self._position, 0
        for x, y in pairs(model, self._batches):
            if position.step == self._epoch_steps:  # The schedule ends there.
                break
            batch = Labelled.checked(model, x, y, f"batch {position.step}'s ")
            samples = batch.samples
            step = model.cached(self._task(samples, samples.count))
            step.write("source", samples.take(slice(None)))
            step.write("targets", model.encode(batch.targets))
            if self._class_weights is not None:
                step.write("class weights", self._class_weights)
            step.start_at(model.step, self._rates(position.step, 1))
            step.run()
            model.step += 1
            model.updates += 1
            seen += samples.count
            self._record(step.log().astype(np.float64), samples.count, seen, display)
            self._pause()
        if not seen:
            raise InputError("the batches ran out; give an object that starts anew each time that it is read")
        self._count = seen
