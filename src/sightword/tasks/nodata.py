"""Restricting regions to the pixels that hold data."""

import numpy as np

from sightword.images.geometry import Region

# A box with less nodata stays a box, as masks are pooled differently. Saturated pixels of an 8-bit
# image often equal its nodata value.
_MAX_BOX_NODATA_FRACTION = 0.02


def exclude_nodata(region: Region, is_valid: np.ndarray | None) -> Region | None:
    """Remove the nodata pixels from a region.

    Args:
        region: A region inside the image.
        is_valid: The result of `Picture.read_valid_mask`.

    Returns:
        The remainder, or None if it is empty. That of a box is a box, if it fills its bounds.
    """
    if is_valid is None:
        return region
    x0, y0, x1, y1 = region.box
    if (is_valid_in_box := is_valid[y0:y1, x0:x1]).all():
        return region
    if not (mask := region.mask() & is_valid_in_box).any():
        return None
    remainder = Region.from_mask(mask, (x0, y0))
    is_box = region.is_box and 1 - remainder.mask().mean() <= _MAX_BOX_NODATA_FRACTION
    return Region(remainder.box) if is_box else remainder
