"""Image geometry: boxes, regions, IoU, painting regions into label maps, and resizing.

Coordinates are pixels of the image after EXIF orientation, with x to the right and y downward.
"""

import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
import xxhash

from sightword.images.intensity import split_channel_groups
from sightword.runtime.errors import RegionError

type Box = tuple[int, int, int, int]  # x0, y0, x1, y1; x1 and y1 are exclusive
type Size = tuple[int, int]  # width, height

MAX_COORDINATE = 1_000_000  # pixels; limits coordinates and image sides
MAX_INTERPOLATION_DOWNSCALE = 1.25  # beyond this factor, interpolation skips pixels and aliases
# A pyramid level must be this many times larger than the output, to leave no artifacts in it.
_MIN_OVERSAMPLING = 1.3
_MAX_OPENCV_CHANNELS = 4  # arrays with more channels are resized in groups
_MAX_RING_BOX_COVERAGE = 0.3  # a cell that the box covers more than this is not in its ring
_MIN_UNION_AREA = 1e-9  # avoids division by zero in IoU


@dataclass(frozen=True, eq=False)
class Region:
    """A set of pixels, defined by a box, by polygons or by a mask.

    Attributes:
        box: The bounding box. Without `polygons` or `bitmap`, the region is the entire box.
        polygons: Arrays of shape (points, 2), holding x and y in image coordinates.
        bitmap: A boolean mask of the size of `box`.
        is_point: Whether the region marks only an object's center, and `box` is that one pixel.
    """

    box: Box
    polygons: tuple[np.ndarray, ...] = ()
    bitmap: np.ndarray | None = None
    is_point: bool = False

    @classmethod
    def from_image_size(cls, size: Size) -> Region:
        """Create the region that covers an entire image of `size` (width, height)."""
        return cls((0, 0, *size))

    @classmethod
    def from_box(cls, xyxy: Any) -> Region:
        """Create a box region, rounded to the nearest pixel edges.

        Args:
            xyxy: The four numbers x0, y0, x1, y1.

        Returns:
            A region of at least one pixel.

        Raises:
            RegionError: If the box is malformed or empty.
        """
        corners = _parse_coordinates(xyxy, "box").ravel()
        if len(corners) != 4:
            raise RegionError(f"box must be four numbers, X0,Y0,X1,Y1, got {len(corners)}")
        if corners[2] <= corners[0] or corners[3] <= corners[1]:
            raise RegionError(
                f"the box {_format_box(corners)} is empty: it needs X0 < X1 and Y0 < Y1"
            )
        return cls(_round_box(corners))

    @classmethod
    def from_point(cls, xy: Any) -> Region:
        """Create the region that marks an object's center.

        Args:
            xy: The two numbers x, y.

        Returns:
            A region of the pixel that contains the point.

        Raises:
            RegionError: If the point is malformed.
        """
        coordinates = _parse_coordinates(xy, "point").ravel()
        if len(coordinates) != 2:
            raise RegionError(f"point must be two numbers, X,Y, got {len(coordinates)}")
        x, y = np.floor(coordinates).astype(int).tolist()
        return cls((x, y, x + 1, y + 1), is_point=True)

    @classmethod
    def from_polygons(cls, polygons: Sequence[Any]) -> Region:
        """Create the union of polygons.

        Args:
            polygons: Each is a sequence of (x, y) pairs, or a flat x, y, x, y, ... sequence.

        Returns:
            A region whose box bounds all the points.

        Raises:
            RegionError: If `polygons` is empty, or one is malformed.
        """
        arrays = [_parse_coordinates(polygon, "polygon") for polygon in polygons]
        for count in [array.size for array in arrays] or [0]:
            if count < 6 or count % 2:
                raise RegionError(
                    f"polygon must be three or more points, X,Y,X,Y,X,Y,..., got {count} numbers"
                )
        contours = tuple(array.reshape(-1, 2) for array in arrays)
        points = np.concatenate(contours)
        return cls(_round_box(np.concatenate([points.min(0), points.max(0)])), contours)

    @classmethod
    def from_mask(cls, mask: np.ndarray, origin: tuple[int, int] = (0, 0)) -> Region:
        """Create the region of the nonzero pixels of a mask.

        Args:
            mask: Shape (height, width).
            origin: The image coordinates (x, y) of `mask[0, 0]`.

        Returns:
            A region with a tight box, and a copy of that part of the mask.

        Raises:
            RegionError: If all pixels are zero.
        """
        bitmap = np.ascontiguousarray(mask, dtype=bool)
        x, y, width, height = cv2.boundingRect(bitmap.view(np.uint8))
        if not width:
            raise RegionError("the region is empty: it holds no pixel of the image")
        left, top = origin[0] + x, origin[1] + y
        box = (left, top, left + width, top + height)
        return cls(box, bitmap=bitmap[y : y + height, x : x + width].copy())

    @property
    def size(self) -> Size:
        """The width and height of the box."""
        return get_box_size(self.box)

    @property
    def is_box(self) -> bool:
        """Whether the region has neither polygons nor a bitmap."""
        return self.bitmap is None and not self.polygons

    @property
    def area(self) -> int:
        """The number of pixels."""
        return compute_box_area(self.box) if self.is_box else int(np.count_nonzero(self.mask()))

    @property
    def digest(self) -> str:
        """A hash that is equal for regions with the same box and pixels."""
        bits = b"" if self.is_box or (mask := self.mask()).all() else np.packbits(mask).tobytes()
        return xxhash.xxh3_64_hexdigest(repr(self.box).encode() + bits)

    def mask(self) -> np.ndarray:
        """Return the region's pixels. Polygons are rasterized on each call, to save memory.

        Returns:
            A boolean array of the size of `box`.
        """
        width, height = self.size
        if self.bitmap is not None:
            return self.bitmap
        if not self.polygons:
            return np.ones((height, width), bool)
        from pycocotools import mask as coco

        # COCO masks are column-major: swapping x and y gives a row-major mask without a copy.
        contours = [(points - self.box[:2])[:, ::-1].ravel().tolist() for points in self.polygons]
        return coco.decode(coco.merge(coco.frPyObjects(contours, width, height))).T.view(bool)

    def rasterize(self, window: Box) -> np.ndarray:
        """Draw the region within a window.

        Args:
            window: Any box, in image coordinates.

        Returns:
            A new boolean array of the size of `window`.
        """
        mask = np.zeros(get_box_size(window)[::-1], bool)
        if compute_box_area(overlap := intersect_boxes(self.box, window)):
            _crop(mask, window, overlap)[:] = _crop(self.mask(), self.box, overlap)
        return mask

    def clip(self, size: Size) -> Region:
        """Clip the region to an image.

        Args:
            size: The width and height of the image.

        Returns:
            The part of the region inside the image.

        Raises:
            RegionError: If that part is empty.
        """
        box = intersect_boxes(self.box, (0, 0, *size))
        if not compute_box_area(box):
            raise RegionError(
                f"the region {_format_box(self.box)} lies outside the {size[0]}×{size[1]} image"
            )
        if box == self.box:
            return self
        if self.bitmap is None:
            return replace(self, box=box)
        return Region.from_mask(_crop(self.bitmap, self.box, box), box[:2])

    def compute_coverage(self, window: Box, shape: tuple[int, int]) -> np.ndarray:
        """Compute the fraction of each grid cell that lies in the region.

        Args:
            window: The box that the grid spans, in image coordinates.
            shape: The grid's (rows, columns).

        Returns:
            A float32 array of that shape, in [0, 1].
        """
        x0, y0, x1, y1 = self.box
        cell_width = (window[2] - window[0]) / shape[1]
        cell_height = (window[3] - window[1]) / shape[0]
        xs = np.clip(window[0] + np.arange(shape[1] + 1) * cell_width, x0, x1) - x0
        ys = np.clip(window[1] + np.arange(shape[0] + 1) * cell_height, y0, y1) - y0
        if self.is_box:
            areas = np.outer(np.diff(ys), np.diff(xs))
        else:
            integral = cv2.integral(np.ascontiguousarray(self.mask()).view(np.uint8))
            corners = _interpolate_rows(_interpolate_rows(integral, ys).T, xs).T
            areas = np.diff(np.diff(corners, axis=0), axis=1).clip(0)
        return (areas / (cell_width * cell_height)).astype(np.float32)

    def compute_local_coverage(
        self, window: Box, shape: tuple[int, ...]
    ) -> tuple[slice, slice, np.ndarray]:
        """Compute the coverage of only those grid cells that the region's box touches.

        Args:
            window: The box that the grid spans, in image coordinates.
            shape: The grid's (rows, columns).

        Returns:
            The row slice and column slice of those cells, and their float32 coverage.
        """
        origin = np.array(window[:2])
        cell_size = (np.array(window[2:]) - origin) / shape[::-1]
        start = np.floor((self.box[:2] - origin) / cell_size).astype(int).clip(0)
        stop = np.minimum(np.ceil((self.box[2:] - origin) / cell_size).astype(int), shape[::-1])
        subwindow = (*(origin + start * cell_size), *(origin + stop * cell_size))
        coverage = self.compute_coverage(subwindow, tuple(stop - start)[::-1])
        return slice(start[1], stop[1]), slice(start[0], stop[0]), coverage

    def compute_ring_coverage(
        self, window: Box, shape: tuple[int, int], min_width_cells: float = 1.5
    ) -> np.ndarray:
        """Compute the coverage of a ring around the box, a tenth of the box's side wide.

        Args:
            window: The box that the grid spans, in image coordinates.
            shape: The grid's (rows, columns).
            min_width_cells: The minimum width of the ring, in grid cells.

        Returns:
            A float32 array of that shape, in [0, 1].
        """
        x0, y0, x1, y1 = self.box
        dx = round(max((x1 - x0) / 10, min_width_cells * (window[2] - window[0]) / shape[1]))
        dy = round(max((y1 - y0) / 10, min_width_cells * (window[3] - window[1]) / shape[0]))
        inner = Region(self.box).compute_coverage(window, shape)
        outer = Region((x0 - dx, y0 - dy, x1 + dx, y1 + dy)).compute_coverage(window, shape)
        return np.where(inner > _MAX_RING_BOX_COVERAGE, 0, (outer - inner).clip(0))


def get_box_size(box: Box) -> Size:
    """Return the width and height of `box`."""
    return box[2] - box[0], box[3] - box[1]


def compute_box_area(box: Box) -> int:
    """Return the area of `box` in pixels, or 0 if it is empty or inverted."""
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def intersect_boxes(a: Box, b: Box) -> Box:
    """Return the intersection of boxes `a` and `b`, which has no area if they are disjoint."""
    return max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])


def translate_box(box: Box, offset: tuple[int, int]) -> Box:
    """Return `box`, moved by the (x, y) `offset`."""
    dx, dy = offset
    return box[0] + dx, box[1] + dy, box[2] + dx, box[3] + dy


def expand_box(box: Box, fraction: float) -> Box:
    """Return `box` with `fraction` of its width and height added on each side."""
    dx, dy = (round(side * fraction) for side in get_box_size(box))
    return box[0] - dx, box[1] - dy, box[2] + dx, box[3] + dy


def compute_iou(
    intersection: Any, area_a: Any, area_b: Any, is_crowd: bool | np.ndarray = False
) -> Any:
    """Compute intersection over union from areas. Arguments are numbers or broadcastable arrays.

    Args:
        intersection: The area common to both shapes.
        area_a: The area of the first shape.
        area_b: The area of the second shape.
        is_crowd: Where true, divide by `area_a` and not by the union, as COCO does for a crowd.

    Returns:
        The IoU in [0, 1], with the broadcast shape. It is 0 for two empty shapes.
    """
    union = area_a + area_b - intersection
    denominator = union if is_crowd is False else np.where(is_crowd, area_a, union)
    return intersection / np.maximum(denominator, _MIN_UNION_AREA)


def compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the areas, of shape (...), of xyxy `boxes` of shape (..., 4)."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_box_intersections(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    """Compute the intersection area of each pair of boxes.

    Args:
        boxes_a: Shape (N, 4), as x0, y0, x1, y1.
        boxes_b: Shape (M, 4), likewise.

    Returns:
        Shape (N, M), in the dtype of the boxes.
    """
    a, b = boxes_a[:, None], boxes_b
    widths = np.minimum(a[..., 2], b[:, 2]) - np.maximum(a[..., 0], b[:, 0])
    heights = np.minimum(a[..., 3], b[:, 3]) - np.maximum(a[..., 1], b[:, 1])
    return widths.clip(0) * heights.clip(0)


def compute_box_iou(
    boxes_a: np.ndarray, boxes_b: np.ndarray, is_crowd: bool | np.ndarray = False
) -> np.ndarray:
    """Compute the IoU of each pair of boxes.

    Args:
        boxes_a: Shape (N, 4), as x0, y0, x1, y1.
        boxes_b: Shape (M, 4), likewise.
        is_crowd: Shape (M,). See `compute_iou`.

    Returns:
        Shape (N, M).
    """
    areas_a, areas_b = compute_box_areas(boxes_a)[:, None], compute_box_areas(boxes_b)
    return compute_iou(compute_box_intersections(boxes_a, boxes_b), areas_a, areas_b, is_crowd)


def compute_mask_intersection(
    box_a: Box, mask_a: np.ndarray, box_b: Box, mask_b: np.ndarray
) -> int:
    """Count the pixels that are set in two masks.

    Args:
        box_a: The position of `mask_a` in the image.
        mask_a: A boolean array of the size of `box_a`.
        box_b: The position of `mask_b` in the image.
        mask_b: A boolean array of the size of `box_b`.

    Returns:
        The number of common pixels.
    """
    if not compute_box_area(overlap := intersect_boxes(box_a, box_b)):
        return 0
    return int(np.count_nonzero(_crop(mask_a, box_a, overlap) & _crop(mask_b, box_b, overlap)))


def compute_region_iou(a: Region, b: Region) -> float:
    """Compute the IoU of two regions.

    Args:
        a: The first region.
        b: The second region.

    Returns:
        The IoU of their masks, or of their boxes if either region is only a box.
    """
    if not (intersection := compute_box_area(intersect_boxes(a.box, b.box))):
        return 0.0
    if a.is_box or b.is_box:
        return float(compute_iou(intersection, compute_box_area(a.box), compute_box_area(b.box)))
    intersection = compute_mask_intersection(a.box, a.mask(), b.box, b.mask())
    return float(compute_iou(intersection, a.area, b.area))


def paint_regions(
    label_map: np.ndarray,
    region_values: Iterable[tuple[Region, int | bool]],
    *,
    origin: tuple[int, int] = (0, 0),
    image_size: Size | None = None,
    smallest_on_top: bool = False,
) -> None:
    """Write each region's value into a label map, in place. Later regions overwrite earlier ones.

    Args:
        label_map: Shape (height, width). Pixels outside it are skipped.
        region_values: Pairs of a region and its value.
        origin: The image coordinates (x, y) of `label_map[0, 0]`.
        image_size: If set, `label_map` is a resized view of an area of this size. A region then
            paints the pixels that have at least half of its maximum coverage.
        smallest_on_top: Paint in order of descending box area, and in input order among equals.
    """
    if smallest_on_top:
        region_values = sorted(region_values, key=lambda pair: -compute_box_area(pair[0].box))
    width, height = image_size or label_map.shape[::-1]
    window = (*origin, origin[0] + width, origin[1] + height)
    for region, value in region_values:
        if not compute_box_area(overlap := intersect_boxes(region.box, window)):
            continue
        if image_size:
            rows, columns, coverage = region.compute_local_coverage(window, label_map.shape)
            label_map[rows, columns][coverage >= coverage.max() / 2] = value
        else:
            _crop(label_map, window, overlap)[_crop(region.mask(), region.box, overlap)] = value


def resize(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resize an image with any number of channels, by area averaging or bicubic interpolation.

    Args:
        pixels: Shape (height, width) or (height, width, channels).
        size: The output width and height.

    Returns:
        The resized image, or `pixels` itself if it already has that size.
    """
    height, width = pixels.shape[:2]
    if (width, height) == size:
        return pixels
    if pixels.ndim == 3 and pixels.shape[2] > _MAX_OPENCV_CHANNELS:
        return np.dstack([resize(group, size) for group in split_channel_groups(pixels)])
    # Area averaging is slow, and only needed where interpolation would skip pixels.
    limit = MAX_INTERPOLATION_DOWNSCALE
    aliases = width > limit * size[0] or height > limit * size[1]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if aliases else cv2.INTER_CUBIC)


def select_pyramid_factor(window: Box, size: Size) -> int:
    """Return the power of two by which to downscale an image before resizing `window` to `size`."""
    width, height = get_box_size(window)
    max_factor = min(width / size[0], height / size[1]) / _MIN_OVERSAMPLING
    return 1 << max(int(max_factor).bit_length() - 1, 0)


def downscale_by_two(pixels: np.ndarray) -> np.ndarray:
    """Average 2×2 blocks of a (height, width, channels) image, without any odd row or column."""
    height, width = (max(side // 2, 1) for side in pixels.shape[:2])
    cropped = pixels[: 2 * height, : 2 * width]  # OpenCV is fast at exact ratios
    if pixels.shape[2] > _MAX_OPENCV_CHANNELS:
        return np.dstack([downscale_by_two(group) for group in split_channel_groups(cropped)])
    return cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)


def _crop(array: np.ndarray, array_box: Box, window: Box) -> np.ndarray:
    """Return a view of `window` in an array that lies at `array_box` and contains it."""
    left, top = array_box[:2]
    return array[window[1] - top : window[3] - top, window[0] - left : window[2] - left]


def _interpolate_rows(table: np.ndarray, positions: np.ndarray) -> np.ndarray:
    lower = np.minimum(positions.astype(np.intp), len(table) - 2)
    return table[lower] + (table[lower + 1] - table[lower]) * (positions - lower)[:, None]


def _parse_coordinates(values: Any, parameter: str) -> np.ndarray:
    try:
        coordinates = np.asarray(values, dtype=np.float64)
    except TypeError, ValueError, OverflowError:
        received = " ".join(reprlib.repr(values).split())
        raise RegionError(f"{parameter} must contain only numbers, got {received}") from None
    if not (is_valid := np.abs(coordinates) <= MAX_COORDINATE).all():
        raise RegionError(
            f"{parameter} coordinates must be numbers within ±{MAX_COORDINATE:,}, "
            f"got {coordinates[~is_valid][0]:g}"
        )
    return coordinates


def _round_box(corners: np.ndarray) -> Box:
    """Round to the nearest pixel edges, at least one pixel apart."""
    x0, y0, x1, y1 = (int(value) for value in np.floor(corners + 0.5))
    if x1 == x0:
        x0, x1 = int(corners[0] // 1), int(corners[0] // 1) + 1
    if y1 == y0:
        y0, y1 = int(corners[1] // 1), int(corners[1] // 1) + 1
    return x0, y0, x1, y1


def _format_box(corners: Any) -> str:
    return ",".join(f"{value:g}" for value in corners)
