"""How a model does on a split of the data: in all, by class, and at its worst."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minidnn.data import Split
from minidnn.engine import inference
from minidnn.engine.model import model_of
from minidnn.network import Network
from minidnn.nn.losses import Metrics
from minidnn.study.confidence import calibration_error

MAX_CONFUSION_CLASSES = 1000  # The matrix grows with the square of this.


class ClassFigures(NamedTuple):
    """None stands for a share of nothing: the precision of a class never predicted, the recall of one absent."""

    name: str
    samples: int
    precision: float | None
    recall: float | None
    f1: float | None
    average_precision: float | None


class Mistake(NamedTuple):
    sample: int  # Its place in the split.
    path: str | None
    label: str
    predicted: str
    confidence: float  # The probability given to the predicted class, or to the surest of the wrong answers on labels.


@dataclass(frozen=True)
class Report:
    """A regression model's report ends with its metrics."""

    split: str
    samples: int
    trained_on: int | None  # How many of the samples the model has trained on, if it says.
    metrics: Metrics
    calibration_error: float | None = None
    classes: Sequence[ClassFigures] = ()
    confusion: NDArray[np.int64] | None = None  # [true class, predicted class]
    mistakes: Sequence[Mistake] = ()  # From the highest loss down.

    def to_data(self) -> dict[str, Any]:
        data = vars(self) | vars(self.metrics)
        del data["metrics"]
        return data | {
            "classes": [figures._asdict() for figures in self.classes],
            "confusion": None if self.confusion is None else self.confusion.tolist(),
            "mistakes": [mistake._asdict() for mistake in self.mistakes],
        }


def class_names(net: Network) -> Sequence[str]:
    """The model's class names; a model trained on bare arrays goes by its labels."""
    return net.class_names or tuple(map(str, range(net.outputs)))


def evaluate(net: Network, split: Split) -> Report:
    model, names = model_of(net), class_names(net)
    with model.lock:
        samples = model.check_inputs(split.x)
        targets = model.check_targets(split.y, samples)
        outputs = inference.all_outputs(model, samples)
    scores = model.loss.score(outputs, targets)
    seen = None if net.trained_on is None else int(split.seen_by(net.trained_on).sum())
    report = Report(split.name, len(split), seen, model.loss.metrics(scores, targets))
    if model.loss.task == "numbers":
        return report

    probabilities = model.loss.answers(outputs)
    if model.loss.task == "labels":
        actual, claimed = targets > 0.5, probabilities > 0.5
        confidence = np.where(actual == claimed, 0, np.maximum(probabilities, 1 - probabilities)).max(axis=1)
        error, confusion = calibration_error(probabilities, actual), None
    else:
        predicted, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
        actual, claimed = (labels[:, None] == np.arange(len(names)) for labels in (targets, predicted))
        error, confusion = calibration_error(confidence, predicted == targets), _confusion(targets, predicted, names)

    def named(chosen: NDArray[np.bool_]) -> str:
        return "; ".join(names[place] for place in np.flatnonzero(chosen).tolist())

    wrong = np.flatnonzero((actual != claimed).any(axis=1))
    mistakes = [
        Mistake(i, split.paths[i] if split.paths else None, named(actual[i]), named(claimed[i]), float(confidence[i]))
        for i in wrong[np.argsort(-scores[wrong, 0], kind="stable")].tolist()
    ]
    classes = list(map(_class_figures, names, actual.T, claimed.T, probabilities.T))
    return replace(report, calibration_error=error, classes=classes, confusion=confusion, mistakes=mistakes)


def _confusion(labels: NDArray[Any], predicted: NDArray[Any], names: Sequence[str]) -> NDArray[np.int64] | None:
    if len(names) > MAX_CONFUSION_CLASSES:
        return None
    counts = np.zeros((len(names), len(names)), np.int64)
    np.add.at(counts, (labels, predicted), 1)
    return counts


def _class_figures(name: str, actual: NDArray[Any], claimed: NDArray[Any], probabilities: NDArray[Any]) -> ClassFigures:
    def share(part: float, whole: int) -> float | None:
        return part / whole if whole else None

    samples, claims, right = (int(mask.sum()) for mask in (actual, claimed, actual & claimed))
    # With each true sample's probability as the threshold: how many samples reach it, and how many true ones.
    thresholds = np.sort(probabilities[actual])
    reaching = len(actual) - np.searchsorted(np.sort(probabilities), thresholds)
    precisions = (samples - np.searchsorted(thresholds, thresholds)) / reaching
    f1, average_precision = share(2 * right, samples + claims), share(float(precisions.sum()), samples)
    return ClassFigures(name, samples, share(right, claims), share(right, samples), f1, average_precision)
