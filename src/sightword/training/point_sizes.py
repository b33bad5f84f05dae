"""Boxes for point annotations: the size of a class's objects, estimated from their pixels."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import cv2
import numpy as np

from sightword.datasets import BACKGROUND
from sightword.images import Picture
from sightword.images.geometry import Box, Size, get_box_size, intersect_boxes
from sightword.training.annotations import ImageAnnotations, StoredAnnotation

_MAX_POINTS, _MAX_IMAGES = 40, 8  # that are measured, for each class
_MIN_DIAMETER_PIXELS = 4
_MAX_RELATIVE_DIAMETER = 0.6  # of the image's shorter side
_STEPS_PER_OCTAVE = 4
_CROP_PIXELS, _CROP_DIAMETERS = 49, 4  # side of a crop: resized, and in its octave's first diameter
_RING_RATIO = 1.5  # outer radius of the ring that a disc is compared with, over the disc's
_RIM_RATIO = 0.8  # the gradient's ring starts at this fraction of the radius, to straddle the edge
_GRADIENT_WEIGHT = 0.5  # of the Sobel magnitude against the colors, for objects that are only a rim
_PEAK_SHARPNESS = 6  # exponent of the contrast, as each diameter's weight in their mean
_MAX_SPACING_RATIO = 1.2  # an object's diameter, over the median distance to its nearest neighbor
_DEFAULT_RELATIVE_DIAMETER = 0.05  # of the shorter side, if nothing gives a size


def assign_point_boxes(
    incoming: Sequence[ImageAnnotations],
    known: Sequence[ImageAnnotations],
    open_image: Callable[[ImageAnnotations], Picture],
) -> list[ImageAnnotations]:
    """Replace the one-pixel box of each point by a box of its class's size.

    A class's size is the median of its drawn objects, or else that of its known points if they
    outnumber the new ones. Otherwise it is estimated from the pixels around the new points.

    Args:
        incoming: Records as they were read.
        known: The records of the model that is being extended. Their points keep their boxes.
        open_image: Opens the image of one of `incoming`.

    Returns:
        The `incoming` records, in the same order.
    """
    known_points = {a.annotation_id: a for r in known for a in r.annotations if a.is_point}
    new_points = defaultdict(list)
    for record in incoming:
        for item in record.annotations:
            if item.is_point and item.annotation_id not in known_points:
                new_points[item.class_name].append((record, item))
    if not (new_points or known_points):
        return list(incoming)
    diameters = {}
    for name in new_points.keys() - {BACKGROUND}:
        drawn = _list_drawn_sizes([*known, *incoming], name)
        estimated = [
            max(get_box_size(a.box)) for a in known_points.values() if a.class_name == name
        ]
        if drawn or len(estimated) >= len(new_points[name]):
            diameters[name] = float(np.median(drawn or estimated))
        else:
            diameters[name] = _estimate_diameter(new_points[name], open_image)
    if BACKGROUND in new_points:
        sizes = [*diameters.values(), *(s for r in known for _, s in r.object_sizes)]
        sizes += _list_drawn_sizes(incoming)
        side = min(new_points[BACKGROUND][0][0].size)
        diameters[BACKGROUND] = float(np.median(sizes or _DEFAULT_RELATIVE_DIAMETER * side))

    def assign_box(item: StoredAnnotation, size: Size) -> StoredAnnotation:
        if not item.is_point:
            return item
        old = known_points.get(item.annotation_id)
        box = old.box if old else _make_centered_box(item.box, diameters[item.class_name], size)
        return replace(item, box=box)

    return [
        replace(record, annotations=tuple(assign_box(a, record.size) for a in record.annotations))
        if any(item.is_point for item in record.annotations)
        else record
        for record in incoming
    ]


def _list_drawn_sizes(records: Sequence[ImageAnnotations], name: str | None = None) -> list[float]:
    """Return the sizes of the objects, of one class or of all, whose extent the user drew."""
    scenes = (
        replace(record, annotations=tuple(a for a in record.annotations if not a.is_point))
        for record in records
        if not (record.is_crop or record.has_scribbles)
    )
    return [size for r in scenes for label, size in r.object_sizes if name in (None, label)]


def _make_centered_box(pixel: Box, diameter: float, size: Size) -> Box:
    """Near the border the box shrinks on both sides, so that the point remains its center."""
    x, y = pixel[:2]
    dx, dy = (min(int(diameter / 2), p, side - 1 - p) for p, side in zip((x, y), size, strict=True))
    return x - dx, y - dy, x + dx + 1, y + dy + 1


def _estimate_diameter(
    points: Sequence[tuple[ImageAnnotations, StoredAnnotation]],
    open_image: Callable[[ImageAnnotations], Picture],
) -> float:
    """Return the diameter at which discs on the points differ most from their rings."""
    from scipy.spatial import KDTree

    records = {record.key: record for record, _ in points}
    centers = defaultdict(list)
    for record, item in sorted(points, key=lambda pair: pair[1].annotation_id):
        centers[record.key].append(item.box[:2])
    spacings = [KDTree(group).query(group, [2])[0][:, 0] for group in centers.values()]
    spacings = [spacing for group in spacings for spacing in group if np.isfinite(spacing)]
    keys = sorted(centers)[:_MAX_IMAGES]
    limit = _MAX_RELATIVE_DIAMETER * min(min(records[key].size) for key in keys)
    limit = min(limit, _MAX_SPACING_RATIO * np.median(spacings or np.inf))
    step_count = max(int(_STEPS_PER_OCTAVE * math.log2(limit / _MIN_DIAMETER_PIXELS)), 0) + 1
    octave_count = -(-step_count // _STEPS_PER_OCTAVE)

    contrasts = []
    for key in keys:
        image = open_image(records[key])
        is_valid = image.read_valid_mask()
        for center in centers[key][: _MAX_POINTS // len(keys)]:
            octaves = (_MIN_DIAMETER_PIXELS * 2**index for index in range(octave_count))
            contrasts.append(
                np.vstack([_measure_octave(image, is_valid, center, d) for d in octaves])
            )
    # The norm of the mean over the points, in which their differing surroundings cancel.
    steps = np.arange(step_count)
    profile = np.linalg.norm(np.mean(contrasts, axis=0)[steps], axis=1)
    if not profile.any():
        return min(limit, _DEFAULT_RELATIVE_DIAMETER * min(records[keys[0]].size))
    step = round(np.average(steps, weights=(profile / profile.max()) ** _PEAK_SHARPNESS))
    return _MIN_DIAMETER_PIXELS * 2 ** (step / _STEPS_PER_OCTAVE)


def _measure_octave(
    image: Picture, is_valid: np.ndarray | None, center: Sequence[int], diameter: int
) -> np.ndarray:
    """Return the disc-minus-ring contrast of each channel, for each diameter of one octave."""
    (x, y), half = center, diameter * _CROP_DIAMETERS // 2
    box = intersect_boxes((x - half, y - half, x + half + 1, y + half + 1), (0, 0, *image.size))
    width, height = (max(round(s * _CROP_PIXELS / (2 * half + 1)), 1) for s in get_box_size(box))
    pixels = image.read_channels(box, (width, height)).astype(np.float32)
    gray = pixels.mean(axis=2)
    gradient = np.hypot(cv2.Sobel(gray, -1, 1, 0), cv2.Sobel(gray, -1, 0, 1))
    channels = np.dstack([pixels / pixels.shape[2] ** 0.5, _GRADIENT_WEIGHT * gradient / 4])
    xs = box[0] + (np.arange(width) + 0.5) * (box[2] - box[0]) / width
    ys = box[1] + (np.arange(height) + 0.5) * (box[3] - box[1]) / height
    distances = np.hypot(xs - x - 0.5, ys[:, None] - y - 0.5)
    if is_valid is not None:
        distances[~is_valid[np.ix_(ys.astype(int), xs.astype(int))]] = np.inf
    contrasts = np.zeros((_STEPS_PER_OCTAVE, channels.shape[2]))
    for step in range(_STEPS_PER_OCTAVE):
        radius = diameter / 2 * 2 ** (step / _STEPS_PER_OCTAVE)
        for selection, inner in (np.s_[:-1], radius), (np.s_[-1:], _RIM_RATIO * radius):
            disc, ring = (
                distances <= inner,
                (distances > inner) & (distances <= _RING_RATIO * inner),
            )
            if disc.any() and ring.any():
                contrast = channels[disc].mean(axis=0) - channels[ring].mean(axis=0)
                contrasts[step, selection] = contrast[selection]
    return contrasts
