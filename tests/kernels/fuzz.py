"""Tries to crash the interpreter through minidnn._native: python -m tests.kernels.fuzz TARGET ROUNDS [SEED]

Each attempt is printed before it is made, so the last line names the one that crashed.
"""

import contextlib
import copy
import functools
import gc
import itertools
import pickle
import random
import sys

import numpy as np

from minidnn import _native
from minidnn.util import tensors
from tests.kernels import harness, targets
from tests.kernels.cases import CASES

REFUSALS = (TypeError, ValueError, MemoryError)
NUMBERS = (0, 1, 2, 3, 5, 8, 17, 100, -1, 2**15, 2**15 + 1, 2**30, 2**31 - 1, -(2**31), 2**31, 2**64 - 1)
SCALARS = (*NUMBERS, 0.999999, -0.5, 1e38, float("nan"), float("inf"), True, False, None, "relu", ("gelu", 0.0), {})


def _slots(fields, path=""):
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _slots(value, f"{path}{key}.")
        else:
            yield fields, key, path + key


class Spoiled(harness.CheckedLaunch):
    """Changes a few things in a well-formed op. The op may be refused; if not, it must keep to its tensors."""

    def __init__(self, rng, tally, *arguments):
        super().__init__(*arguments)
        self.rng, self.tally = rng, tally

    def run(self, name, /, **fields):
        changes = (self.scalar, self.window, self.swap, self.retype, self.resize, self.resize, self.scramble)
        for _ in range(self.rng.randint(1, 3)):
            print(" ", self.rng.choice(changes)(list(_slots(fields))), flush=True)
        try:
            program = self.device.compile([_native.op(name, **fields)])
        except REFUSALS:
            self.tally["refused"] += 1
        else:
            program.run()
            self.tally["ran"] += 1
            for tensor, memory in self.snapshot().items():
                memory[self.memory[tensor][1]] = harness.POISON
                assert (memory == harness.POISON).all(), f"wrote around a tensor of {tensor.shape}"
        return {}

    def scalar(self, slots):
        fields, key, path = self.rng.choice(slots)
        fields[key] = self.rng.choice(SCALARS)
        return f"{path} = {fields[key]!r}"

    def window(self, slots):
        return self.scalar([slot for slot in slots if slot[2].startswith(("window", "augment"))] or slots)

    def swap(self, slots):
        fields, key, path = self.rng.choice(slots)
        fields[key] = self.rng.choice(list(self.memory))
        return f"{path} = another tensor, of {fields[key].shape}"

    def retype(self, slots):
        fields, key, path = self.rng.choice(slots)
        if isinstance(fields[key], _native.Tensor):
            fields[key] = self.allocate(self.rng.choice(list(tensors.HOST_TYPES)), fields[key].shape)
        return f"{path} in another type"

    def resize(self, slots):
        """Changes an extent in all the tensors of one shape at once, so that the op often stays well-formed."""
        old = self.rng.choice(list(self.memory)).shape
        axis = self.rng.randrange(4)
        new = (
            *old[:axis],
            self.rng.choice([1, 2, max(old[axis] - 1, 1), old[axis] + 1, old[axis] + 16]),
            *old[axis + 1 :],
        )
        for fields, key, _ in slots:
            if isinstance(fields[key], _native.Tensor) and fields[key].shape == old:
                fields[key] = self.allocate(fields[key].dtype, new)
        return f"{old} becomes {new}"

    def scramble(self, _):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        for tensor in self.memory:
            tensor.write(np.frombuffer(rng.bytes(tensor.nbytes), tensors.HOST_TYPES[tensor.dtype]))
        return "random bits in every tensor: clock, order, labels and argmax too"


def spoil_ops(target, rounds, seed):
    rng, tally = random.Random(seed), {"ran": 0, "refused": 0}
    usable = sorted((case for case in CASES if harness.applies(case, target)), key=str)
    kinds = [list(group) for _, group in itertools.groupby(usable, lambda case: case.op)]
    for _ in range(rounds):
        case = rng.choice(rng.choice(kinds))
        print(case, flush=True)
        case.definition.launch(functools.partial(Spoiled, rng, tally, target), target.device, case.arguments)
    return tally


def misuse_objects(target):
    """Calls everything in the module with every short list of wrong arguments, on right and wrong objects."""
    device = target.device
    buffer = device.allocate(64)
    clock = buffer.view(0, "i32", (1, 1, 1, 2))
    op = _native.op("Advance", clock=clock)
    objects = [device, buffer, clock, op, device.compile([op])]
    junk = [None, -1, 0, 2**70, "f32", [None], [op, None], {"h": None}, np.zeros(2, np.int32)[::-1], *objects]
    functions = [_native.op, _native.open_device, copy.copy, pickle.dumps]
    for kind in map(type, objects):
        members = [member.fget if isinstance(member, property) else member for member in vars(kind).values()]
        functions += [kind, kind.__new__, type("Subclass", (kind,), {}), *filter(callable, members)]
    for function in functions:
        print(function, flush=True)
        for arguments in itertools.chain.from_iterable(itertools.product(junk, repeat=count) for count in range(3)):
            with contextlib.suppress(Exception):
                function(*arguments)

    for number in NUMBERS:
        print("sizes of", number, flush=True)
        for attempt in (
            functools.partial(buffer.view, number, "f32", (1, 1, 1, 4)),
            functools.partial(buffer.view, 0, "f32", (number,) * 4),
            functools.partial(device.fuses_pool, dict.fromkeys(["h", "w", "stride", "top"], number), *[number] * 4),
            functools.partial(device.fuses_pool, {"h": 3, "w": 3}, *[number] * 4),
        ):
            with contextlib.suppress(*REFUSALS):
                attempt()

    for one, other in itertools.permutations(objects, 2):
        print(one, "as a", type(other), flush=True)
        with contextlib.suppress(TypeError):
            kind, one.__class__ = type(one), type(other)
            one.__class__ = kind
            raise AssertionError("one native object can pass for another")


def outlive_owners(target):
    print("a program without its device, buffer and op", flush=True)
    device = target.backend.open(target.precision == "bf16")
    clock = tensors.zeros(device, "i32", (1, 1, 1, 2))
    program = device.compile([_native.op("Advance", clock=clock)])
    del device
    gc.collect()
    program.run(3)
    assert clock.read().ravel().tolist() == [3, 3]
    del clock
    program.run()


def main(name, rounds, seed=0):
    (target,) = (target for target in targets.every_target() if target.name == name)
    tally = spoil_ops(target, int(rounds), int(seed))
    misuse_objects(target)
    outlive_owners(target)
    print(tally["ran"], "ran", tally["refused"], "refused")


if __name__ == "__main__":
    main(*sys.argv[1:])
