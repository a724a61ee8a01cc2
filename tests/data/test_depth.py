import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from minidnn import data
from minidnn.errors import InputError
from minidnn.nn.preprocessing import ImageFit
from tests.data.samples import noise
from tests.data.test_images import STORED, png_bytes

GREY, COLOUR = noise(6, 4, 1), noise(6, 4, 3)


def deep(pixels, bits):
    return np.rint(pixels * ((2**bits - 1) / 255)).astype(np.uint16)


def write_png(path, values):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    path.write_bytes(png_bytes(values.shape[1], values.shape[0], 16, {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]], rows))


def write_tiff(path, values, white_is_zero=False, packed=False, order="<", orientation=1, planar=1):
    height, width, channels = values.shape
    strip = values.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if packed else strip
    photometric = 2 if channels == 3 else int(not white_is_zero)
    tags = {256: width, 257: height, 258: 16, 259: 8 if packed else 1, 262: photometric, 273: 8, 274: orientation}
    tags |= {277: channels, 278: height, 279: len(strip), 284: planar}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    path.write_bytes(header + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


def write_pnm(path, values):
    height, width, channels = values.shape
    path.write_bytes(b"P%d %d %d 65535\n" % (5 + channels // 3, width, height) + values.astype(">u2").tobytes())


def with_alpha(values):
    return np.dstack([values, np.full(values.shape[:2], 65535)])


WRITERS = {
    "png": write_png,
    "alpha.png": lambda path, values: write_png(path, with_alpha(values)),
    "pnm": write_pnm,
    "tif": write_tiff,
    "big.tif": lambda path, values: write_tiff(path, values, order=">"),
    "packed.tif": lambda path, values: write_tiff(path, values, packed=True),
    "turned.tif": lambda path, values: write_tiff(path, STORED[6](values), orientation=6),
}


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("suffix", WRITERS)
def test_files_that_use_some_of_their_16_bits_load_as_the_8_bit_pictures(tmp_path, suffix, pixels, bits):
    pictures = {"bright": pixels, "dark": pixels // 8}
    for name, picture in pictures.items():
        (tmp_path / name).mkdir()
        WRITERS[suffix](tmp_path / name / f"1.{suffix}", deep(picture, bits))
    loaded = data.load(tmp_path, pixels.shape)
    assert loaded.image_fit == ImageFit(depth=bits)
    np.testing.assert_array_equal(loaded.train.x, list(pictures.values()))
    alone = data.read_image(loaded.train.paths[1], pixels.shape, loaded.image_fit)
    np.testing.assert_array_equal(alone, pictures["dark"])


@pytest.mark.parametrize(("learnt", "given"), [(12, 16), (10, 12), (8, 12), (16, 12), (16, 8), (12, 8)])
def test_a_file_that_plainly_has_another_depth_is_an_error(tmp_path, learnt, given):
    write_png(tmp_path / "a.png", deep(GREY, given))
    with pytest.raises(InputError, match=f"a.png: .* a file of {given} bits, but the depth in use is {learnt} bits"):
        data.read_image(tmp_path / "a.png", GREY.shape, ImageFit(depth=learnt))


def test_files_of_8_bits_suit_any_depth_and_full_range_ones_suit_8(tmp_path):
    np.testing.assert_array_equal(data.read_image(Image.fromarray(COLOUR), COLOUR.shape, ImageFit(depth=12)), COLOUR)
    write_png(tmp_path / "a.png", deep(GREY, 16))
    np.testing.assert_array_equal(data.read_image(tmp_path / "a.png", GREY.shape, ImageFit(depth=8)), GREY)


def test_a_set_of_mixed_depths_is_refused(tmp_path):
    for bits in (12, 16):
        (tmp_path / str(bits)).mkdir()
        write_png(tmp_path / f"{bits}/1.png", deep(GREY, bits))
    with pytest.raises(InputError, match=r"12/1\.png: its values reach"):
        data.load(tmp_path)


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("packed", [False, True])
def test_white_is_zero(tmp_path, bits, packed):
    write_tiff(tmp_path / "a.tif", deep(255 - GREY, bits), white_is_zero=True, packed=packed)
    with Image.open(tmp_path / "a.tif") as image:
        (batch,) = data.read_images([tmp_path / "a.tif", image], GREY.shape, rule=ImageFit(depth=bits))
    np.testing.assert_array_equal(batch.x, [GREY, GREY])


def test_a_model_without_a_depth_gets_the_high_byte_as_it_is_stored(tmp_path):
    write_tiff(tmp_path / "a.tif", deep(GREY, 12), white_is_zero=True)
    np.testing.assert_array_equal(data.read_image(tmp_path / "a.tif", GREY.shape, ImageFit()), deep(GREY, 12) >> 8)


def test_a_16_bit_png_comes_out_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(STORED[6](deep(GREY[..., 0], 16))).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(data.read_image(tmp_path / "a.png", GREY.shape), GREY)


def test_16_bit_colour_in_planes_is_refused_since_pillow_would_scramble_it(tmp_path):
    write_tiff(tmp_path / "a.tif", deep(COLOUR, 16), planar=2)
    with pytest.raises(InputError, match="separate planes"):
        data.read_image(tmp_path / "a.tif", COLOUR.shape)
