"""Data sets by name or path, and image files for prediction. Pillow, Pooch and Rich are imported on first use."""

from minidnn.data.dataset import Dataset, Rows, Split
from minidnn.data.hashing import sample_hashes
from minidnn.data.images import RESIZE_RULE, ImageBatch, read_image, read_images
from minidnn.data.loading import count_classes, describe, load, load_split
from minidnn.data.named import NAMES, download
from minidnn.data.parts import Source, Task
from minidnn.data.tree import find_images

__all__ = [
    "NAMES",
    "RESIZE_RULE",
    "Dataset",
    "ImageBatch",
    "Rows",
    "Source",
    "Split",
    "Task",
    "count_classes",
    "describe",
    "download",
    "find_images",
    "load",
    "load_split",
    "read_image",
    "read_images",
    "sample_hashes",
]
