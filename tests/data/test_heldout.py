import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from minidnn import data
from minidnn.data import heldout
from minidnn.errors import InputError
from tests.data.samples import SHAPE, values, write_image, write_tree


@pytest.fixture
def photos(tmp_path):
    return write_tree(tmp_path / "photos", *(f"{'ab'[i % 2]}/{i}.png" for i in range(40)))


def test_hashes_never_change():
    """Models store them. This is XXH3's value for the bytes 0 to 3."""
    assert data.sample_hashes(np.arange(4, dtype=np.uint8).reshape(1, 2, 2)).tolist() == [0x60DAB036A58211F2]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.integers(0, 60), min_size=30, max_size=150), st.sets(st.integers(0, 60)), st.integers(0, 99))
def test_no_picture_is_on_both_sides_and_none_that_is_barred_is_held_out(pictures, barred, seed):
    pictures = np.array(pictures)
    train = data.Split("train", pictures.reshape(-1, 1, 1), pictures % 3)
    held = heldout.draw(train, "classes", None, seed, np.isin(pictures, list(barred)), None)
    assert not set(pictures[held]) & (set(pictures[~held]) | barred)
    assert set(train.y[~held]) == set(train.y)


def test_copies_stay_on_one_side_in_any_format(photos):
    clean = data.load(photos, SHAPE)
    for path in list(photos.rglob("*.png")):
        with Image.open(path) as image:
            image.save(path.with_name(f"copy of {path.stem}.bmp"))
    loaded = data.load(photos, SHAPE)
    assert sorted(values(loaded.validation)) == sorted(2 * values(clean.validation))
    assert sorted(values(loaded.train)) == sorted(2 * values(clean.train))


def test_a_picture_in_two_classes_is_named_and_never_held_out(photos, caplog):
    shutil.copy(photos / "a/0.png", photos / "b/odd.png")
    for seed in range(5):
        assert 0 not in values(data.load(photos, SHAPE, validation=0.8, seed=seed).validation)
    assert f"{photos}/a/0.png = {photos}/b/odd.png" in caplog.text


def test_pictures_in_two_of_the_users_splits_are_named_and_left_out_of_the_later(tmp_path, caplog):
    pictures = {"train/a": [1], "train/b": [2], "val/a": [1, 3], "test/a": [1, 3, 4, 5], "test/b": [5, 6]}
    for folder, each in pictures.items():
        for value in each:
            write_image(tmp_path / folder / f"{value}.png", value)
    loaded = data.load(tmp_path, SHAPE)
    assert (values(loaded.train), values(loaded.validation), values(loaded.test)) == ([1, 2], [3], [4, 6])
    for one, other in ("train/a/1", "val/a/1"), ("val/a/3", "test/a/3"), ("test/a/5", "test/b/5"):
        assert f"{tmp_path}/{one}.png = {tmp_path}/{other}.png" in caplog.text
    assert values(data.load_split(tmp_path, SHAPE, split="val", trained_on=loaded.trained_on)) == [3]
    (tmp_path / "val/a/3.png").unlink()
    with pytest.raises(InputError, match="every picture was trained on"):
        data.load_split(tmp_path, SHAPE, split="val", trained_on=loaded.trained_on)


@pytest.mark.parametrize("shape", [SHAPE, (6, 6, 1)])
def test_what_a_model_trained_on_stays_out_of_validation_when_renamed_or_fitted_anew(photos, shape):
    first = data.load(photos, SHAPE)
    for path in list(photos.rglob("*.png")):
        path.rename(path.with_name(f"{100 - int(path.stem)}.png"))
    for value in range(40, 50):
        write_image(photos / "ab"[value % 2] / f"new{value}.png", value)
    second = data.load(photos, shape, seed=5, trained_on=first.trained_on)
    assert len(second.validation) == 5 and not set(values(second.validation)) & set(values(first.train))
    assert set(first.trained_on) < set(second.trained_on)


def test_nothing_is_held_out_when_everything_was_trained_on(photos, caplog):
    seen = data.load(photos, SHAPE, validation=0).trained_on
    assert data.load(photos, SHAPE, trained_on=seen).validation is None
    assert "validation has 0 samples, not 4" in caplog.text


def test_a_stored_split_comes_back_after_photos_are_added_and_deleted(photos):
    first = data.load(photos, SHAPE, seed=3)
    stored = {"held_out": first.held_out, "trained_on": first.trained_on, "fit": first.image_fit}
    assert data.load(photos, SHAPE, **stored).fingerprint == first.fingerprint
    Path(first.train.paths[0]).unlink()
    Path(first.validation.paths[0]).unlink()
    write_image(photos / "a/00.png", 200)
    again = data.load(photos, SHAPE, **stored)
    assert values(again.validation) == values(first.validation)[1:]
    assert sorted(values(again.train)) == sorted([200, *values(first.train)[1:]])


def test_equal_rows_of_features_are_ordinary_data(tmp_path, caplog):
    x = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (25, 1))
    y = np.arange(100) % 3
    np.savez(tmp_path / "set.npz", x=x, y=y, x_test=x, y_test=y)
    first = data.load(tmp_path / "set.npz", (2,))
    second = data.load(tmp_path / "set.npz", (2,), seed=1, trained_on=first.trained_on)
    assert (len(first.validation), len(first.test), len(second.test), caplog.text) == (10, 100, 100, "")
    np.testing.assert_array_equal(second.held_out, first.held_out)


def test_a_named_sets_test_split_stays_whole():
    test = data.load_split("mnist")
    assert len(data.load("mnist", trained_on=test.hashes).test) == len(test) == 10_000


def test_a_run_of_format_1_gets_the_split_and_the_fingerprint_that_it_had(tmp_path):
    """The fingerprints are those that version 0.1.0 gave."""
    x = np.tile((np.arange(10 * 48) ** 2 % 251).astype(np.uint8).reshape(10, *SHAPE), (3, 1, 1, 1))
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(30) % 2, x_test=x[:2], y_test=[0, 1])
    assert data.load(tmp_path / "a.npz", SHAPE, format_1=True).fingerprint == "630baed9-52cefa82-e78e4316"
    np.savez(tmp_path / "b.npz", x=np.arange(60).reshape(30, 2) / 7, y=np.arange(30) / 3)
    assert (
        data.load(tmp_path / "b.npz", (2,), regression=True, format_1=True).fingerprint == "31348e35-aecf4f16-00000000"
    )


def test_a_large_map_reads_the_same_after_its_pages_are_released(photos, monkeypatch):
    before = data.load(photos, SHAPE)
    expected = before.fingerprint, values(before.train)
    monkeypatch.setattr("minidnn.data.dataset._RESIDENT_BYTES", 0)
    after = data.load(photos, SHAPE)
    assert (after.fingerprint, values(after.train)) == expected
    assert isinstance(data.load_split(photos, SHAPE).x, data.Rows)
