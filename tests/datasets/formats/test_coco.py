import numpy as np
import pytest
from datasets.data_files import (
    BOXES,
    HEIGHT,
    WIDTH,
    make_coco,
    read_annotations,
    read_with_image,
    write_export,
    write_file,
    write_image,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_masks

from sightword.datasets.formats.coco import decode_rle, encode_rle
from sightword.images.geometry import Region

seeded_settings = settings(max_examples=25, derandomize=True, deadline=None, database=None)


@seeded_settings
@given(st.integers(0, 10**6), st.integers(1, 300), st.integers(1, 40), st.floats(0.002, 1))
def test_coco_rle_random_masks_match_pycocotools(seed, height, width, density):
    mask = np.random.default_rng(seed).random((height, width)) < density
    mask[seed % height, seed % width] = True
    region, compressed = (
        Region.from_mask(mask),
        coco_masks.encode(np.asfortranarray(mask, np.uint8)),
    )
    counts = encode_rle(region, (width, height))
    assert (
        coco_masks.frPyObjects({"size": [height, width], "counts": counts}, height, width)
        == compressed
    )
    for encoded in (counts, compressed["counts"].decode()):
        assert decode_rle(encoded, (width, height)).digest == region.digest


def test_coco_multi_polygons_crowds_and_slivers_give_regions(tmp_path):
    document = make_coco([("cat", (0, 0, 1, 1))] * 3)
    multi_polygon, crowd, sliver = document["annotations"]
    multi_polygon["segmentation"] = [[0, 0, 10, 0, 10, 10, 0, 10], [20, 20, 25, 20, 25, 25, 20, 25]]
    crowd.update(iscrowd=1, segmentation={"size": [HEIGHT, WIDTH], "counts": [50, 3, 3019]})
    sliver["segmentation"] = [[5, 7.1, 25, 7.1, 25, 7.2]]
    write_image(tmp_path / "a.png")
    multi_polygon, crowd, sliver = read_annotations(write_file(tmp_path / "all.json", document))
    assert (multi_polygon.region.area, crowd.is_crowd, crowd.region.box) == (
        125,
        True,
        (1, 2, 2, 5),
    )
    assert sliver.region.area == 20


@pytest.mark.parametrize(
    ("polygon", "is_box"),
    [
        ([4, 6, 30, 6, 30, 40, 4, 40], True),
        ([30, 40, 30, 6, 4, 6, 4, 40, 30, 40], True),
        ([4, 6, 30, 40, 30, 6, 4, 40], False),
        ([17, 6, 30, 23, 17, 40, 4, 23], False),
        ([4, 6, 20, 6, 20, 40, 4, 40], False),
    ],
)
def test_coco_polygon_equal_to_bbox_is_a_box(tmp_path, polygon, is_box):
    document = make_coco(BOXES[:1])
    document["annotations"][0]["segmentation"] = [polygon]
    write_file(write_export(tmp_path, "coco"), document)
    assert [annotation.region.is_box for annotation in read_annotations(tmp_path)] == [is_box]


@pytest.mark.parametrize("is_complete", [None, True, False])
def test_coco_complete_flag_is_explicit_only_if_present(tmp_path, is_complete):
    document = make_coco()
    document["images"][0]["complete"] = is_complete
    (sample,) = read_with_image(tmp_path, "all.json", document).samples
    assert sample.is_fully_annotated == (is_complete is not False)
    assert sample.is_completeness_explicit == (is_complete is not None)
