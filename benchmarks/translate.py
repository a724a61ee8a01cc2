"""Writes a network out as the PyTorch code that one would write by hand, with its weights in PyTorch's layouts.

This needs no PyTorch, so the code can be read anywhere: `print(translate(blueprint).source)`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from minidnn.nn.blueprint import Blueprint
from minidnn.plan.graph import Site

type Array = NDArray[np.float32]

# The order of a tensor's axes. Memory is channels-last in all, so going from one to another copies nothing.
type Axes = Literal["nchw", "nhwc", "nc"]

# The formula of `x` and the layer's parameter `p`, and the one that overwrites x, where PyTorch has such.
ACTIVATIONS = {
    "arctan": ("{x}.atan().mul_(1 / {p})", None),
    "relu": ("F.relu({x})", "F.relu({x}, inplace=True)"),
    "tanh": ("{x}.tanh()", None),
    "gelu": ("F.gelu({x})", None),
    "silu": ("F.silu({x})", "F.silu({x}, inplace=True)"),
    "sigmoid": ("{x}.sigmoid()", None),
    "hard_sigmoid": ("F.hardsigmoid({x})", None),
    "hard_swish": ("F.hardswish({x})", "F.hardswish({x}, inplace=True)"),
    "leaky_relu": ("F.leaky_relu({x}, {p})", "F.leaky_relu({x}, {p}, inplace=True)"),
}


@dataclass(frozen=True)
class Translation:
    """`source` defines `forward(self, x)`, where `F` is torch.nn.functional and x is [n, c, h, w] or [n, c]."""

    source: str
    layouts: Mapping[str, Callable[[Array], Array]]  # For each variable, the way to PyTorch's layout.


def attribute(variable: str) -> str:
    """The name under which the code looks for a variable on `self`."""
    return variable.replace(".", "_")


def translate(blueprint: Blueprint, exact: bool = False) -> Translation:
    """If `exact`, it is for comparing results: there is no dropout, and uneven padding stays uneven.

    Otherwise a strided convolution's padding is made even, as a PyTorch user would have it, which saves a copy.
    """
    if blueprint.loss.kind != "cross_entropy" or blueprint.frozen:
        raise ValueError("only classifiers with no frozen layers have a translation")
    graph = blueprint.graph()
    writer = _Writer(graph.sites, set(graph.variables), exact)
    y = writer.chain("", _Tensor("x", "nc" if graph.input.flat else "nchw"))
    lines = ["def forward(self, x):", *writer.lines, f"return {y.read('nc')}"]
    return Translation("\n    ".join(lines) + "\n", writer.layouts)


@dataclass(frozen=True)
class _Tensor:
    name: str
    axes: Axes
    spare: bool = False  # Whether it may be overwritten: nothing else reads it, not even a gradient.

    def read(self, axes: Axes) -> str:
        """The code for it with these axes. As "nc" it is flattened in height, width, channel order."""
        if axes == self.axes:
            return self.name
        if self.axes == "nc":
            return f"{self.name}[:, :, None, None]" if axes == "nchw" else f"{self.name}[:, None, None]"
        if axes == "nc":
            return f"{self.read('nhwc')}.flatten(1)"
        return f"{self.name}.permute({'0, 3, 1, 2' if axes == 'nchw' else '0, 2, 3, 1'})"

    @property
    def channels_last(self) -> Axes:
        return "nc" if self.axes == "nc" else "nhwc"


class _Writer:
    """Each kind of layer has the method of that name."""

    def __init__(self, sites: Sequence[Site], variables: set[str], exact: bool) -> None:
        self.sites, self.variables, self.exact = sites, variables, exact
        self.lines: list[str] = []
        self.layouts: dict[str, Callable[[Array], Array]] = {}
        self.target = "x"  # Each branch has one name, so that a tensor is freed as soon as it has been read.

    def chain(self, scope: str, x: _Tensor) -> _Tensor:
        for site in self.sites:
            if site.name.rpartition(".")[0] == scope:
                kind = site.layer.kind
                if kind not in ACTIVATIONS and not hasattr(self, kind):
                    raise ValueError(f"layer {site.number}, {site.layer}: it has no translation")
                x = self.activate(site.layer, x) if kind in ACTIVATIONS else getattr(self, kind)(site, site.layer, x)
        return x

    def assign(self, code: str, axes: Axes, spare: bool = False, name: str | None = None) -> _Tensor:
        self.lines.append(f"{name or self.target} = {code}")
        return _Tensor(name or self.target, axes, spare)

    def variable(self, name: str, layout: Callable[[Array], Array] = lambda values: values) -> str:
        if name not in self.variables:
            return "None"
        self.layouts[name] = layout
        return f"self.{attribute(name)}"

    def linear(self, name: str, x: str) -> str:
        weight = self.variable(f"{name}.weight", lambda w: w.reshape(-1, w.shape[-1]).T)
        return f"F.linear({x}, {weight}, {self.variable(f'{name}.bias')})"

    def convolve(self, site: Site, x: str, options: str, layout: Callable[[Array], Array]) -> str:
        weight, bias = self.variable(f"{site.name}.weight", layout), self.variable(f"{site.name}.bias")
        return f"F.conv2d({x}, {weight}, {bias}, {options})"

    def padded(self, site: Site, layer: Any, x: _Tensor) -> tuple[str, str]:
        """A convolution's input and options. PyTorch pads opposite edges alike."""
        top, bottom, left, right = _edges(site, layer)
        code, padding = x.read("nchw"), (max(top, bottom), max(left, right))
        if padding != (top, left) and (self.exact or layer.stride == 1):
            code, padding = f"F.pad({code}, {left, right, top, bottom})", (0, 0)
        return code, f"stride={layer.stride}, padding={padding}"

    def activate(self, layer: Any, x: _Tensor, name: str | None = None) -> _Tensor:
        copying, in_place = ACTIVATIONS[layer.kind]
        formula = in_place if in_place and x.spare else copying
        return self.assign(formula.format(x=x.name, p=layer.parameter), x.axes, name=name)

    def conv(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        if x.axes == "nhwc" and (layer.size, layer.stride, *_edges(site, layer)) == (1, 1, 0, 0, 0, 0):
            return self.assign(self.linear(site.name, x.name), "nhwc", spare=True)
        return self.assign(self.convolve(site, *self.padded(site, layer, x), _filters), "nchw", spare=True)

    def depthwise_conv(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        code, options = self.padded(site, layer, x)
        code = self.convolve(site, code, f"{options}, groups={site.input.c}", lambda w: _filters(w[:, :, None]))
        return self.assign(code, "nchw", spare=True)

    def dense(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        return self.assign(self.linear(site.name, x.read("nc")), "nc", spare=True)

    def max_pool(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        return self.assign(f"F.max_pool2d({x.read('nchw')}, {_pooling(site, layer)})", "nchw")

    def avg_pool(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        return self.assign(f"F.avg_pool2d({x.read('nchw')}, {_pooling(site, layer)}, count_include_pad=False)", "nchw")

    def global_max_pool(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        return self.assign(f"F.adaptive_max_pool2d({x.read('nchw')}, 1).flatten(1)", "nc")

    def global_avg_pool(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        return self.assign(f"F.adaptive_avg_pool2d({x.read('nchw')}, 1).flatten(1)", "nc")

    def dropout(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        return x if self.exact else self.assign(f"F.dropout({x.name}, {layer.p}, self.training)", x.axes)

    def batch_norm(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        axes: Axes = "nc" if x.axes == "nc" else "nchw"
        vectors = ", ".join(self.variable(f"{site.name}.{part}") for part in ("mean", "variance", "weight", "bias"))
        code = f"F.batch_norm({x.read(axes)}, {vectors}, self.training, {layer.momentum}, {layer.epsilon})"
        return self.assign(code, axes, spare=True)

    def layer_norm(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        vectors = ", ".join(self.variable(f"{site.name}.{part}") for part in ("weight", "bias"))
        code = f"F.layer_norm({x.read(x.channels_last)}, ({site.input.c},), {vectors}, {layer.epsilon})"
        return self.assign(code, x.channels_last, spare=True)

    def channel_scale(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        code = f"{x.read(x.channels_last)} * {self.variable(f'{site.name}.weight')}"
        return self.assign(code, x.channels_last, spare=True)

    def squeeze_excite(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        gate = self.assign(f"{x.read('nchw')}.mean((2, 3))", "nc", name="gate")
        for dense, activation in (("dense1", layer.activation), ("dense2", layer.gate)):
            gate = self.assign(self.linear(f"{site.name}.{dense}", gate.name), "nc", spare=True, name="gate")
            gate = self.activate(activation, gate, "gate")
        return self.assign(f"{x.name} * {gate.read(x.axes)}", x.axes, spare=True)

    def patch_embedding(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        patches = self.convolve(site, x.read("nchw"), f"stride={layer.size}", _filters)
        return self.assign(f"{patches}.flatten(2).transpose(1, 2)[:, None]", "nhwc")

    def position_embedding(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        tokens = x.read("nhwc")
        if layer.class_token:
            token = self.variable(f"{site.name}.token")
            tokens = f"torch.cat([{token}.expand(len({x.name}), 1, 1, -1), {tokens}], 2)"
        return self.assign(f"{tokens} + {self.variable(f'{site.name}.positions')}", "nhwc", spare=True)

    def attention(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        tokens, channels = site.input.h * site.input.w, site.input.c
        heads = f"view(-1, {tokens}, 3, {layer.heads}, {channels // layer.heads}).permute(2, 0, 3, 1, 4)"
        x = self.assign(f"{self.linear(f'{site.name}.conv1', x.read('nhwc'))}.{heads}", "nhwc")
        x = self.assign(f"F.scaled_dot_product_attention(*{x.name}.unbind(0)).transpose(1, 2)", "nhwc")
        merged = f"{x.name}.reshape(-1, {site.input.h}, {site.input.w}, {channels})"
        return self.assign(self.linear(f"{site.name}.conv2", merged), "nhwc", spare=True)

    def class_token(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        return self.assign(f"{x.read('nhwc')}[:, 0, 0]", "nc")

    def residual(self, site: Site, layer: Any, x: _Tensor) -> _Tensor:
        outer, x = self.target, replace(x, spare=False)
        self.target = f"{outer}_body"
        body = self.chain(site.name, x)
        self.target = f"{outer}_skip"
        skip = self.chain(f"{site.name}.shortcut", x)
        self.target = outer
        axes: Axes = "nc" if site.output.flat else "nchw" if skip.axes == "nc" else skip.axes
        # Adding into a view would make autograd copy its whole base.
        in_place = body.spare and body.axes == axes != "nhwc"
        code = f"{body.name}.add_({skip.read(axes)})" if in_place else f"{body.read(axes)} + {skip.read(axes)}"
        y = self.assign(code, axes, spare=True)
        if finished := sorted({body.name, skip.name} - {x.name}):
            self.lines.append(f"del {', '.join(finished)}")
        return y


def _filters(weight: Array) -> Array:
    return weight.transpose(3, 2, 0, 1)


def _edges(site: Site, layer: Any) -> tuple[int, int, int, int]:
    """The padding that the windows reach, at the top, bottom, left and right."""
    edges = []
    for inputs, outputs in ((site.input.h, site.output.h), (site.input.w, site.output.w)):
        total = max((outputs - 1) * layer.stride + layer.size - inputs, 0)
        before = total // 2 if layer.padding == "same" else layer.padding
        edges += [before, max(total - before, 0)]
    top, bottom, left, right = edges
    return top, bottom, left, right


def _pooling(site: Site, layer: Any) -> str:
    top, bottom, left, right = _edges(site, layer)
    overhangs = bottom > top or right > left
    if overhangs and layer.stride == 1:
        raise ValueError(f"{site.name}: PyTorch cannot pool with more padding on one edge than the other")
    return f"{layer.size}, {layer.stride}, {top, left}, ceil_mode={overhangs}"
