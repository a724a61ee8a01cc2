"""Arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

if TYPE_CHECKING:
    from minidnn.network import Network

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or an installed recipe's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Changes to the config, as in train.epochs=3.")
]
Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file, or a run folder for its best model.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs to read.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, typer.Option(help="auto, fp32 or bf16.")]
Threads = Annotated[int | None, typer.Option(help="CPU threads. By default, one for each core.")]


def open_model(model: Path, device: str, precision: str, threads: int | None) -> "Network":
    from minidnn import network

    return network.load(model, device=device, precision=cast(Any, precision), threads=threads)
