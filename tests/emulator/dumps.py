"""The graphs that an H100 would run, from programs that are compiled on the emulator and not run."""

import contextlib
import ctypes
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests import emulator


class Launch(NamedTuple):
    """A line of MINIDNN_DUMP_GRAPH's file."""

    op: int
    name: str
    blocks: int
    bytes: int
    after: list[int]


@contextlib.contextmanager
def launches():
    """Gives a list, which at the end holds the launches of the last program compiled inside. No kernel runs there."""
    controls, found = ctypes.CDLL(str(emulator.backend().library)), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.jsonl")
        controls.emulate_dry_runs(1)
        try:
            with mock.patch.dict(os.environ, MINIDNN_DUMP_GRAPH=str(path)):
                yield found
        finally:
            controls.emulate_dry_runs(0)
        found += [Launch(**json.loads(line)) for line in path.read_text().splitlines()]
