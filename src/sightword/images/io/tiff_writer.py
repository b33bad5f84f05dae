"""Writing TIFFs: GeoTIFF label maps, and calibrated stacks for ImageJ, Fiji and napari."""

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from sightword.images.color import Color
from sightword.images.image import Picture
from sightword.images.io.tiff import NODATA_TAG
from sightword.images.metadata import PixelSize
from sightword.runtime.files import replace_atomically

_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**28  # 32-bit offsets, less a margin for the tags
_UINT8_TO_UINT16 = 257  # scale factor; a TIFF color map has 16 bits
_COMPRESSION = {"compression": "zlib", "compressionargs": {"level": 3}, "maxworkers": 1}


@dataclass(frozen=True)
class StackMetadata:
    """The dimensions and calibration of a stack to write.

    Attributes:
        frame_count: The length of the time axis.
        slice_count: The length of the depth axis.
        pixel_size: The physical size of a pixel.
        slice_spacing: The distance between slices, in the unit of `pixel_size`.
        frame_interval: The time between frames, in seconds.
        geotiff_tags: Georeferencing, in the format of tifffile's `extratags`.
    """

    frame_count: int = 1
    slice_count: int = 1
    pixel_size: PixelSize | None = None
    slice_spacing: float | None = None
    frame_interval: float | None = None
    geotiff_tags: Sequence[Any] = ()


def write_geotiff(
    path: str | os.PathLike[str],
    labels: np.ndarray,
    palette: Sequence[Color],
    reference_image: Picture,
) -> None:
    """Write a label map as a GeoTIFF: 8-bit indexed, or 16-bit for more than 255 classes.

    Args:
        path: The destination, replaced atomically.
        labels: Class indices, shape (height, width). -1 becomes the nodata value, 255 or 65535.
        palette: The color of each class.
        reference_image: The image whose georeferencing is copied.

    Raises:
        ValueError: If `labels` differs in size from `reference_image`.
    """
    import tifffile

    if labels.shape[::-1] != reference_image.size:
        raise ValueError(f"labels of shape {labels.shape} do not fit {reference_image.name}")
    is_indexed = len(palette) <= 255
    indices = labels.astype(np.uint8 if is_indexed else np.uint16)  # -1 wraps to the maximum
    nodata_tag = (NODATA_TAG, 2, 0, "255" if is_indexed else "65535", True)
    with replace_atomically(Path(path)) as temp_path:
        tifffile.imwrite(
            temp_path,
            indices,
            photometric="palette" if is_indexed else "minisblack",
            colormap=_build_colormap(palette) if is_indexed else None,
            compression="zlib",
            tile=(256, 256),
            metadata=None,
            extratags=[*reference_image.read_geotiff_tags(), nodata_tag],
        )


def write_stack(
    path: Path,
    planes: Iterable[np.ndarray],
    metadata: StackMetadata,
    max_value: int,
    *,
    palette: Sequence[Color] = (),
    channels: Sequence[tuple[str, Color]] = (),
) -> None:
    """Write an ImageJ hyperstack, with one plane in memory at a time.

    Args:
        path: The destination, replaced atomically.
        planes: The slices of each frame in turn. Each is (height, width), RGB, or (height, width,
            len(channels)).
        metadata: The dimensions and calibration.
        max_value: The upper end of the display range, which starts at 0.
        palette: The color map, for uint8 label maps.
        channels: The name and color of each channel, for multichannel planes.
    """
    import tifffile

    first_page, pages, options = _prepare_pages(planes, palette, channels)
    page_count = metadata.frame_count * metadata.slice_count * max(len(channels), 1)
    options |= build_imagej_calibration(metadata.pixel_size, max_value)
    description = options.pop("description") + _format_axes(metadata, len(channels), page_count)
    # ImageJ reads the names, colors and ranges of channels only from an uncompressed file.
    options |= {"contiguous": True} if channels else _COMPRESSION
    geo_tags = list(metadata.geotiff_tags)
    channel_metadata = _build_channel_metadata(channels, page_count, max_value)
    first_tags = [*geo_tags, *tifffile.imagej_metadata_tag(channel_metadata, "<")]
    is_bigtiff = first_page.nbytes * page_count > _MAX_CLASSIC_TIFF_BYTES
    with (
        replace_atomically(path) as temp_path,
        tifffile.TiffWriter(temp_path, bigtiff=is_bigtiff, byteorder="<") as writer,
    ):
        writer.write(first_page, description=description, extratags=first_tags, **options)
        for page in pages:
            writer.write(page, extratags=geo_tags, **options)


def write_series_stacks(
    path: Path,
    stacks: Iterable[tuple[Iterable[np.ndarray], StackMetadata]],
    *,
    palette: Sequence[Color] = (),
    channels: Sequence[tuple[str, Color]] = (),
) -> None:
    """Write an OME-TIFF, in which each stack has its own size and calibration.

    Args:
        path: The destination, replaced atomically.
        stacks: The `planes` and the `metadata` of each stack, as for `write_stack`.
        palette: The color map, for uint8 label maps.
        channels: The name and color of each channel, for multichannel planes.
    """
    import tifffile

    with (
        replace_atomically(path) as temp_path,
        tifffile.TiffWriter(temp_path, bigtiff=True, byteorder="<", ome=True) as writer,
    ):
        for planes, metadata in stacks:
            first_page, pages, options = _prepare_pages(planes, palette, channels)
            options |= _COMPRESSION
            writer.write(
                chain([first_page], pages),
                shape=(
                    *(metadata.frame_count, metadata.slice_count, max(len(channels), 1)),
                    *first_page.shape,
                ),
                dtype=first_page.dtype,
                metadata=_build_ome_metadata(metadata, channels, is_rgb=first_page.ndim == 3),
                extratags=metadata.geotiff_tags,
                **options,
            )


def _prepare_pages(
    planes: Iterable[np.ndarray], palette: Sequence[Color], channels: Sequence[tuple[str, Color]]
) -> tuple[np.ndarray, Iterator[np.ndarray], dict[str, Any]]:
    """Return the first page, the remaining pages, and tifffile's arguments for their colors."""
    pages = iter(planes)
    if channels:
        pages = chain.from_iterable(np.moveaxis(plane, -1, 0) for plane in pages)
    first_page = next(pages)
    if palette and first_page.dtype == np.uint8:
        return first_page, pages, {"photometric": "palette", "colormap": _build_colormap(palette)}
    return first_page, pages, {"photometric": "rgb" if first_page.ndim == 3 else "minisblack"}


def _build_ome_metadata(
    metadata: StackMetadata, channels: Sequence[tuple[str, Color]], is_rgb: bool
) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "UUID": uuid.NIL,  # the default is random, and a resumed batch must write the same bytes
        "axes": "TZCYXS" if is_rgb else "TZCYX",
        "TimeIncrement": metadata.frame_interval,
        "Channel": channels and {"Name": [name for name, _ in channels]},
    }
    if size := metadata.pixel_size:
        for axis, length in zip(
            "XYZ", (size.width, size.height, metadata.slice_spacing), strict=True
        ):
            if length:
                fields |= {f"PhysicalSize{axis}": length, f"PhysicalSize{axis}Unit": size.unit}
    return {key: value for key, value in fields.items() if value}


def build_imagej_calibration(pixel_size: PixelSize | None, max_value: int) -> dict[str, Any]:
    """Build the metadata with which ImageJ displays and measures an image.

    Args:
        pixel_size: The physical size of a pixel, if known.
        max_value: The upper end of the display range, which starts at 0.

    Returns:
        Keyword arguments for `tifffile.imwrite`.
    """
    description = f"ImageJ=1.11a\nmin=0\nmax={max(max_value, 1)}\n"
    if not pixel_size:
        return {"description": description, "metadata": None}
    unit = "".join(c if c.isascii() else f"\\u{ord(c):04X}" for c in pixel_size.unit)
    return {
        "description": f"{description}unit={unit}\n",
        "metadata": None,
        "resolution": (1 / pixel_size.width, 1 / pixel_size.height),
        "resolutionunit": "NONE",
    }


def _build_colormap(palette: Sequence[Color]) -> np.ndarray:
    colormap = np.zeros((3, 256), np.uint16)
    colormap[:, : len(palette)] = np.array(palette).T * _UINT8_TO_UINT16
    return colormap


def _format_axes(metadata: StackMetadata, channel_count: int, page_count: int) -> str:
    """Return the lines of an ImageJ description that define the axes."""
    counts = {
        "channels": channel_count,
        "slices": metadata.slice_count,
        "frames": metadata.frame_count,
    }
    fields: dict[str, Any] = {axis: count for axis, count in counts.items() if count > 1}
    fields |= {
        "hyperstack": "true" if fields else None,
        "mode": "composite" if channel_count else None,
        # An omitted spacing means 1, and 0 means unknown.
        "spacing": metadata.slice_spacing or ("0" if metadata.slice_count > 1 else None),
        "finterval": metadata.frame_interval,
        "images": page_count,
    }
    return "".join(f"{key}={value}\n" for key, value in fields.items() if value)


def _build_channel_metadata(
    channels: Sequence[tuple[str, Color]], page_count: int, max_value: int
) -> dict[str, Any]:
    if not channels:
        return {}
    return {
        "Labels": [name for name, _ in channels] * (page_count // len(channels)),
        "LUTs": [np.linspace(0, color, 256).T.astype(np.uint8) for _, color in channels],
        "Ranges": [0, max_value] * len(channels),
    }
