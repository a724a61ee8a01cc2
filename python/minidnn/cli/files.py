"""Writing reports and pictures into a folder that may hold the user's own files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minidnn.errors import InputError
from minidnn.util.files import atomic_file, write_atomically
from minidnn.util.text import to_csv

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from minidnn.util.figures import Figure

# How each report's table begins, in every version. A picture is a report's if the table of its name is.
_HEADERS = {
    "classes": b"name,samples,precision,recall,f1",
    "confusion": b"true \\ predicted,",
    "mistakes": b"sample,path,label,predicted,confidence",
    "gradients": b"label,name,",
}


def write_report(
    folder: Path, tables: Mapping[str, Sequence[Sequence[object]]], figures: Mapping[str, "Figure"]
) -> list[str]:
    """Write NAME.csv and NAME.png, over an earlier report but over nothing else. Returns the files' names."""
    from minidnn.util.figures import save

    files = [f"{name}.csv" for name in tables] + [f"{name}.png" for name in figures]
    for file in (folder / name for name in files):
        if file.exists() and not opening(file.with_suffix(".csv")).startswith(_HEADERS[file.stem]):
            raise InputError(f"{file} is not from an earlier report, so nothing was written; choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        write_atomically(folder / f"{name}.csv", to_csv(rows))
    for name, figure in figures.items():
        save(figure, folder / f"{name}.png")
    return sorted(files)


class HeatMaps:
    """Writes photos/cat/1.jpg's heat map as FOLDER/cat/1.jpg.heat.png, below the folder that all the images share."""

    def __init__(self, folder: Path, paths: Sequence[str]) -> None:
        self._folder = folder
        self._root = os.path.commonpath([Path(os.path.abspath(path)).parent for path in paths] or [folder])  # noqa: PTH100

    def write(self, paths: Sequence[str], images: "NDArray[Any]", heat: "NDArray[Any]") -> None:
        from minidnn.study import plots

        for path, image, values in zip(paths, images, heat, strict=True):
            file = self._folder / f"{os.path.relpath(path, self._root)}.heat.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(file) as opened:
                plots.heat_picture(image, values).save(opened, "PNG")


def opening(path: Path) -> bytes:
    """A file's first bytes, or none if there is no such file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(64)
