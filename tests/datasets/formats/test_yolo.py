import pytest
from datasets.data_files import (
    BOXES,
    make_yolo,
    read_annotations,
    read_boxes,
    read_sample_names,
    write_export,
    write_file,
    write_image,
)

from sightword.datasets import read_dataset
from sightword.runtime.errors import DataError

NAMES = "names: [cat, dog]\n"


def write_labeled_images(root, *images):
    for image in images:
        write_image(root / f"{image}.png")
        write_file(root / f"{image.replace('images/', 'labels/')}.txt", make_yolo())
    return root


def write_label_file(root, text):
    write_image(root / "images" / "a.png")
    write_file(root / "labels" / "a.txt", text)
    write_file(root / "classes.txt", "cat\ndog")
    return root


def append_columns(suffix):
    """Return each box's line, followed by `suffix(number, x0, y0, x1, y1)`."""
    rows = zip(make_yolo().splitlines(), BOXES, strict=True)
    return "".join(
        f"{line} {suffix(number, x0 / 64, y0 / 48, x1 / 64, y1 / 48)}\n"
        for number, (line, (_, (x0, y0, x1, y1))) in enumerate(rows, 1)
    )


@pytest.mark.parametrize(
    "suffix",
    [
        lambda n, x0, y0, x1, y1: f"{x0} {y0} 2 {x1} {y1} 2",
        lambda n, x0, y0, x1, y1: f"{x0} {y0} 1.000000 0 0 0",
        lambda n, x0, y0, x1, y1: f"{x0} {y0} 2",
        lambda n, x0, y0, x1, y1: f"{x0} {y0} {x1} {y0} {x1} {y1} {x0} {y1}",
        lambda n, x0, y0, x1, y1: f"{x0} {y0} 0.98 {x1} {y0} 0.4 {x1} {y1} 0.7 0.91",
        lambda n, *_: "0.93",
        lambda n, *_: f"{n}",
        lambda n, *_: f"0.93 {n}",
        lambda n, *_: "0.93 1",
        lambda n, *_: "0.93 417",
    ],
)
def test_yolo_keypoints_confidences_and_track_ids_give_box(tmp_path, suffix):
    assert read_boxes(write_label_file(tmp_path, append_columns(suffix))) == BOXES
    assert all(a.region.is_box for a in read_annotations(tmp_path))


def test_yolo_leading_track_id_gives_box(tmp_path):
    text = "".join(f"{line[0]} {n} {line[2:]}\n" for n, line in enumerate(make_yolo().splitlines()))
    assert read_boxes(write_label_file(tmp_path, text)) == BOXES


@pytest.mark.parametrize("suffix", ["", " 0.9", " 0.9 12", " 12"])
@pytest.mark.parametrize(
    ("polygon", "area"),
    [
        ("0.5 0.25 0.75 0.5 0.5 0.75 0.25 0.5", 32 * 24 / 2),
        ("0 0 1 0 1 1 0 1", 64 * 48),
        ("0.25 0.5 0.75 0.5 0.5 1.0", 32 * 24 / 2),
        ("0.25 0.5 0.5 0.5 0.5 1 0 1 0 0.5", 32 * 24),
    ],
)
def test_yolo_rotated_boxes_and_polygons_stay_polygons(tmp_path, polygon, area, suffix):
    (shape,) = read_annotations(write_label_file(tmp_path, f"0 {polygon}{suffix}"))
    assert shape.region.area == pytest.approx(area, 0.03)


def test_yolo_angle_column_raises(tmp_path):
    with pytest.raises(DataError, match=r"a\.txt.*line 1: -0.7 is neither"):
        read_dataset(write_label_file(tmp_path, "0 .5 .5 .2 .2 -0.7"))


def test_yolo_config_data_yaml_wins_over_other_yaml(tmp_path):
    write_labeled_images(tmp_path, "images/a")
    write_file(tmp_path / "args.yaml", "names: [x, y]")
    write_file(tmp_path / "broken.yaml", "a: [")
    write_file(tmp_path / "coco.yaml", "names: [person, bicycle]")
    with pytest.raises(DataError, match=r"args\.yaml and coco\.yaml name the classes differently"):
        read_dataset(tmp_path)
    write_file(tmp_path / "data.yaml", NAMES)
    assert read_boxes(tmp_path) == BOXES
    assert [label for label, _ in read_boxes(tmp_path / "coco.yaml")] == ["person", "bicycle"]


def test_yolo_adjacent_datasets_keep_separate_names(tmp_path):
    write_labeled_images(tmp_path, "one/images/a", "two/images/a")
    write_file(tmp_path / "one" / "data.yaml", NAMES)
    write_file(tmp_path / "two" / "data.yaml", "names: [dog, cat]")
    assert [label for label, _ in read_boxes(tmp_path)] == ["cat", "dog", "dog", "cat"]


@pytest.mark.parametrize("data_path", ["", "data.yaml"])
@pytest.mark.parametrize(
    "splits",
    [
        "train: images/mon\nval: images/tue",
        "train: [images/mon/x]\nvalidation: ./images/tue/",
        "train: ../images/mon\nval: ../images/tue\ntest: ../images/none",
        "path: /content/gone\ntrain: images\\mon\nval: images\\tue",
        "train: /content/set/images/mon\nval: /content/set/images/tue",
        "train: lists/one.txt\nval: lists/two.txt",
    ],
)
def test_yolo_config_nested_directories_with_same_filenames_give_splits(
    tmp_path, splits, data_path
):
    write_labeled_images(tmp_path, "images/mon/x/a", "images/tue/x/a", "images/wed/x/a")
    write_file(tmp_path / "lists" / "one.txt", "./../images/mon/x/a.png")
    write_file(tmp_path / "lists" / "two.txt", str(tmp_path / "images/tue/x/a.png"))
    write_file(tmp_path / "data.yaml", NAMES + splits)
    assert read_sample_names(tmp_path / data_path) == ["images/mon/x/a.png"]
    assert read_sample_names(tmp_path / data_path, "test") == ["images/tue/x/a.png"]


def test_yolo_config_splits_override_directory_names(tmp_path):
    write_labeled_images(
        tmp_path, "train/images/a", "more/images/b", "valid/images/c", "test/images/d"
    )
    write_file(
        tmp_path / "data.yaml", NAMES + "train: [train/images, more/images]\nval: valid/images"
    )
    assert read_sample_names(tmp_path) == ["more/images/b.png", "train/images/a.png"]
    assert read_sample_names(tmp_path / "data.yaml", "test") == ["valid/images/c.png"]


def test_yolo_config_as_path_ignores_sibling_files(tmp_path, monkeypatch):
    write_labeled_images(tmp_path, "cafe\u0301/images/train/a", "cfg/images/train/b")
    write_file(tmp_path / "cfg" / "all.json", '{"images": [')
    config = write_file(tmp_path / "cfg" / "a.yaml", NAMES + "train: ../café/images/train")
    assert (
        read_sample_names(config) == ["cafe\u0301/images/train/a.png"]
        and read_boxes(config) == BOXES
    )
    monkeypatch.chdir(tmp_path)
    write_file(config, NAMES + "path: café\ntrain: images/train")
    assert read_sample_names("cfg/a.yaml") == ["cafe\u0301/images/train/a.png"]
    write_file(config, NAMES + "train: ../gone/images/train")
    with pytest.raises(DataError, match=r"no images were found at \.\./gone/images/train"):
        read_dataset(config)


def test_yolo_image_without_label_file_is_negative(tmp_path):
    write_labeled_images(tmp_path, "images/train/a")
    for name in ("images/train/b.png", "images/train/none/c.png", "images/test/d.png", "plot.png"):
        write_image(tmp_path / name)
    expected = ["images/train/a.png", "images/train/b.png", "images/train/none/c.png"]
    assert read_sample_names(tmp_path) == expected and read_boxes(tmp_path) == [
        ("0", BOXES[0][1]),
        ("1", BOXES[1][1]),
    ]
    assert all(sample.is_fully_annotated for sample in read_dataset(tmp_path).samples)
    config = write_file(tmp_path / "data.yaml", NAMES + "train: images/train\ntest: images/test")
    assert read_sample_names(config) == read_sample_names(tmp_path) == expected
    with pytest.raises(DataError, match="no YOLO labels"):
        read_dataset(config, "test")


@pytest.mark.parametrize("other", ["labels/renamed.txt", "masks/b.png"])
def test_yolo_image_with_possible_labels_is_not_negative(tmp_path, other):
    write_labeled_images(tmp_path, "images/a")
    write_image(tmp_path / "images" / "b.png")
    write_file(tmp_path / other, make_yolo()) if other.endswith("txt") else write_image(
        tmp_path / other
    )
    assert read_sample_names(tmp_path) == ["images/a.png"]


@pytest.mark.parametrize(
    ("image", "text", "is_matched"),
    [
        ("a", "0a1b2c3d-a", True),
        ("my photo", "0a1b2c3d__my_photo", True),
        ("my photo", "0a1b2c3d-my%20photo", True),
        ("0a1b2c3d-a", "a", True),
        ("0a1b2c3d-a", "ffffffff-a", False),
        ("a", "20240131-a", False),
    ],
)
def test_yolo_upload_prefix_on_one_side_matches(tmp_path, image, text, is_matched):
    write_labeled_images(tmp_path, "images/z")
    write_image(tmp_path / "images" / f"{image}.png")
    write_file(tmp_path / "labels" / f"{text}.txt", make_yolo())
    assert len(read_boxes(tmp_path)) == (4 if is_matched else 2)
    assert (f"images/{image}.png" in read_sample_names(tmp_path)) == is_matched


def test_yolo_polygons_and_confidences_get_numeric_or_yaml_names(tmp_path, caplog):
    write_image(tmp_path / "images" / "a.png")
    write_image(tmp_path / "images" / "empty.png")
    write_file(tmp_path / "labels" / "empty.txt", "")
    write_file(tmp_path / "labels" / "a.txt", "0 0 0 .5 0 .5 .5 0 .5\n1 .5 .5 .25 .5 0.93\n")
    assert read_boxes(tmp_path) == [("0", (0, 0, 32, 24)), ("1", (24, 12, 40, 36))]
    assert "classes go by number" in caplog.text and len(read_sample_names(tmp_path)) == 2
    write_file(tmp_path / "data.yaml", "names: [no, 007]")
    assert [label for label, _ in read_boxes(tmp_path)] == ["no", "007"]


def test_yolo_config_without_splits_is_not_listed_as_skipped(tmp_path):
    write_export(tmp_path, "yolo", images="images", labels="labels")
    assert read_dataset(write_file(tmp_path / "data.yaml", "names: [cat, dog]")).skipped == []
