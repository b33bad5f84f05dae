"""Annotations as a model stores them, apart from any features, and how new ones update old ones."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
import xxhash

from sightword.datasets import (
    Annotation,
    Instance,
    are_scribbles,
    extract_instances,
    find_connected_components,
)
from sightword.images import Picture
from sightword.images.geometry import (
    Box,
    Region,
    Size,
    compute_box_area,
    compute_region_iou,
    get_box_size,
    paint_regions,
)

ClassView = tuple[str, str | None]  # a class name, and one of its views

_SAME_OBJECT_IOU = 0.5  # from this IoU, a new annotation replaces an old one of the same class
_RELABELED_OBJECT_IOU = 0.8  # higher, as objects of different classes (rider, bicycle) may overlap
_OVERPAINTED_FRACTION = 0.5  # of a mask component: from this, the remainder is dropped as a rim


@dataclass(frozen=True)
class StoredAnnotation:
    """An `Annotation` in compact, hashable form.

    Attributes:
        class_name: The class.
        view: The view of that class, or None.
        box: (x0, y0, x1, y1) in image pixels.
        annotation_id: A hash of the image and the region, by which table rows refer to it.
        compressed_mask: The zlib-compressed bits of the mask within `box`; empty for a box.
        is_semantic_mask: The region covers a class, not one instance.
        is_crowd: The region covers several instances that are not separated.
        is_mask_missing: Loaded from format 1, which stored a mask's features but not the mask.
        is_point: The user marked only the object's center, so the size of `box` is an estimate.
    """

    class_name: str
    view: str | None
    box: Box
    annotation_id: int
    compressed_mask: bytes = b""
    is_semantic_mask: bool = False
    is_crowd: bool = False
    is_mask_missing: bool = False
    is_point: bool = False

    @classmethod
    def from_annotation(cls, annotation: Annotation, digest: str) -> StoredAnnotation:
        """Compress `annotation` of the image whose content digest is `digest`."""
        region, compressed_mask = annotation.region, b""
        if not region.is_box:
            region = Region(region.box, bitmap=region.mask())  # rasterizes polygons only once
            compressed_mask = zlib.compress(np.packbits(region.mask()).tobytes(), 1)
        annotation_id = compute_annotation_id(digest, region)
        flags = annotation.is_semantic_mask, annotation.is_crowd
        return cls(
            annotation.label,
            annotation.view,
            region.box,
            annotation_id,
            compressed_mask,
            *flags,
            is_point=region.is_point,
        )

    @property
    def region(self) -> Region:
        """The region, decompressed on each access."""
        if not self.compressed_mask:
            return Region(self.box)
        bits = np.frombuffer(zlib.decompress(self.compressed_mask), np.uint8)
        mask = np.unpackbits(bits, count=compute_box_area(self.box)).view(bool)
        return Region(self.box, bitmap=mask.reshape(get_box_size(self.box)[::-1]))

    def to_annotation(self) -> Annotation:
        """Return the decompressed annotation."""
        flags = self.is_semantic_mask, self.is_crowd
        return Annotation(self.class_name, self.region, self.view, *flags)


@dataclass(frozen=True)
class ImageAnnotations:
    """The record of one training image: its identity and annotations, without pixels.

    Attributes:
        digest: A hash of the image's content.
        file: The image's name in its dataset.
        size: (width, height) in pixels.
        annotations: Its annotations, without duplicates.
        is_crop: The whole image is one example.
        is_fully_annotated: Every object is annotated, so the remainder is background.
        pixel_size_meters: The physical pixel size, if the file specifies one.
        stack_digest: Shared by the planes of one stack or video; otherwise empty.
        inferred_background: The area that surely holds no object, in an image that training found
            to be partially annotated. It is only needed for sampling, and is not saved.
    """

    digest: str
    file: str
    size: Size
    annotations: tuple[StoredAnnotation, ...]
    is_crop: bool = False
    is_fully_annotated: bool = False
    pixel_size_meters: float | None = None
    stack_digest: str = ""
    inferred_background: StoredAnnotation | None = None

    @cached_property
    def key(self) -> int:
        """A 63-bit hash that identifies the record. An image may be both a crop and a scene."""
        return compute_stable_hash(self.digest, self.is_crop)

    @cached_property
    def has_scribbles(self) -> bool:
        """Whether the semantic masks are sparse brush strokes."""
        return are_scribbles([a.region for a in self.annotations if a.is_semantic_mask], self.size)

    @property
    def usable_annotations(self) -> list[StoredAnnotation]:
        """The annotations whose region is known, so that features can be extracted."""
        return [annotation for annotation in self.annotations if not annotation.is_mask_missing]

    def decode_annotations(self) -> list[Annotation]:
        """Return `usable_annotations`, decompressed."""
        return [annotation.to_annotation() for annotation in self.usable_annotations]

    # These two are cached because the studio calls `fit_scale_config` after each edit.

    @cached_property
    def object_sizes(self) -> list[tuple[str, float]]:
        """Each object's class and size in pixels. A scribble is about as long as its object."""
        sizes = []
        for instance in extract_instances(self.decode_annotations(), self.has_scribbles):
            if self.has_scribbles:
                lengths = [max(part.size) for part in find_connected_components(instance.region)]
                sizes.append((instance.label, float(np.average(lengths, weights=lengths))))
            elif not instance.is_ignored:
                sizes.append((instance.label, instance.size))
        return sizes

    @cached_property
    def mask_thicknesses(self) -> list[tuple[str, float]]:
        """Each semantic mask's class and thickness in pixels. Scribbles show only the brush's."""
        masks = (a for a in self.annotations if a.is_semantic_mask and not self.has_scribbles)
        return [(mask.class_name, _compute_thickness(mask.region)) for mask in masks]


class AnnotatedImage:
    """An open image with its decoded annotations, shared by all samplers that process it.

    Args:
        image: The pixels.
        record: The stored annotations of `image`.
    """

    def __init__(self, image: Picture, record: ImageAnnotations) -> None:
        self.image, self.record = image, record
        self.annotations = record.decode_annotations()
        self.annotation_ids = [annotation.annotation_id for annotation in record.usable_annotations]
        self.box_masks: dict[int, Region] | None = None  # SAM's masks, cached by annotation ID
        has_all_regions = len(self.annotation_ids) == len(record.annotations)
        self.is_fully_annotated = record.is_fully_annotated and has_all_regions

    @cached_property
    def background_region(self) -> Region | None:
        """The unannotated area that is background, if the image is not fully annotated."""
        background = self.record.inferred_background
        return background.region if background else None

    @cached_property
    def instances(self) -> list[Instance]:
        """The individual objects in the annotations."""
        return extract_instances(self.annotations, self.record.has_scribbles)


def compute_stable_hash(*values: object) -> int:
    """Compute a hash that is the same in every process.

    Args:
        *values: Hashed by their `str`.

    Returns:
        A non-negative integer that fits an int64.
    """
    return xxhash.xxh3_64_intdigest(":".join(map(str, values)).encode()) >> 1


def compute_annotation_id(digest: str, region: Region | None) -> int:
    """Compute the ID by which table rows refer to a region of an image.

    Args:
        digest: The image's content digest.
        region: The region, or None for the unannotated remainder of the image.

    Returns:
        A stable hash. It does not depend on the class, so relabeling keeps it.
    """
    return compute_stable_hash(digest, region and region.digest)


def collect_class_views(images: Iterable[ImageAnnotations]) -> set[ClassView]:
    """Return the distinct (class name, view) pairs.

    Args:
        images: The records whose annotations are read.
    """
    return {(a.class_name, a.view) for image in images for a in image.annotations}


def get_validation_units(images: Iterable[ImageAnnotations]) -> dict[str, str]:
    """Group images that cross-validation must hold out together.

    Args:
        images: The training records.

    Returns:
        A group ID for each image digest. The planes of a file share one, unless all images come
        from the same file.
    """
    files = {image.digest: image.stack_digest or image.digest for image in images}
    return files if len(set(files.values())) > 1 else {digest: digest for digest in files}


def sample_images(images: Iterable[ImageAnnotations], count: int) -> list[ImageAnnotations]:
    """Take a pseudo-random sample that does not depend on the order of the input.

    Args:
        images: The training records.
        count: The maximum sample size.

    Returns:
        The records with the lowest keys.
    """
    return sorted(images, key=lambda image: image.key)[:count]


def _compute_thickness(region: Region) -> float:
    """Return about 4 * area / perimeter: a disc's diameter, or twice a long band's width."""
    mask = np.ascontiguousarray(region.mask()).view(np.uint8)
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return 4 * region.area / (4 + sum(cv2.arcLength(contour, True) for contour in contours))


def unite_annotations(first: ImageAnnotations, second: ImageAnnotations) -> ImageAnnotations:
    """Return the union of two records, for an image that occurs twice in one dataset."""
    annotations = tuple(dict.fromkeys(first.annotations + second.annotations))
    is_fully_annotated = first.is_fully_annotated or second.is_fully_annotated
    return replace(first, annotations=annotations, is_fully_annotated=is_fully_annotated)


def update_annotations(old: ImageAnnotations, new: ImageAnnotations) -> ImageAnnotations:
    """Return the annotations of `new`, plus those parts of `old` that they do not replace."""
    added = [annotation for annotation in new.annotations if annotation not in old.annotations]
    added_components = [(a.class_name, part) for a in added for part in _split_components(a)]
    added_masks = [annotation.region for annotation in added if annotation.is_semantic_mask]
    new_ids = {annotation.annotation_id for annotation in new.annotations}
    retained = []
    for annotation in old.annotations:
        if annotation in new.annotations:
            retained.append(annotation)
        elif annotation.annotation_id not in new_ids and (
            remainder := _subtract_additions(annotation, added_components, added_masks, old.digest)
        ):
            retained.append(remainder)
    is_fully_annotated = old.is_fully_annotated or new.is_fully_annotated
    return replace(
        old,
        annotations=(*retained, *added),
        is_fully_annotated=is_fully_annotated,
        inferred_background=None if added else old.inferred_background,
    )


def _split_components(annotation: StoredAnnotation) -> list[Region]:
    if annotation.is_semantic_mask and annotation.compressed_mask:
        return find_connected_components(annotation.region)
    return [annotation.region]


def _subtract_additions(
    old: StoredAnnotation,
    added_components: Sequence[tuple[str, Region]],
    added_masks: Sequence[Region],
    digest: str,
) -> StoredAnnotation | None:
    """Return what remains of `old`. Only a semantic mask can be replaced in part."""

    def is_replaced(component: Region) -> bool:
        return any(
            compute_region_iou(component, added)
            >= (_SAME_OBJECT_IOU if old.class_name == class_name else _RELABELED_OBJECT_IOU)
            for class_name, added in added_components
        )

    if not old.is_semantic_mask or old.is_mask_missing:
        return None if is_replaced(old.region) else old
    remainders = []
    for component in _split_components(old):
        remainder = component.mask() & ~_rasterize_union(added_masks, component.box)
        min_area = (1 - _OVERPAINTED_FRACTION) * component.area
        if remainder.sum() > min_area and not is_replaced(component):
            remainders.append(Region(component.box, bitmap=remainder))
    mask = _rasterize_union(remainders, old.box)
    if mask.sum() == old.region.area:
        return old
    if not mask.any():
        return None
    region = Region.from_mask(mask, old.box[:2])
    return StoredAnnotation.from_annotation(replace(old.to_annotation(), region=region), digest)


def _rasterize_union(regions: Sequence[Region], box: Box) -> np.ndarray:
    mask = np.zeros(get_box_size(box)[::-1], bool)
    paint_regions(mask, ((region, True) for region in regions), origin=box[:2])
    return mask
