"""labelmap.txt, and outputs inside a dataset, which must not change how it is read."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from cli_fixtures import read_annotations, read_files, write_image
from datasets.data_files import make_qupath
from PIL import Image

import sightword

LABEL_FILES = {
    "crops": {},
    "csv": {"labels.csv": "file,label\na.png,cat\nb.png,dog\n"},
    "qupath": {"cow/a.geojson": json.dumps(make_qupath())},
}


def read_class_areas(data, name):
    (sample,) = (s for s in sightword.read_dataset(data).samples if Path(s.image).name == name)
    return {a.label: a.region.area for a in sample.open()[1]}


def write_dataset(dataset_format):
    write_image("ds/cow/a.png"), write_image("ds/sheep/b.png", "checks")
    for name, text in LABEL_FILES[dataset_format].items():
        Path("ds", name).write_text(text)
    return read_format_and_labels()


def read_format_and_labels(data="ds"):
    dataset = sightword.read_dataset(data)
    return dataset.dataset_format, {s.name: [a.label for a in s.open()[1]] for s in dataset.samples}


@pytest.mark.parametrize("dataset_format", LABEL_FILES)
@pytest.mark.parametrize(
    "command", [("segment", "-o"), ("detect", "--format=labelme", "-o"), ("detect", "--labels")]
)
def test_label_output_in_dataset_root_is_rejected(run_cli, dataset_format, command):
    write_dataset(dataset_format)
    before = read_files("ds")
    run_cli(*command, "ds", "m", "ds").assert_error(2, "another directory")
    assert read_files("ds") == before


@pytest.mark.parametrize("dataset_format", LABEL_FILES)
@pytest.mark.parametrize(
    "command",
    [
        ("segment", "-o", "ds/out"),
        ("segment", "-o", "ds/sheep"),
        ("detect", "-o", "ds/out", "--format=labelme"),
        ("detect", "-o", "ds/sheep", "--format=labelme"),
        ("detect", "-o", "ds/detections.coco.json"),
        ("detect", "--labels", "ds/out", "--counts", "ds/counts.csv"),
        ("detect", "-o", "ds/detections.csv", "--draw", "ds/boxes"),
    ],
)
def test_results_inside_dataset_do_not_change_its_labels(run_cli, dataset_format, command):
    before = write_dataset(dataset_format)
    assert before[0] == dataset_format
    assert run_cli(*command, "m", "ds/sheep").status == 0
    assert read_format_and_labels() == before


def test_results_edited_or_read_directly_count_as_labels(run_cli):
    write_dataset("crops")
    run_cli("segment", "m", "ds", "-o", "ds/out")
    shutil.copytree("ds/out", "alone/out")
    assert [read_format_and_labels(data)[0] for data in ("ds", "ds/out", "alone")] == [
        "crops",
        "masks",
        "masks",
    ]
    with Image.open("ds/out/masks/cow/a.png") as mask:
        mask.putpixel((0, 0), 0 if mask.getpixel((0, 0)) else 1)
        mask.save("ds/out/masks/cow/a.png")
    assert read_format_and_labels()[0] == "masks"


@pytest.mark.parametrize(
    "command",
    [("segment", "ds"), ("detect", "ds/images", "--format=labelme"), ("detect", "ds/a.coco.json")],
)
@pytest.mark.parametrize(
    "labels",
    [
        {"masks/a.png": None, "classes.txt": "grass\ncow\n"},
        {"masks/a.png": None},
        {"images/a_mask.png": None},
        {"labels/a.txt": "0 0.5 0.5 0.2 0.2\n"},
        {"Annotations/a.xml": "<annotation></annotation>"},
    ],
)
def test_label_output_shadowing_dataset_labels_is_rejected(run_cli, command, labels):
    write_image("ds/images/a.png")
    for name, text in labels.items():
        (path := Path("ds", name)).parent.mkdir(exist_ok=True)
        path.write_text(text) if text else Image.new("L", (64, 64), 1).save(path)
    before = sorted(Path("ds").rglob("*"))
    run_cli(command[0], "m", "ds/images", "-o", *command[1:]).assert_error(2, "another directory")
    assert sorted(Path("ds").rglob("*")) == before


def test_labelme_image_with_user_file_gets_no_second_file(run_cli, four_images):
    Path("in/1.json").write_text("{}")
    run_cli("detect", "m", "in", "-o", "in", "--format", "labelme")
    assert set(read_files("in")) == {
        f"{n}.{suffix}" for n in range(4) for suffix in ("png", "json")
    }
    assert Path("in/1.json").read_text() == "{}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda text: text.replace("stripes", "zebra"), "zebra"),
        (lambda text: "stripes".join(p.replace("stripes", "checks") for p in text.split("checks")),
         "checks"),
        (lambda text: "".join(reversed(text.splitlines(True))), "stripes"),
        (lambda text: f"\ufeff{text}mine:1,2,3::".replace("\n", "\r\n"), "stripes"),
    ],
)  # fmt: skip
def test_label_map_edits_persist_and_apply_to_later_masks(run_cli, model, change, name):
    run_cli("segment", "m", write_image("a.png"), "-o", "out")
    label_map = Path("out/labelmap.txt")
    label_map.write_bytes(edited := change(label_map.read_text()).encode())
    assert run_cli("segment", "m", write_image("b.png", seed=1), "-o", "out").status == 0
    assert label_map.read_bytes() == edited
    white = np.full((64, 64, 3), 250, np.uint8)
    model.teach([sightword.Example(white, "a-snow")]).save("m")
    Image.fromarray(white).save("c.png")
    for _ in range(2):
        assert run_cli("segment", "m", "c.png", "-o", "out").status == 0
    assert label_map.read_bytes().startswith(edited.rstrip())
    assert label_map.read_text().count("a-snow") == 1
    for file, expected in ("a.png", name), ("b.png", name), ("c.png", "a-snow"):
        areas = read_class_areas("out", file)
        assert max(areas, key=areas.get) == expected


def test_label_map_without_model_class_is_rejected(run_cli):
    run_cli("segment", "m", write_image("a.png"), "-o", "out")
    rows = Path("out/labelmap.txt").read_text().splitlines(True)
    Path("out/labelmap.txt").write_text("".join(row for row in rows if "checks" not in row))
    run_cli("segment", "m", "a.png", "-o", "out").assert_error(2, "labelmap.txt", "'checks'")


def test_segment_beside_unrelated_dataset_succeeds(run_cli):
    write_image("train_cows/images/a.png")
    Path("train_cows/classes.txt").write_text("cow\n")
    assert run_cli("segment", "m", "train_cows/images", "-o", "test_run").status == 0


def test_label_map_of_user_is_not_replaced(run_cli):
    write_image("data/images/a.png")
    Path("data/labelmap.txt").write_text("mine:1,2,3::\n")
    run_cli("segment", "m", "data/images", "-o", "data").assert_error(2, "labelmap.txt")
    assert sorted(path.name for path in Path("data").iterdir()) == ["images", "labelmap.txt"]
    assert Path("data/labelmap.txt").read_text() == "mine:1,2,3::\n"


@pytest.mark.slow
def test_segment_changed_classes_keep_earlier_masks_valid(run_cli, model):
    run_cli("segment", "m", write_image("a.png", "scene"), "-o", "out")
    before = {a.label: a.region.area for a in read_annotations("out")["a.png"]}
    model.teach([sightword.Example(np.full((64, 64, 3), 250, np.uint8), "a-first")]).save("m")
    (row,) = run_cli("segment", "m", write_image("b.png", "scene"), "-o", "out", "--json").json
    after = {
        name: {a.label: a.region.area for a in annotations}
        for name, annotations in read_annotations("out").items()
    }
    assert after == {"a.png": before, "b.png": {k: n for k, n in row["areas"].items() if n}}
