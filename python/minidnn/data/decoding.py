"""Opening an image file, and decoding it to what a viewer shows: upright, in 8 bits, on a ground."""

import functools
import io
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from minidnn.data import depth
from minidnn.errors import InputError
from minidnn.util.files import StrPath

if TYPE_CHECKING:
    from PIL.Image import Image

type Picture = StrPath | bytes | bytearray | memoryview | Image

MAX_PIXELS = 150_000_000
MAX_SIDE = 65_535
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif"),
)
# Pillow goes by content, not by name, and would hand a PostScript file called a.png to Ghostscript.
_COMMON_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM")
_OTHER_FORMATS = ("WEBP", "TIFF", "AVIF", "HEIF")
_GREY_MODES = ("1", "L", "LA", "I", "F")
_BAD_TAGS = (SyntaxError, TypeError, ValueError, LookupError, ArithmeticError, OSError, struct.error)
_LIGHT_INK = 224  # From this brightness up, ink hardly shows on white.


def name_of(picture: Picture, place: int | None = None) -> str:
    """What messages call it."""
    if isinstance(picture, str | os.PathLike):
        return os.fspath(picture)
    return "the image" if place is None else f"image {place}"


@contextmanager
def opened(picture: Picture, name: str) -> Iterator["Image"]:
    """An image that is ours to change. Whatever goes wrong with it in the block is reported as its fault."""
    from PIL import Image, UnidentifiedImageError

    too_large = f"larger than the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side; scale it down"
    try:
        with ExitStack() as stack:
            image = picture if isinstance(picture, Image.Image) else _identify(stack.enter_context(_stream(picture)))
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise ValueError(too_large)
            yield _copy(image) if image is picture else image
    except Image.DecompressionBombError:
        raise InputError(f"{name}: {too_large}") from None
    except UnidentifiedImageError:
        raise InputError(f"{name}: damaged, or not in a format that is read; save it as JPEG or PNG") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds on damaged files.
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise InputError(f"{name}: {cause}") from None


def decode(image: "Image", side: int, bits: int | None) -> "Image":
    """The picture upright and in 8 bits, to be scaled to about `side` pixels. See `depth.to_8_bits` for `bits`."""
    from PIL import ImageOps

    # A JPEG can be decoded at down to an eighth of its size for much less work. Twice the size that is needed
    # leaves the last step to our filter; a square, because the picture may yet be turned.
    image.draft(None, (2 * side, 2 * side))
    image = depth.to_8_bits(image, bits)
    image.load()
    # A viewer shows a photo whose tags are damaged. Pillow turns the pixels before it rewrites the tags.
    with suppress(*_BAD_TAGS):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def opaque(image: "Image", always_on_white: bool = False) -> "Image":
    """The picture in grey or RGB. What is transparent becomes white, or black where white would hide the picture."""
    from PIL import Image

    if not image.has_transparency_data:
        return image if image.mode in ("L", "RGB") else image.convert("RGB")
    image = image.convert("RGBA")
    ground = "white"
    if not always_on_white:
        alpha, brightness = np.asarray(image.getchannel("A")), np.asarray(image.convert("L"))
        least, most = alpha.min(), alpha.max()
        if most == 0 and brightness.min() < brightness.max():  # Some programs write an alpha channel and leave it 0.
            return image.convert("RGB")
        if least < most and (brightness[alpha > most // 2] >= _LIGHT_INK).mean() > 0.99:
            ground = "black"
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image).convert("RGB")


def upright_size(image: "Image") -> tuple[int, int]:
    """Height and width, from the header alone."""
    from PIL import ExifTags
    from PIL.Image import Image

    # Pillow has already turned a TIFF's size; and PNG's own getexif would decode the pixels.
    with suppress(*_BAD_TAGS):
        if image.format != "TIFF" and Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            return image.width, image.height
    return image.height, image.width


def is_grey(image: "Image") -> bool:
    return image.mode.partition(";")[0] in _GREY_MODES


def _stream(picture: object) -> IO[bytes]:
    if isinstance(picture, bytes | bytearray | memoryview):
        return io.BytesIO(picture)
    if not isinstance(picture, str | os.PathLike):
        raise ValueError(f"it must be a path, a PIL image or the bytes of an image file, not {type(picture).__name__}")
    path = Path(picture)
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("not a regular file")  # Reading a named pipe would wait for ever.
    if not status.st_size:
        raise ValueError("the file is empty")
    # Given a name, Pillow maps uncompressed files, and then scrambles a TIFF that is stored on its side.
    return path.open("rb")


def _identify(file: IO[bytes]) -> "Image":
    from PIL import Image, UnidentifiedImageError

    try:
        return Image.open(file, formats=_COMMON_FORMATS)
    except UnidentifiedImageError:
        return Image.open(file, formats=_other_formats())


@functools.cache
def _other_formats() -> list[str]:
    """Their plugins take longer to import than a few photos take to decode."""
    import pi_heif
    from PIL import Image

    Image.init()
    if "HEIF" not in Image.OPEN:  # The program may have registered pillow-heif, which also writes.
        pi_heif.register_heif_opener()
    return [name for name in _OTHER_FORMATS if name in Image.OPEN]


def _copy(image: "Image") -> "Image":
    copy = image.copy()
    copy.info[depth.INVERTED] = depth.is_inverted(image)
    return copy
