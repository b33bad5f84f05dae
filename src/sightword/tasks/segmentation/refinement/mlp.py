"""Boundary refinement by a per-pixel MLP, combined with the color votes."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from sightword.classifiers.mlp import predict_mlp_planes
from sightword.classifiers.scoring import Arrays, softmax
from sightword.features.pixel_filters import (
    FILTER_RADIUS,
    LumaRange,
    compute_filter_responses,
    compute_luma_range,
)
from sightword.images.intensity import split_channel_groups
from sightword.tasks.segmentation.calibration import rescale_planes
from sightword.tasks.segmentation.heads import MIN_LOG_PROBABILITY
from sightword.tasks.segmentation.refinement import (
    BoundaryRefiner,
    Window,
    argmax_planes,
    expand_window,
    interpolate_bilinear,
    make_relative_window,
    map_window_to_grid,
)
from sightword.tasks.segmentation.refinement.color import COLOR_VOTE_FLOOR, ColorRefiner

SMOOTHING_SIGMA = 1.0  # pixels: Gaussian blur of the MLP's log probabilities
SMOOTHING_RADIUS = 3  # pixels: the radius of that kernel
_INVERSE_TEMPERATURE = 1.5  # of the fused scores; 1.4 to 1.8 fits validation pixels of each set
_MIN_CLASS_PROBABILITY = 0.002  # a class below this in every patch of a window is skipped there
_MAX_WINDOW_PIXELS = 400  # side of a window
_MIN_SPLIT_PIXELS = 200  # an image with a side this long is split, so that two cores can work


@dataclass(frozen=True, eq=False)
class MlpRefiner(BoundaryRefiner):
    """The refiner of a model whose `PixelRefiner` has a head."""

    color_refiner: ColorRefiner
    channels: np.ndarray  # all input channels, at the size of `color_refiner.pixels`
    head: Arrays  # see `fit_refiner_head`

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.color_refiner.shape

    @property
    def window_size(self) -> float:
        return min(_MAX_WINDOW_PIXELS, max(*self.shape[:2], _MIN_SPLIT_PIXELS) - 1)

    @cached_property
    def _luma_ranges(self) -> list[LumaRange]:
        return [compute_luma_range(group) for group in split_channel_groups(self.channels)]

    def predict_window_labels(self, window: Window) -> np.ndarray:
        classes, probabilities = self._predict_present_classes(window)
        return classes.astype(np.int16)[argmax_planes(probabilities)]

    def predict_window(self, window: Window, calibration: Arrays) -> tuple[np.ndarray, np.ndarray]:
        scores, offsets = self.predict_window_scores(window), calibration["mlp_offsets"]
        return scores, rescale_planes(scores, _INVERSE_TEMPERATURE, offsets[:, None, None])

    def predict_window_scores(self, window: Window) -> np.ndarray:
        classes, present_probabilities = self._predict_present_classes(window)
        probabilities = np.zeros((self.shape[2], *present_probabilities.shape[1:]), np.float32)
        probabilities[classes] = present_probabilities
        return probabilities

    def _predict_present_classes(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the K classes that may be in `window`, and their (K, h, w) probabilities."""
        padded = expand_window(window, SMOOTHING_RADIUS, self.shape)
        classes, logits = self._compute_logits(padded)
        for plane in logits:
            cv2.GaussianBlur(plane, (2 * SMOOTHING_RADIUS + 1,) * 2, SMOOTHING_SIGMA, dst=plane)
        logits = logits[:, *make_relative_window(window, padded)]
        voted, _, fractions = self.color_refiner.compute_votes(window, with_fractions=True)
        for plane, label in zip(logits, classes, strict=True):
            if label in voted:
                plane += np.log(1 + fractions[np.searchsorted(voted, label)] / COLOR_VOTE_FLOOR)
        # A geometric mean, not a product: both estimates come from the same patch logits.
        return classes, _softmax_planes(logits / 2)

    def _compute_logits(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the present classes, and their log probabilities plus the MLP's residuals."""
        scores = self.color_refiner.scores
        patches, ys, xs = map_window_to_grid(window, self.shape, scores.shape, 1)
        classes = np.flatnonzero(softmax(scores[patches]).max(axis=(0, 1)) > _MIN_CLASS_PROBABILITY)
        if len(classes) == 1:
            return classes, np.zeros((1, len(ys), len(xs)), np.float32)
        planes = np.ascontiguousarray(scores[patches].transpose(2, 0, 1)[classes])
        priors = _softmax_planes(interpolate_bilinear(planes, ys, xs))
        context = expand_window(window, FILTER_RADIUS, self.shape)
        groups = split_channel_groups(self.channels[context])
        responses = [
            compute_filter_responses(group, luma_range)[:, *make_relative_window(window, context)]
            for group, luma_range in zip(groups, self._luma_ranges, strict=True)
        ]
        mlp = _select_classes(self.head, classes)
        return classes, np.log(priors) + predict_mlp_planes(mlp, [*responses, np.sqrt(priors)])


def _select_classes(mlp: Arrays, classes: np.ndarray) -> Arrays:
    """Return `mlp` without the inputs and outputs of the other classes."""
    filter_count = len(mlp["weights0"]) - len(mlp["bias2"])
    return mlp | {
        "weights0": mlp["weights0"][np.r_[:filter_count, filter_count + classes]],
        "weights2": mlp["weights2"][:, classes],
        "bias2": mlp["bias2"][classes],
    }


def _softmax_planes(logits: np.ndarray) -> np.ndarray:
    values = np.exp(np.maximum(logits - logits.max(axis=0), MIN_LOG_PROBABILITY))
    return np.divide(values, values.sum(axis=0), out=values)
