"""The network: the object that users hold."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import parallel
from minidnn.diagnostics.summary import Summary, summarize
from minidnn.engine import inference
from minidnn.engine.devices import Backend
from minidnn.engine.heat_map import heat_maps
from minidnn.engine.model import Arrays, Model, Precision, check_precision
from minidnn.engine.samples import Samples
from minidnn.errors import InputError
from minidnn.formats import modelfile
from minidnn.nn.blueprint import Blueprint
from minidnn.nn.init import Equalized, Init, draw
from minidnn.nn.layer import Layer
from minidnn.nn.losses import Loss, Metrics
from minidnn.nn.preprocessing import ImageFit, Normalization
from minidnn.plan.graph import Graph
from minidnn.training import arguments, first_look, steps
from minidnn.training.fine_tuning import fine_tuned
from minidnn.training.history import History
from minidnn.training.optimizers import SGD, Optimizer
from minidnn.training.schedules import Constant, Schedule
from minidnn.training.settings import Augment, Settings
from minidnn.training.trainer import Callback
from minidnn.util import specs
from minidnn.util.files import StrPath

if TYPE_CHECKING:
    from minidnn.data.classify import Prediction

_batch_size = specs.optional(specs.whole(1))


def _on_card(name: str) -> Any:
    """A property for that field of the model's card."""
    return property(lambda net: getattr(net._model.card, name), lambda net, value: net._model.note(**{name: value}))


def _in_preprocessing(name: str) -> Any:
    def change(net: "Network", value: Any) -> None:
        with net._model.lock:
            net._model.preprocess(**{name: value})

    return property(lambda net: getattr(net._model.preprocessing, name), change)


class Network:
    """A list of layers with its weights and its preprocessing, on one device. Safe to share among threads.

    `input_shape` is (height, width, channels) or (features,). `frozen` lists the layers, by index or name, that
    training leaves alone. `weights` replaces the first draw, and must name every parameter and statistic; such a
    network takes its input as it is, unless a `normalization`, (mean, std), is given too.
    """

    class_names: Sequence[str] | None = _on_card("class_names")
    flip_average: bool = _on_card("flip_average")
    temperature: float = _on_card("temperature")
    source: Mapping[str, str | None] | None = _on_card("source")
    trained_on: NDArray[np.uint64] | None = _on_card("trained_on")
    normalization: Normalization | None = _in_preprocessing("inputs")  # None until it is given or measured.
    target_normalization: Normalization | None = _in_preprocessing("targets")

    def __init__(
        self,
        layers: Sequence[Layer],
        input_shape: Sequence[int] | int,
        *,
        init: Init = Equalized(),  # noqa: B008 (specs are immutable)
        loss: str | Loss | Callable[..., Any] = "cross_entropy",
        device: str | Backend = "auto",
        precision: Precision = "auto",
        seed: int = 0,
        threads: int | None = None,
        class_names: Sequence[str] | None = None,
        resize: str | ImageFit | None = None,
        frozen: Sequence[int | str] = (),
        flip_average: bool = False,
        weights: Mapping[str, ArrayLike] | None = None,
        normalization: Normalization | tuple[ArrayLike, ArrayLike] | None = None,
        target_normalization: Normalization | tuple[ArrayLike, ArrayLike] | None = None,
    ) -> None:
        blueprint = Blueprint(layers, input_shape, init, loss, seed, frozen)  # type: ignore[arg-type]
        model = Model(blueprint, _choose(device, threads), precision)
        model.note(class_names=class_names, flip_average=flip_average)
        model.preprocess(fit=resize, inputs=normalization, targets=target_normalization)
        if weights is None:
            model.store.write(draw(blueprint.init, model.graph, blueprint.seed))
        else:
            model.give(weights)
            model.require_all(weights)
            first_look.keep_function(model)
        self._hold(model)

    @classmethod
    def _around(cls, model: Model) -> "Network":
        net = cls.__new__(cls)
        net._hold(model)
        return net

    def _hold(self, model: Model) -> None:
        if model.backend.name.startswith("cuda"):
            from minidnn.diagnostics import selfcheck

            selfcheck.quick(model.backend, model.device.bf16)
        self._model, blueprint = model, model.blueprint
        self._twin: tuple[Model, int] | None = None
        self.blueprint, self.backend, self.device = blueprint, model.backend, model.backend.name
        self.graph: Graph = model.graph
        self.layers, self.input_shape = tuple(blueprint.layers), tuple(blueprint.input_shape)
        self.init, self.loss, self.seed = blueprint.init, blueprint.loss.kind, blueprint.seed
        self.outputs, self.frozen = model.outputs, tuple(blueprint.frozen)
        self.layer_names = tuple(site.name for site in model.graph.top)
        self.device_description = model.device.description
        self.precision = model.precision  # The one in use. A device with no bf16 arithmetic stays in fp32.

    def __repr__(self) -> str:
        rows = [f"  {site.name}: {site.layer} -> {site.output}" for site in self.graph.top]
        count = sum(variable.size for variable in self._model.variables())
        head = f"Network on {self.device} in {self.precision}, {count:,} parameters, input {self.graph.input}"
        return "\n".join([head, *rows])

    def __reduce__(self) -> Any:
        """A pickle holds what a model file does, and opens on the best device that is there."""
        model = self._model
        device = "cpu" if self.device == "cpu" else "auto"
        threads = model.backend.options.get("threads")
        return _unpickle, (modelfile.describe(model), self.blueprint, device, threads, model.asked_precision)

    def __deepcopy__(self, memo: Any = None) -> "Network":
        return self._around(self._model.twin(precision=self._model.asked_precision))

    __copy__ = __deepcopy__

    @property
    def step(self) -> int:
        """How many training steps it has taken."""
        return self._model.step

    @property
    def resize(self) -> str | None:
        """The name of the rule that fitted the training images to the input."""
        return self._model.preprocessing.fit_name

    @resize.setter
    def resize(self, rule: str | None) -> None:
        self._model.preprocess(fit=rule)

    @property
    def image_fit(self) -> ImageFit:
        """How pictures are fitted to the input."""
        fit = self._model.preprocessing.fit
        if isinstance(fit, str):
            raise InputError(f"the model fits images by the rule {fit!r}, which this version lacks; upgrade minidnn")
        return fit or ImageFit(depth=8)

    @image_fit.setter
    def image_fit(self, fit: ImageFit) -> None:
        self._model.preprocess(fit=fit)

    def summary(self, batch_size: int = 64) -> Summary:
        """Each layer's shape, parameters and FLOPs, and the memory needed."""
        return summarize(self.layers, self.input_shape, batch_size)

    def parameters(self) -> Arrays:
        """Copies of the trainable arrays, in layer order."""
        with self._model.lock:
            return self._model.store.read(self._model.variables())

    def statistics(self) -> Arrays:
        """Copies of batch normalisation's running means and variances."""
        with self._model.lock:
            return self._model.store.read(self._model.variables(statistics=True))

    def set_parameters(self, values: Mapping[str, ArrayLike]) -> None:
        """Replace any of the parameters and statistics. If one is wrong, none changes."""
        with self._model.lock:
            self._model.give(values)

    def adapt(self, x: ArrayLike, y: ArrayLike | None = None) -> None:
        """Set the normalisation from these inputs. With `y`, also do what else waits for the first training data."""
        model, samples = self._model, Samples(self._model.own_columns(x, "x"), self.graph.input)
        samples.require_some()
        targets = None if y is None else model.check_targets(y, samples)
        with model.lock:
            first_look.adapt(model, samples, targets)

    def fit(
        self,
        x: Any,
        y: ArrayLike | None = None,
        *,
        epochs: int | Literal["auto"] = 1,
        batch_size: int = 64,
        optimizer: Optimizer = SGD(),  # noqa: B008
        schedule: Schedule | Callable[[float], float] = Constant(),  # noqa: B008
        validation: Any = None,
        augment: Augment | None = None,
        label_smoothing: float = 0.0,
        class_weights: Sequence[float] | Mapping[Any, float] | Literal["balanced"] | None = None,
        average: float | None = None,
        patience: int | None = None,
        shuffle: bool = True,
        backbone_rate: float = 1.0,
        inner_rate: float = 1.0,
        solve_head: bool = False,
        head_penalty: float | None = None,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
    ) -> History:
        """Train on inputs and their targets, on a split or data set of `minidnn.data`, or on batches of (x, y).

        `validation` is a pair (x, y), a split, batches, or a share or number of the samples to hold out. `Settings`
        explains the other arguments, and `Trainer` can also save and resume a run.
        """
        given = locals()
        settings = {field.name: given[field.name] for field in dataclasses.fields(Settings)}
        return arguments.trainer(self, x, y, validation, settings, callbacks=callbacks, progress=progress).run()

    def train_step(self, x: ArrayLike, y: ArrayLike, optimizer: Optimizer) -> float:
        """One update on this batch. Returns its mean loss before the update. A step that diverges changes nothing."""
        with self._model.lock:
            return steps.train_step(self._model, *self._checked(x, y), Optimizer.from_data(optimizer))

    def gradients(self, x: ArrayLike, y: ArrayLike) -> tuple[float, Arrays]:
        """The mean loss and its gradients, without L2 or dropout; frozen layers' are zero.

        It changes nothing, except that raw values, such as bytes, set the normalisation if nothing has yet.
        """
        with self._model.lock:
            samples, targets = self._checked(x, y)
            if first_look.is_raw(self._model, samples, targets):
                first_look.normalize(self._model, samples, targets)
            return steps.gradients(self._exact_model(), samples, targets)

    def predict(self, x: ArrayLike, batch_size: int | None = None, flip_average: bool | None = None) -> NDArray[Any]:
        """Each sample's probabilities or, in regression, its numbers. With no head, its features."""
        model, size = self._model, _batch_size("batch_size", batch_size)
        with model.lock:
            return inference.predict(model, model.check_inputs(x), size, self._flips(flip_average))

    def classify(self, images: Any) -> list["Prediction"]:
        """The class of each picture, given as a path, a file's bytes or a PIL image."""
        from minidnn.data.classify import classify

        return classify(self._model, images, self.image_fit)

    def heat_map(self, x: ArrayLike, label: Any = None) -> NDArray[np.float32]:
        """[samples, height, width] from 0 to 1: where each image speaks for its predicted class, or else for `label`.

        That is a class's name or number, or one for each sample.
        """
        with self._model.lock:
            return heat_maps(self._model, self._model.check_inputs(x), label)

    def logits(self, x: ArrayLike, batch_size: int | None = None) -> NDArray[np.float32]:
        """The last layer's output, before the softmax."""
        return self.output(x, -1, batch_size).reshape(-1, self.outputs)

    def output(self, x: ArrayLike, layer: int | str, batch_size: int | None = None) -> NDArray[np.float32]:
        """A layer's output in inference. `layer` is an index into `layers`, or a name such as "conv2"."""
        model, size = self._model, _batch_size("batch_size", batch_size)
        with model.lock:
            return inference.values(model, model.check_inputs(x), self.graph.site(layer).output, size)

    def evaluate(
        self, x: Any, y: ArrayLike | None = None, batch_size: int | None = None, flip_average: bool | None = None
    ) -> Metrics:
        model, size, flips = self._model, _batch_size("batch_size", batch_size), self._flips(flip_average)
        with model.lock:
            samples, targets = self._checked(*arguments.pair(model, x, y))
            batches = inference.batches(model, samples, size)
            scores = np.concatenate([inference.scores(model, samples, targets, rows, flips) for rows in batches])
        return model.loss.metrics(scores, targets)

    def fine_tune(
        self,
        classes: int | Sequence[str],
        *,
        frozen: Sequence[int | str] | Literal["features", "batch_norms"] = (),
        seed: int | None = None,
        loss: str | Loss | Callable[..., Any] | None = None,
        keep_head: bool = False,
    ) -> "Network":
        """A new network for other classes: this one's weights and preprocessing, with its head drawn afresh.

        The head runs from the last convolution or dense layer to the end, and a network with none gains a dense layer.
        "features" freezes all that comes before, and "batch_norms" every batch normalisation, which then acts in
        training as it does in prediction. `keep_head` is for more training on the same task.
        """
        return self._around(fine_tuned(self._model, classes, frozen, seed, loss, keep_head))

    def save(self, path: StrPath) -> None:
        """Write the model as a safetensors file, atomically. `minidnn.load` reads it on any device."""
        if self._must_write():
            modelfile.write(path, modelfile.describe(self._model))

    def export(self, path: StrPath) -> None:
        """Write the model as ONNX, with its normalisation inside. Needs the extra minidnn[onnx]."""
        from minidnn.formats.export import export

        if self._must_write():
            export(self._model, path)

    def _must_write(self) -> bool:
        """Under MPI, rank 0 writes for all the ranks that have its weights."""
        return parallel.world().is_root or self._model.joint_version != self._model.store.version

    def _checked(self, x: ArrayLike, y: ArrayLike) -> tuple[Samples, NDArray[Any]]:
        samples = self._model.check_inputs(x)
        return samples, self._model.check_targets(y, samples)

    def _exact_model(self) -> Model:
        """Unless bf16 was asked for by name, gradients are measured in fp32."""
        model = self._model
        if model.asked_precision == "bf16" or self.precision == "fp32":
            return model
        twin, version = self._twin or (model.twin(), model.store.version)
        if version != model.store.version:
            twin.store.write(model.state())
        twin.set_preprocessing(model.preprocessing)
        self._twin = twin, model.store.version
        return twin

    def _flips(self, flip_average: bool | None) -> bool:
        return self.flip_average if flip_average is None else specs.flag("flip_average", flip_average)


def load(
    path: StrPath, *, device: str | Backend = "auto", precision: Precision = "auto", threads: int | None = None
) -> Network:
    """Open a model, a checkpoint, a run folder's best model, or a pretrained model: "hf://OWNER/NAME", or its folder.

    Nothing in the files is run.
    """
    from minidnn.formats import hub

    check_precision("precision", precision)
    backend = _choose(device, threads)
    if hub.holds(path):
        file = hub.read(path)
    else:
        path = modelfile.locate(path)
        with hub.advising(path):
            file = modelfile.read(path)
    with modelfile.blaming(path):
        return Network._around(file.open(backend, precision))


def _unpickle(
    file: modelfile.ModelFile, blueprint: Blueprint, device: str, threads: int | None, precision: Precision
) -> Network:
    return Network._around(file.open(_choose(device, threads), precision, blueprint))


def _choose(device: str | Backend, threads: int | None) -> Backend:
    return parallel.world().choose(device, specs.optional(specs.whole(1))("threads", threads))
