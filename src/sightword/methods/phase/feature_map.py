"""Dense local phase features for segmentation and detection, invariant to exposure."""

import cv2
import numpy as np

PATCH_SIZE = 4  # pixels
_DIRECTION_COUNT = 8  # gradient direction bins over 360°
_LOG_OFFSET = 8.0  # gray levels added before the logarithm, so that noise in shadows stays small
_GRADIENT_FLOOR = 0.02  # log intensity change per pixel below which edges are attenuated
_CONTEXT_SIZE, _SMOOTHING_SIZE = 7, 9  # sides of two box filters, in patches
# Receptive field radius in patches: the coarse blur and its derivative, the amplitude window, the
# pooling, and both box filters.
TILE_MARGIN = 2 + 2 + 1 + _CONTEXT_SIZE // 2 + _SMOOTHING_SIZE // 2


def compute_phase_features(gray: np.ndarray) -> np.ndarray:
    """Return float32 features (rows, columns, 44) of a uint8 `gray` image.

    A fine and a coarse scale have 15 channels each: eight edge directions, four unsigned
    orientations, two line polarities, and the local contrast. The last 14 channels are local means
    of the fine scale, without its contrast.
    """
    size = (max(gray.shape[1] // PATCH_SIZE, 1), max(gray.shape[0] // PATCH_SIZE, 1))
    log_intensity = np.log(gray.astype(np.float32) + _LOG_OFFSET)
    fine = _compute_scale_features(cv2.GaussianBlur(log_intensity, (5, 5), 0.7), size, PATCH_SIZE)
    blurred = cv2.GaussianBlur(log_intensity, (7, 7), 1.5)
    halved = cv2.resize(blurred, (2 * size[0], 2 * size[1]), interpolation=cv2.INTER_AREA)
    coarse = _compute_scale_features(halved, size, PATCH_SIZE // 2)
    return np.dstack([fine, coarse, cv2.blur(fine[..., :-1], (_CONTEXT_SIZE, _CONTEXT_SIZE))])


def smooth_features(feature_map: np.ndarray) -> np.ndarray:
    """Apply a box filter to `feature_map`, because a single patch is too noisy to classify."""
    return cv2.blur(feature_map, (_SMOOTHING_SIZE, _SMOOTHING_SIZE))


def _compute_scale_features(
    log_intensity: np.ndarray, size: tuple[int, int], patch_size: int
) -> np.ndarray:
    """Return 15 channels, divided by the local amplitude and pooled to `size` (columns, rows)."""
    dx, dy = (cv2.Sobel(log_intensity, -1, *order, ksize=1) for order in ((1, 0), (0, 1)))
    laplacian = cv2.Laplacian(log_intensity, -1)
    magnitude = np.sqrt(dx**2 + dy**2)  # the last bit of cv2.magnitude varies between runs
    local_energy = cv2.blur(magnitude**2, (2 * patch_size + 1,) * 2).clip(0)
    amplitude = np.sqrt(local_energy + _GRADIENT_FLOOR**2)

    def pool(response: np.ndarray) -> np.ndarray:
        smoothed = cv2.blur(response, (patch_size // 2 + 1 | 1,) * 2)
        return cv2.resize(smoothed, size, interpolation=cv2.INTER_AREA)

    dx, dy, laplacian, magnitude = (plane / amplitude for plane in (dx, dy, laplacian, magnitude))
    step = 2 * np.pi / _DIRECTION_COUNT
    # Subtracting the response to an edge in the adjacent direction narrows each direction's tuning.
    threshold = np.float32(np.cos(step)) * magnitude
    edges = []
    for index in range(_DIRECTION_COUNT):
        derivative = cv2.addWeighted(dx, np.cos(index * step), dy, np.sin(index * step), 0)
        edges.append(pool(np.maximum(derivative - threshold, 0)) / np.float32(1 - np.cos(step)))
    half = _DIRECTION_COUNT // 2
    orientations = [edges[index] + edges[index + half] for index in range(half)]
    lines = [pool(np.maximum(sign * laplacian, 0)) for sign in (1, -1)]
    contrast = pool(1 - _GRADIENT_FLOOR / amplitude) ** 4
    return np.sqrt(np.dstack([*edges, *orientations, *lines, contrast]).clip(0) + 1e-4)
