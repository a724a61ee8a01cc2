"""Rewrites a graph's nodes so that fewer passes go over memory."""

from collections import Counter
from dataclasses import replace

from minidnn.plan.layout import Layout
from minidnn.plan.node import Mode, Node
from minidnn.plan.values import Value
from minidnn.util.specs import SpecError


def between(nodes: list[Node], start: Value, output: Value) -> list[Node]:
    """The nodes that lead from one value to another."""
    wanted, kept = {output}, []
    for node in reversed(nodes):
        if node.y in wanted and node.y is not start:
            wanted.remove(node.y)
            wanted.update(node.inputs)
            kept.append(node)
    if wanted != {start}:
        raise SpecError("a program cannot start there, since later layers read what comes before")
    return kept[::-1]


def fuse(nodes: list[Node], mode: Mode, layout: Layout) -> list[Node]:
    """Fewer nodes with the same last output. The nodes given are used up."""
    nodes = _without_identities(nodes)
    readers = Counter(value for node in nodes for value in node.inputs)
    _pool_before_activating(nodes, readers)
    fused: list[Node] = []
    for node in nodes:
        if fused and fused[-1].y is node.x and readers[node.x] == 1 and fused[-1].absorb(node, mode, layout):
            fused[-1].y = node.y
            fused[-1].label += f"+{_short_label(node, fused[-1])}"
        else:
            fused.append(node)
    return fused


def _without_identities(nodes: list[Node]) -> list[Node]:
    """Dropout that is switched off leaves nothing behind."""
    same: dict[Value, Value] = {}
    kept: list[Node] = []
    for node in nodes:
        node.x = same.get(node.x, node.x)
        node.others = tuple(same.get(value, value) for value in node.others)
        node.addend = node.addend and same.get(node.addend, node.addend)
        if node.is_bare and not node.has_epilogue and node is not nodes[-1]:
            same[node.y] = node.x
        else:
            kept.append(node)
    return kept


def _pool_before_activating(nodes: list[Node], readers: Counter[Value]) -> None:
    """A monotonic activation keeps each window's winner, so it can run after the pool, on fewer values."""
    for i in range(len(nodes) - 1):
        first, pool = nodes[i], nodes[i + 1]
        movable = first.is_bare and not first.addend and first.activation and first.activation.monotonic
        if movable and pool.picks_largest and pool.x is first.y and readers[pool.x] == 1:
            pooled = replace(pool.y)
            readers[pooled] = 1
            nodes[i], nodes[i + 1] = replace(pool, x=first.x, y=pooled), replace(first, x=pooled, y=pool.y)


def _short_label(node: Node, host: Node) -> str:
    """The node's label without the block that it shares with its host."""
    block = host.label.partition("+")[0].rpartition(".")[0]
    return "sum" if node.addend else node.label.removeprefix(f"{block}.")
