"""Checks that any array of a user's must pass."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.errors import InputError
from minidnn.util.specs import FLOAT32_MAX


def as_numbers(name: str, values: Any) -> NDArray[Any]:
    try:
        array = _table(name, values) if hasattr(values, "columns") else np.asarray(values)
    except InputError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers: {str(error)[:200]}") from None
    if array.dtype.kind not in "buif":
        raise InputError(f"{name} must hold real numbers, not {array.dtype.name} values")
    if array is not values and hasattr(values, "filled") and np.ma.is_masked(values):
        raise InputError(f"{name} has masked values; fill or drop them")
    return array


def as_text(values: Any) -> NDArray[Any] | None:
    """The values as an array, if they are all text."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError):
        return None
    is_text = array.dtype.kind in "UT" or (array.dtype.kind == "O" and all(isinstance(v, str) for v in array.flat))
    return array if is_text and array.size else None


def column_names(values: Any) -> list[str] | None:
    """Those of a data frame, if they are all text."""
    names = list(getattr(values, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def _table(name: str, frame: Any) -> NDArray[Any]:
    """A data frame whose columns differ in type comes as objects."""
    array = np.asarray(frame)
    if array.dtype.kind != "O":
        return array
    numbers = np.empty(array.shape)
    for place, column in enumerate(frame.columns):
        try:
            numbers[:, place] = array[:, place]
        except (ValueError, TypeError):
            raise InputError(f"{name}: the column {column!r} has text or gaps; drop it, or make it numbers") from None
    return numbers


def finite_range(name: str, piece: NDArray[Any], first_row: int = 0) -> tuple[float, float]:
    """The least and greatest value, which float32 must be able to hold."""
    low, high = float(piece.min()), float(piece.max())
    if not -FLOAT32_MAX <= low <= high <= FLOAT32_MAX:
        where = np.argwhere(~(np.abs(piece.astype(np.float64)) <= FLOAT32_MAX))[0]
        index = ", ".join(map(str, [first_row + where[0], *where[1:]]))
        raise InputError(f"{name}[{index}] is {piece[tuple(where)]}; every value must be a finite float32")
    return low, high
