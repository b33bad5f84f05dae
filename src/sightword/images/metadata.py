"""What is known about a file before decoding: header, axes, pixel size, orientation and limits.

Axis codes are tifffile's: P (stage position), T (time), Z (depth), C (channel), Y, X, and S (the
samples of one pixel, such as red, green and blue).
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
from PIL import Image

from sightword.images.geometry import MAX_COORDINATE, Size
from sightword.images.georeference import Georeference
from sightword.runtime.errors import ImageError

type RawPixels = Image.Image | np.ndarray  # as decoded: any mode and bit depth, not yet oriented

MAX_PIXELS = 250_000_000  # per plane
MAX_SAMPLES = 4 * MAX_PIXELS  # per plane, over all its channels
MAX_FILE_BYTES = 2 * 10**9  # except for TIFFs and videos, which are read one plane at a time
MAX_PLANES = 100_000  # per stack
MAX_CHANNELS = 1024  # per file
# Bounds on the length up to which the last axis of an unlabeled 3-D shape counts as channels.
_MIN_CHANNEL_AXIS_LIMIT, _MAX_CHANNEL_AXIS_LIMIT = 16, 48

RGB_CHANNEL_NAMES = ("red", "green", "blue")
STACK_AXES = "PTZ"  # the axes that index planes, from the slowest to the fastest
IN_PLANE_AXES = "YXCS"
UNKNOWN_AXIS = "Q"
MICROMETER = "µm"
METERS_PER_UNIT = {
    **{"Å": 1e-10, "nm": 1e-9, MICROMETER: 1e-6, "mm": 1e-3, "cm": 1e-2, "m": 1.0, "km": 1e3},
    **{"pm": 1e-12, "dm": 0.1, "in": 0.0254, "ft": 0.3048},
}


@dataclass(frozen=True)
class Header:
    """The properties that all planes of a file share.

    Raises:
        ImageError: On creation, if the image is empty or exceeds a size limit.
    """

    stored_size: Size  # before orientation is applied
    format: str | None = None  # None for pixels in memory
    orientation: int = 1  # the EXIF code, in [1, 8]
    is_high_bit_depth: bool = False  # more than 8 bits per sample, or signed
    is_georeferenced: bool = False
    may_have_nodata: bool = False
    icc_profile: bytes | None = None
    channel_names: tuple[str, ...] = RGB_CHANNEL_NAMES  # without alpha; "" if unnamed
    is_color: bool = True  # the first three channels are red, green and blue
    is_float: bool = False
    has_ambiguous_alpha: bool = False  # the last band is treated as alpha, but may be data

    def __post_init__(self) -> None:
        width, height = self.stored_size
        if width < 1 or height < 1:
            raise ImageError("the image is empty")
        if width * height > MAX_PIXELS or max(width, height) > MAX_COORDINATE:
            raise ImageError(
                f"{width}×{height} exceeds the limit of {MAX_PIXELS // 10**6} megapixels and "
                f"{MAX_COORDINATE:,} pixels a side; cut it into tiles"
            )
        if width * height * len(self.channel_names) > MAX_SAMPLES:
            raise ImageError(
                f"{width}×{height} in {len(self.channel_names)} channels exceeds the limit of "
                f"{MAX_SAMPLES:,} values; cut it into tiles"
            )

    @property
    def is_gray_or_rgb(self) -> bool:
        """Whether the image can be displayed without assigning a color to each channel."""
        return self.is_color or len(self.channel_names) in (1, 3)

    @property
    def size(self) -> Size:
        """The width and height after orientation is applied."""
        width, height = self.stored_size
        return (height, width) if self.orientation > 4 else (width, height)


@dataclass(frozen=True)
class PixelSize:
    """The physical width and height of one pixel, in `unit`."""

    width: float
    height: float
    unit: str

    @property
    def meters(self) -> float | None:
        """The side of a square pixel of the same area, or None if `unit` is no known length."""
        factor = METERS_PER_UNIT.get(self.unit)
        return factor and factor * math.sqrt(self.width * self.height)


@dataclass(frozen=True)
class Layout:
    """The arrangement of a file's planes. Plane indices run through `shape` in row-major order.

    Attributes:
        size: The width and height of a plane, after orientation is applied.
        axes: A subsequence of "PTZ" (stage position, time, depth); empty for a single image.
        shape: The length of each axis; None for a video that does not specify its length.
        channel_names: One for each channel; "" if it is unnamed.
        pixel_size: The physical size of a pixel, if the file specifies it.
        slice_spacing: The distance between slices, in the unit of `pixel_size`.
        frame_interval: The time between frames, in seconds.
        is_video: Whether the file is a video.
        has_explicit_axes: False if TIFF pages without metadata were assumed to be slices.
        has_lost_axes: Whether the axis metadata was in the missing part of a truncated file.
        has_default_spacing: Whether `slice_spacing` is ImageJ's default of 1, which it omits.
        georeference: The pixel-to-map transform and the CRS, if the file specifies them.
        series: The layout of each image in a file of several, such as an OME-TIFF. If they differ
            in shape or channels, `axes` is "P" and `shape` counts all their planes. A file's layout
            has the first one's size and channels, and only the calibration that all share. The
            layout of a plane has those of its own series.
        series_starts: The index of the first plane of each of `series`.
    """

    size: Size
    axes: str = ""
    shape: tuple[int | None, ...] = ()
    channel_names: tuple[str, ...] = ()
    pixel_size: PixelSize | None = None
    slice_spacing: float | None = None
    frame_interval: float | None = None
    is_video: bool = False
    has_explicit_axes: bool = True
    has_lost_axes: bool = False
    has_default_spacing: bool = False
    georeference: Georeference | None = None
    series: tuple[Layout, ...] = field(default=(), repr=False)
    series_starts: tuple[int, ...] = field(default=(), repr=False)

    @property
    def plane_count(self) -> int | None:
        """The declared number of planes. A truncated file has fewer; a video's is an estimate."""
        return None if None in self.shape else math.prod(filter(None, self.shape))

    @property
    def channels(self) -> int:
        """The number of channels."""
        return len(self.channel_names)

    def get_axis_length(self, axis: str) -> int | None:
        """Return the length of `axis` ("P", "T" or "Z"): 1 if it is absent, None if unknown."""
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    def get_plane_position(self, index: int) -> dict[str, int]:
        """Return the zero-based coordinates of the plane `index`, by axis code."""
        if self.series:
            number = bisect_right(self.series_starts, index) - 1
            position = self.series[number].get_plane_position(index - self.series_starts[number])
            return position | {"P": number}
        if len(self.axes) < 2:
            return dict.fromkeys(self.axes, index)
        coordinates = np.unravel_index(index, tuple(filter(None, self.shape)))
        return dict(zip(self.axes, map(int, coordinates), strict=True))


def make_channel_names(count: int, is_color: bool) -> tuple[str, ...]:
    """Return default channel names: red, green and blue for a color image, and otherwise ""."""
    return (*RGB_CHANNEL_NAMES, *[""] * (count - 3)) if is_color else ("",) * count


def parse_orientation(value: object) -> int:
    """Return `value` if it is a valid EXIF orientation code, else 1."""
    return int(value) if isinstance(value, int) and 1 <= value <= 8 else 1


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and flip stored pixels as an image viewer does.

    Args:
        pixels: Shape (height, width) or (height, width, channels).
        orientation: The EXIF orientation code, in [1, 8].

    Returns:
        The oriented pixels; `pixels` itself for orientation 1.
    """
    if orientation == 1:
        return pixels
    flip_code = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)  # as in cv2.flip
    if pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (2,), (3,), (4,)):
        # OpenCV is several times faster than NumPy here.
        transposed = cv2.transpose(pixels) if orientation > 4 else pixels
        return transposed if flip_code is None else cv2.flip(transposed, flip_code)
    transposed = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    axes = () if flip_code is None else (0, 1) if flip_code < 0 else flip_code
    return np.ascontiguousarray(np.flip(transposed, axes))


def select_stack_axes(axes: str, shape: Sequence[int]) -> tuple[str, tuple[int, ...]]:
    """Return the codes and lengths of the `STACK_AXES` that are longer than 1, in that order."""
    selected = "".join(a for a in STACK_AXES if a in axes and shape[axes.index(a)] > 1)
    return selected, tuple(shape[axes.index(axis)] for axis in selected)


def validate_stack_shape(axes: str, shape: Sequence[int]) -> None:
    """Raise `ImageError` if a stack is empty, or has too many channels or planes."""
    if min(shape) < 1:
        raise ImageError("the image is empty")
    lengths = list(zip(axes, shape, strict=True))
    channel_count = math.prod(length for axis, length in lengths if axis in "CS")
    plane_count = math.prod(length for axis, length in lengths if axis not in IN_PLANE_AXES)
    if channel_count > MAX_CHANNELS:
        raise ImageError(f"{channel_count:,} channels exceed the limit of {MAX_CHANNELS:,}")
    if plane_count > MAX_PLANES:
        raise ImageError(
            f"{plane_count:,} planes exceed the limit of {MAX_PLANES:,}; save it in parts"
        )


def parse_axes(axes: str, shape: Sequence[int]) -> str:
    """Return user-supplied `axes` in upper case, or raise `ImageError` if they are invalid."""
    codes = axes.upper()
    is_known = set("YX") <= set(codes) <= set(STACK_AXES + IN_PLANE_AXES)
    if not is_known or len(set(codes)) < len(codes):
        raise ImageError(
            f"the axes {axes!r} must contain Y and X, and may contain T (time), Z (depth), "
            "C (channels), S (red, green and blue) and P (position), each once"
        )
    if len(codes) != len(shape):
        raise ImageError(f"the axes {axes!r} do not fit the shape {tuple(shape)}")
    return codes


def is_channels_last_shape(shape: Sequence[int]) -> bool:
    """Guess whether an array without axis labels is one multichannel image.

    Args:
        shape: The shape of the array.

    Returns:
        True if it has three axes, and the last is too short to be the width of a stack.
    """
    if len(shape) != 3:
        return False
    last_length, min_side = shape[2], min(shape[:2])
    limit = max(_MIN_CHANNEL_AXIS_LIMIT, min(min_side // 4, _MAX_CHANNEL_AXIS_LIMIT))
    return last_length < min_side and last_length <= limit


def move_channels_last(values: np.ndarray, axes: str) -> np.ndarray:
    """Rearrange an array with axes Y, X and optionally C and S to (height, width, channels)."""
    transposed = values.transpose([axes.index(axis) for axis in IN_PLANE_AXES if axis in axes])
    return transposed.reshape(*transposed.shape[:2], -1)
