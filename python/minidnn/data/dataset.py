"""What a loader returns, and the validation split that is taken from training data."""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

from minidnn.errors import InputError
from minidnn.util.specs import whole

DEFAULT_VALIDATION_SHARE = 0.1
DEFAULT_VALIDATION_MOST = 5000
_CHECKSUM_BYTES = 1 << 20


class Rows(NDArrayOperatorsMixin):
    """Chosen rows of a memory-mapped array. Indexing reads some; arithmetic, `astype` and `reshape` read all."""

    def __init__(self, base: "NDArray[Any] | Rows", rows: NDArray[np.intp]) -> None:
        self._base, self._rows = base, rows
        self.shape: tuple[int, ...] = (len(rows), *base.shape[1:])
        self.ndim = len(self.shape)
        self.dtype: np.dtype[Any] = base.dtype
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> NDArray[Any]:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if first is None or first is ... or np.ndim(first) > 1:
            return np.asarray(np.asarray(self)[index])
        if isinstance(first, slice):
            return np.asarray(self._base[self._rows[first]][(slice(None), *rest)])
        return np.asarray(self._base[(self._rows[first], *rest)])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(out, Rows) for out in options.get("out", ())):
            raise ValueError("these rows are read-only; write x = x / 255, not x /= 255")
        return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, Rows) else x for x in inputs), **options)

    def astype(self, dtype: DTypeLike) -> NDArray[Any]:
        return np.asarray(self, dtype)

    def reshape(self, *shape: Any) -> NDArray[Any]:
        return np.asarray(self).reshape(*shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("scattered rows cannot be made an array without a copy")
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"Rows(shape={self.shape}, dtype={self.dtype})"


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Samples `x`, with class indices or regression targets `y`, and the file of each where they have one."""

    name: str
    x: NDArray[Any] | Rows
    y: NDArray[Any]
    paths: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        return f"Split({self.name}: {len(self):,} of {'x'.join(map(str, self.x.shape[1:]))} {self.x.dtype})"

    def subset(self, name: str, rows: NDArray[np.intp]) -> "Split":
        """The given rows. Memory-mapped samples stay on the disk."""
        x = Rows(self.x, rows) if isinstance(self.x, np.memmap | Rows) else self.x[rows]
        return Split(name, x, self.y[rows], self.paths and tuple(self.paths[row] for row in rows))


@dataclass(frozen=True, eq=False)
class Dataset:
    """The splits of a data set. Label `i` means `classes[i]`; regression data has no classes."""

    train: Split
    validation: Split | None = None
    test: Split | None = None
    classes: tuple[str, ...] = ()

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of each split's samples and labels, and of the class names. Paths and file times don't enter."""
        names = zlib.crc32(ascii(self.classes).encode())
        return "-".join(f"{_checksum(split, names):08x}" for split in (self.train, self.validation, self.test))


def _checksum(split: Split | None, value: int) -> int:
    if split is None:
        return 0
    for array in (split.x, split.y):
        value = zlib.crc32(str(array.shape).encode(), value)
        step = math.ceil(_CHECKSUM_BYTES * len(array) / array.nbytes)
        for start in range(0, len(array), step):
            value = zlib.crc32(np.ascontiguousarray(array[start : start + step]).data, value)
    return value


def validation_rows(groups: NDArray[Any], wanted: float | None, seed: int) -> NDArray[np.bool_]:
    """A mask of the samples to hold out: each group gives its share, and keeps at least one sample for training."""
    sizes = np.bincount(groups)
    count = _validation_count(wanted, len(groups), len(sizes))
    held = np.zeros(len(groups), bool)
    if count:
        shuffled = np.random.default_rng(whole(0, 2**64 - 1)("seed", seed)).permutation(len(groups))
        by_group = shuffled[np.argsort(groups[shuffled], kind="stable")]
        size = np.repeat(sizes, sizes)
        rank = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        # Sainte-Laguë apportionment: spread each group's samples evenly over 0 to 1, and take the lowest of all.
        place = np.where(rank + 1 < size, (rank + 0.5) / size, np.inf)
        held[by_group[np.argsort(place, kind="stable")[:count]]] = True
    return held


def _validation_count(wanted: float | None, samples: int, groups: int) -> int:
    most = samples - groups
    if wanted is None:
        count = min(round(samples * DEFAULT_VALIDATION_SHARE), DEFAULT_VALIDATION_MOST, most)
        # With less than a sample a class, choosing the best epoch by it would be choosing by chance.
        return count if count >= min(groups, DEFAULT_VALIDATION_MOST) else 0
    is_number = isinstance(wanted, int | float | np.integer | np.floating) and not isinstance(wanted, bool)
    if not is_number or not (0 <= wanted < 1 or (wanted >= 1 and float(wanted).is_integer())):
        raise InputError(f"validation must be a share below 1, a whole number of samples or 0, not {wanted!r}")
    count = max(1, round(samples * wanted)) if 0 < wanted < 1 else int(wanted)
    if count > most:
        raise InputError(
            f"a validation split of {count:,} leaves a class without training data; "
            f"of these {samples:,} samples at most {most:,} can be held out"
        )
    return count
