"""minidnn.ops as a user calls it. tests/kernels checks what the kernels compute."""

import numpy as np
import pytest
from hypothesis import given, strategies

from minidnn import ops
from minidnn.errors import InputError, OutOfMemoryError
from minidnn.util import tensors
from tests.kernels import test_conv
from tests.kernels.harness import assert_close

X, W, DY, V = np.ones((2, 5, 5, 3)), np.ones((3, 3, 3, 4)), np.ones((2, 3, 3, 4)), np.ones(3)


def test_any_array_of_numbers_gives_the_same_result():
    rng = np.random.default_rng(0)
    x, w = rng.integers(9, size=X.shape), rng.integers(9, size=W.shape)
    expected = ops.conv_forward(np.float32(x), np.float32(w))["y"]
    assert expected.dtype == np.float32
    assert_close("y", expected, test_conv.expected_forward(x, w)["y"])
    for form in (np.asfortranarray, np.ndarray.tolist, np.uint8, lambda a: a.astype(">f8")):
        assert np.array_equal(ops.conv_forward(form(x), form(w))["y"], expected)


def test_outputs_are_those_asked_for():
    assert set(ops.conv_forward(X, W)) == {"y"}
    assert set(ops.conv_backward(X, W, DY)) == {"dx", "dw", "dbias"}
    assert set(ops.conv_backward(X, W, DY, outputs=["dw"])) == {"dw"}
    assert set(ops.pool_forward(X, 2, outputs=["argmax"])) == {"y", "argmax"}
    assert set(ops.softmax_loss([[1, 2]])) == {"probabilities"}


def test_gather_by_default_copies_the_source():
    source = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    assert np.array_equal(ops.gather(source)["y"], source)


def test_an_update_leaves_its_arguments_alone():
    parameters = np.ones(5, np.float32)
    assert (ops.update(parameters, parameters, parameters, learning_rate=0.25)["parameters"] == 0.75).all()
    assert (parameters == 1).all()


@pytest.mark.parametrize(
    ("message", "attempt"),
    [
        (r"x must have the shape \[n, h, w, channels\], not \[5, 5, 3\]", lambda: ops.conv_forward(X[0], W)),
        (r"w must have the shape \[h, w, 2, filters\]", lambda: ops.conv_forward(X[..., :2], W)),
        (r"bias must have the shape \[4\]", lambda: ops.conv_forward(X, W, V)),
        (r"dy must have the shape \[2, 5, 5, 4\]", lambda: ops.conv_backward(X, W, DY, padding=1)),
        ("x is empty", lambda: ops.conv_forward(X[:0], W)),
        ("x must hold real numbers", lambda: ops.conv_forward(None, W)),
        ("x is not an array", lambda: ops.sum_of_squares([1, [2]])),
        ("2x2, smaller than the 3x3 window", lambda: ops.conv_forward(X[:, :2, :2], W)),
        ("stride must be a whole number from 1", lambda: ops.conv_forward(X, W, stride=0)),
        ("padding must be one number or", lambda: ops.conv_forward(X, W, padding=(1, 1))),
        ("padding must be a whole number from 0", lambda: ops.conv_forward(X, W, padding=-1)),
        ("unknown activation 'swish'; use one of", lambda: ops.conv_forward(X, W, activation="swish")),
        ("needs `at`, the activation's output", lambda: ops.conv_backward(X, W, DY, activation="relu")),
        ("needs `at`, the activation's input", lambda: ops.pointwise_backward(X, activation="gelu")),
        ("outputs must be a list of names among", lambda: ops.conv_forward(X, W, outputs=["dx"])),
        ("precision must be", lambda: ops.conv_forward(X, W, precision="fp16")),
        ("unknown device", lambda: ops.conv_forward(X, W, device="tpu")),
        ("cannot take a pool", lambda: ops.conv_forward(X[:, :3], W, pool=True)),
        ("every window to overlap the input", lambda: ops.pool_forward(X, 2, padding=2)),
        ("drop must be at least 0 and under 1", lambda: ops.pointwise_forward(X, drop=1)),
        ("labels must hold whole numbers from 0 to 1", lambda: ops.softmax_loss([[1, 2]], [2])),
        ("1 rows but 2 labels", lambda: ops.softmax_loss([[1, 2]], [0, 1])),
        ("order must hold whole numbers from 0 to 1", lambda: ops.gather(X, [-1])),
        ("only one can be repeated", lambda: ops.gather(X, channels=4)),
        ("Augment has no field 'rotate'", lambda: ops.gather(X, augment={"rotate": 3})),
        ("only 3 parameters", lambda: ops.update(V, V, V, learning_rate=1, decayed=4)),
    ],
)
def test_errors_name_their_cause(message, attempt):
    with pytest.raises(InputError, match=message):
        attempt()


def test_an_output_too_large_for_memory_is_refused():
    with pytest.raises(OutOfMemoryError, match="no room"):
        ops.conv_forward(X, W, padding=2**29)


@given(strategies.floats(-(2.0**127), 2.0**127, width=32))
def test_bf16_rounds_to_the_nearest_and_ties_to_even(value):
    (bits,) = tensors.to_bf16([value]).tolist()
    toward_zero = int(np.float32(value).view(np.uint32)) >> 16
    neighbours = tensors.from_bf16(np.uint16([toward_zero, toward_zero + 1])).tolist()
    ranked = [(abs(near - value), own % 2, own) for own, near in enumerate(neighbours, toward_zero)]
    assert bits == min(ranked)[2]


def test_bf16_ties_and_values_that_are_not_finite():
    values = [1 + 2**-8, 1 + 3 * 2**-8, np.inf, -np.inf, *np.uint32([0x7F800001, 0xFFFFFFFF]).view(np.float32)]
    with np.errstate(invalid="ignore"):
        rounded = tensors.from_bf16(tensors.to_bf16(values))
    np.testing.assert_array_equal(rounded, [1, 1 + 2**-6, np.inf, -np.inf, np.nan, np.nan])
