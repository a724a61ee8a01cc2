"""Any layers, forward and backward."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from minidnn.engine.engine import Engine
from minidnn.errors import InputError
from minidnn.nn.init import He, draw
from minidnn.nn.layer import Layer, layers_from_data
from minidnn.nn.losses import NoLoss
from minidnn.ops.launch import IMAGES, Device, Outputs, checked, open_device
from minidnn.plan.graph import Graph
from minidnn.plan.task import Goal, Task
from minidnn.util.specs import suggest


def run_layers(
    layers: Sequence[Layer],
    x: ArrayLike,
    dy: ArrayLike | None = None,
    *,
    weights: Mapping[str, ArrayLike] | None = None,
    seed: int = 0,
    device: Device = "auto",
    precision: str = "fp32",
) -> Outputs:
    """y, as in inference. With `dy`, as in the first training step, and also dx and each parameter's gradient by name.

    `x` is [n, h, w, channels] or [n, channels]. Variables that `weights` leaves out are drawn as by He. A running
    statistic's name gives its new value.
    """
    x = checked("x", x, IMAGES if np.ndim(x) != 2 else ("n", "channels"))
    graph = Graph(layers_from_data(layers), x.shape[1:])
    values = draw(He(), graph, seed)
    for name, array in (weights or {}).items():
        if name not in values:
            raise InputError(f"the layers have no variable {name!r}{suggest(name, values)}")
        values[name] = checked(name, array, values[name].shape)
    engine = Engine(graph, open_device(device, precision), NoLoss(), seed, input_gradient=dy is not None)
    engine.store.write(values)

    goal: Goal = "output" if dy is None else "train"
    step = engine.compile(Task(goal, len(x), "f32", graph.input.c, given_gradient=dy is not None))
    step.write("source", np.ascontiguousarray(x, np.float32))
    if dy is not None:
        step.write(
            "output gradient", np.ascontiguousarray(checked("dy", dy, (len(x), *graph.output.shape)), np.float32)
        )
    step.run()
    results = {"y": step.value(graph.output)}
    if dy is not None:
        results["dx"] = step.gradient(graph.input)
        for variable in graph.variables.values():
            results |= engine.store.read([variable], "parameters" if variable.role == "statistic" else "gradients")
    return results
