"""Model files: safetensors, with a JSON header in the metadata. docs/model-format.md describes them."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.engine.devices import Backend
from minidnn.engine.model import Model, Precision
from minidnn.errors import DivergenceError, InputError
from minidnn.nn.blueprint import Blueprint
from minidnn.nn.card import Card
from minidnn.nn.layer import Layer
from minidnn.nn.preprocessing import ImageFit, Normalization, Preprocessing
from minidnn.util import specs
from minidnn.util.files import StrPath, write_atomically

FORMAT = 2
METADATA_KEY = "minidnn"
BEST = "best.safetensors"
_CARD_KEYS = ("class_names", "feature_names", "flip_average", "temperature", "source", "calibrated", "given")
_TRAINED_ON = "data/trained_on"


@dataclass
class ModelFile:
    """A tensor's name is `group/name`, and the model's own variables have no group."""

    header: dict[str, Any]
    tensors: dict[str, NDArray[Any]]

    @classmethod
    def build(
        cls,
        blueprint: Blueprint,
        variables: Mapping[str, NDArray[np.float32]],
        preprocessing: Preprocessing,
        card: Card,
        step: int = 0,
    ) -> "ModelFile":
        fit, inputs = preprocessing.fit, preprocessing.inputs
        header = {
            "format": FORMAT,
            "network": blueprint.to_fields(),
            **{key: getattr(card, key) for key in _CARD_KEYS},
            "resize": preprocessing.fit_name,
            "image_fit": fit.to_fields() if isinstance(fit, ImageFit) else None,
            "input_peak": inputs and inputs.peak,
            "input_least": inputs and inputs.least,
            "step": step,
        }
        file = cls(header, dict(variables))
        for group, normalization in (("input", inputs), ("target", preprocessing.targets)):
            if normalization:
                file.add(group, {"mean": normalization.mean, "std": normalization.std})
        if card.trained_on is not None:
            file.tensors[_TRAINED_ON] = card.trained_on
        return file

    @property
    def blueprint(self) -> Blueprint:
        return Blueprint.from_fields(self.header["network"])

    @property
    def card(self) -> Card:
        return Card(**{key: self.header[key] for key in _CARD_KEYS}, trained_on=self.tensors.get(_TRAINED_ON))

    @property
    def preprocessing(self) -> Preprocessing:
        header, inputs, targets = self.header, self.group("input"), self.group("target")
        return Preprocessing(
            header["image_fit"] or header["resize"],
            Normalization(inputs["mean"], inputs["std"], header["input_peak"], header["input_least"])
            if inputs
            else None,
            Normalization(targets["mean"], targets["std"]) if targets else None,
        )

    def group(self, group: str) -> dict[str, NDArray[Any]]:
        parts = ((name.rpartition("/"), array) for name, array in self.tensors.items())
        return {name: array for (prefix, _, name), array in parts if prefix == group}

    def add(self, group: str, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.tensors.update((f"{group}/{name}", array) for name, array in arrays.items())

    def checksum(self) -> int:
        """Safetensors checks only its own structure, and a changed weight would give wrong answers in silence."""
        checksum = zlib.crc32(json.dumps(self.header, sort_keys=True).encode())
        for name in sorted(self.tensors):
            checksum = zlib.crc32(self.tensors[name].data, zlib.crc32(name.encode(), checksum))
        return checksum

    def open(self, backend: Backend, precision: Precision, blueprint: Blueprint | None = None) -> Model:
        """`blueprint` is the file's own, with what no file holds: a loss's Python function."""
        model = Model(blueprint or self.blueprint, backend, precision)
        self.apply(model)
        return model

    def apply(self, model: Model) -> None:
        """Give a model of the right layers all that the file holds."""
        variables, step = self.group(""), specs.whole(0, 2**62)("step", self.header["step"])
        card, preprocessing = self.card, self.preprocessing
        model.require_all(variables)
        variables = model.check_variables(variables)
        model.set_card(card)
        model.set_preprocessing(preprocessing)
        model.store.write(variables)
        model.step = step


def describe(model: Model) -> ModelFile:
    """The model as it is now."""
    for site in model.graph.sites:
        if (kind := type(site.layer)) is not (known := Layer.kinds[site.layer.kind]):
            raise InputError(
                f"layer {site.number} is a {kind.__name__}, which would come back as {known.__name__}; give it a kind "
                f"of its own, as in class {kind.__name__}({known.__name__}, kind='my_{known.kind}')"
            )
    with model.lock:
        return ModelFile.build(model.blueprint, model.state(), model.preprocessing, model.card, model.step)


def write(path: StrPath, file: ModelFile) -> None:
    from safetensors.numpy import save

    for name, array in file.tensors.items():
        if not np.isfinite(array).all():
            raise DivergenceError(f"{name} is no longer finite, so {path} was not written; try a lower learning rate")
    file.header = json.loads(json.dumps(file.header))  # As a reader will see it, with text for keys.
    header = json.dumps({**file.header, "checksum": file.checksum()})
    write_atomically(path, save(file.tensors, metadata={METADATA_KEY: header}))


def locate(path: StrPath) -> Path:
    """A run folder stands for its best model."""
    return Path(path, BEST) if Path(path).is_dir() else Path(path)


def read(path: StrPath) -> ModelFile:
    """The file's content in today's format. Its `format` stays the one that it was written in."""
    from safetensors import SafetensorError, safe_open

    if not Path(path).is_file():
        raise InputError(f"{path}: {'not a file' if Path(path).exists() else 'no such file'}; give a model file")
    try:
        with safe_open(path, "numpy") as opened:
            text = (opened.metadata() or {}).get(METADATA_KEY)
            if text is None:
                raise InputError(f"{path}: a safetensors file, but not a minidnn model")
            with blaming(path):
                header = json.loads(text)
                version = specs.whole(1)("format", header["format"])
            if version > FORMAT:
                raise InputError(f"{path}: its format is {version}, and this minidnn reads up to {FORMAT}; upgrade it")
            with blaming(path):
                names = opened.keys()
                for name in names:
                    if opened.get_slice(name).get_dtype() not in _types(name):
                        raise InputError(f"{name} has the wrong type")
                file = ModelFile(header, {name: opened.get_tensor(name) for name in names})
                if header.pop("checksum") != file.checksum():
                    raise InputError("its checksum does not match")
                if version == 1:
                    _upgrade_format_1(file)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path}: not a model file, or one that is damaged or cut short ({error})") from None
    return file


def _types(name: str) -> tuple[str, ...]:
    if name == _TRAINED_ON:
        return ("U64",)
    return ("F32", "F64") if name.startswith(("input/", "target/")) else ("F32",)


def _upgrade_format_1(file: ModelFile) -> None:
    header = file.header
    header |= dict.fromkeys(["feature_names", "source", "image_fit", "input_least"])
    header |= {"temperature": 1.0, "given": []}
    has_met_data = header["calibrated"] or "input/mean" in file.tensors
    if header["network"]["loss"] == "mse" and has_met_data:  # It learns its targets as they are.
        file.add("target", {"mean": np.zeros(1, np.float32), "std": np.ones(1, np.float32)})


@contextmanager
def blaming(path: StrPath) -> Iterator[None]:
    """Whatever is missing or malformed in here came from that file."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path}: the model file is damaged: it has no {error}") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path}: the model file is damaged: {error}") from None
