"""Runs a case on a target, and holds the kernel to everything that the op's contract promises.

Beyond agreeing with tests/reference.py element by element, a kernel must write every output element (they start as
NaN), touch neither its inputs nor the memory around its tensors, leave padding channels zero, and repeat to the bit.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from unittest import mock

import numpy as np

from minidnn import ops
from minidnn.ops.launch import Launch
from minidnn.util import tensors
from tests import reference

FP32_TOLERANCE = 1e-4  # Of the reference's largest value.
BF16_EPSILON = 2.0**-7
POISON = 0xFF  # NaN, as f32 and as bf16.

ACTIVATIONS = ("identity", ("arctan", 1.7), "relu", "tanh", "gelu", "silu")


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """A call of a function of minidnn.ops. `build(rng, **settings)` makes its arguments."""

    op: str
    name: str
    build: Callable[..., dict]
    settings: dict

    @functools.cached_property
    def arguments(self):
        return self.build(np.random.default_rng(zlib.crc32(str(self).encode())), **self.settings)

    def __str__(self):
        return f"{self.op}-{self.name}"


def cases(build, table):
    """A case for each name and settings, of the op that `build` is named after."""
    return [Case(build.__name__, name, build, settings) for name, settings in table.items()]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def name_of(activation):
    return activation if isinstance(activation, str) else activation[0]


def epilogue(rng, shape, activation="identity", addend=False, outputs=()):
    return {"activation": activation, "outputs": outputs} | ({"addend": normal(rng, *shape)} if addend else {})


def grad_epilogue(rng, shape, activation="identity", addend=False):
    arguments = {"activation": activation}
    if activation != "identity":
        arguments["at"] = reference.slope_argument(normal(rng, *shape), activation).astype(np.float32)
    return arguments | ({"addend": normal(rng, *shape)} if addend else {})


def epilogues(**settings):
    """Each activation alone and with all the other fields, and each of those fields alone."""
    full = {"addend": True, "outputs": ("pre",)}
    table = {name_of(f): {"activation": f} for f in ACTIVATIONS}
    table |= {f"{name_of(f)}-addend-pre": {"activation": f, **full} for f in ACTIVATIONS}
    table |= {"addend": {"addend": True}, "pre": {"activation": "gelu", "outputs": ("pre",)}}
    return {name: settings | own for name, own in table.items()}


def grad_epilogues(**settings):
    table = {name_of(f): settings | {"activation": f} for f in ACTIVATIONS}
    return table | {f"{name}-addend": own | {"addend": True} for name, own in table.items()}


class CheckedLaunch(Launch):
    """Stands in for the plumbing of minidnn.ops, with poisoned and guarded memory."""

    def __init__(self, target, *arguments):
        self.target = target
        self.memory = {}  # Each tensor's whole buffer, as bytes.
        super().__init__(*arguments)

    def allocate(self, dtype, shape):
        guard = self.target.guard_bytes
        lead = guard + 16 if guard else 0  # No more aligned than ops.h promises.
        buffer = self.device.allocate(lead + tensors.nbytes(dtype, shape) + guard)
        whole = buffer.view(0, "u8", (1, 1, 1, buffer.nbytes))
        whole.write(np.full(buffer.nbytes, POISON, np.uint8))
        tensor = buffer.view(lead, dtype, shape)
        self.memory[tensor] = whole, slice(lead, lead + tensor.nbytes)
        return tensor

    def snapshot(self):
        return {tensor: whole.read().ravel() for tensor, (whole, _) in self.memory.items()}

    def run(self, name, /, **fields):
        program = self.compile(name, fields)
        before = self.snapshot()
        program.run()
        after = self.snapshot()
        outputs = {tensor: key for key, (tensor, _) in self.results.items()}
        for tensor, (_, inside) in self.memory.items():
            changed = before[tensor] != after[tensor]
            if tensor in outputs:
                changed[inside] = False
            place = f"around {outputs[tensor]}" if tensor in outputs else f"in or around an input of {tensor.shape}"
            assert not changed.any(), f"wrote {place}, at bytes {np.flatnonzero(changed)[:8] - inside.start}"
        for _ in range(1, self.target.runs):
            for tensor in outputs:
                self.memory[tensor][0].write(before[tensor])
            program.run()
            for tensor, key in outputs.items():
                assert np.array_equal(self.memory[tensor][0].read().ravel(), after[tensor]), f"{key} did not repeat"
        results = {key: self.fetch(*result) for key, result in self.results.items()}
        for key, (tensor, _) in self.results.items():
            # A padding channel has a first maximum and a variance like any other; and 0 * NaN is not 0.
            if key not in ("argmax", "inverse_std") and np.isfinite(results[key]).all():
                padding = np.count_nonzero(tensors.read(tensor)) - np.count_nonzero(results[key])
                assert padding == 0, f"{padding} of {key}'s padding values are not zero"
        return results


def call(target, op, **arguments):
    """A function of minidnn.ops, under the checks of CheckedLaunch."""
    function = getattr(ops, op)
    with mock.patch(f"{function.__module__}.Launch", functools.partial(CheckedLaunch, target)):
        return function(**arguments, device=target.device)


def assert_close(name, actual, expected, share_of_largest=FP32_TOLERANCE, share_of_each=0.0):
    """NaN and infinity must match exactly."""
    assert actual.shape == expected.shape, name
    finite = np.isfinite(expected)
    size = np.abs(np.where(finite, expected, 0))
    with np.errstate(invalid="ignore"):
        close = np.abs(actual - expected) <= share_of_largest * size.max() + share_of_each * size
    wrong = ~np.where(finite, close, (actual == expected) | (np.isnan(actual) & np.isnan(expected)))
    if wrong.any():
        places = np.argwhere(wrong)
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{len(places)} of {name}'s {expected.shape} values are wrong, from {places.min(0)} to {places.max(0)}: "
            f"{first} is {actual[first]}, not {expected[first]} (the largest is {size.max():.4g})"
        )


def _stored_as_activations(op, arguments):
    if op in ("softmax_loss", "squared_loss"):
        return () if arguments.get("fp32_input", True) else ("logits", "y")
    return () if op == "sum_of_squares" else ("x", "w", "dy", "addend", "at")


@functools.cache
def _prepared(case, bf16):
    """The arguments, and what the reference makes of them. In bf16 both sides start from the same rounded values."""
    arguments = dict(case.arguments)
    if bf16:
        names = [name for name in _stored_as_activations(case.op, arguments) if name in arguments]
        rounded = {id(arguments[name]): tensors.from_bf16(tensors.to_bf16(arguments[name])) for name in names}
        arguments |= {name: rounded[id(arguments[name])] for name in names}  # Keeps `at is x`.
    with np.errstate(invalid="ignore"):
        expected = getattr(reference, case.op)(**{key: arguments[key] for key in arguments.keys() - {"outputs"}})
    return arguments, expected


def _tolerance(device, op, arguments, name):
    if device.bf16 and device.activation_type == "f32" and op.startswith("conv"):
        # It may round its operands again after transforming them, which errs in proportion to the largest terms.
        return 4 * BF16_EPSILON, 0.0
    stored_in_bf16 = name in ("y", "pre", "dx", "gradient", "mirror") and not arguments.get("fp32_output")
    return FP32_TOLERANCE, BF16_EPSILON / 2 if stored_in_bf16 and device.activation_type == "bf16" else 0.0


def applies(case, target):
    """False for a convolution with a pool that the target does not fuse, and a mirror that it has no use for."""
    arguments = case.arguments
    outputs = arguments.get("outputs", ("dx",) if case.op == "conv_backward" else ())
    if case.op.startswith("conv") and (arguments.get("pool") or "argmax" in arguments):
        geometry = {"stride": arguments["stride"], "padding": arguments["padding"], "dx": "dx" in outputs}
        return ops.fuses_pool(arguments["x"].shape, arguments["w"].shape, **geometry, device=target.device)
    return "mirror" not in outputs or target.device.activation_type == "bf16"


def check(case, target):
    """Raises AssertionError unless the target passes the case. Says whether the case applies to it."""
    if not applies(case, target):
        return False
    arguments, expected = _prepared(case, target.device.bf16)
    results = call(target, case.op, **arguments)
    assert results
    assert results.keys() >= set(arguments.get("outputs", ()))
    for name, actual in results.items():
        tolerance = _tolerance(target.device, case.op, arguments, name)
        if name == "argmax" and "candidates" in expected:  # Rounding may pick either of two that are nearly equal.
            assert actual.max() < 4
            chosen = np.take_along_axis(expected["candidates"], actual[None].astype(int), 0)[0]
            assert_close("the value at argmax", chosen, expected["candidates"].max(0), *tolerance)
        elif name == "argmax":
            assert_close(name, actual, expected[name], 0)
        elif name == "log":
            assert_close("the loss", actual[:1], expected[name][:1])
            assert actual[1] == expected[name][1], "the count of correct samples"
        else:
            assert_close(name, actual, expected[name], *tolerance)
    return True
