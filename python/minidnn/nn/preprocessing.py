"""The input's normalisation, which is part of the model."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray

from minidnn.engine.samples import PIECE_VALUES, Samples
from minidnn.errors import InputError
from minidnn.util.specs import Spec, number, one_of, optional, whole

MEASURED_VALUES = 2**22  # Past this, and MEASURED_SAMPLES, a random subset gives the same figures to a fraction of 1%.
MEASURED_SAMPLES = 256
BYTE_SCALE = 32  # Images that reach this are taken to run to 255.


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


@dataclass(frozen=True, eq=False)
class InputNormalization:
    """Each channel becomes (x - mean) / std. `peak` is the largest magnitude in the data that they came from."""

    mean: NDArray[np.float32]
    std: NDArray[np.float32]
    peak: float

    @classmethod
    def measure(cls, samples: Samples, channels: int) -> "InputNormalization":
        size = math.prod(samples.shape)
        is_image = size > samples.channels  # A vector's rare features could be missing from a subset.
        count = min(samples.count, max(MEASURED_SAMPLES, MEASURED_VALUES // size)) if is_image else samples.count
        rows = np.sort(np.random.default_rng(0).choice(samples.count, count, replace=False))
        # Sums are taken about one of the values, so that a large offset does not cancel the variance away.
        origin = samples.take(rows[:1])[0, 0, 0].astype(np.float64)
        total, squares, peak = np.zeros_like(origin), np.zeros_like(origin), 0.0
        for part in np.array_split(rows, min(count, -(-count * size // PIECE_VALUES))):
            piece = samples.take(part)
            peak = max(peak, float(piece.max()), -float(piece.min()))
            values = np.subtract(piece.reshape(-1, samples.channels).T, origin[:, None], order="C")
            total += values.sum(axis=1)
            squares += np.square(values, out=values).sum(axis=1)
        n = count * size // samples.channels
        std = np.sqrt(np.maximum(squares / n - (total / n) ** 2, 0))
        std[std < 1e-30] = 1  # A constant channel is only centred.
        mean, std = (np.broadcast_to(array, channels).astype(np.float32) for array in (origin + total / n, std))
        return cls(mean, std, peak)

    @property
    def scale(self) -> NDArray[np.float32]:
        return np.asarray(1 / self.std, np.float32)

    @property
    def shift(self) -> NDArray[np.float32]:
        return np.asarray(-self.mean / self.std, np.float32)

    def check_scale(self, images: Samples) -> None:
        """Refuse 0-to-1 images for a 0-to-255 model, and the reverse. Whole numbers may be a dark picture."""
        if self.peak >= BYTE_SCALE:
            wrong = images.dtype == "f32" and images.peak() <= 1 + 1e-3 and images.has_fractions()
            advice = "multiply by 255"
        else:
            wrong = 0 < self.peak <= 8 and images.peak() >= max(BYTE_SCALE, 20 * self.peak)
            advice = "divide by 255"
        if wrong:
            raise InputError(
                f"{images.name} is on another scale than the training data: its values reach {images.peak():.4g}, and "
                f"those reached {self.peak:.4g}; scale it as in training ({advice}?)"
            )
