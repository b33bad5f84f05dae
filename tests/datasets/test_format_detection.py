"""Labels in an unsupported format raise an error, and unrelated files never do."""

import io
import zipfile

import numpy as np
import pytest
from datasets.data_files import (
    HEIGHT,
    WIDTH,
    make_coco,
    make_voc,
    read_sample_names,
    write_export,
    write_file,
    write_image,
)

from sightword.datasets import read_dataset
from sightword.runtime.errors import DataError

TAKEOUT = {
    "title": "a.png",
    "description": "",
    "photoTakenTime": {"timestamp": "1700000000"},
    "geoData": {"latitude": 0.0, "longitude": 0.0},
    "people": [{"name": "Ann"}],
}
SUPERVISELY = {"objects": [{"classTitle": "cat", "points": {"exterior": [[1, 2], [3, 4]]}}]}


def make_archive():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as file:
        file.writestr("all.json", "{}")
    return content.getvalue()


def write_two_classes(root):
    for name in ("north/a.png", "north/b.png", "south/c.png"):
        write_image(root / name, (4, 4))
    return root


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("north/a.png.json", SUPERVISELY),
        ("north/a.json", {"label": "cat"}),
        ("north/a.xml", '<Annotations><Vertex X="1" Y="2"/></Annotations>'),
        ("north/a.txt", "Car 0.00 0 -1.57 599.41 156.40 629.75 189.25"),
        ("north/a.geojson", {"type": "FeatureCollection", "features": []}),
        ("north/a.mat", b"MATLAB"),
        ("export.json", [{"image": "a.png", "annotations": [{"label": "cat", "coordinates": {}}]}]),
        ("export.ndjson", '{"external_id": "a.png", "objects": []}\n{}'),
        ("labels.json", {"a.png": "cat"}),
        ("list.txt", "north/a.png 1,2,3,4,0\nsouth/c.png 1,2,3,4,1"),
        ("list.txt", "north/a.png 0\nnorth/b.png 1\nsouth/c.png 1"),
        ("labels.xlsx", b"PK"),
        ("annotations.zip", make_archive()),
        ("cats.tfrecord", b""),
    ],
)
def test_detection_unknown_labels_beside_class_directories_raise(tmp_path, name, content):
    write_file(write_two_classes(tmp_path) / name, content)
    with pytest.raises(DataError, match=f"{name} looks like labels"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("north/a.png.json", TAKEOUT),
        ("north/a.json", {"location": {"coordinates": [1, 2]}}),
        ("north/a.txt", "a cat, seen on 2024-01-31 12:30:05"),
        ("north/a.xml", "<metadata><camera>x</camera></metadata>"),
        ("notes.txt", "a.png is blurred\nb.png is dark"),
        ("sizes.txt", "a.png 1043\nb.png 977\nc.png 1211"),
        ("metadata.csv", "file,photographer\na.png,Zoë\nb.png,Zoë\nc.png,Bo".encode("cp1252")),
        ("weights.csv", "id,class\n1,heavy"),
        ("names.csv", "file,label,view,confidence,error\nnorth/a.png,south,,0.9,"),
        ("found.csv", "file,label,view,confidence,x0,y0,x1,y1,error\na.png,south,,0.9,0,0,2,2,"),
        ("names.json", [{"file": "north/a.png", "label": "south", "confidence": 0.9}]),
        ("walk.geojson", {"type": "LineString", "coordinates": [[1, 2], [3, 4]]}),
        ("photos.zip", make_archive()),
        ("budget.xlsx", b"PK"),
        ("config.yaml", "epochs: [3"),
    ],
)
def test_detection_unrelated_files_beside_class_directories_are_ignored(tmp_path, name, content):
    write_file(write_two_classes(tmp_path) / name, content)
    assert (read_dataset(tmp_path).dataset_format, len(read_sample_names(tmp_path))) == ("crops", 3)


def test_detection_second_format_raises_only_if_unknown(tmp_path):
    write_export(tmp_path, "coco")
    write_image(tmp_path / "b.png")
    write_file(tmp_path / "a.png.json", SUPERVISELY)
    write_file(tmp_path / "b.xml", make_voc(image="b.png"))
    assert "b.xml: not read as coco" in "".join(read_dataset(tmp_path).skipped)
    write_file(tmp_path / "b.png.json", SUPERVISELY)
    with pytest.raises(DataError, match=r"b\.png\.json looks like labels"):
        read_dataset(tmp_path)


def test_detection_foreign_annotation_xml_raises(tmp_path):
    write_image(tmp_path / "a.png")
    write_file(tmp_path / "a.xml", "<annotation><outputs><bndbox/></outputs></annotation>")
    with pytest.raises(DataError, match=r"a\.xml.*do not follow the Pascal VOC schema"):
        read_dataset(tmp_path)


def test_detection_archive_raises_with_advice(tmp_path):
    for data in (write_file(tmp_path / "export.zip", make_archive()), tmp_path):
        with pytest.raises(DataError, match=r"export\.zip.*unpack it"):
            read_dataset(data)


def test_detection_predictions_beside_mixed_format_splits_are_ignored(tmp_path):
    write_two_classes(tmp_path / "set" / "train")
    write_image(tmp_path / "set" / "test" / "a.png")
    write_file(tmp_path / "set" / "test" / "all.json", make_coco())
    write_file(tmp_path / "set" / "names.json", [{"file": "a.png", "label": "x", "confidence": 1}])
    assert (
        read_dataset(tmp_path).dataset_format,
        read_dataset(tmp_path, "test").dataset_format,
    ) == (
        "crops",
        "coco",
    )


def test_detection_unknown_labels_in_any_directory_raise(tmp_path):
    write_file(
        write_two_classes(tmp_path) / "label_2/a.txt",
        "Car 0.00 0 -1.57 599.41 156.40 629.75 189.25",
    )
    with pytest.raises(DataError, match=r"label_2/a\.txt looks like labels"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("leftImg8bit/a_leftImg8bit.png", ["gtFine/a_gtFine_labelIds.png"]),
        ("Task1_Input/a.png", ["Task1_GroundTruth/a_segmentation.png"]),
        ("benign/a.png", ["benign/a_mask.png", "benign/a_mask_1.png"]),
    ],
)
def test_detection_unpaired_masks_raise_with_filename(tmp_path, image, masks):
    write_image(tmp_path / image)
    for mask in masks:
        write_file(tmp_path / mask, 255 * np.tri(HEIGHT, WIDTH, dtype=np.uint8))
    with pytest.raises(DataError, match=f"{masks[-1]} .* mask"):
        read_dataset(tmp_path)


def test_detection_natural_images_in_mask_directory_are_a_class(tmp_path):
    write_image(tmp_path / "with_mask/a.png"), write_image(tmp_path / "bare/b.png")
    assert read_sample_names(tmp_path) == ["bare/b.png", "with_mask/a.png"]
