"""Runs the examples in the docs, in order, as a reader would.

A YAML block is saved under the name in its first line. Shell and Python blocks are run.
"""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minidnn as md
from minidnn.config import Config, document, schema
from minidnn.nn.layer import MAX_LAYERS
from tests.cli.samples import TINY, class_folders

DOCS = Path(__file__).parents[2] / "docs"

pytestmark = pytest.mark.usefixtures("no_plots")


def follow(page, cli):
    """Returns what each command printed, and the variables that the Python blocks left."""
    printed, variables = [], {}
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.M | re.S):
        if language == "yaml":
            Path(text.split()[1]).write_text(text)
        elif language == "python":
            exec(compile(text, page, "exec"), variables)
        elif language == "sh":
            for program, *arguments in map(shlex.split, text.splitlines()):
                assert program == "minidnn"
                printed.append(cli(*arguments).out)
    return printed, variables


def test_own_images(cli):
    # The recipe, with a tiny network in place of the download.
    fit = md.ImageFit("crop", "bicubic", 0.9, depth=8)
    layers = [md.Conv(8, 3), md.ReLU(), md.AvgPool(2), md.Dense(32), md.Dense(2)]
    md.Network(layers, (16, 16, 3), resize=fit, normalization=(128, 64), device="cpu").save("backbone.safetensors")
    Path("photos.yaml").write_text(Config.load("photos.yaml", ["start.model=backbone.safetensors"]).to_yaml())
    class_folders("photos", ["cat", "dog"], count=12)
    class_folders("birds", ["jay", "owl", "tit"], count=4)
    Path("new").mkdir()
    Image.open("photos/dog/1.png").resize((90, 70)).save("new/a.jpg")
    printed, variables = follow("own-images.md", cli)
    (prediction,) = (json.loads(out) for out in printed if out.startswith("{"))
    assert prediction["label"] == variables["classes"][variables["probabilities"].argmax()] == "dog"
    np.testing.assert_allclose(variables["probabilities"], prediction["probabilities"], atol=0.01)
    assert md.load("runs/photos-1/best.safetensors").class_names == ("jay", "owl", "tit")


def test_the_command_line(cli):
    Path("mnist.yaml").write_text(TINY)  # A local file comes before the recipe, which would take minutes.
    follow("cli.md", cli)
    page = (DOCS / "cli.md").read_text("utf-8")
    names = [*json.loads(Path("runs/first/result.json").read_text())]
    names += Path("runs/first/metrics.csv").read_text().splitlines()[0].split(",")
    names += [file.name for file in Path("runs/first").rglob("*.*")]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_configs_and_a_short_run_on_mnist(cli):
    _, variables = follow("config.md", cli)
    assert variables["result"].test_accuracy > 0.9


def test_the_config_reference_is_whole():
    page = (DOCS / "config.md").read_text("utf-8")
    keys = [*schema.arguments(schema.Schema).keys() - {"data"}, *schema.TRAIN_KEYS]
    keys += [f"{section.key}.{name}" for section in (schema.Data, schema.Start) for name in schema.arguments(section)]
    assert [key for key in keys if f"`{key}`" not in page] == []
    for limit in (document.MAX_BYTES // 1024, document.MAX_DEPTH, document.MAX_VALUES, MAX_LAYERS):
        assert f"| {limit:,} " in page
