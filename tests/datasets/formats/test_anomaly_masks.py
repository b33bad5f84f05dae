"""The layouts of MVTec AD, LOCO, AD 2, BTAD, VisA and anomalib."""

import numpy as np
import pytest
from datasets.data_files import HEIGHT, WIDTH, write_file, write_image

from sightword.datasets import is_anomalous_name, is_normal_name, read_dataset
from sightword.runtime.errors import DataError

FULL_AREA, DEFECT_AREA = WIDTH * HEIGHT, 100


def write_mask(path, value=255, left=8):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[8:18, left : left + 10] = value
    write_file(path, mask)


def write_dataset(root, images, masks, value=255):
    for name in images.split():
        write_image(root / name)
    for name in masks.split():
        write_mask(root / name, value)
    return root


def read_areas(data, split="train"):
    samples = read_dataset(data, split).samples
    return sorted((a.label, a.region.area) for sample in samples for a in sample.open()[1])


@pytest.mark.parametrize(
    ("normal", "defect", "test_directory", "mask"),
    [
        ("good", "dent", "test", "ground_truth/dent/0_mask.png"),
        ("good", "logical_anomalies", "test", "ground_truth/logical_anomalies/0/000.png"),
        ("good", "bad", "test_public", "test_public/ground_truth/bad/0_mask.png"),
        ("ok", "ko", "test", "ground_truth/ko/0.png"),
        ("gut", "riss", "test", "ground_truth/riss/0.png"),
    ],
)
def test_anomaly_split_layouts_keep_masks_and_normal_images(
    tmp_path, normal, defect, test_directory, mask
):
    directories = "train", "validation", test_directory
    images = " ".join(f"{directory}/{normal}/0.png" for directory in directories)
    write_dataset(tmp_path, f"{images} {test_directory}/{defect}/0.png", mask)
    if test_directory == "test_public":
        write_dataset(tmp_path, "test_private/0.png test_private_mixed/0.png", "")
    assert read_areas(tmp_path) == [(normal, FULL_AREA)]
    assert read_areas(tmp_path, "test") == sorted([(normal, FULL_AREA), (defect, DEFECT_AREA)])


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("good/0.jpg crack/0.jpg", "mask/crack/0.png"),
        ("good/0.jpg crack/0.jpg", "mask/0.png"),
        ("good/0.jpg crack/0.jpg", "crack/0_mask.png crack/0_mask_1.png"),
        ("good/left/0.jpg crack/0.jpg", "ground_truth/0_mask.jpg"),
        ("Data/Images/good/0.jpg Data/Images/crack/0.jpg", "Data/Masks/crack/0.png"),
    ],
)
def test_anomaly_directories_without_splits_name_the_masks(tmp_path, images, masks):
    write_dataset(tmp_path, images, masks)
    assert read_areas(tmp_path) == [("crack", DEFECT_AREA), ("good", FULL_AREA)]
    assert not read_dataset(tmp_path).skipped


def test_anomaly_loco_masks_are_joined_and_skip_validation_images(tmp_path):
    images = "train/good/0.png test/cut/0.png val/cut/0.png"
    write_dataset(tmp_path, images, "ground_truth/cut/0/000.png", 242)
    write_mask(tmp_path / "ground_truth/cut/0/001.png", 237, left=30)
    assert read_areas(tmp_path, "test") == [("cut", 2 * DEFECT_AREA)]
    assert read_areas(tmp_path, "val") == [("cut", FULL_AREA)]


def test_anomaly_normal_images_with_regions_are_semantic_masks(tmp_path):
    images = "images/normal/0.png images/viral/0.png"
    write_dataset(tmp_path, images, "masks/normal/0.png masks/viral/0.png")
    assert read_dataset(tmp_path).dataset_format == "masks"
    write_mask(tmp_path / "masks/normal/0.png", 0)
    assert read_areas(tmp_path) == [("normal", FULL_AREA), ("viral", DEFECT_AREA)]


def test_anomaly_other_grouping_or_label_map_gives_semantic_masks(tmp_path):
    write_dataset(tmp_path, "may/0.png june/1.png", "masks/may/0.png")
    assert read_dataset(tmp_path).dataset_format == "masks"
    (tmp_path / "june").rename(tmp_path / "healthy")
    write_file(tmp_path / "classes.txt", "leaf\nrust")
    assert [label for label, _ in read_areas(tmp_path)] == ["leaf", "rust"]


def test_anomaly_photos_in_mask_directory_are_a_class(tmp_path):
    write_dataset(tmp_path, "normal/0.png helmet/0.png hat/0.png mask/0.png", "")
    assert [label for label, _ in read_areas(tmp_path)] == ["hat", "helmet", "mask", "normal"]
    write_mask(tmp_path / "mask/0.png")
    with pytest.raises(DataError, match=r"could belong to hat/0\.png or helmet/0\.png"):
        read_dataset(tmp_path)


def test_anomaly_directory_of_several_products_has_no_product_class(tmp_path):
    for product in ("can", "rice"):
        images = "train/good/0.png test_public/bad/0.png test_private/0.png"
        write_dataset(tmp_path / product, images, "test_public/ground_truth/bad/0_mask.png")
    assert read_areas(tmp_path, "test") == [("bad", DEFECT_AREA)] * 2


def write_visa(root):
    images = ["Normal/0.JPG", "Normal/1.JPG", "Anomaly/0.JPG", "Anomaly/1.JPG"]
    images = [f"pcb/Data/Images/{name}" for name in images]
    masks = ["", "", "pcb/Data/Masks/Anomaly/0.png", "pcb/Data/Masks/Anomaly/1.png"]
    write_dataset(root, " ".join(images), " ".join(masks), value=2)
    rows = zip(images, ("normal", "normal", "melt", '"bent,melt"'), masks, strict=True)
    write_file(root / "pcb/image_anno.csv", "\n".join(["image,label,mask", *map(",".join, rows)]))
    splits = "train,normal", "test,normal", "test,anomaly", "test,anomaly"
    rows = (",".join(("pcb", *row)) for row in zip(splits, images, masks, strict=True))
    return "\n".join(["object,split,label,image,mask", *rows])


def test_anomaly_visa_tables_give_defect_names_and_splits(tmp_path):
    split_table = write_visa(tmp_path)
    expected = [("anomaly", DEFECT_AREA), ("melt", DEFECT_AREA), *[("normal", FULL_AREA)] * 2]
    assert read_areas(tmp_path / "pcb") == expected
    write_file(tmp_path / "split_csv/1cls.csv", split_table)
    for data in (tmp_path, tmp_path / "pcb", tmp_path / "pcb/image_anno.csv"):
        assert (read_areas(data), read_areas(data, "test")) == (expected[3:], expected[:3])
    assert len(read_areas(tmp_path / "split_csv/1cls.csv", "test")) == 3


def test_anomaly_visa_missing_mask_raises(tmp_path):
    write_visa(tmp_path)
    (tmp_path / "pcb/Data/Masks/Anomaly/0.png").unlink()
    with pytest.raises(DataError, match=r"image_anno\.csv: the mask .*0\.png was not found"):
        read_dataset((tmp_path / "pcb").rename(tmp_path / "renamed"))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["good", "OK", "0_Normal", "ok_parts", "defect-free", "NoDefect"], (True, False)),
        (["NG", "abnormal", "not good", "NotOK", "structural_anomalies", "ko"], (False, True)),
        (["cat", "mountain pass", "king"], (False, False)),
    ],
)
def test_anomaly_class_names_give_verdicts(names, expected):
    assert {(is_normal_name(name), is_anomalous_name(name)) for name in names} == {expected}
