"""Evaluation of region classification (`name`), including the rejection of unknown classes."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sightword.datasets import BACKGROUND, Annotation, Dataset, Sample
from sightword.datasets.samples import MIN_COMPONENT_PIXELS
from sightword.evaluation import metrics
from sightword.evaluation.base import Evaluation, TopK, columns_to_rows, compute_sampling_priority
from sightword.images import Picture
from sightword.images.geometry import Region
from sightword.model import Model
from sightword.tasks.classification.open_set import Answer
from sightword.training.annotations import ClassView

MAX_EXAMPLES_PER_CLASS = 4  # correct regions, and incorrect ones, retained for the report
_MAX_ERROR_EXAMPLES = 40  # misclassified regions retained for the report
_MAX_CURVE_POINTS = 100  # thresholds on the rejection curve

type ImageResult = list[tuple[int, Annotation, Answer]]  # annotation index, annotation, prediction


@dataclass(frozen=True)
class RegionResult:
    """The ground truth and the prediction of one annotated region."""

    sample: Sample
    annotation_index: int
    ground_truth: ClassView
    predicted: ClassView  # the top class and view, even if the region was rejected as unknown
    confidence: float  # among the known classes
    probability: float  # that `predicted` is correct, allowing for unknown classes
    is_rejected: bool


def format_class_view(class_view: ClassView) -> str:
    """Format a class and its view for display.

    Args:
        class_view: A class name, and a view name or None.

    Returns:
        "class/view", or "class" if it has no view.
    """
    return "/".join(name for name in class_view if name)


class ClassificationEvaluation(Evaluation[ImageResult]):
    """Confusion matrices, calibration and rejection rates over annotated regions.

    Attributes:
        confusion: Counts of shape (classes, classes).
        class_view_confusion: Counts of shape (class views, class views).
        confidences: The top confidence of each region of a known class.
        is_correct: Whether the top class of each of those regions is the true class.
        top_errors: The most confident errors, with wrong classes before wrong views.
        false_accepts: Regions of unknown classes that were not rejected.
        correct_examples: A few correctly classified regions of each class.
        incorrect_examples: The most confident errors of each class.
    """

    task = "name"

    def __init__(
        self, model: Model, dataset: Dataset, threshold: float | None, uses_boxes: bool = False
    ) -> None:
        super().__init__(model, dataset, threshold)
        self.uses_boxes = uses_boxes
        self._class_view_ids = {pair: index for index, pair in enumerate(model.clusters)}
        self._class_ids = {label: index for index, label in enumerate(model.classes)}
        self.class_view_confusion = np.zeros((len(model.clusters),) * 2, np.int64)
        self.confusion = np.zeros((len(model.classes),) * 2, np.int64)
        self.confidences, self.is_correct = array("d"), array("b")
        self._known_similarities, self._unknown_similarities = array("d"), array("d")
        self._rejected_counts = np.zeros(len(model.classes), np.int64)
        self._accepted_correct_count = self._unknown_rejected_count = 0
        self._view_count = self._correct_view_count = 0
        self.top_errors = TopK[RegionResult](_MAX_ERROR_EXAMPLES)
        self.false_accepts = TopK[RegionResult](_MAX_ERROR_EXAMPLES // 2)
        create_top_k = partial(TopK[RegionResult], MAX_EXAMPLES_PER_CLASS)
        self.correct_examples = defaultdict[str, TopK[RegionResult]](create_top_k)
        self.incorrect_examples = defaultdict[str, TopK[RegionResult]](create_top_k)

    def get_query_region(self, annotation: Annotation) -> Region:
        """Return the region that the model classifies for `annotation`: its mask or its box."""
        return Region(annotation.region.box) if self.uses_boxes else annotation.region

    def _evaluate_image(
        self, sample: Sample, image: Picture, annotations: Sequence[Annotation]
    ) -> ImageResult:
        included = {
            index: annotation
            for index, annotation in enumerate(annotations)
            if not annotation.is_semantic_mask or annotation.region.area >= MIN_COMPONENT_PIXELS
        }
        regions = [self.get_query_region(annotation) for annotation in included.values()]
        predictions = self.model.name_regions(image, regions, self.threshold)
        return list(zip(included, included.values(), predictions, strict=True))

    def _accumulate(self, sample: Sample, result: ImageResult) -> None:
        for index, annotation, prediction in result:
            top = prediction.ranking[0]
            region = RegionResult(
                sample,
                index,
                ground_truth=(annotation.label, annotation.view),
                predicted=(top.label, top.view),
                confidence=top.confidence,
                probability=prediction.chance,
                is_rejected=prediction.label is None,
            )
            if annotation.label in self._class_ids:
                self._accumulate_known_class(region, prediction)
                continue
            self.unknown_class_counts[annotation.label] += 1
            self._unknown_similarities.append(prediction.similarity)
            self._unknown_rejected_count += region.is_rejected
            if not region.is_rejected:
                self.false_accepts.push(prediction.similarity, region)

    def _accumulate_known_class(self, region: RegionResult, prediction: Answer) -> None:
        expected, predicted = region.ground_truth, region.predicted
        label, view = expected
        if expected not in self._class_view_ids:
            # A missing or unknown view cannot be wrong: use the model's top view of the true class.
            expected = label, next(rank.view for rank in prediction.ranking if rank.label == label)
        elif view:
            self._view_count += 1
            self._correct_view_count += predicted == expected
        is_correct, view_ids = predicted[0] == label, self._class_view_ids
        self.class_view_confusion[view_ids[expected], view_ids[predicted]] += 1
        self.confusion[self._class_ids[label], self._class_ids[predicted[0]]] += 1
        self.confidences.append(region.confidence)
        self.is_correct.append(is_correct)
        self._known_similarities.append(prediction.similarity)
        self._rejected_counts[self._class_ids[label]] += region.is_rejected
        self._accepted_correct_count += is_correct and not region.is_rejected
        if predicted == expected:
            priority = compute_sampling_priority(len(self.is_correct)) - region.is_rejected
            self.correct_examples[label].push(priority, region)
        else:
            self.incorrect_examples[label].push(region.confidence - is_correct, region)
            self.top_errors.push(region.confidence - is_correct, region)

    def _is_empty(self) -> bool:
        return not self.is_correct and not self.unknown_class_counts

    def _compute_rates(self) -> dict[str, Any]:
        region_count, divide = len(self.is_correct), metrics.divide_or_nan
        unknown_count = self.unknown_class_counts.total()
        is_background = [label == BACKGROUND for label, _ in self.model.clusters]
        return {
            "accuracy": metrics.accuracy(self.confusion),
            "accuracy_with_refusals": divide(self._accepted_correct_count, region_count),
            "refused": divide(self._rejected_counts.sum(), region_count),
            "view_accuracy": divide(self._correct_view_count, self._view_count),
            "f_measure": metrics.f_measure(self.class_view_confusion, is_background),
            "calibration_error": metrics.calibration_error(self.confidences, self.is_correct),
            "untaught_refused": divide(self._unknown_rejected_count, unknown_count),
        }

    def _compute_headlines(self) -> dict[str, float]:
        rates, has_unknown = self._compute_rates(), bool(self.unknown_class_counts)
        titles = {
            "accuracy": "Accuracy",
            "accuracy_with_refusals": (
                "Taught regions named rightly" if has_unknown else "Accuracy with refusals"
            ),
            "refused": "Refused",
            "view_accuracy": (
                "Class and view right, of regions with a view" if self._view_count else None
            ),
            "f_measure": "F-measure",
            "calibration_error": "Calibration error",
            "untaught_refused": "Untaught regions refused" if has_unknown else None,
        }
        return {title: rates[key] for key, title in titles.items() if title}

    def _compute_task_fields(self) -> dict[str, Any]:
        classes, views = self.model.classes, list(map(format_class_view, self.model.clusters))
        rejected = metrics.divide_or_nan(self._rejected_counts, self.confusion.sum(axis=1))
        # A model of formats 1 to 3 that was trained on masks has another threshold for boxes.
        default_threshold = self.model.get_open_set_classifier(self.uses_boxes).threshold
        return {
            "regions": len(self.is_correct),
            "boxes": self.uses_boxes,
            "threshold": default_threshold if self.threshold is None else self.threshold,
            **self._compute_rates(),
            "refusal_curve": self._compute_rejection_curve() if self.unknown_class_counts else None,
            "classes": _build_class_rows(classes, self.confusion, refused=rejected),
            "clusters": _build_class_rows(views, self.class_view_confusion),
            "confusion": {"labels": classes, "counts": self.confusion},
            "cluster_confusion": {"labels": views, "counts": self.class_view_confusion},
        }

    def _compute_rejection_curve(self) -> dict[str, Any]:
        """Return, by similarity threshold, the rates of correct accepts and of correct rejects."""
        correct = np.sort(np.array(self._known_similarities)[np.array(self.is_correct, bool)])
        unknown = np.sort(self._unknown_similarities)
        # Thresholds are quantiles: with a fixed camera, all similarities lie in a narrow range.
        similarities = np.concatenate([self._known_similarities, unknown])
        thresholds = np.unique(np.quantile(similarities, np.linspace(0, 1, _MAX_CURVE_POINTS)))
        accepted_counts = len(correct) - np.searchsorted(correct, thresholds)
        return {
            "thresholds": thresholds,
            "named": metrics.divide_or_nan(accepted_counts, len(self.is_correct)),
            "refused": np.searchsorted(unknown, thresholds) / len(unknown),
        }


def _build_class_rows(
    names: Sequence[str], confusion: np.ndarray, **extra_columns: np.ndarray
) -> dict[str, dict[str, Any]]:
    return columns_to_rows(
        names,
        regions=confusion.sum(axis=1),
        recall=metrics.recall(confusion),
        precision=metrics.precision(confusion),
        **extra_columns,
    )
