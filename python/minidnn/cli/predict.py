import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minidnn.cli.options import Device, Json, Model, Precision, Threads, open_model
from minidnn.cli.output import percent, say, say_csv, say_json
from minidnn.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

BATCH_IMAGES, BATCH_BYTES = 256, 2**24  # The most that is decoded at once.


def command(
    model: Model,
    images: Annotated[list[str], typer.Argument(metavar="IMAGE|FOLDER", help="Folders are searched in depth.")],
    top: Annotated[int | None, typer.Option(metavar="K", min=1, help="Give the K most probable classes.")] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Print a table: path, label, probability.")] = False,
    json: Json = False,
    heat_maps: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Draw there what decided each.")] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    threads: Threads = None,
) -> None:
    """Classify images, one a line."""
    from minidnn import data
    from minidnn.cli.files import HeatMaps
    from minidnn.engine.model import model_of
    from minidnn.study.reports import class_names

    if csv and json:
        raise typer.BadParameter("give --csv or --json, not both")
    net = open_model(model, device, precision, threads)
    if len(net.input_shape) != 3:
        raise InputError(f"{model}: this model takes {net.input_shape[0]} features, not images; use it from Python")
    names, task, style = class_names(net), model_of(net).loss.task, "csv" if csv else "json" if json else "text"
    gives_numbers = task in ("numbers", "features")
    if top and gives_numbers:
        raise InputError(f"{model}: this model gives {task}, not classes; leave --top out")
    paths, unread = list(data.find_images(images)), []
    maps = heat_maps and HeatMaps(heat_maps, paths)
    if csv:
        say_csv([("path", *(names if gives_numbers else ("label", "probability")))])
    batch_size = max(1, min(BATCH_IMAGES, BATCH_BYTES // math.prod(net.input_shape)))
    for batch in data.read_images(paths, net.input_shape, batch_size=batch_size, rule=net.image_fit):
        unread += batch.errors
        if not batch.paths:
            continue
        if maps:
            maps.write(batch.paths, batch.x, net.heat_map(batch.x))
        for path, row in zip(batch.paths, net.predict(batch.x), strict=True):
            if gives_numbers:
                _say_numbers(style, path, row.tolist())
            else:
                _say_labels(style, path, row, names, top, several=task == "labels")
    if unread:
        raise InputError("\n  ".join([f"{len(unread)} of the images could not be read:", *unread]))


def _say_numbers(style: str, path: str, numbers: list[float]) -> None:
    if style == "json":
        say_json({"path": path, "output": numbers})
    elif style == "csv":
        say_csv([(path, *numbers)])
    else:
        say(f"{path}  {' '.join(f'{number:.6g}' for number in numbers)}")


def _say_labels(
    style: str, path: str, row: "NDArray[Any]", names: Sequence[str], top: int | None, several: bool
) -> None:
    ranked = (-row).argsort(kind="stable")
    answer = ranked[: (row > 0.5).sum() if several else 1]
    shown = [(names[place], float(row[place])) for place in (ranked[:top] if top else answer)]
    if style == "json":
        labels = [names[place] for place in answer]
        line: dict[str, Any] = {"path": path, "labels": labels} if several else {"path": path, "label": labels[0]}
        if top:
            line["top"] = [{"label": label, "probability": probability} for label, probability in shown]
        say_json(line | {"probabilities": row.tolist(), "classes": names})
    elif style == "csv":
        rows = [(path, label, float(f"{probability:.6g}")) for label, probability in shown]
        say_csv(rows if rows else [(path, None, None)])
    else:
        for answer_text in [f"{label}  {percent(probability)}" for label, probability in shown] or ["-"]:
            say(f"{path}  {answer_text}")
