"""Files with several images, or series, each of which has its own size, channels and times."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from sightword.images.io.container import Container, Frame
from sightword.images.metadata import Layout, RawPixels, validate_stack_shape
from sightword.runtime.errors import ImageError

_CALIBRATION_FIELDS = ("pixel_size", "slice_spacing", "frame_interval", "georeference")


def join_series(series: Sequence[Container], notices: Sequence[str] = ()) -> Container:
    """Return one container with the planes of all `series` in order, and with `notices`."""
    if not series:
        raise ImageError("; ".join(["the file has no readable image", *notices]))
    container = series[0] if len(series) == 1 else MultiSeries(series)
    container.notices = tuple(notices)
    return container


class MultiSeries(Container):
    """The concatenated planes of several containers. The axis P indexes the containers."""

    def __init__(self, series: Sequence[Container]) -> None:
        self._series, self.header = series, series[0].header
        self.layout = _join_layouts(tuple(member.layout for member in series))
        self._views: dict[int, Container] = {}

    def select_series(self, index: int) -> Container:
        """Return a view with the header and the calibration of the series of the plane `index`."""
        number = self._find_series(index)
        if number not in self._views:
            self._views[number] = _SeriesView(self, number)
        return self._views[number]

    def read_plane(self, index: int) -> RawPixels:
        """Decode one plane of its series."""
        series, local_index = self._locate_plane(index)
        return series.read_plane(local_index)

    def read_indexed_plane(self, index: int) -> RawPixels:
        """Decode one plane of its series, with any palette."""
        series, local_index = self._locate_plane(index)
        return series.read_indexed_plane(local_index)

    def read_samples(self, index: int) -> RawPixels:
        """Decode the stored samples of one plane of its series."""
        series, local_index = self._locate_plane(index)
        return series.read_samples(local_index)

    def read_valid_mask(self, index: int) -> np.ndarray | None:
        """Return a mask that is False at a plane's nodata pixels, or None without any."""
        series, local_index = self._locate_plane(index)
        return series.read_valid_mask(local_index)

    def get_timestamp(self, index: int) -> float | None:
        """Return a plane's time in seconds, as its series states it."""
        series, local_index = self._locate_plane(index)
        return series.get_timestamp(local_index)

    def iter_frames(self, start: int, step: int) -> Iterator[Frame]:
        """Yield every `step`th plane from `start`. A truncated series raises `ImageError`."""
        for number, series in enumerate(self._series):
            offset = self.layout.series_starts[number]
            local_start = start - offset if start >= offset else (start - offset) % step
            try:
                for frame in series.iter_frames(local_start, step):
                    yield replace(frame, index=offset + frame.index)
            except ImageError as error:
                raise ImageError(f"image {number + 1} of {len(self._series)}: {error}") from None

    def _find_series(self, index: int) -> int:
        return bisect_right(self.layout.series_starts, index) - 1

    def _locate_plane(self, index: int) -> tuple[Container, int]:
        number = self._find_series(index)
        return self._series[number], index - self.layout.series_starts[number]


class _SeriesView(MultiSeries):
    """Describes one series, and keeps the plane indices of the whole file."""

    def __init__(self, parent: MultiSeries, number: int) -> None:
        self._parent, self._series, self._number = parent, parent._series, number
        self.header = self._series[number].header
        fields = ("size", "channel_names", "has_default_spacing", *_CALIBRATION_FIELDS)
        own_layout = self._series[number].layout
        self.layout = replace(parent.layout, **{name: getattr(own_layout, name) for name in fields})

    def select_series(self, index: int) -> Container:
        return self._parent.select_series(index)

    def read_geotiff_tags(self) -> list:
        return self._series[self._number].read_geotiff_tags()

    def _get_stack_indices(self) -> range:
        start = self.layout.series_starts[self._number]
        return range(start, start + self._series[self._number].count_planes())


def _join_layouts(layouts: tuple[Layout, ...]) -> Layout:
    first = layouts[0]
    *starts, plane_count = accumulate((layout.plane_count or 1 for layout in layouts), initial=0)
    validate_stack_shape("P", (plane_count,))
    shapes = {(each.size, each.axes, each.shape, each.channel_names) for each in layouts}
    is_regular = len(shapes) == 1 and "P" not in first.axes
    differing: dict[str, Any] = {
        name: None
        for name in _CALIBRATION_FIELDS
        if any(getattr(layout, name) != getattr(first, name) for layout in layouts)
    }
    return replace(
        first,
        axes="P" + first.axes if is_regular else "P",
        shape=(len(layouts), *first.shape) if is_regular else (plane_count,),
        has_explicit_axes=all(layout.has_explicit_axes for layout in layouts),
        series=layouts,
        series_starts=tuple(starts),
        **differing,
    )
