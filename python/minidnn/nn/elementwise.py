"""An activation of the user's own, which needs no compiler: kernels read it from a table of polynomials."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from minidnn.nn import piecewise
from minidnn.nn.activations import Activation
from minidnn.nn.layer import Example
from minidnn.nn.piecewise import DEGREE
from minidnn.plan.node import TABLE_PIECES, Function, OnnxOp
from minidnn.util.specs import FLOAT32_MAX, SpecError, list_of, number, refuse, text

TOLERANCE = 1e-4


def _pieces(name: str, value: Any) -> tuple[tuple[float, ...], ...]:
    if callable(value):
        value = [(piece.edge, piece.origin, *piece.coefficients) for piece in piecewise.fit(value)]
    if not isinstance(value, list | tuple) or not 0 < len(value) <= TABLE_PIECES:
        raise refuse(name, "a function of a NumPy array", value)
    rows: tuple[tuple[float, ...], ...] = list_of(list_of(number(-FLOAT32_MAX)))(name, value)
    if any(len(row) != DEGREE + 3 for row in rows) or (np.diff([row[0] for row in rows[1:]]) < 0).any():
        raise refuse(name, f"rows of a rising edge, an origin and {DEGREE + 1} coefficients", value)
    return rows


@dataclass(frozen=True, repr=False)
class Elementwise(Activation, kind="elementwise"):
    """Elementwise(f) is within 1e-4 of a function of a NumPy array, or is refused. It keeps the fit, and not f."""

    pieces: Annotated[Any, _pieces]
    name: Annotated[str, text] = ""

    def __post_init__(self) -> None:
        given = self.pieces
        super().__post_init__()
        if callable(given):
            object.__setattr__(self, "name", self.name or getattr(given, "__name__", "").replace("<lambda>", ""))
            self._verify(given)

    def __reduce__(self) -> Any:
        return type(self), (self.pieces, self.name)

    def __repr__(self) -> str:
        return f"Elementwise({self.name or 'f'})"

    @functools.cached_property
    def function(self) -> Function:
        function = Function("table", 0.0, False, False, self.export, self._table.tobytes())
        x = np.sinh(np.linspace(-12, 12, 2**14))
        values = function(x)[0].astype(np.float64)
        dips = (np.maximum.accumulate(values) - values) / piecewise.error_unit(x, values)
        return function._replace(monotonic=bool(dips.max() <= TOLERANCE / 2))  # The fit itself may ripple that much.

    @functools.cached_property
    def _table(self) -> NDArray[np.float32]:
        table = np.zeros((DEGREE + 3, TABLE_PIECES), np.float32)
        table[0] = np.inf  # No value reaches a spare piece.
        table[:, : len(self.pieces)] = np.transpose(self.pieces)
        return table

    def export(self, op: OnnxOp, x: str) -> str:
        edges, origins, *coefficients = self._table
        piece: Any = 0
        for step in (16, 8, 4, 2, 1):
            higher = op("Add", piece, step)
            piece = op("Where", op("Greater", x, op("Gather", edges, higher)), higher, piece)
        offset, y = op("Sub", x, op("Gather", origins, piece)), op("Gather", coefficients[-1], piece)
        for row in coefficients[-2::-1]:
            y = op("Add", op("Mul", y, offset), op("Gather", row, piece))
        return y

    @classmethod
    def examples(cls) -> Sequence[Example]:
        """Made up, since a fit takes a tenth of a second: a different polynomial every quarter."""
        rows = [(edge, edge, *np.cos(edge * np.arange(1, DEGREE + 2)) / 4) for edge in np.arange(-4, 4, 0.25)]
        return [Example([cls(rows)], (7, 6, 21))]

    def _verify(self, given: Any) -> None:
        """As the kernels compute it, at other points than it was fitted on."""
        low, high = (np.arcsinh(piecewise.reach(given, sign)) for sign in (-1, 1))
        x = np.sinh(np.random.default_rng(0).uniform(-low, high, 2**17)).astype(np.float32)
        wanted = piecewise.call(given, x.astype(np.float64))
        errors = np.abs(self.function(x)[0] - wanted) / piecewise.error_unit(x, wanted)
        if not errors.max() <= TOLERANCE:
            worst = errors.argmax()
            raise SpecError(
                f"the function cannot be followed to within {TOLERANCE:g} at {x[worst]:.6g}; "
                "it must be smooth but for a few kinks, and treat each value by itself"
            )
