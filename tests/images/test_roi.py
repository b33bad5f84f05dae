"""The forms of a region of interest."""

import numpy as np
import pytest
from PIL import Image

from sightword.images import Picture
from sightword.images.roi import select_roi
from sightword.runtime.errors import RegionError

IMAGE = Picture(np.zeros((30, 40, 3), np.uint8))


def test_select_roi_every_form_gives_same_pixels(tmp_path):
    expected = np.zeros((30, 40), bool)
    expected[5:20, 10:35] = True
    Image.fromarray(expected).save(path := tmp_path / "roi.png")
    corners = [(10, 5), (35, 5), (35, 20), (10, 20)]
    boxes = [(10, 5, 35, 20), np.array([10.0, 5, 35, 20]), [(10, 5), (35, 20)]]
    polygons = [corners, np.ravel(corners), np.array(corners, np.int32)[:, None]]
    masks = [expected, expected * np.uint8(255), expected.tolist(), path, str(path)]
    for roi in [*boxes, *polygons, *masks, Image.fromarray(expected)]:
        assert (select_roi(IMAGE, roi).rasterize((0, 0, 40, 30)) == expected).all()


@pytest.mark.parametrize(
    ("roi", "cause"),
    [
        (5, "a box, a polygon or a mask, got 5"),
        ([(1, 2), (3,)], "ragged"),
        ((9, 9, 3, 3), "empty"),
        ((1, 2, 3), "three or more points"),
        ((50, 50, 60, 60), "outside"),
        (np.ones((9, 9), bool), "9×9"),
    ],
)
def test_select_roi_invalid_value_error_states_cause(roi, cause):
    with pytest.raises(RegionError, match=cause):
        select_roi(IMAGE, roi)
