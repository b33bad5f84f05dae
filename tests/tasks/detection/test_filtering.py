"""Detections in nodata and in regions of interest."""

import numpy as np
import scenes
import tifffile

import sightword
from sightword.images.geometry import Region
from sightword.tasks.detection import Detection
from sightword.tasks.detection.filtering import clip_to_valid_pixels, select_in_roi

GDAL_NODATA_TAG = 42113


def make_square(x, y, side=10):
    return Detection((x, y, x + side, y + side), "a", None, 1.0, np.ones((side, side), bool))


def test_clip_to_valid_pixels_trims_rim_and_drops_mostly_nodata():
    is_valid = np.ones((40, 40), bool)
    is_valid[20:] = False
    detections = [make_square(0, y) for y in (0, 13, 17, 25)]
    clipped = clip_to_valid_pixels(detections, is_valid)
    assert [(d.box, d.area) for d in clipped] == [((0, 0, 10, 10), 100), ((0, 13, 10, 20), 70)]


def test_select_in_roi_complementary_regions_partition_detections():
    rng = np.random.default_rng(0)
    detections = [make_square(*xy, side=9) for xy in rng.integers(0, 90, (200, 2)).tolist()]
    mask = np.tri(100, dtype=bool)
    lower, upper = (select_in_roi(detections, Region.from_mask(m)) for m in (mask, ~mask))
    assert lower == [d for d in detections if d.box[0] <= d.box[1]]
    assert upper == [d for d in detections if d.box[0] > d.box[1]]


def test_detect_roi_or_nodata_leaves_out_its_objects(model_fixture_directory, tmp_path):
    model = sightword.load(model_fixture_directory / "format-3-words.sightword")
    pixels, objects = scenes.make_scene(101, ["disc", "cross"], (170, 84))
    boxes = {shape: box for shape, box, _ in objects}
    assert sorted(d.label for d in model.detect(pixels)) == ["cross", "disc"]
    assert [d.label for d in model.detect(pixels, roi=boxes["disc"])] == ["disc"]
    pixels = pixels.clip(0, 254)
    pixels[next(mask for shape, _, mask in objects if shape == "disc")] = 255
    tags = [(GDAL_NODATA_TAG, "s", 0, "255")]
    tifffile.imwrite(path := tmp_path / "tile.tif", pixels, photometric="rgb", extratags=tags)
    is_nodata = (pixels == 255).all(axis=2)
    candidates = model.detect(path, threshold=0)
    assert candidates
    assert not any((d.region.rasterize((0, 0, 170, 84)) & is_nodata).any() for d in candidates)
