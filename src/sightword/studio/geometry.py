"""Conversion of drawn shapes to regions, and the operations that edit a region."""

from collections.abc import Sequence
from typing import Annotated, Literal

import cv2
import numpy as np
from pydantic import Field

from sightword.datasets.project.annotations import region_to_shape, shape_to_region
from sightword.datasets.project.schema import (
    Mask,
    Point,
    Points,
    Polygons,
    Record,
    Rectangle,
    Shape,
    Strokes,
    WholeImage,
)
from sightword.images.geometry import Box, Region, Size, get_box_size
from sightword.runtime.errors import RegionError


class Lasso(Record):
    """A closed freehand path, filled by the nonzero winding rule as the page fills it."""

    kind: Literal["lasso"] = "lasso"
    paths: Annotated[list[Points], Field(min_length=1, max_length=1)]


# A shape in a request: any stored shape, or a lasso.
DrawnShape = Annotated[
    WholeImage | Point | Rectangle | Polygons | Strokes | Mask | Lasso, Field(discriminator="kind")
]


def to_stored_shape(shape: DrawnShape, image_size: Size) -> Shape:
    """Convert a lasso to a polygon, or to a mask if the even-odd rule would leave holes in it."""
    if not isinstance(shape, Lasso):
        return shape
    box = Region.from_polygons(shape.paths).clip(image_size).box
    winding_numbers = _compute_winding_numbers(np.array(shape.paths[0]), box)
    if (winding_numbers[winding_numbers != 0] % 2).all():
        return Polygons(paths=shape.paths)
    return region_to_shape(Region.from_mask(winding_numbers != 0, box[:2]))


def drawn_shape_to_region(shape: DrawnShape, image_size: Size) -> Region:
    """Return the pixels of `shape` in an image of `image_size`."""
    return shape_to_region(to_stored_shape(shape, image_size), image_size)


def _compute_winding_numbers(points: np.ndarray, box: Box) -> np.ndarray:
    """Return the winding number of the closed path `points` at each pixel center in `box`."""
    width, height = get_box_size(box)
    deltas, vertices = np.zeros((height, width + 1), np.int16), points - box[:2] - 0.5
    for (x0, y0), (x1, y1) in zip(vertices, np.roll(vertices, -1, axis=0), strict=True):
        rows = np.arange(*np.clip(np.ceil(sorted((y0, y1))), 0, height).astype(int))
        if len(rows):
            crossings = np.ceil(x0 + (rows - y0) * (x1 - x0) / (y1 - y0))
            deltas[rows, crossings.clip(0, width).astype(int)] += 1 if y1 > y0 else -1
    return deltas.cumsum(axis=1, dtype=np.int16)[:, :-1]


def unite_regions(regions: Sequence[Region]) -> Region:
    """Return the union of `regions`, as a mask."""
    boxes = np.array([region.box for region in regions])
    bounds: Box = (*boxes[:, :2].min(axis=0).tolist(), *boxes[:, 2:].max(axis=0).tolist())
    masks = [region.rasterize(bounds) for region in regions]
    return Region.from_mask(np.any(masks, axis=0), bounds[:2])


def subtract_region(region: Region, subtrahend: Region) -> Region:
    """Return `region` without `subtrahend`; raise RegionError if no pixel remains."""
    difference = region.mask() & ~subtrahend.rasterize(region.box)
    if not difference.any():
        raise RegionError("nothing would be left of it; press Delete to remove a label")
    return Region.from_mask(difference, region.box[:2])


def resize_region(region: Region, box: Box) -> Region:
    """Return `region`, scaled and translated so that its bounding box is `box`."""
    if region.is_box:
        return Region(box)
    if region.polygons:
        scale = np.divide(get_box_size(box), region.size)
        return Region.from_polygons(
            [((polygon - region.box[:2]) * scale + box[:2]).round(2) for polygon in region.polygons]
        )
    coverage = cv2.resize(region.mask().astype(np.float32), get_box_size(box))
    return Region.from_mask(coverage >= coverage.max() / 2, box[:2])


def find_component_at(region: Region, point: tuple[int, int]) -> Region | None:
    """Return the 8-connected component of `region` that contains `point` (x, y), or None."""
    x, y = point[0] - region.box[0], point[1] - region.box[1]
    mask = region.mask()
    if not (0 <= x < mask.shape[1] and 0 <= y < mask.shape[0] and mask[y, x]):
        return None
    filled = cv2.floodFill(mask.astype(np.uint8), None, (x, y), (2,), flags=8)[1]
    return Region.from_mask(filled == 2, region.box[:2])
