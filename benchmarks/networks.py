"""Random networks that no kernel was tuned for."""

import math
import random
from collections.abc import Iterator

import minidnn as md
from minidnn.diagnostics.summary import summarize
from minidnn.nn.blueprint import Blueprint

# A step's FLOPs, with the update's traffic counted in: enough for PyTorch to need about 5 ms, and quick to time.
LEAST_WORK, MOST_WORK, WORK_PER_PARAMETER = 4e8, 1.5e10, 150
MOST_PARAMETERS = 2e7
MLP_SHARE = 0.25


def draws(seed: int) -> Iterator[tuple[Blueprint, int]]:
    """Networks, each with a batch size from 1 to 512."""
    rng = random.Random(seed)
    while True:
        draw = _mlp if rng.random() < MLP_SHARE else _convolutional
        work = 0.0
        while not LEAST_WORK <= work <= MOST_WORK:
            blueprint, batch_size = draw(rng), _count(rng, 1, 512)
            summary = summarize(blueprint.layers, blueprint.input_shape, batch_size)
            if summary.parameters <= MOST_PARAMETERS:
                work = summary.training_flops * batch_size + WORK_PER_PARAMETER * summary.parameters
        yield blueprint, batch_size


def describe(blueprint: Blueprint) -> str:
    weighted = [str(layer) for layer in blueprint.layers if not isinstance(layer, md.Activation)]
    return f"{'x'.join(map(str, blueprint.input_shape))}: {', '.join(weighted)}"


def _count(rng: random.Random, low: int, high: int) -> int:
    """Every doubling is as likely as any other."""
    return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))


def _activation(rng: random.Random) -> md.Layer:
    return rng.choice([md.Arctan(), md.ReLU(), md.Tanh()])


def _dense(rng: random.Random, hidden: int, activation: md.Layer) -> list[md.Layer]:
    layers = [layer for _ in range(hidden) for layer in (md.Dense(_count(rng, 50, 2500)), activation)]
    return [*layers, md.Dense(_count(rng, 2, 200))]


def _mlp(rng: random.Random) -> Blueprint:
    return Blueprint(_dense(rng, rng.randint(1, 5), _activation(rng)), (_count(rng, 20, 4000),))


def _convolutional(rng: random.Random) -> Blueprint:
    shape = (_count(rng, 15, 130), _count(rng, 15, 130), rng.choice([1, 3, 3, rng.randint(2, 20)]))
    side, activation = min(shape[:2]), _activation(rng)
    layers: list[md.Layer] = []
    for _ in range(rng.randint(2, 5)):
        size, stride = rng.randint(1, min(7, side)), rng.choice([1, 1, 1, 1, 2, 2, 3])
        padding = rng.randint(0, size // 2)
        layers += [md.Conv(_count(rng, 7, 200), size, stride, padding), activation]
        side = (side + 2 * padding - size) // stride + 1
        if side >= 6 and rng.random() < 0.35:
            size = rng.choice([2, 2, 3])
            layers.append(md.MaxPool(size, 2))
            side = (side - size) // 2 + 1
    return Blueprint([*layers, *_dense(rng, rng.randint(0, 1), activation)], shape)
