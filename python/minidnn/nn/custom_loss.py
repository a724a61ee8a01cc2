"""A loss that is a Python function."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from minidnn.errors import InputError
from minidnn.nn.losses import Array, Loss, Metrics
from minidnn.nn.preprocessing import Normalization
from minidnn.plan.emitter import Emitter, Fields, Ref
from minidnn.plan.task import Task
from minidnn.util.arrays import as_numbers
from minidnn.util.specs import function_or_none, one_of, text

STEP = 1e-5  # Of the central differences, relative to an output that is over 1.


@dataclass(frozen=True, repr=False)
class CustomLoss(Loss, kind="python"):
    """`function(outputs, targets)` gives each sample's loss. It may return (losses, their gradients) instead.

    `like` names the loss whose targets, answers and other metrics it shares. A model file keeps that, and not the
    function.
    """

    function: Annotated[Callable[[Array, Array], Any] | None, function_or_none] = None
    like: Annotated[str, one_of("cross_entropy", "binary_cross_entropy", "mse")] = "mse"
    name: Annotated[str, text] = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        model = Loss.from_data(self.like)
        shared = {key: getattr(model, key) for key in ("task", "answer_name", "answer_operator")}
        vars(self).update(shared, name=self.name or getattr(self.function, "__name__", "function"))

    @property
    def _model(self) -> Loss:
        return Loss.from_data(self.like)

    def to_data(self) -> Any:
        return {self.kind: {"like": self.like, "name": self.name}}

    def check_targets(self, y: Any, count: int, outputs: int, name: str) -> Array:
        try:
            return self._model.check_targets(y, count, outputs, name)
        except InputError as error:
            if self.task == "numbers" and np.ndim(y) == 1:
                raise InputError(f"{error}; for labels, give CustomLoss(function, like='cross_entropy')") from None
            raise

    def emit(self, emit: Emitter, task: Task, y: Ref, outputs: int, common: Fields) -> None:
        """The host writes the gradient to a table, between the two passes."""
        if self.function is None:
            raise InputError(
                f"the network's loss is the Python function {self.name!r}, which a model file does not hold; to train "
                "on, give it again with fine_tune(..., loss=..., keep_head=True)"
            )
        if task.smoothing or "mixup" in common:
            raise InputError("label smoothing and mixup need a built-in loss; write them into yours")
        emit.op(
            "Gather",
            source=Ref("output gradient", "f32", (task.rows, 1, 1, outputs)),
            batch=common["batch"],
            channels=outputs,
            scale=emit.constant(outputs, common["scale"]),
            shift=emit.constant(outputs, 0.0),
            y=common["gradient"],
        )

    def target_scale(self, targets: Array) -> Normalization:
        """None, unless the loss is least where the outputs equal the targets: they may be logarithms, say."""
        scale = super().target_scale(targets)
        if self.function is not None:
            with np.errstate(all="ignore"):
                equal, *apart = (self._call(targets + side * scale.std, targets)[0].mean() for side in (0, -1, 1))
            if not math.isfinite(equal) or any(loss <= equal for loss in apart):
                return Normalization.identity(targets.shape[1])
        return scale

    def unit(self, scale: Normalization) -> float:
        """The loss of an answer that is one deviation off, so that scaled targets train at the usual rates."""
        if self.function is None or ((scale.mean == 0) & (scale.std == 1)).all():
            return 1.0
        mean, std = scale.mean.astype(np.float64), scale.std.astype(np.float64)
        unit = float(self._call(np.array([mean - std, mean + std]), np.array([mean, mean]))[0].mean())
        return unit if 0 < unit < math.inf else 1.0

    def differentiate(self, outputs: Array, targets: Array, scale: Normalization | None) -> tuple[Array, Array]:
        """One batch's row of the log and each sample's gradient, from what the last layer and the tables hold."""
        mean, std, unit = (scale.mean, scale.std, self.unit(scale)) if scale else (0.0, 1.0, 1.0)
        outputs = outputs.astype(np.float64)
        targets = targets.astype(np.float64) * std + mean if scale else targets
        losses, gradient = self._call(outputs * std + mean, targets)
        if gradient is None:
            gradient = np.empty_like(outputs)
            for column, direction in enumerate(np.eye(outputs.shape[1])):
                step = STEP * np.maximum(1, np.abs(outputs[:, column]))
                ends = (outputs + sign * step[:, None] * direction for sign in (1, -1))
                above, below = (self._call(end * std + mean, targets)[0] for end in ends)
                gradient[:, column] = (above - below) / (2 * step)
        else:
            gradient = gradient * std
        accuracy = self.metrics(self._model.score(outputs[None], targets), targets).accuracy
        return np.array([losses.sum() / unit, (accuracy or 0) * len(outputs)]), gradient / unit

    def answers(self, outputs: Array) -> Array:
        return self._model.answers(outputs)

    def score(self, outputs: Array, targets: Array) -> Array:
        scores = self._model.score(outputs, targets)
        if self.function is not None:
            scores[:, 0] = self._call(outputs.mean(axis=0), targets)[0]
        return scores

    def metrics(self, scores: Array, targets: Array) -> Metrics:
        return self._model.metrics(scores, targets)

    def _call(self, outputs: Array, targets: Array) -> tuple[Array, Array | None]:
        assert self.function is not None
        result = self.function(outputs, targets.copy())
        losses, gradient = result if isinstance(result, tuple) else (result, None)
        losses = as_numbers(f"what {self.name} returns", losses)
        if losses.shape[:1] != outputs.shape[:1] or (gradient is not None and np.shape(gradient) != outputs.shape):
            raise InputError(
                f"the loss {self.name} must give a value for each of {len(outputs)} samples, and not their mean, with "
                f"any gradient shaped as the outputs; it gave the shape {losses.shape}"
            )
        if losses.ndim == 1:
            return losses, gradient
        columns = losses[0].size  # A loss for each output stands for their mean.
        return losses.reshape(len(outputs), -1).mean(axis=1), None if gradient is None else gradient / columns
