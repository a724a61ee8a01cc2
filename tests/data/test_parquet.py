import io
import json
import sys

import pytest
from PIL import Image

from minidnn import data
from minidnn.errors import InputError
from tests import tools
from tests.data.samples import SHAPE, values

NAMES = {"names": ["rose", "daisy"], "_type": "ClassLabel"}


def picture(value):
    Image.new("RGB", (4, 4), (value,) * 3).save(buffer := io.BytesIO(), "PNG")
    return {"bytes": buffer.getvalue(), "path": "same.png"}


def write(path, pictures, features=None, **columns):
    arrow, parquet = tools.module("pyarrow"), tools.module("pyarrow.parquet")
    metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
    images = [picture(value) if isinstance(value, int) else value for value in pictures]
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(arrow.table({"image": images, **columns}, metadata=metadata), path, row_group_size=5)
    return path


@pytest.mark.parametrize("name", ["data/{}-0000{}-of-00002.parquet", "default/{}/000{}.parquet"])
def test_shards_splits_and_class_names(tmp_path, caplog, name):
    def shard(split, number, pictures, labels):
        write(tmp_path / name.format(split, number), pictures, {"kind": NAMES}, kind=labels, size=[9] * len(labels))

    shard("train", 0, range(12), [1, 0] * 6)
    shard("train", 1, [12], [0])
    shard("validation", 0, [20], [1])
    shard("test", 0, [30], [-1])
    loaded = data.load(tmp_path, SHAPE)
    assert (loaded.classes, values(loaded.train), loaded.test) == (("rose", "daisy"), list(range(13)), None)
    assert (loaded.train.y.tolist(), loaded.validation.y.tolist()) == ([1, 0] * 6 + [0], [1])
    assert "the test split is left out" in caplog.text


@pytest.mark.parametrize(
    ("labels", "feature", "task", "outputs", "y"),
    [
        (["b", "a"], None, "classes", ("a", "b"), [1, 0]),
        ([0.5, 2.0], None, "numbers", ("x",), [[0.5], [2]]),
        ([["a", "b"], []], None, "labels", ("a", "b"), [[1, 1], [0, 0]]),
        ([[0, 1], [1, 1]], None, "labels", ("0", "1"), [[0, 1], [1, 1]]),
        ([[0], [0, 1]], {"feature": NAMES, "_type": "Sequence"}, "labels", ("daisy", "rose"), [[0, 1], [1, 1]]),
    ],
)
def test_kinds_of_labels(tmp_path, labels, feature, task, outputs, y):
    loaded = data.load(write(tmp_path / "set.parquet", [0, 1], feature and {"x": feature}, x=labels), SHAPE)
    assert (loaded.task, loaded.outputs, loaded.train.y.tolist()) == (task, outputs, y)


def test_faults_are_named(tmp_path, monkeypatch):
    path = write(tmp_path / "set.parquet", [0, 1], {"label": NAMES}, label=[0, -1])
    with pytest.raises(InputError, match="row 1: its label, -1, is none of the 2 classes"):
        data.load(path, SHAPE)
    write(path, [0, 1, {"bytes": None, "path": "gone.png"}], label=["a", "b", "b"])
    with pytest.raises(InputError, match=r"set\.parquet/2\.jpg: the file is empty"):
        data.load(path, SHAPE)
    assert values(data.load(data.Source(path, skip_bad=True), SHAPE).train) == [0, 1]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"set\.parquet: cannot be read"):
        data.load(path, SHAPE)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"minidnn\[parquet\]"):
        data.load(path, SHAPE)
