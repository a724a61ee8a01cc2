"""Time minidnn beside PyTorch, OpenVINO and ONNX Runtime, and print a table. Leave the machine idle meanwhile."""

import argparse
import dataclasses
import random
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from benchmarks import architectures, gpu_suites, suites
from benchmarks.arena import ROOT, Arena, WorkerError, say
from benchmarks.contest import Context, Unavailable
from benchmarks.job import PEERS
from benchmarks.report import Results, Row
from minidnn import MinidnnError
from minidnn.engine import devices

CPU_INFO = Path("/proc/cpuinfo")
EXTENSIONS = ("avx_vnni", "avx512_vnni", "avx512_bf16", "amx_bf16", "bf16")
COMPILED_FOR_THE_DOCS = ["pretrained", "train"]  # The others have dozens of variants to compile.


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    on_cpu, on_gpu = (
        "\n".join(f"  {name:10} {suite.__doc__}" for name, suite in table.items())
        for table in (suites.ON_CPU, gpu_suites.SUITES)
    )
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"suites on a CPU:\n{on_cpu}\n\nsuites on a GPU:\n{on_gpu}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, pretrained = parser.add_argument, list(architectures.FEATURES)
    add("suites", nargs="*", metavar="SUITE", help="by default, all that the device has")
    add("--docs", action="store_true", help="run the suites of docs/speed.md, and rewrite its table and chart")
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--threads", type=int, default=devices.usable_cores(), help="for every side (default: %(default)s)")
    add("--rounds", type=int, default=3, help="how many turns each median is of (default: %(default)s)")
    add("--seconds", type=float, default=0.4, help="about how long a turn lasts (default: %(default)s)")
    add("--no-compile", action="store_true", help="leave torch.compile out, for a quick look")
    add("--at-once", type=int, default=1, metavar="N", help="how many rows of a GPU get ready together, in 4 GB each")
    add("--only", nargs="+", choices=pretrained, default=pretrained, metavar="NAME", help="among %(choices)s")
    add("--side", type=int, default=architectures.SIDE, help="of those networks' images (default: %(default)s)")
    add("--seed", type=int, default=random.randrange(10**6), help="of the random networks (default: a fresh one)")
    add("--networks", type=int, default=20, help="how many random networks (default: %(default)s)")
    add("--out", type=Path, default=ROOT / "build" / "benchmarks.json", metavar="JSON", help="where results go")
    add("--read", type=Path, metavar="JSON", help="measure nothing, and show these results")
    add("--chart", type=Path, metavar="IMAGE", help="also draw the chart, as .svg or .png")
    options = parser.parse_args(arguments)
    offered = suites.ON_CPU if options.device == "cpu" else gpu_suites.SUITES
    names = options.suites or [name for name in offered if name in suites.FOR_THE_DOCS or not options.docs]
    for name in names:
        if name not in offered:
            parser.error(f"there is no suite {name!r} on {options.device}; choose from {', '.join(offered)}")
    if options.device == "auto" or min(options.rounds, options.networks, options.seconds, options.at_once) <= 0:
        parser.error("name the device, and give rounds, networks, seconds and at-once above 0")
    options.suites = list(dict.fromkeys(names))
    compiled = [name for name in names if name in COMPILED_FOR_THE_DOCS or not options.docs]
    options.compiled = [] if options.no_compile else compiled
    return options


def describe(options: argparse.Namespace) -> dict[str, str]:
    """All that the figures depend on."""
    device = devices.choose(options.device, options.threads).open(bf16=True)
    peers = [f"{name} {metadata.version(package)}" for name, package in PEERS.values() if find_spec(package)]
    setup = {
        "Device": device.description,
        "Peers": ", ".join(peers),
        "Suites with `torch.compile`": ", ".join(options.compiled) or "none",
        "Turns for each median": str(options.rounds),
    }
    if options.device == "cpu" and CPU_INFO.exists():  # A virtual machine's name for its processor says little.
        words = CPU_INFO.read_text().split()
        setup["The processor's extensions for 16-bit products"] = (
            ", ".join(name for name in EXTENSIONS if name in words) or "none"
        )
    if options.side != architectures.SIDE:
        setup["Pretrained networks' images"] = f"{options.side}x{options.side}"
    if "random" in options.suites:
        setup["Seed of the random networks"] = str(options.seed)
    return setup


def on_cpu(context: Context, options: argparse.Namespace) -> Iterator[Row | WorkerError]:
    """A suite that fails gives its error, and the others go on."""
    for name in options.suites:
        start, context.arena.compiling = time.perf_counter(), name in options.compiled
        try:
            yield from suites.ON_CPU[name](context)
        except Unavailable as reason:
            context.arena.notes.append(f"The suite {name} does not apply: {reason}")
        except (WorkerError, MinidnnError) as error:
            say(str(error))
            yield WorkerError(f"The suite {name} failed: {WorkerError(error).gist}")
        say(f"{name} took {time.perf_counter() - start:.0f} s")


def measure(options: argparse.Namespace) -> tuple[Results, bool]:
    """The results, and whether every suite ran to its end. They are saved after each row."""
    results, whole = Results(describe(options)), True
    with closing(Arena(results.notes)) as arena:
        context = Context(arena, *(getattr(options, field.name) for field in dataclasses.fields(Context)[1:]))
        if options.device == "cpu":
            rows = on_cpu(context, options)
        else:
            rows = gpu_suites.rows(context, options.suites, options.compiled, options.at_once)
        for row in rows:
            if isinstance(row, WorkerError):
                results.notes.append(str(row))
                whole = False
            else:
                say(f"  {row.ratio:.2f}x {row.against}: {row.work}")
                results.rows.append(row)
            results.write(options.out)
    results.write(options.out)
    return results, whole


def main() -> None:
    options = parse()
    try:
        results, whole = (Results.read(options.read), True) if options.read else measure(options)
        print(results.markdown())
        if options.chart:
            results.chart(options.chart)
        if options.docs and not whole:
            sys.exit(f"error: a suite failed, so the docs are unchanged; --docs --read {options.out} writes the rest")
        if options.docs:
            results.publish(ROOT / "docs")
    except (MinidnnError, OSError) as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if whole else 1)


if __name__ == "__main__":
    main()
