"""Parsing OME-XML: the axes, pages, calibration and times of each image in an OME-TIFF."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from sightword.images.io.calibration import (
    clean_channel_names,
    make_pixel_size,
    parse_magnitude,
    parse_seconds,
)
from sightword.images.io.files import has_tiff_signature, open_binary
from sightword.images.io.tiff_metadata import MAX_PAGES, MISSING_PAGE, StackDescription
from sightword.images.metadata import MICROMETER, PixelSize, validate_stack_shape
from sightword.runtime.errors import ImageError


def parse_ome(
    page: Any, read_page: Callable[[int], Any], directory: Path | None
) -> list[StackDescription]:
    """Describe the part of each OME image that is stored in this file.

    Args:
        page: The file's first `tifffile.TiffPage`.
        read_page: Returns the page with an index, or None if the file lacks it.
        directory: The file's directory, which may hold the companion file with its OME-XML.

    Returns:
        One description for each image, in the order of the XML.
    """
    if not page.is_ome:
        return []
    from defusedxml.ElementTree import fromstring

    root = fromstring(page.description)
    own_uuid = root.get("UUID")
    if directory and (reference := root.find("{*}BinaryOnly")) is not None:
        with suppress(OSError, ImageError):
            name = PureWindowsPath(reference.get("MetadataFile")).name
            root = fromstring(_read_companion_xml(directory / name))
    uuids = {element.text for element in root.iterfind(".//{*}TiffData/{*}UUID")}
    other_uuids = uuids - {own_uuid} if len(uuids) > 1 else set()
    descriptions, page_count = [], 0
    for image in root.iterfind("{*}Image"):
        pixels = image.find("{*}Pixels")
        all_blocks = [] if pixels is None else pixels.findall("{*}TiffData")
        if blocks := [b for b in all_blocks if b.findtext("{*}UUID") not in other_uuids]:
            own_page = read_page(int(blocks[0].get("IFD", 0))) or page
            is_partial = len(blocks) < len(all_blocks)
            description = _parse_image(image, blocks, own_page, is_partial, MAX_PAGES - page_count)
            page_count += description.page_count
            descriptions.append(description)
    return descriptions


def _read_companion_xml(path: Path) -> bytes | str:
    import tifffile

    with open_binary(path, any_size=path.suffix.lower() != ".ome") as file:
        if has_tiff_signature(file):
            return str(tifffile.TiffFile(file).pages.first.description)
    with open_binary(path) as file:
        return file.read()


def _parse_image(
    image: Any, blocks: list, page: Any, is_partial: bool, max_pages: int
) -> StackDescription:
    """`blocks` are the `TiffData` elements in this file; `is_partial` if others are elsewhere."""
    pixels = image.find("{*}Pixels")
    axes = pixels.get("DimensionOrder", "")[:1:-1]
    if sorted(axes) != sorted("TZC"):
        raise ValueError(f"DimensionOrder must end in T, Z and C, got {axes!r}")
    lengths = {axis: int(pixels.get(f"Size{axis}")) for axis in axes}
    lengths["C"] = max(lengths["C"] // page.samplesperpixel, 1)
    shape = tuple(lengths.values())
    validate_stack_shape(axes + page.axes, shape + page.shape)
    if math.prod(shape) > max_pages:
        raise ImageError(f"the file declares more than {MAX_PAGES:,} pages; save it in parts")
    indices = np.full(math.prod(shape), MISSING_PAGE, np.int32)
    for block in blocks:
        start = np.ravel_multi_index([int(block.get(f"First{a}", 0)) for a in axes], shape)
        count = int(block.get("PlaneCount", 1 if "IFD" in block.attrib else len(indices)))
        block_indices = indices[start : start + count]
        block_indices[:] = int(block.get("IFD", 0)) + np.arange(len(block_indices))
    names = [channel.get("Name") for channel in pixels.iterfind("{*}Channel")]
    timestamps = _parse_timestamps(pixels)
    interval = parse_seconds(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
    if is_partial:
        table = indices.reshape(shape)
        present = [np.unique(coordinates) for coordinates in np.nonzero(table != MISSING_PAGE)]
        indices, shape = table[np.ix_(*present)].ravel(), tuple(map(len, present))
        frames = enumerate(present[axes.index("T")].tolist())
        timestamps = {n: timestamps[frame] for n, frame in frames if frame in timestamps}
        if len(names) == lengths["C"]:
            names = [names[channel] for channel in present[axes.index("C")]]
    spacing = parse_magnitude(pixels.get("PhysicalSizeZ"))
    return StackDescription(
        page,
        axes + page.axes,
        shape + page.shape,
        indices,
        clean_channel_names(names),
        declares_channels=shape[axes.index("C")] > 1,
        pixel_size=_parse_pixel_size(pixels),
        slice_spacing=(spacing, pixels.get("PhysicalSizeZUnit", MICROMETER)) if spacing else None,
        frame_interval=parse_magnitude(interval),
        timestamps=timestamps if any(timestamps.values()) else None,
        name=image.get("Name", ""),
    )


def _parse_timestamps(pixels: Any) -> dict[int, float]:
    """Return the time of each frame: that of its earliest slice and channel."""
    timestamps: dict[int, float] = {}
    for plane in pixels.iterfind("{*}Plane[@DeltaT]"):
        seconds = parse_seconds(plane.get("DeltaT"), plane.get("DeltaTUnit", "s"))
        if seconds is not None:
            frame = int(plane.get("TheT", 0))
            timestamps[frame] = min(seconds, timestamps.get(frame, math.inf))
    return timestamps


def _parse_pixel_size(pixels: Any) -> PixelSize | None:
    axes = ("X", "Y" if pixels.get("PhysicalSizeY") else "X")
    width, height = (pixels.get(f"PhysicalSize{axis}") for axis in axes)
    x_unit, y_unit = (pixels.get(f"PhysicalSize{axis}Unit", MICROMETER) for axis in axes)
    return make_pixel_size(width, height, x_unit, y_unit)
