"""Converting the lengths, durations and channel names in metadata, as files spell them."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from sightword.images.georeference import Georeference
from sightword.images.metadata import METERS_PER_UNIT, MICROMETER, PixelSize

# What parsing corrupt metadata raises. Such metadata is ignored, as it is by image viewers.
PARSE_ERRORS = (ArithmeticError, LookupError, SyntaxError, TypeError, ValueError)

_SECONDS_PER_UNIT = {
    **{"ps": 1e-12, "ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "msec": 1e-3},
    **{"millisecond": 1e-3, "s": 1.0, "sec": 1.0, "second": 1.0, "min": 60.0, "minute": 60.0},
    **{"h": 3600.0, "hr": 3600.0, "hour": 3600.0, "d": 86400.0, "day": 86400.0},
}
_UNIT_SPELLINGS = {
    MICROMETER: r"[uµμ]m|microns?|micromet(er|re)s?",
    "nm": r"nm|nanomet(er|re)s?",
    "mm": r"millimet(er|re)s?",
    "cm": r"cm|centimet(er|re)s?",
    "m": r"met(er|re)s?",
    "in": r"inch(es)?",
    "": r"pixels?|px|reference frame",
}
# Programs write these into any image, and ImageJ keeps them as if they were a calibration.
_DEFAULT_DPI_VALUES = (72, 75, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 400, 600, 1200)
# Automatically generated channel names: a position, Bio-Formats' slice label or the file's name.
_NUMBERED_NAME = re.compile(r"(?:c|ch|channel|band)?[\s_:-]*(?:\d+:)?(\d{0,2})", re.I)
_GENERATED_NAME = re.compile(r".*\bc:\d+.*|.*\.[a-z]\w{1,3}", re.I)


def clean_channel_names(raw_names: Iterable[Any]) -> tuple[str, ...]:
    """Return `raw_names` as stripped strings, or () if they tell no more than their positions."""
    stripped = (str(name or "").split("\n")[0].strip() for name in raw_names)
    names = tuple("" if _GENERATED_NAME.fullmatch(name) else name for name in stripped)
    if len(names) > len(set(names)) == 1:
        return ()
    matches = [match for name in names if (match := _NUMBERED_NAME.fullmatch(name))]
    offsets = {int(match[1]) - index for index, match in enumerate(matches) if match[1]}
    is_positional = len(names) == 1 or offsets in (set(), {0}, {1})
    return () if len(matches) == len(names) and is_positional else names


def parse_magnitude(value: Any) -> float | None:
    """Return the absolute value of a finite, nonzero number, or else None."""
    with suppress(TypeError, ValueError):
        return abs(float(value)) if 0 < abs(float(value)) < math.inf else None
    return None


def parse_seconds(value: Any, unit: str) -> float | None:
    """Convert `value` from the time `unit` to seconds. Return None if either is invalid."""
    unit = _unescape(unit).lower()
    factor = _SECONDS_PER_UNIT.get(unit) or _SECONDS_PER_UNIT.get(unit.removesuffix("s"))
    with suppress(TypeError, ValueError):
        return float(value) * factor if factor and math.isfinite(float(value)) else None
    return None


def convert_length(length: float, source_unit: str, target_unit: str) -> float | None:
    """Convert `length` from a unit as spelled in a file. Return None for incompatible units."""
    if (source_unit := _normalize_unit(source_unit)) == target_unit:
        return length
    if not {source_unit, target_unit} <= set(METERS_PER_UNIT):
        return None
    return length * METERS_PER_UNIT[source_unit] / METERS_PER_UNIT[target_unit]


def make_pixel_size(
    width: Any, height: Any, x_unit: str = MICROMETER, y_unit: str | None = None
) -> PixelSize | None:
    """Build a pixel size in `x_unit` from values as a file states them.

    Args:
        width: A number or its text, in `x_unit`.
        height: Likewise, in `y_unit`.
        x_unit: Any spelling of a unit.
        y_unit: Defaults to `x_unit`.

    Returns:
        None for a side that is not a positive number, for pixel units and for a default DPI.
    """
    try:
        unit, width = _normalize_unit(x_unit), float(width)
        height = convert_length(float(height), y_unit or x_unit, unit)
    except TypeError, ValueError:
        return None
    if not (unit and height and all(0 < side < math.inf for side in (width, height))):
        return None
    if unit in ("in", "cm") and width == height:
        dpi = METERS_PER_UNIT["in"] / (width * METERS_PER_UNIT[unit])
        if any(math.isclose(dpi, default, rel_tol=1e-3) for default in _DEFAULT_DPI_VALUES):
            return None
    return PixelSize(width, height, unit)


def compute_ground_pixel_size(
    georeference: Georeference, size: tuple[int, int]
) -> PixelSize | None:
    """Return the pixel size at the center of a map whose width and height are `size`."""
    return make_pixel_size(*georeference.compute_ground_size(size[0] / 2, size[1] / 2))


def _unescape(spelling: str) -> str:
    """Decode ImageJ's escapes, and replace the angstrom sign with the letter."""
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), str(spelling))
    return unicodedata.normalize("NFC", text).strip()


def _normalize_unit(spelling: str) -> str:
    text = _unescape(spelling)
    units = (unit for unit, pattern in _UNIT_SPELLINGS.items() if re.fullmatch(pattern, text, re.I))
    return next(units, text)
