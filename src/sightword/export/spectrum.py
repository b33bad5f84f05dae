"""ONNX equivalents of `features.spectrum`. Pixels are float32 (height, width, channels)."""

import numpy as np

from sightword.export.image_ops import blur, pad_range, reflect_indices, resize
from sightword.export.tensors import Tensor, stack
from sightword.features.spectrum import (
    BORDER_PIXELS,
    DERIVATIVE_KERNEL,
    ENERGY_EPSILON,
    MAX_SPECTRUM_SIDE,
    SEARCH_WINDOW_PIXELS,
    SLOPE_COUNT,
)


def compute_spectrum(pixels: Tensor, scale: Tensor) -> Tensor:
    """Return (2, SLOPE_COUNT): the slopes and the sample counts of a `Spectrum`."""
    size = (pixels.get_shape(0, 1) * scale).round().clip(1, MAX_SPECTRUM_SIDE)
    gray = resize(crop_content(pixels, size / scale), size).reduce("Mean", 2)
    octaves = []
    for _ in range(SLOPE_COUNT + 1):
        shape, derivative = gray.get_shape(0, 1), blur(gray, DERIVATIVE_KERNEL)
        y_mask, x_mask = (_make_interior_mask(shape[axis]) for axis in range(2))
        count = y_mask.reduce("Sum") * x_mask.reduce("Sum")
        energy = (derivative * derivative * y_mask.reshape(-1, 1) * x_mask).reduce("Sum")
        octaves.append(
            stack([(energy / count.maximum(1) + ENERGY_EPSILON).op("Log") / 2, count], 0)
        )
        for axis in range(2):
            even = (shape[axis] / 2).floor().maximum(1).arange() * 2
            odd = (even + 1).minimum(shape[axis] - 1)
            gray = (gray.take(even, axis) + gray.take(odd, axis)) / 2
    coarser, finer = stack(octaves[1:], 1), stack(octaves[:-1], 1)
    return coarser - finer * np.array([[1], [0]])


def crop_content(pixels: Tensor, sides: Tensor) -> Tensor:
    """Crop the window of `find_content_box`, with `sides` as (height, width)."""
    shape = pixels.get_shape(0, 1)
    sides = sides.round().clip(1, shape)
    scale = (SEARCH_WINDOW_PIXELS / sides.reduce("Prod").sqrt()).minimum(1)
    overview_shape, window_shape = ((scale * item).round().maximum(1) for item in (shape, sides))
    gray = resize(pixels, overview_shape).reduce("Mean", 2)
    for axis in range(2):
        length = overview_shape[axis]
        gray = gray.take(reflect_indices(pad_range(0, length, BORDER_PIXELS), length), axis)
    sums = blur(gray, DERIVATIVE_KERNEL).op("Abs")
    for axis in range(2):
        starts = (overview_shape[axis] - window_shape[axis] + 1).arange() + BORDER_PIXELS - 1
        totals = sums.op("CumSum", axis)
        sums = totals.take(starts + window_shape[axis], axis) - totals.take(starts, axis)
    index, column_count = sums.reshape(-1).argmax().to_float(), sums.get_shape(1)[0]
    row = ((index + 0.5) / column_count).floor()
    position = stack([row, index - row * column_count], 0)
    start = (position * shape / overview_shape).round().minimum(shape - sides)
    return pixels.slice(start[0], (start + sides)[0]).slice(start[1], (start + sides)[1], 1)


def _make_interior_mask(length: Tensor) -> Tensor:
    indices = length.arange()
    return ((indices > BORDER_PIXELS - 1) & (indices < length - BORDER_PIXELS)).to_float()
