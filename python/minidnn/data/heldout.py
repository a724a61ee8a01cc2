"""Which samples are held out: never one that training sees, under any name, or that an earlier model saw."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data.dataset import Split
from minidnn.data.hashing import holds_pictures
from minidnn.data.parts import Task, warn
from minidnn.errors import InputError
from minidnn.util.specs import whole

DEFAULT_VALIDATION_SHARE = 0.1
DEFAULT_VALIDATION_MOST = 5000
MOST_NAMED = 20

Mask = NDArray[np.bool_]
Hashes = NDArray[np.uint64]


def check_validation(wanted: float | None, seed: int) -> None:
    whole(0, 2**64 - 1)("seed", seed)
    if wanted is None:
        return
    is_number = isinstance(wanted, int | float | np.integer | np.floating) and not isinstance(wanted, bool)
    if not is_number or not (0 <= wanted < 1 or (wanted >= 1 and float(wanted).is_integer())):
        raise InputError(f"validation must be a share below 1, a whole number of samples or 0, not {wanted!r}")


def strata(y: NDArray[Any], task: Task) -> NDArray[Any]:
    """The group whose share each sample counts towards: its class, or the rarest of its labels."""
    if task == "classes":
        return y
    if task == "numbers":
        return np.zeros(len(y), np.int32)
    return np.asarray((y / np.maximum(y.sum(axis=0), 1)).argmax(axis=1))


def validation_rows(groups: NDArray[Any], wanted: float | None, seed: int, barred: Mask | None = None) -> Mask:
    """A mask of the samples to hold out: each group gives its share, and keeps at least one sample for training.

    A group with too few samples that are not `barred` gives those that it has.
    """
    check_validation(wanted, seed)
    sizes = np.bincount(groups)
    present = int(np.count_nonzero(sizes))
    count = _validation_count(wanted, len(groups), present)
    held = np.zeros(len(groups), bool)
    if not count:
        return held
    shuffled = np.random.default_rng(seed).permutation(len(groups))
    if barred is not None:
        shuffled = shuffled[np.argsort(barred[shuffled], kind="stable")]
    by_group = shuffled[np.argsort(groups[shuffled], kind="stable")]
    size = np.repeat(sizes, sizes)
    rank = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    # Sainte-Laguë apportionment: spread each group's samples evenly over 0 to 1, and take the lowest of all.
    place = np.where(rank + 1 < size, (rank + 0.5) / size, np.inf)
    held[by_group[np.argsort(place, kind="stable")[:count]]] = True
    if barred is not None and (held & barred).any():
        held &= ~barred
        if wanted is None and not _can_choose(int(held.sum()), present):
            held[:] = False
        warn(f"validation has {held.sum():,} samples, not {count:,}: the others were trained on, or have two labels")
    return held


def draw(train: Split, task: Task, wanted: float | None, seed: int, barred: Mask, stored: Hashes | None) -> Mask:
    """The training samples to hold out: the `stored` ones, or a new draw. Copies of a picture go together."""
    _, first, copy_of = np.unique(train.hashes, return_index=True, return_inverse=True)
    distinct_barred = np.bincount(copy_of, barred) > 0
    if stored is not None:
        held = (np.bincount(copy_of, train.seen_by(stored)) > 0) & ~distinct_barred
        return np.asarray(held[copy_of])
    in_order = np.argsort(first)
    held = np.zeros(len(first), bool)
    held[in_order] = validation_rows(strata(train.y, task)[first[in_order]], wanted, seed, distinct_barred[in_order])
    return np.asarray(held[copy_of])


def disputed(split: Split, task: Task) -> Mask:
    """The pictures that the split has under two labels, which are named."""
    if task == "numbers" or not holds_pictures(split.x):  # Two measurements of one picture may well differ.
        return np.zeros(len(split), bool)
    _, first, copy_of = np.unique(split.hashes, return_index=True, return_inverse=True)
    differs = (split.y != split.y[first[copy_of]]).reshape(len(split), -1).any(axis=1)
    pairs = [(split.name_of(first[copy_of[row]]), split.name_of(row)) for row in np.flatnonzero(differs)]
    _name_pairs("with different labels; they are left out of the held-out figures", pairs)
    return np.asarray((np.bincount(copy_of, differs) > 0)[copy_of])


def check_no_class_is_a_copy(train: Split, in_two: Mask, classes: Sequence[str], origin: str) -> None:
    """Refuses a class, such as a folder `all`, that holds the pictures of the others once more."""
    if len(classes) < 3 or in_two.mean() < 0.9:
        return
    distinct = len(np.unique(train.hashes))
    pairs = np.unique(np.stack([train.hashes, train.y.astype(np.uint64)], axis=1), axis=0)
    copies = np.flatnonzero(np.bincount(pairs[:, 1].astype(np.intp)) >= 0.9 * distinct)
    if len(copies) == 1:
        raise InputError(f"{origin}: the class {classes[int(copies[0])]!r} is a copy of the others; move it elsewhere")


def unseen(split: Split, task: Task, earlier: Mapping[str, Split], trained_on: Hashes) -> Split | None:
    """One of the user's own held-out splits, without the pictures that would flatter or muddle its figure."""
    if not holds_pictures(split.x):
        return split
    repeated = np.zeros(len(split), bool)
    for other in earlier.values():
        rows = np.flatnonzero(np.isin(split.hashes, other.hashes) & ~repeated)
        repeated[rows] = True
        twins = np.flatnonzero(np.isin(other.hashes, split.hashes[rows]))
        twin_of = dict(zip(other.hashes[twins].tolist(), twins.tolist(), strict=True))
        pairs = [(other.name_of(twin_of[int(split.hashes[row])]), split.name_of(row)) for row in rows]
        _name_pairs(f"in {other.name} and {split.name}; they are left out of {split.name}", pairs)
    seen = split.seen_by(trained_on) & ~repeated
    if seen.any():
        names = [split.name_of(row) for row in np.flatnonzero(seen)]
        warn(f"pictures that the model was trained on are left out of {split.name} ({len(names):,}):", *_some(names))
    dropped = repeated | seen | disputed(split, task)
    if split.x.dtype.kind == "f":  # Pictures of NaN are all alike. They stay, for the network to refuse by name.
        dropped[dropped] = [np.isfinite(split.x[row]).all() for row in np.flatnonzero(dropped)]
    return split.without(dropped)


def _name_pairs(where: str, pairs: list[tuple[str, str]]) -> None:
    if pairs:
        warn(f"the same pictures ({len(pairs):,}) stand {where}:", *_some([f"{a} = {b}" for a, b in pairs]))


def _some(lines: list[str]) -> list[str]:
    return lines if len(lines) <= MOST_NAMED else [*lines[:MOST_NAMED], f"and {len(lines) - MOST_NAMED:,} more"]


def _can_choose(count: int, groups: int) -> bool:
    """With less than a sample a class, choosing the best epoch by it would be choosing by chance."""
    return count >= min(groups, DEFAULT_VALIDATION_MOST)


def _validation_count(wanted: float | None, samples: int, groups: int) -> int:
    most = samples - groups
    if wanted is None:
        count = min(round(samples * DEFAULT_VALIDATION_SHARE), DEFAULT_VALIDATION_MOST, most)
        return count if _can_choose(count, groups) else 0
    count = max(1, round(samples * wanted)) if 0 < wanted < 1 else int(wanted)
    if count > most:
        raise InputError(
            f"a validation split of {count:,} leaves a class without training data; "
            f"of these {samples:,} different samples at most {most:,} can be held out"
        )
    return count
