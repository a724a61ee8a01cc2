"""An engine that knows all that a model file holds. Everything below `Network` works on one of these."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import _native
from minidnn.engine import devices
from minidnn.engine.devices import Backend
from minidnn.engine.engine import Engine
from minidnn.engine.samples import Samples
from minidnn.engine.step import Derived, HostLossStep, Step
from minidnn.errors import InputError
from minidnn.nn.blueprint import Blueprint
from minidnn.nn.card import Card
from minidnn.nn.custom_loss import CustomLoss
from minidnn.nn.preprocessing import Preprocessing
from minidnn.plan.graph import Graph
from minidnn.plan.program import Plan
from minidnn.plan.values import Variable
from minidnn.util import specs
from minidnn.util.arrays import as_numbers, as_text, column_names, finite_range

type Precision = Literal["auto", "fp32", "bf16"]
type Arrays = dict[str, NDArray[np.float32]]

check_precision = specs.one_of("auto", "fp32", "bf16")


class Model(Engine):
    """Its variables start at zero. `graph` is the blueprint's, where that has been built already."""

    def __init__(
        self, blueprint: Blueprint, backend: Backend, precision: Precision, graph: Graph | None = None
    ) -> None:
        graph = graph or blueprint.graph()
        names = [graph.site(layer).name for layer in blueprint.frozen]
        self.blueprint = blueprint = replace(blueprint, frozen=names)
        self.backend, self.asked_precision = backend, check_precision("precision", precision)
        self.card, self.preprocessing = Card(), Preprocessing()
        self.joint_version = -1  # The store's, when its variables were last known to be those of every rank.
        device = backend.open(precision == "bf16" or (precision == "auto" and blueprint.loss.task != "numbers"))
        super().__init__(graph, device, blueprint.loss, blueprint.seed, blueprint.frozen_variables(graph))

    @property
    def precision(self) -> Literal["fp32", "bf16"]:
        return "bf16" if self.device.bf16 else "fp32"

    @property
    def outputs(self) -> int:
        return self.graph.output.c

    @property
    def loss_unit(self) -> float:
        """The factor from a step's loss to the targets' units."""
        return self.loss.unit(self.preprocessing.targets) if self.preprocessing.targets else 1.0

    def host_memory(self) -> int:
        """The bytes that are free there."""
        return (self.device if self.device.is_host else devices.cpu(1).open()).free_memory()

    def note(self, **changes: Any) -> None:
        """Change the card."""
        self.set_card(replace(self.card, **changes))

    def set_card(self, card: Card) -> None:
        if card.class_names is not None and len(card.class_names) != self.outputs:
            count = len(card.class_names)
            raise specs.SpecError(f"there are {count:,} class names, but the network has {self.outputs:,} outputs")
        if unknown := set(card.given) - self.graph.variables.keys():
            raise specs.SpecError(f"the network has no parameter {min(unknown)!r}")
        self.card = card

    def preprocess(self, **changes: Any) -> None:
        """Change the preprocessing."""
        self.set_preprocessing(replace(self.preprocessing, **changes))

    def set_preprocessing(self, new: Preprocessing) -> None:
        if new.targets and self.loss.task != "numbers":
            raise specs.SpecError("only a network that predicts numbers has a normalisation of its targets")
        inputs = new.inputs and new.inputs.spread(self.graph.input.c)
        self.preprocessing = replace(new, inputs=inputs, targets=new.targets and new.targets.spread(self.outputs))
        self.normalize_input(inputs)

    def variables(self, statistics: bool = False) -> list[Variable]:
        return [v for v in self.graph.variables.values() if (v.role == "statistic") == statistics]

    def state(self) -> Arrays:
        """Copies of the parameters and the statistics."""
        return self.store.read(self.graph.variables.values())

    def give(self, values: Mapping[str, ArrayLike]) -> None:
        """Set variables from outside. A statistic that still has its first value was never trained."""
        checked, variables = self.check_variables(values), self.graph.variables
        self.store.write(checked)
        given = {name for name in self.card.given if name not in checked}
        for name, array in checked.items():
            is_statistic = variables[name].role == "statistic"
            if (array != variables[name].fill).any() if is_statistic else not self.card.calibrated:
                given.add(name)
        if given != set(self.card.given):
            self.note(given=sorted(given))

    def twin(self, frozen: Iterable[str] | None = None, precision: Precision = "fp32") -> "Model":
        """A copy with the same graph, and no optimiser's state."""
        blueprint = self.blueprint if frozen is None else replace(self.blueprint, frozen=list(frozen))
        twin = Model(blueprint, self.backend, precision, self.graph)
        with self.lock:
            twin.store.write(self.state())
            twin.card, twin.step = self.card, self.step
            twin.set_preprocessing(self.preprocessing)
        return twin

    def check_inputs(self, x: Any, name: str = "x") -> Samples:
        """`x` may be samples of a later value of the graph, such as features that were computed once."""
        samples = x if isinstance(x, Samples) else Samples(self.own_columns(x, name), self.graph.input, name)
        known = self.preprocessing.inputs
        if known and samples.value is self.graph.input:
            samples.origin = None
            if not samples.value.flat:
                samples.check_scale(known)
            samples.origin = known.origin
        return samples

    def check_targets(self, y: Any, samples: Samples, name: str = "y") -> NDArray[Any]:
        samples.require_some()
        if self.loss.task == "classes" and (labels := as_text(y)) is not None:
            y = self.class_numbers(labels, name)
        elif (columns := column_names(y)) and sorted(columns) == sorted(self.card.class_names or ()):
            y = y[list(self.card.class_names or ())]
        return self.loss.check_targets(y, samples.count, self.outputs, name)

    def encode(self, targets: NDArray[Any]) -> NDArray[Any]:
        """Checked targets, as the loss's op takes them."""
        if scale := self.preprocessing.targets:
            targets = (targets - scale.mean) / scale.std
        return np.ascontiguousarray(targets, np.float32 if targets.dtype.kind == "f" else None)

    def decode(self, outputs: NDArray[Any]) -> NDArray[np.float64]:
        """The last layer's outputs, in the targets' units and at the model's temperature."""
        decoded = np.divide(outputs, self.card.temperature, dtype=np.float64)
        scale = self.preprocessing.targets
        return np.asarray(decoded * scale.std + scale.mean if scale else decoded)

    def check_variables(self, values: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        if not isinstance(values, Mapping):
            raise specs.refuse("the parameters", "a mapping from names to arrays", values)
        checked, variables = {}, self.graph.variables
        for name, value in values.items():
            if name not in variables:
                raise InputError(f"the network has no parameter {name!r}{specs.suggest(name, variables)}")
            checked[name] = array = as_numbers(name, value)
            if array.shape != variables[name].shape:
                raise InputError(f"{name} must have shape {variables[name].shape}, not {array.shape}")
            if finite_range(name, array)[0] < 0 and name.endswith(".variance"):
                raise InputError(f"{name} has a negative value")
        return checked

    def require_all(self, values: Mapping[str, Any]) -> None:
        if missing := [name for name in self.graph.variables if name not in values]:
            raise InputError(f"there are no values for {missing[0]}")

    def own_columns(self, x: Any, name: str) -> Any:
        """A data frame's columns go by name, in whatever order they come."""
        known, columns = list(self.card.feature_names or ()), column_names(x)
        if not known or not columns or columns == known:
            return x
        if missing := set(known) - set(columns):
            raise InputError(f"{name} has no column {min(missing)!r}, which the network was trained on")
        return x[known]

    def class_numbers(self, labels: NDArray[Any], name: str) -> NDArray[Any]:
        if self.card.class_names is None:
            raise InputError(f"{name} holds text, and the network has no class_names to match it with; set them")
        numbers = {label: number for number, label in enumerate(self.card.class_names)}
        try:
            return np.reshape([numbers[label] for label in labels.ravel().tolist()], labels.shape)
        except KeyError as error:
            label = error.args[0][:100]
            raise InputError(f"{name}: the network has no class {label!r}{specs.suggest(label, numbers)}") from None

    def _bind(self, plan: Plan, buffers: Mapping[str, _native.Buffer], derived: list[Derived]) -> Step:
        loss, task = self.loss, plan.task
        if not isinstance(loss, CustomLoss) or not task.mode.backward or task.given_gradient or not task.rows:
            return super()._bind(plan, buffers, derived)
        model = weakref.proxy(self)  # A cycle through its own cache would keep the device's memory until a collection.
        return HostLossStep(
            *(self.device, self.store, plan, buffers, derived),
            loss=lambda outputs, targets: loss.differentiate(outputs, targets, model.preprocessing.targets),
        )


class Front(Protocol):
    """What users hold, and hand to the trainer and the tools: a `Network`."""

    _model: Model


def model_of(net: Front) -> Model:
    return net._model
