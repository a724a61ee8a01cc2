"""The outside tools that the CUDA tests use."""

import importlib.metadata
import shutil
from pathlib import Path

from tests import emulator
from tests.tools import lacking


def binary_utility(name):
    """From PyPI if it is installed, since some toolkits leave it out."""
    try:
        return next(file.locate() for file in importlib.metadata.files(f"nvidia-cuda-{name}") if file.name == name)
    except importlib.metadata.PackageNotFoundError:
        return Path(shutil.which(name) or lacking(f"{name}: pip install nvidia-cuda-{name}"))


def cute_headers():
    try:
        return importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    except importlib.metadata.PackageNotFoundError:
        return lacking("CuTe's headers: pip install --no-deps nvidia-cutlass")


def nvcc():
    return shutil.which("nvcc") or lacking("nvcc")


def require_sanitizers():
    if not emulator.runtime_library("libasan.so").exists():
        lacking("GCC's AddressSanitizer library")
