"""The pretrained networks that people use most, layer for layer, so that they can be timed with no download.

Each has ImageNet's 1,000 outputs. Their residual branches start small, which keeps random weights from blowing up.
"""

from collections.abc import Callable

import minidnn as md
from minidnn.nn.blueprint import Blueprint

SIDE, CLASSES = 224, 1000
BRANCH_SCALE = 0.25


def normalized(filters: int, size: int, stride: int = 1, scale: float = 1.0) -> list[md.Layer]:
    return [md.Conv(filters, size, stride, size // 2, bias=False), md.BatchNorm(scale=scale)]


def inverted_residual(
    channels: tuple[int, int, int], size: int, stride: int, activation: md.Activation, gate: md.Layer | None
) -> list[md.Layer]:
    """`channels` are those of its input, its middle and its output."""
    inputs, middle, outputs = channels
    has_shortcut = stride == 1 and inputs == outputs
    layers = [*normalized(middle, 1), activation] if middle != inputs else []
    layers += [md.DepthwiseConv(size, stride, size // 2, bias=False), md.BatchNorm(), activation]
    layers += [gate] if gate else []
    layers += normalized(outputs, 1, scale=BRANCH_SCALE if has_shortcut else 1.0)
    return [md.Residual(layers)] if has_shortcut else layers


def perceptron(channels: int, linear: Callable[[int], md.Layer] = lambda units: md.Conv(units, 1)) -> list[md.Layer]:
    return [md.LayerNorm(), linear(4 * channels), md.GELU(), linear(channels), md.ChannelScale(BRANCH_SCALE)]


def convnext_block(channels: int, size: int = 7) -> md.Layer:
    return md.Residual([md.DepthwiseConv(size, padding=size // 2), *perceptron(channels)])


def transformer(channels: int, patch: int, heads: int, depth: int) -> list[md.Layer]:
    """As minidnn loads one: after the last attention, only the class token goes on."""
    attention = md.Residual([md.LayerNorm(), md.Attention(heads), md.ChannelScale(BRANCH_SCALE)])
    layers: list[md.Layer] = [md.PatchEmbedding(channels, patch), md.PositionEmbedding()]
    layers += [attention, md.Residual(perceptron(channels))] * (depth - 1)
    return [*layers, attention, md.ClassToken(), md.Residual(perceptron(channels, md.Dense)), md.LayerNorm()]


def _resnet(depths: tuple[int, ...], bottleneck: bool) -> list[md.Layer]:
    layers = [*normalized(64, 7, 2), md.ReLU(), md.MaxPool(3, 2, 1)]
    for stage, depth in enumerate(depths):
        width = 64 * 2**stage
        for index in range(depth):
            stride = 2 if stage and not index else 1
            body = [*normalized(width, 1), md.ReLU()] if bottleneck else []
            body += [*normalized(width, 3, stride), md.ReLU()]
            filters, size = (4 * width, 1) if bottleneck else (width, 3)
            layers += [md.Residual([*body, *normalized(filters, size, scale=BRANCH_SCALE)]), md.ReLU()]
    return [*layers, md.GlobalAvgPool()]


def _mobilenet_v3_large() -> list[md.Layer]:
    blocks = [  # The middle's channels, the output's, the filter's size, the stride and the gate's units.
        (16, 16, 3, 1, 0),
        (64, 24, 3, 2, 0),
        (72, 24, 3, 1, 0),
        (72, 40, 5, 2, 24),
        (120, 40, 5, 1, 32),
        (120, 40, 5, 1, 32),
        (240, 80, 3, 2, 0),
        (200, 80, 3, 1, 0),
        (184, 80, 3, 1, 0),
        (184, 80, 3, 1, 0),
        (480, 112, 3, 1, 120),
        (672, 112, 3, 1, 168),
        (672, 160, 5, 2, 168),
        (960, 160, 5, 1, 240),
        (960, 160, 5, 1, 240),
    ]
    layers, inputs = [*normalized(16, 3, 2), md.HardSwish()], 16
    for middle, outputs, size, stride, units in blocks:
        gate = md.SqueezeExcite(units, md.ReLU(), md.HardSigmoid()) if units else None
        activation = md.ReLU() if outputs <= 40 else md.HardSwish()
        layers += inverted_residual((inputs, middle, outputs), size, stride, activation, gate)
        inputs = outputs
    return [*layers, *normalized(960, 1), md.HardSwish(), md.GlobalAvgPool(), md.Dense(1280), md.HardSwish()]


def _efficientnet_b0() -> list[md.Layer]:
    stages = [  # The expansion, the output's channels, the filter's size, the first stride and the blocks.
        (1, 16, 3, 1, 1),
        (6, 24, 3, 2, 2),
        (6, 40, 5, 2, 2),
        (6, 80, 3, 2, 3),
        (6, 112, 5, 1, 3),
        (6, 192, 5, 2, 4),
        (6, 320, 3, 1, 1),
    ]
    layers, inputs = [*normalized(32, 3, 2), md.SiLU()], 32
    for expansion, outputs, size, stride, depth in stages:
        for index in range(depth):
            channels, gate = (inputs, expansion * inputs, outputs), md.SqueezeExcite(inputs // 4, md.SiLU())
            layers += inverted_residual(channels, size, 1 if index else stride, md.SiLU(), gate)
            inputs = outputs
    return [*layers, *normalized(1280, 1), md.SiLU(), md.GlobalAvgPool()]


def _convnext_tiny() -> list[md.Layer]:
    layers: list[md.Layer] = []
    for stage, depth in enumerate((3, 3, 9, 3)):
        channels = 96 * 2**stage
        layers += [md.LayerNorm(), md.Conv(channels, 2, 2)] if stage else [md.Conv(channels, 4, 4), md.LayerNorm()]
        layers += [convnext_block(channels)] * depth
    return [*layers, md.GlobalAvgPool(), md.LayerNorm()]


FEATURES: dict[str, Callable[[], list[md.Layer]]] = {
    "ResNet-18": lambda: _resnet((2, 2, 2, 2), bottleneck=False),
    "ResNet-50": lambda: _resnet((3, 4, 6, 3), bottleneck=True),
    "MobileNetV3-Large": _mobilenet_v3_large,
    "EfficientNet-B0": _efficientnet_b0,
    "ConvNeXt-Tiny": _convnext_tiny,
    "DINOv2-Small": lambda: transformer(channels=384, patch=14, heads=6, depth=12),
}


def blueprint(name: str, side: int = SIDE) -> Blueprint:
    return Blueprint([*FEATURES[name](), md.Dense(CLASSES)], (side, side, 3), md.He())
