"""Image files of more than 8 bits. Scanners and microscopes fill only the low 8 to 14 of their 16."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

DEPTHS = (8, 10, 12, 14, 16)
DEEP_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".ppm", ".pnm")
INVERTED = "minidnn.inverted"  # In the `info` of a copy, which has lost its TIFF tags.

_PHOTOMETRIC_TAG, _WHITE_IS_ZERO = 262, 0
_BITS_TAG, _PLANAR_TAG, _PLANES = 258, 284, 2
_SWAPPED = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def depth_for(peak: int) -> int:
    """The least of the usual depths that holds this value."""
    return next((bits for bits in DEPTHS if peak < 1 << bits), DEPTHS[-1])


def peak_of(image: "Image") -> int:
    """The largest value in a 16-bit image. Any other gives 0, and is not decoded."""
    values = _deep_values(image)
    return 0 if values is None else int(values.max())


def is_inverted(image: "Image") -> bool:
    """Whether 0 is white. Pillow allows for that only up to 8 bits."""
    tags = getattr(image, "tag_v2", {})
    return bool(image.info.get(INVERTED) or tags.get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO)


def to_8_bits(image: "Image", bits: int | None) -> "Image":
    """The image with 16-bit values scaled as if `bits` were in use, and floating-point ones from 0 to 1.

    With None, the high byte is kept unchecked, and WhiteIsZero is ignored: format-1 models learnt from such pixels.
    """
    from PIL import Image

    if bits is None and image.mode[0] not in "IF":
        return image
    if image.mode == "F":
        values = _within(np.asarray(image), 1)
        pixels = np.rint(values * 255).astype(np.uint8)
    elif (deep := _deep_values(image)) is not None:
        values = deep
        pixels = (values >> (8 if bits is None else _checked(values, bits) - 8)).astype(np.uint8)
    else:
        return image
    if bits is not None and is_inverted(image):
        pixels = 255 - pixels
    result = Image.fromarray(pixels)
    if image.mode == "RGBA":
        result.putalpha(image.getchannel("A"))
    elif (clear := image.info.get("transparency")) is not None:
        shown = (np.atleast_3d(values) != clear).any(axis=2)
        result.putalpha(Image.fromarray(shown))
    if image.format != "TIFF":  # Pillow has turned that already.
        result.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return result


def _checked(values: NDArray[Any], bits: int) -> int:
    """The depth to scale by, unless the values plainly have another."""
    peak = int(values.max())
    if bits == 8 and depth_for(peak) == 16:  # An 8-bit file is a full-range one with the low byte dropped.
        return 16
    too_bright = peak >> bits > 0
    # A dark picture is not an error. One with 8 bits of content that would keep 4, or with none left, is.
    too_dark = peak >> (bits - 4) == 0 and (peak >= 128 or peak >> (bits - 8) == 0) and values.min() < peak
    if too_bright or too_dark:
        raise ValueError(
            f"its values reach {peak:,}, as in a file of {depth_for(peak)} bits, but the depth in use is {bits} bits "
            f"(0 to {(1 << bits) - 1:,}); save all the images at one depth"
        )
    return bits


def _within(values: NDArray[Any], white: int) -> NDArray[Any]:
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values, {values.min()} to {values.max()}, are not within 0 to {white}; scale them")
    return values


def _deep_values(image: "Image") -> NDArray[Any] | None:
    """A 16-bit image's grey or colour values, without alpha."""
    if image.mode[0] == "I":
        return _within(np.asarray(image), 65535)
    tiles = getattr(image, "tile", None)
    if tiles and image.mode == "RGB" and tiles[0].codec_name == "ppm" and tiles[0].args[-1] == 65535:
        return _ppm_values(image)
    if not tiles or image.format not in ("PNG", "TIFF"):
        return None
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("RGB") and tags.get(_PLANAR_TAG) == _PLANES and 16 in tags.get(_BITS_TAG, ()):
        # Pillow gives only the high bytes of compressed planes, and scrambles the others.
        if tiles[0].codec_name == "libtiff" and (high := np.asarray(image)[..., :3]).max() >= 64:
            return high.astype(np.uint16) << 8
        raise ValueError("its 16-bit colour is stored in separate planes; save it interleaved, or as PNG")
    layout, _, order = _raw_mode(tiles[0]).partition(";16")
    if order not in _SWAPPED or layout not in ("RGB", "RGBX", "RGBA", "LA"):
        return None
    # Pillow keeps only the high byte of colour. Told that the bytes come in the other order, it keeps the low one.
    if layout == "LA":
        low = _decoded_as(image, "RGBA")[..., 1:2]
    else:
        low = _decoded_as(image, f"{layout};16{_SWAPPED[order]}")[..., :3]
    values: NDArray[Any] = np.asarray(image)[..., :3].astype(np.uint16) << 8 | low
    return values


def _ppm_values(image: Any) -> NDArray[Any]:
    image.fp.seek(image.tile[0].offset)
    content = image.fp.read(size := 6 * image.width * image.height)
    if len(content) < size:
        raise ValueError("the file is cut short")
    return np.frombuffer(content, ">u2").reshape(image.height, image.width, 3)


def _raw_mode(tile: Any) -> str:
    arguments = tile[3]
    return str(arguments if isinstance(arguments, str) else arguments[0])


def _decoded_as(image: Any, raw_mode: str) -> NDArray[np.uint8]:
    """The pixels of a file that is not decoded yet, unpacked in another way."""
    from PIL import Image

    twin: Any = Image.open(image.fp, formats=[image.format])
    twin.tile = [
        tile._replace(args=raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:])) for tile in twin.tile
    ]
    return np.asarray(twin)
