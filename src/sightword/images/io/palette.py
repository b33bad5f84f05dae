"""Distinguishing a display lookup table (LUT) over intensities from a palette of real colors."""

import numpy as np

_LUT_LENGTH = 256
# The summed steps between successive entries, over red, green and blue, in units of the full range.
# It is 6 for a full hue circle, and over 25 for the palette of a photo.
_MAX_LUT_VARIATION = 18
_MAX_LUT_REPEATS = 64  # entries of one color; the padding of a short palette has more
_MAX_RAMP_ERROR = 1.5  # 8-bit levels, for rounding


def is_display_lut(colors: np.ndarray, is_from_microscopy_software: bool) -> bool:
    """Return whether the indices of a palette image are intensities.

    Args:
        colors: The palette, uint8 with shape (entries, 3).
        is_from_microscopy_software: Whether a program such as ImageJ wrote the file. Any smooth
            color map then counts; otherwise only a linear ramp from black does.
    """
    if len(colors) != _LUT_LENGTH:
        return False
    if is_from_microscopy_software:
        variation = abs(np.diff(colors.astype(int), axis=0)).sum() / 255
        repeat_count = np.unique(colors, axis=0, return_counts=True)[1].max()
        if variation <= _MAX_LUT_VARIATION and repeat_count <= _MAX_LUT_REPEATS:
            return True
    error = abs(colors - np.linspace(0, colors[-1], _LUT_LENGTH)).max()
    return bool(colors[-1].max() > _MAX_LUT_REPEATS and error <= _MAX_RAMP_ERROR)
