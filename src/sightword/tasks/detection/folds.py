"""The detector's cross-validation folds: of images or, as for one image, of their quadrants."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sightword.classifiers.calibration import make_grouped_folds
from sightword.images.matching import compute_box_centers
from sightword.tasks.detection import OBJECTNESS_PER_CELL
from sightword.tasks.detection.training_data import BACKGROUND_ID, IGNORE_ID, AnnotatedFeatureMap

NO_FOLD = -1  # the fold ID of a map that is never held out
_FOLD_COUNT = 4
_CONTEXT_CELLS = 2  # unlabeled margin around a quadrant and its objects


def assign_folds(
    feature_maps: Sequence[AnnotatedFeatureMap], groups: np.ndarray, stride: int
) -> tuple[list[AnnotatedFeatureMap], np.ndarray]:
    """Assign maps to folds, so that the training split of each fold has every class.

    Args:
        feature_maps: Maps of real scenes, of which at least one has a box.
        groups: The group ID of each map. No fold splits a group, unless none can be held out.
        stride: Patches per cell side.

    Returns:
        The maps, or their quadrants, and for each the ID of the fold that holds it out: from 0
        without gaps, or `NO_FOLD`.
    """
    # Quadrants are the fallback, as they hide the variation between images. Even two folds of one
    # image each give better thresholds.
    fold_ids = _compute_fold_ids(feature_maps, groups)
    if fold_ids.max() == NO_FOLD:
        quadrants = [part for item in feature_maps for part in _iter_quadrants(item, stride)]
        quadrant_fold_ids = _compute_fold_ids(quadrants, np.arange(len(quadrants)))
        if quadrant_fold_ids.max() != NO_FOLD:
            return quadrants, quadrant_fold_ids
    return list(feature_maps), fold_ids


def _compute_fold_ids(
    feature_maps: Sequence[AnnotatedFeatureMap], groups: np.ndarray
) -> np.ndarray:
    labels = [item.labels[item.has_box].tolist() or [""] for item in feature_maps]
    map_indices = np.repeat(np.arange(len(labels)), list(map(len, labels)))
    class_ids = np.unique(np.concatenate(labels), return_inverse=True)[1]
    fold_ids = np.full(len(feature_maps), NO_FOLD)
    for _, held_out in make_grouped_folds(class_ids, groups[map_indices], _FOLD_COUNT):
        fold_ids[map_indices[held_out]] = fold_ids.max() + 1
    # Folds without any box would calibrate on negatives alone.
    pairs = zip(feature_maps, fold_ids, strict=True)
    is_validated = any(item.has_box.any() for item, fold_id in pairs if fold_id != NO_FOLD)
    return fold_ids if is_validated else np.full(len(feature_maps), NO_FOLD)


def _iter_quadrants(item: AnnotatedFeatureMap, stride: int) -> Iterator[AnnotatedFeatureMap]:
    """Split a map at the median object center. Each box is entire in exactly one part."""
    centers = compute_box_centers(item.boxes) / stride  # NaN without a box
    size = np.array(item.instance_ids.shape[::-1]) // stride
    if size.min() < 2:
        yield item
        return
    middle = np.median(centers[item.has_box], axis=0) if item.has_box.any() else size / 2
    edges = np.array([(0, 0), np.rint(middle).clip(1, size - 1), size], int)
    for x, y in np.ndindex(2, 2):
        core = np.array([(edges[x, 0], edges[y, 1]), (edges[x + 1, 0], edges[y + 1, 1])])
        is_inside = ((core[0] <= centers) & (centers < core[1])).all(axis=1)
        yield _crop_map(item, core, is_inside, stride)


def _crop_map(
    item: AnnotatedFeatureMap, core: np.ndarray, is_inside: np.ndarray, stride: int
) -> AnnotatedFeatureMap:
    """Keep the background in `core`, [(x0, y0), (x1, y1)] in cells, and the boxes `is_inside`."""
    corners = np.vstack([core, item.boxes[is_inside].reshape(-1, 2) / stride])
    start = np.floor(corners.min(axis=0) - _CONTEXT_CELLS).clip(0).astype(int)
    stop = np.ceil(corners.max(axis=0) + _CONTEXT_CELLS).astype(int)

    def crop_array(array: np.ndarray, per_cell: int) -> np.ndarray:
        (left, top), (right, bottom) = start * per_cell, stop * per_cell
        return array[top:bottom, left:right]

    def crop_ids(ids: np.ndarray, per_cell: int) -> np.ndarray:
        (left, top), (right, bottom) = core * per_cell
        masked = np.where(ids == BACKGROUND_ID, IGNORE_ID, ids)
        masked[top:bottom, left:right] = ids[top:bottom, left:right]
        return crop_array(masked, per_cell)

    boxes = np.where(is_inside[:, None], item.boxes - np.tile(start * stride, 2), np.nan)
    return replace(
        item,
        quantized_features=crop_array(item.quantized_features, stride),
        quantization_scales=crop_array(item.quantization_scales, stride),
        instance_ids=crop_ids(item.instance_ids, stride),
        boxes=boxes.astype(np.float32),
        fine_instance_ids=crop_ids(item.fine_instance_ids, OBJECTNESS_PER_CELL),
        quantized_objectness=crop_array(item.quantized_objectness, OBJECTNESS_PER_CELL),
    )
