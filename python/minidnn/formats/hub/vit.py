"""Transformers' ViT and DINOv2, up to the class token after the last normalisation."""

import math
from dataclasses import dataclass

import numpy as np

from minidnn.errors import InputError
from minidnn.formats.hub.tensors import Array, Tensors, inside, side_by_side
from minidnn.nn.activations import Activation
from minidnn.nn.attention import Attention
from minidnn.nn.layer import Layer
from minidnn.nn.position_embedding import ClassToken, PatchEmbedding, PositionEmbedding
from minidnn.nn.residual import Residual

# The two models, and the library's versions, name the same parts differently.
_RENAMES = {
    r"^(vit|dinov2)\.": "",
    r"^encoder\.layer\.": "layers.",
    r"\.attention\.attention\.(q|k|v)(uery|ey|alue)\.": r".attention.\1_proj.",
    r"\.attention\.output\.dense\.": ".attention.o_proj.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
}


@dataclass(frozen=True)
class Encoder:
    """What the tensors do not tell. `pixels` is the input's height and width."""

    pixels: tuple[int, int]
    depth: int
    heads: int
    epsilon: float
    activation: Activation

    def layers(self, tensors: Tensors) -> list[Layer]:
        for pattern, replacement in _RENAMES.items():
            tensors.rename(pattern, replacement)
        # The mask token serves pretraining, and the pooler is left over from BERT: no classifier reads either.
        tensors.drop(r"embeddings\.mask_token|pooler\.dense\.(weight|bias)")
        layers = self._embeddings(tensors)
        for index in range(self.depth):
            block, last = f"layers.{index}", index == self.depth - 1
            layers.append(self._residual(tensors, block, 1, [self._attention(tensors, f"{block}.attention")]))
            if last:  # No token looks at another from here on, so the rest need not be computed.
                layers.append(ClassToken())
            linear = tensors.dense if last else tensors.conv
            perceptron: list[Layer] = [linear(f"{block}.mlp.fc1"), self.activation, linear(f"{block}.mlp.fc2")]
            layers.append(self._residual(tensors, block, 2, perceptron))
        return [*layers, tensors.layer_norm("layernorm", self.epsilon)]

    def _embeddings(self, tensors: Tensors) -> list[Layer]:
        module = "embeddings.patch_embeddings.projection"
        projection = tensors.affine(module)
        size, _, _, channels = projection["weight"].shape
        rows, columns = (extent // size for extent in self.pixels)
        arrays = {
            "positions": _resampled(tensors.take("embeddings.position_embeddings", 3)[0], rows, columns),
            "token": tensors.take("embeddings.cls_token").ravel(),
        }
        return [
            tensors.bind(PatchEmbedding(channels, size), module, projection),
            tensors.bind(PositionEmbedding(), "embeddings", arrays),
        ]

    def _attention(self, tensors: Tensors, module: str) -> Layer:
        inputs = side_by_side([tensors.affine(f"{module}.{part}_proj") for part in "qkv"])
        arrays = inside("conv1", inputs) | inside("conv2", tensors.affine(f"{module}.o_proj"))
        return tensors.bind(Attention(self.heads), module, arrays)

    def _residual(self, tensors: Tensors, block: str, number: int, layers: list[Layer]) -> Layer:
        layers = [tensors.layer_norm(f"{block}.norm{number}", self.epsilon), *layers]
        if tensors.has(scale := f"{block}.layer_scale{number}.lambda1"):
            layers.append(tensors.channel_scale(scale))
        return Residual(layers)


def _resampled(positions: Array, rows: int, columns: int) -> Array:
    """The embeddings of a square grid of patches, for another grid. The class token's comes first, and stays."""
    if len(positions) == 1 + rows * columns:
        return positions
    side = math.isqrt(len(positions) - 1)
    if len(positions) != 1 + side * side or not rows * columns:
        raise InputError(f"its {len(positions):,} position embeddings cannot serve {rows}x{columns} patches")
    grid = positions[1:].reshape(side, side, -1)
    grid = _bicubic(_bicubic(grid, rows).swapaxes(0, 1), columns).swapaxes(0, 1)
    return np.concatenate([positions[:1], grid.reshape(rows * columns, -1)])


def _bicubic(values: Array, count: int) -> Array:
    """Along the first axis, as PyTorch does it: a = -0.75 and no anti-aliasing, where Pillow has -0.5 and some."""
    a = -0.75
    centres = (np.arange(count) + 0.5) * len(values) / count - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    distance = np.abs(taps - centres[:, None])
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.where(distance <= 1, near, far)
    return np.asarray(np.einsum("ot,ot...->o...", weights, values[taps.clip(0, len(values) - 1)]), np.float32)
