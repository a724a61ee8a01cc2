"""A damaged file either loads as usable data or raises InputError. Nothing else may come of it."""

import gzip
import io
import os
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from minidnn import data
from minidnn.errors import InputError
from tests.data.samples import SHAPE, cifar_bytes, noise, write_idx, write_tree
from tests.data.test_depth import WRITERS, deep

ROUNDS = int(os.environ.get("MINIDNN_FUZZ_ROUNDS", "150"))
X, Y = noise(3, 2, 2), np.array([0, 1, 2], np.uint8)

pytestmark = pytest.mark.filterwarnings("ignore")


def damaged(content):
    rng = random.Random(0)
    for _ in range(ROUNDS):
        changed = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(changed) + 1)
            removed, added = rng.choice([(1, 1), (1, 1), (1, 1), (4, 4), (1, 0), (0, 1), (len(changed), 0)])
            changed[at : at + removed] = [rng.choice([0, 1, 255, *b"-09(,", rng.randrange(256)])] * added
        yield bytes(changed)


def check(path, contents, read):
    refused = 0
    for content in contents:
        path.write_bytes(content)
        try:
            read()
        except InputError as error:
            assert str(path.parent) in str(error)
            refused += 1
    assert refused


def load(source):
    loaded = data.load(source)
    assert len(loaded.train.x) == len(loaded.train.y) and loaded.train.y.max() < len(loaded.classes)
    assert loaded.fingerprint


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("stage", ["plain", "before packing", "after packing"])
def test_idx(tmp_path, which, stage):
    path = write_idx(tmp_path, X, Y)[which]
    contents = damaged(gzip.compress(path.read_bytes(), mtime=0) if stage == "after packing" else path.read_bytes())
    check(path, map(gzip.compress, contents) if stage == "before packing" else contents, lambda: load(tmp_path))


@pytest.mark.parametrize("name", ["train_X.bin", "train_y.bin", "class_names.txt", "data_batch_1.bin"])
def test_stl10_and_cifar10(tmp_path, name):
    files = {"train_X.bin": bytes(2 * 96 * 96 * 3), "train_y.bin": b"\1\2", "class_names.txt": b"a\nb\n"}
    if name not in files:
        files = {name: cifar_bytes(noise(3, 32, 32, 3), Y)}
    for each, content in files.items():
        (tmp_path / each).write_bytes(content)
    check(tmp_path / name, damaged(files[name]), lambda: load(tmp_path))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_archive(tmp_path, save):
    path = tmp_path / "set.npz"
    save(path, x=X, y=Y)
    check(path, damaged(path.read_bytes()), lambda: load(path))


@pytest.mark.parametrize("key", ["x", "y", "classes"])
def test_npz_member_under_a_right_checksum(tmp_path, key):
    members = {}
    for name, array in {"x": X, "y": Y, "classes": ["a", "b", "c"]}.items():
        np.save(buffer := io.BytesIO(), array)
        members[name] = buffer.getvalue()

    def archive(content):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
            for name, member in {**members, key: content}.items():
                file.writestr(f"{name}.npy", member)
        return buffer.getvalue()

    check(tmp_path / "set.npz", map(archive, damaged(members[key])), lambda: load(tmp_path / "set.npz"))


@pytest.mark.parametrize(
    "text", ["id;tags\n0;a b\n1;a\n2;b\n", 'x,z,label\n1,"2,5",a\n3,4,b\n', "file,a,b\n0.png,0,1\n1,1,1\n"]
)
def test_tables(tmp_path, text):
    write_tree(tmp_path, "0.png", "1.png", "2.png")
    check(tmp_path / "t.csv", damaged(text.encode()), lambda: data.load(tmp_path / "t.csv").fingerprint)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_archives(tmp_path, kind):
    path = Path(shutil.make_archive(tmp_path / "set", kind, write_tree(tmp_path / "set", "a/1.bmp", "b/1.bmp")))

    def read():
        try:
            load(path)
        except InputError as error:  # It may name a file in the cache.
            raise InputError(f"{path}: {error}") from None

    check(path, damaged(path.read_bytes()), read)


@pytest.mark.parametrize("name", ["png", "tif", "packed.tif", "pnm"])
def test_16_bit_colour(tmp_path, monkeypatch, name):
    monkeypatch.setattr("minidnn.data.decoding.MAX_PIXELS", 100_000)
    path = tmp_path / f"a.{name}"
    WRITERS[name](path, deep(noise(6, 6, 3), 16))
    check(path, damaged(path.read_bytes()), lambda: data.read_image(path, SHAPE))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "tif", "bmp"])
def test_images(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("minidnn.data.decoding.MAX_PIXELS", 100_000)  # Damaged sizes below the real limit are slow.
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(noise(6, 6, 3)).save(path)

    def read():
        assert data.read_image(path, SHAPE).shape == SHAPE

    check(path, damaged(path.read_bytes()), read)
