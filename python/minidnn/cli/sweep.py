from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from minidnn.cli.output import say, say_table, say_wrapped

if TYPE_CHECKING:
    from minidnn.sweep import Setting


def command(
    config: Annotated[
        str | None, typer.Argument(metavar="CONFIG", help="A YAML file, or an installed recipe's name.")
    ] = None,
    values: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=A,B,C", help="As in train.lr=0.01,0.03 seed=0,1,2.")
    ] = None,
    resume: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Continue a sweep that stopped.")] = None,
) -> None:
    """Train a grid of settings, and rank them by validation."""
    from minidnn import sweep
    from minidnn.sweep.ranking import title
    from minidnn.sweep.search import BEST, CURVES, PLOT, SETTINGS, TRIALS

    if resume is not None:
        if config is not None and "=" not in config:
            raise typer.BadParameter("--resume takes the configs from the sweep's folder; leave CONFIG out")
        ranking = sweep.resume(resume, [*([config] if config else []), *(values or [])])
    elif config is None:
        raise typer.BadParameter("give a CONFIG and values, as in 'minidnn sweep mnist.yaml train.lr=0.01,0.03'")
    else:
        ranking = sweep.run(config, values or [])
    keys = list(ranking.best.values)
    accuracy = "val_accuracy" if ranking.measure == "val_loss" else ranking.measure
    rows = (
        (rank, *s.values.values(), _spread(s, accuracy, ".2%"), _spread(s, "val_loss", ".3g"), _failed(s))
        for rank, s in enumerate(ranking.settings, 1)
    )
    say_table(("rank", *keys, title(accuracy), "validation loss", "failed"), rows, left=1 + len(keys))
    say()
    say_wrapped(f"Best: {ranking.best.label}")
    say_wrapped(f"Wrote {BEST}, {SETTINGS}, {TRIALS}, {PLOT}, {CURVES} in {ranking.folder}")


def _spread(setting: "Setting", figure: str, style: str) -> str:
    parts = (setting.mean(figure), setting.deviation(figure))
    return " ± ".join(format(part, style) for part in parts if part is not None) or "-"


def _failed(setting: "Setting") -> str:
    return f"{setting.failed} of {len(setting.trials)}" if setting.failed else "-"
