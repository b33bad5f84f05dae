"""Boundary refinement: from patch logits to per-pixel labels and probabilities, window by window.

This module holds the base class and the window arithmetic; `color`, `watershed` and `mlp` hold the
refiners. Importing the package loads Numba.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.runtime.jit import jit_compile
from sightword.runtime.parallel import ordered_map, single_threaded_blas
from sightword.tasks.segmentation.calibration import make_neutral_calibration, project_onto_labels

type Window = tuple[slice, slice]  # rows and columns

_MAX_WINDOW_VALUES = 2**24  # pixels times classes in one window


class BoundaryRefiner(ABC):
    """Upsamples patch predictions to pixels. The result does not depend on the windows."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """(height, width, classes) of the output."""

    @property
    @abstractmethod
    def window_size(self) -> float:
        """The preferred side of a window, in pixels."""

    @abstractmethod
    def predict_window_scores(self, window: Window) -> np.ndarray:
        """Return float32 (classes, window height, window width), whose argmax is the label."""

    @abstractmethod
    def predict_window(self, window: Window, calibration: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores, and calibrated probabilities, whose argmax may be another class."""

    def predict_window_labels(self, window: Window) -> np.ndarray:
        """Return the part of `predict_labels` within `window`."""
        return argmax_planes(self.predict_window_scores(window))

    def predict_labels(self, threshold: float, calibration: Arrays | None = None) -> np.ndarray:
        """Return (height, width) int16 classes, or -1 where no probability reaches `threshold`.

        Only a nonzero `threshold` uses `calibration`, the result of `fit_calibration_head`.
        """

        def predict(window: Window) -> np.ndarray:
            if not threshold:
                return self.predict_window_labels(window)
            labels, probabilities = self._predict_consistent(window, calibration)
            return np.where(probabilities.max(axis=0) < threshold, -1, labels)

        return self._fill_windows(np.empty(self.shape[:2], np.int16), predict)

    def predict_probabilities(self, calibration: Arrays | None = None) -> np.ndarray:
        """Return float32 probabilities (height, width, classes), whose argmax is the label."""
        return self._fill_windows(
            np.empty(self.shape, np.float32),
            lambda window: self._predict_consistent(window, calibration)[1].transpose(1, 2, 0),
        )

    def _predict_consistent(
        self, window: Window, calibration: Arrays | None
    ) -> tuple[np.ndarray, np.ndarray]:
        calibration = calibration or make_neutral_calibration(self.shape[2])
        scores, probabilities = self.predict_window(window, calibration)
        labels = argmax_planes(scores)
        project_onto_labels(probabilities, labels)
        return labels, probabilities

    def _fill_windows(
        self, output: np.ndarray, predict: Callable[[Window], np.ndarray]
    ) -> np.ndarray:
        windows = self._split_windows()
        with single_threaded_blas():
            for window, result in zip(windows, ordered_map(predict, windows), strict=True):
                output[window] = result
        return output

    def _split_windows(self) -> list[Window]:
        *lengths, class_count = self.shape
        side = min(self.window_size, (_MAX_WINDOW_VALUES / class_count) ** 0.5)
        edges = (np.linspace(0, n, min(int(n // side) + 1, n) + 1).astype(int) for n in lengths)
        rows, columns = ([slice(a, b) for a, b in pairwise(axis.tolist())] for axis in edges)
        return list(product(rows, columns))


@dataclass(frozen=True, eq=False)
class ResizedRefiner(BoundaryRefiner):
    """Interpolates the scores and probabilities of `source` to `size`, which is (width, height)."""

    source: BoundaryRefiner
    size: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size[1], self.size[0], self.source.shape[2]

    @property
    def window_size(self) -> float:
        return self.source.window_size * self.size[1] / self.source.shape[0]

    def predict_window_scores(self, window: Window) -> np.ndarray:
        source_window, ys, xs = map_window_to_grid(window, self.shape, self.source.shape, 1)
        return interpolate_bilinear(self.source.predict_window_scores(source_window), ys, xs)

    def predict_window(self, window: Window, calibration: Arrays) -> tuple[np.ndarray, np.ndarray]:
        source_window, ys, xs = map_window_to_grid(window, self.shape, self.source.shape, 1)
        scores, probabilities = self.source.predict_window(source_window, calibration)
        return interpolate_bilinear(scores, ys, xs), interpolate_bilinear(probabilities, ys, xs)


def expand_window(window: Window, margin: int, shape: tuple[int, ...]) -> Window:
    """Return `window` with `margin` added on each side, clipped to `shape`."""
    rows, columns = (
        slice(max(span.start - margin, 0), min(span.stop + margin, length))
        for span, length in zip(window, shape, strict=False)
    )
    return rows, columns


def make_relative_window(window: Window, outer: Window) -> Window:
    """Return `window` in the coordinates of `outer`."""
    rows, columns = (
        slice(span.start - outer_span.start, span.stop - outer_span.start)
        for span, outer_span in zip(window, outer, strict=True)
    )
    return rows, columns


def map_window_to_grid(
    window: Window, image_shape: tuple[int, ...], grid_shape: tuple[int, ...], margin: int
) -> tuple[Window, np.ndarray, np.ndarray]:
    """Locate a window of an image in a grid that spans the whole image.

    Returns:
        The grid window that covers it, plus `margin` grid elements, and the y and x coordinates of
        the pixel centers within that grid window.
    """
    ys, xs = (
        (np.arange(span.start, span.stop) + 0.5) * count / length
        for span, length, count in zip(window, image_shape, grid_shape, strict=False)
    )
    rows, columns = (slice(int(axis[0]), int(axis[-1]) + 1) for axis in (ys, xs))
    rows, columns = expand_window((rows, columns), margin, grid_shape)
    return (rows, columns), ys - rows.start, xs - columns.start


@jit_compile(fastmath=True)
def interpolate_bilinear(values: np.ndarray, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
    """Sample `values` (planes, rows, columns) at ascending coordinates. Centers are at n + 0.5."""
    planes, rows, columns = values.shape
    result = np.empty((planes, len(ys), len(xs)), np.float32)
    horizontal = np.empty((rows, len(xs)), np.float32)
    first, last = max(int(ys[0] - 0.5), 0), min(int(ys[-1] + 1.5), rows)
    for plane in range(planes):
        for index in range(len(xs)):
            x = min(max(xs[index] - 0.5, 0), columns - 1)
            left, right, weight = int(x), min(int(x) + 1, columns - 1), np.float32(x - int(x))
            for row in range(first, last):
                start = values[plane, row, left]
                horizontal[row, index] = start + (values[plane, row, right] - start) * weight
        for index in range(len(ys)):
            y = min(max(ys[index] - 0.5, 0), rows - 1)
            above, below = horizontal[int(y)], horizontal[min(int(y) + 1, last - 1)]
            weight = np.float32(y - int(y))
            for column in range(len(xs)):
                result[plane, index, column] = (
                    above[column] + (below[column] - above[column]) * weight
                )
    return result


@jit_compile(fastmath=True)
def argmax_planes(values: np.ndarray) -> np.ndarray:
    """Return the int16 argmax over axis 0 of non-negative `values`. NumPy's is much slower."""
    planes, height, width = values.shape
    best = np.zeros((height, width), np.int16)
    maxima = np.empty(width, np.float32)
    for y in range(height):
        maxima[:] = 0
        for plane in range(planes - 1, -1, -1):
            for x in range(width):
                best[y, x] = plane if values[plane, y, x] >= maxima[x] else best[y, x]
                maxima[x] = max(values[plane, y, x], maxima[x])
    return best
