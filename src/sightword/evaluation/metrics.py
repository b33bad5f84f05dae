"""Metrics on NumPy arrays. Every rate is in [0, 1], or NaN where it is undefined.

As in `sklearn.metrics`, each function is named after its metric. A confusion matrix has a row for
each true class and a column for each predicted class.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sightword.images.matching import compute_class_iou

CALIBRATION_BIN_COUNT = 10  # equal-width confidence bins of a reliability diagram


def divide_or_nan(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """Divide elementwise, without a warning for a zero denominator.

    Args:
        numerator: Any shape.
        denominator: Broadcastable with `numerator`.

    Returns:
        The quotients, with NaN where `denominator` is zero.
    """
    return np.asarray(numerator) / np.where(np.asarray(denominator) == 0, np.nan, denominator)


def nanmean(values: np.ndarray) -> float:
    """Return the mean of the values that are not NaN. Unlike NumPy's, it never warns."""
    return float(divide_or_nan(np.nansum(values), np.count_nonzero(~np.isnan(values))))


def confusion_matrix(true_ids: ArrayLike, predicted_ids: ArrayLike, class_count: int) -> np.ndarray:
    """Count each pair of a true and a predicted class.

    Args:
        true_ids: Class indices, of any shape. A pair with a negative index is ignored.
        predicted_ids: Class indices, with as many elements as `true_ids`.
        class_count: Number of classes.

    Returns:
        Counts of shape (class_count, class_count).
    """
    rows, columns = np.ravel(true_ids).astype(np.intp), np.ravel(predicted_ids).astype(np.intp)
    pairs = (rows * class_count + columns)[(rows >= 0) & (columns >= 0)]
    return np.bincount(pairs, minlength=class_count * class_count).reshape(class_count, class_count)


def accuracy(confusion: np.ndarray) -> float:
    """Compute the fraction of correct predictions.

    Args:
        confusion: Counts of shape (classes, classes).

    Returns:
        The trace divided by the total.
    """
    return float(divide_or_nan(confusion.trace(), confusion.sum()))


def recall(confusion: np.ndarray) -> np.ndarray:
    """Compute the recall of each class.

    Args:
        confusion: Counts of shape (classes, classes).

    Returns:
        Shape (classes,), with NaN for a class without true samples.
    """
    return divide_or_nan(confusion.diagonal(), confusion.sum(axis=1))


def precision(confusion: np.ndarray) -> np.ndarray:
    """Compute the precision of each class.

    Args:
        confusion: Counts of shape (classes, classes).

    Returns:
        Shape (classes,), with NaN for a class that was never predicted.
    """
    return divide_or_nan(confusion.diagonal(), confusion.sum(axis=0))


def iou(confusion: np.ndarray) -> np.ndarray:
    """Compute the intersection over union of each class.

    Args:
        confusion: Counts of shape (classes, classes).

    Returns:
        Shape (classes,), with NaN for a class that is neither true nor predicted anywhere.
    """
    return compute_class_iou(confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0))


def f_measure(
    confusion: np.ndarray, is_background: Sequence[bool] | np.ndarray | None = None
) -> float:
    """Compute Gill and Levine's F-measure: micro-averaged F1 over the foreground classes.

    Args:
        confusion: Counts of shape (classes, classes).
        is_background: Shape (classes,), true for the classes to exclude from the totals. An object
            predicted as background is still a false negative, and the reverse a false positive.

    Returns:
        2RP / (R + P), with recall R and precision P computed from the summed counts.
    """
    is_foreground = (
        np.ones(len(confusion), bool) if is_background is None else ~np.array(is_background, bool)
    )
    true_positives = confusion.diagonal()[is_foreground].sum()
    total = confusion[is_foreground].sum() + confusion[:, is_foreground].sum()
    return float(divide_or_nan(2 * true_positives, total))


def reliability(
    confidences: ArrayLike, is_correct: ArrayLike, bin_count: int = CALIBRATION_BIN_COUNT
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute a reliability diagram.

    Args:
        confidences: Shape (predictions,), in [0, 1].
        is_correct: Shape (predictions,).
        bin_count: Number of equal-width confidence bins.

    Returns:
        The prediction count, mean confidence and accuracy of each bin, each of shape (bin_count,).
    """
    values = np.asarray(confidences, float)
    bin_indices = np.searchsorted(np.linspace(0, 1, bin_count + 1)[1:-1], values)
    counts = np.bincount(bin_indices, minlength=bin_count)
    confidence_sums = np.bincount(bin_indices, values, bin_count)
    correct_counts = np.bincount(bin_indices, np.asarray(is_correct, float), bin_count)
    return counts, divide_or_nan(confidence_sums, counts), divide_or_nan(correct_counts, counts)


def calibration_error(
    confidences: ArrayLike, is_correct: ArrayLike, bin_count: int = CALIBRATION_BIN_COUNT
) -> float:
    """Compute the expected calibration error (ECE).

    Args:
        confidences: Shape (predictions,), in [0, 1].
        is_correct: Shape (predictions,).
        bin_count: Number of equal-width confidence bins.

    Returns:
        The mean over bins of |confidence - accuracy|, weighted by their prediction counts.
    """
    counts, mean_confidences, accuracies = reliability(confidences, is_correct, bin_count)
    errors = np.abs(mean_confidences - accuracies)
    return float(divide_or_nan(np.nansum(counts * errors), counts.sum()))


@dataclass(frozen=True, eq=False)
class Curve:
    """A precision-recall curve.

    Attributes:
        thresholds: The distinct confidences in descending order, of shape (points,).
        recall: The recall of the detections at or above each threshold.
        precision: The precision of the same detections.
        equal_error: The recall at the point where it equals precision.
        equal_error_threshold: The threshold at that point.
    """

    thresholds: np.ndarray
    recall: np.ndarray
    precision: np.ndarray
    equal_error: float
    equal_error_threshold: float

    def subsample_indices(self, max_count: int) -> np.ndarray:
        """Select points that are evenly spaced by arc length.

        Args:
            max_count: Maximum number of points.

        Returns:
            Ascending indices into `thresholds`.
        """
        if len(self.thresholds) <= max_count:
            return np.arange(len(self.thresholds))
        segment_lengths = np.nansum(np.abs(np.diff([self.recall, self.precision])), axis=0)
        arc_lengths = np.append(0, np.cumsum(segment_lengths))
        return np.unique(np.searchsorted(arc_lengths, np.linspace(0, arc_lengths[-1], max_count)))


def recall_precision_curve(
    confidences: ArrayLike, is_true_positive: ArrayLike, objects: int
) -> Curve:
    """Compute the precision-recall curve of detections that were matched by any rule.

    Recall equals precision where the number of accepted detections equals `objects`. Among tied
    confidences that point is interpolated. With fewer detections, it is the last point.

    Args:
        confidences: Shape (detections,).
        is_true_positive: Shape (detections,), true where a detection matched an object.
        objects: Number of ground-truth objects.

    Returns:
        The curve, with one point for each distinct confidence.
    """
    values = np.asarray(confidences, float)
    order = np.argsort(-values, kind="stable")
    run_ends = np.flatnonzero(np.diff(values[order], append=-np.inf))
    thresholds, accepted_counts = values[order][run_ends], run_ends + 1
    true_positives = np.cumsum(np.asarray(is_true_positive, bool)[order])[run_ends]
    interpolated = np.interp(objects, [0, *accepted_counts], [0, *true_positives])
    index = min(int(np.searchsorted(accepted_counts, objects)), len(thresholds) - 1)
    return Curve(
        thresholds,
        recall=divide_or_nan(true_positives, objects),
        precision=true_positives / accepted_counts,
        equal_error=float(divide_or_nan(interpolated, objects)),
        equal_error_threshold=float(thresholds[index]) if objects and len(thresholds) else np.nan,
    )


def average_precision(confidences: np.ndarray, is_true_positive: np.ndarray, objects: int) -> float:
    """Compute COCO average precision (AP) at one IoU threshold.

    Args:
        confidences: Shape (detections,).
        is_true_positive: Shape (detections,), true where a detection matched an object.
        objects: Number of ground-truth objects.

    Returns:
        The mean interpolated precision at 101 recall levels, or NaN if `objects` is 0.
    """
    if not objects:
        return np.nan
    true_positives = np.cumsum(is_true_positive[np.argsort(-confidences, kind="stable")])
    precisions = true_positives / np.arange(1, len(true_positives) + 1)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    indices = np.searchsorted(true_positives / objects, np.linspace(0, 1, 101))
    return float(np.append(envelope, 0)[indices].mean())


def auroc(negative_counts: np.ndarray, positive_counts: np.ndarray) -> float:
    """Compute the area under the ROC curve from two score histograms.

    Args:
        negative_counts: Number of negatives at each score, in ascending order of score.
        positive_counts: Number of positives at the same scores.

    Returns:
        The probability that a positive scores above a negative. A tie counts as one half.
    """
    negatives_below = np.cumsum(negative_counts) - negative_counts / 2
    pair_count = float(negative_counts.sum()) * float(positive_counts.sum())
    return float(divide_or_nan(negatives_below @ positive_counts, pair_count))
