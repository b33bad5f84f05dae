"""Evaluation of semantic segmentation (`segment`) from a pixel confusion matrix."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sightword.datasets import BACKGROUND, Annotation, Dataset, Sample
from sightword.evaluation import metrics
from sightword.evaluation.base import Evaluation, TopK, columns_to_rows, compute_sampling_priority
from sightword.images import Picture
from sightword.images.geometry import paint_regions
from sightword.images.matching import compute_mean_iou
from sightword.model import Model

_MAX_EXAMPLES = 6  # images retained for each section of the report
_CHUNK_PIXELS = 2**20  # pixels counted at a time, which bounds the temporary index arrays


@dataclass(frozen=True)
class ImageResult:
    """The pixel counts of one image."""

    classes: list[str]
    confusion: np.ndarray  # (classes + 1, classes + 1); the last index means "no class"
    unknown_class_counts: Counter[str]


def rasterize_ground_truth(
    sample: Sample, image: Picture, annotations: Sequence[Annotation], classes: Sequence[str]
) -> tuple[np.ndarray, list[str]]:
    """Rasterize annotations into a label map. As in training, a smaller region covers a larger one.

    Args:
        sample: The sample, which says whether unannotated pixels are background.
        image: The sample's image.
        annotations: The sample's annotations.
        classes: The classes that the model predicts.

    Returns:
        An int16 label map of shape (height, width), with -1 for ignored pixels, and the class
        names that it indexes: `classes`, followed by the classes that only `annotations` have.
    """
    names = list(dict.fromkeys([*classes, *(annotation.label for annotation in annotations)]))
    has_background = (
        BACKGROUND in classes
        and sample.is_fully_annotated
        and not any(annotation.is_semantic_mask for annotation in annotations)
    )
    labels = np.full(image.size[::-1], names.index(BACKGROUND) if has_background else -1, np.int16)
    regions = [(annotation.region, names.index(annotation.label)) for annotation in annotations]
    paint_regions(labels, regions, smallest_on_top=True)
    if (is_valid := image.read_valid_mask()) is not None:
        labels[~is_valid] = -1
    return labels, names


class SegmentationEvaluation(Evaluation[ImageResult]):
    """IoU, accuracy and recall over annotated pixels.

    Attributes:
        classes: The model's classes, including an implicit background.
        confusion: Pixel counts. The extra last column holds the pixels below the threshold.
        worst_images: The samples with the lowest mean IoU, each with that IoU.
        typical_images: Samples spread over the dataset, each with its mean IoU.
    """

    task = "segment"

    def __init__(self, model: Model, dataset: Dataset, threshold: float | None) -> None:
        super().__init__(model, dataset, threshold)
        self.classes: list[str] = []
        self.confusion = np.zeros((1, 1), np.int64)  # broadcasts to the first image's shape
        self.worst_images = TopK[tuple[Sample, float]](_MAX_EXAMPLES)
        self.typical_images = TopK[tuple[Sample, float]](_MAX_EXAMPLES)

    @property
    def rejected_fraction(self) -> float:
        """The fraction of annotated pixels whose confidence is below the threshold."""
        return float(metrics.divide_or_nan(self.confusion[:, -1].sum(), self.confusion.sum()))

    def _evaluate_image(
        self, sample: Sample, image: Picture, annotations: Sequence[Annotation]
    ) -> ImageResult:
        segmentation = self.model.segment(image, self.threshold)
        classes = segmentation.classes
        true_labels, names = rasterize_ground_truth(sample, image, annotations, classes)
        counts = np.zeros((len(names) + 1,) * 2, np.int64)
        chunk_count = 1 + true_labels.size // _CHUNK_PIXELS
        for true_ids, predicted_ids in zip(
            np.array_split(true_labels, chunk_count),
            np.array_split(segmentation.labels, chunk_count),
            strict=True,
        ):
            columns = np.where(predicted_ids < 0, len(names), predicted_ids)
            counts += metrics.confusion_matrix(true_ids, columns, len(counts))
        unknown_areas = counts[len(classes) : -1].sum(axis=1).tolist()
        unknown_counts = Counter(dict(zip(names[len(classes) :], unknown_areas, strict=True)))
        indices = [*range(len(classes)), len(names)]
        return ImageResult(classes, counts[np.ix_(indices, indices)], unknown_counts)

    def _accumulate(self, sample: Sample, result: ImageResult) -> None:
        self.classes = result.classes
        self.confusion = self.confusion + result.confusion
        self.unknown_class_counts += result.unknown_class_counts
        if result.confusion.any():
            mean_iou = _get_mean_iou(result.confusion)
            priority = compute_sampling_priority(self.image_count)
            self.worst_images.push(-mean_iou, (sample, mean_iou))
            self.typical_images.push(priority, (sample, mean_iou))

    def _is_empty(self) -> bool:
        return not self.confusion.any() and not self.unknown_class_counts

    def _compute_summary(self) -> dict[str, Any]:
        """Return the overall metrics. Only classes that occur in the ground truth take part."""
        ious, class_ids = metrics.iou(self.confusion), np.flatnonzero(self.confusion.any(axis=1))
        class_ious = ((self.classes[index], float(ious[index])) for index in class_ids)
        worst_class, worst_iou = min(class_ious, key=lambda pair: pair[1], default=(None, math.nan))
        return {
            "mean_iou": _get_mean_iou(self.confusion),
            "worst_class": worst_class,
            "worst_iou": worst_iou,
            "pixel_accuracy": metrics.accuracy(self.confusion),
            "class_average": metrics.nanmean(metrics.recall(self.confusion)),
            "refused": self.rejected_fraction,
        }

    def _compute_headlines(self) -> dict[str, float]:
        summary = self._compute_summary()
        worst_class = summary["worst_class"]
        titles = {
            "mean_iou": "Mean IoU",
            "worst_iou": f"Worst class ({worst_class})" if worst_class else None,
            "pixel_accuracy": "Pixel accuracy",
            "class_average": "Class average",
            "refused": "Refused" if self.threshold else None,
        }
        return {title: summary[key] for key, title in titles.items() if title}

    def _compute_task_fields(self) -> dict[str, Any]:
        confusion = self.confusion
        return {
            "pixels": confusion.sum(),
            "threshold": self.threshold,
            **self._compute_summary(),
            "classes": columns_to_rows(
                self.classes,
                pixels=confusion.sum(axis=1),
                recall=metrics.recall(confusion),
                precision=metrics.precision(confusion),
                iou=metrics.iou(confusion),
            ),
            "confusion": {"labels": self.classes, "counts": confusion[:-1, :-1]},
        }


def _get_mean_iou(confusion: np.ndarray) -> float:
    """Average over the ground-truth classes, so that one stray prediction adds no class."""
    return compute_mean_iou(confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0))
