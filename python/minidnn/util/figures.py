"""Writing Matplotlib's figures."""

import io
import warnings
from pathlib import Path

from matplotlib.figure import Figure

from minidnn.errors import InputError
from minidnn.util.files import StrPath, write_atomically


def save(figure: Figure, path: StrPath) -> None:
    """Write it atomically, in the format that the suffix names, or as PNG."""
    kind, known = Path(path).suffix[1:].lower() or "png", figure.canvas.get_supported_filetypes()
    if kind not in known:
        raise InputError(f"{path}: a plot's name must end in one of {', '.join(known)}")
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # Drawn as a box.
        figure.savefig(image, format=kind, dpi=110)
    write_atomically(path, image.getvalue())
