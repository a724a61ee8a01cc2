"""Reads the launches that the CUDA back end describes when MINIDNN_DUMP_GRAPH names a file."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock


class Launch(NamedTuple):
    op: int
    name: str
    blocks: int
    bytes: int
    after: list[int]
    seconds: float = 0.0  # Once the program has been profiled.


@contextlib.contextmanager
def launches() -> Iterator[list[Launch]]:
    """Gives a list, which at the end holds the launches of the last program that was compiled or profiled inside."""
    found: list[Launch] = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.jsonl")
        with mock.patch.dict(os.environ, MINIDNN_DUMP_GRAPH=str(path)):
            yield found
        found += [Launch(**json.loads(line)) for line in path.read_text().splitlines()]
