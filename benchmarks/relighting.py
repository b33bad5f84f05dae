"""Simulated harsh illumination: a crop is mapped onto a bumpy dome, and lit at a grazing angle."""

import cv2
import numpy as np

_SIDE = 64  # pixels


def relight(gray, rng):
    """Add shading, cast shadows and sensor noise to `gray`, a float32 image of 64×64 pixels."""
    y, x = np.mgrid[-1 : 1 : _SIDE * 1j, -1 : 1 : _SIDE * 1j]
    bumps = cv2.GaussianBlur(rng.normal(size=x.shape), (0, 0), 4)
    detail = np.log(gray + 10)  # dark lines are treated as concavities
    detail = cv2.GaussianBlur(detail, (0, 0), 1.2) - cv2.GaussianBlur(detail, (0, 0), 6)
    height = 30 * np.sqrt(1.9 - x**2 - 0.6 * y**2) + rng.uniform(1, 3) * (
        bumps / bumps.std() + 4 * detail
    )
    slant, azimuth = np.radians(rng.uniform(45, 90)), rng.uniform(0, 2 * np.pi)
    light_x, light_y = np.cos(azimuth), np.sin(azimuth)
    gradient_y, gradient_x = np.gradient(height)
    lambertian = np.cos(slant) - np.sin(slant) * (light_x * gradient_x + light_y * gradient_y)
    shading = lambertian.clip(0) / np.sqrt(1 + gradient_x**2 + gradient_y**2)
    is_lit = np.ones(x.shape, bool)
    for step in range(2, _SIDE, 2):
        shift = np.array([[1, 0, -step * light_x], [0, 1, -step * light_y]])
        is_lit &= cv2.warpAffine(height, shift, x.shape) < height + step / np.tan(slant) + 0.5
    irradiance = cv2.GaussianBlur(shading * is_lit, (0, 0), 0.7) + rng.uniform(0.01, 0.1)
    return (gray * irradiance + rng.normal(0, 0.7, x.shape)).round().clip(0, 255).astype(np.float32)
