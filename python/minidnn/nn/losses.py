"""The losses. Each owns its targets, its op, the answers that it makes of a network's outputs, and its metrics.

`outputs` are float64 [views, samples, outputs], with a second view for the mirror images under flip averaging.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from minidnn.errors import InputError
from minidnn.nn.preprocessing import Normalization
from minidnn.plan.emitter import Emitter, Fields, Ref
from minidnn.plan.task import Task
from minidnn.util.arrays import as_numbers, finite_range
from minidnn.util.specs import Variant

Array = NDArray[Any]


@dataclass(frozen=True)
class Metrics:
    """The mean loss, without smoothing, class weights or L2. A figure that does not apply is None.

    `balanced_accuracy` is the mean of the recalls of the classes that are present. `r2` is the mean over the outputs
    whose targets vary.
    """

    loss: float
    accuracy: float | None
    balanced_accuracy: float | None = field(default=None, compare=False)
    mean_absolute_error: float | None = field(default=None, compare=False)
    r2: float | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"Metrics({', '.join(f'{name}={value:.6g}' for name, value in vars(self).items() if value is not None)})"


class Loss(Variant, family="loss"):
    task: ClassVar[Literal["classes", "labels", "numbers", "features"]]
    answer_name: ClassVar[str] = "output"  # In an ONNX file,
    answer_operator: ClassVar[str] = ""  # and the operator there that makes answers of outputs.

    def to_data(self) -> Any:
        return self.kind

    def check_targets(self, y: Any, count: int, outputs: int, name: str) -> Array:
        raise NotImplementedError

    def emit(self, emit: Emitter, task: Task, y: Ref, outputs: int, common: Fields) -> None:
        """Write the op that measures a batch's loss and its gradient."""
        raise NotImplementedError

    def balanced_weights(self, targets: Array, outputs: int) -> Array:
        """The class weights that give the rare as much say as the common."""
        raise NotImplementedError

    def target_scale(self, targets: Array) -> Normalization:
        """What the last layer is to give for numbers such as these."""
        return Normalization.of_targets(targets)

    def unit(self, scale: Normalization) -> float:
        """What brings the op's loss back to the targets' units. Outputs count equally, whatever their scales."""
        return float(np.square(scale.std, dtype=np.float64).mean())

    def answers(self, outputs: Array) -> Array:
        """What `predict` returns."""
        return np.asarray(outputs.mean(axis=0))

    def score(self, outputs: Array, targets: Array) -> Array:
        """A row for each sample: its loss, and then what else `metrics` needs."""
        raise NotImplementedError

    def metrics(self, scores: Array, targets: Array) -> Metrics:
        raise NotImplementedError


class CrossEntropy(Loss, kind="cross_entropy"):
    """One class a sample, by a softmax."""

    task = "classes"
    answer_name, answer_operator = "probabilities", "Softmax"

    def check_targets(self, y: Any, count: int, outputs: int, name: str) -> Array:
        if outputs < 2:
            raise InputError(
                "a classifier needs an output for each class, and this has one; for regression use loss='mse'"
            )
        labels = _one_per_sample(name, y, count)
        if labels.shape[1:] not in ((), (1,)):
            hint = f"; for one-hot rows, pass {name}.argmax(1)" if labels.shape[1:] == (outputs,) else ""
            raise InputError(f"{name} has shape {labels.shape}, but it must hold one label a sample{hint}")
        labels = labels.reshape(count)
        wrong = (labels < 0) | (labels >= outputs)
        if labels.dtype.kind == "f":
            wrong |= labels != np.rint(labels)
        if wrong.any():
            row = wrong.argmax()
            raise InputError(
                f"{name}[{row}] is {labels[row]}, but with {outputs} outputs a label is a whole number "
                f"from 0 to {outputs - 1}"
            )
        return np.ascontiguousarray(labels, np.int32)

    def emit(self, emit: Emitter, task: Task, y: Ref, outputs: int, common: Fields) -> None:
        labels = Ref("targets", "i32", (task.table_rows, 1, 1, 1))
        emit.op("SoftmaxLoss", labels=labels, **_classifying(task, y, outputs), **common)

    def balanced_weights(self, targets: Array, outputs: int) -> Array:
        counts = np.bincount(targets, minlength=outputs)
        return np.asarray(counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1))

    def answers(self, outputs: Array) -> Array:
        return np.asarray(np.exp(self._log_probabilities(outputs)))

    def score(self, outputs: Array, targets: Array) -> Array:
        logs = self._log_probabilities(outputs)
        return np.column_stack([-logs[np.arange(len(logs)), targets], logs.argmax(axis=1) == targets])

    def metrics(self, scores: Array, targets: Array) -> Metrics:
        losses, hits = scores.T
        counts = np.bincount(targets)
        recalls = np.bincount(targets, hits)[counts > 0] / counts[counts > 0]
        return Metrics(float(losses.mean()), float(hits.mean()), balanced_accuracy=float(recalls.mean()))

    def _log_probabilities(self, outputs: Array) -> Array:
        """Logarithms, since a confident mistake's probability underflows."""
        shifted = outputs - outputs.max(axis=2, keepdims=True)
        return _log_mean(shifted - np.log(np.exp(shifted).sum(axis=2, keepdims=True)))


class BinaryCrossEntropy(Loss, kind="binary_cross_entropy"):
    """Any number of labels a sample, each by a sigmoid: the mean over samples and labels.

    The accuracy is the share of labels on the right side of one half.
    """

    task = "labels"
    answer_name, answer_operator = "probabilities", "Sigmoid"

    def check_targets(self, y: Any, count: int, outputs: int, name: str) -> Array:
        targets = _one_per_output(name, y, count, outputs)
        if (wrong := (targets < 0) | (targets > 1)).any():
            row, column = np.argwhere(wrong)[0]
            raise InputError(f"{name}[{row}, {column}] is {targets[row, column]}, but each label is from 0 to 1")
        return np.ascontiguousarray(targets, np.float32)

    def emit(self, emit: Emitter, task: Task, y: Ref, outputs: int, common: Fields) -> None:
        targets = Ref("targets", "f32", (task.table_rows, 1, 1, outputs))
        emit.op("SigmoidLoss", targets=targets, **_classifying(task, y, outputs), **common)

    def balanced_weights(self, targets: Array, outputs: int) -> Array:
        """Each label's presences then count as much as its absences."""
        present = targets.sum(axis=0)
        return np.asarray(np.maximum(len(targets) - present, 1) / np.maximum(present, 1))

    def answers(self, outputs: Array) -> Array:
        return np.asarray(np.exp(self._log_probabilities(outputs)))

    def score(self, outputs: Array, targets: Array) -> Array:
        present, absent = self._log_probabilities(outputs), self._log_probabilities(-outputs)
        losses = -(targets * present + (1 - targets) * absent)
        return np.column_stack([losses.mean(axis=1), (present > absent) == (targets > 0.5)])

    def metrics(self, scores: Array, targets: Array) -> Metrics:
        hits, sides = scores[:, 1:], (targets > 0.5, targets <= 0.5)
        recalls = [(hits * side).sum(axis=0)[side.any(axis=0)] / side.sum(axis=0)[side.any(axis=0)] for side in sides]
        balanced = float(np.concatenate(recalls).mean())
        return Metrics(float(scores[:, 0].mean()), float(hits.mean()), balanced_accuracy=balanced)

    def _log_probabilities(self, outputs: Array) -> Array:
        return _log_mean(-np.logaddexp(0, -outputs))


class SquaredError(Loss, kind="mse"):
    """Numbers to predict: the mean over samples and outputs."""

    task = "numbers"

    def check_targets(self, y: Any, count: int, outputs: int, name: str) -> Array:
        return _one_per_output(name, y, count, outputs).astype(np.float64, order="C")

    def emit(self, emit: Emitter, task: Task, y: Ref, outputs: int, common: Fields) -> None:
        emit.op("SquaredLoss", y=y, targets=Ref("targets", "f32", (task.table_rows, 1, 1, outputs)), **common)

    def score(self, outputs: Array, targets: Array) -> Array:
        errors = self.answers(outputs) - targets
        return np.column_stack([np.square(errors).mean(axis=1), errors])

    def metrics(self, scores: Array, targets: Array) -> Metrics:
        errors, varies = scores[:, 1:], np.ptp(targets, axis=0) > 0
        unexplained = np.square(errors).mean(axis=0)[varies] / targets.var(axis=0)[varies]
        r2 = float(1 - unexplained.mean()) if varies.any() else None
        return Metrics(float(scores[:, 0].mean()), None, mean_absolute_error=float(np.abs(errors).mean()), r2=r2)


class NoLoss(Loss, kind="none"):
    """A network with no head: its outputs are features."""

    task = "features"
    answer_name = "features"

    def check_targets(self, y: Any, count: int, outputs: int, name: str) -> Array:
        raise InputError("the network has no head, so it gives features and has no loss; give it one with fine_tune")


def _classifying(task: Task, logits: Ref, classes: int) -> Fields:
    weights = Ref("class weights", "f32", (1, 1, 1, classes)) if task.weighted else None
    return {"logits": logits, "classes": classes, "weights": weights, "smoothing": task.smoothing}


def _log_mean(logs: Array) -> Array:
    """The logarithm of the mean over the views."""
    return np.asarray(logs[0] if len(logs) == 1 else np.logaddexp.reduce(logs) - np.log(len(logs)))


def _one_per_sample(name: str, y: Any, count: int) -> Array:
    array = as_numbers(name, y)
    if array.shape[:1] != (count,):
        raise InputError(f"there are {count:,} samples, but {name} has shape {array.shape}; give one entry a sample")
    return array


def _one_per_output(name: str, y: Any, count: int, outputs: int) -> Array:
    targets = _one_per_sample(name, y, count)
    if targets.shape[1:] != (outputs,) and (targets.ndim, outputs) != (1, 1):
        raise InputError(f"{name} has shape {targets.shape}, but the network gives (samples, {outputs})")
    finite_range(name, targets)
    return targets.reshape(count, outputs)
