import numpy as np
import pytest
from datasets.data_files import (
    HEIGHT,
    WIDTH,
    read_boxes,
    write_file,
    write_image,
)
from PIL import Image

from sightword.datasets import read_dataset
from sightword.datasets.label_map import read_label_map
from sightword.runtime.errors import DataError

FULL_IMAGE, COW, SKY = (0, 0, WIDTH, HEIGHT), (8, 5, 30, 20), (40, 30, 60, 44)
EXPECTED = [("background", FULL_IMAGE), ("cow", COW), ("sky", SKY)]


def write_mask_dataset(root, label_files, values=(0, 1, 2)):
    indices = np.zeros((HEIGHT, WIDTH), np.uint8)
    indices[5:20, 8:30], indices[30:44, 40:60] = 1, 2
    write_image(root / "images" / "a.png")
    write_file(root / "masks" / "a.png", np.uint8(values)[indices])
    for name, text in label_files.items():
        write_file(root / name, text)
    return root


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "# 3 classes\nbackground\n#animals\ncow  # with calves\n#\nsky"),
        ("labels.txt", "__ignore__\n_background_\ncow\nsky"),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, cow\n2, sky"),
        ("_classes.csv", '\ufeff"Pixel Value";"Class"\r\n2;"sky"\r\n;\r\n0;background\r\n1;cow'),
        ("_classes.csv", "Class,Pixel Value,Note\nbackground,0.0,\ncow,1.0,brown\nsky,2.0,"),
        ("class_dict.csv", "name,r,g,b\nbackground,0,0,0\ncow,9,0,0\nsky,0,9,0"),
        ("labelmap.txt", "background:0,0,0::\n# dog:5,5,5::\ncow:9,0,0::\nsky:0,9,0::"),
    ],
)
def test_label_map_file_variants_name_the_mask_values(tmp_path, name, text):
    dataset = read_dataset(write_mask_dataset(tmp_path, {name: text}))
    assert read_boxes(dataset) == EXPECTED and not dataset.skipped
    assert dataset.class_numbers == {"background": 0, "cow": 1, "sky": 2}


def test_label_map_names_with_hash_are_not_comments(tmp_path):
    names = ("# 1", "#2 screw", "C#", "#ff0000", "bolt # 5", "nut #3")
    assert read_label_map(write_file(tmp_path / "classes.txt", "\n".join(names))).names == names
    rows = [f"{name}:{n},0,1::" for n, name in enumerate([*names, "# of cows", "void"])]
    path = write_file(
        tmp_path / "labelmap.txt", "\n".join(["# label:color_rgb:parts:actions", *rows])
    )
    assert read_label_map(path).names == (*names, "# of cows", None)
    assert read_label_map(write_file(path, "# 1:1,2,3::")).names == ("# 1",)


def test_class_table_with_gaps_and_unused_classes_is_read(tmp_path):
    table = {"_classes.csv": "Pixel Value, Class\n0, background\n7, cow\n9, dog, big\n255, sky"}
    dataset = read_dataset(write_mask_dataset(tmp_path, table, (0, 7, 255)))
    assert read_boxes(dataset) == EXPECTED
    assert dataset.class_numbers == {"background": 0, "cow": 7, "dog, big": 9, "sky": 255}
    with pytest.raises(DataError, match=r"index 3 is missing from .*_classes\.csv"):
        read_boxes(write_mask_dataset(tmp_path, table, (0, 7, 3)))


@pytest.mark.parametrize(
    ("rows", "message"), [("x, cow", "line 2 needs a class"), ("1, cow\n1, sky", "value of cow")]
)
def test_class_table_invalid_row_raises_with_filename(tmp_path, rows, message):
    with pytest.raises(DataError, match=rf"_classes\.csv: .*{message}"):
        read_boxes(write_mask_dataset(tmp_path, {"_classes.csv": f"Pixel Value, Class\n{rows}"}))


SORTED_MAP = "background:1,1,9::\nsky:0,9,0::\ncow:9,0,0::\nvoid:0,0,0::"


@pytest.mark.parametrize(
    ("values", "classes", "label_map"),
    [
        ((0, 1, 2), "background\ncow\nsky", SORTED_MAP),
        ((0, 255, 255), "cow", "background:1,1,9::\napple:0,9,0::"),
    ],
)
def test_label_map_conflicting_class_list_raises(tmp_path, values, classes, label_map):
    write_mask_dataset(tmp_path, {"classes.txt": classes, "labelmap.txt": label_map}, values)
    with pytest.raises(DataError, match=r"in \S*labelmap\.txt but cow in \S*classes\.txt"):
        read_boxes(tmp_path)


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        ((0, 2, 1), "background\nsky\ncow"),
        ((0, 2, 1), "sky\ncow"),
        (((1, 1, 9), (9, 0, 0), (0, 9, 0)), "cow\nsky"),
    ],
)
def test_label_map_compatible_class_list_is_accepted(tmp_path, values, classes):
    write_mask_dataset(tmp_path, {"classes.txt": classes, "labelmap.txt": SORTED_MAP}, values)
    dataset = read_dataset(tmp_path)
    assert read_boxes(dataset) == EXPECTED and dataset.class_colors["cow"] == (9, 0, 0)


def test_class_numbers_and_colors_without_indices_come_from_masks(tmp_path):
    gray_map = {"labelmap.txt": "background:0,0,0::\ncow:100,100,100::\nsky:200,200,200::"}
    dataset = read_dataset(write_mask_dataset(tmp_path / "grey", gray_map, (0, 100, 200)))
    assert dataset.class_numbers == {"background": 0, "cow": 100, "sky": 200}
    mask = Image.open(
        write_mask_dataset(tmp_path / "palette", {}, (0, 2, 10)) / "masks" / "a.png"
    ).copy()
    mask.putpalette(bytes(range(33)))
    write_file(tmp_path / "palette" / "masks" / "a.png", mask)
    dataset = read_dataset(tmp_path / "palette")
    assert dataset.class_numbers == {"0": 0, "2": 2, "10": 10}
    assert dataset.class_colors == {"0": (0, 1, 2), "2": (6, 7, 8), "10": (30, 31, 32)}


@pytest.mark.parametrize("row_format", ["{} {}", "{}: {}", "{}\t{}", "{},{}"])
def test_class_list_with_explicit_indices_is_sorted(tmp_path, row_format):
    rows = [row_format.format(*row) for row in ((2, "sky"), (0, "background"), (1, "cow"))]
    assert read_boxes(write_mask_dataset(tmp_path, {"classes.txt": "\n".join(rows)})) == EXPECTED


def test_class_list_other_numbers_are_names_or_raise(tmp_path):
    for names in ("1 euro", "2 euro"), ("0 mm", "1 mm"), ("0,5 l", "1,5 l"), ("1:2", "1:4"):
        assert read_label_map(write_file(tmp_path / "classes.txt", "\n".join(names))).names == names
    with pytest.raises(DataError, match="from 0"):
        read_label_map(write_file(tmp_path / "classes.txt", "1: cow\n2: sky"))
