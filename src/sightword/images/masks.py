"""Reading mask images, and converting a user's box, polygon or mask to a `Region`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sightword.images.color import extract_alpha
from sightword.images.geometry import Region
from sightword.images.image import Picture
from sightword.images.intensity import get_color_bands
from sightword.images.io import ImageSource, load_image
from sightword.images.io.container import PlaneRef
from sightword.images.io.files import wrap_decode_errors
from sightword.images.metadata import apply_orientation
from sightword.runtime.errors import RegionError, UsageError

type MaskFile = Path | PlaneRef

_BILEVEL_PALETTE = np.array([(0, 0, 0), (255, 255, 255)], np.uint8)  # of a 1-bit image
_MAX_HARD_EDGE_LEVELS = 12  # a bright mask with more gray levels has soft or noisy edges


@dataclass(frozen=True)
class MaskImage:
    """A decoded mask, aligned with its image, with no normalization or color conversion.

    Attributes:
        values: Shape (height, width): palette indices, gray levels, or packed colors.
        is_color: Whether `values` holds colors, packed as r + g·2⁸ + b·2¹⁶.
        palette: uint8, shape (entries, 3), for an indexed or 1-bit file.
        alpha: uint8, shape (height, width), if the file has transparency.
        is_lossy: Whether the file is a JPEG.
        is_nodata: Shape (height, width), if the file has nodata pixels. Their `values` are 0.
    """

    values: np.ndarray
    is_color: bool
    palette: np.ndarray | None
    alpha: np.ndarray | None
    is_lossy: bool
    is_nodata: np.ndarray | None = None


def read_mask(source: ImageSource, image: Picture) -> MaskImage:
    """Decode the mask of an image.

    Args:
        source: The mask. If it has the stored size of a rotated image, it is rotated likewise.
        image: The image that it annotates.

    Returns:
        A mask of the size of `image`.

    Raises:
        ImageError: If `source` is unreadable.
        RegionError: If the sizes differ.
    """
    name = str(source) if isinstance(source, str | os.PathLike | PlaneRef) else "the mask"
    with wrap_decode_errors(name):
        header, raw = load_image(source)
        if not header.is_gray_or_rgb:  # a multichannel mask may have its labels in any channel
            raw = np.asarray(raw).max(axis=2)
        alpha, palette = extract_alpha(raw), None
        if isinstance(raw, np.ndarray):
            values, is_color = _pack_array(np.ma.getdata(raw))
        elif raw.mode in ("1", "L", "P"):
            values, is_color = np.asarray(raw), False
            if raw.mode == "P":
                palette = np.array(raw.getpalette() or [], np.uint8).reshape(-1, 3)
        else:
            rgb = raw if raw.mode == "RGB" else raw.convert("RGB")
            packed = np.frombuffer(rgb.tobytes("raw", "RGBX"), "<u4") & 0xFFFFFF
            values, is_color = packed.reshape(raw.height, raw.width), True
    if values.dtype == bool:
        values, palette = values.astype(np.uint8), _BILEVEL_PALETTE
    orientation = header.orientation
    is_valid = Picture(source).read_valid_mask() if header.may_have_nodata else None
    if header.size != image.size:
        if orientation > 1 or header.size != image.stored_size:
            actual, expected = ("×".join(map(str, size)) for size in (header.size, image.size))
            raise RegionError(f"the mask is {actual} but the image is {expected}")
        orientation = image.orientation
        is_valid = None if is_valid is None else apply_orientation(is_valid, orientation)
    alpha = None if alpha is None else apply_orientation(alpha, orientation)
    values = apply_orientation(values, orientation)
    is_nodata = None if is_valid is None else ~is_valid
    if is_nodata is not None:
        values = np.where(is_nodata, values.dtype.type(0), values)
    return MaskImage(values, is_color, palette, alpha, header.format == "JPEG", is_nodata)


def _pack_array(raw: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the `values` and `is_color` of a `MaskImage`."""
    bands = get_color_bands(raw)
    if bands.shape[2] == 1 or bands.dtype.kind in "bf":
        return bands.max(axis=2), False
    if bands.dtype != np.uint8:
        bands = bands >> 8 if bands.max() > 255 else bands
    red, green, blue = (bands[..., band].astype(np.uint32) for band in range(3))
    return red | green << 8 | blue << 16, True


def select_region(
    image: Picture, box: Any = None, polygon: Any = None, mask: Any = None, point: Any = None
) -> Region:
    """Convert at most one of `box`, `polygon`, `mask` and `point` to a region.

    Args:
        image: The image that they refer to.
        box: The numbers x0, y0, x1, y1.
        polygon: A sequence of (x, y) pairs, or a flat x, y, x, y, ... sequence.
        mask: An image of the same size, whose opaque or non-black pixels are selected.
        point: The numbers x, y of an object's center.

    Returns:
        The region, clipped to the image; the entire image if all four are None.

    Raises:
        UsageError: If more than one is passed.
        RegionError: If the region is malformed, empty or outside the image.
        ImageError: If `mask` is unreadable.
    """
    arguments = {"box": box, "polygon": polygon, "mask": mask, "point": point}
    if len(names := [name for name, value in arguments.items() if value is not None]) > 1:
        raise UsageError(f"pass only one of {', '.join(names[:-1])} and {names[-1]}")
    try:
        if box is not None:
            return Region.from_box(box).clip(image.size)
        if point is not None:
            return Region.from_point(point).clip(image.size)
        if polygon is not None:
            region = Region.from_polygons([polygon]).clip(image.size)
            if not region.area:
                raise RegionError("the polygon is empty: it encloses no pixel of the image")
            return region
        if mask is not None:
            return Region.from_mask(_binarize_mask(read_mask(mask, image)))
    except RegionError as error:
        raise RegionError(f"{image.name}: {error}") from None
    return Region.from_image_size(image.size)


def _binarize_mask(mask: MaskImage) -> np.ndarray:
    """Select the opaque pixels of a cutout; otherwise those that are not black or zero."""
    if mask.alpha is not None and mask.alpha.min() < mask.alpha.max():
        return mask.alpha > (int(mask.alpha.min()) + int(mask.alpha.max())) // 2
    levels = mask.values
    if mask.is_color:
        levels = np.maximum(np.maximum(levels & 255, levels >> 8 & 255), levels >> 16)
    elif mask.palette is not None and len(mask.palette):
        brightness = mask.palette.max(axis=1).take(levels, mode="clip")
        # Editors reorder palettes, so black marks the background more reliably than index 0.
        levels = brightness if brightness.min() == 0 < brightness.max() else levels
    if levels.dtype.kind == "f":
        levels = np.nan_to_num(levels)
        if levels.max() <= 1:
            return levels > 0.5
    peak = levels.max()
    has_soft_edges = mask.is_lossy or (
        100 <= peak <= 255 and _count_edge_levels(levels) > _MAX_HARD_EDGE_LEVELS
    )
    return levels > (peak / 2 if has_soft_edges else 0)


def _count_edge_levels(levels: np.ndarray) -> int:
    edges = levels[:, 1:][levels[:, 1:] != levels[:, :-1]]
    return len(np.unique(edges))
