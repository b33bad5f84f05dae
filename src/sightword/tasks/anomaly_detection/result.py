"""The result of anomaly detection: the image score, anomalous regions, and the heat map overlay."""

from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np

from sightword.drawing import MAX_SIDE_PIXELS, draw_boxes
from sightword.images.geometry import Box, Size
from sightword.tasks.anomaly_detection.array_ops import compute_top_mean

_CORE_FRACTION = 0.25  # of a region's peak excess over the threshold: lower patches are its halo

# The color map. It is the same for every image, so that a normal one stays transparent.
_COLOR_MAP_STOPS = (0.75, 1.0, 1.5)  # score / threshold
_COLOR_MAP_RGBA = ((255, 255, 230), (230, 170, 20), (60, 0, 20), (0, 0.35, 0.5))  # by channel
_BOX_COLOR = (230, 20, 20)
_MAX_CAPTIONS = 8


@dataclass(frozen=True)
class FlawedRegion:
    """One anomalous region.

    Attributes:
        box: (x0, y0, x1, y1) in image pixels.
        score: Its highest patch score.
        label: The most similar annotated anomaly class, or None.
    """

    box: Box
    score: float
    label: str | None


@dataclass(frozen=True, eq=False)
class Inspection:
    """The result of `Model.inspect`.

    Attributes:
        score: The image's anomaly score. The median normal image scores 1.
        threshold: The score above which an image is anomalous.
        flawed: Whether `score` exceeds `threshold`.
        regions: The anomalous regions, by descending score. Empty unless `flawed`.
        size: (width, height) of the image.
        patch_scores: (rows, columns): the heat map before upsampling. It is 0 in nodata and
            outside `roi`.
    """

    score: float
    threshold: float
    flawed: bool
    regions: list[FlawedRegion]
    size: Size = field(repr=False)
    patch_scores: np.ndarray = field(repr=False)

    @cached_property
    def heatmap(self) -> np.ndarray:
        """(height, width) float32 anomaly scores, in the units of `score`."""
        return cv2.resize(self.patch_scores, self.size, interpolation=cv2.INTER_LINEAR)


def extract_anomalous_regions(
    scores: np.ndarray,
    similarities: dict[str, np.ndarray],
    threshold: float,
    top_k: int,
    size: Size,
) -> list[FlawedRegion]:
    """Return the connected components of patch `scores` above `threshold`, highest first.

    Normal images have isolated such patches too. So, apart from the highest, a component counts
    only if it would flag the image alone. `similarities` has a map for each anomaly class.
    """
    _, components, stats, _ = cv2.connectedComponentsWithStats((scores > threshold).view(np.uint8))
    patch_size, regions = np.divide(size, scores.shape[::-1]), []
    for index, (x, y, width, height, _) in enumerate(stats.tolist()[1:], 1):
        window = np.s_[y : y + height, x : x + width]
        excess = np.where(components[window] == index, scores[window] - threshold, 0)
        context = scores[max(y - 1, 0) : y + height + 1, max(x - 1, 0) : x + width + 1]
        if compute_top_mean(context, top_k) <= threshold and context.max() < scores.max():
            continue
        core = np.argwhere(excess >= _CORE_FRACTION * excess.max())[:, ::-1] + (x, y)
        x0, y0 = np.floor(core.min(axis=0) * patch_size).astype(int).tolist()
        x1, y1 = np.minimum(np.ceil((core.max(axis=0) + 1) * patch_size), size).astype(int).tolist()
        votes = {name: (excess * values[window]).sum() for name, values in similarities.items()}
        label = max(votes, key=votes.__getitem__) if any(votes.values()) else None
        regions.append(FlawedRegion((x0, y0, x1, y1), threshold + float(excess.max()), label))
    return sorted(regions, key=lambda region: -region.score)


def draw_inspection(
    pixels: np.ndarray, result: Inspection, max_side: int = MAX_SIDE_PIXELS
) -> np.ndarray:
    """Overlay the heat map and the regions. Yellow is near the threshold; red is well above it.

    Args:
        pixels: (height, width, 3) RGB uint8: the image, or a downscaled copy.
        result: The inspection of that image.
        max_side: Limit on the output's longer side, in pixels.

    Returns:
        The RGB uint8 drawing.
    """
    heat = cv2.resize(result.patch_scores / result.threshold, pixels.shape[1::-1])
    *color, alpha = (
        np.interp(heat, _COLOR_MAP_STOPS, ramp).astype(np.float32) for ramp in _COLOR_MAP_RGBA
    )
    blended = (pixels + alpha[..., None] * (np.dstack(color) - pixels)).astype(np.uint8)
    captions = [
        f"{region.label or 'flaw'} {region.score:.2f}" if index < _MAX_CAPTIONS else ""
        for index, region in enumerate(result.regions)
    ]
    boxes = [region.box for region in result.regions]
    colors = [_BOX_COLOR] * len(boxes)
    return draw_boxes(blended, boxes, captions, colors, size=result.size, longest=max_side)
