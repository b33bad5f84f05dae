"""Cross-validated fitting of the detector.

Both heads are fitted once for each fold, without that fold's images. The members form an ensemble,
and their predictions on the held-out images calibrate the postprocessing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.features.scale import compute_detector_scale, get_detector_stride
from sightword.images.geometry import compute_box_areas
from sightword.runtime.parallel import ordered_map, single_threaded_blas
from sightword.runtime.progress import track_progress
from sightword.tasks.detection.dense_head import run_ensemble
from sightword.tasks.detection.dense_head_training import (
    DenseTrainingSample,
    build_training_sample,
    fit_network,
    fit_pca,
)
from sightword.tasks.detection.folds import assign_folds
from sightword.tasks.detection.heads import (
    DenseHead,
    DetectorHead,
    FeatureReducer,
    LinearMap,
    SlidingWindowHead,
)
from sightword.tasks.detection.postprocessing import (
    DensePredictions,
    ScoredBoxes,
)
from sightword.tasks.detection.postprocessing_training import (
    ValidationOutput,
    fit_postprocess_config,
)
from sightword.tasks.detection.sliding_window import reduce_features, scan_cells
from sightword.tasks.detection.sliding_window_training import (
    average_heads,
    fit_anchors,
    fit_feature_reducer,
    fit_sliding_window,
    share_pca,
)
from sightword.tasks.detection.training_data import (
    ANNOTATION_IDS,
    BACKGROUND_ID,
    MASK_FRACTION,
    OBJECTNESS_SAMPLES,
    SAM_IOU,
    AnnotatedFeatureMap,
    build_clutter_table,
    fit_objectness,
    read_feature_maps,
)
from sightword.training.annotations import ClassView, compute_stable_hash, get_validation_units
from sightword.training.table import FeatureTable, subsample_evenly
from sightword.training.training_set import TrainingSet

_MIN_ENSEMBLE_SIZE = 2  # there is one member for each fold, and at least this many
_WINDOW_SAMPLE_BUDGET = 2  # all members together sample as many windows as this many single heads
_MAX_VALIDATION_MAPS = 30  # per fold, which bounds the time of the sliding window
_MIN_BACKGROUND_FRACTION = 0.1  # of all patches: with less, synthetic clutter adds negatives
_WINDOW_FUSION_WEIGHT = 0.2  # of the sliding window, for classes that both heads know


class _Fold(NamedTuple):
    fold_id: int
    train_maps: list[AnnotatedFeatureMap]
    validation_maps: list[AnnotatedFeatureMap]


class _Member(NamedTuple):
    """The heads that are fitted on one fold, and their outputs on its validation maps."""

    network: Arrays
    window_head: SlidingWindowHead | None
    outputs: list[ValidationOutput]


def fit_detector(training_set: TrainingSet, table: FeatureTable) -> DetectorHead | None:
    """Fit both heads on the detector's `table`. Return None if no object in it has a box."""
    feature_maps = read_feature_maps(table, training_set.annotations_by_id)
    class_views = sorted({pair for item in feature_maps for pair in item.boxed_class_views})
    if not class_views:
        return None
    dense_maps = [item for item in feature_maps if item.quantized_objectness.size]
    if not any(item.has_box.any() for item in dense_maps):
        dense_maps = []
    other_maps = [item for item in feature_maps if item not in dense_maps]
    uses_pyramid = any(item.has_box.any() for item in other_maps)
    instance_ids = np.concatenate([item.instance_ids.ravel() for item in feature_maps])
    if np.mean(instance_ids == BACKGROUND_ID) < _MIN_BACKGROUND_FRACTION:
        other_maps += read_feature_maps(build_clutter_table(training_set.extractor.encoder), {})
    trainer = _DetectorTrainer(training_set, dense_maps, other_maps, class_views, uses_pyramid)
    with single_threaded_blas():
        heads = trainer.fit_both_heads(table) if dense_maps else (trainer.fit_window_head(), None)
    return DetectorHead(np.array(trainer.class_names), uses_pyramid, *heads)


@dataclass
class _DetectorTrainer:
    training_set: TrainingSet
    dense_maps: list[AnnotatedFeatureMap]  # real scenes with objectness, which train both heads
    other_maps: list[AnnotatedFeatureMap]  # these train only the sliding window and the reducers
    class_views: list[ClassView]
    uses_pyramid: bool

    def __post_init__(self) -> None:
        self.class_names = sorted({name for name, _ in self.class_views})
        self._geometry = self.training_set.extractor.geometry
        self._stride, self._seed = (
            get_detector_stride(self._geometry),
            self.training_set.method.seed,
        )
        self._areas = {item.key: item.size[0] * item.size[1] for item in self.training_set.images}
        self._complete_keys = {
            record.key
            for record in self.training_set.images
            if record.is_fully_annotated or all(a.is_semantic_mask for a in record.annotations)
        }
        # If any image is fully annotated, do not pseudo-label background in partially annotated
        # images: unannotated objects from a new domain would become negative samples.
        self._has_true_background = any(
            item.is_fully_annotated and item.has_box.any() for item in self.dense_maps
        )

    def fit_window_head(self) -> SlidingWindowHead:
        """Fit a sliding-window head on `other_maps`, for a detector without a dense head."""
        rng = np.random.default_rng(self._seed)
        reducer = fit_feature_reducer(self.other_maps, self.class_names, rng)
        return self._fit_templates(self.other_maps, reducer, rng, 1.0)

    def fit_both_heads(self, table: FeatureTable) -> tuple[SlidingWindowHead | None, DenseHead]:
        """Fit both heads once for each fold, and calibrate on the held-out predictions."""
        boxes = (item.boxes[item.has_box] for item in self.dense_maps)
        sizes = np.concatenate([compute_box_areas(batch) ** 0.5 for batch in boxes])
        min_window_size = self._geometry.window_size_range[0]
        uses_windows = self.uses_pyramid or np.quantile(sizes, 0.75) >= min_window_size
        pca, folds = fit_pca(self.dense_maps), self._make_folds()
        rngs = [np.random.default_rng([self._seed, index]) for index in range(len(folds))]

        def fit_reducer(index: int) -> FeatureReducer:
            feature_maps = folds[index].train_maps + self.other_maps
            return fit_feature_reducer(feature_maps, self.class_names, rngs[index])

        def fit_member(index: int) -> _Member:
            fraction = min(_WINDOW_SAMPLE_BUDGET / len(folds), 1) if uses_windows else 0
            return self._fit_member(folds[index], pca, reducers[index], fraction, rngs[index])

        reducers = share_pca(list(ordered_map(fit_reducer, range(len(folds)))))
        members = ordered_map(fit_member, range(len(folds)))
        members = track_progress(members, "Learning to find objects", len(folds))
        networks, window_heads, outputs = zip(*members, strict=True)

        dense_classes = {name for item in self.dense_maps for name, _ in item.boxed_class_views}
        window_weight = _WINDOW_FUSION_WEIGHT if uses_windows else 0.0
        object_counts = (table["scale"] > 0) * np.array(list(map(len, table[ANNOTATION_IDS])))
        sam_ious = table[SAM_IOU][table[SAM_IOU] > 0]
        config = fit_postprocess_config(
            [output for batch in outputs for output in batch],
            np.where(np.isin(self.class_names, list(dense_classes)), window_weight, 1.0),
            has_masks=bool(np.average(table[MASK_FRACTION], weights=object_counts) > 0.5),
            sam_iou=float(sam_ious.mean()) if len(sam_ious) else 0.0,
            max_object_size=sizes.max() / self._stride,
        )
        objectness_mlp = fit_objectness(list(table[OBJECTNESS_SAMPLES]), self._seed)
        classifiers = [reducer.classifier for reducer in reducers]
        dense = DenseHead(objectness_mlp, pca, classifiers, networks, config)
        return average_heads(window_heads) if uses_windows else None, dense

    def _make_folds(self) -> list[_Fold]:
        """Return one fold per ensemble member. If nothing can be held out, they train on all."""
        image_keys = {item.image_key for item in self.dense_maps}
        records = [record for record in self.training_set.images if record.key in image_keys]
        units = get_validation_units(records)
        group_by_key = {r.key: compute_stable_hash(units[r.digest], r.is_crop) for r in records}
        groups = np.array([group_by_key[item.image_key] for item in self.dense_maps])
        maps, fold_ids = assign_folds(self.dense_maps, groups, self._stride)
        return [
            _Fold(
                index,
                list(compress(maps, fold_ids != index)),
                list(compress(maps, fold_ids == index)),
            )
            for index in range(max(fold_ids.max() + 1, _MIN_ENSEMBLE_SIZE))
        ]

    def _fit_templates(
        self,
        feature_maps: Sequence[AnnotatedFeatureMap],
        reducer: FeatureReducer,
        rng: np.random.Generator,
        sample_fraction: float,
    ) -> SlidingWindowHead:
        anchors = fit_anchors(self.dense_maps + self.other_maps, self.class_views)
        return fit_sliding_window(
            self._geometry,
            feature_maps,
            self.class_views,
            reducer,
            anchors,
            self.uses_pyramid,
            rng,
            sample_fraction,
        )

    def _fit_member(
        self,
        fold: _Fold,
        pca: LinearMap,
        reducer: FeatureReducer,
        window_fraction: float,
        rng: np.random.Generator,
    ) -> _Member:
        """Fit a network and, unless `window_fraction` is 0, a sliding window. Validate both."""
        network = fit_network([self._build_sample(m, pca, reducer) for m in fold.train_maps], rng)
        window_head = None
        if window_fraction:
            window_head = self._fit_templates(
                fold.train_maps + self.other_maps, reducer, rng, window_fraction
            )
        outputs = []
        for item in subsample_evenly(fold.validation_maps, _MAX_VALIDATION_MAPS):
            sample, windows = self._build_sample(item, pca, reducer), ScoredBoxes()
            inputs = np.dstack([sample.pca_components, sample.logits])
            raw_outputs = run_ensemble([network], inputs, len(pca.bias), sample.objectness)
            predictions = DensePredictions.from_outputs(raw_outputs)
            if window_head:
                maps = reduce_features(reducer, item.dequantize())
                windows = scan_cells(window_head, maps, self._geometry)
            outputs.append(
                ValidationOutput(
                    sample,
                    predictions,
                    windows,
                    fold.fold_id,
                    item.image_key in self._complete_keys,
                )
            )
        return _Member(network, window_head, outputs)

    def _build_sample(
        self, item: AnnotatedFeatureMap, pca: LinearMap, reducer: FeatureReducer
    ) -> DenseTrainingSample:
        # A map from an earlier `teach` may have another scale than the annotations now require.
        min_scale = self.training_set.extractor.scale_config.min_scale
        scale = compute_detector_scale(self._geometry, self._areas[item.image_key], min_scale)
        return build_training_sample(
            item,
            pca,
            reducer.classifier,
            self.class_names,
            self._stride,
            relative_scale=item.scale / scale,
            pseudo_label_background=item.is_fully_annotated or not self._has_true_background,
        )
