"""The scores of one image, defined once for `inspect` and for the exported graph."""

from typing import NamedTuple

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.tasks.anomaly_detection.array_ops import Array, compute_top_mean, get_namespace
from sightword.tasks.anomaly_detection.framing import Frame
from sightword.tasks.anomaly_detection.layout import (
    LAYOUTS,
    paint_blocks,
    pool_blocks,
    score_blocks,
)
from sightword.tasks.anomaly_detection.scoring import (
    LAYOUT_INDEX,
    TOP_K,
    MemoryBank,
    combine_distances,
    normalize_score,
    round_features,
    whiten_features,
)


class ImageScores(NamedTuple):
    """The normalized scores of one image.

    Attributes:
        score: The mean of its highest patch and block scores.
        grid: (rows, columns): the higher of the two at each position of the uniform grid.
        similarities: (rows, columns) for each of `MemoryBank.anomaly_classes`.
    """

    score: Array
    grid: Array
    similarities: list[Array]


def score_image(
    bank: MemoryBank,
    frame: Frame,
    feature_map: Array,
    is_patch_inspected: np.ndarray | None = None,
    is_block_inspected: np.ndarray | None = None,
) -> ImageScores:
    """Score an image. See `array_ops` for the rules of this function.

    Args:
        bank: Holds a calibrated head.
        frame: The image's frame.
        feature_map: The frame's features after `blend_neighbors`, shape (rows, columns, C).
        is_patch_inspected: (rows, columns) selects the patches to score, or None for all.
        is_block_inspected: Likewise for the blocks of `layout`.

    Returns:
        The scores. They are 0 where nothing is inspected.
    """
    xp, (rows, columns) = get_namespace(feature_map), (feature_map.shape[n] for n in range(2))
    head: Arrays = bank.head

    def whiten(features: Array) -> Array:
        return whiten_features(head, round_features(features))

    def expand(values: Array) -> Array:
        return frame.expand_to_grid(xp.reshape(values, (rows, columns)))

    patches = bank.score_whitened(whiten(xp.reshape(feature_map, (rows * columns, -1))))
    scores = combine_distances(head, patches.distances)
    if is_patch_inspected is not None:
        scores = scores * is_patch_inspected.ravel()
    grid = expand(scores)
    if LAYOUTS in head:
        blocks = score_blocks(head, whiten(pool_blocks(feature_map, frame)), is_block_inspected)
        blocks = normalize_score(head, blocks, LAYOUT_INDEX)
        grid = xp.maximum(grid, paint_blocks(blocks, frame))
        scores = xp.concat([scores, blocks], axis=0)
    score = compute_top_mean(scores, int(head[TOP_K]))
    return ImageScores(score, grid, [expand(values) for values in patches.similarities])
