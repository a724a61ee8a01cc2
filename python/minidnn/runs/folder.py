"""A run's folder: the names of its files, and the lock that keeps it to one process."""

import fcntl
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from minidnn.config.config import is_written_out
from minidnn.errors import InputError
from minidnn.formats.modelfile import BEST, locate

RUNS = Path("runs")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def held_out(self) -> Path:
        return self.path / "held-out.npy"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def best(self) -> Path:
        return self.path / BEST

    @property
    def last(self) -> Path:
        return self.path / "last.safetensors"

    @property
    def curves(self) -> Path:
        return self.path / "curves.png"

    @classmethod
    def of(cls, model: str | Path) -> "RunFolder":
        """The folder that holds this model, or is named in its place."""
        return cls(locate(model).parent)

    @classmethod
    def numbered(cls, name: str) -> "RunFolder":
        """Make runs/NAME-N, with a higher N than any there. Processes that race get a folder each."""
        RUNS.mkdir(exist_ok=True)
        taken = (re.fullmatch(rf"{re.escape(name)}-([0-9]+)", entry.name) for entry in RUNS.iterdir())
        numbers = itertools.count(max((int(match[1]) for match in taken if match), default=0) + 1)
        while True:
            path = RUNS / f"{name}-{next(numbers)}"
            with suppress(FileExistsError):
                path.mkdir()
                return cls(path)

    def check_unused(self) -> None:
        """A run that ended before its first checkpoint has nothing to lose, so another may take its place."""
        if self.config.exists() and self.last.exists():
            raise InputError(f"{self.path} already holds a run; choose another 'out', or continue it with --resume")
        spare = [self.held_out, self.config] if self.held_out.exists() else []
        if self.path.exists() and (not self.path.is_dir() or self._files() - set(spare)):
            raise InputError(f"{self.path} is not an empty folder; choose another 'out'")

    def check_resumable(self) -> None:
        """With no checkpoint a resume starts afresh, so nothing may be there that it would write over."""
        if not self.config.is_file():
            raise InputError(f"{self.path}: not a run folder, since it has no {self.config.name}")
        if self.last.exists():
            return
        if self.best.exists():
            raise InputError(
                f"{self.path} has no {self.last.name}, so it cannot be resumed; "
                f"to train its best model further, begin a new run with start.model={self.path}"
            )
        if self._files() & {self.metrics, self.result, self.curves} or not is_written_out(self.config):
            raise InputError(
                f"{self.path}: not a stopped run, since it has no {self.last.name}; "
                f"to train its config, leave --resume out: minidnn train {self.config}"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The system frees it when the process ends, however it ends, so no lock goes stale."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{self.path} is in use by a run that is still going; stop that one first") from None
            except OSError:
                pass  # Some cluster file systems have no locks, and training there matters more.
            for leftover in self._half_written():
                leftover.unlink()
            yield
        finally:
            os.close(descriptor)

    def _files(self) -> set[Path]:
        return set(self.path.iterdir()) - set(self._half_written())

    def _half_written(self) -> list[Path]:
        """The temporary files that a killed run left behind."""
        files = (self.config, self.held_out, self.metrics, self.result, self.best, self.last, self.curves)
        return [leftover for file in files for leftover in self.path.glob(f".{file.name}.*.partial")]
