"""Writing a report into a folder that may hold the user's own files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from minidnn.errors import InputError
from minidnn.util.files import write_atomically
from minidnn.util.text import to_csv

if TYPE_CHECKING:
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


def opening(path: Path) -> bytes:
    """A file's first bytes, or none if there is no such file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(64)
