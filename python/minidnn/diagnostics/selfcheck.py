"""Checks a device's kernels on the machine at hand, against the plainest CPU ones: no Winograd, no wide vectors.

Nothing that is compared may jump with rounding, or a sound device could fail. So the network here is smooth, and max
pooling and ReLU are checked as single ops, where both sides are given the same winners and the same signs.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minidnn import _native, ops
from minidnn.engine import devices
from minidnn.engine.devices import Backend
from minidnn.errors import DeviceError, DivergenceError, InputError
from minidnn.network import Network
from minidnn.nn.activations import Arctan, SiLU
from minidnn.nn.layer import AvgPool, BatchNorm, Conv, Dense, Dropout, Residual
from minidnn.training.optimizers import SGD
from minidnn.util import tensors

# Shares of an array's largest value, in fp32 and in bf16. A step compounds the rounding of its ops.
OP_TOLERANCE = {False: 1e-4, True: 2.0**-5}
STEP_TOLERANCE = {False: 1e-3, True: 2.0**-3}
FAILURES_SHOWN = 5

Calls: TypeAlias = dict[str, Callable[..., ops.Outputs]]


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
_checking = ContextVar("checking", default=False)  # The check's own network asks to be checked, as any does.


def quick(backend: Backend, bf16: bool) -> None:
    """Raise DeviceError unless two small training steps agree with the CPU's. A pass holds for the process."""
    key = (backend.library, *sorted(backend.options.items()), bf16)
    if key in _passed or _checking.get():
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
    calls, convolutions = _jumpy_ops(), _convolutions() if thorough else {}
    if thorough:
        calls |= _other_ops() | convolutions
    reference = plain.open()
    expected = {name: call(device=reference) for name, call in calls.items()}
    expected_steps = _train(plain, bf16=False)

    def compare(on: _native.Device, some: Calls, choice: str = "") -> Iterator[Comparison]:
        for name, call in some.items():
            yield from _compare(name + choice, call(device=on), expected[name], OP_TOLERANCE[device.bf16])

    token = _checking.set(True)
    try:
        comparisons = list(compare(device, calls))
        comparisons += _compare("training", _train(backend, bf16), expected_steps, STEP_TOLERANCE[device.bf16])
        for options in _choices(device) if thorough else ():
            forced = replace(backend, options={**backend.options, **options}).open(bf16)
            try:
                comparisons += compare(forced, convolutions, "".join(f", {key} {n}" for key, n in options.items()))
            except InputError:
                if not options.get("tile"):
                    raise
                break  # Past the last tile.
    except RuntimeError as error:
        raise DeviceError(f"a kernel failed during the self-check of {subject}: {error}") from error
    finally:
        _checking.reset(token)
    return Report(subject, "the plainest CPU kernels", tuple(comparisons))


def _plainest() -> Backend:
    backend = devices.cpu(1, "baseline")
    return replace(backend, options={**backend.options, "winograd": 0})


def _choices(device: _native.Device) -> Iterator[dict[str, int]]:
    """Options that force each kernel, since a real network's shapes are too large to reach them by."""
    if device.is_host:
        return ({"winograd": side, "team": team} for side in (0, 4, 6, 8) for team in (0, 1))
    return ({"tile": tile, "split": split} for tile in itertools.count() for split in (1, 3))


def _compare(
    title: str, actual: Mapping[str, NDArray[Any]], expected: Mapping[str, NDArray[Any]], tolerance: float
) -> Iterator[Comparison]:
    for name, wanted in expected.items():
        got = actual.get(name, np.float32(np.nan))
        error = float(np.abs(got.astype(np.float64) - wanted).max() / np.abs(wanted).max())
        yield Comparison(f"{title}: {name}", math.inf if math.isnan(error) else error, tolerance)


def _train(backend: Backend, bf16: bool) -> dict[str, NDArray[Any]]:
    """What two steps do to a network. The second shows that a replay sees the new weights and the new clock."""
    block = Residual([Conv(24, 3, stride=2, padding=1, bias=False), BatchNorm(), SiLU()])
    layers = [Conv(16, 3), Arctan(), Conv(16, 3), Arctan(), block, AvgPool(2), Dense(32), Arctan(), Dropout(), Dense(5)]
    net = Network(layers, (12, 12, 3), device=backend, precision="bf16" if bf16 else "fp32")
    x, y = np.random.default_rng(0).integers(256, size=(6, 12, 12, 3), dtype=np.uint8), np.arange(6) % 5
    before = net.parameters()
    try:
        losses = [net.train_step(x, y, SGD(lr=0.02)) for _ in range(2)]
    except DivergenceError:
        return {}
    changes = {f"the change in {name}": values - before[name] for name, values in net.parameters().items()}
    return {"the losses": np.array(losses), **changes, **net.statistics(), "the predictions": net.predict(x)}


def _values(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    """Normal values that are exact in bf16, so that every device starts from the same ones."""
    return tensors.from_bf16(tensors.to_bf16(np.random.default_rng([seed, *shape]).standard_normal(shape)))


def _winners(*shape: int, cells: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(cells, size=shape)


def _jumpy_ops() -> Calls:
    call = functools.partial
    x, w, pooled = _values(2, 9, 9, 16), _values(3, 3, 16, 16) / 8, (2, 3, 3, 16)
    relu: dict[str, Any] = {"activation": "relu", "at": np.maximum(x, 0)}
    argmax = _winners(*pooled, cells=9)
    return {
        "max pool": call(ops.pool_forward, x, 3, stride=2, outputs=["argmax"]),
        "max pool's gradient": call(ops.pool_backward, _values(*pooled), x.shape, 3, argmax=argmax, **relu),
        "pooled convolution": call(ops.conv_forward, x, w, pool=True, activation="relu"),
        "pooled convolution's gradients": call(ops.conv_backward, x, w, _values(*pooled), argmax=argmax % 4, **relu),
    }


def _convolutions() -> Calls:
    """Shapes that end in a partial tile each way, after at least one whole one."""
    calls: Calls = {}
    for name, (n, side, channels, size, filters, stride, padding) in {
        "3x3 convolution": (2, 9, 24, 3, 136, 1, 1),
        "5x5 first layer": (2, 13, 3, 5, 20, 1, 0),
        "strided convolution": (2, 9, 136, 2, 20, 2, 1),
        "dense layer": (5, 2, 70, 2, 40, 1, 0),
    }.items():
        x, w = _values(n, side, side, channels), _values(size, size, channels, filters) / 16
        out = (side + 2 * padding - size) // stride + 1
        dy, wanted = _values(n, out, out, filters), ["dw", "dbias", *["dx"] * (channels > 3)]
        both: dict[str, Any] = {"stride": stride, "padding": padding, "activation": "silu"}
        calls[name] = functools.partial(ops.conv_forward, x, w, _values(filters), addend=dy, outputs=["pre"], **both)
        calls[f"{name}'s gradients"] = functools.partial(ops.conv_backward, x, w, dy, at=x, outputs=wanted, **both)
    return calls


def _other_ops() -> Calls:
    call = functools.partial
    x, dy, a, b = _values(5, 7, 6, 21), _values(5, 7, 6, 21, seed=1), _values(21), _values(21, seed=1)
    rows, flat = _values(37, 11), [_values(5000, seed=seed) for seed in range(4)]
    stream, at = ops.Stream(key=1 << 40 | 5, step=3, first=2), np.clip(x, -0.875, 0.875)
    augment = {"flip": 0.5, "shift": 2, "cutout": 3, "brightness": 0.2, "contrast": 0.3}
    rule: dict[str, Any] = {"learning_rate": 0.5, "momentum": 0.9, "decay": 0.1, "decayed": 3000}
    extras: dict[str, Any] = {
        "second_moment": flat[3] ** 2,
        "clip": (4.0, 1.0),
        "average": flat[3],
        "average_rate": 0.25,
    }
    calls: Calls = {
        "gather": call(ops.gather, _winners(4, 7, 6, 3, cells=256).astype(np.uint8), augment=augment, stream=stream),
        "gather of floats": call(ops.gather, x, [4, 0, 0, 2], scale=a, shift=b),
        "average pool": call(ops.pool_forward, x, 3, stride=1, padding=1, average=True),
        "average pool's gradient": call(ops.pool_backward, dy, x.shape, 3, stride=1, padding=1),
        "dropout": call(ops.pointwise_forward, x, scale=a, shift=b, drop=0.3, stream=stream),
        "dropout's gradient": call(ops.pointwise_backward, dy, scale=a, drop=0.3, stream=stream),
        "batch norm": call(ops.batch_norm_forward, x, a, b, running=(a, b * b)),
        "batch norm's gradients": call(ops.batch_norm_backward, x, dy, a, b, b * b),
        "softmax loss": call(ops.softmax_loss, rows, _winners(37, cells=11), weights=rows[0] ** 2, smoothing=0.1),
        "squared loss": call(ops.squared_loss, rows, rows[::-1]),
        "sum of squares": call(ops.sum_of_squares, flat[0]),
        "SGD": call(ops.update, flat[0], flat[1], flat[2], nesterov=True, **rule),
        "AdamW": call(ops.update, flat[0], flat[1], flat[2], **extras, **rule),
    }
    for name in _native.activations():
        calls[name] = call(ops.pointwise_forward, x, activation=(name, 1.7))
        calls[f"{name}'s gradient"] = call(ops.pointwise_backward, dy, activation=(name, 1.7), at=at)
    return calls
