"""Detection with the exemplar head: the peaks of all classes, their confidences and their masks."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.ndimage import binary_fill_holes
from scipy.spatial import KDTree
from scipy.special import expit, logit

from sightword.features.scale import make_detector_window
from sightword.images import Picture
from sightword.images.geometry import Region
from sightword.tasks.detection import EXEMPLAR_THRESHOLD, Detection
from sightword.training.exemplars import PIXELS_PER_POSITION
from sightword.training.exemplars.head import (
    DESCRIPTOR_PARTS,
    RIVAL_SIZE_RATIO,
    DescriptorField,
    ExemplarHead,
    find_peaks,
    suppress_pairs,
)
from sightword.training.exemplars.maps import (
    ExemplarEncoder,
    compute_color_channels,
    pool_pixels,
    read_valid_positions,
)

_RIVAL_DISTANCE = 0.5  # in object sizes: nearer peaks of two classes are one object
# In radii of the object's expected ellipse: its core, and the limit of its surround and its mask.
_CORE_RADIUS, _MAX_RADIUS = 0.5, 2.0
_CORE_QUANTILE, _SURROUND_QUANTILE = 0.6, 0.3  # their foreground levels; neighbors raise the second
_SHAPE_PRIOR_WEIGHT = 0.8  # of the expected ellipse, per radius; the pixels weigh at most 1
_MASK_BLUR = 0.05  # in object sizes


@dataclass(frozen=True)
class _Candidates:
    """The peaks of all classes by descending confidence. Lengths are in pixels of the color map."""

    class_ids: np.ndarray
    centers: np.ndarray  # (N, 2)
    sizes: np.ndarray  # (N, 2)
    logits: np.ndarray


def detect_with_exemplars(
    head: ExemplarHead,
    encoder: ExemplarEncoder,
    image: Picture,
    threshold: float,
    scale: float,
    default_threshold: float = EXEMPLAR_THRESHOLD,
) -> list[Detection]:
    """Detect the objects of the head's classes.

    Args:
        head: The fitted head.
        encoder: Of the kind with which `head` was trained.
        image: The image.
        threshold: Minimum confidence. It does not affect the masks.
        scale: The scale at which `image` is encoded.
        default_threshold: The confidence to assign at the head's own threshold, so that one
            threshold serves all heads of a model.

    Returns:
        Detections by descending confidence.
    """
    box, projection = (0, 0, *image.size), head.projection
    window = make_detector_window(encoder.geometry, box, scale)
    components = encoder.compute_features(image, window, projection.project_features)
    cell_shape = components[0].shape[:2]
    colors = compute_color_channels(image, box, cell_shape)
    is_valid = read_valid_positions(image, box, cell_shape)
    channels = projection.stack_channels(components, pool_pixels(colors), is_valid)
    pixel_size = np.divide(image.size, colors.shape[1::-1])  # (x, y) in image pixels
    grid_zoom = head.scale / scale / (pixel_size * PIXELS_PER_POSITION)
    candidates = _find_candidates(head, channels, is_valid, grid_zoom)

    confidences = expit(candidates.logits + logit(default_threshold))
    detections, tree = [], KDTree(candidates.centers)
    for class_id, template in enumerate(head.templates):
        indices = np.flatnonzero((candidates.class_ids == class_id) & (confidences >= threshold))
        if not len(indices):
            continue
        # The weights were fitted on the grid. They are linear, so they apply to finer colors too.
        coarse, fine = np.split(template.mask_weights, [-colors.shape[2]])
        foreground = cv2.resize(channels[..., : len(coarse)] @ coarse, colors.shape[1::-1])
        foreground += colors @ (fine * projection.color_gains)
        sigma = _MASK_BLUR * float(candidates.sizes[indices].min())
        foreground = cv2.GaussianBlur(foreground, (0, 0), sigma)
        for index in indices:
            level_set, origin = _compute_level_set(foreground, candidates, tree, int(index))
            region = _rasterize(level_set, origin, pixel_size, candidates.centers[index], image)
            confidence = float(confidences[index])
            detection = Detection(region.box, template.name, None, confidence, region.mask(), scale)
            detections.append(detection)
    return sorted(detections, key=lambda detection: -detection.confidence)


def _find_candidates(
    head: ExemplarHead, channels: np.ndarray, is_valid: np.ndarray, grid_zoom: np.ndarray
) -> _Candidates:
    """Find each class's peaks. `grid_zoom` is the grid positions per training pixel."""
    rows, identity = [], np.eye(DESCRIPTOR_PARTS, dtype=np.float32)
    for class_id, template in enumerate(head.templates):
        # Descriptors are linear, so the weights can be applied first, to blur fewer channels.
        projected, sizes = channels @ template.weights.T, template.sizes * grid_zoom
        scores = np.array([DescriptorField(projected, s).compute_scores(identity) for s in sizes])
        peaks = find_peaks(scores, sizes, is_valid, template.min_dip)
        logits = template.slope * (peaks.scores - template.threshold)
        geometry = np.hstack([peaks.positions + 0.5, sizes[peaks.size_indices]])
        class_ids = np.full(len(logits), class_id)
        rows.append(np.column_stack([class_ids, geometry * PIXELS_PER_POSITION, logits]))
    table = np.concatenate(rows)
    table = table[np.argsort(-table[:, 5], kind="stable")]
    if len(head.templates) > 1 and len(table):
        sides = table[:, 3:5].prod(axis=1) ** 0.5
        neighbors = KDTree(table[:, 1:3]).query_ball_point(table[:, 1:3], _RIVAL_DISTANCE * sides)
        pairs = np.array([sorted((i, j)) for i, group in enumerate(neighbors) for j in group])
        is_rival = table[pairs[:, 0], 0] != table[pairs[:, 1], 0]
        is_rival &= sides[pairs].max(axis=1) < RIVAL_SIZE_RATIO * sides[pairs].min(axis=1)
        table = table[suppress_pairs(pairs[is_rival], len(table))]
    return _Candidates(table[:, 0].astype(int), table[:, 1:3], table[:, 3:5], table[:, 5])


def _compute_level_set(
    foreground: np.ndarray, candidates: _Candidates, tree: KDTree, index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a function that is positive in one object, and the (x, y) of its first pixel."""
    center, size = candidates.centers[index], candidates.sizes[index]
    start = np.floor(center - _MAX_RADIUS * size / 2).clip(0).astype(int)
    stop = np.ceil(center + _MAX_RADIUS * size / 2).astype(int)
    values = foreground[start[1] : stop[1], start[0] : stop[0]]
    ys, xs = np.ogrid[: len(values), : values.shape[1]]

    def compute_radii(other: int) -> np.ndarray:
        (x, y), (width, height) = candidates.centers[other] - start - 0.5, candidates.sizes[other]
        return 2 * np.hypot((xs - x) / width, (ys - y) / height)

    radii = compute_radii(index)
    core = np.quantile(values[radii <= max(_CORE_RADIUS, radii.min())], _CORE_QUANTILE)
    surround = np.quantile(values[radii >= min(1, radii.max())], _SURROUND_QUANTILE)
    level_set = _SHAPE_PRIOR_WEIGHT * (1 - radii)
    if core > surround:
        level_set += ((2 * values - core - surround) / (core - surround)).clip(-1, 1)
    level_set = np.minimum(level_set, _MAX_RADIUS - radii)
    # A pixel belongs to the nearest object of the class, among the probable and the stronger ones.
    for other in tree.query_ball_point(center, _MAX_RADIUS * size.max()):
        is_rival = candidates.class_ids[other] == candidates.class_ids[index] and other != index
        if is_rival and (other < index or candidates.logits[other] >= 0):
            level_set = np.minimum(level_set, compute_radii(other) - radii)
    return level_set.astype(np.float32), start


def _rasterize(
    level_set: np.ndarray,
    origin: np.ndarray,
    pixel_size: np.ndarray,
    center: np.ndarray,
    image: Picture,
) -> Region:
    """Return the largest positive component in image pixels, or else the pixel at `center`."""
    corners = np.array([origin, origin + level_set.shape[::-1]]) * pixel_size
    start = np.minimum(np.rint(corners[0]).astype(int), np.subtract(image.size, 1))
    size = np.maximum(np.minimum(np.rint(corners[1]).astype(int), image.size) - start, 1)
    is_inside = cv2.resize(level_set, size.tolist()) > 0
    count, labels, stats, _ = cv2.connectedComponentsWithStats(
        is_inside.view(np.uint8), connectivity=4
    )
    if count < 2:
        x, y = (center * pixel_size).astype(int).tolist()
        return Region((x, y, x + 1, y + 1))
    mask = binary_fill_holes(labels == 1 + stats[1:, cv2.CC_STAT_AREA].argmax())
    return Region.from_mask(mask, tuple(start.tolist()))
