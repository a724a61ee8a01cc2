"""A checked config, and the network, data and settings that it describes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from minidnn import data
from minidnn.config import choices, recipes
from minidnn.config.document import Document, Key, Origin, to_text
from minidnn.config.overrides import apply
from minidnn.config.schema import AS_TYPED, PATHS, Schema
from minidnn.config.training import settings_from, settings_to_data
from minidnn.diagnostics.summary import Summary, summarize
from minidnn.engine.model import model_of
from minidnn.network import Network, load
from minidnn.nn.blueprint import Blueprint
from minidnn.nn.init import Equalized, Init
from minidnn.nn.layer import Layer, layers_from_data
from minidnn.study.flow import with_activation
from minidnn.training.settings import Settings
from minidnn.util.specs import SpecError

_ANY_CLASSES = 2  # Stands in for `classes` where layers are checked before the data is read.
_USUAL_CLASSES = 10


@dataclass(frozen=True)
class Config:
    """Every fault is an InputError that starts with the file and line, or the override, that caused it."""

    path: Path
    document: Document
    values: Schema
    task: data.Task | None  # That of the loss, once the config has named one or the data has chosen it.

    @classmethod
    def load(cls, config: str | os.PathLike[str], overrides: Sequence[str] = ()) -> "Config":
        """Read a file or an installed recipe, apply `key=value` overrides, and check all that needs no data."""
        path = recipes.find(config)
        return cls._checked(path, Document.read(path), overrides)

    @classmethod
    def around(cls, model: str, overrides: Sequence[str]) -> "Config":
        """A config that has only the overrides, and this model to start from."""
        document = Document({"start": {"model": model}}, {(): Origin(model, Path.cwd(), in_file=False)})
        return cls._checked(Path(model), document, overrides)

    @classmethod
    def _checked(cls, path: Path, document: Document, overrides: Sequence[str]) -> "Config":
        for assignment in overrides:
            apply(document, assignment)
        document.keep_as_typed(AS_TYPED)
        with document.located():
            values = Schema.from_fields(document.data)
        self = cls(path, document, values, cast(data.Task, values.loss.task) if document.data.get("loss") else None)
        if values.start is None:
            for key, wanted in (("input", "[height, width, channels] or [features]"), ("layers", "a list of layers")):
                if getattr(values, key) is None:
                    raise document.error((key,), f"'{key}' is missing; it must be {wanted}")
            self._outputs(_ANY_CLASSES)
        elif values.activation:
            raise document.error(("activation",), "the model in 'start' has learnt with its own activations")
        self.init()
        self.settings()
        return self

    def for_task(self, task: data.Task) -> "Config":
        return replace(self, values=choices.for_task(self.values, self.document, task), task=task)

    def for_data(self, dataset: data.Dataset) -> "Config":
        """The config with all that it leaves to the data chosen: the loss, and each `auto` flip and class weight."""
        config = self.for_task(dataset.task)
        return replace(config, values=choices.for_data(config.values, dataset))

    @property
    def stopped_flipping(self) -> bool:
        """Whether flips were left to the data, and it has ruled them out."""
        return choices.stopped_flipping(self.document, self.values)

    @property
    def source(self) -> str | Path:
        """The data set's name, or its path."""
        if self.values.data is None:
            raise self.document.error(("data",), "there is no data; add 'data: {source: ...}' or data.source=PATH")
        return self._resolve(("data", "source"), self.values.data.source)

    @property
    def start(self) -> str | Path | None:
        """The address or the path of the model to start from."""
        return self._resolve(("start", "model"), self.values.start.model) if self.values.start else None

    @property
    def out(self) -> Path | None:
        return None if self.values.out is None else Path(self._resolve(("out",), self.values.out))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.values.input or cast(Network, self.start_model(device="cpu")).input_shape

    @property
    def placement(self) -> dict[str, Any]:
        """The options of `Network` and `load` that say where and how to compute."""
        return {"device": self.values.device, "precision": self.values.precision, "threads": self.values.threads}

    def init(self) -> Init:
        written = {} if self.values.init is None else self.values.init
        if isinstance(written, dict) and not written.keys() & {"method", *Init.kinds}:
            written = {"method": Equalized.kind, **written}
        with self.document.located("init"):
            return Init.from_data(written)

    def settings(self, class_names: Sequence[str] | None = None) -> Settings:
        """The `train` section. Class weights that are given by name need `class_names`."""
        with self.document.located("train"):
            return settings_from(choices.chosen(self.values).train, class_names, self.values.input)

    def layers(self, classes: int) -> tuple[Layer, ...]:
        if self.values.layers is None:
            return tuple(self.network(classes, device="cpu").layers)
        with self.document.located("layers"):
            layers = layers_from_data(self.values.layers, classes)
        return tuple(with_activation(layers, self.values.activation)) if self.values.activation else layers

    def describe(self) -> tuple[data.Task, int]:
        """The task, and what `classes` stands for, found without decoding or downloading. With no data, it is 10."""
        if self.values.layers and self.layers(_ANY_CLASSES) == self.layers(_ANY_CLASSES + 1):
            return self.task or "classes", self._outputs(_ANY_CLASSES)
        if self.values.data is None:
            return self.task or "classes", _USUAL_CLASSES
        source = self.data_source()
        with self.document.located("data", "source"):
            task, outputs = data.describe(source, task=self.task)
        return task, len(outputs)

    def count_classes(self) -> int:
        return self.describe()[1]

    def summary(self, classes: int) -> Summary:
        batch_size = self.settings().batch_size
        if self.values.start:
            return self.network(classes, device="cpu").summary(batch_size)
        layers = self.layers(classes)
        with self._building():
            return summarize(layers, self.input_shape, batch_size)

    def start_model(self, **placement: Any) -> Network | None:
        """The methods that need it take it as `start`, so that a caller of several can open it once."""
        if self.start is None:
            return None
        with self.document.located("start", "model"):
            return load(self.start, **(self.placement | placement))

    def dataset(self, progress: bool = False, start: Network | None = None, **options: Any) -> data.Dataset:
        """The data, fitted to the network and split. `options` replace those that `data.load` would get."""
        start = start or self.start_model(device="cpu")
        source = self.data_source(start)
        validation = self.values.data and self.values.data.validation
        own: dict[str, Any] = {"validation": validation, "seed": self.values.seed, "task": self.task}
        if start:
            own |= {"fit": replace(start.image_fit, depth=None), "trained_on": start.trained_on}
        shape = start.input_shape if start else self.input_shape
        with self.document.located("data", "source"):
            return data.load(source, shape, progress=progress, **(own | options))

    def network(self, classes: int | Sequence[str], start: Network | None = None, **options: Any) -> Network:
        """The untrained network for this many classes, or these names. `options` replace the config's."""
        names = None if isinstance(classes, int) else tuple(classes)
        count = classes if isinstance(classes, int) else len(classes)
        values = choices.chosen(self.values)
        if start := start or self.start_model(**options):
            net = self._fine_tuned(start, names, count)
            net.flip_average = bool(values.flip_average)
            return net
        if (outputs := self._outputs(count)) != count:
            wanted = f"the data has {count} {'targets' if self.task == 'numbers' else 'classes'}"
            message = f"the last layer has {outputs} outputs, but {wanted}; end with 'dense: {{units: classes}}'"
            raise self.document.error(self._layer_keys()[-1], message)
        own: dict[str, Any] = {
            "input_shape": self.input_shape,
            "init": self.init(),
            "loss": values.loss,
            "seed": values.seed,
            "class_names": names,
            "flip_average": values.flip_average,
        }
        return Network(self.layers(count), **(own | self.placement | options))

    def network_for(self, dataset: data.Dataset, start: Network | None = None, **options: Any) -> Network:
        """The untrained network, with the data's names, image fit and training samples on record."""
        net = self.for_data(dataset).network(
            dataset.classes or dataset.targets or len(dataset.outputs), start, **options
        )
        net.image_fit, net.trained_on = dataset.image_fit, dataset.trained_on
        model_of(net).note(feature_names=dataset.features or None)
        return net

    def to_yaml(self) -> str:
        """The config with its overrides applied and its defaults and paths written out, for use from any folder."""
        train = settings_to_data(self.settings(), self.values.train)
        resolved: dict[str, Any] = self.values.to_fields()
        resolved |= {"init": self.init().to_data(), "train": train, "out": None}
        if self.task is None:
            del resolved["loss"]
        for section, name in (key for key in PATHS if len(key) == 2):
            if typed := resolved[str(section)] and resolved[str(section)][name]:
                place = self._resolve((section, name), typed)
                resolved[str(section)][name] = str(place.absolute()) if isinstance(place, Path) else place
        return to_text({key: value for key, value in resolved.items() if value is not None})

    def data_source(self, net: Network | None = None) -> data.Source:
        """The source, and how to read it. A table's features are put in the order that `net` has learnt."""
        path, section = self.source, self.values.data
        assert section is not None
        options = {key: value for key, value in vars(section).items() if key not in ("source", "validation")}
        if section.image_folder:
            options["image_folder"] = self._resolve(("data", "image_folder"), section.image_folder)
        if net and not section.feature_columns:
            options["feature_columns"] = model_of(net).card.feature_names
        return data.Source(path, **options)

    def _outputs(self, classes: int) -> int:
        layers, input_shape = self.layers(classes), self.input_shape
        with self._building():
            return Blueprint(layers, input_shape).graph().output.c

    def _fine_tuned(self, start: Network, names: tuple[str, ...] | None, count: int) -> Network:
        values = self.values
        assert values.start is not None
        # Numbers to predict need no names, so their count decides unless both sides have some.
        unnamed = self.task == "numbers" and None in (names, start.class_names)
        same_outputs = count == start.outputs if unnamed else names is not None and names == start.class_names
        keep_head = same_outputs and model_of(start).loss.task == values.loss.task
        with self.document.located("start", "frozen"):
            net = start.fine_tune(
                names or count, frozen=values.start.frozen, seed=values.seed, loss=values.loss, keep_head=keep_head
            )
        differences = {
            "input": values.input is not None and values.input != net.input_shape,
            "layers": values.layers is not None and self.layers(count) != net.layers,
        }
        for key, differs in differences.items():
            if differs:
                advice = f"remove it, or pass {key}=null"
                raise self.document.error((key,), f"'{key}' is not that of the model in 'start'; {advice}")
        return net

    def _resolve(self, key: Key, typed: str) -> str | Path:
        """A data set's name and a model's address stay text."""
        if (key == ("data", "source") and typed in data.NAMES) or (key == ("start", "model") and "://" in typed):
            return typed
        # Unlike Path's, this expanduser leaves a name such as ~draft alone.
        path = self.document.origin(key).folder / os.path.expanduser(typed)  # noqa: PTH111
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path  # Shorter, in messages.

    def _layer_keys(self) -> list[Key]:
        return _expanded_keys(self.values.layers or [], ("layers",))

    @contextmanager
    def _building(self) -> Iterator[None]:
        """Locates a fault of shape, which names its layer by its place once the repeats are written out."""
        try:
            yield
        except SpecError as error:
            keys, place = self._layer_keys(), (*error.path, None)[0]
            key = keys[place] if isinstance(place, int) and place < len(keys) else ("input",)
            raise self.document.error(self.document.overridden_in(key), str(error)) from None


def is_written_out(path: Path) -> bool:
    """Whether the file is as `Config.to_yaml` leaves one, and so holds no person's comments or layout."""
    written = Document.read(path).data
    return written.keys() >= {"init", "seed", "device", "precision"} and path.read_bytes() == to_text(written).encode()


def _expanded_keys(items: list[Any], key: Key) -> list[Key]:
    keys: list[Key] = []
    for place, item in enumerate(items):
        if isinstance(item, dict) and (block := item.get("repeat")):
            keys += _expanded_keys(block["layers"], (*key, place, "repeat", "layers")) * int(block["times"])
        else:
            keys.append((*key, place))
    return keys
