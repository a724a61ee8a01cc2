"""Matplotlib's figures, in files and in notebooks."""

import io
import warnings
from pathlib import Path

import matplotlib.figure

from minidnn.errors import InputError
from minidnn.util.files import StrPath, write_atomically


class Figure(matplotlib.figure.Figure):
    """One that a notebook shows, though pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        return _render(self, "png")


def save(figure: matplotlib.figure.Figure, path: StrPath) -> None:
    """Write it atomically, in the format that the suffix names, or as PNG."""
    kind, known = Path(path).suffix[1:].lower() or "png", figure.canvas.get_supported_filetypes()
    if kind not in known:
        raise InputError(f"{path}: a plot's name must end in one of {', '.join(known)}")
    write_atomically(path, _render(figure, kind))


def _render(figure: matplotlib.figure.Figure, kind: str) -> bytes:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # Drawn as a box.
        figure.savefig(image, format=kind, dpi=110)
    return image.getvalue()
