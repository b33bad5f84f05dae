"""Where an image has content, and how that content's contrast is distributed over octaves.

Both use the mixed derivative d²/dxdy. It is zero in flat areas and along horizontal and vertical
edges, so padding and the seams of a mosaic do not count as content.
"""

from typing import NamedTuple

import cv2
import numpy as np

from sightword.images import Picture
from sightword.images.geometry import Box, Size

DERIVATIVE_KERNEL = np.convolve([1, 4, 6, 4, 1], [1, 0, -1]).astype(np.float32) / 16  # both axes
BORDER_PIXELS = len(DERIVATIVE_KERNEL) // 2  # where the derivative depends on the padding
SLOPE_COUNT = 5  # pairs of adjacent octaves
MAX_SPECTRUM_SIDE = 768  # pixels of the analyzed window, at its finest octave
ENERGY_EPSILON = 0.01  # squared gray levels: about the energy of rounding to 8 bits
SEARCH_WINDOW_PIXELS = 48  # side of a window in the overview in which its position is searched


class Spectrum(NamedTuple):
    """The shape of a spatial spectrum, which depends on neither gain nor the amount of content.

    Attributes:
        slopes: (SLOPE_COUNT,) log amplitude of each octave over the next finer one, finest first.
        sample_counts: (SLOPE_COUNT,) pixels in the coarser octave. 0 if the image is too small.
    """

    slopes: np.ndarray
    sample_counts: np.ndarray


def compute_spectrum(image: Picture, scale: float) -> Spectrum:
    """Compute the spectrum of the window of `image` that has the most content.

    Args:
        image: The image.
        scale: Pixels of the finest octave per image pixel.

    Returns:
        The spectrum of a window of at most `MAX_SPECTRUM_SIDE` pixels at `scale`.
    """
    size = np.rint(np.multiply(image.size, scale)).clip(1, MAX_SPECTRUM_SIDE)
    gray = _read_gray(image, find_content_box(image, size / scale), size)
    energies, counts = np.zeros((2, SLOPE_COUNT + 1))
    for octave in range(SLOPE_COUNT + 1):
        if min(gray.shape) <= 2 * BORDER_PIXELS:
            break
        interior = slice(BORDER_PIXELS, -BORDER_PIXELS)
        energy = _compute_energy(gray)[interior, interior]
        energies[octave], counts[octave] = energy.mean(), energy.size
        height, width = (side // 2 for side in gray.shape)
        gray = cv2.resize(gray[: 2 * height, : 2 * width], (width, height))  # a 2×2 mean
    return Spectrum(np.diff(np.log(energies + ENERGY_EPSILON)) / 2, counts[1:])


def find_content_box(image: Picture, sides: np.ndarray) -> Box:
    """Find the window with the most content.

    Args:
        image: The image.
        sides: (width, height) of the window, in image pixels. They are limited to the image's.

    Returns:
        The box in which the amplitude of the mixed derivative has the largest sum.
    """
    size = np.array(image.size)
    sides = np.rint(sides).clip(1, size).astype(int)
    if (sides == size).all():
        return (0, 0, *image.size)
    overview_scale = min(SEARCH_WINDOW_PIXELS / np.sqrt(sides.prod()), 1)
    overview_size, (width, height) = np.rint(overview_scale * np.array([size, sides])).clip(1)
    amplitude = np.sqrt(_compute_energy(_read_gray(image, (0, 0, *image.size), overview_size)))
    table, width, height = cv2.integral(amplitude, sdepth=cv2.CV_64F), int(width), int(height)
    strips = table[height:] - table[:-height]
    sums = strips[:, width:] - strips[:, :-width]
    position = np.unravel_index(sums.argmax(), sums.shape)[::-1]
    origin = np.minimum(np.rint(position * size / overview_size).astype(int), size - sides)
    return (*origin.tolist(), *(origin + sides).tolist())


def _read_gray(image: Picture, box: Box, size: np.ndarray) -> np.ndarray:
    output_size: Size = int(size[0]), int(size[1])
    channels = image.read_channels(box, output_size)
    return channels @ np.full(channels.shape[2], 1 / channels.shape[2], np.float32)


def _compute_energy(gray: np.ndarray) -> np.ndarray:
    return np.square(cv2.sepFilter2D(gray, -1, DERIVATIVE_KERNEL, DERIVATIVE_KERNEL))
