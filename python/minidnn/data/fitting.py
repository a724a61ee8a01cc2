"""A split's samples, fitted to a network's input: as they are stored where that will do, else through the cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minidnn.data import cache, decoding, depth, hashing, images
from minidnn.data.arrays import MAP_FROM_BYTES, arranged, narrowed
from minidnn.data.cache import Entry, Row
from minidnn.data.parts import Arrays, Part, Shape
from minidnn.errors import InputError
from minidnn.nn.preprocessing import ImageFit
from minidnn.util.progress import progress_bar
from minidnn.util.specs import list_of, whole


class Fitter:
    """Fits the samples of `parts` to `shape`, or leaves them at their own size. Bad files are gathered in `errors`."""

    def __init__(
        self, parts: Iterable[Part], shape: Sequence[int] | None, fit: ImageFit, progress: bool, format_1: bool = False
    ) -> None:
        self.fit, self.errors = fit, list[str]()
        self._progress, self._format_1 = progress, format_1
        self._shape: Shape = () if shape is None else list_of(whole(1))("shape", shape)
        self._parts = list(parts)
        files = [path for part in self._parts if isinstance(part.samples, tuple) for path in part.samples]
        if files:
            self._shape = images.image_shape(images.common_shape(files) if shape is None else self._shape)
        self._stamps = {path: cache.file_stamp(path) for path in files}

    def find_depth(self) -> None:
        """Takes the depth that the brightest 16-bit file needs. Files of 8 bits are right at any depth."""

        def peak(path: str) -> Row:
            try:
                with decoding.opened(path, path) as image:
                    return np.array([depth.peak_of(image)], "u2"), 0
            except InputError:  # Fitting lists it.
                return np.zeros(1, "u2"), 0

        brightest = 0
        for part in self._parts:
            files = part.samples if isinstance(part.samples, tuple) else ()
            if paths := [path for path in files if path.lower().endswith(depth.DEEP_SUFFIXES)]:
                stamps = [self._stamps[path] for path in paths]
                peaks = self._cached("Checking", part, paths, stamps, (1,), np.dtype("u2"), peak)
                brightest = max(brightest, int(peaks.rows.max()))
        self.fit = replace(self.fit, depth=depth.depth_for(brightest))

    def samples(self, part: Part) -> Entry:
        if isinstance(part.samples, Arrays):
            return self._arrays(part, part.samples)

        def row(path: str) -> Row:
            return images.fit_picture(path, path, self._shape, self.fit, self._format_1), hashing.file_hash(path)

        stamps = [self._stamps[path] for path in part.samples]
        return self._cached("Preparing", part, part.samples, stamps, self._shape, np.dtype("u1"), row)

    def _arrays(self, part: Part, arrays: Arrays) -> Entry:
        stored, file = cache.stamp([cache.file_stamp(path) for path in arrays.files]), arrays.files[0]
        x = arrays.read()
        if len(x) != len(part.labels):
            raise InputError(f"{file} has {len(x):,} samples, but {part.origin} has {len(part.labels):,} labels")
        if arrays.transposed and x.ndim == 3 and not self._format_1:
            x = x.swapaxes(1, 2)
        x = arranged(narrowed(x, file), self._shape, file, check_planes=not self._format_1)
        if x.dtype == np.float64 and (self._format_1 or x.ndim == 4):
            with np.errstate(over="ignore"):  # The network refuses what is not finite, and names the sample.
                x = x.astype(np.float32)
        if x.ndim == 4:
            # Grey stays one channel: the kernel that gathers a batch repeats it.
            shape = (*self._shape[:2], 1 if x.shape[3] == 1 else self._shape[2]) if self._shape else x.shape[1:]
            # Mapped images in another order, as STL-10's are, would be turned anew for every batch, on one core.
            scattered = isinstance(x, np.memmap) and not x.flags.c_contiguous
            if scattered or not images.is_fitted(x.shape[1:], shape, self.fit):
                return self._resized(part, x, shape, stored)
        if isinstance(x, np.memmap) and x.nbytes < MAP_FROM_BYTES and not part.official:
            x = np.array(x)
        hashes = hashing.sample_hashes(x)
        return Entry(x, np.stack([hashes, hashes], axis=1), np.ones(len(x), bool))

    def _resized(self, part: Part, x: Any, shape: Shape, stored: bytes) -> Entry:
        def row(index: int) -> Row:
            sample = np.asarray(x[index])
            return images.fit_array(sample, shape, self.fit, self._format_1), hashing.array_hash(sample)

        images.check_sides(shape)
        # Of one table, other columns can make other pictures.
        stored = cache.stamp(stored, x.shape, hashing.array_hash(x[:: max(1, len(x) // 16)]))
        stamps = [stored[:8] + index.to_bytes(8, "little") for index in range(len(x))]
        return self._cached("Preparing", part, range(len(x)), stamps, shape, x.dtype, row)

    def _cached(
        self,
        work: str,
        part: Part,
        items: Sequence[Any],
        stamps: list[bytes],
        shape: Shape,
        dtype: np.dtype[Any],
        make: Callable[[Any], Row],
    ) -> Entry:
        def make_rows(missing: list[int]) -> Iterator[Row | None]:
            show = bar.enter_context(progress_bar(f"{work} {len(missing):,} images of {part.origin}", self._progress))
            for done, (_, row) in enumerate(images.in_parallel(make, (items[index] for index in missing)), 1):
                show(done, len(missing))
                if isinstance(row, InputError):
                    self.errors.append(str(row))
                    yield None
                else:
                    yield row

        key = cache.stamp(str(Path(part.origin).resolve()), shape, dtype.str, self.fit.to_fields(), self._format_1)
        with ExitStack() as bar:
            return cache.cached_rows(key, stamps, shape, dtype, make_rows)
