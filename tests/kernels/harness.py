"""Runs a case on a target, and holds the kernel to everything that the op's contract promises.

Beyond agreeing with its reference element by element, a kernel must write every output element (they start as
NaN), touch neither its inputs nor the memory around its tensors, leave padding channels zero, and repeat to the bit.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping
from unittest import mock

import numpy as np

from minidnn import _native, ops
from minidnn.ops.launch import Launch
from minidnn.util import tensors
from tests import reference

FP32_TOLERANCE = 1e-4  # Of the reference's largest value.
BF16_EPSILON = 2.0**-7
POISON = 0xFF  # NaN, as f32 and as bf16.

PARAMETERS = {"arctan": 1.7, "leaky_relu": 0.1}
ACTIVATIONS = tuple((name, PARAMETERS[name]) if name in PARAMETERS else name for name in _native.activations())


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One pass of an op, as its test file describes it.

    Attributes:
        build: `(rng, **settings)` makes a case's arguments. Its name is the op's, as `pool_forward` is PoolForward's.
        reference: `(**arguments)` gives every output by name, in float64. It is not handed `outputs`.
        run: `(launch, **arguments)` runs the op through a `Launch`. By default, its namesake in minidnn.ops does.
        rounded: `(arguments)` names those that a bf16 device rounds. The reference starts from the rounded values.
        slack: `(device, arguments, output)` is the share of the largest value that the op's own arithmetic may add
            to the error, beyond fp32's and the rounding of an output that is stored in bf16.
        applies: `(device, arguments)` is false for a case that the device is never asked to run.
        any_padding: The outputs whose padding channels need not be zero.
        compare: For an output that is not simply close to the reference's, `(actual, all expected, tolerance)`.
    """

    build: Callable
    reference: Callable
    run: Callable | None = None
    rounded: Callable = lambda arguments: ("x", "w", "dy", "addend", "at")
    slack: Callable = lambda device, arguments, output: 0
    applies: Callable = lambda device, arguments: True
    any_padding: tuple = ()
    compare: Mapping = dataclasses.field(default_factory=dict)

    @property
    def __name__(self):
        return self.build.__name__

    def launch(self, make_launch, device, arguments):
        """Runs the op with `make_launch` in the place of `Launch`."""
        if self.run is not None:
            wanted = arguments.get("outputs", ())
            own = {key: value for key, value in arguments.items() if key != "outputs"}
            return self.run(make_launch(device, "fp32", wanted, wanted), **own)
        function = getattr(ops, self.__name__)
        with mock.patch(f"{function.__module__}.Launch", make_launch):
            return function(**arguments, device=device)


def op(reference, **details):
    """Makes an `Op` of the function that builds its arguments."""
    return lambda build: Op(build, reference, **details)


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    op: str
    name: str
    definition: Op
    settings: dict

    @functools.cached_property
    def arguments(self):
        return self.definition.build(np.random.default_rng(zlib.crc32(str(self).encode())), **self.settings)

    def __str__(self):
        return f"{self.op}-{self.name}"


def cases(definition, table):
    """A case of that op for each name and settings."""
    return [Case(definition.__name__, name, definition, settings) for name, settings in table.items()]


def truncation(terms):
    """The share of the largest sum that tensor cores may lose in a sum of so many products.

    They add as few as 8 products at a time and then truncate, which loses half a unit in the last place on average.
    These losses all point toward zero, so they grow with the length and not with its root.
    """
    return terms / 8 * 2.0**-24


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

    def __init__(self, target, *arguments, any_padding=()):
        self.target = target
        self.any_padding = any_padding
        self.activation = "identity"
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

    def epilogue(self, activation, addend, shape):
        self.activation = activation
        return super().epilogue(activation, addend, shape)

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
            if key not in self.any_padding and np.isfinite(results[key]).all():  # 0 * NaN is not 0.
                self._check_padding(key, tensors.read(tensor), results[key].shape)
        return results

    def _check_padding(self, key, stored, shape):
        """It is zero, or what the epilogue's activation makes of zero, which the planner then has cleared."""
        wanted = reference.activate(0, self.activation) if key == "y" else 0
        is_wrong = np.abs(stored - wanted) > FP32_TOLERANCE * abs(wanted)
        is_wrong |= np.isnan(stored)
        is_wrong[tuple(slice(extent) for extent in self.padded(shape, 1))] = False
        assert not is_wrong.any(), f"{is_wrong.sum()} of {key}'s padding values are not {wanted or 'zero'}"


def _run(target, definition, arguments):
    """An op's outputs, and the type that the device stored each in."""
    launches = []

    def make_launch(*options):
        launches.append(CheckedLaunch(target, *options, any_padding=definition.any_padding))
        return launches[-1]

    results = definition.launch(make_launch, target.device, arguments)
    return results, {key: tensor.dtype for key, (tensor, _) in launches[-1].results.items()}


def call(target, definition, /, **arguments):
    """An op's outputs, under the checks of CheckedLaunch."""
    return _run(target, definition, arguments)[0]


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


def assert_is_gradient(gradient, loss, point):
    """Holds a reference's backward pass to its forward pass, by finite differences along a random direction."""
    direction = np.random.default_rng(1).standard_normal(point.shape)
    slope = (loss(point + 1e-6 * direction) - loss(point - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=1e-6)


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


@functools.cache
def _prepared(case, bf16):
    """The arguments, and what the reference makes of them. In bf16 both sides start from the same rounded values."""
    arguments = dict(case.arguments)
    if bf16:
        names = [name for name in case.definition.rounded(arguments) if arguments.get(name) is not None]
        rounded = {id(arguments[name]): tensors.from_bf16(tensors.to_bf16(arguments[name])) for name in names}
        arguments |= {name: rounded[id(arguments[name])] for name in names}  # Keeps `at is x`.
    with np.errstate(invalid="ignore"):
        expected = case.definition.reference(**{key: arguments[key] for key in arguments.keys() - {"outputs"}})
    return arguments, expected


def applies(case, target):
    return case.definition.applies(target.device, case.arguments)


def check(case, target):
    """Raises AssertionError unless the target passes the case. Says whether the case applies to it."""
    if not applies(case, target):
        return False
    definition, device = case.definition, target.device
    arguments, expected = _prepared(case, device.bf16)
    results, types = _run(target, definition, arguments)
    assert results
    assert results.keys() >= set(arguments.get("outputs", ()))
    for name, actual in results.items():
        share_of_largest = FP32_TOLERANCE + definition.slack(device, arguments, name)
        share_of_each = BF16_EPSILON / 2 if types[name] == "bf16" else 0
        if name in definition.compare:
            definition.compare[name](actual, expected, (share_of_largest, share_of_each))
        elif actual.dtype.kind in "iu":
            assert_close(name, actual, expected[name], 0)
        else:
            assert_close(name, actual, expected[name], share_of_largest, share_of_each)
    return True
