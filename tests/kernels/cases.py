"""What the ops' test files hold, gathered from all of them.

A file tests/kernels/test_NAME.py may define:
    CASES     Small cases, for every target, the sanitizers and the fuzzer.
    LAYERS    {a layer's class: its part of tests/core/reference_network.py}.
    LOSSES    {a loss's name: its reference}.
    NETWORKS  {name: (layers, input shape, loss)}, small networks that tests/core/test_networks.py checks whole.
"""

import importlib
from pathlib import Path

MODULES = [
    importlib.import_module(f"tests.kernels.{path.stem}") for path in sorted(Path(__file__).parent.glob("test_*.py"))
]


def _merged(table):
    return {key: value for module in MODULES for key, value in getattr(module, table, {}).items()}


CASES = [case for module in MODULES for case in getattr(module, "CASES", ())]
LAYERS = _merged("LAYERS")
LOSSES = _merged("LOSSES")
NETWORKS = _merged("NETWORKS")
