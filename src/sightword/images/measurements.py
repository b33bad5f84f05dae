"""The size, shape and intensity of objects, as scikit-image's `regionprops` defines them.

`regionprops` itself is slow to import, and has no perimeter for non-square pixels.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Protocol

import cv2
import numpy as np

from sightword.images.geometry import Region
from sightword.images.georeference import Georeference
from sightword.images.image import Picture
from sightword.images.intensity import select_valid_samples
from sightword.images.io import ImageSource
from sightword.images.metadata import PixelSize

_UNCALIBRATED = PixelSize(1, 1, "px")
_CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))

# Filtering the border with this kernel encodes each pixel's number of horizontal, vertical and
# diagonal border neighbors as one mixed-radix number.
_HORIZONTAL, _VERTICAL, _DIAGONAL = 2, 6, 18
_OUTER_ROW = [_DIAGONAL, _VERTICAL, _DIAGONAL]
_NEIGHBOR_KERNEL = np.array([_OUTER_ROW, [_HORIZONTAL, 1, _HORIZONTAL], _OUTER_ROW], "f4")
# Benkrid and Crookes: the diagonal fraction of a step, by (straight, diagonal) neighbor counts.
_DIAGONAL_FRACTIONS: dict[tuple[int, int], float] = {
    **dict.fromkeys(product((2, 3), (0, 1, 2)), 0),
    **{(1, 1): 0.5, (1, 2): 0.5, (0, 2): 1, (1, 3): 1},
}


class HasRegion(Protocol):
    """An object with a `region`, such as a detection."""

    @property
    def region(self) -> Region: ...


@dataclass(frozen=True)
class Measurements:
    """The measurements of one object. The field names are also output columns and JSON keys.

    Attributes:
        area: In square `unit`.
        centroid: x and y in `unit`, from the center of the top left pixel.
        perimeter: In `unit`.
        major_axis: The length of the ellipse with the same second moments, in `unit`.
        minor_axis: The width of that ellipse, in `unit`.
        unit: The unit of the file's pixel size, or "px".
        mean_intensity: The mean raw value of each channel; None if all pixels are nodata.
    """

    area: float
    centroid: tuple[float, float]
    perimeter: float
    major_axis: float
    minor_axis: float
    unit: str
    mean_intensity: tuple[float | None, ...]


def measure(image: ImageSource | Picture, objects: Iterable[HasRegion]) -> list[Measurements]:
    """Measure detected objects, in physical units if the file specifies a pixel size.

    Args:
        image: The image that was passed to `detect`.
        objects: The detections, or other objects with a `region`.

    Returns:
        The measurements of each object, in order.

    Raises:
        ImageError: If `image` is unreadable.
        RegionError: If an object lies outside the image.
    """
    image = image if isinstance(image, Picture) else Picture(image)
    regions = [instance.region.clip(image.size) for instance in objects]
    if not regions:
        return []
    values, pixel_size = image.values(), image.pixel_size or _UNCALIBRATED
    georeference = image.layout.georeference
    return [_measure_region(region, values, pixel_size, georeference) for region in regions]


def _measure_region(
    region: Region, values: np.ndarray, pixel_size: PixelSize, georeference: Georeference | None
) -> Measurements:
    x0, y0, x1, y1 = region.box
    width, height = pixel_size.width, pixel_size.height
    if georeference:  # the scale of a map varies across it
        *local_size, unit = georeference.compute_ground_size((x0 + x1) / 2, (y0 + y1) / 2)
        width, height = local_size if unit == pixel_size.unit else (width, height)
    mask = region.mask()
    padded = cv2.copyMakeBorder(mask.astype(np.uint8), 1, 1, 1, 1, cv2.BORDER_CONSTANT)
    moments = cv2.moments(padded)
    pixel_count = moments["m00"]
    x, y = x0 - 1 + moments["m10"] / pixel_count, y0 - 1 + moments["m01"] / pixel_count
    xx, yy = moments["mu20"] * width**2, moments["mu02"] * height**2
    eigenvalue_gap = math.hypot(xx - yy, 2 * moments["mu11"] * width * height)
    major, minor = (max(xx + yy + sign * eigenvalue_gap, 0) / (2 * pixel_count) for sign in (1, -1))
    border = padded - cv2.erode(padded, _CROSS_KERNEL)
    codes = cv2.filter2D(border, -1, _NEIGHBOR_KERNEL, borderType=cv2.BORDER_CONSTANT)
    return Measurements(
        pixel_count * width * height,
        (x * pixel_size.width, y * pixel_size.height),
        float(_build_perimeter_table(width, height)[codes[border.view(bool)]].sum()),
        4 * math.sqrt(major),
        4 * math.sqrt(minor),
        pixel_size.unit,
        tuple(_compute_mean(values[y0:y1, x0:x1, band][mask]) for band in range(values.shape[2])),
    )


def _compute_mean(values: np.ndarray) -> float | None:
    samples = select_valid_samples(values)
    return float(samples.mean(dtype=np.float64)) if samples.size else None


@lru_cache(8)
def _build_perimeter_table(width: float, height: float) -> np.ndarray:
    """Return a border pixel's contribution to the perimeter, by its `_NEIGHBOR_KERNEL` code."""
    lengths = np.zeros(int(_NEIGHBOR_KERNEL.sum()) + 1)
    for horizontal, vertical, diagonal in product(range(3), range(3), range(5)):
        if (fraction := _DIAGONAL_FRACTIONS.get((horizontal + vertical, diagonal))) is not None:
            straight = (horizontal * width + vertical * height) / max(horizontal + vertical, 1)
            code = 1 + horizontal * _HORIZONTAL + vertical * _VERTICAL + diagonal * _DIAGONAL
            lengths[code] = (1 - fraction) * straight + fraction * math.hypot(width, height)
    return lengths
