"""Evaluation of anomaly detection (`inspect`): by image, and by pixel where masks are annotated."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sightword.datasets import BACKGROUND, Annotation, Dataset, Sample, is_normal_name
from sightword.evaluation import metrics
from sightword.evaluation.base import Evaluation, TopK
from sightword.images import Picture
from sightword.images.geometry import Region, Size, paint_regions
from sightword.model import Model
from sightword.tasks.anomaly_detection.classes import NORMAL_CLASS
from sightword.tasks.anomaly_detection.result import Inspection
from sightword.tasks.anomaly_detection.task import AnomalyDetectionTask
from sightword.tasks.anomaly_detection.threshold import DEFAULT_FALSE_POSITIVE_RATE

_MAX_EXAMPLES = 12  # images retained for each section of the report
_BIN_COUNT = 8192  # of the logarithmic histogram of pixel scores
_BINS_PER_OCTAVE = 256  # adjacent bins are 0.3% apart


@dataclass(frozen=True)
class ImageResult:
    """The prediction for one image, and its ground truth."""

    score: float
    threshold: float  # it depends on `roi`
    is_flagged: bool
    anomaly_classes: list[str]  # annotated; empty for a normal image
    pixel_histograms: np.ndarray | None  # (2, bins): normal and anomalous pixels; None if no mask


class AnomalyDetectionEvaluation(Evaluation[ImageResult]):
    """Image and pixel AUROC, and the detection rates at the threshold of `Model.inspect`.

    Attributes:
        false_positive_rate: The rate that is expected at that threshold.
        normal_scores: The anomaly score of each normal image.
        anomalous_scores: The anomaly score of each anomalous image.
        false_negatives: The missed anomalous images with the lowest scores.
        false_positives: The flagged normal images with the highest scores.
        true_positives: The flagged anomalous images with the lowest scores.
    """

    task = "inspect"

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        false_alarms: float | None,
        catch: float | None = None,
        roi: Any = None,
    ) -> None:
        threshold = model.get_inspection_threshold(false_alarms, catch=catch)
        super().__init__(model, dataset, threshold)
        self._false_alarms, self._catch, self._roi = false_alarms, catch, roi
        self.false_positive_rate = false_alarms or DEFAULT_FALSE_POSITIVE_RATE
        if catch is not None:
            task = model.get_task(AnomalyDetectionTask)
            self.false_positive_rate = task.estimate_false_positive_rate(threshold)
        self._normal_classes = {*model.normal_classes, BACKGROUND}
        self.normal_scores: list[float] = []
        self.anomalous_scores: list[float] = []
        self._flags_by_class: dict[str, list[bool]] = defaultdict(list)
        self._false_positive_count = self._true_positive_count = 0
        self._pixel_histograms = np.zeros((2, _BIN_COUNT), np.int64)
        self.false_negatives = TopK[Sample](_MAX_EXAMPLES)
        self.false_positives = TopK[Sample](_MAX_EXAMPLES)
        self.true_positives = TopK[Sample](_MAX_EXAMPLES)

    def inspect_image(self, image: Picture) -> Inspection:
        """Call `Model.inspect` with the options of this evaluation."""
        return self.model.inspect(image, self._false_alarms, roi=self._roi, catch=self._catch)

    def select_anomalies(self, annotations: Sequence[Annotation]) -> list[Annotation]:
        """Return the annotations whose class is neither normal nor background."""
        return [
            annotation
            for annotation in annotations
            if annotation.label not in self._normal_classes and not is_normal_name(annotation.label)
        ]

    def _evaluate_image(
        self, sample: Sample, image: Picture, annotations: Sequence[Annotation]
    ) -> ImageResult:
        inspection = self.inspect_image(image)
        anomalies = self.select_anomalies(annotations)
        histograms = None
        if (mask := build_anomaly_mask(anomalies, image.size)) is not None:
            bins = _BIN_COUNT / 2 + _BINS_PER_OCTAVE * np.log2(inspection.heatmap + 1e-9)
            bins = bins.clip(0, _BIN_COUNT - 1).astype(np.int16)
            histograms = np.array(
                [np.bincount(bins[selected], minlength=_BIN_COUNT) for selected in (~mask, mask)]
            )
        anomaly_classes = sorted({anomaly.label for anomaly in anomalies})
        return ImageResult(
            inspection.score, inspection.threshold, inspection.flawed, anomaly_classes, histograms
        )

    def _accumulate(self, sample: Sample, result: ImageResult) -> None:
        self.threshold = result.threshold
        if result.pixel_histograms is not None:
            self._pixel_histograms += result.pixel_histograms
        for label in result.anomaly_classes or [NORMAL_CLASS]:
            self._flags_by_class[label].append(result.is_flagged)
        if result.anomaly_classes:
            self.anomalous_scores.append(result.score)
            self._true_positive_count += result.is_flagged
            examples = self.true_positives if result.is_flagged else self.false_negatives
            examples.push(-result.score, sample)
        else:
            self.normal_scores.append(result.score)
            self._false_positive_count += result.is_flagged
            if result.is_flagged:
                self.false_positives.push(result.score, sample)

    def _is_empty(self) -> bool:
        return not self._flags_by_class

    def _compute_rates(self) -> dict[str, Any]:
        normal, anomalous = self.normal_scores, self.anomalous_scores
        scores, ranks = np.unique(normal + anomalous, return_inverse=True)
        histograms = (
            np.bincount(group, minlength=len(scores)) for group in np.split(ranks, [len(normal)])
        )
        return {
            "image_auroc": metrics.auroc(*histograms),
            "pixel_auroc": metrics.auroc(*self._pixel_histograms),
            "caught": metrics.divide_or_nan(self._true_positive_count, len(anomalous)),
            "false_alarms": metrics.divide_or_nan(self._false_positive_count, len(normal)),
        }

    def _compute_headlines(self) -> dict[str, float]:
        titles = "Image AUROC", "Pixel AUROC", "Flawed photos caught", "Good photos flagged"
        return dict(zip(titles, self._compute_rates().values(), strict=True))

    def _compute_task_fields(self) -> dict[str, Any]:
        return {
            "threshold": self.threshold,
            "allowed_false_alarms": self.false_positive_rate,
            **self._compute_rates(),
            "classes": {
                label: {"images": len(flags), "flagged": np.mean(flags)}
                for label, flags in sorted(self._flags_by_class.items())
            },
        }


def build_anomaly_mask(anomalies: Sequence[Annotation], image_size: Size) -> np.ndarray | None:
    """Rasterize the union of the annotated anomalies.

    Args:
        anomalies: The anomaly annotations of one image.
        image_size: (width, height) in pixels.

    Returns:
        A boolean mask of shape (height, width), or None if an anomaly has only an image-level
        label and so has no known location.
    """
    regions = [anomaly.region for anomaly in anomalies]
    image_box = Region.from_image_size(image_size).box
    if any(region.is_box and region.box == image_box for region in regions):
        return None
    mask = np.zeros(image_size[::-1], bool)
    paint_regions(mask, ((region, True) for region in regions))
    return mask
