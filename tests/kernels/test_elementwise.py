"""The table of polynomials that stands for a user's activation."""

import numpy as np

import minidnn as md

# Six pieces that meet smoothly, and are not 0 at 0: a cubic spline of a bump, on a rising line.
SPLINE = np.array([[0, 0, 0, 0], [0, 0, 0, 1], [1, 3, 3, -3], [4, 0, -6, 3], [1, -3, 3, -1], [0, 0, 0, 0]]) / 6
BUMP = md.Elementwise(
    [(k - 3, k - 3, c0 + (k - 3) / 2, c1 + 0.5, c2, c3, 0) for k, (c0, c1, c2, c3) in enumerate(SPLINE)]
)


def expected(layer, x):
    """The values and the slopes."""
    rows = np.array(layer.pieces)
    _, origin, *coefficients = np.moveaxis(rows[np.searchsorted(rows[1:, 0], x)], -1, 0)
    powers = list(enumerate(coefficients))
    return sum(c * (x - origin) ** n for n, c in powers), sum(n * c * (x - origin) ** (n - 1) for n, c in powers[1:])


def elementwise_layer(net, layer, x, name):
    return expected(layer, x)[0], lambda dy: dy * expected(layer, net.rounded(x))[1]


LAYERS = {md.Elementwise: elementwise_layer}
NETWORKS = {
    "elementwise": ([md.Conv(5, 3), BUMP, md.AvgPool(2), md.Dense(7), BUMP, md.Dense(4)], (8, 7, 2), "cross_entropy")
}


def test_every_piece_is_found(target):
    (layer,), _ = md.Elementwise.examples()[0]
    x = np.append(np.arange(-75, 75) / 16, [np.nan] * 2).reshape(2, 2, 2, 19)  # Exact in bf16, and on every edge.
    result = md.ops.run_layers([layer], x, np.ones_like(x), device=target.device)
    rounding = 2**-8 if target.device.activation_type == "bf16" else 0
    for actual, wanted in zip((result["y"], result["dx"]), expected(layer, x), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=rounding, atol=1e-6)
