"""Dot masks, in which each object is marked by a pixel or a small spot."""

import statistics
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np

from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.label_map import BACKGROUND, LabelMap
from sightword.datasets.masks import (
    TRANSPARENT,
    ImplicitLabelMap,
    convert_to_integers,
    convert_to_intensity,
    map_values_to_classes,
)
from sightword.datasets.samples import Annotation
from sightword.images import Picture
from sightword.images.geometry import Region
from sightword.images.masks import MaskFile, MaskImage, read_mask
from sightword.runtime.errors import DataError

MAX_DOT_SIDE_PIXELS = 5  # a larger spot is an outline, unless the file is named as a dot mask
_MAX_RESAMPLED_SIDE_PIXELS = 2  # of a one-pixel dot, plus 1 in a JPEG; larger dots are all equal
_MAX_DOT_COVERAGE = 0.25  # fraction of the image that is not background
_MIN_DOT_FRACTION = 0.8  # of the connected components; dots may touch, or be cut by the border
_MIN_LOSSY_CONTRAST = 100  # 8-bit levels between a dot and the background, above JPEG noise


@dataclass(frozen=True)
class DotMaskAnnotator:
    """An `Annotator` that returns a point for each dot.

    Attributes:
        path: The mask.
        classes: The class of all dots, or the map that names the value of each.
        max_side: The side in pixels above which a spot is a semantic mask, or None for no limit.
    """

    path: MaskFile
    classes: str | LabelMap | ImplicitLabelMap
    max_side: int | None = None

    def __call__(self, image: Picture) -> list[Annotation]:
        with wrap_read_errors(self.path):
            mask = read_mask(self.path, image)
            return [
                annotation
                for label, region in self._iter_class_regions(mask)
                for annotation in self._convert_region(label, region)
            ]

    def _iter_class_regions(self, mask: MaskImage) -> Iterator[tuple[str, Region]]:
        values = convert_to_integers(mask)
        if not (is_dot := find_foreground(mask, values)).any():
            return
        if isinstance(self.classes, str):
            yield self.classes, Region.from_mask(is_dot)
            return
        if self.max_side is None:
            components, peaks = _compute_peaks(values, is_dot)
            values = peaks[components]
        dot_values = np.unique(values[is_dot]).tolist()
        names = map_values_to_classes(mask, dot_values, self.classes)
        for value, name in zip(dot_values, names, strict=True):
            if name and name != BACKGROUND:
                yield name, Region.from_mask(is_dot & (values == value))

    def _convert_region(self, label: str, region: Region) -> Iterator[Annotation]:
        _, labels, stats, centers = cv2.connectedComponentsWithStats(region.mask().view(np.uint8))
        is_area = _get_sides(stats) > (self.max_side or np.inf)
        for center in centers[1:][~is_area]:
            yield Annotation(label, Region.from_point(center + region.box[:2] + 0.5))
        if is_area.any():
            area = Region.from_mask(
                np.append(False, is_area)[labels.astype(np.intp)], region.box[:2]
            )
            yield Annotation(label, area, is_semantic_mask=True)


def find_foreground(mask: MaskImage, values: np.ndarray) -> np.ndarray:
    """Return the pixels that differ from the background, which is the median of `values`."""
    if mask.is_lossy:
        levels = convert_to_intensity(mask).astype(np.int16)
        return np.abs(levels - _compute_median(levels)) > _MIN_LOSSY_CONTRAST
    return (values != _compute_median(values)) & (values != TRANSPARENT)


def are_dot_masks(masks: Iterable[tuple[MaskImage, np.ndarray]], max_side: int | None) -> bool:
    """Return whether masks hold only spots of one size, unlike the outlines of small objects.

    Args:
        masks: Each mask with its integer values. None is consumed after the first without dots.
        max_side: The side of the largest dot in pixels, or None if spots of any size are dots.
    """
    all_areas: list[int] = []
    is_pixel_sized: list[bool] = []
    for mask, values in masks:
        is_foreground = find_foreground(mask, values)
        if not 0 < np.count_nonzero(is_foreground) <= _MAX_DOT_COVERAGE * values.size:
            return False
        stats = cv2.connectedComponentsWithStats(is_foreground.view(np.uint8))[2]
        sides, areas = _get_sides(stats), stats[1:, cv2.CC_STAT_AREA]
        is_small = sides <= (max_side or np.inf)
        # One large region among many specks is a noisy mask.
        if is_small.mean() < _MIN_DOT_FRACTION or areas[is_small].sum() <= areas.sum() / 2:
            return False
        all_areas += areas.tolist()
        is_pixel_sized += (sides <= _MAX_RESAMPLED_SIDE_PIXELS + mask.is_lossy).tolist()
    if not all_areas or max_side is None:
        return bool(all_areas)
    is_stamped = np.equal(all_areas, statistics.mode(all_areas)) & (len(all_areas) > 1)
    return bool(max(is_stamped.mean(), np.mean(is_pixel_sized)) >= _MIN_DOT_FRACTION)


def count_dots_by_value(mask: MaskImage, values: np.ndarray) -> dict[int, int]:
    """Count the dots by their peak value."""
    _, peaks = _compute_peaks(values, find_foreground(mask, values))
    distinct_values, counts = np.unique(peaks[1:], return_counts=True)
    return dict(zip(distinct_values.tolist(), counts.tolist(), strict=True))


def has_void_background(mask: MaskImage, label_map: LabelMap) -> bool:
    """Return whether `label_map` declares the pixels around the dots to be unlabeled."""
    with suppress(DataError):  # the background need not be listed
        background = _compute_median(convert_to_integers(mask))
        return map_values_to_classes(mask, [background], label_map) == [None]
    return False


def _compute_peaks(values: np.ndarray, is_dot: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's component, and each component's highest value, despite soft edges."""
    component_count, components = cv2.connectedComponents(is_dot.view(np.uint8))
    peaks = np.zeros(component_count, np.int64)
    np.maximum.at(peaks, components[is_dot], values[is_dot])
    return components, peaks


def _compute_median(values: np.ndarray) -> int:
    return int(np.partition(values.ravel(), values.size // 2)[values.size // 2])


def _get_sides(stats: np.ndarray) -> np.ndarray:
    return stats[1:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1)
