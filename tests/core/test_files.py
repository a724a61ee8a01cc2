"""Model files and ONNX export."""

import copy
import errno
import json
import os
import pickle
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import minidnn as md
from minidnn.formats import modelfile
from tests.core.examples import NETWORKS, assert_close, assert_same_bits, build, data, shaken, state

SAMPLE = Path(__file__).with_name("format-1.safetensors")
NAMES = ("no", "$x_[1]", "=1+1", "café ☕")


def sample_run():
    """The run that the sample file is the first epoch of. Its data is arithmetic, so it can never change."""
    net = md.load(SAMPLE, precision="fp32")
    x = (np.arange(6 * 8 * 7 * 2) * 37 % 251).reshape(6, 8, 7, 2).astype(np.uint8)
    return md.Trainer(net, x, np.arange(6) % 4, md.Settings(2, 4, md.AdamW(), average=0.5), progress=False), x


def test_the_sample_of_format_1_still_opens_and_resumes():
    run, x = sample_run()
    assert (run.net.class_names, run.net.resize) == (NAMES, "stretch-bilinear")
    assert_close(run.net.predict(x), np.array(modelfile.read(SAMPLE).header["training"]["extra"]["probabilities"]))
    run.restore(SAMPLE)
    assert len(run.history) == 1 and len(run.run()) == 2


@pytest.mark.parametrize("name", NETWORKS)
def test_round_trip(name, tmp_path):
    net, path = shaken(build(name, seed=2**63, frozen=[0], flip_average=True)), tmp_path / "model.safetensors"
    x, y = data(net, 9)
    net.class_names = NAMES[: net.outputs]
    for _ in range(2):  # Before and after it has a normalisation; the second time over the file just loaded.
        net.save(path)
        loaded = md.load(path, device="cpu", precision="fp32", threads=1)
        loaded.save(path)
        assert_same_bits(state(loaded), state(net))
        np.testing.assert_array_equal(loaded.predict(x), net.predict(x))
        for key in ("layers", "input_shape", "init", "loss", "seed", "class_names", "frozen", "step"):
            assert getattr(loaded, key) == getattr(net, key)
        net.fit(x, y, progress=False)
    assert_same_bits({key: load_file(path)[key] for key in state(loaded)}, state(loaded))


def test_a_model_loads_on_every_device(target):
    run, x = sample_run()
    moved = md.load(SAMPLE, **target.where)
    assert_same_bits(state(moved), state(run.net))
    assert_close(moved.predict(x), run.net.predict(x), 1e-4 if moved.precision == "fp32" else 0.04)


def test_files_that_are_not_models(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path, whole = tmp_path / "model", SAMPLE.read_bytes()
    flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
    for content, message in [
        *[(content, "damaged or cut short") for content in (b"", b"<html>404</html>", whole[:-4], b"\xff" * 64)],
        (pickle.dumps(Payload()), "not a model file"),
        (flipped, "checksum"),
        (whole.replace(b'format\\": 1', b'format\\": 9'), "its format is 9.*upgrade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(md.InputError, match=f"model: .*{message}"):
            md.load(path)
    assert not (tmp_path / "ran").exists()
    save_file({"weight": np.zeros(3)}, path)
    for where, message in ((path, "not a minidnn model"), (tmp_path, "best.*no such"), (os.devnull, "not a file")):
        with pytest.raises(md.InputError, match=message):
            md.load(where)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "model"


@settings(max_examples=150)
@given(st.integers(0, SAMPLE.stat().st_size - 1), st.integers(1, 255))
def test_a_changed_byte_is_refused_or_changes_nothing(scratch, place, change):
    content = bytearray(SAMPLE.read_bytes())
    content[place] ^= change
    scratch.write_bytes(content)
    try:
        net = md.load(scratch, threads=1)
    except md.InputError:
        return
    assert_same_bits(state(net), state(md.load(SAMPLE)))


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path] * bool(path) + [place for key, child in children for place in places(child, (*path, key))]


JUNK = [None, True, -1, 0, 2**31 - 1, 10**400, 1e300, float("nan"), "", "same", [], [[]], {}, {"a": 1}, ...]


@settings(max_examples=400)
@given(st.data())
def test_a_wrong_header_with_a_right_checksum_gets_a_clear_error(scratch, draws):
    file = modelfile.read(SAMPLE)
    file.header["training"]["extra"] = None
    *route, key = draws.draw(st.sampled_from(places(file.header)))
    parent, junk = file.header, draws.draw(st.sampled_from(JUNK))
    for step in route:
        parent = parent[step]
    if junk is ...:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(junk)
    save_file(file.tensors, scratch, {"minidnn": json.dumps({**file.header, "checksum": file.checksum()})})
    run, x = sample_run()
    try:
        net = md.load(scratch, threads=1)
        assert net.predict(x).shape == (6, 4)
        run.restore(scratch)
        assert repr(run.run())
    except md.MinidnnError as error:
        assert str(error)


@pytest.mark.parametrize("fate", ["full disk", "kill"])
def test_a_failed_save_leaves_the_old_file(fate, tmp_path):
    path = tmp_path / "model"
    path.write_bytes(SAMPLE.read_bytes())
    code = f"""if True:
        import resource, signal, minidnn
        net = minidnn.load({str(path)!r}, device="cpu")
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if fate == "kill" else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        net.save({str(path)!r})
    """
    result = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)
    assert path.read_bytes() == SAMPLE.read_bytes()
    if fate == "kill":
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert f"File too large: {str(path)!r}" in result.stderr and list(tmp_path.iterdir()) == [path]


def test_saving_keeps_links_permissions_and_pipes(tmp_path):
    net, path, link, pipe = build(), tmp_path / "model", tmp_path / "link", tmp_path / "pipe"
    path.touch(0o600)
    link.symlink_to(path)
    net.save(link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600 and md.load(path).layers == net.layers
    os.mkfifo(pipe)
    with pytest.raises(OSError, match="Not a regular file"):
        net.save(pipe)
    with pytest.raises(FileNotFoundError, match="missing/model"):
        net.save(tmp_path / "missing" / "model")


def test_saving_where_modes_and_folder_syncs_are_refused(tmp_path, monkeypatch):
    """As on a USB stick or a network share."""

    def refuse(*_, **__):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "fsync", lambda file: stat.S_ISDIR(os.fstat(file).st_mode) and refuse())
    for seed in (1, 2):
        build(seed=seed).save(tmp_path / "model")
        assert md.load(tmp_path / "model").seed == seed


@pytest.mark.parametrize("flip_average", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_onnx(name, flip_average, tmp_path):
    net, path = shaken(build(name, flip_average=flip_average, resize="rule")), tmp_path / "model.onnx"
    net.class_names = NAMES[: net.outputs]
    x, _ = data(net, 5)
    net.adapt(x)
    net.export(path)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    for batch in (x, x[:1]):
        result = session.run(["output" if net.loss == "mse" else "probabilities"], {"input": batch.astype(np.float32)})
        assert_close(result[0], net.predict(batch))
    metadata = session.get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["class_names"]), metadata["resize"]) == (list(net.class_names), "rule")


def test_an_export_avoids_what_opencv_4_6_cannot_read(tmp_path):
    """That is Gather, and a Mul or Add that broadcasts a constant over an image."""
    net = build("resnet", flip_average=True, normalization=([1, 2, 3], [4, 5, 6]))
    net.export(tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    arrays = {constant.name for constant in graph.initializer if constant.dims}
    assert not [node for node in graph.node if node.op_type in ("Mul", "Add") and arrays & set(node.input)]
    assert not {node.op_type for node in graph.node} & {"Gather", "Slice"}


def test_the_examples_hold_every_layer():
    used = {site.layer.kind for name in NETWORKS for site in build(name).graph.sites}
    assert used == set(md.Layer.kinds)
