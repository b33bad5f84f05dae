"""The detection task, and its forward path from an image to detections.

`Model.detect` runs these stages in order, and passes in what other tasks contribute:

1. `compute_scale`.
2. `search_pyramid`, with the open-set classifier, if the detector learned from crops.
3. `predict`: the dense head and the sliding window, their fusion, and the exemplar head.
4. `merge_segmentation`, with a semantic segmentation, if masks or classes are missing.
5. `assign_views`, with the open-set classifier, for classes that have views.

The sibling modules load Numba or SciPy, so they are imported where they are first needed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.datasets import BACKGROUND
from sightword.features.extractor import FeatureExtractor
from sightword.features.scale import (
    compute_detector_scale,
    get_detector_stride,
    make_detector_window,
    resolve_scale,
)
from sightword.images import Picture
from sightword.images.geometry import Region
from sightword.runtime.parallel import ordered_map, run_concurrently
from sightword.sam.pseudo_masks import can_use_sam
from sightword.tasks.base import Task
from sightword.tasks.classification.open_set import OpenSetClassifier
from sightword.tasks.detection import CELL_PIXELS, EXEMPLAR_THRESHOLD, Detection
from sightword.tasks.detection.exemplar_table import (
    list_table_classes,
    read_exemplar_maps,
    select_exemplar_classes,
)
from sightword.tasks.detection.heads import DenseHead, DetectorHead, LinearMap
from sightword.tasks.segmentation.task import Segmentation
from sightword.training.annotations import collect_class_views
from sightword.training.exemplars.head import ExemplarHead
from sightword.training.exemplars.maps import ExemplarEncoder, compute_class_sizes
from sightword.training.training_set import FeatureSampler, TrainingSet

if TYPE_CHECKING:
    from sightword.tasks.detection.postprocessing import DensePredictions, ScoredBoxes

_UNCALIBRATED_THRESHOLD = 0.3  # if there is no annotated scene to validate on, as with crops
_TILE_CELLS = 96  # side of the tiles that are processed at once, so that memory stays bounded
_TILE_MARGIN_CELLS = 24  # context around each tile
_CELLS_PER_CANDIDATE = 4  # limits the number of candidates in a tile


class DetectorOutput(NamedTuple):
    """The result of `DetectionTask.predict`."""

    detections: list[Detection]
    scale: float
    needs_masks: bool = False  # the masks are placeholder ellipses


class DetectionTask(Task):
    """Fits the detector on first use, and provides the stages of `Model.detect`."""

    name, version = "detection", 1
    head_names = ("objects", "exemplars")
    fits_on_all_cores = True

    @staticmethod
    def create_sampler(training_set: TrainingSet) -> FeatureSampler:
        """Plan which images of `training_set` contribute feature maps."""
        from sightword.tasks.detection.training_data import FeatureMapSampler

        return FeatureMapSampler.from_training_set(training_set)

    def fit_head(self, head_name: str) -> Arrays:
        """Fit one head. The result is empty if it has no class with an object's extent."""
        from sightword.tasks.detection.calibration import fit_detector
        from sightword.training.exemplars.fitting import fit_exemplar_head

        training_set, names = self.training_set, self._exemplar_classes
        if head_name == "exemplars":
            exemplar_head = fit_exemplar_head(read_exemplar_maps(training_set), names)
            return exemplar_head.to_arrays() if exemplar_head else {}
        if names:
            # The other heads ignore the areas of annotations that they do not receive.
            images = [
                replace(r, annotations=tuple(a for a in r.annotations if a.class_name not in names))
                for r in training_set.images
            ]
            if all(name == BACKGROUND for name, _ in collect_class_views(images)):
                return {}
            training_set = replace(training_set, images=images)
        head = fit_detector(training_set, self.table)
        return head.to_arrays() if head else {}

    @cached_property
    def _exemplar_classes(self) -> set[str]:
        names = list_table_classes(self.training_set)
        return names and names & select_exemplar_classes(self.training_set.images)

    @cached_property
    def _exemplar_head(self) -> ExemplarHead | None:
        arrays = self.get_head("exemplars") if self._exemplar_classes else {}
        return ExemplarHead.from_arrays(arrays) if arrays else None

    @cached_property
    def _head(self) -> DetectorHead | None:
        arrays = self.get_head("objects")
        return DetectorHead.from_arrays(arrays) if arrays else None

    @property
    def threshold(self) -> float:
        """The default minimum confidence."""
        dense = self._head and self._head.dense
        if dense:
            return float(dense.postprocess_config.threshold)
        return EXEMPLAR_THRESHOLD if self._exemplar_head else _UNCALIBRATED_THRESHOLD

    @property
    def expected_count_error(self) -> float | None:
        """The cross-validated miscount over the true count, or None without complete images.

        If both the dense head and the exemplar head have classes, it is the larger of theirs.
        """
        errors = [self._exemplar_head.count_error] if self._exemplar_head else []
        if self._head and self._head.dense:
            errors.append(self._head.dense.postprocess_config.count_error)
        return float(max(errors)) if errors and not any(map(math.isnan, errors)) else None

    @property
    def supports_single_class(self) -> bool:
        """Whether detection works without the classifier and the segmentation, which need two."""
        images = self.training_set.images
        return not any(record.is_crop for record in images) and bool(compute_class_sizes(images))

    @property
    def uses_pyramid(self) -> bool:
        """Whether `predict` needs the result of `search_pyramid`."""
        return bool(self._head and self._head.uses_pyramid)

    @cached_property
    def classes_without_boxes(self) -> set[str]:
        """The classes that the heads do not know, because no annotation gives their extent."""
        class_names = {name for name, _ in collect_class_views(self.training_set.images)}
        class_names -= (
            {t.name for t in self._exemplar_head.templates} if self._exemplar_head else set()
        )
        return class_names - {BACKGROUND, *(self._head.class_names.tolist() if self._head else ())}

    @cached_property
    def classes_with_views(self) -> set[str]:
        """The classes that have at least one named view."""
        return {name for name, view in collect_class_views(self.training_set.images) if view}

    def compute_scale(
        self, extractor: FeatureExtractor, image: Picture, requested_scale: float | None
    ) -> float:
        """Choose the resize factor at which an image is encoded.

        Args:
            extractor: Provides the estimated `resize_factor` of `image`.
            image: The image.
            requested_scale: The caller's scale, or None to match the training images.

        Returns:
            The scale for `predict`.

        Raises:
            UsageError: If `requested_scale` is out of range.
        """
        default_scale = self._compute_training_scale(extractor, image) * extractor.resize_factor
        return resolve_scale(image, requested_scale, default_scale)

    def _compute_training_scale(self, extractor: FeatureExtractor, image: Picture) -> float:
        config = extractor.scale_config
        if self._head and self._head.dense:
            area = config.clamp_area(image.size[0] * image.size[1] * extractor.resize_factor**2)
            return compute_detector_scale(extractor.geometry, area, config.min_scale)
        return self._exemplar_head.scale if self._exemplar_head else 1.0

    def search_pyramid(
        self,
        extractor: FeatureExtractor,
        image: Picture,
        threshold: float,
        requested_scale: float | None,
        classifier: OpenSetClassifier,
    ) -> ScoredBoxes:
        """Scan an image pyramid with the sliding window, and rescore the best windows.

        Args:
            extractor: Encodes the image.
            image: The image.
            threshold: Minimum confidence. It is ignored if the windows are fused afterward.
            requested_scale: The caller's scale, or None for the extractor's `resize_factor`.
            classifier: Rescores each window.

        Returns:
            Boxes in pixels, by descending score.
        """
        from sightword.tasks.detection.sliding_window import rescore_windows, scan_pyramid

        assert self._head and self._head.sliding_window
        head = self._head.sliding_window
        windows = scan_pyramid(head, extractor, image, requested_scale or extractor.resize_factor)
        min_score = 0.0 if self._head.dense else threshold
        return rescore_windows(windows, head.class_names, extractor, image, classifier, min_score)

    def predict(
        self,
        extractor: FeatureExtractor,
        image: Picture,
        threshold: float,
        scale: float,
        windows: ScoredBoxes | None,
    ) -> DetectorOutput:
        """Detect objects with the detector's own heads.

        Args:
            extractor: Encodes the image.
            image: The image.
            threshold: Minimum confidence, in [0, 1].
            scale: The result of `compute_scale`.
            windows: The result of `search_pyramid` if `uses_pyramid`, and otherwise None.

        Returns:
            Detections by descending confidence, and whether they still need masks.
        """
        output = self._predict_with_main_heads(extractor, image, threshold, scale, windows)
        if not (head := self._exemplar_head):
            return output
        from sightword.tasks.detection.exemplar_search import detect_with_exemplars

        exemplar_scale = scale * head.scale / self._compute_training_scale(extractor, image)
        detections = output.detections + detect_with_exemplars(
            head, ExemplarEncoder(extractor), image, threshold, exemplar_scale, self.threshold
        )
        return output._replace(detections=sorted(detections, key=lambda item: -item.confidence))

    def _predict_with_main_heads(
        self,
        extractor: FeatureExtractor,
        image: Picture,
        threshold: float,
        scale: float,
        windows: ScoredBoxes | None,
    ) -> DetectorOutput:
        if not (head := self._head):
            return DetectorOutput([], scale)
        from sightword.tasks.detection.instance_masks import make_ellipse, refine_with_sam

        if head.dense:
            search = _TiledSearch(head, head.dense, extractor, image, windows)
            detections = search.detect_objects(scale, threshold)
            if head.dense.postprocess_config.uses_sam:
                detections = refine_with_sam(image, detections, keep_boxes=False) or detections
            return DetectorOutput(detections, scale)
        assert windows is not None
        detections = [
            _make_detection(head, make_ellipse(Region.from_box(box).box), class_id, score)
            for box, class_id, score in zip(*windows, strict=True)
        ]
        # Crops have no masks to learn from, so the masks come from SAM or from the segmentation.
        if extractor.scale_config.all_whole_images and can_use_sam(self.training_set):
            refined = refine_with_sam(image, detections, keep_boxes=True)
            if refined is not None:
                return DetectorOutput(refined, scale)
        return DetectorOutput(detections, scale, needs_masks=bool(detections))

    def merge_segmentation(
        self, output: DetectorOutput, segmentation: Segmentation, threshold: float
    ) -> DetectorOutput:
        """Take missing masks, and the objects of `classes_without_boxes`, from a segmentation.

        Args:
            output: The result of `predict`.
            segmentation: The semantic segmentation of the same image.
            threshold: Minimum confidence of the added objects.

        Returns:
            The completed output, in no particular order.
        """
        from sightword.tasks.detection.instance_masks import (
            assign_segmentation_masks,
            iter_segmented_objects,
        )

        detections = output.detections
        if output.needs_masks:
            detections = assign_segmentation_masks(detections, segmentation)
        if self.classes_without_boxes:
            objects = iter_segmented_objects(segmentation, self.classes_without_boxes)
            detections = detections + [item for item in objects if item.confidence >= threshold]
        has_head = self._head or self._exemplar_head
        return DetectorOutput(detections, output.scale if has_head else segmentation.scale)

    def assign_views(
        self,
        extractor: FeatureExtractor,
        image: Picture,
        detections: Sequence[Detection],
        classifier: OpenSetClassifier,
    ) -> list[Detection]:
        """Set the view of each detection whose class has views.

        Args:
            extractor: Encodes the image.
            image: The image.
            detections: Detections without views.
            classifier: Ranks the views for each box.

        Returns:
            The detections, in the same order.
        """

        def assign_view(detection: Detection) -> Detection:
            descriptor = extractor.compute_descriptors(image, [Region(detection.box)])[0]
            ranking = classifier.predict(descriptor).ranking
            view = next(entry.view for entry in ranking if entry.label == detection.label)
            return replace(detection, view=view)

        return [assign_view(d) if d.label in self.classes_with_views else d for d in detections]


def _make_detection(head: DetectorHead, mask: Region, class_id: int, score: float) -> Detection:
    return Detection(mask.box, str(head.class_names[class_id]), None, float(score), mask.mask())


@dataclass
class _TiledSearch:
    """Runs both heads on one encoding of an image, tile by tile, and fuses their boxes."""

    head: DetectorHead
    dense: DenseHead
    extractor: FeatureExtractor
    image: Picture
    pyramid_windows: ScoredBoxes | None  # in pixels; they replace the scan of this encoding

    def detect_objects(self, scale: float, threshold: float) -> list[Detection]:
        """Return the detections of at least `threshold`, by descending confidence."""
        from sightword.tasks.detection.sliding_window import reduce_features

        projection = LinearMap.from_stack([self.dense.pca, *self.dense.classifiers])
        window_head = self.head.sliding_window if self.pyramid_windows is None else None

        def project(features: np.ndarray) -> np.ndarray:
            values = features.reshape(-1, features.shape[2]) @ projection.weights + projection.bias
            values = values.reshape(*features.shape[:2], -1)
            if window_head:
                return np.dstack([values, reduce_features(window_head.reducer, features)])
            return values

        window = make_detector_window(self.extractor.geometry, (0, 0, *self.image.size), scale)
        values = self.extractor.project_feature_map(self.image, window, project)
        self._dense_inputs, self._window_maps = np.split(values, [len(projection.bias)], axis=2)
        self._stride = get_detector_stride(self.extractor.geometry)
        self._grid_size = np.array(values.shape[1::-1]) // self._stride  # (x, y) in cells
        self._cell_size = np.divide(self.image.size, self._grid_size)  # (x, y) in image pixels
        tile_counts = np.maximum(np.round(self._grid_size / _TILE_CELLS), 1).astype(int)
        edges = [
            np.linspace(0, length, count + 1).astype(int)
            for length, count in zip(self._grid_size, tile_counts, strict=True)
        ]
        tiles = [np.array([x, y]).T for x, y in product(*map(pairwise, edges))]
        results = ordered_map(lambda tile: self._detect_in_tile(tile, threshold), tiles)
        detections = [detection for result in results for detection in result]
        return sorted(detections, key=lambda detection: -detection.confidence)

    def _detect_in_tile(self, tile: np.ndarray, threshold: float) -> list[Detection]:
        """Detect the objects whose centers lie in `tile`, [(x0, y0), (x1, y1)] in cells."""
        from sightword.tasks.detection import dense_head, postprocessing
        from sightword.tasks.detection.instance_masks import MaskAssembler, build_image_region

        start = np.maximum(tile[0] - _TILE_MARGIN_CELLS, 0)
        stop = np.minimum(tile[1] + _TILE_MARGIN_CELLS, self._grid_size)
        (left, top), (right, bottom) = start * self._stride, stop * self._stride
        patches = np.s_[top:bottom, left:right]
        dense, config = self.dense, self.dense.postprocess_config

        def run_dense_head() -> tuple[np.ndarray, DensePredictions, ScoredBoxes]:
            box = Region.from_box(np.array([start, stop]) * self._cell_size).box
            width, height = ((stop - start) * CELL_PIXELS).tolist()
            pixels = self.image.read_channels(box, (width, height))
            objectness = dense_head.predict_objectness(dense.objectness_mlp, pixels)
            outputs = dense_head.run_ensemble(
                dense.networks,
                dense_head.pool_patches(self._dense_inputs[patches], self._stride),
                len(dense.pca.bias),
                dense_head.downsample_objectness(objectness),
            )
            predictions = postprocessing.DensePredictions.from_outputs(outputs)
            return objectness, predictions, postprocessing.vote_boxes(predictions)

        dense_results, windows = run_concurrently(
            run_dense_head, lambda: self._find_windows(patches, start, stop)
        )
        objectness, predictions, dense_boxes = dense_results
        fused, confidences = postprocessing.score_candidates(dense_boxes, windows, config)
        assembler = MaskAssembler(predictions, np.ascontiguousarray(objectness[..., 0]), fused)
        centers = (fused.boxes[:, :2] + fused.boxes[:, 2:]) / 2 + start
        indices = np.flatnonzero(((tile[0] <= centers) & (centers < tile[1])).all(axis=1))
        indices = indices[: max(np.prod(tile[1] - tile[0]) // _CELLS_PER_CANDIDATE, 1)]
        detections = []
        for index in indices[confidences[indices] >= threshold]:
            region = build_image_region(
                fused.boxes[index],
                assembler.build_mask(index),
                float(config.mask_box_weight),
                self._cell_size,
                start * self._cell_size,
                self.image.size,
            )
            class_id = fused.class_ids[index]
            detections.append(_make_detection(self.head, region, class_id, confidences[index]))
        return detections

    def _find_windows(
        self, patches: tuple[slice, slice], start: np.ndarray, stop: np.ndarray
    ) -> ScoredBoxes:
        """Return the sliding window's boxes in a padded tile, in cells relative to `start`."""
        from sightword.tasks.detection.sliding_window import scan_cells

        if (windows := self.pyramid_windows) is None:
            maps = self._window_maps[patches]
            return scan_cells(self.head.sliding_window, maps, self.extractor.geometry)
        boxes = windows.boxes / np.tile(self._cell_size, 2) - np.tile(start, 2)
        overlaps_tile = (boxes[:, 2:] > 0).all(axis=1) & (boxes[:, :2] < stop - start).all(axis=1)
        return windows._replace(boxes=boxes.clip(0, np.tile(stop - start, 2))).take(overlaps_tile)
