"""ONNX equivalents of OpenCV's resizing and filtering, and of `features.pixel_filters`.

Pixels are float32 (height, width, channels), from 0 to 255. Planes are (..., height, width). A
filter's output is invalid within its radius of the border, so callers pad first and crop after.
"""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from sightword.export.tensors import Tensor, stack
from sightword.features.pixel_filters import (
    CHROMA_BLUR_SIZES,
    CONTRAST_FLOOR,
    ENVELOPE_SIZES,
    GAUSSIAN_SIGMAS,
    MIN_LUMA_SPAN,
)
from sightword.images.geometry import MAX_INTERPOLATION_DOWNSCALE

_BICUBIC_A = -0.75  # the kernel parameter that OpenCV and PyTorch use
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601
_RGB_TO_YCRCB = np.array(
    [_LUMA_WEIGHTS, 0.713 * ([1, 0, 0] - _LUMA_WEIGHTS), 0.564 * ([0, 0, 1] - _LUMA_WEIGHTS)]
).T
_IDENTITY, _FIRST_DIFFERENCE, _SECOND_DIFFERENCE = [1], [-1, 0, 1], [1, -2, 1]  # 1-D kernels

type Kernel = Sequence[float] | np.ndarray


def resize(pixels: Tensor, shape: Tensor) -> Tensor:
    """Resize to `shape` (height, width) as `images.resize` does, rounding to integer levels."""
    would_alias = (pixels.get_shape(0, 1) / shape).reduce("Max") > MAX_INTERPOLATION_DOWNSCALE
    resized = pixels.graph.add_if(
        would_alias,
        lambda: _resize_separably(_resize_rows_area, pixels, shape),
        lambda: resize_bicubic(pixels, shape),
    )
    return resized.round().clip(0, 255)


def resize_bicubic(values: Tensor, shape: Tensor) -> Tensor:
    """Resize the first two of three axes to `shape`."""
    # ONNX Runtime's optimizer converts a cubic Resize to a layout that it then cannot run.
    return _resize_separably(_resize_rows_cubic, values, shape)


def interpolate_linear(values: Tensor, coordinates: Tensor, axis: int) -> Tensor:
    """Sample one of three axes at `coordinates`, where the first element's center is 0.5."""
    lower, upper, fraction = compute_linear_taps(coordinates, values.get_shape(axis)[0])
    start = values.take(lower, axis)
    difference = values.take(upper, axis) - start
    return start + difference * fraction.reshape(*np.roll([-1, 1, 1], axis))


def compute_linear_taps(coordinates: Tensor, length: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the indices before and after each coordinate, and the weight of the latter."""
    positions = (coordinates - 0.5).clip(0, length - 1)
    lower = positions.floor()
    return lower, (lower + 1).minimum(length - 1), positions - lower


def map_centers(indices: Tensor, length: Tensor, target_length: Tensor) -> Tensor:
    """Map the centers of pixel `indices` on an axis of `length` to one of `target_length`."""
    return (indices + 0.5) * (target_length / length)


def _resize_separably(
    resize_rows: Callable[[Tensor, Tensor], Tensor], values: Tensor, shape: Tensor
) -> Tensor:
    for axis in range(2):
        values = resize_rows(values, shape[axis]).transpose(1, 0, 2)
    return values


def _resize_rows_cubic(values: Tensor, row_count: Tensor) -> Tensor:
    length, terms, a = values.get_shape(0)[0], [], _BICUBIC_A
    positions = map_centers(row_count.arange(), row_count, length) - 0.5
    for offset in range(-1, 3):
        rows = positions.floor() + offset
        x = (rows - positions).op("Abs")
        inner, outer = ((a + 2) * x - (a + 3)) * x * x + 1, a * (x - 1) * (x - 2) ** 2
        weights = inner if offset in (0, 1) else outer
        terms.append(values[rows.clip(0, length - 1)] * weights.reshape(-1, 1, 1))
    return terms[0].op("Sum", *terms[1:])


def _resize_rows_area(pixels: Tensor, row_count: Tensor) -> Tensor:
    """Average the rows that each output row covers. ONNX's Resize has no area mode."""
    length = pixels.get_shape(0)[0]
    step = length / row_count
    starts = row_count.arange() * step

    def add_row(offset: Tensor, total: Tensor) -> Tensor:
        rows = starts.floor() + offset
        overlaps = ((rows + 1).minimum(starts + step) - rows.maximum(starts)).maximum(0)
        return total + pixels[rows.minimum(length - 1)] * (overlaps / step).reshape(-1, 1, 1)

    return pixels.graph.add_loop(step.ceil() + 1, pixels.new_tensor(np.zeros((1, 1, 1))), add_row)


def pad_range(start: Tensor | int, count: Tensor, margin: int) -> Tensor:
    """Return the `count` indices from `start`, with `margin` more at each end."""
    return (count + 2 * margin).arange() + start - margin


def reflect_indices(indices: Tensor, length: Tensor) -> Tensor:
    """Fold out-of-range `indices` into [0, `length`), as OpenCV's BORDER_REFLECT_101 does."""
    period = (2 * length - 2).maximum(1)
    wrapped = indices.op("Abs").op("Mod", period, fmod=1)
    return wrapped.minimum(period - wrapped)


def crop_margin(planes: Tensor, margin: int) -> Tensor:
    """Remove `margin` pixels from all four sides."""
    return planes.slice(margin, -margin, axis=-2).slice(margin, -margin, axis=-1)


def make_gaussian_kernel(sigma: float, size: int | None = None) -> np.ndarray:
    """Return a 1-D kernel. Its default radius is four sigmas, like OpenCV's for float images."""
    return cv2.getGaussianKernel(size or round(8 * sigma + 1) | 1, sigma).ravel()


def blur(planes: Tensor, kernel: Kernel) -> Tensor:
    """Filter along both axes with the 1-D `kernel`."""
    return _correlate(planes, kernel, kernel)


def dilate(planes: Tensor, size: int) -> Tensor:
    """Return the maximum in a square of `size` pixels around each pixel."""
    batch = _to_batch(planes)
    for shape in ((size, 1), (1, size)):
        batch = batch.op("MaxPool", kernel_shape=shape, pads=[n // 2 for n in shape] * 2)
    return batch.op("Reshape", planes.op("Shape", dtype=np.int64))


def erode(planes: Tensor, size: int) -> Tensor:
    """Return the minimum in a square of `size` pixels around each pixel."""
    return -dilate(-planes, size)


def _apply_box_filter(planes: Tensor, size: int) -> Tensor:
    return blur(planes, np.full(size, 1 / size))


def _correlate(planes: Tensor, y_kernel: Kernel, x_kernel: Kernel) -> Tensor:
    batch = _to_batch(planes)
    for kernel, shape in ((y_kernel, (len(y_kernel), 1)), (x_kernel, (1, len(x_kernel)))):
        if len(kernel) > 1:
            weights = batch.new_tensor(np.reshape(kernel, (1, 1, *shape)))
            batch = batch.op("Conv", weights, pads=[n // 2 for n in shape] * 2)
    return batch.op("Reshape", planes.op("Shape", dtype=np.int64))


def _to_batch(planes: Tensor) -> Tensor:
    return planes.reshape(-1, 1, planes.get_shape(-2, -1))


def convert_to_ycrcb(pixels: Tensor) -> Tensor:
    """Convert RGB to YCrCb, rounding to integer levels."""
    return (pixels @ _RGB_TO_YCRCB + [0, 128, 128]).round().clip(0, 255)


def compute_luma_range(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the 1st percentile of luma in [0, 1], and the padded span up to the 99th."""
    shape = pixels.get_shape(0, 1)
    sample = pixels.slice(0, shape[0], 0, step=4).slice(0, shape[1], 1, step=4)
    luma = convert_to_ycrcb(sample).take(0, 2).reshape(-1) / 255
    count = luma.get_shape(0)
    luma, _ = luma.graph.add_node("TopK", [luma, count.to_int()], [np.float32, np.int64], largest=0)
    quantiles = interpolate_linear(luma.reshape(-1, 1, 1), (count - 1) * [0.01, 0.99] + 0.5, 0)
    quantiles = quantiles.reshape(2)
    return quantiles[0], quantiles[1] - quantiles[0] + MIN_LUMA_SPAN


def compute_filter_responses(pixels: Tensor, luma_range: tuple[Tensor, Tensor]) -> Tensor:
    """Return the per-pixel features of the MLP refiner, shape (filters, height, width)."""
    ycrcb, (black_level, span) = convert_to_ycrcb(pixels).transpose(2, 0, 1) / 255, luma_range
    luma = ycrcb[0]
    smoothed = blur(luma, make_gaussian_kernel(GAUSSIAN_SIGMAS[0]))
    responses, gains = [(smoothed - black_level) / span], []
    for size in ENVELOPE_SIZES:
        high, low = (_apply_box_filter(op(smoothed, size), size // 2 | 1) for op in (dilate, erode))
        contrast = (high - low).maximum(0)
        gains.append(1 / (contrast + CONTRAST_FLOOR * span))
        responses += [(contrast / span).sqrt(), (smoothed - low) * gains[-1]]
    gain, blurred = gains[1], smoothed
    for sigma in GAUSSIAN_SIGMAS:
        if sigma > GAUSSIAN_SIGMAS[0]:
            blurred = blur(blurred, make_gaussian_kernel(sigma * math.sqrt(3) / 2))
        responses += [response * gain for response in _compute_derivatives(blurred, sigma)]
    responses += [(luma - smoothed) * gain, (blurred - smoothed) * gain]
    responses += [_apply_box_filter(ycrcb[c], size) for c in (1, 2) for size in CHROMA_BLUR_SIZES]
    return stack(responses, 0)


def _compute_derivatives(blurred: Tensor, sigma: float) -> list[Tensor]:
    """Return the scale-normalized gradient magnitude and the two Hessian eigenvalues."""

    def differentiate(kernel: Kernel, factor: float) -> list[Tensor]:
        pairs = (_IDENTITY, kernel), (kernel, _IDENTITY)
        return [_correlate(blurred, *pair) * factor for pair in pairs]

    dx, dy = differentiate(_FIRST_DIFFERENCE, sigma / 2)
    dxx, dyy = differentiate(_SECOND_DIFFERENCE, sigma**2 / 2)
    dxy = _correlate(blurred, _FIRST_DIFFERENCE, _FIRST_DIFFERENCE) * (sigma**2 / 4)
    mean, radius = dxx + dyy, ((dxx - dyy) ** 2 + dxy**2).sqrt()
    return [(dx * dx + dy * dy).sqrt(), mean + radius, mean - radius]
