"""Limiting detections to the pixels that hold data, and to a region of interest."""

from dataclasses import replace

import numpy as np

from sightword.images.geometry import Region
from sightword.tasks.detection import Detection

_MIN_VALID_FRACTION = 0.5  # of a mask's pixels; an object with fewer is an outline of the nodata


def clip_to_valid_pixels(
    detections: list[Detection], is_valid: np.ndarray | None
) -> list[Detection]:
    """Remove nodata pixels from the masks, and drop the detections that consist mostly of them.

    Args:
        detections: The detections in one image.
        is_valid: Shape (height, width), False at nodata pixels; None if the image has none.

    Returns:
        The remaining detections, in their order.
    """
    if is_valid is None:
        return detections
    clipped = []
    for detection in detections:
        x0, y0, x1, y1 = detection.box
        mask = detection.mask & is_valid[y0:y1, x0:x1]
        if (area := np.count_nonzero(mask)) == detection.area:
            clipped.append(detection)
        elif area > _MIN_VALID_FRACTION * detection.area:
            region = Region.from_mask(mask, (x0, y0))
            clipped.append(replace(detection, box=region.box, mask=region.mask()))
    return clipped


def select_in_roi(detections: list[Detection], roi: Region | None) -> list[Detection]:
    """Select the detections whose centroid is in a region, so that adjacent regions share none.

    Args:
        detections: The detections in one image.
        roi: The region, or None to select all.

    Returns:
        The selected detections, in their order, with their entire masks.
    """
    if roi is None or not detections:
        return detections
    offsets = np.rint([detection.centroid for detection in detections]).astype(int) - roi.box[:2]
    is_inside = ((offsets >= 0) & (offsets < roi.size)).all(axis=1)
    if not roi.is_box:
        is_inside[is_inside] = roi.mask()[offsets[is_inside, 1], offsets[is_inside, 0]]
    return [detections[index] for index in np.flatnonzero(is_inside)]
