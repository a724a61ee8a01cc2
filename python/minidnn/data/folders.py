"""Class folders, with or without splits above them."""

from collections.abc import Container
from dataclasses import replace
from itertools import combinations

import numpy as np

from minidnn.data.parts import Part, Stored, listed, split_named, warn, words_of
from minidnn.data.tree import Folder
from minidnn.errors import InputError

_PLACE_WORDS = {"image", "images", "img", "imgs", "photos", "masks", "data", "part", "batch"}


def read_class_folders(top: Folder, format_1: bool = False) -> Stored:
    """The splits under `top`. Class folders with no split above them are all training data.

    With `format_1`, folders that a run has already taken for classes stay classes.
    """
    if top.dangling and not format_1:
        raise InputError(f"{top.dangling[0]} is a link to a folder that is not there; mend or remove the link")
    root = _unwrapped(top)
    splits = _split_folders(root)
    if splits:
        for folder in root.folders:
            if folder not in splits.values():
                warn(f"{folder.path} is left out: it is not named train, val, valid, validation or test")
    elif root.images or root.folders:
        if not format_1:
            _check_not_splits(root)
        splits = {"train": root}
    classes = _names(_inside(splits["train"], ())) if "train" in splits else set()
    splits = {name: _inside(folder, () if name == "train" else classes) for name, folder in splits.items()}
    if "test" in splits and not splits["test"].folders and len(splits) > 1:
        unlabelled = splits.pop("test")
        if splits.get("train", root).folders:
            warn(f"{unlabelled.path} is left out: its images are not in class folders")
    parts = {name: _part(folder, format_1) for name, folder in splits.items()}
    return Stored(parts, top.files - sum(len(part.labels) for part in parts.values()))


def has_classes(top: Folder) -> bool:
    """Whether the folders are named like classes, and not like places for images that a table labels."""
    root = _unwrapped(top)
    try:
        splits = _split_folders(root)
    except InputError:
        return False
    names = _names(_inside(splits.get("train") or next(iter(splits.values()), root), ()))
    if len(names) < 2:
        return False
    # Such as images and masks, or skin_images_part_1 and skin_images_part_2; but not cat_images and dog_images.
    words = [set(words_of(name)) for name in names]
    common = set.intersection(*words)
    places = [each for each in words if each & _PLACE_WORDS and each <= common | _PLACE_WORDS]
    return 2 * len(places) < len(names)


def _names(folder: Folder) -> set[str]:
    return {inner.path.name for inner in folder.folders}


def _split_of(folder: Folder) -> str | None:
    """The split it is named after. One without folders inside could be a class, such as `slow_train`."""
    split, other_words = split_named(folder.path.name)
    return split if folder.folders or not other_words else None


def _unwrapped(folder: Folder) -> Folder:
    """The folder that matters, below those that hold nothing but one more, as an unpacked archive does."""
    inner = folder
    while len(inner.folders) == 1:
        (only,) = inner.folders
        if _split_of(only) and sum(bool(_split_of(each) and each.folders) for each in only.folders) < 2:
            break
        inner = only
    return inner if inner.folders else folder


def _inside(split: Folder, classes: Container[str]) -> Folder:
    """Where a split's class folders are: in it, or further down, as in seg_train/seg_train."""
    inner = split
    while len(inner.folders) == 1 and inner.folders[0].path.name not in classes:
        inner = inner.folders[0]
        if inner.path.name == split.path.name:
            split = inner
    return inner if inner.folders else split


def _split_folders(root: Folder) -> dict[str, Folder]:
    named = {folder: name for folder in root.folders if (name := _split_of(folder))}
    # Names that differ in the split alone, such as seg_train and seg_test, are no classes.
    mentions = [(folder, *found) for folder in root.folders if (found := split_named(folder.path.name))[0]]
    for (one, split, words), (other, other_split, other_words) in combinations(mentions[:100], 2):
        if split and other_split and split != other_split and words == other_words:
            named |= {one: split, other: other_split}
    # Beside `bus` and `car`, a `train` that holds pictures is a class.
    if len(named) < len(root.folders) and len(set(named.values())) < 2 and not any(each.folders for each in named):
        return {}
    if len(named) == 1 < len(root.folders):
        (lone,) = named
        other = next(folder for folder in root.folders if folder is not lone)
        raise InputError(
            f"{lone.path} could be a split, or a class like '{other.path.name}' beside it. If it is a split, give "
            "it as the source; if it is a class, move the images out of its folders, or rename it"
        )
    splits: dict[str, Folder] = {}
    for folder, name in named.items():
        if splits.setdefault(name, folder) is not folder:
            raise InputError(f"{splits[name].path} and {folder.path} are both the {name} split; keep one")
    return splits


def _check_not_splits(root: Folder) -> None:
    """Refuses folders that all hold the same folders, as splits do under names that are not known."""
    inner = [_names(_inside(folder, ())) for folder in root.folders if not folder.images]
    if len(inner) < max(2, len(root.folders)):
        return
    least, most = min(inner, key=len), max(inner, key=len)
    if all(len(names) > 1 and names <= most for names in inner) and not any(split_named(name)[0] for name in most):
        raise InputError(
            f"{root.path}: {listed(sorted(_names(root)), 5)} could be splits or classes, since each holds "
            f"{listed(sorted(least), 5)}. If they are splits, name them train, val and test; if they are "
            "classes, move them into a folder named train"
        )


def _without_copies(folder: Folder, classes: set[str]) -> Folder | None:
    """What is left of a class folder when any copy of the set in it, known by its folders' names, is taken out."""
    shared = _names(folder) & classes
    # The classes 1 and 2 may each hold the batches 1 and 2.
    if len(shared) > 1 and not all(name.isdigit() for name in (*shared, folder.path.name)):
        warn(f"{folder.path} looks like a copy of the set, so its folders are left out")
        return replace(folder, folders=[]) if folder.path.name in shared and folder.images else None
    kept = [rest for inner in folder.folders if (rest := _without_copies(inner, classes))]
    return replace(folder, folders=kept) if kept or folder.images else None


def _part(split: Folder, format_1: bool) -> Part:
    for folder in split.folders:
        if len({_split_of(inner) for inner in folder.folders} - {None}) > 1:
            raise InputError(
                f"{folder.path} holds splits, which as one class would all be trained on; give that folder as the "
                "source, or put the splits above the classes, as in train/cat and test/cat"
            )
    folders = split.folders
    if not format_1:
        classes = _names(split)
        folders = [rest for folder in folders if (rest := _without_copies(folder, classes))]
    if not folders:
        raise InputError(
            f"{split.path}: its images have no classes; put each in a folder named after its class, "
            f"such as {split.path / 'cat'}, or give a table of their labels"
        )
    if split.images:
        warn(f"{split.path}: images in no class folder are left out ({len(split.images)})")
    for path in split.empty:
        warn(f"{path} is not a class: it holds no images")
    images = [list(folder.all_images()) for folder in folders]
    # As objects, each label costs a pointer however long its name is.
    labels = np.array([folder.path.name for folder in folders], object).repeat([len(each) for each in images])
    return Part(str(split.path), labels, tuple(path for each in images for path in each))
