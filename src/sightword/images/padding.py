"""Finding a constant margin around an image, whose seam a detector would take for object edges."""

import numpy as np

from sightword.images.geometry import Box
from sightword.images.image import Picture

_PREVIEW_SIDE_PIXELS = 256  # an image without a constant side at this size is not decoded in full
_MIN_SEAM_FRACTION = 0.9  # of the pixels along a seam that differ from the margin


def find_unpadded_box(image: Picture, min_area: float) -> Box | None:
    """Find the rectangle inside a constant margin.

    Objects on a flat background do not count as padded, since they form no straight seam.

    Args:
        image: The image.
        min_area: The smallest area, in pixels, of a rectangle that is a scene and not an object.

    Returns:
        The rectangle, or None if `image` has no such margin.
    """
    width, height = image.size
    size = min(width, _PREVIEW_SIDE_PIXELS), min(height, _PREVIEW_SIDE_PIXELS)
    preview = image.read_channels((0, 0, width, height), size)
    sides = preview[0], preview[-1], preview[:, 0], preview[:, -1]
    if (fill := next((side[0] for side in sides if (side == side[0]).all()), None)) is None:
        return None
    is_content = (image.read_all_channels() != fill).any(axis=2)
    xs, ys = (np.flatnonzero(is_content.any(axis=axis)).tolist() for axis in range(2))
    if not xs:
        return None
    x0, y0, x1, y1 = xs[0], ys[0], xs[-1] + 1, ys[-1] + 1
    inner = is_content[y0:y1, x0:x1]
    edges = inner[:, 0], inner[0], inner[:, -1], inner[-1]
    margins = x0, y0, width - x1, height - y1
    seams = [edge.mean() for edge, margin in zip(edges, margins, strict=True) if margin]
    is_padded = seams and min(seams) >= _MIN_SEAM_FRACTION and inner.size >= min_area
    return (x0, y0, x1, y1) if is_padded else None


def remove_padding(image: Picture, min_area: float) -> tuple[Picture, tuple[int, int]]:
    """Crop an image to `find_unpadded_box`.

    Args:
        image: The image.
        min_area: As for `find_unpadded_box`.

    Returns:
        The crop, or `image` itself if it is not padded, and its (x, y) origin in `image`.
    """
    box = find_unpadded_box(image, min_area)
    return (image.crop(box), box[:2]) if box else (image, (0, 0))
