"""The vector shapes that the format readers have in common: points, boxes, polygons and masks.

A reader adds them to a `ShapeAnnotator`, which rasterizes them on demand.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.file_names import PathParts, format_path, get_stem
from sightword.datasets.index import DatasetIndex, LazySample
from sightword.datasets.label_map import clean_name, normalize_class_name
from sightword.datasets.samples import Annotation, Sample
from sightword.images import ImageSource, Picture, PlaneRef, Planes, open_planes
from sightword.images.geometry import (
    MAX_COORDINATE,
    Region,
    Size,
    compute_box_area,
    intersect_boxes,
)
from sightword.images.io.container import format_plane_name
from sightword.images.io.files import is_stack_name
from sightword.images.metadata import Header, apply_orientation
from sightword.images.planes import open_planes_with_axes_hint
from sightword.runtime.errors import DataError, ImageError, RegionError

type Coordinates = Sequence[float]  # x, y, x, y, ... in pixels
type RegionFactory = Callable[[], Region]


class ShapeAttributes(NamedTuple):
    """The fields of an `Annotation` after its label and region."""

    view: str | None = None
    is_semantic_mask: bool = False
    is_crowd: bool = False

    @classmethod
    def from_dict(cls, attributes: Any, is_crowd: bool = False) -> ShapeAttributes:
        """Parse a shape's custom attributes, where exports store what a format has no field for."""
        if not isinstance(attributes, dict):
            return cls(is_crowd=is_crowd)
        view = attributes.get("view")
        return cls(
            clean_name(view) or None if isinstance(view, str) else None,
            attributes.get("painted") is True,
            is_crowd or attributes.get("iscrowd") is True,
        )


class Shape(NamedTuple):
    """A labeled shape that is not rasterized yet."""

    label: str
    create_region: RegionFactory
    attributes: ShapeAttributes

    @property
    def is_point(self) -> bool:
        """Whether the region is a point."""
        return getattr(self.create_region, "func", None) == Region.from_point


_NO_ATTRIBUTES = ShapeAttributes()
_VECTOR_FACTORIES = (Region.from_box, Region.from_polygons, Region.from_point)


@dataclass
class ShapeAnnotator:
    """Collects and cheaply validates the shapes of one image, and is then its `Annotator`."""

    source: str  # the label file, and the image if the file labels many
    size: Size  # of the image as it was labeled
    skipped: list[str]
    is_fully_annotated: bool = True
    is_completeness_explicit: bool = False
    is_tagged: bool = False  # its one region is an image-level label
    has_object_names: bool = False  # the labels are names of objects, as the format has no classes
    ignores_exif: bool = False  # the coordinates are those of the stored image
    shapes: list[Shape] = field(default_factory=list)
    _tags: list[object] = field(default_factory=list)
    _has_skipped: bool = False

    def build_sample(self, image: ImageSource, name: str, is_crop: bool = False) -> Sample | None:
        """Finish collecting. Return None for an image with only tags that are not one class."""
        if self._tags and not self.shapes:
            if len(self._tags) > 1:
                tags = ", ".join(map(repr, self._tags))
                self.skipped.append(f"{self.source}: the whole image has several labels ({tags})")
                return None
            self.add_box(self._tags.pop(), (0, 0, *self.size))
            if not self.shapes:
                return None
            self.is_tagged = is_crop = True
        for tag in self._tags:
            self.skip_object(tag, "is a tag on an image that has shapes too")
        if self._has_skipped and not self.shapes:
            self.is_fully_annotated = False
        self.skipped = []  # so that the dataset's list is not pickled with each sample
        is_fully_annotated = self.is_fully_annotated and not is_crop
        return Sample(image, name, self, is_fully_annotated, is_crop, self.is_completeness_explicit)

    def skip_shape(self, label: object, reason: str) -> None:
        """Report a shape that is not used."""
        self.skipped.append(f"{self.source}: {str(label or '')!r} {reason}")
        self._has_skipped = True

    def skip_object(self, label: object, reason: str) -> None:
        """Report an unusable shape whose pixels must not become background."""
        self.skip_shape(label, reason)
        self.is_fully_annotated = False

    def skip_unknown_type(self, label: object, shape_type: object) -> None:
        """Report a shape of an unsupported type."""
        self.skip_object(label, f"is a shape of the unknown kind {shape_type!r}")

    def skip_degenerate(self, label: object, description: str) -> None:
        """Report a shape without area."""
        self.skip_shape(label, f"({description}) has no area")

    def add_point(
        self, label: object, point: Coordinates, attributes: ShapeAttributes = _NO_ATTRIBUTES
    ) -> None:
        """Add an object by its center. A click on the image's border counts as inside it."""
        validate_finite(point := [float(value) for value in point])
        x, y = (
            min(max(value, 0), side - 1) if -1 < value < side + 1 else value
            for value, side in zip(point, self.size, strict=True)
        )
        self.add_region(label, partial(Region.from_point, (x, y)), attributes, (x, y, x + 1, y + 1))

    def add_points(
        self, label: object, points: Coordinates, attributes: ShapeAttributes = _NO_ATTRIBUTES
    ) -> None:
        """Add one object for each pair in x, y, x, y, ..."""
        for point in zip(points[::2], points[1::2], strict=True):
            self.add_point(label, point, attributes)

    def skip_keypoints(self, label: object) -> None:
        """Report points that the file groups with the shape of an object."""
        self.skip_shape(label, "is a keypoint of an object that has a shape")

    def add_box(
        self,
        label: object,
        corners: Coordinates,
        attributes: ShapeAttributes = _NO_ATTRIBUTES,
        angle: float = 0,
    ) -> None:
        """Add a box by two opposite corners, rotated clockwise by `angle` degrees on its center."""
        x0, y0, x1, y1 = map(float, corners)
        if angle % 360:
            vertices = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
            self.add_polygons(label, [_rotate_polygon(vertices, angle)], attributes)
            return
        validate_finite([x0, y0, x1, y1])
        bounds = compute_bounds([x0, y0, x1, y1])
        if x0 == x1 or y0 == y1:
            self.skip_degenerate(label, "a box of no width or height")
        else:
            self.add_region(label, partial(Region.from_box, bounds), attributes, bounds)

    def add_polygons(
        self,
        label: object,
        polygons: Sequence[Coordinates],
        attributes: ShapeAttributes = _NO_ATTRIBUTES,
    ) -> None:
        """Add one object that consists of one or more polygons."""
        if any(len(polygon) % 2 for polygon in polygons):
            raise DataError(f"a polygon of {label!r} has an odd number of coordinates")
        valid = [polygon for polygon in polygons if len(polygon) >= 6]
        if len(valid) < len(polygons) or not polygons:
            self.skip_degenerate(label, "a polygon of fewer than three points")
        if valid:
            coordinates = valid[0] if len(valid) == 1 else [v for polygon in valid for v in polygon]
            validate_finite(coordinates)
            bounds = compute_bounds(coordinates)
            if bounds[0] == bounds[2] or bounds[1] == bounds[3]:
                self.skip_degenerate(label, "a flat polygon")
            else:
                self.add_region(label, partial(Region.from_polygons, valid), attributes, bounds)

    def add_ellipse(
        self,
        label: object,
        center: Coordinates,
        radii: Coordinates,
        attributes: ShapeAttributes = _NO_ATTRIBUTES,
        angle: float = 0,
    ) -> None:
        """Add an ellipse, rotated clockwise by `angle` degrees."""
        self.add_polygons(label, [approximate_ellipse(center, radii, angle)], attributes)

    def add_rings(
        self,
        label: object,
        rings: Sequence[Coordinates],
        attributes: ShapeAttributes = _NO_ATTRIBUTES,
    ) -> None:
        """Add one object with holes, filled by the even-odd rule."""
        for ring in rings:
            validate_finite(ring)
        valid = [ring for ring in rings if len(ring) >= 6]
        self.add_bitmap(label, partial(_fill_even_odd, valid, self.size), attributes)

    def add_bitmap(
        self,
        label: object,
        create_region: RegionFactory,
        attributes: ShapeAttributes = _NO_ATTRIBUTES,
    ) -> None:
        """Add a bitmap. It is rasterized now to validate it, and on each use, to save memory."""
        try:
            self.add_region(label, create_region, attributes, create_region().box)
        except RegionError:
            self.skip_shape(label, f"has no pixel in the {self.size[0]}×{self.size[1]} image")

    def add_tag(self, label: object) -> None:
        """Add an image-level label, which is used only if the image has no other label."""
        if label not in self._tags:
            self._tags.append(label)

    def add_region(
        self,
        label: object,
        create_region: RegionFactory,
        attributes: ShapeAttributes,
        bounds: Coordinates | None = None,
    ) -> None:
        """Add any region. Omit `bounds` only if it is known to contain a pixel of the image."""
        name = normalize_class_name(label)
        if name is None:
            self.skip_object(label, "marks an area without a label")
        elif bounds is None or self._is_visible(create_region, bounds):
            self.shapes.append(Shape(name, create_region, attributes))
        else:
            self.skip_shape(label, f"lies outside the {self.size[0]}×{self.size[1]} image")

    def _is_visible(self, create_region: RegionFactory, bounds: Coordinates) -> bool:
        if min(bounds) >= 0 and bounds[2] <= self.size[0] and bounds[3] <= self.size[1]:
            return True
        if (extreme := max(map(abs, bounds))) > MAX_COORDINATE:
            raise DataError(f"coordinates must be within ±{MAX_COORDINATE:,}, got ±{extreme:g}")
        try:
            _clip_region(create_region(), self.size)
        except RegionError:
            return False
        return True

    def _validate_size(self, image: Picture) -> None:
        # Some tools ignore the EXIF orientation, and record the stored size.
        if self.size not in (image.size, image.stored_size):
            expected, actual = ("×".join(map(str, size)) for size in (self.size, image.size))
            raise DataError(
                f"{self.source}: the labels are for a {expected} image, "
                f"but {image.name} is {actual}"
            )

    def validate_shapes(self, image: Picture) -> None:
        """Raise what a call would. Boxes and polygons were validated when they were added."""
        self._validate_size(image)
        with wrap_read_errors(self.source):
            for _, factory, _ in self.shapes:
                if getattr(factory, "func", None) not in _VECTOR_FACTORIES:
                    _clip_region(factory(), self.size)

    def __call__(self, image: Picture) -> list[Annotation]:
        self._validate_size(image)
        annotations = []
        with wrap_read_errors(self.source):
            for label, create_region, attributes in self.shapes:
                region = _clip_region(create_region(), self.size)
                if self.size != image.size or (self.ignores_exif and image.orientation > 1):
                    region = _orient_region(region, self.size, image.orientation)
                annotations.append(Annotation(label, region, *attributes))
        return annotations


def create_shape_sample(
    index: DatasetIndex,
    document: PathParts,
    reference: str,
    image: PathParts | None,
    add_shapes: Callable[[ShapeAnnotator], None],
    split: str | None = None,
    size: tuple[Any, Any] = (0, 0),
    *,
    is_crop: bool = False,
    follows_exif: bool = False,
    ignores_exif: bool = False,
    plane: int | None = None,
) -> LazySample:
    """Return the lazy sample for one image of a tool export.

    Args:
        index: The dataset's files.
        document: The label file.
        reference: How `document` refers to the image, for messages.
        image: The image file, or None if it is missing.
        add_shapes: Adds the image's shapes when the sample is loaded.
        split: The split; by default that of the directory of `document` or `image`.
        size: (width, height) as recorded in `document`; by default read from the image.
        is_crop: Whether the whole image is one example.
        follows_exif: Whether the shapes follow the EXIF orientation even if `size` does not.
        ignores_exif: Whether the shapes refer to the image as it is stored.
        plane: Index of the labeled plane, if `image` is a stack.
    """

    def load_sample(skipped: list[str]) -> Sample | None:
        document_path = index.get_path_string(document)
        if image is None:
            skipped.append(f"{document_path}: its image {reference} was not found")
            return None
        path, name = index.get_path(image), format_path(image)
        if plane is None:
            source = apply_axes(path, index.axes)
        else:
            source, name = PlaneRef(path, plane, index.axes), format_plane_name(name, plane)
        has_same_stem = get_stem(document[-1]) == get_stem(image[-1])
        description = document_path if has_same_stem else f"{document_path}, {name}"
        with wrap_read_errors(description):
            shapes = ShapeAnnotator(description, parse_image_size(*size, source), skipped)
            if follows_exif and (opened := Picture(source)).stored_size == shapes.size:
                shapes.size = opened.size
            if ignores_exif:
                shapes.size, shapes.ignores_exif = Picture(source).stored_size, True
            add_shapes(shapes)
            return shapes.build_sample(source, name, is_crop)

    name = format_path(image) if image else reference
    return LazySample(
        name, split or index.get_split(document, image), load_sample, (document, image or document)
    )


def parse_image_size(width: Any, height: Any, image: ImageSource) -> Size:
    """Validate the size that a label file records. If it has none, read the size of `image`."""
    size = round(float(width or 0)), round(float(height or 0))
    if min(size) <= 0:
        return open_planes(image).layout.size
    try:
        return Header(size).size
    except ValueError as error:
        raise DataError(str(error)) from None


def apply_axes(path: Path, axes: str | None) -> Path | PlaneRef:
    """Return the path of a single-plane image, or a `PlaneRef` if `axes` apply to the file."""
    source = open_planes_with_axes_hint(path, axes)[0].source if axes else path
    return source if isinstance(source, PlaneRef) else path


def open_stack(image: object, axes: str | None = None) -> Planes | None:
    """Return the planes of `image` if it is the path of a stack with several planes."""
    if isinstance(image, str | Path) and is_stack_name(Path(image).name):
        with suppress(ImageError):  # the error is reported when the sample is opened
            planes = open_planes_with_axes_hint(Path(image), axes)
            return planes if len(planes) > 1 else None
    return None


def flatten_points(points: Iterable[Sequence[Any]]) -> list[float]:
    """Return x, y, x, y, ... for points that may have a third coordinate."""
    return [float(value) for x, y, *_ in points for value in (x, y)]


def compute_bounds(coordinates: Coordinates) -> tuple[float, float, float, float]:
    """Return the bounding box (x0, y0, x1, y1) of x, y, x, y, ..."""
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def validate_finite(coordinates: Coordinates) -> None:
    """Raise `DataError` if a coordinate is NaN or infinite."""
    if not math.isfinite(total := sum(coordinates)):
        raise DataError(f"coordinates must be finite numbers, got {total}")


def approximate_ellipse(center: Coordinates, radii: Coordinates, angle: float = 0) -> list[float]:
    """Return a polygon for an ellipse that is rotated clockwise by `angle` degrees."""
    angles = np.linspace(0, 2 * np.pi, 96, endpoint=False)
    return _rotate_polygon(
        np.stack([np.cos(angles), np.sin(angles)], axis=1) * radii + center, angle
    )


def _rotate_polygon(vertices: np.ndarray, degrees: float) -> list[float]:
    validate_finite([*vertices.ravel().tolist(), degrees])
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    center = vertices.mean(axis=0)
    return ((vertices - center) @ [[cos, sin], [-sin, cos]] + center).ravel().tolist()


def _clip_region(region: Region, size: Size) -> Region:
    """Clip to the image. A polygon too thin to cover a pixel center gets the pixels it crosses."""
    clipped = region.clip(size)
    if not region.polygons:
        return clipped
    contours = [polygon.astype(np.float32) for polygon in region.polygons]
    is_thick = any(cv2.contourArea(c) > 2 * cv2.arcLength(c, True) for c in contours)
    if (is_thick and clipped is region) or clipped.area:
        return clipped
    if max(clipped.size) <= 2:
        return Region(clipped.box)
    canvas, origin = np.zeros(clipped.size[::-1], np.uint8), clipped.box[:2]
    lines = [np.floor(polygon - origin).astype(np.int32) for polygon in region.polygons]
    if clipped is region:  # the box was rounded, and may just miss the polygon
        lines = [line.clip(0, np.subtract(clipped.size, 1)).astype(np.int32) for line in lines]
    return Region.from_mask(cv2.polylines(canvas, lines, True, 1), origin)


def _orient_region(region: Region, stored_size: Size, orientation: int) -> Region:
    """Apply an EXIF orientation to a region of the stored image."""

    def transform_points(points: np.ndarray) -> np.ndarray:
        xs = stored_size[0] - points[:, 0] if orientation in (2, 3, 7, 8) else points[:, 0]
        ys = stored_size[1] - points[:, 1] if orientation in (3, 4, 6, 7) else points[:, 1]
        return np.stack([ys, xs] if orientation > 4 else [xs, ys], axis=1)

    corners = transform_points(np.reshape(region.box, (2, 2)))
    x0, y0, x1, y1 = np.sort(corners, axis=0).ravel().tolist()
    bitmap = None if region.bitmap is None else apply_orientation(region.bitmap, orientation)
    polygons = tuple(map(transform_points, region.polygons))
    return Region((x0, y0, x1, y1), polygons, bitmap, region.is_point)


def combine_regions(regions: Sequence[Region], operation: np.ufunc = np.logical_or) -> Region:
    """Return the bitmap that results from applying `operation` to the regions in turn."""
    boxes = np.array([region.box for region in regions])
    left, top = boxes[:, :2].min(axis=0).tolist()
    canvas = np.zeros((boxes[:, 3].max() - top, boxes[:, 2].max() - left), bool)
    for region in regions:
        x0, y0, x1, y1 = region.box
        window = canvas[y0 - top : y1 - top, x0 - left : x1 - left]
        operation(window, region.mask(), out=window)
    return Region.from_mask(canvas, (left, top))


def _fill_even_odd(rings: Sequence[Coordinates], size: Size) -> Region:
    regions = [Region.from_polygons([ring]) for ring in rings]
    visible = [
        r.clip(size) for r in regions if compute_box_area(intersect_boxes(r.box, (0, 0, *size)))
    ]
    if not visible:
        raise RegionError("the polygon encloses no pixel of the image")
    return combine_regions(visible, np.logical_xor)


def decode_run_lengths(
    counts: Sequence[int] | np.ndarray, line_length: int, line_count: int
) -> tuple[int, np.ndarray]:
    """Decode only the lines of an RLE mask from the first to the last non-empty one.

    Returns:
        The index of the first such line, and a bool array of shape (lines, `line_length`).
    """
    lengths, pixel_count = np.asarray(counts, np.int64), line_length * line_count
    if lengths.ndim != 1 or len(lengths) < 2:
        raise DataError("a run-length mask is empty")
    if lengths.min() < 0 or lengths.max() > pixel_count or lengths.sum() != pixel_count:
        raise DataError(f"the runs of a mask must be >= 0 and add up to its {pixel_count:,} pixels")
    first_line, offset = divmod(int(lengths[0]), line_length)
    lengths = np.concatenate([[offset], lengths[1 : len(lengths) // 2 * 2]])
    lengths = np.append(lengths, -lengths.sum() % line_length)
    return first_line, np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(-1, line_length)
