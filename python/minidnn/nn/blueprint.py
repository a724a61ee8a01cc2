"""The arguments that say what a network is, apart from its weights and its device."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np

from minidnn.nn.conv import Conv, Dense
from minidnn.nn.custom_loss import CustomLoss
from minidnn.nn.init import Equalized, Init
from minidnn.nn.layer import Layer, layers_from_data
from minidnn.nn.losses import CrossEntropy, Loss
from minidnn.plan.graph import Graph
from minidnn.plan.values import Variable
from minidnn.util.specs import Spec, SpecError, list_of, refuse, spec_of, whole


def _input_shape(name: str, shape: Any) -> tuple[int, ...]:
    extents: tuple[int, ...] = list_of(whole(1))(name, [shape] if isinstance(shape, int | np.integer) else shape)
    if len(extents) not in (1, 2, 3):
        raise refuse(name, "(height, width, channels) or (features,)", shape)
    return (*extents, 1) if len(extents) == 2 else extents


def _loss(name: str, loss: Any) -> Loss:
    return CustomLoss(loss) if callable(loss) and not isinstance(loss, type) else Loss.from_data(loss)


def _layer_key(name: str, key: Any) -> Any:
    return key if isinstance(key, str) else whole(-(2**31))(name, key)


@dataclass(frozen=True, repr=False)
class Blueprint(Spec):
    title: ClassVar[str] = "Network"

    layers: Annotated[Sequence[Layer], lambda _, layers: layers_from_data(layers)]
    input_shape: Annotated[Sequence[int], _input_shape]
    init: Annotated[Init, spec_of(Init)] = Equalized()  # noqa: RUF009 (specs are immutable)
    loss: Annotated[Loss, _loss] = CrossEntropy()  # noqa: RUF009
    seed: Annotated[int, whole(0, 2**64 - 1)] = 0
    frozen: Annotated[Sequence[int | str], list_of(_layer_key)] = ()

    def graph(self) -> Graph:
        graph = Graph(self.layers, tuple(self.input_shape))
        if graph.output.h * graph.output.w != 1:
            last = graph.top[-1]
            raise SpecError(
                f"layer {last.number}, {last.layer}: the network's output is {graph.output}, not a vector; "
                "end it with Dense or GlobalAvgPool",
                (len(self.layers) - 1,),
            )
        return graph

    def frozen_variables(self, graph: Graph) -> list[Variable]:
        return graph.variables_of([graph.site(layer) for layer in self.frozen])

    def with_outputs(self, outputs: Any) -> tuple[list[Layer], int]:
        """The layers with a head of that size, and its index: their last convolution or dense layer, or a new one."""
        layers = list(self.layers)
        for index, layer in reversed(list(enumerate(layers))):
            if layer.inner or self.loss.task == "features":
                break
            if isinstance(layer, Conv | Dense):
                layers[index] = replace(layer, **{dataclasses.fields(layer)[0].name: outputs})
                return layers, index
        return [*layers, Dense(outputs)], len(layers)
