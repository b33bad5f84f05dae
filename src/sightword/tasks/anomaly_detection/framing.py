"""The encoder's input for anomaly detection: the part enlarged, and its backdrop compressed.

The backdrop is not cropped, because a plain area may belong to the part and have anomalies too.
Each rule is continuous in the pixel values, up to rounding, so that similar images are framed
alike. A frame depends on its own image only. See `array_ops` for the rules of this module.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from sightword.methods.interface import PatchGeometry
from sightword.tasks.anomaly_detection.array_ops import (
    Array,
    compute_ramp,
    compute_top_mean,
    gather,
    get_namespace,
)

_THUMBNAIL_SIDE = 64  # pixels of the image in which the part is located
_BORDER_WIDTH = 2  # thumbnail pixels along the border, which are a sample of the backdrop
_MIN_EDGE_CONTRAST = 1.5  # gray levels between the neighbors of a thumbnail pixel
_EDGE_NOISE_FACTOR = 2.5  # an edge also exceeds this multiple of the border's typical contrast
_STRONGEST_EDGE_COUNT = 128  # thumbnail pixels: about the outline of a part
_MIN_RELATIVE_CONTRAST = 0.15  # of those pixels' mean contrast: weaker edges are shadows and seams
_OUTLYING_EDGE_FRACTION = 0.01  # of all edge pixels, on each side of the part: dust is ignored
_SEPARATE_EDGE_RAMP = (0.3, 0.2)  # of all edge pixels: fewer, beyond a gap, are another object
_PART_MARGIN = 0.03  # fraction of the image's side, added on each side of the part
_EDGE_COUNT_RAMP = (30, 60)  # thumbnail pixels: fewer edges are a spot on a plain surface
_SALIENCE_RAMP = (2.5, 3.5)  # the strongest edges over the noise level: less is a textured surface
_ENCLOSURE_RAMP = (0.03, 0.08)  # fractions of a side: a backdrop lies on two opposite sides
_EDGE_DENSITY_RAMP = (0.04, 0.08)  # edge pixels per pixel of the part's box: fewer are scattered
_BACKDROP_COMPRESSION = 3  # along each axis
_HIGHLIGHT_FRACTION = 0.05  # the brightest pixels, by whose mean the exposure is measured
_MIN_HIGHLIGHT_LEVEL = 104 / 255  # a darker image is raised to this by a gamma curve
_MIN_GAMMA = 0.5  # a lower one mostly amplifies noise
_EPSILON = 1e-3

_INNER = np.arange(1, _THUMBNAIL_SIDE - 1)
_REVERSED = np.arange(len(_INNER))[::-1]
_IS_NEAR_BORDER = np.minimum(_INNER, _INNER[::-1]) <= _BORDER_WIDTH
_BORDER_INDICES = np.flatnonzero(_IS_NEAR_BORDER[:, None] | _IS_NEAR_BORDER)

type ReadPixels = Callable[[Array, Array], Array]  # (height, width) to pixels of that shape


@dataclass(frozen=True)
class AxisMapping:
    """A piecewise linear map from a uniform grid over the image to a frame, along one axis.

    Attributes:
        length: Patches of the uniform grid.
        start: Patches before the part, in the uniform grid.
        stop: The end of the part, in the uniform grid.
    """

    length: Array
    start: Array
    stop: Array

    def _get_segment_lengths(self) -> tuple[list[Array], list[Array]]:
        """Return the lengths of backdrop, part and backdrop: in the grid, then in the frame."""
        before, part, after = self.start, self.stop - self.start, self.length - self.stop
        ceil = get_namespace(self.length).ceil
        compressed = ceil(before / _BACKDROP_COMPRESSION), part, ceil(after / _BACKDROP_COMPRESSION)
        return [before, part, after], list(compressed)

    @property
    def frame_length(self) -> Array:
        """Patches of the frame."""
        return sum(self._get_segment_lengths()[1])

    def map_to_grid(self, positions: Array) -> Array:
        """Convert frame coordinates to grid coordinates, both in patches."""
        return _map_segments(positions, *self._get_segment_lengths()[::-1])

    def map_to_frame(self, positions: Array) -> Array:
        """Convert grid coordinates to frame coordinates, both in patches."""
        return _map_segments(positions, *self._get_segment_lengths())


def _map_segments(positions: Array, sources: list[Array], targets: list[Array]) -> Array:
    xp, result = get_namespace(positions), 0
    for source, target in zip(sources, targets, strict=True):
        result = result + xp.clip(positions, 0, source) * (target / xp.maximum(source, 1))
        positions = positions - source
    return result


@dataclass(frozen=True)
class Frame:
    """An image as the encoder receives it.

    Attributes:
        pixels: (height, width, channels), with integer values from 0 to 255, if they are needed.
        axes: The mappings of the rows and of the columns.
    """

    pixels: Array
    axes: tuple[AxisMapping, AxisMapping]

    def expand_to_grid(self, values: Array) -> Array:
        """Resample `values`, whose first two axes are the frame's patches, to the uniform grid."""
        for axis, mapping in enumerate(self.axes):
            centers = _make_centers(mapping.length)
            values = gather(values, mapping.map_to_frame(centers), axis)
        return values


def _make_centers(count: Array) -> Array:
    return get_namespace(count).arange(count, dtype=np.float32) + 0.5


def make_uniform_frame(pixels: Array, shape: Array) -> Frame:
    """Return the frame of unchanged `pixels`, with the float32 `shape` (rows, columns)."""
    rows, columns = (AxisMapping(shape[axis], shape[axis] * 0, shape[axis]) for axis in range(2))
    return Frame(pixels, (rows, columns))


def frame_part(
    read_pixels: ReadPixels,
    shape: Array,
    image_shape: Array,
    geometry: PatchGeometry,
    is_valid: np.ndarray | None = None,
) -> Frame:
    """Resample an image, so that most of its patches show the part.

    Args:
        read_pixels: Resizes the whole image.
        shape: float32 (rows, columns): the patches of an image without a backdrop. A frame has
            about as many.
        image_shape: float32 (height, width) of the image.
        geometry: The encoder's patch geometry.
        is_valid: (height, width): False at nodata pixels, whose outline is no part. Or None.

    Returns:
        The frame.
    """
    xp, patch_size = get_namespace(shape), geometry.patch_size
    scales = shape * patch_size / image_shape
    max_zoom = xp.maximum(geometry.max_zoom / xp.sqrt(scales[0] * scales[1]), 1)
    thumbnail = xp.astype(read_pixels(_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), np.float32)
    spans = _locate_part(thumbnail, is_valid)
    height, width = (
        (1 + (_BACKDROP_COMPRESSION - 1) * (stop - start)) / _BACKDROP_COMPRESSION
        for start, stop in spans
    )
    lengths = xp.round(shape * xp.minimum(1 / xp.sqrt(height * width), max_zoom))
    rows, columns = (
        AxisMapping(lengths[axis], *_snap_span(span, lengths[axis]))
        for axis, span in enumerate(spans)
    )
    pixels = read_pixels(rows.length * patch_size, columns.length * patch_size)
    for axis, mapping in enumerate((rows, columns)):
        # A box filter. Within the part, all of its taps are the same pixel.
        starts = _make_centers(mapping.frame_length * patch_size) - 0.5
        taps = (starts + (n + 0.5) / _BACKDROP_COMPRESSION for n in range(_BACKDROP_COMPRESSION))
        positions = (mapping.map_to_grid(tap / patch_size) * patch_size for tap in taps)
        pixels = sum(xp.astype(gather(pixels, p, axis), np.float32) for p in positions)
    levels = pixels / (255 * _BACKDROP_COMPRESSION**2)
    return Frame(xp.round(255 * levels ** _select_gamma(thumbnail)), (rows, columns))


def _snap_span(span: tuple[Array, Array], length: Array) -> tuple[Array, Array]:
    xp = get_namespace(length)
    return xp.round(span[0] * length), xp.round(span[1] * length)


def _select_gamma(thumbnail: Array) -> Array:
    xp, count = get_namespace(thumbnail), round(_HIGHLIGHT_FRACTION * _THUMBNAIL_SIDE**2)
    level = compute_top_mean(xp.max(thumbnail, axis=2), count) / 255
    level = xp.clip(level, _EPSILON, _MIN_HIGHLIGHT_LEVEL)
    return xp.maximum(math.log(_MIN_HIGHLIGHT_LEVEL) / xp.log(level), _MIN_GAMMA)


def _locate_part(thumbnail: Array, is_valid: np.ndarray | None) -> list[tuple[Array, Array]]:
    """Return the part's (start, stop) in y and in x, as fractions. Without a backdrop, (0, 1)."""
    xp = get_namespace(thumbnail)
    vertical = xp.abs(thumbnail[2:, 1:-1] - thumbnail[:-2, 1:-1])
    horizontal = xp.abs(thumbnail[1:-1, 2:] - thumbnail[1:-1, :-2])
    contrast = xp.mean(xp.maximum(vertical, horizontal), axis=2)
    if is_valid is not None:
        coverage = cv2.resize(
            is_valid.astype(np.uint8) * 255, thumbnail.shape[:2], interpolation=cv2.INTER_AREA
        )
        contrast = contrast * (cv2.erode(coverage, np.ones((5, 5)))[1:-1, 1:-1] > 127)
    border = xp.sort(xp.take(xp.reshape(contrast, (-1,)), _BORDER_INDICES, axis=0))
    quartile = len(_BORDER_INDICES) // 4  # the interquartile mean: the part may touch the border
    noise_level = _MIN_EDGE_CONTRAST + _EDGE_NOISE_FACTOR * xp.mean(border[quartile:-quartile])
    strongest = compute_top_mean(contrast, _STRONGEST_EDGE_COUNT)
    threshold = xp.maximum(noise_level, _MIN_RELATIVE_CONTRAST * strongest)
    edges = compute_ramp(contrast, threshold, 2 * threshold)
    count, margins = xp.sum(edges) + _EPSILON, []
    for axis in (1, 0):
        profile = xp.sum(edges, axis=axis)
        margins.append([_measure_margin(p) for p in (profile, xp.take(profile, _REVERSED, axis=0))])
    area = (1 - sum(margins[0])) * (1 - sum(margins[1]))
    density = count / (xp.maximum(area, _EPSILON) * len(_INNER) ** 2)
    enclosure = xp.maximum(*(xp.minimum(*pair) for pair in margins))
    weight = (
        compute_ramp(count, *_EDGE_COUNT_RAMP)
        * compute_ramp(strongest / noise_level, *_SALIENCE_RAMP)
        * compute_ramp(enclosure, *_ENCLOSURE_RAMP)
        * compute_ramp(density, *_EDGE_DENSITY_RAMP)
    )
    return [(weight * before, 1 - weight * after) for before, after in margins]


def _measure_margin(edge_counts: Array) -> Array:
    """Return the fraction of a side that precedes the part, from the edges at each position."""
    xp = get_namespace(edge_counts)
    cumulative = xp.cumsum(edge_counts, axis=0) / (xp.sum(edge_counts) + _EPSILON)
    length = xp.sum(compute_ramp(cumulative, 2 * _OUTLYING_EDGE_FRACTION, 0))
    is_gap = compute_ramp(edge_counts[:-2] + edge_counts[1:-1] + edge_counts[2:], 1, 0)
    gap_ends = (
        is_gap * compute_ramp(cumulative[2:], *_SEPARATE_EDGE_RAMP) * _INNER[2:].astype(np.float32)
    )
    length = xp.maximum(length, xp.max(gap_ends))
    return xp.maximum((length + 1) / _THUMBNAIL_SIDE - _PART_MARGIN, 0)
