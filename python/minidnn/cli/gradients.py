import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minidnn.cli.options import ConfigOrModel, Json, Overrides, is_model, open_model
from minidnn.cli.output import say, say_json, say_table, say_wrapped
from minidnn.errors import InputError

if TYPE_CHECKING:
    from minidnn.data import Split
    from minidnn.network import Network
    from minidnn.study.flow import GradientFlow

_MODEL_KEYS = ("data.source", "device", "threads")


def command(
    source: ConfigOrModel,
    overrides: Overrides = None,
    activation: Annotated[str | None, typer.Option(metavar="A,B", help="Activations to compare: relu,arctan.")] = None,
    init: Annotated[str | None, typer.Option(metavar="A,B", help="Initialisations to compare: xavier,he.")] = None,
    samples: Annotated[int, typer.Option(min=1, help="How many training samples make the batch.")] = 64,
    beta_for: Annotated[float | None, typer.Option(metavar="DROP", help="Use the β that gives this drop.")] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the files. By default, a new one in runs/.")] = None,
    json: Json = False,
) -> None:
    """Show where gradients vanish or explode, layer by layer."""
    from minidnn import parallel
    from minidnn.runs import RunFolder
    from minidnn.study.flow import gradient_flow

    if is_model(source):
        if activation or init or beta_for is not None:
            raise typer.BadParameter("--activation, --init and --beta-for draw new weights, so they need a CONFIG")
        net, split = _trained(source, overrides or [])
        flows = {"": gradient_flow(net, *_batch(split, samples, net.seed))}
    elif init and beta_for is not None:
        raise typer.BadParameter("--beta-for chooses the initialisation; leave --init out")
    else:
        variants = _variants(source, overrides or [], activation, init, beta_for, samples)
        flows = {label: gradient_flow(net, *batch) for label, net, batch in variants}

    if json:
        say_json([_to_data(label, flow) for label, flow in flows.items()])
    else:
        _print(flows)
    if (out or not json) and parallel.world().is_root:
        out = out or RunFolder.numbered("gradients").path
        _write(flows, out)
        if not json:
            say(f"Wrote gradients.csv, gradients.png in {out}")


def _trained(model: str, overrides: Sequence[str]) -> tuple["Network", "Split"]:
    from minidnn.cli.evaluate import given_split, run_split

    given = dict(assignment.partition("=")[::2] for assignment in overrides)
    if unknown := [key for key, value in given.items() if key not in _MODEL_KEYS or not value]:
        raise InputError(f"override {unknown[0]!r}: with a model, give only {'=..., '.join(_MODEL_KEYS)}=...")
    threads: Any = given.get("threads")
    net = open_model(model, given.get("device", "auto"), "fp32", int(threads) if str(threads).isdecimal() else threads)
    if "data.source" in given:
        return net, given_split(net, model, given["data.source"], [], None)
    return net, run_split(net, model, "train")


def _variants(
    source: str, overrides: Sequence[str], activations: str | None, inits: str | None, drop: float | None, samples: int
) -> Iterator[tuple[str, "Network", tuple[Any, Any]]]:
    """The config's network with each activation and each initialisation, as training would find it."""
    from dataclasses import replace

    from minidnn.config import Config
    from minidnn.nn.init import Equalized
    from minidnn.study.beta import beta_for_drop
    from minidnn.sweep.grid import split_values

    base = Config.load(source, overrides)
    if base.values.start and (activations or inits or drop is not None):
        raise base.document.error(("start",), "its weights are a saved model's, so there are no others to compare")
    asked = {"activation": activations, "init": inits}
    axes = [[f"{key}={value}" for value in split_values(text)] for key, text in asked.items() if text]
    configs = [Config.load(source, [*overrides, *choice]) for choice in itertools.product(*axes)]
    dataset = base.dataset(True)
    batch = _batch(dataset.train, samples, base.values.seed)
    for config in configs:
        net = config.network_for(dataset)
        if drop is not None:
            beta = float(f"{beta_for_drop(net, *batch, drop):.5g}")
            method = net.init if isinstance(net.init, Equalized) else Equalized()
            net = config.network_for(dataset, init=replace(method, beta=beta))
        if net.normalization is None:
            net.adapt(dataset.train.x, dataset.train.y)
        choices = (activations and config.values.activation, (inits or drop is not None) and net.init)
        yield ", ".join(str(choice) for choice in choices if choice), net, batch


def _batch(split: "Split", samples: int, seed: int) -> tuple[Any, Any]:
    """A random one, since data is often sorted by class."""
    import numpy as np

    rows = np.sort(np.random.default_rng(seed).choice(len(split), min(samples, len(split)), replace=False))
    return split.x[rows], split.y[rows]


def _to_data(label: str, flow: "GradientFlow") -> dict[str, Any]:
    layers = [layer._asdict() for layer in flow.layers]
    return {"label": label, "loss": flow.loss, "samples": flow.samples, "verdict": flow.verdict, "layers": layers}


def _print(flows: Mapping[str, "GradientFlow"]) -> None:
    for label, flow in flows.items():
        if label:
            say(label)
        header, *rows = flow.table()
        say_table(header, rows)
        say_wrapped(flow.verdict)
        say()
    if len(flows) > 1:
        names = (layer.name for layer in next(iter(flows.values())).layers)
        norms = ([f"{layer.norm:.2e}" for layer in flow.layers] for flow in flows.values())
        say_table(("norm", *flows), zip(names, *norms, strict=True))
        say()


def _write(flows: Mapping[str, "GradientFlow"], folder: Path) -> None:
    from minidnn.cli.files import write_report
    from minidnn.study.flow import LayerFlow, plot_flows

    rows = ((label, *layer) for label, flow in flows.items() for layer in flow.layers)
    write_report(folder, {"gradients": [("label", *LayerFlow._fields), *rows]}, {"gradients": plot_flows(flows)})
