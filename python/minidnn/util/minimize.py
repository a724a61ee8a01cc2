"""L-BFGS, for smooth convex functions that are positive."""

import math
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

type Vector = NDArray[np.float64]
type Function = Callable[[Vector], tuple[float, Vector]]  # A point's value and gradient.

MEMORY = 10
MAX_STEPS = 500
MAX_HALVINGS = 20
SUFFICIENT = 1e-4  # Of the decrease that the slope promises, how much a step must deliver.


def minimize(function: Function, point: Vector, tolerance: float) -> Vector:
    """Stops once a step promises less than `tolerance` of the value, or rounding hides what it gains."""
    value, gradient = function(point)
    pairs: deque[tuple[Vector, Vector, float]] = deque(maxlen=MEMORY)  # A step, its change of gradient, their product.
    for _ in range(MAX_STEPS):
        if not gradient.any():
            break
        step = -_divide_by_curvature(gradient, pairs)
        promised = -_dot(gradient, step)
        if len(pairs) > 2 and promised < tolerance * value:  # Fewer pairs know too little of the curvature.
            break
        for _ in range(MAX_HALVINGS):
            next_value, next_gradient = function(point + step)
            if next_value < value - SUFFICIENT * promised:
                break
            step, promised = step / 2, promised / 2
        else:
            break
        change = next_gradient - gradient
        if (product := _dot(step, change)) > 0:
            pairs.append((step, change, product))
        point, value, gradient = point + step, next_value, next_gradient
    return point


def _divide_by_curvature(gradient: Vector, pairs: deque[tuple[Vector, Vector, float]]) -> Vector:
    """The two-loop recursion. With no pairs yet, a unit vector."""
    if not pairs:
        return gradient / math.sqrt(_dot(gradient, gradient))
    result, shares = gradient.copy(), []
    for step, change, product in reversed(pairs):
        shares.append(_dot(step, result) / product)
        result -= shares[-1] * change
    _, change, product = pairs[-1]
    result *= product / _dot(change, change)
    for (step, change, product), share in zip(pairs, reversed(shares), strict=True):
        result += (share - _dot(change, result) / product) * step
    return result


def _dot(a: Vector, b: Vector) -> float:
    return float(np.einsum("i,i", a, b))  # `@` would wake BLAS's threads, which then spin on the kernels' cores.
