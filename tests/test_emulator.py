"""The emulator earns trust: it catches planted bugs, enforces CUDA's rules, and agrees with CuTe."""

import os
import signal
import subprocess

import pytest

from tests import cuda_tools, emulator

PROGRAMS = emulator.HERE / "programs"
WRONG = "wrong result"


def _barrier(comment):
    return "gemm.h", f"__syncthreads();  // {comment}", "if (!BUG) __syncthreads();  //", WRONG


# Each bug's header, the text that it replaces there, its own text, and what the emulator then says.
BUGS = {
    "no barrier in the main loop": _barrier("Other warps' copies"),
    "no barrier before the sums are stored": _barrier("The sums overwrite"),
    "no barrier after the sums are stored": _barrier("Each thread reads"),
    "no wait": ("gemm.h", "ptx::wait_copies<kAhead - 1>();", "if (!BUG) ptx::wait_copies<kAhead - 1>();", WRONG),
    "a wait for one group too few": (
        "gemm.h",
        "ptx::wait_copies<kAhead - 1>();",
        "BUG ? ptx::wait_copies<kAhead>() : ptx::wait_copies<kAhead - 1>();",
        WRONG,
    ),
    "no wait for the last copies": ("gemm.h", "ptx::wait_copies<0>();", "if (!BUG) ptx::wait_copies<0>();", WRONG),
    "a read out of bounds whose value is unused": (
        "conv.h",
        "Fill::row(i), n - 1)",
        "Fill::row(i), n - 1 + BUG)",
        "AddressSanitizer: heap-buffer-overflow",
    ),
    "a write out of bounds": (
        "gemm.h",
        "min(Tile::kM, m - top)",
        "min(Tile::kM, m - top + BUG)",
        "AddressSanitizer: heap-buffer-overflow",
    ),
    "a copy past shared memory": (
        "gemm.h",
        "loader.copy(i, filling)",
        "loader.copy(i, filling + BUG * Tile::kStageBytes)",
        "cp.async writes outside shared memory",
    ),
    "a misaligned copy": ("conv.h", "origin + offsets_[i]", "origin + offsets_[i] + BUG", "cp.async has a misaligned"),
    "a misaligned ldmatrix": ("tiles.h", "panel + offset);", "panel + offset + 8 * BUG);", "ldmatrix has a misaligned"),
    "a misaligned vector load": (
        "gemm.h",
        "Tile::kPitch + column)",
        "Tile::kPitch + column + BUG)",
        "to misaligned address",
    ),
    "a divergent mma": ("tiles.h", "ptx::mma(", "if (!BUG || lane() != 5) ptx::mma(", "a warp diverged"),
    "a divergent barrier": (
        "gemm.h",
        "Tile tile;",
        "if (BUG && threadIdx.x >= 96) return; Tile tile;",
        "a block diverged at a barrier",
    ),
    "no swizzle": ("tiles.h", "(chunk ^ key)", "(chunk ^ (BUG ? 0 : key))", "ldmatrix has a bank conflict"),
}

GARBAGE = "-1"
RULES = {
    "fresh memory": GARBAGE,
    "fresh shared memory": GARBAGE,
    "tall grid": "the grid is empty or too large",
    "empty grid": "the grid is empty or too large",
    "large block": "a block is not a row of 1 to 1024 threads",
    "48 KB": "7",
    "49 KB": "more shared memory than the kernel has opted in to",
    "49 KB, opted in": "7",
    "228 KB": "more shared memory than the card has",
    "edge": "14",
    "missing edge": "7",
    "joined stream": "5",
    "unjoined stream": GARBAGE,
    "pinned memory reused": "6",
    "copy past the end": "a copy's kind does not match its pointers",
    "pageable memory": "a copy with pageable memory may block",
    "other device": "the stream belongs to another device than the current one",
}


def _run(*command):
    environment = {**os.environ, "ASAN_OPTIONS": f"{emulator.ASAN_OPTIONS}:symbolize=0"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60, check=False)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The real GEMM core with every bug in it, each behind a switch."""
    cuda_tools.require_sanitizers()
    folder = tmp_path_factory.mktemp("planted")
    (folder / "cuda").mkdir()
    headers = {header: (emulator.ROOT / "cuda" / header).read_text() for header, *_ in BUGS.values()}
    for name, (header, old, new, _) in BUGS.items():
        assert headers[header].count(old) == 1, f"{header} has changed where '{name}' is planted"
        headers[header] = headers[header].replace(old, new.replace("BUG", f'planted("{name}")'))
    for header, text in headers.items():
        (folder / "cuda" / header).write_text(text)
    return emulator.build("planted", [PROGRAMS / "planted.cu"], sanitize=True, overrides=folder)


@pytest.fixture(scope="module")
def rules():
    return emulator.build("rules", [PROGRAMS / "rules.cu"], sanitize=False)


def test_without_a_bug_the_product_is_exact(planted):
    result = _run(planted, "none")
    assert (result.stdout, result.stderr, result.returncode) == ("exact\n", "", 0)


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(planted, bug):
    result = _run(planted, bug)
    assert BUGS[bug][-1] in result.stdout + result.stderr


@pytest.mark.parametrize(("scene", "outcome"), RULES.items())
def test_the_runtime_is_as_strict_as_a_card(rules, scene, outcome):
    assert _run(rules, scene).stdout.strip() == outcome


def test_the_host_cannot_touch_device_memory(rules):
    assert _run(rules, "host access").returncode == -signal.SIGSEGV


def test_fragment_layouts_are_those_of_cute(tmp_path):
    includes = [f"-I{emulator.ROOT}", f"-I{cuda_tools.cute_headers()}"]
    program = tmp_path / "layouts"
    subprocess.run([cuda_tools.nvcc(), "-std=c++17", *includes, PROGRAMS / "layouts.cpp", "-o", program], check=True)
    wrong = dict(line.split() for line in _run(program).stdout.splitlines())
    assert int(wrong.pop("mismatched")) > 0, "the check cannot tell one layout from another"
    assert wrong == {"mma": "0", "ldmatrix": "0", "ldmatrix.trans": "0"}
