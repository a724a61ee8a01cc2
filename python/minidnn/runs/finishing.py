"""The end of a run: the last touches to its best model, and that model's figures."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data import Dataset, Split
from minidnn.engine import inference
from minidnn.engine.model import Model
from minidnn.engine.samples import Samples
from minidnn.formats import modelfile
from minidnn.nn.losses import Metrics
from minidnn.runs.folder import RunFolder
from minidnn.study import confidence
from minidnn.training import features
from minidnn.training.head import head_of

_MARGIN_SAMPLES = 64
_FINISHED = "finished"  # In the model file's header, so that a resume does not touch the model twice.


def finish(
    folder: RunFolder, model: Model, dataset: Dataset, balanced: bool, solved_on: str | None, progress: bool
) -> dict[str, Metrics]:
    """Turn `model` into the run's best, and finish that. Returns its figures by held-out split.

    If its head was solved, which has balanced the classes already, `solved_on` is the name of the cached features.
    """
    file = modelfile.read(folder.best)
    file.apply(model)
    is_open = file.header["format"] > 1 and not file.header.get(_FINISHED) and model.loss.task != "numbers"
    del file
    balanced = balanced and not solved_on
    if is_open and balanced:
        _favour_rare_classes(model, dataset.train)
    inputs = {split: model.check_inputs(split.x) for split in (dataset.validation, dataset.test) if split}
    if solved_on and not model.card.flip_average:
        inputs = {split: _features(model, dataset, split, solved_on, progress) for split in inputs}
    held = [(split, inference.all_outputs(model, samples)) for split, samples in inputs.items()]
    temperature = 1.0
    if is_open and dataset.validation and len(dataset.validation) >= confidence.ENOUGH_SAMPLES:
        temperature = confidence.fit_temperature(model.loss, held[0][1], dataset.validation.y)
        model.note(temperature=temperature)
    if is_open and (balanced or temperature != 1):
        file = modelfile.describe(model)
        file.header[_FINISHED] = True
        modelfile.write(folder.best, file)
    return {split.name: _metrics(model, outputs / temperature, split) for split, outputs in held}


def _features(model: Model, dataset: Dataset, split: Split, cache: str, progress: bool) -> Samples:
    """The trainer keeps those of the training and validation splits together."""
    splits, name = ([split], f"{cache} test") if split is dataset.test else ([dataset.train, split], cache)
    inputs = [model.check_inputs(each.x) for each in splits]
    return features.compute(model, head_of(model).input, inputs, name, progress)[-1]


def _favour_rare_classes(model: Model, train: Split) -> None:
    bias = f"{model.graph.top[-1].name}.bias"
    if model.loss.task != "classes" or bias not in model.graph.variables:
        return
    shares = confidence.rare_class_shares(np.bincount(train.y, minlength=model.outputs))
    rows = np.unique(np.linspace(0, len(train) - 1, _MARGIN_SAMPLES).astype(np.intp))
    margin = confidence.median_margin(_outputs(model, train.subset("train", rows)), train.y[rows])
    values = model.store.read([model.graph.variables[bias]])[bias]
    model.store.write({bias: (values + margin * shares).astype(np.float32)})


def _outputs(model: Model, split: Split) -> NDArray[np.float64]:
    return inference.all_outputs(model, model.check_inputs(split.x))


def _metrics(model: Model, outputs: NDArray[Any], split: Split) -> Metrics:
    targets = model.check_targets(split.y, model.check_inputs(split.x))
    return model.loss.metrics(model.loss.score(outputs, targets), targets)
