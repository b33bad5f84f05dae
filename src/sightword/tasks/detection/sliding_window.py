"""Sliding-window detection with a linear classifier, on one feature map or an image pyramid.

A feature map is reduced to descriptor maps (the position within an object, and PCA components)
and class probabilities. A window's logit for a class view is that view's template on the pooled
descriptors, plus a template shared by all views on the pooled probability of its class. The shared
template learns what a well-aligned window looks like, which helps classes with few examples.

Sizes are square roots of box areas. Lengths are in patches unless a name says otherwise.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np

from sightword.classifiers.scoring import sigmoid, softmax
from sightword.features.extractor import FeatureExtractor
from sightword.features.scale import (
    EncoderWindow,
    compute_training_scale,
    get_detector_stride,
    make_scaled_window,
)
from sightword.images import Picture
from sightword.images.geometry import Region, compute_box_iou
from sightword.methods.interface import PatchGeometry
from sightword.runtime.jit import jit_compile
from sightword.runtime.parallel import ordered_map
from sightword.tasks.classification.open_set import OpenSetClassifier
from sightword.tasks.detection.heads import FeatureReducer, SlidingWindowHead
from sightword.tasks.detection.postprocessing import ScoredBoxes, apply_nms

# The (x, y) frequencies of the cosines that encode a patch's position within its object's box.
PART_FREQUENCIES = np.array([(x, y) for x in range(4) for y in range(3)][1:])
MAX_WINDOW_RATIO = 1.25  # the largest window size, over the image size
OVERHANG_FRACTION = 0.125  # of a window's side: how far it may extend outside the image
_SIZE_STEP = 2**0.25  # ratio of consecutive window sizes
_STRIDE_FRACTION = 0.125  # of a window's side

_WINDOW_BATCH_SIZE = 4096
_TILE_PATCHES = 160  # side scanned at once: keeps float32 integral images precise, and memory flat
_MAX_VIEWS_PER_WINDOW = 16  # class views whose templates are evaluated on one window
_MIN_CLASS_PEAK = 0.5  # of its typical probability: a class that never reaches this is skipped
_MIN_LOGIT = -6.0  # weaker windows are dropped before NMS, except the best of each batch

_MIN_SIZE_RATIO = 0.75  # the smallest size searched, over that of small training objects
# For a model of crops, the search extends down to the larger of these two sizes in any case.
_CROP_SIZE_FRACTION, _CROP_SIZE_PIXELS = 1 / 8, 48
_MAX_UPSCALE = 2  # of the image, for small objects
_MAX_PATCH_COUNT_RATIO = 4  # patches spent on unusually small objects, over `scene_patch_count`
_LEVEL_SIZE_RATIO, _LAST_LEVEL_SIZE_RATIO = 3, 4.5  # the range of sizes that a pyramid level covers

_WEAK_PROBABILITY, _MAX_WEAK_WINDOWS = 0.05, 6  # only this many weaker windows are rescored
# Real objects have less contrast than pasted crops. For a model of crops, a window's logit gets
# the first bonus, plus the second in proportion to its similarity to a training crop.
_BASE_LOGIT_BONUS, _SIMILARITY_LOGIT_BONUS = 0.7, 3.0
# A window is less precise than a training crop, so it need reach only this fraction of the
# open-set threshold. The temperature softens that test.
_OPEN_SET_THRESHOLD_FRACTION, _OPEN_SET_TEMPERATURE = 0.85, 0.04
_CROSS_CLASS_NMS_IOU = 0.7


def list_window_sizes(min_size: float, max_size: float) -> np.ndarray:
    """Return a geometric series of sizes in [min_size, max_size), with at least one element."""
    count = max(np.ceil(np.log(max_size / min_size) / np.log(_SIZE_STEP) - 0.2), 1)
    return min_size * _SIZE_STEP ** np.arange(count)


def generate_windows(shape: tuple[int, ...], size: float, aspect_ratio: float) -> np.ndarray:
    """Return all windows of one size and width/height ratio on a map, as (N, 4) float32."""
    width, height = size * aspect_ratio**0.5, size / aspect_ratio**0.5
    starts = []
    for length, side in ((shape[1], width), (shape[0], height)):
        slack = length - side * (1 - 2 * OVERHANG_FRACTION)
        if slack < 0:
            return np.empty((0, 4), np.float32)
        count = int(slack / (_STRIDE_FRACTION * side)) + 1
        offsets = (np.arange(count) - (count - 1) / 2) * _STRIDE_FRACTION * side
        starts.append((length - side) / 2 + offsets)
    xs, ys = starts
    boxes = np.empty((len(ys), len(xs), 4), np.float32)
    boxes[..., 0], boxes[..., 1] = xs, ys[:, None]
    boxes[..., 2], boxes[..., 3] = xs + width, ys[:, None] + height
    return boxes.reshape(-1, 4)


def compute_integral_image(maps: np.ndarray) -> np.ndarray:
    """Return the summed-area table of `maps`, as (rows + 1, columns + 1, channels) float32."""
    table = np.zeros((maps.shape[0] + 1, maps.shape[1] + 1, maps.shape[2]), np.float32)
    np.cumsum(maps, axis=0, out=table[1:, 1:])
    return np.cumsum(table, axis=1, out=table)


@jit_compile(fastmath=True)
def pool_rois(table: np.ndarray, boxes: np.ndarray, bins: int, context_bins: int) -> np.ndarray:
    """Average-pool each box into `bins` × `bins` bins, plus `context_bins` on every side.

    `table` is an integral image, so the cost does not depend on the box size. The result is
    (boxes, (bins + 2 * context_bins)**2, channels).
    """
    rows, columns, channels = table.shape[0] - 1, table.shape[1] - 1, table.shape[2]
    side = bins + 2 * context_bins
    means = np.empty((len(boxes), side * side, channels), np.float32)
    corners = np.empty((side + 1, side + 1, channels), np.float32)
    xs, ys = np.empty(side + 1, np.float32), np.empty(side + 1, np.float32)
    for index in range(len(boxes)):
        x0, y0, x1, y1 = boxes[index]
        for edge in range(side + 1):
            xs[edge] = min(max(x0 + (edge - context_bins) * (x1 - x0) / bins, 0), columns)
            ys[edge] = min(max(y0 + (edge - context_bins) * (y1 - y0) / bins, 0), rows)
        for i in range(side + 1):
            row = min(int(ys[i]), rows - 1)
            dy = np.float32(ys[i] - row)
            for j in range(side + 1):
                column = min(int(xs[j]), columns - 1)
                dx = np.float32(xs[j] - column)
                for k in range(channels):
                    a, b = table[row, column, k], table[row + 1, column, k]
                    top = a + dx * (table[row, column + 1, k] - a)
                    bottom = b + dx * (table[row + 1, column + 1, k] - b)
                    corners[i, j, k] = top + dy * (bottom - top)
        # The mean of a bin that is mostly outside the image fades to zero.
        min_area = (x1 - x0) * (y1 - y0) / bins**2 / 3
        for i in range(side):
            for j in range(side):
                weight = np.float32(1 / max((ys[i + 1] - ys[i]) * (xs[j + 1] - xs[j]), min_area))
                for k in range(channels):
                    total = corners[i + 1, j + 1, k] - corners[i, j + 1, k]
                    means[index, i * side + j, k] = weight * (
                        total - corners[i + 1, j, k] + corners[i, j, k]
                    )
    return means


def reduce_features(reducer: FeatureReducer, features: np.ndarray) -> np.ndarray:
    """Return descriptors and class probabilities: (rows, columns, descriptor_dim + classes)."""
    values = features.reshape(-1, features.shape[2]) @ reducer.weights + reducer.bias
    values[:, reducer.descriptor_dim :] = softmax(values[:, reducer.descriptor_dim :])
    values[:, : len(PART_FREQUENCIES)] *= 1 - values[:, -1:]  # the last column is the background
    return values[:, :-1].reshape(*features.shape[:2], -1)


def split_integral_images(reducer: FeatureReducer, maps: np.ndarray) -> list[np.ndarray]:
    """Return the integral images of the descriptors and of the probabilities in reduced `maps`."""
    return list(map(compute_integral_image, np.split(maps, [reducer.descriptor_dim], axis=2)))


def select_top_views(values: np.ndarray) -> np.ndarray:
    """Mark the top-k of each row of (windows, class views). Weak features make all views likely."""
    top_k = _MAX_VIEWS_PER_WINDOW
    if values.shape[1] <= top_k:
        return np.ones(values.shape, bool)
    return values >= np.partition(values, -top_k, axis=1)[:, -top_k, None]


def iter_window_logits(
    head: SlidingWindowHead,
    maps: np.ndarray,
    sizes: np.ndarray,
    bins: int,
    window_filter: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield batches of windows that pass the prefilter: boxes (N, 4), views (K,), logits (N, K)."""
    anchors, templates, typical = head.anchors, head.templates, head.reducer.typical_probabilities
    descriptor_table, probability_table = split_integral_images(head.reducer, maps)
    peaks = maps[..., head.reducer.descriptor_dim :].max(axis=(0, 1)) / typical
    is_present = (peaks >= min(_MIN_CLASS_PEAK, peaks.max()))[anchors.class_ids]
    for aspect_ratio, is_enabled in zip(anchors.aspect_ratios, anchors.is_enabled, strict=True):
        view_ids = np.flatnonzero(is_enabled & is_present)
        if not len(view_ids):
            continue
        class_ids = anchors.class_ids[view_ids]
        table = np.ascontiguousarray(probability_table[..., class_ids])
        weights = templates.weights[..., view_ids].reshape(-1, len(view_ids))
        windows = np.concatenate([generate_windows(maps.shape, s, aspect_ratio) for s in sizes])
        windows = windows[window_filter(windows)] if window_filter else windows
        for start in range(0, len(windows), _WINDOW_BATCH_SIZE):
            # A cascade: the mean class probability, then the shared template, then the full one.
            boxes = windows[start : start + _WINDOW_BATCH_SIZE]
            fills = pool_rois(table, boxes, 1, 0)[:, 0] / typical[class_ids]
            is_filled = (fills >= min(templates.min_fill, fills.max())) & select_top_views(fills)
            rows = is_filled.any(axis=1)
            boxes = boxes[rows]
            logits = templates.shared_weights @ pool_rois(table, boxes, bins, 1)
            logits[~is_filled[rows]] = -np.inf
            rows = logits.max(axis=1) >= min(templates.min_shared_logit, logits.max())
            boxes, logits = boxes[rows], logits[rows] + templates.bias[view_ids]
            logits += pool_rois(descriptor_table, boxes, bins, 1).reshape(len(boxes), -1) @ weights
            yield boxes, view_ids, logits


def scan_cells(
    head: SlidingWindowHead | None, maps: np.ndarray, geometry: PatchGeometry
) -> ScoredBoxes:
    """Detect objects in one reduced feature map. Boxes are in cells, and none without a `head`."""
    if head is None:
        return ScoredBoxes()
    extent = math.sqrt(maps.shape[0] * maps.shape[1])
    sizes = list_window_sizes(min(geometry.window_size_range[0], extent), MAX_WINDOW_RATIO * extent)
    tiles = (_scan_tile(head, maps, sizes, geometry.window_bins, c) for c in _list_tiles(maps))
    boxes, class_ids, logits = apply_nms(ScoredBoxes.concatenate(tiles, np.float32))
    boxes = boxes.clip(0, np.tile(maps.shape[1::-1], 2)) / get_detector_stride(geometry)
    return ScoredBoxes(boxes, class_ids, sigmoid(logits))


def scan_pyramid(
    head: SlidingWindowHead, extractor: FeatureExtractor, image: Picture, resize_factor: float
) -> ScoredBoxes:
    """Detect objects at all scales. Boxes are in pixels, and scores are descending logits."""
    batches = []
    for window, sizes in _iter_pyramid_levels(head, extractor, image, resize_factor):
        maps = extractor.project_feature_map(image, window, partial(reduce_features, head.reducer))
        patch_size = np.tile(np.divide(image.size, maps.shape[1::-1]), 2).astype(np.float32)
        scan_tile = partial(_scan_tile, head, maps, sizes, extractor.geometry.window_bins)
        for windows in ordered_map(scan_tile, _list_tiles(maps)):
            batches.append(windows._replace(boxes=windows.boxes * patch_size))
    return apply_nms(ScoredBoxes.concatenate(batches, np.float32))


def _iter_pyramid_levels(
    head: SlidingWindowHead, extractor: FeatureExtractor, image: Picture, resize_factor: float
) -> Iterator[tuple[EncoderWindow, np.ndarray]]:
    """Yield the encoder window of each level, and the window sizes to scan on it."""
    geometry, patch_size = extractor.geometry, extractor.geometry.patch_size
    min_patches, max_patches = geometry.window_size_range
    min_pixels = min_patches * patch_size
    # `extent` and all object sizes are in pixels at the training resolution.
    small_size, median_size = head.size_quantiles.tolist()
    extent = math.sqrt(image.size[0] * image.size[1]) * resize_factor
    size = _MIN_SIZE_RATIO * small_size
    if extractor.scale_config.all_whole_images:  # a crop's size says little about sizes in a scene
        size = min(size, max(extent * _CROP_SIZE_FRACTION, _CROP_SIZE_PIXELS))
    scene_scale = compute_training_scale(geometry, extent**2)
    size = max(size, min_pixels / max(_MAX_UPSCALE, scene_scale))
    # A large image is not upscaled for the sake of unusually small objects.
    max_side = math.sqrt(_MAX_PATCH_COUNT_RATIO * geometry.scene_patch_count) * patch_size
    max_scale = max(1, max_side / extent)
    size = min(max(size, min(min_pixels / max_scale, _MIN_SIZE_RATIO * median_size)), extent)
    while True:
        scale, size_ratio = min_pixels / size, min(max_patches / min_patches, _LEVEL_SIZE_RATIO)
        is_coarse = scale <= _SIZE_STEP * scene_scale or size * _LAST_LEVEL_SIZE_RATIO > extent
        if max_patches == math.inf and is_coarse:
            scale, size_ratio = max(scale, min(scene_scale, 2 * scale)), _LAST_LEVEL_SIZE_RATIO
        window = make_scaled_window(geometry, (0, 0, *image.size), scale * resize_factor)
        sizes = list_window_sizes(size, min(size * size_ratio, MAX_WINDOW_RATIO * extent))
        yield window, sizes * scale / patch_size
        size *= size_ratio
        if size > extent:
            return


def _list_tiles(maps: np.ndarray) -> list[tuple[int, ...]]:
    """Return the (row, column) at which each tile starts."""
    return list(product(*(range(0, length, _TILE_PATCHES) for length in maps.shape[:2])))


def _scan_tile(
    head: SlidingWindowHead, maps: np.ndarray, sizes: np.ndarray, bins: int, corner: tuple[int, ...]
) -> ScoredBoxes:
    """Return the windows centered in the tile at `corner`, with logits as their scores."""
    ratios = head.anchors.aspect_ratios
    margin = math.ceil(sizes.max() * np.maximum(ratios, 1 / ratios).max() ** 0.5)
    top, left = (max(start - margin, 0) for start in corner)
    bottom, right = (start + _TILE_PATCHES + margin for start in corner)
    origin = np.array([left, top] * 2, np.float32)

    def is_centered_in_tile(boxes: np.ndarray) -> np.ndarray:
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2 + origin[:2]
        return (centers.clip(0) // _TILE_PATCHES * _TILE_PATCHES == corner[::-1]).all(axis=1)

    batches, tile = [], maps[top:bottom, left:right]
    for boxes, view_ids, logits in iter_window_logits(head, tile, sizes, bins, is_centered_in_tile):
        rows, columns = np.nonzero(logits >= min(_MIN_LOGIT, logits.max()))
        class_ids = head.anchors.class_ids[view_ids[columns]]
        batches.append(ScoredBoxes(boxes[rows] + origin, class_ids, logits[rows, columns]))
    return ScoredBoxes.concatenate(batches, np.float32)


def rescore_windows(
    windows: ScoredBoxes,
    class_names: np.ndarray,
    extractor: FeatureExtractor,
    image: Picture,
    classifier: OpenSetClassifier,
    min_score: float,
) -> ScoredBoxes:
    """Rescore the result of `scan_pyramid` with the open-set classifier, and apply NMS to it."""
    boxes, class_ids, logits = windows

    def compute_probability(logit: np.ndarray, excess_similarity: float) -> np.ndarray:
        bonus = _BASE_LOGIT_BONUS + _SIMILARITY_LOGIT_BONUS * excess_similarity
        return sigmoid(logit.astype(float) + bonus * extractor.scale_config.all_whole_images)

    def rescore_window(index: int) -> tuple[float, ...]:
        region = Region.from_box(boxes[index]).clip(image.size)
        answer = classifier.predict(extractor.compute_descriptors(image, [region])[0])
        class_name, threshold = class_names[class_ids[index]], classifier.relaxed_threshold
        confidence = next(item.confidence for item in answer.ranking if item.label == class_name)
        excess_similarity = max(answer.similarity - threshold, 0) / (1 - threshold)
        margin = np.array(answer.similarity - _OPEN_SET_THRESHOLD_FRACTION * threshold)
        score = compute_probability(logits[index], excess_similarity) * math.sqrt(confidence)
        return *region.box, class_ids[index], float(score * sigmoid(margin / _OPEN_SET_TEMPERATURE))

    # Skip the windows that cannot reach `min_score` even with the full bonus.
    count = np.count_nonzero(compute_probability(logits, 0) >= _WEAK_PROBABILITY)
    upper_bounds = compute_probability(logits[: count + _MAX_WEAK_WINDOWS], 1)
    indices = np.flatnonzero(upper_bounds >= min_score).tolist()
    rows = np.reshape(list(ordered_map(rescore_window, indices)), (-1, 6))
    rescored = ScoredBoxes(rows[:, :4], rows[:, 4].astype(int), rows[:, 5]).sort_by_score()
    is_selected = rescored.scores >= min_score
    for index, ious in enumerate(compute_box_iou(rescored.boxes, rescored.boxes)):
        if is_selected[index]:  # class-agnostic NMS
            is_selected[index + 1 :] &= ious[index + 1 :] < _CROSS_CLASS_NMS_IOU
    return rescored.take(is_selected)
