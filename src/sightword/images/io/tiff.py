"""Reading a TIFF as planes: one image, a multiband GeoTIFF, a slide or microscopy stacks.

It uses tifffile, because Pillow cannot open most scientific TIFFs. `page` is a `tifffile.TiffPage`.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sightword.images.io.calibration import (
    PARSE_ERRORS,
    compute_ground_pixel_size,
    convert_length,
)
from sightword.images.io.container import Container, Frame
from sightword.images.io.files import FileOpener, SharedFile, silence_decoder_log
from sightword.images.io.geotiff import (
    build_geotiff_tags,
    copy_geotiff_tags,
    has_geotiff_tags,
    parse_geotiff_tags,
)
from sightword.images.io.imagej import parse_imagej_pixel_size
from sightword.images.io.multi_series import join_series
from sightword.images.io.nodata import find_nodata_samples, mask_nodata
from sightword.images.io.palette import is_display_lut
from sightword.images.io.sidecars import Sidecars
from sightword.images.io.tiff_metadata import (
    StackDescription,
    parse_gdal_band_names,
    parse_gdal_nodata_values,
    parse_resolution_tags,
)
from sightword.images.io.tiff_pages import PageSeries, find_series, has_lost_description
from sightword.images.io.tiff_vendors import VENDOR_FORMATS, parse_vendor_pixel_size
from sightword.images.metadata import (
    IN_PLANE_AXES,
    STACK_AXES,
    UNKNOWN_AXIS,
    Header,
    Layout,
    PixelSize,
    RawPixels,
    make_channel_names,
    move_channels_last,
    parse_axes,
    parse_orientation,
    select_stack_axes,
    validate_stack_shape,
)
from sightword.runtime.errors import ImageError

NODATA_TAG, _ORIENTATION_TAG = 42113, 274  # TIFF tag codes
# Values of the PhotometricInterpretation tag, and the samples per pixel that each needs.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_GRAY_OR_RGB = (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
_COLOR_BAND_COUNTS = {_RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3, _LAB: 3}
_JPEG_COMPRESSIONS = (6, 7)  # values of the Compression tag
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2  # values of the ExtraSamples tag
# The fraction of a true alpha band's nonzero pixels that are fully opaque. It is higher in a map,
# which has no soft shadows, and whose infrared band may saturate.
_MIN_OPAQUE_FRACTION, _MIN_OPAQUE_FRACTION_GEOTIFF = 0.3, 0.8
_ALPHA_SAMPLE_ROWS = 512  # approximate number of rows that `is_data_band` reads
_CHANNEL_LIKE_AXES = "EH"  # tifffile's codes for wavelength and lifetime


def open_tiff(
    open_file: FileOpener, axes: str | None, sidecars: Sidecars, directory: Path | None
) -> Container:
    """Parse the metadata of a TIFF once, for all its planes.

    Args:
        open_file: Opens the file.
        axes: Overrides the axes in the metadata of each image.
        sidecars: The georeferencing and nodata of its first image, from other files.
        directory: The file's directory; None for bytes.

    Returns:
        The planes of all its images.
    """
    import tifffile

    silence_decoder_log("tifffile")
    file = SharedFile(open_file)
    with file.connect():
        tiff = tifffile.TiffFile(file, name="image.tif")  # type: ignore[arg-type]
        if not tiff.pages:
            raise ImageError("the image is damaged or truncated (it has no pages)")
        _validate_page(tiff.pages.first)
        series, notices = find_series(tiff, directory)
        if axes and (merged := _merge_series(series, axes)):
            series = [merged]
        stacks = [
            TiffStack(file, pages, axes, Sidecars() if number else sidecars)
            for number, pages in enumerate(series)
        ]
    return join_series(stacks, [*notices, *sidecars.notices])


def _merge_series(series: list[PageSeries], user_axes: str) -> PageSeries | None:
    """Stack OME images of one shape and pixel size, if `user_axes` has an axis that spans them."""
    descriptions = [each.description for each in series]
    first = descriptions[0]
    indices = [each.page_indices for each in descriptions if each.page_indices is not None]
    shapes = {(each.axes, each.shape, each.pixel_size) for each in descriptions}
    lengths = zip(first.axes, first.shape, strict=True)
    axis_count = sum(length > 1 and axis != "S" for axis, length in lengths)
    has_extra_axis = len(user_axes.upper().replace("S", "")) == axis_count + 1
    if not (len(indices) == len(series) > len(shapes) == 1 and has_extra_axis):
        return None
    description = replace(
        first,
        axes="P" + first.axes,
        shape=(len(series), *first.shape),
        page_indices=np.concatenate(indices),
        timestamps=None,
    )
    return replace(series[0], description=description)


class TiffStack(Container):
    """The planes of one image in a TIFF file. `axes` overrides the axes in its metadata."""

    def __init__(
        self, file: SharedFile, pages: PageSeries, axes: str | None, sidecars: Sidecars
    ) -> None:
        description, page = pages.description, pages.description.page
        self._file, self._pages, self._page, self._sidecars = file, pages, page, sidecars
        self.is_truncated = pages.is_truncated
        self._has_lost_axes = not axes and has_lost_description(page.parent)
        _validate_page(page)
        self._resolve_axes(description, axes)
        # The outer axes select a page, and the remaining axes lie within it.
        self._outer_axis_count = next(
            n for n in range(len(self._shape) + 1) if math.prod(self._shape[n:]) <= page.size
        )
        if math.prod(self._shape[self._outer_axis_count :]) != page.size:
            raise ImageError("the image is damaged (its description does not fit its pages)")
        self._georeference = sidecars.merge_georeference(*parse_geotiff_tags(page))
        self._is_georeferenced = bool(self._georeference) or has_geotiff_tags(page)
        self._resolve_bands(description, "C" in (axes or "").upper())
        self.header = self._build_header(description)
        self.layout = self._build_layout(description)

    def read_plane(self, index: int) -> RawPixels:
        """Decode one plane, and apply its photometric interpretation but no display LUT."""
        return self._read_colors(index, self._photometric)

    def read_indexed_plane(self, index: int) -> RawPixels:
        """Like `read_plane`, but keep a palette that is a display LUT."""
        has_palette = self._uses_page_tags and self._page.photometric == _PALETTE
        is_indexed = has_palette and not self.header.is_high_bit_depth
        return self._read_colors(index, _PALETTE if is_indexed else self._photometric)

    def read_samples(self, index: int) -> RawPixels:
        """Decode one plane's stored samples. CMYK, YCbCr and Lab are returned as PIL images."""
        values = self._decode_plane(index)
        if self._photometric not in (*_GRAY_OR_RGB, _PALETTE):
            return self._apply_photometric(values, self._photometric)
        return mask_nodata(values, *self._find_nodata(index, values))

    def read_valid_mask(self, index: int) -> np.ndarray | None:
        """Return a mask that is False at a plane's nodata pixels, or None without any."""
        return self._find_nodata(index, self._decode_plane(index))[1]

    def read_geotiff_tags(self) -> list:
        """Return the georeferencing tags, in the format of tifffile's `extratags`."""
        with self._file.connect():
            own = Sidecars().merge_georeference(*parse_geotiff_tags(self._page))
            if self._georeference and self._georeference != own:
                return build_geotiff_tags(self._georeference)
            return copy_geotiff_tags(self._page)

    def iter_frames(self, start: int, step: int) -> Iterator[Frame]:
        """Yield every `step`th plane from `start`, and raise `ImageError` at a missing one."""
        total = self.layout.plane_count or 1
        for frame in super().iter_frames(start, step):
            if total > 1:
                self._validate_plane_exists(frame.index)
            yield frame
        if total > 1:
            self._validate_plane_exists(total - 1)
        if self.is_truncated:
            raise self._make_truncation_error(f" after plane {total - 1}")

    def get_timestamp(self, index: int) -> float | None:
        """Return the plane's own OME timestamp, or else one derived from the frame interval."""
        frame_index = self.layout.get_plane_position(index).get("T", -1)
        timestamp = (self._pages.description.timestamps or {}).get(frame_index)
        return super().get_timestamp(index) if timestamp is None else timestamp

    def _resolve_axes(self, description: StackDescription, user_axes: str | None) -> None:
        """Set the axes and shape, without axes of length 1. An unknown axis becomes Z, T or P."""
        lengths = zip(description.axes, description.shape, strict=True)
        squeezed = [(axis, length) for axis, length in lengths if length > 1 or axis in "YX"]
        self._shape = tuple(length for _, length in squeezed)
        file_axes = "".join("C" if axis in _CHANNEL_LIKE_AXES else axis for axis, _ in squeezed)
        axes = "".join(a if a in STACK_AXES + IN_PLANE_AXES else UNKNOWN_AXIS for a in file_axes)
        self._has_explicit_axes = bool(user_axes) or UNKNOWN_AXIS not in axes
        if user_axes:
            axes = parse_axes(_align_user_axes(user_axes, description, axes), self._shape)
        elif unused_axes := [axis for axis in "ZTP" if axis not in axes]:
            axes = axes.replace(UNKNOWN_AXIS, unused_axes[0], 1)
        if UNKNOWN_AXIS in axes or len(set(axes)) < len(axes):
            raise ImageError(
                f"the file does not specify which axes of its shape {self._shape} are time, depth "
                "and channels; state them, as in --axes ZCYX"
            )
        validate_stack_shape(axes, self._shape)
        self._axes = axes

    def _resolve_bands(self, description: StackDescription, has_user_channel_axis: bool) -> None:
        """Set the number of bands, their interpretation and their nodata values."""
        page, lengths = self._page, dict(zip(self._axes, self._shape, strict=True))
        self._band_count = count = lengths.get("C", 1) * lengths.get("S", 1)
        has_channels = count > 1 and (description.declares_channels or has_user_channel_axis)
        # Otherwise the page's tags, such as its palette or alpha, do not describe the plane.
        self._uses_page_tags = count == page.samplesperpixel and not has_channels
        is_intensity = not self._uses_page_tags or _has_display_lut(page)
        self._photometric = _BLACK_IS_ZERO if is_intensity else page.photometric
        self._has_alpha = self._uses_page_tags and _has_alpha_tag(page)
        if count < _COLOR_BAND_COUNTS.get(self._photometric, 0):
            raise ImageError("the image is damaged (it has too few samples for its colors)")
        tag = str(page.tags.valueof(NODATA_TAG, ""))
        sidecar_values = self._sidecars.get_nodata_values(count, tag)
        self._nodata_values = parse_gdal_nodata_values(page) or sidecar_values

    def _build_header(self, description: StackDescription) -> Header:
        page, lengths = self._page, dict(zip(self._axes, self._shape, strict=True))
        is_gray_or_rgb = self._photometric in _GRAY_OR_RGB
        is_color = self._photometric in _COLOR_BAND_COUNTS
        has_alpha = is_gray_or_rgb and self._has_alpha
        channel_count = self._band_count - has_alpha if is_gray_or_rgb else 3
        names = description.channel_names or parse_gdal_band_names(page)
        is_converted_to_8_bit = self._photometric in (_PALETTE, _CMYK, _LAB)
        has_mask = self._pages.mask_offsets or self._sidecars.mask_path
        # A map's transform refers to the pixels as stored, so its orientation is ignored.
        orientation = 1 if self._is_georeferenced else page.tags.valueof(_ORIENTATION_TAG)
        return Header(
            stored_size=(lengths["X"], lengths["Y"]),
            format="TIFF",
            orientation=parse_orientation(orientation),
            is_high_bit_depth=page.dtype not in (np.uint8, bool) and not is_converted_to_8_bit,
            is_georeferenced=self._is_georeferenced,
            may_have_nodata=bool(
                has_mask
                or any(self._nodata_values)
                or page.dtype.kind == "f"
                or (self._is_georeferenced and self._has_alpha)
            ),
            icc_profile=page.iccprofile,
            channel_names=(
                names
                if len(names) == channel_count
                else make_channel_names(channel_count, is_color)
            ),
            is_color=is_color,
            is_float=page.dtype.kind == "f",
            has_ambiguous_alpha=has_alpha and page.extrasamples[-1] == _STRAIGHT_ALPHA,
        )

    def _build_layout(self, description: StackDescription) -> Layout:
        if self._georeference:
            pixel_size = compute_ground_pixel_size(self._georeference, self.header.size)
        else:
            pixel_size = description.pixel_size or _parse_pixel_size(self._page)
        if pixel_size and self.header.orientation > 4:
            pixel_size = PixelSize(pixel_size.height, pixel_size.width, pixel_size.unit)
        axes, shape = select_stack_axes(self._axes, self._shape)
        spacing = description.slice_spacing if "Z" in axes else None
        return Layout(
            self.header.size,
            axes,
            shape,
            self.header.channel_names,
            pixel_size,
            convert_length(*spacing, pixel_size.unit) if spacing and pixel_size else None,
            description.frame_interval if "T" in axes else None,
            has_explicit_axes=self._has_explicit_axes,
            has_lost_axes=self._has_lost_axes and bool(axes),
            has_default_spacing=bool(spacing and pixel_size) and description.has_default_spacing,
            georeference=self._georeference,
        )

    def _get_page_numbers(self, plane_index: int) -> list[int]:
        """Return the numbers in the series of the pages that make up a plane."""
        position = self.layout.get_plane_position(plane_index)
        outer_shape = self._shape[: self._outer_axis_count]
        outer = list(zip(self._axes, outer_shape, strict=False))
        keys = product(*(range(n) if a in IN_PLANE_AXES else [position[a]] for a, n in outer))
        return [int(np.ravel_multi_index(key, outer_shape)) if outer else 0 for key in keys]

    def _validate_plane_exists(self, index: int) -> None:
        with self._file.connect():
            if any(self._pages.find_page(n) is None for n in self._get_page_numbers(index)):
                total = "" if self.is_truncated else f" of its {self.layout.plane_count}"
                raise self._make_truncation_error(f": plane {index}{total} is missing")

    def _make_truncation_error(self, detail: str) -> ImageError:
        if self._has_lost_axes:
            detail += (
                "; the description of its axes is lost too, so each page was read as a plane, "
                "which is wrong if it had several channels"
            )
        return ImageError(f"the stack is truncated{detail}")

    def _decode_plane(self, index: int) -> np.ndarray:
        """Return the plane's samples as (height, width, bands)."""
        with self._file.connect():
            arrays = list(map(self._pages.decode_page, self._get_page_numbers(index)))
        lengths = {
            axis: length
            for n, (axis, length) in enumerate(zip(self._axes, self._shape, strict=True))
            if n >= self._outer_axis_count or axis in IN_PLANE_AXES
        }
        values = (arrays[0] if len(arrays) == 1 else np.stack(arrays)).reshape([*lengths.values()])
        position = self.layout.get_plane_position(index)
        values = values[tuple(position.get(axis, slice(None)) for axis in lengths)]
        return move_channels_last(values, "".join(a for a in lengths if a in IN_PLANE_AXES))

    def _read_colors(self, index: int, photometric: int) -> RawPixels:
        values = self._decode_plane(index)
        if self.header.is_high_bit_depth:
            values = mask_nodata(values, *self._find_nodata(index, values))
        return self._apply_photometric(values, photometric) if self._uses_page_tags else values

    def _find_nodata(self, index: int, values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the nodata samples, and the valid pixels or None if all are valid."""
        is_valid = self._sidecars.read_valid_mask(values.shape[:2])
        if self._has_alpha and self._is_alpha_mistagged(values):
            is_valid &= values.any(axis=2)  # the border around a satellite scene is 0 in all bands
        elif self._has_alpha:
            is_valid &= values[..., -1] != 0
            values = values[..., :-1]
        is_nodata = find_nodata_samples(values, self._nodata_values)
        if is_nodata.any():
            is_valid &= ~is_nodata.all(axis=2)
        if self._pages.mask_offsets:
            with self._file.connect():
                if (mask := self._pages.decode_mask(self._get_page_numbers(index)[0])) is not None:
                    is_valid &= mask
        return is_nodata, None if is_valid.all() else is_valid

    def _is_alpha_mistagged(self, values: np.ndarray) -> bool:
        """GDAL tags any fourth uint8 band as alpha."""
        is_premultiplied = self._page.extrasamples[-1] == _PREMULTIPLIED_ALPHA
        return not is_premultiplied and is_data_band(values[..., -1], self._is_georeferenced)

    def _apply_photometric(self, values: np.ndarray, photometric: int) -> RawPixels:
        """Convert samples of shape (height, width, bands) to the colors that they encode."""
        page, size = self._page, (values.shape[1], values.shape[0])
        if photometric == _PALETTE:
            image = Image.fromarray(values[..., 0].astype(np.uint8, copy=False))
            image.putpalette(_get_palette(page).tobytes())
            return image
        if photometric in (_CMYK, _LAB):
            mode = "CMYK" if photometric == _CMYK else "LAB"
            high_bytes = values[..., : len(mode)] >> 8 * (values.dtype.itemsize - 1)
            return Image.frombytes(mode, size, high_bytes.astype(np.uint8).tobytes())
        if photometric == _YCBCR and page.compression not in _JPEG_COMPRESSIONS:
            return Image.frombytes("YCbCr", size, values.tobytes())
        if (
            values.dtype == np.uint8
            and isinstance(page.bitspersample, int)
            and page.bitspersample < 8
        ):
            values = values * np.uint8(255 // (2**page.bitspersample - 1))
        if photometric == _WHITE_IS_ZERO and values.dtype.kind in "bu":
            values = ~values
        if values.shape[2] - self._has_alpha > 3:
            values = values[..., :3]  # additional bands, such as infrared, are not displayed
        elif self._has_alpha and self._is_alpha_mistagged(values):
            values = values[..., :-1]
        is_rgba = values.dtype == np.uint8 and values.shape[2] == 4
        if is_rgba and page.extrasamples[-1] == _PREMULTIPLIED_ALPHA:
            return Image.frombytes("RGBa", size, values.tobytes()).convert("RGBA")
        return values


def _align_user_axes(user_axes: str, description: StackDescription, file_axes: str) -> str:
    """Fit `user_axes` to `file_axes`: a user may include axes of length 1, and may omit S."""
    omits_sample_axis = file_axes.endswith("S") and user_axes.upper().endswith("X")
    axes = user_axes + "S" if omits_sample_axis else user_axes
    if len(axes) == len(description.shape) > len(file_axes):
        lengths = zip(axes, description.axes, description.shape, strict=True)
        return "".join(axis for axis, declared, length in lengths if length > 1 or declared in "YX")
    return axes if len(axes) == len(file_axes) else user_axes


def _validate_page(page: Any) -> None:
    if page.dtype is None or page.dtype.kind not in "buif":
        raise ImageError(
            f"samples must be real numbers, got complex numbers or another type ({page.dtype})"
        )
    if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, *_COLOR_BAND_COUNTS):
        raise ImageError("the file has raw sensor data or a rare color space; export it as RGB")
    Header((int(page.imagewidth), int(page.imagelength)))
    if page.is_tiled:
        Header((page.tilewidth, page.tilelength))  # limits the tile size, which is allocated too


def _parse_pixel_size(page: Any) -> PixelSize | None:
    for parse in (parse_imagej_pixel_size, parse_vendor_pixel_size, parse_resolution_tags):
        with suppress(*PARSE_ERRORS):
            if pixel_size := parse(page):
                return pixel_size
    return None


def _get_palette(page: Any) -> np.ndarray:
    """Return the first 256 entries of the color map, uint8 with shape (entries, 3)."""
    colors = page.colormap.T[:256]
    return np.asarray(colors >> 8 if colors.max() > 255 else colors, np.uint8)


def _has_display_lut(page: Any) -> bool:
    """Return whether the samples are intensities, which the page's tags only colorize or invert."""
    first_page = page.parent.pages.first
    if page.photometric != _PALETTE:
        return bool(page.photometric == _WHITE_IS_ZERO and first_page.is_imagej)  # "Invert LUT"
    if page.dtype.itemsize > 1 or page.colormap is None:
        return True
    is_microscopy = not first_page.flags.isdisjoint(("imagej", "ome", *VENDOR_FORMATS))
    return is_display_lut(_get_palette(page), is_microscopy)


def _has_alpha_tag(page: Any) -> bool:
    """GDAL also tags the fourth of five bands as alpha, but true alpha is the last band."""
    alpha_types = (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA)
    is_tagged = bool(page.extrasamples) and page.extrasamples[-1] in alpha_types
    return is_tagged and page.samplesperpixel > 1


def is_data_band(alpha: np.ndarray, is_georeferenced: bool) -> bool:
    """Guess whether a band tagged as alpha holds measurements, such as infrared, instead."""
    step = max(len(alpha) // _ALPHA_SAMPLE_ROWS, 1)
    band = np.ma.getdata(alpha)[::step]
    visible = band[band > 0]
    if not visible.size or visible.min() == visible.max():
        return False
    opaque = (1, 255) if band.dtype.kind == "f" else (255, np.iinfo(band.dtype).max)
    min_fraction = _MIN_OPAQUE_FRACTION_GEOTIFF if is_georeferenced else _MIN_OPAQUE_FRACTION
    return bool(visible.max() not in opaque or np.mean(visible == visible.max()) < min_fraction)
