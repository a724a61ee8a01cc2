import copy

import pytest

from benchmarks import checkpoints
from tests.hub import cases


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDNN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def tiny(tmp_path):
    """Writes one of cases.TINY, with other keys in its config if any are given, and returns its folder."""

    def write(name, **config):
        checkpoint = copy.deepcopy(cases.TINY[name])
        checkpoint.config |= config
        return checkpoints.write(tmp_path / name, checkpoint)

    return write
