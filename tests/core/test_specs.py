"""Layers and the other specs: their checks, their plain data, and what a list of layers is refused for."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest

import minidnn as md
from minidnn import _native
from minidnn.diagnostics.summary import summarize
from minidnn.nn.layer import MAX_LAYERS, layers_from_data
from minidnn.training.schedules import Trend
from minidnn.util.specs import SpecError
from tests import reference
from tests.core.examples import NETWORKS

ACTIVATIONS = [cls() for cls in md.Layer.kinds.values() if issubclass(cls, md.Activation) and cls is not md.Elementwise]


@pytest.mark.parametrize(
    "spec",
    [
        *NETWORKS["smooth"][0],
        *NETWORKS["odd"][0],
        *[md.Equalized(0.5, "population", "out"), md.He(), md.SGD(nesterov=True, clip=2), md.AdamW(0.1)],
        *[md.Plateau(0.5), md.Drops([0.5]), md.Cosine(), md.OneCycle(0.2), md.Augment(True, 2)],
        md.Settings(3, optimizer=md.AdamW(), schedule=md.Drops(), augment=md.Augment(cutout=2), class_weights=[1, 2]),
    ],
    ids=lambda spec: type(spec).__name__,
)
def test_plain_data_and_repr_round_trip(spec):
    assert type(spec).from_data(json.loads(json.dumps(spec.to_data()))) == spec
    assert eval(repr(spec), vars(md)) == spec


def test_spellings():
    block = {"residual": [{"conv": {"filters": "classes", "size": 3}}, {"relu": None}]}
    data = ["relu", {"max_pool": 2}, {"repeat": {"times": 2, "layers": [block]}}, {"dense": "classes"}]
    residual = md.Residual([md.Conv(7, 3), md.ReLU()])
    assert layers_from_data(data, classes=7) == (md.ReLU(), md.MaxPool(2, 2), residual, residual, md.Dense(7))
    assert md.Init.from_data({"method": "equalized", "beta": 1}) == md.Equalized(1.0)
    assert md.Conv(np.int64(3), 3) == md.Conv(3, 3) and md.ReLU() != md.Tanh()


@pytest.mark.parametrize(
    ("data", "message", "path"),
    [
        (["relu", {"cnov": {}}], "unknown layer 'cnov'; did you mean 'conv'", (1, "cnov")),
        ([{"conv": {"filter": 3, "size": 3}}], "did you mean 'filters'", (0, "conv", "filter")),
        ([{"conv": {"size": 3}}], "Conv needs 'filters'", (0, "conv")),
        ([{"conv": {"filters": 3, "size": 2.5}}], "size must be a whole number", (0, "conv", "size")),
        ([{"dense": True}], "units must be a whole number", (0, "dense", "units")),
        ([{"dropout": 1 - 1e-12}], "below 1", (0, "dropout", "p")),
        ([{"arctan": math.nan}], "above 0", (0, "arctan", "gamma")),
        ([{"max_pool": {"size": 2, "padding": 2}}], "smaller than its size", (0, "max_pool", "padding")),
        ([{"residual": {"layers": [{"dense": 0}]}}], "units", (0, "residual", "layers", 0, "dense", "units")),
        ([{"conv": {}, "relu": {}}], "one name with its arguments", (0,)),
        ([{"repeat": {"times": 2, "layers": "relu"}}], "a list", (0, "repeat", "layers")),
        ([md.ReLU], r"call it, as in ReLU\(", (0,)),
        ([], "at least one layer", ()),
    ],
)
def test_errors_name_the_place(data, message, path):
    with pytest.raises(SpecError, match=message) as caught:
        layers_from_data(data)
    assert caught.value.path == path


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([md.MaxPool(4), md.Conv(128, 3)], r"layer 2, Conv\(128, 3\): its input is 2x2, smaller than the 3x3 filter"),
        ([md.ReLU(), md.Residual([md.Conv(2, 9)])], r"^layer 2.1, Conv\(2, 9\)"),
        ([md.Residual([md.Conv(2, 3)]), md.Dense(2)], "layer 1, Residual.*8x8 pixels into 6x6.*padding='same'"),
        ([md.Conv(4, 3)], "output is 6x6x4, not a vector"),
        ([md.Dense(2**30)], "layer 1, .*its weight has 68,719,476,736 elements"),
        ([md.Dense(2**24), md.Dense(100)], "parameters, and the limit is"),
    ],
)
def test_layers_that_do_not_fit(layers, message):
    with pytest.raises(md.InputError, match=message):
        md.Network(layers, (8, 8, 1))


def test_limits_stop_bombs():
    wide, deep, loop = ["relu"], ["relu"], []
    for _ in range(12):
        wide = [{"residual": wide}] * 10
    for _ in range(5000):
        deep = [{"repeat": {"times": 1, "layers": deep}}]
    loop.append({"residual": loop})
    for data in (wide, deep, loop, ["relu"] * (MAX_LAYERS + 1)):
        with pytest.raises(SpecError, match="which is the limit"):
            layers_from_data(data)
    assert len(layers_from_data([{"repeat": {"times": MAX_LAYERS, "layers": ["relu"]}}])) == MAX_LAYERS


def test_every_functor_has_a_class():
    assert {layer.kind for layer in ACTIVATIONS} == set(_native.activations()) - {"identity"}


@pytest.mark.parametrize("layer", ACTIVATIONS, ids=repr)
def test_slope_ranges(layer):
    x = np.append(np.linspace(-4, 4, 8001), [-1e4, 1e4])
    slopes = reference.ACTIVATIONS[layer.kind][1](x, layer.parameter)
    assert layer.slope_range == pytest.approx((slopes.min(), slopes.max()), abs=2e-6)


@pytest.mark.parametrize(
    ("init", "variances"),
    [
        (md.Equalized(0.7), [0.7 * 5.78 / 180, 0.7 * 2 / 400, 0.7 * 2 / 200]),
        (md.Equalized(1, "population", "out"), [11.56 / 900, 4 / 200, 4 / 100]),
        (md.Xavier(), [2 / 1080, 2 / 600, 2 / 300]),
        (md.He(), [2 / 180, 2 / 400, 2 / 200]),
    ],
    ids=repr,
)
def test_initial_variances(init, variances):
    """Z comes from the next activation, and for the last layer from the one before it."""
    layers = [md.Conv(100, 3), md.MaxPool(2), md.Arctan(1.7), md.Dense(200), md.ReLU(), md.Dense(100)]
    parameters = md.Network(layers, (6, 6, 20), init=init).parameters()
    assert [(name, array.shape) for name, array in parameters.items()][:4] == [
        ("conv1.weight", (3, 3, 20, 100)),
        ("conv1.bias", (100,)),
        ("dense1.weight", (400, 200)),
        ("dense1.bias", (200,)),
    ]
    arrays = list(parameters.values())
    assert [np.square(weight).mean() for weight in arrays[::2]] == pytest.approx(variances, rel=0.04)
    assert not any(bias.any() for bias in arrays[1::2])


def test_schedules():
    def factors(schedule, total):
        return schedule.factors(np.arange(total), total, Trend()).tolist()

    assert factors(md.Drops([0.667, 0.333], 0.5), 6) == [1, 1, 0.5, 0.5, 0.25, 0.25]
    assert factors(md.Cosine(0.5, 0.2), 6) == pytest.approx([0.25, 0.5, 0.75, 1, 0.8, 0.4])
    assert factors(md.OneCycle(0.5, 0.2), 6) == pytest.approx([0.2, 0.4, 0.8, 1, 0.75, 0.25])
    assert factors(md.Cosine(), 1) == factors(md.OneCycle(), 1) == factors(md.Constant(), 1) == [1]

    plateau, trend, seen = md.Plateau(0.2, patience=2, threshold=0.1), Trend(), []
    for loss in (10, 8, 7.9, 7, 7, 7, 7, 7):
        trend = plateau.observe(trend, loss)
        seen.append(plateau.factors(np.arange(1), 100, trend)[0])
    assert seen == pytest.approx([1, 1, 1, 1, 1, 0.2, 0.2, 0.04])


def test_summary_counts():
    summary = summarize([md.Conv(4, 3), md.BatchNorm(), md.ReLU(), md.MaxPool(2), md.Dense(5)], (6, 6, 3), 10)
    assert [row.shape for row in summary.rows] == [(4, 4, 4)] * 3 + [(2, 2, 4), (5,)]
    assert [row.parameters for row in summary.rows] == [112, 8, 0, 0, 85]
    assert (summary.flops, summary.training_flops) == (3456 + 160, 2 * 3456 + 3 * 160)
    assert summary.training_bytes > summary.inference_bytes > 0 and "Conv(4, 3)" in str(summary)


def test_import_loads_only_numpy():
    code = (
        "import sys, numpy; before = set(sys.modules); import minidnn;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {'numpy'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["minidnn"]
