"""The picture of a sweep's ranking."""

import statistics

from matplotlib.ticker import PercentFormatter

from minidnn.study.plots import AS_TEXT, short_label
from minidnn.sweep.ranking import Ranking
from minidnn.util.figures import Figure

_MAX_SETTINGS = 40


def draw(ranked: Ranking) -> Figure:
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
    axes.set(xlabel=ranked.measure.replace("val_", "validation ").replace("_", " "), ylim=(len(settings) - 0.5, -0.5))
    if ranked.measure != "val_loss":
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    return figure
