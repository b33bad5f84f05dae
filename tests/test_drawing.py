import tracemalloc

import numpy as np
import pytest
from scipy import ndimage

from sightword import drawing
from sightword.images.color import get_class_color
from sightword.images.geometry import Region

RED = (255, 0, 0)


def make_gray_image(width, height):
    return np.broadcast_to(np.uint8(100), (height, width, 3)).copy()


def test_overlay_tints_by_class_and_skips_unlabeled_pixels():
    pixels, labels = (
        make_gray_image(600, 300),
        np.repeat([[0, 2, -1]], 200, axis=1).repeat(300, axis=0),
    )
    canvas = drawing.overlay(pixels, labels, ["a", "b", "c"], legend=False)
    assert canvas.shape == pixels.shape and (pixels == 100).all()
    for x, index in ((100, 0), (300, 2)):
        np.testing.assert_allclose(canvas[150, x], np.add(get_class_color(index), 100) / 2, atol=1)
    assert (canvas[:, 400:] == 100).all()

    legend = drawing.overlay(pixels, labels, ["a", "b", "c"])[300:]
    is_in_legend = [(legend == get_class_color(index)).all(axis=2).any() for index in range(3)]
    assert is_in_legend == [True, False, True]


def test_overlay_background_class_is_not_tinted():
    labels = np.repeat([[0, 1]], 300, axis=1).repeat(300, axis=0)
    canvas = drawing.overlay(
        make_gray_image(600, 300), labels, ["background", "cell"], legend=False
    )
    assert (canvas[:, :300] == 100).all() and (canvas[:, 300:] != 100).any(axis=2).all()


def test_draw_boxes_downscaled_image_scales_coordinates():
    canvas = drawing.draw_boxes(
        make_gray_image(600, 400), [(1000, 500, 3000, 2000)], [""], [RED], size=(6000, 4000)
    )
    ys, xs = np.nonzero((canvas == RED).all(axis=2))
    np.testing.assert_allclose(
        [xs.min(), ys.min(), xs.max(), ys.max()], [100, 50, 300, 200], atol=2
    )
    assert (canvas[60:190, 110:290] == 100).all()


def test_draw_regions_polygon_is_tinted_only_inside():
    triangle = Region.from_polygons([[0, 0, 500, 0, 0, 500]])
    canvas = drawing.draw_regions(make_gray_image(500, 500), [triangle], [""], [RED])
    assert canvas[100, 100, 0] > 120 and (canvas[400, 400] == 100).all()


def test_draw_boxes_captions_in_any_script_are_distinct():
    names = [
        "e",
        "é",
        "è",
        "猫",
        "犬",
        "корова",
        "بقرة",
        "🐄",
        "🐑",
        "a\nb",
        "\x00",
        "\udcff",
        "x" * 999,
    ]
    canvas = {
        drawing.draw_boxes(make_gray_image(9, 9), [(1, 1, 8, 8)], [n], [RED]).tobytes()
        for n in names
    }
    assert len(canvas) == len(names)


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (1, 5000), (3, 2)])
def test_drawing_extreme_sizes_and_many_classes_has_bounded_size(size):
    labels = np.arange(size[0] * size[1]).reshape(size[::-1]) % 200
    regions = [Region.from_image_size(size), Region.from_mask(labels >= 0)]
    for canvas in (
        drawing.overlay(make_gray_image(*size), labels, [f"class {n}" for n in range(200)]),
        drawing.draw_regions(make_gray_image(*size), regions, ["a", "b"], [RED] * 2),
    ):
        assert canvas.dtype == np.uint8 and 480 <= max(canvas.shape) < 4000


def test_overlay_100_megapixels_uses_little_memory():
    pixels, labels = np.zeros((8000, 12500, 3), np.uint8), np.zeros((8000, 12500), np.int16)
    tracemalloc.start()
    canvas = drawing.overlay(pixels, labels, ["a"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert canvas.shape[1] == drawing.MAX_SIDE_PIXELS and peak < 150e6


def test_draw_outlines_hundreds_of_small_objects_stay_visible():
    y, x = np.ogrid[-6:6, -6:6]
    disk = np.hypot(x + 0.5, y + 0.5) < 6
    disks = [Region.from_mask(disk, (x, y)) for x in range(0, 240, 12) for y in range(0, 120, 12)]
    canvas = drawing.draw_outlines(
        make_gray_image(240, 120), disks, ["nucleus 0.9"] * 200, [RED] * 200
    )
    is_red = (canvas == RED).all(axis=2)
    assert 0.05 < is_red.mean() < 0.2 and (canvas[~is_red] == 100).all()
    assert ndimage.label(ndimage.binary_fill_holes(is_red[:40, :40]) & ~is_red[:40, :40])[1] == 1


@pytest.mark.parametrize("draw", [drawing.draw_regions, drawing.draw_outlines])
def test_draw_point_is_a_visible_dot_at_its_pixel(draw):
    canvas = draw(make_gray_image(600, 300), [Region.from_point((200, 100))], [""], [RED])
    pixels = np.argwhere((canvas == RED).all(axis=2))
    assert canvas.shape == (300, 600, 3) and 25 < len(pixels) < 100
    np.testing.assert_allclose(pixels.mean(axis=0), (100, 200), atol=0.5)
