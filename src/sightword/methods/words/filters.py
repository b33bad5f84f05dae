"""The bank of 17 Gaussian, Laplacian-of-Gaussian and derivative filters in CIE Lab."""

from functools import cache

import cv2
import numpy as np

FILTER_COUNT = 17  # nine Gaussians, four Laplacians and four derivatives
STRIDE = 2  # pixels between responses; adjacent pixels almost always have the same word


def apply_filter_bank(pixels: np.ndarray) -> np.ndarray:
    """Return float32 responses (17, rows, columns) at every second pixel of an RGB uint8 image.

    In order: Gaussians at σ 1, 2, 4 on L, a and b; Laplacians of Gaussians at σ 1, 2, 4, 8 on L;
    x and y derivatives at σ 2, 4 on L.
    """
    lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2Lab)
    channels = [channel.astype(np.float32) for channel in cv2.split(lab)]
    # After σ 1, subsampling loses almost nothing, and makes the wider filters four times faster.
    planes = [np.ascontiguousarray(_convolve(c, 1)[::STRIDE, ::STRIDE]) for c in channels]
    lightness = planes[0]
    # The blur of the subsampled planes that gives a total of σ at full resolution.
    sigma2, sigma4, sigma8 = ((sigma**2 - 1) ** 0.5 / STRIDE for sigma in (2, 4, 8))

    responses = [*planes, *(_convolve(p, sigma) for sigma in (sigma2, sigma4) for p in planes)]
    responses.append(_apply_laplacian(channels[0], 1)[::STRIDE, ::STRIDE])
    responses += [_apply_laplacian(lightness, s) / STRIDE**2 for s in (sigma2, sigma4, sigma8)]
    for sigma in (sigma2, sigma4):
        responses.append(_convolve(lightness, sigma, dx=1) / STRIDE)
        responses.append(_convolve(lightness, sigma, dy=1) / STRIDE)
    return np.stack(responses)


def _apply_laplacian(plane: np.ndarray, sigma: float) -> np.ndarray:
    return _convolve(plane, sigma, dx=2) + _convolve(plane, sigma, dy=2)


def _convolve(plane: np.ndarray, sigma: float, dx: int = 0, dy: int = 0) -> np.ndarray:
    """Filter `plane` with the Gaussian derivative of orders `dx` and `dy`."""
    return cv2.sepFilter2D(plane, -1, _make_kernel(sigma, dx), _make_kernel(sigma, dy))


@cache
def _make_kernel(sigma: float, derivative_order: int) -> np.ndarray:
    radius = int(3.5 * sigma + 0.5)
    x = np.arange(-radius, radius + 1.0)
    kernel = np.exp(-0.5 * (x / sigma) ** 2)
    kernel /= kernel.sum()
    if derivative_order == 1:
        kernel *= x / sigma**2
    if derivative_order == 2:
        # The discrete variance makes the sum zero, so that a uniform image has no response.
        kernel *= (x**2 - (kernel * x**2).sum()) / sigma**4
    return kernel.astype(np.float32)
