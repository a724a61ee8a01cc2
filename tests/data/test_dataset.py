from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minidnn as md
from data_scripts import stand_in
from minidnn import data
from minidnn.data.heldout import validation_rows
from minidnn.errors import InputError
from tests.data.samples import SHAPE, noise, write_tree


def labels(*sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=8), st.floats(0, 1), st.integers(0, 2**64 - 1))
def test_the_split_has_its_size_spares_every_class_and_favours_none(sizes, share, seed):
    y, sizes = labels(*sizes), np.array(sizes)
    count = int(share * (len(y) - len(sizes)))
    held = np.bincount(y[validation_rows(y, count, seed)], minlength=len(sizes))
    assert held.sum() == count and (held < sizes).all()
    # No class has given a larger share than another that could still give, beyond rounding each by half a sample.
    assert ((held - 0.5) / sizes).max() <= ((held + 0.5) / sizes)[held + 1 < sizes].min(initial=1)


@pytest.mark.parametrize(
    ("sizes", "wanted", "held"),
    [
        ((100, 300), None, [10, 30]),
        ((30_000, 45_000), None, [2000, 3000]),
        ((99, 1), None, [10, 0]),
        ((4, 4, 4), None, [0, 0, 0]),
        ((4, 4, 4), 0.25, [1, 1, 1]),
        ((100, 300), 8, [2, 6]),
        ((100, 300), 0, [0, 0]),
    ],
)
def test_sizes_of_the_split(sizes, wanted, held):
    y = labels(*sizes)
    assert np.bincount(y[validation_rows(y, wanted, 0)], minlength=len(sizes)).tolist() == held


def test_the_seed_alone_decides_the_split():
    first, again, other = (validation_rows(labels(50, 50), None, seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("wanted", [-1, 1.5, float("nan"), float("inf"), True, 9, 0.95])
def test_an_impossible_split_is_refused(wanted):
    with pytest.raises(InputError, match="validation"):
        validation_rows(labels(5, 5), wanted, 0)


def test_rows_index_like_the_array_they_stand_for():
    base, chosen = noise(9, 2, 3), np.array([1, 4, 5, 8])
    rows, array = data.Rows(base, chosen), base[chosen]
    assert (len(rows), rows.shape, rows.dtype, rows.ndim, rows.nbytes) == (4, array.shape, array.dtype, 3, array.nbytes)
    for index in (2, -1, slice(1, None, 2), np.array([3, 0, 3])):
        np.testing.assert_array_equal(rows[index], array[index])
    for index in np.s_[(1, 0), (1, ...), (..., 0), (None,), (slice(1, 3), None, 0), ([3, 0], [0, 1]), array > 9]:
        np.testing.assert_array_equal(rows[index], array[index], strict=True)
    for change in (lambda x: x / 255, lambda x: 1 - x, lambda x: x.astype("f4"), lambda x: x.reshape(4, -1)):
        np.testing.assert_array_equal(change(rows), change(array), strict=True)
    with pytest.raises(ValueError, match="read-only"):
        rows += 1
    np.testing.assert_array_equal(np.asarray(rows, float), array)


def test_the_stand_in_is_balanced_repeatable_and_has_no_image_twice():
    made = stand_in.generate(12, 6)
    assert (made.train.x.shape, made.train.x.dtype, len(made.classes)) == ((12, 96, 96, 3), np.uint8, 6)
    assert np.bincount(made.train.y).tolist() == [2] * 6
    assert len({image.tobytes() for split in (made.train, made.validation) for image in split.x}) == 18
    assert made.fingerprint == stand_in.generate(12, 6).fingerprint != stand_in.generate(12, 6, seed=1).fingerprint


def test_mapped_rows_train_to_the_same_bits_as_an_array(tmp_path):
    train = data.load(write_tree(tmp_path, *(f"{i % 2}/{i}.png" for i in range(20))), SHAPE).train
    assert isinstance(train.x, data.Rows)
    results = []
    for x in (train.x, np.asarray(train.x)):
        net = md.Network([md.Dense(2)], input_shape=SHAPE, init=md.He(), device="cpu")
        net.fit(x, train.y, epochs=2, batch_size=4, progress=False)
        results.append(net.predict(x))
    np.testing.assert_array_equal(*results)


def test_the_example_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
    names = {}
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["images"].shape == (64, 28, 28, 1)
