"""Lines and tables for the terminal. Nothing here is read as markup, so names and paths show as they are."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from minidnn.util.text import aligned, printable


def say(line: object = "") -> None:
    print(_encodable(printable(line)))


def say_json(value: Any) -> None:
    """One line of strict JSON, in which a number that is not finite is null."""
    try:
        line = json.dumps(value, allow_nan=False)
    except ValueError:
        line = json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))
    print(line)


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns are text and the rest are figures. No cell is cut to fit the terminal."""
    from rich.cells import cell_len

    head, *lines = aligned(([_encodable(printable(cell)) for cell in row] for row in (header, *rows)), left)
    print(head, ("─" if _encodable("─") == "─" else "-") * cell_len(head), *map(str.rstrip, lines), sep="\n")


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
