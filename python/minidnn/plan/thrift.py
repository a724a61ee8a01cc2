"""Rewrites a training step's batch normalisations, so that on the CPU they keep less for the backward pass."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from minidnn.plan import arena
from minidnn.plan.emitter import ARENA, PlannedOp, Ref, refs_in

CONVOLUTIONS = ("ConvBackward", "DepthwiseBackward")


def rewrite(ops: Sequence[PlannedOp], may_round: bool) -> list[PlannedOp]:
    if arena.most_alive(ops) >= arena.LARGE_BYTES:
        ops = _normalize_again(_standardize(ops) if may_round else ops)
    return _spend_gradients(ops)


def _standardize(ops: Sequence[PlannedOp]) -> list[PlannedOp]:
    """A batch normalisation keeps a convolution's result standardised, in 16 bits, in place of the result itself."""
    readers = _backward_readers(ops)
    convolved = {op.fields["y"] for op in ops if op.name in ("ConvForward", "DepthwiseForward")}
    halves: dict[Ref, Ref] = {}
    result = []
    for op in ops:
        x: Any = op.fields.get("x")
        if op.name == "BatchNormForward" and x in convolved:
            if [ops[time].name for time in readers[x]] == ["BatchNormBackward"]:
                halves[x] = Ref(ARENA, "u16", x.shape)
                op = replace(op, fields=op.fields | {"standardized": halves[x]})
        elif op.name == "BatchNormBackward" and x in halves:
            op = replace(op, fields=op.fields | {"x": halves[x]})
        result.append(op)
    return result


def _normalize_again(ops: Sequence[PlannedOp]) -> list[PlannedOp]:
    """A batch normalisation's result is dropped, and made again for the backward pass of the convolution that read it.

    That convolution does so as it goes, from tensors that are kept in any case. Along a chain of residual sums, one in
    three is kept, and the next is made early, for the third.
    """
    readers = _backward_readers(ops)
    again: dict[Ref, PlannedOp] = {}
    before: dict[Ref, int] = {}  # The op that each comes before.
    for op in ops:
        if op.name != "BatchNormForward" or not readers[y := op.fields["y"]]:
            continue
        first, epilogue = readers[y][0], op.fields["epilogue"]
        x, addend = op.fields.get("standardized", op.fields["x"]), epilogue.get("addend")
        sources = [ref.owner for ref in (x, addend) if ref]
        early = [ref for ref in sources if ref in again]
        are_at_hand = all(readers[ref] and readers[ref][-1] >= first for ref in sources)
        is_too_deep = any(
            ref in again for source in early for ref in refs_in(again[source].fields) if ref is not source
        )
        if are_at_hand and not is_too_deep and ops[first].name in CONVOLUTIONS and ops[first].fields["x"] is y:
            fields = {name: op.fields[name] for name in ("gamma", "beta", "epsilon", "mean", "inverse_std", "y")}
            fields |= {"x": x, "again": True, "epilogue": epilogue | {"pre": None}}
            again[y] = replace(op, fields=fields, phase="backward")
            before |= {y: first} | {ref: min(before[ref], first) for ref in early}

    inserted = defaultdict(list)
    for y, op in again.items():
        inserted[before[y]].append(op)
    result = [each for time, op in enumerate(ops) for each in (*inserted[time], op)]
    names = {y: replace(y) for y in again}
    return [replace(op, fields=_renamed(op.fields, names)) if op.phase == "backward" else op for op in result]


def _spend_gradients(ops: Sequence[PlannedOp]) -> list[PlannedOp]:
    """A batch normalisation that applies its activation's slope may leave the product in a dy that is its own."""
    readers = _backward_readers(ops)
    return [
        replace(op, fields=op.fields | {"spends_dy": True})
        if op.name == "BatchNormBackward" and "beta" in op.fields and readers[op.fields["dy"].owner][-1] == time
        else op
        for time, op in enumerate(ops)
    ]


def _backward_readers(ops: Sequence[PlannedOp]) -> defaultdict[Ref, list[int]]:
    """The ops after the forward pass that name each tensor, in order."""
    readers: defaultdict[Ref, list[int]] = defaultdict(list)
    for time, op in enumerate(ops):
        for ref in dict.fromkeys(refs_in(op.fields)) if op.phase in ("loss", "backward") else ():
            readers[ref].append(time)
    return readers


def _renamed(field: Any, names: Mapping[Ref, Ref]) -> Any:
    if isinstance(field, Ref) and field.owner in names:
        return replace(field, base=names[field.base]) if field.base else names[field]
    return {name: _renamed(value, names) for name, value in field.items()} if isinstance(field, dict) else field
