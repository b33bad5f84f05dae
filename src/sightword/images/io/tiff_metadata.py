"""`StackDescription`, and the TIFF metadata of tifffile, GDAL and the baseline resolution tags.

`page` is a `tifffile.TiffPage`.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from sightword.images.io.calibration import PARSE_ERRORS, clean_channel_names, make_pixel_size
from sightword.images.metadata import (
    METERS_PER_UNIT,
    MICROMETER,
    UNKNOWN_AXIS,
    PixelSize,
    is_channels_last_shape,
)

MISSING_PAGE = -1  # in `StackDescription.page_indices`
MAX_PAGES = 2_000_000  # bounds the page tables that a file can make us allocate

_GDAL_METADATA_TAG = 42112  # TIFF tag code
_MIN_PRINT_PIXEL_METERS = 1e-5  # a finer resolution comes from a microscope
_RESOLUTION_UNITS = {2: "in", 3: "cm", 4: "mm", 5: MICROMETER}  # by ResolutionUnit tag value


@dataclass(frozen=True)
class StackDescription:
    """One image of a TIFF as an array in page order, in which each page fills the last axes."""

    page: Any  # the first page, whose tags describe all
    axes: str
    shape: tuple[int, ...]
    page_indices: np.ndarray | None = None  # of each page in the file; None for file order
    channel_names: tuple[str, ...] = ()
    declares_channels: bool = False  # then three samples per pixel are not red, green and blue
    pixel_size: PixelSize | None = None
    slice_spacing: tuple[float, str] | None = None  # value, unit
    has_default_spacing: bool = False
    frame_interval: float | None = None  # seconds
    timestamps: dict[int, float] | None = None  # seconds, by frame index
    name: str = ""
    pages: Sequence[Any] | None = None  # if tifffile has located them, and corrected their tags

    @property
    def page_count(self) -> int:
        """The number of pages that `shape` requires."""
        return int(math.prod(self.shape) // self.page.size)


def parse_shaped(page: Any) -> StackDescription | None:
    """Parse the JSON description that tifffile writes."""
    if not page.shaped_description:
        return None
    metadata = json.loads(page.shaped_description)
    shape, axes = tuple(map(int, metadata["shape"])), str(metadata.get("axes", "")).upper()
    if math.prod(shape) % page.size:
        return None
    if len(axes) != len(shape) or not set("YX") <= set(axes):
        page_count = math.prod(shape) // page.size
        if page_count == 1:
            return None
        axis_counts = range(max(len(shape) - page.ndim, 0), len(shape) + 1)
        outer_shape = next(shape[:n] for n in axis_counts if math.prod(shape[:n]) >= page_count)
        if math.prod(outer_shape) != page_count:
            return None
        axes, shape = UNKNOWN_AXIS * len(outer_shape) + page.axes, outer_shape + page.shape
        # tifffile writes an array of shape (height, width, 5) as one page for each row.
        if axes == "QYX" and is_channels_last_shape(shape):
            axes = "YXC"
    return StackDescription(page, axes, shape, declares_channels="C" in axes)


def parse_gdal_band_names(page: Any) -> tuple[str, ...]:
    """Return the band descriptions that GDAL has written, or () if they are unusable."""
    from defusedxml.ElementTree import fromstring

    names = {}
    with suppress(SyntaxError, TypeError, ValueError):
        for item in fromstring(page.tags.valueof(_GDAL_METADATA_TAG, "<none/>")):
            if item.get("role") == "description":
                names[int(item.get("sample"))] = item.text
    return clean_channel_names([names.get(band) for band in range(page.samplesperpixel)])


def parse_gdal_nodata_values(page: Any) -> list[str]:
    """Return the text of each band's value in GDAL's NODATA_VALUES item, or []."""
    from defusedxml.ElementTree import fromstring

    with suppress(*PARSE_ERRORS):
        root = fromstring(page.tags.valueof(_GDAL_METADATA_TAG, "<none/>"))
        return list(root.findtext("Item[@name='NODATA_VALUES']", "").split())
    return []


def parse_resolution_tags(page: Any) -> PixelSize | None:
    """Return the pixel size in micrometers, or None for a print resolution."""
    if not (unit := _RESOLUTION_UNITS.get(page.resolutionunit)) or "XResolution" not in page.tags:
        return None
    width, height = (METERS_PER_UNIT[unit] / (value or math.inf) for value in page.resolution)
    if unit in ("in", "cm") and width >= _MIN_PRINT_PIXEL_METERS:
        return None
    micrometer = METERS_PER_UNIT[MICROMETER]
    return make_pixel_size(width / micrometer, height / micrometer)
