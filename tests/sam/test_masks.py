"""From SAM's logits to a region, and editing that region to satisfy the prompt."""

import numpy as np
import pytest

from sightword.images.geometry import Region, get_box_size
from sightword.sam.masks import MaskCandidate
from sightword.sam.prompts import Prompt, enforce_points


@pytest.mark.parametrize("window", [(0, 0, 128, 128), (30, 70, 400, 300), (0, 0, 3000, 2000)])
def test_to_region_any_window_aligns_logits_with_pixels(window):
    def make_ellipse_logits(columns, rows):
        y, x = np.ogrid[0.5:rows, 0.5:columns]
        return 30 * (1 - np.hypot((x / columns - 0.6) / 0.3, (y / rows - 0.3) / 0.2))

    logits = make_ellipse_logits(128, 128).astype(np.float32)
    logits[120, 5], logits[38, 77] = 5, -5  # a small island and a small hole
    expected = make_ellipse_logits(*get_box_size(window)) > 0
    for mask in (
        MaskCandidate(logits, 1, window),
        MaskCandidate(logits[8:, 4:].copy(), 1, window, (4, 8)),
    ):
        assert (mask.to_region().rasterize(window) ^ expected).sum() < 0.003 * expected.sum()


def test_enforce_points_random_points_are_all_satisfied():
    rng = np.random.default_rng(0)
    for _ in range(50):
        points = np.column_stack(np.divmod(rng.permutation(40 * 30)[:6], 30))
        region = enforce_points(Region((5, 5, 30, 20)), Prompt(points[:3], points[3:]), (40, 30))
        is_inside = region.rasterize((0, 0, 40, 30))[points[:, 1], points[:, 0]]
        assert is_inside.tolist() == [True] * 3 + [False] * 3
