"""What waits for a model's first training data: the normalisations, and an initialisation that needs data."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.engine import inference
from minidnn.engine.model import Model
from minidnn.engine.samples import BYTE_SCALE, Samples
from minidnn.nn.init import Calibrated
from minidnn.nn.preprocessing import Normalization
from minidnn.training.calibration import calibrate

SHUFFLES = 16


def meet(model: Model, samples: Samples, targets: NDArray[Any], *later: Samples) -> None:
    """Do whatever of that is not yet done. `later` are samples that will be used beside these."""
    normalize(model, samples, targets, *later)
    if not model.card.calibrated:
        if isinstance(init := model.blueprint.init, Calibrated):
            calibrate(model, samples.array, targets, init)
        statistics = {variable.name for variable in model.variables(statistics=True)}
        model.note(calibrated=True, given=[name for name in model.card.given if name in statistics])


def is_raw(model: Model, samples: Samples, targets: NDArray[Any]) -> bool:
    """Whether a normalisation that is not yet set is plainly needed."""
    known = model.preprocessing
    if known.targets is None and model.loss.task == "numbers" and np.abs(targets).max() >= BYTE_SCALE:
        return True
    return known.inputs is None and samples.peak >= BYTE_SCALE


def normalize(model: Model, samples: Samples, targets: NDArray[Any], *later: Samples) -> None:
    before = model.preprocessing
    is_open = before.inputs is None or (before.targets is None and model.loss.task == "numbers")
    if is_open and _already_predicts(model, samples, targets):
        keep_function(model)
    if model.preprocessing.inputs is None and samples.value is model.graph.input:
        model.preprocess(inputs=samples.measure())
    if model.preprocessing.targets is None and model.loss.task == "numbers":
        model.preprocess(targets=model.loss.target_scale(targets))
    if model.preprocessing is not before:
        try:
            for each in (samples, *later):
                model.check_inputs(each)
        except ValueError:
            model.set_preprocessing(before)  # It may be the training data that is on the wrong scale.
            raise


def keep_function(model: Model) -> None:
    """Leave the first training data nothing to set that would change what the model computes."""
    known = model.preprocessing
    model.preprocess(inputs=known.inputs or Normalization.identity(model.graph.input.c))
    if model.loss.task == "numbers":
        model.preprocess(targets=known.targets or Normalization.identity(model.outputs))


def given_weights(model: Model) -> set[str]:
    """Those that were set from outside, before the model had met any data."""
    return {name for name in model.card.given if model.graph.variables[name].role == "weight"}


def adapt(model: Model, samples: Samples, targets: NDArray[Any] | None) -> None:
    """Set the normalisation. Given the targets too, take weights that do not predict them for a first draw."""
    model.preprocess(inputs=samples.measure())
    if targets is None:
        return
    samples, given = model.check_inputs(samples), given_weights(model)
    is_whole = given == {variable.name for variable in model.variables() if variable.role == "weight"}
    if given and is_whole and not _already_predicts(model, samples, targets):
        model.preprocess(targets=None)
        model.note(given=[name for name in model.card.given if name not in given])
    meet(model, samples, targets)


def _already_predicts(model: Model, samples: Samples, targets: NDArray[Any]) -> bool:
    """Parameters that were set from outside may be a first draw, which expects a normalisation, or a trained model,
    which one would spoil. Only the second does far better with the right targets than with shuffled ones.
    """
    if not given_weights(model):
        return False
    rows = samples.some(inference.default_batch_size(model, samples))
    outputs, generator = inference.outputs(model, samples, rows, False), np.random.default_rng(0)
    with np.errstate(invalid="ignore", over="ignore"):
        orders = [rows, *(generator.permutation(rows) for _ in range(SHUFFLES))]
        right, *shuffled = (model.loss.score(outputs, targets[order])[:, 0].mean() for order in orders)
        return bool(right < np.mean(shuffled) / 2)
