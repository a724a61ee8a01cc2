"""A large step whose layers treat each sample alone takes its batch a slice at a time, and adds up the gradients."""

import math
from collections.abc import Sequence
from dataclasses import replace

from minidnn.plan import arena
from minidnn.plan.emitter import ARENA, PlannedOp, Ref
from minidnn.plan.layout import Layout
from minidnn.util.tensors import round_up

MOST_SLICES = 8
ROWS_FOR_A_THREAD = 4
# Each slice passes over the weights and their gradients again, so its own tensors must be this many times as large.
WEIGHT_MULTIPLE = 6


def slices(rows: int, ops: Sequence[PlannedOp], layout: Layout) -> list[range]:
    """Of the batch that these ops take whole. All but the last share out evenly among the threads."""
    traits = layout.traits
    least_bytes = max(arena.LARGE_BYTES // 2, WEIGHT_MULTIPLE * 4 * layout.trained)
    count = max(min(arena.most_alive(ops) // least_bytes, rows // (ROWS_FOR_A_THREAD * traits.threads), MOST_SLICES), 1)
    size = round_up(-(-rows // count), math.lcm(traits.threads, 4))  # Any 4 samples are a multiple of 16 bytes.
    return [range(first, min(first + size, rows)) for first in range(0, rows, size)]


class GradientSums:
    """Redirects each slice's gradients, and adds each to those before it while it is in cache."""

    def __init__(self) -> None:
        self._totals: dict[int, Ref] = {}  # By the gradient's offset.

    def add(self, ops: Sequence[PlannedOp], is_last: bool) -> list[PlannedOp]:
        result = []
        for op in ops:
            gradients = {
                key: ref for key, ref in op.fields.items() if isinstance(ref, Ref) and ref.space == "gradients"
            }
            parts = {key: Ref(ARENA, "f32", ref.shape) for key, ref in gradients.items()}
            result.append(replace(op, fields=op.fields | parts))
            for key, gradient in gradients.items():
                total = parts[key]
                if earlier := self._totals.get(gradient.offset):
                    total = gradient if is_last else replace(total)
                    fields = {"x": parts[key], "epilogue": {"addend": earlier}, "y": total}
                    result.append(PlannedOp("PointwiseForward", fields, op.layer, op.phase, 0))
                self._totals[gradient.offset] = total
        return result
