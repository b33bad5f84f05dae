import math

import pytest
from datasets.data_files import (
    BOXES,
    make_via,
    read_boxes,
    read_with_image,
)

from sightword.runtime.errors import DataError


def test_via_project_shapes_and_attributes_give_classes(tmp_path):
    document = make_via()
    (record,) = document.values()
    ellipse = {"name": "ellipse", "cx": 30, "cy": 24, "rx": 20, "ry": 10, "theta": math.pi / 2}
    record["regions"].append(
        {"shape_attributes": ellipse, "region_attributes": {"pet": {"o": True}}}
    )
    dataset = read_with_image(tmp_path, "p.json", {"_via_img_metadata": document})
    assert read_boxes(dataset) == [*BOXES, ("o", (20, 4, 40, 44))]
    record["regions"][0]["region_attributes"]["mood"] = "calm"
    with pytest.raises(DataError, match="could be the attribute 'mood' or 'pet'"):
        read_with_image(tmp_path, "p.json", document)
    record["regions"] = {"0": record["regions"][0] | {"region_attributes": {}}}
    assert read_boxes(read_with_image(tmp_path, "p.json", document)) == [("object", BOXES[0][1])]
