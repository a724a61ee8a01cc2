"""Runs the CUDA back end without a GPU: its own sources, built by a host compiler against include/."""

import contextlib
import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from minidnn.engine.devices import Backend

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
BUILD = ROOT / "build" / "emulator"
COMPILER = os.environ.get("CXX", "g++")

RUNTIME = sorted(HERE.glob("*.cpp"))
BACK_END = sorted([*ROOT.glob("cuda/*.cu"), *ROOT.glob("cuda/*.cpp")])

# Kernels reinterpret memory freely, and fibers switch stacks behind the back of any shadow stack.
_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fcf-protection=none", "-pthread"]
_WARNINGS = ["-Wall", "-Wextra", "-Wno-unknown-pragmas"]
_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize=vptr,null", "-fno-sanitize-recover=all"]
# Python never frees everything, and fibers cannot share the fake stacks that catch a use after return.
ASAN_OPTIONS = "detect_leaks=0:detect_stack_use_after_return=0"


def backend(sanitize=False, **options):
    """The emulated card, built on first use. A sanitized one opens only in a process with `sanitizer_environment`."""
    return Backend("emulator", _library(sanitize), options)


def sanitizer_environment():
    """AddressSanitizer must be loaded before Python, and can catch exceptions only if the C++ library is too."""
    preload = f"{runtime_library('libasan.so')} {runtime_library('libstdc++.so')}"
    return {**os.environ, "LD_PRELOAD": preload, "ASAN_OPTIONS": ASAN_OPTIONS}


def runtime_library(name):
    return Path(_run([COMPILER, f"-print-file-name={name}"]).strip())


def build(name, sources, *, sanitize, overrides=None):
    """A library (if `name` ends in .so) or a program. Headers in the folder `overrides` replace the project's."""
    flags = [*_FLAGS, *(["-O1", *_SANITIZERS] if sanitize else ["-O2"])]
    objects = [_compile("runtime", RUNTIME, flags), _compile(Path(name).stem, sources, flags, overrides)]
    linker = [COMPILER, *flags, *map(str, objects), *(["-shared"] if name.endswith(".so") else [])]
    return _cached(name, linker, linker)


@functools.cache
def generated_headers():
    """The folder with the list of ops, which the package's own script writes."""
    folder = BUILD / "generated"
    with _locked("generated"):
        _run(["cmake", f"-DMINIDNN_GENERATED={folder}", "-P", str(ROOT / "cmake" / "Ops.cmake")])
    return folder


@functools.cache
def _library(sanitize):
    return build("cuda.so", BACK_END, sanitize=sanitize)


def _compile(name, sources, flags, overrides=None):
    """All the sources as one unit, since their headers are much of the work."""
    folders = [*([overrides] if overrides else []), HERE / "include", ROOT / "include", ROOT, generated_headers()]
    unit = [word for source in sources for word in ("-include", str(source))]
    compiler = [COMPILER, *flags, *_WARNINGS, *(f"-I{folder}" for folder in folders), *unit, "-x", "c++", os.devnull]
    return _cached(f"{name}.o", [*flags, _run([*compiler, "-E", "-P"])], [*compiler, "-c"])


def _cached(name, key, command):
    """The output of `command`, which runs unless some process already has run it for this key."""
    digest = hashlib.sha256("\0".join(key).encode()).hexdigest()[:16]
    output, partial = BUILD / f"{digest}-{name}", BUILD / f"{digest}.partial"
    with _locked(digest):
        if not output.exists():
            _run([*command, "-o", str(partial)])
            partial.replace(output)
    return output


@contextlib.contextmanager
def _locked(name):
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _run(command):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if result.returncode:
        raise RuntimeError(f"cannot build the emulator:\n{result.stderr}")
    return result.stdout
