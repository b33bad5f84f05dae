"""`Container`, the interface of TIFFs, videos and arrays: planes that share one header."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from sightword.images.intensity import (
    ValueExtent,
    compute_band_extents,
    compute_extent,
    merge_extents,
)
from sightword.images.io.nodata import find_valid_pixels
from sightword.images.metadata import (
    IN_PLANE_AXES,
    Header,
    Layout,
    RawPixels,
    make_channel_names,
    move_channels_last,
    parse_axes,
    select_stack_axes,
    validate_stack_shape,
)
from sightword.runtime.errors import ImageError

_EXTENT_SAMPLE_PLANES = 16  # decoded to estimate the extent of a stack


@dataclass(frozen=True)
class Frame:
    """One step of iteration over a container.

    Attributes:
        index: The plane index.
        time: Seconds from the start, if known.
        pixels: The result of `Container.read_plane`. Only a video decodes it while iterating.
    """

    index: int
    time: float | None = None
    pixels: np.ndarray | None = None


class Container(ABC):
    """A thread-safe source of planes that keeps no file open.

    Its errors omit the file name, which the caller adds with `wrap_decode_errors`.
    """

    header: Header
    layout: Layout
    is_truncated = False  # the file is known to end early; the number of lost planes is unknown
    notices: tuple[str, ...] = ()  # the parts of the file that are skipped, for the user

    @abstractmethod
    def read_plane(self, index: int) -> RawPixels:
        """Decode one plane's colors, without applying `header.orientation`."""

    def select_series(self, index: int) -> Container:
        """Return the container whose `header` and `layout` describe the plane `index`."""
        return self

    def read_indexed_plane(self, index: int) -> RawPixels:
        """Like `read_plane`, but keep a display LUT, which in a mask has the class colors."""
        return self.read_plane(index)

    def read_samples(self, index: int) -> RawPixels:
        """Like `read_plane`, but return the stored samples of all bands, with nodata masked."""
        return self.read_plane(index)

    def read_valid_mask(self, index: int) -> np.ndarray | None:
        """Return a mask that is False at a plane's nodata pixels, or None without any."""
        return None

    def read_geotiff_tags(self) -> list:
        """Return the georeferencing tags, in the format of tifffile's `extratags`."""
        return []

    def iter_frames(self, start: int, step: int) -> Iterator[Frame]:
        """Yield every `step`th plane from `start`. A truncated file then raises `ImageError`."""
        total = self.layout.plane_count
        for index in count(start, step) if total is None else range(start, total, step):
            yield Frame(index, self.get_timestamp(index))

    def count_planes(self) -> int:
        """Return the exact number of planes, of which a video's `layout` has only an estimate."""
        return self.layout.plane_count or 1

    def get_timestamp(self, index: int) -> float | None:
        """Return a plane's time in seconds from the start, or None if it is unknown."""
        interval, t = self.layout.frame_interval, self.layout.get_plane_position(index).get("T")
        return None if interval is None or t is None else t * interval

    def validate_index(self, index: int) -> None:
        """Raise `ImageError` if no plane has this index. A video's upper bound is not checked."""
        total = None if self.layout.is_video else self.layout.plane_count
        if index < 0 or (total is not None and index >= total):
            valid_range = "at least 0" if total is None else f"in [0, {total - 1}]"
            raise ImageError(f"plane index must be {valid_range}, got {index}")

    @cached_property
    def extent(self) -> ValueExtent | None:
        """The estimated extent of a stack, so that a dark slice is normalized like the others."""
        extents = list(map(compute_extent, self._sample_planes(self.read_plane)))
        return merge_extents(extents) if extents else None

    @cached_property
    def band_extents(self) -> list[ValueExtent]:
        """Like `extent`, for each band. Empty for a single plane or a video."""
        plane_extents = map(compute_band_extents, self._sample_planes(self.read_samples))
        return [merge_extents(band) for band in zip(*plane_extents, strict=True)]

    def _sample_planes(self, read: Callable[[int], RawPixels]) -> Iterator[np.ndarray]:
        """Yield evenly spaced planes, and skip unreadable ones."""
        indices = self._get_stack_indices()
        numbers = np.linspace(0, len(indices) - 1, _EXTENT_SAMPLE_PLANES).round().astype(int)
        for number in np.unique(numbers) if len(indices) > 1 else ():
            with suppress(Exception):  # reported when that plane itself is read
                yield np.asanyarray(read(indices[number]))

    def _get_stack_indices(self) -> range:
        """Return the planes that share one intensity range."""
        return range(self.layout.plane_count or 1)


class ArrayStack(Container):
    """An array with labeled axes.

    It is indexed one plane at a time, so a memory map, zarr array or dask array stays lazy.
    """

    def __init__(self, array: Any, axes: str) -> None:
        self._array = array = array if hasattr(array, "dtype") else np.asarray(array)
        if array.dtype.kind not in "buif":
            raise ImageError(f"the array must contain real numbers, got dtype {array.dtype}")
        self._axes = parse_axes(axes, array.shape)
        validate_stack_shape(self._axes, array.shape)
        lengths = dict(zip(self._axes, array.shape, strict=True))
        band_count = lengths.get("C", 1) * lengths.get("S", 1)
        is_color = lengths.get("C", 1) == 1 and band_count in (3, 4)
        has_alpha = is_color and band_count == 4
        self.header = Header(
            (lengths["X"], lengths["Y"]),
            is_high_bit_depth=array.dtype not in (np.uint8, bool),
            channel_names=make_channel_names(band_count - has_alpha, is_color),
            is_color=is_color,
            is_float=array.dtype.kind == "f",
            has_ambiguous_alpha=has_alpha,
            may_have_nodata=array.dtype.kind == "f" or np.ma.isMaskedArray(array),
        )
        self.layout = Layout(
            self.header.size, *select_stack_axes(self._axes, array.shape), self.header.channel_names
        )

    def read_plane(self, index: int) -> np.ndarray:
        """Return one plane with shape (height, width, bands)."""
        position = self.layout.get_plane_position(index)
        key = tuple(slice(None) if a in IN_PLANE_AXES else position.get(a, 0) for a in self._axes)
        plane_axes = "".join(axis for axis in self._axes if axis in IN_PLANE_AXES)
        return move_channels_last(np.asanyarray(self._array[key]), plane_axes)

    def read_valid_mask(self, index: int) -> np.ndarray | None:
        """Return a mask that is False at masked and NaN pixels, or None without any."""
        return find_valid_pixels(self.read_plane(index))


@dataclass(frozen=True)
class PlaneRef:
    """A picklable reference to one plane, accepted wherever an image path is.

    Attributes:
        file: A path, the content of a file, or an open container.
        index: The plane index.
        axes: Overrides the axes in the file's metadata.
    """

    file: Path | bytes | Container
    index: int = 0
    axes: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.file, str):
            object.__setattr__(self, "file", Path(self.file))

    def __str__(self) -> str:
        file_name = str(self.file) if isinstance(self.file, Path) else "image"
        return format_plane_name(file_name, self.index)


def format_plane_name(file_name: str, index: int) -> str:
    """Return the name in messages of the plane `index` of the file `file_name`."""
    return f"{file_name}, plane {index}"
