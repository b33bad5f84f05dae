"""Interactive segmentation from points or a box: SAM with automatic zoom, or else GrabCut."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import cv2
import numpy as np

from sightword.images import ImageSource, Picture
from sightword.images.geometry import (
    Box,
    Region,
    compute_region_iou,
    expand_box,
    get_box_size,
    intersect_boxes,
)
from sightword.sam import INPUT_SIZE
from sightword.sam.masks import MaskCandidate, make_filled_region
from sightword.sam.predictor import (
    EncodedWindow,
    SamPredictor,
    compute_input_extent,
    get_shared_sam,
    select_zoom_window,
)
from sightword.sam.prompts import (
    Prompt,
    enforce_points,
    is_inside_box,
    is_inside_region,
    parse_prompt,
)

_MAX_RESULT_COUNT = 3
_DUPLICATE_IOU = 0.9  # a mask that overlaps a better one this much is dropped

_SMALL_OBJECT_INPUT_PIXELS = 32  # a smaller object is encoded again in a zoomed window
_ZOOMED_OBJECT_INPUT_PIXELS = 48  # its minimum size in that window
_MAX_ZOOM_STEPS = 2
_REFINEMENT_MARGIN_FRACTION = 0.05  # of a mask's size per side: first masks often miss extremities

_BLOB_RADIUS_INPUT_PIXELS = 12  # SAM finds larger objects without a zoom
_BLOB_PATCH_PIXELS = 49  # side of the resized patch in which a blob is searched
_BLOB_MIN_DOWNSCALE = 2  # in an image that is downscaled less, SAM misses no blob
_BLOB_MIN_CONTRAST = 20  # RGB distance from the surroundings
_BLOB_CLUTTER_WEIGHT = 2  # further contrast required per unit of contrast in the surroundings

_GRABCUT_MAX_SIDE_PIXELS = 160  # its run time grows quickly with the pixel count
_GRABCUT_MIN_SIDE_PIXELS = 8  # it needs several pixels per Gaussian component
_GRABCUT_ITERATIONS = 3
_GRABCUT_MARGIN_FRACTION = 0.25  # of the box size per side: the source of background colors
_GRABCUT_RADIUS_FRACTIONS = (0.8, 0.3, 0.12, 0.04, 0.015)  # of the image's longer side
_GRABCUT_POINT_RADIUS_PIXELS = 2  # after resizing
_GRABCUT_EDGE_QUANTILE = 0.25  # low, because nearly all of a true boundary has contrast
_GRABCUT_AREA_EXPONENT = 0.15  # slightly favors entire objects over their parts

_last_image_by_key: dict[str, Picture] = {}


def select(
    image: ImageSource | Picture, points: Any = (), exclude: Any = (), box: Any = None
) -> list[np.ndarray]:
    """Segment the object that points or a box identify. No model is needed.

    Further calls on the same image reuse its embedding, and are much faster than the first.

    Args:
        image: A path, a PIL image, or an array of shape (height, width, channels).
        points: Pixels (x, y) on the object.
        exclude: Pixels (x, y) off the object.
        box: (x0, y0, x1, y1) around the object, in pixels.

    Returns:
        One to three boolean masks of shape (height, width), best first.

    Raises:
        UsageError: If `points` and `box` are both empty, a point is in both `points` and
            `exclude`, or either holds more than 256 points.
        RegionError: If a point or `box` is malformed or outside the image.
        ImageError: If `image` cannot be read.
    """
    image = image if isinstance(image, Picture) else _open_cached_image(image)
    regions = select_regions(image, points, exclude, box)
    return [region.rasterize((0, 0, *image.size)) for region in regions]


def select_regions(
    picture: Picture, points: Any = (), exclude: Any = (), box: Any = None
) -> list[Region]:
    """Segment an object as `select` does, without allocating masks of the image's size.

    Args:
        picture: An open image.
        points: Pixels (x, y) on the object.
        exclude: Pixels (x, y) off the object.
        box: (x0, y0, x1, y1) around the object, in pixels.

    Returns:
        One to three regions, best first. Each has a `.box`, and a `.mask()` of that size.

    Raises:
        UsageError: As for `select`.
        RegionError: As for `select`.
    """
    prompt = parse_prompt(picture, points, exclude, box)
    sam = get_shared_sam()
    regions = _segment_with_sam(sam, picture, prompt) if sam else []
    return regions or _segment_with_grabcut(picture, prompt)


def encode_ahead(picture: Picture) -> bool:
    """Compute and cache the SAM embedding of an image, the slow step of the first `select`.

    Args:
        picture: An open image.

    Returns:
        False if SAM's weights are unavailable, and otherwise True.
    """
    if sam := get_shared_sam():
        sam.encode(picture, (0, 0, *picture.size))
    return sam is not None


def _open_cached_image(source: ImageSource) -> Picture:
    """Open an image. The last file stays decoded, because prompts come in series."""
    global _last_image_by_key
    image = Picture(source)
    if image.path:
        image = _last_image_by_key.get(image.cache_key, image)
        _last_image_by_key = {image.cache_key: image}
    return image


def _select_distinct(regions: Iterable[Region | None]) -> list[Region]:
    """Return the first `_MAX_RESULT_COUNT` regions that duplicate no earlier one."""
    distinct: list[Region] = []
    for region in filter(None, regions):
        if all(compute_region_iou(region, other) < _DUPLICATE_IOU for other in distinct):
            distinct.append(region)
        if len(distinct) == _MAX_RESULT_COUNT:
            break
    return distinct


def _segment_with_sam(sam: SamPredictor, image: Picture, prompt: Prompt) -> list[Region]:
    """Predict, zoom in on a small object, and refine. Return distinct regions, best first."""
    image_box = (0, 0, *image.size)
    window = _select_window(image, image_box, prompt) if prompt.box else image_box
    encoded = EncodedWindow(sam, image, window)
    masks = encoded.predict_masks(prompt)
    if not prompt.box and masks:
        encoded, masks = _zoom_in(sam, image, prompt, encoded, masks)
        # A point prompt is ambiguous. Prompting again with the box of the best mask resolves that.
        box = replace(prompt, box=expand_box(masks[0].box, _REFINEMENT_MARGIN_FRACTION)).bounds
        refined = encoded.predict_masks(replace(prompt, box=intersect_boxes(box, image_box)))
        is_single_point = len(prompt.points) + len(prompt.exclude) == 1
        masks = [*refined[:1], *masks[1:]] if is_single_point and refined else refined or masks
    predict_part = cache(partial(_predict_part, encoded, prompt))
    regions = filter(None, (mask.to_region() for mask in masks))
    return _select_distinct(
        enforce_points(region, prompt, image.size, predict_part) for region in regions
    )


def _predict_part(
    encoded: EncodedWindow, prompt: Prompt, x: int, y: int, is_positive: bool
) -> Region | None:
    """Return the best mask at (x, y) that contains no point of the opposite label."""
    point = np.array([(x, y)])
    opposite = prompt.exclude if is_positive else prompt.points
    if prompt.box and not is_positive:  # the removed part must not be the object in the box
        opposite = np.vstack([opposite, np.reshape(prompt.box, (2, 2)).sum(axis=0) // 2])
    for mask in sorted(encoded.predict_masks(Prompt(point)), key=lambda mask: -mask.predicted_iou):
        part = mask.to_region()
        if part and is_inside_region(point, part)[0] and not is_inside_region(opposite, part).any():
            return part
    return None


def _select_window(image: Picture, current_window: Box, target: Prompt) -> Box:
    if compute_input_extent(current_window, target.bounds) >= _SMALL_OBJECT_INPUT_PIXELS:
        return current_window
    return select_zoom_window(image.size, target.bounds, _ZOOMED_OBJECT_INPUT_PIXELS)


def _zoom_in(
    sam: SamPredictor,
    image: Picture,
    prompt: Prompt,
    encoded: EncodedWindow,
    masks: list[MaskCandidate],
) -> tuple[EncodedWindow, list[MaskCandidate]]:
    """Predict again in smaller windows while the best mask, or a blob at the point, is small."""
    blob_box = _find_small_blob(image, *prompt.points[0].tolist())
    for _ in range(_MAX_ZOOM_STEPS):
        best = masks[0]
        is_small = compute_input_extent(encoded.window, best.box) < _SMALL_OBJECT_INPUT_PIXELS
        target_box = best.box if is_small else blob_box or best.box
        window = _select_window(image, encoded.window, replace(prompt, box=target_box))
        if max(get_box_size(window)) >= max(get_box_size(encoded.window)):
            break
        zoomed = EncodedWindow(sam, image, window)
        new_masks = [m for m in zoomed.predict_masks(prompt) if not _is_truncated(m, image)]
        if not new_masks:
            break
        # Masks that do not fit in the zoomed window remain candidates.
        larger = [mask for mask in masks if intersect_boxes(mask.box, window) != mask.box]
        encoded, blob_box = zoomed, None
        masks = [new_masks[0], *([] if is_small else [best]), *new_masks[1:], *larger]
    return encoded, masks


def _is_truncated(mask: MaskCandidate, image: Picture) -> bool:
    """Return whether `mask` touches an edge of its window that is not an edge of the image."""
    edges = zip(mask.box, mask.window, (0, 0, *image.size), strict=True)
    return any(edge == window_edge != image_edge for edge, window_edge, image_edge in edges)


def _make_border_mask(height: int, width: int) -> np.ndarray:
    return np.pad(np.zeros((height - 2, width - 2), bool), 1, constant_values=True)


def _find_small_blob(image: Picture, x: int, y: int) -> Box | None:
    """Return the box of a high-contrast blob at (x, y) that is lost at SAM's input resolution."""
    downscale = max(image.size) / INPUT_SIZE
    if downscale < _BLOB_MIN_DOWNSCALE:
        return None
    radius = round(_BLOB_RADIUS_INPUT_PIXELS * downscale)
    window = intersect_boxes((x - radius, y - radius, x + radius, y + radius), (0, 0, *image.size))
    stride = np.divide(get_box_size(window), _BLOB_PATCH_PIXELS)
    column, row = (np.subtract((x, y), window[:2]) / stride).astype(int)
    patch = image.read(window, (_BLOB_PATCH_PIXELS, _BLOB_PATCH_PIXELS)).astype(np.float32)
    border = _make_border_mask(_BLOB_PATCH_PIXELS, _BLOB_PATCH_PIXELS)
    contrast = np.linalg.norm(patch - np.median(patch[border], axis=0), axis=2)
    clutter = np.median(contrast[border])
    if contrast[row, column] < _BLOB_MIN_CONTRAST + _BLOB_CLUTTER_WEIGHT * clutter:
        return None
    foreground = contrast > (contrast[row, column] + clutter) / 2
    _, components = cv2.connectedComponents(foreground.view(np.uint8))
    blob = components == components[row, column]
    if blob[border].any():
        return None
    left, top, width, height = cv2.boundingRect(blob.view(np.uint8))
    (x0, y0), (x1, y1) = np.array([(left, top), (left + width, top + height)]) * stride + window[:2]
    return int(x0), int(y0), int(x1) + 1, int(y1) + 1


def _segment_with_grabcut(image: Picture, prompt: Prompt) -> list[Region]:
    """Segment by color alone. Points give no object size, so several box sizes are tried."""
    boxes = [prompt.bounds]
    if not prompt.box:
        x0, y0, x1, y1 = prompt.bounds
        radii = {
            max(round(fraction * max(image.size)), _GRABCUT_MIN_SIDE_PIXELS)
            for fraction in _GRABCUT_RADIUS_FRACTIONS
        }
        boxes = [(x0 - radius, y0 - radius, x1 + radius, y1 + radius) for radius in sorted(radii)]
        if _find_small_blob(image, *prompt.points[0].tolist()):  # larger boxes would blur it away
            boxes = boxes[:2]
    results = filter(None, (_run_grabcut(image, prompt, box) for box in boxes))
    regions = [region for _, region in sorted(results, key=lambda result: -result[0])]
    regions = regions or [make_filled_region(prompt.bounds)]
    edited = (enforce_points(region, prompt, image.size) for region in regions)
    return _select_distinct(edited) or regions[:1]


def _run_grabcut(image: Picture, prompt: Prompt, box: Box) -> tuple[float, Region] | None:
    """Return a score and the mask of the object in `box`, or None if there is no mask."""
    window = intersect_boxes(expand_box(box, _GRABCUT_MARGIN_FRACTION), (0, 0, *image.size))
    size = get_box_size(window)
    zoom = min(_GRABCUT_MAX_SIDE_PIXELS / max(size), 1)
    width, height = (max(round(side * zoom), _GRABCUT_MIN_SIDE_PIXELS) for side in size)
    pixels = np.array(image.read(window, (width, height)))
    scale = np.divide((width, height), size)
    positive, negative = (
        ((points[is_inside_box(points, window)] + 0.5 - window[:2]) * scale).astype(int)
        for points in (prompt.points, prompt.exclude)
    )

    (x0, y0), (x1, y1) = np.rint((np.reshape(box, (2, 2)) - window[:2]) * scale).astype(int)
    in_box = np.zeros((height, width), bool)
    in_box[max(y0, 0) : y1, max(x0, 0) : x1] = True
    labels = np.where(in_box, cv2.GC_PR_FGD, cv2.GC_BGD).astype(np.uint8)
    # An object may touch the image border, but most of the border is background.
    border = _make_border_mask(height, width)
    labels[border & in_box] = cv2.GC_PR_BGD
    if not prompt.box:
        labels[in_box & ~_match_point_colors(pixels, positive, border)] = cv2.GC_PR_BGD
    for points, label in ((negative, cv2.GC_BGD), (positive, cv2.GC_FGD)):
        for point in points.tolist():
            cv2.circle(labels, point, _GRABCUT_POINT_RADIUS_PIXELS, label, cv2.FILLED)
    if len(np.unique(labels & 1)) < 2:  # foreground labels are odd
        return None
    cv2.setRNGSeed(0)
    color_models = np.zeros((1, 65)), np.zeros((1, 65))
    cv2.grabCut(
        pixels, labels, (0, 0, 0, 0), *color_models, _GRABCUT_ITERATIONS, cv2.GC_INIT_WITH_MASK
    )
    foreground = labels & 1
    if len(positive):
        _, components = cv2.connectedComponents(foreground)
        selected_ids = components[positive[:, 1], positive[:, 0]]
        foreground = np.isin(components, selected_ids).astype(np.uint8)
    mask = cv2.resize(foreground * 255, size) > 127
    if not mask.any():
        return None
    area_weight = int(np.count_nonzero(mask)) ** _GRABCUT_AREA_EXPONENT
    score = _compute_edge_strength(pixels, foreground) * area_weight
    return score, Region.from_mask(mask, window[:2])


def _match_point_colors(pixels: np.ndarray, points: np.ndarray, border: np.ndarray) -> np.ndarray:
    """Return where the color is nearer to that of a point than to the median of `border`."""
    colors = cv2.blur(pixels, (3, 3)).astype(np.float32)
    point_colors = colors[points[:, 1], points[:, 0]]
    nearest = np.min([np.linalg.norm(colors - color, axis=2) for color in point_colors], axis=0)
    return nearest < np.linalg.norm(colors - np.median(colors[border], axis=0), axis=2)


def _compute_edge_strength(pixels: np.ndarray, mask: np.ndarray) -> float:
    """Return a low quantile of the morphological gradient along the boundary of `mask`."""
    kernel = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    gradient = cv2.morphologyEx(cv2.blur(pixels, (3, 3)), cv2.MORPH_GRADIENT, kernel).max(axis=2)
    edge = cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, kernel) > 0
    return float(np.quantile(gradient[edge], _GRABCUT_EDGE_QUANTILE)) + 1 if edge.any() else 0
