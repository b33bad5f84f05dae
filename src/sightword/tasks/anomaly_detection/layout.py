"""The layout score, which compares each block of a part with the same block of normal parts.

Patch scores ignore position, so they miss a component that is absent, misplaced, or normal only
for another variant of the part. Scoring follows the rules of `array_ops`.
"""

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.features.quantization import dequantize, quantize
from sightword.tasks.anomaly_detection.array_ops import (
    Array,
    compute_squared_norms,
    gather,
    get_namespace,
)
from sightword.tasks.anomaly_detection.framing import AxisMapping, Frame
from sightword.tasks.anomaly_detection.scoring import DEVIATIONS

GRID_SIDE = 8  # blocks along each side of the part
BLOCK_COUNT = GRID_SIDE**2

# Names of head arrays.
LAYOUTS = "layouts"  # (blocks, images, dimensions)
_LAYOUT_SCALES = "layout_steps"
_BLOCK_SPREADS = "block_spreads"  # the typical distance of each block, relative to the others

_DIMENSIONS = 192  # leading principal components that describe a block
_MIN_SPREAD = 0.5  # a block that is constant in the training images may still change a little
_PRIOR_IMAGE_COUNT = 2  # pseudo-count of the prior that all blocks have the same spread
_EPSILON = 1e-12


def compute_block_edges(axis: AxisMapping) -> Array:
    """Return the `GRID_SIDE` + 1 edges of the blocks, in patches of the uniform grid."""
    return axis.start + (axis.stop - axis.start) * np.linspace(
        0, 1, GRID_SIDE + 1, dtype=np.float32
    )


def pool_blocks(feature_map: Array, frame: Frame) -> Array:
    """Average a (rows, columns, C) map over each block. Returns (`BLOCK_COUNT`, C)."""
    xp, weights = get_namespace(feature_map), []
    for axis in frame.axes:
        edges = xp.expand_dims(axis.map_to_frame(compute_block_edges(axis)), 1)
        starts = xp.arange(axis.frame_length, dtype=np.float32)
        overlaps = xp.maximum(xp.minimum(edges[1:], starts + 1) - xp.maximum(edges[:-1], starts), 0)
        weights.append(overlaps / xp.maximum(edges[1:] - edges[:-1], _EPSILON))
    bands = weights[0] @ xp.permute_dims(feature_map, (1, 0, 2))
    return xp.reshape(weights[1] @ xp.permute_dims(bands, (1, 0, 2)), (BLOCK_COUNT, -1))


def paint_blocks(block_scores: Array, frame: Frame) -> Array:
    """Convert (`BLOCK_COUNT`,) scores to the uniform grid, with 0 on the backdrop."""
    xp = get_namespace(block_scores)
    scores = xp.reshape(block_scores, (GRID_SIDE, GRID_SIDE))
    for axis in frame.axes:
        centers = xp.arange(axis.length, dtype=np.float32) + 0.5
        fractions = (centers - axis.start) / xp.maximum(axis.stop - axis.start, 1)
        is_on_part = xp.astype((fractions > 0) & (fractions < 1), np.float32)
        scores = gather(scores, xp.clip(fractions * GRID_SIDE, 0, GRID_SIDE - 1), 0)
        scores = xp.permute_dims(scores, (1, 0)) * is_on_part
    return scores


def _describe_blocks(head: Arrays, whitened: Array) -> Array:
    return whitened[:, :_DIMENSIONS] * head[DEVIATIONS][:_DIMENSIONS]


def _match_blocks(squared_distances: Array, weights: np.ndarray) -> Array:
    """Reduce (blocks, images) squared distances to each block's distance to its best match.

    An image is penalized by how much worse it matches overall than the best one, so that blocks
    are compared with the same variant of the part. `weights` select the blocks that count for it.
    """
    xp = get_namespace(squared_distances)
    overall = xp.asarray(weights / max(weights.sum(), 1)) @ squared_distances
    return xp.sqrt(xp.min(squared_distances + (overall - xp.min(overall)), axis=1))


def fit_layout(head: Arrays, whitened: np.ndarray) -> Arrays:
    """Fit the layout arrays on the whitened blocks (images × `BLOCK_COUNT`, C) of normal images."""
    count, ones = len(whitened) // BLOCK_COUNT, np.ones(BLOCK_COUNT, np.float32)
    if not count:
        return {}
    layouts = _describe_blocks(head, whitened).reshape(count, BLOCK_COUNT, -1).transpose(1, 0, 2)
    norms, variances = compute_squared_norms(layouts), ones
    if count > 1:
        distances = norms[:, :, None] + norms[:, None] - 2 * layouts @ layouts.transpose(0, 2, 1)
        others = (np.delete(distances[:, n], n, axis=1).clip(_EPSILON) for n in range(count))
        variances = np.mean([_match_blocks(other, ones) ** 2 for other in others], axis=0)
    shrunk = (count * variances / variances.mean() + _PRIOR_IMAGE_COUNT) / (
        count + _PRIOR_IMAGE_COUNT
    )
    arrays = *quantize(layouts), np.sqrt(shrunk).clip(_MIN_SPREAD)
    return dict(zip((LAYOUTS, _LAYOUT_SCALES, _BLOCK_SPREADS), arrays, strict=True))


def select_layouts(layout: Arrays, is_selected: np.ndarray) -> Arrays:
    """Restrict the result of `fit_layout` to the images that `is_selected` marks."""
    if not is_selected.any():
        return {}
    return layout | {name: layout[name][:, is_selected] for name in (LAYOUTS, _LAYOUT_SCALES)}


def score_blocks(head: Arrays, whitened: Array, is_inspected: np.ndarray | None = None) -> Array:
    """Return the raw layout scores of one image.

    Args:
        head: Holds the arrays of `fit_layout`.
        whitened: Its blocks, shape (`BLOCK_COUNT`, C).
        is_inspected: (`BLOCK_COUNT`,) selects the blocks to score, or None for all.

    Returns:
        Shape (`BLOCK_COUNT`,), with 0 for the other blocks.
    """
    xp, layouts = get_namespace(whitened), dequantize(head[LAYOUTS], head[_LAYOUT_SCALES])
    weights = (np.ones(BLOCK_COUNT) if is_inspected is None else is_inspected).astype(np.float32)
    differences = xp.expand_dims(_describe_blocks(head, whitened), 1) - layouts
    return _match_blocks(compute_squared_norms(differences), weights) * (
        weights / head[_BLOCK_SPREADS]
    )
