import math

import numpy as np
import pytest
import tifffile
from datasets.data_files import (
    BOXES,
    HEIGHT,
    WIDTH,
    make_qupath,
    read_annotations,
    read_boxes,
    read_with_image,
    write_file,
)

from sightword.datasets import read_dataset
from sightword.runtime.errors import DataError


def test_qupath_holes_are_cut_and_unclassified_areas_skipped(tmp_path):
    document = make_qupath()
    cat, dog = document["features"]
    cat["geometry"]["coordinates"].append([[10, 10], [20, 10], [20, 15], [10, 15], [10, 10]])
    del dog["properties"]["classification"]
    dataset = read_with_image(tmp_path, "a.png.geojson", document["features"])
    assert [a.region.area for a in read_annotations(dataset)] == [26 * 34 - 50]
    assert not dataset.samples[0].is_fully_annotated
    cat["geometry"]["coordinates"][1][0][0] = math.nan
    with pytest.raises(DataError, match="finite"):
        read_with_image(tmp_path, "a.png.geojson", document)


def write_stack(path, axes="TZYX"):
    stack = np.zeros((2, 3, HEIGHT, WIDTH)[-len(axes) :], np.uint8)
    tifffile.imwrite(path, stack, imagej=True, metadata={"axes": axes})


def test_qupath_planes_select_slice_and_time_point(tmp_path):
    write_stack(tmp_path / "a.tif")
    document = make_qupath()
    document["features"][1]["geometry"]["plane"] = {"c": -1, "z": 2, "t": 1}
    write_file(tmp_path / "a.geojson", document)
    samples = read_dataset(tmp_path).samples
    assert [(s.image.index, s.open()[1][0].label) for s in samples] == [(0, "cat"), (5, "dog")]
    for axes, message in ("ZYX", "on plane 5"), ("YX", "has one plane"):
        write_stack(tmp_path / "a.tif", axes)
        with pytest.raises(DataError, match=message):
            read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("parent_class", "child_type", "is_nested"),
    [("Tumor", "cell", False), ("Tumor", "detection", True), (None, "annotation", False)],
)
def test_qupath_parent_region_is_not_an_object(tmp_path, parent_class, child_type, is_nested):
    document = make_qupath([("", (2, 0, 64, 44)), *BOXES])
    parent, *children = document["features"]
    parent["properties"]["classification"] = parent_class
    for child in children:
        child["properties"] = {"objectType": child_type}
    if is_nested:
        parent["properties"]["childObjects"], document = children, parent
    dataset = read_with_image(tmp_path, "a.geojson", document)
    assert read_boxes(dataset) == [("object", box) for _, box in BOXES]
    assert not dataset.samples[0].is_fully_annotated


def test_qupath_nested_classified_annotations_are_kept(tmp_path):
    boxes = [("Tumor", (0, 0, 50, 44)), BOXES[0]]
    assert read_boxes(read_with_image(tmp_path, "a.geojson", make_qupath(boxes))) == boxes


@pytest.mark.parametrize(
    ("box", "members"),
    [
        ((8.5401, 47.3697, 8.5403, 47.3699), {}),
        ((-81.02, 37.04, -81.01, 37.05), {}),
        ((500005, 4099985, 500015, 4099995), {}),
        ((5, 5, 15, 15), {"crs": {"type": "name", "properties": {"name": "EPSG:32617"}}}),
    ],
)
def test_qupath_map_coordinates_raise(tmp_path, box, members):
    with pytest.raises(DataError, match=r"a\.geojson: map coordinates are not supported"):
        read_with_image(tmp_path, "a.geojson", make_qupath([("roof", box)]) | members)
