"""A CSV file as a spreadsheet saves it: its header, its rows, and the numbers in its cells."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from minidnn.data.binary import reading
from minidnn.data.decoding import SUFFIXES
from minidnn.data.parts import listed
from minidnn.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = "\t;,|"
_SAMPLE_ROWS = 200
_USUAL_NAME = re.compile(r"(.*[_ ])?(id|name|file|filename|path|image|label|class|target)", re.IGNORECASE)

_ORNAMENTS = re.compile(r"[\s'’$€£¥₹]")
_LOOKS_NUMERIC = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%?")
_POINT_NUMBER = re.compile(r"[-+]?([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?([eE][-+]?\d+)?")
_TO_POINT = str.maketrans(",.", ".,")


class Sheet:
    """`names` are the columns', or their numbers from 1 if there is no header. `sample` holds the first rows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._delimiter = max(_DELIMITERS, key=self._regularity)
        top = list(islice(self._records(self._delimiter), _SAMPLE_ROWS))
        filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in top]
        # Titles and notes above the header fill fewer cells than the table does.
        usual = Counter(filled).most_common(1)[0][0] if top else 0
        start = next((place for place, count in enumerate(filled) if count >= max(2, usual - 1)), None)
        if start is None:
            raise InputError(f"{path}: found no table of two columns or more, parted by commas, semicolons or tabs")
        self._first, header = top[start]
        below = [cells for _, cells in top[start + 1 :]]
        self._header = header if _is_header(header, below) else None
        self._first += self._header is not None
        self.names = [cell.strip() for cell in header] if self._header else [str(i + 1) for i in range(len(header))]
        self.sample = [cells for _, cells in islice(self.rows(), _SAMPLE_ROWS)]
        if not self.sample:
            raise InputError(f"{path}: there are no rows below its header")

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's number, as a spreadsheet shows it, with a cell for each column."""
        width = len(self.names)
        for number, cells in self._records(self._delimiter):
            if number < self._first or cells == self._header:  # Tables that were joined repeat their header.
                continue
            if len(cells) != width:
                if any(cell.strip() for cell in cells[width:]):
                    raise InputError(
                        f"{self.path}, row {number}: it has {len(cells)} cells, but the table has {width} columns; "
                        f"put quotes round a cell that holds {self._delimiter!r}"
                    )
                cells = (cells + [""] * width)[:width]
            yield number, cells

    @cached_property
    def decimal_marks(self) -> str:
        """What may stand before the decimals: the mark that the first rows show, or else both."""
        cells = {_bare(cell) for row in self.sample for cell in row if "," in cell or "." in cell}
        if self._delimiter != ";" and not any("," in cell for cell in cells):
            return "."
        readable = (
            tuple(mark for mark in ".," if np.isfinite(_value(cell, mark))) for cell in filter(looks_numeric, cells)
        )
        shown = {marks[0] for marks in readable if len(marks) == 1}
        return shown.pop() if len(shown) == 1 else ".,"

    def _records(self, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        number = 0
        with reading(self.path), self.path.open(encoding="utf-8-sig", newline="") as file:
            try:
                records = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict)
                for number, cells in enumerate(records, 1):
                    if any(map(str.strip, cells)):
                        yield number, cells
            except UnicodeError:
                raise InputError(f"{self.path}: its text is not in UTF-8; save it as 'CSV UTF-8'") from None
            except csv.Error as error:
                if strict:
                    raise InputError(f"{self.path}, row {number + 1}: its quotes do not pair up ({error})") from None

    def _regularity(self, delimiter: str) -> int:
        """How many of the first rows this delimiter cuts into one number of cells."""
        widths = Counter(len(cells) for _, cells in islice(self._records(delimiter, strict=False), 50))
        return max((count for width, count in widths.items() if width > 1), default=0)


def looks_numeric(cell: str) -> bool:
    return bool(_LOOKS_NUMERIC.fullmatch(_bare(cell)))


def numbers(cells: Sequence[str], marks: str, where: Callable[[int], str], advice: str = "") -> NDArray[np.float64]:
    """The cells' values. One of `marks` stands before the decimals in all of them; `where` names a cell."""
    with suppress(ValueError):
        if marks == "." and np.isfinite(values := np.array(cells, np.float64)).all():
            return values
    bare = [_bare(cell) for cell in cells]
    for place, cell in enumerate(bare):
        if not _LOOKS_NUMERIC.fullmatch(cell):
            found = f"{listed([cells[place].strip()])} is not a number" if cell else "the cell is empty"
            raise InputError(f"{where(place)}: {found}{advice}")
    readings = np.array([[_value(cell, mark) for cell in bare] for mark in marks])
    possible = readings[np.isfinite(readings).all(axis=1)]
    doubtful = possible[0] != possible[-1] if len(possible) else ~np.isfinite(readings[0])
    if doubtful.any():
        place = int(doubtful.argmax())
        raise InputError(
            f"{where(place)}: cannot tell what number {listed([cells[place].strip()])} is; save the table with commas "
            "between cells, a point before decimals, and nothing between thousands"
        )
    return np.asarray(possible[0])


def _bare(cell: str) -> str:
    return _ORNAMENTS.sub("", cell).replace("−", "-")


def _value(cell: str, mark: str) -> float:
    number = (cell if mark == "." else cell.translate(_TO_POINT)).removesuffix("%")
    if not _POINT_NUMBER.fullmatch(number):
        return np.nan
    return float(number.replace(",", "")) / (100 if cell.endswith("%") else 1)


def _is_header(row: list[str], below: list[list[str]]) -> bool:
    cells = [cell.strip() for cell in row if cell.strip()]
    if any(cell.lower().endswith(SUFFIXES) for cell in cells):
        return False
    numeric = [cell for cell in cells if looks_numeric(cell)]
    others = [each for each in below if each != row]
    if numeric:
        for name, *column in zip(row, *(each for each in others if len(each) == len(row)), strict=True):
            over_numbers = 2 * sum(map(looks_numeric, column)) > len(column)
            if _USUAL_NAME.fullmatch(name.strip()) or (over_numbers and name.strip() and not looks_numeric(name)):
                return True
        # Columns may be named after years or pixels, which ascend.
        digits = [int(cell) for cell in numeric if cell.isdecimal() and len(cell) < 10]
        return len(digits) == len(numeric) > 1 and digits == sorted(set(digits))
    return not any(name.strip() and name == cell for cells in others for name, cell in zip(row, cells, strict=False))
