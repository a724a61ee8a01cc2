"""From a data set's name or path to its splits."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data import labels, named
from minidnn.data.binary import read_binary_folder, reading
from minidnn.data.dataset import Dataset, Split, validation_rows
from minidnn.data.fitting import fitted_samples
from minidnn.data.folders import read_class_folders
from minidnn.data.images import RESIZE_RULE, check_rule
from minidnn.data.npz import read_npz
from minidnn.data.parts import SPLIT_WORDS, Part
from minidnn.errors import InputError
from minidnn.util.files import StrPath


def load(
    source: StrPath,
    shape: Sequence[int] | None = None,
    *,
    validation: float | None = None,
    seed: int = 0,
    regression: bool = False,
    progress: bool = False,
) -> Dataset:
    """A data set for training, with its images fitted to `shape`, the network's input.

    `source` is one of `NAMES`, or the path of class folders, of a folder of IDX, STL-10 or CIFAR-10 files, or of an
    .npz file. If it has no validation split, `seed` picks a stratified one from the training data: `validation` is a
    share, a count, 0 for none, or None for a tenth and at most 5,000. With `regression`, labels are targets.
    """
    parts = _read(source, progress)
    training = _select(parts, "train", source)
    classes = () if regression else labels.classes_of(training)
    if len(classes) == 1:
        raise InputError(f"{training.origin}: there is only one class, {classes[0]!r}; training needs at least two")
    y = {
        name: labels.targets(part) if regression else labels.class_indices(part, classes, "the training split")
        for name, part in parts.items()
    }
    groups = np.zeros(len(y["train"]), np.int32) if regression else y["train"]
    held = validation_rows(groups, 0 if "validation" in parts else validation, seed)
    x = fitted_samples(parts, shape, progress)
    splits = {name: _split(name, parts[name], x[name], y[name]) for name in parts}
    train = splits["train"]
    if held.any():
        splits["validation"] = train.subset("validation", np.flatnonzero(held))
        train = train.subset("train", np.flatnonzero(~held))
    return Dataset(train, splits.get("validation"), splits.get("test"), classes)


def load_split(
    source: StrPath,
    shape: Sequence[int] | None = None,
    *,
    classes: Sequence[str] | None = None,
    split: str | None = None,
    regression: bool = False,
    rule: str = RESIZE_RULE,
    progress: bool = False,
) -> Split:
    """One split as it is stored, for evaluation: by default the first there is of test, validation and train.

    Its labels index `classes`, a model's, which are matched by name. Without them they index the data's own.
    Data that is not split comes whole, under the name "all".
    """
    check_rule(rule)
    parts = _read(source, progress)
    name = SPLIT_WORDS.get(split, split) if split else next(n for n in ("test", "validation", "train") if n in parts)
    part = _select(parts, name, source)
    y: NDArray[Any]
    if regression:
        y = labels.targets(part)
    elif classes is None:
        y = labels.class_indices(part, labels.classes_of(parts.get("train", part)), "the training split")
    else:
        y = labels.class_indices(part, classes, "the model")
    x = fitted_samples({name: part}, shape, progress)[name]
    return _split("all" if not split and list(parts) == ["train"] else name, part, x, y)


def count_classes(source: StrPath, *, regression: bool = False) -> int:
    """How many outputs a network needs for `source`. Nothing is downloaded or decoded."""
    if isinstance(source, str) and source in named.SETS:
        return 1 if regression else len(named.SETS[source].classes)
    training = _select(_read(source, progress=False), "train", source)
    return labels.targets(training).shape[1] if regression else len(labels.classes_of(training))


def _read(source: StrPath, progress: bool) -> dict[str, Part]:
    if isinstance(source, str) and source in named.SETS:
        folder = named.PACKAGED_MNIST if source == "mnist" else named.download(source, progress=progress)
        names = dict(enumerate(named.SETS[source].classes, named.SETS[source].first_label))
        return {name: replace(part, names=names) for name, part in read_binary_folder(folder).items()}
    with reading(source, RuntimeError):
        path = Path(source).expanduser()
        if not source or not path.exists():
            raise InputError(f"data source {str(source)!r} is no file or folder, and none of {', '.join(named.NAMES)}")
        if path.is_dir():
            parts = read_binary_folder(path) or read_class_folders(path)
        else:
            parts = read_npz(path) if path.is_file() and path.suffix.lower() == ".npz" else {}
    if not parts:
        raise InputError(
            f"{path}: found no labelled data; give a folder with a folder of images for each class, a folder of IDX, "
            "STL-10 or CIFAR-10 files (the binary version, unpacked), or an .npz file"
        )
    return parts


def _select(parts: dict[str, Part], name: str, source: StrPath) -> Part:
    if name not in parts:
        raise InputError(f"{source}: there is no {name} split, only {' and '.join(parts)}")
    return parts[name]


def _split(name: str, part: Part, x: NDArray[Any], y: NDArray[Any]) -> Split:
    return Split(name, x, y, part.samples if isinstance(part.samples, tuple) else None)
