"""Nodata pixels of an image or of its mask have no label."""

import numpy as np
import pytest
import tifffile
from datasets.data_files import HEIGHT, WIDTH, make_labelme, read_annotations, write_file

from sightword.datasets import read_dataset, summarize_dataset

VALID_WIDTH = 20


def write_raster(path, values, nodata=None):
    tags = [] if nodata is None else [(42113, 2, 0, str(nodata), True)]
    tifffile.imwrite(path, values, extratags=tags)


def read_areas(data):
    return {annotation.label: annotation.region.area for annotation in read_annotations(data)}


def test_nodata_of_image_is_removed_from_shapes_and_masks(tmp_path):
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8)
    pixels[:, :VALID_WIDTH] = 90
    write_raster(tmp_path / "a.tif", pixels, 0)
    write_file(tmp_path / "a_mask.png", np.full_like(pixels, 1))
    assert read_areas(tmp_path) == {"1": VALID_WIDTH * HEIGHT}
    document = make_labelme(image="a.tif")
    document["shapes"] += [
        {"label": "roof", "points": [[10, 0], [30, 0], [30, 5], [10, 5]]},
        {"label": "tree", "shape_type": "point", "points": [[50, 40]]},
    ]
    write_file(tmp_path / "a.json", document)
    assert read_areas(tmp_path) == {"cat": 16 * 34, "roof": 10 * 5}
    assert read_annotations(tmp_path)[0].region.is_box
    assert summarize_dataset(read_dataset(tmp_path))["classes"] == {"cat": 1, "roof": 1}


@pytest.mark.parametrize(
    ("dtype", "nodata", "values"),
    [
        (np.uint8, 0, (1, 2)),
        (np.uint8, 99, (0, 1)),
        (np.uint8, 128, (0, 255)),
        (np.uint16, 9999, (0, 1)),
        (np.int16, -9999, (0, 1)),
        (np.float32, 3e38, (0, 1)),
    ],
)
def test_nodata_of_mask_is_void(tmp_path, dtype, nodata, values):
    mask = np.full((HEIGHT, WIDTH), nodata, dtype)
    mask[:, :20], mask[:, 20:50] = values
    write_raster(tmp_path / "a.tif", np.ones((HEIGHT, WIDTH), np.uint8))
    write_raster(tmp_path / "a_mask.tif", mask, nodata)
    assert read_areas(tmp_path) == {str(values[0]): 20 * HEIGHT, str(values[1]): 30 * HEIGHT}


@pytest.mark.parametrize(("nodata", "is_fully_annotated"), [(0, True), (9999, False)])
def test_nodata_of_instance_mask_is_not_an_object(tmp_path, nodata, is_fully_annotated):
    mask = np.zeros((HEIGHT, WIDTH), np.uint16)
    mask[5:15, 5:15], mask[20:30, 5:15], mask[:, 50:] = 1, 2, nodata
    write_raster(tmp_path / "a.tif", np.ones((HEIGHT, WIDTH), np.uint8))
    write_raster(tmp_path / "a_masks.tif", mask, nodata)
    assert [annotation.label for annotation in read_annotations(tmp_path)] == ["object"] * 2
    assert read_dataset(tmp_path).samples[0].is_fully_annotated == is_fully_annotated


def test_nodata_in_sidecar_of_mask_is_void(tmp_path):
    mask = np.full((HEIGHT, WIDTH), 7, np.uint8)
    mask[:, :20] = 1
    write_file(tmp_path / "a.png", mask), write_file(tmp_path / "a_mask.png", mask)
    band = '<PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand>'
    write_file(tmp_path / "a_mask.png.aux.xml", f"<PAMDataset>{band}</PAMDataset>")
    assert read_areas(tmp_path) == {"1": 20 * HEIGHT}
    assert not read_dataset(tmp_path).skipped
