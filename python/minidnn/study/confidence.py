"""Making a trained classifier's probabilities mean what they say. `outputs` are [views, samples, outputs]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.nn.losses import Loss

ENOUGH_SAMPLES = 50  # To fit a temperature.
BINS = 15
_TEMPERATURE_PRIOR = 0.5  # The deviation of its logarithm. With no mistakes to learn from, it would fall to zero.


def fit_temperature(loss: Loss, outputs: NDArray[np.float64], targets: NDArray[Any]) -> float:
    """The most probable divisor of the logits, given these held-out samples."""

    def cost(logarithm: float) -> float:
        losses = loss.score(outputs / np.exp(logarithm), targets)[:, 0]
        decisions = targets.size / len(targets)  # The loss is a mean over a sample's labels.
        return float(decisions * losses.sum() + (logarithm / _TEMPERATURE_PRIOR) ** 2 / 2)

    best = 0.0
    for step in 2.0 ** -np.arange(8):
        best = min((best, best - step, best + step), key=cost)
    return float(f"{np.exp(best):.3g}")


def calibration_error(probabilities: NDArray[Any], came_true: NDArray[np.bool_]) -> float:
    """The mean gap between probability and frequency, over bins of equal width."""
    bins = np.minimum(probabilities * BINS, BINS - 1).astype(np.intp).ravel()
    return float(np.abs(np.bincount(bins, (probabilities - came_true).ravel())).sum() / len(bins))


def rare_class_shares(counts: NDArray[np.intp]) -> NDArray[np.float64]:
    """What to add to each class's logit, as a share of the margin by which the training samples are told apart.

    Class weights give a rare class's own samples that margin, but the network learns those few by heart, and new ones
    fall short by about 1 / √samples of it.
    """
    shortfall = 1.5 / np.sqrt(counts + 3)
    return np.asarray(shortfall - shortfall.min())


def median_margin(outputs: NDArray[np.float64], labels: NDArray[Any]) -> float:
    """By how much the true class's logit leads the next."""
    logits = outputs.mean(axis=0)
    is_true = labels[:, None] == np.arange(logits.shape[1])
    return max(0.0, float(np.median(logits[is_true] - np.where(is_true, -np.inf, logits).max(axis=1))))
