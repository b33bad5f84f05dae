"""The anomaly detection task."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.features.extractor import FeatureExtractor
from sightword.images import Picture
from sightword.images.geometry import Region, paint_regions
from sightword.runtime.errors import ModelError
from sightword.runtime.parallel import single_threaded_blas
from sightword.tasks.anomaly_detection.calibration import (
    ANOMALOUS_SCORES,
    NORMAL_IMAGE_COUNT,
    NORMAL_SCORES,
    LabeledTable,
    compute_normal_scores,
    fit_calibrated_head,
)
from sightword.tasks.anomaly_detection.classes import (
    is_anomaly_dataset,
    make_ambiguity_error,
    select_anomaly_classes,
    select_normal_classes,
)
from sightword.tasks.anomaly_detection.duplicates import group_duplicates
from sightword.tasks.anomaly_detection.feature_maps import (
    AnomalyFeatureExtractor,
    AreaMask,
    ImageFeatures,
    extract_fallback_features,
    make_area_mask,
)
from sightword.tasks.anomaly_detection.memory_bank import IS_OUTLIER
from sightword.tasks.anomaly_detection.result import Inspection, extract_anomalous_regions
from sightword.tasks.anomaly_detection.scorer import score_image
from sightword.tasks.anomaly_detection.scoring import TOP_K, MemoryBank
from sightword.tasks.anomaly_detection.threshold import (
    DEFAULT_FALSE_POSITIVE_RATE,
    MIN_NORMAL_IMAGES,
    compute_rate_interval,
    estimate_exceedance_rate,
    estimate_recall_threshold,
    estimate_threshold,
    validate_threshold_options,
)
from sightword.tasks.anomaly_detection.training_data import (
    BOX,
    ROTATION_RANK,
    AnomalyPatchSampler,
    CorrectionSampler,
    assign_pseudo_images,
    build_fallback_table,
    is_dedicated_table,
    label_patches,
    select_validation_keys,
)
from sightword.tasks.base import Task
from sightword.training.table import ANNOTATION_ID, IMAGE_KEY
from sightword.training.training_set import FeatureSampler, TrainingSet

# Only in the head of a migrated model: the classes that its release took as normal.
_STORED_NORMAL_CLASSES = "normal_classes"

_DEDICATED_TOP_K = 3  # patches whose mean is the image score
_FALLBACK_TOP_K = 6  # the same, for a model without a dedicated table
_MAX_CORRECTION_IMAGES = 64  # added at once; more are new data, not corrected false positives


class AnomalyDetectionTask(Task):
    """Scores each patch by its distance from the normal training patches, and the part's layout."""

    name, version = "inspection", 3
    head_names = ("reference",)
    _memory_bank: MemoryBank | None = None

    @staticmethod
    def create_sampler(training_set: TrainingSet) -> AnomalyPatchSampler:
        """Return the sampler of the dedicated table."""
        return AnomalyPatchSampler.from_training_set(training_set)

    def create_incremental_sampler(self, training_set: TrainingSet) -> FeatureSampler:
        """Return the sampler of the dedicated table if possible, or else that of corrections."""
        sampler = self.create_sampler(training_set)
        if self._has_dedicated_table:
            return replace(sampler, is_uniform=not self.enlarges_part)
        # Normal images that were added without a dedicated table, as in format 1, are unavailable.
        normal = select_normal_classes(training_set)
        changed_images = set(training_set.images) - set(self.training_set.images)
        unchanged = (a for i in set(training_set.images) - changed_images for a in i.annotations)
        if sampler.is_enabled and not any(a.class_name in normal for a in unchanged):
            return sampler
        anomaly_classes = select_anomaly_classes(training_set, normal)
        return CorrectionSampler(len(changed_images) <= _MAX_CORRECTION_IMAGES, anomaly_classes)

    @cached_property
    def normal_classes(self) -> list[str]:
        """The sorted normal classes. It is empty if the class names are ambiguous."""
        stored = self._heads.get("reference", {}).get(_STORED_NORMAL_CLASSES, np.empty(0))
        return select_normal_classes(self.training_set) or stored.tolist()

    @cached_property
    def is_for_inspection(self) -> bool:
        """Whether the data has a normal class, or consists of whole images of one class."""
        return is_anomaly_dataset(self.training_set)

    @property
    def _has_dedicated_table(self) -> bool:
        return is_dedicated_table(self.table)

    @property
    def enlarges_part(self) -> bool:
        """Whether images are framed around the part, as they were not in formats 2 and 3."""
        return BOX in self.table

    @property
    def is_dedicated(self) -> bool:
        """Whether the model has a normal class and a dedicated table, as `export` needs."""
        return bool(self.is_for_inspection and self.normal_classes and self._has_dedicated_table)

    def fit_head(self, head_name: str) -> Arrays:
        """Fit the head to be saved. A fallback head is seldom used, so it is fitted on demand."""
        is_fitted = self._has_dedicated_table and self.normal_classes
        return fit_calibrated_head(self._label_table()) if is_fitted else {}

    def _label_table(self) -> LabeledTable:
        if not self.normal_classes:
            raise make_ambiguity_error(self.training_set)
        training_set, table = self.training_set, self.table
        if not self._has_dedicated_table:
            table = build_fallback_table(training_set, table)
        anomaly_classes = select_anomaly_classes(training_set, self.normal_classes)
        is_normal, labels = np.empty(0, bool), np.empty(0, str)
        if table:
            is_normal, labels = label_patches(table, training_set, anomaly_classes)
        if not len(normal_rows := np.flatnonzero(is_normal)):
            raise ModelError("the model has no normal pixels to inspect by; teach it good images")
        groups = (keys := table[IMAGE_KEY]).copy()
        groups[normal_rows] = group_duplicates(training_set, table, normal_rows)
        if not self._has_dedicated_table:
            image_ids = keys.copy()
            image_ids[normal_rows] = assign_pseudo_images(table, normal_rows)
            corrections = np.flatnonzero(is_normal & table[IS_OUTLIER])
            return LabeledTable(
                table, is_normal, labels, groups, image_ids, _FALLBACK_TOP_K, corrections
            )
        is_scored = (keys == groups) & np.isin(keys, select_validation_keys(training_set))
        image_ids = np.where(table.get(ROTATION_RANK, -1) >= 0, table[ANNOTATION_ID], keys)
        image_ids = np.where(is_scored | ~is_normal, image_ids, -1)
        return LabeledTable(
            table, is_normal, labels, groups, image_ids, _DEDICATED_TOP_K, normal_rows[:0]
        )

    def get_memory_bank(self) -> MemoryBank:
        """Return the memory bank, fitting it on first use. Thread-safe."""
        head = self.get_head("reference")
        with self._locks["reference"]:
            if self._memory_bank is None:
                head = head if "bank" in head else fit_calibrated_head(self._label_table())
                self._memory_bank = MemoryBank(head)
            return self._memory_bank

    def compute_threshold(
        self,
        false_alarms: float | None = None,
        catch: float | None = None,
        area: AreaMask | None = None,
    ) -> float:
        """Compute the score above which an image is anomalous.

        Args:
            false_alarms: The fraction of new normal images that is to exceed it, in (0, 1).
            catch: Instead, the fraction of new anomalous images that is to exceed it.
            area: The area that is inspected, or None for the whole image.

        Returns:
            The threshold. If neither fraction is given, that of `DEFAULT_FALSE_POSITIVE_RATE`.

        Raises:
            UsageError: If a fraction is out of range, or if both are given.
            ModelError: If the normal class is unknown, or if `catch` has no annotated anomalies.
        """
        validate_threshold_options(false_alarms, catch)
        head = self.get_memory_bank().head
        normal_scores = compute_normal_scores(head, area)
        if catch is None:
            return estimate_threshold(normal_scores, false_alarms or DEFAULT_FALSE_POSITIVE_RATE)
        if not len(head.get(ANOMALOUS_SCORES, ())):
            raise ModelError(
                f"catch {catch:g} needs held-out scores of labelled flaws, and the model has none; "
                "teach it flawed images, or use false_alarms"
            )
        return estimate_recall_threshold(head[ANOMALOUS_SCORES], normal_scores, catch)

    def estimate_false_positive_rate(self, threshold: float) -> float:
        """Return the fraction of new normal images that is expected to exceed `threshold`."""
        return estimate_exceedance_rate(self.get_memory_bank().head[NORMAL_SCORES], threshold)

    def describe(self) -> dict[str, Any]:
        """Return the default threshold and its error rates, or {} unless `is_dedicated`."""
        if not self.is_dedicated:
            return {}
        head, threshold = self.get_memory_bank().head, self.compute_threshold()
        count = int(head.get(NORMAL_IMAGE_COUNT, len(head[NORMAL_SCORES])))
        is_caught = head.get(ANOMALOUS_SCORES, np.empty(0)) > threshold
        interval = compute_rate_interval(DEFAULT_FALSE_POSITIVE_RATE, count)
        return {
            "normal_classes": self.normal_classes,
            "normal_images": count,
            "flawed_images": len(is_caught),
            "threshold": round(threshold, 4),
            "false_alarms": DEFAULT_FALSE_POSITIVE_RATE,
            "false_alarms_interval": [round(rate, 4) for rate in interval],
            "caught": float(is_caught.mean()) if len(is_caught) else None,
            "has_enough_images": count >= MIN_NORMAL_IMAGES,
        }

    def predict(
        self,
        extractor: FeatureExtractor,
        image: Picture,
        false_alarms: float | None = None,
        *,
        roi: Region | None = None,
        catch: float | None = None,
    ) -> Inspection:
        """Detect anomalies in an image.

        Args:
            extractor: The model's extractor.
            image: The input image. Its nodata pixels are not inspected.
            false_alarms: As for `compute_threshold`.
            roi: The area to inspect, for which the threshold is calibrated, or None for all.
            catch: As for `compute_threshold`.

        Returns:
            The scores and the anomalous regions.

        Raises:
            UsageError: As for `compute_threshold`.
            ModelError: As for `compute_threshold`, or if the model has no normal training patches.
        """
        in_roi = None
        if roi is not None:
            paint_regions(in_roi := np.zeros(image.size[::-1], bool), [(roi, True)])
        threshold = self.compute_threshold(false_alarms, catch, make_area_mask(None, in_roi))
        bank, area = self.get_memory_bank(), make_area_mask(image.read_valid_mask(), in_roi)
        with single_threaded_blas():
            features = self._extract_features(extractor, image, area)
            masks = features.is_inspected, features.is_block_inspected
            scores = score_image(bank, features.frame, features.feature_map, *masks)
        score, regions = float(scores.score), []
        if score > threshold:
            similarities = dict(zip(bank.anomaly_classes, scores.similarities, strict=True))
            regions = extract_anomalous_regions(
                scores.grid, similarities, threshold, int(bank.head[TOP_K]), image.size
            )
        return Inspection(score, threshold, score > threshold, regions, image.size, scores.grid)

    @cached_property
    def training_area_range(self) -> tuple[int, int]:
        """The smallest and the largest area of a training image, in pixels."""
        areas = [math.prod(image.size) for image in self.training_set.images]
        return min(areas), max(areas)

    def _extract_features(
        self, extractor: FeatureExtractor, image: Picture, mask: AreaMask | None
    ) -> ImageFeatures:
        if not self._has_dedicated_table:
            return extract_fallback_features(extractor, image, mask)
        # An image of another size is assumed to show the same field of view.
        area = float(np.clip(math.prod(image.size), *self.training_area_range))
        return AnomalyFeatureExtractor(extractor, self.enlarges_part).extract(image, area, mask)
