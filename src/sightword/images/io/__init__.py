"""Image file formats, and the choice of a reader by content and not by file name.

Plain single images are read through Pillow, and everything else through a `Container`.
"""

import os
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from sightword.images.io.container import ArrayStack, Container, PlaneRef
from sightword.images.io.files import (
    EncodedImage,
    get_stat_signature,
    has_tiff_signature,
    log_file_notice,
    open_binary,
)
from sightword.images.io.georeferenced_image import GeoreferencedImage
from sightword.images.io.geotiff import parse_geojp2_box
from sightword.images.io.microscopy import detect_microscopy_format, open_microscopy_file
from sightword.images.io.pillow import decode_image, load_pil_image, read_header
from sightword.images.io.sidecars import find_sidecars, read_sidecars
from sightword.images.io.tiff import open_tiff
from sightword.images.io.video import Video
from sightword.images.io.video_formats import detect_video_format
from sightword.images.metadata import (
    Header,
    Layout,
    RawPixels,
    is_channels_last_shape,
    make_channel_names,
)
from sightword.runtime.errors import ImageError

type ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | PlaneRef

_TIFF, _VIDEO, _GEOJP2 = "TIFF", "video", "GeoJP2"


def open_container(source: EncodedImage | Container, axes: str | None = None) -> Container | None:
    """Open a file with its planes and sidecar files. Return None for a plain single image.

    Args:
        source: The file, its content, or an open container, which is returned.
        axes: Overrides the axes in the metadata of a TIFF.

    Raises:
        ImageError: If the file is unreadable, or `axes` is passed for another format.
    """
    if isinstance(source, Container):
        return source
    with open_binary(source, any_size=True) as file:
        file_format = _detect_container_format(
            file, source.name if isinstance(source, Path) else ""
        )
    if axes and file_format == _VIDEO:
        raise ImageError(f"a video cannot be given axes, got {axes!r}")
    if axes and file_format != _TIFF:
        if not file_format:
            read_header(source)  # raises a better error if it is not an image
        raise ImageError("only a TIFF or an array can be given axes")
    if isinstance(source, bytes):
        return _create_container(source, file_format, axes, ()) if file_format else None
    sidecar_paths = find_sidecars(source) if file_format in (_TIFF, _GEOJP2, None) else ()
    if not (file_format or sidecar_paths):
        return None
    signatures = tuple(map(get_stat_signature, (source, *sidecar_paths)))
    return _get_cached_container(source.absolute(), file_format, axes, sidecar_paths, signatures)


def _detect_container_format(file: IO[bytes], name: str) -> str | None:
    if has_tiff_signature(file):
        return _TIFF
    if parse_geojp2_box(file):
        return _GEOJP2
    return _VIDEO if detect_video_format(file) else detect_microscopy_format(file, name)


@lru_cache(32)
def _get_cached_container(
    path: Path,
    file_format: str | None,
    axes: str | None,
    sidecar_paths: tuple[Path, ...],
    stat_signatures: tuple[str, ...],
) -> Container:
    """Every plane opens its container, and indexing the pages of a long stack is slow."""
    return _create_container(path, file_format, axes, tuple(p.absolute() for p in sidecar_paths))


def _create_container(
    source: EncodedImage, file_format: str | None, axes: str | None, sidecar_paths: tuple[Path, ...]
) -> Container:
    open_file, sidecars = partial(open_binary, source, any_size=True), read_sidecars(sidecar_paths)
    path = source if isinstance(source, Path) else None
    if file_format == _TIFF:
        container = open_tiff(open_file, axes, sidecars, path and path.parent)
    elif file_format == _VIDEO:
        container = Video(open_file)
    elif file_format in (_GEOJP2, None):
        container = GeoreferencedImage(source, sidecars)
    else:
        container = open_microscopy_file(open_file, file_format)
    for notice in container.notices:
        log_file_notice(source, notice)
    return container


def resolve_source(
    source: ImageSource, container: Container | None = None
) -> tuple[Any, Container | None, int]:
    """Return the file or in-memory image of `source`, its container or None, and a plane index."""
    if isinstance(source, PlaneRef):
        container = container or open_container(source.file, source.axes)
        if container:
            container.validate_index(source.index)
            container = container.select_series(source.index)
        elif source.index:
            raise ImageError(f"plane index must be in [0, 0], got {source.index}")
        return source.file, container, source.index
    if (
        isinstance(source, np.ndarray)
        and is_channels_last_shape(source.shape)
        and source.shape[2] > 4
    ):
        return source, ArrayStack(source, "YXC"), 0
    if not isinstance(source, str | os.PathLike | bytes):
        return source, None, 0
    file = source if isinstance(source, bytes) else Path(source)
    container = container or open_container(file)
    if container:
        validate_single_plane(container.layout)
    return file, container, 0


def validate_single_plane(layout: Layout) -> None:
    """Raise `ImageError` if `layout` describes a video or several planes."""
    if layout.plane_count != 1 or layout.is_video:
        actual = "a video" if layout.is_video else f"{layout.plane_count} planes"
        raise ImageError(
            f"expected one image, got {actual}; process each plane, as in "
            "`for plane in sightword.open_planes(file): model.segment(plane)`"
        )


def load_image(source: ImageSource) -> tuple[Header, RawPixels]:
    """Decode one plane, without applying its orientation or converting its colors.

    Call this inside `wrap_decode_errors`, which adds the file name and converts decoder errors.

    Args:
        source: A file, a plane of a file, or an image in memory.

    Returns:
        The header, and the pixels as stored.

    Raises:
        ImageError: If `source` is not one image in a supported format.
    """
    source, container, index = resolve_source(source)
    if container:
        return container.header, container.read_indexed_plane(index)
    if isinstance(source, Path | bytes):
        return decode_image(source, keeps_display_lut=True)
    if isinstance(source, Image.Image):
        return load_pil_image(source)
    return _load_array(source)


def _load_array(source: Any) -> tuple[Header, np.ndarray]:
    pixels = source if np.ma.is_masked(source) else np.asarray(source)
    is_numeric = pixels.dtype.kind in "buif"
    if is_numeric and pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]:
        raise ImageError(
            f"the shape {pixels.shape} has its channels first; put them last, or state the axes "
            'with sightword.open_planes(array, axes="CYX")'
        )
    if is_numeric and (pixels.ndim > 3 or (pixels.ndim == 3 and pixels.shape[2] > 4)):
        raise ImageError(
            f"the shape {pixels.shape} is not that of one image; state its axes, as in "
            'sightword.open_planes(array, axes="ZYX")'
        )
    if not is_numeric or pixels.ndim < 2 or pixels.shape[2:] == (0,):
        actual = f"shape {pixels.shape}" if pixels.ndim else type(source).__name__
        raise ImageError(
            "image must be a path, a PIL image or a (height, width, 3) array of numbers, "
            f"got {actual}"
        )
    band_count = pixels.shape[2] if pixels.ndim == 3 else 1
    header = Header(
        (pixels.shape[1], pixels.shape[0]),
        is_high_bit_depth=pixels.dtype not in (np.uint8, bool),
        channel_names=make_channel_names(3 if band_count > 2 else 1, band_count > 2),
        is_color=band_count > 2,
        is_float=pixels.dtype.kind == "f",
        has_ambiguous_alpha=band_count in (2, 4),
    )
    return header, pixels
