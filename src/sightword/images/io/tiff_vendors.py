"""The TIFF variants of slide scanners and microscopes, such as SVS, NDPI, LSM and STK.

`tiff` is a `tifffile.TiffFile` and `page` a `tifffile.TiffPage`.
"""

import re
from typing import Any

from sightword.images.io.calibration import clean_channel_names, make_pixel_size, parse_magnitude
from sightword.images.io.tiff_metadata import StackDescription
from sightword.images.metadata import MICROMETER, PixelSize

# Read through tifffile's `series`. None of these opens another file.
VENDOR_FORMATS = (
    *("lsm", "stk", "fluoview", "sis", "nih", "qpi", "svs", "ndpi", "scn", "bif", "philips"),
    *("huron", "motic", "mikroscan", "trestle", "indica", "avs"),
)
_MICRONS_PER_PIXEL = re.compile(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+(?:e-?\d+)?)", re.I)  # as in Aperio's
_METASERIES_KEYS = ("spatial-calibration-x", "spatial-calibration-y", "spatial-calibration-units")


def parse_vendor_format(tiff: Any) -> list[StackDescription]:
    """Describe each image of a file in one of `VENDOR_FORMATS`; return [] for other files."""
    kind = next((kind for kind in VENDOR_FORMATS if getattr(tiff, f"is_{kind}")), None)
    try:
        return [_describe_series(series) for series in tiff.series(kind=kind)] if kind else []
    except AssertionError, AttributeError, RuntimeError:  # tifffile on an incomplete file
        return []


def _describe_series(series: Any) -> StackDescription:
    axes, shape = series.axes, series.shape
    if axes.startswith("MP"):  # mosaic tiles at several positions
        axes, shape = axes[1:], (shape[0] * shape[1], *shape[2:])
    coordinates, steps = series.coords, series.coord_scales
    spacing, z_unit = parse_magnitude(steps.get("Z")), series.coord_units.get("Z")
    times = coordinates["T"].tolist() if "T" in coordinates else []
    names = coordinates["C"].tolist() if "C" in coordinates else []
    return StackDescription(
        series.keyframe,
        axes.replace("M", "P"),
        shape,
        channel_names=clean_channel_names(names),
        declares_channels="C" in axes and shape[axes.index("C")] > 1,
        pixel_size=make_pixel_size(*series.mpp) if series.mpp else None,
        slice_spacing=(spacing, z_unit) if spacing and z_unit else None,
        frame_interval=parse_magnitude(steps.get("T")),
        timestamps={n: time - times[0] for n, time in enumerate(times)} or None,
        name=series.name,
        pages=None if series.is_truncated else list(series),
    )


def parse_vendor_pixel_size(page: Any) -> PixelSize | None:
    """Return the pixel size in an Aperio, MetaMorph, FEI or Zeiss SEM tag, or None."""
    if match := _MICRONS_PER_PIXEL.search(page.description):
        return make_pixel_size(*[match[1].replace(",", ".")] * 2)
    if page.is_metaseries:
        plane = page.parent.metaseries_metadata["PlaneInfo"]
        if plane.get("spatial-calibration-state"):
            return make_pixel_size(*(plane[key] for key in _METASERIES_KEYS))
    if page.is_fei:
        scan = page.parent.fei_metadata["Scan"]
        return make_pixel_size(scan["PixelWidth"] * 1e6, scan["PixelHeight"] * 1e6, MICROMETER)
    if page.is_sem:
        metadata = page.parent.sem_metadata
        _, size, unit = metadata.get("ap_image_pixel_size") or metadata["ap_pixel_size"]
        return make_pixel_size(size, size, unit)
    return None
