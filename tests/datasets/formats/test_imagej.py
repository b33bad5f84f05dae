import numpy as np
import pytest
import roifile
from datasets.data_files import (
    BOXES,
    make_imagej,
    read_annotations,
    read_boxes,
    write_file,
    write_image,
)

from sightword.datasets import read_dataset
from sightword.runtime.errors import DataError


def test_imagej_rois_of_several_images_give_named_regions(tmp_path):
    triangle = roifile.ImagejRoi.frompoints([[0, 0], [20, 0], [20, 20]], name="cat-1")
    ellipse = roifile.ImagejRoi(roitype=roifile.ROI_TYPE.OVAL, left=2, top=4, right=22, bottom=14)
    ring = roifile.ImagejRoi(roitype=roifile.ROI_TYPE.RECT, right=9, bottom=9, name="ring")
    path = [0, 0, 0, 1, 9, 0, 1, 9, 9, 1, 0, 9, 4, 0, 2, 2, 1, 4, 2, 1, 4, 4, 1, 2, 4, 4]
    ring.multi_coordinates, ring.shape_roi_size = np.array(path, np.float32), len(path)
    write_image(tmp_path / "b.png")
    write_file(tmp_path / "b" / "0009-0012.roi", ellipse.tobytes())
    write_file(tmp_path / "a_RoiSet.zip", make_imagej())
    roifile.roiwrite(tmp_path / "a_RoiSet.zip", [triangle, ring])
    write_image(tmp_path / "a.png")
    assert read_boxes(tmp_path) == [
        *BOXES,
        ("cat", (0, 0, 20, 20)),
        ("ring", (0, 0, 9, 9)),
        ("object", (2, 4, 22, 14)),
    ]
    assert read_annotations(tmp_path)[3].region.area == 81 - 4
    write_file(tmp_path / "b" / "0009-0012.roi", b"Iout")
    with pytest.raises(DataError, match=r"0009-0012\.roi"):
        read_dataset(tmp_path)
