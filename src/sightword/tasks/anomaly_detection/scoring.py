"""Patch scores, defined once for `inspect`, for its calibration and for the exported graph.

There are three raw scores:

0. A patch's distance to the memory bank, *weighted* by its resemblance to synthetic and annotated
   anomalies. It finds faint ones among features that vary in normal images, as on circuit boards.
1. That distance alone, as normal stains may resemble the synthetic anomalies.
2. A block's score in `layout`.

Each is normalized on held-out normal images. See `array_ops` for the rules of this module.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.datasets import VOID
from sightword.features.quantization import dequantize
from sightword.tasks.anomaly_detection.array_ops import (
    Array,
    compute_squared_norms,
    gather,
    get_namespace,
    map_row_blocks,
)

# Names of head arrays, as the model file spells them.
BANK_SCALES = "bank_steps"
DEVIATIONS = "deviations"  # of the principal components: they convert whitened values to plain ones
PROTOTYPES = "flaws"  # unit vectors of annotated anomalies, sorted by class
PROTOTYPE_STARTS = "flaw_starts"  # index of the first prototype of each class
PROTOTYPE_CLASSES = "flaw_names"
PROTOTYPE_GAINS = "flaw_gains"  # for each class; only heads of format 2 have unequal ones
ANOMALY_DIRECTION = "flaw_direction"  # from unusual normal patches to the prototypes
SYNTHETIC_WEIGHTS = "pasted_weights"
SYNTHETIC_BIAS = "pasted_bias"
SCORE_UNITS = "typical"  # the divisor of each raw score. Formats 2 and 3 have only the first
TOP_K = "worst_cells"  # patches whose mean is the image score

LAYOUT_INDEX = 2  # among the raw scores
_SEARCH_DIMENSIONS = 64  # leading components for the neighbor search; the rest add to its distance

_NEIGHBORHOOD_WEIGHT = 0.45  # of a patch's 3x3 mean, since a single patch is noisy
_SYNTHETIC_GAIN = 0.08  # score *= 1 + this * softplus(logit of the synthetic classifier)
_INT8_MAX = 127
_EPSILON = 1e-12


def blend_neighbors(feature_map: Array) -> Array:
    """Mix each patch of a (rows, columns, C) map with its 3x3 mean, reflected at the border."""
    xp, sums = get_namespace(feature_map), feature_map
    for axis in range(2):
        last = feature_map.shape[axis] - 1
        indices = xp.arange(last + 1, dtype=np.float32)
        neighbors = xp.abs(indices - 1), last - xp.abs(last - 1 - indices)
        sums = sum((gather(sums, xp.clip(n, 0, last), axis) for n in neighbors), sums)
    return (1 - _NEIGHBORHOOD_WEIGHT) * feature_map + _NEIGHBORHOOD_WEIGHT / 9 * sums


def round_features(features: Array) -> Array:
    """Apply the rounding that the int8 rows of the training table have, to (N, C) features."""
    xp = get_namespace(features)
    steps = xp.expand_dims(xp.maximum(xp.max(xp.abs(features), axis=1), _EPSILON) / _INT8_MAX, 1)
    return xp.round(features / steps) * steps


def whiten_features(whitening: Arrays, features: Array) -> Array:
    """Convert (N, C) features to the coordinates of the memory bank."""
    return (features - whitening["mean"]) @ whitening["axes"]


def _find_nearest(queries: Array, entries: np.ndarray) -> Array:
    """Return the index of the nearest of the (M, D) `entries` for each of the (N, D) `queries`."""
    xp = get_namespace(queries)
    # A column of ones adds the entries' norms within the product, which saves a pass over it.
    matrix = np.vstack([-2 * entries.T, compute_squared_norms(entries)])
    queries = xp.concat([queries, queries[:, :1] * 0 + 1], axis=1)
    return map_row_blocks(lambda block: xp.argmin(block @ matrix, axis=1), queries)


def _compute_synthetic_gains(head: Arrays, whitened: Array) -> Array:
    """Return the factor by which resembling a synthetic anomaly raises each patch's score."""
    if SYNTHETIC_WEIGHTS not in head:
        return 1
    logits = whitened @ head[SYNTHETIC_WEIGHTS] + head[SYNTHETIC_BIAS]
    return 1 + _SYNTHETIC_GAIN * get_namespace(whitened).logaddexp(logits, 0)


class PatchScores(NamedTuple):
    """The raw scores of N patches.

    Attributes:
        distances: (N,) for each of the raw scores 0 and 1.
        similarities: (N,) for each of `MemoryBank.anomaly_classes`.
    """

    distances: list[Array]
    similarities: list[Array]


class MemoryBank:
    """Scores patches by their distance from normal ones.

    Args:
        head: The arrays of `fit_metric`, `make_entries` and `make_prototypes`.

    Attributes:
        anomaly_classes: The annotated anomaly classes that have prototypes.
    """

    def __init__(self, head: Arrays) -> None:
        self.head = head
        self._search_entries = dequantize(head["bank"][:, :_SEARCH_DIMENSIONS], head[BANK_SCALES])
        self._classes: list[str] = head.get(PROTOTYPE_CLASSES, np.empty(0, str)).tolist()
        # Format 2 stored prototypes of synthetic anomalies under the name `VOID`.
        self.anomaly_classes = [name for name in self._classes if name != VOID]

    def compute_distances(self, whitened: Array) -> Array:
        """Return each patch's Euclidean distance to its nearest entry, (N,), from (N, C).

        The entry is the nearest in the leading `_SEARCH_DIMENSIONS` only, so it may be far off in
        the other components. Those add the smaller of their distances to the entry and to the mean.
        """
        xp, split = get_namespace(whitened), _SEARCH_DIMENSIONS
        nearest = _find_nearest(whitened[:, :split], self._search_entries)
        entries = xp.astype(xp.take(self.head["bank"], nearest, axis=0), np.float32)
        steps = xp.expand_dims(xp.take(self.head[BANK_SCALES], nearest, axis=0), 1)
        residuals = whitened - entries * steps
        tail = xp.minimum(*(compute_squared_norms(v[:, split:]) for v in (residuals, whitened)))
        return xp.sqrt(compute_squared_norms(residuals[:, :split]) + tail)

    def score_whitened(self, whitened: Array) -> PatchScores:
        """Score (N, C) patches that `whiten_features` has converted."""
        xp, head = get_namespace(whitened), self.head
        distances, similarities = [self.compute_distances(whitened)], []
        distances.insert(0, distances[0] * _compute_synthetic_gains(head, whitened))
        if self._classes:
            norms = xp.sqrt(compute_squared_norms(whitened)) + _EPSILON
            groups = np.split(head[PROTOTYPES].astype(np.float32), head[PROTOTYPE_STARTS][1:])
            similarities = [xp.maximum(xp.max(whitened @ g.T, axis=1) / norms, 0) for g in groups]
            gains = xp.max(xp.stack(similarities, axis=1) * head[PROTOTYPE_GAINS], axis=1)
            distances[0] = distances[0] * (1 + gains)
            if ANOMALY_DIRECTION in head:
                distances[0] = distances[0] * xp.exp(whitened @ head[ANOMALY_DIRECTION] / norms)
        pairs = zip(self._classes, similarities, strict=True)
        return PatchScores(distances, [values for name, values in pairs if name != VOID])


def normalize_score(head: Arrays, raw_scores: Array, index: int) -> Array:
    """Convert values of the raw score `index` to the units of the image score."""
    return raw_scores / float(head[SCORE_UNITS].flat[index])


def combine_distances(head: Arrays, raw_scores: list[Array]) -> Array:
    """Normalize the leading raw scores, and return their elementwise maximum."""
    pairs = enumerate(raw_scores[: head[SCORE_UNITS].size])
    scores = (normalize_score(head, values, index) for index, values in pairs)
    return reduce(get_namespace(raw_scores[0]).maximum, scores)
