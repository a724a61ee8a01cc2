"""A model for another task, from what one has learnt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minidnn.engine.model import Model
from minidnn.errors import InputError
from minidnn.nn.batch_norm import BatchNorm
from minidnn.nn.card import check_class_names
from minidnn.nn.init import draw
from minidnn.nn.losses import CrossEntropy
from minidnn.nn.preprocessing import Normalization
from minidnn.training.first_look import given_weights


def fine_tuned(
    model: Model, classes: int | Sequence[str], frozen: Any, seed: int | None, loss: Any, keep_head: bool
) -> Model:
    """See `Network.fine_tune`."""
    names: Sequence[str] | None = None if isinstance(classes, int | np.integer) else check_class_names(classes)
    if keep_head:
        known = model.card.class_names
        if names and known and names != known and sorted(names) == sorted(known):
            raise InputError("keep_head needs the classes in the network's own order; pass its class_names")
        names = names or (known if classes == model.outputs else None)
    layers, head = model.blueprint.with_outputs(classes if names is None else len(names))
    if isinstance(frozen, str):
        norms = [site.name for site in model.graph.sites if isinstance(site.layer, BatchNorm)]
        frozen = {"features": range(head), "batch_norms": norms}.get(frozen, frozen)
    blueprint = replace(
        model.blueprint,
        layers=layers,
        loss=loss or (CrossEntropy() if model.loss.task == "features" else model.loss),
        seed=model.seed if seed is None else seed,
        frozen=frozen,
    )
    tuned, graph = Model(blueprint, model.backend, model.asked_precision), model.graph
    with model.lock:
        kept = model.store.read(graph.variables_of(graph.top if keep_head else graph.top[:head]))
        tuned.note(class_names=names, calibrated=True, flip_average=model.card.flip_average)
        tuned.note(source=model.card.source, trained_on=model.card.trained_on, feature_names=model.card.feature_names)
        same_numbers = keep_head and tuned.loss.task == model.loss.task
        tuned.set_preprocessing(model.preprocessing if same_numbers else replace(model.preprocessing, targets=None))
        if given_weights(model) and model.preprocessing.inputs is None:  # They learnt from inputs as they are.
            tuned.preprocess(inputs=Normalization.identity(graph.input.c))
    tuned.store.write(draw(blueprint.init, tuned.graph, blueprint.seed, leaving=kept))
    tuned.give(kept)
    return tuned
