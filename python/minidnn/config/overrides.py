"""Overrides that choose another kind of initialisation, optimiser or schedule than the file did."""

from minidnn.config.document import Document, Key
from minidnn.config.schema import LITERAL, arguments
from minidnn.nn.init import Init
from minidnn.training.optimizers import Optimizer
from minidnn.training.schedules import Schedule
from minidnn.util.specs import Variant

# The keys that name a kind, whose arguments stand beside them.
_CHOICES: dict[Key, type[Variant]] = {
    ("init", "method"): Init,
    ("train", "optimizer"): Optimizer,
    ("train", "schedule", "method"): Schedule,
}


def apply(document: Document, assignment: str) -> None:
    """Apply one override. `init.method=he` also drops the file's `beta`, which only another kind takes."""
    key = document.override(assignment, literal=LITERAL)
    if key in _CHOICES:
        section, family = document.at(key[:-1]), _CHOICES[key]
        chosen = family.kinds.get(str(section[key[-1]]))
        if chosen is not None:
            _drop(document, key[:-1], arguments(*family.kinds.values()).keys() - arguments(chosen).keys())
    elif key[:2] == ("train", "schedule") and len(key) > 2 and key[2] in Schedule.kinds:
        _drop(document, key[:2], document.at(key[:2]).keys() - {key[2]})


def _drop(document: Document, key: Key, names: set[str]) -> None:
    section = document.at(key)
    for name in names & section.keys():
        if document.origin((*key, name)).in_file:
            del section[name]
