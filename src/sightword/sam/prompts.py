"""Point and box prompts: validating them, and editing a mask so that it satisfies every point."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import numpy as np

from sightword.images import Picture, select_region
from sightword.images.geometry import Box, Region, Size, expand_box, intersect_boxes, paint_regions
from sightword.runtime.errors import RegionError, UsageError

_MAX_POINT_COUNT = 256  # in each of `points` and `exclude`
_NEGATIVE_LABEL, _POSITIVE_LABEL, _BOX_CORNER_LABELS = 0, 1, (2, 3)  # SAM's point labels
# Fraction of a mask's inscribed radius: a point nearer to the boundary only moves the boundary.
_BOUNDARY_DEPTH_FRACTION = 0.25
_EDIT_MARGIN_FRACTION = 0.1  # of a mask's size: room for the boundary to move outward

# Maps (x, y, is_positive) to the mask of the object part at that point, if there is one.
type PartPredictor = Callable[[int, int, bool], Region | None]


def _make_empty_points() -> np.ndarray:
    return np.empty((0, 2), int)


@dataclass(frozen=True)
class Prompt:
    """The input that identifies one object, in image pixels.

    Attributes:
        points: Positive points (x, y) on the object, (N, 2) int.
        exclude: Negative points off the object, (M, 2) int.
        box: A box around the object, or None.
    """

    points: np.ndarray = field(default_factory=_make_empty_points)
    exclude: np.ndarray = field(default_factory=_make_empty_points)
    box: Box | None = None

    @property
    def bounds(self) -> Box:
        """The smallest box that contains `box` and the positive points."""
        corners = np.concatenate(
            [self.points, self.points + 1, np.reshape(self.box or (), (-1, 2))]
        )
        (x0, y0), (x1, y1) = corners.min(axis=0), corners.max(axis=0)
        return int(x0), int(y0), int(x1), int(y1)

    def to_labeled_points(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the coordinates (N, 2) and SAM point labels (N,) of points and box corners."""
        corners = np.reshape(self.box or (), (-1, 2))
        coordinates = np.concatenate([self.points + 0.5, self.exclude + 0.5, corners])
        labels = [_POSITIVE_LABEL] * len(self.points) + [_NEGATIVE_LABEL] * len(self.exclude)
        return coordinates, np.array([*labels, *_BOX_CORNER_LABELS[: len(corners)]], np.int64)


def parse_prompt(image: Picture, points: Any, exclude: Any, box: Any) -> Prompt:
    """Validate the arguments of `select` against `image`, and return them as a prompt."""
    prompt = Prompt(
        _parse_points(image, points, "points"),
        _parse_points(image, exclude, "exclude"),
        None if box is None else select_region(image, box=box).box,
    )
    if not len(prompt.points) and not prompt.box:
        raise UsageError(
            "points and box are both empty; give a point on the object, as points=[(x, y)], "
            "or a box around it"
        )
    if conflicts := set(map(tuple, prompt.points)) & set(map(tuple, prompt.exclude)):
        raise UsageError("the point {},{} is in both points and exclude".format(*min(conflicts)))
    return prompt


def _parse_points(image: Picture, value: Any, parameter: str) -> np.ndarray:
    try:
        points = np.array(() if value is None else value, np.float64, ndmin=2)
    except TypeError, ValueError, OverflowError:
        points = None
    if points is None or (points.size and points.shape[1:] != (2,)):
        raise RegionError(
            f"{parameter} must be pairs of numbers, such as [(x, y), (x, y)], "
            f"got {' '.join(reprlib.repr(value).split())}"
        )
    if not points.size:
        return _make_empty_points()
    if len(points) > _MAX_POINT_COUNT:
        raise UsageError(
            f"{parameter} must hold at most {_MAX_POINT_COUNT} points, got {len(points):,}"
        )
    width, height = image.size
    for x, y in points[~is_inside_box(points, (0, 0, width, height))]:
        raise RegionError(
            f"{image.name}: the point {x:g},{y:g} (x, y) in {parameter} lies outside the "
            f"{width}×{height} image"
        )
    return points.astype(int)


def is_inside_box(points: np.ndarray, box: Box) -> np.ndarray:
    """Return whether each of `points` (N, 2) lies in `box`, as (N,) bool."""
    return np.asarray(((points >= box[:2]) & (points < box[2:])).all(axis=1))


def is_inside_region(points: np.ndarray, region: Region) -> np.ndarray:
    """Return whether each of `points` (N, 2) lies in the mask of `region`, as (N,) bool."""
    is_inside = is_inside_box(points, region.box)
    columns, rows = (points[is_inside] - region.box[:2]).T
    is_inside[is_inside.copy()] = region.mask()[rows, columns]
    return is_inside


def enforce_points(
    region: Region, prompt: Prompt, image_size: Size, predict_part: PartPredictor | None = None
) -> Region | None:
    """Edit `region` to contain every positive point and no negative one; None if it gets empty.

    SAM treats points only as hints. A violated point moves the boundary near it and, if it is far
    from the boundary, also adds or removes the part that `predict_part` returns.
    """
    false_negatives = prompt.points[~is_inside_region(prompt.points, region)].tolist()
    false_positives = prompt.exclude[is_inside_region(prompt.exclude, region)].tolist()
    violations = [(*point, True) for point in false_negatives]
    violations += [(*point, False) for point in false_positives]
    if not violations:
        return region
    window = expand_box(replace(prompt, box=region.box).bounds, _EDIT_MARGIN_FRACTION)
    window = intersect_boxes(window, (0, 0, *image_size))
    mask = region.rasterize(window)
    inward = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    distances = inward + cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)
    max_radius = _BOUNDARY_DEPTH_FRACTION * inward.max()
    parts = []
    for x, y, is_positive in violations:
        column, row = x - window[0], y - window[1]
        is_far = distances[row, column] > max_radius
        if predict_part and is_far and (part := predict_part(x, y, is_positive)):
            parts.append((part, is_positive))
        radius = round(min(distances[row, column], max_radius))
        cv2.circle(mask.view(np.uint8), (column, row), radius, int(is_positive), cv2.FILLED)

    boxes = np.array([window, *(part.box for part, is_positive in parts if is_positive)])
    bounds = (*boxes[:, :2].min(axis=0).tolist(), *boxes[:, 2:].max(axis=0).tolist())
    mask = Region(window, bitmap=mask).rasterize(bounds)
    paint_regions(mask, parts, origin=bounds[:2])
    for points, is_positive in ((prompt.points, True), (prompt.exclude, False)):
        columns, rows = (points[is_inside_box(points, bounds)] - bounds[:2]).T
        mask[rows, columns] = is_positive
    return Region.from_mask(mask, bounds[:2]) if mask.any() else None
