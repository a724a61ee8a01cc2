"""A split's samples, fitted to a network's input: as they are stored where that will do, else through the cache."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data import cache, images
from minidnn.data.parts import Arrays, Part, Shape
from minidnn.errors import InputError
from minidnn.util.progress import progress_bar
from minidnn.util.specs import list_of, whole


def fitted_samples(parts: Mapping[str, Part], shape: Sequence[int] | None, progress: bool) -> dict[str, NDArray[Any]]:
    """Each part's samples. Bad image files are gathered from all the parts, and reported together."""
    shape = None if shape is None else list_of(whole(1))("shape", shape)
    files = [path for part in parts.values() if isinstance(part.samples, tuple) for path in part.samples]
    if files:
        shape = images.image_shape(images.common_shape(files) if shape is None else shape)
    fitter = _Fitter(tuple(shape or ()), progress)
    samples = {
        name: fitter.arrays(part, part.samples)
        if isinstance(part.samples, Arrays)
        else fitter.files(part, part.samples)
        for name, part in parts.items()
    }
    if fitter.errors:
        count = f"{len(fitter.errors):,} of {len(files):,}"
        raise InputError("\n  ".join([f"{count} image files cannot be read; mend or remove them:", *fitter.errors]))
    return samples


class _Fitter:
    """Fits samples to `shape`. An empty one leaves arrays at their own size."""

    def __init__(self, shape: Shape, progress: bool) -> None:
        self.shape, self.progress = shape, progress
        self.errors: list[str] = []

    def files(self, part: Part, paths: tuple[str, ...]) -> NDArray[Any]:
        stamps = [cache.file_stamp(path) for path in paths]
        return self._cached(part, stamps, self.shape, np.dtype("u1"), lambda i: images.read_image(paths[i], self.shape))

    def arrays(self, part: Part, arrays: Arrays) -> NDArray[Any]:
        stored = cache.stamp([cache.file_stamp(path) for path in arrays.files])
        x = arrays.read()
        if len(x) != len(part.labels):
            raise InputError(
                f"{arrays.files[0]} has {len(x):,} samples, but {part.origin} has {len(part.labels):,} labels"
            )
        x = _arranged(_bytes_or_floats(x, arrays.files[0]), self.shape, arrays.files[0])
        if x.ndim != 4:
            return x
        # Grey stays one channel: the kernel that gathers a batch repeats it.
        shape = (*self.shape[:2], 1 if x.shape[3] == 1 else self.shape[2]) if self.shape else x.shape[1:]
        # Mapped images in another order, as STL-10's are, would be turned anew for every batch, on one core.
        if x.shape[1:] == shape and (x.flags.c_contiguous or not isinstance(x, np.memmap)):
            return x
        images.check_sides(shape)
        stamps = [stored[:8] + index.to_bytes(8, "little") for index in range(len(x))]
        return self._cached(part, stamps, shape, x.dtype, lambda i: images.fit_array(np.asarray(x[i]), shape))

    def _cached(
        self, part: Part, stamps: list[bytes], shape: Shape, dtype: np.dtype[Any], make: Callable[[int], NDArray[Any]]
    ) -> NDArray[Any]:
        def make_rows(missing: list[int]) -> Iterator[NDArray[Any] | None]:
            show = bar.enter_context(progress_bar(f"Preparing {len(missing):,} images of {part.origin}", self.progress))
            for done, (_, row) in enumerate(images.in_parallel(make, missing), 1):
                show(done, len(missing))
                if isinstance(row, InputError):
                    self.errors.append(str(row))
                    yield None
                else:
                    yield row

        key = cache.stamp(str(Path(part.origin).resolve()), shape, dtype.str, images.RESIZE_RULE)
        with ExitStack() as bar:
            return cache.cached_rows(key, stamps, shape, dtype, make_rows)


def _bytes_or_floats(x: NDArray[Any], file: Path) -> NDArray[Any]:
    """The same values as uint8, if they are stored as integers and fit it, else as float32."""
    if x.dtype.kind not in "biuf":
        raise InputError(f"{file}: samples must be numbers, not {x.dtype}")
    if x.dtype in (np.uint8, np.float32):
        return x
    with np.errstate(over="ignore"):  # The network refuses what is not finite, and names the sample.
        return np.asarray(x, np.uint8 if x.dtype.kind != "f" and x.min() >= 0 and x.max() <= 255 else np.float32)


def _arranged(x: NDArray[Any], shape: Shape, file: Path) -> NDArray[Any]:
    """`x` as rows of features for an input of one dimension, or as NHWC images that can be fitted to `shape`."""
    given, size = x.shape[1:], math.prod(x.shape[1:])
    if len(given) == 3 and given != shape and given[0] in (1, 3) and given[2] > 4 and given[2:] != shape[2:]:
        raise InputError(f"{file}: samples of shape {given} have channels first; save x.transpose(0, 2, 3, 1)")
    if len(given) < 2 and len(shape) == 3:
        if size in (math.prod(shape), math.prod(shape[:2])):
            return x.reshape(len(x), *shape[:2], -1)
    elif len(shape) in (1, 2):
        if size == math.prod(shape):
            return x.reshape(len(x), *shape)
    elif len(given) <= 3:
        x = x if len(given) in (1, 3) else x[..., None]
        convertible = (2, 3, 4) if x.dtype == np.uint8 else (3,)
        if not shape or x.shape[3] in (1, shape[2]) or (x.shape[3] in convertible and shape[2] in (1, 3)):
            return x
    raise InputError(
        f"{file}: samples of shape {given} cannot be fitted to {f'an input of {shape}' if shape else 'a network'}"
    )
