"""Packs a program's temporary tensors into one buffer. Two share memory if no op runs while both are alive."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from minidnn.plan.emitter import ARENA, PlannedOp, Ref, refs_in
from minidnn.util.tensors import round_up

ALIGNMENT = 256  # Bytes; what a buffer of its own would have.
SHARED_KERNEL = 3  # The most neighbouring ops that a GPU does in one kernel, if their tensors do not overlap.
LARGE_BYTES = 256 << 20  # From here on, a training step on the CPU gives a little time to save memory.
MOST_FITTED = 3000  # Fitting tensors into gaps takes time in the square of their number.

type Lives = dict[Ref, list[int]]  # The first and the last op during which each tensor is alive.


def pack(ops: Sequence[PlannedOp], kept: Iterable[Ref], concurrent: bool) -> int:
    """Set the offsets of the arena's tensors, and return its size. `kept` ones outlive the last op.

    A `concurrent` device runs ops together where their tensors allow, so in training it is given more room.
    """
    lives = _lives(ops)
    if concurrent and any(op.phase == "backward" for op in ops):
        for life in lives.values():
            life[1] += SHARED_KERNEL - 1
        # A weight gradient may run at any time before the update, unless an op has to wait to reuse its inputs.
        inputs = [{name: op.fields.get(name) for name in ("x", "dy")} for op in ops if op.fields.get("dw")]
        kept = [*kept, *(ref for fields in inputs for ref in refs_in(fields) if ref.space == ARENA)]
    for ref in kept:
        lives[ref][1] = len(ops)
    return _fit_into_gaps(lives) if len(lives) <= MOST_FITTED else _reuse_equal_sizes(lives)


def most_alive(ops: Sequence[PlannedOp]) -> int:
    """The most bytes that are in use at once."""
    changes = [0] * (len(ops) + 1)
    for ref, (first, last) in _lives(ops).items():
        changes[first] += ref.nbytes
        changes[last + 1] -= ref.nbytes
    return max(accumulate(changes))


def _lives(ops: Sequence[PlannedOp]) -> Lives:
    lives: Lives = {}
    for time, op in enumerate(ops):
        last = time
        if op.name.startswith("BatchNorm"):  # A back end may finish one inside the convolution that follows.
            following = next((i for i in range(time + 1, len(ops)) if "again" not in ops[i].fields), time)
            last = following if ops[following].name.startswith(("Conv", "Depthwise")) else time
        for ref in refs_in(op.fields):
            if ref.space == ARENA:
                life = lives.setdefault(ref, [time, time])
                life[1] = max(life[1], last)
    return lives


def _fit_into_gaps(lives: Lives) -> int:
    """The largest go first, each into the lowest gap among the tensors that live at the same time."""
    refs = sorted(lives, key=lambda ref: -ref.nbytes)
    born, dead = np.array([lives[ref] for ref in refs], np.int64).reshape(-1, 2).T
    starts, ends = np.zeros(len(refs), np.int64), np.zeros(len(refs), np.int64)
    for i, ref in enumerate(refs):
        size = round_up(ref.nbytes, ALIGNMENT)
        rivals = np.flatnonzero((born[:i] <= dead[i]) & (dead[:i] >= born[i]))
        rivals = rivals[np.argsort(starts[rivals])]
        floors = np.maximum.accumulate(np.append(0, ends[rivals]))
        fits = np.append(starts[rivals] - floors[:-1] >= size, True)
        ref.offset = int(floors[fits.argmax()])
        starts[i], ends[i] = ref.offset, ref.offset + size
    return int(ends.max(initial=0))


def _reuse_equal_sizes(lives: Lives) -> int:
    """Each takes the place of a dead tensor of its size, if there is one. So deep a network repeats a few sizes."""
    dying = deque(sorted(lives, key=lambda ref: lives[ref][1]))
    free: defaultdict[int, list[int]] = defaultdict(list)
    end = 0
    for ref in sorted(lives, key=lambda ref: lives[ref][0]):
        while lives[dying[0]][1] < lives[ref][0]:
            dead = dying.popleft()
            free[round_up(dead.nbytes, ALIGNMENT)].append(dead.offset)
        size = round_up(ref.nbytes, ALIGNMENT)
        ref.offset = free[size].pop() if free[size] else end
        end = max(end, ref.offset + size)
    return end
