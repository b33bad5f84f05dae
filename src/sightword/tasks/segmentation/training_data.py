"""Training data for segmentation: labeled patches for its head, labeled pixels for its refiner."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from sightword.datasets import BACKGROUND, Annotation
from sightword.features.extractor import FeatureExtractor
from sightword.features.pixel_filters import compute_pixel_features
from sightword.features.quantization import quantize
from sightword.features.scale import (
    COARSE_SCALE_FACTOR,
    EncoderWindow,
    allows_coarse_map,
    compute_refinement_size,
    make_scaled_window,
)
from sightword.images import Picture
from sightword.images.geometry import Box, Size, compute_box_area, paint_regions
from sightword.images.intensity import split_channel_groups
from sightword.sam.pseudo_masks import PseudoMaskGenerator
from sightword.training.annotations import (
    AnnotatedImage,
    compute_annotation_id,
    compute_stable_hash,
)
from sightword.training.table import (
    ANNOTATION_ID,
    QUANTIZATION_SCALES,
    QUANTIZED_FEATURES,
    FeatureTable,
    concatenate_tables,
    rank_within_class,
    sample_balanced,
    take_rows,
)
from sightword.training.training_set import FeatureSampler, TrainingSet

UNLABELED = ""  # the class of patches between scribbles, which the head pseudo-labels
_PATCH_BUDGET = 24_000  # rows, divided among the classes within the next two limits
_MIN_PATCHES_PER_CLASS = 200
_MAX_PATCHES_PER_CLASS = 4000
_MIN_COVERAGE = 0.04  # fraction of a patch that a region must cover to get a row
_MIN_UNLABELED_FRACTION = 0.98  # of a patch, for it to count as lying between scribbles
_UNLABELED_COVERAGE = 0.125  # assigned to such a patch, which sets its weight
_BOX_WEIGHT = np.float32(0.1)  # of the patches of a box, if other images have SAM masks

FOLD_COUNT = 3  # of the refiner's cross-validation
_BLOCKS_PER_CLASS = 700  # rows, within the next two limits on the total
_MIN_BLOCKS = 6000
_MAX_BLOCKS = 16_000
_MAX_REFINER_CLASSES = 40  # the MLP computes an output per class for every pixel
_BLOCK_SIDE_PIXELS = 5
_MIN_VALID_FRACTION = 0.9  # of a resized pixel: one with more nodata has a false color
_PIXELS_PER_BLOCK = 12  # sampled with replacement

# Stored column names.
SAMPLE_WEIGHT = "share"
REGION_PATCH_COUNT = "region_cells"
STRATUM_SIZE = "kind_spots"
COARSE_FEATURES = "coarse_codes"
COARSE_SCALES = "coarse_steps"


@dataclass(frozen=True)
class PatchSampler(FeatureSampler):
    """Samples labeled patches. A patch on a boundary gets a row for each class in it.

    Besides the quantized features, a row has its class `label`, a `SAMPLE_WEIGHT` from the class's
    coverage of the patch, its region's `REGION_PATCH_COUNT`, and a random `rank`. The lowest ranks
    are kept, so that the result does not depend on the order of the images.
    """

    max_patches_per_region: int
    mask_generator: PseudoMaskGenerator

    @classmethod
    def from_training_set(cls, training_set: TrainingSet) -> PatchSampler:
        """Return the sampler for this number of images."""
        count = len(training_set.images)
        quota = min(max(3000 // count, 128), max(2 * _PATCH_BUDGET // count, 16))
        return cls(_floor_power_of_two(quota), PseudoMaskGenerator.from_training_set(training_set))

    def sample_image(self, extractor: FeatureExtractor, annotated: AnnotatedImage) -> FeatureTable:
        """Sample the patches of each region, and of the unannotated remainder if it is usable."""
        image, record = annotated.image, annotated.record
        annotations = _apply_pseudo_masks(annotated, self.mask_generator)
        window = extractor.select_training_window(image, record.is_crop)
        shape = extractor.get_feature_map_shape(window)
        uncovered = _compute_valid_fractions(image, shape)
        regions = list(_assign_patches(window, annotations, annotated.annotation_ids, uncovered))
        remainder_id = compute_annotation_id(image.digest, None)
        if record.has_scribbles:
            indices = np.flatnonzero(uncovered > _MIN_UNLABELED_FRACTION)
            coverage = np.full(len(indices), _UNLABELED_COVERAGE, np.float32)
            regions.append((UNLABELED, remainder_id, indices, coverage))
        elif _has_implicit_background(annotated):
            indices = np.flatnonzero(uncovered > _MIN_COVERAGE)
            regions.append((BACKGROUND, remainder_id, indices, uncovered.ravel()[indices]))
            uncovered = np.zeros_like(uncovered)
        elif background := annotated.background_region:
            coverage = np.minimum(background.compute_coverage(window.box, shape), uncovered).ravel()
            indices = np.flatnonzero(coverage > _MIN_UNLABELED_FRACTION)
            regions.append((BACKGROUND, remainder_id, indices, coverage[indices]))
            uncovered = np.zeros_like(uncovered)
        table = concatenate_tables(self._sample_region(*r, uncovered.ravel()) for r in regions)
        if not table:
            return table
        if self.mask_generator.skips_image(record):
            box_ids = [a.annotation_id for a in record.annotations if not a.compressed_mask]
            is_box = np.isin(table[ANNOTATION_ID], box_ids)
            table[SAMPLE_WEIGHT] = np.where(is_box, _BOX_WEIGHT, 1) * table[SAMPLE_WEIGHT]
        ys, xs = np.unravel_index(table.pop("patch_index"), shape)
        features = _gather_features(extractor, image, window, ys, xs, extractor.encoder.add_context)
        table[QUANTIZED_FEATURES], table[QUANTIZATION_SCALES] = quantize(features)
        return table

    def _sample_region(
        self,
        label: str,
        annotation_id: int,
        indices: np.ndarray,
        coverage: np.ndarray,
        uncovered: np.ndarray,
    ) -> FeatureTable:
        count = len(indices)
        # With this factor, a region's sample grows with the square root of its size.
        ranks = np.random.default_rng(annotation_id).random(count, np.float32) * count**0.5
        table = {
            "patch_index": indices,
            "label": np.full(count, label),
            ANNOTATION_ID: np.full(count, annotation_id),
            # Relative to the annotated part, so that a thin scribble represents its whole patch.
            SAMPLE_WEIGHT: coverage / np.maximum(1 - uncovered[indices], 0.25),
            REGION_PATCH_COUNT: np.full(count, count),
            "rank": ranks,
        }
        return take_rows(table, np.argsort(ranks)[: self.max_patches_per_region])

    def reduce_table(self, table: FeatureTable, training_set: TrainingSet) -> FeatureTable:
        """Keep the lowest ranks of each class, sorted by class and rank."""
        if not table:
            return table
        names, classes = np.unique(table["label"], return_inverse=True)
        limit = np.clip(_PATCH_BUDGET // len(names), _MIN_PATCHES_PER_CLASS, _MAX_PATCHES_PER_CLASS)
        order = np.lexsort((table["rank"], classes))
        return take_rows(table, order[rank_within_class(classes, table["rank"])[order] < limit])


def _assign_patches(
    window: EncoderWindow,
    annotations: Sequence[Annotation],
    annotation_ids: Sequence[int],
    uncovered: np.ndarray,
) -> Iterator[tuple[str, int, np.ndarray, np.ndarray]]:
    """Yield each region's class, ID, flat patch indices and coverage, smallest box first.

    Coverage is subtracted from `uncovered` in place, so that small regions take precedence.
    """
    pairs = zip(annotations, annotation_ids, strict=True)
    for annotation, annotation_id in sorted(pairs, key=lambda p: compute_box_area(p[0].region.box)):
        rows, columns, coverage = annotation.region.compute_local_coverage(
            window.box, uncovered.shape
        )
        coverage = np.minimum(coverage, uncovered[rows, columns])
        uncovered[rows, columns] -= coverage
        ys, xs = np.nonzero(coverage > min(_MIN_COVERAGE, coverage.max() / 2))
        indices = (ys + rows.start) * uncovered.shape[1] + xs + columns.start
        yield annotation.label, annotation_id, indices, coverage[ys, xs]


@dataclass(frozen=True)
class PixelBlockSampler(FeatureSampler):
    """Samples labeled pixels in small blocks, whose pixels share one encoder feature vector.

    Besides the quantized features, a row has the `filters` and `pixel_classes` of some of its
    pixels. They are in random order, so that no image content can be reconstructed. A block's
    stratum is its rarest class, `label`, and whether it is on a `border`. `STRATUM_SIZE` counts
    that stratum's blocks in the image. `fold` splits an image spatially, for too few images.
    """

    max_blocks_per_stratum: int  # from one image; 0 if too few annotations have exact boundaries
    stores_coarse_features: bool  # also store `COARSE_FEATURES`, from a lower scale
    mask_generator: PseudoMaskGenerator
    stage_name: str

    @classmethod
    def from_training_set(cls, training_set: TrainingSet, stage_name: str) -> PixelBlockSampler:
        """Return the sampler for these annotations. It is disabled unless most are masks."""
        images, extractor = training_set.images, training_set.extractor
        mask_count = sum(
            bool(a.compressed_mask) for i in images if not i.has_scribbles for a in i.annotations
        )
        has_masks = 2 * mask_count > len(training_set.annotations_by_id)
        is_enabled = has_masks and len(training_set.palette.class_ids) <= _MAX_REFINER_CLASSES
        quota = max(_compute_block_budget(training_set) // len(images), 8)
        return cls(
            _floor_power_of_two(quota) if is_enabled else 0,
            allows_coarse_map(extractor.geometry, extractor.scale_config),
            PseudoMaskGenerator.from_training_set(training_set),
            stage_name,
        )

    def sample_image(self, extractor: FeatureExtractor, annotated: AnnotatedImage) -> FeatureTable:
        """Sample blocks of each stratum, with their filter responses and encoder features."""
        if not self.max_blocks_per_stratum:
            return {}
        image = annotated.image
        window = extractor.select_training_window(image, annotated.record.is_crop)
        size = compute_refinement_size(image.size, window.scale)
        names, labels = self._make_label_map(annotated, size)
        image_id = compute_annotation_id(image.digest, None)
        rng = np.random.default_rng(image_id)
        if min(size) < _BLOCK_SIDE_PIXELS or not (table := self._select_blocks(names, labels, rng)):
            return {}
        corners = table.pop("corner")
        offsets = rng.integers(_BLOCK_SIDE_PIXELS, size=(2, len(corners), _PIXELS_PER_BLOCK))
        ys, xs = corners.T[..., None] + offsets
        class_keys = np.array([*map(hash_class_name, names), 0], np.int32)
        groups = split_channel_groups(image.read_channels(window.box, size))
        filters = np.dstack([compute_pixel_features(group)[ys * size[0] + xs] for group in groups])
        centers = (corners + _BLOCK_SIDE_PIXELS / 2) / size[::-1]
        table |= {
            ANNOTATION_ID: np.full(len(corners), image_id),
            "fold": ((centers * FOLD_COUNT).astype(int).sum(axis=1) % FOLD_COUNT).astype(np.int8),
            "pixel_classes": class_keys[labels[ys, xs]],
            "filters": filters.astype(np.float16),
        }
        features = _interpolate_features(extractor, image, window, centers)
        table[QUANTIZED_FEATURES], table[QUANTIZATION_SCALES] = quantize(features)
        if self.stores_coarse_features:
            scale = COARSE_SCALE_FACTOR * window.scale
            coarse_window = make_scaled_window(extractor.geometry, window.box, scale)
            features = _interpolate_features(extractor, image, coarse_window, centers)
            table[COARSE_FEATURES], table[COARSE_SCALES] = quantize(features)
        return table

    def _make_label_map(
        self, annotated: AnnotatedImage, size: Size
    ) -> tuple[list[str], np.ndarray]:
        """Return the class names, and each pixel's index among them or -1, at `size`."""
        annotations = _apply_pseudo_masks(annotated, self.mask_generator)
        if background := annotated.background_region:
            annotations.append(Annotation(BACKGROUND, background))
        implicit = [BACKGROUND] if _has_implicit_background(annotated) else []
        names = list(dict.fromkeys(implicit + sorted(a.label for a in annotations)))
        labels = np.full(size[::-1], len(implicit) - 1, np.int16)
        region_values = [(a.region, names.index(a.label)) for a in annotations]
        paint_regions(labels, region_values, image_size=annotated.image.size, smallest_on_top=True)
        labels[_compute_valid_fractions(annotated.image, labels.shape) < _MIN_VALID_FRACTION] = -1
        return names, labels

    def _select_blocks(
        self, names: list[str], labels: np.ndarray, rng: np.random.Generator
    ) -> FeatureTable:
        """Select blocks of each stratum from a regular grid. `corner` is a block's (top, left)."""
        side = _BLOCK_SIDE_PIXELS
        areas = np.bincount(labels.ravel() + 1, minlength=len(names) + 1)[1:]
        by_area = np.argsort(areas, kind="stable")
        area_ranks = np.append(np.argsort(by_area), len(areas)).astype(np.uint16)[labels]
        rows, columns = (length // side * side for length in area_ranks.shape)
        rarest = cv2.erode(area_ranks, np.ones((side, side), np.uint8), anchor=(0, 0))
        rarest = np.ascontiguousarray(rarest[:rows:side, :columns:side])
        is_border = cv2.morphologyEx(rarest, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
        ys, xs = np.nonzero(rarest < len(areas))
        strata = 2 * rarest[ys, xs].astype(np.intp) + is_border[ys, xs]
        counts = np.bincount(strata)[strata]
        # With this factor, a stratum's sample grows with the square root of its size.
        ranks = rng.random(len(strata), np.float32) * np.sqrt(counts, dtype=np.float32)
        selected = np.flatnonzero(rank_within_class(strata, ranks) < self.max_blocks_per_stratum)
        if not len(selected):
            return {}
        return {
            "corner": np.column_stack([ys[selected], xs[selected]]) * side,
            "label": np.array(names)[by_area[strata[selected] // 2]],
            "border": strata[selected] % 2 == 1,
            STRATUM_SIZE: counts[selected],
            "rank": ranks[selected],
        }

    def reduce_table(self, table: FeatureTable, training_set: TrainingSet) -> FeatureTable:
        """Keep a stratified sample, sorted by rank so that the image order does not matter."""
        if not table:
            return table
        budget = _compute_block_budget(training_set)
        rows = sample_balanced(compute_strata(table), budget, table["rank"])
        return take_rows(table, rows[np.argsort(table["rank"][rows])])

    def finalize_table(
        self,
        new_rows: FeatureTable,
        base_set: TrainingSet | None,
        retained_rows: FeatureTable,
        training_set: TrainingSet,
    ) -> FeatureTable:
        """Reduce the retained and the new rows together, with the columns that both have."""
        if base_set and not base_set.tables.get(self.stage_name):
            return {}  # a refiner fitted on the new images alone would degrade the old ones
        if not (retained_rows and new_rows):
            return new_rows or (retained_rows if self.max_blocks_per_stratum else {})
        columns = [name for name in retained_rows if name in new_rows]
        tables = [{name: table[name] for name in columns} for table in (retained_rows, new_rows)]
        return self.reduce_table(concatenate_tables(tables), training_set)


def hash_class_name(name: str) -> int:
    """Return a class's value in the `pixel_classes` column, where 0 means unlabeled."""
    return compute_stable_hash(name) % (2**31 - 1) + 1


def compute_strata(blocks: FeatureTable) -> np.ndarray:
    """Return each block's stratum: twice the index of its class, plus 1 on a border."""
    return 2 * np.unique(blocks["label"], return_inverse=True)[1] + blocks["border"]


def _compute_block_budget(training_set: TrainingSet) -> int:
    class_count = len(training_set.palette.class_ids)
    return min(max(_BLOCKS_PER_CLASS * class_count, _MIN_BLOCKS), _MAX_BLOCKS)


def _floor_power_of_two(value: int) -> int:
    """Round a quota, so that it seldom changes as images are added and cached rows stay valid."""
    return 1 << value.bit_length() - 1


def _apply_pseudo_masks(
    annotated: AnnotatedImage, mask_generator: PseudoMaskGenerator
) -> list[Annotation]:
    """Return the annotations, with each box replaced by its SAM mask if it has one."""
    masks = mask_generator.generate_masks(annotated)
    pairs = zip(annotated.annotations, annotated.annotation_ids, strict=True)
    return [replace(a, region=masks.get(annotation_id, a.region)) for a, annotation_id in pairs]


def _compute_valid_fractions(image: Picture, shape: tuple[int, int]) -> np.ndarray:
    """Return the fraction that is not nodata, for each cell of a grid that spans `image`."""
    if (is_valid := image.read_valid_mask()) is None:
        return np.ones(shape, np.float32)
    levels = cv2.resize(is_valid * np.uint8(255), shape[::-1], interpolation=cv2.INTER_AREA)
    return levels / np.float32(255)


def _has_implicit_background(annotated: AnnotatedImage) -> bool:
    """Return whether unannotated pixels are background, as opposed to unknown."""
    has_semantic_masks = any(annotation.is_semantic_mask for annotation in annotated.annotations)
    return annotated.is_fully_annotated and not has_semantic_masks


def _gather_features(
    extractor: FeatureExtractor,
    image: Picture,
    window: EncoderWindow,
    ys: np.ndarray,
    xs: np.ndarray,
    transform: Callable[[np.ndarray], np.ndarray] = lambda feature_map: feature_map,
) -> np.ndarray:
    """Return the features of patches (`ys`, `xs`), each from the tile with the most context."""

    def is_inside(box: Box) -> np.ndarray:
        return (xs >= box[0]) & (ys >= box[1]) & (xs < box[2]) & (ys < box[3])

    features, best_weights = np.empty(0, np.float32), np.full(len(ys), -1.0)
    for tile in extractor.iter_tiles(image, window, lambda box: bool(is_inside(box).any())):
        feature_map = transform(tile.feature_map)
        if not features.size:
            features = np.empty((len(ys), feature_map.shape[2]), np.float32)
        rows = np.flatnonzero(is_inside(tile.patch_box))
        y, x = ys[rows] - tile.patch_box[1], xs[rows] - tile.patch_box[0]
        is_better = tile.weights[y, x] > best_weights[rows]
        features[rows[is_better]] = feature_map[y[is_better], x[is_better]]
        best_weights[rows[is_better]] = tile.weights[y[is_better], x[is_better]]
    return features


def _interpolate_features(
    extractor: FeatureExtractor, image: Picture, window: EncoderWindow, points: np.ndarray
) -> np.ndarray:
    """Sample the feature map bilinearly at `points`, (y, x) as fractions of the image's size."""
    shape = np.array(extractor.get_feature_map_shape(window))
    positions = (points * shape - 0.5).clip(0, shape - 1)
    corners = np.floor(positions).astype(int) + np.array([[[0, 0]], [[0, 1]], [[1, 0]], [[1, 1]]])
    weights = (1 - np.abs(positions - corners)).prod(axis=2).astype(np.float32)
    ys, xs = np.minimum(corners, shape - 1).reshape(-1, 2).T
    features = _gather_features(extractor, image, window, ys, xs).reshape(4, len(points), -1)
    return np.einsum("cp,cpd->pd", weights, features)
