import pytest
from datasets.data_files import (
    TOOLS,
    read_class_views,
    read_sample_names,
    write_export,
    write_file,
    write_image,
)

from sightword.datasets import is_mask_file
from sightword.datasets.project.store import ProjectStore


def test_is_mask_file_mask_names_and_directories_match():
    assert all(map(is_mask_file, ["masks/a.png", "a_GT.bmp", "SegmentationObject/a.png"]))
    assert not any(map(is_mask_file, ["images/a.png", "no_mask/a.png"]))


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(("on_disk", "reference"), [("cafe\u0301", "café"), ("café", "cafe\u0301")])
def test_unicode_normalization_mismatch_keeps_labels(tmp_path, tool, on_disk, reference):
    file = write_export(tmp_path, tool, image=f"{reference}.png")
    (tmp_path / "a.png").rename(tmp_path / f"{on_disk}.png")
    file.rename(file.with_stem(reference))
    write_image(tmp_path / "other.png")
    assert read_class_views(tmp_path) == ["cat", "dog"]


def test_unicode_normalization_mismatch_keeps_project_labels(tmp_path):
    image = "e\u0301te\u0301/cafe\u0301.png"
    write_image(tmp_path / image)
    classes = [{"id": "c", "name": "cat", "colour": "#ff0000"}]
    write_file(tmp_path / "sightword-project.json", {"format": 1, "classes": classes})
    marks = [{"id": "m", "class_id": "c", "shape": {"kind": "whole"}}]
    write_file(tmp_path / "sightword-labels/été/café.png.json", {"size": [64, 48], "marks": marks})
    assert (read_sample_names(tmp_path), read_class_views(tmp_path)) == ([image], ["cat"])
    project = ProjectStore(tmp_path)
    project.save_labels(image, project.read_labels(image).model_copy(update={"marks": []}))
    assert read_sample_names(tmp_path) == []
