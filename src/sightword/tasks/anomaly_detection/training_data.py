"""Training patches for anomaly detection, and which of them are normal.

A model trained on an anomaly dataset has a *dedicated* table, from `AnomalyPatchSampler`. Any other
model falls back on its segmentation table, plus the rows of `CorrectionSampler`.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from sightword.features.extractor import FeatureExtractor
from sightword.features.quantization import quantize
from sightword.images import Picture
from sightword.methods.interface import Encoder
from sightword.tasks.anomaly_detection.classes import (
    is_anomaly_dataset,
    select_anomaly_classes,
    select_normal_classes,
)
from sightword.tasks.anomaly_detection.feature_maps import (
    AnomalyFeatureExtractor,
    ImageFeatures,
    extract_fallback_features,
    make_area_mask,
)
from sightword.tasks.anomaly_detection.layout import BLOCK_COUNT, pool_blocks
from sightword.tasks.anomaly_detection.memory_bank import (
    IS_OUTLIER,
    IS_SYNTHETIC,
    MAX_PATCHES_PER_ANOMALY,
    UNMODIFIED_ID,
    compute_squared_mahalanobis,
    fit_metric,
    fit_whitening,
    make_entries,
    sample_rows,
    score_rows,
    select_bank_rows,
)
from sightword.tasks.anomaly_detection.scoring import blend_neighbors
from sightword.tasks.anomaly_detection.synthetic_anomalies import paste_anomalies
from sightword.tasks.segmentation.task import SegmentationTask
from sightword.tasks.segmentation.training_data import REGION_PATCH_COUNT
from sightword.training.annotations import (
    AnnotatedImage,
    ImageAnnotations,
    compute_annotation_id,
    compute_stable_hash,
    sample_images,
)
from sightword.training.table import (
    ANNOTATION_ID,
    IMAGE_KEY,
    QUANTIZATION_SCALES,
    QUANTIZED_FEATURES,
    FeatureTable,
    concatenate_tables,
    count_rows,
    rank_within_class,
    take_rows,
)
from sightword.training.training_set import FeatureSampler, TrainingSet

# Names of table columns, as the model file spells them.
RELATIVE_Y = "down"  # a patch's position in its image, from 0 to 1
BOX = "box"  # (x0, y0, x1, y1) in fractions of the image
ROTATION_RANK = "rotation"  # the rank of the rotated copy that the row belongs to, or -1
_IS_BLOCK = "block"
_FORMAT_4_COLUMNS = BOX, ROTATION_RANK, _IS_BLOCK

_MAX_VALIDATION_IMAGES = 300  # these keep their most outlying patches, however typical those are
_MAX_LAYOUTS = 350  # images that keep their blocks
_MAX_PATCHES = 50_000  # rows from real images
_RANDOM_PATCHES = 20_000  # of those rows, the random sample; the others are outliers
_OUTLIERS_PER_REGION = 64  # always kept for a validation image
_MAX_SYNTHETIC_IMAGES = 64
_MAX_SYNTHETIC_COPIES = 8  # of one image
_MAX_ROTATED_COPIES = 4  # of one image
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples spread the angles of successive copies evenly
_IMAGE_KEY_BITS = 63
_FLIP_STEPS = ((1, 1), (1, -1), (-1, 1), (-1, -1))  # (y, x) slice steps of successive copies
_PATCHES_PER_SYNTHETIC_ANOMALY = 16
_UNMODIFIED_PATCHES_PER_COPY = 48
_MIN_BRIGHTNESS_CHANGE = 0.012  # relative change of a patch, for it to count as anomalous
_MIN_PEAK_CHANGE_FRACTION = 0.25  # likewise, as a fraction of that anomaly's largest change
_MIN_COVERAGE = 0.1  # fraction of a patch that a region must cover to label it

_MAX_CORRECTION_PATCHES = 2048
_CORRECTION_COLUMNS = (IMAGE_KEY, ANNOTATION_ID, QUANTIZED_FEATURES, QUANTIZATION_SCALES, "rank")


def label_patches(
    table: FeatureTable, training_set: TrainingSet, anomaly_classes: frozenset[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return for each row whether it is normal, and its anomaly class or "".

    The unannotated part of an image is normal unless that image has an annotated anomaly. A patch
    of a synthetic image is neither.
    """
    names = {id_: a.class_name for id_, a in training_set.annotations_by_id.items()}
    anomalies = {id_: name for id_, name in names.items() if name in anomaly_classes}
    anomalous_images = [
        image.key for image in training_set.images if _has_any_class(image, anomaly_classes)
    ]
    ids, inverse = np.unique(table[ANNOTATION_ID], return_inverse=True)
    labels = np.array([anomalies.get(id_, "") for id_ in ids.tolist()])[inverse]
    is_annotated = np.isin(ids, list(names))[inverse]
    is_normal = (labels == "") & (is_annotated | ~np.isin(table[IMAGE_KEY], anomalous_images))
    return is_normal & ~table[IS_SYNTHETIC], labels


def is_dedicated_table(table: FeatureTable) -> bool:
    """Return whether `table` comes from an `AnomalyPatchSampler`."""
    return IS_SYNTHETIC in table


def get_block_mask(table: FeatureTable) -> np.ndarray:
    """Return for each row whether it is a block of `layout`, and not a patch."""
    return table.get(_IS_BLOCK, np.zeros(count_rows(table), bool))


def select_validation_keys(training_set: TrainingSet) -> list[int]:
    """Return the keys of the images that keep enough rows to be scored."""
    return [image.key for image in sample_images(training_set.images, _MAX_VALIDATION_IMAGES)]


@dataclass(frozen=True)
class AnomalyPatchSampler(FeatureSampler):
    """Samples patches of real images, and of copies with synthetic anomalies.

    Besides the quantized features, a row has its `BOX` and a random `rank`. Of many images, a
    random sample is kept, plus the largest outliers (`IS_OUTLIER`). The rows of one synthetic copy
    (`IS_SYNTHETIC`) share a rank, and each of its anomalies has an annotation ID. An image also has
    consecutive rows for its blocks or, if rotation is to be ignored, rows of rotated copies.
    """

    is_enabled: bool
    copies_per_image: float = 0  # on average: a copy is made if its rank is below this
    anomaly_classes: frozenset[str] = frozenset()  # an image with one of these gets no copies
    is_uniform: bool = False  # extends a table of format 2 or 3: no framing, blocks or rotations

    @classmethod
    def from_training_set(cls, training_set: TrainingSet) -> AnomalyPatchSampler:
        """Return the sampler for these annotations. It is enabled for an anomaly dataset only."""
        if not is_anomaly_dataset(training_set):
            return cls(is_enabled=False)
        classes = select_anomaly_classes(training_set, select_normal_classes(training_set))
        normal_count = max(sum(not _has_any_class(i, classes) for i in training_set.images), 1)
        # A power of two seldom changes as images are added.
        copies = 2.0 ** math.floor(math.log2(_MAX_SYNTHETIC_IMAGES / normal_count))
        return cls(True, min(copies, _MAX_SYNTHETIC_COPIES), classes)

    @property
    def _rotations_per_image(self) -> float:
        return min(self.copies_per_image, _MAX_ROTATED_COPIES)

    def sample_image(self, extractor: FeatureExtractor, annotated: AnnotatedImage) -> FeatureTable:
        """Return all patches and blocks of the image, and the rows of its copies."""
        if not self.is_enabled:
            return {}
        image, key = annotated.image, annotated.record.key
        anomaly_extractor = AnomalyFeatureExtractor(extractor, not self.is_uniform)
        mask = make_area_mask(image.read_valid_mask())
        features = anomaly_extractor.extract(image, math.prod(image.size), mask)
        tables = [_tabulate_image(features, annotated, self.anomaly_classes)]
        is_invariant = extractor.encoder.is_rotation_invariant
        if not (self.is_uniform or is_invariant) and features.is_block_inspected.all():
            tables.append(_tabulate_blocks(features, image))
        if not _has_any_class(annotated.record, self.anomaly_classes):
            encoder, offset = extractor.encoder.get_anomaly_encoder(), key / 2**_IMAGE_KEY_BITS
            for rank in np.arange(offset, self.copies_per_image).tolist():
                tables.append(_sample_synthetic_copy(encoder, features.frame.pixels, key, rank))
                if is_invariant and not self.is_uniform and rank < self._rotations_per_image:
                    tables.append(_sample_rotated_copy(anomaly_extractor, annotated, rank))
        table = concatenate_tables(tables)
        return {k: v for k, v in table.items() if not (self.is_uniform and k in _FORMAT_4_COLUMNS)}

    def reduce_table(self, table: FeatureTable, training_set: TrainingSet) -> FeatureTable:
        """Keep all synthetic rows, a random sample of normal rows, and the largest outliers."""
        if not table:
            return table
        is_block = get_block_mask(table)
        is_patch = ~table[IS_SYNTHETIC] & ~is_block
        if is_patch.sum() <= _MAX_PATCHES and is_block.sum() <= _MAX_LAYOUTS * BLOCK_COUNT:
            return table
        is_normal, anomaly_labels = label_patches(table, training_set, self.anomaly_classes)
        rows = np.arange(count_rows(table))
        sample = sample_rows(
            table, rows[is_normal & is_patch & ~table[IS_OUTLIER]], _RANDOM_PATCHES
        )
        # Until there are normal images, outliers are measured against the anomalous images.
        whitening = fit_whitening(table, sample if len(sample) else rows)
        scores = compute_squared_mahalanobis(whitening, table, rows)
        positions = rank_within_class(table[ANNOTATION_ID], -scores * is_patch)
        in_sample = np.isin(rows, sample)
        is_validated = np.isin(table[IMAGE_KEY], select_validation_keys(training_set))
        is_anomaly = (anomaly_labels != "") & (positions < MAX_PATCHES_PER_ANOMALY)
        is_required = in_sample | is_anomaly | (is_validated & (positions < _OUTLIERS_PER_REGION))
        order = np.lexsort((-scores, ~is_required))
        patch_rows = order[((is_normal | is_anomaly) & is_patch)[order]][:_MAX_PATCHES]
        # Besides the validation images, the least usual layouts remain: corrected false positives.
        blocks = rows[is_block].reshape(-1, BLOCK_COUNT)
        order = np.lexsort((-scores[blocks].max(axis=1), ~is_validated[blocks[:, 0]]))
        selected = patch_rows, blocks[order[:_MAX_LAYOUTS]].ravel(), rows[table[IS_SYNTHETIC]]
        return take_rows(table | {IS_OUTLIER: ~in_sample}, np.sort(np.concatenate(selected)))

    def finalize_table(
        self,
        new_rows: FeatureTable,
        base_set: TrainingSet | None,
        retained_rows: FeatureTable,
        training_set: TrainingSet,
    ) -> FeatureTable:
        """Reduce the retained and the new rows together, dropping surplus synthetic copies."""
        if not is_dedicated_table(retained_rows):
            return self.reduce_table(new_rows, training_set)
        if not self.is_enabled:  # the class names became ambiguous, which `normal` can resolve
            return retained_rows
        is_needed = ~retained_rows[IS_SYNTHETIC] | (retained_rows["rank"] < self.copies_per_image)
        is_needed &= retained_rows.get(ROTATION_RANK, -1) < self._rotations_per_image
        table = concatenate_tables([take_rows(retained_rows, is_needed), new_rows])
        return self.reduce_table(table, training_set)


@dataclass(frozen=True)
class CorrectionSampler(FeatureSampler):
    """Keeps the most anomalous patches of images added to a model without a dedicated table.

    Such images may be false positives that the user corrects, and the segmentation table's random
    sample would miss most of the patches that caused them.
    """

    is_enabled: bool  # only for a few images, which bounds the unreduced rows
    anomaly_classes: frozenset[str]

    def sample_image(self, extractor: FeatureExtractor, annotated: AnnotatedImage) -> FeatureTable:
        """Return all patches of the image."""
        if not self.is_enabled:
            return {}
        mask = make_area_mask(annotated.image.read_valid_mask())
        features = extract_fallback_features(extractor, annotated.image, mask)
        patches = _tabulate_image(features, annotated, self.anomaly_classes)
        return {name: patches[name] for name in _CORRECTION_COLUMNS if name in patches}

    def finalize_table(
        self,
        new_rows: FeatureTable,
        base_set: TrainingSet | None,
        retained_rows: FeatureTable,
        training_set: TrainingSet,
    ) -> FeatureTable:
        """Keep the rows that are farthest from the segmentation table."""
        table = concatenate_tables([retained_rows, new_rows])
        if count_rows(table) <= _MAX_CORRECTION_PATCHES:
            return table
        if not (sample := build_fallback_table(training_set, {})):
            return table
        rows = np.arange(count_rows(sample))
        head = fit_metric(sample, rows, rows[:0])
        entries = select_bank_rows(head, sample, rows, np.full(len(rows), "")).entries
        head |= make_entries(head, sample, entries)
        scores = score_rows(head, table, np.arange(count_rows(table)))[:, 0]
        return take_rows(table, np.sort(np.argsort(-scores)[:_MAX_CORRECTION_PATCHES]))


def build_fallback_table(training_set: TrainingSet, corrections: FeatureTable) -> FeatureTable:
    """Return the segmentation rows, then `corrections` as outliers, in the dedicated layout."""
    if not (sample := training_set.tables.get(SegmentationTask.name)):
        return {}
    table = concatenate_tables([{name: sample[name] for name in _CORRECTION_COLUMNS}, corrections])
    sample_count, padding = count_rows(sample), (0, count_rows(corrections))
    return table | {
        REGION_PATCH_COUNT: np.pad(sample[REGION_PATCH_COUNT], padding),
        RELATIVE_Y: np.pad(np.linspace(0, 1, sample_count), padding),
        IS_OUTLIER: np.arange(count_rows(table)) >= sample_count,
        IS_SYNTHETIC: np.zeros(count_rows(table), bool),
    }


def assign_pseudo_images(table: FeatureTable, rows: np.ndarray) -> np.ndarray:
    """Group `rows` of a fallback table into sets with an image's patch count. Corrections get -1.

    The table holds only a sample of each image, whose top scores would be too low.
    """
    image_ids, is_sampled = np.full(len(rows), -1), ~table[IS_OUTLIER][rows]
    rows = rows[is_sampled]
    images = np.unique(table[IMAGE_KEY][rows], return_inverse=True)[1]
    first = np.unique(table[ANNOTATION_ID][rows], return_index=True)[1]
    sizes = np.bincount(images[first], table[REGION_PATCH_COUNT][rows][first], images.max() + 1)
    positions = np.argsort(np.argsort(images, kind="stable"))
    image_ids[is_sampled] = positions // int(sizes.mean())
    return image_ids


def _tabulate_image(
    features: ImageFeatures, annotated: AnnotatedImage, anomaly_classes: frozenset[str]
) -> FeatureTable:
    """Return a row for each inspected patch of a whole image. Normal regions yield to anomalies."""
    image, boxes = annotated.image, features.patch_boxes
    ids = np.full(boxes.shape[:2], compute_annotation_id(image.digest, None))
    grid_shape = tuple(int(axis.length) for axis in features.frame.axes)
    # The patch of the frame at each position of the uniform grid.
    indices = features.frame.expand_to_grid(np.arange(ids.size).reshape(ids.shape))
    pairs = zip(annotated.annotations, annotated.annotation_ids, strict=True)
    for annotation, annotation_id in sorted(pairs, key=lambda p: p[0].label in anomaly_classes):
        rows, columns, coverage = annotation.region.compute_local_coverage(
            (0, 0, *image.size), grid_shape
        )
        ids.flat[indices[rows, columns][_is_covered(coverage)]] = annotation_id
    ranks = np.random.default_rng(annotated.record.key).random(ids.size)
    return _tabulate_patches(features, ids.ravel(), ranks)


def _tabulate_patches(features: ImageFeatures, ids: np.ndarray, ranks: np.ndarray) -> FeatureTable:
    table = _make_table(features.feature_map.reshape(len(ids), -1), ids, ranks)
    table[BOX][:] = features.patch_boxes.reshape(-1, 4)
    return take_rows(table, features.is_inspected.ravel())


def _tabulate_blocks(features: ImageFeatures, image: Picture) -> FeatureTable:
    ids = np.full(BLOCK_COUNT, compute_annotation_id(image.digest, None))
    table = _make_table(pool_blocks(features.feature_map, features.frame), ids, np.ones(len(ids)))
    table[BOX][:], table[_IS_BLOCK][:] = features.block_boxes, True
    return table


def _sample_rotated_copy(
    extractor: AnomalyFeatureExtractor, annotated: AnnotatedImage, rank: float
) -> FeatureTable:
    """Return the patches of a rotated copy. The encoder itself ignores quarter turns."""
    features = extractor.extract_rotated(annotated.image, 90 * (rank * _GOLDEN_RATIO % 1))
    count = math.prod(features.feature_map.shape[:2])
    ids = np.full(count, compute_stable_hash(annotated.record.key, rank))
    table = _tabulate_patches(features, ids, np.random.default_rng(ids[0]).random(count))
    return table and table | {ROTATION_RANK: np.full(count_rows(table), rank)}


def _sample_synthetic_copy(
    encoder: Encoder, pixels: np.ndarray, image_key: int, rank: float
) -> FeatureTable:
    """Paste anomalies on one tile of an image. Sample their patches, and unmodified ones."""
    copy_index, geometry = int(rank), encoder.geometry
    rng = np.random.default_rng([image_key, copy_index])
    side = geometry.tile_size * geometry.patch_size
    top, left = rng.integers(np.subtract(pixels.shape[:2], side).clip(0) + 1)
    # Flipping gives the classifier more varied negatives.
    y_step, x_step = _FLIP_STEPS[copy_index % len(_FLIP_STEPS)]
    tile = pixels[top : top + side, left : left + side][::y_step, ::x_step]
    tile, anomaly_maps = paste_anomalies(tile, rng)
    feature_map = blend_neighbors(encoder.compute_feature_map(encoder.encode(tile)))
    shape = feature_map.shape[:2]
    ids, is_modified = np.full(shape, UNMODIFIED_ID), np.zeros(shape, np.uint8)
    for index, maps in enumerate(anomaly_maps):
        coverage, change = (cv2.resize(m, shape[::-1], interpolation=cv2.INTER_AREA) for m in maps)
        is_visible = change > max(_MIN_BRIGHTNESS_CHANGE, _MIN_PEAK_CHANGE_FRACTION * change.max())
        ids[_is_covered(coverage) & is_visible] = compute_stable_hash(image_key, copy_index, index)
        is_modified |= coverage > 0
    is_negative = cv2.dilate(is_modified, np.ones((3, 3))).ravel() == 0
    rows = np.flatnonzero((ids.ravel() != UNMODIFIED_ID) | is_negative)
    quotas = np.where(
        is_negative[rows], _UNMODIFIED_PATCHES_PER_COPY, _PATCHES_PER_SYNTHETIC_ANOMALY
    )
    rows = rows[rank_within_class(ids.flat[rows], rng.random(len(rows))) < quotas]
    features = feature_map.reshape(ids.size, -1)[rows]
    table = _make_table(features, ids.flat[rows], np.full(len(rows), rank))
    return table | {IS_SYNTHETIC: np.ones(len(rows), bool)}


def _has_any_class(image: ImageAnnotations, classes: frozenset[str]) -> bool:
    return any(annotation.class_name in classes for annotation in image.annotations)


def _is_covered(coverage: np.ndarray) -> np.ndarray:
    return coverage > min(_MIN_COVERAGE, coverage.max() / 2)


def _make_table(features: np.ndarray, ids: np.ndarray, ranks: np.ndarray) -> FeatureTable:
    quantized, scales = quantize(features)
    return {
        ANNOTATION_ID: ids,
        QUANTIZED_FEATURES: quantized,
        QUANTIZATION_SCALES: scales,
        RELATIVE_Y: np.linspace(0, 1, len(ids), dtype=np.float16),
        "rank": ranks,
        IS_OUTLIER: np.zeros(len(ids), bool),
        IS_SYNTHETIC: np.zeros(len(ids), bool),
        BOX: np.zeros((len(ids), 4), np.float16),
        _IS_BLOCK: np.zeros(len(ids), bool),
        ROTATION_RANK: np.full(len(ids), -1.0),
    }
