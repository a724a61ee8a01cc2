"""timm's convolutional networks, up to their pooled features. Depths, widths and filters are read from the tensors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from minidnn.errors import InputError
from minidnn.formats.hub.tensors import Tensors
from minidnn.nn.activations import GELU, Activation, HardSigmoid, HardSwish, ReLU, Sigmoid, SiLU
from minidnn.nn.layer import Layer
from minidnn.nn.pool import AvgPool, GlobalAvgPool, MaxPool
from minidnn.nn.residual import Residual


def resnet(tensors: Tensors, _: re.Match[str]) -> list[Layer]:
    layers: list[Layer]
    if tensors.has("conv1.0"):  # Three small filters in place of one large.
        layers = [tensors.conv("conv1.0", 2), tensors.batch_norm("conv1.1"), ReLU()]
        layers += [tensors.conv("conv1.3"), tensors.batch_norm("conv1.4"), ReLU(), tensors.conv("conv1.6")]
    else:
        layers = [tensors.conv("conv1", 2)]
    layers += [tensors.batch_norm("bn1"), ReLU(), MaxPool(3, 2, 1)]
    for stage, stride in enumerate((1, 2, 2, 2), 1):
        for index, block in enumerate(tensors.members(f"layer{stage}")):
            layers += [_resnet_block(tensors, block, 1 if index else stride), ReLU()]
    return [*layers, GlobalAvgPool()]


def _resnet_block(tensors: Tensors, block: str, stride: int) -> Layer:
    strides = (1, stride, 1) if tensors.has(f"{block}.conv3") else (stride, 1)
    layers: list[Layer] = []
    for number, step in enumerate(strides, 1):
        layers += [tensors.conv(f"{block}.conv{number}", step), tensors.batch_norm(f"{block}.bn{number}"), ReLU()]
    layers.pop()  # The last activation follows the sum.
    if tensors.has(f"{block}.se.fc1"):
        layers.append(tensors.squeeze_excite(f"{block}.se.fc1", f"{block}.se.fc2", ReLU(), Sigmoid()))

    down = f"{block}.downsample"
    shortcut: list[Layer] | None = None
    if tensors.has(f"{down}.0"):
        shortcut = [tensors.conv(f"{down}.0", stride), tensors.batch_norm(f"{down}.1")]
    elif tensors.has(f"{down}.1"):  # ResNet-D averages where the others skip pixels.
        shortcut = [AvgPool(2, padding="same")] if stride > 1 else []
        shortcut += [tensors.conv(f"{down}.1"), tensors.batch_norm(f"{down}.2")]
    return Residual(layers, shortcut=shortcut)


def mobilenet_v3(tensors: Tensors, name: re.Match[str]) -> list[Layer]:
    activation = ReLU() if name["minimal"] else HardSwish()
    strides, early = ((1, 2, 2, 2, 1, 2, 1), 3) if name["size"] == "large" else ((2, 2, 2, 1, 2, 1), 2)
    stages = [(stride, ReLU() if index < early else activation) for index, stride in enumerate(strides)]
    mobile = _Mobile(tensors, bool(name["tf"]), ReLU(), HardSigmoid())
    return [*mobile.trunk(activation, stages), GlobalAvgPool(), tensors.dense("conv_head"), activation]


def efficientnet(tensors: Tensors, name: re.Match[str]) -> list[Layer]:
    mobile = _Mobile(tensors, bool(name["tf"]), SiLU(), Sigmoid())
    layers = mobile.trunk(SiLU(), [(stride, SiLU()) for stride in (1, 2, 2, 2, 1, 2, 1)])
    return [*layers, tensors.conv("conv_head"), mobile.norm("bn2"), SiLU(), GlobalAvgPool()]


@dataclass(frozen=True)
class _Mobile:
    """The blocks that MobileNetV3 and EfficientNet share. Weights ported from TensorFlow keep its conventions."""

    tensors: Tensors
    tensorflow: bool
    excitation: Activation
    gate: Activation

    @property
    def padding(self) -> str | None:
        return "same" if self.tensorflow else None

    def norm(self, module: str) -> Layer:
        return self.tensors.batch_norm(module, 1e-3 if self.tensorflow else 1e-5)

    def trunk(self, activation: Activation, stages: Sequence[tuple[int, Activation]]) -> list[Layer]:
        stem = self.tensors.conv("conv_stem", 2, self.padding)
        layers: list[Layer] = [stem, self.norm("bn1"), activation]
        channels = stem.filters
        for stage, (stride, activation) in enumerate(stages):
            for index, block in enumerate(self.tensors.members(f"blocks.{stage}")):
                if self.tensors.has(f"{block}.conv"):  # MobileNetV3's last stage.
                    layers += [self.tensors.conv(f"{block}.conv"), self.norm(f"{block}.bn1"), activation]
                    continue
                step = 1 if index else stride
                inner, outputs = self._block(block, step, activation)
                layers += [Residual(inner)] if step == 1 and outputs == channels else inner
                channels = outputs
        return layers

    def _block(self, block: str, stride: int, activation: Activation) -> tuple[list[Layer], int]:
        """Its layers, and the channels that they give. The first stage's blocks do not expand."""
        tensors = self.tensors
        norms = (self.norm(f"{block}.bn{number}") for number in (1, 2, 3))
        expands = tensors.has(f"{block}.conv_pwl")
        layers: list[Layer] = [tensors.conv(f"{block}.conv_pw"), next(norms), activation] if expands else []
        layers += [tensors.depthwise(f"{block}.conv_dw", stride, self.padding), next(norms), activation]
        if tensors.has(reduce := f"{block}.se.conv_reduce"):
            layers.append(tensors.squeeze_excite(reduce, f"{block}.se.conv_expand", self.excitation, self.gate))
        projection = tensors.conv(f"{block}.conv_pwl" if expands else f"{block}.conv_pw")
        return [*layers, projection, next(norms)], projection.filters


def convnext(tensors: Tensors, name: re.Match[str]) -> list[Layer]:
    def norm(module: str) -> Layer:
        return tensors.layer_norm(module, 1e-5 if name["size"] == "xxlarge" else 1e-6)

    layers: list[Layer]
    if tensors.rank("stem.1") == 4:  # Overlapping patches.
        layers = [tensors.conv("stem.0", 2), tensors.conv("stem.1", 2), norm("stem.2")]
    else:
        stem = tensors.conv("stem.0", 4, 0)
        if stem.size != 4:
            raise InputError(f"its first filters are {stem.size} pixels wide, and ConvNeXt's are 4")
        layers = [stem, norm("stem.1")]
    for index, stage in enumerate(tensors.members("stages")):
        if index:
            layers += [norm(f"{stage}.downsample.0"), tensors.conv(f"{stage}.downsample.1", 2, 0)]
        for block in tensors.members(f"{stage}.blocks"):
            inner = [tensors.depthwise(f"{block}.conv_dw"), norm(f"{block}.norm")]
            inner += [tensors.conv(f"{block}.mlp.fc1"), GELU(), tensors.conv(f"{block}.mlp.fc2")]
            if tensors.has(f"{block}.gamma"):
                inner.append(tensors.channel_scale(f"{block}.gamma"))
            layers.append(Residual(inner))
    if tensors.has("norm_pre"):
        return [*layers, norm("norm_pre"), GlobalAvgPool()]
    layers += [GlobalAvgPool(), norm("head.norm")]
    if tensors.has("head.pre_logits.fc"):
        layers += [tensors.dense("head.pre_logits.fc"), GELU()]
    return layers
