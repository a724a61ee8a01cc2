"""The network: the object that users hold."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import parallel
from minidnn.diagnostics.summary import Summary, summarize
from minidnn.engine import samples as arrays
from minidnn.engine.devices import Backend
from minidnn.engine.engine import Engine
from minidnn.engine.inference import Inference, Metrics
from minidnn.engine.samples import Samples
from minidnn.errors import InputError
from minidnn.formats import modelfile
from minidnn.nn.blueprint import Blueprint, check_class_names
from minidnn.nn.init import Equalized, Init, draw
from minidnn.nn.layer import Layer
from minidnn.nn.preprocessing import InputNormalization
from minidnn.plan.graph import Variable
from minidnn.plan.program import Loss, Task
from minidnn.training.history import History
from minidnn.training.optimizers import SGD, Optimizer
from minidnn.training.schedules import Constant, Schedule
from minidnn.training.settings import Augment, Settings
from minidnn.training.trainer import Callback, Trainer, diverged
from minidnn.util import specs
from minidnn.util.files import StrPath

Precision = Literal["auto", "fp32", "bf16"]
Arrays = dict[str, NDArray[np.float32]]

_batch_size = specs.optional(specs.whole(1))


class Network:
    """A list of layers with its weights and its input's normalisation, on one device. Safe to share among threads.

    `input_shape` is (height, width, channels) or (features,). `frozen` lists the layers, by index or name, that
    training leaves alone. `weights` replaces the first draw, and must name every parameter and statistic.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        input_shape: Sequence[int] | int,
        *,
        init: Init = Equalized(),  # noqa: B008 (specs are immutable)
        loss: Loss = "cross_entropy",
        device: str | Backend = "auto",
        precision: Precision = "auto",
        seed: int = 0,
        threads: int | None = None,
        class_names: Sequence[str] | None = None,
        resize: str | None = None,
        frozen: Sequence[int | str] = (),
        flip_average: bool = False,
        weights: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self.blueprint = blueprint = Blueprint(layers, input_shape, init, loss, seed, frozen)  # type: ignore[arg-type]
        self.layers, self.input_shape = tuple(blueprint.layers), tuple(blueprint.input_shape)
        self.init, self.loss, self.seed = blueprint.init, blueprint.loss, blueprint.seed
        self.graph = graph = blueprint.graph()
        self.outputs = graph.output.c
        self.layer_names = tuple(site.name for site in graph.top)
        self.frozen = tuple(graph.site(layer).name for layer in blueprint.frozen)
        self.class_names, self.resize, self.flip_average = class_names, resize, flip_average
        self.calibrated = False  # Whether the initialisation has had its look at data.
        if weights is not None and (missing := [name for name in graph.variables if name not in weights]):
            raise InputError(f"there are no values for {missing[0]}")
        given = None if weights is None else self.check_variables(weights)

        self._asked = specs.one_of("auto", "fp32", "bf16")("precision", precision)
        self.backend = parallel.world().choose(device, specs.optional(specs.whole(1))("threads", threads))
        bf16 = precision == "bf16" or (precision == "auto" and self.loss != "mse")
        opened = self.backend.open(bf16)
        if self.backend.name.startswith("cuda"):
            from minidnn.diagnostics import selfcheck

            selfcheck.quick(self.backend, opened.bf16)
        self.engine = Engine(graph, opened, self.loss, self.seed, blueprint.frozen_variables(graph))
        self.engine.store.write(draw(self.init, graph, self.seed) if given is None else given)
        self.inference = Inference(self.engine)
        self._twin: tuple[Engine, int] | None = None

    def __repr__(self) -> str:
        rows = [f"  {site.name}: {site.layer} -> {site.output}" for site in self.graph.top]
        count = sum(variable.size for variable in self._variables())
        head = f"Network on {self.device} in {self.precision}, {count:,} parameters, input {self.graph.input}"
        return "\n".join([head, *rows])

    def __reduce__(self) -> Any:
        raise TypeError("a Network cannot be pickled or copied; use net.save(path) and minidnn.load(path)")

    @property
    def device(self) -> str:
        return self.backend.name

    @property
    def device_description(self) -> str:
        return self.engine.device.description

    @property
    def precision(self) -> Literal["fp32", "bf16"]:
        """The one in use. A device with no bf16 arithmetic stays in fp32."""
        return "bf16" if self.engine.device.bf16 else "fp32"

    @property
    def step(self) -> int:
        """How many training steps it has taken."""
        return self.engine.step

    @property
    def normalization(self) -> InputNormalization | None:
        """None until `adapt`, `fit` or `train_step` sets it."""
        return self.engine.normalization

    @property
    def class_names(self) -> Sequence[str] | None:
        return self._class_names

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        self._class_names = None if names is None else check_class_names(names, self.outputs)

    @property
    def resize(self) -> str | None:
        """The name of the rule that fitted the training images to the input."""
        return self._resize

    @resize.setter
    def resize(self, rule: str | None) -> None:
        if not isinstance(rule, str | None):
            raise specs.refuse("resize", "the name of a rule", rule)
        self._resize = rule

    @property
    def flip_average(self) -> bool:
        """Whether predictions are, by default, the mean over each image and its mirror image."""
        return self._flip_average

    @flip_average.setter
    def flip_average(self, value: bool) -> None:
        self._flip_average = specs.flag("flip_average", value)

    def summary(self, batch_size: int = 64) -> Summary:
        """Each layer's shape, parameters and FLOPs, and the memory needed."""
        return summarize(self.layers, self.input_shape, batch_size)

    def parameters(self) -> Arrays:
        """Copies of the trainable arrays, in layer order."""
        with self.engine.lock:
            return self.engine.store.read(self._variables())

    def statistics(self) -> Arrays:
        """Copies of batch normalisation's running means and variances."""
        with self.engine.lock:
            return self.engine.store.read(self._variables(statistics=True))

    def set_parameters(self, values: Mapping[str, ArrayLike]) -> None:
        """Replace any of the parameters and statistics. If one is wrong, none changes."""
        checked = self.check_variables(values)
        with self.engine.lock:
            self.engine.store.write(checked)

    def adapt(self, x: ArrayLike, y: ArrayLike | None = None) -> None:
        """Set the normalisation from these inputs. With `y`, also let the initialisation look at the data."""
        samples = Samples(x, self.graph.input)
        samples.require_some()
        targets = None if y is None else self.check_targets(y, samples)
        with self.engine.lock:
            self.engine.set_normalization(InputNormalization.measure(samples, self.graph.input.c))
            if targets is not None:
                self.meet(samples, targets)

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        epochs: int | Literal["auto"] = 1,
        batch_size: int = 64,
        optimizer: Optimizer = SGD(),  # noqa: B008
        schedule: Schedule = Constant(),  # noqa: B008
        validation: tuple[ArrayLike, ArrayLike] | None = None,
        augment: Augment | None = None,
        label_smoothing: float = 0.0,
        class_weights: Sequence[float] | Literal["balanced"] | None = None,
        average: float | None = None,
        patience: int | None = None,
        shuffle: bool = True,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
    ) -> History:
        """Train. `Settings` explains the arguments, and `Trainer` can also save and resume a run."""
        settings = Settings(
            epochs, batch_size, optimizer, schedule, augment, label_smoothing, class_weights, average, patience, shuffle
        )
        return Trainer(self, x, y, settings, validation=validation, callbacks=callbacks, progress=progress).run()

    def train_step(self, x: ArrayLike, y: ArrayLike, optimizer: Optimizer) -> float:
        """One update on this batch. Returns its mean loss before the update."""
        samples = self.check_inputs(x)
        targets = self.check_targets(y, samples)
        optimizer = Optimizer.from_data(optimizer)
        engine = self.engine
        with engine.lock:
            engine.use_optimizer(optimizer)
            task = Task("train", samples.count, samples.dtype, samples.channels, optimizer=_without_rate(optimizer))
            step = engine.cached(task)
            self.meet(samples, targets)
            step.write("source", samples.take(slice(None)))
            step.write("targets", targets)
            rates = np.array([optimizer.lr, *optimizer.corrections(engine.updates + 1), 0], np.float32)
            step.start_at(engine.step, rates)
            step.run()
            engine.step += 1
            engine.updates += 1
            loss = float(step.log()[0, 0]) / samples.count
        if not math.isfinite(loss):
            raise diverged(f"the loss became {loss} at step {engine.step:,}", optimizer.lr)
        return loss

    def gradients(self, x: ArrayLike, y: ArrayLike) -> tuple[float, Arrays]:
        """The mean loss and its gradients, without L2 or dropout. Changes nothing; frozen layers' are zero."""
        samples = self.check_inputs(x)
        targets = self.check_targets(y, samples)
        with self.engine.lock:
            engine = self._exact_engine()
            step = engine.cached(Task("gradients", samples.count, samples.dtype, samples.channels))
            step.write("source", samples.take(slice(None)))
            step.write("targets", targets)
            step.run()
            gradients = {variable.name: np.zeros(variable.shape, np.float32) for variable in self._variables()}
            trained = (variable for variable in self._variables() if variable not in engine.layout.frozen)
            return float(step.log()[0, 0]) / samples.count, gradients | engine.store.read(trained, "gradients")

    def predict(
        self, x: ArrayLike, batch_size: int | None = None, flip_average: bool | None = None
    ) -> NDArray[np.float32]:
        """Each sample's class probabilities or, in regression, its outputs."""
        samples, flip = self.check_inputs(x), self._flips(flip_average)
        with self.engine.lock:
            goal: Literal["output", "probabilities"] = "output" if self.loss == "mse" else "probabilities"
            return self.inference.compute(goal, samples, _batch_size("batch_size", batch_size), flip)

    def logits(self, x: ArrayLike, batch_size: int | None = None) -> NDArray[np.float32]:
        """The last layer's output, before the softmax."""
        return self.output(x, -1, batch_size).reshape(-1, self.outputs)

    def output(self, x: ArrayLike, layer: int | str, batch_size: int | None = None) -> NDArray[np.float32]:
        """A layer's output in inference. `layer` is an index into `layers`, or a name such as "conv2"."""
        samples, value = self.check_inputs(x), self.graph.site(layer).output
        with self.engine.lock:
            return self.inference.compute("output", samples, _batch_size("batch_size", batch_size), value=value)

    def evaluate(
        self, x: ArrayLike, y: ArrayLike, batch_size: int | None = None, flip_average: bool | None = None
    ) -> Metrics:
        samples, flip = self.check_inputs(x), self._flips(flip_average)
        targets = self.check_targets(y, samples)
        totals = np.zeros(2)
        with self.engine.lock:
            for rows in self.inference.batches(range(samples.count), _batch_size("batch_size", batch_size)):
                totals += self.inference.score(samples, targets, rows, flip)
        return self.inference.metrics(totals, samples.count)

    def fine_tune(
        self,
        classes: int | Sequence[str],
        *,
        frozen: Sequence[int | str] | Literal["features"] = (),
        seed: int | None = None,
    ) -> "Network":
        """A new network for other classes: this one's weights and normalisation, with its head drawn afresh.

        The head runs from the last convolution or dense layer to the end; "features" freezes all that comes before.
        """
        names = None if isinstance(classes, int | np.integer) else check_class_names(classes)
        layers, head = self.blueprint.with_outputs(classes if names is None else len(names))
        tuned = Network(
            layers,
            self.input_shape,
            init=self.init,
            loss=self.loss,
            device=self.backend,
            precision=self._asked,
            seed=self.seed if seed is None else seed,
            class_names=names,
            resize=self.resize,
            frozen=range(head) if isinstance(frozen, str) and frozen == "features" else frozen,
            flip_average=self.flip_average,
        )
        with self.engine.lock:
            tuned.engine.store.write(self.engine.store.read(self.graph.variables_of(self.graph.top[:head])))
            tuned.engine.set_normalization(self.normalization)
        tuned.calibrated = True
        return tuned

    def save(self, path: StrPath) -> None:
        """Write the model as a safetensors file, atomically. `minidnn.load` reads it on any device."""
        with self.engine.lock:
            file = modelfile.describe(self)
        modelfile.write(path, file)

    def export(self, path: StrPath) -> None:
        """Write the model as ONNX, with its normalisation inside. Needs the extra minidnn[onnx]."""
        from minidnn.formats.export import export

        export(self, path)

    # What follows serves the trainer and the other tools of this package.

    def check_inputs(self, x: Any, name: str = "x") -> Samples:
        samples = Samples(x, self.graph.input, name)
        if self.engine.normalization and not self.graph.input.flat:
            self.engine.normalization.check_scale(samples)
        return samples

    def check_targets(self, y: Any, samples: Samples, name: str = "y") -> NDArray[Any]:
        samples.require_some()
        check = arrays.check_targets if self.loss == "mse" else arrays.check_labels
        return check(y, samples.count, self.outputs, name)

    def check_variables(self, values: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        if not isinstance(values, Mapping):
            raise specs.refuse("the parameters", "a mapping from names to arrays", values)
        checked = {}
        for name, value in values.items():
            if name not in self.graph.variables:
                raise InputError(f"the network has no parameter {name!r}{specs.suggest(name, self.graph.variables)}")
            checked[name] = array = arrays.as_numbers(name, value)
            if array.shape != self.graph.variables[name].shape:
                raise InputError(f"{name} must have shape {self.graph.variables[name].shape}, not {array.shape}")
            if arrays.finite_range(name, array)[0] < 0 and name.endswith(".variance"):
                raise InputError(f"{name} has a negative value")
        return checked

    def meet(self, samples: Samples, targets: NDArray[Any]) -> None:
        """Do what waits for the first training data, if it is not yet done."""
        if self.engine.normalization is None:
            self.engine.set_normalization(InputNormalization.measure(samples, self.graph.input.c))
        if not self.calibrated:
            self.init.calibrate(self, samples.array, targets)
            self.calibrated = True

    def fp32_engine(self, frozen: Iterable[Variable] = ()) -> Engine:
        """A new engine in fp32, with a copy of this network's state."""
        engine = Engine(self.graph, self.backend.open(bf16=False), self.loss, self.seed, tuple(frozen))
        with self.engine.lock:
            engine.store.write(self.engine.store.read(self.graph.variables.values()))
            engine.set_normalization(self.normalization)
        return engine

    def _exact_engine(self) -> Engine:
        """Unless bf16 was asked for by name, gradients are measured in fp32."""
        store = self.engine.store
        if self._asked == "bf16" or self.precision == "fp32":
            return self.engine
        twin, version = self._twin or (self.fp32_engine(self.engine.layout.frozen), store.version)
        if version != store.version:
            twin.store.write(store.read(self.graph.variables.values()))
        twin.set_normalization(self.normalization)
        self._twin = twin, store.version
        return twin

    def _variables(self, statistics: bool = False) -> list[Variable]:
        return [v for v in self.graph.variables.values() if (v.role == "statistic") == statistics]

    def _flips(self, flip_average: bool | None) -> bool:
        return self.flip_average if flip_average is None else specs.flag("flip_average", flip_average)


@functools.lru_cache(maxsize=16)
def _without_rate(optimizer: Optimizer) -> Optimizer:
    """The rate is read from a table, so a loop that changes it keeps its program."""
    return replace(optimizer, lr=0.0)  # type: ignore[call-arg]


def load(
    path: StrPath, *, device: str | Backend = "auto", precision: Precision = "auto", threads: int | None = None
) -> Network:
    """Open a model, a checkpoint, or a run folder's best model. Nothing in the file is run."""
    specs.one_of("auto", "fp32", "bf16")("precision", precision)
    backend = parallel.world().choose(device, threads)
    path = modelfile.locate(path)
    file = modelfile.read(path)
    with modelfile.blaming(path):
        blueprint = Blueprint.from_fields(file.header["network"])
        net = Network(**vars(blueprint), device=backend, precision=precision, weights=file.group(""))
        modelfile.apply(file, net)
    return net
