"""Every test here runs in a folder of its own, which holds `tiny.yaml` and its data, `tiny.npz`."""

from typing import NamedTuple

import numpy as np
import pytest

from minidnn.cli import main
from tests.cli.samples import TINY, bars


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINIDNN_CACHE", str(tmp_path / "cache"))
    (x, y), (x_test, y_test) = bars(120, seed=0), bars(30, seed=1)
    np.savez(tmp_path / "tiny.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    (tmp_path / "tiny.yaml").write_text(TINY)
    return tmp_path


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and checks its exit code."""

    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        outcome = Outcome(stop.value.code or 0, *capsys.readouterr())
        assert outcome.code == code, outcome
        return outcome

    return run


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing a plot takes longer than a tiny run."""
    monkeypatch.setattr("minidnn.util.figures.save", lambda figure, path: None)
