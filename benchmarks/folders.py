"""Training from a folder of JPEGs: the first epoch against a PyTorch DataLoader, and loading as the folder grows.

    python -m benchmarks.folders epoch [--images 320]
    python -m benchmarks.folders scale [--images 10000 100000]

Each measurement runs in its own process. The folders are hard links to a few generated files, so the figures leave
out the disk's speed; minidnn still decodes every link.
"""

import argparse
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import minidnn as md
from minidnn import data
from minidnn.engine.devices import usable_cores

SIDE, CLASSES, BATCH = 96, 10, 32
PHOTO, THUMBNAIL = (4032, 3024), (128, 96)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float


def make_folder(root: Path, count: int, size: tuple[int, int]) -> Path:
    """Class folders of smooth colour with grain, which makes JPEGs of about a photograph's size."""
    rng = np.random.default_rng(0)
    for label in range(CLASSES):
        folder = root / str(label)
        folder.mkdir(parents=True)
        smooth = Image.fromarray(rng.integers(0, 240, (24, 32, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)
        grain = rng.integers(0, 16, (size[1], size[0], 1), np.uint8)
        Image.fromarray(np.asarray(smooth) + grain).save(folder / "0.jpg", quality=90)
        for index in range(1, count // CLASSES):
            (folder / f"{index}.jpg").hardlink_to(folder / "0.jpg")
    return root


def loading(folder: Path) -> Callable[[], object]:
    return lambda: data.load(folder, (SIDE, SIDE, 3))


def minidnn_epoch(folder: Path) -> Callable[[], object]:
    layers = [md.Conv(16, 3, stride=2), md.ReLU(), md.MaxPool(4), md.Dense(CLASSES)]
    net = md.Network(layers, input_shape=(SIDE, SIDE, 3), init=md.He(), device="cpu")

    def epoch() -> None:
        train = data.load(folder, net.input_shape, validation=0).train
        net.fit(train.x, train.y, epochs=1, batch_size=BATCH, optimizer=md.SGD(lr=0.001), progress=False)

    return epoch


def pytorch_epoch(folder: Path, draft: bool) -> Callable[[], object]:
    import torch
    from torch import nn

    class Folder:
        def __init__(self) -> None:
            self.paths = sorted(folder.glob("*/*.jpg"))

        def __len__(self) -> int:
            return len(self.paths)

        def __getitem__(self, index: int) -> tuple[Any, int]:
            with Image.open(self.paths[index]) as image:
                if draft:
                    image.draft(None, (2 * SIDE, 2 * SIDE))
                pixels = np.array(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
            return pixels, int(self.paths[index].parent.name)

    net = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.LazyLinear(CLASSES))
    net(torch.zeros(1, 3, SIDE, SIDE))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.001, momentum=0.9)

    def epoch() -> None:
        for x, y in torch.utils.data.DataLoader(
            Folder(), BATCH, shuffle=True, num_workers=usable_cores(), multiprocessing_context="fork"
        ):
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(net(x.permute(0, 3, 1, 2) / 255), y))
            optimizer.step()

    return epoch


def measure(cache: Path, prepare: Callable[..., Callable[[], object]], *arguments: object) -> Cost:
    """The cost of the job that `prepare` returns, in a new process. Imports and building the network are not timed."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_timed, cache, prepare, *arguments).result()


def _timed(cache: Path, prepare: Callable[..., Callable[[], object]], *arguments: object) -> Cost:
    os.environ["MINIDNN_CACHE"] = str(cache)
    job = prepare(*arguments)
    start, cpu = time.perf_counter(), sum(os.times()[:4])
    job()
    seconds, cpu = time.perf_counter() - start, sum(os.times()[:4]) - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(seconds, cpu, peak / 1e6)


def compare_epochs(scratch: Path, count: int, repeats: int) -> None:
    folder = make_folder(scratch / f"photos{count}", count, PHOTO)
    size = (folder / "0/0.jpg").stat().st_size / 1e6
    print(f"{count:,} JPEGs of {PHOTO[0]}x{PHOTO[1]} ({size:.1f} MB), {usable_cores()} cores, median of {repeats}")
    costs: dict[str, list[Cost]] = {}
    for repeat in range(repeats):
        cache = scratch / f"cache{count}-{repeat}"
        costs.setdefault("minidnn, first epoch", []).append(measure(cache, minidnn_epoch, folder))
        costs.setdefault("minidnn, from the cache", []).append(measure(cache, minidnn_epoch, folder))
        costs.setdefault("DataLoader", []).append(measure(cache, pytorch_epoch, folder, False))
        costs.setdefault("DataLoader, JPEG draft mode", []).append(measure(cache, pytorch_epoch, folder, True))
    for name, runs in costs.items():
        seconds, cpu_seconds, _ = map(statistics.median, zip(*runs, strict=True))
        print(f"  {name:28} {seconds:7.2f} s {cpu_seconds:7.2f} CPU s")


def measure_scale(scratch: Path, count: int) -> None:
    folder, cache = make_folder(scratch / f"set{count}", count, THUMBNAIL), scratch / f"cache{count}"
    print(f"{count:,} JPEGs of {THUMBNAIL[0]}x{THUMBNAIL[1]}, {usable_cores()} cores")
    for name in ("first load", "next load"):
        seconds, cpu_seconds, peak = measure(cache, loading, folder)
        print(f"  {name:10} {seconds:7.2f} s {cpu_seconds:7.2f} CPU s {peak:6.0f} MB at the peak")
    print(f"  the cache takes {sum(path.stat().st_size for path in cache.rglob('*')) / 1e6:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["epoch", "scale"])
    parser.add_argument("--images", type=int, nargs="+")
    parser.add_argument("--repeats", type=int, default=3, help="of each epoch")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.what == "epoch":
            for count in arguments.images or [320]:
                compare_epochs(Path(scratch), count, arguments.repeats)
        else:
            for count in arguments.images or [10_000, 100_000]:
                measure_scale(Path(scratch), count)


if __name__ == "__main__":
    main()
