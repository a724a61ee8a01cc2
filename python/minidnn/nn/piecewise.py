"""Fits a function with the few polynomials that activations::Table evaluates."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minidnn.plan.node import TABLE_PIECES
from minidnn.util.specs import SpecError

type Vector = NDArray[np.float64]

DEGREE = 4
REACH = 2.0**16  # The fit holds this far from zero, or as far as the function can be computed,
LEAST_REACH = 30.0  # which must be at least this.
AIMS = (2e-6, 1e-5, 5e-5)  # Errors to try for, in turn.
LARGE = 100

_NODES = (1 - np.cos(np.linspace(0, np.pi, 33)))[1:] / 2  # Crowded toward the ends of 0 to 1.
_STEPS = np.sinh(np.linspace(0, np.arcsinh(2 * REACH), 2**13)[1:]) / 2


class Piece(NamedTuple):
    """From `edge` upward, the function is the polynomial in x - origin with these coefficients, the constant first."""

    edge: float
    origin: float
    coefficients: tuple[float, ...]


def error_unit(x: NDArray[Any], values: Vector) -> Vector:
    """Errors count relative to the value where float32 has no more digits for it, and where x is far out."""
    return np.asarray(np.maximum(1, np.abs(values) / np.where(np.abs(x) > LARGE, 1, LARGE)))


def call(function: Callable[[Any], Any], x: Vector) -> Vector:
    try:
        with np.errstate(all="ignore"):
            values = np.asarray(function(x.copy()))
    except Exception as error:  # Whatever the user's code raises.
        raise SpecError(f"the function must take a NumPy array, but it raised {error!r:.200}") from error
    if values.shape != x.shape or values.dtype.kind not in "buif":
        raise SpecError(
            f"the function must give a real number for each of {len(x)} values, not {values.dtype}{list(values.shape)}"
        )
    return values.astype(np.float64)


def reach(function: Callable[[Any], Any], sign: int) -> float:
    """How far that way its values are finite. A formula such as log(1 + exp(x)) overflows sooner than its function."""
    bad = ~(np.abs(call(function, sign * _STEPS)) < 1e30)
    if bad.any() and (first := _STEPS[bad.argmax()]) < LEAST_REACH:
        raise SpecError(f"the function is not finite at {sign * first:.4g}")
    return float(_STEPS[bad.argmax() - 1] if bad.any() else _STEPS[-1])


def fit(function: Callable[[Any], Any]) -> list[Piece]:
    """The closest fit that a table holds. Zero is always an edge, so that small signals keep their digits."""
    sides = [_Side(function, sign) for sign in (-1, 1)]
    for aim in AIMS:
        below, above = (list(zip(range(TABLE_PIECES), side.pieces(aim), strict=False)) for side in sides)
        if len(below) + len(above) <= TABLE_PIECES:
            return [piece for _, piece in (*below[::-1], *above)]
    raise SpecError(f"the function bends too often to be followed by {TABLE_PIECES} polynomials; choose a smoother one")


class _Side:
    """Works outward from zero. `start` and `end` are distances from it."""

    def __init__(self, function: Callable[[Any], Any], sign: int) -> None:
        self._function, self._sign = function, sign
        self._steps = _STEPS[reach(function, sign) >= _STEPS]
        self._values = call(function, sign * self._steps)

    def pieces(self, aim: float) -> Iterator[Piece]:
        start, limit = 0.0, float(self._steps[-1])
        while True:
            for degree in range(DEGREE + 1):  # The last piece goes on for ever, so it is as plain as it can be.
                if last := self._piece(start, limit, degree, aim):
                    yield last
                    return
            good, bad, piece = start, limit, self._piece(start, float(np.nextafter(start, limit)), 0, np.inf)
            for _ in range(28):  # Fine enough to put an edge on a kink or a jump.
                middle = float(np.sinh((np.arcsinh(good) + np.arcsinh(bad)) / 2))
                if longer := self._piece(start, middle, DEGREE, aim):
                    good, piece = middle, longer
                else:
                    bad = middle
            assert piece is not None
            start = float(np.nextafter(np.float32(bad), np.float32(np.inf)))
            yield piece._replace(edge=-start) if self._sign < 0 else piece

    def _piece(self, start: float, end: float, degree: int, aim: float) -> Piece | None:
        """One that is exact at `start`, if it is near enough throughout."""
        span, sign = end - start, self._sign
        values = call(self._function, sign * np.append(start + 1e-30, start + span * _NODES))
        first, rises, units = values[0], values[1:] - values[0], error_unit(start + span * _NODES, values[1:])
        powers = np.arange(1, degree + 1)
        if not np.isfinite(values).all():
            raise SpecError(f"the function is not finite near {sign * start:.4g}")
        terms = np.linalg.lstsq(_NODES[:, None] ** powers / units[:, None], rises / units, rcond=None)[0]
        inside = slice(*np.searchsorted(self._steps, [start, end], side="right"))
        places = np.append(_NODES, (self._steps[inside] - start) / span)
        wanted = np.append(values[1:], self._values[inside])
        if (
            np.abs(np.polyval([*terms[::-1], first], places) - wanted) > aim * error_unit(start + span * places, wanted)
        ).any():
            return None
        coefficients = np.zeros(DEGREE + 1, np.float32)
        coefficients[0], coefficients[1 : degree + 1] = first * (abs(first) > 1e-20), terms / (sign * span) ** powers
        return Piece(start if sign > 0 else -REACH, sign * start, tuple(coefficients.tolist()))
