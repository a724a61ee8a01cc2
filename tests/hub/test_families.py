"""Each family computes what its own library does, from a photo to the outputs."""

import os

import numpy as np
import pytest

import minidnn as md
from minidnn.data import read_image
from tests import tools
from tests.hub import cases


def photo_for(net):
    return read_image(cases.photo(), net.input_shape, net.image_fit)[None]


def assert_as_recorded(outputs, name, share):
    indices, values = cases.expected(name)
    np.testing.assert_allclose(outputs[0, indices], values, rtol=0, atol=share * np.abs(values).max())


@pytest.mark.parametrize("name", cases.TINY)
def test_a_tiny_checkpoint_gives_its_librarys_outputs(tiny, name):
    net = md.load(tiny(name), device="cpu", precision="fp32", threads=1)
    assert_as_recorded(net.logits(photo_for(net)), name, 1e-4)


@pytest.mark.parametrize("name", ["resnet50d", "mobilenetv3_small", "convnext", "vit", "dinov2"])
def test_it_saves_and_exports_whole(tiny, name, tmp_path):
    runtime = tools.module("onnxruntime")
    loaded = md.load(folder := tiny(name), device="cpu", precision="fp32", threads=1)
    loaded.save(tmp_path / "saved.safetensors")
    (folder / "model.safetensors").unlink()

    net = md.load(tmp_path / "saved.safetensors", device="cpu", precision="fp32", threads=1)
    x = photo_for(net)
    assert_as_recorded(net.logits(x), name, 1e-4)
    net.export(tmp_path / "saved.onnx")
    session = runtime.InferenceSession(tmp_path / "saved.onnx")
    exported = session.run(None, {session.get_inputs()[0].name: x.astype(np.float32)})[0]
    np.testing.assert_allclose(exported, net.predict(x), rtol=0, atol=1e-4)


@pytest.mark.skipif(os.environ.get("CI") != "true", reason="downloads 780 MB; set CI=true")
@pytest.mark.parametrize("address", cases.REAL, ids=lambda address: address.split("/")[-1].partition("@")[0])
def test_a_published_model_gives_its_librarys_outputs(address):
    net = md.load(address, device="cpu", precision="fp32")
    assert_as_recorded(net.logits(photo_for(net)), address, 1e-3)
    name, _, revision = address.partition("@")
    assert net.source == {"name": name, "revision": revision, "licence": "apache-2.0"}
