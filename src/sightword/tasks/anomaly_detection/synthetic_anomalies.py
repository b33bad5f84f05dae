"""Synthetic anomalies, pasted on normal images to train a classifier without real defects.

An anomaly is a random shape with a random fill. A pair of constants is a range to sample from.
Lengths are in units of 1 / `_UNITS_PER_SIDE` of the image's side unless they are named as pixels.
"""

from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

_UNITS_PER_SIDE = 28
_VERTEX_COUNT = 12  # of a blob's polygon and of a crack's polyline
_SMALL_BLOB_RADII = (0.2, 1.2)
_LARGE_BLOB_RADII = (1.2, 3.5)
_VERTEX_RADIUS_FACTORS = (0.7, 1.3)
_ASPECT_RATIOS = (1, 3)
_CRACK_STEP_LENGTHS = (0.15, 0.7)
_CRACK_WIDTH_PIXELS = (1, 4)
_MAX_CRACK_BEND_RADIANS = 0.35  # standard deviation of the cumulative turn per step
_MAX_CRACK_JITTER_RADIANS = 0.7  # standard deviation of the independent turn per step
_BORDER_PROBABILITY = 0.25  # parts chip at their edges, which are often those of the image too
_BORDER_MARGIN = 0.02  # fraction of the image's side
_EDGE_BLUR_SIGMAS = (0.04, 0.12)

_DARKENING_GAINS = (0.3, 0.7)  # a bright anomaly has the reciprocal
_BRIGHT_PROBABILITY = 0.25
_GAIN_NOISE_STDS = (0, 0.4)  # of the gain's exponent
_NOISE_SIGMA_PIXELS = (0.7, 3)
_SMOOTHING_SIGMA_PIXELS = (2, 6)
_RETAINED_DETAIL_FRACTIONS = (0, 0.5)  # of a smoothed surface
_ROUGHNESS_STDS = (0.05, 0.2)  # relative noise on a roughened surface
_TEXTURE_GAINS = (0.7, 1.3)
_COLOR_SAMPLE_COUNT = 32  # pixels from which a fill color is drawn
_DARK_NOISE_LEVEL = 20  # gray levels, added to the brightness: dark changes are lost in noise

# Two (height, width) maps of one anomaly: its alpha, and its relative change of brightness.
type AnomalyMaps = tuple[np.ndarray, np.ndarray]
type _Window = tuple[slice, slice]


def paste_anomalies(pixels: np.ndarray, rng: Generator) -> tuple[np.ndarray, list[AnomalyMaps]]:
    """Return a copy of `pixels` (height, width, channels) with blobs and cracks, and their maps."""
    height, width = pixels.shape[:2]
    unit = np.sqrt(height * width) / _UNITS_PER_SIDE
    result, maps = pixels.astype(np.float32), []
    for make_shape, fills in _ANOMALY_TYPES:
        center = rng.uniform(_BORDER_MARGIN, 1 - _BORDER_MARGIN, 2)
        if rng.random() < _BORDER_PROBABILITY:
            center[rng.integers(2)] = rng.choice([_BORDER_MARGIN, 1 - _BORDER_MARGIN])
        points = [(unit * make_shape(rng) + center * (width, height)).astype(np.int32)]
        mask, change = np.zeros((2, height, width), np.float32)
        if make_shape is _make_crack:
            cv2.polylines(mask, points, False, (1,), int(rng.integers(*_CRACK_WIDTH_PIXELS)))
        else:
            cv2.fillPoly(mask, points, (1,))
        alpha = cv2.GaussianBlur(mask, (0, 0), rng.uniform(*_EDGE_BLUR_SIGMAS) * unit)
        x, y, box_width, box_height = cv2.boundingRect((alpha > 0).view(np.uint8))
        window = np.s_[y : y + max(box_height, 1), x : x + max(box_width, 1)]
        fill = fills[rng.integers(len(fills))](pixels, window, rng).clip(0, 255)
        delta = alpha[window][..., None] * (fill - result[window])
        brightness = result[window].mean(axis=2) + _DARK_NOISE_LEVEL
        change[window] = np.abs(delta).mean(axis=2) / brightness
        result[window] += delta
        maps.append((alpha, change))
    return result.round().astype(np.uint8), maps


def _make_blob(radii: tuple[float, float], rng: Generator) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, _VERTEX_COUNT, endpoint=False)
    radius = np.exp(rng.uniform(*np.log(radii)))
    lengths = radius * rng.uniform(*_VERTEX_RADIUS_FACTORS, _VERTEX_COUNT)
    stretch = np.sqrt(rng.uniform(*_ASPECT_RATIOS))
    vertices = lengths * (np.cos(angles) * stretch + 1j * np.sin(angles) / stretch)
    vertices *= np.exp(1j * rng.uniform(0, np.pi))
    return np.column_stack([vertices.real, vertices.imag])


def _make_crack(rng: Generator) -> np.ndarray:
    bends, jitter = (
        rng.normal(0, rng.uniform(0, max_std), _VERTEX_COUNT)
        for max_std in (_MAX_CRACK_BEND_RADIANS, _MAX_CRACK_JITTER_RADIANS)
    )
    angles = rng.uniform(0, 2 * np.pi) + np.cumsum(bends) + jitter
    steps = rng.uniform(*_CRACK_STEP_LENGTHS) * np.column_stack([np.cos(angles), np.sin(angles)])
    path = np.cumsum(steps, axis=0)
    return path - path.mean(axis=0)


def _fill_gain(pixels: np.ndarray, window: _Window, rng: Generator) -> np.ndarray:
    """Return the window, unevenly darkened or brightened."""
    gain = rng.uniform(*_DARKENING_GAINS) ** (-1 if rng.random() < _BRIGHT_PROBABILITY else 1)
    noise = rng.uniform(*_GAIN_NOISE_STDS) * _make_noise(pixels[window], rng)
    return pixels[window] * gain ** (1 + noise)


def _fill_texture(pixels: np.ndarray, window: _Window, rng: Generator) -> np.ndarray:
    """Return the window, smoothed or roughened."""
    surface: np.ndarray = pixels[window].astype(np.float32)
    smooth = cv2.GaussianBlur(surface, (0, 0), rng.uniform(*_SMOOTHING_SIGMA_PIXELS))
    if rng.integers(2):
        surface = smooth + rng.uniform(*_RETAINED_DETAIL_FRACTIONS) * (surface - smooth)
    else:
        surface += rng.uniform(*_ROUGHNESS_STDS) * smooth * _make_noise(surface, rng)
    return surface * rng.uniform(*_TEXTURE_GAINS)


def _fill_copy(pixels: np.ndarray, window: _Window, rng: Generator) -> np.ndarray:
    """Return another part of the image, rotated by a multiple of 90 degrees."""
    rotated, shape = np.rot90(pixels, int(rng.integers(4))), pixels[window].shape
    rows, columns = (
        (np.arange(count) + rng.integers(length)) % length
        for count, length in zip(shape[:2], rotated.shape[:2], strict=True)
    )
    return rotated[np.ix_(rows, columns)]


def _fill_color(pixels: np.ndarray, window: _Window, rng: Generator) -> np.ndarray:
    """Return one of the image's rarer colors, as where a circuit trace is broken or bridged."""
    colors = pixels[tuple(rng.integers(pixels.shape[:2], size=(_COLOR_SAMPLE_COUNT, 2)).T)]
    weights = np.abs(colors - colors.mean(axis=0)).sum(axis=1) + 1
    return rng.choice(colors, p=weights / weights.sum())


def _make_noise(template: np.ndarray, rng: Generator) -> np.ndarray:
    """Return smooth noise of unit variance, (height, width, 1) as in `template`."""
    sigma = rng.uniform(*_NOISE_SIGMA_PIXELS)
    noise = cv2.GaussianBlur(rng.standard_normal(template.shape[:2]), (0, 0), sigma)
    return (2 * np.sqrt(np.pi) * sigma * noise)[..., None]


_make_small_blob = partial(_make_blob, _SMALL_BLOB_RADII)
_make_large_blob = partial(_make_blob, _LARGE_BLOB_RADII)

# Each synthetic image gets one anomaly per row: that shape, with one of those fills.
_ANOMALY_TYPES = (
    (_make_large_blob, (_fill_texture, _fill_texture, _fill_copy, _fill_gain)),
    (_make_large_blob, (_fill_texture, _fill_copy)),
    (_make_crack, (_fill_gain,)),
    (_make_crack, (_fill_gain, _fill_color)),
    (_make_small_blob, (_fill_gain,)),
    (_make_small_blob, (_fill_gain,)),
    (_make_small_blob, (_fill_gain, _fill_color, _fill_copy)),
    (_make_small_blob, (_fill_color, _fill_copy)),
)
