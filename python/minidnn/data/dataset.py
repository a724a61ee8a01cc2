"""What a loader returns."""

import math
import mmap
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike, NDArray

from minidnn.data.hashing import sample_hashes
from minidnn.data.parts import Task
from minidnn.nn.preprocessing import ImageFit

_CHECKSUM_BYTES = 1 << 20
_RESIDENT_BYTES = 128 << 20  # A larger map is not kept in the process's memory.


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
            taken = self._base[self._rows[first]][(slice(None), *rest)]
        else:
            taken = self._base[(self._rows[first], *rest)]
        _release(self._base)
        return np.asarray(taken)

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
    """Samples `x`, with class indices, rows of 0 and 1, or targets `y`, and the file of each where they have one."""

    name: str
    x: NDArray[Any] | Rows
    y: NDArray[Any]
    paths: tuple[str, ...] | None = None
    # Two hashes a sample, where loading has found them: of its fitted pixels, and of the file or array that it came
    # from. The first knows a picture in another format, and the second at another size or by another decoder.
    identities: NDArray[np.uint64] | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        return f"Split({self.name}: {len(self):,} of {'x'.join(map(str, self.x.shape[1:]))} {self.x.dtype})"

    @property
    def hashes(self) -> NDArray[np.uint64]:
        """A hash of each sample's values."""
        return self._identities[:, 0]

    def seen_by(self, trained_on: ArrayLike) -> NDArray[np.bool_]:
        """Which samples are among those that a model stores as `trained_on`."""
        return np.asarray(np.isin(self._identities, np.asarray(trained_on, np.uint64)).any(axis=1))

    def name_of(self, row: int | np.integer[Any]) -> str:
        return self.paths[row] if self.paths else f"{self.name} sample {row}"

    def subset(self, name: str, rows: NDArray[np.intp]) -> "Split":
        """The given rows. Memory-mapped samples stay on the disk."""
        x = Rows(self.x, rows) if isinstance(self.x, np.memmap | Rows) else self.x[rows]
        paths = self.paths and tuple(self.paths[row] for row in rows)
        return Split(name, x, self.y[rows], paths, None if self.identities is None else self.identities[rows])

    def without(self, dropped: NDArray[np.bool_]) -> "Split | None":
        """The other samples, if there are any."""
        if dropped.all():
            return None
        return self.subset(self.name, np.flatnonzero(~dropped)) if dropped.any() else self

    @cached_property
    def _identities(self) -> NDArray[np.uint64]:
        return sample_hashes(self.x)[:, None] if self.identities is None else self.identities


@dataclass(frozen=True, eq=False)
class Dataset:
    """The splits of a data set.

    classes      what each label means; numbers to predict have none, and `targets` names them
    several      whether a sample can have any number of the classes
    features     the names of a table's features
    image_fit    how its pictures were fitted, with the depth of their files
    passed_over  how many files in its folder were not used
    skipped      a line for each bad file that was left out
    inherited    what an earlier model was trained on
    """

    train: Split
    validation: Split | None = None
    test: Split | None = None
    classes: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    several: bool = False
    features: tuple[str, ...] = ()
    image_fit: ImageFit = field(default_factory=lambda: ImageFit(depth=8))
    passed_over: int = 0
    skipped: tuple[str, ...] = ()
    inherited: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64), repr=False)

    @property
    def task(self) -> Task:
        if not self.classes:
            return "numbers"
        return "labels" if self.several else "classes"

    @property
    def outputs(self) -> tuple[str, ...]:
        """A name for each output of a network that learns this."""
        return self.classes or self.targets or tuple(map(str, range(math.prod(self.train.y.shape[1:]))))

    @cached_property
    def trained_on(self) -> NDArray[np.uint64]:
        """What a model that learns from this stores, so that its training samples are never held out."""
        return np.union1d(self.train._identities, self.inherited)

    @cached_property
    def held_out(self) -> NDArray[np.uint64]:
        """What a run stores, to get the same validation split from data that has changed."""
        return np.unique(self.validation._identities) if self.validation else np.zeros(0, np.uint64)

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of each split's samples and labels, and of the class names. Paths and file times don't enter."""
        names = zlib.crc32(ascii(self.classes).encode())
        return "-".join(f"{_checksum(split, names):08x}" for split in (self.train, self.validation, self.test))


def sparing(x: NDArray[Any]) -> NDArray[Any] | Rows:
    """`x`, or Rows of it if it is a map that would stay in memory, and fill it, as it is read."""
    return Rows(x, np.arange(len(x))) if _is_large_map(x) else x


def _is_large_map(array: object) -> bool:
    return isinstance(array, np.memmap) and array.mode == "r" and array.nbytes > _RESIDENT_BYTES


def _checksum(split: Split | None, value: int) -> int:
    if split is None:
        return 0
    for array in (split.x, split.y):
        value = zlib.crc32(str(array.shape).encode(), value)
        step = math.ceil(_CHECKSUM_BYTES * len(array) / array.nbytes)
        for start in range(0, len(array), step):
            value = zlib.crc32(np.ascontiguousarray(array[start : start + step]).data, value)
    return value


def _release(array: object) -> None:
    """Unmaps the pages of a large file that have been read. They stay in the system's cache, and map again at need."""
    if _is_large_map(array):
        owner: Any = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        owner.madvise(mmap.MADV_DONTNEED)
