"""A config builds the objects of the Python API, however its file was saved."""

from pathlib import Path

import numpy as np
import pytest

import minidnn as md
from minidnn.config import Config, recipes
from tests.cli.samples import TINY

EVERYTHING = """\
input: [8, 8, 3]
layers:
  - conv: &wide {filters: 8, size: 3, padding: same, bias: false}
  - batch_norm
  - repeat:
      times: 2
      layers:
        - residual:
            - conv: {<<: *wide, size: 1}
            - gelu
        - relu
  - global_avg_pool
  - dense: classes
init: he
flip_average: true
train:
  epochs: 7
  batch_size: 5
  optimizer: adamw
  lr: 3e-3
  weight_decay: 0.05
  clip: 2
  schedule: {one_cycle: {warmup: 0.2}}
  augment: {flip: true, shift: 1}
  label_smoothing: 0.1
  class_weights: {no: 2, 007: 0.5}
  average: 0.9
  patience: 2
seed: 5
device: cpu
precision: fp32
"""


def load(text, *overrides):
    Path("c.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return Config.load("c.yaml", overrides)


@pytest.mark.parametrize("resolved", [False, True])
def test_builds_what_python_builds(resolved):
    config = load(load(EVERYTHING).to_yaml() if resolved else EVERYTHING)
    block = [md.Residual([md.Conv(8, 1, padding="same", bias=False), md.GELU()]), md.ReLU()]
    layers = [md.Conv(8, 3, padding="same", bias=False), md.BatchNorm(), *block * 2, md.GlobalAvgPool(), md.Dense(3)]
    expected = md.Network(layers, (8, 8, 3), init=md.He(), seed=5, device="cpu")
    net = config.network(["007", "yes", "no"])
    assert (net.layers, net.class_names, net.flip_average) == (expected.layers, ("007", "yes", "no"), True)
    np.testing.assert_equal(net.parameters(), expected.parameters())
    assert config.settings(net.class_names) == md.Settings(
        epochs=7,
        batch_size=5,
        optimizer=md.AdamW(lr=0.003, weight_decay=0.05, clip=2),
        schedule=md.OneCycle(warmup=0.2),
        augment=md.Augment(flip=True, shift=1),
        label_smoothing=0.1,
        class_weights=[0.5, 1, 2],
        average=0.9,
        patience=2,
    )


@pytest.mark.parametrize(
    "saved",
    [
        TINY.encode("utf-8-sig"),
        TINY.encode("utf-16"),
        TINY.replace("\n", "\r\n"),
        TINY.replace("\n", "  # größe, β, 学習率\n"),
        f"---\n{TINY}...\n",
        f"%YAML 1.1\n---\n{TINY}",
        TINY.rstrip(),
        TINY.replace("1e-4", "1.0E-04"),
        TINY.replace("1e-4", "'1e-4'").replace(": 2", ': "2"'),
        TINY.replace("\n  - ", "\n- "),
    ],
    ids=["bom", "utf-16", "crlf", "comments", "markers", "1.1", "no newline", "exponent", "quotes", "flush list"],
)
def test_the_way_a_file_is_saved_changes_nothing(saved):
    assert load(saved).settings().optimizer.l2 == 0.0001
    assert load(saved).to_yaml() == load(TINY).to_yaml()


def test_paths_are_relative_to_the_file_but_in_an_override_to_the_current_folder(folder):
    (folder / "configs").mkdir()
    (folder / "configs/c.yaml").write_text(f"{TINY}out: here\n")
    config = Config.load("configs/c.yaml")
    assert (config.source, config.out) == (Path("configs/tiny.npz"), Path("configs/here"))
    config = Config.load("configs/c.yaml", ["data.source=tiny.npz", "out=there"])
    assert (config.source, config.out) == (Path("tiny.npz"), Path("there"))
    assert Config.load("configs/c.yaml", ["data.source=mnist"]).source == "mnist"
    assert Config.load("configs/c.yaml", ["data.source=./mnist"]).source == Path("mnist")


@pytest.mark.parametrize("name", ["007", "1e3", "2024-01-02", "true", "no", "1.10"])
def test_a_path_that_looks_like_a_number_stays_as_typed(name):
    assert load(f"{TINY}out: {name}\n").out == Path(name)


@pytest.mark.parametrize("name", ["007", "my photos #2", "[old]", "a: b", "*", "x=y", "~draft", "caf\udce9"])
def test_a_path_in_an_override_is_not_yaml(name):
    assert load(load(TINY, f"data.source={name}").to_yaml()).source == Path(name)


@pytest.mark.parametrize(
    ("overrides", "read", "expected"),
    [
        (["train.epochs=9", "train.epochs=4"], lambda c: c.settings().epochs, 4),
        (["train.l2=null"], lambda c: c.settings().optimizer, md.SGD(lr=0.05)),
        (["train.augment.shift=2"], lambda c: c.settings().augment, md.Augment(shift=2)),
        (["train.optimizer=adamw"], lambda c: c.settings().optimizer, md.AdamW(lr=0.05)),
        (["train.schedule.plateau.patience=5"], lambda c: c.settings().schedule, md.Plateau(0.2, 5)),
        (["train.schedule.cosine.warmup=0.1"], lambda c: c.settings().schedule, md.Cosine(0.1)),
        (["train.schedule=cosine", "train.schedule.warmup=0.1"], lambda c: c.settings().schedule, md.Cosine(0.1)),
        (["train.schedule={drops: {at: [0.5]}}"], lambda c: c.settings().schedule, md.Drops([0.5])),
        (["init.method=xavier"], Config.init, md.Xavier()),
        (["init=null", "init.beta=0.5"], Config.init, md.Equalized(0.5)),
        (["layers.0.conv.size=5"], lambda c: c.layers(3)[0], md.Conv(4, 5)),
        (["layers.1.arctan.gamma=1.2"], lambda c: c.layers(3)[1], md.Arctan(1.2)),
        (["layers.-2=relu"], lambda c: c.layers(3)[3], md.ReLU()),
        (["train.augment={shift: 0.25, cutout: 3}"], lambda c: c.settings().augment, md.Augment(shift=2, cutout=3)),
        (["activation=relu"], lambda c: c.layers(3)[1], md.ReLU()),
        (["activation.arctan.gamma=2"], lambda c: load(c.to_yaml()).layers(3)[1], md.Arctan(2)),
        (["input.2=3"], lambda c: c.input_shape, (8, 8, 3)),
    ],
)
def test_overrides(overrides, read, expected):
    assert read(load(TINY, *overrides)) == expected


def test_an_override_changes_one_use_of_an_alias():
    layers = load("input: [4]\nlayers: [&d {dense: {units: 3}}, *d]", "layers.0.dense.units=9").layers(3)
    assert layers == (md.Dense(9), md.Dense(3))


def test_a_bare_name_is_the_local_file_or_else_the_recipe():
    assert Config.load("mnist.yaml").path == Config.load("mnist").path == recipes.RECIPES / "mnist.yaml"
    Path("mnist.yaml").write_text(TINY)
    assert Config.load("mnist.yaml").input_shape == (8, 8, 1)
    with pytest.raises(md.InputError, match=r"did you mean 'stl10\.yaml'"):
        Config.load("stl-10.yaml")
    with pytest.raises(md.InputError, match="no such file"):
        Config.load("./stl10.yaml")


@pytest.mark.parametrize("name", [name for name in recipes.names() if not Config.load(name).start])
def test_each_recipe_ends_in_as_many_outputs_as_there_are_classes(name):
    """One that starts from a model would download it; tests/hub has that one on a tiny backbone."""
    assert Config.load(name).summary(7).rows[-1].shape == (7,)
