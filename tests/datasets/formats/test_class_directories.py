import pytest
from datasets.data_files import (
    read_class_views,
    write_class_directories,
)

from sightword.datasets import read_dataset
from sightword.runtime.errors import DataError


@pytest.mark.parametrize(
    ("directories", "train", "test"),
    [
        ("cat face/left face/right", "cat face/left face/right", None),
        ("face/left face/right", "face/left face/right", None),
        ("car train", "car train", None),
        ("bus/side car/side train/side", "bus/side car/side train/side", None),
        ("invalid valid", "invalid valid", None),
        ("mask no_mask", "mask no_mask", None),
        ("test_tube train_station", "test_tube train_station", None),
        ("_background_ cafe\u0301 unlabelled", "background café", None),
        ("images/a images/b", "a b", None),
        ("zip/a/x zip/b", "a/x b", None),
        ("train/a train/b", "a b", None),
        ("train/a train/b extra more", "a b", None),
        ("train/a train/train test/c val/d", "a train", "c"),
        ("Training/a Training/b Validation/c", "a b", "c"),
        ("seg_train/seg_train/a/x seg_train/seg_train/b seg_test/seg_test/c", "a/x b", "c"),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/c", "a b", "c"),
        ("zip/train/a zip/train/b zip/test/c", "a b", "c"),
        ("a/train b/train a/test", "a b", "a"),
        ("a b test/a", "a b", "a"),
    ],
)
def test_class_directories_nested_give_classes_views_and_splits(tmp_path, directories, train, test):
    write_class_directories(tmp_path, *directories.split())
    assert read_class_views(tmp_path) == train.split()
    assert read_class_views(tmp_path, "test") == (test or train).split()


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("train test", "no labeled images .* train split"),
        ("val/a test/a", "no train split"),
        ("car/side train/side", "class with views or a split"),
        (".", "no labeled images"),
    ],
)
def test_class_directories_ambiguous_or_empty_raise(tmp_path, directories, message):
    with pytest.raises(DataError, match=message):
        read_dataset(write_class_directories(tmp_path, *directories.split()))


@pytest.mark.parametrize(
    ("directories", "known_classes", "expected"),
    [
        ("photos-2024/cat photos-2024/dog", "", "cat dog"),
        ("set/set/0 set/set/1", "", "0 1"),
        ("set set/cat set/dog", "", "cat dog"),
        ("cat/cat dog/dog", "", "cat dog"),
        ("face/0 face/45", "", "face/0 face/45"),
        ("arrows/left arrows/right", "left right", "left right"),
        ("face/happy face/sad", "face car", "face/happy face/sad"),
        ("one/cat two/dog", "cat dog", "cat dog"),
        (".", "cow", "goats"),
        ("images", "cow", "goats"),
        ("old young", "goats cow", "goats/old goats/young"),
        ("old young", "cow", "old young"),
    ],
)
def test_class_directories_with_known_classes_resolve_wrappers(
    tmp_path, directories, known_classes, expected
):
    root = write_class_directories(tmp_path / "goats", *directories.split())
    assert read_class_views(read_dataset(root, "train", known_classes.split())) == expected.split()


@pytest.mark.parametrize(
    ("name", "known_classes"), [("goats", []), ("images", ["cow"]), ("test", ["cow"])]
)
def test_class_directories_images_in_root_raise(tmp_path, name, known_classes):
    with pytest.raises(DataError, match="put each class's images in a directory"):
        read_dataset(write_class_directories(tmp_path / name, "."), "train", known_classes)
