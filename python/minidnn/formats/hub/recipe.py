"""What a model's configuration says, before its weights are fetched."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from minidnn.errors import InputError
from minidnn.formats.hub.tensors import Tensors
from minidnn.nn.layer import Layer
from minidnn.nn.preprocessing import ImageFit

FAMILIES = "timm's ResNet, MobileNetV3, EfficientNet and ConvNeXt, and Transformers' ViT and DINOv2"


@dataclass(frozen=True)
class Recipe:
    """`features` makes the layers before the head, and `head` is the module that follows them, if the weights have it.

    `mean` and `std` are for pixels of 0 to 255, and `labels` is a list of names or a mapping from their indices.
    """

    features: Callable[[Tensors], list[Layer]]
    head: str
    input_shape: tuple[int, int, int]
    image_fit: ImageFit
    mean: list[float]
    std: list[float]
    labels: Any
    loss: str = "cross_entropy"
    licence: str | None = None

    def class_names(self, outputs: int) -> list[str] | None:
        """A class with no name has its index for one. ImageNet has two called "crane", so a repeat gains its index."""
        if not self.labels:
            return None
        pairs = self.labels.items() if isinstance(self.labels, Mapping) else enumerate(self.labels)
        given = {int(index): str(name) for index, name in pairs}
        if not all(0 <= index < outputs for index in given):
            raise InputError(f"its config names {max(given) + 1:,} classes, but its head has {outputs:,} outputs")
        names = [given.get(index) or str(index) for index in range(outputs)]
        counts = Counter(names)
        return [f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)]


def unsupported(what: str) -> InputError:
    return InputError(f"minidnn cannot compute {what}; choose a model from {FAMILIES} (see docs/pretrained.md)")
