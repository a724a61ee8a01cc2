"""timm's and Transformers' own reading of a checkpoint, to compare minidnn's with. Needs PyTorch and both."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

if "cpu" in torch.__version__:  # PyPI's torchvision, which both import, expects these of a CUDA build.
    for _name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{_name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")


@dataclass
class Peer:
    """`prepare` makes a Pillow image a normalised tensor, and `forward` gives the logits, or else the features."""

    model: Any
    prepare: Callable[[Any], Any]
    forward: Callable[[Any], Any]


def folder_of(address: str) -> Path:
    """Where the Hub's cache has a model."""
    from minidnn.formats.hub import files

    weights = files.Repository(address).find(files.WEIGHTS)
    assert weights
    return weights.parent


def load(folder: Path, head: bool = True) -> Peer:
    config = json.loads((folder / "config.json").read_text())
    if "architecture" in config:
        import timm

        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        if not head:
            model.reset_classifier(0)
        return Peer(model, timm.data.create_transform(**timm.data.resolve_model_data_config(model)), model)

    import transformers

    model = getattr(transformers, config["architectures"][0]).from_pretrained(folder).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")

    def forward(x: Any) -> Any:
        if head and hasattr(model, "classifier"):
            return model(x).logits
        return model.base_model(x).last_hidden_state[:, 0]

    return Peer(model, lambda image: processor(image, return_tensors="pt").pixel_values[0], forward)
