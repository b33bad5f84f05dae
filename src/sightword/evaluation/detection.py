"""Evaluation of object detection (`detect`): COCO AP, precision-recall, F1 and count errors.

F1 matches by center, as do all metrics of an image with point annotations, which have no AP.
Matching by IoU gives the same result as pycocotools, but intersects two masks only if their boxes
allow a match, and only inside the intersection of those boxes.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Self

import cv2
import numpy as np

from sightword.datasets import (
    BACKGROUND,
    Annotation,
    Dataset,
    Instance,
    Sample,
    are_scribbles,
    extract_instances,
)
from sightword.drawing import fit_size
from sightword.evaluation import metrics
from sightword.evaluation.base import Evaluation, TopK, columns_to_rows, compute_sampling_priority
from sightword.images import Picture
from sightword.images.geometry import (
    Box,
    Region,
    Size,
    compute_box_intersections,
    compute_box_iou,
    compute_iou,
    compute_mask_intersection,
)
from sightword.images.matching import (
    FALSE_POSITIVE,
    IGNORED,
    TRUE_POSITIVE,
    compute_match_radii,
    match_centers,
    match_detections,
)
from sightword.model import Model
from sightword.runtime.errors import UsageError
from sightword.tasks.detection import Detection

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()  # COCO's; index 0 is AP50 and 5 is AP75
_MAX_DETECTIONS = 500  # pycocotools' `maxDets`: for each image and class
_COVERAGE_GRID_SIDE = 1024  # cells on the longer side of the map of annotated pixels
_MAX_EXAMPLES = 12  # images retained for each section of the report
_MAX_CURVE_POINTS = 200  # of the precision-recall curve in `to_dict`


@dataclass(frozen=True)
class ImageMatches:
    """The matches of one image, at the threshold in use: by a box IoU of 0.5, or by center."""

    sample: Sample
    true_positives: list[Detection] = field(default_factory=list)
    false_positives: list[Detection] = field(default_factory=list)
    false_negatives: list[Instance] = field(default_factory=list)


@dataclass
class ClassMatches:
    """The match outcomes of one class at all IoU thresholds, in 18 bytes for each detection."""

    object_count: int = 0
    confidences: array = field(default_factory=lambda: array("d"))
    outcomes: bytearray = field(default_factory=bytearray)  # int8 (detections, IoU thresholds)

    @classmethod
    def from_outcomes(
        cls, object_count: int, detections: Sequence[Detection], outcomes: np.ndarray
    ) -> Self:
        """Pack `detections` and their `outcomes` from `match_detections`."""
        confidences = array("d", [detection.confidence for detection in detections])
        return cls(object_count, confidences, bytearray(outcomes.tobytes()))

    def extend(self, other: ClassMatches) -> None:
        """Append the objects and detections of `other`."""
        self.object_count += other.object_count
        self.confidences += other.confidences
        self.outcomes += other.outcomes

    def unpack(self, iou_index: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the arguments of `metrics.average_precision`, without the ignored detections."""
        outcomes = np.frombuffer(self.outcomes, np.int8)[iou_index :: len(_IOU_THRESHOLDS)]
        is_counted = outcomes != IGNORED
        confidences = np.array(self.confidences)[is_counted]
        return confidences, outcomes[is_counted] == TRUE_POSITIVE, self.object_count

    def compute_ap(self) -> list[float]:
        """Return the average precision at each IoU threshold."""
        iou_indices = range(len(_IOU_THRESHOLDS))
        return [metrics.average_precision(*self.unpack(index)) for index in iou_indices]


@dataclass(frozen=True)
class ImageResult:
    """What one image adds to the totals. All dictionaries are keyed by class name."""

    object_counts: Counter[str]
    matches: ImageMatches
    detection_counts: Counter[str] = field(default_factory=Counter)  # at the threshold in use
    center_match_counts: Counter[str] = field(default_factory=Counter)  # of those detections
    point_classes: set[str] = field(default_factory=set)  # matched by center instead of by IoU
    box_matches: dict[str, ClassMatches] = field(default_factory=dict)
    mask_matches: dict[str, ClassMatches] = field(default_factory=dict)


class DetectionEvaluation(Evaluation[ImageResult]):
    """Box and mask AP, precision, recall, F1 and count error over annotated objects.

    Attributes:
        box_matches: The outcomes of each evaluated class, matched by box IoU.
        mask_matches: The same, matched by mask IoU.
        count_histograms: By class, the number of images with each (true, detected) object count.
        center_match_counts: By class, the detections that match an object by center.
        point_classes: The classes with point annotations. Their `box_matches` are by center.
        min_confidence: The confidence threshold in use.
        worst_images: The images with the most false positives and false negatives.
        typical_images: Images without errors, spread over the dataset.
    """

    task = "detect"

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        threshold: float | None,
        classes: Collection[str] | None = None,
    ) -> None:
        super().__init__(model, dataset, threshold)
        detectable = [label for label in model.classes if label != BACKGROUND]
        if unknown := sorted(set(classes or ()) - set(detectable)):
            raise UsageError(
                f"classes: the model does not detect {unknown[0]!r}; "
                f"choose from {', '.join(detectable)}"
            )
        labels = [label for label in detectable if not classes or label in classes]
        self.box_matches = {label: ClassMatches() for label in labels}
        self.mask_matches = {label: ClassMatches() for label in labels}
        self.count_histograms = {label: Counter[tuple[int, int]]() for label in labels}
        self.center_match_counts = Counter[str]()
        self.point_classes: set[str] = set()
        self.min_confidence = model.detection_threshold if threshold is None else threshold
        self.worst_images = TopK[ImageMatches](_MAX_EXAMPLES)
        self.typical_images = TopK[ImageMatches](_MAX_EXAMPLES)

    def _evaluate_image(
        self, sample: Sample, image: Picture, annotations: Sequence[Annotation]
    ) -> ImageResult:
        masks = [annotation.region for annotation in annotations if annotation.is_semantic_mask]
        instances = extract_instances(annotations, are_scribbles(masks, image.size))
        detections = sorted(self.model.detect(image, threshold=0), key=lambda d: -d.confidence)
        is_unannotated = np.zeros(len(detections), bool)
        if not sample.is_fully_annotated:
            boxes, regions = [d.box for d in detections], [a.region for a in annotations]
            is_unannotated = _flag_unannotated_boxes(boxes, regions, image.size)
        indices_by_class, instances_by_class = defaultdict(list), defaultdict(list)
        for index, detection in enumerate(detections):
            indices_by_class[detection.label].append(index)
        for instance in instances:
            instances_by_class[instance.label].append(instance)
        counts = Counter(instance.label for instance in instances if not instance.is_ignored)
        result = ImageResult(counts, ImageMatches(sample))
        objects = [item for item in instances if not item.is_ignored]
        is_point = np.array([item.region.is_point for item in objects], bool)
        radii = compute_match_radii(_stack_boxes(objects), is_point)
        object_labels = np.array([item.label for item in objects], str)
        for label in self.box_matches:
            indices, targets = indices_by_class[label], instances_by_class[label]
            if indices or targets:
                candidates = [detections[index] for index in indices]
                class_radii = radii[object_labels == label]
                self._match_class(
                    result, label, candidates, is_unannotated[indices], targets, class_radii
                )
        return result

    def _match_class(
        self,
        result: ImageResult,
        label: str,
        candidates: list[Detection],
        is_unannotated: np.ndarray,
        instances: list[Instance],
        radii: np.ndarray,
    ) -> None:
        """Match one class's `candidates`, sorted by descending confidence, and update `result`.

        A candidate that `is_unannotated` and matches nothing is ignored, not a false positive.
        `radii` has the center match radius of each of the `instances` that is not ignored.
        """
        # With a fixed limit, an image with more objects could never reach full recall.
        limit = _MAX_DETECTIONS if len(instances) <= _MAX_DETECTIONS else 2 * len(instances)
        # The limit applies to AP only: the other metrics count everything above the threshold.
        accepted_count = sum(d.confidence >= self.min_confidence for d in candidates)
        detections, matches = candidates[: max(limit, accepted_count)], result.matches
        outcomes, matched_indices = _match_boxes(detections, instances)
        is_object = np.array([not instance.is_ignored for instance in instances], bool)
        boxes = np.reshape([detection.box for detection in detections], (-1, 4))
        center_outcomes, center_indices = match_centers(
            boxes, _stack_boxes(instances)[is_object], radii
        )
        is_center_match = center_outcomes == TRUE_POSITIVE
        if any(instance.region.is_point for instance in instances):
            result.point_classes.add(label)
            outcomes[outcomes == TRUE_POSITIVE] = FALSE_POSITIVE
            outcomes[is_center_match], matched_indices[is_object] = TRUE_POSITIVE, center_indices
        match_confidences = np.array([*(d.confidence for d in detections), -1.0])[matched_indices]
        # A detection that matches at IoU 0.5 stays a false positive at the stricter thresholds.
        is_ignored = is_unannotated[: len(detections)] & (outcomes[:, 0] == FALSE_POSITIVE)
        outcomes[is_ignored] = IGNORED
        is_center_match &= outcomes[:, 0] != IGNORED
        result.center_match_counts[label] = int(is_center_match[:accepted_count].sum())
        for detection, outcome in zip(detections, outcomes[:accepted_count, 0], strict=False):
            if outcome != IGNORED:
                is_match = outcome == TRUE_POSITIVE
                (matches.true_positives if is_match else matches.false_positives).append(detection)
                result.detection_counts[label] += 1
        matches.false_negatives.extend(
            instance
            for instance, confidence in zip(instances, match_confidences, strict=True)
            if not instance.is_ignored and confidence < self.min_confidence
        )
        detections, count = detections[:limit], result.object_counts[label]
        result.box_matches[label] = ClassMatches.from_outcomes(count, detections, outcomes[:limit])
        mask_count = sum(map(_has_mask, instances))
        if mask_count or not count:  # if all objects are boxes, a mask could only be wrong
            outcomes = _match_masks(detections, instances)
            outcomes[is_ignored[:limit] & (outcomes[:, 0] == FALSE_POSITIVE)] = IGNORED
            result.mask_matches[label] = ClassMatches.from_outcomes(
                mask_count, detections, outcomes
            )

    def _accumulate(self, sample: Sample, result: ImageResult) -> None:
        for label, count in result.object_counts.items():
            if label not in self.model.classes:
                self.unknown_class_counts[label] += count
        for label, class_matches in result.box_matches.items():
            self.box_matches[label].extend(class_matches)
            counts = class_matches.object_count, result.detection_counts[label]
            if any(counts):
                self.count_histograms[label][counts] += 1
        for label, class_matches in result.mask_matches.items():
            self.mask_matches[label].extend(class_matches)
        self.center_match_counts.update(result.center_match_counts)
        self.point_classes |= result.point_classes
        matches = result.matches
        if error_count := len(matches.false_negatives) + len(matches.false_positives):
            self.worst_images.push(error_count, matches)
        elif matches.true_positives:
            self.typical_images.push(compute_sampling_priority(self.image_count), matches)

    def _is_empty(self) -> bool:
        return not self.image_count or not self.box_matches

    @cached_property
    def box_ap(self) -> np.ndarray:
        """Box AP of shape (classes, IoU thresholds); NaN for a class with points or no objects."""
        ap = np.array([matches.compute_ap() for matches in self.box_matches.values()])
        ap[[label in self.point_classes for label in self.box_matches]] = np.nan
        return ap

    @cached_property
    def mask_ap(self) -> np.ndarray:
        """Mask AP of shape (classes, IoU thresholds); NaN for a class without annotated masks."""
        return np.array([matches.compute_ap() for matches in self.mask_matches.values()])

    @cached_property
    def count_errors(self) -> np.ndarray:
        """For each class, the sum over images of |detected count - true count|."""
        return np.array(
            [
                sum(abs(detected - true) * images for (true, detected), images in histogram.items())
                for histogram in self.count_histograms.values()
            ]
        )

    @cached_property
    def detection_counts(self) -> np.ndarray:
        """For each class, the number of detections at the threshold in use."""
        return np.array(
            [
                sum(detected * images for (_, detected), images in histogram.items())
                for histogram in self.count_histograms.values()
            ]
        )

    @cached_property
    def class_curves(self) -> dict[str, metrics.Curve]:
        """The precision-recall curve of each class, at a box IoU of 0.5."""
        return {
            label: metrics.recall_precision_curve(*matches.unpack(0))
            for label, matches in self.box_matches.items()
        }

    @cached_property
    def curve(self) -> metrics.Curve:
        """The precision-recall curve of all classes pooled, at a box IoU of 0.5."""
        return metrics.recall_precision_curve(*self._pool_classes())

    def _pool_classes(self) -> tuple[np.ndarray, np.ndarray, int]:
        unpacked = (matches.unpack(0) for matches in self.box_matches.values())
        confidences, is_true_positive, object_counts = zip(*unpacked, strict=True)
        return np.concatenate(confidences), np.concatenate(is_true_positive), sum(object_counts)

    def _compute_rates(self) -> dict[str, Any]:
        confidences, is_true_positive, object_count = self._pool_classes()
        accepted = is_true_positive[confidences >= self.min_confidence]
        return {
            "ap": metrics.nanmean(self.box_ap),
            "ap50": metrics.nanmean(self.box_ap[:, 0]),
            "ap75": metrics.nanmean(self.box_ap[:, 5]),
            "equal_error": self.curve.equal_error,
            "recall": metrics.divide_or_nan(accepted.sum(), object_count),
            "precision": metrics.divide_or_nan(accepted.sum(), len(accepted)),
            "mask_ap": metrics.nanmean(self.mask_ap),
            "mask_ap50": metrics.nanmean(self.mask_ap[:, 0]),
            "f1": metrics.divide_or_nan(
                2 * self.center_match_counts.total(), self.detection_counts.sum() + object_count
            ),
            "count_error": metrics.divide_or_nan(self.count_errors.sum(), object_count),
        }

    def _compute_headlines(self) -> dict[str, float]:
        rates, suffix = self._compute_rates(), f"at threshold {self.min_confidence:.2g}"
        has_masks = any(matches.object_count for matches in self.mask_matches.values())
        titles: dict[str, str | None] = {}
        if not (self.point_classes and np.isnan(rates["ap"])):
            titles = {"ap": "COCO AP", "ap50": "AP at IoU 0.5", "ap75": "AP at IoU 0.75"}
        titles |= {
            "mask_ap": "Mask AP" if has_masks else None,
            "equal_error": "Recall at equal error",
            "recall": f"Recall {suffix}",
            "precision": f"Precision {suffix}",
            "f1": f"F1 by centre {suffix}",
            "count_error": f"Count error {suffix}",
        }
        return {title: rates[key] for key, title in titles.items() if title}

    def _compute_task_fields(self) -> dict[str, Any]:
        curve, indices = self.curve, self.curve.subsample_indices(_MAX_CURVE_POINTS)
        object_counts = [matches.object_count for matches in self.box_matches.values()]
        match_counts = np.array([self.center_match_counts[label] for label in self.box_matches])
        columns = {
            "objects": object_counts,
            "ap": self.box_ap.mean(axis=1),
            "ap50": self.box_ap[:, 0],
            "equal_error": [class_curve.equal_error for class_curve in self.class_curves.values()],
            "mask_ap": self.mask_ap.mean(axis=1),
            "mask_ap50": self.mask_ap[:, 0],
            "found": self.detection_counts,
            "f1": metrics.divide_or_nan(2 * match_counts, self.detection_counts + object_counts),
            "count_error": metrics.divide_or_nan(self.count_errors, object_counts),
        }
        return {
            "objects": sum(object_counts),
            "threshold": self.min_confidence,
            **self._compute_rates(),
            "equal_error_threshold": curve.equal_error_threshold,
            "classes": columns_to_rows(list(self.box_matches), **columns),
            "curve": {
                "recall": curve.recall[indices],
                "precision": curve.precision[indices],
                "thresholds": curve.thresholds[indices],
            },
        }


def _has_mask(instance: Instance) -> bool:
    """Return whether `instance` counts toward mask AP."""
    return not (instance.is_ignored or instance.region.is_box or instance.region.is_point)


def _stack_boxes(instances: Sequence[Instance]) -> np.ndarray:
    return np.array([instance.region.box for instance in instances], np.int64).reshape(-1, 4)


def _match_boxes(
    detections: Sequence[Detection], instances: Sequence[Instance]
) -> tuple[np.ndarray, np.ndarray]:
    """Match by box IoU.

    Returns:
        The outcomes, of shape (detections, IoU thresholds), and for each instance the index
        of the detection that matched it at IoU 0.5, or -1.
    """
    is_crowd = np.array([instance.is_ignored for instance in instances], bool)
    boxes = _stack_boxes(instances)
    iou_rows = (compute_box_iou(np.array([d.box]), boxes, is_crowd)[0] for d in detections)
    return match_detections(iou_rows, is_crowd, _IOU_THRESHOLDS)


def _match_masks(detections: Sequence[Detection], instances: Sequence[Instance]) -> np.ndarray:
    """Return the outcomes by mask IoU. An instance that has only a box is treated as a crowd."""
    is_crowd = np.array([not _has_mask(instance) for instance in instances], bool)
    boxes, get_mask = _stack_boxes(instances), cache(Region.mask)
    areas = np.array([np.count_nonzero(get_mask(instance.region)) for instance in instances])

    def compute_iou_row(detection: Detection) -> np.ndarray:
        # Start from upper bounds, and make exact only those that could reach the lowest threshold.
        box, area = detection.box, detection.area
        box_intersections = compute_box_intersections(np.array([box]), boxes)[0]
        intersections = np.minimum(box_intersections, np.minimum(areas, area))
        max_ious = compute_iou(intersections, area, areas, is_crowd)
        for index in np.flatnonzero(max_ious >= _IOU_THRESHOLDS[0]).tolist():
            region = instances[index].region
            intersections[index] = compute_mask_intersection(
                box, detection.mask, region.box, get_mask(region)
            )
        return compute_iou(intersections, area, areas, is_crowd)

    return match_detections(map(compute_iou_row, detections), is_crowd, _IOU_THRESHOLDS)[0]


def _flag_unannotated_boxes(
    boxes: Sequence[Box], regions: Sequence[Region], image_size: Size
) -> np.ndarray:
    """Return, for each box, whether more than half of its area lies outside all `regions`."""
    grid_size = fit_size(image_size, _COVERAGE_GRID_SIDE)
    coverage = np.zeros(grid_size[::-1], np.float32)
    grid_boxes = _scale_boxes_outward([region.box for region in regions], image_size, grid_size)
    for region, grid_box in zip(regions, grid_boxes, strict=True):
        cells = coverage[grid_box[1] : grid_box[3], grid_box[0] : grid_box[2]]
        window = tuple(grid_box * (image_size * 2) / (grid_size * 2))
        cells += region.compute_coverage(window, (len(cells), cells.shape[1]))
    integral = cv2.integral(coverage.clip(0, 1), sdepth=cv2.CV_64F)
    x0, y0, x1, y1 = _scale_boxes_outward(boxes, image_size, grid_size).T
    annotated_areas = integral[y1, x1] - integral[y0, x1] - integral[y1, x0] + integral[y0, x0]
    return annotated_areas < (x1 - x0) * (y1 - y0) / 2


def _scale_boxes_outward(boxes: Sequence[Box], image_size: Size, grid_size: Size) -> np.ndarray:
    """Convert pixel boxes to the (boxes, 4) integer boxes of the grid cells that they touch."""
    corners = np.reshape(boxes, (-1, 4)) * (grid_size * 2) / (image_size * 2)
    rounded = np.hstack([np.floor(corners[:, :2]), np.ceil(corners[:, 2:])])
    return rounded.astype(int).clip(0, grid_size * 2)
