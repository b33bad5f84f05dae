"""Classification examples: sampling their descriptors, and grouping them for cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sightword.datasets import BACKGROUND
from sightword.features.extractor import FeatureExtractor
from sightword.images.geometry import (
    Box,
    Region,
    Size,
    compute_box_area,
    expand_box,
    intersect_boxes,
)
from sightword.images.image import encode_thumbnail
from sightword.tasks.classification.near_duplicates import (
    compute_perceptual_hash,
    merge_similar_groups,
)
from sightword.tasks.nodata import exclude_nodata
from sightword.training.annotations import (
    AnnotatedImage,
    ClassView,
    ImageAnnotations,
    StoredAnnotation,
    collect_class_views,
    compute_annotation_id,
    get_validation_units,
)
from sightword.training.table import (
    ANNOTATION_ID,
    IMAGE_KEY,
    FeatureTable,
    concatenate_tables,
    make_ragged_column,
)
from sightword.training.training_set import FeatureSampler, TrainingSet

_LOOSE_BOX_MARGIN = 0.12  # fraction by which a hand-drawn box may overshoot on each side
_NEGATIVE_BOXES_PER_SCENE = 3
_MIN_BACKGROUND_FRACTION = 0.9  # of a negative box in a partly annotated scene
_MAX_PLACEMENT_ATTEMPTS = 60  # per scene
_ATTEMPTS_PER_SIZE = 15  # then the negative boxes are halved, to fit between the objects

# Stored column names.
_IS_NEGATIVE = "contrast"
_PERCEPTUAL_HASH = "likeness"


@dataclass(frozen=True, eq=False)
class TaughtExample:
    """An annotated training region with its features.

    Attributes:
        annotation: The class, view and region.
        image: The record of the image that contains it.
        descriptor: (D,) float16.
        box_descriptors: (k, D) for a tight and a loose box around a mask. k may be 0.
        perceptual_hash: That of the image, for finding near-duplicates.
        thumbnail: JPEG bytes. Empty unless the setting `thumbnails` is on.
    """

    annotation: StoredAnnotation
    image: ImageAnnotations
    descriptor: np.ndarray
    box_descriptors: np.ndarray
    perceptual_hash: np.ndarray
    thumbnail: bytes

    @property
    def label(self) -> str:
        """The class name."""
        return self.annotation.class_name

    @property
    def view(self) -> str | None:
        """The view, or None."""
        return self.annotation.view

    @property
    def box(self) -> Box:
        """(x0, y0, x1, y1) in image pixels."""
        return self.annotation.box

    @property
    def file(self) -> str:
        """The image's name in its dataset."""
        return self.image.file


@dataclass(frozen=True)
class ExampleSampler(FeatureSampler):
    """Samples one row for each annotation, and for each negative (background) box."""

    stores_thumbnails: bool
    max_windows: int  # encoded per image: a hundred small objects cannot each have a window
    adds_negatives: bool  # a single class needs background examples to be classified against

    def sample_image(self, extractor: FeatureExtractor, annotated: AnnotatedImage) -> FeatureTable:
        """Compute the descriptors of the regions of one image, and of boxes around its masks."""
        image, annotations = annotated.image, annotated.annotations
        needs_negatives = self.adds_negatives and (
            annotated.is_fully_annotated or annotated.background_region is not None
        )
        is_valid = image.read_valid_mask()
        negatives = _sample_negative_boxes(annotated, is_valid) if needs_negatives else []
        regions = [annotation.region for annotation in annotations] + negatives
        if not regions:
            return {}
        # A scribble's bounding box mostly covers other classes, so it is not an example.
        box_groups = [
            []
            if extractor.scale_config.uses_crops
            or annotation.is_crowd
            or (annotation.is_semantic_mask and annotated.record.has_scribbles)
            else _make_enclosing_boxes(annotation.region, image.size)
            for annotation in annotations
        ] + [[] for _ in negatives]
        all_regions = regions + [box for group in box_groups for box in group]
        all_regions = [exclude_nodata(region, is_valid) or region for region in all_regions]
        descriptors = extractor.compute_descriptors(image, all_regions, self.max_windows)
        descriptors = descriptors.astype(np.float16)
        ends = np.cumsum([len(group) for group in box_groups])
        jpegs = [encode_thumbnail(image, r) if self.stores_thumbnails else b"" for r in regions]
        negative_ids = [compute_annotation_id(image.digest, box) for box in negatives]
        return {
            ANNOTATION_ID: np.array(annotated.annotation_ids + negative_ids),
            "box": np.array([region.box for region in regions], np.int32),
            _IS_NEGATIVE: np.arange(len(regions)) >= len(annotations),
            "descriptor": descriptors[: len(regions)],
            "box_descriptors": make_ragged_column(np.split(descriptors[len(regions) :], ends[:-1])),
            _PERCEPTUAL_HASH: np.tile(compute_perceptual_hash(image), (len(regions), 1)),
            "thumbnail": make_ragged_column([np.frombuffer(jpeg, np.uint8) for jpeg in jpegs]),
        }

    def finalize_table(
        self,
        new_rows: FeatureTable,
        base_set: TrainingSet | None,
        retained_rows: FeatureTable,
        training_set: TrainingSet,
    ) -> FeatureTable:
        """Concatenate the rows. Retained crop descriptors are converted if scenes were added."""
        extractor = training_set.extractor
        used_crops = base_set and base_set.extractor.scale_config.uses_crops
        if retained_rows and used_crops and not extractor.scale_config.uses_crops:
            rows = retained_rows["descriptor"].astype(np.float32)
            rows = extractor.encoder.convert_to_scene_descriptors(rows).astype(np.float16)
            no_boxes = make_ragged_column([rows[:0]] * len(rows))
            retained_rows = retained_rows | {"descriptor": rows, "box_descriptors": no_boxes}
        return concatenate_tables([retained_rows, new_rows])


def _make_enclosing_boxes(region: Region, size: Size) -> list[Region]:
    if region.is_box:
        return []
    return [Region(region.box), Region(expand_box(region.box, _LOOSE_BOX_MARGIN)).clip(size)]


def _sample_negative_boxes(annotated: AnnotatedImage, is_valid: np.ndarray | None) -> list[Region]:
    """Return a few random boxes, of the objects' sizes, that intersect no object or nodata."""
    width, height = annotated.image.size
    objects = [annotation.region for annotation in annotated.annotations]
    rng = np.random.default_rng(compute_annotation_id(annotated.image.digest, None))
    sizes = [region.size for region in objects] or [(width // 3, height // 3)]
    negatives: list[Region] = []
    background = annotated.background_region
    for attempt in range(_MAX_PLACEMENT_ATTEMPTS):
        halvings = attempt // _ATTEMPTS_PER_SIZE
        box_width, box_height = (max(side >> halvings, 1) for side in sizes[attempt % len(sizes)])
        x, y = (int(rng.integers(limit + 1)) for limit in (width - box_width, height - box_height))
        box = (x, y, x + box_width, y + box_height)
        if is_valid is not None and not is_valid[y : box[3], x : box[2]].all():
            continue
        if background and background.rasterize(box).mean() < _MIN_BACKGROUND_FRACTION:
            continue
        if not any(compute_box_area(intersect_boxes(box, region.box)) for region in objects):
            negatives.append(Region(box))
        if len(negatives) == _NEGATIVE_BOXES_PER_SCENE:
            break
    return negatives


def build_examples(training_set: TrainingSet, table: FeatureTable) -> list[TaughtExample]:
    """Join the annotations with their features.

    Args:
        training_set: Holds the annotations.
        table: The classification table.

    Returns:
        One example per annotation, in image order, then the negative boxes if there is one class.
    """
    keys = list(zip(table[IMAGE_KEY].tolist(), table[ANNOTATION_ID].tolist(), strict=True))
    rows = {key: row for row, key in enumerate(keys)}
    entries = [
        (annotation, image, rows[image.key, annotation.annotation_id])
        for image in training_set.images
        for annotation in image.annotations
    ]
    if len(collect_class_views(training_set.images)) == 1:
        images = {image.key: image for image in training_set.images}
        for row in np.flatnonzero(table[_IS_NEGATIVE]).tolist():
            (image_key, annotation_id), box = keys[row], tuple(table["box"][row].tolist())
            annotation = StoredAnnotation(BACKGROUND, None, box, annotation_id)
            entries.append((annotation, images[image_key], row))
    descriptors, boxes, hashes, jpegs = (
        table[name] for name in ("descriptor", "box_descriptors", _PERCEPTUAL_HASH, "thumbnail")
    )
    return [
        TaughtExample(annotation, image, descriptors[i], boxes[i], hashes[i], jpegs[i].tobytes())
        for annotation, image, i in entries
    ]


def index_class_views(examples: Sequence[TaughtExample]) -> tuple[list[ClassView], np.ndarray]:
    """Assign an integer ID to each (class, view) pair.

    Args:
        examples: N examples.

    Returns:
        The distinct pairs, sorted, and each example's index (N,) among them.
    """
    pairs = [(example.label, example.view) for example in examples]
    class_views = sorted(set(pairs), key=lambda pair: (pair[0], pair[1] or ""))
    ids = {class_view: index for index, class_view in enumerate(class_views)}
    return class_views, np.array([ids[pair] for pair in pairs])


def stack_descriptors(
    examples: Sequence[TaughtExample], with_boxes: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Stack the examples' descriptors into a matrix.

    Args:
        examples: The examples.
        with_boxes: Append their `box_descriptors`.

    Returns:
        The descriptors (N, D) float32, and the index (N,) of each row's example.
    """
    rows = [example.descriptor[None] for example in examples]
    rows += [example.box_descriptors for example in examples] if with_boxes else []
    example_indices = np.repeat(np.arange(len(rows)) % len(examples), [len(row) for row in rows])
    return np.concatenate(rows, dtype=np.float32), example_indices


def group_near_duplicates(examples: Sequence[TaughtExample]) -> np.ndarray:
    """Group the examples that come from one file or from near-duplicate images.

    Args:
        examples: N examples.

    Returns:
        (N,) group IDs.
    """
    _, first, image_indices = np.unique(
        [example.image.digest for example in examples], return_index=True, return_inverse=True
    )
    hashes = np.array([examples[index].perceptual_hash for index in first])
    return merge_similar_groups(hashes, _group_by_file(examples)[first])[image_indices]


def assign_validation_groups(examples: Sequence[TaughtExample]) -> np.ndarray:
    """Return `group_near_duplicates`, but split a group that only shares a fixed background.

    Such a group contains most of the files, and more than one class if there are several.
    """
    groups = group_near_duplicates(examples)
    _, first, files = np.unique(_group_by_file(examples), return_index=True, return_inverse=True)
    sizes, labels = np.bincount(groups[first]), np.array([example.label for example in examples])
    in_largest = groups == sizes.argmax()
    is_mixed = len(set(labels[in_largest])) >= min(len(set(labels)), 2)
    if is_mixed and 2 * sizes.max() > len(first):
        return np.where(in_largest, len(sizes) + files, groups)
    return groups


def _group_by_file(examples: Sequence[TaughtExample]) -> np.ndarray:
    units = get_validation_units(example.image for example in examples)
    return np.unique([units[e.image.digest] for e in examples], return_inverse=True)[1]
