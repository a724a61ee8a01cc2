"""The data sets that are known by name, and downloading them."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from minidnn.data.binary import plain_name
from minidnn.data.cache import cache_folder, locked
from minidnn.errors import InputError
from minidnn.util.files import StrPath, atomic_file
from minidnn.util.progress import progress_bar

PACKAGED_MNIST = Path(__file__).parent / "mnist"


@dataclass(frozen=True)
class NamedSet:
    address: str
    downloads: Mapping[str, str]  # File names under the address, with their SHA-256.
    classes: tuple[str, ...]
    members: tuple[str, ...] = ()  # The files to take out of the download, if it is an archive.
    first_label: int = 0


def _idx_files(*checksums: str) -> dict[str, str]:
    names = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
    return dict(zip(names, checksums, strict=True))


SETS = {
    "mnist": NamedSet(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        _idx_files(
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
        tuple("0123456789"),
    ),
    "fashion-mnist": NamedSet(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _idx_files(
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
        ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
    "cifar10": NamedSet(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
        ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
        members=(*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"),
    ),
    "stl10": NamedSet(
        "http://ai.stanford.edu/~acoates/stl10/",
        {"stl10_binary.tar.gz": "f31fd99273a1acb8609c8db427cebb1de3f71de77758cdc0e22956e1289b9866"},
        ("airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck"),
        members=("train_X.bin", "train_y.bin", "test_X.bin", "test_y.bin"),
        first_label=1,
    ),
}
NAMES = tuple(SETS)


def download(name: str, folder: StrPath | None = None, *, progress: bool = False) -> Path:
    """The folder that holds a named set, by default in the user's cache. Files that it lacks are downloaded."""
    if name not in SETS:
        raise InputError(f"unknown data set {name!r}; the names are {', '.join(NAMES)}")
    named = SETS[name]
    folder = cache_folder() / name if folder is None else Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if _missing(named, folder):
            with locked(folder / ".lock"):
                _complete(name, folder, progress)
    except OSError as error:
        raise InputError(
            f"cannot keep {name} in {folder}: {error.strerror}; set MINIDNN_CACHE to a folder that has room"
        ) from None
    return folder


def _missing(named: NamedSet, folder: Path) -> list[str]:
    present = {plain_name(path.name) for path in folder.iterdir()}
    return [file for file in named.members or named.downloads if plain_name(file) not in present]


def _complete(name: str, folder: Path, progress: bool) -> None:
    named = SETS[name]
    missing = _missing(named, folder)  # Another process may have done the work while this one waited.
    if not named.members:
        for file in missing:
            _fetch(name, file, folder, progress)
    elif missing:
        (file,) = named.downloads
        users_own = (folder / file).exists()
        _fetch(name, file, folder, progress)
        _unpack(folder / file, missing, progress)
        if not users_own:
            (folder / file).unlink()


def _fetch(name: str, file: str, folder: Path, progress: bool) -> None:
    import pooch  # type: ignore[import-untyped]

    named = SETS[name]
    try:
        with progress_bar(f"Downloading {file}", progress) as show:
            downloader = pooch.HTTPDownloader(progressbar=_PoochBar(show), chunk_size=1 << 16)
            # Pooch writes to a temporary file, which it keeps only if the checksum is right.
            pooch.retrieve(named.address + file, named.downloads[file], file, folder, downloader=downloader)
    except (OSError, ValueError) as error:
        cause = "what arrived has the wrong checksum" if type(error) is ValueError else _root_cause(error)
        wanted = named.downloads if named.members else _missing(named, folder)
        lines = [f"cannot download {name}: {cause}. To do without, put these files in {folder}:"]
        lines += [f"  {named.address}{each}" for each in wanted]
        if named.members:
            lines.append(f"or just these from inside it: {', '.join(named.members)}")
        raise InputError("\n".join(lines)) from None


def _root_cause(error: BaseException) -> str:
    """The system's own few words, from under the layers that the HTTP libraries wrap them in."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error)


def _unpack(archive: Path, members: list[str], progress: bool) -> None:
    """Copies files out by their last name alone, so no path in the archive decides where anything is written."""
    import tarfile

    with (
        progress_bar(f"Unpacking {archive.name}", progress),
        tarfile.open(archive, "r|gz", bufsize=1 << 16) as stream,
    ):
        for member in stream:
            name = PurePosixPath(member.name).name
            if name in members and (source := stream.extractfile(member)):
                with atomic_file(archive.with_name(name)) as file:
                    shutil.copyfileobj(source, file)


class _PoochBar:
    """Our progress bar, in the shape that Pooch calls."""

    def __init__(self, show: Callable[[int, int], None]) -> None:
        self.show, self.done, self.total = show, 0, 0

    def update(self, count: int) -> None:
        self.done += count
        self.show(self.done, self.total)

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None:
        """The block that opened the bar closes it."""
