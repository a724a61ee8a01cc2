"""Transformers' config.json and preprocessor_config.json. A key that a file leaves out has the library's default."""

import logging
from typing import Any

from minidnn.formats.hub.files import Folder
from minidnn.formats.hub.recipe import Recipe, unsupported
from minidnn.formats.hub.vit import Encoder
from minidnn.nn.activations import GELU, ReLU, SiLU
from minidnn.nn.preprocessing import ImageFit
from minidnn.util.specs import list_of, number, whole

PREPROCESSOR = "preprocessor_config.json"

# Dinov2ForImageClassification is absent: its head reads the mean of the patches beside the class token.
_CLASSES = {"vit": ("ViTModel", "ViTForImageClassification"), "dinov2": ("Dinov2Model", "Dinov2Backbone")}
_EPSILONS = {"vit": 1e-12, "dinov2": 1e-6}
_ACTIVATIONS = {"gelu": GELU(), "gelu_python": GELU(), "relu": ReLU(), "silu": SiLU(), "swish": SiLU()}
_LOSSES = {"multi_label_classification": "binary_cross_entropy", "regression": "mse"}
_FILTERS = {2: "bilinear", 3: "bicubic"}  # Pillow's numbers.

_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5},
    "DeiT": {"size": 256, "resample": 3, "image_mean": 0.5, "image_std": 0.5, "do_center_crop": True},
    "Bit": {
        "size": 224,
        "resample": 3,
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
        "do_center_crop": True,
    },
}


def recipe(config: dict[str, Any], folder: Folder) -> Recipe:
    kind = config["model_type"]
    if kind not in _CLASSES:
        raise unsupported(f"the architecture {kind!r} of Transformers")
    for name in config.get("architectures") or ():
        if name not in _CLASSES[kind]:
            raise unsupported(f"the architecture {name!r}")
    activation = config.get("hidden_act", "gelu")
    if activation not in _ACTIVATIONS:
        raise unsupported(f"{kind} with hidden_act={activation!r}")
    for key in ("use_swiglu_ffn", "pruned_heads", "auto_map"):
        if config.get(key):
            raise unsupported(f"{kind} with {key}")

    written = folder.settings(PREPROCESSOR) or _usual_preprocessing(config, folder)
    processor = written.get("image_processor_type") or written.get("feature_extractor_type") or ""
    family = processor.removesuffix("Fast").removesuffix("ImageProcessor").removesuffix("FeatureExtractor")
    family = family or ("ViT" if kind == "vit" else "Bit")
    if family not in _PROCESSORS:
        raise unsupported(f"the preprocessing of {processor}")
    settings = _PROCESSORS[family] | {key: value for key, value in written.items() if value is not None}
    if family == "ViT":
        settings["do_center_crop"] = False  # Older files have the key, which this processor never read.
    pixels, image_fit = _geometry(settings, by_shorter_side=family == "Bit")
    channels = whole(1)("num_channels", config.get("num_channels", 3))
    mean, std = _normalization(settings, channels)
    encoder = Encoder(
        pixels=pixels,
        depth=whole(1, 1000)("num_hidden_layers", config.get("num_hidden_layers", 12)),
        heads=whole(1)("num_attention_heads", config.get("num_attention_heads", 12)),
        epsilon=config.get("layer_norm_eps", _EPSILONS[kind]),
        activation=_ACTIVATIONS[activation],
    )
    return Recipe(
        features=encoder.layers,
        head="classifier",
        input_shape=(*pixels, channels),
        image_fit=image_fit,
        mean=mean,
        std=std,
        labels=config.get("id2label"),
        loss=_LOSSES.get(config.get("problem_type", ""), "cross_entropy"),
    )


def _usual_preprocessing(config: dict[str, Any], folder: Folder) -> dict[str, Any]:
    """That of the family's published models."""
    kind, size = config["model_type"], config.get("image_size", 224)
    logging.getLogger("minidnn").warning(f"{folder.source} has no {PREPROCESSOR}, so it gets the usual one for {kind}")
    if kind == "vit":
        return {"size": size}
    side = min(224, *_sides(size))
    statistics = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
    return {"size": side * 256 // 224, "crop_size": side, **statistics}


def _geometry(settings: dict[str, Any], by_shorter_side: bool) -> tuple[tuple[int, int], ImageFit]:
    size, resample = settings["size"], settings["resample"]
    crop = _sides(settings.get("crop_size", 224)) if settings.get("do_center_crop") else None
    if by_shorter_side and isinstance(size, int):
        size = {"shortest_edge": size}
    if resample in _FILTERS and settings.get("do_resize", True):
        method: Any = _FILTERS[resample]
        if not (isinstance(size, dict) and size.get("shortest_edge")):
            if crop in (None, _sides(size)):
                return _sides(size), ImageFit("stretch", method, depth=8)
        elif crop and crop[0] == crop[1] <= size["shortest_edge"] and not size.get("longest_edge"):
            return crop, ImageFit("crop", method, crop[0] / size["shortest_edge"], depth=8)
    keys = ("do_resize", "size", "resample", "do_center_crop", "crop_size")
    raise unsupported(f"preprocessing with {', '.join(f'{key}={settings[key]}' for key in keys if key in settings)}")


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size["height"], size["width"]
    height, width = list_of(whole(1))("the image's size", (size, size) if isinstance(size, int) else size)
    return height, width


def _normalization(settings: dict[str, Any], channels: int) -> tuple[list[float], list[float]]:
    """Rescaling and normalising, as one mean and deviation for each channel."""
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    factor = number(0, above=True)("rescale_factor", factor)

    def in_pixels(values: Any) -> list[float]:
        return [value / factor for value in (values if isinstance(values, list | tuple) else [values] * channels)]

    if not settings.get("do_normalize", True):
        return in_pixels(0), in_pixels(1)
    return in_pixels(settings["image_mean"]), in_pixels(settings["image_std"])
