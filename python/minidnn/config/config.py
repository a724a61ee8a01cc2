"""A checked config, and the network, data and settings that it describes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minidnn import data
from minidnn.config import recipes
from minidnn.config.document import Document, Key, to_text
from minidnn.config.overrides import apply
from minidnn.config.schema import PATHS, Schema
from minidnn.config.training import settings_from, settings_to_data
from minidnn.diagnostics.summary import Summary, summarize
from minidnn.network import Network, load
from minidnn.nn.blueprint import Blueprint
from minidnn.nn.init import Equalized, Init
from minidnn.nn.layer import Layer, layers_from_data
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

    @classmethod
    def load(cls, config: str | os.PathLike[str], overrides: Sequence[str] = ()) -> "Config":
        """Read a file or an installed recipe, apply `key=value` overrides, and check all that needs no data."""
        path = recipes.find(config)
        document = Document.read(path)
        for assignment in overrides:
            apply(document, assignment)
        document.keep_as_typed(PATHS)
        with document.located():
            self = cls(path, document, Schema.from_fields(document.data))
        if self.values.start is None:
            for key, wanted in (("input", "[height, width, channels] or [features]"), ("layers", "a list of layers")):
                if getattr(self.values, key) is None:
                    raise document.error((key,), f"'{key}' is missing; it must be {wanted}")
            self._outputs(_ANY_CLASSES)
        self.init()
        self.settings()
        return self

    @property
    def regression(self) -> bool:
        return self.values.loss == "mse"

    @property
    def source(self) -> str | Path:
        """The data set's name, or its path."""
        if self.values.data is None:
            raise self.document.error(("data",), "there is no data; add 'data: {source: ...}' or data.source=PATH")
        typed = self.values.data.source
        return typed if typed in data.NAMES else self._resolve(("data", "source"), typed)

    @property
    def out(self) -> Path | None:
        return None if self.values.out is None else self._resolve(("out",), self.values.out)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._start(device="cpu").input_shape if self.values.input is None else tuple(self.values.input)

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
            return settings_from(self.values.train or {}, class_names)

    def layers(self, classes: int) -> tuple[Layer, ...]:
        if self.values.layers is None:
            return tuple(self.network(classes, device="cpu").layers)
        with self.document.located("layers"):
            return layers_from_data(self.values.layers, classes)

    def count_classes(self) -> int:
        """What `classes` stands for in the layers, found without decoding or downloading. With no data, it is 10."""
        if self.values.layers and self.layers(_ANY_CLASSES) == self.layers(_ANY_CLASSES + 1):
            return self._outputs(_ANY_CLASSES)
        if self.values.data is None:
            return _USUAL_CLASSES
        source = self.source
        with self.document.located("data", "source"):
            return data.count_classes(source, regression=self.regression)

    def summary(self, classes: int) -> Summary:
        layers, input_shape, batch_size = self.layers(classes), self.input_shape, self.settings().batch_size
        with self._building():
            return summarize(layers, input_shape, batch_size)

    def dataset(self, progress: bool = False, input_shape: Sequence[int] | None = None) -> data.Dataset:
        source, shape = self.source, tuple(input_shape or self.input_shape)
        validation = self.values.data.validation if self.values.data else None
        with self.document.located("data", "source"):
            return data.load(
                source,
                shape,
                validation=validation,
                seed=self.values.seed,
                regression=self.regression,
                progress=progress,
            )

    def network(self, classes: int | Sequence[str], **options: Any) -> Network:
        """The untrained network for this many classes, or these names. `options` replace the config's."""
        names = None if isinstance(classes, int) else tuple(classes)
        count = classes if isinstance(classes, int) else len(classes)
        if self.values.start is not None:
            return self._fine_tuned(names or count, options)
        layers, values = self.layers(count), self.values
        own: dict[str, Any] = {
            "input_shape": self.input_shape,
            "init": self.init(),
            "loss": values.loss,
            "seed": values.seed,
        }
        own |= {"class_names": names, "flip_average": values.flip_average, **self.placement}
        outputs = self._outputs(count)
        if outputs != count:
            wanted = f"the data has {count} {'targets' if self.regression else 'classes'}"
            advice = "end with 'dense: {units: classes}'"
            raise self.document.error(
                self._layer_keys()[-1], f"the last layer has {outputs} outputs, but {wanted}; {advice}"
            )
        return Network(layers, **(own | options))

    def network_for(self, dataset: data.Dataset, **options: Any) -> Network:
        """The untrained network, with the data's class names and resize rule."""
        net = self.network(dataset.train.y.shape[1] if self.regression else dataset.classes, **options)
        net.resize = data.RESIZE_RULE
        return net

    def to_yaml(self) -> str:
        """The config with its overrides applied and its defaults and paths written out, for use from any folder."""
        resolved = self.values.to_fields() | {"out": None}
        resolved |= {"init": self.init().to_data(), "train": settings_to_data(self.settings(), self.values.train or {})}
        for section, name in (("data", "source"), ("start", "model")):
            typed = resolved[section] and resolved[section][name]
            if typed and (section == "start" or typed not in data.NAMES):
                resolved[section][name] = str(self._resolve((section, name), typed).absolute())
        return to_text({key: value for key, value in resolved.items() if value is not None})

    def _outputs(self, classes: int) -> int:
        layers, input_shape = self.layers(classes), self.input_shape
        with self._building():
            return Blueprint(layers, input_shape).graph().output.c

    def _start(self, **options: Any) -> Network:
        assert self.values.start is not None
        path = self._resolve(("start", "model"), self.values.start.model)
        with self.document.located("start", "model"):
            return load(path, **(self.placement | options))

    def _fine_tuned(self, classes: int | tuple[str, ...], options: dict[str, Any]) -> Network:
        assert self.values.start is not None
        start, values, frozen = self._start(**options), self.values, self.values.start.frozen
        same_task = classes == (start.outputs if self.regression else start.class_names)
        with self.document.located("start", "frozen"):
            net = start.fine_tune(classes, frozen=frozen, seed=values.seed, keep_head=same_task)
        net.flip_average = values.flip_average
        differences = {
            "input": values.input is not None and tuple(values.input) != tuple(net.input_shape),
            "layers": values.layers is not None and self.layers(net.outputs) != tuple(net.layers),
            "loss": values.loss != net.loss,
        }
        for key, differs in differences.items():
            if differs:
                advice = f"set it to {net.loss}" if key == "loss" else f"remove it, or pass {key}=null"
                raise self.document.error((key,), f"'{key}' is not that of the model in 'start'; {advice}")
        return net

    def _resolve(self, key: Key, typed: str) -> Path:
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
