"""The pictures of a sweep."""

import csv
import statistics
from collections import defaultdict

from matplotlib.ticker import MaxNLocator, PercentFormatter

from minidnn.runs import RunFolder
from minidnn.study.plots import AS_TEXT, short_label
from minidnn.sweep.ranking import Ranking, Setting, title
from minidnn.util.figures import Figure

_MAX_SETTINGS = 40
_MAX_CURVES = 10  # As many as there are colours.


def ranking(ranked: Ranking) -> Figure:
    """The best settings from the top down, each with a dot for every seed and a bar at their mean."""
    settings = ranked.settings[:_MAX_SETTINGS]
    labels = [short_label(setting.label, 80) for setting in settings]
    figure = Figure(figsize=(5 + 0.08 * max(map(len, labels)), 1 + 0.25 * len(settings)), layout="constrained")
    axes = figure.subplots()
    for place, setting in enumerate(settings):
        scores = [getattr(trial, ranked.measure) for trial in setting.trials if not trial.failure]
        axes.plot(scores, [place] * len(scores), "o", color="C0", alpha=0.5, markersize=4)
        if setting.failed:
            note = f"{setting.failed} of {len(setting.trials)} failed"
            axes.text(0.01, place, note, transform=axes.get_yaxis_transform(), va="center", color="C3", fontsize=8)
        else:
            axes.plot(statistics.fmean(scores), place, "|", color="black", markersize=12)
    axes.set_yticks(range(len(settings)), labels, **AS_TEXT)
    axes.set(xlabel=title(ranked.measure), ylim=(len(settings) - 0.5, -0.5))
    if ranked.measure != "val_loss":
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    return figure


def curves(ranked: Ranking) -> Figure:
    """The best settings' figures by epoch: a line at the mean over the seeds, in a band from the least to the most."""
    settings, columns = ranked.settings[:_MAX_CURVES], list(dict.fromkeys(["loss", "val_loss", ranked.measure]))
    figure = Figure(figsize=(4 * len(columns), 3.6 + 0.12 * len(settings)), layout="constrained")
    for axes, column in zip(figure.subplots(1, len(columns)), columns, strict=True):
        for place, setting in enumerate(settings):
            epochs = _by_epoch(setting, column)
            numbers, seeds = list(epochs), epochs.values()
            axes.plot(numbers, list(map(statistics.fmean, seeds)), ".-" if len(numbers) <= 50 else "-", c=f"C{place}")
            axes.fill_between(numbers, list(map(min, seeds)), list(map(max, seeds)), color=f"C{place}", alpha=0.2, lw=0)
        axes.set(title="training loss" if column == "loss" else title(column), xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if column.endswith("accuracy"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    labels = [short_label(setting.label, 60) for setting in settings]
    for text in figure.legend(figure.axes[0].lines, labels, loc="outside lower center", ncols=2).get_texts():
        text.update(AS_TEXT)
    return figure


def _by_epoch(setting: Setting, column: str) -> dict[int, list[float]]:
    """The values of the seeds that reached each epoch. A trial that diverged has those before that."""
    epochs = defaultdict(list)
    for file in (RunFolder(trial.folder).metrics for trial in setting.trials):
        for row in csv.DictReader(file.read_text("utf-8").splitlines() if file.exists() else []):
            if row.get(column):
                epochs[int(row["epoch"])].append(float(row[column]))
    return epochs
