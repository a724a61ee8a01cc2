import gzip
import struct
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from minidnn import data
from minidnn.errors import InputError
from tests.data.samples import cifar_bytes, idx_bytes, noise, write_idx

X, Y = noise(4, 5, 6), [0, 1, 1, 0]


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("dash", ["-", "."])
def test_every_spelling_of_idx_files_is_the_same_data(tmp_path, dash, suffix):
    write_idx(tmp_path, X, Y, "train", dash, suffix)
    write_idx(tmp_path, ~X[:1], [1], "t10k", dash, suffix)
    loaded = data.load(tmp_path)
    np.testing.assert_array_equal(loaded.train.x, X[..., None])
    np.testing.assert_array_equal(loaded.test.x, ~X[:1, ..., None])
    assert (loaded.train.y.tolist(), loaded.test.y.tolist()) == (Y, [1])


def test_a_file_unpacked_by_a_browser_keeps_working(tmp_path):
    images, _ = write_idx(tmp_path, X, Y, suffix=".gz")
    images.write_bytes(idx_bytes(X))
    np.testing.assert_array_equal(data.load(tmp_path).train.x[..., 0], X)


def test_other_idx_types_are_read_by_value(tmp_path):
    write_idx(tmp_path, X.astype(np.float32) / 7, np.array([-1, 70000, 5, 5], np.int32))
    loaded = data.load(tmp_path)
    np.testing.assert_array_equal(loaded.train.x[..., 0], X.astype(np.float32) / 7)
    assert (loaded.train.x.dtype, loaded.classes) == (np.float32, ("-1", "5", "70000"))


def test_labels_that_start_at_one_or_skip_values_are_reported_as_given(tmp_path):
    write_idx(tmp_path, X, [10, 1, 2, 10])
    write_idx(tmp_path, ~X[:1], [10], "t10k")
    loaded = data.load(tmp_path)
    assert (loaded.classes, loaded.train.y.tolist(), loaded.test.y.tolist()) == (("1", "2", "10"), [2, 0, 1, 2], [2])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<!DOCTYPE html><title>403</title>", "this is a web page"),
        (b"", "the file is empty"),
        (b"version https://git-lfs", "not an IDX file"),
        (idx_bytes(X)[:9], "cut short"),
        (idx_bytes(X)[:-1], "promises 120 bytes, but it holds only 119"),
        (idx_bytes(X) + b"\0", "promises 120 bytes, but it holds more"),
        (gzip.compress(idx_bytes(X))[:-20], "cut short"),
        (gzip.compress(idx_bytes(X))[:-8] + bytes(8), "CRC check failed"),
        (idx_bytes(X[:3]), r"has 3 samples, but .*labels.* has 4 labels"),
        (idx_bytes(X[:0]), "holds no samples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    images, _ = write_idx(tmp_path, X, Y, suffix=".gz")
    images.write_bytes(content)
    with pytest.raises(InputError, match=f"{images.name}.*{message}"):
        data.load(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("count", [1_000_000, 2**32 - 1])
def test_a_header_that_promises_too_much_allocates_nothing(tmp_path, pack, count):
    images, _ = write_idx(tmp_path, X, Y)
    images.write_bytes(pack(struct.pack(">4I", 0x803, count, 28, 28) + bytes(100)))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="its header promises"):
            data.load(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_files_must_pair_up(tmp_path):
    _, labels = write_idx(tmp_path, X, Y)
    labels.unlink()
    with pytest.raises(InputError, match="the file of its labels is missing"):
        data.load(tmp_path)
    write_idx(tmp_path, X, Y, "letters-train")
    with pytest.raises(InputError, match="are for the same split"):
        data.load(tmp_path)


def test_stl10_comes_out_upright(tmp_path):
    x = noise(2, 96, 96, 3)
    (tmp_path / "train_X.bin").write_bytes(
        b"".join(im[:, col, c].tobytes() for im in x for c in range(3) for col in range(96))
    )
    (tmp_path / "train_y.bin").write_bytes(bytes([10, 1]))
    loaded = data.load(tmp_path, (96, 96, 3))
    np.testing.assert_array_equal(loaded.train.x, x)
    assert isinstance(loaded.train.x, np.memmap) and loaded.train.x.flags.c_contiguous
    assert (loaded.classes, loaded.train.y.tolist()) == (("1", "10"), [1, 0])
    (tmp_path / "class_names.txt").write_bytes("\r\n".join("abcdefghié").encode("utf-8-sig"))
    assert data.load(tmp_path).classes == ("a", "é")
    (tmp_path / "train_X.bin").write_bytes(x.tobytes()[:-1])
    with pytest.raises(InputError, match=r"train_X\.bin: not a whole number of 27,648-byte records"):
        data.load(tmp_path)


def test_cifar10_batches_are_joined(tmp_path):
    x = noise(4, 32, 32, 3)
    (tmp_path / "data_batch_1.bin").write_bytes(cifar_bytes(x[:2], [1, 0]))
    (tmp_path / "data_batch_2.bin").write_bytes(cifar_bytes(x[2:3], [1]))
    (tmp_path / "test_batch.bin").write_bytes(cifar_bytes(x[3:], [0]))
    (tmp_path / "batches.meta.txt").write_text("zebra\nant\n\n")
    loaded = data.load(tmp_path)
    np.testing.assert_array_equal(np.concatenate([loaded.train.x, loaded.test.x]), x)
    assert (loaded.classes, loaded.train.y.tolist()) == (("zebra", "ant"), [1, 0, 1])
    (tmp_path / "batches.meta.txt").write_text("zebra\n")
    with pytest.raises(InputError, match="label 1 has no name"):
        data.load(tmp_path)


def test_stored_images_are_fitted_as_files_of_them_would_be(tmp_path):
    x = noise(2, 32, 32, 3)
    (tmp_path / "data_batch_1.bin").write_bytes(cifar_bytes(x, [0, 1]))
    Image.fromarray(x[1]).save(tmp_path / "1.png")
    for shape in [(20, 40, 3), (32, 32, 1), (9, 9, 1)]:
        np.testing.assert_array_equal(data.load(tmp_path, shape).train.x[1], data.read_image(tmp_path / "1.png", shape))


def test_grey_stays_one_channel_and_a_changed_file_is_fitted_again(tmp_path):
    write_idx(tmp_path, X, Y)
    assert data.load(tmp_path, (5, 6, 3)).train.x.shape == (4, 5, 6, 1)
    assert data.load(tmp_path, (8, 8, 3)).train.x.shape == (4, 8, 8, 1)
    write_idx(tmp_path, np.full((4, 3, 3), 9, np.uint8), Y)
    np.testing.assert_array_equal(data.load(tmp_path, (8, 8, 3)).train.x, 9)


def test_emnist_files_come_out_upright_except_for_a_run_that_learnt_them_as_stored(tmp_path):
    write_idx(tmp_path, X.swapaxes(1, 2), Y, "emnist-letters-train")
    np.testing.assert_array_equal(data.load(tmp_path).train.x[..., 0], X)
    np.testing.assert_array_equal(data.load(tmp_path, (30,)).train.x, X.reshape(4, 30))
    np.testing.assert_array_equal(data.load(tmp_path, format_1=True).train.x[..., 0], X.swapaxes(1, 2))


def test_saving_over_a_file_does_not_change_data_that_is_loaded(tmp_path):
    write_idx(tmp_path, X, Y)
    loaded = data.load(tmp_path)
    write_idx(tmp_path, ~X, Y)
    np.testing.assert_array_equal(loaded.train.x[..., 0], X)
