"""The benchmarks produce the headline figures: both sides must compute the same network, and the ratios be right."""

import ast
import functools
import itertools
import math
import threading
from dataclasses import replace

import numpy as np
import pytest

import minidnn as md
from benchmarks import __main__ as command
from benchmarks import architectures, arena, contest, gpu_suites, networks, suites
from benchmarks.job import Job, Measurement, logits_of
from benchmarks.report import Results, Row
from benchmarks.translate import attribute, translate
from minidnn.nn.blueprint import Blueprint
from tests.core import examples
from tests.core.examples import assert_close, shaken, state
from tests.kernels import cases

TRANSLATED = {
    name: Blueprint(layers, shape) for name, (layers, shape, _) in (examples.NETWORKS | cases.NETWORKS).items()
}
del TRANSLATED["elementwise"]  # PyTorch cannot run a NumPy function.
TRANSLATED |= {
    "uneven": Blueprint(
        [md.Conv(4, 4, 2, "same"), md.AvgPool(2, 2, "same"), md.Conv(3, 2, 1, "same"), md.Dense(3)], (9, 10, 2)
    ),
    "transformer": Blueprint([*architectures.transformer(12, 3, 2, 2), md.Dense(3)], (6, 9, 3), md.He()),
    "convnext": Blueprint([md.Conv(6, 2, 2), md.LayerNorm(), architectures.convnext_block(6), md.Dense(3)], (8, 6, 3)),
}


def test_a_translation_is_the_code_that_one_would_write():
    block = md.Residual([md.Conv(8, 3, 2, "same", bias=False), md.BatchNorm(), md.ReLU()], shortcut=[md.AvgPool(2)])
    blueprint = Blueprint([block, md.ReLU(), md.Dropout(0.25), md.Dense(3)], (4, 4, 8))
    assert translate(blueprint).source.splitlines() == [
        "def forward(self, x):",
        "    x_body = F.conv2d(x, self.residual1_conv1_weight, None, stride=2, padding=(1, 1))",
        "    x_body = F.batch_norm(x_body, self.residual1_batch_norm1_mean, self.residual1_batch_norm1_variance, "
        "self.residual1_batch_norm1_weight, self.residual1_batch_norm1_bias, self.training, 0.1, 1e-05)",
        "    x_body = F.relu(x_body, inplace=True)",
        "    x_skip = F.avg_pool2d(x, 2, 2, (0, 0), ceil_mode=False, count_include_pad=False)",
        "    x = x_body + x_skip",
        "    del x_body, x_skip",
        "    x = F.relu(x, inplace=True)",
        "    x = F.dropout(x, 0.25, self.training)",
        "    x = F.linear(x.permute(0, 2, 3, 1).flatten(1), self.dense1_weight, self.dense1_bias)",
        "    return x",
    ]
    exact = translate(blueprint, exact=True).source
    assert "F.pad(x, (0, 1, 0, 1))" in exact
    assert "dropout" not in exact


@pytest.mark.parametrize("name", TRANSLATED)
def test_a_translation_reads_each_variable_once(name):
    blueprint = TRANSLATED[name]
    nodes = ast.walk(ast.parse(translate(blueprint).source))
    read = [node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"]
    assert sorted(name for name in read if name != "training") == sorted(map(attribute, blueprint.graph().variables))


def test_filters_and_matrices_take_pytorchs_layouts():
    blueprint = Blueprint([md.Conv(5, 3), md.DepthwiseConv(2), md.Dense(7)], (6, 6, 4))
    layouts, variables = translate(blueprint).layouts, blueprint.graph().variables
    shapes = {name: layouts[name](np.zeros(variables[name].shape)).shape for name in variables if "weight" in name}
    assert list(shapes.values()) == [(5, 4, 3, 3), (5, 1, 2, 2), (7, 45)]


@pytest.mark.parametrize(
    "blueprint",
    [
        Blueprint([md.Dense(2)], 3, loss="mse"),
        Blueprint([md.Dense(2), md.Dense(2)], 3, frozen=[0]),
        Blueprint([md.MaxPool(2, 1, "same"), md.Dense(2)], (4, 4, 1)),
    ],
)
def test_what_would_be_other_work_is_refused(blueprint):
    with pytest.raises(ValueError, match=r"translation|cannot pool"):
        translate(blueprint)


@pytest.mark.parametrize("name", TRANSLATED)
def test_pytorch_computes_the_same_outputs_and_gradients(name):
    torch = pytest.importorskip("torch")
    from benchmarks.side_pytorch import Model

    blueprint = TRANSLATED[name]
    net = shaken(md.Network(**vars(blueprint), device="cpu", precision="fp32", threads=1))
    x, y = job("step", blueprint).samples(5)
    model, batch = Model(blueprint, exact=True, weights=state(net)), torch.from_numpy(x)
    batch = batch.permute(0, 3, 1, 2) if batch.ndim == 4 else batch
    assert_close(model.eval()(batch).detach().numpy(), net.logits(x))

    torch.nn.functional.cross_entropy(model.train()(batch), torch.from_numpy(y)).backward()
    layouts, gradients = translate(blueprint).layouts, net.gradients(x, y)[1]
    theirs = {key: getattr(model, attribute(key)).grad.numpy() for key in gradients}
    assert_close(theirs, {key: layouts[key](gradient) for key, gradient in gradients.items()})


# timm's counts. DINOv2's is Transformers' at 224 pixels, less its mask token, and with a head.
@pytest.mark.parametrize(
    ("name", "parameters"),
    {
        "ResNet-18": 11_689_512,
        "ResNet-50": 25_557_032,
        "MobileNetV3-Large": 5_483_032,
        "EfficientNet-B0": 5_288_548,
        "ConvNeXt-Tiny": 28_589_128,
        "DINOv2-Small": 22_056_576 - (1370 - 257) * 384 - 384 + 385_000,
    }.items(),
)
def test_the_pretrained_networks_have_their_published_sizes(name, parameters):
    blueprint = architectures.blueprint(name)
    variables = blueprint.graph().variables.values()
    assert sum(variable.size for variable in variables if variable.role != "statistic") == parameters
    assert Blueprint.from_fields(blueprint.to_fields()) == blueprint
    assert len(translate(blueprint).layouts) == len(variables)


def test_random_networks_follow_their_seed_and_draw_every_family():
    drawn = list(itertools.islice(networks.draws(0), 40))
    assert drawn[:3] == list(itertools.islice(networks.draws(0), 3)) != list(itertools.islice(networks.draws(1), 3))
    source = "".join(translate(blueprint).source for blueprint, _ in drawn)
    for sign in ("max_pool2d", "groups=", "layer_norm", "scaled_dot_product_attention", "gate", "hardswish"):
        assert sign in source


def job(task="step", blueprint=TRANSLATED["paper"], **changes):
    return Job(task, blueprint.to_fields(), md.Settings().to_fields(), 4, **changes)


class Scripted:
    """A worker whose turns take the given seconds a step. It notes each turn in `log`."""

    def __init__(self, name, seconds, log):
        self.name, self.seconds, self.log = name, iter(seconds), log

    def ask(self, request, argument):
        self.log.append((self.name, argument[1]))
        return {"seconds": next(self.seconds)}


def entry(side, precision, seconds, log):
    own = job(side=side, precision=precision)
    return arena.Entry(own, Scripted(own.variant, seconds, log), 0, probe=seconds[0])


@pytest.fixture
def race(monkeypatch):
    monkeypatch.setattr(arena, "SETTLE_SECONDS", 0)
    return functools.partial(arena.Arena([]).race, rounds=3, seconds=8)


def test_a_ratio_is_the_fastest_peers_median_over_ours(race):
    log = []
    ours = entry("minidnn", "auto", [1, 50, 2], log)
    peers = [entry("pytorch", "bf16", [4, 6, 6], log), entry("openvino", "bf16", [5, 5, 90], log)]
    race([ours, *peers])
    row = contest.row("Work", ours, peers, 3)
    assert (row.against, row.ours, row.theirs, row.ratio, row.verdict) == ("OpenVINO bf16", 2, 5, 2.5, "3x, missed")
    turns = [("minidnn auto", 8), ("PyTorch eager bf16", 2), ("OpenVINO bf16", 2)]
    assert log == turns[::-1] + turns + turns[::-1]


@pytest.mark.parametrize(("by_precision", "turns"), [(False, 1), (True, 3)])
def test_only_a_beaten_peer_drops_out(race, by_precision, turns):
    ours, slow = entry("minidnn", "auto", [9, 9, 9], []), entry("pytorch", "fp32", [2, 2, 2], [])
    stumbling = replace(entry("openvino", "bf16", [3, 1, 1], []), probe=1)
    race([ours, slow, stumbling, entry("pytorch", "bf16", [1, 1, 1], [])], by_precision=by_precision)
    assert [len(each.seconds) for each in (ours, slow, stumbling)] == [3, turns, 3]


def test_the_mean_is_geometric():
    rows = [Row("One", "", 0.5, None), Row("Other", "", 8, None)]
    *same, mean = contest.with_mean(iter(rows), "Both", 2)
    assert same == rows
    assert (mean.work, mean.ratio) == ("Both, geometric mean of 2", pytest.approx(2))


@pytest.mark.parametrize("wrong", [-0.0101, math.nan])
def test_sides_that_disagree_are_not_timed(wrong):
    arena.require_agreement([0.02, -0.01], [0.02001, -0.01], "a peer")
    with pytest.raises(arena.WorkerError, match="different networks"):
        arena.require_agreement([0.02, -0.01], [0.02, wrong], "a peer")


def test_logits_are_recovered_from_probabilities():
    assert logits_of(np.exp([[1, 2, 6]]) / np.exp([1, 2, 6]).sum()) == pytest.approx([-2, -1, 3])


def test_our_worker_and_onnx_runtimes_agree_and_run():
    ours = job("predict", TRANSLATED["resnet"])
    peer, scene = replace(ours, side="onnxruntime", precision="fp32"), arena.Arena([])
    try:
        scene._check_results(ours, [peer])
        for each in (ours, replace(ours, task="step"), peer):
            assert isinstance(scene.enter(each).run(1), Measurement)
    finally:
        scene.close()


def test_the_docs_show_where_we_are_behind_and_keep_their_prose(tmp_path):
    rows = [
        Row("Training A", "PyTorch", 2, 2, 0.25, 0.5).charted("Training", "A"),
        Row("Predicting with A", "OpenVINO", 0.8, 1, 2.5, 2).charted("Predicting 1", "A"),
        Row("One of many", "PyTorch", 3, 1, minor=True),
        Row("Memory", "PyTorch", 4, 2, 3e8, 1.2e9, "bytes"),
    ]
    Results({"Device": "A $5 $processor"}, rows).write(tmp_path / "results.json")
    page = tmp_path / "speed.md"
    page.write_text("Before\n<!-- results -->\nOld figures\n<!-- end of results -->\nAfter\n")
    Results.read(tmp_path / "results.json").publish(tmp_path)
    assert page.read_text().splitlines() == [
        *["Before", "<!-- results -->", "- Device: A $5 $processor", ""],
        *["| Work | Against | minidnn | The other | Ratio |", "|---|---|--:|--:|--:|"],
        "| Training A | PyTorch | 250 ms | 500 ms | 2.00x |",
        "| Predicting with A | OpenVINO | 2.5 s | 2 s | **0.80x, behind** |",
        "| Memory | PyTorch | 300 MB | 1,200 MB | 4.00x |",
        *["<!-- end of results -->", "After"],
    ]
    chart = (tmp_path / "speed.svg").read_text()
    assert all(text in chart for text in ("A $5 $processor", "0.80x", "Predicting 1"))


def test_a_gpus_rows_get_ready_together_and_one_may_fail(monkeypatch):
    """On the CPU, with minidnn in fp32 for a peer. The barrier opens only if three rows are in `enter` at once."""
    together = threading.Barrier(3, timeout=60)

    def enter(scene, bout):
        together.wait()
        if "ResNet-50" in bout.work:
            raise arena.WorkerError("ValueError: no good")
        return [scene.enter(bout.job), scene.enter(replace(bout.job, precision="fp32"))]

    monkeypatch.setattr(gpu_suites, "_enter", enter)
    names = ["ResNet-18", "ResNet-50", "MobileNetV3-Large"]
    context = contest.Context(arena.Arena([]), "cpu", 1, 1, 0.01, 0, 1, names, 8)
    first, second, mean, error = gpu_suites.rows(context, ["pretrained"], [], at_once=3)
    assert [first.network, second.network] == names[::2]
    assert mean.ratio == pytest.approx((first.ratio * second.ratio) ** 0.5)
    assert str(error) == "Training ResNet-50, batch 32 failed: ValueError: no good"


def test_the_docs_run_has_its_own_suites():
    options = command.parse(["--docs"])
    assert (list(options.suites), options.compiled) == (list(suites.FOR_THE_DOCS), ["pretrained", "train"])
    assert command.parse(["cifar10", "--device", "cuda"]).compiled == ["cifar10"]
