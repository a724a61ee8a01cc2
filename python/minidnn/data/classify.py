"""Naming the class of a picture."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from minidnn.data.images import read_images
from minidnn.engine import inference
from minidnn.engine.model import Model
from minidnn.errors import InputError
from minidnn.nn.preprocessing import ImageFit


@dataclass(frozen=True)
class Prediction:
    """The likeliest class and its probability. `probabilities` has every class's, the likeliest first."""

    label: str
    probability: float
    probabilities: Mapping[str, float] = field(repr=False)


def classify(model: Model, images: Any, fit: ImageFit) -> list[Prediction]:
    if model.loss.task not in ("classes", "labels"):
        raise InputError(f"the network gives {model.loss.task}, not classes; use predict, with minidnn.data.read_image")
    if isinstance(images, str | bytes | os.PathLike) or not isinstance(images, Iterable):
        images = [images]
    names, predictions = model.card.class_names or [str(number) for number in range(model.outputs)], []
    for batch in read_images(images, model.blueprint.input_shape, rule=fit):
        if batch.errors:
            raise InputError(batch.errors[0])
        with model.lock:
            answers = inference.predict(model, model.check_inputs(batch.x), None, model.card.flip_average)
        for row in answers:
            order = (-row).argsort(kind="stable")
            ranked = dict(zip((names[place] for place in order.tolist()), row[order].tolist(), strict=True))
            predictions.append(Prediction(*next(iter(ranked.items())), ranked))
    return predictions
