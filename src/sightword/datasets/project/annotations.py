"""Conversion between a project's shapes and marks, and regions and annotations."""

from collections.abc import Sequence

import cv2
import numpy as np

from sightword.datasets.project.schema import (
    IMPORTED_ID_PREFIX,
    ClassView,
    LabelFile,
    Mark,
    Mask,
    Point,
    Polygons,
    Rectangle,
    Shape,
    Strokes,
    WholeImage,
)
from sightword.datasets.samples import Annotation
from sightword.images import Picture
from sightword.images.geometry import (
    Box,
    Region,
    Size,
    get_box_size,
    intersect_boxes,
    paint_regions,
)
from sightword.runtime.errors import DataError, RegionError


def shape_to_region(shape: Shape, image_size: Size) -> Region:
    """Convert a stored shape to a region.

    Args:
        shape: A shape in pixel coordinates.
        image_size: (width, height) in pixels.

    Returns:
        The region, clipped to the image.

    Raises:
        RegionError: If the shape covers no pixel of the image, or a mask extends outside it.
    """
    match shape:
        case WholeImage():
            return Region.from_image_size(image_size)
        case Point():
            return Region.from_point(shape.point).clip(image_size)
        case Rectangle():
            return Region.from_box(shape.box).clip(image_size)
        case Polygons():
            region = Region.from_polygons(shape.paths).clip(image_size)
            if not region.area:
                raise RegionError("the outline encloses no pixel of the image")
            return region
        case Strokes():
            return _rasterize_strokes(shape, image_size)
        case Mask():
            if intersect_boxes(shape.box, (0, 0, *image_size)) != shape.box:
                raise RegionError(
                    f"the mask box {shape.box} extends outside the {_format_size(image_size)} image"
                )
            pixels = np.repeat(np.arange(len(shape.runs)) % 2 == 1, shape.runs)
            return Region.from_mask(pixels.reshape(get_box_size(shape.box)[::-1]), shape.box[:2])


def region_to_shape(region: Region) -> Shape:
    """Convert a region to a storable shape.

    Args:
        region: Any region.

    Returns:
        A point, a rectangle, polygons or a run-length encoded mask, whichever defines the region.
    """
    if region.is_point:
        return Point(point=region.box[:2])
    if region.is_box:
        return Rectangle(box=region.box)
    if region.polygons:
        return Polygons(paths=[polygon.tolist() for polygon in region.polygons])
    pixels = region.mask().ravel()
    transitions = np.flatnonzero(np.diff(pixels, prepend=False))
    return Mask(box=region.box, runs=np.diff([0, *transitions, len(pixels)]).tolist())


def build_annotations(
    label_file: LabelFile, class_views: Sequence[ClassView | None], image: Picture
) -> list[Annotation]:
    """Convert the marks of one image to annotations.

    Args:
        label_file: The image's label file.
        class_views: The class and view names of each mark; None for an eraser or a deleted class.
        image: The annotated image.

    Returns:
        An annotation for each object, then one merged semantic mask for each class and view.

    Raises:
        DataError: If the image's size has changed since it was annotated.
        RegionError: If a mark covers no pixel of the image.
    """
    if image.size != label_file.size:
        raise DataError(
            f"{image.name}: the image is {_format_size(image.size)} but was "
            f"{_format_size(label_file.size)} when it was labeled; "
            "restore the old image, or clear its labels in the studio"
        )
    instances, layers = [], []
    for mark, class_view in zip(label_file.marks, class_views, strict=True):
        if mark.is_semantic_mask and (class_view or _is_eraser(mark)):
            layers.append((class_view, shape_to_region(mark.shape, image.size)))
        elif class_view:
            label, view = class_view
            region = shape_to_region(mark.shape, image.size)
            instances.append(Annotation(label, region, view, is_crowd=mark.is_crowd))
    return instances + (_flatten_layers(layers) if layers else [])


def select_visible_marks(
    label_file: LabelFile, class_views: Sequence[ClassView | None]
) -> list[Mark]:
    """Return the marks, without erasers and semantic masks that are fully erased or overwritten."""
    pairs = zip(label_file.marks, class_views, strict=True)
    layers = [(mark, class_view) for mark, class_view in pairs if mark.is_semantic_mask]
    hidden_ids = {mark.id for mark, _ in layers if _is_eraser(mark)}
    # Imported masks do not overlap, and there may be too many to rasterize.
    if len(layers) > 1 and not all(mark.id.startswith(IMPORTED_ID_PREFIX) for mark, _ in layers):
        is_covered = np.zeros(label_file.size[::-1], bool)
        for mark, class_view in reversed(layers):
            if class_view or _is_eraser(mark):
                region = shape_to_region(mark.shape, label_file.size)
                x0, y0, x1, y1 = region.box
                window, mask = is_covered[y0:y1, x0:x1], region.mask()
                if window[mask].all():
                    hidden_ids.add(mark.id)
                window |= mask
    return [mark for mark in label_file.marks if mark.id not in hidden_ids]


def _is_eraser(mark: Mark) -> bool:
    return mark.class_id is None


def _format_size(size: Size) -> str:
    return f"{size[0]}×{size[1]}"


def _flatten_layers(layers: list[tuple[ClassView | None, Region]]) -> list[Annotation]:
    """Paint `layers` in order, and return one semantic mask for each class view that remains."""
    boxes = np.array([region.box for _, region in layers])
    (left, top), (right, bottom) = boxes[:, :2].min(0).tolist(), boxes[:, 2:].max(0).tolist()
    class_views = dict.fromkeys(class_view for class_view, _ in layers)
    ids = {class_view: index for index, class_view in enumerate(class_views, 1)}
    label_map = np.zeros((bottom - top, right - left), np.min_scalar_type(len(ids)))
    paint_regions(label_map, ((region, ids[key]) for key, region in layers), origin=(left, top))
    return [
        Annotation(key[0], Region.from_mask(mask, (left, top)), key[1], is_semantic_mask=True)
        for key, index in ids.items()
        if key and (mask := label_map == index).any()
    ]


def _rasterize_strokes(shape: Strokes, image_size: Size) -> Region:
    paths = [np.floor(path).astype(np.int32) for path in shape.paths]
    points, margin = np.concatenate(paths), int(shape.radius) + 2
    bounds: Box = (*(points.min(0) - margin).tolist(), *(points.max(0) + margin).tolist())
    box = intersect_boxes(bounds, (0, 0, *image_size))
    if min(get_box_size(box)) <= 0:
        raise RegionError(f"the stroke lies outside the image of {_format_size(image_size)} pixels")
    mask = np.zeros(get_box_size(box)[::-1], np.uint8)
    # The first point is repeated so that a single click draws a dot.
    polylines = [np.vstack([path[:1], path]) - np.array(box[:2], np.int32) for path in paths]
    cv2.polylines(mask, polylines, False, 1, max(round(2 * shape.radius), 1))
    return Region.from_mask(mask, box[:2])
