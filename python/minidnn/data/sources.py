"""Which reader a name or a path needs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from minidnn.data import named
from minidnn.data.archives import is_archive, unpacked_archive
from minidnn.data.binary import read_binary_folder, reading
from minidnn.data.folders import has_classes, read_class_folders
from minidnn.data.locating import Locator
from minidnn.data.npz import read_npz
from minidnn.data.parquet import read_parquet
from minidnn.data.parts import Source, Stored, Task, listed, split_named, words_of
from minidnn.data.sheet import TABLE_SUFFIXES
from minidnn.data.tables import read_tables
from minidnn.data.tree import Folder, listing, scan
from minidnn.errors import InputError

_LABEL_TABLES = {"labels", "label", "annotations", "metadata"}
_OTHER_TABLES = {"submission", "solution"}


def is_named(source: Source) -> bool:
    return isinstance(source.path, str) and source.path in named.SETS


def read_source(source: Source, task: Task | None, progress: bool, format_1: bool = False) -> Stored:
    if is_named(source):
        return _read_named(str(source.path), progress)
    with reading(source.path, RuntimeError):
        path = Path(source.path).expanduser()
        if not source.path or not path.exists():
            names = ", ".join(named.NAMES)
            raise InputError(f"data source {str(source.path)!r} is no file or folder, and none of {names}")
        stored = _Reader(source, task, progress, format_1).read(path)
    if not stored.parts:
        raise InputError(
            f"{path}: found no labelled data; give a folder with a folder of images for each class, a CSV table, "
            "Parquet files, an .npz file, a folder of IDX, STL-10 or CIFAR-10 files (the binary version), or a zip or "
            "tar archive of one of these"
        )
    return stored


def _read_named(name: str, progress: bool) -> Stored:
    folder = named.PACKAGED_MNIST if name == "mnist" else named.download(name, progress=progress)
    names = dict(enumerate(named.SETS[name].classes, named.SETS[name].first_label))
    parts = read_binary_folder(folder)
    return Stored({split: replace(part, names=names, official=True) for split, part in parts.items()})


class _Reader:
    def __init__(self, source: Source, task: Task | None, progress: bool, format_1: bool) -> None:
        self._source, self._task, self._progress, self._format_1 = source, task, progress, format_1
        self._archive: Path | None = None

    def read(self, path: Path) -> Stored:
        suffix = path.suffix.lower()
        if path.is_dir():
            return self._folder(path)
        if not path.is_file():
            return Stored({})
        if suffix == ".npz":
            return Stored(read_npz(path))
        if suffix == ".parquet":
            return read_parquet([path], self._source, self._task, self._progress)
        if suffix in TABLE_SUFFIXES:
            return self._tables({"train": path}, None)
        if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
            raise InputError(f"{path}: a workbook is not read; save its sheet as 'CSV UTF-8'")
        if is_archive(path.name):
            if self._archive:  # Each level could multiply the size again.
                raise InputError(f"{self._archive}: it holds another archive, {path.name}; unpack the outer one")
            self._archive = path
            return self._folder(unpacked_archive(path, self._progress))
        return Stored({})

    def _folder(self, path: Path) -> Stored:
        if parts := read_binary_folder(path):
            return Stored(parts)
        top = scan(path)
        if self._format_1:
            return read_class_folders(top, format_1=True)
        tables = [file for file in top.others if file.suffix.lower() in TABLE_SUFFIXES]
        tables = [file for file in tables if not _OTHER_TABLES.intersection(words_of(file.stem))]
        if has_classes(top) and not (tables and (self._source.label_columns or self._source.file_column)):
            stored = read_class_folders(top)
            self._check_agreement(stored, tables, top)
            return stored
        if shards := [file for file in top.others if file.suffix.lower() == ".parquet"]:
            return read_parquet(shards, self._source, self._task, self._progress)
        if tables:
            return self._tables(_by_split(tables, path), top)
        if top.images or top.folders:
            return read_class_folders(top)
        files, folders = listing(path)
        inside = [Path(file) for file in files if is_archive(file.name) or file.name.lower().endswith(".npz")]
        return self.read((inside + folders)[0]) if len(inside + folders) == 1 else Stored({})

    def _tables(self, tables: dict[str, Path], top: Folder | None) -> Stored:
        locators: dict[Path, Locator] = {}
        placed = {}
        for split, table in tables.items():
            root = self._image_folder(table, top)
            scanned = top if top and top.path == root else None
            placed[split] = table, locators.setdefault(root, Locator(root, scanned))
        stored = read_tables(placed, self._source, self._task)
        used = {path for part in stored.parts.values() if isinstance(part.samples, tuple) for path in part.samples}
        if top is None or self._source.image_folder:
            return stored
        return replace(stored, passed_over=max(0, top.files - len(used) - len(tables)))

    def _image_folder(self, table: Path, top: Folder | None) -> Path:
        if self._source.image_folder is None:
            if top is None or any(Path(path).is_relative_to(table.parent) for path in top.all_images()):
                return table.parent
            # As labels/train.csv beside images/, or train.csv.zip beside train/.
            return self._archive.parent if self._archive and not (top.images or top.folders) else top.path
        given = Path(self._source.image_folder).expanduser()
        for place in (given, table.parent / given):
            if place.is_dir():
                return place
            if place.is_file() and is_archive(place.name):
                return unpacked_archive(place, self._progress)
        raise InputError(f"{given}: no such folder or archive (data.image_folder)")

    def _check_agreement(self, folders: Stored, tables: Sequence[Path], top: Folder) -> None:
        """Refuses folders that only look like classes, beside a table that gives their images other labels."""
        named = [file for file in tables if file.stem.lower() in ("train", "labels", "train_labels")]
        if not named or "train" not in folders.parts:
            return
        try:
            part = self._tables({"train": named[0]}, top).parts.get("train")
        except InputError:
            return
        own = folders.parts["train"]
        if part is None or not isinstance(part.samples, tuple) or not isinstance(own.samples, tuple):
            return
        classes = dict(zip(own.samples, own.labels.tolist(), strict=True))
        labelled = zip(part.samples, part.labels.tolist(), strict=True)
        pairs = {(classes[path], str(label)) for path, label in labelled if path in classes}
        if not len(pairs) == len({name for name, _ in pairs}) == len({label for _, label in pairs}):
            raise InputError(
                f"{named[0]} gives other labels than the folders beside it do. For the table's, give it as the "
                "source; for the folders', rename or move the table"
            )


def _by_split(tables: list[Path], root: Path) -> dict[str, Path]:
    """The table of each split, known by its name or its folder's; or the one table of labels."""
    found: dict[str, list[Path]] = {}
    rest = []
    for table in tables:
        folder = table.parent.name if table.parent != root else ""
        if split := split_named(table.stem)[0] or split_named(folder)[0]:
            found.setdefault(split, []).append(table)
        else:
            rest.append(table)
    if "train" not in found and rest:
        found = {"train": [table for table in rest if _LABEL_TABLES.intersection(words_of(table.stem))] or rest}
    chosen = {}
    for split, files in found.items():
        plain = [file for file in files if not split_named(file.stem)[1]]
        if len(files) > 1 and len(plain) != 1:
            names = listed([str(file.relative_to(root)) for file in files], 5)
            raise InputError(f"{root}: which of {names} holds the labels? Give that table as the source")
        chosen[split] = (plain or files)[0]
    return chosen
