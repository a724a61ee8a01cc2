"""The keys of a config. Layers, initialisation and the `train` section check themselves: see minidnn.util.specs."""

import os
from collections.abc import Container, Iterable
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from minidnn.config.document import Document, Key, dotted, shorten
from minidnn.engine.devices import MAX_THREADS
from minidnn.errors import InputError
from minidnn.training.optimizers import Optimizer
from minidnn.training.settings import Settings
from minidnn.util.specs import suggest


def arguments(*kinds: type[Any]) -> dict[str, None]:
    """The names of these specs' arguments, once each and in order."""
    return dict.fromkeys(field.name for kind in kinds for field in fields(kind))


TRAIN_KEYS = arguments(Settings, *Optimizer.kinds.values())
PATHS: tuple[Key, ...] = (("data", "source"), ("start", "model"), ("out",))


def _possible_path(text: str) -> str:
    if not text or b"\0" in os.fsencode(text):  # Encoding raises a ValueError too, which pydantic reports.
        raise ValueError
    return text


_Path = Annotated[str, AfterValidator(_possible_path)]


class _Section(BaseModel):
    """A field's description completes the sentence "it must be ..."."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class Data(_Section):
    source: _Path = Field(description="a data set's name, or a path")
    validation: Annotated[int, Field(ge=0)] | Annotated[float, Field(ge=0, lt=1)] | None = Field(
        None, description="a share below 1, a number of samples, or 0 for none"
    )


class Start(_Section):
    model: _Path = Field(description="the path of a saved model")
    frozen: list[int | str] | Literal["features"] = Field(
        [], description="'features', or a list of layers' names or places"
    )


class Schema(_Section):
    input: list[Annotated[int, Field(ge=1)]] | None = Field(
        None, min_length=1, max_length=3, description="[height, width, channels] or [features], in whole numbers from 1"
    )
    layers: list[Any] | None = Field(None, description="a list of layers, each on a line that starts with '- '")
    init: Any = {}
    loss: Literal["cross_entropy", "mse"] = Field("cross_entropy", description="cross_entropy or mse")
    flip_average: bool = Field(False, description="true or false")
    start: Start | None = Field(None, description="a section, such as {model: best.safetensors, frozen: features}")
    data: Data | None = Field(None, description="a section, such as {source: mnist}")
    train: dict[str, Any] = Field({}, description="a section, such as {epochs: 3, lr: 0.01}")
    seed: int = Field(0, ge=0, lt=2**63, description="a whole number from 0 to 2^63 - 1")
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:[0-9]{1,4})?)$", description="auto, cpu, cuda or cuda:N")
    precision: Literal["auto", "fp32", "bf16"] = Field("auto", description="auto, fp32 or bf16")
    threads: int | None = Field(None, ge=1, le=MAX_THREADS, description=f"a whole number from 1 to {MAX_THREADS}")
    out: _Path | None = Field(None, description="the path of a folder")


_SECTIONS: dict[str, type[_Section]] = {"data": Data, "start": Start}


def validate(document: Document) -> Schema:
    try:
        return Schema.model_validate(_as_meant(document, document.data, ()))
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the cause.
        raise _explain(document, min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")) from None


def unknown_key(document: Document, key: Key, known: Iterable[str]) -> InputError:
    under = f" under '{dotted(key[:-1])}'" if key[:-1] else ""
    # A key in the wrong section is as common a slip as a misspelt one.
    homes: dict[str, Container[str | int]] = {f"{name}.": section.model_fields for name, section in _SECTIONS.items()}
    homes |= {"train.": TRAIN_KEYS, "": Schema.model_fields}
    elsewhere = [f"{home}{key[-1]}" for home, names in homes.items() if key[-1] in names]
    advice = suggest(key[-1], known)
    if elsewhere:
        advice = f"; did you mean '{elsewhere[0]}'{'' if '.' in elsewhere[0] else ', at the top level'}?"
    return document.error(key, f"unknown key {shorten(key[-1])}{under}{advice}")


def _as_meant(document: Document, section: dict[str, Any], key: Key) -> dict[str, Any]:
    """The section with its paths as they were typed, and without the known keys that null sets to their defaults."""
    known = (_SECTIONS[str(key[0])] if key else Schema).model_fields
    meant = {name: value for name, value in section.items() if value is not None or name not in known}
    for name, value in meant.items():
        if (*key, name) in PATHS:
            meant[name] = document.origin((*key, name)).text or value
        elif not key and name in _SECTIONS and isinstance(value, dict):
            meant[name] = _as_meant(document, value, (name,))
    return meant


def _explain(document: Document, error: ErrorDetails) -> InputError:
    place = error["loc"] or ("",)
    nested = len(place) > 1 and place[0] in _SECTIONS
    known = (_SECTIONS[str(place[0])] if nested else Schema).model_fields
    key = place[: 1 + nested]
    if key[-1] not in known:
        return unknown_key(document, key, known)
    wanted = known[str(key[-1])].description
    if error["type"] == "missing":
        return document.error(key, f"'{dotted(key)}' is missing; it must be {wanted}")
    found = document.data[str(key[0])][key[1]] if nested else document.data[str(key[0])]
    return document.error(place, f"'{dotted(key)}' must be {wanted}, not {shorten(found)}")
