"""The keys of a config, as specs. Layers, initialisation and the `train` section are the Python API's own specs."""

import os
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from typing import Annotated, Any, ClassVar, Literal, Self

from minidnn.config.document import Key, shorten
from minidnn.engine.devices import MAX_THREADS
from minidnn.nn.activations import Activation
from minidnn.nn.losses import CrossEntropy, Loss
from minidnn.training.optimizers import Optimizer
from minidnn.training.settings import Settings
from minidnn.util.specs import Flag, Spec, SpecError, list_of, one_of, optional, refuse, spec_of, suggest, whole


def arguments(*kinds: type[Any]) -> dict[str, None]:
    """The names of these specs' arguments, once each and in order."""
    return dict.fromkeys(each.name for kind in kinds for each in fields(kind))


TRAIN_KEYS = arguments(Settings, *Optimizer.kinds.values())
AUTO = "auto"
PATHS: tuple[Key, ...] = (("data", "source"), ("data", "image_folder"), ("start", "model"), ("out",))
LITERAL = (*PATHS, ("data", "file_column"), ("data", "label_separator"))  # In an override, these are not YAML.
# A column called 007 is not the number 7.
AS_TYPED = (*LITERAL, ("data", "label_columns"), ("data", "feature_columns"), ("data", "ignore_columns"))


def _path(name: str, value: Any) -> str:
    with suppress(UnicodeError):
        if isinstance(value, str) and value and b"\0" not in os.fsencode(value):
            return value
    raise refuse(name, "a path", value)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise refuse(name, "text", value)
    return value


def _columns(name: str, value: Any) -> Any:
    return (list_of(_text) if isinstance(value, list | tuple) else _text)(name, value)


def _activation(name: str, value: Any) -> Activation:
    kinds = [kind for kind, layer in Activation.kinds.items() if issubclass(layer, Activation)]
    kind = value.get("method", next(iter(value), None)) if isinstance(value, Mapping) else value
    if not isinstance(value, Activation) and kind not in kinds:
        raise SpecError(f"{shorten(value)} is not an activation{suggest(kind, kinds)}")
    return Activation.from_data(value)


def _loss(name: str, value: Any) -> Loss:
    loss = Loss.from_data(value)
    if loss.task == "features":
        raise refuse(name, "one that can be trained", value)
    return loss


def _flag_or_auto(name: str, value: Any) -> Any:
    if value != AUTO and not isinstance(value, bool):
        raise refuse(name, "true, false or auto", value)
    return value


def _validation(name: str, value: Any) -> Any:
    if (type(value) is int and value >= 0) or (type(value) is float and 0 <= value < 1):
        return value
    raise refuse(name, "a share below 1, a number of samples, or 0 for none", value)


def _frozen(name: str, value: Any) -> Any:
    if value in ("features", "batch_norms"):
        return value
    if isinstance(value, list | tuple) and all(type(layer) in (int, str) for layer in value):
        return tuple(value)
    raise refuse(name, "'features', 'batch_norms', or a list of layers' names or places", value)


def _shape(name: str, value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) not in (1, 2, 3):
        raise refuse(name, "[height, width, channels] or [features]", value)
    return list_of(whole(1))(name, value)


def _device(name: str, value: Any) -> Any:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", str(value)):
        raise refuse(name, "auto, cpu, cuda or cuda:N", value)
    return value


def _train(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise refuse(name, "a section, such as {epochs: 3, lr: 0.01}", value)
    _check_keys(value, TRAIN_KEYS, "train")
    return {key: setting for key, setting in value.items() if setting is not None}


class _Section(Spec):
    """A key that is null takes its default."""

    key: ClassVar[str] = ""
    example: ClassVar[str] = ""

    @classmethod
    def label(cls, name: str) -> str:
        return repr(_under(cls.key, name))

    @classmethod
    def from_fields(cls, values: Any) -> Self:
        if not isinstance(values, Mapping):
            raise refuse(repr(cls.key), f"a section, such as {cls.example}", values)
        _check_keys(values, arguments(cls), cls.key)
        given = {name: value for name, value in values.items() if value is not None}
        for each in fields(cls):
            if each.default is each.default_factory is MISSING and each.name not in given:
                raise SpecError(f"{cls.label(each.name)} is missing; write the section as in {cls.example}")
        return cls(**given)


@dataclass(frozen=True, repr=False)
class Data(_Section):
    key = "data"
    example = "{source: mnist}"

    source: Annotated[str, _path]
    validation: Annotated[float | None, optional(_validation)] = None
    # The rest are the fields of `data.Source`.
    file_column: Annotated[str | None, optional(_text)] = None
    label_columns: Annotated[str | Sequence[str] | None, optional(_columns)] = None
    feature_columns: Annotated[str | Sequence[str] | None, optional(_columns)] = None
    ignore_columns: Annotated[str | Sequence[str] | None, optional(_columns)] = None
    label_separator: Annotated[str | None, optional(_text)] = None
    image_folder: Annotated[str | None, optional(_path)] = None
    skip_bad: Flag = False


@dataclass(frozen=True, repr=False)
class Start(_Section):
    key = "start"
    example = "{model: best.safetensors, frozen: features}"

    model: Annotated[str, _path]
    frozen: Annotated[Sequence[int | str] | Literal["features", "batch_norms"], _frozen] = ()


@dataclass(frozen=True, repr=False)
class Schema(_Section):
    input: Annotated[tuple[int, ...] | None, optional(_shape)] = None
    layers: Any = None
    activation: Annotated[Activation | None, optional(_activation)] = None
    init: Any = None
    loss: Annotated[Loss, _loss] = CrossEntropy()  # noqa: RUF009 (specs are immutable)
    flip_average: Annotated[bool | Literal["auto"], _flag_or_auto] = False
    start: Annotated[Start | None, optional(spec_of(Start))] = None
    data: Annotated[Data | None, optional(spec_of(Data))] = None
    train: Annotated[Mapping[str, Any], _train] = field(default_factory=dict)
    seed: Annotated[int, whole(0, 2**64 - 1)] = 0
    device: Annotated[str, _device] = "auto"
    precision: Annotated[str, one_of("auto", "fp32", "bf16")] = "auto"
    threads: Annotated[int | None, optional(whole(1, MAX_THREADS))] = None
    out: Annotated[str | None, optional(_path)] = None


_HOMES: dict[str, Container[str]] = {
    "data": arguments(Data),
    "start": arguments(Start),
    "train": TRAIN_KEYS,
    "": arguments(Schema),
}


def _under(section: str, name: str) -> str:
    return f"{section}.{name}" if section else name


def _check_keys(names: Iterable[str], known: Mapping[str, None], section: str) -> None:
    for name in names:
        if name in known:
            continue
        advice = suggest(name, known)
        # A key in the wrong section is as common a slip as a misspelt one.
        if homes := [home for home, keys in _HOMES.items() if name in keys]:
            advice = f"; did you mean '{_under(homes[0], name)}'{'' if homes[0] else ', at the top level'}?"
        where = f" under '{section}'" if section else ""
        raise SpecError(f"unknown key {shorten(name)}{where}{advice}", (name,))
