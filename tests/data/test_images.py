import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from minidnn import data
from minidnn.errors import InputError
from minidnn.nn.preprocessing import ImageFit
from tests.data.samples import SHAPE, noise, write_image


def read_back(tmp_path, image, name, shape=None, **options):
    image.save(tmp_path / name, **options)
    return data.read_image(tmp_path / name, shape or (image.height, image.width, 3))


def png_bytes(width, height, depth, colour_type, rows):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


def test_training_and_prediction_see_the_same_pixels_in_any_format_and_size(tmp_path):
    files = {"a/1.JPEG": (300, 200), "a/2.webp": (9, 40), "a/3.bmp": (1, 1), "b/4.tif": (33, 7), "b/5.gif": (8, 8)}
    for name, (width, height) in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(noise(height, width, 3)).save(tmp_path / name)
    (batch,) = data.read_images(data.find_images([tmp_path]), (6, 10, 3))
    assert batch.x.shape == (5, 6, 10, 3)
    np.testing.assert_array_equal(batch.x, data.load(tmp_path, (6, 10, 3)).train.x)


def test_the_rule_stretches_with_an_anti_aliased_bilinear_filter(tmp_path):
    def weights(old, new):
        distance = abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new)
        tent = np.maximum(0, 1 - distance / max(1, old / new))
        return tent / tent.sum(axis=1, keepdims=True)

    pixels = noise(30, 5, 3)
    expected = np.einsum("ih,hwc,jw->ijc", weights(30, 7), pixels, weights(5, 9))
    np.testing.assert_allclose(read_back(tmp_path, Image.fromarray(pixels), "a.png", (7, 9, 3)), expected, atol=1)


def test_a_large_jpeg_decoded_small_is_close_to_one_decoded_whole(tmp_path):
    photo = Image.fromarray(noise(12, 16, 3)).resize((1024, 768), Image.Resampling.BICUBIC)
    quick = read_back(tmp_path, photo, "a.jpg", (32, 32, 3), quality=95)
    with Image.open(tmp_path / "a.jpg") as whole:
        assert abs(quick.astype(int) - np.asarray(whole.resize((32, 32), Image.Resampling.BILINEAR))).mean() < 1.5


# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.T,
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).T,
    8: lambda x: np.rot90(x, -1),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_photos_come_out_upright(tmp_path, suffix, orientation):
    upright = np.kron([[0, 50, 100], [150, 200, 250]], np.ones((8, 8))).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    (tmp_path / "a").mkdir()
    Image.fromarray(np.ascontiguousarray(STORED[orientation](upright))).save(tmp_path / f"a/1.{suffix}", exif=exif)
    x = data.load_split(tmp_path).x
    assert x.shape == (1, 16, 24, 1)
    np.testing.assert_allclose(x[0, :, :, 0], upright, atol=2)


@pytest.mark.parametrize("tag", [282, 296])
def test_a_photo_with_text_in_a_numeric_tag_is_still_upright(tmp_path, tag):
    upright = np.kron([[0, 250]], np.ones((8, 8))).astype(np.uint8)
    tags = struct.pack("<IH HHII HHI4s I", 8, 2, 0x0112, 3, 1, 6, tag, 2, 3, b"72", 0)
    x = read_back(tmp_path, Image.fromarray(np.rot90(upright)), "a.jpg", (8, 16, 1), exif=b"Exif\0\0II*\0" + tags)
    np.testing.assert_allclose(x[..., 0], upright, atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_unreadable_tags_are_ignored(tmp_path, suffix):
    write_image(tmp_path / f"a/1.{suffix}", 90, exif=b"Exif\0\0nonsense")
    np.testing.assert_allclose(data.load_split(tmp_path).x, np.full((1, *SHAPE), 90), atol=2)


@pytest.mark.parametrize(
    ("mode", "colour", "name", "options", "seen"),
    [
        ("CMYK", (0, 255, 255, 0), "a.jpg", {}, (255, 0, 0)),
        ("CMYK", (0, 0, 0, 0), "a.tif", {}, (255, 255, 255)),
        ("P", (10, 200, 30), "a.png", {}, (10, 200, 30)),
        ("P", (10, 200, 30), "a.gif", {"transparency": 0}, (255, 255, 255)),
        ("P", (0, 0, 0), "a.png", {"transparency": b"\x80"}, (127, 127, 127)),
        ("1", 1, "a.png", {}, (255, 255, 255)),
        ("L", 77, "a.png", {}, (77, 77, 77)),
        ("L", 77, "a.png", {"transparency": 77}, (255, 255, 255)),
        ("LA", (0, 128), "a.png", {}, (127, 127, 127)),
        ("RGB", (1, 2, 3), "a.png", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("RGBA", (0, 0, 255, 128), "a.webp", {"lossless": True}, (127, 127, 255)),
        ("I;16", 32768, "a.png", {}, (128, 128, 128)),
        ("I;16", 32768, "a.png", {"transparency": 32768}, (255, 255, 255)),
        ("I;16", 65535, "a.tif", {}, (255, 255, 255)),
        ("I;16", 255, "a.tif", {}, (0, 0, 0)),
        ("I;16B", 32768, "a.tif", {}, (128, 128, 128)),
        ("I", 32768, "a.pgm", {}, (128, 128, 128)),
        ("F", 0.2, "a.tif", {}, (51, 51, 51)),
    ],
)
def test_every_colour_mode_looks_as_in_a_viewer_on_white(tmp_path, mode, colour, name, options, seen):
    image = Image.new(mode, (4, 4), colour)
    if mode == "I;16B":
        image = Image.frombytes(mode, (4, 4), struct.pack(">H", colour) * 16)
    pixels = read_back(tmp_path, image, name, **options)
    np.testing.assert_allclose(pixels, np.broadcast_to(seen, SHAPE), atol=2 if name == "a.jpg" else 0)


def test_sixteen_bit_colour_is_scaled(tmp_path):
    (tmp_path / "a.png").write_bytes(png_bytes(1, 1, 16, 2, struct.pack(">B3H", 0, 32768, 255, 65535)))
    assert data.read_image(tmp_path / "a.png", (1, 1, 3)).ravel().tolist() == [128, 0, 255]


def test_values_with_no_known_white_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.tif: its values, .* are not within 0 to 1"):
        read_back(tmp_path, Image.new("F", (2, 2), 300.0), "a.tif")


@pytest.mark.parametrize("channels", [1, 3])
def test_a_black_drawing_on_a_transparent_ground_is_black_on_white(tmp_path, channels):
    drawing = np.zeros((4, 4, 4), np.uint8)
    drawing[..., 3] = 255 * np.eye(4)
    pixels = read_back(tmp_path, Image.fromarray(drawing), "a.png", (4, 4, channels))
    np.testing.assert_array_equal(pixels[..., -1], 255 - 255 * np.eye(4))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(13_000, 13_000), (60_000, 60_000), (70_000, 1)])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, size):
    (tmp_path / "a.png").write_bytes(png_bytes(*size, 8, 0, b""))
    with pytest.raises(InputError, match="limit of 150,000,000 pixels"):
        data.read_image(tmp_path / "a.png", SHAPE)


def test_only_regular_files_in_raster_formats_are_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    write_image(tmp_path / "script.png", format="EPS")
    (batch,) = data.read_images([tmp_path / "pipe.png", tmp_path / "script.png"], SHAPE)
    assert batch.x.shape == (0, *SHAPE)
    assert "not a regular file" in batch.errors[0] and "not in a format that is read" in batch.errors[1]


def test_batches_are_in_order_and_read_only_a_little_ahead(tmp_path):
    paths = [str(write_image(tmp_path / f"{i}.png", i)) for i in range(3)] + [str(tmp_path / "gone.png")]
    waiting = iter(paths * 1000)
    batches = data.read_images(waiting, SHAPE, batch_size=6)
    batch = next(batches)
    batches.close()
    assert (batch.x[:, 0, 0, 0].tolist(), batch.paths) == ([0, 1, 2, 0, 1], paths[:3] + paths[:2])
    assert batch.errors == [f"{paths[3]}: No such file or directory"]
    assert len(list(waiting)) > 3500


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((784,), {}, "need an input of"),
        ((4, 4, 2), {}, "need an input of"),
        ((100_000, 4, 3), {}, "sides of 1 to 8192"),
        (SHAPE, {"rule": "later"}, "rule 'later'"),
        (SHAPE, {"batch_size": 0}, "at least 1"),
    ],
)
def test_wrong_arguments_are_refused(shape, options, message):
    with pytest.raises(InputError, match=message):
        next(data.read_images([], shape, **options))


@pytest.mark.parametrize("ink", [255, 245])
def test_a_white_drawing_on_a_transparent_ground_is_white_on_black(tmp_path, ink):
    drawing = np.full((4, 4, 4), ink, np.uint8)
    drawing[..., 3] = 255 * np.eye(4)
    np.testing.assert_array_equal(read_back(tmp_path, Image.fromarray(drawing), "a.png")[..., 0], ink * np.eye(4))


def test_an_alpha_channel_that_hides_everything_is_ignored(tmp_path):
    image = Image.fromarray(noise(*SHAPE))
    image.putalpha(0)
    np.testing.assert_array_equal(read_back(tmp_path, image, "a.png"), noise(*SHAPE))


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (97, 61), (40, 40), (41, 300)])
@pytest.mark.parametrize(("share", "shorter"), [(1, 56), (0.875, 64), (0.95, 58), (56 / 61, 61)])
def test_cropping_gives_the_middle_of_the_picture_scaled_by_its_shorter_side(size, share, shorter):
    photo = Image.fromarray(noise(size[1], size[0], 3))
    scaled = np.asarray(photo.resize([int(shorter * side / min(size)) for side in size], Image.Resampling.BICUBIC))
    top, left = (round((side - 56) / 2) for side in scaled.shape[:2])
    pixels = data.read_image(photo, (56, 56, 3), ImageFit("crop", "bicubic", share))
    np.testing.assert_array_equal(pixels, scaled[top : top + 56, left : left + 56])


def test_cropping_a_thin_strip_scales_only_its_middle():
    strip = np.zeros((1, 60_000), np.uint8)
    strip[:, 29_990:30_010] = 200
    np.testing.assert_array_equal(data.read_image(Image.fromarray(strip), (500, 500, 1), ImageFit("crop")), 200)


def test_arrays_are_cropped_as_files_are_even_at_the_size_of_the_input(tmp_path):
    x, fit = noise(2, 8, 8, 3), ImageFit("crop", share=0.5)
    np.savez(tmp_path / "set.npz", x=x, y=[0, 1])
    expected = data.read_image(Image.fromarray(x[1]), (8, 8, 3), fit)
    np.testing.assert_array_equal(data.load(tmp_path / "set.npz", (8, 8, 3), fit=fit).train.x[1], expected)
    assert (expected != x[1]).any()


def test_paths_bytes_and_pil_images_give_the_same_pixels_and_are_left_as_they_are(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / "a.jpg"
    Image.fromarray(noise(6, 9, 3)).save(path, exif=exif)
    with Image.open(path) as image:
        (batch,) = data.read_images([path, path.read_bytes(), b"junk", image, 7], (9, 6, 3))
        assert (image.size, image.getexif()[0x0112]) == ((9, 6), 6)
        np.testing.assert_array_equal(batch.x, [np.rot90(np.asarray(image), -1)] * 3)
    assert batch.paths == [str(path), "image 1", "image 3"]
    assert batch.errors[0].startswith("image 2: damaged") and batch.errors[1].endswith("not int")


def test_an_iphones_photo_comes_out_upright(tmp_path):
    """The file holds this picture on its side, with the turn that a phone records. pi-heif cannot write one."""
    upright = np.kron([[0, 50, 100], [150, 200, 250]], np.ones((32, 32)))
    (tmp_path / "a").mkdir()
    (tmp_path / "a/IMG_1.HEIC").write_bytes((Path(__file__).parent / "turned.heic").read_bytes())
    np.testing.assert_allclose(data.load_split(tmp_path).x[0, ..., 1], upright, atol=3)
