"""CSV tables: labels, with the name of an image file or with a row of pixels or features."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data import columns
from minidnn.data.locating import Locator, is_image_name
from minidnn.data.parts import Arrays, Part, Source, Stored, Task, listed, split_named, warn
from minidnn.data.sheet import Sheet, looks_numeric, numbers
from minidnn.errors import InputError

_FILE_WORDS = "file|filename|fname|path|filepath|image|img|photo|picture"
_FILE_NAME = re.compile(f"({_FILE_WORDS})s?( ?(name|id|path|file|filename))*")
_PIECE_CELLS = 1 << 18


@dataclass(frozen=True)
class _Layout:
    """The names of the columns, by what they are for."""

    file: str | None
    split: str | None
    labels: list[str]
    features: list[str]


@dataclass
class _Rows:
    """One split's rows of one table."""

    sheet: Sheet
    numbers: list[int] = field(default_factory=list)
    labels: list[list[str]] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    features: Arrays | None = None

    def where(self, row: int) -> str:
        return f"{self.sheet.path}, row {self.numbers[row]}"

    def only(self, rows: Sequence[int]) -> "_Rows":
        def pick(values: list[Any]) -> list[Any]:
            return [values[row] for row in rows] if values else []

        features = self.features and replace(self.features, read=partial(_rows_of, self.features, rows))
        return _Rows(self.sheet, pick(self.numbers), pick(self.labels), pick(self.files), features)


def read_tables(tables: Mapping[str, tuple[Path, Locator]], source: Source, task: Task | None) -> Stored:
    """The splits in these tables, each given with where its images are. A lone table can hold several splits."""
    splits: dict[str, _Rows] = {}
    missing: list[str] = []
    layout = None
    for name, (path, locator) in sorted(tables.items(), key=lambda item: item[0] != "train"):
        sheet = Sheet(path)
        layout = layout or _layout(sheet, locator, source)
        if name == "test" and not set(layout.labels) <= set(sheet.names):
            warn(f"{path} is left out: it has no labels")
            continue
        for split, rows in _read(sheet, layout if len(tables) == 1 else replace(layout, split=None), name).items():
            if split == "test" and not any(map(any, rows.labels)):
                warn(f"{path}: the test rows are left out: they have no labels")
            elif layout.file is None:
                splits[split] = rows
            else:
                # A lone table is for the split that it is named after, or for those of its images' folders.
                stated = split if len(tables) > 1 or layout.split else split_named(path.stem)[0] or ""
                located = _located(rows, locator, stated, missing)
                splits |= ({} if stated else _by_folder(located, locator)) or {split: located}
    assert layout is not None
    return Stored(_parts(splits, layout, source, task), missing=tuple(missing), features=tuple(layout.features))


def _layout(sheet: Sheet, locator: Locator, source: Source) -> _Layout:
    path, cells = sheet.path, {name: [row[i].strip() for row in sheet.sample] for i, name in enumerate(sheet.names)}
    if len(cells) < len(sheet.names) and (twice := [n for n in cells if n and sheet.names.count(n) > 1]):
        raise InputError(f"{path}: two columns are named {twice[0]!r}; rename one")
    ignored = columns.chosen(source.ignore_columns, "ignore_columns", sheet.names, path)
    labels = columns.chosen(source.label_columns, "label_columns", sheet.names, path)
    features = columns.chosen(source.feature_columns, "feature_columns", sheet.names, path)
    taken = {"", *ignored, *features}
    cells = {name: each for name, each in cells.items() if name not in taken}
    free = {name: each for name, each in cells.items() if name not in labels}
    given = columns.chosen(source.file_column, "file_column", sheet.names, path)
    file = next(iter(given), None) if given or features else _file_column(free, locator, path)
    split = next((name for name, each in free.items() if name != file and columns.splits_in(name, each)), None)
    rest = {name: each for name, each in cells.items() if name not in (file, split)}
    labels = columns.label_columns(rest, source, bool(file or features), path)
    if file or features:
        return _Layout(file, split, labels, [] if file else features)
    others = [name for name in rest if name not in labels and not columns.is_remark(name)]
    features = [name for name in others if not columns.is_identifier(name)]
    if not features:
        raise InputError(
            f"{path}: there are no features, and no column names images in {locator.root} or below it; "
            "say where they are with data.image_folder"
        )
    if identifiers := [name for name in others if columns.is_identifier(name)]:
        warn(f"{path}: not used as a feature, since it is named like an identifier: {listed(identifiers)}")
    return _Layout(None, split, labels, features)


def _file_column(cells: columns.Columns, locator: Locator, path: Path) -> str | None:
    def named(name: str) -> bool:
        return bool(_FILE_NAME.fullmatch(columns.key_of(name)))

    def could_be(name: str) -> bool:
        values = cells[name]
        is_text = not all(map(looks_numeric, values))
        distinct = 2 * len(set(values)) > len(values)
        return named(name) or (distinct and (is_text or columns.is_identifier(name) or len(cells) == 2))

    found = [name for name, values in cells.items() if 2 * sum(map(is_image_name, values)) > len(values)]
    if len(found) != 1 and len(cells) < 1000:
        located = [name for name in found or filter(could_be, cells) if locator.share_found(cells[name]) > 0.5]
        found = located or found or [name for name in cells if named(name) and not looks_numeric(cells[name][0])]
    # Where images are numbered, a column of ages finds some too.
    for sign in (named, columns.is_identifier, lambda name: not all(map(looks_numeric, cells[name]))):
        found = list(filter(sign, found)) or found
    if len(found) > 1:
        raise InputError(f"{path}: which of {listed(found)} names the images? Say so with data.file_column")
    return found[0] if found else None


def _read(sheet: Sheet, layout: _Layout, name: str) -> dict[str, _Rows]:
    places = {column: place for place, column in enumerate(sheet.names)}
    needed = [*filter(None, [layout.file]), *layout.labels, *layout.features]
    if absent := [column for column in needed if column not in places]:
        raise InputError(f"{sheet.path}: it lacks the training table's column {listed(absent, 5)}")
    rows, split_cells = _Rows(sheet), []
    for number, cells in sheet.rows():
        rows.numbers.append(number)
        rows.labels.append([" ".join(cells[places[column]].split()) for column in layout.labels])
        if layout.file:
            rows.files.append(cells[places[layout.file]])
        if layout.split:
            split_cells.append(cells[places[layout.split]])
    if layout.features:
        read = partial(_features, sheet, [places[column] for column in layout.features])
        rows.features = Arrays((sheet.path,), read)
    if not layout.split:
        return {name: rows}
    splits = columns.splits_in(layout.split, split_cells) or [""]
    if "" in splits:
        row = splits.index("")
        raise InputError(f"{rows.where(row)}: {listed([split_cells[row]])} is not train, val or test")
    return _grouped(rows, splits)


def _grouped(rows: _Rows, splits: Sequence[str]) -> dict[str, _Rows]:
    return {name: rows.only([i for i, each in enumerate(splits) if each == name]) for name in dict.fromkeys(splits)}


def _located(rows: _Rows, locator: Locator, split: str, missing: list[str]) -> _Rows:
    paths = locator.locate(rows.files, split, rows.where)
    if not any(paths):
        raise InputError(
            f"{rows.where(0)}: neither {listed([rows.files[0].strip()])} nor any other image of the table is in "
            f"{locator.root} or below it; unpack them there, or say where they are with data.image_folder"
        )
    for row, path in enumerate(paths):
        if path is None:
            missing.append(f"{rows.where(row)}: there is no image {listed([rows.files[row].strip()])}")
    return replace(rows, files=[path or "" for path in paths]).only([i for i, path in enumerate(paths) if path])


def _by_folder(rows: _Rows, locator: Locator) -> dict[str, _Rows]:
    """The rows by the split folders that their images are in, if all are in one."""
    samples = {path.rpartition("/")[0]: path for path in rows.files}
    splits = {folder: locator.folder_split(path) or "" for folder, path in samples.items()}
    if "" in splits.values() or "train" not in splits.values():
        return {}
    return _grouped(rows, [splits[path.rpartition("/")[0]] for path in rows.files])


def _parts(splits: Mapping[str, _Rows], layout: _Layout, source: Source, task: Task | None) -> dict[str, Part]:
    """The labels of all the splits are read together, so that they mean the same in each."""
    owners = [(rows, row) for rows in splits.values() for row in range(len(rows.numbers))]
    cells = {name: [rows.labels[row][i] for rows, row in owners] for i, name in enumerate(layout.labels)}
    if task is None and len(cells) == 1 and any(map(_has_a_row_a_label, splits.values())):
        task = "labels"
    sheets = {rows.sheet for rows in splits.values()}
    marks = "".join(mark for mark in ".," if any(mark in sheet.decimal_marks for sheet in sheets))
    task, labels = columns.interpret(cells, source, task, lambda place: _Rows.where(*owners[place]), marks)
    names = dict(enumerate(layout.labels)) if labels.ndim == 2 else None
    parts, start = {}, 0
    for name, rows in splits.items():
        own, samples = labels[start : start + len(rows.numbers)], rows.features or tuple(rows.files)
        start += len(own)
        if task == "labels" and own.ndim == 1 and isinstance(samples, tuple):
            samples, own = _merged(samples, own)
        origin = f"{rows.sheet.path}[{name}]" if len(sheets) < len(splits) else str(rows.sheet.path)
        parts[name] = Part(origin, own, samples, names, task)
    return parts


def _has_a_row_a_label(rows: _Rows) -> bool:
    """Whether too many images have two labels, in rows of their own, for that to be a slip."""
    pairs = {(path, labels[0]) for path, labels in zip(rows.files, rows.labels, strict=False)}
    images = len(set(rows.files))
    return len(pairs) - images > max(2, images / 10) and not all(looks_numeric(label) for _, label in pairs)


def _merged(paths: tuple[str, ...], labels: NDArray[Any]) -> tuple[tuple[str, ...], NDArray[Any]]:
    merged: dict[str, list[str]] = {}
    for path, names in zip(paths, labels, strict=True):
        merged.setdefault(path, []).extend(names)
    return tuple(merged), np.fromiter(map(tuple, merged.values()), object, len(merged))


def _rows_of(arrays: Arrays, rows: Sequence[int]) -> NDArray[Any]:
    return np.asarray(arrays.read()[list(rows)])


def _features(sheet: Sheet, places: list[int]) -> NDArray[Any]:
    """Read in pieces, each kept as bytes if it can be, so that a table of pixels takes a byte a cell."""
    pieces = []
    for piece in _pieces(sheet.rows(), max(1000, _PIECE_CELLS // len(sheet.names))):
        values = _values(sheet, piece, places)
        small = np.clip(values, 0, 255).astype(np.uint8)
        pieces.append(small if (small == values).all() else values)
    return np.concatenate(pieces)


def _pieces(rows: Iterator[tuple[int, list[str]]], size: int) -> Iterator[list[tuple[int, list[str]]]]:
    return iter(lambda: list(islice(rows, size)), [])


def _values(sheet: Sheet, rows: list[tuple[int, list[str]]], places: list[int]) -> NDArray[np.float64]:
    lines = ["\x1f".join(cells) for _, cells in rows]
    if sheet.decimal_marks == "." or not any("." in line for line in lines):
        with suppress(ValueError):  # Plain numbers are parsed several times faster this way.
            values = np.loadtxt(lines, np.float64, comments=None, delimiter="\x1f", usecols=places, ndmin=2)
            if len(values) == len(rows) and np.isfinite(values).all():
                return values

    def column(place: int) -> NDArray[np.float64]:
        return numbers(
            [cells[place] for _, cells in rows],
            sheet.decimal_marks,
            lambda row: f"{sheet.path}, row {rows[row][0]}, column {sheet.names[place]!r}",
            "; mend it, or leave the column out with data.ignore_columns",
        )

    return np.stack([column(place) for place in places], axis=1)
