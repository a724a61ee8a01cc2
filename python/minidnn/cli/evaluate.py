from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minidnn.cli.options import Device, Json, Model, Precision, Threads, open_model
from minidnn.cli.output import NARROWEST_TEXT, percent, say, say_figures, say_json, say_table, say_wrapped, width
from minidnn.errors import InputError

if TYPE_CHECKING:
    from minidnn.config import Config
    from minidnn.data import Split
    from minidnn.network import Network
    from minidnn.study.reports import Report

_MAX_PRINTED_CLASSES = 20  # In the confusion matrix.


def command(
    model: Model,
    source: Annotated[
        str | None, typer.Argument(metavar="DATA", help="A data set's name or path. By default, the run's own.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="data.KEY=VALUE", help="How to read DATA, as in data.skip_bad=true.")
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
    net = open_model(model, device, precision, threads)
    if source is None:
        samples = run_split(net, model, split)
    else:
        samples = given_split(net, model, source, overrides or [], split)
    report = reports.evaluate(net, samples)
    if json:
        say_json(report.to_data())
    else:
        _print(report)
        file = modelfile.locate(model)
        out = out or (file.with_name(f"{file.stem}-eval") if file.is_file() else Path(f"{Path(model).name}-eval"))
    if out and report.classes and parallel.world().is_root:
        written = _write(report, samples, out)
        if not json:
            say()
            say_wrapped(f"Wrote {', '.join(written)} in {out}")


def given_split(net: "Network", model: str, source: str, overrides: Sequence[str], split: str | None) -> "Split":
    from minidnn import data
    from minidnn.engine.model import model_of
    from minidnn.study import reports

    task = model_of(net).loss.task
    if task == "features":
        raise InputError("the model has no head, so there is nothing to measure; train one with start.model=...")
    options: dict[str, Any] = {"split": split, "task": task, "rule": net.image_fit, "trained_on": net.trained_on}
    load = partial(
        data.load_split, _reading(model, source, overrides).data_source(net), net.input_shape, progress=True, **options
    )
    samples = load(classes=net.class_names)
    if net.class_names is None and task == "classes" and samples.y.max() + 1 != net.outputs:
        # A model without names takes the data's order, but with classes missing only their numbers can match them.
        return load(classes=reports.class_names(net))
    return samples


def _reading(model: str, source: str, overrides: Sequence[str]) -> "Config":
    """A config for this data, which names a table's columns as the model's run did."""
    from minidnn.config import Config
    from minidnn.runs import RunFolder

    if other := [assignment for assignment in overrides if not assignment.startswith("data.")]:
        raise typer.BadParameter(f"after DATA come only keys such as data.skip_bad=true, not {other[0]!r}")
    folder, assignments = RunFolder.of(model), [f"data.source={source}", "data.image_folder=null", *overrides]
    return Config.load(folder.config, assignments) if folder.held_out.exists() else Config.around(model, assignments)


def run_split(net: "Network", model: str, split: str | None) -> "Split":
    """The data of the run that wrote the model, split as it was for training."""
    from minidnn.runs import RunFolder, splits

    folder = RunFolder.of(model)
    if not folder.config.is_file():
        raise InputError(f"{model}: there is no {folder.config.name} beside it to say which data to use; give DATA")
    return splits.for_evaluation(folder, net, split)


def _print(report: "Report") -> None:
    seen = f", of which the model was trained on {report.trained_on:,}" if report.trained_on else ""
    say(f"Split: {report.split}, {report.samples:,} samples{seen}")
    say_figures(vars(report.metrics) | {"calibration_error": report.calibration_error})
    if not report.classes:
        return
    say()
    rows = ((name, f"{samples:,}", *map(percent, shares)) for name, samples, *shares in report.classes)
    say_table(("class", "samples", "precision", "recall", "F1", "average precision"), rows)
    if report.confusion is not None and len(report.classes) <= _MAX_PRINTED_CLASSES:
        _print_confusion(_confusion_rows(report))


def _print_confusion(rows: list[list[object]]) -> None:
    """Columns are numbered where their names would not fit, and a matrix that is too wide even so is left out."""
    from minidnn.util.text import aligned

    header, *matrix = rows
    if len(aligned(rows)[0]) > width():
        header = ["true", *range(1, len(header))]
        matrix = [[f"{number} {name}", *counts] for number, (name, *counts) in enumerate(matrix, 1)]
        if len(aligned(["." * NARROWEST_TEXT, *row[1:]] for row in (header, *matrix))[0]) > width():
            return
    say()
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
        title = f"{percent(report.metrics.accuracy)} of {report.samples:,} samples right (split: {report.split})"
        figures["confusion"] = plots.confusion_matrix(report.confusion, [c.name for c in report.classes], title)
    if len(samples.x.shape) == 4:
        worst = report.mistakes[: plots.SHEET_MISTAKES]
        images = np.array([samples.x[mistake.sample] for mistake in worst])
        title = f"The worst {len(worst)} of {len(report.mistakes):,} mistakes" if worst else "No mistakes"
        legend = "; # is the column 'sample' of mistakes.csv" if worst else ""
        figures["mistakes"] = plots.mistake_sheet(worst, images, f"{title} (split: {report.split}){legend}")
    return write_report(folder, tables, figures)
