"""timm's config.json: an architecture's name, the arguments that change it, and its preprocessing."""

import math
import re
from collections.abc import Callable
from typing import Any

from minidnn.formats.hub import convnets
from minidnn.formats.hub.recipe import Recipe, unsupported
from minidnn.formats.hub.tensors import Tensors
from minidnn.nn.layer import Layer
from minidnn.nn.preprocessing import ImageFit
from minidnn.util.specs import list_of, number, whole

_CONVNEXT_SIZES = "atto|femto|pico|nano|tiny|small|base|large|xlarge|xxlarge"

# Names are matched whole: some variants, such as those with another normalisation, have the same tensors.
_FAMILIES: list[tuple[str, Callable[[Tensors, re.Match[str]], list[Layer]], str]] = [
    (r"(se)?resnet\d+[cdst]?|wide_resnet\d+_2", convnets.resnet, "fc"),
    (r"(?P<tf>tf_)?mobilenetv3_(?P<size>large|small)(?P<minimal>_minimal)?_\d+d?", convnets.mobilenet_v3, "classifier"),
    (r"(?P<tf>tf_)?efficientnet_b[0-8]", convnets.efficientnet, "classifier"),
    (rf"convnext_(?P<size>{_CONVNEXT_SIZES})(_ols|_hnf|_mlp)?", convnets.convnext, "head.fc"),
]

# Arguments whose effect shows in the tensors, or only in training.
_HARMLESS_ARGUMENTS = {
    *("in_chans", "num_classes", "layers", "channels", "stem_width", "stem_type", "base_width", "avg_down"),
    *("channel_multiplier", "depth_multiplier", "depths", "dims", "kernel_sizes", "conv_mlp", "conv_bias"),
    *("ls_init_value", "head_hidden_size", "head_norm_first", "head_init_scale", "zero_init_last", "bn_momentum"),
    *("drop_rate", "drop_path_rate", "drop_block_rate"),
}
_USUAL_ARGUMENTS = {"global_pool": "avg", "output_stride": 32}


def recipe(config: dict[str, Any]) -> Recipe:
    architecture = config["architecture"]
    settings = config.get("pretrained_cfg", config)  # Older files have no such section.
    for pattern, features, head in _FAMILIES:  # noqa: B007
        if name := re.fullmatch(pattern, architecture.partition(".")[0]):
            break
    else:
        raise unsupported(f"the architecture {architecture!r}")

    arguments = {"global_pool": config.get("global_pool", "avg"), **(config.get("model_args") or {})}
    for key, value in arguments.items():
        if key not in _HARMLESS_ARGUMENTS and (key, value) not in _USUAL_ARGUMENTS.items():
            raise unsupported(f"{architecture} with {key}={value!r}")
    if settings.get("label_offset"):
        raise unsupported(f"{architecture} with a label_offset")

    channels, height, width = list_of(whole(1))("input_size", settings.get("input_size", (3, 224, 224)))
    return Recipe(
        features=lambda tensors: features(tensors, name),
        head=head,
        input_shape=(height, width, channels),
        image_fit=_image_fit(settings, height, width),
        mean=[255 * value for value in settings.get("mean", (0.485, 0.456, 0.406))],
        std=[255 * value for value in settings.get("std", (0.229, 0.224, 0.225))],
        labels=_labels(settings | config),
        licence=settings.get("license"),
    )


def _image_fit(settings: dict[str, Any], height: int, width: int) -> ImageFit:
    mode, method = settings.get("crop_mode", "center"), settings.get("interpolation", "bicubic")
    share = number(0.1, 10)("crop_pct", settings.get("crop_pct", 0.875))
    if method in ("bilinear", "bicubic"):
        if mode == "squash" and share == 1:
            return ImageFit("stretch", method, depth=8)
        if mode == "center" and share <= 1:
            side = min(height, width)
            return ImageFit("crop", method, side / math.floor(side / share), depth=8)
    raise unsupported(f"preprocessing with crop_mode={mode!r}, crop_pct={share} and interpolation={method!r}")


def _labels(config: dict[str, Any]) -> dict[Any, Any]:
    """A name may be a code, such as WordNet's, that has a description."""
    names = config.get("label_names") or config.get("labels") or config.get("id2label") or {}
    descriptions = config.get("label_descriptions") or {}
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {index: descriptions.get(name, name) for index, name in pairs}
