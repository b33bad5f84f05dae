"""The filter bank, the nearest-word search and the dense histograms."""

import cv2
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist
from skimage import data

from sightword.methods.words.dictionary import (
    WINDOW_SIZES,
    WORD_GROUP_COUNT,
    WordMapper,
    compute_local_histograms,
    fit_dictionary,
)
from sightword.methods.words.filters import apply_filter_bank


def test_filter_bank_subsampled_matches_scipy_at_full_resolution():
    image = data.chelsea()
    lab = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2Lab).astype(float))
    expected = [ndimage.gaussian_filter(plane, s) for s in (1, 2, 4) for plane in lab]
    expected += [ndimage.gaussian_laplace(lab[0], s, truncate=6) for s in (1, 2, 4, 8)]
    expected += [
        ndimage.gaussian_filter(lab[0], s, order) for s in (2, 4) for order in ((0, 1), (1, 0))
    ]
    inner = np.s_[20:-20, 20:-20]
    for actual, reference in zip(apply_filter_bank(image), expected, strict=True):
        assert (
            np.std((actual - reference[::2, ::2])[inner]) < 0.06 * reference[::2, ::2][inner].std()
        )


@pytest.mark.slow
def test_word_mapper_approximate_search_almost_always_finds_nearest_word():
    dictionary = fit_dictionary([data.chelsea(), data.coffee(), data.rocket()], 1200, seed=0)
    image = data.astronaut()[:200, :300]
    responses = apply_filter_bank(image).reshape(17, -1).T
    points = (responses - dictionary["mean"]) / dictionary["deviation"]
    exact = cdist(points, dictionary["centres"]).argmin(axis=1)
    assert np.mean(WordMapper(dictionary)(image).ravel() == exact) > 0.95


def test_local_histograms_equal_direct_count_per_window():
    group_map = np.random.default_rng(0).integers(0, WORD_GROUP_COUNT, (4 * 40, 4 * 45))
    histograms = compute_local_histograms(group_map).reshape(
        40, 45, len(WINDOW_SIZES), WORD_GROUP_COUNT
    )
    for row, column in ((0, 0), (20, 30), (39, 7)):
        for index, side in enumerate(WINDOW_SIZES):
            ys, xs = (
                slice(4 * max(center - side // 2, 0), 4 * (center + side // 2 + 1))
                for center in (row, column)
            )
            window = group_map[ys, xs].ravel()
            expected = np.sqrt(np.bincount(window, minlength=WORD_GROUP_COUNT) / len(window))
            assert histograms[row, column, index] == pytest.approx(expected, abs=1e-5)
