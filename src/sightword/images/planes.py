"""`Planes`, the sequence of planes in a file or array.

    planes = open_planes("cells.tif")        # or open_planes(array, axes="TZCYX")
    planes.layout                            # a `Layout`, from the header alone
    for plane in planes: ...                 # lazily, in order: depth fastest, then time
    for plane in planes.every(5, start=20): ...
    planes[3]

An ordinary image is a file of one plane. A truncated file yields the planes that it contains, and
then raises `ImageError`.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sightword.images.image import Picture
from sightword.images.io import (
    open_container,
    validate_single_plane,
)
from sightword.images.io.container import ArrayStack, Container, Frame, PlaneRef
from sightword.images.io.files import (
    is_tiff_name,
    wrap_decode_errors,
)
from sightword.images.metadata import Layout
from sightword.runtime.errors import ImageError, UsageError


class Planes:
    """The planes of one file or array, as a lazy sequence of `Picture`. No file stays open.

    `open_planes` creates one, and describes the parameters.

    Attributes:
        path: The path of the file, or None for data in memory.
        name: The name to use in messages.
        layout: The axes, shape, channels and calibration.
    """

    def __init__(self, source: Any, axes: str | None = None, name: str | None = None) -> None:
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.name = name or str(self.path or "image")
        self._file, self._axes = self.path or source, None
        self._container: Container | None = None
        with wrap_decode_errors(self.name):
            if isinstance(self._file, Path | bytes):
                self._container, self._axes = open_container(self._file, axes), axes
            elif axes:
                self._file = self._container = ArrayStack(source, axes)
        self._image: Picture | None = None
        if self._container:
            self.layout: Layout = self._container.layout
        else:
            self._image = source if isinstance(source, Picture) else Picture(source, name=name)
            self.layout = self._image.layout

    def __repr__(self) -> str:
        lengths = "".join(f"{a}={self.layout.get_axis_length(a)}, " for a in self.layout.axes)
        width, height = self.layout.size
        return f"<Planes of {self.name}: {lengths}{width}×{height}, C={self.layout.channels}>"

    def __len__(self) -> int:
        with wrap_decode_errors(self.name):
            return self._container.count_planes() if self._container else 1

    def __bool__(self) -> bool:
        return True  # avoids __len__, which scans a whole video

    def __iter__(self) -> Iterator[Picture]:
        return self.every()

    def __getitem__(self, index: int) -> Picture:
        position = int(index + len(self) if index < 0 else index)
        if position < 0 or (not self.layout.is_video and position >= len(self)):
            raise IndexError(f"{self.name} has planes 0 to {len(self) - 1}, got index {index}")
        return self._image or self._open_plane(position)

    def get_single_plane(self) -> Picture:
        """Return the only plane.

        Raises:
            ImageError: If the source is a stack of several planes, or a video.
        """
        with wrap_decode_errors(self.name):
            if not self._image:
                validate_single_plane(self.layout)
        return self[0]

    def every(self, step: int = 1, start: int = 0) -> Iterator[Picture]:
        """Iterate over the planes at a fixed stride.

        Args:
            step: The stride, at least 1.
            start: The index of the first plane, at least 0.

        Yields:
            The planes `start`, `start + step` and so on.

        Raises:
            UsageError: If `step` or `start` is out of range.
            ImageError: After the last plane of a truncated or corrupt file.
        """
        if step < 1 or start < 0:
            raise UsageError(
                f"step must be at least 1 and start at least 0, got step={step}, start={start}"
            )
        if not self._container:
            yield from [self[0]][start:]
            return
        frames = self._container.iter_frames(start, step)
        while True:
            with wrap_decode_errors(self.name):
                frame = next(frames, None)
            if frame is None:
                return
            yield self._open_plane(frame.index, frame)

    def _open_plane(self, index: int, frame: Frame | None = None) -> Picture:
        needs_reference = self.layout.axes or self._axes or self._file is self._container
        source = PlaneRef(self._file, index, self._axes) if needs_reference else self._file
        return Picture(source, name=self.name, frame=frame, container=self._container)


def open_planes(source: Any, axes: str | None = None, name: str | None = None) -> Planes:
    """Open an image, a stack or a video as a sequence of planes. Only the header is read.

    Args:
        source: A path, encoded bytes, a PIL image, a `Picture` or an array. A `Planes` is
            returned unchanged.
        axes: One code for each axis of an array, such as "ZCYX". For a TIFF, they override the
            axes in its metadata.
        name: The name to use in messages. Defaults to the path.

    Returns:
        The planes, each decoded on first use.

    Raises:
        ImageError: If `source` is unreadable, or `axes` does not fit it.
    """
    return source if isinstance(source, Planes) else Planes(source, axes, name)


def open_planes_with_axes_hint(path: Path, axes: str | None, name: str | None = None) -> Planes:
    """Open one of many files that share an `axes` option, which is meant only for TIFF stacks.

    Args:
        path: The file.
        axes: Applied to a TIFF stack, and to a single-plane TIFF if they preserve its size.
        name: The name to use in messages. Defaults to the path.

    Returns:
        The file's planes.

    Raises:
        ImageError: If the file is unreadable, or is a stack that `axes` does not fit.
    """
    if not (axes and is_tiff_name(path.name)):
        return Planes(path, name=name)
    try:
        without_hint = Planes(path, name=name)
    except ImageError:  # the only fault may be missing axes
        return Planes(path, axes, name)
    if without_hint.layout.axes:
        return Planes(path, axes, name)
    with suppress(ImageError):
        if (with_hint := Planes(path, axes, name)).layout.size == without_hint.layout.size:
            return with_hint
    return without_hint
