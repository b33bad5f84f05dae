"""Tells points that mark objects from keypoints, and from points that repeat another shape."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from sightword.datasets.label_map import BACKGROUND, DEFAULT_CLASS
from sightword.datasets.samples import Sample
from sightword.datasets.shapes import Shape, ShapeAnnotator
from sightword.images.geometry import Region

_MIN_KEYPOINT_FRACTION = 0.9  # of a class's points; a few keypoints lie just outside their box
_MAX_POINTS_PER_OBJECT = 4  # an object's own point, and those of overlapping neighbors


def resolve_enclosed_points(
    samples: list[Sample], known_classes: Collection[str], skipped: list[str]
) -> list[Sample]:
    """Remove the points that are not objects, in images that have both points and areas.

    A class consists of keypoints if its points lie in the shapes of other classes, one in each.

    Args:
        samples: All samples of a split. Their annotators are modified.
        known_classes: Classes of the model, which are never keypoints.
        skipped: Receives a line for each image with removed shapes.

    Returns:
        The samples, with `is_fully_annotated` cleared where a counting frame was removed.
    """
    annotators = [s.annotate for s in samples if isinstance(s.annotate, ShapeAnnotator)]
    point_counts = Counter(s.label for a in annotators for s in a.shapes if s.is_point)
    if not point_counts:
        return samples
    keypoint_counts = Counter(label for a in annotators for label in _list_keypoint_labels(a))
    keypoint_classes = {
        label
        for label, count in keypoint_counts.items()
        if count >= _MIN_KEYPOINT_FRACTION * point_counts[label] and label not in known_classes
    }
    return [_remove_enclosed_points(sample, keypoint_classes, skipped) for sample in samples]


def _iter_enclosures(shapes: Sequence[Shape]) -> Iterator[tuple[int, Region, dict[int, Region]]]:
    """Yield each object with an area, and the points in its box. Integers index `shapes`."""
    points = {i: shape.create_region() for i, shape in enumerate(shapes) if shape.is_point}
    if not points:
        return
    indices = np.array(sorted(points, key=lambda i: points[i].box))
    xs, ys = np.array([points[i].box[:2] for i in indices]).T
    for index, shape in enumerate(shapes):
        is_group = shape.attributes.is_semantic_mask or shape.attributes.is_crowd
        if shape.is_point or is_group or shape.label == BACKGROUND:
            continue
        x0, y0, x1, y1 = (region := shape.create_region()).box
        columns = slice(*np.searchsorted(xs, (x0, x1 + 1)))
        enclosed = indices[columns][(ys[columns] >= y0) & (ys[columns] <= y1)]
        yield index, region, {i: points[i] for i in enclosed.tolist()}


def _list_keypoint_labels(annotator: ShapeAnnotator) -> list[str]:
    """Return the class of each point that is the only one of its class in another class's box."""
    shapes = annotator.shapes
    keypoints: set[int] = set()
    for index, _, points in _iter_enclosures(shapes):
        counts = Counter(shapes[i].label for i in points)
        del counts[shapes[index].label]
        keypoints.update(i for i in points if counts[shapes[i].label] == 1)
    return [shapes[i].label for i in keypoints]


def _remove_enclosed_points(
    sample: Sample, keypoint_classes: set[str], skipped: list[str]
) -> Sample:
    if not isinstance(annotator := sample.annotate, ShapeAnnotator):
        return sample
    shapes = annotator.shapes
    removed = {i for i, s in enumerate(shapes) if s.is_point and s.label in keypoint_classes}
    frames = set()
    for index, region, points in _iter_enclosures(shapes):
        label = shapes[index].label
        distances = _compute_center_distances(
            region, {i: p for i, p in points.items() if shapes[i].label == label}
        )
        if len(distances) <= _MAX_POINTS_PER_OBJECT:
            removed.update(sorted(distances.keys() - removed, key=distances.__getitem__)[:1])
        elif label == DEFAULT_CLASS:
            frames.add(index)
        else:
            removed.update(distances)
    if removed:
        skipped.append(
            f"{annotator.source}: {len(removed):,} points lie on objects that have shapes"
        )
    if frames:
        skipped.append(f"{annotator.source}: {len(frames):,} unnamed areas enclose counted points")
        sample = replace(sample, is_fully_annotated=False)
    removed |= frames
    annotator.shapes = [shape for i, shape in enumerate(shapes) if i not in removed]
    return sample


def _compute_center_distances(region: Region, points: dict[int, Region]) -> dict[int, float]:
    """Return the distance to the center of `region` for each of `points` that is inside it."""
    if not points:
        return {}
    x0, y0, x1, y1 = region.box
    mask = None if region.is_box else region.mask()
    positions = {index: point.box[:2] for index, point in points.items()}
    return {
        index: float(np.hypot(x - (x0 + x1) / 2, y - (y0 + y1) / 2))
        for index, (x, y) in positions.items()
        if x < x1 and y < y1 and (mask is None or mask[y - y0, x - x0])
    }
