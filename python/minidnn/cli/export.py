from pathlib import Path
from typing import Annotated

import typer

from minidnn.cli.files import opening
from minidnn.cli.options import Model, open_model
from minidnn.cli.output import say
from minidnn.errors import InputError


def command(model: Model, out: Annotated[Path, typer.Argument(metavar="OUT.onnx", help="The file to write.")]) -> None:
    """Write a model as ONNX."""
    # Other names are most often a slip, and one that could replace a model or a config.
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out}: the name of the file to write must end in .onnx")
    if opening(out) and b"minidnn" not in opening(out):  # An ONNX file begins with its version and its producer.
        raise InputError(f"{out} is not an earlier export, so it was left alone; choose another name")
    net = open_model(model, "cpu", "fp32", 1)
    net.export(out)
    say(f"Wrote {out}: input float32 [batch, {', '.join(map(str, net.input_shape))}], {net.outputs} outputs")
