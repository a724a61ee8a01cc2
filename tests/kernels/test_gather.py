"""Gathering a batch from a data set, with normalisation and augmentation."""

import numpy as np
import pytest

from minidnn.ops import Stream
from minidnn.ops.launch import Launch
from minidnn.util import tensors
from tests import reference
from tests.kernels.harness import cases, check, normal, op
from tests.reference import f64


def _cropped(image, least, units):
    area = least + (1 - least) * units[0]
    width = np.clip(np.sqrt(area * (4 / 3) ** (2 * units[1] - 1)), area, 1)
    for axis, length, place in [(0, area / width, units[2]), (1, width, units[3])]:
        centres = np.arange(image.shape[axis]) + 0.5
        wanted = len(centres) * (1 - length) * place + centres * length
        weights = np.stack([np.interp(wanted, centres, pixel) for pixel in np.eye(len(centres))])
        image = np.moveaxis(np.tensordot(image, weights, (axis, 0)), -1, axis)
    return image


def _augmented(image, draws, flip=0, shift=0, cutout=0, brightness=0, contrast=0, crop=0, mixup=0):
    h, w, _ = image.shape
    units = (draws >> 8) / 2**24
    if crop:
        image = _cropped(image, crop, units[8:])
    down, right = (draws[1:3] * (2 * shift + 1) >> 32) - shift
    if units[0] < np.float32(flip):
        image = image[:, ::-1]
    image = image * (1 + contrast * (2 * units[6] - 1)) + brightness * (2 * units[7] - 1)
    framed = np.pad(image, [(shift, shift), (shift, shift), (0, 0)])
    image = framed[shift - down : shift - down + h, shift - right : shift - right + w]
    top, left = (draws[4:6] * [h, w] >> 32) - cutout // 2
    image[max(top, 0) : top + cutout, max(left, 0) : left + cutout] = 0
    return image


def expected_gather(source, order=None, *, channels=None, scale=1, shift=0, augment=None, stream=None):
    (y,) = f64(source if order is None else source[order])
    y = np.broadcast_to(y, (*y.shape[:3], channels or y.shape[3])) * scale + shift
    augment = augment or {}
    if stream is None:
        return {"y": y[:, :, ::-1] if augment.get("flip") == 1 else y}
    key, step, first = stream
    draws = np.concatenate([reference.philox(key, call, 0, first + np.arange(len(y)), step) for call in range(3)])
    y = np.stack([_augmented(image, own, **augment) for image, own in zip(y, draws.T, strict=True)])
    return {"y": reference.mixed(y, augment.get("mixup"), stream)}


@op(expected_gather)
def gather(rng, source, n=6, channels=None, floats=False, **rest):
    values = normal(rng, *source) * 60 + 128 if floats else rng.integers(256, size=source, dtype=np.uint8)
    c = channels or source[3]
    normalisation = {"scale": np.float32(rng.uniform(0.01, 0.02, c)), "shift": normal(rng, c) - 1}
    return {"source": values, "order": rng.integers(source[0], size=n), "channels": channels} | normalisation | rest


PHOTOS = {"source": (5, 9, 11, 3)}
DRAWN = PHOTOS | {"n": 24, "stream": Stream(key=0xFEDCBA9876543210, step=11, first=5)}
UNCROPPED = {"flip": 0.5, "shift": 2, "cutout": 4, "brightness": 0.3, "contrast": 0.4}
EVERYTHING = UNCROPPED | {"crop": 0.2, "mixup": 0.8}
CASES = cases(
    gather,
    {
        **{f"{c}ch": {"source": (7, 5, 7, c)} for c in (1, 2, 3, 4, 8, 19)},
        "grey-repeated": {"source": (4, 28, 28, 1), "channels": 3},
        "grey-repeated-widely": {"source": (4, 3, 5, 1), "channels": 21},
        "floats": PHOTOS | {"floats": True},
        "floats-repeated": {"source": (4, 5, 3, 1), "channels": 3, "floats": True},
        "features": {"source": (50, 1, 1, 301), "floats": True, "n": 33},
        "one-value": {"source": (1, 1, 1, 1), "n": 1},
        "mirrored": PHOTOS | {"augment": {"flip": 1}},
        "no-stream-no-draws": PHOTOS | {"augment": EVERYTHING},
        "stream-but-no-augmentation": DRAWN,
        **{name: DRAWN | {"augment": {name: amount}} for name, amount in EVERYTHING.items()},
        "odd-cutout": DRAWN | {"augment": {"cutout": 3}},
        "past-the-image": DRAWN | {"augment": {"shift": 12, "cutout": 13}},
        "crop-of-the-whole": DRAWN | {"augment": {"crop": 1}},
        "crop-of-one-pixel": DRAWN | {"source": (5, 1, 1, 4), "augment": {"crop": 0.1}},
        "mixup-with-a-row-over": DRAWN | {"n": 7, "augment": {"mixup": 1}},
        "uncropped": DRAWN | {"augment": UNCROPPED},
        "uncropped-grey": DRAWN | {"source": (5, 12, 7, 1), "channels": 3, "augment": UNCROPPED},
        "uncropped-floats": DRAWN | {"source": (5, 6, 7, 10), "floats": True, "augment": UNCROPPED},
        "everything": DRAWN | {"augment": EVERYTHING},
        "everything-grey": DRAWN | {"source": (5, 12, 7, 1), "channels": 3, "augment": EVERYTHING},
        "everything-floats": DRAWN | {"source": (5, 6, 7, 10), "floats": True, "augment": EVERYTHING},
    },
)
LONG_CASES = cases(gather, {"batch-66000": {"source": (70_000, 1, 1, 1), "n": 66_000}})
MID_CASES = cases(gather, {"mid": DRAWN | {"source": (20, 96, 96, 3), "augment": EVERYTHING}})


@pytest.mark.parametrize("case", CASES + LONG_CASES, ids=str)
def test_gather(target, case):
    assert check(case, target)


@pytest.mark.parametrize("case", MID_CASES, ids=str)
def test_mid_sized(hardware, case):
    assert check(case, hardware)


def test_a_source_past_2_to_the_32_elements(target):
    """Only three images are ever touched, so the rest costs no memory where zero pages come lazily."""
    launch = Launch(target.backend, target.precision)
    image = (8, 8, 4)
    order = [2**23, 2**24 + 1, 1]  # At elements 2^31 and 2^32 + 256, and where 32 bits would wrap the latter to.
    shape = (max(order) + 1, *image)
    try:
        buffer = launch.device.allocate(tensors.nbytes("u8", shape))
    except MemoryError:
        pytest.skip("no room for 4 GiB")
    images = np.random.default_rng(0).integers(256, size=(3, *image), dtype=np.uint8)
    for sample, values in zip(order, images, strict=True):
        buffer.view(sample * values.size, "u8", (1, *image)).write(values)
    results = launch.run(
        "Gather",
        source=buffer.view(0, "u8", shape),
        batch=launch.batch(order, shape[0])[0],
        channels=4,
        scale=launch.put(np.ones(4), "f32"),
        shift=launch.put(np.zeros(4), "f32"),
        y=launch.result("y", images.shape),
    )
    assert np.array_equal(results["y"], images)
