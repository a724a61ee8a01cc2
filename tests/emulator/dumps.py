"""The graphs that an H100 would run, from programs that are compiled on the emulator and not run."""

import contextlib
import ctypes

from scripts import graph_dump
from tests import emulator


@contextlib.contextmanager
def launches():
    """As `graph_dump.launches`, but no kernel runs inside, and the emulated card has an H100's memory."""
    controls = ctypes.CDLL(str(emulator.backend().library))
    controls.emulate_dry_runs(1)
    try:
        with graph_dump.launches() as found:
            yield found
    finally:
        controls.emulate_dry_runs(0)
