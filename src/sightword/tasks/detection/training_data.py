"""The detector's feature table: quantized feature maps with instance targets.

Each row is one window of a real scene, or one copy-paste scene. Rows of real scenes also hold
objectness maps, and the pixel samples from which the objectness classifier is fitted.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from sightword.classifiers.mlp import fit_mlp
from sightword.classifiers.scoring import Arrays, sigmoid
from sightword.datasets import BACKGROUND, Instance
from sightword.features.extractor import FeatureExtractor
from sightword.features.pixel_filters import (
    FILTER_COUNT,
    augment_photometry,
    compute_pixel_features,
)
from sightword.features.quantization import dequantize, quantize
from sightword.features.scale import (
    compute_detector_scale,
    get_detector_patch_size,
    make_detector_window,
)
from sightword.images import Picture
from sightword.images.geometry import (
    Box,
    Region,
    compute_box_area,
    compute_region_iou,
    get_box_size,
    intersect_boxes,
)
from sightword.images.intensity import split_channel_groups
from sightword.methods.interface import Encoder
from sightword.runtime.parallel import ordered_map, single_threaded_blas
from sightword.runtime.progress import logger, track_progress
from sightword.sam.pseudo_masks import PseudoMaskGenerator, can_use_sam
from sightword.tasks.detection import CELL_PIXELS, OBJECTNESS_CHANNELS, OBJECTNESS_PER_CELL
from sightword.tasks.detection.copy_paste import (
    SceneComposer,
    SyntheticScene,
    TrainingCrop,
    compose_scene,
)
from sightword.training.annotations import (
    AnnotatedImage,
    ClassView,
    ImageAnnotations,
    StoredAnnotation,
    compute_stable_hash,
    sample_images,
)
from sightword.training.scene_windows import (
    MAX_WINDOWS,
    WINDOW_CELLS,
    group_by_rarest_class,
    select_images,
    select_scene_windows,
    select_scenes,
)
from sightword.training.table import (
    ANNOTATION_ID,
    IMAGE_KEY,
    QUANTIZATION_SCALES,
    QUANTIZED_FEATURES,
    FeatureTable,
    concatenate_tables,
    count_rows,
    make_ragged_column,
    sample_balanced,
    take_rows,
)
from sightword.training.training_set import TrainingSet

IGNORE_ID, BACKGROUND_ID = -1, -2  # instance IDs: not annotated; known to be no object

# Column keys in the model file. `AnnotatedFeatureMap` describes the columns.
ANNOTATION_IDS = "places"
OBJECTNESS_SAMPLES = "cue_samples"
MASK_FRACTION = "outlined"  # of the image's objects, those annotated with a mask or polygon
SAM_IOU = "sam_overlap"
_INSTANCE_IDS, _FINE_INSTANCE_IDS, _OBJECTNESS = "owners", "fine_owners", "cues"

_MAX_TABLE_BYTES = 24 * 2**20  # of quantized features
_MAX_CROPS, _MAX_SCENE_CELLS = 1000, 80_000  # that are encoded, over all classes
_MIN_VISIBLE_FRACTION = 0.8  # of an object's box: with less in the window, it has no box
_MIN_OBJECT_CELLS = 0.75  # smaller objects cause a warning
_CLUTTER_SCENE_COUNT = 3
# Squared radii, where 1 is the ellipse inscribed in a pasted crop: the object ends at the first,
# and the background starts at the second.
_CROP_CORE_RADIUS_SQUARED, _CROP_RIM_RADIUS_SQUARED = 0.2, 0.6

_OBJECTNESS_SAMPLE_COUNT, _OBJECTNESS_AUGMENTATION_COUNT = 48_000, 16  # over all scenes
_OBJECTNESS_DEPTHS_PIXELS = (2, 8)  # boundary distances at which channels 1 and 2 reach 1
_OBJECTNESS_STEP_COUNT = 600
_OBJECTNESS_QUANTIZATION_SCALE = 1 / 127  # stored as int8
_FAR_BACKGROUND_WEIGHT = 0.2  # background far from all objects is easy, so it is sampled less
_SPARSE_LABEL_FRACTION = 0.25  # a window with fewer labeled pixels contributes fewer samples

_SAM_TRIAL_IMAGES, _SAM_TRIAL_BOXES = 6, 6  # on which SAM's accuracy is measured; boxes per image
_SAM_TRIAL_SIZE_PIXELS = 512
_SAM_TRIAL_JITTER = 0.08  # of a box's size: the typical error of a detected side
_MAX_SAM_OBJECTS = 12  # median per image: with more, running SAM on each would be too slow


@dataclass(frozen=True, eq=False)
class AnnotatedFeatureMap:
    """One table row, with its objects resolved against the current annotations."""

    image_key: int
    quantized_features: np.ndarray  # (rows, columns, feature dim) int8
    quantization_scales: np.ndarray  # (rows, columns)
    instance_ids: np.ndarray  # (rows, columns) int16: an object index, IGNORE_ID or BACKGROUND_ID
    boxes: np.ndarray  # (objects, 4) in patches; NaN if the extent is unknown, as for a crowd
    object_sizes: np.ndarray  # (objects,): sqrt(box area), in pixels of the original image
    labels: np.ndarray  # (objects,) str
    views: np.ndarray  # (objects,) str; empty for no view
    # These two have OBJECTNESS_PER_CELL values per cell side, and are empty for synthetic scenes.
    fine_instance_ids: np.ndarray
    quantized_objectness: np.ndarray
    scale: float  # at which the image was encoded; 0 for synthetic scenes

    def dequantize(self, index: Any = ...) -> np.ndarray:
        """Return the float32 features of all patches, or of those that `index` selects."""
        return dequantize(self.quantized_features[index], self.quantization_scales[index])

    def dequantize_objectness(self) -> np.ndarray:
        """Return the float32 objectness map."""
        return self.quantized_objectness * np.float32(_OBJECTNESS_QUANTIZATION_SCALE)

    @property
    def has_box(self) -> np.ndarray:
        """Whether each object has a known extent."""
        return ~np.isnan(self.boxes[:, 0])

    @property
    def boxed_class_views(self) -> list[ClassView]:
        """The class and view of each object that has a box."""
        labels, views = self.labels[self.has_box].tolist(), self.views[self.has_box].tolist()
        return list(zip(labels, views, strict=True))

    @property
    def is_fully_annotated(self) -> bool:
        """Whether it has background, and no ignored patch."""
        ids = self.instance_ids
        return bool((ids == BACKGROUND_ID).any() and not (ids == IGNORE_ID).any())


def read_feature_maps(
    table: FeatureTable, annotations_by_id: Mapping[int, StoredAnnotation]
) -> list[AnnotatedFeatureMap]:
    """Return the rows of `table`. Objects whose annotation no longer exists become ignored."""
    feature_maps = []
    for row_index in range(count_rows(table)):
        row = {key: column[row_index] for key, column in table.items()}
        annotations = [annotations_by_id.get(key) for key in row[ANNOTATION_IDS].tolist()]
        objects = {i: a for i, a in enumerate(annotations) if a and a.class_name != BACKGROUND}
        indices = list(objects)
        ids = [BACKGROUND_ID if annotation else IGNORE_ID for annotation in annotations]
        id_lookup = np.array([*ids, BACKGROUND_ID, IGNORE_ID], np.int16)
        id_lookup[indices] = range(len(indices))
        names = np.array([(a.class_name, a.view or "") for a in objects.values()], str)
        labels, views = names.reshape(-1, 2).T
        feature_map = AnnotatedFeatureMap(
            int(row[IMAGE_KEY]),
            row[QUANTIZED_FEATURES],
            row[QUANTIZATION_SCALES],
            id_lookup[row[_INSTANCE_IDS]],
            row["boxes"][indices],
            row["sizes"][indices],
            labels,
            views,
            id_lookup[row[_FINE_INSTANCE_IDS]],
            row[_OBJECTNESS],
            float(row["scale"]),
        )
        feature_maps.append(feature_map)
    return feature_maps


@dataclass(frozen=True)
class FeatureMapSampler:
    """Builds the table. Before `finalize_table`, a row's `entry` is a scene window or a crop."""

    pixels_per_window: int  # samples for the objectness classifier
    augmentation_count: int  # photometric variants from which they are drawn
    mask_generator: PseudoMaskGenerator
    sam_trial_keys: frozenset[int]  # images on which SAM's accuracy is measured
    skipped_keys: frozenset[int]  # images that exceed the budget

    @classmethod
    def from_training_set(cls, training_set: TrainingSet) -> FeatureMapSampler:
        """Select a class-balanced subset of the images from their annotations alone."""
        geometry = training_set.extractor.geometry
        min_scale = training_set.extractor.scale_config.min_scale
        all_scenes = [record for record in training_set.images if _is_usable_scene(record)]
        all_crops = [record for record in training_set.images if record.is_crop]
        cell_limit = MAX_WINDOWS * WINDOW_CELLS**2
        scenes = select_scenes(geometry, all_scenes, min_scale, _MAX_SCENE_CELLS, cell_limit)
        selected_keys = {record.key for record in scenes + select_images(all_crops, _MAX_CROPS)}
        # Rounding down to a power of two keeps the sampler equal as a few images are added.
        scene_count = 1 << max(len(scenes), 1).bit_length() - 1
        annotated = [scene for scene in scenes if scene.annotations]
        trials = sample_images(annotated, _SAM_TRIAL_IMAGES) if can_use_sam(training_set) else []
        if np.median([len(scene.object_sizes) for scene in trials] or 0) > _MAX_SAM_OBJECTS:
            trials = []
        return cls(
            _OBJECTNESS_SAMPLE_COUNT // scene_count,
            max(_OBJECTNESS_AUGMENTATION_COUNT // scene_count, 2) if scene_count < 64 else 1,
            PseudoMaskGenerator.from_training_set(training_set),
            frozenset(record.key for record in trials),
            frozenset(record.key for record in all_scenes + all_crops) - selected_keys,
        )

    def sample_image(self, extractor: FeatureExtractor, annotated: AnnotatedImage) -> FeatureTable:
        """Return one row for a crop, or one for each encoded window of a scene."""
        record = annotated.record
        if record.key in self.skipped_keys or not (record.is_crop or _is_usable_scene(record)):
            return {}
        entries = (
            [TrainingCrop.from_image(annotated, extractor.geometry)]
            if record.is_crop
            else self._encode_scene(extractor, annotated)
        )
        return {"entry": make_ragged_column(entries), ANNOTATION_ID: np.zeros(len(entries), int)}

    def reduce_table(self, table: FeatureTable, training_set: TrainingSet) -> FeatureTable:
        """Return `table` unchanged: `skipped_keys` already bounds its size."""
        return table

    def finalize_table(
        self,
        new_rows: FeatureTable,
        base_set: TrainingSet | None,
        retained_rows: FeatureTable,
        training_set: TrainingSet,
    ) -> FeatureTable:
        """Paste the crops into scenes, add objectness to the windows, and apply the byte budget."""
        entries, extractor = new_rows.get("entry", ()), training_set.extractor
        windows = [entry for entry in entries if isinstance(entry, _SceneWindow)]
        windows.sort(key=lambda window: window.rank)
        crops = [entry for entry in entries if isinstance(entry, TrainingCrop)]
        synthetic_rows = _build_copy_paste_table(extractor.encoder, crops)
        real_rows = _add_objectness(windows, retained_rows, training_set.method.seed)
        table = concatenate_tables([retained_rows, synthetic_rows, *real_rows])
        if not table:
            return table
        _warn_about_small_objects(windows, extractor.geometry.patch_size)
        table = take_rows(table, np.argsort(table["rank"]))
        byte_counts = np.array([features.nbytes for features in table[QUANTIZED_FEATURES]])
        annotations = training_set.annotations_by_id
        class_names = [
            [annotations[key].class_name for key in keys.tolist() if key in annotations]
            for keys in table[ANNOTATION_IDS]
        ]
        groups = group_by_rarest_class(class_names)
        indices = sample_balanced(groups, _MAX_TABLE_BYTES, table["rank"], byte_counts)
        return take_rows(table, indices)

    def _encode_scene(
        self, extractor: FeatureExtractor, annotated: AnnotatedImage
    ) -> list[_SceneWindow]:
        image, record, geometry = annotated.image, annotated.record, extractor.geometry
        annotation_ids, is_complete = annotated.annotation_ids, annotated.is_fully_annotated
        area, min_scale = record.size[0] * record.size[1], extractor.scale_config.min_scale
        scale = compute_detector_scale(geometry, area, min_scale)
        cell_size = get_detector_patch_size(geometry)
        pseudo_masks = self.mask_generator.generate_masks(annotated)
        backgrounds = [
            Instance(annotation.label, annotation.region, index)
            for index, annotation in enumerate(annotated.annotations)
            if annotation.label == BACKGROUND
        ]
        objects = [instance for instance in annotated.instances if not instance.is_ignored]
        mask_fraction = np.mean([not instance.region.is_box for instance in objects] or 0)
        windows: list[_SceneWindow] = []
        for box in select_scene_windows(image, objects, WINDOW_CELLS * cell_size / scale):
            window = make_detector_window(geometry, box, scale)
            instances = _select_visible(annotated.instances + backgrounds, box)
            features = extractor.project_feature_map(image, window, lambda features: features)
            row = _build_row(features, box, instances, annotation_ids, is_complete)
            masked = [
                replace(i, region=pseudo_masks.get(annotation_ids[i.annotation_index], i.region))
                for i in instances
            ]
            width, height = (side // cell_size * CELL_PIXELS for side in window.size)
            pixel_ids = _rasterize(masked, box, (height, width), is_complete, use_ellipses=True)
            stride = CELL_PIXELS // OBJECTNESS_PER_CELL
            fine_ids = pixel_ids[stride // 2 :: stride, stride // 2 :: stride].copy()
            row |= {
                IMAGE_KEY: np.array([record.key]),
                "rank": np.array([compute_stable_hash(image.digest, box)]),
                "scale": np.array([scale], np.float32),
                _FINE_INSTANCE_IDS: make_ragged_column([fine_ids]),
                MASK_FRACTION: np.array([mask_fraction], np.float32),
            }
            ids = [
                BACKGROUND_ID if item.label == BACKGROUND else IGNORE_ID if item.is_ignored else i
                for i, item in enumerate(instances)
            ]
            pixel_ids = np.array([*ids, BACKGROUND_ID, IGNORE_ID], np.int16)[pixel_ids]
            is_trial = record.key in self.sam_trial_keys and not windows
            trial = _prepare_sam_trial(image, box, objects) if is_trial else None
            pixels = image.read_channels(box, (width, height))
            sampling = self.pixels_per_window, self.augmentation_count
            windows.append(_SceneWindow(row, pixels, pixel_ids, *sampling, trial))
        return windows


def _is_usable_scene(record: ImageAnnotations) -> bool:
    """Return whether an image is a scene with more than scribbles."""
    return not record.is_crop and not (
        all(item.is_semantic_mask for item in record.annotations) and record.has_scribbles
    )


def _select_visible(instances: Sequence[Instance], window: Box) -> list[Instance]:
    """Return the instances that intersect `window`, largest first, so small ones end up on top."""
    visible = (i for i in instances if compute_box_area(intersect_boxes(i.region.box, window)))
    return sorted(visible, key=lambda instance: -instance.size)


def _rasterize(
    instances: Sequence[Instance],
    window: Box,
    shape: tuple[int, ...],
    is_fully_annotated: bool,
    use_ellipses: bool,
) -> np.ndarray:
    """Return the instance ID at each position of a grid of `shape` over `window`.

    With `use_ellipses`, a box gets only its inscribed ellipse, and the rest of it is ignored.
    Where ellipses overlap, the smaller normalized radius wins.
    """
    instance_ids = np.full(shape, BACKGROUND_ID if is_fully_annotated else IGNORE_ID, np.int16)
    min_radii = np.ones(shape, np.float32)
    stride = np.divide(get_box_size(window), shape[::-1])
    for index, instance in enumerate(instances):
        rows, columns, coverage = instance.region.compute_local_coverage(window, shape)
        is_covered, target = coverage > min(0.5, coverage.max() / 2), instance_ids[rows, columns]
        if use_ellipses and instance.region.is_box and instance.label != BACKGROUND:
            start, stop = (np.reshape(instance.region.box, (2, 2)) - window[:2]) / stride
            xs, ys = (
                (2 * np.arange(span.start, span.stop) + 1 - a - b) / max(b - a, 1.5)
                for span, a, b in zip((columns, rows), start, stop, strict=True)
            )
            squared_radii = ys[:, None] ** 2 + xs**2
            target[is_covered & (target == BACKGROUND_ID)] = IGNORE_ID
            is_covered &= squared_radii < min_radii[rows, columns]
            min_radii[rows, columns][is_covered] = squared_radii[is_covered]
        target[is_covered] = index
    return instance_ids


def _build_row(
    features: np.ndarray,
    window: Box,
    instances: Sequence[Instance],
    annotation_ids: Sequence[int],
    is_fully_annotated: bool,
) -> FeatureTable:
    """Return a table with one row, from the feature map of `window` and its visible instances."""
    clipped = np.array([intersect_boxes(i.region.box, window) for i in instances]).reshape(-1, 4)
    patches_per_pixel = np.divide(features.shape[1::-1], get_box_size(window))
    boxes = (clipped - window[:2] * 2) * np.tile(patches_per_pixel, 2)
    for box, clipped_box, instance in zip(boxes, clipped.tolist(), instances, strict=True):
        min_area = _MIN_VISIBLE_FRACTION * compute_box_area(instance.region.box)
        if instance.is_ignored or compute_box_area(clipped_box) < min_area:
            box[:] = np.nan
    ids = np.array([annotation_ids[instance.annotation_index] for instance in instances], np.int64)
    shape, (quantized_features, quantization_scales) = features.shape[:2], quantize(features)
    entries = {
        QUANTIZED_FEATURES: quantized_features,
        QUANTIZATION_SCALES: quantization_scales,
        _INSTANCE_IDS: _rasterize(instances, window, shape, is_fully_annotated, use_ellipses=False),
        "boxes": boxes.astype(np.float32),
        "sizes": np.array([instance.size for instance in instances], np.float32),
        ANNOTATION_IDS: ids,
    }
    row = {key: make_ragged_column([entry]) for key, entry in entries.items()}
    return add_empty_scene_columns(row | {ANNOTATION_ID: np.append(ids, 0)[:1]})


def add_empty_scene_columns(table: FeatureTable) -> FeatureTable:
    """Add placeholders for the columns that only real scenes fill.

    Args:
        table: Rows with feature maps and instance targets.

    Returns:
        A table with every column of the detector.
    """
    row_count = count_rows(table)
    placeholders = {
        _FINE_INSTANCE_IDS: np.empty((0, 0), np.int16),
        _OBJECTNESS: np.empty((0, 0, 0), np.int8),
        OBJECTNESS_SAMPLES: np.empty((0, 0), np.float16),
    }
    return (
        table
        | {key: make_ragged_column([entry] * row_count) for key, entry in placeholders.items()}
        | {key: np.zeros(row_count, np.float32) for key in ("scale", MASK_FRACTION, SAM_IOU)}
    )


def _build_copy_paste_table(encoder: Encoder, crops: Sequence[TrainingCrop]) -> FeatureTable:
    if not crops:
        return {}
    composer = SceneComposer(encoder, crops)
    first = _encode_synthetic_scene(encoder, composer.compose(0))
    count = composer.count_scenes(_MAX_TABLE_BYTES // first[QUANTIZED_FEATURES][0].nbytes)
    rows = ordered_map(
        lambda index: _encode_synthetic_scene(encoder, composer.compose(index)), range(1, count)
    )
    rows = track_progress(rows, "Arranging crops into scenes", max(count - 1, 0))
    return concatenate_tables([first, *rows])


def build_clutter_table(encoder: Encoder) -> FeatureTable:
    """Return a few synthetic scenes without objects, as negative examples."""
    rng = np.random.default_rng(encoder.seed)
    scenes = (compose_scene(encoder, [], [], rng) for _ in range(_CLUTTER_SCENE_COUNT))
    return concatenate_tables(_encode_synthetic_scene(encoder, scene) for scene in scenes)


def _encode_synthetic_scene(encoder: Encoder, scene: SyntheticScene) -> FeatureTable:
    window, crops = (0, 0, len(scene.pixels), len(scene.pixels)), [c for c, _ in scene.objects]
    instances = [Instance(c.label, Region(box), i) for i, (c, box) in enumerate(scene.objects)]
    instances = _select_visible(instances, window)
    features = encoder.compute_feature_map(encoder.encode(scene.pixels))
    annotation_ids = [crop.annotation_id for crop in crops]
    row = _build_row(features, window, instances, annotation_ids, is_fully_annotated=True)
    row["sizes"][0][:] = [crops[instance.annotation_index].original_size for instance in instances]
    # Only the center of a crop is certainly the object. Labeling its rim as the object too would
    # inflate the boxes in real scenes.
    instance_ids = row[_INSTANCE_IDS][0]
    ys, xs = np.indices(instance_ids.shape) + 0.5
    for index, (x0, y0, x1, y1) in enumerate(row["boxes"][0]):
        radii = ((2 * xs - x0 - x1) / (x1 - x0)) ** 2 + ((2 * ys - y0 - y1) / (y1 - y0)) ** 2
        mask = instance_ids == index
        instance_ids[mask & (radii > max(_CROP_CORE_RADIUS_SQUARED, radii.min()))] = IGNORE_ID
        instance_ids[mask & (radii > max(_CROP_RIM_RADIUS_SQUARED, radii.min()))] = BACKGROUND_ID
    return row | {IMAGE_KEY: np.zeros(1, np.int64), "rank": scene.rank}


@dataclass(frozen=True, eq=False)
class _SceneWindow:
    """A table row, and the pixels that are held only until its objectness is computed."""

    row: FeatureTable
    pixels: np.ndarray  # CELL_PIXELS per cell side
    instance_ids: np.ndarray  # of each pixel
    sample_count: int
    augmentation_count: int
    sam_trial: tuple[np.ndarray, list[Region]] | None  # an RGB image, and true boxes in it

    @property
    def rank(self) -> int:
        return int(self.row["rank"][0])

    @cached_property
    def objectness_samples(self) -> np.ndarray:
        """Rows of pixel features and then targets, for random pixels, without their positions."""
        rng, is_object = np.random.default_rng(self.rank), self.instance_ids >= 0
        kernel = np.ones((CELL_PIXELS + 1,) * 2, np.uint8)
        is_near = cv2.dilate(is_object.view(np.uint8), kernel) > 0
        has_background = (self.instance_ids == BACKGROUND_ID).any()
        # In a partially annotated image, only pixels just outside an object are surely background.
        is_labeled = self.instance_ids != IGNORE_ID if has_background else is_near
        weights = (is_labeled * np.where(is_near, 1, _FAR_BACKGROUND_WEIGHT)).ravel()
        groups, count = split_channel_groups(self.pixels), self.sample_count
        if not weights.any():
            return np.empty((0, FILTER_COUNT * len(groups) + OBJECTNESS_CHANNELS), np.float16)
        if np.mean(is_labeled) < _SPARSE_LABEL_FRACTION and has_background:
            # Otherwise one small background region would weigh as much as a fully annotated image.
            count = max(round(count * np.mean(is_labeled)), self.augmentation_count)
        kernel, ids = np.ones((3, 3), np.uint8), self.instance_ids.astype(np.float32)
        is_interior = is_object & (cv2.dilate(ids, kernel) == cv2.erode(ids, kernel))
        depth = cv2.distanceTransform(is_interior.view(np.uint8), cv2.DIST_L2, 3)
        depths = (np.minimum(depth, limit) / limit for limit in _OBJECTNESS_DEPTHS_PIXELS)
        targets = np.dstack([is_object, *depths]).reshape(-1, OBJECTNESS_CHANNELS)
        shape, rows = (self.augmentation_count, count // self.augmentation_count), []
        for variant, indices in enumerate(
            rng.choice(len(weights), shape, p=weights / weights.sum())
        ):
            images = (augment_photometry(group, rng) if variant else group for group in groups)
            features = [compute_pixel_features(image)[indices] for image in images]
            rows.append(np.hstack([*features, targets[indices]]))
        return np.concatenate(rows).astype(np.float16)

    @cached_property
    def sam_iou(self) -> float:
        """The mean box IoU of SAM's masks with the true boxes, from jittered prompts, or else 0."""
        if self.sam_trial is None:
            return 0.0
        from sightword.sam.predictor import predict_box_masks

        pixels, regions = self.sam_trial
        rng = np.random.default_rng(self.rank)
        jitter = rng.uniform(-_SAM_TRIAL_JITTER, _SAM_TRIAL_JITTER, (len(regions), 4))
        boxes = [r.box + j * np.tile(r.size, 2) for r, j in zip(regions, jitter, strict=True)]
        results = zip(regions, predict_box_masks(Picture(pixels), boxes) or (), strict=False)
        return float(np.mean([compute_region_iou(box, mask) for box, (mask, _) in results] or 0))


def _prepare_sam_trial(
    image: Picture, window: Box, objects: Sequence[Instance]
) -> tuple[np.ndarray, list[Region]] | None:
    scale = min(_SAM_TRIAL_SIZE_PIXELS / math.sqrt(compute_box_area(window)), 1)
    boxes = [box for item in objects if intersect_boxes(box := item.region.box, window) == box]
    regions = [Region.from_box((np.array(box) - window[:2] * 2) * scale) for box in boxes]
    width, height = (max(round(side * scale), 1) for side in get_box_size(window))
    return (image.read(window, (width, height)), regions[:_SAM_TRIAL_BOXES]) if regions else None


def fit_objectness(samples: Sequence[np.ndarray], seed: int) -> Arrays:
    """Fit the objectness MLP with binary cross-entropy, on batches of features and targets."""
    width = max((batch.shape[-1] for batch in samples), default=0)
    width = width or FILTER_COUNT + OBJECTNESS_CHANNELS
    batches = [batch for batch in samples if batch.size] or [np.zeros((1, width))]
    inputs, targets = np.split(np.concatenate(batches, dtype=np.float32), [-OBJECTNESS_CHANNELS], 1)

    def compute_gradient(logits: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return sigmoid(logits) - targets[indices]

    rng = np.random.default_rng(seed)
    return fit_mlp(inputs, OBJECTNESS_CHANNELS, compute_gradient, _OBJECTNESS_STEP_COUNT, rng)


def _add_objectness(
    windows: Sequence[_SceneWindow], retained_rows: FeatureTable, seed: int
) -> list[FeatureTable]:
    """Fit an objectness MLP on all samples, and complete the row of each window with it."""
    if not windows:
        return []
    from sightword.tasks.detection.dense_head import downsample_objectness, predict_objectness

    samples = list(ordered_map(lambda window: window.objectness_samples, windows))
    with single_threaded_blas():
        mlp = fit_objectness([*samples, *retained_rows.get(OBJECTNESS_SAMPLES, ())], seed)

    def complete_row(window: _SceneWindow) -> FeatureTable:
        objectness = downsample_objectness(predict_objectness(mlp, window.pixels))
        quantized = np.rint(objectness / _OBJECTNESS_QUANTIZATION_SCALE).astype(np.int8)
        return window.row | {
            _OBJECTNESS: make_ragged_column([quantized]),
            OBJECTNESS_SAMPLES: make_ragged_column([window.objectness_samples]),
            SAM_IOU: np.array([window.sam_iou], np.float32),
        }

    rows = ordered_map(complete_row, windows)
    return list(track_progress(rows, "Looking closely at objects", len(windows)))


def _warn_about_small_objects(windows: Sequence[_SceneWindow], patch_size: int) -> None:
    rows = [window.row for window in windows]
    sizes = [row["sizes"][0][~np.isnan(row["boxes"][0][:, 0])] for row in rows]
    limits = [_MIN_OBJECT_CELLS * max(patch_size, 12) / float(row["scale"][0]) for row in rows]
    if count := sum(int((size < limit).sum()) for size, limit in zip(sizes, limits, strict=True)):
        logger.warning(
            "%d of the %d objects studied are under about %d pixels across, and `detect` may "
            "miss such ones.",
            count,
            sum(map(len, sizes)),
            round(max(limits)),
        )
