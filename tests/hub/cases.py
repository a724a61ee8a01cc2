"""The checkpoints whose outputs, as timm and Transformers compute them, are in expected.json."""

import json
from pathlib import Path

import matplotlib
from PIL import Image

from benchmarks import checkpoints

EXPECTED = Path(__file__).with_name("expected.json")
KEPT = 12  # Of a model's outputs, the largest.

# Odd sides, so that TensorFlow's padding and ResNet-D's pooling have an edge to get wrong.
TINY = {
    "resnet18": checkpoints.resnet("resnet18", (1, 2, 1, 1), (8, 12, 16, 24), classes=5, side=56),
    "resnet50": checkpoints.resnet("resnet50", (2, 1, 1, 1), (4, 8, 8, 12), classes=5, side=56),
    "resnet50d": checkpoints.resnet("resnet50d", (1, 1, 1, 1), (4, 8, 8, 12), classes=5, side=49),
    "mobilenetv3_large": checkpoints.mobilenet_v3("mobilenetv3_large_100", classes=5, side=56),
    "mobilenetv3_small": checkpoints.mobilenet_v3("mobilenetv3_small_050", classes=5, side=56),
    "efficientnet": checkpoints.efficientnet("efficientnet_b0", classes=5, side=56),
    "tf_efficientnet": checkpoints.efficientnet("tf_efficientnet_b0", classes=5, side=56),
    "convnext": checkpoints.convnext((1, 1, 2, 1), (8, 12, 16, 24), classes=5, side=70),
    "vit": checkpoints.vit(2, 32, 2, patch=8, classes=5, side=32),
    "dinov2": checkpoints.dinov2(2, 32, 2, patch=7, trained_at=63, side=28),
}

REAL = [
    "hf://timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "hf://timm/resnet50.a1_in1k@767268603ca0cb0bfe326fa87277f19c419566ef",
    "hf://timm/mobilenetv3_large_100.ra_in1k@96f46a1c52932f27492dff66c72378eb99b443a7",
    "hf://timm/efficientnet_b0.ra_in1k@1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "hf://timm/convnext_tiny.fb_in22k@342f2588bb2ea79d793d0712c9be16ec6ae0149a",
    "hf://facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "hf://google/vit-base-patch16-224@3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
]


def photo():
    """A real photograph of 512x600 pixels, which comes with Matplotlib."""
    with Image.open(Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")) as image:
        return image.convert("RGB")


def expected(name):
    """Some indices of the outputs for the photo, and their values."""
    outputs = json.loads(EXPECTED.read_text())[name]
    return [int(index) for index in outputs], list(outputs.values())
