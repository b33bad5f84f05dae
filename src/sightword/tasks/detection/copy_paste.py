"""Copy-paste augmentation: synthetic scenes from training images that are single-object crops.

A crop gives no example of a misaligned window, and a backbone encodes an object differently alone
than in a scene. Pasting crops into scenes provides both. Sizes are square roots of areas.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from sightword.datasets import BACKGROUND
from sightword.images import resize
from sightword.images.geometry import (
    Box,
    compute_box_area,
    expand_box,
    get_box_size,
    intersect_boxes,
)
from sightword.images.intensity import CHANNEL_GROUP_SIZE, split_channel_groups
from sightword.methods.interface import Encoder, PatchGeometry
from sightword.training.annotations import AnnotatedImage
from sightword.training.table import rank_within_class

_MAX_PASTES_PER_CROP = 3
_OBJECTS_PER_SCENE = 4
_SCENE_SIDE_WINDOWS = 5.5  # a scene's side, in minimum window sizes
_MAX_OCCLUDED_FRACTION = 0.08  # of an object's box, by any object that is pasted later
_CONTEXT_PROBABILITY = 0.75  # that an object's own background is extended around it
_CONTEXT_MARGIN_FRACTION = 0.5  # of the object's size: how far, on each side


@dataclass(frozen=True, eq=False)
class TrainingCrop:
    """The pixels of a crop, which are held only until the scenes are composed."""

    label: str
    view: str | None
    pixels: np.ndarray
    original_size: float  # in pixels, before downscaling
    annotation_id: int

    @classmethod
    def from_image(cls, annotated: AnnotatedImage, geometry: PatchGeometry) -> TrainingCrop:
        """Read a training image that is one crop, downscaled to the largest pasted size."""
        image = annotated.image
        size = math.sqrt(image.size[0] * image.size[1])
        scale = min(_get_paste_size_range(geometry)[1] / size, 1)
        width, height = (max(round(side * scale), 1) for side in image.size)
        pixels = np.array(image.read_preview_channels((0, 0, *image.size), (width, height)))
        annotation = annotated.annotations[0]
        return cls(annotation.label, annotation.view, pixels, size, annotated.annotation_ids[0])


class SyntheticScene(NamedTuple):
    """A square image, its pasted objects, and a random rank by which scenes are subsampled."""

    pixels: np.ndarray
    objects: list[tuple[TrainingCrop, Box]]
    rank: np.ndarray  # (1,) int64


class SceneComposer:
    """A deterministic sequence of scenes from at least one crop. Every class view appears early."""

    def __init__(self, encoder: Encoder, crops: Sequence[TrainingCrop]) -> None:
        crops = sorted(crops, key=lambda crop: crop.annotation_id)
        views, view_ids = np.unique([f"{c.label}/{c.view}" for c in crops], return_inverse=True)
        ranks = rank_within_class(view_ids, np.arange(len(crops)))
        crops = [crops[index] for index in np.argsort(ranks, kind="stable")]
        self._encoder, self._seed, self._view_count = encoder, crops[0].annotation_id, len(views)
        self._objects = [crop for crop in crops if crop.label != BACKGROUND]
        self._backgrounds = [crop for crop in crops if crop.label == BACKGROUND]
        corner_sources = [] if self._backgrounds else self._objects[:200]
        self._corners = [patch for crop in corner_sources for patch in _iter_corner_patches(crop)]

    def count_scenes(self, max_count: int) -> int:
        """Return how many scenes to compose. It exceeds `max_count` only to show every view."""
        max_count = max(max_count, math.ceil(self._view_count / _OBJECTS_PER_SCENE))
        count = math.ceil(len(self._objects) * _MAX_PASTES_PER_CROP / _OBJECTS_PER_SCENE)
        return min(max(count, len(self._backgrounds) // 8), max_count)

    def compose(self, index: int) -> SyntheticScene:
        """Compose the scene at `index` in the sequence."""
        objects = (self._objects * _MAX_PASTES_PER_CROP)[index * _OBJECTS_PER_SCENE :]
        backgrounds = self._corners if index % 4 and self._corners else self._backgrounds
        rng = np.random.default_rng([index, self._seed])
        return compose_scene(self._encoder, objects[:_OBJECTS_PER_SCENE], backgrounds, rng)


def compose_scene(
    encoder: Encoder,
    objects: Sequence[TrainingCrop],
    backgrounds: Sequence[TrainingCrop],
    rng: np.random.Generator,
) -> SyntheticScene:
    """Paste up to four `objects` over tiled `backgrounds`, or over clutter if there are none."""
    geometry = encoder.geometry
    side = min(round(_SCENE_SIDE_WINDOWS * geometry.window_size_range[0]), geometry.tile_size)
    side *= geometry.patch_size
    log_size_range = np.log(_get_paste_size_range(geometry))
    group_count = encoder.input_channel_count // CHANNEL_GROUP_SIZE
    canvas = np.dstack([_draw_clutter(side, rng) for _ in range(group_count)])
    for box, pixels in _iter_background_tiles(backgrounds, side, log_size_range, rng):
        _paste_blended(canvas, pixels, box)
    placements = _arrange_objects(objects, side, log_size_range, rng)
    for crop, box in placements:
        if rng.random() < _CONTEXT_PROBABILITY:
            context_box = expand_box(box, _CONTEXT_MARGIN_FRACTION)
            _paste_blended(canvas, _extend_border(crop.pixels), context_box)
    for crop, box in placements:
        _paste_blended(canvas, crop.pixels, box)
    return SyntheticScene(canvas, placements, rng.integers(2**63, size=1))


def _arrange_objects(
    objects: Sequence[TrainingCrop], side: int, log_size_range: np.ndarray, rng: np.random.Generator
) -> list[tuple[TrainingCrop, Box]]:
    """Choose a box in a separate quarter for each object. One that does not fit is dropped."""
    placements: list[tuple[TrainingCrop, Box]] = []
    for quarter, crop in zip(rng.permutation(4), objects, strict=False):
        width, height = _compute_paste_size(crop, math.exp(rng.uniform(*log_size_range)), side)
        # An elongated object gets a strip of the canvas instead of a quadrant.
        columns, rows = (1, 4) if width > 2 * height else (4, 1) if height > 2 * width else (2, 2)
        for _ in range(20):
            x = (quarter % columns + 0.5) * side / columns - width / 2
            y = (quarter // columns + 0.5) * side / rows - height / 2
            x += rng.uniform(-0.5, 0.5) * max(side / columns - width, side / 8)
            y += rng.uniform(-0.5, 0.5) * max(side / rows - height, side / 8)
            left, top = round(np.clip(x, 0, side - width)), round(np.clip(y, 0, side - height))
            box = (left, top, left + width, top + height)
            occluded_fractions = (
                compute_box_area(intersect_boxes(box, other)) / compute_box_area(other)
                for _, other in placements
            )
            if max(occluded_fractions, default=0) < _MAX_OCCLUDED_FRACTION:
                placements.append((crop, box))
                break
            quarter = rng.integers(4)
    return placements


def _get_paste_size_range(geometry: PatchGeometry) -> tuple[float, float]:
    """Return the smallest and largest size of pasted objects, in pixels."""
    min_patches, max_patches = geometry.window_size_range
    min_size = min_patches * geometry.patch_size * (1 if max_patches < math.inf else 1.05)
    return min_size, min(max_patches, 2.2 * min_patches) * geometry.patch_size


def _compute_paste_size(crop: TrainingCrop, size: float, max_side: int) -> tuple[int, int]:
    height, width = crop.pixels.shape[:2]
    scale = min(size / math.sqrt(width * height), max_side / max(width, height))
    return max(round(width * scale), 1), max(round(height * scale), 1)


def _extend_border(pixels: np.ndarray) -> np.ndarray:
    """Pad a crop to twice its size, by repeatedly reflecting its outermost strips."""
    indices = []
    for length in pixels.shape[:2]:
        strip, margin = max(length // 10, 1), round(length * _CONTEXT_MARGIN_FRACTION)
        zigzag = np.abs((np.arange(margin) + strip) % (2 * strip) - strip).clip(max=length - 1)
        indices.append(np.concatenate([zigzag[::-1], np.arange(length), length - 1 - zigzag]))
    return pixels[np.ix_(*indices)]


def _iter_corner_patches(crop: TrainingCrop) -> Iterator[TrainingCrop]:
    """Yield, as background crops, the corners whose color differs from the crop's center."""
    height, width, channel_count = crop.pixels.shape
    side = min(height, width) // 5
    if side < 4:
        return
    center = crop.pixels[height // 4 : -height // 4, width // 4 : -width // 4]
    center = center.reshape(-1, channel_count)
    center = center[:: 1 + len(center) // 200].astype(np.float32)
    for rows, columns in product((slice(side), slice(-side, None)), repeat=2):
        corner = crop.pixels[rows, columns]
        if np.mean(np.linalg.norm(center - corner.mean(axis=(0, 1)), axis=1) < 25) < 0.1:
            yield replace(crop, label=BACKGROUND, pixels=_pad_reflect(corner, side))


def _iter_background_tiles(
    crops: Sequence[TrainingCrop], side: int, log_size_range: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[Box, np.ndarray]]:
    """Tile the canvas with crops at the objects' sizes, so that a seam does not imply an object."""
    top = -int(rng.integers(side // 8))
    while crops and top < side:
        left, heights = -int(rng.integers(side // 4)), []
        size = math.exp(rng.uniform(log_size_range[0], log_size_range[1] + 0.3))
        while left < side:
            crop = crops[int(rng.integers(len(crops)))]
            width, height = _compute_paste_size(crop, size, side)
            yield (left, top, left + width, top + height), crop.pixels
            left += max(round(0.9 * width), side // 32)
            heights.append(height)
        top += max(round(0.85 * min(heights)), side // 32)


def _paste_blended(canvas: np.ndarray, pixels: np.ndarray, box: Box) -> None:
    """Resize `pixels` into `box` of `canvas`, feathered over a reflected border."""
    size = get_box_size(box)
    border = max(min(size) // 10, 1)
    padded = _pad_reflect(resize(pixels, size), border)
    ramps = (np.minimum(np.arange(n), np.arange(n)[::-1]) / border for n in padded.shape[:2])
    alpha = np.outer(*(ramp.clip(0, 1) for ramp in ramps)).astype(np.float32)
    left, top = box[0] - border, box[1] - border
    padded_box = (left, top, box[2] + border, box[3] + border)
    x0, y0, x1, y1 = intersect_boxes(padded_box, (0, 0, canvas.shape[1], len(canvas)))
    if x1 > x0 and y1 > y0:
        visible = np.s_[y0 - top : y1 - top, x0 - left : x1 - left]
        source, alpha, target = padded[visible], alpha[visible], canvas[y0:y1, x0:x1]
        pairs = zip(split_channel_groups(source), split_channel_groups(target), strict=True)
        target[:] = np.dstack([cv2.blendLinear(*pair, alpha, 1 - alpha) for pair in pairs])


def _pad_reflect(pixels: np.ndarray, border: int) -> np.ndarray:
    borders, groups = (border,) * 4, split_channel_groups(pixels)
    return np.dstack([cv2.copyMakeBorder(group, *borders, cv2.BORDER_REFLECT) for group in groups])


def _draw_clutter(side: int, rng: np.random.Generator) -> np.ndarray:
    """Draw a dead-leaves image, which has natural image statistics but no objects."""
    luma_std, chroma_std = rng.uniform(5, 60), rng.uniform(0, 30)
    base_color = rng.uniform(50, 200) + rng.normal(0, chroma_std, 3)
    canvas = np.full((side, side, 3), base_color.clip(0, 255), np.uint8)
    for radius in np.sort(side / 2 * rng.random(int(rng.choice([10, 80, 300]))) ** 4)[::-1]:
        color = (base_color + rng.normal(0, luma_std) + rng.normal(0, chroma_std, 3)).clip(0, 255)
        points = rng.uniform(0, side, 2) + rng.normal(0, radius + 2, (rng.integers(3, 9), 2))
        cv2.fillConvexPoly(canvas, cv2.convexHull(points.astype(np.int32)), color.tolist())
    noise = rng.normal(0, rng.uniform(0, 12), (side, side, 1))
    blurred = cv2.GaussianBlur(canvas, (0, 0), rng.uniform(0.5, 3))
    return (blurred + noise).clip(0, 255).astype(np.uint8)
