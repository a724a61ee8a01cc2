"""Each kernel on NumPy arrays, for study and testing. include/minidnn/ops/ defines what they compute.

    >>> forward = ops.conv_forward(x, w, padding=1, activation=("arctan", 1.7))
    >>> ops.conv_backward(x, w, dy, padding=1)["dw"]
    >>> ops.run_layers([md.Conv(8, 3), md.BatchNorm()], x, dy)["conv1.weight"]

Images are [n, h, w, channels] and filters [h, w, in, out], with any channel count. A dense layer is a convolution
whose filter covers its input. Each function returns its outputs by name; `outputs` picks among the optional ones.

A forward op ends with `y = activation(result + addend)`, and offers the sum as "pre". A backward op ends with
`dx = (result + addend) * activation'(at)`, where the activation is the one that produced the op's *input*, and `at`
is that activation's output, or its input for GELU and SiLU. An activation is a name or (name, parameter).

`padding` is one number or (top, bottom, left, right). `device` is a name or a `devices.Backend`, and one without
bf16 computes `precision="bf16"` in fp32; or it is a device that is already open, which keeps its own precision.
Every call copies its arrays to the device and back, so time kernels with `minidnn bench` instead.
"""

from minidnn.ops.batch import gather
from minidnn.ops.batch_norm import batch_norm_backward, batch_norm_forward
from minidnn.ops.conv import conv_backward, conv_forward, fuses_pool
from minidnn.ops.launch import Outputs, Stream
from minidnn.ops.layers import run_layers
from minidnn.ops.loss import sigmoid_loss, softmax_loss, squared_loss
from minidnn.ops.optimizer import sum_of_squares, update
from minidnn.ops.pointwise import pointwise_backward, pointwise_forward
from minidnn.ops.pool import pool_backward, pool_forward

__all__ = [
    "Outputs",
    "Stream",
    "batch_norm_backward",
    "batch_norm_forward",
    "conv_backward",
    "conv_forward",
    "fuses_pool",
    "gather",
    "pointwise_backward",
    "pointwise_forward",
    "pool_backward",
    "pool_forward",
    "run_layers",
    "sigmoid_loss",
    "softmax_loss",
    "squared_loss",
    "sum_of_squares",
    "update",
]
