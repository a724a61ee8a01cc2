"""Shows a training run on standard error: a bar on a terminal or in a notebook, and plain lines anywhere else."""

import sys
import time
from datetime import timedelta

from minidnn.training.history import Epoch

COLUMNS = 80
LINE_SECONDS = 30  # Between the plain lines inside a long epoch.


class Display:
    """Shows nothing."""

    def say(self, text: str) -> None:
        pass

    def advance(self, samples: int, epoch: int, loss: float) -> None:
        """That many more samples are done; `loss` is the epoch's mean so far."""

    def finish_epoch(self, epoch: Epoch) -> None:
        pass

    def close(self) -> None:
        pass


class Lines(Display):
    def __init__(self, epochs: int, samples: int, done: int, unit: str) -> None:
        self._epochs, self._samples, self._done, self._unit = epochs, samples, done, unit
        self._first = done
        self._start = self._shown = time.perf_counter()

    def say(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)
        self._shown = time.perf_counter()

    def advance(self, samples: int, epoch: int, loss: float) -> None:
        self._done += samples
        self._show(f"epoch {epoch}/{self._epochs}", self._done / self._samples - (epoch - 1), loss)

    def finish_epoch(self, epoch: Epoch) -> None:
        line = f"epoch {epoch.number}/{self._epochs}: {epoch}"
        rate = f"; {self._samples / max(epoch.seconds, 1e-9):,.0f} {self._unit}/s"
        self.say(line + rate if len(line + rate) <= COLUMNS else line)

    def _show(self, heading: str, share: float, loss: float) -> None:
        if time.perf_counter() - self._shown >= LINE_SECONDS:
            self.say(f"{heading} at {share:.0%}: {self._status(loss)}")

    def _status(self, loss: float) -> str:
        rate = (self._done - self._first) / (time.perf_counter() - self._start)
        left = timedelta(seconds=round((self._epochs * self._samples - self._done) / rate))
        return f"{rate:,.0f} {self._unit}/s, loss {loss:.4g}, {left} left"


class Bar(Lines):
    def __init__(self, epochs: int, samples: int, done: int, unit: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        super().__init__(epochs, samples, done, unit)
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
        # Drawn only between ticks: a refresh thread would take a core from the kernels.
        self._bar = Progress(
            *columns,
            TextColumn("{task.fields[status]}"),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=1, status="")
        self._bar.start()

    def say(self, text: str) -> None:
        self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def close(self) -> None:
        self._bar.stop()

    def _show(self, heading: str, share: float, loss: float) -> None:
        if time.perf_counter() - self._shown >= 0.1:
            self._bar.update(self._task, description=heading, completed=share, status=self._status(loss), refresh=True)
            self._shown = time.perf_counter()


class NotebookBar(Lines):
    """One output cell, rewritten in place. Rich's live display would need ipywidgets."""

    def __init__(self, epochs: int, samples: int, done: int, unit: str) -> None:
        super().__init__(epochs, samples, done, unit)
        self._width = 0

    def say(self, text: str) -> None:
        print(f"\r{text:{self._width}}", flush=True)  # A notebook paints standard error red.
        self._width = 0

    def _show(self, heading: str, share: float, loss: float) -> None:
        if time.perf_counter() - self._shown >= 0.2:
            text = f"{heading} {'━' * round(10 * share):┄<10} {share:4.0%} {self._status(loss)}"
            print(f"\r{text:{self._width}}", end="", flush=True)
            self._width, self._shown = len(text), time.perf_counter()


def open_display(epochs: int, samples: int, done: int, unit: str) -> Display:
    """For a run of that many epochs of that many samples, `done` of them behind it."""
    if sys.stderr is None:
        return Display()
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    return (NotebookBar if in_notebook else Bar if sys.stderr.isatty() else Lines)(epochs, samples, done, unit)
