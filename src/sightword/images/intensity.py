"""Mapping 16-bit and float samples to 8 bits, and grouping channels in threes.

An extent is the span of values that an image contains, without outliers. A range is the pair of
values that are mapped to 0 and 255. `tone_mapping` chooses the curves of a trained model.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

type ValueRange = tuple[float, float]  # the values that are mapped to 0 and 255

CHANNEL_GROUP_SIZE = 3  # the number of channels that an encoder takes at once

_WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)  # of 8-, 10-, 12-, 14- and 16-bit sensors
_FLOAT_OVERSHOOT = 0.25  # fraction of the range by which resampling or sharpening may exceed it
_UNIT_FLOAT_LIMIT = 16  # floats that stay below this are not on a scale of 0 to 255
_MIN_GRAY_LEVELS = 16  # images that would span fewer 8-bit levels are contrast-stretched
_MIN_CHANNEL_LEVELS = 96  # likewise for one channel among several
_MAX_LEVEL = 255  # of the 8-bit output
_MAX_SURVEYED_PIXELS = 2**16  # of one image, on a regular grid, from which its extent is computed
_OUTLIER_FRACTION = 0.001  # of the surveyed samples, trimmed at each end
_OUTLIER_COUNT = 32  # samples trimmed at each end of a small image, up to the next fraction
_MAX_OUTLIER_FRACTION = 0.02
# Padding, saturation and untagged nodata. These values do not depend on the exposure.
_FILL_VALUES = np.array([0, -9999, -32768, -32767, 32767, 65535, -(2**31), 2**31, 2**32], "f4")
_MAX_MAGNITUDE = 1e30  # larger values are nodata markers, such as -FLT_MAX


@dataclass(frozen=True)
class ValueExtent:
    """The lowest and highest values of an image, without outliers and fill values."""

    low: float
    high: float
    is_float: bool
    is_scaled_8_bit: bool = False  # 8-bit values multiplied by 256 or 257
    noise: float = 0.0  # the median of the nonzero deviations of samples from their 3×3 median
    median: float = 0.0

    @property
    def is_empty(self) -> bool:
        """Whether the image has only zeros and nodata."""
        return self.low == self.high == 0


class ToneCurve(NamedTuple):
    """A monotonic mapping from sample values to 8-bit levels, linear from `black` to `white`.

    Values beyond those are compressed into the lowest `toe_levels` and the highest
    `shoulder_levels`, or clipped if there are none.
    """

    black: float
    white: float
    toe_levels: int = 0
    shoulder_levels: int = 0

    @property
    def linear_range(self) -> ValueRange:
        """The values at which the extrapolated linear segment reaches 0 and 255."""
        step = (self.white - self.black) / (_MAX_LEVEL - self.toe_levels - self.shoulder_levels)
        return self.black - step * self.toe_levels, self.white + step * self.shoulder_levels

    def prepend_affine(self, gain: float, offset: float) -> ToneCurve:
        """Return the curve that maps a value as this one maps `gain * value + offset`."""
        return self._replace(black=(self.black - offset) / gain, white=(self.white - offset) / gain)

    def to_uint8(self, values: np.ndarray) -> np.ndarray:
        """Map `values`, of any shape. Masked and NaN samples become 0."""
        if values.dtype in (np.uint8, np.uint16) and values.size > np.iinfo(values.dtype).max:
            table = self._compute_levels(np.arange(np.iinfo(values.dtype).max + 1, dtype="u2"))
            pixels = table[np.ma.getdata(values)]
        else:
            pixels = self._compute_levels(np.ma.getdata(values))
        if isinstance(values, np.ma.MaskedArray):
            pixels[np.ma.getmaskarray(values)] = 0
        return pixels

    def _compute_levels(self, values: np.ndarray) -> np.ndarray:
        dtype: Any = np.float64 if values.dtype.itemsize > 2 else np.float32
        linear_levels = _MAX_LEVEL - self.toe_levels - self.shoulder_levels
        with np.errstate(all="ignore"):
            levels = (values.astype(dtype) - self.black) * (
                linear_levels / (self.white - self.black)
            )
            is_below, is_above = levels < 0, levels > linear_levels
            levels[is_below] = self.toe_levels * (
                (1 - levels[is_below] / linear_levels) ** -0.5 - 1
            )
            excess = 1 - (levels[is_above] / linear_levels) ** -0.5
            levels[is_above] = linear_levels + self.shoulder_levels * excess
            levels += self.toe_levels + 0.5
        return np.nan_to_num(levels, copy=False).astype(np.uint8)


@dataclass(frozen=True)
class ChannelView:
    """The bands of one file that a model reads, and the tone curve of each."""

    indices: tuple[int, ...]
    curves: tuple[ToneCurve, ...]

    def to_uint8(self, bands: np.ndarray) -> np.ndarray:
        """Select and normalize the channels.

        Args:
            bands: Raw samples, of shape (height, width, bands).

        Returns:
            uint8, shape (height, width, 3 × groups). The last channel repeats to fill its group.
        """
        count = len(self.indices)
        padded_count = CHANNEL_GROUP_SIZE * count_channel_groups(count)
        pixels = np.empty((*bands.shape[:2], padded_count), np.uint8)
        for channel, (index, curve) in enumerate(zip(self.indices, self.curves, strict=True)):
            pixels[..., channel] = curve.to_uint8(bands[..., index])
        pixels[..., count:] = pixels[..., count - 1 : count]
        return pixels


def count_channel_groups(channel_count: int) -> int:
    """Return the number of groups of three that `channel_count` channels occupy."""
    return -(-channel_count // CHANNEL_GROUP_SIZE)


def split_channel_groups(pixels: np.ndarray) -> list[np.ndarray]:
    """Split `pixels`, of shape (height, width, channels), into contiguous three-channel images."""
    return [
        np.ascontiguousarray(pixels[..., start : start + CHANNEL_GROUP_SIZE])
        for start in range(0, pixels.shape[2], CHANNEL_GROUP_SIZE)
    ]


def get_color_bands(values: np.ndarray) -> np.ndarray:
    """Return the gray or RGB bands without alpha, with shape (height, width, 1 or 3)."""
    values = values[..., None] if values.ndim == 2 else values
    return values[..., : 3 if values.shape[2] > 2 else 1]


def select_valid_samples(values: np.ndarray) -> np.ndarray:
    """Return the samples that are finite and not masked."""
    samples = values.compressed() if isinstance(values, np.ma.MaskedArray) else values
    return samples[np.isfinite(samples)] if samples.dtype.kind == "f" else samples


def compute_extent(values: np.ndarray) -> ValueExtent:
    """Compute the joint extent of the color bands; (0, 0) if no sample is valid.

    A 3×3 median removes hot pixels and columns, and trimming removes small clusters of them.
    """
    is_float = values.dtype.kind == "f"
    samples, medians = _survey_samples(get_color_bands(values))
    is_signal = _is_signal(medians)
    candidates = medians[is_signal], samples[_is_signal(samples)], samples[samples > 0]
    if (signal := next((item for item in candidates if item.size), None)) is None:
        return ValueExtent(0, 0, is_float)
    count = signal.size
    trimmed = int(
        max(_OUTLIER_FRACTION * count, min(_OUTLIER_COUNT, _MAX_OUTLIER_FRACTION * count))
    )
    low, median, high = np.sort(signal)[[trimmed, count // 2, -1 - trimmed]].tolist()
    deviations = np.abs(samples[is_signal] - medians[is_signal])
    deviations = deviations[(deviations > 0) & np.isfinite(deviations)]
    is_scaled_8_bit = (
        not is_float
        and 0 <= low < high
        and _MAX_LEVEL < high <= _WHITE_LEVELS[-1]
        and any(not (signal % step).any() for step in (257, 256))
    )
    noise = float(np.median(deviations)) if deviations.size else 0.0
    return ValueExtent(low, high, is_float, is_scaled_8_bit, noise, median)


def _survey_samples(bands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 samples on a regular grid, and their 3×3 medians. Invalid ones are -inf."""
    height, width = bands.shape[:2]
    step = math.ceil(math.sqrt(height * width / _MAX_SURVEYED_PIXELS))
    if is_subsampled := step >= 3:  # gather each grid point's 3×3 neighborhood
        rows, columns = (
            (np.arange(0, length, step)[:, None] + np.arange(3)).ravel().clip(max=length - 1)
            for length in (height, width)
        )
        bands = bands[rows[:, None], columns]
    with np.errstate(over="ignore"):
        samples = np.ma.filled(bands.astype(np.float32, order="C"), np.nan)
    samples[~(np.abs(samples) < _MAX_MAGNITUDE)] = -np.inf
    medians = cv2.medianBlur(samples, 3).reshape(samples.shape)
    grid = slice(1, None, 3) if is_subsampled else slice(None, None, step)
    return samples[grid, grid].ravel(), medians[grid, grid].ravel()


def _is_signal(samples: np.ndarray) -> np.ndarray:
    return np.isfinite(samples) & ~np.isin(samples, _FILL_VALUES)


def compute_band_extents(values: np.ndarray) -> list[ValueExtent]:
    """Compute the extent of each band of `values`, of shape (height, width[, bands])."""
    return [compute_extent(band) for band in np.moveaxis(np.atleast_3d(values), 2, 0)]


def merge_extents(extents: Sequence[ValueExtent]) -> ValueExtent:
    """Return the smallest extent that contains all nonempty `extents`, with median statistics."""
    extents = [extent for extent in extents if not extent.is_empty] or extents
    return ValueExtent(
        min(extent.low for extent in extents),
        max(extent.high for extent in extents),
        all(extent.is_float for extent in extents),
        all(extent.is_scaled_8_bit for extent in extents),
        statistics.median(extent.noise for extent in extents),
        statistics.median(extent.median for extent in extents),
    )


def infer_native_range(extent: ValueExtent) -> ValueRange:
    """Return [0, 1] or the smallest sensor range that contains `extent`; else `extent`, rounded."""
    if extent.is_scaled_8_bit:
        return 0.0, 65535.0
    is_unit_float = extent.is_float and extent.high < _UNIT_FLOAT_LIMIT
    for white in (1,) if is_unit_float else _WHITE_LEVELS:
        tolerance = _FLOAT_OVERSHOOT * white if extent.is_float and white <= 255 else 0
        if -tolerance <= extent.low and extent.high <= white + tolerance:
            return 0.0, float(white)
    return round_outward(extent.low, extent.high)


def fit_range(extents: Sequence[ValueExtent], min_levels: int = _MIN_GRAY_LEVELS) -> ValueRange:
    """Choose one range for displaying several images without a model."""
    merged = merge_extents(extents)
    black, white = infer_native_range(merged)
    level_count = 255 * (merged.high - merged.low) / (white - black)
    is_faint = 0 < level_count < min_levels
    return round_outward(merged.low, merged.high) if is_faint else (black, white)


def fit_channel_range(extents: Sequence[ValueExtent]) -> ValueRange:
    """Like `fit_range` but tighter, so that a faint channel keeps contrast beside bright ones."""
    return fit_range(extents, _MIN_CHANNEL_LEVELS)


def select_range(extent: ValueExtent, training_range: ValueRange | None) -> ValueRange:
    """Return `training_range`, or the native range if the image is clearly in other units."""
    native = infer_native_range(extent)
    if training_range is None:
        return native
    is_unit_float = native == (0, 1) and training_range[1] >= 255
    is_sensor_counts = (
        training_range == (0, 1)
        and native[0] == 0
        and (not extent.is_float or extent.high >= _UNIT_FLOAT_LIMIT)
    )
    is_scaled_up = extent.is_scaled_8_bit and extent.high > training_range[1]
    return native if is_unit_float or is_sensor_counts or is_scaled_up else training_range


def round_outward(low: float, high: float) -> ValueRange:
    """Round to multiples of the largest power of two that is at most a quarter of the span."""
    step = 2.0 ** math.floor(math.log2(max(high - low, abs(high) * 1e-6, 1e-300) / 4))
    first = math.floor(low / step)
    return first * step, max(math.ceil(high / step), first + 1) * step
