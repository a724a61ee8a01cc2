"""Orthogonal weights, and what the report says of very deep networks before any training."""

import numpy as np
import pytest

import minidnn as md

ACTIVATIONS = [md.Arctan(), md.Tanh(), md.ReLU(), md.GELU(), md.Sigmoid(), md.LeakyReLU(0.2)]


def plain(depth, activation, init, width=32):
    return md.Network([*[md.Dense(width), activation] * depth, md.Dense(10)], (28, 28, 1), init=init, threads=1)


@pytest.fixture(scope="module")
def digits():
    train = md.data.load("mnist", validation=0).train
    return train.x[:4000], train.y[:4000]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_every_direction_survives_two_hundred_layers(activation):
    """The whole network's Jacobian, in NumPy."""
    net = md.Network([*[md.Dense(16), activation] * 200, md.Dense(8)], 16, init=md.Orthogonal(), threads=1)
    weights = [array.astype(float) for name, array in net.parameters().items() if name.endswith("weight")]
    signal, jacobian = np.random.default_rng(0).normal(size=16) @ weights[0], weights[0]
    for weight in weights[1:]:
        values, slopes = activation.function(signal)
        signal, jacobian = values @ weight, jacobian * slopes @ weight
    singular = np.linalg.svd(jacobian, compute_uv=False)
    assert 0.02 < singular[-2] <= singular[0] < 20  # A bounded activation forgets one thing: the signal's length.
    assert 0.1 < np.square(signal).mean() < 10


def test_convolutions_start_with_their_centre_tap():
    layers = [md.Conv(8, 3), md.Tanh(), md.Conv(8, 3, padding=1), md.Tanh(), md.Conv(8, 2, 2), md.Tanh(), md.Dense(3)]
    weights = md.Network(layers, (8, 8, 3), init=md.Orthogonal()).parameters()
    taps = weights["conv2.weight"].copy()
    centre, taps[1, 1] = taps[1, 1].copy(), 0
    assert not taps.any()
    for matrix in (centre, weights["conv1.weight"].reshape(-1, 8), weights["conv3.weight"].reshape(-1, 8)):
        products = matrix.T @ matrix
        np.testing.assert_allclose(products / products[0, 0], np.eye(8), atol=1e-5)


@pytest.mark.parametrize("activation", [md.Arctan(), md.ReLU()], ids=str)
def test_two_hundred_layers_learn(activation, digits):
    net, (x, y) = plain(200, activation, md.Orthogonal()), digits
    options = {"optimizer": md.AdamW(0.003, weight_decay=0), "inner_rate": 0.03, "schedule": md.Cosine()}
    net.fit(x[500:], y[500:], epochs=2, batch_size=32, progress=False, **options)
    assert net.evaluate(x[:500], y[:500]).accuracy > 0.8


def test_the_report_tells_them_apart(digits):
    x, y = (array[:64] for array in digits)
    nets = [
        plain(150, md.Arctan(), md.Orthogonal()),
        plain(150, md.Arctan(), md.Calibrated()),
        plain(150, md.ReLU(), md.He(), 64),
    ]
    kept, scrambled, alike = (md.gradient_flow(net, x, y) for net in nets)
    assert kept.layers[-2].geometry > 0.8 and "input" not in kept.verdict
    assert "neither vanish nor explode" in scrambled.verdict and "inputs are scrambled" in scrambled.verdict
    assert "different inputs look alike" in alike.verdict

    nets[0].adapt(x)
    first, last = (nets[0].output(x, layer).astype(float) for layer in (1, -2))

    def cosines(rows):
        units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        return (units @ units.T)[np.triu_indices(len(rows), 1)]

    wanted = cosines(last).mean(), np.corrcoef(*(cosines(rows - rows.mean(axis=0)) for rows in (first, last)))[0, 1]
    assert kept.layers[-2][-2:] == pytest.approx(wanted, abs=0.02)


def test_the_scale_of_a_normalised_layer_is_no_explosion(digits):
    x, y = (array[:64] for array in digits)
    net = md.Network([*[md.Dense(32), md.BatchNorm(), md.ReLU()] * 3, md.Dense(10)], (28, 28, 1), init=md.He())
    net.set_parameters({"dense1.weight": net.parameters()["dense1.weight"] / 50})
    flow = md.gradient_flow(net, x, y)
    assert flow.layers[0].norm > 20 * flow.layers[2].norm and "neither vanish nor explode" in flow.verdict
    assert [label.get_text() for label in flow.plot().axes[-1].get_xticklabels()] == [f"dense{i}" for i in (1, 2, 3, 4)]


def test_inner_layers_can_learn_at_a_lower_rate(digits):
    x, y = (array[:16] for array in digits)
    slow, usual = (plain(3, md.Tanh(), md.He()) for _ in range(2))
    before = slow.parameters()
    slow.fit(x, y, inner_rate=0.25, optimizer=md.SGD(1), progress=False)
    usual.fit(x, y, optimizer=md.SGD(1), progress=False)
    for name, array in usual.parameters().items():
        factor = 0.25 if name.startswith(("dense2", "dense3")) else 1
        np.testing.assert_allclose(slow.parameters()[name] - before[name], factor * (array - before[name]), atol=1e-6)
