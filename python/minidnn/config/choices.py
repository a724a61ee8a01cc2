"""What a config leaves to its data: the loss, whether to mirror images, and whether to weigh the classes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from minidnn.config.document import Document
from minidnn.config.schema import AUTO, Schema
from minidnn.data import Dataset
from minidnn.nn.losses import Loss
from minidnn.study.mirrors import mirroring_matters

UNBALANCED = 2  # Classes are weighed once the largest is this many times the smallest.
TUNING_EPOCHS = 10


def for_task(values: Schema, document: Document, task: str) -> Schema:
    """With that task's loss, if none is named. A file that was not written for numbers loses its keys for classes."""
    named = document.data.get("loss") is not None
    loss = values.loss if named else next(loss() for loss in Loss.kinds.values() if loss.task == task)
    train = dict(values.train)
    if task == "numbers" and not (named and document.origin(("loss",)).in_file):
        for key in ("label_smoothing", "class_weights"):
            if document.origin(("train", key)).in_file:
                train.pop(key, None)
    return replace(values, loss=loss, train=train)


def for_data(values: Schema, dataset: Dataset) -> Schema:
    """With a value in place of each `auto`."""
    is_open = AUTO in (_flip(values.train), values.flip_average) or _may_tune(values.train)
    mirrored = is_open and mirroring_matters(dataset.train)
    counts = np.bincount(dataset.train.y) if dataset.task == "classes" else np.ones(1)
    return chosen(values, mirrored, balance=bool(counts.max() >= UNBALANCED * counts.min()))


def chosen(values: Schema, mirrored: bool = False, balance: bool = False) -> Schema:
    """The same by these findings, whose defaults hold for most photos. `mirrored`: mirroring changes labels."""
    train, flip = dict(values.train), not mirrored
    if _may_tune(train):
        train["epochs"] = TUNING_EPOCHS if mirrored else 1
    if _flip(train) == AUTO:
        train["augment"] = train["augment"] | {"flip": flip}
    if train.get("class_weights") == AUTO:
        train["class_weights"] = "balanced" if balance else None
    average = flip and _flip(train) is not False if values.flip_average == AUTO else values.flip_average
    return replace(values, train=train, flip_average=average)


def stopped_flipping(document: Document, values: Schema) -> bool:
    asked = _flip(document.data.get("train") or {})
    if asked is None:
        return document.data.get("flip_average") == AUTO and not values.flip_average
    return asked == AUTO and not _flip(values.train)


def _may_tune(train: Mapping[str, Any]) -> bool:
    """Pretraining teaches features to ignore left and right, so a solved head alone cannot tell them apart."""
    return train.get("solve_head") is True and train.get("epochs") == AUTO


def _flip(train: Mapping[str, Any]) -> Any:
    augment = train.get("augment")
    return augment.get("flip") if isinstance(augment, Mapping) else None
