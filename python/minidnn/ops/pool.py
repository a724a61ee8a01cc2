"""Max and average pooling."""

from collections.abc import Collection

from numpy.typing import ArrayLike

from minidnn.errors import InputError
from minidnn.ops.launch import IMAGES, Activation, Device, Launch, Outputs, Padding, checked, indices, window
from minidnn.util.specs import whole


def pool_forward(
    x: ArrayLike,
    size: int | tuple[int, int],
    *,
    stride: int | None = None,
    padding: Padding = 0,
    average: bool = False,
    activation: Activation = "identity",
    addend: ArrayLike | None = None,
    outputs: Collection[str] = (),
    device: Device = "auto",
    precision: str = "fp32",
) -> Outputs:
    """y, and optionally pre and, for a maximum, argmax. The stride is by default the window's height."""
    x = checked("x", x, IMAGES)
    launch = Launch(device, precision, outputs, ("y", "pre") if average else ("y", "pre", "argmax"))
    fields, shape = _pooling(x.shape, size, stride, padding)
    return launch.run(
        "PoolForward",
        x=launch.put(x),
        window=fields,
        average=average,
        argmax=launch.optional("argmax", shape, "u16"),
        epilogue=launch.epilogue(activation, addend, shape),
        y=launch.result("y", shape),
    )


def pool_backward(
    dy: ArrayLike,
    x_shape: tuple[int, ...],
    size: int | tuple[int, int],
    *,
    stride: int | None = None,
    padding: Padding = 0,
    argmax: ArrayLike | None = None,
    activation: Activation = "identity",
    at: ArrayLike | None = None,
    addend: ArrayLike | None = None,
    device: Device = "auto",
    precision: str = "fp32",
) -> Outputs:
    """dx, of a maximum if there is an `argmax` and else of an average."""
    if len(x_shape) != 4:
        raise InputError(f"x_shape must be (n, h, w, channels), not {x_shape!r}")
    launch = Launch(device, precision)
    fields, shape = _pooling(x_shape, size, stride, padding)
    cells = fields["h"] * fields["w"]
    return launch.run(
        "PoolBackward",
        dy=launch.put(checked("dy", dy, shape)),
        window=fields,
        argmax=None if argmax is None else launch.put(indices("argmax", argmax, shape, cells), "u16"),
        epilogue=launch.grad_epilogue(activation, at, addend, x_shape),
        dx=launch.result("dx", x_shape),
    )


def _pooling(
    x_shape: tuple[int, ...], size: int | tuple[int, int], stride: int | None, padding: Padding
) -> tuple[dict[str, int], tuple[int, ...]]:
    sides = size if isinstance(size, tuple) and len(size) == 2 else (whole(1)("size", size),) * 2
    fields, extent = window(x_shape[1:3], sides, sides[0] if stride is None else stride, padding)
    return fields, (x_shape[0], *extent, x_shape[3])
