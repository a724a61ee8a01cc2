"""What every experiment shares: its options, its data, the results that it keeps, and its output."""

import argparse
import hashlib
import io
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image

import minidnn as md
from data_scripts import stand_in
from minidnn.data import Dataset, Split


@dataclass(frozen=True)
class Lab:
    quick: bool
    out: Path
    stl10_source: str
    prices: Path | None
    device: str
    threads: int | None

    def size[T](self, quick: T, full: T) -> T:
        return quick if self.quick else full

    def network(self, layers: Sequence[md.Layer], input_shape: Sequence[int], **options: Any) -> md.Network:
        return md.Network(layers, input_shape, device=self.device, threads=self.threads, **options)

    @property
    def seeds(self) -> range:
        return range(self.size(1, 3))

    def stl10(self) -> Dataset:
        """All 5,000 training images, and the test images. The quick size has a few generated ones instead."""
        if not self.quick:
            return md.data.load(self.stl10_source, (96, 96, 3), validation=0)
        data = stand_in.generate(train=6, validation=6)
        return Dataset(data.train, None, data.validation, data.classes)

    def remember(self, key: object, compute: Callable[[], Any]) -> Any:
        """The result, as JSON, computed once for each key: a stopped script goes on, and scripts share their runs."""
        described = repr((key, self.device))
        path = self.out / "results" / f"{hashlib.sha256(described.encode()).hexdigest()[:16]}.json"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps({"key": described, "result": compute()}), encoding="utf-8")
            partial.replace(path)
        return json.loads(path.read_text(encoding="utf-8"))["result"]

    def say(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    def table(self, name: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
        """Print a Markdown table, and keep it as NAME.md."""
        lines = [f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows)]
        (self.out / f"{name}.md").write_text("".join(lines), encoding="utf-8")
        print("".join(lines), flush=True)

    def plot(self, name: str, figure: Figure) -> None:
        """Keep it as NAME.png, in few colours so that it is small."""
        image = io.BytesIO()
        figure.savefig(image, dpi=self.size(30, 90))
        Image.open(image).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE).save(self.out / f"{name}.png")


def start(description: str | None, arguments: Sequence[str] | None) -> Lab:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a size that takes seconds, and only shows that it runs")
    parser.add_argument("--out", type=Path, help="the folder for tables, plots and kept runs (runs/experiments)")
    parser.add_argument("--stl10", dest="stl10_source", default="stl10", metavar="SOURCE", help="where STL-10 is")
    parser.add_argument("--prices", type=Path, metavar="FILE", help="for depth: one price a line, the oldest first")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args(arguments)
    options.out = options.out or Path("runs", "experiments-quick" if options.quick else "experiments")
    options.out.mkdir(parents=True, exist_ok=True)
    return Lab(**vars(options))


def first(split: Split | None, count: int) -> Split:
    assert split is not None
    return Split(split.name, np.asarray(split.x[:count]), split.y[:count])


def shrunk(split: Split | None) -> Split:
    """96x96 images as 32x32, each pixel the mean of nine."""
    assert split is not None
    x = np.asarray(split.x)
    sums = np.zeros((len(x), 32, 32, 3), np.uint16)
    for row, column in np.ndindex(3, 3):
        sums += x[:, row::3, column::3]
    return Split(split.name, ((sums + 4) // 9).astype(np.uint8), split.y)


def spread(values: ArrayLike, style: str) -> str:
    """The mean and, of several values, the standard deviation."""
    array = np.asarray(values, float)
    return f"{array.mean():{style}}" + (f" ± {array.std(ddof=1):{style}}" if array.size > 1 else "")


def panels(*titles: str, xlabel: str) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(1 + 3.8 * len(titles), 3.2), layout="constrained")
    row: list[Axes] = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for axes, title in zip(row, titles, strict=True):
        axes.set(title=title, xlabel=xlabel)
        axes.grid(alpha=0.3)
    return figure, row
