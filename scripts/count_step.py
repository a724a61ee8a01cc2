"""Counts a step in bf16 for an H100, with no card: its launches, bytes and FLOPs, and the least time that they allow.

The step is compiled on the emulator, and not run. From the checkout: python -m scripts.count_step --help
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import minidnn as md
from benchmarks import checkpoints
from minidnn.config import Config
from minidnn.engine.model import Model, model_of
from minidnn.nn.blueprint import Blueprint
from minidnn.plan.emitter import PlannedOp
from minidnn.plan.task import Task
from minidnn.util.text import aligned
from scripts.graph_dump import Launch
from tests import emulator
from tests.emulator import dumps

# NVIDIA's figures for the H100 SXM, without sparsity.
MULTIPROCESSORS, BYTES_PER_SECOND, TENSOR_FLOPS, PLAIN_FLOPS = 132, 3.35e12, 989e12, 67e12
ON_TENSOR_CORES = ("Conv", "Attention")
PRETRAINED_BATCH = 64


@dataclass(frozen=True)
class Cost:
    """One launch."""

    op: PlannedOp
    launch: Launch
    flops: float

    @property
    def floor(self) -> float:
        peak = TENSOR_FLOPS if self.op.name.startswith(ON_TENSOR_CORES) else PLAIN_FLOPS
        return max(self.flops / peak, self.launch.bytes / BYTES_PER_SECOND)

    @property
    def floor_with_its_blocks(self) -> float:
        """With fewer blocks than multiprocessors, it has only their share of both peaks."""
        return self.floor * max(1, MULTIPROCESSORS / self.launch.blocks)


def count(blueprint: Blueprint, settings: md.Settings, training: bool) -> Iterator[Cost]:
    with dumps.launches() as launches:
        model = Model(blueprint, emulator.backend(), "bf16")
        rows, channels = settings.batch_size, model.graph.input.c
        if training:
            model.use_optimizer(settings.optimizer)
        task = settings.task(rows, "u8", channels) if training else Task("output", rows, "u8", channels)
        ops = model.compile(task).plan.ops

    # The second kernel of a split sum does none of the op's FLOPs. A layer's two gradients do half each.
    workers = defaultdict(list)
    for launch in launches:
        if not launch.name.startswith("sum"):
            workers[launch.op].append(launch)
    for launch in launches:
        op, sharing = ops[launch.op], workers[launch.op]
        yield Cost(op, launch, op.flops / len(sharing) if launch in sharing else 0)


def load(name: str, overrides: Sequence[str]) -> tuple[Blueprint, md.Settings]:
    if name not in checkpoints.PUBLISHED:
        config = Config.load(name, [*overrides, "device=cpu"])
        return model_of(config.network(config.count_classes())).blueprint, config.settings()
    with tempfile.TemporaryDirectory() as folder:
        net = md.load(checkpoints.write(Path(folder), checkpoints.PUBLISHED[name]), device="cpu")
    if net.loss == "none":
        net = net.fine_tune(1000, frozen=[])
    return model_of(net).blueprint, md.Settings(batch_size=PRETRAINED_BATCH)


def figures(costs: Sequence[Cost]) -> list[str]:
    return [
        f"{len(costs):,}",
        f"{sum(cost.launch.bytes for cost in costs) / 1e6:,.1f}",
        f"{sum(cost.flops for cost in costs) / 1e9:,.1f}",
        f"{sum(cost.floor for cost in costs) * 1e6:,.1f}",
        f"{sum(cost.floor_with_its_blocks for cost in costs) * 1e6:,.1f}",
    ]


def show(costs: Sequence[Cost], titles: Sequence[str], key: Callable[[Cost], Iterable[str]]) -> None:
    groups = defaultdict(list)
    for cost in costs:
        groups[tuple(key(cost))].append(cost)
    groups[("all", *[""] * (len(titles) - 1))] = costs
    header = [*titles, "launches", "MB", "GFLOP", "floor, us", "with its blocks"]
    rows = ([*name, *figures(group)] for name, group in groups.items())
    print(*aligned([header, *rows], left=len(titles)), sep="\n")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.count_step", description=__doc__)
    add = parser.add_argument
    add("network", help=f"a config, or one of {', '.join(checkpoints.PUBLISHED)}")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for a config")
    add("--batch", type=int, help=f"by default the config's, or {PRETRAINED_BATCH}")
    add("--inference", action="store_true", help="count a prediction, not a training step")
    add("--layers", action="store_true", help="give a row to each layer and pass, not to each kind of op")
    options = parser.parse_args(arguments)
    try:
        blueprint, settings = load(options.network, options.overrides)
        if options.batch is not None:
            settings = replace(settings, batch_size=options.batch)
        costs = list(count(blueprint, settings, training=not options.inference))
    except md.MinidnnError as error:
        sys.exit(f"error: {error}")
    print(f"{options.network} at batch {settings.batch_size}, counted for an H100 and not measured")
    if options.layers:
        show(costs, ["layer", "pass", "op"], lambda cost: (cost.op.layer, cost.op.phase, cost.op.name))
    else:
        show(costs, ["op"], lambda cost: [cost.op.name])


if __name__ == "__main__":
    main()
