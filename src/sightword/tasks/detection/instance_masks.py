"""The mask of each detection: from the dense head, from SAM, or from a semantic segmentation."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from sightword.datasets import Annotation, extract_instances
from sightword.images import Picture
from sightword.images.geometry import (
    Box,
    Region,
    Size,
    compute_box_iou,
    compute_mask_intersection,
    compute_region_iou,
    get_box_size,
)
from sightword.tasks.detection import CELL_PIXELS, Detection
from sightword.tasks.detection.dense_head import SUBCELLS
from sightword.tasks.detection.postprocessing import DensePredictions, ScoredBoxes
from sightword.tasks.segmentation.task import Segmentation

_SUBCELL_PIXELS = CELL_PIXELS // SUBCELLS
_MIN_COMPETITOR_SCORE_RATIO = 0.6  # to a candidate's score: weaker ones take no pixels from it
_IN_BOX_AFFINITY = 0.2  # affinity for lying in a box, added to the IoU of the predicted box
_MIN_AFFINITY = 0.1  # sub-cells with less belong to no instance
_MAX_FOREGROUND_LEVEL = 0.5  # the foreground probability at an object's outline
_RELATIVE_FOREGROUND_LEVEL = 0.6  # of its median near the box's center, if that gives a lower level
_MIN_CUT_FRACTION = 0.3  # of a side of the search area: a mask this wide there has no outline
_MIN_COMPONENT_FRACTION = 0.2  # of the largest component's area: smaller ones are removed

_MAX_SAM_PROMPTS = 30  # per image, by descending confidence
_MIN_SAM_CONFIDENCE = 0.02  # weaker detections are not worth a decoder pass
_MIN_SAM_BOX_IOU = 0.5  # with the detection: below this, SAM segmented another object
_MIN_SAM_MASK_IOU = 0.3  # likewise for masks, as SAM may segment the background around an object
_DUPLICATE_MASK_IOU = 0.7  # a mask that overlaps a better one this much is dropped
_MIN_SEGMENTED_FRACTION = 0.15  # of a box, for the segmentation to serve as its mask
_MAX_SHARED_FRACTION = 0.5  # of the smaller of two such masks, for separate objects


@dataclass(frozen=True)
class InstanceMask:
    """One object's mask as a level-set function, at `CELL_PIXELS` pixels per cell."""

    level_set: np.ndarray  # positive inside the object
    origin: tuple[int, int]  # (x, y) of `level_set[0, 0]`, at the same resolution
    box: np.ndarray  # the bounding box of the positive area, in cells

    def fit_into(self, box: np.ndarray) -> InstanceMask:
        """Compress the mask where it exceeds `box`, in cells, instead of cutting it."""
        source = self.box.reshape(2, 2) * CELL_PIXELS - self.origin
        limits = box.reshape(2, 2) * CELL_PIXELS - self.origin
        target = source.clip(*limits)
        if (target == source).all() or (target[1] - target[0] < 1).any():
            return self
        scale = (source[1] - source[0]) / (target[1] - target[0])
        matrix = np.column_stack([np.diag(scale), source[0] + (0.5 - target[0]) * scale - 0.5])
        size, flags = self.level_set.shape[::-1], cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        level_set = cv2.warpAffine(self.level_set, matrix, size, None, flags, cv2.BORDER_REPLICATE)
        return InstanceMask(level_set, self.origin, (target + self.origin).ravel() / CELL_PIXELS)

    def rasterize(self, box: Box, cell_size: np.ndarray, grid_origin: np.ndarray) -> np.ndarray:
        """Return the boolean mask over `box`. All arguments are in image pixels."""
        scale = CELL_PIXELS / cell_size
        offset = (box[:2] - grid_origin) * scale - self.origin + scale / 2 - 0.5
        size, flags = get_box_size(box), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        matrix = np.column_stack([np.diag(scale), offset])
        return cv2.warpAffine(self.level_set, matrix, size, None, flags, cv2.BORDER_REPLICATE) > 0


class MaskAssembler:
    """Assigns foreground pixels to the candidate whose box their sub-cell predicts best.

    `objectness` is the foreground channel of the objectness map, at `CELL_PIXELS` per cell.
    """

    def __init__(
        self, predictions: DensePredictions, objectness: np.ndarray, candidates: ScoredBoxes
    ) -> None:
        self._predictions, self._candidates = predictions, candidates
        # The network gives the coarse foreground, and the objectness adds the boundary detail.
        coarse_size, scores = predictions.foreground.shape[::-1], predictions.scores
        coarse_objectness = cv2.resize(objectness, coarse_size, interpolation=cv2.INTER_AREA)
        residual = predictions.foreground - coarse_objectness
        self._foreground = cv2.resize(residual, objectness.shape[::-1]) + objectness
        self._relative_scores = scores / (scores.max(axis=2, keepdims=True) + 1e-6)

    def build_mask(self, index: int) -> InstanceMask | None:
        """Return the mask of candidate `index`, or None if no pixel is assigned to it."""
        box, grid_size = self._candidates.boxes[index], self._predictions.foreground.shape[::-1]
        x0, y0 = np.floor(box[:2] * SUBCELLS - 2).clip(0).astype(int).tolist()
        x1, y1 = np.minimum(np.ceil(box[2:] * SUBCELLS + 2), grid_size).astype(int).tolist()
        if x1 <= x0 or y1 <= y0:
            return None
        margin = self._compute_affinity_margin(index, (x0, y0, x1, y1)).astype(np.float32)
        left, top, right, bottom = (edge * _SUBCELL_PIXELS for edge in (x0, y0, x1, y1))
        foreground = self._foreground[top:bottom, left:right]
        local_box = box * CELL_PIXELS - (left, top, left, top)
        level_set = np.minimum(
            cv2.resize(margin, foreground.shape[::-1]),
            foreground - _compute_foreground_level(foreground, local_box),
        )
        level_set = _round_cut_sides(level_set, local_box)

        count, labels, stats, _ = cv2.connectedComponentsWithStats((level_set > 0).view(np.uint8))
        if count < 2:
            return None
        areas = stats[:, cv2.CC_STAT_AREA]
        is_large = areas >= _MIN_COMPONENT_FRACTION * areas[1:].max()
        is_large[0] = False
        if not is_large[1:].all():
            level_set[(labels > 0) & ~is_large[np.asarray(labels, int)]] *= -1
        starts = stats[is_large, :2]
        corners = np.array([starts.min(axis=0), (starts + stats[is_large, 2:4]).max(axis=0)])
        origin = left, top
        return InstanceMask(level_set, origin, (corners + origin).ravel() / CELL_PIXELS)

    def _compute_affinity_margin(self, index: int, window: Box) -> np.ndarray:
        """For the sub-cells of `window`: the affinity to `index`, minus its best competitor's."""
        boxes, class_ids, scores = self._candidates
        x0, y0, x1, y1 = window
        is_competitor = compute_box_iou(np.array([window]) / SUBCELLS, boxes)[0] > 0
        is_competitor &= scores > _MIN_COMPETITOR_SCORE_RATIO * scores[index]
        is_competitor[index] = False
        indices = np.append(index, np.flatnonzero(is_competitor))
        left, top, right, bottom = (boxes[indices] * SUBCELLS + [-1, -1, 1, 1]).T
        xs, ys = np.arange(x0, x1)[:, None] + 0.5, np.arange(y0, y1)[:, None, None] + 0.5
        in_box = (left < xs) & (xs < right) & (top < ys) & (ys < bottom)
        ious = compute_box_iou(self._predictions.boxes[y0:y1, x0:x1].reshape(-1, 4), boxes[indices])
        affinities = (ious.reshape(in_box.shape) + _IN_BOX_AFFINITY) * in_box
        affinities *= self._relative_scores[y0:y1, x0:x1, class_ids[indices]]
        return affinities[..., 0] - affinities[..., 1:].max(axis=2, initial=_MIN_AFFINITY)


def _compute_foreground_level(foreground: np.ndarray, box: np.ndarray) -> float:
    """Return the level of the outline. A fixed one would leave only specks of a faint object."""
    inset = (box[2:] - box[:2]) / 4
    (x0, y0), (x1, y1) = np.array([box[:2] + inset, box[2:] - inset]).clip(0).astype(int)
    center = foreground[y0 : y1 + 1, x0 : x1 + 1]
    median = float(np.median(center)) if center.size else 1.0
    return min(_RELATIVE_FOREGROUND_LEVEL * median, _MAX_FOREGROUND_LEVEL)


def _round_cut_sides(level_set: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Give the mask an elliptical outline on each side where the foreground continues past `box`.

    The search area, which is one sub-cell larger than `box`, would cut it along a straight line.
    `box` is in the pixels of `level_set`.
    """
    center, radii = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 2
    is_cut = np.zeros((2, 2), bool)  # (x, y) by (start, stop)
    for axis, side in np.ndindex(2, 2):
        lines = level_set if axis else level_set.T
        index = int(np.floor(box[2 * side + axis] + (side - 0.5) * _SUBCELL_PIXELS))
        if 0 <= index < len(lines):  # otherwise the image ends there
            width = np.count_nonzero(lines[index] > 0)
            is_cut[axis, side] = width > _MIN_CUT_FRACTION * 2 * radii[1 - axis]
    if not is_cut.any():
        return level_set
    radii = radii + _SUBCELL_PIXELS / 2
    xs, ys = ((np.arange(level_set.shape[1 - i]) + 0.5 - center[i]) / radii[i] for i in (0, 1))
    is_rounded = is_cut[0, (xs > 0).astype(int)] | is_cut[1, (ys[:, None] > 0).astype(int)]
    ellipse = (1 - np.hypot(xs, ys[:, None])).astype(np.float32)
    return np.where(is_rounded, np.minimum(level_set, ellipse), level_set)


def blend_boxes(boxes: np.ndarray, mask_boxes: np.ndarray, mask_box_weight: float) -> np.ndarray:
    """Interpolate from regressed `boxes` (weight 0) to their masks' bounding boxes (weight 1)."""
    return boxes + mask_box_weight * (mask_boxes - boxes)


def build_image_region(
    box: np.ndarray,
    mask: InstanceMask | None,
    mask_box_weight: float,
    cell_size: np.ndarray,
    grid_origin: np.ndarray,
    image_size: Size,
) -> Region:
    """Convert a box in cells and its mask to image pixels. An ellipse replaces an empty mask.

    With a `mask_box_weight` under 1, as after loose annotations, the box may exceed the mask.
    """
    is_tight = mask_box_weight == 1
    if mask:
        # Mask pixels may be coarser than image pixels, so the mask may extend a little further.
        padding = np.array([-1, -1, 1, 1]) / CELL_PIXELS * is_tight
        box = blend_boxes(box, mask.box, mask_box_weight) + padding
        mask = mask.fit_into(box)
    corners = box.reshape(2, 2) * cell_size + grid_origin
    start = corners[0].clip(0, np.subtract(image_size, 1))
    pixel_box = Region.from_box([start, np.maximum(corners[1], start + 1)]).clip(image_size).box
    if not mask or not (bitmap := mask.rasterize(pixel_box, cell_size, grid_origin)).any():
        return make_ellipse(pixel_box)
    return Region.from_mask(bitmap, pixel_box[:2]) if is_tight else Region(pixel_box, bitmap=bitmap)


def make_ellipse(box: Box) -> Region:
    """Return the ellipse inscribed in `box`: the fallback mask."""
    xs, ys = ((2 * np.arange(side) + 1) / side - 1 for side in get_box_size(box))
    return Region(box, bitmap=ys[:, None] ** 2 + xs**2 <= 1)


def refine_with_sam(
    image: Picture, detections: Sequence[Detection], keep_boxes: bool
) -> list[Detection] | None:
    """Give the best of the sorted `detections` SAM's masks, and drop duplicates among them.

    Return None if SAM's weights are unavailable.
    """
    from sightword.sam.predictor import predict_box_masks

    prompted = [d for d in detections[:_MAX_SAM_PROMPTS] if d.confidence >= _MIN_SAM_CONFIDENCE]
    masks = predict_box_masks(image, [detection.box for detection in prompted]) if prompted else []
    if masks is None:
        return None
    results: list[Detection] = []
    for detection, (mask, predicted_iou) in zip(prompted, masks, strict=True):
        if (
            predicted_iou
            and compute_region_iou(Region(detection.box), mask) >= _MIN_SAM_BOX_IOU
            and compute_region_iou(detection.region, mask) >= _MIN_SAM_MASK_IOU
        ):
            box = detection.box if keep_boxes else mask.box
            detection = replace(detection, box=box, mask=mask.rasterize(box))
        ious = (compute_region_iou(detection.region, other.region) for other in results)
        if detection.mask.any() and all(iou < _DUPLICATE_MASK_IOU for iou in ious):
            results.append(detection)
    return [*results, *detections[len(prompted) :]]


def assign_segmentation_masks(
    detections: Sequence[Detection], segmentation: Segmentation
) -> list[Detection]:
    """Use the pixels of each detection's class in its box as its mask, if there are enough.

    `detections` are sorted by descending confidence. One that shares most of the smaller mask with
    an earlier one of its class is a second window on the same object, and is dropped.
    """
    results: list[Detection] = []
    for detection in detections:
        x0, y0, x1, y1 = detection.box
        mask = segmentation.labels[y0:y1, x0:x1] == segmentation.classes.index(detection.label)
        if mask.mean() >= _MIN_SEGMENTED_FRACTION:
            detection = replace(detection, mask=mask)
        if not any(_are_same_object(detection, earlier) for earlier in results):
            results.append(detection)
    return results


def _are_same_object(a: Detection, b: Detection) -> bool:
    shared_area = a.label == b.label and compute_mask_intersection(a.box, a.mask, b.box, b.mask)
    return shared_area > 0 and shared_area > _MAX_SHARED_FRACTION * min(a.area, b.area)


def iter_segmented_objects(
    segmentation: Segmentation, class_names: Collection[str]
) -> Iterator[Detection]:
    """Yield one detection for each instance in the segmented area of each of `class_names`."""
    areas = segmentation.areas()
    for class_index, name in enumerate(segmentation.classes):
        if name not in class_names or not areas[name]:
            continue
        class_mask = Region.from_mask(segmentation.labels == class_index)
        for instance in extract_instances([Annotation(name, class_mask, is_semantic_mask=True)]):
            if not instance.is_ignored:
                region = instance.region
                confidence = segmentation.compute_region_confidence(region, class_index)
                yield Detection(region.box, name, None, confidence, region.mask())
