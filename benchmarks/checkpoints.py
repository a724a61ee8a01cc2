"""Checkpoints with random weights, in timm's and Transformers' formats, for timing and testing with no network.

`minidnn.load(write(folder, PUBLISHED["resnet50"]))` opens one, and so do those libraries.
"""

import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

# A stage of MobileNetV3 or EfficientNet: each block's filter size, and its expanded, squeezed and last channels.
Stage = Sequence[tuple[int, int, int, int]]


@dataclass
class Checkpoint:
    config: dict[str, Any]
    preprocessor: dict[str, Any] | None = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    gain: float = 4 / 3  # A weight's variance times its fan-in. It keeps the signal's size through many layers.

    def linear(self, module: str, *shape: int, bias: bool = True) -> None:
        self.shapes[f"{module}.weight"] = shape
        if bias:
            self.shapes[f"{module}.bias"] = shape[:1]

    def conv_norm(self, conv: str, norm: str, outputs: int, inputs: int, size: int = 1) -> None:
        self.linear(conv, outputs, inputs, size, size, bias=False)
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.shapes[f"{norm}.{name}"] = (outputs,)

    def tensors(self) -> dict[str, NDArray[np.float32]]:
        return {name: _draw(name, shape, self.gain) for name, shape in self.shapes.items()}


def write(folder: Path, checkpoint: Checkpoint) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    if checkpoint.preprocessor:
        (folder / "preprocessor_config.json").write_text(json.dumps(checkpoint.preprocessor))
    save_file(checkpoint.tensors(), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _draw(name: str, shape: tuple[int, ...], gain: float) -> NDArray[np.float32]:
    """RandomState's stream is the same in every NumPy."""
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if name.endswith("weight") and len(shape) > 1:
        values *= math.sqrt(3 * gain / math.prod(shape[1:]))
    elif name.endswith(("weight", "running_var", "gamma", "lambda1")):
        values = 1 + values / 4
    else:
        values /= 4
    return values.astype(np.float32)


def _timm(architecture: str, classes: int, side: int, **arguments: Any) -> Checkpoint:
    settings = {"input_size": [3, side, side], "interpolation": "bicubic", "crop_pct": 0.875, "crop_mode": "center"}
    settings |= {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    config = {"architecture": architecture, "num_classes": classes, "pretrained_cfg": settings, "model_args": arguments}
    return Checkpoint(config)


def resnet(
    architecture: str, depths: Sequence[int], widths: Sequence[int], classes: int = 1000, side: int = 224
) -> Checkpoint:
    """resnet18 has basic blocks, and resnet50 bottlenecks. A final "d" deepens the stem and pools the shortcuts."""
    model = _timm(architecture, classes, side, layers=depths, channels=widths)
    deep, bottleneck = architecture.endswith("d"), "50" in architecture
    if deep:
        model.conv_norm("conv1.0", "conv1.1", 32, 3, 3)
        model.conv_norm("conv1.3", "conv1.4", 32, 32, 3)
        model.conv_norm("conv1.6", "bn1", 64, 32, 3)
    else:
        model.conv_norm("conv1", "bn1", 64, 3, 7)
    inputs = 64
    for stage, (depth, width) in enumerate(zip(depths, widths, strict=True), 1):
        convs = [(width, 1), (width, 3), (4 * width, 1)] if bottleneck else [(width, 3), (width, 3)]
        for index in range(depth):
            block, outputs = f"layer{stage}.{index}", convs[-1][0]
            if index == 0 and (stage > 1 or inputs != outputs):
                model.conv_norm(f"{block}.downsample.{0 + deep}", f"{block}.downsample.{1 + deep}", outputs, inputs)
            for number, (filters, size) in enumerate(convs, 1):
                model.conv_norm(f"{block}.conv{number}", f"{block}.bn{number}", filters, inputs, size)
                inputs = filters
    model.linear("fc", classes, inputs)
    return model


def _mobile_trunk(model: Checkpoint, inputs: int, stages: Sequence[Stage]) -> int:
    model.gain = 2.0  # Each gate halves it.
    model.conv_norm("conv_stem", "bn1", inputs, 3, 3)
    for stage, blocks in enumerate(stages):
        for index, (size, expanded, squeezed, outputs) in enumerate(blocks):
            block = f"blocks.{stage}.{index}"
            convs = [("conv_dw", expanded, 1, size), ("conv_pwl" if stage else "conv_pw", outputs, expanded, 1)]
            if stage:
                convs.insert(0, ("conv_pw", expanded, inputs, 1))
            for number, (name, *sizes) in enumerate(convs, 1):
                model.conv_norm(f"{block}.{name}", f"{block}.bn{number}", *sizes)
            if squeezed:
                model.linear(f"{block}.se.conv_reduce", squeezed, expanded, 1, 1)
                model.linear(f"{block}.se.conv_expand", expanded, squeezed, 1, 1)
            inputs = outputs
    return inputs


def mobilenet_v3(architecture: str = "mobilenetv3_large_100", classes: int = 1000, side: int = 224) -> Checkpoint:
    """The large model at its full width, or the small one at half."""
    stages: list[Stage]
    if "large" in architecture:
        last, features = 960, 1280
        stages = [
            [(3, 16, 0, 16)],
            [(3, 64, 0, 24), (3, 72, 0, 24)],
            [(5, 72, 24, 40), (5, 120, 32, 40), (5, 120, 32, 40)],
            [(3, 240, 0, 80), (3, 200, 0, 80), (3, 184, 0, 80), (3, 184, 0, 80)],
            [(3, 480, 120, 112), (3, 672, 168, 112)],
            [(5, 672, 168, 160), (5, 960, 240, 160), (5, 960, 240, 160)],
        ]
    else:
        last, features = 288, 1024
        stages = [
            [(3, 16, 8, 8)],
            [(3, 40, 0, 16), (3, 56, 0, 16)],
            [(5, 64, 16, 24), (5, 144, 40, 24), (5, 144, 40, 24)],
            [(5, 72, 24, 24), (5, 72, 24, 24)],
            [(5, 144, 40, 48), (5, 288, 72, 48), (5, 288, 72, 48)],
        ]
    model = _timm(architecture, classes, side)
    channels = _mobile_trunk(model, 16, stages)
    model.conv_norm(f"blocks.{len(stages)}.0.conv", f"blocks.{len(stages)}.0.bn1", last, channels)
    model.linear("conv_head", features, last, 1, 1)
    model.linear("classifier", classes, features)
    return model


def efficientnet(architecture: str = "efficientnet_b0", classes: int = 1000, side: int = 224) -> Checkpoint:
    """B0, with or without "tf_" before its name."""
    stages: list[Stage] = [[(3, 32, 8, 16)]]
    for depth, size, outputs in [(2, 3, 24), (2, 5, 40), (3, 3, 80), (3, 5, 112), (4, 5, 192), (1, 3, 320)]:
        widths = [stages[-1][-1][3], *[outputs] * (depth - 1)]
        stages.append([(size, 6 * inputs, inputs // 4, outputs) for inputs in widths])
    model = _timm(architecture, classes, side)
    model.conv_norm("conv_head", "bn2", 1280, _mobile_trunk(model, 32, stages))
    model.linear("classifier", classes, 1280)
    return model


def convnext(depths: Sequence[int], widths: Sequence[int], classes: int = 1000, side: int = 224) -> Checkpoint:
    model = _timm("convnext_tiny", classes, side, depths=depths, dims=widths)
    model.linear("stem.0", widths[0], 3, 4, 4)
    model.linear("stem.1", widths[0])
    for stage, (depth, width) in enumerate(zip(depths, widths, strict=True)):
        if stage:
            model.linear(f"stages.{stage}.downsample.0", widths[stage - 1])
            model.linear(f"stages.{stage}.downsample.1", width, widths[stage - 1], 2, 2)
        for index in range(depth):
            block = f"stages.{stage}.blocks.{index}"
            model.linear(f"{block}.conv_dw", width, 1, 7, 7)
            model.linear(f"{block}.norm", width)
            model.linear(f"{block}.mlp.fc1", 4 * width, width)
            model.linear(f"{block}.mlp.fc2", width, 4 * width)
            model.shapes[f"{block}.gamma"] = (width,)
    model.linear("head.norm", widths[-1])
    model.linear("head.fc", classes, widths[-1])
    return model


def _encoder(kind: str, prefix: str, depth: int, width: int, heads: int, patch: int, side: int) -> Checkpoint:
    sizes = {"num_hidden_layers": depth, "hidden_size": width, "intermediate_size": 4 * width}
    model = Checkpoint({"model_type": kind, "num_attention_heads": heads, "patch_size": patch, "image_size": side})
    model.config |= sizes
    model.shapes[f"{prefix}embeddings.cls_token"] = (1, 1, width)
    model.shapes[f"{prefix}embeddings.position_embeddings"] = (1, 1 + (side // patch) ** 2, width)
    model.linear(f"{prefix}embeddings.patch_embeddings.projection", width, 3, patch, patch)
    names = {
        "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
        "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
    }
    for index in range(depth):
        block = f"{prefix}encoder.layer.{index}"
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            model.linear(f"{block}.attention.{name}", width, width)
        for name, shape in zip(names[kind], [(width,), (width,), (4 * width, width), (width, 4 * width)], strict=True):
            model.linear(f"{block}.{name}", *shape)
    model.linear(f"{prefix}layernorm", width)
    return model


def vit(depth: int, width: int, heads: int, patch: int = 16, classes: int = 1000, side: int = 224) -> Checkpoint:
    model = _encoder("vit", "vit.", depth, width, heads, patch, side)
    model.linear("classifier", classes, width)
    model.config["architectures"] = ["ViTForImageClassification"]
    model.config["id2label"] = {index: f"class {index}" for index in range(classes)}
    model.preprocessor = {"image_processor_type": "ViTImageProcessor", "size": side}
    return model


def dinov2(depth: int, width: int, heads: int, patch: int = 14, trained_at: int = 518, side: int = 224) -> Checkpoint:
    """It has no head."""
    model = _encoder("dinov2", "", depth, width, heads, patch, trained_at)
    model.shapes["embeddings.mask_token"] = (1, width)
    for index in range(depth):
        for number in (1, 2):
            model.shapes[f"encoder.layer.{index}.layer_scale{number}.lambda1"] = (width,)
    model.config["architectures"] = ["Dinov2Model"]
    model.preprocessor = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": side * 8 // 7},
        "crop_size": {"height": side, "width": side},
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    return model


PUBLISHED = {
    "resnet18": resnet("resnet18", (2, 2, 2, 2), (64, 128, 256, 512)),
    "resnet50": resnet("resnet50", (3, 4, 6, 3), (64, 128, 256, 512)),
    "mobilenetv3_large": mobilenet_v3(),
    "efficientnet_b0": efficientnet(),
    "convnext_tiny": convnext((3, 3, 9, 3), (96, 192, 384, 768)),
    "dinov2_small": dinov2(12, 384, 6),
    "vit_base": vit(12, 768, 12),
}
