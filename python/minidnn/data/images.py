"""Reading pictures, and fitting them to a network's input."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data import decoding
from minidnn.data.decoding import Picture
from minidnn.data.parts import Shape
from minidnn.engine.devices import usable_cores
from minidnn.errors import InputError
from minidnn.nn.preprocessing import ImageFit

if TYPE_CHECKING:
    from PIL.Image import Image

type Rule = ImageFit | str | None

RESIZE_RULE = ImageFit().name
MAX_INPUT_SIDE = 8192
MAX_THREADS = 16

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_MOST_SCALED_PIXELS = 1 << 22
_GROUP = 8  # Items that a thread takes at once.


@dataclass(frozen=True, eq=False)
class ImageBatch:
    """The images `x` that were read from `paths`, and a line for each that could not be."""

    paths: list[str]
    x: NDArray[np.uint8]
    errors: list[str]


def read_image(path: Picture, shape: Sequence[int], rule: Rule = None) -> NDArray[np.uint8]:
    """A file, its bytes or a PIL image: upright, opaque, in 8 bits, and fitted to `shape` (height, width, 1 or 3).

    `rule` is the model's `image_fit`.
    """
    return fit_picture(path, decoding.name_of(path), image_shape(shape), as_fit(rule))


def read_images(
    paths: Iterable[Picture], shape: Sequence[int], *, batch_size: int = 256, rule: Rule = None
) -> Iterator[ImageBatch]:
    """Decodes in parallel, holding one batch at a time. A bad image doesn't stop the others."""
    fit, size = as_fit(rule), image_shape(shape)
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size!r}")
    named = ((picture, decoding.name_of(picture, place)) for place, picture in enumerate(paths))
    results = in_parallel(lambda item: fit_picture(*item, size, fit), named)
    while batch := [(name, result) for (_, name), result in islice(results, batch_size)]:
        good = [(name, pixels) for name, pixels in batch if not isinstance(pixels, InputError)]
        x = np.array([pixels for _, pixels in good], np.uint8).reshape(-1, *size)
        errors = [str(error) for _, error in batch if isinstance(error, InputError)]
        yield ImageBatch([name for name, _ in good], x, errors)


def as_fit(rule: Rule, depth: int | None = 16) -> ImageFit:
    """The fit that `rule` stands for. One that is only named, or not given, has this depth."""
    if isinstance(rule, ImageFit):
        return rule
    fit = ImageFit() if rule is None else ImageFit.named(str(rule))
    if fit is None:
        raise InputError(f"the model fits images by the rule {rule!r}, which this version lacks; upgrade minidnn")
    return replace(fit, depth=depth)


def fit_picture(
    picture: Picture, name: str, shape: Shape, fit: ImageFit, always_on_white: bool = False
) -> NDArray[np.uint8]:
    with decoding.opened(picture, name) as image:
        side = max(_scaled_sides(shape, fit))
        return _fit(decoding.opaque(decoding.decode(image, side, fit.depth), always_on_white), shape, fit)


def fit_array(sample: NDArray[Any], shape: Shape, fit: ImageFit, always_on_white: bool = False) -> NDArray[Any]:
    """An image [height, width, channels] of uint8 or float32, fitted to `shape` as a file of it would be."""
    from PIL import Image

    channels = sample.shape[2]
    if is_fitted(sample.shape, shape, fit):
        return np.stack([sample[..., i] for i in range(channels)], axis=-1)  # From planes, far faster than one copy.
    if sample.dtype == np.uint8 and (channels == 3 or channels != shape[2]):
        return _fit(decoding.opaque(Image.fromarray(sample), always_on_white), shape, fit)
    if channels != shape[2]:
        sample = (sample @ _LUMA)[..., None]
    planes = [np.asarray(_resize(Image.fromarray(sample[..., i]), shape, fit)) for i in range(shape[2])]
    return np.stack(planes, axis=-1)


def is_fitted(given: Shape, shape: Shape, fit: ImageFit) -> bool:
    """Whether fitting an image of the shape `given` would leave it as it is."""
    return given == shape and _scaled_sides(shape, fit) == shape[:2]


def in_parallel[Item, Result](
    make: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[tuple[Item, Result | InputError]]:
    """Each item, in order, with its result or its error. Threads suffice, as Pillow works without the GIL."""
    from concurrent.futures import ThreadPoolExecutor

    def attempt(group: list[Item]) -> list[tuple[Item, Result | InputError]]:
        results: list[tuple[Item, Result | InputError]] = []
        for item in group:
            try:
                results.append((item, make(item)))
            except InputError as error:
                results.append((item, InputError(str(error))))  # The original's traceback would keep the image alive.
        return results

    threads = min(usable_cores(), MAX_THREADS)
    remaining = iter(items)
    groups = iter(lambda: list(islice(remaining, _GROUP)), [])
    pool = ThreadPoolExecutor(threads)
    try:
        ahead = deque(pool.submit(attempt, group) for group in islice(groups, 2 * threads))
        while ahead:
            ahead.extend(pool.submit(attempt, group) for group in islice(groups, 1))
            yield from ahead.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def common_shape(paths: Iterable[str]) -> Shape:
    """The size that all these images have, with one channel if all are grey. Only their headers are read."""
    first: tuple[str, int, int] | None = None
    grey, failure = True, InputError("there are no images")
    for path in paths:
        try:
            with decoding.opened(path, path) as image:
                height, width = decoding.upright_size(image)
                grey &= decoding.is_grey(image)
        except InputError as error:
            failure = error  # Decoding lists it with the other bad files.
            continue
        first = first or (path, height, width)
        if (height, width) != first[1:]:
            raise InputError(
                f"{first[0]} is {first[1]}x{first[2]} but {path} is {height}x{width}; "
                "give a shape (height, width, channels) to fit them all to"
            )
    if first is None:
        raise failure
    return *first[1:], 1 if grey else 3


def image_shape(shape: Sequence[int]) -> Shape:
    """`shape`, if image files can be fitted to it."""
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise InputError(f"image files need an input of [height, width, 1 or 3], not {list(shape)}")
    check_sides(shape)
    return tuple(map(int, shape))


def check_sides(shape: Sequence[int]) -> None:
    if any(side not in range(1, MAX_INPUT_SIDE + 1) for side in shape[:2]):
        raise InputError(f"images can be fitted to sides of 1 to {MAX_INPUT_SIDE} pixels, not to {list(shape)}")


def _fit(image: "Image", shape: Shape, fit: ImageFit) -> NDArray[np.uint8]:
    return np.asarray(_resize(image, shape, fit).convert("L" if shape[2] == 1 else "RGB")).reshape(shape)


def _scaled_sides(shape: Shape, fit: ImageFit) -> tuple[int, int]:
    """The height and width that the scaled picture covers."""
    share = fit.share if fit.rule == "crop" else 1
    # The margin keeps a share that was worked out as 224 / 232 from giving 231.
    return math.floor(shape[0] / share + 1e-6), math.floor(shape[1] / share + 1e-6)


def _resize(image: "Image", shape: Shape, fit: ImageFit) -> "Image":
    from PIL import Image

    height, width = shape[:2]
    resampling = Image.Resampling[fit.filter.upper()]
    if fit.rule == "stretch":
        return image.resize((width, height), resampling)
    # Sizes and offsets are rounded as torchvision rounds them, since pretrained weights were measured that way.
    tall, wide = _scaled_sides(shape, fit)
    tall, wide = max(tall, wide * image.height // image.width), max(wide, tall * image.width // image.height)
    top, left = round((tall - height) / 2), round((wide - width) / 2)
    if tall * wide <= _MOST_SCALED_PIXELS:
        return image.resize((wide, tall), resampling).crop((left, top, left + width, top + height))
    # Of a thin strip, only the part that is kept is scaled. That rounds a little differently.
    box = (
        left * image.width / wide,
        top * image.height / tall,
        (left + width) * image.width / wide,
        (top + height) * image.height / tall,
    )
    return image.resize((width, height), resampling, box)
