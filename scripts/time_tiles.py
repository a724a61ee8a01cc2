"""Times each pass of each convolution on the GPU, by the rule and with each tile forced: python -m scripts.time_tiles

The last column is the fastest of the tiles that all passes have, which the halo and first-layer tiles would replace.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import minidnn as md
from minidnn.config import Config
from minidnn.config.recipes import RECIPES
from minidnn.diagnostics import bench
from minidnn.engine import devices
from minidnn.engine.devices import Backend
from minidnn.network import Network
from scripts import graph_dump

PASSES = ("forward", "dx", "dw")


class Timing(NamedTuple):
    """Of a product, with the kernel that adds its parts."""

    seconds: float
    kernels: str

    def __str__(self) -> str:
        return f"{self.seconds * 1e6:7.1f} us {self.kernels:30}"


class Run(NamedTuple):
    step: bench.Profile
    products: dict[tuple[int, str], Timing]  # By op and pass.


def _run(build: Callable[..., Network], batch_size: int, backend: Backend, repeats: int, **options: int) -> Run:
    net = build(device=replace(backend, options={**backend.options, **options}), precision="bf16")
    with graph_dump.launches() as launches:
        step = bench.profile(net, batch_size, repeats=repeats)
    products: dict[tuple[int, str], Timing] = {}
    for launch, following in itertools.pairwise(launches):
        name = launch.name.split()[0]
        if step.rows[launch.op].op.startswith("Conv") and name in PASSES:
            parts = [launch, following] if following.op == launch.op and following.name.startswith("sum") else [launch]
            products[launch.op, name] = Timing(sum(p.seconds for p in parts), ", ".join(p.name for p in parts))
    return Run(step, products)


def _forced(run: Callable[..., Run]) -> Iterator[Run]:
    """Each tile with the rule's split, and with none."""
    for tile in itertools.count():
        try:
            yield from (run(tile=tile, split=split) for split in (0, 1))
        except ValueError:
            if tile == 0:
                raise
            return  # Past the last tile.


def table(build: Callable[..., Network], batch_size: int, backend: Backend, repeats: int = 9) -> str:
    run = functools.partial(_run, build, batch_size, backend, repeats)
    rule, unfused, forced = run(), run(fuse=0), list(_forced(run))
    lines = [
        f"{rule.step.device}, batch {batch_size}: {rule.step.seconds * 1e6:.0f} us a step, "
        f"or {unfused.step.seconds * 1e6:.0f} us with no op sharing a kernel"
    ]
    for (op, name), timing in rule.products.items():
        others = [other.products[op, name] for other in forced]
        plain = [other for other in others if other.kernels.split()[1] not in ("halo", "thin")]
        lines.append(f"{rule.step.rows[op].layer:26} {name:8} rule {timing} best {min(others)} plain {min(plain)}")
    return "\n".join(line.rstrip() for line in lines)


if __name__ == "__main__":
    print(table(md.models.mnist, 128, devices.cuda()))
    print(table(md.models.stl10, 64, devices.cuda()))
    print(table(functools.partial(Config.load(RECIPES / "cifar10.yaml").network, 10), 512, devices.cuda()))
