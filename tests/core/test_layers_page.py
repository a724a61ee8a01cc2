"""Holds docs/layers.md to the layers that there are."""

import dataclasses
import re
from pathlib import Path

import pytest

import minidnn as md

PAGE = (Path(__file__).parents[2] / "docs" / "layers.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("kind", md.Layer.kinds)
def test_each_layer_is_there_with_its_arguments(kind):
    layer = md.Layer.kinds[kind]
    arguments = re.search(rf"`{layer.__name__}\(([^`]*)\)`[^\n]*`{kind}`", PAGE)[1]
    assert re.findall(r"(?:^|, )(\w+)", arguments) == [field.name for field in dataclasses.fields(layer)]


def test_the_example_builds():
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    assert names["net"].outputs == 10
