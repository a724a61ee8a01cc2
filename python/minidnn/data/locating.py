"""From the names in a table to image files, which may lack their suffix or their folder."""

import os
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from minidnn.data.decoding import SUFFIXES
from minidnn.data.parts import split_named
from minidnn.data.tree import Folder, scan
from minidnn.errors import InputError

Match = tuple[str, str]  # A file, and the folder from which the name leads to it.


class Locator:
    """Finds names among the images below `root`, which is searched only if need be."""

    def __init__(self, root: Path, scanned: Folder | None = None) -> None:
        self.root, self._scanned = root, scanned
        self._prefix = f"{root}/".replace("//", "/")
        self._indexes: dict[int, dict[str, list[Match]]] = {}

    def share_found(self, names: Sequence[str]) -> float:
        found = [
            name
            for name in map(_tidy, names)
            if (os.access(self.root / name, os.F_OK) and is_image_name(name)) or self._matches(name)
        ]
        return len(found) / len(names)

    def locate(self, names: Sequence[str], split: str, where: Callable[[int], str]) -> list[str | None]:
        """Each name's file, or None. Of several folders that have a name, that of `split` is meant."""
        names = [_tidy(name) for name in names]
        direct = [name if name.startswith("/") else self._prefix + name for name in names]
        there = list(map(os.path.isfile, direct))
        if all(there):
            return list(direct)
        matches = {
            name: [(path, "")] if found else self._matches(name)
            for name, path, found in zip(names, direct, there, strict=True)
        }
        wrong = _wrong_folders(list(matches.values()), split)
        paths: list[str | None] = []
        for row, name in enumerate(names):
            files = [path for path, folder in matches[name] if folder not in wrong]
            if len(files) > 1:  # Then the spelling decides: 7.png and 007.png may both be there.
                ending = f"/{name}"
                files = [
                    path for path in files if ending in (path[-len(ending) :], _stem(path)[-len(ending) :])
                ] or files
            if len(files) > 1:
                raise InputError(
                    f"{where(row)}: {name!r} could be {files[0]} or {files[1]}; write the whole name in the table, "
                    "or name the folder with data.image_folder"
                )
            paths.append(files[0] if files else None)
        return paths

    def folder_split(self, path: str) -> str | None:
        """The split that a file's folders are named after."""
        return _split_of(self._below(path).rpartition("/")[0])

    @cached_property
    def _images(self) -> list[tuple[str, list[str]]]:
        folder = self._scanned or scan(self.root, searching=True)
        return [(path, self._below(path).split("/")) for path in folder.all_images()]

    def _below(self, path: str) -> str:
        return path.removeprefix(self._prefix)

    def _matches(self, name: str) -> list[Match]:
        depth = name.count("/") + 1
        if depth not in self._indexes:
            index = self._indexes[depth] = {}
            for path, pieces in self._images:
                if len(pieces) >= depth:
                    tail, match = "/".join(pieces[-depth:]), (path, "/".join(pieces[:-depth]))
                    index.setdefault(_loose(tail), []).append(match)
                    index.setdefault(_loose(_stem(tail)), []).append(match)
        return self._indexes[depth].get(_loose(name), [])


def is_image_name(name: str) -> bool:
    return name.strip().lower().endswith(SUFFIXES)


def _tidy(name: str) -> str:
    name = name.strip().replace("\\", "/").replace("\0", " ")
    return posixpath.normpath(name) if name else ""


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _loose(name: str) -> str:
    """One spelling for what file systems and spreadsheets change: letter case, accents, and a number's zeros."""
    name = unicodedata.normalize("NFC", name).casefold()
    number = name.removesuffix(".0")
    return number.lstrip("0") or "0" if number.isdecimal() else name


def _split_of(folder: str) -> str | None:
    return next((split for name in folder.split("/") if (split := split_named(name)[0])), None)


def _wrong_folders(matches: list[list[Match]], split: str) -> set[str]:
    """The folders that have some of the names by chance. Their files must not stand in for missing ones."""
    hits = Counter(folder for candidates in matches for _, folder in candidates)
    contested = {folder for candidates in matches if len(candidates) > 1 for _, folder in candidates}
    splits = {folder: _split_of(folder) for folder in hits}
    wrong = set()
    if split in splits.values():
        wrong = {folder for folder in hits if splits[folder] not in (None, split)}
    elif not split and len({splits[folder] for folder in contested}) > 1 and "train" in splits.values():
        wrong = {folder for folder in contested if splits[folder] not in (None, "train")}
    rivals = contested - wrong
    most = max((hits[folder] for folder in rivals), default=0)
    # Only a folder that has most of the table can outvote another: a/1.png and b/1.png are otherwise equals.
    return wrong | {folder for folder in rivals if 2 * hits[folder] < most > len(matches) / 2}
