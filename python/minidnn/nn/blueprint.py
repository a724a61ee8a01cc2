"""The arguments that say what a network is, apart from its weights and its device."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np

from minidnn.nn.init import Equalized, Init
from minidnn.nn.layer import Conv, Dense, Layer, layers_from_data
from minidnn.plan.graph import Graph, Variable
from minidnn.plan.program import Loss
from minidnn.util.specs import Spec, SpecError, list_of, one_of, refuse, spec_of, whole


def _input_shape(name: str, shape: Any) -> tuple[int, ...]:
    extents: tuple[int, ...] = list_of(whole(1))(name, [shape] if isinstance(shape, int | np.integer) else shape)
    if len(extents) not in (1, 2, 3):
        raise refuse(name, "(height, width, channels) or (features,)", shape)
    return (*extents, 1) if len(extents) == 2 else extents


def _layer_key(name: str, key: Any) -> Any:
    return key if isinstance(key, str) else whole(-(2**31))(name, key)


@dataclass(frozen=True, repr=False)
class Blueprint(Spec):
    title: ClassVar[str] = "Network"

    layers: Annotated[Sequence[Layer], lambda _, layers: layers_from_data(layers)]
    input_shape: Annotated[Sequence[int], _input_shape]
    init: Annotated[Init, spec_of(Init)] = Equalized()  # noqa: RUF009 (specs are immutable)
    loss: Annotated[Loss, one_of("cross_entropy", "mse")] = "cross_entropy"
    seed: Annotated[int, whole(0, 2**64 - 1)] = 0
    frozen: Annotated[Sequence[int | str], list_of(_layer_key)] = ()

    def graph(self) -> Graph:
        return Graph(self.layers, tuple(self.input_shape))

    def frozen_variables(self, graph: Graph) -> list[Variable]:
        return graph.variables_of([graph.site(layer) for layer in self.frozen])

    def with_outputs(self, outputs: Any) -> tuple[list[Layer], int]:
        """The layers with their last convolution or dense layer resized, and that layer's index."""
        layers = list(self.layers)
        for index, layer in reversed(list(enumerate(layers))):
            if isinstance(layer, Conv | Dense):
                layers[index] = replace(layer, **{dataclasses.fields(layer)[0].name: outputs})
                return layers, index
            if layer.inner:
                break
        raise SpecError("the network does not end in a convolution or dense layer that could be resized")


def check_class_names(names: Any, outputs: int | None = None) -> tuple[str, ...]:
    def text(name: str, value: Any) -> str:
        if not isinstance(value, str):
            raise refuse(name, "text", value)
        return str(value)

    checked: tuple[str, ...] = list_of(text)("the class names", names)
    if outputs is not None and len(checked) != outputs:
        raise SpecError(f"there are {len(checked):,} class names, but the network has {outputs:,} outputs")
    if repeated := [name for name, count in Counter(checked).items() if count > 1]:
        raise SpecError(f"the class name {repeated[0]!r} is there twice")
    return checked
