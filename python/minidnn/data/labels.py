"""From labels as they are stored to class indices, rows of 0 and 1, or numbers to predict."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data.parts import Part, Task, listed, natural_key
from minidnn.errors import InputError


def outputs_of(part: Part, task: Task) -> tuple[str, ...]:
    """The name of each output. Numbered classes come in the order of their numbers, others in natural order."""
    if task == "numbers":
        return _column_names(part, _numbers(part).shape[1])
    if task == "labels" and _in_columns(part):
        return _column_names(part, part.labels.shape[1])
    names = dict.fromkeys(_occurrences(part, task)[0])
    return tuple(sorted(names, key=natural_key) if part.labels.dtype.kind in "SUO" else names)


def encoded(part: Part, task: Task, outputs: Sequence[str] | None, owner: str) -> NDArray[Any]:
    """The labels as a network learns them. They are matched by name to `outputs`, which are `owner`'s."""
    if task == "numbers":
        values = _numbers(part)
        own = _column_names(part, values.shape[1])
        return values[:, [own.index(name) for name in outputs]] if outputs and set(outputs) == set(own) else values
    assert outputs is not None
    names, samples, which = _occurrences(part, task)
    index = {_text(name): place for place, name in enumerate(outputs)}
    if unknown := [name for name in names if name not in index]:
        raise InputError(f"{part.origin}: {owner} has no class {listed(unknown)}; its classes are {listed(outputs)}")
    places = np.array([index[name] for name in names], np.int32)[which]
    if task == "classes":
        return places
    if _in_columns(part) and (absent := [name for name in index if name not in names]):
        raise InputError(f"{part.origin}: there is no column for {listed(absent)}, which {owner} has")
    rows = np.zeros((len(part.labels), len(outputs)), np.float32)
    rows[samples, places] = 1
    return rows


def _numbers(part: Part) -> NDArray[np.float32]:
    if part.labels.dtype.kind not in "biuf":
        raise InputError(f"{part.origin}: regression needs numbers as targets, but these labels are class names")
    with np.errstate(over="ignore"):
        values = part.labels.astype(np.float32).reshape(len(part.labels), -1)
    if not (finite := np.isfinite(values).all(axis=1)).all():
        raise InputError(f"{part.origin}: the target of sample {finite.argmin()} is not a finite number")
    return values


def _in_columns(part: Part) -> bool:
    return part.labels.ndim == 2 and part.labels.dtype.kind in "biuf"


def _column_names(part: Part, count: int) -> tuple[str, ...]:
    if part.names is not None and set(part.names) == set(range(count)):
        return tuple(_text(part.names[column]) for column in range(count))
    return tuple(map(str, range(count)))


def _occurrences(part: Part, task: Task) -> tuple[list[str], NDArray[np.intp], NDArray[np.intp]]:
    """The distinct labels' names; and each time that a sample has one, which sample and which label."""
    labels, samples = part.labels, np.arange(len(part.labels))
    if task == "labels" and _in_columns(part):
        if (wrong := (labels != 0) & (labels != 1)).any():
            raise InputError(
                f"{part.origin}: sample {wrong.any(axis=1).argmax()} has the label {labels[wrong][0]}, but with "
                "several labels a sample each is 0 or 1"
            )
        samples, which = np.nonzero(labels)
        return list(_column_names(part, labels.shape[1])), samples, which
    if isinstance(labels.flat[0], tuple):
        counts = np.array([len(each) for each in labels])
        if task == "classes" and (counts != 1).any():
            row = (counts != 1).argmax()
            raise InputError(f"{part.origin}: sample {row} has {counts[row]} labels; use loss=binary_cross_entropy")
        samples, labels = samples.repeat(counts), np.array([name for each in labels for name in each], object)
    else:
        labels = _one_a_sample(part)
    values, which = np.unique(labels, return_inverse=True)
    return _names(values, part), samples, which


def _names(values: NDArray[Any], part: Part) -> list[str]:
    if values.dtype.kind in "SUO":
        return [_text(value) for value in values.tolist()]
    if not (whole := np.isfinite(values) & (values == np.floor(values))).all():
        raise InputError(
            f"{part.origin}: label {values[~whole][0]} is not a whole number; for regression, use loss=mse"
        )
    numbers = [int(value) for value in values]
    if part.names is None:
        return [str(number) for number in numbers]
    if unnamed := [number for number in numbers if number not in part.names]:
        raise InputError(f"{part.origin}: label {unnamed[0]} has no name among the {len(part.names)} class names")
    return [_text(part.names[number]) for number in numbers]


def _one_a_sample(part: Part) -> NDArray[Any]:
    labels = part.labels
    if labels.size == len(labels):
        return labels.reshape(-1)
    if _in_columns(part):
        hot: NDArray[np.intp] = labels.argmax(axis=1)
        if (labels == (hot[:, None] == np.arange(labels.shape[1]))).all():
            return hot
    raise InputError(
        f"{part.origin}: labels of shape {labels.shape} are neither one a sample nor one-hot; "
        "for regression, use loss=mse, and for several labels a sample, loss=binary_cross_entropy"
    )


def _text(name: str | bytes) -> str:
    """A name that any file can hold, with accents in one form: macOS stores "é" as two characters, Linux as one."""
    raw = name if isinstance(name, bytes) else name.encode(errors="backslashreplace")
    return unicodedata.normalize("NFC", raw.decode(errors="backslashreplace"))
