"""From a data set's name or path to its splits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn.data import heldout, labels, named
from minidnn.data.dataset import Dataset, Split, sparing
from minidnn.data.fitting import Fitter
from minidnn.data.images import Rule, as_fit
from minidnn.data.parts import SPLIT_WORDS, Part, Source, Stored, Task, listed, warn
from minidnn.data.sources import is_named, read_source
from minidnn.errors import InputError
from minidnn.nn.preprocessing import ImageFit
from minidnn.util.files import StrPath
from minidnn.util.specs import one_of, optional


def load(
    source: StrPath | Source,
    shape: Sequence[int] | None = None,
    *,
    validation: float | None = None,
    seed: int = 0,
    regression: bool = False,
    progress: bool = False,
    task: Task | None = None,
    fit: ImageFit | None = None,
    trained_on: ArrayLike | None = None,
    held_out: ArrayLike | None = None,
    format_1: bool = False,
) -> Dataset:
    """A data set for training, with its images fitted to `shape`, the network's input.

    source      one of `NAMES`, or the path of class folders, a table, an archive, an .npz file or a folder of these
    validation  for data without such a split: a share, a count, 0 for none, or None for a tenth and at most 5,000
    seed        picks that split
    task        what the labels are, if not what they seem; `regression` stands for "numbers"
    fit         how pictures are fitted; without a depth, that is found from the files
    trained_on  a model's, whose samples are then not held out
    held_out    an earlier Dataset's, to get its validation split in place of a new one
    format_1    the pixels and the split that a run of format 1 had
    """
    source, task = _request(source, task, regression)
    heldout.check_validation(validation, seed)
    stored = read_source(source, task, progress, format_1)
    parts, training = stored.parts, _select(stored, "train", source)
    task = task or training.task
    outputs = labels.outputs_of(training, task)
    if len(outputs) < {"classes": 2, "labels": 1, "numbers": 1}[task]:
        found = f"only one class, {outputs[0]!r}" if outputs else "no label"
        raise InputError(f"{training.origin}: there is {found}; training needs at least two")
    y = {name: labels.encoded(part, task, outputs, "the training split") for name, part in parts.items()}

    fitter = Fitter(parts.values(), shape, as_fit(fit, depth=None), progress, format_1)
    if fitter.fit.depth is None and not format_1:
        fitter.find_depth()
    splits, skipped = _fitted(parts, y, fitter, stored.missing, source.skip_bad)
    train = splits["train"]
    if skipped and task == "classes" and len(lost := np.setdiff1d(np.arange(len(outputs)), train.y)):
        raise InputError(f"{training.origin}: no image of {listed([outputs[i] for i in lost])} can be read")

    seen = _hashes(trained_on)
    wanted = 0 if "validation" in parts else validation
    if format_1:
        held = heldout.validation_rows(heldout.strata(train.y, task), wanted, seed)
    else:
        in_two = np.zeros(len(train), bool) if training.official else heldout.disputed(train, task)
        if task == "classes":
            heldout.check_no_class_is_a_copy(train, in_two, outputs, training.origin)
        stored_split = None if held_out is None or "validation" in parts else _hashes(held_out)
        held = heldout.draw(train, task, wanted, seed, in_two | train.seen_by(seen), stored_split)
        if not training.official:
            splits = _apart(splits, task, seen)
    if held.all():
        raise InputError(f"{training.origin}: only samples that were held out are left; none is there to train on")
    if held.any():
        splits["validation"] = train.subset("validation", np.flatnonzero(held))
        train = train.subset("train", np.flatnonzero(~held))
    return Dataset(
        train,
        splits.get("validation"),
        splits.get("test"),
        classes=() if task == "numbers" else outputs,
        targets=outputs if task == "numbers" else (),
        several=task == "labels",
        features=stored.features if train.x.ndim == 2 else (),
        image_fit=fitter.fit,
        passed_over=stored.passed_over,
        skipped=skipped,
        inherited=seen,
    )


def load_split(
    source: StrPath | Source,
    shape: Sequence[int] | None = None,
    *,
    classes: Sequence[str] | None = None,
    split: str | None = None,
    regression: bool = False,
    rule: Rule = None,
    progress: bool = False,
    task: Task | None = None,
    trained_on: ArrayLike | None = None,
) -> Split:
    """One split, for evaluation: by default the first there is of test, validation and train.

    Its labels are matched by name to `classes`, a model's, or else are the data's own. `rule` is the model's
    `image_fit`. Data that is not split comes whole, under the name "all". Validation and test leave out pictures
    that are among `trained_on`, or have two labels.
    """
    source, task = _request(source, task, regression)
    fit = as_fit(rule, depth=None)
    stored = read_source(source, task, progress)
    parts = stored.parts
    name = SPLIT_WORDS.get(split, split) if split else next(n for n in ("test", "validation", "train") if n in parts)
    part = _select(stored, name, source)
    task = task or parts.get("train", part).task
    if classes is None:
        y = labels.encoded(part, task, labels.outputs_of(parts.get("train", part), task), "the training split")
    else:
        y = labels.encoded(part, task, classes, "the model")
    fitter = Fitter([part], shape, fit, progress)
    if not isinstance(rule, ImageFit):
        fitter.find_depth()
    samples = _fitted({name: part}, {name: y}, fitter, stored.missing, source.skip_bad)[0][name]
    if name == "train" or part.official:
        return replace(samples, name="all") if not split and list(parts) == ["train"] else samples
    if (rest := heldout.unseen(samples, task, {}, _hashes(trained_on))) is None:
        raise InputError(f"{part.origin}: every picture was trained on, or has two labels, so none is held out")
    return rest


def describe(source: StrPath | Source, *, task: Task | None = None) -> tuple[Task, tuple[str, ...]]:
    """What the labels are, and the name of each output that a network needs. Nothing is downloaded or decoded."""
    source, task = _request(source, task)
    if is_named(source):
        return task or "classes", ("0",) if task == "numbers" else named.SETS[str(source.path)].classes
    training = _select(read_source(source, task, progress=False), "train", source)
    task = task or training.task
    return task, labels.outputs_of(training, task)


def count_classes(source: StrPath | Source, *, regression: bool = False) -> int:
    """How many outputs a network needs for `source`. Nothing is downloaded or decoded."""
    return len(describe(source, task="numbers" if regression else None)[1])


def _request(source: StrPath | Source, task: Task | None, regression: bool = False) -> tuple[Source, Task | None]:
    optional(one_of(*get_args(Task)))("task", task)
    if regression and task not in (None, "numbers"):
        raise InputError(f"regression=True and task={task!r} contradict each other; give one of them")
    return source if isinstance(source, Source) else Source(source), "numbers" if regression else task


def _hashes(values: ArrayLike | None) -> NDArray[np.uint64]:
    return np.asarray(() if values is None else values, np.uint64)


def _select(stored: Stored, name: str, source: Source) -> Part:
    if name not in stored.parts:
        raise InputError(f"{source.path}: there is no {name} split, only {' and '.join(stored.parts)}")
    return stored.parts[name]


def _fitted(
    parts: Mapping[str, Part], y: Mapping[str, NDArray[Any]], fitter: Fitter, missing: Sequence[str], skip_bad: bool
) -> tuple[dict[str, Split], tuple[str, ...]]:
    """Each part as a split, and a line for each bad file. Those of all the parts are reported together."""
    entries = {name: fitter.samples(part) for name, part in parts.items()}
    if bad := (*missing, *fitter.errors):
        total = len(missing) + sum(len(each) for each in y.values())
        count = f"{len(bad):,} of {total:,} image files cannot be read"
        if not skip_bad:
            advice = "mend or remove them, or go on without them with data.skip_bad=true"
            raise InputError("\n  ".join([f"{count}; {advice}:", *bad]))
        warn(f"{count}, and are left out:", *bad)
    splits = {}
    for name, entry in entries.items():
        paths = samples if isinstance(samples := parts[name].samples, tuple) else None
        if (split := Split(name, sparing(entry.rows), y[name], paths, entry.identities).without(~entry.made)) is None:
            raise InputError(f"{parts[name].origin}: none of its images can be read")
        splits[name] = split
    return splits, bad


def _apart(splits: dict[str, Split], task: Task, trained_on: NDArray[np.uint64]) -> dict[str, Split]:
    """The user's own splits, each without the pictures of those before it."""
    apart, earlier = {"train": splits["train"]}, {"train": splits["train"]}
    for name in ("validation", "test"):
        if name in splits:
            if rest := heldout.unseen(splits[name], task, earlier, trained_on):
                apart[name] = rest
            earlier[name] = splits[name]
    return apart
