"""What every reader returns: each split's labels at once, and the means to get its samples later."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from minidnn import parallel
from minidnn.util.text import printable

Shape = tuple[int, ...]

# The words that folders, files and array names use for each split.
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}


def warn(message: str) -> None:
    if parallel.world().is_root:
        logging.getLogger("minidnn.data").warning(printable(message))


@dataclass(frozen=True)
class Arrays:
    """Samples that are stored together in `files`."""

    files: tuple[Path, ...]
    read: Callable[[], NDArray[Any]]


@dataclass(frozen=True)
class Part:
    """One split as it is stored."""

    origin: str  # Where its labels come from, for messages.
    labels: NDArray[Any]  # As given: numbers or text.
    samples: Arrays | tuple[str, ...]  # The latter are image files.
    names: Mapping[int, str] | None = None  # What numeric labels stand for.


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts 2 before 10, and ignores letter case except to break a tie."""
    pieces = re.split(r"([0-9]{1,100})", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name
