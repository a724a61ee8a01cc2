import zipfile

import numpy as np
import pytest

from minidnn import data
from minidnn.errors import InputError
from tests.data.samples import noise

X, Y = noise(4, 5, 6, 3), np.array([0, 1, 2, 0])


@pytest.fixture
def saved(tmp_path):
    def save(*arrays, **named):
        np.savez(tmp_path / "set.npz", *arrays, **named)
        return tmp_path / "set.npz"

    return save


@pytest.mark.parametrize(
    "keys", ["x y", "X_train Y_train", "train_images train_labels", "trainX trainY", "data target", "arr_0 arr_1"]
)
def test_common_names_are_recognised(saved, keys):
    loaded = data.load(saved(**dict(zip(keys.split(), (X, Y), strict=True))))
    np.testing.assert_array_equal(loaded.train.x, X)
    np.testing.assert_array_equal(loaded.train.y, Y)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("mapped", [False, True])
def test_splits_and_class_names_in_any_storage(tmp_path, monkeypatch, save, mapped):
    if mapped:
        monkeypatch.setattr("minidnn.data.npz.MAP_FROM_BYTES", 400)
    arrays = {"x_val": ~X[:1], "y_val": [2], "x_test": ~X[1:2], "y_test": [1], "classes": ["z", "no", "é"]}
    save(tmp_path / "set.npz", x_train=np.asfortranarray(X), y_train=Y, **arrays)
    loaded = data.load(tmp_path / "set.npz")
    np.testing.assert_array_equal(loaded.train.x, X)
    assert isinstance(loaded.train.x, np.memmap) == (mapped and save is np.savez)
    assert (loaded.classes, loaded.validation.y.tolist(), loaded.test.y.tolist()) == (("z", "no", "é"), [2], [1])


@pytest.mark.parametrize("y", [Y[:, None], Y.astype(float), np.eye(3)[Y], Y.astype("U"), Y.astype("S")])
def test_every_form_of_labels_gives_the_same_classes(saved, y):
    loaded = data.load(saved(x=X, y=y))
    assert (loaded.classes, loaded.train.y.tolist()) == (("0", "1", "2"), Y.tolist())


@pytest.mark.parametrize(("x", "dtype"), [(X.astype(">i8"), "u1"), (X.astype(np.int16) - 9, "f4"), (X / 256, "f4")])
def test_samples_keep_their_values(saved, x, dtype):
    loaded = data.load(saved(x=x, y=Y)).train.x
    assert loaded.dtype == dtype
    np.testing.assert_array_equal(loaded, x)


@pytest.mark.parametrize("shape", [(9, 4, 3), (9, 4, 1)])
def test_float_images_are_fitted_as_bytes_are_but_for_rounding(saved, shape):
    floats = np.array(data.load(saved(x=X / 255, y=Y), shape).train.x)
    np.testing.assert_allclose(255 * floats, data.load(saved(x=X, y=Y), shape).train.x, atol=1.5)


def test_flat_rows_and_images_turn_into_each_other(saved):
    np.testing.assert_array_equal(data.load(saved(x=X, y=Y), (90,)).train.x, X.reshape(4, 90))
    np.testing.assert_array_equal(data.load(saved(x=X.reshape(4, 90), y=Y), (5, 6, 3)).train.x, X)
    assert data.load(saved(x=X[..., 0].reshape(4, 30), y=Y), (5, 6, 3)).train.x.shape == (4, 5, 6, 1)


def test_regression_targets(saved):
    x = np.arange(20.0)
    path = saved(x=x, y=np.stack([x / 2, -x], axis=1))
    loaded = data.load(path, (1,), regression=True)
    assert (loaded.classes, len(loaded.validation), data.count_classes(path, regression=True)) == ((), 2, 2)
    assert data.describe(path) == ("numbers", ("0", "1"))
    for split in (loaded.train, loaded.validation):
        np.testing.assert_array_equal(split.y, split.x * [0.5, -1])
    with pytest.raises(InputError, match="target of sample 1 is not a finite number"):
        data.load(saved(x=x[:2], y=[0, np.nan]), regression=True)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([{}] * 4), "y": Y}, r"\[x\]: holds object values.*never a pickle"),
        ({"a": X, "b": Y}, r"expected arrays named .* found \['a', 'b'\]"),
        ({"arr_0": X, "arr_1": Y, "arr_2": X, "arr_3": Y}, "its arrays have no names"),
        ({"x": X}, "no labels to go with 'x'"),
        ({"x": X, "images": X, "y": Y}, "could be the same thing"),
        ({"x": X, "y": Y[:3]}, "4 samples, but .* 3 labels"),
        ({"x": X, "y": 1}, "holds no samples"),
        ({"x": X, "y": Y + 0.5}, "0.5 is not a whole number; for regression"),
        ({"x": X, "y": np.ones((4, 2))}, "neither one a sample nor one-hot"),
        ({"x": X.transpose(0, 3, 1, 2), "y": Y}, "channels first"),
        ({"x": noise(4, 7), "y": Y}, "cannot be fitted"),
        ({"x": noise(4, 5, 6, 7), "y": Y}, "cannot be fitted"),
        ({"x": ["a.png"] * 4, "y": Y}, "must be numbers"),
    ],
)
def test_wrong_arrays_are_refused(saved, arrays, message):
    with pytest.raises(InputError, match=message):
        data.load(saved(**arrays), (5, 6, 3), task="classes")


def test_a_header_that_promises_too_much_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as member:
                np.lib.format.write_array_header_1_0(
                    member, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
                )
    with pytest.raises(InputError, match="promises 8,000,000,000,000 bytes"):
        data.load(tmp_path / "set.npz")


@pytest.mark.parametrize("x", [1.7e9 + np.arange(8.0).reshape(4, 2), 1_700_000_001 + np.arange(8).reshape(4, 2)])
def test_features_are_not_rounded_except_for_a_run_that_learnt_them_rounded(saved, x):
    np.testing.assert_array_equal(data.load(saved(x=x, y=Y), (2,)).train.x, x)
    old = data.load(saved(x=x, y=Y), (2,), format_1=True).train.x
    np.testing.assert_array_equal(old, x.astype(np.float32), strict=True)


def test_rows_of_a_square_picture_are_fitted_to_any_input(saved):
    x = noise(4, 8, 8)
    expected = np.array(data.load(saved(x=x, y=Y), (5, 6, 3)).train.x)
    np.testing.assert_array_equal(data.load(saved(x=x.reshape(4, 64), y=Y), (5, 6, 3)).train.x, expected)


def test_rows_of_colour_planes_are_not_taken_for_pixels(saved):
    x = (noise(4, 1, 1, 3) // 2 + 5 * np.add.outer(np.arange(8), np.arange(8))[..., None]).astype(np.uint8)
    np.testing.assert_array_equal(data.load(saved(x=x.reshape(4, -1), y=Y), (8, 8, 3)).train.x, x)
    with pytest.raises(InputError, match="a red, a green and a blue plane"):
        data.load(saved(x=x.transpose(0, 3, 1, 2).reshape(4, -1), y=Y), (8, 8, 3))


def test_several_labels_a_sample(saved):
    y = np.array([[1, 0], [1, 1], [0, 0], [0, 1]])
    loaded = data.load(saved(x=X, y=y, classes=["sun", "rain"]))
    assert (loaded.task, loaded.outputs, loaded.train.y.tolist()) == ("labels", ("sun", "rain"), y.tolist())
    with pytest.raises(InputError, match="sample 0 has the label 2"):
        data.load(saved(x=X, y=2 * y), task="labels")
