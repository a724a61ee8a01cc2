"""The count of a step for an H100, and what it shows of the pretrained networks' kernels."""

import pytest

import minidnn as md
from minidnn.nn.blueprint import Blueprint
from scripts import count_step


def count(layers, shape, training=True):
    return list(count_step.count(Blueprint(layers, shape), md.Settings(batch_size=64), training))


@pytest.mark.parametrize(("size", "bound_by_memory"), [(3, True), (7, False)])
def test_a_depthwise_layer_is_counted_as_by_hand(size, bound_by_memory):
    layers = [md.DepthwiseConv(size, padding=size // 2, bias=False), md.GlobalAvgPool(), md.Dense(2)]
    (cost,) = (cost for cost in count(layers, (56, 56, 96), training=False) if cost.op.name == "DepthwiseForward")
    outputs, taps = 64 * 56 * 56 * 96, size * size
    assert (cost.launch.bytes, cost.flops) == (2 * (2 * outputs + taps * 96), 2 * taps * outputs)
    assert cost.floor == pytest.approx(cost.launch.bytes / 3.35e12 if bound_by_memory else cost.flops / 67e12)


@pytest.fixture(scope="module")
def costs():
    mobile = [md.Conv(32, 1), md.DepthwiseConv(3, padding=1), md.SqueezeExcite(8), md.LayerNorm(), md.ChannelScale()]
    tokens = [md.PatchEmbedding(128, 4), md.PositionEmbedding(), md.Attention(2), md.GlobalAvgPool(), md.Dense(1000)]
    return count([*mobile, *tokens], (56, 56, 8))


def test_every_launch_that_moves_much_fills_the_card(costs):
    large = [cost for cost in costs if cost.launch.bytes > 4e6 and not cost.op.name.startswith("Conv")]
    assert {cost.op.name[:5] for cost in large} >= {"Depth", "PoolF", "Scale", "Layer", "Posit", "Atten"}
    assert [cost.launch for cost in large if cost.launch.blocks < 0.95 * count_step.MULTIPROCESSORS] == []


@pytest.mark.parametrize("op", ["DepthwiseBackward", "LayerNormBackward", "ScaleBackward", "SoftmaxLoss"])
def test_the_backward_pass_does_not_wait_for_a_parameters_sum_or_the_score(costs, op):
    total = next(i for i, cost in enumerate(costs) if cost.op.name == op and cost.launch.name.startswith("sum"))
    assert {cost.op.phase for cost in costs if total in cost.launch.after} == {"update"}


@pytest.mark.parametrize("arguments", [["mnist.yaml", "--layers"], ["mobilenetv3_large", "--inference"]], ids=" ".join)
def test_the_tables_rows_add_up(capsys, arguments):
    count_step.main([*arguments, "--batch", "8"])
    title, _, *lines = capsys.readouterr().out.splitlines()
    *launches, total = (int(line.split()[-5]) for line in lines)
    assert "at batch 8" in title and sum(launches) == total > 20
