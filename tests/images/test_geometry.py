import numpy as np
import pytest
from pycocotools import mask as coco
from skimage.measure import points_in_poly

from sightword.images.geometry import Region, compute_box_iou, compute_region_iou, paint_regions
from sightword.runtime.errors import RegionError


@pytest.mark.parametrize("seed", range(10))
def test_compute_coverage_equals_mean_of_upscaled_mask(seed):
    rng = np.random.default_rng(seed)
    mask = np.zeros((23, 31), bool)
    mask[3:19, 5:28] = rng.random((16, 23)) < 0.5
    rows, columns = rng.integers(1, 9, 2)
    upscaled = np.kron(mask, np.ones((rows, columns)))
    expected = upscaled.reshape(rows, 23, columns, 31).mean(axis=(1, 3))
    assert Region.from_mask(mask).compute_coverage(
        (0, 0, 31, 23), (rows, columns)
    ) == pytest.approx(expected, abs=1e-6)


def test_region_box_polygon_and_mask_of_same_pixels_agree():
    mask = np.zeros((40, 50), bool)
    mask[5:30, 10:45] = True
    polygon = Region.from_polygons([[10, 5, 45, 5, 45, 30, 10, 30]])
    regions = [Region.from_box((10, 5, 45, 30)), polygon, Region.from_mask(mask)]
    assert {(region.box, region.area, region.digest) for region in regions} == {
        ((10, 5, 45, 30), 875, regions[0].digest)
    }


@pytest.mark.parametrize("seed", range(5))
def test_region_clipped_polygon_contains_pixels_with_centers_inside(seed):
    corners = np.array([[-20, 10], [90, -15], [60, 95]]) + np.random.default_rng(seed).uniform(
        -9, 9, (3, 2)
    )
    region = Region.from_polygons([corners]).clip((70, 60))
    rasterized = np.zeros((60, 70), bool)
    x0, y0, x1, y1 = region.box
    rasterized[y0:y1, x0:x1] = region.mask()
    centers = np.indices((60, 70))[::-1].reshape(2, -1).T + 0.5
    assert np.mean(rasterized.ravel() != points_in_poly(centers, corners)) < 0.01


@pytest.mark.parametrize(
    "box", [(5, 5, 5, 9), (9, 1, 2, 4), (0, 0, np.nan, 3), (1, 2, 3), "abcd", (0, 0, 1e12, 4)]
)
def test_from_box_malformed_input_raises_region_error(box):
    with pytest.raises(RegionError):
        Region.from_box(box)


def test_compute_box_iou_with_crowds_equals_pycocotools():
    rng = np.random.default_rng(0)
    xywh = rng.uniform(1, 20, (2, 30, 4))
    xyxy = np.dstack([xywh[..., :2], xywh[..., :2] + xywh[..., 2:]])
    is_crowd = rng.random(30) < 0.3
    expected = coco.iou(*xywh, is_crowd.astype(np.uint8))
    assert compute_box_iou(*xyxy, is_crowd) == pytest.approx(expected)


def test_compute_region_iou_uses_masks_only_if_both_regions_have_one():
    diagonal = Region.from_mask(np.eye(4, dtype=bool))
    shifted = Region.from_mask(np.eye(4, dtype=bool), (1, 1))
    assert compute_region_iou(diagonal, shifted) == 3 / 5
    assert compute_region_iou(diagonal, Region(shifted.box)) == 9 / 23
    assert compute_region_iou(diagonal, Region((4, 0, 8, 4))) == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [2, 2, 2, 2, 0, 0]),
        ({"smallest_on_top": True}, [2, 2, 1, 1, 0, 0]),
        ({"smallest_on_top": True, "origin": (3, 1)}, [1, 0, 0, 0, 0, 0]),
        ({"smallest_on_top": True, "image_size": (12, 2)}, [2, 1, 0, 0, 0, 0]),
    ],
)
def test_paint_regions_overlapping_boxes_follow_order_origin_and_scale(options, expected):
    label_map = np.zeros((1, 6), int)
    paint_regions(label_map, [(Region((2, 0, 4, 2)), 1), (Region((-3, 0, 4, 2)), 2)], **options)
    assert label_map.tolist() == [expected]
