"""Nodata pixels in classification and segmentation."""

import numpy as np
import pytest
import scenes
import tifffile

from sightword.datasets import Annotation, Dataset
from sightword.images.geometry import Region
from sightword.tasks.nodata import exclude_nodata
from sightword.tasks.segmentation.task import PixelRefiner, SegmentationTask

GDAL_NODATA_TAG = 42113
WIDTH, HEIGHT = 280, 168  # of the valid part


def write_padded(path, pixels):
    """Write a TIFF whose right half is nodata."""
    padded = np.hstack([pixels.clip(1), np.zeros_like(pixels)])
    tifffile.imwrite(path, padded, extratags=[(GDAL_NODATA_TAG, "s", 0, "0", True)])
    return path


def test_exclude_nodata_returns_box_mask_or_none():
    is_valid = np.ones((20, 30), bool)
    is_valid[:, 20:] = is_valid[5, 5] = False
    remainder = exclude_nodata(Region((0, 0, 30, 20)), is_valid)
    assert remainder.is_box and remainder.box == (0, 0, 20, 20)
    assert exclude_nodata(Region((4, 4, 7, 7)), is_valid).area == 8
    assert exclude_nodata(Region((20, 0, 30, 20)), is_valid) is None


def test_name_with_nodata_equals_name_of_valid_part(trained_model, tmp_path):
    model, crop = trained_model("words", "crops"), scenes.make_crop("disc", 30).clip(1)
    actual, expected = model.name(write_padded(tmp_path / "a.tif", crop)), model.name(crop)
    assert actual.label == expected.label == "disc"
    assert actual.similarity == pytest.approx(expected.similarity, abs=1e-3)


@pytest.fixture(scope="module")
def padded_model(train_model, tmp_path_factory):
    directory, samples = tmp_path_factory.mktemp("nodata"), []
    for seed in range(3):
        pixels, objects = scenes.make_scene(seed, ["disc"])
        annotations = [Annotation("disc", Region.from_mask(mask)) for *_, mask in objects]
        path = write_padded(directory / f"{seed}.tif", pixels)
        samples.append(scenes.make_sample(path, annotations, is_fully_annotated=True))
    return train_model(Dataset(samples), "words")


def test_train_with_nodata_samples_no_background_from_it(padded_model):
    negatives = [example for example in padded_model.examples if example.label == "background"]
    assert negatives and all(example.box[2] <= WIDTH for example in negatives)
    extractor = padded_model.training_set.extractor
    image = padded_model.open_image(np.zeros((HEIGHT, 2 * WIDTH, 3), np.uint8))
    window = extractor.select_training_window(image, False)
    patch_count = np.prod(extractor.get_feature_map_shape(window))
    assert padded_model.get_task(SegmentationTask).table["region_cells"].max() < 0.55 * patch_count
    block_count = 2 * WIDTH * HEIGHT / 5**2
    assert padded_model.get_task(PixelRefiner).table["kind_spots"].max() < 0.5 * block_count


def test_probabilities_at_nodata_are_nan(padded_model, tmp_path):
    path = write_padded(tmp_path / "a.tif", scenes.make_scene(9, ["disc"])[0])
    result = padded_model.segment(path, refine=False)
    is_nan = np.isnan(result.probabilities()).all(axis=2)
    assert (is_nan == (result.labels == -1)).all()
    assert is_nan[:, WIDTH:].all() and not is_nan[:, :WIDTH].any()
