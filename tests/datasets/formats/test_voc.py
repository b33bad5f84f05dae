import pytest
from datasets.data_files import (
    read_annotations,
    read_boxes,
    read_with_image,
)

BNDBOX = "<bndbox><xmin>21</xmin><ymin>11</ymin><xmax>30</xmax><ymax>30</ymax></bndbox>"
CORNERS = [(15, 15), (35, 15), (35, 25), (15, 25)]
NUMBERED = "".join(f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(CORNERS, 1))
POINTS = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in CORNERS)
ROTATION = "<attribute><name>rotation</name><value>90</value></attribute>"


@pytest.mark.parametrize(
    "shape",
    [
        f"{BNDBOX}<attributes>{ROTATION}</attributes>",
        "<robndbox><cx>25</cx><cy>20</cy><w>10</w><h>20</h><angle>1.5707963</angle></robndbox>",
        f"{BNDBOX}<polygon>{NUMBERED}</polygon>",
        f"<polygon><username>a</username>{POINTS}</polygon>",
    ],
)
def test_voc_rotated_boxes_and_polygons_give_same_region(tmp_path, shape):
    objects = f"<object><name>x</name>{shape}</object><object><deleted>1</deleted></object>"
    dataset = read_with_image(tmp_path, "a.xml", f"<annotation>{objects}</annotation>")
    assert (
        read_boxes(dataset) == [("x", (15, 15, 35, 25))]
        and read_annotations(dataset)[0].region.area == 200
    )
    assert dataset.samples[0].is_fully_annotated
