"""Finding the samples and pixels that a file marks as holding no data."""

import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation

import numpy as np

# Float samples of this magnitude are fill values, such as ±FLT_MAX, whether or not a tag says so.
_MIN_FILL_MAGNITUDE = 3.4e38
_MIN_ROUNDED_DIGITS = 6  # the precision of C's %g; a shorter number is taken as exact
_FLOAT_TOLERANCE = 4 * float(np.finfo(np.float32).eps)  # relative, as in GDAL


def find_nodata_samples(values: np.ndarray, nodata_values: Sequence[str | None]) -> np.ndarray:
    """Mark the samples that equal their band's nodata value, or are not finite.

    Args:
        values: Shape (height, width, bands).
        nodata_values: The text of each band's nodata value, or None for a band without one. The
            last entry also applies to all further bands.

    Returns:
        Boolean, with the shape of `values`.
    """
    is_nodata = np.zeros(values.shape, bool)
    for index in range(values.shape[2]):
        band = values[..., index]
        if values.dtype.kind == "f":
            limit = min(_MIN_FILL_MAGNITUDE, float(np.finfo(values.dtype).max))
            is_nodata[..., index] = ~(abs(band) < limit)
        text = nodata_values[min(index, len(nodata_values) - 1)] if nodata_values else None
        if text and (bounds := _parse_bounds(text, values.dtype)):
            is_nodata[..., index] |= (bounds[0] <= band) & (band <= bounds[1])
    return is_nodata


def find_valid_pixels(values: np.ndarray) -> np.ndarray | None:
    """Return a mask that is False where all bands are masked or not finite; None without any."""
    if values.dtype.kind != "f" and not np.ma.is_masked(values):
        return None
    bands = np.atleast_3d(values)
    is_nodata = find_nodata_samples(np.ma.getdata(bands), ()) | np.ma.getmaskarray(bands)
    is_valid = ~is_nodata.all(axis=2)
    return None if is_valid.all() else is_valid


def mask_nodata(
    values: np.ndarray, is_nodata: np.ndarray, is_valid: np.ndarray | None
) -> np.ndarray:
    """Return `values` as a masked array, or unchanged if all its samples are valid.

    Args:
        values: Shape (height, width, bands).
        is_nodata: The result of `find_nodata_samples`. It is ignored for unsigned samples, where
            0 or the maximum in only some bands is a dark or saturated measurement.
        is_valid: Shape (height, width), or None if no pixel is nodata in all bands.
    """
    if values.dtype.kind in "if" and is_nodata.shape == values.shape and is_nodata.any():
        mask = is_nodata if is_valid is None else is_nodata | ~is_valid[..., None]
        return np.ma.MaskedArray(values, mask)
    if is_valid is None:
        return values
    return np.ma.MaskedArray(values, np.broadcast_to(~is_valid[..., None], values.shape))


def _parse_bounds(text: str, dtype: np.dtype) -> tuple[np.float64, np.float64] | None:
    """Return the interval of the samples that `text` denotes; None if it is no finite number."""
    try:
        number = Decimal(re.sub(r"[\s\0]", "", text).replace(",", "."))
    except InvalidOperation:  # such as MSVC's "-1.#INF"
        return None
    if not (number.is_finite() and np.isfinite(value := float(number))):
        return None
    _, digits, exponent = number.as_tuple()
    tolerance = 10.0 ** int(exponent) / 2 if len(digits) >= _MIN_ROUNDED_DIGITS and exponent else 0
    if dtype.kind == "f":
        tolerance = max(tolerance, abs(value) * _FLOAT_TOLERANCE)
    return np.float64(value - tolerance), np.float64(value + tolerance)
