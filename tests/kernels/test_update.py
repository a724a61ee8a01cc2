"""SGD, AdamW, and the gradient's norm. The rate is large, so that the step is not lost in the weight's tolerance."""

import numpy as np
import pytest

from tests.kernels.harness import call, cases, check, normal, op
from tests.reference import f64


def expected_update(
    parameters,
    gradient,
    velocity,
    *,
    learning_rate,
    rate_factor=1,
    momentum=0,
    nesterov=False,
    second_moment=None,
    beta2=0.999,
    epsilon=1e-8,
    corrections=(1, 1),
    decay=0,
    decayed=None,
    clip=None,
    average=None,
    average_rate=0,
):
    learning_rate *= rate_factor
    w, g, velocity = f64(parameters, gradient, velocity)
    decay = decay * (np.arange(len(w)) < (len(w) if decayed is None else decayed))
    if clip is not None:
        g = g * np.minimum(clip[1] / (np.sqrt(clip[0]) + 1e-6), 1)
    results = {}
    if second_moment is None:
        g = g + decay * w
        velocity = momentum * velocity + g
        w = w - learning_rate * (g + momentum * velocity if nesterov else velocity)
    else:
        velocity = momentum * velocity + (1 - momentum) * g
        results["second_moment"] = beta2 * f64(second_moment)[0] + (1 - beta2) * g * g
        direction = velocity * corrections[0] / (np.sqrt(results["second_moment"] * corrections[1]) + epsilon)
        w = w * (1 - learning_rate * decay) - learning_rate * direction
    if average is not None:
        results["average"] = (1 - average_rate) * f64(average)[0] + average_rate * w
    return results | {"parameters": w, "velocity": velocity, "mirror": w}


def expected_sum_of_squares(x):
    return {"sum": np.square(x, dtype=np.float64).sum(keepdims=True)}


def _has_use_for_the_mirror(device, arguments):
    return "mirror" not in arguments.get("outputs", ()) or device.activation_type == "bf16"


@op(expected_update, applies=_has_use_for_the_mirror)
def update(rng, length=200, adamw=False, max_norm=None, average_rate=0, **rest):
    arguments = {name: normal(rng, length) for name in ("parameters", "gradient", "velocity")}
    if adamw:
        arguments |= {"second_moment": normal(rng, length) ** 2, "beta2": 0.95, "corrections": (1.7, 3.1)}
    if max_norm:
        arguments["clip"] = (float(np.square(arguments["gradient"]).sum()), max_norm)
    if average_rate:
        arguments |= {"average": normal(rng, length), "average_rate": average_rate}
    return arguments | {"learning_rate": 0.5, "momentum": 0.9} | rest


@op(expected_sum_of_squares, rounded=lambda arguments: ())
def sum_of_squares(rng, length):
    return {"x": normal(rng, length)}


RULES = {
    "plain": {},
    "no-momentum": {"momentum": 0},
    "one-value": {"length": 1, "decay": 0.3},
    "rate-factor": {"rate_factor": 0.1, "decay": 0.3},
    "decay": {"decay": 0.3},
    "partial-decay": {"decay": 0.3, "decayed": 77},
    "nothing-decayed": {"decay": 0.3, "decayed": 0},
    "clipped": {"max_norm": 2.0, "decay": 0.3},
    "under-the-clip": {"max_norm": 1000.0},
    "average": {"average_rate": 0.25},
    "mirror": {"outputs": ("mirror",), "decay": 0.3, "decayed": 77},
    "long": {"length": 70_001, "decay": 0.3, "decayed": 41_234, "max_norm": 100.0, "average_rate": 0.25},
}
CASES = cases(
    update,
    {f"sgd-{name}": own for name, own in RULES.items()}
    | {f"adamw-{name}": own | {"adamw": True} for name, own in RULES.items()}
    | {"nesterov": {"nesterov": True, "decay": 0.3}, "adamw-large-epsilon": {"adamw": True, "epsilon": 0.5}},
) + cases(sum_of_squares, {str(length): {"length": length} for length in (1, 37, 4096, 70_001)})
MID_CASES = cases(sum_of_squares, {"mid": {"length": 4_000_003}})
MID_CASES += cases(update, {"mid": RULES["long"] | {"length": 600_001, "adamw": True}})


@pytest.mark.parametrize("case", CASES, ids=str)
def test_update(target, case):
    if not check(case, target):
        pytest.skip("this device keeps no bf16 weights")


@pytest.mark.parametrize("case", MID_CASES, ids=str)
def test_mid_sized(hardware, case):
    assert check(case, hardware)


def test_clipping_does_not_hide_a_diverged_gradient(target):
    ones = np.ones(5)
    results = call(target, update, parameters=ones, gradient=ones, velocity=ones, learning_rate=1, clip=(np.nan, 1))
    assert np.isnan(results["parameters"]).all()
