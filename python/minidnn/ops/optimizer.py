"""The optimisers' update, and the norm that clips it."""

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from minidnn.errors import InputError
from minidnn.ops.launch import Array, Device, Launch, Outputs, checked
from minidnn.util.specs import whole


def sum_of_squares(x: ArrayLike, *, device: Device = "auto", precision: str = "fp32") -> Outputs:
    """sum, the one value that `update` clips by."""
    launch = Launch(device, precision)
    x_tensor = launch.put(checked("x", x, ["length"]), "f32")
    return launch.run("SumOfSquares", x=x_tensor, sum=launch.result("sum", [1], "f32", (1, 1, 1, 1)))


def update(
    parameters: ArrayLike,
    gradient: ArrayLike,
    velocity: ArrayLike,
    *,
    learning_rate: float,
    rate_factor: float = 1,
    momentum: float = 0,
    nesterov: bool = False,
    second_moment: ArrayLike | None = None,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    corrections: tuple[float, float] = (1, 1),
    decay: float = 0,
    decayed: int | None = None,
    clip: tuple[float, float] | None = None,
    average: ArrayLike | None = None,
    average_rate: float = 0,
    outputs: Collection[str] = (),
    device: Device = "auto",
    precision: str = "fp32",
) -> Outputs:
    """One step of SGD on flat arrays, or of AdamW if there is a second moment: the new value of each that changes.

    `corrections` are AdamW's 1 / (1 - beta^t). Decay applies to the first `decayed` elements, by default all.
    `clip` is (the gradient's sum of squares, the largest norm). The optional output "mirror" needs bf16 activations.
    """
    (length,) = checked("parameters", parameters, ["length"]).shape
    launch = Launch(device, precision, outputs, ("mirror",))
    decayed = length if decayed is None else whole(0)("decayed", decayed)
    if decayed > length:
        raise InputError(f"decayed is {decayed}, but there are only {length} parameters")
    lead = -decayed % launch.device.channel_multiple  # Zeros in front make the decay end on a whole vector.

    def flat(name: str, values: ArrayLike) -> Array:
        return np.pad(checked(name, values, [length]), (lead, 0))

    state = {"parameters": parameters, "velocity": velocity, "second_moment": second_moment, "average": average}
    results = launch.run(
        "Update",
        gradient=launch.put(flat("gradient", gradient), "f32"),
        clock=launch.clock(),
        rates=launch.table([learning_rate, *corrections, average_rate], "f32"),
        rate_factor=rate_factor,
        momentum=momentum,
        nesterov=nesterov,
        beta2=beta2,
        epsilon=epsilon,
        decay=decay,
        decayed=lead + decayed,
        sum_of_squares=None if clip is None else launch.table([clip[0]], "f32"),
        max_norm=None if clip is None else clip[1],
        **{name: launch.state(name, flat(name, values)) for name, values in state.items() if values is not None},
        mirror=launch.optional("mirror", [lead + length], "bf16"),
    )
    return {name: array[lead:] for name, array in results.items()}
