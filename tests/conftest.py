"""Fixtures over the devices. Pick some with `-k avx2`, `-k baseline`, `-k emulator` or `-k gpu`.

What `precision="auto"` means depends on the processor. `--auto` settles it for a run, subprocesses included.
"""

import os

import pytest
from hypothesis import settings

from minidnn import _native
from minidnn.engine import devices
from tests import wide_cpu
from tests.kernels import targets

pytest.register_assert_rewrite("tests.kernels.harness")

settings.register_profile("minidnn", derandomize=True, deadline=None, database=None)
settings.load_profile("minidnn")


def pytest_addoption(parser):
    explanation = "make the CPU's default precision fp32, the fast one, or the other one than this processor's own"
    parser.addoption("--auto", choices=["fp32", "fast", "other"], help=explanation)


def pytest_configure(config):
    wanted = config.getoption("auto")
    if wanted is None or hasattr(config, "workerinput"):  # A worker inherits the choice.
        return
    is_fast = {name: devices.cpu(1, name).open(bf16=True).bf16 for name in _native.instruction_sets()}
    fast = not is_fast[_native.instruction_sets()[0]] if wanted == "other" else wanted == "fast"
    suitable = [name for name in is_fast if is_fast[name] == fast]
    os.environ["MINIDNN_ISA"] = suitable[0] if suitable else str(wide_cpu.backend().library)
    if devices.cpu(1).open(bf16=True).bf16 != fast:
        raise pytest.UsageError(f"no build of the CPU kernels gives --auto={wanted} here")


def pytest_report_header():
    device = devices.cpu().open(bf16=True)
    return f"cpu: {device.description}; auto is {'the fast precision' if device.bf16 else 'fp32'}"


@pytest.fixture(params=targets.every_target(), ids=str)
def target(request):
    """Every device, in each of its precisions."""
    return request.param


@pytest.fixture(params=targets.hardware(), ids=str)
def hardware(request):
    """Every device but the CUDA emulator."""
    return request.param
