import itertools
import platform
from pathlib import Path

from minidnn.cli.options import Device
from minidnn.cli.output import say, say_wrapped
from minidnn.errors import DeviceError

_EXTRAS = {"onnx": "onnx", "mpi": "mpi4py"}


def command(device: Device = "auto") -> None:
    """Show the build and the devices, and check the kernels."""
    from minidnn.diagnostics import selfcheck
    from minidnn.engine import devices

    say_wrapped(f"{version()} in {Path(devices.__file__).parent}")
    say_wrapped(f"Python {platform.python_version()}, NumPy {_version('numpy')}, {platform.platform()}")
    say_wrapped(f"Back ends: {', '.join(sorted(library.stem for library in devices.LIBRARIES.glob('*.so')))}")
    say_wrapped(
        f"Extras: {', '.join(f'{extra} ({package} {_version(package)})' for extra, package in _EXTRAS.items())}"
    )
    say()
    say_wrapped(f"cpu: {devices.cpu().open().description}")
    for index in itertools.count():
        try:
            say_wrapped(f"cuda:{index}: {devices.cuda(index).open().description}")
        except devices.FullDeviceError as error:
            say_wrapped(f"cuda:{index}: {error}")
        except DeviceError as error:
            if index == 0:
                say_wrapped(f"cuda: {error}")
            break
    say()
    reports = selfcheck.full(device)
    for report in reports:
        for line in str(report).splitlines():
            say(line)
    if not all(report.passed for report in reports):
        raise DeviceError("the kernel self-check failed; do not trust results from the devices marked above")


def version() -> str:
    """A source tree has no record of its version."""
    return f"minidnn {_version('minidnn', '(from source)')}"


def _version(package: str, missing: str = "not installed") -> str:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return missing
