"""Whether to mirror images is decided from the data."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from minidnn.data import Split
from minidnn.study.mirrors import mirroring_matters

ARROW = np.array([(-1, -0.2), (0.2, -0.2), (0.2, -0.6), (1, 0), (0.2, 0.6), (0.2, 0.2), (-1, 0.2)])
RIGHT, DOWN, LEFT, UP = np.arange(4) * np.pi / 2


def arrows(turns, count, seed, side=32):
    """Of any colour, size and place, on a noisy ground. The class is the index of the turn."""
    rng, y = np.random.default_rng(seed), np.arange(count * len(turns)) % len(turns)
    x = (rng.integers(130, 230, (len(y), 1, 1, 3)) + rng.integers(25, size=(len(y), side, side, 3))).astype(np.uint8)
    for row, label in enumerate(y):
        turn, size = turns[label] + rng.normal(0, 0.15), rng.uniform(0.25, 0.4) * side
        rotation = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
        corners = ARROW @ rotation * size + rng.uniform(size, side - size, 2)
        picture = Image.fromarray(x[row])
        ImageDraw.Draw(picture).polygon(corners.ravel().tolist(), fill=tuple(rng.integers(100, size=3).tolist()))
        x[row] = picture
    return x, y


def scenes(count, seed):
    blotches = np.random.default_rng(seed).integers(256, size=(count, 6, 6, 3), dtype=np.uint8)
    return np.array([Image.fromarray(image).resize((32, 32)).filter(ImageFilter.SHARPEN) for image in blotches])


def matters(x, y):
    return mirroring_matters(Split("train", x, y))


@pytest.mark.parametrize("seed", range(3))
def test_left_and_right_are_noticed_and_up_and_down_are_not(seed):
    assert matters(*arrows([LEFT, RIGHT], 15, seed))
    assert matters(*arrows([UP, LEFT, DOWN, RIGHT], 20, seed))
    assert not matters(*arrows([UP, DOWN], 50, seed))
    assert not matters(*arrows([UP, DOWN, RIGHT], 50, seed))  # Its mirror image is no other class.


def test_two_mirrored_classes_among_many():
    x, y = arrows([LEFT, RIGHT], 40, seed=0)
    others, labels = scenes(1200, seed=0), 2 + np.arange(1200) % 60
    assert matters(np.concatenate([x, others]), np.concatenate([y, labels]))
    assert not matters(others, labels)


def test_several_labels_and_numbers():
    x, y = arrows([LEFT, RIGHT, UP], 25, seed=0)
    assert matters(x, np.eye(3, dtype=np.float32)[y])
    assert matters(x, np.array([[-1.0], [1.0], [0.0]])[y])
    assert not matters(x, x.mean(axis=(1, 2)))


@pytest.mark.parametrize("seed", range(5))
def test_a_watermark_or_several_shots_of_each_scene_are_no_reason(seed):
    x = scenes(20, seed).repeat(5, axis=0) // 2 + scenes(100, seed + 9) // 8
    x[:, 24:30, 2:12] = 255
    assert not matters(x, np.arange(100) // 5 % 2)


@pytest.mark.parametrize("shape", [(4, 1, 1, 1), (4, 2, 300, 5), (1, 8, 8, 3), (4, 7)])
def test_blank_tiny_and_flat_samples(shape):
    assert not matters(np.zeros(shape, np.uint8), np.arange(shape[0]) % 2)
