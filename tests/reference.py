"""What the ops' references share, in NumPy float64. Each op's own is in its file, tests/kernels/test_NAME.py."""

import math

import numpy as np

from minidnn import _native

_erf = np.vectorize(math.erf, otypes=[float])


def _normal_cdf(x):
    return (1 + _erf(x / math.sqrt(2))) / 2


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def _hard_sigmoid(x):
    return np.clip(x / 6 + 0.5, 0, 1)


# name: (f, f'), both of the input and the parameter.
ACTIVATIONS = {
    "identity": (lambda x, _: x, lambda x, _: np.ones_like(x)),
    "arctan": (lambda x, gamma: np.arctan(x) / gamma, lambda x, gamma: 1 / (1 + x * x) / gamma),
    "relu": (lambda x, _: np.maximum(x, 0), lambda x, _: (x > 0) * 1.0),
    "tanh": (lambda x, _: np.tanh(x), lambda x, _: 1 - np.tanh(x) ** 2),
    "gelu": (
        lambda x, _: x * _normal_cdf(x),
        lambda x, _: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    ),
    "silu": (lambda x, _: x * _sigmoid(x), lambda x, _: _sigmoid(x) * (1 + x * _sigmoid(-x))),
    "sigmoid": (lambda x, _: _sigmoid(x), lambda x, _: _sigmoid(x) * _sigmoid(-x)),
    "hard_sigmoid": (lambda x, _: _hard_sigmoid(x), lambda x, _: (np.abs(x) < 3) / 6),
    "hard_swish": (lambda x, _: x * _hard_sigmoid(x), lambda x, _: _hard_sigmoid(x) + x * (np.abs(x) <= 3) / 6),
    "leaky_relu": (lambda x, slope: np.where(x > 0, x, slope * x), lambda x, slope: np.where(x > 0, 1, slope)),
}

# Where a slope jumps.
KINKS = {"relu": [0], "leaky_relu": [0], "hard_sigmoid": [-3, 3], "hard_swish": [-3, 3]}

# The way from an output back to an input that gives it, for the activations whose `at` is their output.
INVERSES = {
    "arctan": lambda y, gamma: np.tan(y * gamma),
    "relu": lambda y, _: y,
    "tanh": lambda y, _: np.arctanh(np.clip(y, -1 + 1e-15, 1 - 1e-15)),
    "sigmoid": lambda y, _: 2 * np.arctanh(np.clip(2 * y - 1, -1 + 1e-15, 1 - 1e-15)),
    "hard_sigmoid": lambda y, _: 6 * y - 3,
    "leaky_relu": lambda y, slope: np.where(y > 0, y, y / slope),
}


def _named(activation):
    return (activation, 1.0) if isinstance(activation, str) else activation


def f64(*arrays):
    return [np.asarray(array, np.float64) for array in arrays]


def activate(x, activation):
    name, parameter = _named(activation)
    return ACTIVATIONS[name][0](np.asarray(x, np.float64), parameter)


def _slope_is_from_output(name):
    return _native.activations()[name][1]


def slope_argument(x, activation):
    """What a backward op takes as `at`, for an activation whose input was x."""
    return activate(x, activation) if _slope_is_from_output(_named(activation)[0]) else x


def epilogue(v, activation="identity", addend=None):
    pre = v if addend is None else v + addend
    return {"y": activate(pre, activation), "pre": pre}


def grad_epilogue(v, activation="identity", at=None, addend=None):
    name, parameter = _named(activation)
    if addend is not None:
        v = v + addend
    if name == "identity":
        return v
    (at,) = f64(at)
    return v * ACTIVATIONS[name][1](INVERSES[name](at, parameter) if _slope_is_from_output(name) else at, parameter)


def philox(key, *counter):
    """The four words of Philox4x32-10, for counters that broadcast against each other."""
    low, half = np.uint64(0xFFFFFFFF), np.uint64(32)
    a, b, c, d = (np.asarray(word).astype(np.uint64) & low for word in np.broadcast_arrays(*counter))
    for i in range(10):
        first_key = np.uint64((key + i * 0x9E3779B9) % 2**32)
        second_key = np.uint64(((key >> 32) + i * 0xBB67AE85) % 2**32)
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (right >> half) ^ b ^ first_key, right & low, (left >> half) ^ d ^ second_key, left & low
    return np.stack([a, b, c, d]).astype(np.int64)


def mixed(rows, alpha, stream):
    """A batch, or its targets, after mixup."""
    if not alpha:
        return rows
    key, step, first = stream
    places = np.arange(len(rows))
    partners = np.minimum(places ^ 1, places[-1])
    shares = ((philox(key, 0, 0, first + places, step)[3] >> 8) / 2**24) ** (1 / alpha) / 2
    return rows + (rows[partners] - rows) * shares.reshape(-1, *[1] * (rows.ndim - 1))


class Windows:
    """Walks over the cells of a window. Each comes with the slice of the padded input that the outputs see there."""

    def __init__(self, x_shape, size, stride, padding):
        top, bottom, left, right = (padding,) * 4 if isinstance(padding, int) else padding
        self.size = (size, size) if isinstance(size, int) else size
        self.stride = stride or self.size[0]
        self.edges = [(0, 0), (top, bottom), (left, right), (0, 0)]
        self.inside = np.s_[:, top : top + x_shape[1], left : left + x_shape[2]]
        self.rows = (x_shape[1] + top + bottom - self.size[0]) // self.stride + 1
        self.columns = (x_shape[2] + left + right - self.size[1]) // self.stride + 1

    def pad(self, x):
        return np.pad(x, self.edges)

    def __iter__(self):
        step = self.stride
        for i, j in np.ndindex(*self.size):
            yield (i, j), np.s_[:, i : i + self.rows * step : step, j : j + self.columns * step : step]

    def stacked(self, x):
        padded = self.pad(x)
        return np.stack([padded[seen] for _, seen in self])


def padding_of(layer, x):
    """A windowed layer's padding, with "same" worked out for this input."""
    if layer.padding != "same":
        return layer.padding
    edges = []
    for extent in x.shape[1:3]:
        total = max(layer.size - (extent % layer.stride or layer.stride), 0)
        edges += [total // 2, total - total // 2]
    return tuple(edges)
