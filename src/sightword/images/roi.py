"""Regions of interest: the `roi` argument, which may be a box, a polygon or a mask."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sightword.images.geometry import Region
from sightword.images.image import Picture
from sightword.images.masks import select_region
from sightword.runtime.errors import RegionError


def parse_roi(roi: Any) -> dict[str, Any]:
    """Determine the type of a region of interest, and validate it as far as no image is needed.

    Args:
        roi: A box (x0, y0, x1, y1), three or more (x, y) points, or a mask as an array, a PIL
            image or a path.

    Returns:
        One keyword argument of `select_region`. A box or a polygon is JSON-compatible.

    Raises:
        RegionError: If `roi` is malformed.
    """
    if isinstance(roi, str | os.PathLike):
        return {"mask": Path(roi).absolute()}  # cluster workers have another working directory
    if isinstance(roi, Image.Image):
        return {"mask": roi}
    try:
        array = np.asarray(roi)
    except ValueError:
        raise RegionError("roi must be a box, a polygon or a mask, got ragged rows") from None
    if array.ndim == 0:
        raise RegionError(f"roi must be a box, a polygon or a mask, got {roi!r}")
    if array.size == 4 and array.dtype != bool:
        return {"box": Region.from_box(array).box}
    if array.ndim == 1 or (array.shape[-1] == 2 and array.dtype != bool):
        return {"polygon": Region.from_polygons([array]).polygons[0].tolist()}
    return {"mask": array}


def select_roi(image: Picture, roi: Any) -> Region | None:
    """Convert a region of interest to a region of an image.

    Args:
        image: The image that it refers to.
        roi: As for `parse_roi`, a `Region`, or None.

    Returns:
        The region, clipped to the image, or None if `roi` is None.

    Raises:
        RegionError: If `roi` is malformed, empty or outside the image.
        ImageError: If it is an unreadable mask.
    """
    if roi is None:
        return None
    if isinstance(roi, Region):
        return roi.clip(image.size)
    return select_region(image, **parse_roi(roi))
