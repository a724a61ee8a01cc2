"""Random networks that no kernel was tuned for."""

import math
import random
from collections.abc import Iterator

import minidnn as md
from benchmarks import architectures
from minidnn.diagnostics.summary import summarize
from minidnn.nn.blueprint import Blueprint

# A step's FLOPs, with the update's traffic counted in: enough for PyTorch to need about 5 ms, and quick to time.
LEAST_WORK, MOST_WORK, WORK_PER_PARAMETER = 4e8, 1.5e10, 150
MOST_PARAMETERS = 2e7


def draws(seed: int) -> Iterator[tuple[Blueprint, int]]:
    """Networks, each with a batch size from 1 to 512."""
    rng = random.Random(seed)
    while True:
        (draw,) = rng.choices(list(SHARES), list(SHARES.values()))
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


def _image(rng: random.Random) -> tuple[int, int, int]:
    return _count(rng, 15, 130), _count(rng, 15, 130), rng.choice([1, 3, 3, rng.randint(2, 20)])


def _activation(rng: random.Random) -> md.Layer:
    return rng.choice([md.Arctan(), md.ReLU(), md.Tanh(), md.LeakyReLU()])


def _dense(rng: random.Random, hidden: int, activation: md.Layer) -> list[md.Layer]:
    layers = [layer for _ in range(hidden) for layer in (md.Dense(_count(rng, 50, 2500)), activation)]
    return [*layers, md.Dense(_count(rng, 2, 200))]


def _mlp(rng: random.Random) -> Blueprint:
    return Blueprint(_dense(rng, rng.randint(1, 5), _activation(rng)), (_count(rng, 20, 4000),))


def _convolutional(rng: random.Random) -> Blueprint:
    shape = _image(rng)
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


def _mobile(rng: random.Random) -> Blueprint:
    activation, channels = rng.choice([md.ReLU(), md.SiLU(), md.HardSwish()]), _count(rng, 8, 48)
    shape = _image(rng)
    layers, side = [*architectures.normalized(channels, 3, 2), activation], min(shape[:2]) // 2
    for _ in range(rng.randint(2, 6)):
        middle, stride = channels * rng.randint(1, 6), rng.choice([1, 1, 2]) if side >= 6 else 1
        outputs = channels if stride == 1 else _count(rng, channels, 2 * channels)
        gate = md.SqueezeExcite(_count(rng, 4, middle), activation, rng.choice([md.Sigmoid(), md.HardSigmoid()]))
        options = rng.choice([3, 5]), stride, activation, rng.choice([gate, None])
        layers += architectures.inverted_residual((channels, middle, outputs), *options)
        channels, side = outputs, side // stride
    return Blueprint([*layers, md.GlobalAvgPool(), *_dense(rng, 0, activation)], shape, md.He())


def _convnext(rng: random.Random) -> Blueprint:
    channels, patch = _count(rng, 16, 200), rng.randint(2, 4)
    layers = [md.Conv(channels, patch, patch), md.LayerNorm()]
    layers += [architectures.convnext_block(channels, rng.choice([3, 5, 7])) for _ in range(rng.randint(1, 4))]
    return Blueprint([*layers, md.GlobalAvgPool(), *_dense(rng, 0, md.GELU())], _image(rng), md.He())


def _transformer(rng: random.Random) -> Blueprint:
    heads, patch = rng.randint(1, 8), rng.randint(2, 16)
    layers = architectures.transformer(heads * _count(rng, 12, 96), patch, heads, rng.randint(1, 4))
    shape = (patch * rng.randint(3, 18), patch * rng.randint(3, 18), rng.choice([1, 3]))
    return Blueprint([*layers, *_dense(rng, 0, md.GELU())], shape, md.He())


SHARES = {_mlp: 0.2, _convolutional: 0.35, _mobile: 0.15, _convnext: 0.15, _transformer: 0.15}
