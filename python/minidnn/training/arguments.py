"""The data that `fit` is given, in whichever form users have it, and the trainer for it."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from minidnn.engine.model import Front, Model, model_of
from minidnn.errors import InputError
from minidnn.training import batches
from minidnn.training.settings import Settings
from minidnn.training.splits import take_names
from minidnn.training.trainer import Trainer
from minidnn.util import specs


def pair(model: Model, x: Any, y: Any) -> tuple[Any, Any]:
    """Inputs and targets, also from a split or from batches."""
    if y is not None:
        return x, y
    from minidnn.data import Split

    if isinstance(x, Split):
        return x.x, x.y
    if not batches.are_batches(x):
        raise InputError("y is missing; give inputs and their targets, a split of minidnn.data, or batches")
    return batches.joined(batches.kept(model, x))


def trainer(net: Front, x: Any, y: Any, validation: Any, settings: dict[str, Any], **options: Any) -> Trainer:
    """For the arguments of `fit`. If they are refused, the model keeps no names from them."""
    model = model_of(net)
    card, preprocessing = model.card, model.preprocessing
    try:
        return _trainer(net, x, y, validation, settings, **options)
    except InputError:
        model.set_card(card)
        model.set_preprocessing(preprocessing)
        raise


def _trainer(net: Front, x: Any, y: Any, validation: Any, settings: dict[str, Any], **options: Any) -> Trainer:
    model, is_batches = model_of(net), y is None and batches.are_batches(x)
    if is_batches and isinstance(validation, Real):
        raise InputError("no share of batches can be held out; give validation data of its own")
    if not is_batches:
        x, y, validation = _training_data(model, x, y, validation)
    is_listed = isinstance(validation, list) and all(map(_is_batch, validation))
    if is_listed or not isinstance(validation, tuple | list | None):
        validation = pair(model, validation, None)
    if not is_batches:
        take_names(model, x, y)
    checked = Settings(**settings | {"class_weights": _class_weights(model, settings["class_weights"])})
    if is_batches:
        return batches.BatchTrainer(net, x, checked, validation=validation, **options)
    return Trainer(net, x, y, checked, validation=validation, **options)


def _is_batch(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and len(getattr(item[0], "shape", ())) > 1


def _training_data(model: Model, x: Any, y: Any, validation: Any) -> tuple[Any, Any, Any]:
    if y is None:
        from minidnn.data import Dataset

        if isinstance(x, Dataset):
            _take_description(model, x)
            x, validation = x.train, x.validation if validation is None else validation
    x, y = pair(model, x, y)
    return _hold_out(model, x, y, validation) if isinstance(validation, Real) else (x, y, validation)


def _class_weights(model: Model, weights: Any) -> Any:
    """A mapping from classes' names or numbers as a list, in which the others weigh 1."""
    if not isinstance(weights, Mapping):
        return weights
    names, listed = list(model.card.class_names or ()), [1.0] * model.outputs
    for key, weight in weights.items():
        if isinstance(key, str) and key not in names:
            advice = specs.suggest(key, names) if names else "; it has no class names, so give numbers"
            raise InputError(f"class_weights: the network has no class {key[:100]!r}{advice}")
        listed[names.index(key) if isinstance(key, str) else specs.whole(0, model.outputs - 1)("a class", key)] = weight
    return listed


def _take_description(model: Model, dataset: Any) -> None:
    own = model.card.class_names
    if dataset.classes and own is not None and tuple(own) != dataset.classes:
        raise InputError("the data's classes are not the network's; make one for them with fine_tune(data.classes)")
    model.note(class_names=dataset.classes or own)
    if model.preprocessing.fit is None:
        model.preprocess(fit=dataset.image_fit)


def _hold_out(model: Model, x: Any, y: Any, wanted: Any) -> tuple[Any, Any, Any]:
    """As a run does: each class gives its share, and copies of a picture, or what was trained on, stay in training."""
    from minidnn.data import Rows, Split, heldout

    take_names(model, x, y)
    samples = model.check_inputs(x)
    whole = Split("x", samples.array, model.check_targets(y, samples))
    barred = whole.seen_by(() if model.card.trained_on is None else model.card.trained_on)
    task: Any = model.loss.task
    held = heldout.draw(whole, task, wanted, model.seed, barred | heldout.disputed(whole, task), None)
    if not held.any():
        return x, y, None
    kept, out = np.flatnonzero(~held), np.flatnonzero(held)
    return Rows(whole.x, kept), whole.y[kept], (Rows(whole.x, out), whole.y[out])
