"""What a model does to its inputs before the first layer, and to its outputs after the last."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

from minidnn.util.arrays import as_numbers, finite_range
from minidnn.util.specs import FLOAT32_MAX, Spec, SpecError, number, one_of, optional, refuse, spec_of, whole

FAR = 1000  # A mean this many deviations from zero would leave float32 too few digits for the values around it.
PLAIN_TARGETS = (0.1, 3.0)  # Targets with a deviation in this range, and a mean within it, train as they are.


@dataclass(frozen=True, repr=False)
class ImageFit(Spec):
    """How a picture becomes the input's pixels.

    rule    "stretch" scales the whole picture to the input; "crop" scales its shorter side and keeps the middle
    filter  Pillow's, anti-aliased
    share   under "crop", how much of the shorter side is kept
    depth   the bits in use in the image files that the model learnt from, where that is known
    """

    rule: Annotated[Literal["stretch", "crop"], one_of("stretch", "crop")] = "stretch"
    filter: Annotated[Literal["bilinear", "bicubic"], one_of("bilinear", "bicubic")] = "bilinear"
    share: Annotated[float, number(0.1, 1)] = 1.0
    depth: Annotated[int | None, optional(whole(8, 16))] = None

    @property
    def name(self) -> str:
        return f"{self.rule}-{self.filter}"

    @classmethod
    def named(cls, name: str) -> "ImageFit | None":
        rule, _, resampling = name.partition("-")
        try:
            return cls.from_fields({"rule": rule, "filter": resampling})
        except SpecError:
            return None


def _per_channel(name: str, values: Any) -> NDArray[Any]:
    """A read-only vector, in float32 unless that would round it."""
    array = np.atleast_1d(as_numbers(name, values)).astype(np.float64)
    if array.ndim != 1 or not array.size:
        raise refuse(name, "a number, or one for each channel", values)
    finite_range(name, array)
    array = array.astype(np.float32) if (array.astype(np.float32) == array).all() else array
    array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False, repr=False)
class Normalization(Spec):
    """Each channel becomes (x - mean) / std.

    `peak` and `least` are the largest magnitude and the lowest value in the data that these came from, if known.
    """

    mean: Annotated[NDArray[Any], _per_channel]
    std: Annotated[NDArray[Any], _per_channel]
    peak: Annotated[float | None, optional(number(0))] = None
    least: Annotated[float | None, optional(number(-FLOAT32_MAX))] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        number(1e-31)(self.label("std"), self.std.min())

    def __repr__(self) -> str:
        mean, std = (np.array2string(array, precision=6, separator=", ", threshold=8) for array in self)
        return f"Normalization(mean={mean}, std={std})"

    def __iter__(self) -> Any:
        return iter((self.mean, self.std))

    @classmethod
    def identity(cls, channels: int) -> "Normalization":
        return cls(np.zeros(channels), np.ones(channels))

    @classmethod
    def from_data(cls, data: Any) -> "Normalization":
        """Also reads a pair, (mean, std)."""
        return cls(*data) if isinstance(data, tuple | list) and len(data) == 2 else super().from_data(data)

    @classmethod
    def measure(cls, pieces: Iterable[NDArray[Any]], channels: int) -> "Normalization":
        """From pieces of [values, channels or 1]."""
        count, total, squares, ends, origin = 0, 0.0, 0.0, [], None
        for piece in pieces:
            # Sums are taken about one of the values, so that a large offset does not cancel the variance away.
            origin = piece[0].astype(np.float64) if origin is None else origin
            values = np.subtract(piece.T, origin[:, None], order="C")
            count += len(piece)
            total += values.sum(axis=1)
            squares += np.square(values, out=values).sum(axis=1)
            ends += [float(piece.min()), float(piece.max())]
        mean = np.asarray(origin) + total / count
        std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, np.zeros_like(mean)))
        std[std < 1e-30] = 1  # A constant channel is only centred.
        mean = np.where(np.abs(mean) > FAR * std, mean, mean.astype(np.float32))
        return cls(mean, std.astype(np.float32), max(map(abs, ends)), min(ends)).spread(channels)

    @classmethod
    def of_targets(cls, targets: NDArray[np.float64]) -> "Normalization":
        mean, std = targets.mean(axis=0), targets.std(axis=0)
        constant = np.ptp(targets, axis=0) == 0
        std[constant] = np.maximum(np.abs(mean[constant]), 1)  # Later batches may differ by as much.
        least, most = PLAIN_TARGETS
        plain = (np.abs(mean) <= most) & (std >= least) & (std <= most)
        return cls(np.where(plain, 0, mean), np.where(plain, 1, np.maximum(std, 1e-30)))

    def spread(self, channels: int) -> "Normalization":
        """With a value for each of that many channels."""
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise SpecError(
                f"the normalisation has {len(self.mean):,} means and {len(self.std):,} deviations, not {channels:,}"
            )
        return replace(self, mean=np.broadcast_to(self.mean, channels), std=np.broadcast_to(self.std, channels))

    @functools.cached_property
    def origin(self) -> NDArray[np.float64] | None:
        """The part of the mean that must be taken off before rounding to float32, if any."""
        far = np.abs(self.mean) > FAR * self.std.astype(np.float64)
        return np.where(far, self.mean, 0).astype(np.float64) if far.any() else None

    @property
    def scale(self) -> NDArray[np.float32]:
        return np.asarray(1 / self.std, np.float32)

    @property
    def shift(self) -> NDArray[np.float32]:
        """What is added to (x - origin) * scale."""
        rest = self.mean if self.origin is None else self.mean - self.origin
        return np.asarray(-rest / self.std, np.float32)


def _fit(name: str, value: Any) -> Any:
    return ImageFit.named(value) or value if isinstance(value, str) else ImageFit.from_data(value)


@dataclass(frozen=True, eq=False, repr=False)
class Preprocessing(Spec):
    """A part is None until it is given, or set by the first training data.

    fit      how pictures are fitted to the input; a bare name stands for a rule that this version lacks
    inputs   what the first layer sees of the input
    targets  in regression, what the last layer gives for the targets
    """

    fit: Annotated[ImageFit | str | None, optional(_fit)] = None
    inputs: Annotated[Normalization | None, optional(spec_of(Normalization))] = None
    targets: Annotated[Normalization | None, optional(spec_of(Normalization))] = None

    @property
    def fit_name(self) -> str | None:
        return self.fit.name if isinstance(self.fit, ImageFit) else self.fit
