"""Fitting the anomaly head, and calibrating it on held-out images.

An image is scored by the functions that score new images, with the final head less its own bank
entries, prototypes and layout. The whitening and the synthetic classifier are costly to fit, so
they are fitted without a whole fold. An image's *points* are its scored patches and blocks.
"""

from dataclasses import dataclass

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.tasks.anomaly_detection.feature_maps import AreaMask
from sightword.tasks.anomaly_detection.layout import (
    BLOCK_COUNT,
    LAYOUTS,
    fit_layout,
    score_blocks,
    select_layouts,
)
from sightword.tasks.anomaly_detection.memory_bank import (
    IS_SYNTHETIC,
    fit_metric,
    make_entries,
    make_prototypes,
    score_rows,
    select_bank_rows,
    whiten_rows,
)
from sightword.tasks.anomaly_detection.scoring import (
    LAYOUT_INDEX,
    SCORE_UNITS,
    TOP_K,
    combine_distances,
)
from sightword.tasks.anomaly_detection.training_data import (
    BOX,
    RELATIVE_Y,
    get_block_mask,
)
from sightword.training.table import IMAGE_KEY, FeatureTable, rank_within_class

# Names of head arrays. Scores are sorted.
NORMAL_SCORES = "held_out"
ANOMALOUS_SCORES = "held_out_flaws"
NORMAL_IMAGE_COUNT = "independent_images"  # rotated copies and bands of an image count once
_POINT_IMAGES = "point_images"  # the points of the held-out normal images
_POINT_BOXES = "point_boxes"
_POINT_SCORES = "point_scores"

_FOLD_COUNT = 5
_MAX_LEAVE_ONE_OUT_GROUPS = 10  # with so few, every group matters, so each is a fold
_MIN_SCORE = 1e-3  # held-out scores are used as divisors and in logarithms
# The raw scores are aligned at the mean of their highest held-out values, near the threshold.
_ALIGNED_FRACTION = 0.1
_MIN_ALIGNED_COUNT = 4
# For each raw score. A small change of light or pose shifts all blocks at once, and is no anomaly.
_SCORE_MARGINS = (1.0, 1.0, 1.25)


@dataclass(frozen=True)
class LabeledTable:
    """A table of patches, with their roles in fitting and in cross-validation.

    Attributes:
        table: N rows.
        is_normal: (N,) selects the normal rows.
        anomaly_labels: (N,) each row's anomaly class, or "".
        groups: (N,) rows of one group are held out together.
        image_ids: (N,) rows with one ID are scored as one image. -1 is not scored.
        top_k: The number of points whose mean is an image's score.
        required_rows: Indices of rows that the memory bank must contain.
    """

    table: FeatureTable
    is_normal: np.ndarray
    anomaly_labels: np.ndarray
    groups: np.ndarray
    image_ids: np.ndarray
    top_k: int
    required_rows: np.ndarray


def fit_calibrated_head(data: LabeledTable) -> Arrays:
    """Fit the head on all rows, with the normalization and the held-out scores."""
    table, is_block = data.table, get_block_mask(data.table)
    is_normal_patch = data.is_normal & ~is_block
    is_anomalous = np.isin(table[IMAGE_KEY], table[IMAGE_KEY][data.anomaly_labels != ""])
    groups, image_ids = data.groups, data.image_ids
    image_count = len(np.unique(groups[data.is_normal & (image_ids >= 0)]))
    if is_single_image := len(np.unique(groups[data.is_normal])) == 1:
        # Horizontal bands serve as images, and have no layout.
        bands = np.minimum(table[RELATIVE_Y] * _FOLD_COUNT, _FOLD_COUNT - 1).astype(int)
        groups, image_ids = (np.where(data.is_normal, bands, ids) for ids in (groups, image_ids))
    folds = _assign_folds(groups, data.is_normal, is_anomalous & ~data.is_normal)

    labels = np.where(is_block, "", data.anomaly_labels)
    is_original = data.groups == table[IMAGE_KEY]  # a copy would shrink the blocks' spreads
    block_rows = np.flatnonzero(is_block & data.is_normal & is_original & (not is_single_image))
    block_rows = block_rows[np.argsort(table[IMAGE_KEY][block_rows], kind="stable")]

    def fit_fold_metric(is_used: np.ndarray) -> Arrays:
        # A synthetic copy of an anomalous image may show the real anomaly.
        excluded_keys = table[IMAGE_KEY][is_anomalous | ~is_used]
        is_synthetic = table[IS_SYNTHETIC] & ~np.isin(table[IMAGE_KEY], excluded_keys)
        return fit_metric(table, *map(np.flatnonzero, (is_normal_patch & is_used, is_synthetic)))

    final_metric = fit_fold_metric(np.ones(len(folds), bool))
    entry_rows, prototype_rows = select_bank_rows(
        final_metric, table, np.flatnonzero(is_normal_patch), labels
    )
    entry_rows = np.append(entry_rows, data.required_rows)

    def make_arrays(metric: Arrays) -> tuple[Arrays, Arrays]:
        blocks = whiten_rows(metric, table, block_rows)
        return make_entries(metric, table, entry_rows), fit_layout(metric, blocks)

    raw_scores = np.zeros((len(folds), LAYOUT_INDEX + 1), np.float32)
    is_scored = (folds >= 0) & (image_ids >= 0)
    for fold in np.unique(folds[is_scored]):
        if not (is_normal_patch & (folds != fold)).any():
            continue
        entries, layout = make_arrays(metric := fit_fold_metric(folds != fold))
        for group in np.unique(groups[is_scored & (folds == fold)]):
            is_other = groups != group
            head = metric | {name: array[is_other[entry_rows]] for name, array in entries.items()}
            head |= select_layouts(layout, is_other[block_rows[::BLOCK_COUNT]])
            head |= make_prototypes(
                metric | entries, table, prototype_rows[is_other[prototype_rows]], labels
            )
            rows = np.flatnonzero(is_scored & ~is_other)
            raw_scores[rows] = _score_points(head, table, rows)
    entries, layout = make_arrays(final_metric)
    head = final_metric | entries | layout
    head |= make_prototypes(head, table, prototype_rows, labels)
    head |= {TOP_K: np.array(data.top_k), NORMAL_IMAGE_COUNT: np.array(image_count)}

    rows = np.flatnonzero(is_scored & data.is_normal)
    images = np.unique(image_ids[rows], return_inverse=True)[1]
    head[SCORE_UNITS] = _fit_score_units(raw_scores[rows], images, data.top_k)
    scores = combine_distances(head, list(raw_scores.T))
    head[NORMAL_SCORES] = _compute_image_scores(scores[rows], images, data.top_k)
    if BOX in table:
        points = images.astype(np.int32), table[BOX][rows], scores[rows]
        head |= dict(zip((_POINT_IMAGES, _POINT_BOXES, _POINT_SCORES), points, strict=True))
    rows = np.flatnonzero(is_scored & ~data.is_normal)
    head[ANOMALOUS_SCORES] = _compute_image_scores(scores[rows], image_ids[rows], data.top_k)
    return head


def _assign_folds(
    groups: np.ndarray, is_normal: np.ndarray, is_anomalous: np.ndarray
) -> np.ndarray:
    """Distribute the normal groups evenly, and then the anomalous ones. Other rows get -1."""
    normal = np.unique(groups[is_normal])
    ordered = np.append(normal, np.setdiff1d(groups[is_anomalous], normal))
    fold_count = len(normal) if len(normal) <= _MAX_LEAVE_ONE_OUT_GROUPS else _FOLD_COUNT
    order, is_assigned = np.argsort(ordered), is_normal | is_anomalous
    folds = np.full(len(groups), -1)
    folds[is_assigned] = order[np.searchsorted(ordered[order], groups[is_assigned])] % fold_count
    return folds


def _score_points(head: Arrays, table: FeatureTable, rows: np.ndarray) -> np.ndarray:
    """Return the raw scores of `rows`. A patch has no layout score, and a block no other."""
    scores, is_block = np.zeros((len(rows), LAYOUT_INDEX + 1)), get_block_mask(table)[rows]
    if not is_block.all():
        scores[~is_block, :LAYOUT_INDEX] = score_rows(head, table, rows[~is_block])
    if LAYOUTS in head and is_block.any():
        images = rows[is_block].reshape(-1, BLOCK_COUNT)
        layouts = [score_blocks(head, whiten_rows(head, table, blocks)) for blocks in images]
        scores[is_block, LAYOUT_INDEX] = np.concatenate(layouts)
    return scores


def _compute_image_scores(scores: np.ndarray, images: np.ndarray, top_k: int) -> np.ndarray:
    """Return the sorted means of each image's `top_k` highest point scores."""
    is_top = rank_within_class(images, -scores) < top_k
    indices = np.unique(images[is_top], return_inverse=True)[1]
    return np.sort(np.bincount(indices, scores[is_top]) / np.bincount(indices)).clip(_MIN_SCORE)


def _fit_score_units(raw_scores: np.ndarray, images: np.ndarray, top_k: int) -> np.ndarray:
    """Return divisors that align the raw scores, and give the median image a score of 1."""
    by_score = np.array([_compute_image_scores(column, images, top_k) for column in raw_scores.T])
    count = max(round(_ALIGNED_FRACTION * by_score.shape[1]), _MIN_ALIGNED_COUNT)
    units = by_score[:, -count:].mean(axis=1) * _SCORE_MARGINS
    combined = combine_distances({SCORE_UNITS: units}, list(raw_scores.T))
    return units * np.median(_compute_image_scores(combined, images, top_k))


def compute_normal_scores(head: Arrays, area: AreaMask | None) -> np.ndarray:
    """Return the sorted scores of the held-out normal images within `area`, or in all of them."""
    if area is None or _POINT_BOXES not in head:
        return head[NORMAL_SCORES]
    is_inside = area.select_boxes(head[_POINT_BOXES].astype(np.float32))
    points = head[_POINT_SCORES][is_inside], head[_POINT_IMAGES][is_inside]
    return (
        _compute_image_scores(*points, int(head[TOP_K])) if is_inside.any() else head[NORMAL_SCORES]
    )
