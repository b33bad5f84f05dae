"""Parsing the description of an ImageJ TIFF: axes, channel names and calibration.

`tiff` is a `tifffile.TiffFile` and `page` a `tifffile.TiffPage`.
"""

import math
from typing import Any

from sightword.images.io.calibration import (
    clean_channel_names,
    make_pixel_size,
    parse_magnitude,
    parse_seconds,
)
from sightword.images.io.tiff_metadata import StackDescription
from sightword.images.metadata import UNKNOWN_AXIS, PixelSize

_AXIS_KEYS = {"T": "frames", "Z": "slices", "C": "channels"}
_DEFAULT_SPACING = 1.0  # ImageJ's `FileSaver` omits a slice spacing of exactly this


def parse_imagej(tiff: Any, page: Any) -> StackDescription | None:
    """Describe the stack that starts at `page`, or return None without ImageJ metadata."""
    if not (metadata := tiff.imagej_metadata):
        return None
    lengths = {axis: int(metadata.get(key, 1)) for axis, key in _AXIS_KEYS.items()}
    channel_count, image_count = lengths["C"], int(metadata.get("images", 1))
    are_channels_samples = channel_count == page.samplesperpixel and (
        page.planarconfig != 1
        or image_count <= lengths["T"] * lengths["Z"]
        or not tiff.pages.is_multipage
    )
    if are_channels_samples:
        lengths["C"] = 1
    order = str(metadata.get("order", "czt")).upper()[::-1]
    axes = order if sorted(order) == sorted("TZC") else "TZC"
    shape = tuple(lengths[axis] for axis in axes)
    if math.prod(shape) == 1 and channel_count == 1 and image_count > 1:
        axes, shape = UNKNOWN_AXIS, (image_count,)
    elif math.prod(shape) == 1 and channel_count == 1 and tiff.pages.is_multipage:
        return None  # pages were appended to a single ImageJ image
    labels = metadata.get("Labels")
    labels = labels if isinstance(labels, list) and axes[-1] == "C" else []
    is_per_channel = all(label == labels[n % channel_count] for n, label in enumerate(labels))
    has_names = is_per_channel and channel_count > 1
    spacing = parse_magnitude(metadata.get("spacing", _DEFAULT_SPACING))
    spacing_unit = metadata.get("zunit", metadata.get("unit", ""))
    interval = parse_seconds(metadata.get("finterval"), metadata.get("tunit", "s"))
    return StackDescription(
        page,
        axes + page.axes,
        shape + page.shape,
        channel_names=clean_channel_names(labels[:channel_count]) if has_names else (),
        declares_channels=channel_count > 1,
        slice_spacing=(spacing, spacing_unit) if spacing else None,
        has_default_spacing="spacing" not in metadata,
        frame_interval=parse_magnitude(interval),
    )


def parse_imagej_pixel_size(page: Any) -> PixelSize | None:
    """Return the pixel size from the resolution tags and ImageJ's unit, or None."""
    metadata = page.parent.imagej_metadata or {}
    if "unit" not in metadata or "XResolution" not in page.tags:
        return None
    (x_resolution, y_resolution), unit = page.resolution, metadata["unit"]
    return make_pixel_size(1 / x_resolution, 1 / y_resolution, unit, metadata.get("yunit", unit))
