"""What each column of a table is for, and what its label cells mean."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data.parts import SPLIT_WORDS, Source, Task, listed, words_of
from minidnn.data.sheet import looks_numeric, numbers
from minidnn.errors import InputError
from minidnn.util.specs import suggest

Columns = Mapping[str, Sequence[str]]  # Each column's name, with its cells.

MOST_NUMBERED_CLASSES = 20  # More whole numbers than this, under a name that doesn't say class, may be a quantity.

_CLASS_WORDS = {"label", "class", "category", "species", "breed", "digit"}
_SEVERAL_WORDS = {"labels", "tags", "classes", "categories", "genres", "attributes", "ids"}
# The first of these that one column is named is the label.
_LABEL_NAMES = ("labels?|targets?|y", "class(es)?|categor(y|ies)|tags?|species|breed|diagnosis")
_TRUTH = dict.fromkeys(["1", "true", "yes"], 1) | dict.fromkeys(["0", "false", "no"], 0)
_NO_VALUE = re.compile(r"|n/a|nan|null|#n/a|#\w+[!?]|#div/0!", re.IGNORECASE)
_SEPARATORS = "|;, "


def key_of(name: str) -> str:
    return " ".join(words_of(name))


def is_identifier(name: str) -> bool:
    """Whether a column of this name numbers the rows, and so says nothing about them."""
    words = words_of(name)
    return not name or words in (["index"], ["idx"], ["unnamed"]) or words[-1:] == ["id"]


def is_remark(name: str) -> bool:
    return bool(re.fullmatch("(note|remark|comment)s?", key_of(name)))


def chosen(given: str | Sequence[str] | None, key: str, names: Sequence[str], origin: object) -> list[str]:
    """The columns that the user has named under `key`."""
    found, known = [], set(names)
    for name in [given] if isinstance(given, str) else map(str, given or ()):
        matches = [name] if name in known else [each for each in names if each.casefold() == name.casefold()]
        if len(matches) != 1:
            raise InputError(f"{origin}: there is no column {name!r} (data.{key}){suggest(name, names)}")
        found += matches
    return found


def splits_in(name: str, cells: Sequence[str]) -> list[str] | None:
    """The split of each row, with "" for a cell that names none, if that is what the column holds."""
    values = [cell.strip().lower() for cell in cells]
    if key_of(name) in ("is valid", "is val", "is validation"):
        return [{1: "validation", 0: "train"}.get(_TRUTH.get(value, -1), "") for value in values]
    splits = [SPLIT_WORDS.get(value, "") for value in values]
    titled = key_of(name) in ("split", "set", "subset", "dataset", "data set", "partition", "usage", "phase")
    return splits if (titled and any(splits)) or (all(splits) and len(set(splits)) > 1) else None


def label_columns(columns: Columns, source: Source, inputs_known: bool, origin: object) -> list[str]:
    """Those to predict, of the columns that are not for something else."""
    if source.label_columns:
        return chosen(source.label_columns, "label_columns", list(columns), origin)
    candidates = list(columns)
    for pattern in _LABEL_NAMES:
        named = [name for name in columns if re.fullmatch(f"({pattern})( id| name)?", key_of(name))]
        # Beside `label` stands its `label_name`; but label_1 and label_2 are two labels.
        if len(plain := [name for name in named if " " not in key_of(name)] or named) == 1:
            return plain
        if named:
            candidates = named
            break
    if inputs_known:
        candidates = [name for name in candidates if not is_remark(name)] or candidates
        candidates = [name for name in candidates if not is_identifier(name)] or candidates
        if len(candidates) == 1 or (candidates and all(_mostly_truths(columns[name]) for name in candidates)):
            return candidates
    elif len(candidates) > 64 and len(odd := _unlike_the_pixels(columns)) == 1:
        return odd
    if not candidates:
        raise InputError(f"{origin}: there is no column of labels")
    raise InputError(
        f"{origin}: which of {listed(candidates, 12)} is to be predicted? Name one or more with data.label_columns"
    )


def interpret(
    columns: Columns, source: Source, task: Task | None, where: Callable[[int], str], marks: str = "."
) -> tuple[Task, NDArray[Any]]:
    """The task, and the labels in a form that a Part holds. `where` names a row; see `numbers` for `marks`."""

    def values(name: str) -> NDArray[np.float64]:
        return numbers(columns[name], marks, lambda row: f"{where(row)}, column {name!r}")

    truths = [_truths(cells) for cells in columns.values()]
    if len(columns) > 1 and task != "numbers":
        known = [each for each in truths if each is not None]
        if len(known) == len(columns):
            table = np.stack(known, axis=1)
            if task == "classes" and (odd := table.sum(axis=1) != 1).any():
                raise InputError(f"{where(int(odd.argmax()))}: not just one label is 1; use loss=binary_cross_entropy")
            return task or ("classes" if (table.sum(axis=1) == 1).all() else "labels"), table
        if task or all(map(_mostly_truths, columns.values())):
            name = next(name for name, each in zip(columns, truths, strict=True) if each is None)
            row = next(row for row, cell in enumerate(columns[name]) if _whole(cell).lower() not in _TRUTH)
            raise InputError(f"{where(row)}, column {name!r}: {listed([columns[name][row]])} is not 0 or 1")
    if len(columns) > 1 or task == "numbers":
        return "numbers", np.stack([values(name) for name in columns], axis=1)

    ((name, cells),) = columns.items()
    if task == "labels" and truths[0] is not None:
        return task, truths[0][:, None]
    separator = source.label_separator or (None if task == "classes" else _separator(name, cells, task == "labels"))
    if separator or task == "labels":
        sets = np.empty(len(cells), object)
        for row, cell in enumerate(cells):
            sets[row] = tuple(_tokens(cell, separator or "\0"))
        return task or "labels", sets
    if task is None and _are_quantities(name, cells, where):
        return "numbers", values(name)[:, None]
    if absent := [cell for cell in dict.fromkeys(cells) if _NO_VALUE.fullmatch(cell)]:
        found = f"{absent[0]!r} is no label" if absent[0] else "the cell is empty"
        raise InputError(f"{where(cells.index(absent[0]))}, column {name!r}: {found}; fill it in or delete the row")
    return "classes", np.array([_whole(cell) for cell in cells], object)


def _whole(cell: str) -> str:
    """3 for 3.0, as programs write whole numbers once a column has had a gap."""
    match = re.fullmatch(r"(-?\d+)([.,]0{1,2}|([.,]0+)?[eE]\+00?)", cell)
    return match[1] if match else cell


def _mostly_truths(cells: Sequence[str]) -> bool:
    """A few other cells are slips, which are better named by their row than taken for another kind of column."""
    return sum(_whole(cell).lower() in _TRUTH for cell in cells) > 0.75 * len(cells)


def _truths(cells: Sequence[str]) -> NDArray[np.uint8] | None:
    meanings = {cell: _TRUTH.get(_whole(cell.strip()).lower()) for cell in set(cells)}
    return None if None in meanings.values() else np.array([meanings[cell] for cell in cells], np.uint8)


def _unlike_the_pixels(columns: Columns) -> list[str]:
    """The columns that are not of a numbered series. Without a header, an end that varies, as a corner seldom does."""
    stems = {name: re.sub(r"\d+", "", name) for name in columns}
    series = max(set(stems.values()), key=list(stems.values()).count)
    odd = [name for name, stem in stems.items() if stem != series and not is_identifier(name)]
    first, *_, last = columns
    return odd or [name for name in (first, last) if len(set(columns[name])) > 1]


def _tokens(cell: str, separator: str) -> list[str]:
    if cell[:1] + cell[-1:] == "[]":  # A list, as Python or JSON writes it.
        return [token for piece in cell[1:-1].split(",") if (token := piece.strip(" '\""))]
    return [token for piece in cell.split(separator) if (token := piece.strip())]


def _separator(name: str, cells: Sequence[str], certain: bool) -> str | None:
    """What parts the labels in a cell, if these cells have several."""
    distinct = set(cells)
    if all(cell[:1] + cell[-1:] == "[]" for cell in distinct):
        return ","
    separator = next((each for each in _SEPARATORS if any(each in cell for cell in distinct)), None)
    if separator is None or certain:
        return separator
    plural = bool(_SEVERAL_WORDS.intersection(words_of(name)))
    if separator == "," and not plural and all(looks_numeric(cell) for cell in distinct if cell):
        return None
    # "hot dog" is one class beside "dog", but not beside both "dog" and "hot".
    groups = [tokens for cell in distinct if len(tokens := _tokens(cell, separator)) > 1]
    uses = [token for tokens in groups for token in tokens]
    recurring = len(set(uses)) < len(uses) or not distinct.isdisjoint(uses)
    combined = any(distinct.issuperset(tokens) for tokens in groups)
    return separator if combined or (recurring and (plural or separator in "|;")) else None


def _are_quantities(name: str, cells: Sequence[str], where: Callable[[int], str]) -> bool:
    distinct = {_whole(cell) for cell in set(cells)}
    numeric = [cell for cell in distinct if looks_numeric(cell)]
    if 2 * len(numeric) <= len(distinct):
        if len(distinct) == len(cells) > MOST_NUMBERED_CLASSES:
            raise InputError(
                f"{where(0)}: every row has its own {name!r}, so that is no class; name the labels with "
                "data.label_columns, or insist with loss=cross_entropy"
            )
        return False
    if not all(re.fullmatch(r"[-+]?\d{1,18}", cell) for cell in numeric):
        return True
    if _CLASS_WORDS.intersection(words_of(name)) or is_identifier(name):
        return False
    values = sorted(map(int, numeric))
    in_a_run = values[-1] - values[0] < 2 * len(values)
    if len(values) <= MOST_NUMBERED_CLASSES and (in_a_run or 2 * len(values) <= len(cells)):
        return False
    if values[0] not in (0, 1) or values[-1] - values[0] >= len(values):
        return True
    raise InputError(
        f"{where(0)}: the whole numbers in {name!r}, {values[0]} to {values[-1]}, could be classes or a quantity; "
        "say which with loss=cross_entropy or loss=mse"
    )
