"""Arguments and options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from minidnn.config import Config
    from minidnn.network import Network

ConfigOrModel = Annotated[
    str, typer.Argument(metavar="CONFIG|MODEL", help="A YAML file or a recipe's name; or a model or run folder.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Changes to the config, as in train.epochs=3.")
]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model file, a run folder, or hf://OWNER/NAME.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs to read.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, typer.Option(help="auto, fp32 or bf16.")]
Threads = Annotated[int | None, typer.Option(help="CPU threads. By default, one for each core.")]


def open_model(model: str, device: str, precision: Any, threads: int | None) -> "Network":
    from minidnn import network

    return network.load(model, device=device, precision=precision, threads=threads)


def is_model(name: str) -> bool:
    """As against a config. A folder that holds no model may be data, or share its name with a recipe."""
    return "://" in name or name.endswith(".safetensors") or any(Path(name).glob("*.safetensors"))


def config_and_model(name: str, overrides: Sequence[str], **placement: Any) -> tuple["Config", "Network | None"]:
    """The config; or the model, with a config of the overrides alone."""
    from minidnn.config import Config

    if not is_model(name):
        return Config.load(name, overrides), None
    config = Config.around(name, overrides)
    return config, open_model(name, **(config.placement | placement))
