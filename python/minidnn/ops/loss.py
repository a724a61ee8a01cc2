"""The losses, each with its gradient."""

from collections.abc import Collection
from typing import Any

from numpy.typing import ArrayLike

from minidnn.ops.launch import Array, Device, Launch, Outputs, Stream, checked, indices


def softmax_loss(
    logits: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    order: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    smoothing: float = 0,
    scale: float | None = None,
    mixup: float = 0,
    stream: Stream | None = None,
    fp32_input: bool = True,
    outputs: Collection[str] = ("probabilities", "gradient"),
    device: Device = "auto",
    precision: str = "fp32",
) -> Outputs:
    """Optionally probabilities. With labels, log = [sum of the losses, count of correct rows] and optionally gradient.

    Row i of the [n, classes] logits has the label labels[order[i]]. The gradient's `scale` is by default 1 / n.
    `mixup` and `stream` are those that the batch was gathered with.
    """
    logits = checked("logits", logits, ("n", "classes"))
    classes = logits.shape[1]
    launch = Launch(device, precision, outputs, ("probabilities", "gradient", "log"))
    fields: dict[str, Any] = {}
    if labels is not None:
        labels = indices("labels", labels, ["samples"], classes)
        fields = _loss(launch, logits.shape, len(labels), order, scale) | _mixing(launch, mixup, stream)
        fields["labels"] = launch.table(labels[:, None], "i32")
    return launch.run("SoftmaxLoss", smoothing=smoothing, **_classifying(launch, logits, weights, fp32_input), **fields)


def sigmoid_loss(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    order: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    smoothing: float = 0,
    scale: float | None = None,
    mixup: float = 0,
    stream: Stream | None = None,
    fp32_input: bool = True,
    outputs: Collection[str] = ("probabilities", "gradient"),
    device: Device = "auto",
    precision: str = "fp32",
) -> Outputs:
    """Binary cross-entropy, with a target for each label and `weights` on presences; otherwise as softmax_loss."""
    logits = checked("logits", logits, ("n", "classes"))
    classes = logits.shape[1]
    targets = checked("targets", targets, ("samples", classes))
    launch = Launch(device, precision, outputs, ("probabilities", "gradient", "log"))
    return launch.run(
        "SigmoidLoss",
        targets=launch.table(targets, "f32"),
        smoothing=smoothing,
        **_classifying(launch, logits, weights, fp32_input),
        **_loss(launch, logits.shape, len(targets), order, scale),
        **_mixing(launch, mixup, stream),
    )


def squared_loss(
    y: ArrayLike,
    targets: ArrayLike,
    *,
    order: ArrayLike | None = None,
    scale: float | None = None,
    mixup: float = 0,
    stream: Stream | None = None,
    fp32_input: bool = True,
    outputs: Collection[str] = ("gradient",),
    device: Device = "auto",
    precision: str = "fp32",
) -> Outputs:
    """log = [sum over the rows of their mean squared error, 0], and optionally gradient; otherwise as softmax_loss."""
    y = checked("y", y, ("n", "outputs"))
    targets = checked("targets", targets, ("samples", y.shape[1]))
    launch = Launch(device, precision, outputs, ("gradient", "log"))
    return launch.run(
        "SquaredLoss",
        y=launch.put(y, "f32" if fp32_input else None),
        targets=launch.table(targets, "f32"),
        **_loss(launch, y.shape, len(targets), order, scale),
        **_mixing(launch, mixup, stream),
    )


def _classifying(launch: Launch, logits: Array, weights: ArrayLike | None, fp32_input: bool) -> dict[str, Any]:
    rows, classes = logits.shape
    return {
        "logits": launch.put(logits, "f32" if fp32_input else None),
        "classes": classes,
        "probabilities": launch.optional("probabilities", logits.shape, "f32", (rows, 1, 1, classes)),
        "weights": None if weights is None else launch.table(checked("weights", weights, [classes]), "f32"),
    }


def _mixing(launch: Launch, mixup: float, stream: Stream | None) -> dict[str, Any]:
    return {"mixup": mixup, "stream": launch.stream(stream)}


def _loss(
    launch: Launch, shape: tuple[int, ...], samples: int, order: ArrayLike | None, scale: float | None
) -> dict[str, Any]:
    return {
        "batch": launch.batch(order, samples, shape[0])[0],
        "scale": 1 / shape[0] if scale is None else scale,
        "gradient": launch.optional("gradient", shape),
        "log": launch.result("log", [2], "f32", (1, 1, 1, 2)),
    }
