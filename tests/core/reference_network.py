"""A whole network in NumPy float64, layer by layer from the ops' references: no graph, fusion or padding.

A layer's part is in its op's test file, under LAYERS: `part(net, layer, x, name)` gives the layer's output, and a
function from the gradient there to the gradient at its input, which also fills in `net.gradients`.
"""

from collections import Counter

import numpy as np

import minidnn as md
from tests.kernels import cases
from tests.kernels.test_gather import expected_gather

BF16_BITS = 8  # The significant ones.


class ReferenceNetwork:
    """With `noise`, a generator, every weight, value and gradient errs at random, by up to `scale` bf16 roundings."""

    def __init__(self, net, noise=None, scale=1):
        self.net = net
        self.noise, self.scale = noise, scale
        self.values = {name: array.astype(np.float64) for name, array in (net.parameters() | net.statistics()).items()}
        self.gradients, self.outputs, self.output_gradients = {}, {}, {}
        self.decisions = {}  # By layer, the whole numbers that its backward pass follows: winners, sides of a kink.
        self.closest_call = np.inf  # How near any of them came to being otherwise.

    def forward(self, x, training=False, step=None, augment=None):
        """With `step`, it is that training step: dropout draws, and the running statistics move."""
        self.training, self.step, self.nodes = training, step, 0
        shape = (1, 1, *self.net.input_shape)[-3:]
        known = self.net.normalization
        scale, shift = (1 / known.std.astype(float), -known.mean / known.std.astype(float)) if known else (1, 0)
        source = np.reshape(x, (len(x), *shape[:2], -1))
        stream = self.stream() if augment else None
        x = expected_gather(source, channels=shape[2], scale=scale, shift=shift, augment=augment, stream=stream)["y"]
        y, self.backward = self.chain(self.net.layers, self.rounded(x), "")
        return y[:, 0, 0]

    def loss(self, x, y, step=None, augment=None, **options):
        """The mean loss. Fills `gradients`."""
        result = cases.LOSSES[self.net.loss](self.forward(x, True, step, augment), y, **options)
        self.loss_gradient = result["gradient"][:, None, None]
        self.backward(self.loss_gradient)
        return result["log"][0] / len(x)

    def chain(self, layers, x, scope):
        """The part for layers in a row, whose names start with `scope`."""
        seen, tape = Counter(), []
        for layer in layers:
            seen[layer.kind] += 1
            name = f"{scope}{layer.kind}{seen[layer.kind]}"
            if isinstance(layer, md.Residual):
                x, back = self._residual(layer, x, name)
            else:
                self.nodes += 1
                x, back = part_for(type(layer))(self, layer, x, name)
            x = self.outputs[name] = self.rounded(x)
            tape.append((name, back))

        def backward(dy):
            for name, back in reversed(tape):
                self.output_gradients[name] = dy
                dy = back(self.rounded(dy))
            return dy

        return x, backward

    def parameter(self, name):
        """A weight as a product reads it. `values` has it unrounded."""
        return self.rounded(self.values[name])

    def rounded(self, array):
        if self.noise is None:
            return array
        fractions, exponents = np.frexp(array)
        errors = self.noise.uniform(-0.5, 0.5, array.shape) * self.scale * 2.0**-BF16_BITS
        return np.ldexp(fractions + errors * (array != 0), exponents)

    def trains(self, name):
        return self.training and name.split(".")[0] not in self.net.frozen

    def stream(self):
        """The key, step and first row of the latest node's random draws."""
        return (self.net.seed * 0x9E3779B97F4A7C15 + self.nodes) % 2**64, self.step, 0

    def note_margins(self, margins):
        self.closest_call = min(self.closest_call, margins.min(initial=np.inf))

    def _residual(self, layer, x, name):
        y, body = self.chain(layer.layers, x, f"{name}.")
        shortcut = []
        if f"{name}.shortcut.conv1.weight" in self.values:
            stride = next(s for s in range(1, 99) if x[:, ::s, ::s].shape[1:3] == y.shape[1:3])
            shortcut.append(md.Conv(y.shape[3], 1, stride))
        if f"{name}.shortcut.dense1.weight" in self.values:
            shortcut.append(md.Dense(y.shape[3]))
        if f"{name}.shortcut.batch_norm1.weight" in self.values:
            shortcut.append(md.BatchNorm())
        skipped, skip = self.chain(shortcut, x, f"{name}.shortcut.")
        self.nodes += 1
        return y + skipped, lambda dy: body(dy) + skip(dy)


def part_for(kind):
    for base in kind.__mro__:
        if base in cases.LAYERS:
            return cases.LAYERS[base]
    raise LookupError(f"{kind.__name__} has no reference: add it to LAYERS in its op's file under tests/kernels")
