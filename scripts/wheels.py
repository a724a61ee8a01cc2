"""Downloads the wheels that gpu_check.sh needs on a Linux machine with no network. Needs pip and uv."""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GLIBC_MINOR = 28  # The oldest that CUDA 13 supports.
SMALL_BYTES = 1_000_000


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def versions(listing: str) -> dict[str, str]:
    """Reads NAME==VERSION or NAME, apart by lines, spaces or commas. A bare name's version is empty."""
    entries = (entry.partition("==") for entry in listing.replace(",", " ").split())
    return {canonical(name): version for name, _, version in entries}


def pins(packages: dict[str, str]) -> list[str]:
    return [f"{name}=={version}" for name, version in packages.items() if version]


def resolve(requirements: Path, python: str, machine: str, installed: dict[str, str]) -> dict[str, str]:
    """pip would choose by this Python's environment markers. uv chooses by the target's."""
    with tempfile.TemporaryDirectory() as folder:
        # uv keeps the versions that it finds in its output file, wherever they satisfy the requirements.
        lock = Path(folder, "lock.txt")
        lock.write_text("\n".join(pins(installed)))
        command = [sys.executable, "-m", "uv", "pip", "compile", requirements, "--output-file", lock]
        command += ["--python-version", python, "--python-platform", f"{machine}-manylinux_2_{GLIBC_MINOR}"]
        subprocess.run([*command, "--only-binary", ":all:", "--no-header", "--no-annotate", "--quiet"], check=True)
        return versions(lock.read_text())


def download(packages: dict[str, str], python: str, machine: str, folder: Path) -> None:
    # pip matches these tags exactly, and does not add the older ones itself.
    tags = [*(f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1)), "manylinux2014"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
    command += ["--python-version", python, *(f"--platform={tag}_{machine}" for tag in tags)]
    if packages:
        subprocess.run([*command, *pins(packages)], check=True)


def fill(folder: Path, project: Path, python: str, machine: str, installed: dict[str, str]) -> list[Path]:
    """The wheels that the target lacks. Whatever else is in the folder stays."""
    folder.mkdir(parents=True, exist_ok=True)
    listing, tables = folder / "requirements.txt", tomllib.loads(project.read_text())
    requirements = [*tables["build-system"]["requires"], "cmake", "ninja", *tables["project"]["dependencies"]]
    requirements += tables["project"]["optional-dependencies"]["test"]
    # The target's PyTorch ties it to its own Python and libraries, so the project's least versions do not apply.
    listing.write_text("".join(re.sub(r"^([\w.-]+)>=[\d.]+", r"\1", line) + "\n" for line in requirements))

    needed = resolve(listing, python, machine, installed)
    lacking = {name: version for name, version in needed.items() if installed.get(name) != version}
    with tempfile.TemporaryDirectory(dir=folder) as downloads:
        download(lacking, python, machine, Path(downloads))
        wheels = []
        for wheel in sorted(Path(downloads).iterdir()):
            # A version that is not known may be too old, and a small wheel is cheap insurance.
            is_trusted = installed.get(canonical(wheel.name.split("-")[0])) == ""
            if not is_trusted or wheel.stat().st_size < SMALL_BYTES:
                wheels.append(wheel.replace(folder / wheel.name))
    return wheels


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check.sh --download", description=__doc__)
    add = parser.add_argument
    add("python", metavar="VERSION", help="the target's Python, such as 3.12")
    add("--have", type=Path, metavar="FILE", help="the target's `pip list --format=freeze`, or its packages' names")
    add("--machine", choices=["x86_64", "aarch64"], default="x86_64", help="the target's (default: %(default)s)")
    add("--to", type=Path, default=ROOT / "wheels", metavar="FOLDER", help="default: wheels")
    options = parser.parse_args()
    if not re.fullmatch(r"3\.\d+(\.\d+)?", options.python):
        parser.error(f"{options.python!r} is no Python version; give one such as 3.12")
    if not find_spec("uv"):
        parser.error("this needs uv; run: pip install uv")
    try:
        installed = versions(options.have.read_text(encoding="utf-8-sig")) if options.have else {}
        wheels = fill(options.to, ROOT / "pyproject.toml", options.python, options.machine, installed)
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {error.cmd[2]} failed, for the reason above")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: {error}")
    megabytes = sum(wheel.stat().st_size for wheel in wheels) / 1e6
    print(f"{len(wheels)} wheels for Python {options.python}, {megabytes:.1f} MB, are in {options.to}")


if __name__ == "__main__":
    main()
