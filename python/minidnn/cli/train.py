from pathlib import Path
from typing import Annotated

import typer

from minidnn.cli.options import Overrides
from minidnn.cli.output import say, say_figures


def command(
    config: Annotated[
        str | None, typer.Argument(metavar="CONFIG", help="A YAML file, or an installed recipe such as mnist.yaml.")
    ] = None,
    overrides: Overrides = None,
    resume: Annotated[Path | None, typer.Option(metavar="RUN_FOLDER", help="Continue a run that stopped.")] = None,
) -> None:
    """Train a network, and write its run folder."""
    from minidnn import runs
    from minidnn.config import Config

    if resume is not None:
        if config is not None and "=" not in config:
            raise typer.BadParameter("--resume takes the config from the run folder; leave CONFIG out")
        result = runs.resume(resume, [*([config] if config else []), *(overrides or [])])
    elif config is None:
        raise typer.BadParameter("give a CONFIG, as in 'minidnn train mnist.yaml', or --resume RUN_FOLDER")
    else:
        result = runs.train(Config.load(config, overrides or []))
    say(f"Trained {result.epochs} epoch{'s' * (result.epochs != 1)} in {result.train_seconds:.1f} s")
    say(f"Best model: {runs.RunFolder(Path(result.folder)).best} (epoch {result.best_epoch})")
    for split, prefix in (("validation", "val_"), ("test", "test_")):
        figures = {key.removeprefix(prefix): value for key, value in vars(result).items() if key.startswith(prefix)}
        say_figures(figures if figures["accuracy"] is None else figures | {"loss": None}, split)
