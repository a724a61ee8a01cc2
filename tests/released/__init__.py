"""Files that released versions wrote, and the data that they were trained on. Never write them anew."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

FORMAT_1 = Path(__file__).parent / "format-1"
CLASSES = ("across", "down", "flat")


def pictures():
    """Sixty 8x8 pictures and their labels, from arithmetic alone, so that no library's version can change them."""
    n, row, column, channel = np.ogrid[:60, :8, :8, :3]
    noise = (n * 7919 + row * 104729 + column * 1299709 + channel * 15485863) ** 2 % 9973 % 120
    stripes = np.where(n % 3 == 0, row % 2, np.where(n % 3 == 1, column % 2, 0))
    return (noise + 100 * stripes).astype(np.uint8), np.arange(60) % 3


def table():
    """Fifty rows of three features, and their targets."""
    x = (np.arange(150).reshape(50, 3) ** 2 * 7919 % 1009 / 100).astype(np.float32)
    return x, x @ np.array([[1], [-2], [0.5]], np.float32) + 20


def write_data(folder):
    for number, (picture, label) in enumerate(zip(*pictures(), strict=True)):
        (folder / "photos" / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / "photos" / CLASSES[label] / f"{number}.png")
    x, y = table()
    np.savez(folder / "table.npz", x=x, y=y)


def unpack(folder):
    """Copies the format-1 runs into the folder, beside their data."""
    shutil.copytree(FORMAT_1, folder, dirs_exist_ok=True)
    write_data(folder)
    return folder
