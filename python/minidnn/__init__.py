"""A small, fast deep-learning framework with hand-written CUDA and SIMD kernels."""

import importlib
from typing import TYPE_CHECKING

from minidnn.errors import DeviceError, DivergenceError, InputError, MinidnnError, OutOfMemoryError
from minidnn.network import Network, load
from minidnn.nn.activations import (
    GELU,
    Activation,
    Arctan,
    HardSigmoid,
    HardSwish,
    LeakyReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Tanh,
)
from minidnn.nn.attention import Attention
from minidnn.nn.batch_norm import BatchNorm
from minidnn.nn.conv import Conv, Dense
from minidnn.nn.custom_loss import CustomLoss
from minidnn.nn.depthwise_conv import DepthwiseConv
from minidnn.nn.elementwise import Elementwise
from minidnn.nn.init import Calibrated, Equalized, He, Init, Xavier
from minidnn.nn.layer import Layer
from minidnn.nn.layer_norm import LayerNorm
from minidnn.nn.losses import Metrics
from minidnn.nn.orthogonal import Orthogonal
from minidnn.nn.pointwise import Dropout
from minidnn.nn.pool import AvgPool, GlobalAvgPool, GlobalMaxPool, MaxPool
from minidnn.nn.position_embedding import ClassToken, PatchEmbedding, PositionEmbedding
from minidnn.nn.preprocessing import ImageFit, Normalization
from minidnn.nn.residual import Residual
from minidnn.nn.scale import ChannelScale, SqueezeExcite
from minidnn.training.history import Epoch, History
from minidnn.training.optimizers import SGD, AdamW, Optimizer
from minidnn.training.schedules import Constant, Cosine, Drops, OneCycle, Plateau, Schedule
from minidnn.training.settings import Augment, Settings
from minidnn.training.trainer import Trainer

# Every layer that minidnn.nn defines is public, whether or not it is imported above for editors and type checkers.
globals().update((layer.__name__, layer) for layer in Layer.kinds.values())

__all__ = [
    "GELU",
    "SGD",
    "Activation",
    "AdamW",
    "Arctan",
    "Attention",
    "Augment",
    "AvgPool",
    "BatchNorm",
    "Calibrated",
    "ChannelScale",
    "ClassToken",
    "Constant",
    "Conv",
    "Cosine",
    "CustomLoss",
    "Dense",
    "DepthwiseConv",
    "DeviceError",
    "DivergenceError",
    "Dropout",
    "Drops",
    "Elementwise",
    "Epoch",
    "Equalized",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GradientFlow",
    "HardSigmoid",
    "HardSwish",
    "He",
    "History",
    "ImageFit",
    "Init",
    "InputError",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "MaxPool",
    "Metrics",
    "MinidnnError",
    "Network",
    "Normalization",
    "OneCycle",
    "Optimizer",
    "Orthogonal",
    "OutOfMemoryError",
    "PatchEmbedding",
    "Plateau",
    "PositionEmbedding",
    "ReLU",
    "Residual",
    "Schedule",
    "Settings",
    "SiLU",
    "Sigmoid",
    "SqueezeExcite",
    "Tanh",
    "Trainer",
    "Xavier",
    "beta_for_drop",
    "data",
    "gradient_flow",
    "load",
    "models",
    "ops",
    "plot_flows",
    "with_activation",
]
__all__ += [layer.__name__ for layer in Layer.kinds.values() if layer.__name__ not in __all__]

if TYPE_CHECKING:
    from minidnn import data, models, ops
    from minidnn.study.beta import beta_for_drop
    from minidnn.study.flow import GradientFlow, gradient_flow, plot_flows, with_activation
else:
    _HOMES = {"beta_for_drop": "study.beta"}
    _HOMES |= dict.fromkeys(("GradientFlow", "gradient_flow", "plot_flows", "with_activation"), "study.flow")

    def __getattr__(name: str) -> object:
        """These bring in other libraries or are seldom needed, so they load when first used."""
        if name in ("data", "models", "ops"):
            return importlib.import_module(f"minidnn.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"minidnn.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'minidnn' has no attribute {name!r}")
