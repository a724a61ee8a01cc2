"""Times each convolution of the paper's networks on the GPU: as the rule tiles it, and with each tile forced."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import minidnn as md
from minidnn.diagnostics import bench
from minidnn.engine import devices
from minidnn.engine.devices import Backend
from minidnn.network import Network


def forced_profiles(profile: Callable[[Backend], bench.Profile], backend: Backend) -> Iterator[bench.Profile]:
    """Each tile with the rule's split, and with none."""
    for tile, split in ((tile, split) for tile in itertools.count() for split in (0, 1)):
        try:
            yield profile(replace(backend, options={**backend.options, "tile": tile, "split": split}))
        except ValueError:
            if tile == 0:
                raise
            return  # Past the last tile.


def table(build: Callable[..., Network], batch_size: int, backend: Backend, repeats: int = 9) -> str:
    def profile(on: Backend) -> bench.Profile:
        return bench.profile(build(device=on, precision="bf16"), batch_size, repeats=repeats)

    rule, forced = profile(backend), list(forced_profiles(profile, backend))
    lines = [f"{rule.device}, batch {batch_size}: {rule.seconds * 1e6:.0f} us a step"]
    for row, *others in zip(rule.rows, *(other.rows for other in forced), strict=True):
        if row.op.startswith("Conv"):
            best = min(others, key=lambda other: other.seconds)
            lines.append(
                f"{row.layer:26} {row.phase:8} rule {row.seconds * 1e6:6.1f} us {row.kernel:48}"
                f" best forced {best.seconds * 1e6:6.1f} us {best.kernel}"
            )
    return "\n".join(lines)


if __name__ == "__main__":
    print(table(md.models.mnist, 128, devices.cuda()))
    print(table(md.models.stl10, 64, devices.cuda()))
