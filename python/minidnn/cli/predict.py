import math
from typing import Annotated

import typer

from minidnn.cli.options import Device, Json, Model, Precision, Threads, open_model
from minidnn.cli.output import percent, say, say_json
from minidnn.errors import InputError

BATCH_IMAGES, BATCH_BYTES = 256, 2**24  # The most that is decoded at once.


def command(
    model: Model,
    images: Annotated[list[str], typer.Argument(metavar="IMAGE|FOLDER", help="Folders are searched in depth.")],
    json: Json = False,
    device: Device = "auto",
    precision: Precision = "auto",
    threads: Threads = None,
) -> None:
    """Classify images, one a line."""
    from minidnn import data
    from minidnn.study import reports

    net = open_model(model, device, precision, threads)
    if len(net.input_shape) != 3:
        raise InputError(f"{model}: this model takes {net.input_shape[0]} features, not images; use it from Python")
    names, unread = reports.class_names(net), []
    batch_size = max(1, min(BATCH_IMAGES, BATCH_BYTES // math.prod(net.input_shape)))
    rule = net.resize or data.RESIZE_RULE
    for batch in data.read_images(data.find_images(images), net.input_shape, batch_size=batch_size, rule=rule):
        unread += batch.errors
        for path, row in zip(batch.paths, net.predict(batch.x) if batch.paths else [], strict=True):
            label = names[row.argmax()]
            if net.loss == "mse" and json:
                say_json({"path": path, "output": row.tolist()})
            elif net.loss == "mse":
                say(f"{path}  {' '.join(f'{value:.6g}' for value in row)}")
            elif json:
                say_json({"path": path, "label": label, "probabilities": row.tolist(), "classes": names})
            else:
                say(f"{path}  {label}  {percent(row.max())}")
    if unread:
        raise InputError("\n  ".join([f"{len(unread)} of the images could not be read:", *unread]))
