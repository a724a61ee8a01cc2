"""Learnt positions and the class token."""

import numpy as np
import pytest

import minidnn as md
from tests import reference
from tests.kernels.harness import (
    assert_is_gradient,
    cases,
    check,
    draw,
    epilogue,
    epilogues,
    grad_epilogue,
    grad_epilogues,
    normal,
    op,
)
from tests.kernels.test_conv import convolve
from tests.reference import f64


def expected_forward(x, positions, token=None, **epilogue):
    (x,) = f64(x)
    tokens = x.reshape(len(x), 1, -1, x.shape[3])
    if token is not None:
        tokens = np.concatenate([np.broadcast_to(token, (len(x), 1, 1, len(token))), tokens], axis=2)
    return reference.epilogue(tokens + positions, **epilogue)


def expected_backward(dy, x_shape, class_token, **epilogue):
    (dy,) = f64(dy)
    dx = reference.grad_epilogue(dy[:, :, int(class_token) :].reshape(x_shape), **epilogue)
    return {"dx": dx, "dpositions": dy.sum(0, keepdims=True), "dtoken": dy[:, 0, 0].sum(0)}


def run_forward(launch, x, positions, token=None, *, activation, addend=None):
    shape = (len(x), *positions.shape[1:])
    return launch.run(
        "PositionForward",
        x=launch.put(x),
        token=launch.given("token", token, shape[3:], "f32"),
        positions=launch.put(positions, "f32"),
        epilogue=launch.epilogue(activation, addend, shape),
        y=launch.result("y", shape),
    )


def run_backward(launch, dy, x_shape, class_token, *, activation, at=None, addend=None):
    return launch.run(
        "PositionBackward",
        dy=launch.put(dy),
        class_token=class_token,
        epilogue=launch.grad_epilogue(activation, at, addend, x_shape),
        dx=launch.optional("dx", x_shape),
        dpositions=launch.optional("dpositions", (1, *dy.shape[1:]), "f32"),
        dtoken=launch.optional("dtoken", dy.shape[3:], "f32"),
    )


def _tokens(x, class_token):
    return x[0], 1, x[1] * x[2] + class_token, x[3]


@op(expected_forward, run=run_forward)
def position_forward(rng, x, class_token=True, **rest):
    y = _tokens(x, class_token)
    arguments = {"x": normal(rng, *x), "positions": normal(rng, 1, *y[1:])} | epilogue(rng, y, **rest)
    return arguments | ({"token": normal(rng, x[3])} if class_token else {})


@op(expected_backward, run=run_backward)
def position_backward(rng, x, class_token=True, outputs=None, **rest):
    outputs = outputs or ("dx", "dpositions", *(["dtoken"] if class_token else []))
    arguments = {"dy": normal(rng, *_tokens(x, class_token)), "x_shape": x, "class_token": class_token}
    return arguments | {"outputs": outputs} | grad_epilogue(rng, x, **rest)


SMALL = {"x": (3, 2, 3, 19)}
SHAPES = {
    "one-token": {"x": (1, 1, 1, 1)},
    "grid": {"x": (5, 7, 6, 37)},
    "row": {"x": (9, 1, 50, 48)},
    "no-class-token": SMALL | {"class_token": False},
}
CASES = (
    cases(position_forward, SHAPES | epilogues(**SMALL))
    + cases(position_backward, SHAPES | grad_epilogues(**SMALL))
    + cases(position_backward, {f"only-{name}": SMALL | {"outputs": (name,)} for name in ("dx", "dpositions")})
)


def patch_embedding_layer(net, layer, x, name):
    grid, backward = convolve(net, x, name, (layer.size, layer.size), stride=layer.size)
    return grid.reshape(len(x), 1, -1, layer.channels), lambda dy: backward(dy.reshape(grid.shape))


def position_embedding_layer(net, layer, x, name):
    def backward(dy):
        result = expected_backward(dy, x.shape, layer.class_token)
        net.gradients[f"{name}.positions"] = result["dpositions"][0, 0]
        if layer.class_token:
            net.gradients[f"{name}.token"] = result["dtoken"]
        return result["dx"]

    return expected_forward(x, net.values[f"{name}.positions"], net.values.get(f"{name}.token"))["y"], backward


def class_token_layer(net, layer, x, name):
    return x[:, :1, :1], lambda dy: np.pad(dy, [(0, 0), (0, x.shape[1] - 1), (0, x.shape[2] - 1), (0, 0)])


LAYERS = {
    md.PatchEmbedding: patch_embedding_layer,
    md.PositionEmbedding: position_embedding_layer,
    md.ClassToken: class_token_layer,
}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_position(target, case):
    assert check(case, target)


def test_the_references_gradients():
    x, dy, positions, token = draw((3, 2, 2, 4), (3, 1, 5, 4), (1, 1, 5, 4), 4)

    def loss(x=x, positions=positions, token=token):
        return (expected_forward(x, positions, token)["y"] * dy).sum()

    gradients = expected_backward(dy, x.shape, True)
    assert_is_gradient(gradients["dx"], loss, x)
    assert_is_gradient(gradients["dpositions"], lambda positions: loss(positions=positions), positions)
    assert_is_gradient(gradients["dtoken"], lambda token: loss(token=token), token)
