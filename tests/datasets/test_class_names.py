"""Identifiers and directories that are not classes, and spellings of one class."""

import uuid
from collections import Counter

import numpy as np
import pytest
from datasets.data_files import (
    BOXES,
    HEIGHT,
    TOOLS,
    WIDTH,
    make_qupath,
    read_annotations,
    read_boxes,
    read_class_views,
    read_with_image,
    write_class_directories,
    write_file,
    write_image,
)

from sightword.datasets import read_dataset, summarize_dataset
from sightword.runtime.errors import DataError

UUIDS = [str(uuid.uuid5(uuid.NAMESPACE_OID, str(number))) for number in range(3)]


def write_named_boxes(root, tool, names):
    boxes = [(name, (6 * n, 0, 6 * n + 5, 9)) for n, name in enumerate(names)]
    make_document, filename = TOOLS[tool]
    document = make_document(boxes)
    if tool == "qupath":
        document = make_qupath(boxes)
        for feature in document["features"]:
            feature["properties"] |= feature["properties"].pop("classification")
    write_image(root / "a.png"), write_file(root / filename, document)
    return root


@pytest.mark.parametrize("tool", ["imagej", "qupath", "labelme", "via", "voc", "csv"])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (list("123456"), {"object": 6}),
        (UUIDS, {"object": 3}),
        (["ROI 1", "ROI 2", "ROI 4"], {"object": 3}),
        (["cell_1", "cell_2", "cell_3", "debris_1"], {"cell": 3, "debris": 1}),
        ([f"cell {n}" for n in range(1040, 1100, 10)], {"cell": 6}),
        (["CD4", "CD8", "CD20"], None),
        (["grade 1", "grade 2", "grade 3"], None),
        (["L1", "L2", "L3"], None),
        (["tooth_1", "tooth_2", "tooth_3"], None),
        (["pin1", "pin2", "pin3", "pin3"], None),
    ],
)
def test_class_names_of_single_objects_are_merged(tmp_path, tool, names, expected):
    assert Counter(read_class_views(write_named_boxes(tmp_path, tool, names))) == (
        expected or Counter(names)
    )


@pytest.mark.parametrize(
    ("tool", "names_by_image", "expected"),
    [
        ("labelme", ["0 1 2 3 4 5 6 7 8 9"] * 2, None),
        ("voc", ["3 1 2", "2 1"], None),
        ("labelme", ["defect1 defect3 defect2", "defect2 defect3"], None),
        ("labelme", ["M3x10 M4x20 M5x30", "M6x10 M8x20 M5x40"], None),
        ("csv", ["3010 3001 3003", "3023 3020 3022"], None),
        ("labelme", ["cat1 cat2 dog1", "cat1 dog1 dog2"], {"cat": 3, "dog": 3}),
        ("labelme", ["1 2 3", "1 2"], {"object": 5}),
        ("imagej", ["nucleus_7 nucleus_12 nucleus_31"], {"nucleus": 3}),
        ("imagej", ["001_001 001_002", "label_3 label_9"], {"object": 4}),
    ],
)
def test_class_names_numbers_merge_only_if_they_count_objects(
    tmp_path, tool, names_by_image, expected
):
    for number, names in enumerate(names_by_image):
        write_named_boxes(tmp_path / f"survey{number}", tool, names.split())
    expected = expected or Counter(" ".join(names_by_image).split())
    assert Counter(read_class_views(tmp_path)) == expected


def test_class_names_numbered_but_declared_are_kept(tmp_path):
    names = ["pin_1", "pin_2", "pin_3"]
    write_named_boxes(tmp_path, "labelme", names)
    assert read_class_views(read_dataset(tmp_path, known_classes=names)) == names
    write_file(tmp_path / "classes.txt", "\n".join(names))
    assert read_class_views(tmp_path) == names


def test_class_names_few_numeric_ids_are_kept(tmp_path):
    assert read_class_views(write_named_boxes(tmp_path, "csv", "012")) == list("012")


def test_class_names_single_numbered_object_takes_known_class(tmp_path):
    write_named_boxes(tmp_path, "labelme", ["cell_1"])
    assert read_class_views(read_dataset(tmp_path, known_classes=["cell"])) == ["cell"]


def test_class_names_uuid_directories_raise(tmp_path):
    with pytest.raises(DataError, match="is a UUID"):
        read_dataset(write_class_directories(tmp_path, *UUIDS))


@pytest.mark.parametrize(
    ("plain", "variant"),
    [
        ("red cell", "red\xa0cell"),
        ("red cell", "red  cell\u200b"),
        ("cat", "\ufeffc\xadat"),
        ("cat", "\u0441at"),
        ("T-cell", "T\u2011cell"),
        ("fin", "\ufb01n"),
        ("5 \xb5m", "5 \u03bcm"),
        ("caf\xe9", "cafe\u0301"),
    ],
)
def test_class_names_that_print_alike_are_one_class(tmp_path, plain, variant):
    dataset = read_dataset(write_named_boxes(tmp_path, "labelme", [variant, plain]))
    assert read_class_views(dataset) == [plain] * 2
    assert summarize_dataset(dataset)["classes"] == {plain: 2}
    examples = [(tmp_path / "a.png", plain)]
    assert read_class_views(read_dataset(examples, known_classes=[variant])) == [variant]


def test_class_names_that_print_differently_are_kept(tmp_path):
    names = ["m2", "m²", "O", "0", "cafe", "café"]
    assert read_class_views(write_named_boxes(tmp_path, "labelme", names)) == names


def test_class_names_fiftyone_exports_give_classes_and_boxes(tmp_path):
    for stem in "012":
        write_image(tmp_path / f"data/{stem}.png")
    labels = {"0": 1, "1": {"label": "cat", "confidence": 1}, "2": None}
    write_file(tmp_path / "labels.json", {"classes": ["cat", "dog"], "labels": labels})
    assert read_class_views(tmp_path) == ["dog", "cat"]
    boxes = [
        {
            "label": label,
            "bounding_box": [x0 / WIDTH, y0 / HEIGHT, (x1 - x0) / WIDTH, (y1 - y0) / HEIGHT],
        }
        for label, (x0, y0, x1, y1) in BOXES
    ]
    write_file(tmp_path / "labels.json", {"classes": None, "labels": {"0": boxes}})
    assert read_boxes(tmp_path) == BOXES


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.json", {"0": "cat", "1": "dog"}),
        ("truth.json", {"data/0": 0, "data/1": 1}),
        ("labels.txt", "cat\ndog"),
        ("labels.csv", "cat\ndog"),
        ("annotations.yaml", "'0': cat"),
        ("y.npy", b"\x93NUMPY"),
        ("roofs.geojson", {"type": "FeatureCollection", "features": []}),
    ],
)
def test_class_names_directory_beside_unknown_label_file_raises(tmp_path, name, content):
    write_image(tmp_path / "data/0.png"), write_image(tmp_path / "data/1.png")
    write_file(tmp_path / name, content)
    with pytest.raises(DataError, match=f"{name} looks like labels"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [("labels.json", {"cat": 0}), ("labels.txt", "0:cat"), ("notes.txt", "1"), ("run.json", {})],
)
def test_class_names_directory_beside_class_list_or_notes_is_a_class(tmp_path, name, content):
    write_file(write_class_directories(tmp_path, "cat") / name, content)
    assert read_class_views(tmp_path) == ["cat"]


@pytest.mark.parametrize("mask", ["mask/x.png", "mask/x.jpg", "01_GT/SEG/x.png", "labels/a/1.png"])
def test_class_names_directory_of_unpaired_masks_raises(tmp_path, mask):
    write_file(tmp_path / "01/a.png", np.full((20, 20, 3), (90, 20, 20), np.uint8))
    write_file(tmp_path / mask, 255 * np.tri(HEIGHT, WIDTH, dtype=np.uint8))
    with pytest.raises(DataError, match="looks like a mask"):
        read_dataset(tmp_path)


def test_class_names_gt_mask_of_other_dataset_goes_by_color(tmp_path):
    mask = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    mask[5:30, 5:30] = 128, 0, 0
    assert read_class_views(read_with_image(tmp_path, "a_GT.png", mask)) == ["#800000", "0"]


def test_class_names_color_for_each_object_gives_instances(tmp_path):
    mask = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    colors = np.random.default_rng(0).integers(1, 255, (20, 3))
    for (row, column), color in zip(np.ndindex(4, 5), colors, strict=True):
        mask[12 * row :, 12 * column :][:7, :7] = color
    annotations = read_annotations(read_with_image(tmp_path, "a_mask.png", mask))
    assert [(a.label, a.region.area) for a in annotations] == [("object", 49)] * 20
