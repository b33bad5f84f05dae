import numpy as np
import pytest

from sightword.features.scale import ScaleConfig, select_region_window
from sightword.images.geometry import compute_box_area, intersect_boxes
from sightword.methods import create_method


@pytest.mark.parametrize("name", ["deep", "words"])
def test_select_region_window_contains_region_and_has_bounded_size(name):
    encoder, rng = create_method(name, {}, 0).encoder, np.random.default_rng(0)
    for _ in range(500):
        size = tuple(np.exp(rng.uniform(0, 9.3, 2)).astype(int).tolist())
        sides = [int(np.exp(rng.uniform(0, np.log(side)))) for side in size]
        x, y = (
            int(rng.integers(image_side - box_side + 1))
            for image_side, box_side in zip(size, sides, strict=True)
        )
        box = (x, y, x + sides[0], y + sides[1])
        scale_config = ScaleConfig(
            bool(rng.integers(2)), max_area=float(np.exp(rng.uniform(8, 18)))
        )
        window = select_region_window(encoder, scale_config, size, box)
        assert intersect_boxes(box, window.box) == box
        assert compute_box_area(intersect_boxes(window.box, (0, 0, *size))) == compute_box_area(
            window.box
        )
        assert (
            window.size[0] * window.size[1]
            <= 1.5 * (encoder.geometry.tile_size * encoder.geometry.patch_size) ** 2
        )
