"""Turns a network's layers into a channels-last PyTorch module with the same first weights.

The module's `forward` is generated straight-line code, so it costs what a hand-written one would.
"""

from typing import Any

import torch
from minidnn.plan.nodes import Convolution, Normalization, Pointwise, Pooling
from torch import fx, nn
from torch.nn import functional

from minidnn.nn.blueprint import Blueprint
from minidnn.nn.init import draw
from minidnn.plan.graph import Value


class _Translator:
    """A flat value is held as [n, c], and any other as [n, c, h, w]."""

    def __init__(self, blueprint: Blueprint, exact: bool) -> None:
        self.exact, self.source = exact, blueprint.graph()
        weights = draw(blueprint.init, self.source, blueprint.seed)
        self.weights = {name: torch.from_numpy(values) for name, values in weights.items()}
        self.graph = fx.Graph()
        self.modules: dict[str, nn.Module] = {}
        self.values = {self.source.input: self.graph.placeholder("x")}
        self.scratch: set[Value] = set()  # Those that no gradient needs, and so may be overwritten.

    def run(self) -> nn.Module:
        readers = [value for node in self.source.nodes for value in node.inputs]
        for node in self.source.nodes:
            self.values[node.y] = getattr(self, type(node).__name__.lower())(node)
            is_sum = isinstance(node, Pointwise) and node.addend and not node.activation
            if (isinstance(node, Convolution | Normalization) or is_sum) and readers.count(node.y) == 1:
                self.scratch.add(node.y)
        self.graph.output(self.read(self.source.output, flat=True))
        return fx.GraphModule(self.modules, self.graph).to(memory_format=torch.channels_last)

    def call(self, function: Any, *arguments: Any) -> fx.Node:
        return (self.graph.call_method if isinstance(function, str) else self.graph.call_function)(function, arguments)

    def apply(self, module: nn.Module, x: fx.Node, **parameters: torch.Tensor | None) -> fx.Node:
        for name, values in parameters.items():
            setattr(module, name, None if values is None else nn.Parameter(values.contiguous()))
        name = f"layer{len(self.modules)}"
        self.modules[name] = module
        return self.graph.call_module(name, (x,))

    def read(self, value: Value, flat: bool) -> fx.Node:
        x = self.values[value]
        if flat and not value.flat:  # In HWC order, which for channels-last memory is free.
            return self.call("flatten", self.call("permute", x, 0, 2, 3, 1), 1)
        return self.call("view", x, -1, value.c, 1, 1) if value.flat and not flat else x

    def convolution(self, node: Convolution) -> fx.Node:
        weight, x = self.weights[node.weight.name], self.read(node.x, node.y.flat)
        bias = self.weights[node.bias.name] if node.bias else None
        if node.y.flat:
            return self.apply(nn.Linear(*weight.shape, device="meta"), x, weight=weight.T, bias=bias)
        window, (top, bottom, left, right) = node.window, _edges(node)
        padding = max(top, bottom), max(left, right)
        # PyTorch pads both edges alike. With a stride, that gives the same shapes and work without a copy.
        if padding != (top, left) and (self.exact or window.stride == 1):
            x, padding = self.call(functional.pad, x, (left, right, top, bottom)), (0, 0)
        conv = nn.Conv2d(node.x.c, node.y.c, (window.h, window.w), window.stride, padding, device="meta")
        return self.apply(conv, x, weight=weight.permute(3, 2, 0, 1), bias=bias)

    def pooling(self, node: Pooling) -> fx.Node:
        x, window, (top, bottom, left, right) = self.read(node.x, flat=False), node.window, _edges(node)
        if node.y.flat:
            pool = (nn.AdaptiveAvgPool2d if node.average else nn.AdaptiveMaxPool2d)(1)
            return self.call("flatten", self.apply(pool, x), 1)
        overhangs = bottom > top or right > left
        if overhangs and window.stride == 1:
            raise ValueError(f"{node.label}: PyTorch cannot pool with more padding on one edge than the other")
        geometry = (window.h, window.w), window.stride, (top, left)
        if node.average:
            return self.apply(nn.AvgPool2d(*geometry, ceil_mode=overhangs, count_include_pad=False), x)
        return self.apply(nn.MaxPool2d(*geometry, ceil_mode=overhangs), x)

    def normalization(self, node: Normalization) -> fx.Node:
        norm = (nn.BatchNorm1d if node.x.flat else nn.BatchNorm2d)(node.x.c, node.norm.epsilon, node.momentum)
        return self.apply(norm, self.values[node.x], weight=self.weights[node.norm.gamma.name])

    def pointwise(self, node: Pointwise) -> fx.Node:
        x, in_place = self.read(node.x, node.y.flat), node.x in self.scratch
        if node.addend:
            return self.call("add_" if in_place else "add", x, self.read(node.addend, node.y.flat))
        if node.activation is None:
            return self.apply(nn.Dropout(node.drop), x)
        if node.activation.name == "arctan":
            return self.call("mul_", self.call("atan", x), 1 / node.activation.parameter)
        modules = {"relu": nn.ReLU(in_place), "tanh": nn.Tanh(), "gelu": nn.GELU(), "silu": nn.SiLU()}
        return self.apply(modules[node.activation.name], x)


def _edges(node: Convolution | Pooling) -> tuple[int, int, int, int]:
    """The padding that the windows reach, at the top, bottom, left and right."""
    window, x, y = node.window, node.x, node.y
    bottom = max((y.h - 1) * window.stride + window.h - window.top - x.h, 0)
    right = max((y.w - 1) * window.stride + window.w - window.left - x.w, 0)
    return window.top, bottom, window.left, right


def translate(blueprint: Blueprint, exact: bool = False) -> nn.Module:
    """Unless `exact`, a strided convolution's uneven padding is made even, as a PyTorch user would have it."""
    if blueprint.loss != "cross_entropy" or blueprint.frozen:
        raise ValueError("only classifiers with no frozen layers have a translation")
    return _Translator(blueprint, exact).run()
