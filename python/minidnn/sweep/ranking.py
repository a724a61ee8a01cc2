"""Trials, grouped over their seeds and ranked by validation."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

FIGURES = ("val_accuracy", "val_loss", "train_seconds", "val_balanced_accuracy")


@dataclass(frozen=True)
class Trial:
    """One run. Its figures are its best epoch's; if it diverged or ran out of memory, it has a `failure` instead."""

    folder: Path
    values: dict[str, str]
    val_accuracy: float | None = None
    val_loss: float | None = None
    train_seconds: float | None = None
    failure: str | None = None
    val_balanced_accuracy: float | None = None
    balanced: bool = False  # Whether it weighed the classes to be equal.


@dataclass(frozen=True)
class Setting:
    """The trials that differ only in their seed. Its figures are of those that finished."""

    values: dict[str, str]
    trials: tuple[Trial, ...]

    @property
    def label(self) -> str:
        return label(self.values) or "all seeds"

    @property
    def failed(self) -> int:
        return sum(trial.failure is not None for trial in self.trials)

    def mean(self, figure: str) -> float | None:
        """Of one of FIGURES."""
        return statistics.fmean(found) if (found := self._figures(figure)) else None

    def deviation(self, figure: str) -> float | None:
        return statistics.stdev(found) if len(found := self._figures(figure)) > 1 else None

    def _figures(self, figure: str) -> list[float]:
        return [value for trial in self.trials if (value := getattr(trial, figure)) is not None]


class Ranking:
    """Settings from the best down: the fewest failed seeds, then the highest mean accuracy, then the lowest loss.

    The accuracy is the balanced one if any trial balanced its classes.
    """

    def __init__(self, folder: Path, trials: Iterable[Trial]) -> None:
        self.folder, self.trials = folder, tuple(trials)
        groups = defaultdict(list)
        for trial in self.trials:
            groups[tuple(item for item in trial.values.items() if item[0] != "seed")].append(trial)
        settings = (Setting(dict(values), tuple(group)) for values, group in groups.items())
        accuracy = "val_balanced_accuracy" if any(trial.balanced for trial in self.trials) else "val_accuracy"
        self.settings = sorted(settings, key=lambda s: (s.failed, -(s.mean(accuracy) or 0), s.mean("val_loss") or 0))
        self.measure = "val_loss" if all(trial.val_accuracy is None for trial in self.trials) else accuracy

    def __repr__(self) -> str:
        return f"Ranking({len(self.settings)} settings in {self.folder}; the best: {self.best.label})"

    @property
    def best(self) -> Setting:
        return self.settings[0]

    def setting_rows(self) -> list[list[object]]:
        """A header, and a row for each setting."""
        figures = ("val_accuracy", "val_accuracy_std", "val_loss", "val_loss_std", "train_seconds", "trials", "failed")
        rows: list[list[object]] = [["rank", *self.best.values, *figures, "val_balanced_accuracy"]]
        for rank, setting in enumerate(self.settings, 1):
            scores = (of(name) for name in ("val_accuracy", "val_loss") for of in (setting.mean, setting.deviation))
            rest = setting.mean("train_seconds"), len(setting.trials), setting.failed
            rows.append([rank, *setting.values.values(), *scores, *rest, setting.mean("val_balanced_accuracy")])
        return rows

    def trial_rows(self) -> list[list[object]]:
        """A header, and a row for each trial."""
        figures = ("val_accuracy", "val_loss", "train_seconds", "failure", "val_balanced_accuracy")
        rows = ([t.folder.name, *t.values.values(), *(getattr(t, name) for name in figures)] for t in self.trials)
        return [["trial", *self.trials[0].values, *figures], *rows]


def title(figure: str) -> str:
    return figure.replace("val_", "validation ").replace("_", " ")


def label(values: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())
