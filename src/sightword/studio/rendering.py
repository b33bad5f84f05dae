"""Encoding of previews, tiles, segmentation overlays and anomaly maps for the page."""

from collections.abc import Sequence

import cv2
import numpy as np

from sightword import Inspection
from sightword.drawing import fit_size, read_downscaled
from sightword.images import Picture
from sightword.images.channels import measure_intensities
from sightword.images.geometry import get_box_size, intersect_boxes
from sightword.images.tone_mapping import IntensityMapping
from sightword.runtime.errors import RegionError

THUMBNAIL_SIDE_PIXELS = 240
PREVIEW_SIDE_PIXELS = 2048
TILE_SIDE_PIXELS = 512
_ANOMALY_MAP_SIDE_PIXELS = 512
_JPEG_QUALITY = 92  # of 100
_OVERLAY_ALPHAS = (95, 235)  # of 255: inside a segment, and on its boundary
# BGRA colors, by the ratio of the anomaly score to the threshold.
_ANOMALY_COLORMAP = {0.85: (0, 220, 255, 0), 1.0: (0, 200, 255, 110), 1.4: (30, 30, 230, 150)}


def apply_own_tone_curve(image: Picture) -> Picture:
    """Return a gray or RGB `image` of high bit depth as a model of that image alone would read it.

    A dim image is then visible before the first label, and does not change with the labels.
    """
    intensities = measure_intensities(image, None)
    mapping = IntensityMapping(keeps_8_bit=False).add_images([intensities])
    (curve,) = mapping.select_curves(intensities)
    return image.with_normalization(curve)


def encode_preview(image: Picture, max_side: int) -> bytes:
    """Return `image` as a JPEG of at most `max_side` pixels per side."""
    return _encode_jpeg(read_downscaled(image, max_side))


def encode_tile(image: Picture, downsample: int, column: int, row: int) -> bytes:
    """Return one JPEG tile of `image` after downsampling it by the factor `downsample`."""
    stride = TILE_SIDE_PIXELS * downsample
    tile_box = (column * stride, row * stride, (column + 1) * stride, (row + 1) * stride)
    window = intersect_boxes(tile_box, (0, 0, *image.size))
    width, height = get_box_size(window)
    if min(width, height) <= 0:
        raise RegionError(f"{image.name}: the tile {tile_box} lies outside the image")
    return _encode_jpeg(image.read(window, (-(-width // downsample), -(-height // downsample))))


def encode_overlay(labels: np.ndarray, colors: Sequence[str | None]) -> bytes:
    """Return the label map as a translucent PNG with near-opaque boundaries, visible in any hue.

    `colors` holds "#rrggbb" for each class. A class with None is transparent, as is label -1.
    """
    size = fit_size((labels.shape[1], labels.shape[0]), PREVIEW_SIDE_PIXELS)
    resized = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
    is_boundary = cv2.morphologyEx(resized, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
    bgra_rows = [
        [*bytes.fromhex(color[1:])[::-1], alpha] if color else [0] * 4
        for color in [*colors, None]
        for alpha in _OVERLAY_ALPHAS
    ]
    palette = np.array(bgra_rows, np.uint8).view(np.uint32)[:, 0]
    pixels = palette[2 * resized.astype(np.intp) + is_boundary].view(np.uint8)
    return cv2.imencode(".png", pixels.reshape(*resized.shape, 4))[1].tobytes()


def encode_anomaly_map(result: Inspection) -> bytes:
    """Return the heatmap as a PNG: transparent if normal, yellow at the threshold, red above."""
    size = fit_size(result.size, _ANOMALY_MAP_SIDE_PIXELS)
    ratios = cv2.resize(result.heatmap, size).astype(float) / result.threshold
    ramps = zip(*_ANOMALY_COLORMAP.values(), strict=True)
    channels = [np.interp(ratios, list(_ANOMALY_COLORMAP), ramp) for ramp in ramps]
    return cv2.imencode(".png", np.dstack(channels).astype(np.uint8))[1].tobytes()


def _encode_jpeg(pixels: np.ndarray) -> bytes:
    options = [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY]
    options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1].tobytes()
