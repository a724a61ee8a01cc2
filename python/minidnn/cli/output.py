"""Lines and tables for the terminal. Nothing here is read as markup, so names and paths show as they are."""

import itertools
import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from minidnn.util.text import aligned, printable, to_csv

COLUMNS = 80  # Output fits this, or a terminal that is wider.
NARROWEST_TEXT = 20
_WHOLE_WORDS: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}  # A path stays in one piece.
_FIGURES = {
    "loss": ("loss", ".4g"),
    "accuracy": ("accuracy", ".2%"),
    "balanced_accuracy": ("balanced accuracy", ".2%"),
    "calibration_error": ("expected calibration error", ".3f"),
    "mean_absolute_error": ("mean absolute error", ".6g"),
    "r2": ("R²", ".4f"),
}


def say(line: object = "") -> None:
    print(_encodable(printable(line)))


def say_wrapped(sentence: str) -> None:
    for line in textwrap.wrap(printable(sentence), width(), subsequent_indent="  ", **_WHOLE_WORDS):
        say(line)


def say_figures(figures: Mapping[str, float | None], split: str = "") -> None:
    """A line for each of a model's figures that applies."""
    for key, (title, style) in _FIGURES.items():
        if figures.get(key) is not None:
            line = f"{split} {title}: {figures[key]:{style}}".lstrip()
            say(line[0].upper() + line[1:])


def say_csv(rows: Iterable[Iterable[object]]) -> None:
    print(_encodable(to_csv(rows).decode()), end="")


def say_json(value: Any) -> None:
    """One line of strict JSON, in which a number that is not finite is null."""
    try:
        line = json.dumps(value, allow_nan=False)
    except ValueError:
        line = json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))
    print(line)


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns are text and the rest are figures. Titles and text wrap to fit, and none is cut."""
    from rich.cells import cell_len

    table = [[_encodable(printable(cell)) for cell in row] for row in (header, *rows)]
    kept = len(header)
    while True:
        widths = _column_widths([row[:kept] for row in table], left)
        if kept <= left + 1 or sum(widths) + 2 * (kept - 1) <= width():
            break
        kept -= 1
    head, *body = (_wrapped(row[:kept], widths) for row in table)
    lines = aligned(itertools.chain(head, *body), left)
    lines.insert(len(head), ("─" if _encodable("─") == "─" else "-") * cell_len(lines[0]))
    print(*map(str.rstrip, lines), sep="\n")
    if kept < len(header):  # The figures that had no room follow in a table of their own.
        titles, *rest = (row[:left] + row[kept:] for row in table)
        say()
        say_table(titles, rest, left)


def width() -> int:
    return max(COLUMNS, shutil.get_terminal_size().columns) if sys.stdout.isatty() else COLUMNS


def _column_widths(table: list[list[str]], left: int) -> list[int]:
    """The titles of figures give way first, and then the widest text."""
    columns = list(zip(*table, strict=True))
    widths = [max(map(len, column)) for column in columns]
    room = width() - 2 * (len(columns) - 1)
    for place in range(left, len(columns)):
        if sum(widths) > room:
            title, *figures = columns[place]
            widths[place] = max(map(len, [*title.split(), *figures]))
    while sum(widths) > room and (widest := max(widths[:left])) > NARROWEST_TEXT:
        widths[widths.index(widest)] -= 1
    return widths


def _wrapped(row: list[str], widths: list[int]) -> list[tuple[str, ...]]:
    cells = zip(row, widths, strict=True)
    pieces = (textwrap.wrap(cell, most) if len(cell) > most else [cell] for cell, most in cells)
    return list(itertools.zip_longest(*pieces, fillvalue=""))


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


def scaled(value: float, unit: str) -> str:
    """With a decimal prefix, as in 137.2 MFLOP."""
    prefixes = ("", "k", "M", "G", "T")
    power = sum(value >= 1000**power for power in range(1, len(prefixes)))
    return f"{value / 1000**power:.{min(power, 1)}f} {prefixes[power]}{unit}"


def _encodable(text: str) -> str:
    """A terminal that lacks a character shows its escape."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
