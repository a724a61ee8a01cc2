"""Users' names and paths, written so that a terminal, a plot or a spreadsheet shows them as text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# Control codes, line separators, changes of writing direction, and the bytes of a file name that is not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """The text on one line, with whatever would steer a terminal written as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def aligned(rows: Iterable[Sequence[object]], left: int = 1) -> list[str]:
    """A table's lines, all of one width. The first `left` columns are text and the rest are figures."""
    from rich.cells import cell_len

    columns = []
    for place, column in enumerate(zip(*rows, strict=True)):
        cells = [printable(cell) for cell in column]
        width = max(map(cell_len, cells))
        gaps = ((cell, " " * (width - cell_len(cell))) for cell in cells)
        columns.append([cell + gap if place < left else gap + cell for cell, gap in gaps])
    return ["  ".join(line) for line in zip(*columns, strict=True)]


def to_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """A table in UTF-8. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows([_cell(value) for value in row] for row in rows)
    return table.getvalue().encode()


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
