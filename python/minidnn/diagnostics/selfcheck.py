"""Checks a device's kernels on the machine at hand, against the plainest CPU ones: no Winograd, no wide vectors.

Nothing that is compared may jump with rounding, or a sound device could fail. So the network of its cases is smooth,
and max pooling and ReLU are checked as single ops, where both sides are given the same winners and the same signs.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn import _native
from minidnn.diagnostics import cases
from minidnn.engine import devices
from minidnn.engine.devices import Backend
from minidnn.errors import DeviceError

# Shares of an array's largest value, in fp32 and in bf16. A step compounds the rounding of its ops.
OP_TOLERANCE = {False: 1e-4, True: 2.0**-5}
STEP_TOLERANCE = {False: 1e-3, True: 2.0**-3}
FAILURES_SHOWN = 5


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float  # The largest difference, as a share of the largest expected value.
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Report:
    subject: str
    against: str
    comparisons: tuple[Comparison, ...]

    @property
    def failures(self) -> list[Comparison]:
        """The worst first."""
        return sorted((c for c in self.comparisons if not c.passed), key=lambda c: -c.error / c.tolerance)

    @property
    def passed(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        count, failures = len(self.comparisons), self.failures
        if not failures:
            return f"ok: {self.subject}: all {count} results agree with {self.against}"
        lines = [f"FAILED: {self.subject}: {len(failures)} of {count} results differ from {self.against}"]
        for failure in failures[:FAILURES_SHOWN]:
            amount = f"off by {failure.error:.2g} of its largest value, where {failure.tolerance:.2g} is allowed"
            lines.append(f"  {failure.name}: {amount if math.isfinite(failure.error) else 'not finite'}")
        return "\n".join(lines)


_passed: set[tuple[object, ...]] = set()


def quick(backend: Backend, bf16: bool) -> None:
    """Raise DeviceError unless two small training steps agree with the CPU's. A pass holds for the process."""
    key = (backend.library, *sorted(backend.options.items()), bf16)
    if key in _passed:
        return
    report = check(backend, bf16, thorough=False)
    if not report.passed:
        raise DeviceError(
            f"the self-check of '{backend.name}' failed, so its results cannot be trusted; use the device 'cpu', "
            f"and report the output of `minidnn doctor`\n{report}"
        )
    _passed.add(key)


def full(device: str | Backend = "auto") -> list[Report]:
    """Check each instruction set of the CPU and, if `device` is a GPU, that too, in each precision that they have."""
    chosen = devices.choose(device)
    backends = [devices.cpu(instruction_set=name) for name in _native.instruction_sets()]
    backends += [chosen] if chosen.name != "cpu" else []
    return [check(backend, bf16) for backend in backends for bf16 in sorted({False, backend.open(bf16=True).bf16})]


def check(backend: Backend, bf16: bool, *, thorough: bool = True) -> Report:
    """Compare training steps and the ops that they leave out; if thorough, every op and every choice of kernel."""
    device, plain = backend.open(bf16), _plainest()
    subject = f"{device.description}, {'bf16' if device.bf16 else 'fp32'}"
    calls, convolutions = cases.jumpy_ops(), cases.convolutions() if thorough else {}
    if thorough:
        calls |= cases.layers() | cases.other_ops() | convolutions
    reference = plain.open()
    expected = {name: call(device=reference) for name, call in calls.items()}
    expected_steps = cases.train(plain, bf16=False)

    def compare(on: _native.Device, some: cases.Calls, choice: str = "") -> Iterator[Comparison]:
        for name, call in some.items():
            yield from _compare(name + choice, call(device=on), expected[name], OP_TOLERANCE[device.bf16])

    try:
        comparisons = list(compare(device, calls))
        comparisons += _compare("training", cases.train(backend, bf16), expected_steps, STEP_TOLERANCE[device.bf16])
        for options in _choices(device) if thorough else ():
            forced = replace(backend, options={**backend.options, **options}).open(bf16)
            try:
                comparisons += compare(forced, convolutions, "".join(f", {key} {n}" for key, n in options.items()))
            except ValueError:
                if not options.get("tile"):
                    raise
                break  # Past the last tile.
    except RuntimeError as error:
        raise DeviceError(f"a kernel failed during the self-check of {subject}: {error}") from error
    return Report(subject, "the plainest CPU kernels", tuple(comparisons))


def _plainest() -> Backend:
    backend = devices.cpu(1, "baseline")
    return replace(backend, options={**backend.options, "winograd": 0})


def _choices(device: _native.Device) -> Iterator[dict[str, int]]:
    """Options that force each kernel, since a real network's shapes are too large to reach them by."""
    if device.is_host:
        fast = {"int16": 1} if device.bf16 else {}
        return ({"winograd": side, "team": team, **fast} for side in (0, 4, 6, 8) for team in (0, 1))
    return ({"tile": tile, "split": split} for tile in itertools.count() for split in (1, 3))


def _compare(
    title: str, actual: Mapping[str, NDArray[Any]], expected: Mapping[str, NDArray[Any]], tolerance: float
) -> Iterator[Comparison]:
    for name, wanted in expected.items():
        got = actual.get(name, np.float32(np.nan))
        error = float(np.abs(got.astype(np.float64) - wanted).max() / (np.abs(wanted).max() or 1))
        yield Comparison(f"{title}: {name}", math.inf if math.isnan(error) else error, tolerance)
