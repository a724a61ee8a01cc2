"""A run's training and validation data: checked against the model and the settings, and as its programs read it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.engine import inference
from minidnn.engine.model import Model
from minidnn.engine.samples import Samples
from minidnn.errors import InputError
from minidnn.nn.custom_loss import CustomLoss
from minidnn.parallel import World
from minidnn.plan.values import Value
from minidnn.training import checkpoint, features, head, statistics
from minidnn.training.settings import Settings
from minidnn.util import specs
from minidnn.util.arrays import as_text, column_names


@dataclass(frozen=True, eq=False)
class Labelled:
    samples: Samples
    targets: NDArray[Any]

    @classmethod
    def checked(cls, model: Model, x: Any, y: Any, prefix: str = "") -> "Labelled":
        samples = model.check_inputs(x, f"{prefix}x")
        return cls(samples, model.check_targets(y, samples, f"{prefix}y"))

    def scores(self, model: Model, world: World, stopped: Callable[[], bool]) -> list[NDArray[np.float64]]:
        """This rank's share of the rows for the loss's `metrics`, in batches, until `stopped`."""
        scores = []
        for rows in inference.batches(model, self.samples, None, world.share(self.samples.count)):
            if stopped():
                break
            scores.append(inference.scores(model, self.samples, self.targets, rows, model.card.flip_average))
        return scores


@dataclass(frozen=True, eq=False)
class Data:
    train: Labelled
    validation: Labelled | None

    @classmethod
    def checked(cls, model: Model, x: Any, y: Any, validation: Any) -> "Data":
        take_names(model, x, y)
        train = Labelled.checked(model, x, y)
        if validation is None:
            return cls(train, None)
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise specs.refuse("validation", "a pair, (x, y)", validation)
        return cls(train, Labelled.checked(model, validation[0], validation[1], "validation "))

    @property
    def splits(self) -> list[Labelled]:
        return [self.train, *filter(None, [self.validation])]

    @functools.cached_property
    def identity(self) -> list[list[int]]:
        return [checkpoint.data_identity(split.samples, split.targets) for split in self.splits]

    def at(self, model: Model, value: Value | None, **options: Any) -> "Data":
        """With that value in the place of the inputs; see `features.compute`. Mirroring needs the images themselves."""
        if value is None or self.train.samples.value is not model.graph.input:
            return self
        splits = self.splits[:1] if model.card.flip_average else self.splits
        computed = features.compute(model, value, [split.samples for split in splits], **options)
        train, *others = (replace(split, samples=each) for split, each in zip(splits, computed, strict=True))
        return Data(train, others[0] if others else self.validation)


def take_names(model: Model, x: Any, y: Any) -> None:
    """Give the model the names that it lacks: of a data frame's columns, and of its classes or outputs."""
    if model.card.feature_names is None and (columns := column_names(x)):
        model.check_inputs(x)
        model.note(feature_names=columns)
    if model.card.class_names is not None:
        return
    if model.loss.task == "classes" and (labels := as_text(y)) is not None:
        _name_classes(model, labels)
    elif model.loss.task != "classes" and len(outputs := column_names(y) or ()) == model.outputs:
        model.note(class_names=outputs)


def _name_classes(model: Model, labels: Any) -> None:
    from minidnn.data.parts import natural_key

    names = sorted(set(labels.ravel().tolist()), key=natural_key)
    if len(names) != model.outputs:
        raise InputError(
            f"y has {len(names):,} different labels, but the network has {model.outputs:,} outputs; "
            "give it an output for each, or class_names"
        )
    model.note(class_names=names)


def check_settings(settings: Settings, model: Model, batch_size: int, ranks: int) -> None:
    if settings.augment and model.graph.input.flat:
        raise InputError(f"augmentation needs images, and the network's input is a vector of {model.graph.input}")
    if model.loss.task == "numbers" and (settings.label_smoothing or settings.class_weights not in (None, "balanced")):
        raise InputError(
            f"label smoothing and class weights are for classes; leave them out with loss='{model.loss.kind}'"
        )
    lone = (node.label for node in statistics.trained_norms(model) if node.pixels == 1)
    if batch_size <= ranks and (name := next(lone, None)):
        raise InputError(f"{name} would normalise one sample by itself, which erases it; use a larger batch")
    if isinstance(model.loss, CustomLoss) and (settings.solve_head or settings.class_weights is not None):
        raise InputError("solve_head and class weights need a built-in loss")
    if settings.solve_head:
        head.head_of(model)
    elif settings.head_penalty:
        raise InputError("head_penalty is for solve_head; set that too, or leave it out")


def class_weights(settings: Settings, model: Model, targets: NDArray[Any]) -> NDArray[np.float32] | None:
    """Numbers have no classes to balance, so one recipe can ask for that whatever its data."""
    weights = settings.class_weights
    if weights is None or model.loss.task == "numbers":
        return None
    if isinstance(weights, str):
        return model.loss.balanced_weights(targets, model.outputs).astype(np.float32)
    if len(weights) != model.outputs:
        raise InputError(f"there are {len(weights):,} class weights, but the network has {model.outputs:,} outputs")
    return np.array(weights, np.float32)
