"""The outline of a mask whose foreground is faint, or larger than its box."""

import numpy as np
import pytest

from sightword.tasks.detection.instance_masks import MaskAssembler, build_image_region
from sightword.tasks.detection.postprocessing import DensePredictions, ScoredBoxes

BOX = np.array([5.0, 5, 15, 15])  # in cells of 12 pixels, on a grid of 20 x 20
RADII = np.hypot(*(np.indices((240, 240)) - 119.5))  # in pixels, from the center of BOX


def build_mask(foreground):
    foreground = foreground.astype(np.float32)
    coarse = foreground.reshape(40, 6, 40, 6).mean(axis=(1, 3))
    predictions = DensePredictions(
        np.tile(BOX, (40, 40, 1)), np.ones((40, 40, 4)), coarse, np.ones((40, 40, 1))
    )
    candidates = ScoredBoxes(BOX[None], np.zeros(1, int), np.ones(1))
    mask = MaskAssembler(predictions, foreground, candidates).build_mask(0)
    return build_image_region(BOX, mask, 0.0, np.full(2, 12.0), np.zeros(2), (240, 240)).mask()


@pytest.mark.parametrize("radius", [63, 66, 80, 200])
def test_build_mask_disc_larger_than_box_is_not_cut_flat(radius):
    mask = build_mask(radius > RADII)
    assert mask.mean() == pytest.approx(np.pi / 4, abs=0.02)
    assert max(side.mean() for side in (mask[0], mask[-1], mask[:, 0], mask[:, -1])) < 0.2


def test_build_mask_rectangle_keeps_its_corners():
    assert build_mask(np.pad(np.ones((124, 124)), 58)).mean() > 0.98


def test_build_mask_faint_foreground_keeps_its_area():
    assert build_mask(0.4 * (RADII < 40) + 0.2 * (RADII < 5)).sum() == pytest.approx(
        np.pi * 40**2, rel=0.02
    )
