"""Decoding images as a viewer shows them, and the one rule that fits them to a network's input."""

import os
import stat
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from minidnn.data.parts import Shape
from minidnn.engine.devices import usable_cores
from minidnn.errors import InputError
from minidnn.util.files import StrPath

if TYPE_CHECKING:
    from PIL.Image import Image

# The whole picture is stretched to the input's size with an anti-aliased bilinear filter: nothing is cropped away.
RESIZE_RULE = "stretch-bilinear"
MAX_PIXELS = 150_000_000
MAX_SIDE = 65_535
MAX_INPUT_SIDE = 8192
MAX_THREADS = 16

# HEIC is here so that an iPhone's photos are reported as unreadable, and not passed over in silence.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif"),
)
# Pillow goes by content, not by name, and would hand a PostScript file called a.png to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "HEIF")
_GREY_MODES = ("1", "L", "LA", "I", "F")
_BAD_TAGS = (SyntaxError, TypeError, ValueError, LookupError, ArithmeticError, OSError, struct.error)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class ImageBatch:
    """The images `x` that were read from `paths`, and a line for each file that could not be."""

    paths: list[str]
    x: NDArray[np.uint8]
    errors: list[str]


def read_image(path: StrPath, shape: Sequence[int]) -> NDArray[np.uint8]:
    """The picture in a file: upright, on white, in 8 bits, and fitted to `shape` (height, width, 1 or 3)."""
    from PIL import ImageOps

    size = image_shape(shape)
    with _opened(path) as image:
        # A JPEG can be decoded at down to an eighth of its size for much less work. Twice the size that is needed
        # leaves the last step to our filter; a square, because the picture may yet be turned.
        image.draft(None, (2 * max(size[:2]),) * 2)
        image.load()
        # A viewer shows a photo whose tags are damaged. Pillow turns the pixels before it rewrites the tags.
        with suppress(*_BAD_TAGS):
            ImageOps.exif_transpose(image, in_place=True)
        return _fit(image, size)


def read_images(
    paths: Iterable[StrPath], shape: Sequence[int], *, batch_size: int = 256, rule: str = RESIZE_RULE
) -> Iterator[ImageBatch]:
    """Decodes files in parallel, holding one batch at a time. A bad file doesn't stop the others."""
    check_rule(rule)
    size = image_shape(shape)
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size!r}")
    results = in_parallel(lambda path: read_image(path, size), (os.fspath(path) for path in paths))
    while batch := list(islice(results, batch_size)):
        good = [(path, pixels) for path, pixels in batch if not isinstance(pixels, InputError)]
        x = np.array([pixels for _, pixels in good], np.uint8).reshape(-1, *size)
        errors = [str(error) for _, error in batch if isinstance(error, InputError)]
        yield ImageBatch([path for path, _ in good], x, errors)


def in_parallel(
    make: Callable[[Item], NDArray[Any]], items: Iterable[Item]
) -> Iterator[tuple[Item, NDArray[Any] | InputError]]:
    """Each item, in order, with its result or its error. Threads suffice, as Pillow works without the GIL."""
    from concurrent.futures import ThreadPoolExecutor

    def attempt(group: list[Item]) -> list[tuple[Item, NDArray[Any] | InputError]]:
        results: list[tuple[Item, NDArray[Any] | InputError]] = []
        for item in group:
            try:
                results.append((item, make(item)))
            except InputError as error:
                results.append((item, InputError(str(error))))  # The original's traceback would keep the image alive.
        return results

    threads = min(usable_cores(), MAX_THREADS)
    remaining = iter(items)
    groups = iter(lambda: list(islice(remaining, 8)), [])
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
    from PIL import ExifTags
    from PIL.Image import Image

    first: tuple[str, int, int] | None = None
    grey, failure = True, InputError("there are no images")
    for path in paths:
        try:
            with _opened(path) as image:
                width, height = image.size
                # Pillow has already turned a TIFF's size; and PNG's own getexif would decode the pixels.
                with suppress(*_BAD_TAGS):
                    if image.format != "TIFF" and Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
                        width, height = height, width
                grey &= image.mode.partition(";")[0] in _GREY_MODES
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


def fit_array(sample: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """An image [height, width, channels] of uint8 or float32, fitted to `shape` as a file of it would be."""
    from PIL import Image

    channels = sample.shape[2]
    if sample.shape == shape:
        return np.stack([sample[..., i] for i in range(channels)], axis=-1)  # From planes, far faster than one copy.
    if sample.dtype == np.uint8 and channels != shape[2]:
        return _fit(Image.fromarray(sample), shape)
    if channels != shape[2]:
        sample = (sample @ _LUMA)[..., None]
    return np.stack([np.asarray(_resize(Image.fromarray(sample[..., i]), shape)) for i in range(shape[2])], axis=-1)


def check_rule(rule: str) -> None:
    if rule != RESIZE_RULE:
        raise InputError(f"the model fits images by the rule {rule!r}, which this version lacks; upgrade minidnn")


def image_shape(shape: Sequence[int]) -> Shape:
    """`shape`, if image files can be fitted to it."""
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise InputError(f"image files need an input of [height, width, 1 or 3], not {list(shape)}")
    check_sides(shape)
    return tuple(map(int, shape))


def check_sides(shape: Sequence[int]) -> None:
    if any(side not in range(1, MAX_INPUT_SIDE + 1) for side in shape[:2]):
        raise InputError(f"images can be fitted to sides of 1 to {MAX_INPUT_SIDE} pixels, not to {list(shape)}")


@contextmanager
def _opened(path: StrPath) -> Iterator["Image"]:
    """An image that is not decoded yet. Whatever goes wrong with it in the block is reported as the file's fault."""
    from PIL import Image, UnidentifiedImageError

    too_large = f"larger than the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side; scale it down"
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("not a regular file")  # Reading a named pipe would wait for ever.
        if not status.st_size:
            raise ValueError("the file is empty")
        Image.init()
        formats = [name for name in _FORMATS if name in Image.OPEN]
        # Given a name, Pillow maps uncompressed files, and then scrambles a TIFF that is stored on its side.
        with Path(path).open("rb") as file, Image.open(file, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise ValueError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path}: {too_large}") from None
    except UnidentifiedImageError:
        raise InputError(f"{path}: damaged, or not in a format that is read; save it as JPEG or PNG") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds on damaged files.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"{path}: {cause}") from None


def _fit(image: "Image", shape: Shape) -> NDArray[np.uint8]:
    from PIL import Image

    if image.mode[0] in "IF":
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    return np.asarray(_resize(image, shape).convert("L" if shape[2] == 1 else "RGB")).reshape(shape)


def _resize(image: "Image", shape: Shape) -> "Image":
    from PIL import Image

    return image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)


def _to_8_bits(image: "Image") -> "Image":
    """Scales 16-bit or floating-point grey, which Pillow's own conversion would clip."""
    from PIL import Image

    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values, {values.min()} to {values.max()}, are not within 0 to {white}; scale them")
    # The high byte is what Pillow keeps of 16-bit colour.
    pixels = (np.rint(values * 255) if image.mode == "F" else values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        pixels[values == image.info["transparency"]] = 255
    return Image.fromarray(pixels)
