import numpy as np
import pytest
from datasets.data_files import make_cvat, read_annotations, write_file, write_image


def test_cvat_masks_ellipses_and_rotated_boxes_give_regions(tmp_path):
    extra_xml = (
        '<mask label="m" rle="1, 2, 2, 1" left="10" top="20" width="3" height="2"/>'
        '<ellipse label="e" cx="30" cy="24" rx="20" ry="10" rotation="90"/>'
        '<box label="b" xtl="20" ytl="18" xbr="40" ybr="22" rotation="45">'
        '<attribute name="view">top</attribute></box>'
    )
    write_image(tmp_path / "a.png")
    mask, ellipse, box = read_annotations(
        write_file(tmp_path / "all.xml", make_cvat([], extra_xml=extra_xml))
    )
    assert mask.region.box == (11, 20, 13, 22) and mask.region.mask().tolist() == [[1, 1], [0, 1]]
    assert ellipse.region.box == (20, 4, 40, 44) and ellipse.region.area == pytest.approx(
        200 * np.pi, 0.03
    )
    assert box.view == "top" and box.region.mask()[3, 3] and not box.region.mask()[3, -4]
