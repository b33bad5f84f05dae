"""Which scenes, and which windows of a large scene, the detectors' tables have room for."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from sightword.datasets import Instance
from sightword.features.scale import compute_detector_scale, get_detector_patch_size
from sightword.images import Picture
from sightword.images.geometry import Box, get_box_size, intersect_boxes
from sightword.methods.interface import PatchGeometry
from sightword.training.annotations import ImageAnnotations, compute_stable_hash
from sightword.training.table import sample_balanced

WINDOW_CELLS, MAX_WINDOWS = 56, 4  # side and number of the windows taken from a large scene
_MAX_WHOLE_IMAGE_WINDOWS = 1.5  # an image of up to this many windows' area is not divided


def select_scenes(
    geometry: PatchGeometry,
    scenes: Sequence[ImageAnnotations],
    min_scale: float,
    max_cells: float,
    max_cells_per_scene: float,
) -> list[ImageAnnotations]:
    """Select a class-balanced subset of scenes whose feature maps fit a budget.

    Args:
        geometry: The encoder's patch geometry.
        scenes: The candidates.
        min_scale: The scale that the small objects need.
        max_cells: The budget, in detector patches.
        max_cells_per_scene: How many are encoded of a large scene.

    Returns:
        The selected records, in their original order.
    """
    areas = np.array([record.size[0] * record.size[1] for record in scenes])
    scales = [compute_detector_scale(geometry, area, min_scale) for area in areas.tolist()]
    cell_counts = areas * np.square(scales) / get_detector_patch_size(geometry) ** 2
    return select_images(scenes, max_cells, np.minimum(cell_counts, max_cells_per_scene))


def select_images(
    records: Sequence[ImageAnnotations], budget: float, costs: np.ndarray | None = None
) -> list[ImageAnnotations]:
    """Select a class-balanced subset of `records` whose `costs` (default 1) fit the `budget`."""
    names = [[f"{a.class_name}/{a.view}" for a in record.annotations] for record in records]
    ranks = np.array([record.key for record in records])
    indices = sample_balanced(group_by_rarest_class(names), budget, ranks, costs)
    return [records[index] for index in indices]


def group_by_rarest_class(names: Sequence[Sequence[str]]) -> np.ndarray:
    """Return the ID of the rarest name in each row, as the row's group for balanced sampling."""
    counts = Counter(name for row in names for name in set(row))
    rarest = [min(row, key=lambda name: (counts[name], name), default="") for row in names]
    return np.unique(rarest, return_inverse=True)[1]


def select_scene_windows(image: Picture, objects: Sequence[Instance], side: float) -> list[Box]:
    """Return the entire image or, if it is large, windows around objects, rare classes first."""
    if image.size[0] * image.size[1] <= _MAX_WHOLE_IMAGE_WINDOWS * side**2:
        return [(0, 0, *image.size)]
    rng = np.random.default_rng(compute_stable_hash(image.digest))
    counts = Counter(instance.label for instance in objects)
    order = sorted(rng.permutation(len(objects)), key=lambda index: counts[objects[index].label])
    points = rng.integers(image.size, size=(MAX_WINDOWS // 2, 2)).tolist()
    boxes = [objects[i].region.box for i in order] or [(x, y, x + 1, y + 1) for x, y in points]
    windows: list[Box] = []
    for box in boxes:
        if len(windows) < MAX_WINDOWS and not any(intersect_boxes(box, w) == box for w in windows):
            size = np.minimum(np.clip(get_box_size(box), round(side), round(2 * side)), image.size)
            start = np.clip((np.add(box[:2], box[2:]) - size) // 2, 0, image.size - size)
            windows.append((*start.tolist(), *(start + size).tolist()))
    return windows
