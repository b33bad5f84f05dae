"""The content search and the spectral slopes, against closed forms and invariances."""

import cv2
import numpy as np
import pytest
from skimage import data

from sightword.features.spectrum import compute_spectrum, find_content_box
from sightword.images import Picture


def compute_slopes(gray, scale=1):
    return compute_spectrum(Picture(np.ascontiguousarray(gray)), scale).slopes


def test_compute_spectrum_of_white_noise_halves_amplitude_in_each_octave():
    noise = np.random.default_rng(0).integers(0, 256, (768, 768), np.uint8)
    assert compute_slopes(noise)[:3] == pytest.approx(-np.log(2), abs=0.05)


def test_compute_spectrum_after_gain_or_padding_is_unchanged():
    gray = data.coins()[:288]
    padded = np.pad(gray, ((256, 640), (512, 128)), constant_values=255)
    assert compute_slopes(gray // 2) == pytest.approx(compute_slopes(gray), abs=0.01)
    assert compute_slopes(padded)[:3] == pytest.approx(compute_slopes(gray)[:3], abs=0.1)


def test_compute_spectrum_of_enlargement_is_shifted_by_one_octave():
    enlarged = cv2.resize(data.coins(), None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    assert compute_slopes(enlarged)[1:] == pytest.approx(
        compute_slopes(data.coins())[:-1], abs=0.05
    )


@pytest.mark.parametrize("fill", [0, 255])
@pytest.mark.parametrize(("x", "y"), [(0, 0), (1800, 900), (700, 300)])
def test_find_content_box_in_empty_image_covers_content(x, y, fill):
    pixels = np.full((1100, 2000), fill, np.uint8)
    pixels[y : y + 200, x : x + 200] = data.coins()[:200, :200]
    box = find_content_box(Picture(pixels), np.array([200, 200]))
    assert box == pytest.approx((x, y, x + 200, y + 200), abs=25)
