"""Boundary refinement by the colors within each patch.

A patch's class probabilities estimate how much of it each class covers, but not where. Colors that
recur in adjacent patches resolve that: the sky's blue also fills patches without a pole, so the
pole's fraction of a patch must belong to the other color. The steps are:

1. `_find_modes` clusters each patch's pixels into a few color modes.
2. `_propagate_beliefs` gives each mode class probabilities, from similar modes nearby.
3. `_classify_pixels` lets the modes of the four nearest patches vote on each pixel.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from sightword.classifiers.scoring import Arrays, softmax
from sightword.images import resize
from sightword.runtime.jit import jit_compile
from sightword.tasks.segmentation.calibration import rescale_planes
from sightword.tasks.segmentation.refinement import (
    BoundaryRefiner,
    Window,
    interpolate_bilinear,
    map_window_to_grid,
)

MODE_COUNT = 3  # k-means clusters per patch
NEIGHBORHOOD_RADIUS = 2  # patches, between modes that exchange beliefs
PROPAGATION_ITERATIONS = 4
MODE_NOISE_VARIANCE = np.float32(20)  # squared levels: the minimum color variance of a mode
PIXEL_NOISE_VARIANCE = 100.0  # larger, as pixels lie further from a mode than similar modes do
PRIOR_STRENGTH = np.float32(0.4)  # 1 enforces a patch's class fractions; 0 lets neighbors decide
MIN_CLASS_PROBABILITY = 0.02  # a less probable class is removed from a patch
LOGIT_SCALE = 0.8  # a patch that barely overlaps an object overestimates the object's fraction
LUMA_WEIGHTING = np.diag([0.5, 1, 1])  # on YCrCb: within an object, shading varies more than hue
COLOR_VOTE_FLOOR = 0.1  # added to each class's fraction of the color votes
# These two minimize the log loss on validation pixels of photos, streets, cracks and nuclei.
_TEMPERATURE_EXPONENT = 2  # the temperature is fitted on patches, which mix classes; pixels do not
_VOTE_WEIGHT = 1.5  # of the log ratio of a pixel's color votes to its patch probabilities
_MIN_BELIEF = 1e-3  # a class with less in every nearby mode gets no votes
_WINDOW_PATCHES = 128  # side of a window
# The distance that beliefs can propagate, so that windows join without seams.
_MARGIN_PATCHES = NEIGHBORHOOD_RADIUS * PROPAGATION_ITERATIONS + 1

# A mode is five numbers: its mean color, its color variance, and its fraction of the patch.
_VARIANCE_INDEX, _FRACTION_INDEX = 3, 4
_Y_INDEX, _X_INDEX = 3, 4  # rows of a pixel block's `points`, after the three color rows

_KERNEL_SIZE = 2 * NEIGHBORHOOD_RADIUS + 1  # patches
_ROW_LENGTH = _KERNEL_SIZE * MODE_COUNT + 1  # modes per neighborhood row, padded to SIMD lanes
_OFFSETS = np.arange(_KERNEL_SIZE) - NEIGHBORHOOD_RADIUS
SPATIAL_KERNEL = 1 / (1 + (_OFFSETS[:, None] ** 2 + _OFFSETS**2) / 2)  # weights of nearby patches
_MODE_KERNEL = np.pad(SPATIAL_KERNEL.repeat(MODE_COUNT, 1), ((0, 0), (0, 1))).astype(np.float32)


@dataclass(frozen=True, eq=False)
class ColorRefiner(BoundaryRefiner):
    """The default refiner, which needs no training."""

    pixels: np.ndarray  # (height, width, 3) RGB uint8
    scores: np.ndarray  # (rows, columns, classes) logits, spanning all of `pixels`
    patch_size: int  # in encoder pixels

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.pixels.shape[:2], self.scores.shape[2]

    @property
    def window_size(self) -> float:
        return _WINDOW_PATCHES * len(self.pixels) / len(self.scores)

    def predict_window_labels(self, window: Window) -> np.ndarray:
        classes, indices, _ = self.compute_votes(window, with_fractions=False)
        return classes.astype(np.int16)[indices]

    def predict_window_scores(self, window: Window) -> np.ndarray:
        classes = np.arange(self.shape[2])[:, None, None]
        return (self.predict_window_labels(window) == classes).astype(np.float32)

    def predict_window(self, window: Window, calibration: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Correct the patches' probabilities by the ratio of the color votes to them."""
        priors = self._interpolate_probabilities(window)
        classes, _, fractions = self.compute_votes(window, with_fractions=True)
        votes = np.zeros_like(priors)
        votes[classes] = fractions
        exponent = max(float(calibration["inverse_temperature"]) ** _TEMPERATURE_EXPONENT, 1)
        log_ratios = np.log((votes + COLOR_VOTE_FLOOR) / (priors + COLOR_VOTE_FLOOR))
        log_factors = _VOTE_WEIGHT * log_ratios + calibration["patch_offsets"][:, None, None]
        return self.predict_window_scores(window), rescale_planes(priors, exponent, log_factors)

    def compute_votes(self, window: Window, with_fractions: bool) -> tuple[np.ndarray, ...]:
        """Run the three steps on `window`.

        Returns:
            The K classes present near it, each pixel's index among them (height, width), and the
            vote fractions (K, height, width), which are empty unless `with_fractions`.
        """
        patches, ys, xs = map_window_to_grid(window, self.shape, self.scores.shape, _MARGIN_PATCHES)
        probabilities = softmax(LOGIT_SCALE * self.scores[patches])
        floor = np.minimum(MIN_CLASS_PROBABILITY, probabilities.max(axis=2, keepdims=True) / 2)
        probabilities[probabilities < floor] = 0
        classes = np.flatnonzero(probabilities.any(axis=(0, 1)))
        probabilities = np.ascontiguousarray(probabilities[..., classes])
        probabilities /= probabilities.sum(axis=2, keepdims=True)

        is_mixed = (np.count_nonzero(probabilities, axis=2) > 1).astype(np.uint8)
        # Colors matter only where a nearby patch is mixed, or of another class.
        labels = np.where(is_mixed, len(classes), probabilities.argmax(axis=2)).astype(np.uint16)
        kernel = np.ones((_KERNEL_SIZE, _KERNEL_SIZE), np.uint8)
        is_boundary = cv2.dilate(labels, kernel) != cv2.erode(labels, kernel)
        patch_colors = _convert_colors(self._resize_patches(patches))
        modes = _find_modes(patch_colors, self.patch_size, is_boundary | (is_mixed > 0))
        beliefs = _propagate_beliefs(probabilities, modes, is_mixed)
        fractions = np.zeros((len(classes) * with_fractions, len(ys), len(xs)), np.float32)
        colors = _convert_colors(self.pixels[window])
        return classes, _classify_pixels(colors, ys, xs, modes, beliefs, fractions), fractions

    def _interpolate_probabilities(self, window: Window) -> np.ndarray:
        patches, ys, xs = map_window_to_grid(window, self.shape, self.scores.shape, 1)
        probabilities = np.ascontiguousarray(softmax(self.scores[patches]).transpose(2, 0, 1))
        return interpolate_bilinear(probabilities, ys, xs)

    def _resize_patches(self, patches: Window) -> np.ndarray:
        """Return the pixels of `patches`, at the size at which they were encoded."""
        spans = []
        for span, length, count in zip(patches, self.pixels.shape, self.scores.shape, strict=False):
            start, stop = (round(edge * length / count) for edge in (span.start, span.stop))
            spans.append(slice(min(start, length - 1), max(stop, start + 1)))
        height, width = ((span.stop - span.start) * self.patch_size for span in patches)
        return resize(self.pixels[*spans], (width, height))


def _convert_colors(pixels: np.ndarray) -> np.ndarray:
    return cv2.transform(cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb), LUMA_WEIGHTING)


@jit_compile(fastmath=True, error_model="numpy", inline="always")
def _compute_affinity(squared_distance: np.float32, variance: np.float32) -> np.float32:
    """Apply a heavy-tailed kernel to a color distance. It is cheaper than a Gaussian."""
    ratio = variance / (variance + squared_distance)
    return ratio * ratio * ratio


# Step 1


@jit_compile(fastmath=True, error_model="numpy")
def _find_modes(colors: np.ndarray, patch_size: int, is_selected: np.ndarray) -> np.ndarray:
    """Run k-means on each selected patch. Return (rows, columns, MODE_COUNT, 5)."""
    rows, columns = is_selected.shape
    modes = np.zeros((rows, columns, MODE_COUNT, 5), np.float32)
    count = patch_size * patch_size
    points = np.empty((3, count), np.float32)
    distances, assignments = np.empty(count, np.float32), np.empty(count, np.int32)
    for row in range(rows):
        for column in range(columns):
            if not is_selected[row, column]:
                continue
            for y in range(patch_size):
                for x in range(patch_size):
                    for axis in range(3):
                        points[axis, y * patch_size + x] = colors[
                            row * patch_size + y, column * patch_size + x, axis
                        ]
            _run_kmeans(points, modes[row, column], distances, assignments)
    return modes


@jit_compile(fastmath=True, error_model="numpy")
def _run_kmeans(
    points: np.ndarray, modes: np.ndarray, distances: np.ndarray, assignments: np.ndarray
) -> None:
    """Fill `modes` by two iterations. `distances` and `assignments` are scratch buffers."""
    # Farthest-point initialization gives a thin line a mode of its own.
    for axis in range(3):
        modes[0, axis] = points[axis].mean()
    distances[:] = 1e9
    for mode in range(MODE_COUNT):
        if mode:
            farthest = distances.argmax()
            for axis in range(3):
                modes[mode, axis] = points[axis, farthest]
        _assign_points(points, modes, mode, distances, assignments)
    _update_modes(points, modes, distances, assignments)
    distances[:] = 1e9
    for mode in range(MODE_COUNT):
        _assign_points(points, modes, mode, distances, assignments)
    _update_modes(points, modes, distances, assignments)


@jit_compile(fastmath=True, error_model="numpy", inline="always")
def _assign_points(
    points: np.ndarray, modes: np.ndarray, mode: int, distances: np.ndarray, assignments: np.ndarray
) -> None:
    a, b, c = modes[mode, 0], modes[mode, 1], modes[mode, 2]
    for index in range(len(distances)):
        da, db, dc = points[0, index] - a, points[1, index] - b, points[2, index] - c
        distance = da * da + db * db + dc * dc
        assignments[index] = mode if distance < distances[index] else assignments[index]
        distances[index] = min(distance, distances[index])


@jit_compile(fastmath=True, error_model="numpy", inline="always")
def _update_modes(
    points: np.ndarray, modes: np.ndarray, distances: np.ndarray, assignments: np.ndarray
) -> None:
    for mode in range(MODE_COUNT):
        count = a = b = c = scatter = np.float32(0)
        for index in range(len(assignments)):
            is_member = np.float32(assignments[index] == mode)
            count += is_member
            a += is_member * points[0, index]
            b += is_member * points[1, index]
            c += is_member * points[2, index]
            scatter += is_member * distances[index]
        modes[mode, _FRACTION_INDEX] = count / len(assignments)
        if count:
            modes[mode, 0], modes[mode, 1], modes[mode, 2] = a / count, b / count, c / count
            modes[mode, _VARIANCE_INDEX] = scatter / count


# Step 2


@jit_compile(fastmath=True, error_model="numpy")
def _propagate_beliefs(
    probabilities: np.ndarray, modes: np.ndarray, is_mixed: np.ndarray
) -> np.ndarray:
    """Return (rows, columns, MODE_COUNT, classes) probabilities. Only mixed patches change."""
    rows, columns, class_count = probabilities.shape
    radius = NEIGHBORHOOD_RADIUS
    # With padding, and modes along the rows, each row of a neighborhood is one short vector.
    shape = (rows + 2 * radius, (columns + 2 * radius) * MODE_COUNT + 1)
    beliefs = np.zeros((class_count, shape[0], shape[1]), np.float32)
    padded = np.zeros((5, shape[0], shape[1]), np.float32)
    for row in range(rows):
        for column in range(columns):
            for mode in range(MODE_COUNT):
                y, x = row + radius, (column + radius) * MODE_COUNT + mode
                for label in range(class_count):
                    beliefs[label, y, x] = probabilities[row, column, label]
                for field in range(5):
                    padded[field, y, x] = modes[row, column, mode, field]
    ys, xs = np.nonzero(is_mixed)
    weights = np.empty((len(ys), MODE_COUNT, _KERNEL_SIZE, _ROW_LENGTH), np.float32)
    for i in range(len(ys)):
        _compute_mode_weights(padded, modes[ys[i], xs[i]], ys[i], xs[i] * MODE_COUNT, weights[i])
    updated = np.zeros((len(ys), MODE_COUNT, class_count), np.float32)
    for _ in range(PROPAGATION_ITERATIONS):
        for i in range(len(ys)):
            row, column = ys[i], xs[i]
            priors = probabilities[row, column]
            _sum_neighbor_beliefs(beliefs, priors, row, column * MODE_COUNT, weights[i], updated[i])
            _rescale_to_priors(updated[i], modes[row, column], priors)
        for i in range(len(ys)):
            for mode in range(MODE_COUNT):
                y, x = ys[i] + radius, (xs[i] + radius) * MODE_COUNT + mode
                for label in range(class_count):
                    beliefs[label, y, x] = updated[i, mode, label]
    inner = beliefs[
        :, radius : radius + rows, radius * MODE_COUNT : (radius + columns) * MODE_COUNT
    ]
    return inner.transpose(1, 2, 0).copy().reshape(rows, columns, MODE_COUNT, class_count)


@jit_compile(fastmath=True, error_model="numpy", inline="always")
def _compute_mode_weights(
    padded: np.ndarray, modes: np.ndarray, top: int, left: int, weights: np.ndarray
) -> None:
    """Fill `weights` with the influence of each nearby mode on each of one patch's `modes`."""
    for mode in range(MODE_COUNT):
        a, b, c = modes[mode, 0], modes[mode, 1], modes[mode, 2]
        mode_variance = modes[mode, _VARIANCE_INDEX] + MODE_NOISE_VARIANCE
        for y in range(_KERNEL_SIZE):
            i = np.uintp(top + y)
            for x in range(_ROW_LENGTH):
                j = np.uintp(left + x)  # unsigned, so that Numba omits the negative-index check
                da, db, dc = padded[0, i, j] - a, padded[1, i, j] - b, padded[2, i, j] - c
                variance = np.float32(4) * (mode_variance + padded[_VARIANCE_INDEX, i, j])
                affinity = _compute_affinity(da * da + db * db + dc * dc, variance)
                weights[mode, y, x] = _MODE_KERNEL[y, x] * padded[_FRACTION_INDEX, i, j] * affinity


@jit_compile(fastmath=True, error_model="numpy", inline="always")
def _sum_neighbor_beliefs(
    beliefs: np.ndarray,
    priors: np.ndarray,
    top: int,
    left: int,
    weights: np.ndarray,
    votes: np.ndarray,
) -> None:
    """Fill `votes` with the weighted beliefs of nearby modes, for classes with nonzero `priors`."""
    for label in range(len(priors)):
        for mode in range(MODE_COUNT if priors[label] > 0 else 0):
            total = np.float32(1e-6)
            for y in range(_KERNEL_SIZE):
                for x in range(_ROW_LENGTH):
                    total += (
                        weights[mode, y, x] * beliefs[label, np.uintp(top + y), np.uintp(left + x)]
                    )
            votes[mode, label] = total


@jit_compile(fastmath=True, error_model="numpy")
def _rescale_to_priors(votes: np.ndarray, modes: np.ndarray, priors: np.ndarray) -> None:
    """Normalize each mode's `votes`, and rescale the patch's class fractions toward `priors`."""
    for step in range(3):
        for mode in range(MODE_COUNT):
            total = np.float32(1e-20)
            for label in range(len(priors)):
                total += votes[mode, label]
            for label in range(len(priors)):
                votes[mode, label] /= total
        for label in range(len(priors) if step < 2 else 0):
            if priors[label] > 0:
                fraction = np.float32(1e-9)
                for mode in range(MODE_COUNT):
                    fraction += modes[mode, _FRACTION_INDEX] * votes[mode, label]
                factor = (priors[label] / fraction) ** PRIOR_STRENGTH
                for mode in range(MODE_COUNT):
                    votes[mode, label] *= factor


# Step 3


@jit_compile(fastmath=True, error_model="numpy")
def _classify_pixels(
    colors: np.ndarray,
    ys: np.ndarray,
    xs: np.ndarray,
    modes: np.ndarray,
    beliefs: np.ndarray,
    fractions: np.ndarray,
) -> np.ndarray:
    """Return labels (height, width) for `colors`, whose pixels lie at `ys` and `xs` in patches.

    `fractions`, unless it is empty, is (classes, height, width) of zeros, and receives each class's
    fraction of the votes.
    """
    rows, columns = beliefs.shape[:2]
    labels = np.empty((len(ys), len(xs)), np.int16)
    # Only the best class of some mode can win, but any class above _MIN_BELIEF gets a fraction.
    thresholds = np.full(beliefs.shape[:3], _MIN_BELIEF, np.float32)
    if not fractions.size:
        for position in np.ndindex(thresholds.shape):
            thresholds[position] = beliefs[position].max()
    # Pixel block (row, column) lies between the centers of patches row - 1 and row, and so in x.
    tops = np.searchsorted(ys, np.arange(rows + 2) - 0.5)
    lefts = np.searchsorted(xs, np.arange(columns + 2) - 0.5)
    max_size = np.diff(tops).max() * np.diff(lefts).max()
    points, weights = np.empty((5, max_size), np.float32), np.empty(max_size, np.float32)
    classes = beliefs.shape[3]
    votes, candidates = np.empty((classes, max_size), np.float32), np.empty(classes, np.int64)
    for row in range(rows + 1):
        for column in range(columns + 1):
            top, bottom, left, right = tops[row], tops[row + 1], lefts[column], lefts[column + 1]
            corner_rows = (max(row - 1, 0), min(row, rows - 1))
            corner_columns = (max(column - 1, 0), min(column, columns - 1))
            count = _list_candidates(beliefs, thresholds, corner_rows, corner_columns, candidates)
            if count == 1:
                labels[top:bottom, left:right] = candidates[0]
                if fractions.size:
                    fractions[candidates[0], top:bottom, left:right] = 1
                continue
            size = 0
            for y in range(top, bottom):
                for x in range(left, right):
                    for axis in range(3):
                        points[axis, size] = colors[y, x, axis]
                    points[_Y_INDEX, size] = ys[y] - row + 0.5
                    points[_X_INDEX, size] = xs[x] - column + 0.5
                    size += 1
            votes[:count, :size] = 0
            for corner in range(4):
                i, j = corner_rows[corner // 2], corner_columns[corner % 2]
                for mode in range(MODE_COUNT):
                    _compute_pixel_weights(points, size, modes[i, j, mode], corner, weights)
                    for k in range(count):
                        belief = beliefs[i, j, mode, candidates[k]]
                        for index in range(size):
                            votes[k, index] += belief * weights[index]
            index = 0
            for y in range(top, bottom):
                for x in range(left, right):
                    best, total = 0, votes[0, index] + np.float32(1e-30)
                    for k in range(1, count):
                        best = k if votes[k, index] > votes[best, index] else best
                        total += votes[k, index]
                    labels[y, x] = candidates[best]
                    for k in range(count if fractions.size else 0):
                        fractions[candidates[k], y, x] = votes[k, index] / total
                    index += 1
    return labels


@jit_compile(fastmath=True, error_model="numpy", inline="always")
def _compute_pixel_weights(
    points: np.ndarray, size: int, mode: np.ndarray, corner: int, weights: np.ndarray
) -> None:
    """Fill `weights` with each pixel's affinity to `mode`, times the corner's bilinear weight."""
    a, b, c, fraction = mode[0], mode[1], mode[2], mode[_FRACTION_INDEX] + np.float32(1e-6)
    variance = np.float32(4 * (PIXEL_NOISE_VARIANCE + mode[_VARIANCE_INDEX]))
    opposite_y, opposite_x = np.float32(1 - corner // 2), np.float32(1 - corner % 2)
    for i in range(size):
        da, db, dc = points[0, i] - a, points[1, i] - b, points[2, i] - c
        bilinear = abs((points[_Y_INDEX, i] - opposite_y) * (points[_X_INDEX, i] - opposite_x))
        weights[i] = fraction * bilinear * _compute_affinity(da * da + db * db + dc * dc, variance)


@jit_compile(inline="always")
def _list_candidates(
    beliefs: np.ndarray,
    thresholds: np.ndarray,
    rows: tuple[int, int],
    columns: tuple[int, int],
    candidates: np.ndarray,
) -> int:
    """Fill `candidates` with the classes that reach `thresholds` in these patches. Count them."""
    count = 0
    for label in range(len(candidates)):
        is_present = False
        for row in rows:
            for column in columns:
                for mode in range(MODE_COUNT):
                    is_present |= beliefs[row, column, mode, label] >= thresholds[row, column, mode]
        candidates[count] = label
        count += is_present
    return count
