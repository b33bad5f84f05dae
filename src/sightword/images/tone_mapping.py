"""A model's mapping from sample values to 8-bit encoder input.

Each channel has one `ToneCurve`. It is fitted on the first training images and never changes, so
stored features stay valid, and its shoulder keeps brighter images distinct. The model also records
the exposures that it was trained on. An image at any other exposure is corrected to the nearest of
them before the curve is applied.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sightword.images.intensity import (
    ToneCurve,
    ValueExtent,
    ValueRange,
    infer_native_range,
    merge_extents,
    round_outward,
    select_range,
)

SAMPLE_TYPES = ("byte", "float", "integer")  # in a mixed dataset, the last present sets the curves

_RESERVED_LEVELS = 64  # of a toe or a shoulder, for values outside those of the first images
_TYPE_MAXIMA = {"byte": 255.0, "integer": 65535.0}  # a curve that reaches this needs no shoulder
_MIN_RELATIVE_SPAN = 1 / 3  # of the highest value; a curve for a narrower span does not start at 0
_TYPICAL_QUANTILE = 0.75  # of the images' highest values
_MAX_SPAN_RATIO = 4  # a curve's linear span over the typical span, so that no one image decides it
_DISPLAYABLE_RATIOS = (1 / 8, 16)  # highest value over the curve's white, for 12 levels of contrast
_DISJOINT_MARGIN = 0.25  # fraction by which all values must lie outside those of training
_EXPOSURE_TOLERANCE = 0.15  # fraction of an image's span; a smaller correction is not applied


class Exposure(NamedTuple):
    """The statistics of one channel that are proportional to its gain. See `ValueExtent`."""

    low: float
    high: float
    span: float
    noise: float
    median: float

    @classmethod
    def from_extent(cls, extent: ValueExtent, gain: float = 1.0) -> Exposure:
        """Return the statistics of the values of `extent`, multiplied by `gain`."""
        values = extent.low, extent.high, extent.high - extent.low, extent.noise, extent.median
        return cls(*(gain * value for value in values))


class ImageIntensities(NamedTuple):
    """What an `IntensityMapping` reads of an image."""

    sample_type: str  # one of `SAMPLE_TYPES`
    extents: Sequence[ValueExtent]  # one for each selected channel, or one for a gray or RGB image


type ExposureBounds = tuple[Exposure, Exposure]  # the minimum and the maximum of each statistic


@dataclass(frozen=True)
class IntensityMapping:
    """Chooses the tone curves with which a model reads an image.

    Attributes:
        sample_type: The type of the files on which `curves` were fitted.
        white_level: The nominal maximum of those files, such as 1 or 4095; 0 if there is none.
        curves: One for each channel. Empty for a model of 8-bit gray or RGB images.
        keeps_8_bit: Whether 8-bit gray and RGB images are passed on unchanged.
        linear_ranges: Of a model of format 3 or earlier: sets of one range for each channel. They
            replace `curves` for every channel that they do not saturate entirely.
        exposures: For each channel, those of the training images, or None if it was always empty.
            They are not compared, since further images do not change how earlier ones are read.
    """

    sample_type: str = ""
    white_level: float = 0.0
    curves: tuple[ToneCurve, ...] = ()
    keeps_8_bit: bool = True
    linear_ranges: tuple[tuple[ValueRange, ...], ...] = ()
    exposures: tuple[ExposureBounds | None, ...] = field(default=(), compare=False)

    @classmethod
    def from_tuples(cls, **fields: Any) -> IntensityMapping:
        """Create a mapping from stored fields, whose curves and exposures are plain tuples."""
        mapping = cls(**fields)
        curves = tuple(map(ToneCurve._make, mapping.curves))
        exposures = tuple(b and (Exposure(*b[0]), Exposure(*b[1])) for b in mapping.exposures)
        return replace(mapping, curves=curves, exposures=exposures)

    @property
    def is_fitted(self) -> bool:
        """False if each image is to be read through its native range."""
        return bool(self.curves or self.linear_ranges)

    def get_linear_ranges(self) -> tuple[tuple[ValueRange, ...], ...]:
        """Return sets of one range for each channel that reproduce the training images' input."""
        if self.linear_ranges or not self.curves:
            return self.linear_ranges
        return (tuple(curve.linear_range for curve in self.curves),)

    def select_curves(self, image: ImageIntensities) -> tuple[ToneCurve, ...]:
        """Choose the curves for an image.

        Args:
            image: Its intensities.

        Returns:
            One curve for each channel, which includes any correction of units and exposure.
        """
        if self.curves:
            unit_gain = self._compute_unit_gain(image)
            curves = tuple(
                _correct_exposure(curve, Exposure.from_extent(extent, unit_gain), bounds)
                for curve, extent, bounds in zip(
                    self.curves, image.extents, self.exposures, strict=True
                )
            )
            curves = tuple(curve.prepend_affine(unit_gain, 0) for curve in curves)
        else:
            curves = tuple(ToneCurve(*infer_native_range(extent)) for extent in image.extents)
        if not self.linear_ranges:
            return curves
        return tuple(
            ToneCurve(*value_range) if value_range else curve
            for value_range, curve in zip(self._select_linear_ranges(image), curves, strict=True)
        )

    def add_images(self, images: Sequence[ImageIntensities]) -> IntensityMapping:
        """Record the exposures of training images, and fit the curves if there are none yet.

        Args:
            images: Their intensities. The order has no effect.

        Returns:
            A mapping that reads all earlier training images as this one does.
        """
        if self.linear_ranges:
            images = [image for image in images if None in self._select_linear_ranges(image)]
        if not images:
            return self
        mapping = self if self.curves else self._fit_curves(images)
        gains = [mapping._compute_unit_gain(image) for image in images]
        extents_by_channel = zip(*(image.extents for image in images), strict=True)
        exposures = (
            _extend_bounds(
                bounds, list(map(Exposure.from_extent, extents, gains, strict=True)), curve
            )
            for bounds, extents, curve in zip(
                mapping.exposures, extents_by_channel, mapping.curves, strict=True
            )
        )
        return replace(mapping, exposures=tuple(exposures))

    def _fit_curves(self, images: Sequence[ImageIntensities]) -> IntensityMapping:
        mapping = replace(self, exposures=(None,) * len(images[0].extents))
        if self.linear_ranges:
            ranges = self.linear_ranges[-1]
            curves = tuple(ToneCurve(*value_range, 0, _RESERVED_LEVELS) for value_range in ranges)
            return replace(mapping, curves=curves)
        sample_type = max((image.sample_type for image in images), key=SAMPLE_TYPES.index)
        rows = [image.extents for image in images if image.sample_type == sample_type]
        white_level = _infer_white_level([extent for extents in rows for extent in extents])
        curves = tuple(
            _fit_curve(extents, sample_type, white_level) for extents in zip(*rows, strict=True)
        )
        return replace(mapping, sample_type=sample_type, white_level=white_level, curves=curves)

    def _compute_unit_gain(self, image: ImageIntensities) -> float:
        """Return the factor from the units of `image` to those of the curves.

        Bytes and floats in [0, 1] are fractions of a white level. Other types are sensor counts.
        """
        if image.sample_type == self.sample_type:
            return 1.0
        levels = self.white_level, _infer_white_level(image.extents)
        is_relative = "byte" in (self.sample_type, image.sample_type) or 1 in levels
        return levels[0] / levels[1] if is_relative and all(levels) else 1.0

    def _select_linear_ranges(self, image: ImageIntensities) -> list[ValueRange | None]:
        """Choose among `linear_ranges`. A channel that would be saturated entirely gets None."""
        extents = image.extents

        def contains(value_range: ValueRange, extent: ValueExtent) -> bool:
            return value_range[0] <= extent.low and extent.high <= value_range[1]

        ranges = next(
            (
                ranges
                for ranges in self.linear_ranges
                if all(map(contains, ranges, extents, strict=True))
            ),
            self.linear_ranges[-1],
        )
        if image.sample_type != self.sample_type:
            merged, (lows, highs) = merge_extents(extents), zip(*ranges, strict=True)
            has_bytes = "byte" in (self.sample_type, image.sample_type)
            training_range = None if has_bytes else (min(lows), max(highs))
            if (selected := select_range(merged, training_range)) != training_range:
                return [selected] * len(extents)
        pairs = zip(ranges, extents, strict=True)
        return [None if extent.low > bounds[1] else bounds for bounds, extent in pairs]


def _infer_white_level(extents: Sequence[ValueExtent]) -> float:
    black, white = infer_native_range(merge_extents(extents))
    return white if black == 0 else 0.0


def _fit_curve(extents: Sequence[ValueExtent], sample_type: str, white_level: float) -> ToneCurve:
    """Fit a curve that is linear over `extents`. It is rounded, so that it seldom changes."""
    if not (extents := [extent for extent in extents if not extent.is_empty]):
        return ToneCurve(0.0, white_level or 1.0, 0, _RESERVED_LEVELS)
    lows, highs = [extent.low for extent in extents], [extent.high for extent in extents]
    typical_low = float(np.quantile(lows, 1 - _TYPICAL_QUANTILE, method="higher"))
    typical_high = float(np.quantile(highs, _TYPICAL_QUANTILE, method="lower"))
    low = min(lows)
    high = min(max(highs), low + _MAX_SPAN_RATIO * (typical_high - low))
    if typical_low < high:
        low = max(low, high - _MAX_SPAN_RATIO * (high - typical_low))
    if low < 0 or 0 < high - low < _MIN_RELATIVE_SPAN * high:
        return ToneCurve(*round_outward(low, high), _RESERVED_LEVELS, _RESERVED_LEVELS)
    maximum = _TYPE_MAXIMA.get(sample_type, 0.0)
    if high <= maximum < 2 * high:
        return ToneCurve(0.0, maximum)
    return ToneCurve(*round_outward(0.0, high), 0, _RESERVED_LEVELS)


def _extend_bounds(
    bounds: ExposureBounds | None, exposures: Sequence[Exposure], curve: ToneCurve
) -> ExposureBounds | None:
    """Add `exposures` to `bounds`.

    One that `curve` would leave without contrast is recorded at the limit of the curve's range, so
    that its image is corrected to that limit.
    """
    min_high, max_high = (ratio * curve.white for ratio in _DISPLAYABLE_RATIOS)
    max_high = max_high if curve.shoulder_levels else curve.white

    def compute_limiting_gain(exposure: Exposure) -> float:
        return _compute_clamping_gain(exposure.high, min_high, max_high)

    def merge_exposures(items: Sequence[Exposure]) -> ExposureBounds | None:
        columns = list(zip(*(bounds or ()), *items, strict=True))
        return (Exposure(*map(min, columns)), Exposure(*map(max, columns))) if columns else None

    exposures = [exposure for exposure in exposures if any(exposure)]
    inner_bounds = merge_exposures([e for e in exposures if compute_limiting_gain(e) == 1])
    if inner_bounds:
        gains = [
            statistics.median([1, compute_limiting_gain(e), _estimate_gain(e, inner_bounds)])
            for e in exposures
        ]
        pairs = zip(exposures, gains, strict=True)
        exposures = [Exposure(*(gain * value for value in exposure)) for exposure, gain in pairs]
    return merge_exposures(exposures)


def _compute_clamping_gain(value: float, minimum: float, maximum: float) -> float:
    """Return the factor that clamps `value`; 1 unless `value` and `maximum` are positive."""
    return min(max(value, minimum), maximum) / value if value > 0 and maximum > 0 else 1.0


def _estimate_gain(exposure: Exposure, bounds: ExposureBounds) -> float:
    """Estimate the factor that brings an image to the nearest training exposure.

    A change of exposure scales the black level, the span and the noise alike, whereas content
    changes only some of them: an empty field has a small span, and an artifact a large one.
    """
    lower, upper = bounds
    low_gain, _, span_gain, noise_gain, _ = map(
        _compute_clamping_gain, exposure, lower, upper, strict=True
    )
    is_above = exposure.low > upper.high + _DISJOINT_MARGIN * abs(upper.high)
    is_below = exposure.high < lower.low - _DISJOINT_MARGIN * abs(lower.low)
    if is_above or is_below:
        return statistics.median([low_gain, span_gain, noise_gain])
    # Smooth content has little span and little noise, so only the black level confirms a gain > 1.
    confirmed_gain = min(low_gain, noise_gain) if span_gain < 1 else low_gain
    return statistics.median([1.0, span_gain, confirmed_gain])


def _correct_exposure(
    curve: ToneCurve, exposure: Exposure, bounds: ExposureBounds | None
) -> ToneCurve:
    """Return `curve`, preceded by the gain and offset that bring `exposure` within `bounds`."""
    if not (bounds and any(exposure)):
        return curve
    (lower, upper), gain = bounds, _estimate_gain(exposure, bounds)
    # The median of three estimates, so that neither a dark nor a bright region decides alone.
    levels = gain * np.array([exposure.low, exposure.median, exposure.high])
    targets = levels.clip([lower.low, lower.low, lower.high], [upper.low, upper.high, upper.high])
    offset = float(np.median(targets - levels))
    largest_change = np.abs(levels + offset - levels / gain).max()
    if largest_change <= _EXPOSURE_TOLERANCE * gain * exposure.span:
        return curve
    return curve.prepend_affine(gain, offset)
