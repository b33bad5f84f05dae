"""RoI pooling and the prefilter of the sliding window."""

import numpy as np
import pytest

from sightword.tasks.detection.sliding_window import (
    compute_integral_image,
    pool_rois,
    select_top_views,
)


def test_pool_rois_aligned_box_equals_bin_means():
    maps = np.random.default_rng(0).random((14, 20, 3), np.float32)
    pooled = pool_rois(compute_integral_image(maps), np.array([[4, 3, 12, 11]], np.float32), 4, 1)
    assert pooled[0] == pytest.approx(
        maps[1:13, 2:14].reshape(6, 2, 6, 2, 3).mean((1, 3)).reshape(36, 3), abs=1e-4
    )


def test_select_top_views_many_views_marks_top_16():
    values = np.random.default_rng(0).random((5, 200))
    assert (select_top_views(values) == (values.argsort(1).argsort(1) >= 200 - 16)).all()
    assert select_top_views(values[:, :16]).all()
