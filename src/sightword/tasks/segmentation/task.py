"""The segmentation task, its result, and the optional stage that refines its boundaries."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from sightword.classifiers.scoring import Arrays, compute_linear_scores, softmax
from sightword.datasets import BACKGROUND
from sightword.features.extractor import FeatureExtractor
from sightword.features.scale import (
    COARSE_SCALE_FACTOR,
    compute_refinement_size,
    make_scaled_window,
    resolve_scale,
)
from sightword.images import Picture
from sightword.images.geometry import Region, Size
from sightword.runtime.errors import DataError
from sightword.runtime.parallel import single_threaded_blas
from sightword.tasks.base import Stage, Task
from sightword.tasks.segmentation.calibration import fit_calibration_head
from sightword.tasks.segmentation.heads import USES_SCRIBBLES, fit_patch_head, fit_refiner_head
from sightword.tasks.segmentation.training_data import PatchSampler, PixelBlockSampler
from sightword.training.training_set import TrainingSet

if TYPE_CHECKING:
    from sightword.tasks.segmentation.refinement import BoundaryRefiner


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The result of `Model.segment`.

    Attributes:
        labels: (height, width) int16 indices into `classes`, or -1 for no class.
        classes: The class names.
        scores: (rows, columns, classes) logits of the patches.
        scale: The scale at which the image was encoded.
    """

    labels: np.ndarray
    classes: list[str]
    scores: np.ndarray = field(repr=False)
    scale: float
    _probabilities: Callable[[], np.ndarray] = field(repr=False)

    def probabilities(self) -> np.ndarray:
        """Compute the calibrated class probabilities of every pixel.

        Returns:
            float32 of shape (height, width, classes), NaN at nodata pixels. A pixel's label is its
            most probable class.
        """
        return self._probabilities()

    def compute_region_confidence(self, region: Region, class_index: int) -> float:
        """Compute the mean patch probability of one class within a region.

        Args:
            region: A region of the segmented image.
            class_index: An index into `classes`.

        Returns:
            The mean, weighted by the square of each patch's coverage.
        """
        box = (0, 0, self.labels.shape[1], self.labels.shape[0])
        rows, columns, coverage = region.compute_local_coverage(box, self.scores.shape[:2])
        probabilities = softmax(self.scores[rows, columns])[..., class_index]
        return float(np.average(probabilities, weights=coverage**2))

    def areas(self) -> dict[str, int]:
        """Count the pixels of each class.

        Returns:
            The count for every name in `classes`.
        """
        counts = np.zeros(len(self.classes) + 1, np.int64)
        for band in np.array_split(self.labels, 1 + self.labels.size // 2**22):
            counts += np.bincount(band.ravel() + 1, minlength=len(counts))
        return dict(zip(self.classes, counts[1:].tolist(), strict=True))


@dataclass(frozen=True)
class _LazyProbabilities:
    """Defers the probabilities, and the fit of their calibration, until they are requested."""

    task: SegmentationTask
    refiner: BoundaryRefiner
    is_valid: np.ndarray | None

    def __call__(self) -> np.ndarray:
        probabilities = self.refiner.predict_probabilities(self.task.get_head("calibration"))
        if self.is_valid is not None:
            probabilities[~self.is_valid] = np.nan
        return probabilities

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (np.copy, self())  # a task holds locks, which cannot be pickled


class SegmentationTask(Task):
    """Classifies each patch with a linear head, then refines the result to pixels."""

    name, version = "segmentation", 1
    head_names = ("pixels", "calibration")

    @staticmethod
    def create_sampler(training_set: TrainingSet) -> PatchSampler:
        """Return the sampler of labeled patches."""
        return PatchSampler.from_training_set(training_set)

    def fit_head(self, head_name: str) -> Arrays:
        """Fit the linear patch head or its calibration. Raise `DataError` without patches."""
        if head_name == "calibration":
            return fit_calibration_head(self.table, self.get_head("pixels")["classes"].tolist())
        if not self.table:
            raise DataError("the model has no labelled pixels to segment by")
        return fit_patch_head(self.table, _list_class_names(self.training_set))

    def predict(
        self,
        extractor: FeatureExtractor,
        image: Picture,
        threshold: float | None,
        scale: float | None,
        refiner_head: Arrays,
    ) -> Segmentation:
        """Segment an image.

        Args:
            extractor: The extractor, with the image's resize factor.
            image: The input image.
            threshold: Pixels with a lower top probability get the label -1. None keeps all.
            scale: Replaces the automatic scale, unless None.
            refiner_head: The head of `PixelRefiner`, or an empty dict to refine without an MLP.

        Returns:
            The segmentation, at the size of `image`.

        Raises:
            UsageError: If `scale` is out of range.
        """
        head, is_coarse = self.get_head("pixels"), "weights" in refiner_head
        scale_factor = COARSE_SCALE_FACTOR if is_coarse else 1.0
        default_scale = scale_factor * extractor.compute_inference_scale(image)
        encoder_scale = resolve_scale(image, scale, default_scale)
        window = make_scaled_window(extractor.geometry, (0, 0, *image.size), encoder_scale)

        def compute_logits(feature_map: np.ndarray) -> np.ndarray:
            if is_coarse:
                return compute_linear_scores(refiner_head, feature_map)
            return compute_linear_scores(head, extractor.encoder.add_context(feature_map))

        with single_threaded_blas():
            scores = extractor.project_feature_map(image, window, compute_logits)
        unlimited_scale = scale or default_scale
        resize_factor = extractor.resize_factor * unlimited_scale / default_scale
        size = compute_refinement_size(image.size, unlimited_scale / scale_factor, resize_factor)
        refiner = self._create_refiner(image, scores, refiner_head, size)
        calibration = self.get_head("calibration") if threshold else None
        labels = refiner.predict_labels(threshold or 0.0, calibration)
        if (is_valid := image.read_valid_mask()) is not None:
            labels[~is_valid] = -1
        classes = head["classes"].tolist()
        probabilities = _LazyProbabilities(self, refiner, is_valid)
        return Segmentation(labels, classes, scores, encoder_scale, probabilities)

    def _create_refiner(
        self, image: Picture, scores: np.ndarray, refiner_head: Arrays, size: Size
    ) -> BoundaryRefiner:
        """Select the refiner. At `size`, the image has the resolution of the training images."""
        # These modules load Numba, which is slow to import.
        from sightword.tasks.segmentation.refinement import ResizedRefiner, color, mlp, watershed

        head, patch_size = self.get_head("pixels"), self.training_set.extractor.geometry.patch_size
        if not (refiner_head or head.get(USES_SCRIBBLES)):
            return color.ColorRefiner(image.pixels(), scores, patch_size)
        box = (0, 0, *image.size)
        pixels = image.read(box, size)
        refiner: BoundaryRefiner
        if refiner_head:
            color_refiner = color.ColorRefiner(pixels, scores, patch_size)
            refiner = mlp.MlpRefiner(color_refiner, image.read_channels(box, size), refiner_head)
        else:
            radius = watershed.SNAP_RADIUS * len(pixels) / (len(scores) * patch_size)
            scores, background = (
                watershed.sharpen_scores(scores),
                find_background_index(head["classes"]),
            )
            refiner = watershed.WatershedRefiner(pixels, scores, patch_size, radius, background)
        return refiner if size == image.size else ResizedRefiner(refiner, image.size)


class PixelRefiner(Stage):
    """Fits the optional per-pixel MLP of `SegmentationTask`. Its head may be empty."""

    name, version = "refining", 1
    head_names = ("network",)

    @staticmethod
    def create_sampler(training_set: TrainingSet) -> PixelBlockSampler:
        """Return the sampler of labeled pixels."""
        return PixelBlockSampler.from_training_set(training_set, PixelRefiner.name)

    def fit_head(self, head_name: str) -> Arrays:
        """Fit the MLP, if there is training data and the MLP passes cross-validation."""
        return self.table and fit_refiner_head(self.table, _list_class_names(self.training_set))


def _list_class_names(training_set: TrainingSet) -> list[str]:
    annotated = {annotation.class_name for annotation in training_set.annotations_by_id.values()}
    patches = training_set.tables[SegmentationTask.name]
    return training_set.palette.sort_classes(annotated | set(patches["label"].tolist()))


def find_background_index(classes: np.ndarray) -> int | None:
    """Find the class that `WatershedRefiner` treats as background.

    Args:
        classes: The class names of the patch head.

    Returns:
        The index of `background`; else 0 for two classes, where either would serve; else None.
    """
    names = classes.tolist()
    return names.index(BACKGROUND) if BACKGROUND in names else 0 if len(names) == 2 else None
