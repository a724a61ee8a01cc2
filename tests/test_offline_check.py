"""scripts/gpu_check.sh: the wheels that it brings, and the two files that it leaves."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests import tools

SCRIPTS = Path(__file__).parent.parent / "scripts"
PROJECT = """
[build-system]
requires = ["builder"]
[project]
name = "example"
version = "1"
dependencies = ["large>=2", "small"]
optional-dependencies.test = ["backport; python_version < '3.13'"]
"""


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(SCRIPTS, tmp_path / "scripts")
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    return tmp_path


def check(checkout, *arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_"))}
    environment = inherited | {"PYTHON": sys.executable, "OUT": "out", "WHEELS": "wheels"} | variables
    command = ["scripts/gpu_check.sh", *arguments]
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, check=False)


def publish(index, name, version, size=0, requires=()):
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    with zipfile.ZipFile(index / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(metadata))
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
        wheel.writestr(f"{name}.py", "#" * size)


@pytest.mark.parametrize(
    ("python", "have", "brought"),
    [
        ("3.12", "large==1\nsmall==1\nCMake==1", "backport-1 builder-1 ninja-1"),
        ("3.14", "small==1", "builder-1 cmake-1 large-2 ninja-1 part_of_large-1"),
        ("3.14", "large, small, Part.Of-Large==1, cmake==1, ninja==1", "builder-1 small-2"),
    ],
    ids=["versions", "lacking", "names"],
)
def test_the_download_brings_what_the_target_lacks(checkout, python, have, brought):
    tools.module("uv")
    index = checkout / "index"
    index.mkdir()
    for name in ("builder", "cmake", "ninja", "backport", "part_of_large", "small", "large"):
        publish(index, name, 1)
    publish(index, "small", 2)
    publish(index, "large", 2, size=2_000_000, requires=["part-of-large"])
    (checkout / "have.txt").write_text(have)
    (checkout / "uv.toml").write_text('no-index = true\nfind-links = ["index"]\nno-cache = true')
    offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)}

    run = check(checkout, "--download", python, "--have", "have.txt", **offline)
    assert run.returncode == 0, run.stderr
    assert sorted(wheel.name.split("-py3")[0] for wheel in checkout.glob("wheels/*.whl")) == brought.split()


def test_a_check_leaves_whole_tables_in_one_summary_and_one_archive(checkout):
    """The stand-in for Python prints a long table, and fails as pytest."""
    python = checkout / "build" / "gpu_check" / "venv" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\nseq -f "$2 row %g" 100\ntest "$2" != pytest')
    python.chmod(0o755)

    run = check(checkout, "--rehearse", "tests", "compare")
    archive, summary = sorted((checkout / "out").iterdir())
    text = summary.read_text()
    assert run.returncode == 1 and text in run.stdout
    assert text.count("benchmarks row") == 100 and text.count("pytest row") == 40
    assert [line.split()[::3] for line in text.splitlines()[-2:]] == [["tests", "FAILED"], ["compare", "ok"]]
    with tarfile.open(archive) as logs:
        assert {"tests.log", "compare.log", "summary.txt"} <= {Path(name).name for name in logs.getnames()}
