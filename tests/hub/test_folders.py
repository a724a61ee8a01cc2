"""What is read from a model's files, and what is refused."""

import json

import numpy as np
import pytest
from safetensors import TensorSpec, serialize_file
from safetensors.numpy import load_file, save_file

import minidnn as md
from minidnn.errors import InputError
from minidnn.nn.preprocessing import ImageFit


def load(folder):
    return md.load(folder, device="cpu", precision="fp32", threads=1)


def pixels(net):
    return np.random.default_rng(0).integers(0, 256, (2, *net.input_shape), np.uint8)


def change_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small", "convnext", "vit"])
def test_without_its_head_a_model_gives_the_heads_input_and_can_gain_another(tiny, name):
    whole = load(folder := tiny(name))
    x = pixels(whole)
    head = [key for key in load_file(folder / "model.safetensors") if key.startswith(("fc.", "head.fc.", "classifier"))]
    headless = load(change_tensors(folder, lambda tensors: [tensors.pop(key) for key in head]))
    assert headless.class_names is None
    np.testing.assert_allclose(headless.logits(x), whole.output(x, -2), rtol=1e-5, atol=1e-6)
    for start in (whole, headless):
        tuned = start.fine_tune(["cat", "dog"], frozen="features")
        assert tuned.layers == (*whole.layers[:-1], md.Dense(2))
        assert tuned.image_fit == whole.image_fit
        np.testing.assert_allclose(tuned.output(x, -2), whole.output(x, -2), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "config", "names"),
    [
        ("resnet18", {}, None),
        ("resnet18", {"label_names": list("abcde"), "label_descriptions": {"b": "bee"}}, ("a", "bee", "c", "d", "e")),
        ("resnet18", {"label_names": {"0": "a", "3": "d"}}, ("a", "1", "2", "d", "4")),
        ("vit", {"id2label": dict(zip("43210", "abcbe", strict=True))}, ("e", "b (1)", "c", "b (3)", "a")),
    ],
)
def test_class_names(tiny, name, config, names):
    assert load(tiny(name, **config)).class_names == names


def test_the_problem_type_sets_the_loss(tiny):
    net = load(tiny("vit", problem_type="multi_label_classification"))
    x = pixels(net)
    np.testing.assert_allclose(net.predict(x), 1 / (1 + np.exp(-net.logits(x))), rtol=1e-5)


def test_the_source_and_licence_outlive_tuning_and_saving(tiny, tmp_path):
    folder = tiny("dinov2")
    (folder / "README.md").write_bytes(b"---\r\ntags: [a]\r\nlicense: cc-by-nc-4.0\r\n---\r\nlicense: not this")
    load(folder).fine_tune(3).save(tmp_path / "tuned.safetensors")
    assert load(tmp_path / "tuned.safetensors").source == {
        "name": "dinov2",
        "revision": None,
        "licence": "cc-by-nc-4.0",
    }


def test_without_its_preprocessor_a_model_gets_its_familys(tiny, caplog):
    folder = tiny("dinov2", image_size=518)
    change_tensors(folder, lambda t: t.update({"embeddings.position_embeddings": np.ones((1, 1 + 74**2, 32), "f4")}))
    (folder / "preprocessor_config.json").unlink()
    net = load(folder)
    assert (net.input_shape, net.image_fit) == ((224, 224, 3), ImageFit("crop", "bicubic", 0.875, 8))
    np.testing.assert_allclose(net.normalization.mean, [123.675, 116.28, 103.53], rtol=1e-6)
    assert "no preprocessor_config.json" in caplog.text


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_weights_in_16_bits(tiny, kind):
    folder = tiny("convnext")
    path = folder / "model.safetensors"
    exact = {name: np.round(array * 64) / 64 for name, array in load_file(path).items()}  # In either type.
    save_file(exact, path)
    wanted = load(folder).parameters()
    halves = {
        name: array.astype(np.float16) if kind == "float16" else (array.view(np.uint32) >> 16).astype(np.uint16)
        for name, array in exact.items()
    }
    specs = {
        name: TensorSpec(dtype=kind, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes)
        for name, array in halves.items()
    }
    serialize_file(specs, path)
    np.testing.assert_equal(load(folder).parameters(), wanted)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("resnet50", {"architecture": "resnet50_gn"}, "cannot compute the architecture 'resnet50_gn'; choose .* ViT"),
        ("resnet50", {"architecture": "resnetblur50"}, "'resnetblur50'"),
        ("convnext", {"architecture": "convnext_atto_rms"}, "'convnext_atto_rms'"),
        ("resnet18", {"model_args": {"output_stride": 16}}, "output_stride=16"),
        ("resnet18", {"model_args": {"act_layer": "silu"}}, "act_layer='silu'"),
        ("resnet18", {"global_pool": "max"}, "global_pool='max'"),
        ("resnet18", {"pretrained_cfg": {"crop_mode": "border"}}, "crop_mode='border'"),
        ("resnet18", {"pretrained_cfg": {"std": [0, 1, 1]}}, "std"),
        ("resnet18", {"pretrained_cfg": {"mean": [None, 1, 1]}}, "not as timm or Transformers writes"),
        ("resnet18", {"architecture": "convnext_tiny"}, "have no 'stem.0.weight'"),
        ("resnet18", {"label_names": list("abcdef")}, "names 6 classes, but its head has 5"),
        ("vit", {"model_type": "bert"}, "'bert'"),
        ("vit", {"hidden_act": "quick_gelu"}, "hidden_act='quick_gelu'"),
        ("vit", {"num_hidden_layers": 1}, r"have 'layers\.1\.\S+' and 15 more"),
        ("vit", {"num_attention_heads": 5}, "heads"),
        ("dinov2", {"use_swiglu_ffn": True}, "use_swiglu_ffn"),
        ("dinov2", {"architectures": ["Dinov2ForImageClassification"]}, "'Dinov2ForImageClassification'"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tiny, name, config, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        load(tiny(name, **config))


@pytest.mark.parametrize(
    ("tensor", "value", "message"),
    [
        ("layer1.0.attention.weight", np.ones(3, "f4"), "have 'layer1.0.attention.weight', which"),
        ("layer2.0.conv2.weight", np.ones((12, 3, 3, 3), "f4"), "shape of its 'layer2.0.conv2'"),
        ("bn1.running_var", np.full(64, np.nan, "f4"), "'bn1' has values that are not finite"),
        ("fc.weight", np.ones((5, 24), "i1"), "quantised"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tiny, tensor, value, message):
    with pytest.raises(InputError, match=message):
        load(change_tensors(tiny("resnet18"), lambda tensors: tensors.update({tensor: value})))


def test_damaged_and_missing_files(tiny):
    folder = tiny("resnet18")
    weights = folder / "model.safetensors"
    with pytest.raises(InputError, match="give its folder"):
        load(weights)
    weights.write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(InputError, match="cut short"):
        load(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"no model\.safetensors.*save_pretrained"):
        load(folder)
    (folder / "config.json").write_text(json.dumps({"name": "mine"}))
    with pytest.raises(InputError, match="names no architecture"):
        load(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(InputError, match=r"cannot read its config\.json"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "message"), [("a.pt", "save_for_hf"), ("a.PTH", "pickle"), ("a.onnx", "does not read")]
)
def test_other_frameworks_files_get_advice(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"PK\x03\x04" + bytes(100))
    with pytest.raises(InputError, match=message):
        load(tmp_path / name)
