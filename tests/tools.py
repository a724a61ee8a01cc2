"""Outside tools and libraries that tests use. A user's machine may lack one, and CI may not."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest


def lacking(what):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def module(name):
    """`pytest.importorskip`, except that it does not skip in CI."""
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        lacking(f"{name}: pip install '.[dev]'")
    return importlib.import_module(name)


def mpiexec():
    """The launcher beside this Python, else the one on PATH."""
    if importlib.util.find_spec("mpi4py") is None:  # Importing it would start MPI in this process.
        lacking("mpi4py: pip install '.[mpi]'")
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return shutil.which("mpiexec", path=folders) or lacking("mpiexec: pip install mpich")
