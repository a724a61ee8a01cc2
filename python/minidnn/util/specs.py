"""Small immutable descriptions (layers, optimisers, schedules) that check their arguments and convert to plain data.

A field's check stands in its annotation, so Python calls, configs and model files share each check and message.
"""

import dataclasses
import difflib
import functools
import numbers
import reprlib
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from minidnn.errors import InputError

FLOAT32_MAX = float(np.finfo(np.float32).max)
INT32_MAX = 2**31 - 1

type Check = Callable[[str, Any], Any]  # (name, value) -> the value in its canonical form


class SpecError(InputError):
    """A bad argument. `path` holds the keys and indices that lead to it in the plain data."""

    def __init__(self, message: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.path = path


@contextmanager
def within(*keys: str | int) -> Iterator[None]:
    """Put these keys in front of the path of an error raised inside."""
    try:
        yield
    except SpecError as error:
        error.path = (*keys, *error.path)
        raise


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word."""
    choices = list(choices)
    if close := difflib.get_close_matches(str(word)[:100].lower(), choices, n=1):
        return f"; did you mean '{close[0]}'?"
    listed = ", ".join(choices[:20]) + (", ..." if len(choices) > 20 else "")
    return f"; choose from {listed}" if choices else "; it takes none"


def refuse(name: str, wanted: str, value: object) -> SpecError:
    return SpecError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def whole(low: int, high: int = INT32_MAX) -> Check:
    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
            raise refuse(name, f"a whole number from {low} to {high:,}", value)
        return int(value)

    return check


def number(low: float, high: float = FLOAT32_MAX, *, above: bool = False, below: bool = False) -> Check:
    """A finite number. `above` and `below` exclude the ends, also once it is rounded to the kernels' float32."""
    wanted = f"a number {'above' if above else 'of at least'} {low:g}"
    if high < FLOAT32_MAX:
        wanted += f" and {'below' if below else 'at most'} {high:g}"

    def check(name: str, value: Any) -> float:
        is_number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
        if not is_number or not low <= value <= high:
            raise refuse(name, wanted, value)
        if (above and np.float32(value) == low) or (below and np.float32(value) == high):
            raise refuse(name, wanted, value)
        return float(value)

    return check


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise refuse(name, "true or false", value)
    return bool(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise refuse(name, "text", value)
    return str(value)


def function_or_none(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise refuse(name, "a Python function", value)
    return value


def one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise refuse(name, " or ".join(map(repr, choices)), value)
        return value

    return check


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def list_of(check: Check) -> Check:
    def check_all(name: str, values: Any) -> tuple[Any, ...]:
        if isinstance(values, np.ndarray):
            values = values.tolist()
        if not isinstance(values, list | tuple | range):
            raise refuse(name, "a list", values)
        return tuple(check(f"each of {name}", value) for value in values)

    return check_all


Count = Annotated[int, whole(1)]
Flag = Annotated[bool, flag]
Positive = Annotated[float, number(0, above=True)]
NonNegative = Annotated[float, number(0)]
Share = Annotated[float, number(0, 1)]
BelowOne = Annotated[float, number(0, 1, below=True)]


@functools.cache
def _checks(cls: type) -> dict[str, Check]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if typing.get_origin(hint) is Annotated}


def _plain(value: Any) -> Any:
    if isinstance(value, Spec):
        return value.to_data()
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


@dataclasses.dataclass(frozen=True, repr=False)
class Spec:
    title: ClassVar[str] = ""  # What messages call it, if not its class's name.

    def __post_init__(self) -> None:
        cls: type = type(self)
        for name, check in _checks(cls).items():
            with within(name):
                object.__setattr__(self, name, check(self.label(name), getattr(self, name)))

    @classmethod
    def label(cls, name: str) -> str:
        """What a message calls this field."""
        return f"{cls.title or cls.__name__}'s {name}"

    def __repr__(self) -> str:
        """The shortest call that builds it."""
        arguments = [
            repr(value) if field.default is dataclasses.MISSING else f"{field.name}={value!r}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    @classmethod
    def from_fields(cls, values: Any) -> Self:
        """Build it from a mapping of its arguments."""
        if not isinstance(values, Mapping):
            raise refuse(f"{cls.__name__}'s arguments", "a mapping", values)
        fields = {field.name: field for field in dataclasses.fields(cls)}
        for key in values:
            if key not in fields:
                raise SpecError(f"unknown key {reprlib.repr(key)} for {cls.__name__}{suggest(key, fields)}", (key,))
        for name, field in fields.items():
            if field.default is dataclasses.MISSING and name not in values:
                raise SpecError(f"{cls.__name__} needs '{name}'")
        return cls(**values)

    def to_fields(self) -> dict[str, Any]:
        return {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}

    def to_data(self) -> dict[str, Any]:
        return self.to_fields()

    @classmethod
    def from_data(cls, data: Any) -> Self:
        """The inverse of `to_data`. A finished object passes through."""
        return data if isinstance(data, cls) else cls.from_fields(data)


class Variant(Spec):
    """One of a family of specs, told apart in plain data by its `kind`.

    `class Layer(Variant, family="layer")` starts a family, and `class Conv(Layer, kind="conv")` joins it.
    """

    family: ClassVar[str]
    kinds: ClassVar[dict[str, type[Any]]]
    kind: ClassVar[str]

    def __init_subclass__(cls, family: str = "", kind: str = "") -> None:
        if family:
            cls.family, cls.kinds = family, {}
        if kind:
            holder = cls.kinds.get(kind, cls)  # A notebook may define the same class again.
            if (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
                raise SpecError(f"the {cls.family} {kind!r} is {holder.__name__}; give {cls.__name__} another kind")
            cls.kind = kind
            cls.kinds[kind] = cls

    def to_data(self) -> dict[str, Any]:
        return {self.kind: self.to_fields()}

    @classmethod
    def from_data(cls, data: Any) -> Self:
        """Reads `kind`, `{kind: arguments}`, `{kind: first argument}` and `{"method": kind, **arguments}`."""
        if isinstance(data, cls) and hasattr(data, "kind"):
            return data
        if isinstance(data, str):
            return cls._named(data).from_fields({})
        if isinstance(data, Mapping) and "method" in data:
            with within("method"):
                chosen = cls._named(data["method"])
            return chosen.from_fields({key: value for key, value in data.items() if key != "method"})
        if isinstance(data, type) and issubclass(data, cls):
            raise SpecError(f"{data.__name__} is a class; call it, as in {data.__name__}(...)")
        if not isinstance(data, Mapping) or len(data) != 1:
            example = next(iter(cls.kinds))
            raise refuse(f"the {cls.family}", f"one name with its arguments, as in {{{example}: {{...}}}}", data)
        ((kind, arguments),) = data.items()
        with within(kind):
            chosen = cls._named(kind)
            if arguments is not None and not isinstance(arguments, Mapping) and dataclasses.fields(chosen):
                arguments = {dataclasses.fields(chosen)[0].name: arguments}
            return chosen.from_fields({} if arguments is None else arguments)

    @classmethod
    def _named(cls, kind: object) -> type[Self]:
        if not isinstance(kind, str) or kind not in cls.kinds:
            raise SpecError(f"unknown {cls.family} {reprlib.repr(kind)}{suggest(kind, cls.kinds)}")
        return cls.kinds[kind]


def spec_of(cls: type[Spec]) -> Check:
    """A nested spec, given as itself or as plain data."""
    return lambda _, value: cls.from_data(value)
