"""Small networks and data that the tests share."""

import numpy as np

import minidnn as md
from tests.kernels import cases


def block(filters, stride=1):
    first = [md.Conv(filters, 3, stride, "same", bias=False), md.BatchNorm(), md.ReLU()]
    return md.Residual([*first, md.Conv(filters, 3, padding="same"), md.BatchNorm()])


PAPER = [
    *[md.Conv(6, 3), md.Arctan(), md.Conv(9, 3), md.Arctan(), md.MaxPool(2)],
    *[md.Dense(12), md.Arctan(), md.Dropout(0.3), md.Dense(4)],
]
RESNET = [
    *[md.Conv(5, 3, padding=1), md.BatchNorm(), md.ReLU(), md.MaxPool(2)],
    *[block(5), md.ReLU(), block(10, 2), md.ReLU(), md.GlobalAvgPool(), md.Dense(4)],
]
SMOOTH = [
    *[md.Conv(5, 2), md.GELU(), md.AvgPool(3, 2, padding=1), md.BatchNorm()],
    md.Residual([md.SiLU(), md.Conv(5, 3, padding="same"), md.Dropout(0.2)]),
    md.Residual([md.Conv(7, 2, 2, "same"), md.BatchNorm(), md.Tanh()]),
    *[md.GELU(), md.Dense(4), md.Arctan(1.2)],
]
ODD = [
    *[md.BatchNorm(), md.MaxPool(3, 1, "same"), md.Conv(6, 4, 2, 2), md.SiLU(), md.MaxPool(2), md.Dropout(0.1)],
    *[md.Residual([md.Dropout(0.5)]), md.Conv(4, 1), md.Tanh(), md.GlobalMaxPool()],
]
MLP = [
    *[md.Dense(9), md.Tanh(), md.Residual([md.Dense(9), md.BatchNorm(), md.GELU()])],
    *[md.Residual([md.Dense(5), md.SiLU()]), md.Dense(2)],
]

# name: (layers, input shape, loss)
NETWORKS = {
    "paper": (PAPER, (10, 9, 3), "cross_entropy"),
    "resnet": (RESNET, (10, 9, 3), "cross_entropy"),
    "smooth": (SMOOTH, (8, 7, 2), "cross_entropy"),
    "odd": (ODD, (9, 8, 1), "cross_entropy"),
    "mlp": (MLP, (3,), "mse"),
    **cases.NETWORKS,
}


def build(name="paper", **options):
    layers, shape, loss = NETWORKS[name]
    return md.Network(layers, shape, **{"loss": loss, "device": "cpu", "precision": "fp32", "threads": 1, **options})


def shaken(net):
    """Moves biases, scales and statistics off their tidy first values, which would hide mistakes."""
    generator = np.random.default_rng(1)
    vectors = {name: array for name, array in (net.parameters() | net.statistics()).items() if array.ndim == 1}
    net.set_parameters({name: array + generator.uniform(-0.3, 0.3, array.shape) for name, array in vectors.items()})
    return net


def data(net, count, seed=0):
    """Bytes for images, and floats for vectors."""
    generator = np.random.default_rng(seed)
    shape = (count, *net.input_shape)
    x = generator.integers(0, 256, shape, np.uint8) if len(shape) == 4 else generator.normal(2, 3, shape).astype("f4")
    if net.loss == "mse":
        return x, generator.normal(size=(count, net.outputs)).astype(np.float32)
    return x, generator.integers(0, net.outputs, count)


def state(net):
    return net.parameters() | net.statistics()


def assert_same_bits(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def assert_close(actual, expected, tolerance=1e-4):
    """Element by element, within that share of the largest expected value in any of the arrays."""
    if not isinstance(expected, dict):
        actual, expected = {"": actual}, {"": expected}
    largest = max(np.abs(array).max() for array in expected.values())
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance * largest, err_msg=name)
