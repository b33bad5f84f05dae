"""The exemplar head's parameters and forward pass: from feature maps to scored peaks."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import cv2
import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.training.exemplars import GRID_PER_CELL

DESCRIPTOR_PARTS = 5  # the center, two center-surround differences, and the x and y differences
RIVAL_SIZE_RATIO = 2  # objects of two classes cannot be concentric unless sizes differ this much
_BLUR_SIGMAS = (0.1, 0.25, 0.55)  # of the object's size: the center and the two surrounds
_DIFFERENCE_OFFSET = 0.35  # of the object's size, to each side of the center
_BORDER_SIGMA = 0.2  # of the object's size: scores fade at the border, where the context is missing
_MAX_BLUR_CHANNELS = 128  # OpenCV's limit for one call
# Distances in object sizes: two peaks are one object within the first, and within the second if
# the score between them has no significant dip.
_SUPPRESSION_DISTANCE, _MERGE_DISTANCE = 0.4, 1.0
_SADDLE_FRACTIONS = np.linspace(0.2, 0.8, 5)  # of the line between two peaks


@dataclass(frozen=True)
class ChannelProjection:
    """Maps the encoders' features and the colors to the head's standardized channels."""

    feature_weights: Sequence[np.ndarray]  # for each encoder: (feature dim, components)
    color_gains: np.ndarray  # (color channels,)
    mean: np.ndarray  # (channels,)

    def project_features(self, encoder_index: int, features: np.ndarray) -> np.ndarray:
        """Reduce one encoder's features (..., feature dim) to their principal components."""
        weights = self.feature_weights[encoder_index]
        return (features.reshape(-1, len(weights)) @ weights).reshape(*features.shape[:-1], -1)

    def stack_channels(
        self, components: Sequence[np.ndarray], colors: np.ndarray, is_valid: np.ndarray
    ) -> np.ndarray:
        """Return the channels on the grid, with the colors last. They are 0 at nodata."""
        upsampled = [cv2.resize(c, None, fx=GRID_PER_CELL, fy=GRID_PER_CELL) for c in components]
        return (np.dstack([*upsampled, colors * self.color_gains]) - self.mean) * is_valid[
            ..., None
        ]


@dataclass(frozen=True)
class ClassTemplate:
    """The detector of one class. A typical object scores 1, and the average position 0."""

    name: str
    sizes: np.ndarray  # (sizes, 2): each (width, height) that is searched, in training pixels
    weights: np.ndarray  # (DESCRIPTOR_PARTS, channels)
    min_dip: float  # of the score between two peaks, for them to be separate objects
    threshold: float  # the score at which the confidence is 0.5
    slope: float  # of the confidence's logit, by the score
    mask_weights: np.ndarray  # (channels,): their product is higher inside an object than around it


@dataclass(frozen=True)
class ExemplarHead:
    """The fitted exemplar head."""

    projection: ChannelProjection
    templates: Sequence[ClassTemplate]
    scale: float  # at which the training images were encoded
    count_error: float  # cross-validated on the fully annotated images; NaN with fewer than two

    def to_arrays(self) -> Arrays:
        """Return all parameters as flat arrays, under the keys of the model file."""
        projection = self.projection
        values: dict[str, float | np.ndarray] = {
            "scale": self.scale,
            "count_error": self.count_error,
        }
        values |= {"color_gains": projection.color_gains, "mean": projection.mean}
        values |= {f"encoder{i}": weights for i, weights in enumerate(projection.feature_weights)}
        arrays = {key: np.asarray(value) for key, value in values.items()}
        for field in fields(ClassTemplate):
            arrays[f"class.{field.name}"] = np.array(
                [getattr(t, field.name) for t in self.templates]
            )
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> ExemplarHead:
        """Rebuild a head from the result of `to_arrays`."""
        weights = [arrays[key] for key in sorted(arrays) if key.startswith("encoder")]
        columns = [arrays[f"class.{field.name}"] for field in fields(ClassTemplate)]
        return cls(
            ChannelProjection(weights, arrays["color_gains"], arrays["mean"]),
            [ClassTemplate(str(name), *row) for name, *row in zip(*columns, strict=True)],
            arrays["scale"].item(),
            arrays["count_error"].item(),
        )


class DescriptorField:
    """The descriptor of an object of one size at every grid position. It is linear in `channels`.

    Args:
        channels: Shape (rows, columns, channels).
        size: The object's (width, height) in grid positions.
    """

    def __init__(self, channels: np.ndarray, size: np.ndarray) -> None:
        self._blurs = [_blur(channels, sigma * size) for sigma in _BLUR_SIGMAS]
        offsets = np.maximum(np.rint(_DIFFERENCE_OFFSET * size), 1).astype(int)
        # For x and then y: the index before and the index after each position.
        self._neighbors = [
            np.add.outer([-offset, offset], np.arange(length)).clip(0, length - 1)
            for length, offset in zip(channels.shape[1::-1], offsets, strict=True)
        ]
        ones = np.ones((*channels.shape[:2], 1), np.float32)
        self.border_gain = _blur(ones, _BORDER_SIGMA * size, cv2.BORDER_CONSTANT)[..., 0]

    def gather(self, positions: np.ndarray) -> np.ndarray:
        """Return the descriptors (N, DESCRIPTOR_PARTS * channels) at integer (x, y) `positions`."""
        xs, ys = positions.T
        center, middle, wide = (blur[ys, xs] for blur in self._blurs)
        left, right = self._blurs[0][ys, self._neighbors[0][:, xs]]
        top, bottom = self._blurs[0][self._neighbors[1][:, ys], xs]
        parts = center, center - middle, middle - wide, (right - left) / 2, (bottom - top) / 2
        return np.hstack(parts) * self.border_gain[ys, xs, None]

    def compute_scores(self, weights: np.ndarray) -> np.ndarray:
        """Return the product of each position's descriptor with `weights` (parts, channels)."""
        center, middle, wide = (
            (blur.reshape(-1, blur.shape[2]) @ weights.T).T.reshape(-1, *blur.shape[:2])
            for blur in self._blurs
        )
        (left, right), (top, bottom) = self._neighbors
        differences = center[3][:, right] - center[3][:, left] + center[4][bottom] - center[4][top]
        scores = center[0] + center[1] - middle[1] + middle[2] - wide[2] + differences / 2
        return scores * self.border_gain


def _blur(maps: np.ndarray, sigmas: np.ndarray, border: int = cv2.BORDER_REFLECT) -> np.ndarray:
    x, y = sigmas.tolist()
    chunks = np.array_split(maps, -(-maps.shape[2] // _MAX_BLUR_CHANNELS), axis=2)
    return np.dstack([cv2.GaussianBlur(c, (0, 0), x, sigmaY=y, borderType=border) for c in chunks])


class Peaks(NamedTuple):
    """The candidate objects of one class in one map, by descending score."""

    positions: np.ndarray  # (N, 2) integer (x, y) on the grid
    size_indices: np.ndarray  # (N,): the size that scored highest
    scores: np.ndarray  # (N,)


def find_peaks(
    score_maps: np.ndarray, sizes: np.ndarray, is_valid: np.ndarray, min_dip: float
) -> Peaks:
    """Find the local maxima above 0, with non-maximum suppression.

    Args:
        score_maps: Shape (sizes, rows, columns).
        sizes: (width, height) of each size, in grid positions.
        is_valid: Shape (rows, columns). There are no peaks where it is False.
        min_dip: See `ClassTemplate.min_dip`.

    Returns:
        The peaks.
    """
    from scipy.spatial import KDTree

    best = score_maps.max(axis=0) * is_valid
    ys, xs = np.nonzero((best >= cv2.dilate(best, np.ones((3, 3), np.uint8))) & (best > 0))
    order = np.argsort(-best[ys, xs], kind="stable")
    ys, xs = ys[order], xs[order]
    peaks = Peaks(np.column_stack([xs, ys]), score_maps[:, ys, xs].argmax(axis=0), best[ys, xs])

    tree = KDTree(peaks.positions / sizes.max(axis=0))
    pairs = tree.query_pairs(_MERGE_DISTANCE, output_type="ndarray")  # the stronger peak is first
    starts, ends = peaks.positions[pairs.T]
    distances = np.hypot(*((ends - starts) / sizes[peaks.size_indices[pairs]].max(axis=1)).T)
    line = np.rint(starts + _SADDLE_FRACTIONS[:, None, None] * (ends - starts)).astype(int)
    dips = peaks.scores[pairs[:, 1]] - best[line[..., 1], line[..., 0]].min(axis=0)
    is_kept = suppress_pairs(
        pairs[(distances <= _SUPPRESSION_DISTANCE) | (dips < min_dip)], len(xs)
    )
    return Peaks(*(column[is_kept] for column in peaks))


def suppress_pairs(pairs: np.ndarray, count: int) -> np.ndarray:
    """Run greedy suppression on `count` ranked items, given (stronger, weaker) index pairs."""
    is_kept = np.ones(count, bool)
    for stronger, weaker in sorted(pairs.tolist()):
        if is_kept[stronger]:
            is_kept[weaker] = False
    return is_kept
