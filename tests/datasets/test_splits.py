import numpy as np
import pytest
from datasets.data_files import (
    TOOLS,
    make_coco,
    make_voc,
    make_yolo,
    read_class_views,
    read_sample_names,
    write_class_directories,
    write_export,
    write_file,
    write_image,
)

from sightword.datasets import read_dataset
from sightword.runtime.errors import DataError


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    ("images", "labels"), [("{}", "{}"), ("{}/images", "{}/labels"), ("images/{}", "labels/{}")]
)
def test_split_directories_with_same_filenames_stay_separate(tmp_path, tool, images, labels):
    for split, label in [("train", "cat"), ("valid", "dog")]:
        write_export(
            tmp_path,
            tool,
            [(label, (1, 1, 9, 9))],
            images=images.format(split),
            labels=labels.format(split),
        )
    assert (read_class_views(tmp_path), read_sample_names(tmp_path)) == (
        ["cat"],
        [images.format("train") + "/a.png"],
    )
    assert (read_class_views(tmp_path, "test"), read_sample_names(tmp_path, "test")) == (
        ["dog"],
        [images.format("valid") + "/a.png"],
    )
    assert read_class_views(tmp_path / labels.format("valid")) == ["dog"]
    assert read_dataset(tmp_path, "test").split == "val" and not read_dataset(tmp_path).skipped


def test_split_coco_download_structure_is_selected(tmp_path):
    for split in ("train2017", "val2017"):
        write_image(tmp_path / split / "a.png")
        write_file(tmp_path / "annotations" / f"instances_{split}.json", make_coco())
        write_file(tmp_path / "annotations" / f"person_keypoints_{split}.json", make_coco())
    assert read_sample_names(tmp_path) == ["train2017/a.png"]
    assert (
        read_sample_names(tmp_path, "test")
        == read_sample_names(tmp_path / "annotations/instances_val2017.json")
        == ["val2017/a.png"]
    )


def test_split_lists_in_voc_imagesets_are_applied(tmp_path):
    for name in "abc":
        write_image(tmp_path / "JPEGImages" / f"{name}.png")
        write_file(tmp_path / "Annotations" / f"{name}.xml", make_voc(image="renamed.png"))
    for split, listed in {
        "trainval": "a\nb",
        "train": "a",
        "val": "b",
        "cat_train": "c -1",
    }.items():
        write_file(tmp_path / "ImageSets" / "Main" / f"{split}.txt", listed)
    assert (read_sample_names(tmp_path), read_sample_names(tmp_path, "test")) == (
        ["JPEGImages/a.png"],
        ["JPEGImages/b.png"],
    )
    assert read_dataset(tmp_path).skipped == ["JPEGImages/c.png: in no part of the split"]


def test_split_yolo_config_with_stale_paths_is_applied(tmp_path):
    for day in ("mon", "tue"):
        write_image(tmp_path / "images" / day / f"{day}.png")
        write_file(tmp_path / "labels" / day / f"{day}.txt", make_yolo())
    write_file(tmp_path / "held.txt", "./images/tue/tue.png")
    config = write_file(
        tmp_path / "data.yaml",
        "path: /gone\ntrain: ../old/images/mon\nval: held.txt\nnames: [a, b]",
    )
    assert (read_sample_names(config), read_sample_names(tmp_path, "test")) == (
        ["images/mon/mon.png"],
        ["images/tue/tue.png"],
    )


@pytest.mark.parametrize("tool", ["voc", "labelme", "yolo"])
def test_split_lists_with_duplicate_stems_match_by_path(tmp_path, tool):
    for sequence in ("one", "two"):
        write_export(tmp_path, tool, images=f"images/{sequence}", labels=f"labels/{sequence}")
    write_file(tmp_path / "train.txt", "one/a")
    write_file(tmp_path / "val.txt", r"C:\old\images\two\a.png")
    assert (read_sample_names(tmp_path), read_sample_names(tmp_path, "test")) == (
        ["images/one/a.png"],
        ["images/two/a.png"],
    )
    write_file(tmp_path / "val.txt", "a.png")
    with pytest.raises(DataError, match=r"val\.txt: line 1 could be"):
        read_dataset(tmp_path)


def test_split_lists_beside_class_directories_are_applied(tmp_path):
    write_class_directories(tmp_path, "images/a", "images/b", "images/c")
    write_file(tmp_path / "meta" / "train.csv", "path\na/1\nb/1")
    write_file(tmp_path / "meta" / "test_list.txt", "c/1.png 2")
    assert (read_class_views(tmp_path), read_class_views(tmp_path, "test")) == (["a", "b"], ["c"])


@pytest.mark.parametrize(
    ("images", "masks"), [("{}/images", "{}/masks"), ("images/{}", "masks/{}")]
)
def test_split_dataset_in_root_called_masks_is_selected(tmp_path, images, masks):
    root = tmp_path / "masks"
    for split, index in [("train", 0), ("val", 1)]:
        write_image(root / images.format(split) / "a.png", (4, 4))
        write_file(root / masks.format(split) / "a.png", np.full((4, 4), index, np.uint8))
    write_file(root / "classes.txt", "grass\ncow\nsky")
    for data in (root, tmp_path):
        assert (read_class_views(data), read_class_views(data, "test")) == (["grass"], ["cow"])
