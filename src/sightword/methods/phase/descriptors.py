"""Illumination-invariant descriptors of a gray crop, for each variant of the `phase` setting."""

import cv2
import numpy as np

from sightword.classifiers.scoring import l2_normalize

_SIDE = 64  # pixels
# (width, height) in pixels
CROP_SIZES = {
    "both": (_SIDE, _SIDE),
    "local": (_SIDE, _SIDE),
    "global": (64, 32),
    "none": (64, 32),
}

_LOG_OFFSET = 2.0  # gray levels added before the logarithm
_GRADIENT_FLOOR = 0.03  # log intensity change over two pixels below which edges are attenuated
_CONSTANT_FEATURE = 0.01  # appended to each descriptor, so that a uniform image has a direction

# Global phase is low-passed to 18 cycles per crop: finer detail is not aligned between images.
_FREQUENCY_X, _FREQUENCY_Y = np.meshgrid(
    np.arange(_SIDE // 2 + 1), np.fft.fftfreq(_SIDE, 1 / _SIDE)
)
_FREQUENCY = np.hypot(_FREQUENCY_X, _FREQUENCY_Y)
_LOWPASS_GAIN = np.exp(-0.5 * (_FREQUENCY / 14) ** 2) * (_FREQUENCY < 18)
# Excludes the DC term, and coefficients that are complex conjugates of others.
_COEFFICIENT_MASK = (_LOWPASS_GAIN > 0) & ((_FREQUENCY_X > 0) | (_FREQUENCY_Y > 0))
_GLOBAL_ENERGY = 0.7  # squared norm of the global phase features, before the final normalization

# Angular harmonics of the gradient direction: (order, bins per side, blur sigma, squared norm).
# Order 1 encodes an edge's signed direction, 2 its orientation, and 4 its orientation modulo 90°.
_HARMONICS = ((1, 8, 2.0, 0.2), (2, 16, 1.0, 1.0), (4, 8, 2.0, 0.25))


def compute_crop_descriptor(gray: np.ndarray, variant: str) -> np.ndarray:
    """Return the unit vector of a float32 `gray` crop whose size is `CROP_SIZES[variant]`."""
    if variant == "none":
        blocks = [gray.ravel()]
    elif variant == "global":
        blocks = [compute_phase_image(gray, variant).ravel()]
    else:
        log_intensity = _compute_log_intensity(gray)
        blocks = _compute_local_phase(log_intensity)
        if variant == "both":
            # By Parseval's theorem, these have the same distances as the low-passed phase images.
            spectrum = _compute_phase_spectrum(log_intensity) * _LOWPASS_GAIN
            blocks.append(_normalize_energy(spectrum[_COEFFICIENT_MASK], _GLOBAL_ENERGY))
    return l2_normalize(np.concatenate([*blocks, [_CONSTANT_FEATURE]]))


def compute_phase_image(gray: np.ndarray, variant: str) -> np.ndarray:
    """Return the phase-only reconstruction of `gray`, low-passed unless `variant` is "global"."""
    if variant == "global":
        return np.fft.irfft2(_compute_phase_spectrum(gray), gray.shape)
    spectrum = _compute_phase_spectrum(_compute_log_intensity(gray))
    return np.fft.irfft2(spectrum * _LOWPASS_GAIN, gray.shape)


def _compute_log_intensity(gray: np.ndarray) -> np.ndarray:
    """Turn multiplicative illumination into an additive term, mostly of low frequency."""
    return np.log((gray + _LOG_OFFSET) / (gray.max() + _LOG_OFFSET))


def _compute_phase_spectrum(image: np.ndarray) -> np.ndarray:
    spectrum = np.fft.rfft2(image.astype(np.float64) - image.mean(dtype=np.float64))
    return spectrum / np.maximum(np.abs(spectrum), 0.01)  # phase is undefined at zero magnitude


def _compute_local_phase(log_intensity: np.ndarray) -> list[np.ndarray]:
    """Return a feature block for each of `_HARMONICS`.

    The gradient is divided by its local amplitude, so that a shadow affects only its own edge.
    """
    smoothed = cv2.GaussianBlur(log_intensity, (0, 0), 0.7)
    dx, dy = (cv2.Sobel(smoothed, -1, *order, ksize=1) for order in ((1, 0), (0, 1)))
    energy = dx**2 + dy**2
    magnitude = np.sqrt(energy) + 1e-9
    weight = magnitude / np.sqrt(cv2.GaussianBlur(energy, (0, 0), 2) + _GRADIENT_FLOOR**2)
    phasors = {1: (dx + 1j * dy) / magnitude}
    phasors[2] = phasors[1] * phasors[1]
    phasors[4] = phasors[2] * phasors[2]
    blocks = []
    for order, bin_count, sigma, block_energy in _HARMONICS:
        field = (phasors[order] * weight).view(np.float32).reshape(*log_intensity.shape, 2)
        blurred = cv2.GaussianBlur(field, (0, 0), sigma)
        pooled = cv2.resize(blurred, (bin_count, bin_count), interpolation=cv2.INTER_AREA)
        # Most images are biased toward horizontal edges, which would make unrelated ones similar.
        blocks.append(_normalize_energy((pooled - pooled.mean(axis=(0, 1))).ravel(), block_energy))
    return blocks


def _normalize_energy(values: np.ndarray, energy: float) -> np.ndarray:
    """View `values` as reals, scaled to squared norm `energy`, or less if they are near zero."""
    return values.view(values.real.dtype) * (energy**0.5 / max(float(np.linalg.norm(values)), 0.1))
