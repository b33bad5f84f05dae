"""Boundary refinement for a model that was trained on scribbles.

A background patch beside an object resembles the object more than it resembles distant background
scribbles, which would give every object a halo. So a watershed moves each class boundary to the
strongest image edge near it.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.tasks.segmentation.calibration import rescale_planes
from sightword.tasks.segmentation.refinement import Window, expand_window, make_relative_window
from sightword.tasks.segmentation.refinement.color import ColorRefiner

SNAP_RADIUS = 12  # encoder pixels by which a boundary may move
MIN_EDGE_STRENGTH_RATIO = 3  # new over old gradient, to move a boundary between two objects
MAX_HALO_DEPTH_RATIO = 2  # background-colored pixels may change class within this many snap radii
BACKGROUND_COLOR_RATIO = 3  # a color this much more frequent in the background counts as such
GRADIENT_NOISE = 2  # gray levels, added to the old boundary's gradient
UNSHARP_AMOUNT = 0.6  # gain of the unsharp mask on the logits
UNSHARP_SIGMA = 0.8  # patches
RIDGE_KERNEL = np.ones((9, 9), np.uint8)  # finds local maxima of the distance transform
_GRADIENT_KERNEL = np.ones((3, 3), np.uint8)


def sharpen_scores(scores: np.ndarray) -> np.ndarray:
    """Unsharp-mask the logits. Scribbles lie far from boundaries, so they change slowly there."""
    blurred = [
        cv2.GaussianBlur(plane, (0, 0), UNSHARP_SIGMA, borderType=cv2.BORDER_REPLICATE)
        for plane in scores.transpose(2, 0, 1)
    ]
    return scores + UNSHARP_AMOUNT * (scores - np.dstack(blurred))


@dataclass(frozen=True, eq=False)
class WatershedRefiner(ColorRefiner):
    """A `ColorRefiner` whose boundaries are snapped to image edges.

    A boundary with the background always moves, since an object has an edge there. Others need a
    much stronger edge, since a tree may have none against grass.
    """

    radius: float  # `SNAP_RADIUS`, in the units of `pixels`
    background_index: int | None

    def predict_window(self, window: Window, calibration: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Rescale the patches' probabilities. After scribbles, the color votes add nothing."""
        priors = self._interpolate_probabilities(window)
        probabilities = rescale_planes(priors, float(calibration["inverse_temperature"]), 0.0)
        return self.predict_window_scores(window), probabilities

    def predict_window_labels(self, window: Window) -> np.ndarray:
        context = expand_window(window, round(4 * self.radius), self.shape)
        labels = super().predict_window_labels(context)
        if labels.min() < labels.max():
            labels = self._snap_boundaries(
                labels, cv2.GaussianBlur(self.pixels[context], (5, 5), 1)
            )
        return labels[make_relative_window(window, context)]

    def _snap_boundaries(self, labels: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        background = self.background_index
        boundaries = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, _GRADIENT_KERNEL) > 0
        depths = cv2.distanceTransform((~boundaries).view(np.uint8), cv2.DIST_L2, 3)
        ridges = (depths > 1) & (depths >= cv2.dilate(depths, RIDGE_KERNEL) - 0.5)
        seeds = ridges | (depths >= self.radius)  # the ridges preserve thin objects
        if background is not None:  # a halo is deep in the corners of its object
            has_background_color = _match_background_colors(pixels, labels, seeds, background)
            seeds &= ~has_background_color | (depths >= MAX_HALO_DEPTH_RATIO * self.radius)
        markers = np.multiply(labels + 1, seeds, dtype=np.int32)
        # Padded, because cv2.watershed gives the outermost pixels no label.
        padded = (
            cv2.copyMakeBorder(a, 1, 1, 1, 1, cv2.BORDER_REPLICATE) for a in (pixels, markers)
        )
        basins = cv2.watershed(*padded)[1:-1, 1:-1] - 1
        channel_gradients = cv2.split(
            cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, _GRADIENT_KERNEL)
        )
        gradients = np.maximum.reduce(channel_gradients)
        new, old = (self._average_along(line, gradients) for line in (basins < 0, boundaries))
        should_move = new > MIN_EDGE_STRENGTH_RATIO * (old + GRADIENT_NOISE)
        if background is not None:
            should_move |= (labels == background) | (basins == background)
        return np.where(should_move & (basins >= 0), basins.astype(np.int16), labels)

    def _average_along(self, line: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return, for each pixel, the mean of `values` on the nearby part of the mask `line`."""
        kernel_size = (round(3 * self.radius) | 1,) * 2
        total, count = (
            cv2.boxFilter(plane, cv2.CV_32F, kernel_size, normalize=False)
            for plane in (values * line, line.view(np.uint8))
        )
        return total / np.maximum(count, 1)


def _match_background_colors(
    pixels: np.ndarray, labels: np.ndarray, seeds: np.ndarray, background: int
) -> np.ndarray:
    """Return where a pixel's RGB bin is far more frequent in the background than in its class."""
    red, green, blue = (pixels >> 5).transpose(2, 0, 1)
    bins = labels.astype(np.intp) * 512 + (red.astype(np.int16) << 6 | green << 3 | blue)
    counts = np.bincount(bins[seeds], minlength=512 * (max(labels.max(), background) + 1))
    histograms = counts.reshape(-1, 512)
    frequencies = histograms / np.maximum(histograms.sum(axis=1, keepdims=True), 1)
    return (frequencies[background] > BACKGROUND_COLOR_RATIO * frequencies).ravel()[bins]
