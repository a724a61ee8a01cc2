"""What every reader takes and returns: each split's labels at once, and the means to get its samples later."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

from minidnn import parallel
from minidnn.util.files import StrPath
from minidnn.util.text import printable

Shape = tuple[int, ...]
Task = Literal["classes", "labels", "numbers"]  # What a sample has: one class, any number of them, or numbers.

# The words that folders, files and array names use for each split.
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}
# Words that go with a split's name, and say nothing more.
_FILLER = "set|data|dataset|images?|imgs?|photos?|pictures?|pics?|files?|folder|dir|split|labels?"
_GLUED = re.compile(f"({'|'.join(SPLIT_WORDS)})?((?:{_FILLER})*)({'|'.join(SPLIT_WORDS)})?")


@dataclass(frozen=True)
class Source:
    """A data set's name or path, with how to read it. Columns that are not named here are found.

    file_column      a table's column of images
    label_columns    its column or columns to predict
    ignore_columns   those that are neither labels nor features
    label_separator  what stands between several labels in one cell
    image_folder     where a table's images are, if not beside it or below it
    skip_bad         go on without the image files that are missing or cannot be read
    feature_columns  a table's features, in the order that the network takes them
    """

    path: StrPath
    file_column: str | None = None
    label_columns: str | Sequence[str] | None = None
    ignore_columns: str | Sequence[str] | None = None
    label_separator: str | None = None
    image_folder: StrPath | None = None
    skip_bad: bool = False
    feature_columns: str | Sequence[str] | None = None


@dataclass(frozen=True)
class Arrays:
    """Samples that are stored together in `files`."""

    files: tuple[Path, ...]
    read: Callable[[], NDArray[Any]]
    transposed: bool = False  # Pictures stored column by column.


@dataclass(frozen=True)
class Part:
    """One split as it is stored."""

    origin: str  # Where its labels come from, for messages.
    labels: NDArray[Any]  # As given: numbers, text, or a tuple of names for each sample.
    samples: Arrays | tuple[str, ...]  # The latter are image files.
    names: Mapping[int, str] | None = None  # What numeric labels, or the columns of rows of them, stand for.
    task: Task = "classes"  # What the labels are, unless the user says otherwise.
    official: bool = False  # Part of a named set, whose published figures count every sample.


@dataclass(frozen=True)
class Stored:
    """A data set as it is stored."""

    parts: dict[str, Part]
    passed_over: int = 0  # Files that are not used.
    missing: tuple[str, ...] = ()  # A line for each file that is named and is not there.
    features: tuple[str, ...] = ()  # Their names, where a table has them.


def warn(message: str, *lines: str) -> None:
    if parallel.world().is_root:
        logging.getLogger("minidnn.data").warning("\n  ".join(map(printable, (message, *lines))))


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts 2 before 10, and ignores letter case except to break a tie."""
    pieces = re.split(r"([0-9]{1,100})", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def words_of(name: str) -> list[str]:
    """The words of `training_set`, `trainingSet` or `Training Set 2`, in lower case."""
    return re.findall(r"t10k|[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_named(name: str) -> tuple[str | None, list[str]]:
    """The one split that a name mentions, and its words that say something else."""
    splits, others = set(), []
    for word in words_of(name):
        if match := _GLUED.fullmatch(word):
            splits |= {SPLIT_WORDS[found] for found in (match[1], match[3]) if found}
        else:
            others.append(word)
    return splits.pop() if len(splits) == 1 else None, others


def listed(names: Sequence[str], most: int = 20) -> str:
    shown = (repr(name if len(name) <= 60 else f"{name[:57]}...") for name in names[:most])
    return ", ".join(shown) + (f" and {len(names) - most:,} more" if len(names) > most else "")
