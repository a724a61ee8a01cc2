"""The `train` section: the fields of Settings, with those of the optimiser beside them."""

from collections.abc import Mapping, Sequence
from typing import Any

from minidnn.config.document import shorten
from minidnn.config.schema import arguments
from minidnn.training.optimizers import SGD, Optimizer
from minidnn.training.settings import Settings
from minidnn.util.specs import SpecError, number, suggest, within


def settings_from(
    section: Mapping[str, Any], class_names: Sequence[str] | None, shape: Sequence[int] | None
) -> Settings:
    """Without `class_names`, weights that are given by name are checked and then left out."""
    given = dict(section)
    own = {name: given.pop(name) for name in arguments(Settings) if name in given}
    with within("optimizer"):
        optimizer = Optimizer.from_data(own.get("optimizer", SGD()))
    own["optimizer"] = optimizer.from_fields(optimizer.to_fields() | given)
    with within("class_weights"):
        own["class_weights"] = _class_weights(own.get("class_weights"), class_names)
    if shape and isinstance(augment := own.get("augment"), Mapping):
        own["augment"] = {name: _in_pixels(name, value, min(shape[:2])) for name, value in augment.items()}
    return Settings.from_fields(own)


def settings_to_data(settings: Settings, section: Mapping[str, Any]) -> dict[str, Any]:
    """The section with every default written out."""
    values: dict[str, Any] = (
        settings.to_fields() | {"optimizer": settings.optimizer.kind} | settings.optimizer.to_fields()
    )
    if isinstance(augment := section.get("augment"), Mapping):
        values["augment"] |= augment  # As written, with any share or `auto`.
    values["epochs"] = section.get("epochs", settings.epochs)
    return values | {"class_weights": section.get("class_weights")}


def _in_pixels(name: str, value: Any, side: int) -> Any:
    """A length may be a share of the input's side, so that it follows an override of `input`."""
    is_share = name in ("shift", "cutout") and isinstance(value, float) and 0 < value < 1
    return round(value * side) if is_share else value


def _class_weights(written: Any, class_names: Sequence[str] | None) -> Any:
    if isinstance(written, list) and class_names and len(written) != len(class_names):
        raise SpecError(f"there are {len(written)} class weights, but the data has {len(class_names)} classes")
    if not isinstance(written, dict):
        return written
    for name, weight in written.items():
        with within(name):
            number(0)(f"the weight of class {shorten(name)}", weight)
            if class_names is not None and name not in class_names:
                raise SpecError(f"the data has no class {shorten(name)}{suggest(name, class_names)}")
    return None if class_names is None else [written.get(name, 1.0) for name in class_names]
