"""The format-independent model of labeled data: samples, annotations and object instances."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import numpy as np

from sightword.images import ImageSource, Picture, PlaneRef, ValueRange
from sightword.images.channels import compute_dataset_range
from sightword.images.color import BACKGROUND, Color
from sightword.images.geometry import Region, Size, compute_box_area

# A smaller connected component is annotation noise, unless the others of its class are as small.
MIN_COMPONENT_PIXELS = 100
_MIN_COMPONENT_FRACTION = 0.1  # of the area-weighted mean area of the components
_MIN_CONVEX_SOLIDITY = 0.97  # area / convex hull area, from which a component counts as convex
_MIN_CONVEX_FRACTION = 0.4  # of a class's components, from which the others may be touching objects
_MIN_PEAK_PROMINENCE = 0.02  # of the median radius; a lower distance peak is no watershed marker
_MIN_SPLIT_AREA_FRACTION = (
    0.15  # of the median object area, for an object that watershed splits off
)

_MAX_SCRIBBLE_COVERAGE = 0.3  # fraction of the image area
_MAX_SCRIBBLE_THICKNESS = 0.08  # fraction of the image's longer side
_MIN_SCRIBBLE_ELONGATION = 3  # length / maximum thickness
_MIN_SCRIBBLE_FRACTION = 0.75  # of the labeled pixels; the rest may be dots

type Annotator = Callable[[Picture], Sequence[Annotation]]


@dataclass(frozen=True)
class Annotation:
    """One labeled region.

    Attributes:
        label: Class name.
        region: Non-empty region inside the image.
        view: Name of the view of the class, if any.
        is_semantic_mask: Whether `region` holds all labeled pixels of the class, not one object.
        is_crowd: Whether `region` encloses many objects, as with COCO's `iscrowd`.
    """

    label: str
    region: Region
    view: str | None = None
    is_semantic_mask: bool = False
    is_crowd: bool = False


@dataclass(frozen=True)
class Sample:
    """One image and its annotations.

    Attributes:
        image: Image source; a `PlaneRef` for one plane of a stack or a video.
        name: Name for messages and reports, relative to the dataset root.
        annotate: Returns the annotations for the opened image. It is called on each use, so
            that masks need not stay in memory.
        is_fully_annotated: Whether every object is annotated, so other pixels are background.
        is_crop: Whether the whole image is one example of a class.
        is_completeness_explicit: Whether the label file states `is_fully_annotated`. Otherwise
            its format only implies it.
        class_aliases: The class of each name from `annotate` that is not a class itself.
    """

    image: ImageSource
    name: str
    annotate: Annotator
    is_fully_annotated: bool = False
    is_crop: bool = False
    is_completeness_explicit: bool = False
    class_aliases: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def image_name(self) -> str | None:
        """Name for messages about an in-memory image; None for a file, which has a path."""
        return None if is_file_source(self.image) else self.name

    def open(self, value_range: ValueRange | None = None) -> tuple[Picture, Sequence[Annotation]]:
        """Open the image and compute its annotations.

        Args:
            value_range: Range that 16-bit or float pixel values are normalized from.

        Returns:
            The image and its annotations.

        Raises:
            ImageError: If the image cannot be opened.
            DataError: If the labels are invalid or do not match the image.
        """
        image = Picture(self.image, value_range, self.image_name)
        return image, self.read_annotations(image)

    def read_annotations(self, image: Picture) -> Sequence[Annotation]:
        """Compute the annotations, with their final class names and without nodata pixels.

        Args:
            image: The opened `image` of this sample.

        Returns:
            The annotations that have a valid pixel. A box shrinks to the bounds of its valid
            pixels and remains a box, and a crop remains the whole image.

        Raises:
            DataError: If the labels are invalid or do not match the image.
        """
        annotations = self.annotate(image)
        if aliases := self.class_aliases:
            annotations = [replace(a, label=aliases.get(a.label, a.label)) for a in annotations]
        if self.is_crop or not annotations or (is_valid := image.read_valid_mask()) is None:
            return annotations
        return list(_exclude_nodata(annotations, is_valid))


def _exclude_nodata(
    annotations: Sequence[Annotation], is_valid: np.ndarray
) -> Iterator[Annotation]:
    for annotation in annotations:
        x0, y0, x1, y1 = (region := annotation.region).box
        window = is_valid[y0:y1, x0:x1]
        if window.all():
            yield annotation
        elif (mask := window & region.mask()).any():
            valid_region = Region.from_mask(mask, (x0, y0))
            is_box = region.is_box and not annotation.is_semantic_mask
            yield replace(annotation, region=Region(valid_region.box) if is_box else valid_region)


@dataclass
class Dataset:
    """Labeled samples, and how they were read.

    Attributes:
        samples: One sample for each labeled image or plane.
        source: Path or description of the data, for messages.
        dataset_format: Name of the label format, such as "coco".
        split: "train", "val" or "test" if `samples` is one split of the data.
        skipped: One line for each file or shape that was not used, with the reason.
        available_splits: All splits that the data has.
        class_numbers: Mask value of each class, so that predicted masks can match the input.
        class_colors: Mask color of each class, for the same purpose.
        refused_samples: The images that a model sorted as unknown. They are only displayed.
    """

    samples: list[Sample]
    source: str = "examples in memory"
    dataset_format: str = "examples"
    split: str | None = None
    skipped: list[str] = field(default_factory=list)
    available_splits: tuple[str, ...] = ()
    class_numbers: dict[str, int] = field(default_factory=dict)
    class_colors: dict[str, Color] = field(default_factory=dict)
    refused_samples: list[Sample] = field(default_factory=list)

    def compute_value_range(self) -> ValueRange | None:
        """Compute the intensity range that the 16-bit or float images have in common.

        Returns:
            The range, or None for 8-bit data.
        """
        return compute_dataset_range([sample.image for sample in self.samples])


@dataclass(frozen=True)
class Example:
    """A labeled image, or a labeled box, polygon, mask or point in it, held in memory.

    Args:
        image: A path, a PIL image, an array, a plane, or all `Planes` of a stack.
        label: Class name, or "class/view".
        view: Name of the view of the class.
        box: (x0, y0, x1, y1) in pixels. Pass at most one of `box`, `polygon`, `mask` and `point`.
        polygon: Sequence of (x, y) vertices in pixels.
        mask: Array of shape (height, width), or (*planes, height, width) for `Planes`, that is
            nonzero on the labeled pixels.
        point: (x, y) of an object's center, in pixels. Training estimates the object's size.
    """

    image: ImageSource | Picture
    label: str
    view: str | None = None
    box: Any = None
    polygon: Any = None
    mask: Any = None
    point: Any = None


@dataclass(frozen=True)
class WholeImageAnnotator:
    """An `Annotator` that labels the whole image.

    Attributes:
        label: Class name.
        view: Name of the view of the class, if any.
    """

    label: str
    view: str | None = None

    def __call__(self, image: Picture) -> list[Annotation]:
        return [Annotation(self.label, Region.from_image_size(image.size), self.view)]


@dataclass(frozen=True)
class Instance:
    """One object, as training and evaluation count it.

    Attributes:
        label: Class name.
        region: Pixels or box of the object.
        annotation_index: Index of the annotation that it comes from.
        is_ignored: Whether it is a crowd, a scribble or noise, and so not the extent of one object.
    """

    label: str
    region: Region
    annotation_index: int
    is_ignored: bool = False

    @property
    def size(self) -> float:
        """Square root of the bounding box area, in pixels."""
        return math.sqrt(compute_box_area(self.region.box))


def is_file_source(source: object) -> bool:
    """Return whether an image source is a path, or a plane of a file with a path."""
    return isinstance(source.file if isinstance(source, PlaneRef) else source, str | os.PathLike)


def extract_instances(
    annotations: Sequence[Annotation], has_scribbles: bool = False
) -> list[Instance]:
    """Convert annotations to object instances.

    Args:
        annotations: Annotations of one image.
        has_scribbles: Whether its semantic masks are scribbles, which are not split into objects.

    Returns:
        One instance for each annotation, or each object in a semantic mask. Background has none.
    """
    instances = []
    for index, annotation in enumerate(annotations):
        label, region = annotation.label, annotation.region
        if label == BACKGROUND:
            continue
        if not annotation.is_semantic_mask or has_scribbles:
            is_ignored = annotation.is_crowd or annotation.is_semantic_mask
            instances.append(Instance(label, region, index, is_ignored))
            continue
        components = find_connected_components(region)
        areas = np.array([component.area for component in components])
        mean_area = np.average(areas, weights=areas)
        min_area = min(MIN_COMPONENT_PIXELS, _MIN_COMPONENT_FRACTION * mean_area)
        noise = [component for component in components if component.area < min_area]
        objects = _split_touching_objects([c for c in components if c.area >= min_area])
        instances += [Instance(label, item, index) for item in objects]
        instances += [Instance(label, item, index, is_ignored=True) for item in noise]
    return instances


def find_connected_components(region: Region) -> list[Region]:
    """Split a region into its 8-connected components.

    Args:
        region: Any region.

    Returns:
        One bitmap region for each component, in image coordinates.
    """
    mask = np.ascontiguousarray(region.mask()).view(np.uint8)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
    left, top = region.box[:2]
    return [
        Region.from_mask(labels[y : y + height, x : x + width] == index, (left + x, top + y))
        for index, (x, y, width, height, _) in enumerate(stats.tolist())
        if index
    ]


def _split_touching_objects(components: list[Region]) -> list[Region]:
    """If enough components of a class are convex, split the others by watershed."""
    if len(components) < 3:
        return components
    convex = {c for c in components if _compute_solidity(c) >= _MIN_CONVEX_SOLIDITY}
    if len(convex) < _MIN_CONVEX_FRACTION * len(components):
        return components
    median_area = float(np.median([component.area for component in convex]))
    return [
        region
        for component in components
        for region in (
            [component] if component in convex else _split_by_watershed(component, median_area)
        )
    ]


def _compute_solidity(region: Region) -> float:
    mask = np.ascontiguousarray(region.mask()).view(np.uint8)
    contour = max(cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0], key=len)
    hull_area = cv2.contourArea(cv2.convexHull(contour))
    aliasing_area = cv2.arcLength(contour, True) / 8  # the area that a pixelated edge loses
    return (cv2.contourArea(contour) + aliasing_area) / hull_area if hull_area else 1.0


def _split_by_watershed(component: Region, median_area: float) -> list[Region]:
    """Split `component` by watershed from the peaks of its distance transform."""
    from skimage.morphology import local_maxima, reconstruction
    from skimage.segmentation import watershed

    mask, radius = np.pad(component.mask(), 1), math.sqrt(median_area / math.pi)
    distance = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    distance = cv2.GaussianBlur(distance, (0, 0), 1)
    peaks = local_maxima(reconstruction(distance - _MIN_PEAK_PROMINENCE * radius, distance)) & mask
    peaks &= distance >= min(math.sqrt(_MIN_SPLIT_AREA_FRACTION) * radius, distance.max())
    label_count, markers = cv2.connectedComponents(peaks.view(np.uint8))
    if label_count < 3:
        return [component]
    labels = watershed(-distance, markers, connectivity=2, mask=mask)
    origin = component.box[0] - 1, component.box[1] - 1
    return [Region.from_mask(labels == label, origin) for label in range(1, label_count)]


def are_scribbles(regions: Sequence[Region], image_size: Size) -> bool:
    """Test whether semantic masks are scribbles, as opposed to dense masks.

    Args:
        regions: The labeled pixels of each class in one image.
        image_size: (width, height) in pixels.

    Returns:
        True if the regions are thin and elongated, and leave most of the image unlabeled.
    """
    area = sum(region.area for region in regions)
    if not area or area > _MAX_SCRIBBLE_COVERAGE * image_size[0] * image_size[1]:
        return False
    max_thickness = _MAX_SCRIBBLE_THICKNESS * max(image_size)
    scribble_area = sum(_count_scribble_pixels(region, max_thickness) for region in regions)
    return scribble_area >= _MIN_SCRIBBLE_FRACTION * area


def _count_scribble_pixels(region: Region, max_thickness: float) -> int:
    mask = np.pad(region.mask(), 1)
    label_count, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    distance = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    radii = np.zeros(label_count, np.float32)
    np.maximum.at(radii, labels[mask], distance[mask])
    thickness, areas = 2 * radii[1:] - 0.5, stats[1:, cv2.CC_STAT_AREA]
    is_elongated = areas >= _MIN_SCRIBBLE_ELONGATION * thickness**2
    return int(areas[(thickness <= max_thickness) & is_elongated].sum())
