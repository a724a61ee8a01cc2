"""The planner: which ops it emits, how it shares memory, and that any network it plans computes the right thing."""

import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import minidnn as md
from minidnn.diagnostics import workload
from minidnn.engine.model import model_of
from minidnn.nn.blueprint import Blueprint
from minidnn.plan import arena
from minidnn.plan.emitter import ARENA, PlannedOp, Ref, refs_in
from minidnn.plan.layout import Traits
from minidnn.plan.program import Plan
from minidnn.plan.task import Task
from minidnn.util.specs import SpecError
from tests.core.examples import PAPER, RESNET, assert_close, build, data, shaken
from tests.core.reference_network import ReferenceNetwork

FUSING, NOT_FUSING = Traits(fuses_pool=lambda *_: True), Traits(fuses_pool=lambda *_: False)


def plan(layers, goal="train", traits=FUSING, frozen=(), shape=(10, 9, 3), rows=4):
    blueprint = Blueprint(layers, shape, frozen=frozen)
    graph = blueprint.graph()
    task = Task(goal, rows, "u8", shape[-1], optimizer=md.SGD() if goal == "train" else None)
    return Plan(graph, graph.layout(traits, blueprint.frozen_variables(graph)), blueprint.loss.emit, 0, task)


def names(planned, phase):
    return [op.name.removesuffix(phase.title()) for op in planned.ops if op.phase == phase]


def test_the_papers_layers_need_one_op_each_way():
    planned = plan(PAPER)
    assert [op.layer for op in planned.ops if op.phase == "forward"] == [
        *["conv1+arctan1", "conv2+max_pool1+arctan2", "dense1+arctan3", "dropout1", "dense2"]
    ]
    assert names(planned, "backward") == ["Conv", "Pointwise", "Conv", "Conv", "Conv"]
    assert planned.ops[-3].fields["dx"] is None
    assert names(plan(PAPER, traits=NOT_FUSING), "forward") == ["Conv", "Conv", "Pool", "Conv", "Pointwise", "Conv"]


@pytest.mark.parametrize(
    ("first", "channels", "stored"),
    [(md.Conv(4, 5), 3, 3), (md.Conv(4, 5), 18, 32), (md.Conv(4, 3, 2), 18, 18), (md.Dense(4), 18, 32)],
)
def test_the_input_is_padded_where_that_pays(first, channels, stored, target):
    layers, shape = [first, md.Tanh(), md.Dense(3)], (7, 6, channels)
    graph = Blueprint(layers, shape).graph()
    assert graph.layout(FUSING).channels(graph.input) == stored

    net = md.Network(layers, shape, **target.where)
    x, y = data(net, 3)
    net.adapt(x)
    expected = ReferenceNetwork(net)
    expected.loss(x, y)
    assert_close(net.gradients(x, y)[1], expected.gradients, 1e-4 if net.precision == "fp32" else 0.04)


def test_residual_blocks_need_no_pointwise_pass():
    training = plan(RESNET)
    assert "Pointwise" not in names(training, "forward") + names(training, "backward")
    inference = plan(RESNET, "output")
    assert names(inference, "forward") == ["Conv"] * 6 + ["Pool", "Conv"]
    assert all(op.fields["steady_weights"] for op in inference.ops if op.name == "ConvForward")


def test_a_frozen_prefix_has_no_backward_pass():
    planned = plan(PAPER, frozen=[0, 2])
    assert [op.layer for op in planned.ops if op.phase == "backward"] == ["dense2", "dropout1", "dense1+arctan3"]
    assert not any(op.fields.get("argmax") for op in planned.ops)


def test_gelu_stays_ahead_of_its_pool():
    planned = plan([md.Conv(4, 3), md.GELU(), md.MaxPool(2), md.Dense(2)])
    assert [op.layer for op in planned.ops if op.phase == "forward"] == ["conv1+gelu1", "max_pool1", "dense1"]


def test_memory_is_reused():
    layers, tensor = [md.Dense(64), md.Arctan()] * 20, 4 * 64 * 4
    assert plan(layers, "output", shape=(64,)).arena_bytes == 2 * tensor
    assert plan(layers, shape=(64,)).arena_bytes <= 23 * tensor  # The input, each output and two gradients.


def test_workload_costs():
    net = build()
    for training in (True, False):
        work = workload.prepare(net, 5, training)
        work.program.run(9)
        assert len(work.costs) == len(work.program.profile(1)) and all(cost.bytes for cost in work.costs)
        summary = net.summary()
        assert sum(cost.flops for cost in work.costs) == 5 * (summary.training_flops if training else summary.flops)
    assert all(np.isfinite(array).all() for array in net.parameters().values())


small = st.integers(1, 3)
keeps_pixels = st.one_of(
    st.sampled_from([md.Arctan(), md.ReLU(), md.Tanh(), md.GELU(), md.SiLU(), md.BatchNorm(), md.Dropout(0.25)]),
    st.builds(md.Conv, st.sampled_from([2, 3, 17]), small, st.sampled_from([1, 1, 2]), st.just("same"), st.booleans()),
    st.builds(md.MaxPool, st.just(2), padding=st.just("same")),
)
blocks = st.recursive(
    keeps_pixels,
    lambda inner: st.builds(md.Residual, st.lists(inner, min_size=1, max_size=3), st.booleans()),
    max_leaves=4,
)
any_layer = st.one_of(
    blocks,
    keeps_pixels,
    st.builds(md.Conv, st.integers(1, 9), small, st.integers(1, 2), st.integers(0, 2)),
    st.builds(md.MaxPool, st.integers(2, 3), st.integers(1, 2), st.integers(0, 1)),
    st.builds(md.AvgPool, st.integers(2, 3), st.integers(1, 2), st.integers(0, 1)),
)
heads = st.lists(st.sampled_from([md.Dense(3), md.GlobalAvgPool(), md.GlobalMaxPool()]), min_size=1, max_size=2)
networks = st.tuples(st.lists(any_layer, min_size=1, max_size=6), heads, st.lists(keeps_pixels, max_size=2)).map(
    lambda parts: list(itertools.chain(*parts))
)
shapes = st.tuples(st.integers(4, 9), st.integers(4, 9), st.sampled_from([1, 3, 8]))


def planned_or_skipped(*arguments, **options):
    try:
        return plan(*arguments, **options)
    except SpecError:
        assume(False)


@settings(max_examples=100, suppress_health_check=[HealthCheck.too_slow])
@given(networks, shapes, st.sampled_from(["gradients", "trace", "output"]))
def test_tensors_that_live_together_do_not_overlap(layers, shape, goal):
    planned = planned_or_skipped(layers, goal, Traits("bf16", 8, 4), shape=shape)
    times = {}
    for time, op in enumerate(planned.ops):
        for ref in refs_in(op.fields):
            if ref.space == ARENA:
                times.setdefault(ref, []).append(time)
    for a, b in itertools.combinations(times, 2):
        if times[a][0] <= times[b][-1] and times[b][0] <= times[a][-1]:
            assert a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset
    assert all(ref.offset + ref.nbytes <= planned.arena_bytes for ref in times)


@settings(max_examples=200, suppress_health_check=[HealthCheck.too_slow])
@given(networks, shapes, st.lists(st.integers(0, 1), max_size=1))
def test_random_networks(layers, shape, frozen):
    planned_or_skipped(layers, "output", shape=shape)
    net = shaken(md.Network(layers, shape, loss="mse", frozen=frozen, device="cpu", precision="fp32", threads=1))
    assume(model_of(net).layout.trained)
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(7, *shape)).astype(np.float32), data(net, 7)[1]
    net.adapt(x)
    expected, before = ReferenceNetwork(net), net.parameters()
    outputs = expected.forward(x)
    loss = expected.loss(x, y, step=0)
    assume(expected.closest_call > 1e-5)  # Nearer than that, float32 may rightly choose another way.

    assert_close(net.predict(x), outputs)
    assert net.train_step(x, y, md.SGD(1, momentum=0, l2=0)) == pytest.approx(loss, rel=1e-4)
    wanted = {
        name: array if name.split(".")[0] in net.frozen else array - expected.gradients[name]
        for name, array in before.items()
    }
    assert_close(net.parameters(), wanted)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 5), st.integers(1, 3)), max_size=30))
def test_a_very_deep_arena_keeps_living_tensors_apart(tensors):
    lives = {Ref(ARENA, "f32", (1, 1, 1, 50 * size)): [born, born + age] for born, age, size in tensors}
    size = arena._reuse_equal_sizes(lives)
    for a, b in itertools.combinations(lives, 2):
        if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
            assert a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset
    assert all(ref.offset + ref.nbytes <= size for ref in lives)


def test_a_very_deep_arena_does_not_grow_with_a_chain():
    ops = [
        PlannedOp("PointwiseForward", {"x": x, "y": y}, "", "forward", 0)
        for x, y in itertools.pairwise(Ref(ARENA, "f32", (1, 1, 1, 64)) for _ in range(2 * arena.MOST_FITTED))
    ]
    assert arena.pack(ops, [], concurrent=False) == 2 * 256
