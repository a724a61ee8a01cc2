"""Pictures of the reports. Users' names are drawn as text, never as mathtext."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray
from PIL import Image

from minidnn.study.reports import Mistake
from minidnn.util.figures import Figure
from minidnn.util.text import printable

if TYPE_CHECKING:
    from minidnn.study.flow import GradientFlow

_MAX_NAMED = 50  # Classes in a confusion matrix whose names still fit,
_MAX_COUNTED = 20  # and whose counts do.
SHEET_MISTAKES = 40
_SHEET_COLUMNS = 8
_LEAST_SIDE = 192  # Of a heat map, in pixels.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def confusion_matrix(counts: NDArray[np.int64], names: Sequence[str], title: str) -> Figure:
    """Each row is shaded by its own shares, so that a rare class shows as clearly as a common one."""
    side = 3.5 + 0.33 * min(len(names), 30)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.8)
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.set_title(printable(title), **AS_TEXT)
    if len(names) <= _MAX_NAMED:
        labels = [short_label(name, 24) for name in names]
        axes.set_xticks(range(len(names)), labels, rotation=45, ha="right", rotation_mode="anchor", **AS_TEXT)
        axes.set_yticks(range(len(names)), labels, **AS_TEXT)
    if len(names) <= _MAX_COUNTED:
        for row, column in np.argwhere(counts).tolist():
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    return figure


def mistake_sheet(mistakes: Sequence[Mistake], images: NDArray[Any], title: str) -> Figure:
    """The images, [n, height, width, channels], as the network saw them, each under its row's number and file."""
    rows = -(-len(mistakes) // _SHEET_COLUMNS)
    height = 0.5 + 2.05 * rows
    figure = Figure(figsize=(1.5 * _SHEET_COLUMNS, height))
    figure.suptitle(printable(title), y=1 - 0.12 / height, **AS_TEXT)
    grid = figure.add_gridspec(
        max(rows, 1), _SHEET_COLUMNS, left=0.01, right=0.99, bottom=0.01, top=max(1 - 1.0 / height, 0.1), hspace=0.5
    )
    for place, (mistake, image) in enumerate(zip(mistakes, images, strict=True)):
        axes = figure.add_subplot(grid[place])
        axes.imshow(_shown(image), interpolation="nearest")
        label, predicted = short_label(mistake.label, 16), short_label(mistake.predicted, 16)
        file = printable(Path(mistake.path or "").name)
        file = file if len(file) <= 15 else f"…{file[-14:]}"  # Names differ most at their ends.
        caption = f"#{mistake.sample} {file}\ntrue: {label}\n{mistake.confidence:.0%}: {predicted}"
        axes.set_title(caption, fontsize=8, **AS_TEXT)
        axes.set_axis_off()
    return figure


def heat_picture(image: NDArray[np.uint8], heat: NDArray[Any]) -> Image.Image:
    """The image as the network saw it, and beside it the same in grey under the heat, which runs from 0 to 1."""
    photo = Image.fromarray(np.ascontiguousarray(_shown(image)))
    colours = Image.fromarray(colormaps["inferno"](heat, bytes=True)[..., :3])
    blended = Image.blend(photo.convert("L").convert("RGB"), colours, 0.6)
    pair = np.hstack([np.asarray(photo), np.asarray(blended)])
    zoom = -(-_LEAST_SIDE // max(photo.size))
    return Image.fromarray(pair.repeat(zoom, axis=0).repeat(zoom, axis=1))


def gradient_flows(flows: Mapping[str, "GradientFlow"]) -> Figure:
    """A panel for each figure, and a line for each report."""
    figure = Figure(figsize=(14, 6.2), layout="constrained")
    names = [layer.name for layer in max((flow.layers for flow in flows.values()), key=len, default=())]
    ticks = np.unique(np.linspace(0, len(names) - 1, min(len(names), 12)).round().astype(int))
    titles = {
        "norm": "gradient: norm",
        "variance": "gradient: variance",
        "mean": "gradient: |mean|",
        "weight_norm": "weights' gradient: norm",
        "activation_variance": "activation: variance",
        "slow": "slow units (dotted: dead)",
        "similarity": "similarity of different inputs",
        "geometry": "geometry kept",
    }
    for axes, (name, title) in zip(figure.subplots(2, 4, sharex=True).flat, titles.items(), strict=True):
        for place, flow in enumerate(flows.values()):
            numbers, values = np.arange(len(flow.layers)), flow.column(name)
            style: dict[str, Any] = {"color": f"C{place}", "marker": "." if len(numbers) <= 40 else None}
            if name == "slow":
                axes.plot(numbers, flow.column("dead"), linestyle=":", **style)
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            elif name not in ("similarity", "geometry"):
                axes.set_yscale("log")
                values = np.where(np.isfinite(values) & (values != 0), np.abs(values), np.nan)
            axes.plot(numbers, values, **style)
        axes.set_title(title)
        axes.set_xticks(ticks, [short_label(names[tick], 24) for tick in ticks], rotation=45, ha="right", fontsize=8)
        axes.grid(alpha=0.3)
    if any(flows):
        labels = [short_label(label, 60) for label in flows]
        legend = figure.legend(figure.axes[0].lines, labels, loc="outside upper center", ncols=min(len(flows), 3))
        for text in legend.get_texts():
            text.update(AS_TEXT)
    return figure


def _shown(image: NDArray[Any]) -> NDArray[Any]:
    """RGB, from any number of channels on any scale."""
    if image.dtype != np.uint8:
        image = (image - image.min()) / (np.ptp(image) or 1)
    return image[..., :3] if image.shape[-1] >= 3 else image[..., [0, 0, 0]]


def short_label(name: str, width: int) -> str:
    name = printable(name)
    return name if len(name) <= width else f"{name[: width - 1]}…"
