"""Checks that any array of a user's must pass."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.errors import InputError
from minidnn.util.specs import FLOAT32_MAX


def as_numbers(name: str, values: Any) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers: {str(error)[:200]}") from None
    if array.dtype.kind not in "buif":
        raise InputError(f"{name} must hold real numbers, not {array.dtype.name} values")
    if array is not values and hasattr(values, "filled") and np.ma.is_masked(values):
        raise InputError(f"{name} has masked values; fill or drop them")
    return array


def finite_range(name: str, piece: NDArray[Any], first_row: int = 0) -> tuple[float, float]:
    """The least and greatest value, which float32 must be able to hold."""
    low, high = float(piece.min()), float(piece.max())
    if not -FLOAT32_MAX <= low <= high <= FLOAT32_MAX:
        where = np.argwhere(~(np.abs(piece.astype(np.float64)) <= FLOAT32_MAX))[0]
        index = ", ".join(map(str, [first_row + where[0], *where[1:]]))
        raise InputError(f"{name}[{index}] is {piece[tuple(where)]}; every value must be a finite float32")
    return low, high
