"""What the self-check runs on both devices. A layer's own cases are its `examples`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn import ops
from minidnn.engine import inference
from minidnn.engine.devices import Backend
from minidnn.engine.model import Model
from minidnn.errors import DivergenceError
from minidnn.nn.activations import Arctan, SiLU
from minidnn.nn.batch_norm import BatchNorm
from minidnn.nn.blueprint import Blueprint
from minidnn.nn.conv import Conv, Dense
from minidnn.nn.init import draw
from minidnn.nn.layer import Layer
from minidnn.nn.pointwise import Dropout
from minidnn.nn.pool import AvgPool, MaxPool
from minidnn.nn.residual import Residual
from minidnn.plan.graph import Graph
from minidnn.plan.values import Variable
from minidnn.training.optimizers import SGD
from minidnn.training.steps import train_step
from minidnn.util import tensors

type Calls = dict[str, Callable[..., ops.Outputs]]


def train(backend: Backend, bf16: bool) -> dict[str, NDArray[Any]]:
    """What two steps do to a network. The second shows that a replay sees the new weights and the new clock."""
    block = Residual([Conv(24, 3, stride=2, padding=1, bias=False), BatchNorm(), SiLU()])
    stack = [Conv(16, 3), Arctan(), Conv(16, 3), Arctan(), block, AvgPool(2), Dense(32), Arctan(), Dropout(), Dense(5)]
    model = Model(Blueprint(stack, (12, 12, 3)), backend, "bf16" if bf16 else "fp32")
    before = draw(model.blueprint.init, model.graph, model.seed)
    model.store.write(before)
    samples = model.check_inputs(np.random.default_rng(0).integers(256, size=(6, 12, 12, 3), dtype=np.uint8))
    try:
        losses = [train_step(model, samples, np.arange(6, dtype=np.int32) % 5, SGD(lr=0.02)) for _ in range(2)]
    except DivergenceError:
        return {}
    after = model.store.read(model.variables())
    return {
        "the losses": np.array(losses),
        **{f"the change in {name}": values - before[name] for name, values in after.items()},
        **model.store.read(model.variables(statistics=True)),
        "the predictions": inference.predict(model, samples, None, False),
    }


def _values(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    """Normal values that are exact in bf16, so that every device starts from the same ones."""
    return tensors.from_bf16(tensors.to_bf16(np.random.default_rng([seed, *shape]).standard_normal(shape)))


def _winners(*shape: int, cells: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(cells, size=shape)


def jumpy_ops() -> Calls:
    call = functools.partial
    x, w, pooled = _values(2, 9, 9, 16), _values(3, 3, 16, 16) / 8, (2, 3, 3, 16)
    relu: dict[str, Any] = {"activation": "relu", "at": np.maximum(x, 0)}
    argmax = _winners(*pooled, cells=9)
    return {
        "max pool": call(ops.pool_forward, x, 3, stride=2, outputs=["argmax"]),
        "max pool's gradient": call(ops.pool_backward, _values(*pooled), x.shape, 3, argmax=argmax, **relu),
        "pooled convolution": call(ops.conv_forward, x, w, pool=True, activation="relu"),
        "pooled convolution's gradients": call(ops.conv_backward, x, w, _values(*pooled), argmax=argmax % 4, **relu),
    }


def layers(*kinds: type[Layer]) -> Calls:
    """The examples of these kinds of layer, or of all, forward and backward."""
    calls: Calls = {}
    for kind in kinds or Layer.kinds.values():
        for example in kind.examples():
            graph = Graph(*example)
            weights = {name: _first_value(variable) for name, variable in graph.variables.items()}
            x, dy = _values(3, *example.input_shape), _values(3, *graph.output.shape, seed=1)
            name = f"{', '.join(map(str, example.layers))} on {graph.input}"
            calls[name] = functools.partial(ops.run_layers, example.layers, x, dy, weights=weights)
    return calls


def _first_value(variable: Variable) -> NDArray[np.float32]:
    values = _values(*variable.shape, seed=len(variable.name))
    if variable.role == "weight":  # A power of two keeps them exact in bf16.
        return np.asarray(np.ldexp(values, -round(math.log(math.prod(variable.block[:3]), 4))))
    return values**2 if variable.role == "statistic" else values


def convolutions() -> Calls:
    """Those that have a choice of kernels. A first layer's input is padded less, and has no gradient."""
    x, w, dy = _values(2, 13, 13, 3), _values(5, 5, 3, 20) / 16, _values(2, 9, 9, 20)
    wide = _values(2, 9, 9, 24), _values(3, 3, 24, 20) / 16  # Not gathered, so the CPU may round it.
    whole = _values(2, 12, 13, 64), _values(3, 3, 64, 64) / 32, _values(2, 12, 13, 64, seed=1)  # For halo tiles.
    return layers(Conv, Dense) | {
        "3x3 layer": functools.partial(ops.conv_forward, *whole[:2], padding=1),
        "3x3 layer's dx": functools.partial(ops.conv_backward, *whole, padding=1, outputs=["dx"]),
        # A GPU's first-layer kernel needs to see the image gathered.
        "image layer": functools.partial(ops.run_layers, [Conv(20, 5)], x, weights={"conv1.weight": w}),
        "inner layer": functools.partial(ops.conv_forward, *wide, padding=1),
        "first layer": functools.partial(ops.conv_forward, x, w, _values(20), addend=dy, activation="silu"),
        "first layer's gradients": functools.partial(ops.conv_backward, x, w, dy, outputs=["dw", "dbias"]),
    }


def other_ops() -> Calls:
    """Those that belong to no one layer."""
    call = functools.partial
    x, a, b = _values(5, 7, 6, 21), _values(21), _values(21, seed=1)
    rows, flat = _values(37, 11), [_values(5000, seed=seed) for seed in range(4)]
    stream = ops.Stream(key=1 << 40 | 5, step=3, first=2)
    augment = {"flip": 0.5, "shift": 2, "cutout": 3, "brightness": 0.2, "contrast": 0.3}
    rule: dict[str, Any] = {"learning_rate": 0.5, "momentum": 0.9, "decay": 0.1, "decayed": 3000}
    extras: dict[str, Any] = {
        "second_moment": flat[3] ** 2,
        "clip": (4.0, 1.0),
        "average": flat[3],
        "average_rate": 0.25,
    }
    # Ops that share a GPU's kernels. One channel's weights are 0. So each sum is one exact product and every device
    # picks the same winners, while that channel's gradient is not all cancelled by the normalisation.
    shared = [Conv(20, 1, bias=False), MaxPool(2), BatchNorm(), SiLU(), AvgPool(2)]
    small, filters = (_values(3, 16, 16, 2), _values(3, 4, 4, 20)), _values(1, 1, 2, 20) * [[1], [0]]
    return {
        "pooled batch norm": call(ops.run_layers, shared, *small, weights={"conv1.weight": filters}),
        "gather": call(ops.gather, _winners(4, 7, 6, 3, cells=256).astype(np.uint8), augment=augment, stream=stream),
        "gather of floats": call(ops.gather, x, [4, 0, 0, 2], scale=a, shift=b),
        "softmax loss": call(ops.softmax_loss, rows, _winners(37, cells=11), weights=rows[0] ** 2, smoothing=0.1),
        "cropped and mixed gather": call(ops.gather, x, augment={"crop": 0.4, "mixup": 0.4}, stream=stream),
        "mixed softmax loss": call(ops.softmax_loss, rows, _winners(37, cells=11), mixup=0.4, stream=stream),
        "sigmoid loss": call(ops.sigmoid_loss, rows, rows[::-1] > 0, weights=rows[0] ** 2, mixup=0.4, stream=stream),
        "squared loss": call(ops.squared_loss, rows, rows[::-1]),
        "sum of squares": call(ops.sum_of_squares, flat[0]),
        "SGD": call(ops.update, flat[0], flat[1], flat[2], nesterov=True, rate_factor=0.5, **rule),
        "AdamW": call(ops.update, flat[0], flat[1], flat[2], **extras, **rule),
    }
