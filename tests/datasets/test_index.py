import pytest
from datasets.data_files import (
    BOXES,
    make_coco,
    make_voc,
    read_boxes,
    read_sample_names,
    write_export,
    write_file,
    write_image,
)

from sightword.datasets import read_dataset
from sightword.datasets.formats.mask_images import MaskPairing
from sightword.datasets.index import DatasetIndex
from sightword.runtime.errors import DataError


def test_find_image_missing_file_does_not_match_other_directory(tmp_path):
    document = make_coco(image="day/a.png")
    document["images"].append({"id": 8, "file_name": "night/a.png"})
    write_file(tmp_path / "all.json", document)
    write_image(tmp_path / "night" / "a.png")
    write_image(tmp_path / "day" / "b.png")
    dataset = read_dataset(tmp_path)
    assert (
        read_sample_names(dataset) == ["night/a.png"]
        and read_boxes(dataset) == []
        and dataset.samples[0].is_fully_annotated
    )
    assert "day/a.png was not found" in dataset.skipped[0]


def test_match_document_deleted_copy_does_not_label_original(tmp_path):
    write_export(tmp_path, "voc")
    write_file(tmp_path / "copy.xml", make_voc([("bird", (0, 0, 9, 9))], "a.png"))
    assert read_boxes(tmp_path) == BOXES and "copy.xml" in read_dataset(tmp_path).skipped[0]


def test_find_image_ambiguous_name_raises(tmp_path):
    write_export(tmp_path, "coco", images="day")
    write_image(tmp_path / "night" / "a.png")
    with pytest.raises(DataError, match=r"could be day/a\.png or night/a\.png"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("pattern", ["{}{}.png", "{}/image{}.png"])
def test_index_pairing_of_masks_takes_linear_work(tmp_path, monkeypatch, pattern):
    count, calls = 200, []
    files = [tuple(pattern.format(n, s).split("/")) for n in range(count) for s in ("", "_masks")]
    monkeypatch.setattr("sightword.datasets.index.fold_name", lambda n: calls.append(n) or n)
    assert len(MaskPairing(DatasetIndex(tmp_path, explicit_files=files)).masks) == count
    assert len(calls) < 20 * count
