"""Which reader a name or a path needs."""

from dataclasses import replace
from pathlib import Path

from minidnn.data import named
from minidnn.data.binary import read_binary_folder, reading
from minidnn.data.folders import read_class_folders
from minidnn.data.npz import read_npz
from minidnn.data.parts import Source, Stored, Task
from minidnn.data.tree import scan
from minidnn.errors import InputError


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
        if path.is_dir():
            parts = read_binary_folder(path)
            stored = Stored(parts) if parts else read_class_folders(scan(path), format_1)
        else:
            stored = Stored(read_npz(path) if path.is_file() and path.suffix.lower() == ".npz" else {})
    if not stored.parts:
        raise InputError(
            f"{path}: found no labelled data; give a folder with a folder of images for each class, a folder of IDX, "
            "STL-10 or CIFAR-10 files (the binary version, unpacked), or an .npz file"
        )
    return stored


def _read_named(name: str, progress: bool) -> Stored:
    folder = named.PACKAGED_MNIST if name == "mnist" else named.download(name, progress=progress)
    names = dict(enumerate(named.SETS[name].classes, named.SETS[name].first_label))
    parts = read_binary_folder(folder)
    return Stored({split: replace(part, names=names, official=True) for split, part in parts.items()})
