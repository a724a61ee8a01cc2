"""A run's data, split so that nothing that its model has trained on is held out."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn import parallel
from minidnn.config import Config
from minidnn.data import Dataset, Split
from minidnn.errors import InputError
from minidnn.formats import modelfile
from minidnn.network import Network, load
from minidnn.runs.folder import RunFolder
from minidnn.util.files import atomic_file
from minidnn.util.text import printable


def drawn(config: Config, start: Network | None, progress: bool) -> Dataset:
    """The data of a new run, which may start from a model."""
    if start is not None and start.trained_on is None and isinstance(path := config.start, Path):
        start.trained_on = _old_training_set(path, start, config, progress)
    return config.dataset(progress, start)


def store(folder: RunFolder, dataset: Dataset) -> None:
    with atomic_file(folder.held_out) as file:
        np.save(file, dataset.held_out)


def stored(folder: RunFolder, config: Config, net: Network | None, progress: bool) -> Dataset:
    """The data as it is now, split as the run split it. `net` is a model of the run's.

    A run of format 1 stored no split. That is drawn again, and is the same only if the data is.
    """
    fit: dict[str, Any] = {"fit": net.image_fit} if net else {}
    if folder.held_out.exists():
        return config.dataset(progress, net, held_out=_read_hashes(folder.held_out), **fit)
    dataset = config.dataset(progress, net, format_1=True, **fit)
    if folder.last.exists():
        check_unchanged(folder, config, dataset)
    elif dataset.test:
        return replace(dataset, validation=None)
    else:
        raise InputError(f"{folder.path} has no {folder.held_out.name} to say which samples were held out; give DATA")
    return dataset


def for_evaluation(folder: RunFolder, net: Network, name: str | None) -> Split:
    """The named split of the run's data, or else the first there is of test, validation and train."""
    config = Config.load(folder.config)
    dataset = stored(folder, config, net, progress=True)
    if net.class_names and dataset.outputs != net.class_names:
        raise InputError(f"{config.source}: its classes are no longer those of the model; give DATA")
    held = [dataset.test, dataset.validation]
    if not folder.held_out.exists() and len(net.input_shape) == 3:  # Format 1 let copies stand on both sides.
        trained_on = np.union1d(dataset.trained_on, _inherited(config, True, [folder.path.resolve()]))
        held = [split and split.without(split.seen_by(trained_on)) for split in held]
    for split in (*held, dataset.train):
        if split and name in (None, split.name):
            return split
    raise InputError(f"{config.source}: there is no {name} split")


def identity(dataset: Dataset) -> dict[str, str]:
    """What a checkpoint stores of its data."""
    return {"data": dataset.fingerprint}


def check_unchanged(folder: RunFolder, config: Config, dataset: Dataset) -> None:
    if modelfile.read(folder.last).header.get("training", {}).get("extra") != identity(dataset):
        raise InputError(
            f"{config.source}: this is not the data that {folder.path} was trained on; put the old data back, "
            f"or use its model on other data, with `eval {folder.path} DATA` or start.model={folder.path}"
        )


def _read_hashes(path: Path) -> NDArray[np.uint64]:
    with suppress(ValueError, EOFError):
        hashes = np.load(path)
        if isinstance(hashes, np.ndarray) and hashes.dtype == np.uint64:
            return hashes
    raise InputError(f"{path}: the file is damaged")


def _old_training_set(
    path: Path, model: Network, new: Config, progress: bool, later: Sequence[Path] = ()
) -> NDArray[np.uint64] | None:
    """What a model of format 1 trained on, from its run folder. If that data has changed, all of it counts.

    `later` are the runs that descend from it. A renamed folder can make one of them seem its own start.
    """
    folder = RunFolder.of(path.resolve())
    if folder.path in later:
        return None
    with suppress(InputError, OSError):
        old = Config.load(folder.config)
        if isinstance(old.source, str) and old.source != new.source:
            return None  # A named set, which is not worth a download.
        if isinstance(old.source, Path) and not old.source.exists():  # It may have moved to where the new data is.
            moved = Config.load(folder.config, [f"data.source={new.source}"])
            return stored(folder, moved, model, progress).trained_on
        try:
            dataset = stored(folder, old, model, progress)
        except InputError:
            dataset = old.dataset(progress, model, validation=0, format_1=True)
        return np.union1d(dataset.trained_on, _inherited(old, progress, [*later, folder.path]))
    if model.step and parallel.world().is_root:
        message = f"{path} does not say what it was trained on; if that is among this data, validation will flatter it"
        logging.getLogger("minidnn.runs").warning(printable(message))
    return None


def _inherited(config: Config, progress: bool, later: Sequence[Path]) -> NDArray[np.uint64]:
    """What the model that a run of format 1 started from had trained on, if that model is still there."""
    hashes = None
    with suppress(InputError):
        if isinstance(path := config.start, Path):
            start = load(path, device="cpu", threads=1)
            if (hashes := start.trained_on) is None:
                hashes = _old_training_set(path, start, config, progress, later)
    return np.zeros(0, np.uint64) if hashes is None else hashes
