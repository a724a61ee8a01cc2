"""What a model knows of itself, beside its layers, its weights and its preprocessing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from minidnn.util.specs import Flag, Positive, Spec, SpecError, list_of, optional, refuse, text


def check_class_names(names: Any) -> tuple[str, ...]:
    checked: tuple[str, ...] = list_of(text)("the class names", names)
    if repeated := [name for name, count in Counter(checked).items() if count > 1]:
        raise SpecError(f"the class name {repeated[0][:100]!r} is there twice")
    return checked


def _source(name: str, value: Any) -> dict[str, str | None]:
    if not isinstance(value, Mapping):
        raise refuse(name, "a mapping from names to text", value)
    return {text(name, key): optional(text)(name, entry) for key, entry in value.items()}


def _hashes(name: str, value: Any) -> NDArray[np.uint64]:
    if not isinstance(value, np.ndarray) or value.dtype != np.uint64 or value.ndim != 1:
        raise refuse(name, "a vector of uint64", value)
    return np.ascontiguousarray(value)


@dataclass(frozen=True, eq=False, repr=False)
class Card(Spec):
    """
    feature_names  the columns of the data frame that it was trained on
    flip_average   whether predictions are, by default, the mean over each image and its mirror image
    temperature    divides the logits in predictions; training sets it back to 1
    source         of a pretrained model: its name, revision and licence
    trained_on     hashes of the samples that it has learnt from, where a run recorded them
    calibrated     whether it has had its one look at training data
    given          the variables that were set from outside, which that look and a short run must leave alone
    """

    title: ClassVar[str] = "Network"

    class_names: Annotated[Sequence[str] | None, optional(lambda _, names: check_class_names(names))] = None
    feature_names: Annotated[Sequence[str] | None, optional(list_of(text))] = None
    flip_average: Flag = False
    temperature: Positive = 1.0
    source: Annotated[Mapping[str, str | None] | None, optional(_source)] = None
    trained_on: Annotated[NDArray[np.uint64] | None, optional(_hashes)] = None
    calibrated: Flag = False
    given: Annotated[Sequence[str], list_of(text)] = ()
