"""How a model does on a split of the data: in all, by class, and at its worst."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minidnn.data import Split
from minidnn.engine.model import model_of
from minidnn.network import Network

MAX_CONFUSION_CLASSES = 1000  # The matrix grows with the square of this.
WORST_MISTAKES = 40
_LEAST_PROBABILITY = 1e-30  # Safely above what float32 rounds to zero.


class ClassFigures(NamedTuple):
    """None stands for a share of nothing: the precision of a class never predicted, the recall of one absent."""

    name: str
    samples: int
    precision: float | None
    recall: float | None
    f1: float | None


class Mistake(NamedTuple):
    sample: int  # Its place in the split.
    path: str | None
    label: str
    predicted: str
    confidence: float  # The probability given to the predicted class.


@dataclass(frozen=True)
class Report:
    """A regression model's report has a loss and no more."""

    split: str
    samples: int
    loss: float
    accuracy: float | None = None
    classes: Sequence[ClassFigures] = ()
    confusion: NDArray[np.int64] | None = None  # [true class, predicted class]
    mistakes: Sequence[Mistake] = ()  # The worst, starting with the lowest probability of the true class.

    def to_data(self) -> dict[str, Any]:
        return vars(self) | {
            "classes": [figures._asdict() for figures in self.classes],
            "confusion": None if self.confusion is None else self.confusion.tolist(),
            "mistakes": [mistake._asdict() for mistake in self.mistakes],
        }


def class_names(net: Network) -> Sequence[str]:
    """The model's class names; a model trained on bare arrays goes by its labels."""
    return net.class_names or tuple(map(str, range(net.outputs)))


def evaluate(net: Network, split: Split) -> Report:
    if net.loss == "mse":
        return Report(split.name, len(split), net.evaluate(split.x, split.y).loss)
    names, labels = class_names(net), model_of(net).check_targets(split.y, model_of(net).check_inputs(split.x))
    probabilities = net.predict(split.x)
    predicted = probabilities.argmax(axis=1)
    of_truth = probabilities[np.arange(len(labels)), labels]
    wrong = np.flatnonzero(predicted != labels)
    worst = wrong[np.argsort(of_truth[wrong], kind="stable")[:WORST_MISTAKES]]
    mistakes = [
        Mistake(i, split.paths[i] if split.paths else None, names[labels[i]], names[predicted[i]], float(row.max()))
        for i, row in zip(worst.tolist(), probabilities[worst], strict=True)
    ]
    confusion = None
    if len(names) <= MAX_CONFUSION_CLASSES:
        confusion = np.zeros((len(names), len(names)), np.int64)
        np.add.at(confusion, (labels, predicted), 1)
    figures = _class_figures(names, labels, predicted)
    accuracy = (len(split) - len(wrong)) / len(split)
    return Report(split.name, len(split), _loss(net, split, of_truth), accuracy, figures, confusion, mistakes)


def _loss(net: Network, split: Split, of_truth: NDArray[np.float32]) -> float:
    """The cross-entropy from the true classes' probabilities, which spares a second pass over all but a few samples."""
    underflows = of_truth < _LEAST_PROBABILITY
    total = np.log(1 / of_truth[~underflows].astype(np.float64)).sum()
    if underflows.any():
        rows = np.flatnonzero(underflows)
        total += net.evaluate(split.x[rows], split.y[rows]).loss * len(rows)
    return float(total) / len(split)


def _class_figures(names: Sequence[str], labels: NDArray[Any], predicted: NDArray[Any]) -> list[ClassFigures]:
    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    counts = [np.bincount(x, minlength=len(names)).tolist() for x in (labels, predicted, labels[labels == predicted])]
    return [
        ClassFigures(name, actual, share(right, claimed), share(right, actual), share(2 * right, actual + claimed))
        for name, actual, claimed, right in zip(names, *counts, strict=True)
    ]
