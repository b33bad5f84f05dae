import cv2
import numpy as np
import pytest

from sightword.datasets import are_scribbles, read_dataset
from sightword.images.geometry import Region

SIZE = (320, 240)


def draw_line(*points, width):
    canvas = np.zeros(SIZE[::-1], np.uint8)
    return Region.from_mask(cv2.polylines(canvas, [np.array(points)], False, 1, width))


def draw_dot(x, y, radius):
    return draw_line((x, y), (x, y), width=2 * radius)


@pytest.mark.parametrize(
    ("regions", "expected"),
    [
        ([draw_line((10, 10), (200, 90), width=1)], True),
        ([draw_line((20, 20), (200, 90), (30, 200), width=16)], True),
        ([draw_line((20, 20), (120, 20), (120, 120), (20, 120), (20, 20), width=5)], True),
        (
            [draw_line((10, 10), (200, 90), width=7), draw_dot(50, 200, 4), draw_dot(90, 200, 4)],
            True,
        ),
        ([draw_dot(30 * n, 50, n) for n in range(1, 10)], False),
        ([draw_dot(160, 120, 50), draw_line((10, 10), (200, 10), width=3)], False),
        ([Region((0, 0, 320, 50))], False),
        ([Region((0, y, 320, y + 5)) for y in range(0, 240, 10)], False),
        ([], False),
    ],
)
def test_are_scribbles_synthetic_regions_need_long_thin_sparse(regions, expected):
    assert are_scribbles(regions, SIZE) is expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "expected"),
    [("msrc9/strokes", True), ("msrc9/train", False), ("msrc21/val", False), ("cracks", False)],
)
def test_are_scribbles_real_labels_match_dataset_type(shared_data, data, expected):
    opened = (sample.open() for sample in read_dataset(shared_data / data).samples)
    assert {are_scribbles([a.region for a in labels], p.size) for p, labels in opened} == {expected}
