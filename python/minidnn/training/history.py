"""What a training run recorded, an entry an epoch."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

from minidnn.errors import InputError
from minidnn.nn.losses import Metrics
from minidnn.util.files import StrPath
from minidnn.util.specs import suggest
from minidnn.util.text import printable

if TYPE_CHECKING:
    from minidnn.util.figures import Figure

_HOW_MEASURED = "Only the training figures include any label smoothing, class weights, augmentation and dropout."

FEW_SAMPLES = 30  # For validation.


@dataclass(frozen=True)
class Epoch:
    """`loss` and `accuracy` are means over the epoch's steps, with dropout and augmentation; `lr` is the last step's.

    `best` says that no earlier epoch validated as well; with no validation it always holds.
    """

    number: int
    loss: float
    accuracy: float | None
    val_loss: float | None
    val_accuracy: float | None
    lr: float
    seconds: float
    best: bool
    val_balanced_accuracy: float | None = None

    @classmethod
    def of(cls, number: int, trained: Metrics, validated: Metrics | None, lr: float, seconds: float) -> "Epoch":
        return cls(
            number=number,
            loss=trained.loss,
            accuracy=trained.accuracy,
            val_loss=validated.loss if validated else None,
            val_accuracy=validated.accuracy if validated else None,
            val_balanced_accuracy=validated.balanced_accuracy if validated else None,
            lr=lr,
            seconds=seconds,
            best=False,
        )

    def __str__(self) -> str:
        text = f"loss {_scores(self.loss, self.accuracy)}"
        if self.val_loss is not None:
            text += f"; validation {_scores(self.val_loss, self.val_accuracy)}"
        balanced = self.val_balanced_accuracy
        if balanced is not None and abs(balanced - (self.val_accuracy or 0)) >= 0.01:
            text += f" ({balanced:.1%} balanced)"
        return text

    def merit(self, balanced: bool) -> float:
        """What the best epoch is chosen by, before its loss."""
        figure = self.val_balanced_accuracy if balanced else None
        return (self.val_accuracy or 0) if figure is None else figure


def _scores(loss: float, accuracy: float | None) -> str:
    return f"{loss:.3g}" if accuracy is None else f"{loss:.3g}, {accuracy:.2%}"


class History(Sequence[Epoch]):
    def __init__(self, epochs: Iterable[Epoch] = ()) -> None:
        self.best: Epoch | None = None
        self._epochs: list[Epoch] = []
        for epoch in epochs:
            self.append(epoch)

    def __len__(self) -> int:
        return len(self._epochs)

    @overload
    def __getitem__(self, index: int) -> Epoch: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Epoch]: ...
    def __getitem__(self, index: int | slice) -> Epoch | Sequence[Epoch]:
        return self._epochs[index]

    def __repr__(self) -> str:
        return f"History({len(self)} epoch{'s' * (len(self) != 1)}{f'; the last: {self[-1]}' if self else ''})"

    def append(self, epoch: Epoch) -> None:
        self._epochs.append(epoch)
        if epoch.best:
            self.best = epoch

    def is_best(self, epoch: Epoch, balanced: bool, held: int | None) -> bool:
        """If few samples are `held` out, an early epoch may lead by luck, so a later one may trail it by one sample."""
        if self._is_beaten_by(epoch, balanced):
            return True
        if epoch.val_accuracy is None or held is None or held >= FEW_SAMPLES:
            return False
        highest = max(earlier.merit(balanced) for earlier in self)
        return round((highest - epoch.merit(balanced)) * held) <= 1

    def _is_beaten_by(self, epoch: Epoch, balanced: bool) -> bool:
        best = self.best
        if best is None or best.val_loss is None or epoch.val_loss is None:
            return True
        balanced = balanced and best.val_balanced_accuracy is not None
        return (epoch.merit(balanced), -epoch.val_loss) > (best.merit(balanced), -best.val_loss)

    def column(self, name: str) -> list[Any]:
        """One field of every epoch, such as "val_loss"."""
        names = [field.name for field in dataclasses.fields(Epoch)]
        if name not in names:
            raise InputError(f"an epoch has no {name!r}{suggest(name, names)}")
        return [getattr(epoch, name) for epoch in self]

    def plot(self, path: StrPath | None = None, title: str | None = None) -> "Figure":
        """The curves of the loss, the accuracy and the learning rate; also saved, if a path is given."""
        from matplotlib.ticker import MaxNLocator, PercentFormatter

        from minidnn.util import figures

        panels = {"loss": "loss", "accuracy": "accuracy", "lr": "learning rate"}
        if not self or self[0].accuracy is None:
            del panels["accuracy"]
        figure = figures.Figure(figsize=(4 * len(panels), 3.4), layout="constrained")
        for axes, (name, heading) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
            curves = {"training": name}
            if name != "lr" and self and self[0].val_loss is not None:
                curves["validation"] = f"val_{name}"
            for label, column in curves.items():
                axes.plot(self.column("number"), self.column(column), ".-" if len(self) <= 50 else "-", label=label)
            if self.best and len(curves) > 1:
                axes.axvline(self.best.number, color="0.5", linestyle=":", label=f"best: epoch {self.best.number}")
            axes.set(title=heading, xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            if name == "accuracy":
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            if len(curves) > 1:
                axes.legend()
        figure.supxlabel(_HOW_MEASURED, fontsize="small", color="0.35")
        if title:
            figure.suptitle(printable(title), parse_math=False)
        if path is not None:
            figures.save(figure, path)
        return figure
