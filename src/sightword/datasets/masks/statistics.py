"""Measurements of masks: values and shapes, binary content, and the labeled planes of a stack."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import cv2
import numpy as np

from sightword.datasets.masks import (
    MAX_INSTANCES,
    TRANSPARENT,
    VOID_VALUES,
    compute_value_boxes,
    convert_to_indices,
    convert_to_integers,
    convert_to_intensity,
    extract_region,
    is_natural_image,
)
from sightword.datasets.samples import are_scribbles
from sightword.images import Picture, PlaneRef, Planes, open_planes
from sightword.images.geometry import Box, Region
from sightword.images.io.files import get_stat_signature
from sightword.images.masks import MaskFile, MaskImage, read_mask
from sightword.runtime.errors import DataError, ImageError, SightwordError

_MAX_SAMPLED_MASKS = 24  # non-blank masks that are measured in one set
_MAX_SAMPLED_PIXELS = 30_000_000  # in those masks together
_MAX_BLANK_MASKS = 200  # after which sampling stops, once one mask is non-blank
_MAX_MEASURED_VALUES = 40  # whose shapes are measured in one mask
_MIN_MAIN_COMPONENT_FRACTION = 0.8  # of an object's area; occlusion may split off the rest
_MIN_CONTRAST_LEVELS = 20  # 8-bit RGB distance between objects and their background

_JPEG_NOISE_LEVELS = 32  # bound on the change that JPEG makes to most pixels
_MAX_FLAT_FRACTION = 0.1  # of the gray pixels: a soft edge has a gradient, a gray class has none
_MIN_BLACK_OR_WHITE_FRACTION = 0.6  # of all pixels
_MAX_CLASS_LEVELS = 12  # more distinct gray levels imply soft edges
_EDGE_KERNEL = np.ones((5, 5), np.uint8)
_GRADIENT_KERNEL = np.ones((3, 3), np.uint8)

type MaskPairs = Sequence[tuple[MaskFile, MaskFile]]  # (image, mask)


@dataclass
class MaskStatistics:
    """Lazily computed measurements of one non-blank mask."""

    image: MaskFile
    decoded_mask: MaskImage
    values: np.ndarray  # (height, width) integers
    boxes_by_value: dict[int, Box]  # the bounding box of each distinct value, 0 and void included
    is_color: bool  # False for indices that were saved as gray RGB

    @cached_property
    def ids(self) -> list[int]:
        """The distinct values, except 0 and void."""
        return [value for value in self.boxes_by_value if value > 0 and not self._is_void(value)]

    @property
    def has_void(self) -> bool:
        """Whether the mask has nodata, or 255 or 65535 without the preceding value."""
        has_nodata = self.decoded_mask.is_nodata is not None
        return has_nodata or any(map(self._is_void, self.boxes_by_value))

    def _is_void(self, value: int) -> bool:
        return not self.is_color and value in VOID_VALUES and value - 1 not in self.boxes_by_value

    @property
    def is_high_bit_depth(self) -> bool:
        """Whether the mask is grayscale with more than 8 bits."""
        return not self.decoded_mask.is_color and self.decoded_mask.values.dtype.itemsize > 1

    @property
    def has_consecutive_ids(self) -> bool:
        """Whether `ids` is 1, 2, ..., n."""
        return max(self.ids, default=0) == len(self.ids)

    @cached_property
    def regions(self) -> list[Region]:
        """The regions of an evenly spaced subset of `ids`."""
        stride = len(self.ids) // _MAX_MEASURED_VALUES + 1
        return [
            extract_region(self.values, {v: self.boxes_by_value[v]}) for v in self.ids[::stride]
        ]

    @property
    def connected_region_count(self) -> int:
        """The number of `regions` that consist mainly of one connected component."""
        return sum(map(_is_connected, self.regions))

    @property
    def is_zero(self) -> np.ndarray:
        """The pixels that are 0 or nodata, which GIS tools declare the background of IDs to be."""
        is_nodata = self.decoded_mask.is_nodata
        return self.values == 0 if is_nodata is None else (self.values == 0) | is_nodata

    @property
    def has_background(self) -> bool:
        """Whether the value 0 covers clearly more pixels than the median region."""
        median_area = np.median([region.area for region in self.regions] or [0])
        return bool(np.count_nonzero(self.is_zero) > 1.5 * median_area)

    @cached_property
    def has_scribbles_on_zero(self) -> bool:
        """Whether the nonzero values form scribbles."""
        boxes = {value: box for value, box in self.boxes_by_value.items() if value > 0}
        if 0 not in self.boxes_by_value or not boxes or len(boxes) > _MAX_MEASURED_VALUES:
            return False
        regions = [extract_region(self.values, {value: box}) for value, box in boxes.items()]
        height, width = self.values.shape
        return are_scribbles(regions, (width, height))

    @property
    def zero_fraction(self) -> float:
        """The fraction of pixels that are 0."""
        return 1 - np.count_nonzero(self.values) / self.values.size

    def has_similar_regions(self) -> bool:
        """Return whether the regions are closer in color to each other than to the background."""
        try:
            pixels = Picture(self.image).pixels()
        except SightwordError:
            return False
        if pixels.shape[:2] != self.values.shape or not self.regions:
            return False
        colors = np.array([_compute_mean_color(pixels, region) for region in self.regions])
        background = cv2.mean(pixels, self.is_zero.view(np.uint8))[:3]
        contrast = np.linalg.norm(colors.mean(axis=0) - background)
        spread = np.linalg.norm(colors - colors.mean(axis=0), axis=1).mean()
        return bool(contrast > max(_MIN_CONTRAST_LEVELS, 4 * spread))


def sample_mask_statistics(pairs: MaskPairs) -> Iterator[MaskStatistics]:
    """Measure an evenly spaced, bounded sample of the masks, so that the cost is constant."""
    stride = -(-len(pairs) // _MAX_SAMPLED_MASKS)
    mask_count = blank_count = pixel_count = 0
    for image, path in (pair for start in range(stride) for pair in pairs[start::stride]):
        statistics = _measure_mask(image, path)
        if statistics is None:
            blank_count += 1
        else:
            yield statistics
            mask_count, pixel_count = mask_count + 1, pixel_count + statistics.values.size
        is_sample_full = mask_count == _MAX_SAMPLED_MASKS or pixel_count > _MAX_SAMPLED_PIXELS
        if is_sample_full or (mask_count and blank_count > _MAX_BLANK_MASKS):
            return


def count_max_ids_per_file(masks: Sequence[MaskStatistics]) -> int:
    """Return the largest number of distinct IDs in one file, over all planes of a stack."""
    ids_by_file: dict[object, set[int]] = {}
    for mask in masks:
        file = mask.image.file if isinstance(mask.image, PlaneRef) else mask.image
        ids_by_file.setdefault(file, set()).update(mask.ids)
    return max(map(len, ids_by_file.values()), default=0)


def _measure_mask(image: MaskFile, path: MaskFile) -> MaskStatistics | None:
    try:
        mask = read_mask(path, Picture(path))
        indices = convert_to_indices(mask)
        values = convert_to_integers(mask) if indices is None else indices
        boxes = compute_value_boxes(values, MAX_INSTANCES)
    except SightwordError:
        return None  # the error is reported when the sample is opened
    boxes.pop(TRANSPARENT, None)
    if not any(boxes) or is_natural_image(boxes, values.size):
        return None
    return MaskStatistics(image, mask, values, boxes, indices is None)


def _is_connected(region: Region) -> bool:
    _, _, stats, _ = cv2.connectedComponentsWithStats(region.mask().view(np.uint8))
    areas = stats[1:, cv2.CC_STAT_AREA]
    return bool(areas.max() >= _MIN_MAIN_COMPONENT_FRACTION * areas.sum())


def _compute_mean_color(pixels: np.ndarray, region: Region) -> Sequence[float]:
    x0, y0, x1, y1 = region.box
    return cv2.mean(pixels[y0:y1, x0:x1], region.mask().view(np.uint8))[:3]


def are_binary_masks(paths: Iterable[MaskFile]) -> bool:
    """Return whether the masks use white, and otherwise only black, noise and soft edges."""
    has_white = False
    for path in paths:
        try:
            mask = read_mask(path, Picture(path))
        except SightwordError:
            continue  # the error is reported when the sample is opened
        if not _is_achromatic(mask) or not _is_bilevel(levels := convert_to_intensity(mask), mask):
            return False
        has_white = has_white or levels.max() > 127
    return bool(has_white)


def _is_achromatic(mask: MaskImage) -> bool:
    if mask.alpha is not None and mask.palette is None and mask.alpha.min() < mask.alpha.max():
        return False  # scribbles on a transparent layer
    if mask.palette is not None:
        indices = np.flatnonzero(_compute_histogram(mask.values))
        colors = mask.palette.take(indices, axis=0, mode="clip")
        return len(np.unique(colors, axis=0)) == len(colors) and not np.ptp(colors, axis=1).any()
    if mask.is_color:
        red, green, blue, _ = cv2.split(mask.values.view(np.uint8).reshape(*mask.values.shape, 4))
        chroma = max(cv2.norm(green, other, cv2.NORM_INF) for other in (red, blue))
        return chroma <= (_JPEG_NOISE_LEVELS if mask.is_lossy else 0)
    return bool(mask.values.min() >= 0 and mask.values.max() <= 65535)


def _compute_histogram(levels: np.ndarray) -> np.ndarray:
    return cv2.calcHist([np.ascontiguousarray(levels)], [0], None, [256], [0, 256]).ravel()


def _is_bilevel(levels: np.ndarray, mask: MaskImage) -> bool:
    """Return whether all gray pixels are noise or soft edges."""
    if not cv2.countNonZero(cv2.inRange(levels, 1, 254)):
        return True
    counts = _compute_histogram(levels)
    gray_levels = np.flatnonzero(counts[1:255]) + 1
    if gray_levels[-1] < _JPEG_NOISE_LEVELS:
        return mask.is_lossy and not counts[255]  # low indices, or the noise of a blank JPEG
    is_noisy = mask.is_lossy or np.count_nonzero(gray_levels > 255 - _JPEG_NOISE_LEVELS) > 2
    margin = _JPEG_NOISE_LEVELS if is_noisy else 0
    is_gray = (levels > margin) & (levels < 255 - margin)
    gray_count = np.count_nonzero(is_gray)
    if gray_count > (1 - _MIN_BLACK_OR_WHITE_FRACTION) * levels.size:
        return False
    gradients = cv2.morphologyEx(levels, cv2.MORPH_GRADIENT, _GRADIENT_KERNEL)[is_gray]
    if np.count_nonzero(gradients <= margin // 2) > _MAX_FLAT_FRACTION * gray_count:
        return False
    # A few levels may be classes of thin lines, which unlike soft edges are not adjacent to white.
    edge_count = np.count_nonzero(cv2.dilate(levels, _EDGE_KERNEL)[is_gray] == 255)
    return len(gray_levels) > _MAX_CLASS_LEVELS or bool(2 * edge_count >= gray_count)


def find_labeled_planes(mask_path: Path, stack: Planes) -> tuple[PlaneRef, ...]:
    """Return the planes of a label stack that label the corresponding planes of `stack`."""
    return _scan_planes(mask_path, get_stat_signature(mask_path), _infer_axes(mask_path, stack))


def _infer_axes(mask_path: Path, stack: Planes) -> str | None:
    """A label stack rarely records its axes, so try those of its image stack."""
    layout = stack.layout
    plane_count, slice_count = layout.plane_count or 1, layout.get_axis_length("Z") or 1
    # The same shape, a flat list of pages, or ImageJ's, in which positions are additional frames.
    shapes = [layout.shape, (plane_count,), (plane_count // slice_count, slice_count)]
    for axes in (None, layout.axes + "YX", layout.axes + "CYX"):
        with suppress(ImageError):
            if open_planes(mask_path, axes).layout.shape in shapes:
                return axes
    actual, expected = (
        "×".join(map(str, shape or (1,)))
        for shape in (open_planes(mask_path).layout.shape, layout.shape)
    )
    advice = "" if layout.has_explicit_axes else ". If its pages are channels, add --axes CYX"
    raise DataError(
        f"{stack.name} has {expected} planes, but its labels in {mask_path.name} have {actual}; "
        f"give the labels the image's planes, and leave the unlabeled ones empty{advice}"
    )


@lru_cache(256)
def _scan_planes(mask_path: Path, stat_signature: str, axes: str | None) -> tuple[PlaneRef, ...]:
    """An all-zero plane is unlabeled, unless the stack fills its unlabeled planes with void."""
    nonzero_planes: list[int] = []
    zero_planes: list[int] = []
    has_void_plane = False
    for plane in open_planes(mask_path, axes):
        mask = read_mask(plane.source, plane)
        values = np.nan_to_num(mask.values, nan=-1)
        low, high = values.min(), values.max()
        is_nodata = mask.is_nodata is not None and mask.is_nodata.all()
        if is_nodata or high < 0 or (low == high and low in VOID_VALUES):
            has_void_plane = True
        else:
            (nonzero_planes if high > 0 else zero_planes).append(plane.index)
    indices = sorted(nonzero_planes + zero_planes) if has_void_plane else nonzero_planes
    return tuple(PlaneRef(mask_path, index, axes) for index in indices)
