"""A factor for each channel: ChannelScale's, and the gate of SqueezeExcite."""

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
from tests.reference import f64


def expected_forward(x, scale=None, gate=None, **epilogue):
    """Takes either a `scale` [c] or a `gate` [n, 1, 1, c]."""
    (x,) = f64(x)
    return reference.epilogue(x * (scale if gate is None else gate), **epilogue)


def expected_backward(x, dy, scale=None, gate=None, gate_activation="identity", gate_at=None, **epilogue):
    x, dy = f64(x, dy)
    dscale = (dy * x).sum((0, 1, 2)) if gate is None else (dy * x).sum((1, 2), keepdims=True)
    return {
        "dx": reference.grad_epilogue(dy * (scale if gate is None else gate), **epilogue),
        "dscale": reference.grad_epilogue(dscale, gate_activation, gate_at),
    }


def run_forward(launch, x, scale=None, gate=None, activation="identity", addend=None):
    return launch.run(
        "ScaleForward",
        x=launch.put(x),
        scale=launch.put(scale, "f32") if gate is None else launch.put(gate),
        epilogue=launch.epilogue(activation, addend, x.shape),
        y=launch.result("y", x.shape),
    )


def run_backward(launch, x, dy, scale=None, gate=None, gate_activation="identity", gate_at=None, **epilogue):
    factors, dtype = (scale, "f32") if gate is None else (gate, None)
    return launch.run(
        "ScaleBackward",
        x=launch.put(x),
        scale=launch.put(factors, dtype),
        dy=launch.put(dy),
        epilogue=launch.grad_epilogue(epilogue["activation"], epilogue.get("at"), epilogue.get("addend"), x.shape),
        scale_epilogue=launch.grad_epilogue(gate_activation, gate_at, None, factors.shape),
        dx=launch.optional("dx", x.shape),
        dscale=launch.optional("dscale", factors.shape, dtype),
    )


def _rounded(arguments):
    return "x", "dy", "gate", "gate_at", "addend", "at"


def _factors(rng, x, gated):
    return {"gate": normal(rng, x[0], 1, 1, x[3])} if gated else {"scale": normal(rng, x[3])}


@op(expected_forward, run=run_forward, rounded=_rounded)
def scale_forward(rng, x, gated=False, **rest):
    return {"x": normal(rng, *x)} | _factors(rng, x, gated) | epilogue(rng, x, **rest)


@op(expected_backward, run=run_backward, rounded=_rounded)
def scale_backward(rng, x, gated=False, gate_activation=None, outputs=("dx", "dscale"), **rest):
    arguments = {"x": normal(rng, *x), "dy": normal(rng, *x), "outputs": outputs} | _factors(rng, x, gated)
    if gate_activation:
        own = grad_epilogue(rng, arguments["gate"].shape, gate_activation)
        arguments |= {"gate_activation": gate_activation, "gate_at": own["at"]}
    return arguments | grad_epilogue(rng, x, **rest)


def _both(shapes):
    table = {name: {"x": x} for name, x in shapes.items()}
    table |= {f"{name}-gate": {"x": x, "gated": True} for name, x in shapes.items()}
    return cases(scale_forward, table) + cases(scale_backward, table)


SMALL = {"x": (3, 2, 5, 19), "gated": True}
CASES = (
    _both({"one-sample": (1, 3, 3, 1), "ragged": (3, 7, 5, 37), "dense": (9, 1, 1, 300), "many": (2, 70, 67, 8)})
    + cases(scale_forward, epilogues(**SMALL))
    + cases(scale_backward, grad_epilogues(**SMALL))
    + cases(scale_backward, {f"only-{name}": SMALL | {"outputs": (name,)} for name in ("dx", "dscale")})
    + cases(scale_backward, {f"gate-of-{name}": SMALL | {"gate_activation": name} for name in ("sigmoid", "gelu")})
)
MID_CASES = _both({"mid": (9, 35, 34, 72)})


def channel_scale_layer(net, layer, x, name):
    scale = net.values[f"{name}.weight"]

    def backward(dy):
        result = expected_backward(x, dy, scale)
        net.gradients[f"{name}.weight"] = result["dscale"]
        return result["dx"]

    return expected_forward(x, scale)["y"], backward


def squeeze_excite_layer(net, layer, x, name):
    inner = [md.GlobalAvgPool(), md.Dense(layer.units), layer.activation, md.Dense(x.shape[3]), layer.gate]
    gate, through_gate = net.chain(inner, x, f"{name}.")

    def backward(dy):
        result = expected_backward(x, dy, gate=gate)
        return result["dx"] + through_gate(result["dscale"])

    return expected_forward(x, gate=gate)["y"], backward


LAYERS = {md.ChannelScale: channel_scale_layer, md.SqueezeExcite: squeeze_excite_layer}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_scale(target, case):
    assert check(case, target)


@pytest.mark.parametrize("case", MID_CASES, ids=str)
def test_mid_sized(hardware, case):
    assert check(case, hardware)


@pytest.mark.parametrize(("name", "shape"), [("scale", 5), ("gate", (3, 1, 1, 5))])
def test_the_references_gradients(name, shape):
    x, dy, factors = draw((3, 2, 4, 5), (3, 2, 4, 5), shape)

    def loss(x=x, factors=factors):
        return (expected_forward(x, **{name: factors})["y"] * dy).sum()

    gradients = expected_backward(x, dy, **{name: factors})
    assert_is_gradient(gradients["dx"], loss, x)
    assert_is_gradient(gradients["dscale"], lambda factors: loss(factors=factors), factors)
