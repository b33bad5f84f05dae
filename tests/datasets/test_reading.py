import logging

import numpy as np
import pytest
from datasets.data_files import (
    make_coco,
    read_annotations,
    read_class_views,
    write_class_directories,
    write_file,
    write_image,
)

from sightword.datasets import Example, read_dataset, summarize_dataset
from sightword.runtime.errors import DataError, ImageError, RegionError


def test_read_dataset_missing_path_or_single_image_raises(tmp_path):
    with pytest.raises(DataError, match="gone: no such"):
        read_dataset(tmp_path / "gone")
    with pytest.raises(DataError, match="one image"):
        read_dataset(write_image(tmp_path / "a.png"))


def test_read_dataset_system_files_are_ignored_and_others_skipped(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    write_class_directories(tmp_path, "train/a", "train/b/x", "train", "train/__MACOSX", "test/a")
    for name in ("._1.png", ".DS_Store", "Thumbs.db", "1.txt", "clip.mov"):
        write_file(tmp_path / "train" / "a" / name, "a caption")
    summary = summarize_dataset(read_dataset(tmp_path))
    assert (summary["images"], summary["classes"], summary["views"]) == (
        2,
        {"a": 1, "b": 1},
        {"b": {"x": 1}},
    )
    assert [line.split(": ")[1] for line in summary["skipped"]] == [
        "not in a class folder",
        "not an image, or not in a supported format",
        "not an image, or not in a supported format",
    ]
    assert "Using the train part" in caplog.text and "Skipped" in caplog.text


def test_read_dataset_in_memory_examples_give_samples(tmp_path):
    image = np.zeros((20, 30, 3), np.uint8)
    expected = ["cat", "face/left"]
    assert (
        read_class_views([(image, "cat"), (write_image(tmp_path / "a.png"), "face/left")])
        == expected
    )
    assert read_class_views({"cat": image, "face/left": tmp_path}) == expected
    assert read_class_views(zip(np.stack([image] * 2), np.arange(2), strict=True)) == ["0", "1"]
    dataset = read_dataset(
        [
            Example(image, "cat", box=(1, 1, 50, 9)),
            Example(image, "face", "left", mask=image[..., 0] == 0),
        ]
    )
    assert read_class_views(dataset) == expected and len(dataset.samples) == 1
    assert [a.region.box for a in read_annotations(dataset)] == [(1, 1, 30, 9), (0, 0, 30, 20)]


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (7, DataError, "got int"),
        (["a.png"], DataError, "example 1 is neither"),
        ([("cat", np.zeros((4, 4)))], DataError, "example 1: label must be text"),
        ([(None, "cat")], ImageError, "example 1: image must be"),
        ([Example(np.zeros((4, 4)), "cat", box=(5, 5, 9, 9))], RegionError, "example 1: .*outside"),
    ],
)
def test_read_dataset_invalid_example_raises_with_its_number(data, error, message):
    with pytest.raises(error, match=message):
        read_annotations(data)


def test_read_dataset_case_variant_classes_log_warning(tmp_path, caplog):
    read_dataset(write_class_directories(tmp_path, "Cow", "sheep"), "train", ["cow"])
    assert "differ only in case, and are kept apart: 'Cow' and 'cow'" in caplog.text


def test_summarize_dataset_untrainable_data_reports_error(tmp_path):
    def get_errors():
        return summarize_dataset(read_dataset(tmp_path))["errors"]

    write_class_directories(tmp_path, "cat")
    assert get_errors() == []
    for name in ("2.jpg", "2.png", "2.bmp"):
        file = write_image(tmp_path / "dog" / name)
        assert get_errors() == []
        file.write_bytes(file.read_bytes()[:-500])
        assert name in get_errors()[0]
        file.unlink()
    write_file(
        tmp_path / "all.json",
        make_coco([], "cat/1.png") | {"images": [{"id": 1, "file_name": "1.png"}]},
    )
    assert "no labeled regions" in get_errors()[0]
