"""Parquet image sets as Hugging Face stores them. The images are copied into the cache, and read as files."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data import columns
from minidnn.data.archives import Unpacker, unpacked
from minidnn.data.binary import reading
from minidnn.data.parts import Part, Source, Stored, Task, listed, natural_key, split_named, warn
from minidnn.errors import InputError

_BATCH_ROWS = 64
# Images are decoded by their content. The suffix is for people, and says which files may have 16 bits.
_SUFFIXES = {
    b"\x89P": ".png",
    b"II": ".tif",
    b"MM": ".tif",
    b"P5": ".pgm",
    b"RI": ".webp",
    b"BM": ".bmp",
    b"GI": ".gif",
}
_UNLABELLED = -1


def read_parquet(files: Sequence[Path], source: Source, task: Task | None, progress: bool) -> Stored:
    try:
        import pyarrow
    except ImportError:
        raise InputError(f"{files[0]}: reading Parquet needs pyarrow: pip install 'minidnn[parquet]'") from None

    failures = (pyarrow.ArrowException, UnicodeError)
    shards = _shards(files)
    first = (shards.get("train") or next(iter(shards.values())))[0]
    with reading(first, *failures):
        image, labels, names = _layout(first, source)
    values: dict[str, list[Any]] = {name: [] for name in labels}
    owners: list[tuple[Path, int]] = []
    paths: dict[str, list[str]] = {}
    for split, group in shards.items():
        read = {}
        for file in group:
            with reading(file, *failures):
                read[file] = _open(file).read(labels).to_pydict()
        if split == "test" and len(shards) > 1 and all(map(_is_unlabelled, read.values())):
            warn(f"{group[0]}: the test split is left out: it has no labels")
            continue
        for file, cells in read.items():
            if absent := [name for name in labels if name not in cells]:
                raise InputError(f"{file}: it lacks the column {listed(absent)}")
            with reading(file, *failures):
                folder = unpacked(file, partial(_copy_images, image), progress, image)
            images = sorted(folder.iterdir(), key=lambda path: int(path.stem))
            paths.setdefault(split, []).extend(map(str, images))
            owners += [(file, row) for row in range(len(images))]
            for name in labels:
                values[name] += cells[name]
        if not paths[split]:
            raise InputError(f"{group[0]}: the {split} split has no rows")
    task, y, names = _labels(values, names, source, task, owners)
    parts, start = {}, 0
    for split, each in paths.items():
        parts[split] = Part(str(shards[split][0]), y[start : start + len(each)], tuple(each), names, task)
        start += len(each)
    return Stored(parts)


def _open(file: Path) -> Any:
    import pyarrow.parquet

    # With a buffer, a large row group is read in pieces.
    return pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def _shards(files: Sequence[Path]) -> dict[str, list[Path]]:
    """Each split's files, from names such as data/train-00000-of-00002.parquet and default/test/0000.parquet."""
    files = sorted(files, key=lambda file: natural_key(str(file)))
    splits = {file: split_named(file.stem)[0] or split_named(file.parent.name)[0] for file in files}
    if len(files) == 1 or not any(splits.values()):
        return {"train": list(files)}
    shards: dict[str, list[Path]] = {}
    for file, split in splits.items():
        if split is None:
            warn(f"{file} is left out: it is not named train, validation or test")
        elif (other := shards.setdefault(split, [file])[0]).parent != file.parent:
            raise InputError(f"{other} and {file} are the {split} split of two sets; give the folder of one")
        elif other != file:
            shards[split].append(file)
    return shards


def _layout(file: Path, source: Source) -> tuple[str, list[str], Mapping[int, str] | None]:
    """The column of images, those of labels, and the class names that Hugging Face stores for a lone one."""
    import pyarrow

    def holds_images(kind: Any) -> bool:
        if pyarrow.types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind))

    parquet = _open(file)
    schema = parquet.schema_arrow
    stored = [field.name for field in schema if holds_images(field.type)]
    ignored = columns.chosen(source.ignore_columns, "ignore_columns", schema.names, file)
    images = columns.chosen(source.file_column, "file_column", stored, file) or [n for n in stored if n not in ignored]
    if not images:
        raise InputError(f"{file}: no column holds images; for rows of features, save the table as CSV")
    if len(images) > 1:
        raise InputError(f"{file}: which of {listed(images)} holds the images? Say so with data.file_column")
    others = [name for name in schema.names if name not in stored + ignored]
    classes = {name: names for name in others if (names := _class_names(schema.metadata, name))}
    if classes and not source.label_columns:
        others = list(classes)
    sample: dict[str, list[Any]] = next((batch.to_pydict() for batch in parquet.iter_batches(200, columns=others)), {})
    cells = {name: [_text(value) for value in sample.get(name, [])] for name in others}
    labels = columns.label_columns(cells, source, True, file)
    return images[0], labels, classes.get(labels[0]) if len(labels) == 1 else None


def _class_names(metadata: Mapping[bytes, bytes] | None, column: str) -> dict[int, str] | None:
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        feature = json.loads((metadata or {})[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # A list of labels.
        return dict(enumerate(map(str, feature["names"])))
    return None


def _copy_images(column: str, unpacker: Unpacker) -> None:
    parquet, row = _open(unpacker.archive), 0
    for batch in parquet.iter_batches(_BATCH_ROWS, columns=[column], use_threads=False):
        for cell in batch.column(0).to_pylist():
            content = (cell["bytes"] if isinstance(cell, dict) else cell) or b""  # An empty file is listed as bad.
            unpacker.reserve(len(content))
            unpacker.write(f"{row}{_SUFFIXES.get(content[:2], '.jpg')}", BytesIO(content))
            row += 1
        unpacker.show(row, parquet.metadata.num_rows)


def _is_unlabelled(cells: Mapping[str, list[Any]]) -> bool:
    return all(value in (None, _UNLABELLED) for values in cells.values() for value in values)


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()


def _labels(
    values: Mapping[str, list[Any]],
    names: Mapping[int, str] | None,
    source: Source,
    task: Task | None,
    owners: Sequence[tuple[Path, int]],
) -> tuple[Task, NDArray[Any], Mapping[int, str] | None]:
    def where(place: int) -> str:
        return f"{owners[place][0]}, row {owners[place][1]}"

    def name_of(value: Any, place: int) -> str:
        if names is not None and value not in names:
            raise InputError(f"{where(place)}: its label, {value}, is none of the {len(names):,} classes")
        return _text(value) if names is None else names[value]

    cells = next(iter(values.values()))
    lists = [cell for cell in cells if isinstance(cell, list)] if len(values) == 1 else []
    if lists and names is None and len(lists) == len(cells) and len(set(map(len, lists))) == 1:
        table = np.array(lists)
        marks = table.dtype.kind in "biuf" and bool(np.isin(table, (0, 1)).all())
        if table.ndim == 2 and (marks or table.dtype.kind == "f" or task == "numbers"):
            return task or ("labels" if marks else "numbers"), table, None
    if lists:
        sets = (tuple(name_of(value, place) for value in cell or ()) for place, cell in enumerate(cells))
        return task or "labels", np.fromiter(sets, object, len(cells)), None
    if names is not None and task != "numbers":
        for place, value in enumerate(cells):
            name_of(value, place)
        return task or "classes", np.array(cells), names
    texts = {name: [_text(value) for value in each] for name, each in values.items()}
    task, y = columns.interpret(texts, source, task, where)
    return task, y, dict(enumerate(values)) if y.ndim == 2 else None
