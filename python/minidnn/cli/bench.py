import itertools
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from minidnn.cli.options import ConfigOrModel, Json, Overrides, config_and_model
from minidnn.cli.output import say, say_json, say_table, say_wrapped, scaled


def command(
    source: ConfigOrModel,
    overrides: Overrides = None,
    inference: Annotated[bool, typer.Option("--inference", help="Time a prediction, not a training step.")] = False,
    repeats: Annotated[int, typer.Option(min=1, max=10_000, help="How many timings each median is of.")] = 15,
    json: Json = False,
) -> None:
    """Time each layer and pass of one step, on random data."""
    from minidnn.diagnostics import bench
    from minidnn.engine.model import model_of

    config, net = config_and_model(source, overrides or [])
    if net is None:
        task, outputs = config.describe()
        config = config.for_task(task)
        net = config.network(outputs)
    settings = config.settings()
    inference = inference or model_of(net).loss.task == "features"  # With no head, there is nothing to train.
    profile = bench.profile(net, settings.batch_size, training=not inference, settings=settings, repeats=repeats)
    if json:
        say_json(asdict(profile) | {"images_per_second": profile.images_per_second})
        return
    say_wrapped(f"Device: {profile.device}, {profile.precision}")
    say(f"Peak: {scaled(profile.peak_flops, 'FLOP/s')}, {scaled(profile.peak_bytes_per_second, 'B/s')}")
    say()
    header = ("layer", "kernel", "FLOPs", "bytes", "ms", "roofline", "bound")
    rows: list[Sequence[str]] = []
    for phase, passes in itertools.groupby(profile.rows, lambda row: row.phase):
        rows.append([f"{phase}:", *[""] * (len(header) - 1)])
        for row in passes:
            sizes = [scaled(size, "").replace(" ", "") for size in (row.flops, row.bytes)]
            layer = row.layer.replace("+", " +")  # Where a long one wraps.
            rows.append([layer, row.kernel, *sizes, f"{row.seconds * 1e3:.3f}", f"{row.roofline:.0%}", row.bound])
    say_table(header, rows, left=2)
    say()
    work = "Inference" if inference else "Training step"
    say(
        f"{work} at batch {profile.batch_size}: {profile.seconds * 1e3:.3f} ms, "
        f"{profile.images_per_second:,.0f} images/s, {scaled(profile.flops / profile.seconds, 'FLOP/s')}"
    )
