"""Finding the image files in a folder and below it."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from minidnn.data.decoding import SUFFIXES
from minidnn.data.parts import natural_key
from minidnn.errors import InputError
from minidnn.util.files import StrPath

MAX_DEPTH = 64
_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


@dataclass(frozen=True, eq=False)
class Folder:
    """A folder's own images, and those of its folders that have some at any depth."""

    path: Path
    images: list[str]
    folders: list["Folder"]
    empty: list[Path]
    files: int  # Of any kind, at any depth.
    others: list[Path]  # Tables and Parquet files, at any depth.
    dangling: list[str]  # Links to nothing, at any depth, that may have been folders.

    def all_images(self) -> Iterator[str]:
        yield from self.images
        for folder in self.folders:
            yield from folder.all_images()


def find_images(paths: Iterable[StrPath]) -> list[str]:
    """Each file as it is given, and the images in each folder and below it, in natural order."""
    found: list[str] = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if not os.path.lexists(path):
            raise InputError(f"{path}: no such file or folder")
        images = list(scan(Path(path)).all_images()) if Path(path).is_dir() else [os.fspath(path)]
        if not images:
            raise InputError(f"{path}: no images in this folder or below it (looked for {', '.join(SUFFIXES)})")
        found += images
    return found


def listing(path: Path) -> tuple[list[os.DirEntry[str]], list[Path]]:
    """A folder's files and its folders, in natural order, without what systems and minidnn's runs leave there."""
    try:
        with os.scandir(path) as found:
            entries = [entry for entry in found if not entry.name.startswith(".")]
        entries.sort(key=lambda entry: natural_key(entry.name))
        files = [entry for entry in entries if not entry.is_dir()]
        folders = [Path(entry) for entry in entries if entry.is_dir() and entry.name.lower() not in _SYSTEM_FOLDERS]
    except OSError as error:
        raise InputError(f"{path}: cannot list this folder: {error.strerror}") from None
    return files, [folder for folder in folders if not _is_run(folder)]


def scan(path: Path, searching: bool = False, above: tuple[Path, ...] = ()) -> Folder:
    """When `searching` for certain files, a folder that cannot be listed is passed over."""
    real = path.resolve()
    try:
        if real in above:
            raise InputError(f"{path} is a link to a folder that contains it; remove the link")
        if len(above) > MAX_DEPTH:
            raise InputError(f"{path}: folders are nested more than {MAX_DEPTH} deep")
        files, inner = listing(path)
    except InputError:
        if not (searching and above):
            raise
        files, inner = [], []
    images = [file.path for file in files if file.name.lower().endswith(SUFFIXES)]
    links = [file.path for file in files if file.is_symlink() and not file.name.lower().endswith(SUFFIXES)]
    # Among images, a link called notes.txt was a file. Among folders, one called st.bernard may have been a class.
    dangling = [link for link in links if not Path(link).exists() and (inner or not Path(link).suffix)]
    others = [Path(file) for file in files if file.name.lower().endswith((".csv", ".tsv", ".parquet"))]
    children = [scan(child, searching, (*above, real)) for child in inner]
    return Folder(
        path,
        images,
        folders=[child for child in children if child.images or child.folders],
        empty=[child.path for child in children if not (child.images or child.folders)],
        files=len(files) + sum(child.files for child in children),
        others=others + [file for child in children for file in child.others],
        dangling=dangling + [link for child in children for link in child.dangling],
    )


def _is_run(folder: Path) -> bool:
    """Training inside a data folder leaves plots there, which must not become a class in the next run."""
    return all(os.path.lexists(folder / name) for name in ("config.yaml", "metrics.csv"))
