"""`Picture`: one lazily decoded plane of an image, a stack or a video."""

import copy
import hashlib
import os
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import xxhash
from PIL import Image

from sightword.images.color import composite_channels, convert_to_rgb
from sightword.images.geometry import (
    Box,
    Region,
    Size,
    downscale_by_two,
    get_box_size,
    resize,
    select_pyramid_factor,
)
from sightword.images.intensity import (
    CHANNEL_GROUP_SIZE,
    ChannelView,
    ToneCurve,
    ValueExtent,
    ValueRange,
    compute_band_extents,
    compute_extent,
    fit_channel_range,
    get_color_bands,
    merge_extents,
    select_range,
)
from sightword.images.io import (
    ImageSource,
    load_image,
    resolve_source,
)
from sightword.images.io.container import ArrayStack, Container, Frame, PlaneRef, format_plane_name
from sightword.images.io.files import (
    get_stat_signature,
    open_binary,
    wrap_decode_errors,
)
from sightword.images.io.nodata import find_valid_pixels
from sightword.images.io.pillow import decode_image, read_capture_time, read_header
from sightword.images.metadata import Header, Layout, PixelSize, RawPixels, apply_orientation
from sightword.runtime.errors import ImageError
from sightword.runtime.parallel import ForkSafeLock

THUMBNAIL_SIDE_PIXELS = 96
# A smaller JPEG is decoded once at full size, which is cheaper than twice at reduced sizes.
_MIN_SCALED_DECODE_PIXELS = 2_500_000
_JPEG_SCALE_FACTORS = (2, 4, 8)  # the downscale factors that libjpeg applies while decoding


class Picture:
    """One image plane with its orientation applied. Opening a file reads only its header.

    Pixels are decoded on first use, and cached as an 8-bit pyramid. `pixels`, `read` and
    `read_preview` return RGB for display. The `*_channels` methods return the model's input,
    which for a gray or RGB image is the same. `values` and `read_bands` return raw samples.

    Threads may share an instance. The arrays that it returns may be read-only. Any method that
    decodes raises `ImageError` if the file is corrupt or has changed.

    Args:
        source: A path, encoded bytes, a PIL image, an array or a `PlaneRef`.
        value_range: The high-bit-depth values to map to 0 and 255. Inferred if None.
        name: The name to use in messages. Defaults to the path.
        frame: The plane's timestamp and pixels, if its container has already decoded them.
        container: The container of `source`, if it is already open.

    Attributes:
        source: Reopens this plane, also in another process.
        size: The width and height after orientation is applied.
        layout: The arrangement of all planes in the file.
        index: The index of this plane in the file.
        z: The slice index, or None without a Z axis.
        t: The frame index, or None without a T axis.
        is_stack_plane: Whether the file is a stack or a video.
        frame: With `source`, it reopens a video frame without decoding it again.
        tone_curve: The curve that a model has selected for a gray or RGB image, if any.
        channel_view: The bands and curves that a multichannel model has selected, if any.

    Raises:
        ImageError: If `source` is not one readable image.
    """

    def __init__(
        self,
        source: ImageSource,
        value_range: ValueRange | None = None,
        name: str | None = None,
        *,
        frame: Frame | None = None,
        container: Container | None = None,
    ) -> None:
        file = source.file if isinstance(source, PlaneRef) else source
        self.source, self.frame = source, frame
        self.path = Path(file) if isinstance(file, str | os.PathLike) else None
        self.name = self.file_name = name or str(self.path or "image")
        self._data: Path | bytes | np.ndarray
        with wrap_decode_errors(self.name):
            self._signature = get_stat_signature(self.path) if self.path else ""
            self._data, self._container, self.index = resolve_source(source, container)
            if self._container:
                header = self._container.header
            elif isinstance(self._data, Path | bytes):
                header = read_header(self._data)
            else:
                header, self._data = _load_oriented(source)
        self.header: Header = header
        self.size: Size = header.size
        self.stored_size: Size = header.stored_size
        self.format, self.orientation = header.format, header.orientation
        self.is_high_bit_depth = header.is_high_bit_depth
        self.is_georeferenced = header.is_georeferenced
        self.layout = (
            self._container.layout
            if self._container
            else Layout(header.size, channel_names=header.channel_names)
        )
        self.is_stack_plane = bool(self.layout.axes)
        position = self.layout.get_plane_position(self.index)
        self.z, self.t = position.get("Z"), position.get("T")
        if self.is_stack_plane:
            self.name = format_plane_name(self.file_name, self.index)
            self._signature = self._signature and f"{self._signature}:{self.index}"
        if isinstance(source, PlaneRef) and source.axes and self._signature:
            self._signature += source.axes
        self.value_range = value_range if self.is_high_bit_depth else None
        self.tone_curve: ToneCurve | None = None
        self.channel_view: ChannelView | None = None
        self._crop_box: Box | None = None
        self._digest = ""
        self._pyramid: dict[int, np.ndarray] = {}  # by downscale factor
        self._lock = ForkSafeLock()

    @classmethod
    def from_channels(cls, pixels: np.ndarray) -> Picture:
        """Wrap model input, such as an augmented result of `read_channels`.

        Args:
            pixels: uint8, shape (height, width, 3 × groups).

        Returns:
            An image whose `read_all_channels` equals `pixels`.
        """
        count = pixels.shape[2]
        if count == CHANNEL_GROUP_SIZE:
            return cls(pixels)
        view = ChannelView(tuple(range(count)), (ToneCurve(0, 255),) * count)
        return cls(PlaneRef(ArrayStack(pixels, "YXC"))).with_normalization(channel_view=view)

    def with_normalization(
        self, tone_curve: ToneCurve | None = None, channel_view: ChannelView | None = None
    ) -> Picture:
        """Change how raw samples are mapped to 8-bit channels.

        Args:
            tone_curve: The curve for a gray or RGB image. It replaces `value_range`.
            channel_view: The bands to read, and a curve for each.

        Returns:
            A copy with an empty pixel cache, or this instance if nothing changes.
        """
        if (tone_curve, channel_view) == (self.tone_curve, self.channel_view):
            return self
        image = copy.copy(self)
        image.tone_curve, image.channel_view = tone_curve, channel_view
        image._pyramid, image._lock = {}, ForkSafeLock()
        return image

    def crop(self, box: Box) -> Picture:
        """Restrict the 8-bit pixels and the valid mask of an uncropped image to a box.

        Args:
            box: A box inside the image.

        Returns:
            A copy of the size of `box`. Its raw samples and metadata remain those of the file.
        """
        image = copy.copy(self)
        image.size, image._crop_box, image._lock = get_box_size(box), box, ForkSafeLock()
        image._pyramid = {1: image._apply_crop(self._get_level(1))}
        return image

    def _apply_crop(self, pixels: np.ndarray) -> np.ndarray:
        if not self._crop_box:
            return pixels
        x0, y0, x1, y1 = self._crop_box
        return np.ascontiguousarray(pixels[y0:y1, x0:x1])

    @property
    def digest(self) -> str:
        """A hash of the content, independent of the path.

        For a plane of a stack it covers that plane's samples and index, and requires decoding.
        """
        if self._digest:
            return self._digest
        if isinstance(self._data, Path | bytes) and not self.is_stack_plane:
            with wrap_decode_errors(self.name), open_binary(self._data, any_size=True) as file:
                hasher = hashlib.file_digest(file, xxhash.xxh3_128)  # type: ignore[call-overload]
        else:
            values = np.asarray(self._read_samples())
            index = self.index if self.is_stack_plane else ""
            hasher = xxhash.xxh3_128(f"{values.shape}{values.dtype}{index}".encode())
            hasher.update(np.ascontiguousarray(values).data)
        self._digest = hasher.hexdigest()
        return self._digest

    @property
    def cache_key(self) -> str:
        """Equal only for images with equal pixels. It changes when the file is touched or moved."""
        normalization = self.channel_view or self.tone_curve or self.value_range
        return f"{self.source_key}:{normalization}{self._crop_box or ''}"

    @property
    def source_key(self) -> str:
        """Like `cache_key`, for the raw samples."""
        return self._signature or self.digest

    @property
    def pixel_size(self) -> PixelSize | None:
        """The physical pixel size that the file or its world file states. DPI does not count."""
        return self.layout.pixel_size

    @cached_property
    def time(self) -> float | None:
        """Seconds from the start of a time series or video, if the file specifies them."""
        if self.frame:
            return self.frame.time
        with wrap_decode_errors(self.name):
            return self._container.get_timestamp(self.index) if self._container else None

    @cached_property
    def captured(self) -> datetime | None:
        """The EXIF capture time, with a time zone if the file specifies one."""
        source = self.source if isinstance(self.source, Image.Image) else self._data
        if self.layout.is_video or not isinstance(source, Path | bytes | Image.Image):
            return None
        return read_capture_time(source)

    def values(self) -> np.ndarray:
        """Decode the raw samples, without alpha.

        Returns:
            Shape (height, width, channels), in the file's dtype. Nodata pixels may be masked.
        """
        bands = self.read_bands()
        if self.header.is_gray_or_rgb and not self.channel_view:
            return get_color_bands(bands)
        indices = self.channel_view.indices if self.channel_view else (0,)
        return bands[..., : max(self.layout.channels, max(indices) + 1)]

    def read_bands(self) -> np.ndarray:
        """Decode the raw samples, including any alpha band, with shape (height, width, bands)."""
        raw = self._read_samples()
        if raw is self._data:
            return np.atleast_3d(self._data)
        if not isinstance(raw, np.ndarray):
            mode = "L" if raw.mode in ("1", "L", "LA") else "RGB"
            needs_conversion = raw.mode not in (mode, "RGBA")
            raw = (
                convert_to_rgb(raw, None)[..., : len(mode)] if needs_conversion else np.asarray(raw)
            )
        values = apply_orientation(np.ma.getdata(raw), self.orientation)
        if isinstance(raw, np.ma.MaskedArray):
            is_nodata = apply_orientation(np.ma.getmaskarray(raw), self.orientation)
            values = np.ma.MaskedArray(values, is_nodata)
        return np.atleast_3d(values)

    def read_valid_mask(self) -> np.ndarray | None:
        """Return a (height, width) mask that is False at nodata pixels, or None without any."""
        is_valid = self._valid_mask
        return None if is_valid is None else self._apply_crop(is_valid)

    @cached_property
    def _valid_mask(self) -> np.ndarray | None:
        if isinstance(self._data, np.ndarray) and not self._container:
            return find_valid_pixels(self._data)
        if not (self.header.may_have_nodata and self._container):
            return None
        with wrap_decode_errors(self.name):
            is_valid = self._container.read_valid_mask(self.index)
        return None if is_valid is None else apply_orientation(is_valid, self.orientation)

    def read_geotiff_tags(self) -> list:
        """Return the georeferencing tags, if any, in the format of tifffile's `extratags`."""
        if not (self.is_georeferenced and self._container):
            return []
        with wrap_decode_errors(self.name):
            return self._container.read_geotiff_tags()

    def compute_extent(self) -> ValueExtent:
        """Compute the extent of the raw samples, merged with that of the plane's stack."""
        if not self.is_high_bit_depth:  # the raw samples may be palette indices
            return compute_extent(self.with_normalization().pixels())
        return self._compute_stack_extent(self._read_raw())

    def compute_band_extents(self) -> list[ValueExtent]:
        """Compute the extent of each band of `read_bands`, merged with that of the stack."""
        extents = compute_band_extents(self.read_bands())
        if not (self._container and self._container.band_extents):
            return extents
        return list(map(_merge_stack_extent, extents, self._container.band_extents, strict=True))

    def pixels(self) -> np.ndarray:
        """Decode the entire image for display.

        Returns:
            uint8 RGB, shape (height, width, 3).
        """
        return self._render_rgb(self._get_level(1))

    def read(self, window: Box, size: Size) -> np.ndarray:
        """Crop and resize the image for display. The result is independent of earlier reads.

        Args:
            window: The box to crop.
            size: The output width and height.

        Returns:
            uint8 RGB, shape (height, width, 3).
        """
        return self._render_rgb(self.read_channels(window, size))

    def read_all_channels(self) -> np.ndarray:
        """Decode the entire image as model input.

        Returns:
            uint8, shape (height, width, 3 × groups). The last channel repeats to fill its group.
        """
        return self._get_level(1)

    def read_channels(self, window: Box, size: Size) -> np.ndarray:
        """Like `read`, but return the channels of `read_all_channels`."""
        return self._crop_level(self._get_level(select_pyramid_factor(window, size)), window, size)

    def read_preview(self, window: Box, size: Size) -> np.ndarray:
        """Like `read`, but reuse any cached level of sufficient resolution. For thumbnails."""
        return self._render_rgb(self.read_preview_channels(window, size))

    def read_preview_channels(self, window: Box, size: Size) -> np.ndarray:
        """Like `read_preview`, but return the channels of `read_all_channels`."""
        max_factor = select_pyramid_factor(window, size)
        with self._lock:
            factor = max((f for f in self._pyramid if f <= max_factor), default=max_factor)
        can_scale = self._can_decode_scaled(_JPEG_SCALE_FACTORS[0])
        return self._crop_level(self._get_level(factor if can_scale else max_factor), window, size)

    def _render_rgb(self, pixels: np.ndarray) -> np.ndarray:
        if not self.channel_view and self.header.is_gray_or_rgb:
            return pixels
        count = len(self.channel_view.indices) if self.channel_view else self.layout.channels
        uses_first_three = self.header.is_color or self.is_georeferenced
        return composite_channels(pixels[..., : min(count, 3) if uses_first_three else count])

    def _crop_level(self, level: np.ndarray, window: Box, size: Size) -> np.ndarray:
        slices = []
        for axis, side in enumerate(level.shape[1::-1]):
            start, stop = (round(edge * side / self.size[axis]) for edge in window[axis::2])
            start = min(max(start, 0), side - 1)
            slices.append(slice(start, max(stop, start + 1)))
        return resize(level[slices[1], slices[0]], size)

    def _can_decode_scaled(self, factor: int) -> bool:
        return (
            factor in _JPEG_SCALE_FACTORS
            and self.format == "JPEG"
            and self.size[0] * self.size[1] >= _MIN_SCALED_DECODE_PIXELS
            and not isinstance(self._data, np.ndarray)
            and not (self.channel_view or self._container or self._crop_box)
        )

    def _get_level(self, factor: int) -> np.ndarray:
        """Return the image at 1/`factor`, rounded down. Cached levels do not affect the result."""
        with self._lock:
            return self._build_level(factor)

    def _build_level(self, factor: int) -> np.ndarray:
        if factor not in self._pyramid:
            if factor == 1 or self._can_decode_scaled(factor):
                level = self._apply_crop(self._decode(factor))
            else:
                level = downscale_by_two(self._build_level(factor // 2))
            self._pyramid[factor] = level = level.view()
            level.flags.writeable = False
        return self._pyramid[factor]

    def _decode(self, factor: int) -> np.ndarray:
        if self.channel_view:
            return self.channel_view.to_uint8(self.read_bands())
        if not self.header.is_gray_or_rgb:
            extents = self.compute_band_extents()[: self.layout.channels]
            curves = tuple(ToneCurve(*fit_channel_range([extent])) for extent in extents)
            return ChannelView(tuple(range(len(curves))), curves).to_uint8(self.read_bands())
        raw = self._read_raw(factor)
        is_in_memory = raw is self._data  # and so already oriented and in sRGB
        icc_profile = None if is_in_memory else self.header.icc_profile
        with wrap_decode_errors(self.name):
            curve = self.tone_curve
            if self.is_high_bit_depth and not curve:
                curve = ToneCurve(*select_range(self._compute_stack_extent(raw), self.value_range))
            pixels = convert_to_rgb(raw, icc_profile, curve)
        del raw  # lowers the peak memory of the copy below
        if is_in_memory:
            return pixels
        width, height = (side // factor for side in self.header.stored_size)
        return np.ascontiguousarray(apply_orientation(pixels[:height, :width], self.orientation))

    def _compute_stack_extent(self, raw: RawPixels) -> ValueExtent:
        plane_extent = compute_extent(np.asanyarray(raw))
        stack_extent = self._container.extent if self._container else None
        return _merge_stack_extent(plane_extent, stack_extent) if stack_extent else plane_extent

    def _read_samples(self) -> RawPixels:
        if not self._container or (self.frame and self.frame.pixels is not None):
            return self._read_raw()
        with wrap_decode_errors(self.name):
            return self._container.read_samples(self.index)

    def _read_raw(self, factor: int = 1) -> RawPixels:
        if self.frame and self.frame.pixels is not None:
            return self.frame.pixels
        with wrap_decode_errors(self.name):
            if self._container:
                return self._container.read_plane(self.index)
            if isinstance(self._data, np.ndarray):
                return self._data
            header, raw = decode_image(self._data, factor)
            if header != self.header:
                raise ImageError("the file changed while it was being read")
        return raw


def _merge_stack_extent(plane_extent: ValueExtent, stack_extent: ValueExtent) -> ValueExtent:
    """Keep the stack's noise and median, so that all planes get the same exposure correction."""
    merged = merge_extents([plane_extent, stack_extent])
    return replace(merged, noise=stack_extent.noise, median=stack_extent.median)


def _load_oriented(source: ImageSource) -> tuple[Header, np.ndarray]:
    header, raw = load_image(source)
    pixels = raw if isinstance(raw, np.ndarray) else convert_to_rgb(raw, header.icc_profile)
    return header, apply_orientation(pixels, header.orientation)


def read_thumbnail(image: Picture, box: Box) -> np.ndarray:
    """Return `box` of `image` as uint8 RGB, with no side longer than `THUMBNAIL_SIDE_PIXELS`."""
    width, height = get_box_size(box)
    scale = min(THUMBNAIL_SIDE_PIXELS / max(width, height), 1)
    return image.read_preview(box, (max(round(width * scale), 1), max(round(height * scale), 1)))


def encode_thumbnail(image: Picture, region: Region) -> bytes:
    """Return a JPEG thumbnail of the box of `region` in `image`, dimmed outside the region."""
    pixels = read_thumbnail(image, region.box)
    if not region.is_box:
        brightness = 0.4 + 0.6 * region.compute_coverage(region.box, pixels.shape[:2])
        pixels = (pixels * brightness[..., None]).astype(np.uint8)
    return cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
