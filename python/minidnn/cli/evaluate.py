from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from minidnn.cli.options import Device, Json, Model, Precision, Threads, open_model
from minidnn.cli.output import percent, say, say_json, say_table
from minidnn.errors import InputError

if TYPE_CHECKING:
    from minidnn.data import Split
    from minidnn.network import Network
    from minidnn.study.reports import Report

_MAX_PRINTED_CLASSES = 20  # In the confusion matrix.


def command(
    model: Model,
    source: Annotated[
        str | None, typer.Argument(metavar="DATA", help="A data set's name or path. By default, the run's own.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(help="test, validation or train. By default, the first there is.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the report. By default, one beside the model.")] = None,
    json: Json = False,
    device: Device = "auto",
    precision: Precision = "auto",
    threads: Threads = None,
) -> None:
    """Measure a model, by class too, and show its worst mistakes."""
    from minidnn import parallel
    from minidnn.data.parts import SPLIT_WORDS
    from minidnn.formats import modelfile
    from minidnn.study import reports

    if split is not None and (split := SPLIT_WORDS.get(split.lower())) is None:
        raise typer.BadParameter("it must be test, validation or train", param_hint="--split")
    net, file = open_model(model, device, precision, threads), modelfile.locate(model)
    samples = run_split(net, file, split) if source is None else given_split(net, source, split)
    report = reports.evaluate(net, samples)
    if json:
        say_json(report.to_data())
    else:
        _print(report)
        out = out or file.with_name(f"{file.stem}-eval")
    if out and report.classes and parallel.world().is_root:
        written = _write(report, samples, out)
        if not json:
            say()
            say(f"Wrote {', '.join(written)} in {out}")


def given_split(net: "Network", source: str, split: str | None) -> "Split":
    from minidnn import data
    from minidnn.study import reports

    regression, rule = net.loss == "mse", net.resize or data.RESIZE_RULE
    load = partial(
        data.load_split, source, net.input_shape, split=split, regression=regression, rule=rule, progress=True
    )
    samples = load(classes=net.class_names)
    if net.class_names is None and not regression and samples.y.max() + 1 != net.outputs:
        # A model without names takes the data's order, but with classes missing only their numbers can match them.
        return load(classes=reports.class_names(net))
    return samples


def run_split(net: "Network", file: Path, split: str | None) -> "Split":
    """The data of the run that wrote the model, split as it was for training."""
    from minidnn.config import Config
    from minidnn.runs import RunFolder

    folder = RunFolder(file.parent)
    if not folder.config.is_file():
        raise InputError(f"{file}: there is no {folder.config.name} beside it to say which data to use; give DATA")
    config = Config.load(folder.config)
    dataset = config.dataset(True, net.input_shape)
    if net.class_names and dataset.classes != net.class_names:
        raise InputError(f"{config.source}: its classes are no longer those of the model; give DATA")
    for candidate in (dataset.test, dataset.validation, dataset.train):
        if candidate and split in (None, candidate.name):
            return candidate
    raise InputError(f"{config.source}: there is no {split} split")


def _print(report: "Report") -> None:
    say(f"Split: {report.split}, {report.samples:,} samples")
    say(f"Loss: {report.loss:.4g}")
    if not report.classes:
        return
    say(f"Accuracy: {percent(report.accuracy)}")
    say()
    rows = ((c.name, f"{c.samples:,}", percent(c.precision), percent(c.recall), percent(c.f1)) for c in report.classes)
    say_table(("class", "samples", "precision", "recall", "F1"), rows)
    if report.confusion is not None and len(report.classes) <= _MAX_PRINTED_CLASSES:
        say()
        header, *matrix = _confusion_rows(report)
        say_table([str(title) for title in header], matrix)


def _confusion_rows(report: "Report") -> list[list[object]]:
    assert report.confusion is not None
    names = [figures.name for figures in report.classes]
    counts = zip(names, report.confusion.tolist(), strict=True)
    return [["true \\ predicted", *names], *([name, *row] for name, row in counts)]


def _write(report: "Report", samples: "Split", folder: Path) -> list[str]:
    import numpy as np

    from minidnn.cli.files import write_report
    from minidnn.study import plots
    from minidnn.study.reports import ClassFigures, Mistake

    tables: dict[str, Sequence[Sequence[object]]] = {
        "classes": [ClassFigures._fields, *report.classes],
        "mistakes": [Mistake._fields, *report.mistakes],
    }
    figures = {}
    if report.confusion is not None:
        tables["confusion"] = _confusion_rows(report)
        title = f"{percent(report.accuracy)} of {report.samples:,} samples right (split: {report.split})"
        figures["confusion"] = plots.confusion_matrix(report.confusion, [c.name for c in report.classes], title)
    if len(samples.x.shape) == 4:
        images = np.array([samples.x[mistake.sample] for mistake in report.mistakes])
        title = f"The {len(images)} worst mistakes" if report.mistakes else "No mistakes"
        figures["mistakes"] = plots.mistake_sheet(report.mistakes, images, f"{title} (split: {report.split})")
    return write_report(folder, tables, figures)
