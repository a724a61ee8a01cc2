"""Packs a program's temporary tensors into one buffer. Two share memory if no op runs while both are alive."""

from collections.abc import Iterable, Sequence

import numpy as np

from minidnn.plan.emitter import ARENA, PlannedOp, Ref, refs_in
from minidnn.util.tensors import round_up

ALIGNMENT = 256  # Bytes; what a buffer of its own would have.


def pack(ops: Sequence[PlannedOp], kept: Iterable[Ref]) -> int:
    """Set the offsets of the arena's tensors, and return its size. `kept` ones outlive the last op."""
    lives: dict[Ref, list[int]] = {}
    for time, op in enumerate(ops):
        last = time + op.name.startswith("BatchNorm")  # A back end may finish one inside the next op.
        for ref in refs_in(op.fields):
            if ref.space == ARENA:
                lives.setdefault(ref, [time, time])[1] = last
    for ref in kept:
        lives[ref][1] = len(ops)

    # The largest go first, each into the lowest gap among the tensors that live at the same time.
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
