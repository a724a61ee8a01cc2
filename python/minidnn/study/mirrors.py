"""Whether mirroring an image changes its label, as it does for left and right arrows.

A ridge regression learns the labels from the layout of edges, and each image is scored by the fit that leaves it out,
as it is and mirrored. Mirroring matters if some difference between labels is told the right way round on the images,
and the wrong way round on their mirror images. Photos that merely lean one way, or carry a watermark, do not do that.
"""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data import Split

MOST_SAMPLES = 600
_SIDE = 48  # Images are averaged down to about this.
_GRID = 12  # Edges are pooled into this many cells a side,
_REACH = 3  # and paired with those up to this many cells away.
_PIECE_VALUES = 2**20
_SUSPECTS = 4
_MARGIN = 1.5  # Standard errors, above the largest that chance is expected to give in so many tests.

Floats = NDArray[np.floating[Any]]


def mirroring_matters(split: Split) -> bool:
    return len(split.x.shape) == 4 and evidence(split) > 0


def evidence(split: Split) -> float:
    """By how many standard errors the clearest reversal passes what chance would give."""
    reversals, pairs = _reversals(split, np.arange(len(split)))
    clearest = reversals.max()
    if split.y.ndim == 1 and len(pairs) > 2:
        # Among many classes each had few samples, so the most suspect pairs get a test to themselves.
        suspects = {
            tuple(sorted(pairs[place])) for place in np.argsort(-reversals)[:_SUSPECTS] if reversals[place] > -1
        }
        for pair in suspects:
            rows = np.flatnonzero(np.isin(split.y, np.unique(split.y)[list(pair)]))
            clearest = max(clearest, _reversals(split, rows)[0].max())
    return float(clearest) - _MARGIN - math.sqrt(2 * math.log(2 * len(pairs)))


def _reversals(split: Split, rows: NDArray[np.intp]) -> tuple[Floats, list[tuple[int, int]]]:
    """For each output, how clearly mirroring reverses it, alone or against the output that it is then taken for."""
    rows = _spread(split.y, rows)
    labels = split.y[rows] if split.y.ndim > 1 else split.y[rows, None] == np.unique(split.y[rows])
    targets = _standardized(labels.astype(np.float64))
    step = math.ceil(_PIECE_VALUES / math.prod(split.x.shape[1:]))
    images = np.concatenate([_shrunk(split.x[rows[first : first + step]]) for first in range(0, len(rows), step)])
    plain, mirrored = _left_out_scores(_features(images), _features(images[:, :, :, ::-1]), targets)

    taken_for = targets.T @ mirrored
    np.fill_diagonal(taken_for, -np.inf)
    partners = taken_for.argmax(axis=1)
    truth, plain, mirrored = (np.stack([y, y - y[:, partners]], axis=1) for y in (targets, plain, mirrored))
    reversals = np.minimum(_z_scores(truth * plain), -_z_scores(truth * mirrored))
    return reversals.max(axis=0), list(enumerate(partners.tolist()))


def _spread(y: NDArray[Any], rows: NDArray[np.intp]) -> NDArray[np.intp]:
    """At most MOST_SAMPLES of the rows, as evenly over the classes as they allow."""
    rows = np.random.default_rng(0).permutation(rows)
    if y.ndim == 1:
        rows = rows[np.argsort(y[rows], kind="stable")]
        rank_in_class = np.arange(len(rows)) - np.searchsorted(y[rows], y[rows])
        rows = rows[np.argsort(rank_in_class, kind="stable")]
    return np.sort(rows[:MOST_SAMPLES])


def _standardized(columns: Floats) -> Floats:
    return np.asarray((columns - columns.mean(axis=0)) / (columns.std(axis=0) + 1e-6))


def _shrunk(images: NDArray[Any]) -> Floats:
    """As [n, channels, height, width]."""
    planes = np.moveaxis(images[..., :3], 3, 1).astype(np.float32, order="C")
    return _pooled(planes, *(max(3, min(side, _SIDE)) for side in planes.shape[2:]))


def _pooled(planes: Floats, height: int, width: int) -> Floats:
    """The means over a grid of equal cells, which may cut through pixels."""

    def shares(pixels: int, cells: int) -> Floats:
        edges = np.linspace(0, pixels, cells + 1)[:, None] - np.arange(pixels)
        return np.asarray(np.diff(edges.clip(0, 1), axis=0) * cells / pixels, np.float32)

    return np.asarray(shares(planes.shape[2], height) @ planes @ shares(planes.shape[3], width).T)


def _features(images: Floats) -> Floats:
    """Where light and edges lie in the frame, and how edges lie to each other wherever they are."""
    down, across = np.gradient(images, axis=(2, 3))
    # The structure tensor gives an edge's direction whether it is light on dark or dark on light.
    xx, yy, xy = ((a * b).sum(axis=1) for a, b in ((across, across), (down, down), (across, down)))
    edges = np.sqrt(np.stack([xx - yy, yy - xx, 2 * xy, -2 * xy], axis=1).clip(0))
    edges = _pooled(edges, _GRID, _GRID)
    edges /= np.sqrt(np.square(edges).mean(axis=(1, 2, 3), keepdims=True)) + 1e-12

    count, padded = len(images), np.pad(edges, [(0, 0), (0, 0), (0, _REACH), (_REACH, _REACH)])
    features = [_pooled(edges, 4, 4), _pooled(images, 4, 4)]
    for row, column in itertools.product(range(_REACH + 1), range(2 * _REACH + 1)):
        shifted = padded[:, :, row : row + _GRID, column : column + _GRID]
        features.append(edges.reshape(count, 4, -1) @ shifted.reshape(count, 4, -1).transpose(0, 2, 1))
    return np.hstack([feature.reshape(count, -1) for feature in features])


def _left_out_scores(plain: Floats, mirrored: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Each sample's predicted targets, and its mirror image's, from a fit to all the other samples."""
    # What mirroring keeps and what it negates are scaled apart, so that a small asymmetry is not drowned.
    even = _standardized(plain.astype(np.float64) + mirrored)
    odd = plain.astype(np.float64) - mirrored
    odd = (odd - odd.mean(axis=0)) / (np.sqrt(np.square(odd).mean(axis=0)) + 1e-6)
    # Shots of one scene share both. The first counts double, so that it is what recognises them, mirrored or not.
    kept, negated = 2 * even @ even.T / even.shape[1], odd @ odd.T / odd.shape[1]
    inverse = np.linalg.inv(kept + negated + np.eye(len(targets)))
    weights = inverse @ targets

    def scores(kernel: Floats) -> Floats:
        own_share = (kernel * inverse).sum(axis=1) / inverse.diagonal()
        return np.asarray(kernel @ weights - own_share[:, None] * weights)

    return scores(kept + negated), scores(kept - negated)


def _z_scores(products: Floats) -> Floats:
    """How far each column's sum is from what random signs would give."""
    return np.asarray(products.sum(axis=0) / (np.sqrt(np.square(products).sum(axis=0)) + 1e-12))
