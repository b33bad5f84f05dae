"""SAM's candidate masks: ranking them for a prompt, and upsampling their logits to regions."""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from sightword.images.geometry import Box, Region, compute_region_iou, get_box_size, intersect_boxes
from sightword.sam import GRID_SIZE, INPUT_SIZE, LOGITS_PER_TOKEN
from sightword.sam.prompts import Prompt

_LOGIT_MAP_SIZE = GRID_SIZE * LOGITS_PER_TOKEN  # logits per side of a window
_MIN_ISLAND_FRACTION = 0.02  # of the mask area: smaller components are removed
_MIN_HOLE_FRACTION = 0.005  # of the mask area: smaller holes are filled
_STABILITY_OFFSET = 1.0  # in logits, as in SAM's automatic mask generator
_UINT8_SCALE, _UINT8_ZERO_POINT = 16, 128  # uint8 value = logit * scale + zero point

# Ranking weights. SAM's predicted IoU alone favors sharp parts, such as a shirt, over entire
# objects. These were tuned jointly on the training splits of people, everyday objects, surfaces
# such as sky and grass, and cells.
_POINT_IOU_WEIGHT, _POINT_AREA_WEIGHT, _POINT_BORDER_WEIGHT = 0.15, 0.3, 4
_BOX_STABILITY_WEIGHT, _BOX_AREA_WEIGHT = 0.5, 0.2
_IOU_EPSILON = 0.01  # keeps the logarithm of the predicted IoU finite


@dataclass(frozen=True, eq=False)
class MaskCandidate:
    """One of the four low-resolution masks that SAM predicts for a prompt.

    Attributes:
        logits: (rows, columns), over `window` or over a crop of it that starts at `origin`.
        predicted_iou: SAM's estimate of the mask's IoU with the object.
        window: The encoded box of the image, in pixels.
        origin: (x, y) of `logits[0, 0]` in the logit map of `window`.
    """

    logits: np.ndarray
    predicted_iou: float
    window: Box
    origin: tuple[int, int] = (0, 0)

    @cached_property
    def foreground(self) -> np.ndarray:
        """Where the logits are positive, without small islands."""
        mask = self.logits > 0
        return mask & ~_find_small_components(mask, _MIN_ISLAND_FRACTION * np.count_nonzero(mask))

    @cached_property
    def area(self) -> float:
        """The foreground area, in image pixels."""
        return float(np.count_nonzero(self.foreground) * self._stride.prod())

    @property
    def stability(self) -> float:
        """SAM's stability score: the IoU of the masks at a raised and a lowered threshold."""
        union = int(np.count_nonzero(self.logits > -_STABILITY_OFFSET))
        return int(np.count_nonzero(self.logits > _STABILITY_OFFSET)) / max(union, 1)

    @property
    def border_fraction(self) -> float:
        """The fraction of the logit map's border that is foreground."""
        return float(self.foreground[[0, -1]].mean() + self.foreground[:, [0, -1]].mean()) / 2

    @cached_property
    def box(self) -> Box:
        """The bounding box in image pixels, at the logits' resolution. Requires `area > 0`."""
        return self._compute_box(margin=0)

    def compute_signed_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the boundary distance of `points` (N, 2): 1 at the core, down to -1 outside."""
        mask = np.pad(self.foreground, 1)
        inward, outward = (
            cv2.distanceTransform(side.view(np.uint8), cv2.DIST_L2, 3) for side in (mask, ~mask)
        )
        coordinates = np.floor((points + 0.5 - self.window[:2]) / self._stride) - self.origin + 1
        x, y = coordinates.clip(0, np.subtract(mask.shape[::-1], 1)).astype(int).T
        return ((inward[y, x] - outward[y, x]) / inward.max()).clip(-1, 1)

    def to_region(self) -> Region | None:
        """Upsample the mask to image resolution; None if it gets empty. Requires `area > 0`."""
        box = self._compute_box(margin=0.5)
        size = get_box_size(box)
        # warpAffine is slow, so a large mask is warped to a smaller size, then resized as uint8.
        warped_size = min(size[0], INPUT_SIZE), min(size[1], INPUT_SIZE)
        scale = np.divide(size, warped_size) / self._stride
        corner = np.subtract(box[:2], self.window[:2]) / self._stride - self.origin
        warped = cv2.warpAffine(
            self._remove_islands_and_holes() * _UINT8_SCALE + _UINT8_ZERO_POINT,
            np.column_stack([np.diag(scale), corner + scale / 2 - 0.5]),
            warped_size,
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        mask = cv2.resize(warped.clip(0, 255).astype(np.uint8), size) >= _UINT8_ZERO_POINT
        return Region.from_mask(mask, box[:2]) if mask.any() else None

    def _remove_islands_and_holes(self) -> np.ndarray:
        """Return the logits, with their sign flipped in small islands and holes."""
        mask = self.foreground
        holes = _find_small_components(~mask, _MIN_HOLE_FRACTION * np.count_nonzero(mask))
        return np.where(mask | holes, np.abs(self.logits), -np.abs(self.logits))

    def _compute_box(self, margin: float) -> Box:
        x, y, width, height = cv2.boundingRect(self.foreground.view(np.uint8))
        corners = np.array([(x - margin, y - margin), (x + width + margin, y + height + margin)])
        (x0, y0), (x1, y1) = (corners + self.origin) * self._stride + self.window[:2]
        box = math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)
        return intersect_boxes(box, self.window)

    @cached_property
    def _stride(self) -> np.ndarray:
        """Image pixels per logit, in x and y."""
        return np.divide(get_box_size(self.window), _LOGIT_MAP_SIZE)


def _find_small_components(mask: np.ndarray, min_area: float) -> np.ndarray:
    """Return the connected components of `mask` under `min_area`, never including the largest."""
    count, components = cv2.connectedComponents(mask.view(np.uint8))
    if count <= 2:  # the background is counted
        return np.zeros_like(mask)
    component_ids = np.asarray(components, np.intp)
    areas = np.bincount(component_ids.ravel())
    is_small = areas < min(min_area, int(areas[1:].max()))
    return mask & is_small.take(component_ids)


def rank_masks(masks: list[MaskCandidate], prompt: Prompt) -> list[MaskCandidate]:
    """Return the non-empty `masks`, best match for `prompt` first."""

    def compute_score(mask: MaskCandidate) -> float:
        score = _score_for_box(mask, prompt.box) if prompt.box else _score_for_point(mask)
        return score - _compute_point_penalty(mask, prompt)

    return sorted((mask for mask in masks if mask.area), key=compute_score, reverse=True)


def _compute_point_penalty(mask: MaskCandidate, prompt: Prompt) -> float:
    """Sum how far points lie on the wrong side, so that a boundary correction costs little."""
    if len(prompt.points) < 2 and not len(prompt.exclude):  # SAM respects a single point
        return 0
    distances = mask.compute_signed_distances(np.concatenate([prompt.points, prompt.exclude]))
    positive, negative = np.split(distances, [len(prompt.points)])
    return float(negative.clip(min=0).sum() - positive.clip(max=0).sum())


def _score_for_point(mask: MaskCandidate) -> float:
    """Favor large, stable masks, except low-confidence masks of the entire background."""
    return (
        mask.stability
        + _POINT_AREA_WEIGHT * math.log(mask.area)
        + _POINT_IOU_WEIGHT * math.log(mask.predicted_iou + _IOU_EPSILON)
        - _POINT_BORDER_WEIGHT * mask.border_fraction * (1 - mask.predicted_iou)
    )


def _score_for_box(mask: MaskCandidate, box: Box) -> float:
    """Favor large, stable masks whose bounding box matches `box`."""
    iou = compute_region_iou(Region(mask.box), Region(box))
    return iou + _BOX_STABILITY_WEIGHT * mask.stability + _BOX_AREA_WEIGHT * math.log(mask.area)


def make_filled_region(box: Box) -> Region:
    """Return a mask that fills `box`: the fallback if no object is segmented."""
    return Region(box, bitmap=np.ones(get_box_size(box)[::-1], bool))
