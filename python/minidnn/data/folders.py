"""Finding image files: in class folders, with or without splits, and loose."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from minidnn.data.images import SUFFIXES
from minidnn.data.parts import SPLIT_WORDS, Part, natural_key, warn
from minidnn.errors import InputError
from minidnn.util.files import StrPath

MAX_DEPTH = 64
_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}


@dataclass(frozen=True, eq=False)
class _Folder:
    """A folder's own images, and those of its folders that have some at any depth."""

    path: Path
    images: list[str]
    folders: list["_Folder"]
    empty: list[Path]

    def all_images(self) -> Iterator[str]:
        yield from self.images
        for folder in self.folders:
            yield from folder.all_images()

    def split(self) -> str | None:
        """The split it is named after. With folders inside, a part of the name is enough, as in `training_set`."""
        name = self.path.name.lower()
        words = re.findall("[a-z]+", name) if self.folders else [name]
        splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
        return splits.pop() if len(splits) == 1 else None


def find_images(paths: Iterable[StrPath]) -> list[str]:
    """Each file as it is given, and the images in each folder and below it, in natural order."""
    found: list[str] = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if not os.path.lexists(path):
            raise InputError(f"{path}: no such file or folder")
        images = list(_scan(Path(path)).all_images()) if Path(path).is_dir() else [os.fspath(path)]
        if not images:
            raise InputError(f"{path}: no images in this folder or below it (looked for {', '.join(SUFFIXES)})")
        found += images
    return found


def read_class_folders(path: Path) -> dict[str, Part]:
    """The splits under `path`. Class folders with no split above them are all training data."""
    root = _scan(path)
    splits = _split_folders(root)
    if not splits:
        return {"train": _part(root)} if root.images or root.folders else {}
    for folder in root.folders:
        if folder not in splits.values():
            warn(f"{folder.path} is left out: it is not named train, val, valid, validation or test")
    if "test" in splits and not splits["test"].folders:
        warn(f"{splits.pop('test').path} is left out: its images are not in class folders")
    return {name: _part(folder) for name, folder in splits.items()}


def _split_folders(root: _Folder) -> dict[str, _Folder]:
    named = {folder: name for folder in root.folders if (name := folder.split())}
    # Beside `bus` and `car`, a `train` that holds pictures is a class.
    if len(named) < len(root.folders) and not any(folder.folders for folder in named):
        return {}
    if len(named) == 1 < len(root.folders):
        (split,) = named
        other = next(folder for folder in root.folders if folder is not split)
        raise InputError(
            f"{split.path} could be a split, or a class like '{other.path.name}' beside it. If it is a split, give "
            "it as the source; if it is a class, move the images out of its folders, or rename it"
        )
    splits: dict[str, _Folder] = {}
    for folder, name in named.items():
        if splits.setdefault(name, folder) is not folder:
            raise InputError(f"{splits[name].path} and {folder.path} are both the {name} split; keep one")
    return splits


def _part(split: _Folder) -> Part:
    if not split.folders:
        raise InputError(
            f"{split.path}: its images have no classes; put each in a folder named after its class, "
            f"such as {split.path / 'cat'}"
        )
    for folder in split.folders:
        if len({inner.split() for inner in folder.folders} - {None}) > 1:
            raise InputError(
                f"{folder.path} holds splits, which as one class would all be trained on; give that folder as the "
                "source, or put the splits above the classes, as in train/cat and test/cat"
            )
    if split.images:
        warn(f"{split.path}: images in no class folder are left out ({len(split.images)})")
    for path in split.empty:
        warn(f"{path} is not a class: it holds no images")
    images = [list(folder.all_images()) for folder in split.folders]
    # As objects, each label costs a pointer however long its name is.
    labels = np.array([folder.path.name for folder in split.folders], object).repeat([len(each) for each in images])
    return Part(str(split.path), labels, tuple(path for each in images for path in each))


def _scan(path: Path, above: tuple[Path, ...] = ()) -> _Folder:
    real = path.resolve()
    if real in above:
        raise InputError(f"{path} is a link to a folder that contains it; remove the link")
    if len(above) > MAX_DEPTH:
        raise InputError(f"{path}: folders are nested more than {MAX_DEPTH} deep")
    try:
        with os.scandir(path) as listing:
            entries = [(entry.name, entry.path, entry.is_dir()) for entry in listing if not entry.name.startswith(".")]
    except OSError as error:
        raise InputError(f"{path}: cannot list this folder: {error.strerror}") from None
    entries.sort(key=lambda entry: natural_key(entry[0]))
    images = [child for name, child, is_folder in entries if not is_folder and name.lower().endswith(SUFFIXES)]
    children = [
        _scan(Path(child), (*above, real))
        for name, child, is_folder in entries
        if is_folder and name.lower() not in _SYSTEM_FOLDERS and not _is_run(Path(child))
    ]
    folders = [child for child in children if child.images or child.folders]
    return _Folder(path, images, folders, [child.path for child in children if not (child.images or child.folders)])


def _is_run(folder: Path) -> bool:
    """Training inside a data folder leaves plots there, which must not become a class in the next run."""
    return all(os.path.lexists(folder / name) for name in ("config.yaml", "metrics.csv"))
