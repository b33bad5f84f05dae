"""Comparing predictions with ground truth: matching by IoU or by center, and per-class IoU."""

from collections.abc import Iterable, Sequence

import numpy as np

from sightword.images.geometry import compute_box_areas

TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1  # outcomes of `match_detections`


def match_detections(
    iou_rows: Iterable[np.ndarray],
    is_ignored: np.ndarray,
    iou_thresholds: Sequence[float] | np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Greedily match detections to ground-truth objects, as pycocotools does.

    At each threshold, each detection in turn takes the unmatched object with the highest IoU (the
    last of equals). If it finds none but reaches the threshold with an ignored object, it is
    `IGNORED`.

    Args:
        iou_rows: For each detection, by descending confidence, its IoU with each object. An array
            of shape (detections, objects), or a generator of its rows.
        is_ignored: Boolean, shape (objects,). True for crowds, which match any number of times.
        iou_thresholds: The minimum IoUs of a match, ascending.

    Returns:
        The int8 outcomes, of shape (detections, thresholds). And for each object, the index of
        the detection that matched it at the first threshold, or -1.
    """
    thresholds = [float(threshold) for threshold in iou_thresholds]
    matches = np.full((len(thresholds), len(is_ignored)), -1)
    outcomes = []
    for detection, row in enumerate(iou_rows):
        ious = np.asarray(row, np.float64)
        indices = np.flatnonzero(ious >= thresholds[0])
        candidates = sorted(zip(ious[indices].tolist(), indices.tolist(), strict=True))[::-1]
        outcome = [FALSE_POSITIVE] * len(thresholds)
        for level, threshold in enumerate(thresholds):
            for index in (index for iou, index in candidates if iou >= threshold):
                if is_ignored[index]:
                    outcome[level] = IGNORED
                elif matches[level, index] < 0:
                    outcome[level], matches[level, index] = TRUE_POSITIVE, detection
                    break
        outcomes.append(outcome)
    return np.array(outcomes, np.int8).reshape(-1, len(thresholds)), matches[0]


def compute_box_centers(boxes: np.ndarray) -> np.ndarray:
    """Return the (x, y) centers, shape (N, 2), of `boxes` of shape (N, 4)."""
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def compute_match_radii(boxes: np.ndarray, is_point: np.ndarray | None = None) -> np.ndarray:
    """Compute the maximum distance at which a detection's center matches each object of an image.

    It is half the object's size. The size of a box is the square root of its area, and at least
    the median of the image's boxes. That of a point is the median nearest-neighbor distance.

    Args:
        boxes: All objects of the image, shape (objects, 4).
        is_point: Boolean, shape (objects,). None if no object is a point.

    Returns:
        Shape (objects,). NaN for a point that is the image's only object.
    """
    sizes = np.sqrt(compute_box_areas(boxes), dtype=np.float64)
    is_point = np.zeros(len(boxes), bool) if is_point is None else is_point
    if not is_point.all():
        sizes = np.maximum(sizes, np.median(sizes[~is_point]))
    if is_point.any():
        from scipy.spatial import KDTree

        centers = compute_box_centers(boxes)
        spacing = np.median(KDTree(centers).query(centers[is_point], [2])[0])
        sizes[is_point] = spacing if np.isfinite(spacing) else np.nan
    return sizes / 2


def match_centers(
    detection_boxes: np.ndarray, object_boxes: np.ndarray, radii: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Match one to one: each detection in turn takes the nearest unmatched object in range.

    Args:
        detection_boxes: Shape (detections, 4), by descending confidence.
        object_boxes: Shape (objects, 4).
        radii: From `compute_match_radii`. Half the detection's size replaces a NaN.

    Returns:
        The int8 outcomes, of shape (detections,). And for each object, the index of the detection
        that matched it, or -1.
    """
    centers = compute_box_centers(object_boxes)

    def compute_proximities(box: np.ndarray) -> np.ndarray:
        distances = np.hypot(*(centers - compute_box_centers(box[None])).T)
        limits = np.where(np.isnan(radii), compute_box_areas(box[None]) ** 0.5 / 2, radii)
        return np.where(distances <= limits, 1 / (1 + distances), -1)

    rows = map(compute_proximities, detection_boxes)
    outcomes, matched_indices = match_detections(rows, np.zeros(len(centers), bool), [0])
    return outcomes[:, 0], matched_indices


def compute_class_iou(
    intersections: np.ndarray, true_areas: np.ndarray, predicted_areas: np.ndarray
) -> np.ndarray:
    """Compute the IoU of each class from the marginals of a confusion matrix.

    Args:
        intersections: The correctly classified pixels (the diagonal), shape (classes,).
        true_areas: The ground-truth pixels (the row sums), shape (classes,).
        predicted_areas: The predicted pixels (the column sums), shape (classes,).

    Returns:
        Shape (classes,); NaN for a class that is neither present nor predicted.
    """
    unions = true_areas + predicted_areas - intersections
    return intersections / np.where(unions == 0, np.nan, unions)


def compute_mean_iou(
    intersections: np.ndarray, true_areas: np.ndarray, predicted_areas: np.ndarray
) -> float:
    """Compute the mean IoU over the classes that occur in the ground truth.

    Other classes are excluded, so that one stray pixel does not add a class with an IoU of 0.

    Args:
        intersections: See `compute_class_iou`.
        true_areas: See `compute_class_iou`.
        predicted_areas: See `compute_class_iou`.

    Returns:
        The mean, or NaN if the ground truth is empty.
    """
    ious = compute_class_iou(intersections, true_areas, predicted_areas)[true_areas > 0]
    return float(ious.mean()) if len(ious) else np.nan
