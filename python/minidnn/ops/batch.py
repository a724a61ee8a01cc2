"""Gathering, normalising and augmenting a batch."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from minidnn import _native
from minidnn.errors import InputError
from minidnn.ops.launch import IMAGES, Device, Launch, Outputs, Stream, checked
from minidnn.util.specs import whole


def gather(
    source: ArrayLike,
    order: ArrayLike | None = None,
    *,
    channels: int | None = None,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    augment: Mapping[str, float] | None = None,
    stream: Stream | None = None,
    device: Device = "auto",
    precision: str = "fp32",
) -> Outputs:
    """y = augment(source[order] * scale + shift), with a grey source repeated across `channels`.

    `augment` may hold flip, shift, cutout, brightness, contrast, crop and mixup. Without a stream, only a flip of 1
    applies.
    """
    source = checked("source", source, IMAGES)
    channels = source.shape[3] if channels is None else whole(1)("channels", channels)
    if source.shape[3] not in (1, channels):
        raise InputError(f"source has {source.shape[3]} channels, and only one can be repeated to {channels}")
    launch = Launch(device, precision)
    batch, rows = launch.batch(order, len(source))
    shape = (rows, *source.shape[1:3], channels)
    stored = launch.padded(shape, launch.device.input_channel_multiple)

    def vector(name: str, values: ArrayLike | None, default: float) -> _native.Tensor:
        array = np.full(channels, default) if values is None else checked(name, values, shape[3:])
        return launch.put(array, "f32", (1, 1, 1, stored[3]))

    return launch.run(
        "Gather",
        source=launch.table(source, "u8" if source.dtype == np.uint8 else "f32"),
        batch=batch,
        channels=channels,
        scale=vector("scale", scale, 1),
        shift=vector("shift", shift, 0),
        augment=dict(augment or {}),
        stream=launch.stream(stream),
        y=launch.result("y", shape, stored=stored),
    )
