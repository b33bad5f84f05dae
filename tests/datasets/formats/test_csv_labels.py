import pytest
from datasets.data_files import (
    BOXES,
    read_annotations,
    read_boxes,
    read_sample_names,
    write_file,
    write_image,
)

from sightword.datasets import read_dataset
from sightword.runtime.errors import DataError


def write_csv_dataset(root, text, name="list.csv", directory="."):
    for number in "123":
        write_image(root / directory / f"{number}.png")
    write_file(root / name, text)
    return root


def read_labels(data, split="train"):
    return [a.label for a in read_annotations(data, split)]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n1.png,cat\n2.png,dog\n3.png,cat",
        "\ufeffsep=;\r\nMy photos;\r\n\r\nClass Name;Image\r\n"
        "cat;1.png\r\ndog;2.png\r\n;\r\ncat;3.png",
        "id\tbreed\n1\tcat\n2\tdog\n3\tcat",
        ",path,label,class_name,age\n0,C:\\x\\1.png,0,cat,3\n1,C:\\x\\2.png,1,dog,2\n2,3.png,0,cat,1",
        "1.png,cat\n2.png,dog\n3.png,cat",
        "Datei,Tier\n1.png,cat\n2.png,dog\n3.png,cat",
        "filename, cat, dog, Unlabeled\n1.png, 1, 0, 0\n2.png, 0, 1, 0\n3.png, 1, 0, 0",
        "image,cat,dog\n1,1.0,0.0\n2,0.0,1.0\n3,1.0,0.0",
    ],
)
def test_csv_class_per_image_gives_crops(tmp_path, text):
    dataset = read_dataset(write_csv_dataset(tmp_path, text, directory="images"))
    assert read_labels(dataset) == read_labels(tmp_path / "list.csv") == ["cat", "dog", "cat"]
    assert (
        all(s.is_crop and not s.is_fully_annotated for s in dataset.samples) and not dataset.skipped
    )


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\n\n1.png,64,48,cat,4,6,30,40\n"
        "1.png,64,48,dog,40,0,64,9\n2.png,64,48,,,,,",
        "1.png,4,6,30,40,cat\n1.png,40,0,64,9,dog\n2.png,,,,,",
        "image;name;x;y;width;height\n1.png;cat;4,0;6,0;26,0;34\n1.png;dog;40;0;24;9\n2.png;;;;;",
        "file,label,cx,cy,w,h\n1.png,cat,17,23,26,34\n1.png,dog,52,4.5,24,9\n2.png,,,,,",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\n1,cat,.0625,.469,.125,.833\n1,dog,.625,1,0,.1875\n2",
    ],
)
def test_csv_row_per_box_gives_boxes(tmp_path, text):
    dataset = read_dataset(write_csv_dataset(tmp_path, text))
    assert read_boxes(dataset) == BOXES
    assert [(s.name, s.is_fully_annotated) for s in dataset.samples] == [
        ("1.png", True),
        ("2.png", True),
    ]


def test_csv_image_with_no_or_several_labels_is_skipped(tmp_path):
    dataset = read_dataset(
        write_csv_dataset(tmp_path, "file,cat,dog\n1.png,1,1\n2.png,0,1\n3.png,0,0")
    )
    assert read_labels(dataset) == ["dog"]
    assert "1.png has several labels" in dataset.skipped[0] and "no label" in dataset.skipped[1]


def test_csv_split_by_column_filename_or_directory_is_selected(tmp_path):
    write_csv_dataset(
        tmp_path / "a", "file,label,split\n1.png,train,train\n2.png,bus,valid\n3.png,car,train"
    )
    write_csv_dataset(tmp_path / "b", "id,label\n1,train\n3,car", "train.csv", "train_images")
    write_file(tmp_path / "b" / "val.csv", "id,label\n2,bus")
    write_image(tmp_path / "b" / "test_images" / "9.png")
    write_file(tmp_path / "b" / "test.csv", "id\n9")
    write_file(tmp_path / "b" / "sample_submission.csv", "id,label\n9,car")
    write_csv_dataset(
        tmp_path / "c" / "train", "filename,train,car\n1.png,1,0\n3.png,0,1", "_classes.csv"
    )
    write_csv_dataset(tmp_path / "c" / "valid", "filename,bus,car\n2.png,1,0", "_classes.csv")
    for root in tmp_path.iterdir():
        assert (read_labels(root), read_labels(root, "test")) == (["train", "car"], ["bus"])


def test_csv_beside_class_directories_wins_unless_redundant(tmp_path):
    for name in ("north/1.png", "south/2.png", "south/3.png"):
        write_image(tmp_path / name)
    write_file(tmp_path / "seen.csv", "file,species\n1.png,cat\n2.png,dog")
    assert read_labels(tmp_path) == ["cat", "dog"]
    write_file(tmp_path / "seen.csv", "file,species\n1.png,north\n2.png,south")
    assert len(read_sample_names(tmp_path)) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ImageId,ClassId,EncodedPixels\n1.png,1,3 4", "'EncodedPixels' are not supported"),
        ('image_id,bbox\n1,"[1, 2, 3, 4]"', "'bbox' are not supported"),
        ("file,label,x,y,w\n1.png,cat,3,4,5", "'x' are not supported"),
        ("file,label,x,y\n1.png,cat,3,four", "line 2: a point must be two numbers"),
        ('image,label\n1.png,"[{""x"": 1}]"', "'label' are not supported"),
        ("file,kind,place\n1.png,cat,here", "which of the columns"),
        ("file,label,class\n1.png,cat,pet", "'label' or 'class'"),
        ("file,label,x1,y1,x2,y2\n1.png,cat,1,2,3,four", "line 2: a box must be four numbers"),
        ("file,label\n1.png,café".encode("cp1252"), "not UTF-8"),
        ("file,label\n1.png,cat".encode("utf-16"), "not UTF-8"),
        ("file,label\ngone.png,cat", "gone.png was not found"),
        ("image_id,label\ngone,cat", "gone was not found"),
        ("file,label", "has no rows"),
    ],
)
def test_csv_unsupported_table_raises_with_filename(tmp_path, text, message):
    with pytest.raises(DataError, match=rf"list\.csv.*{message}"):
        read_dataset(write_csv_dataset(tmp_path, text))


def test_csv_redundant_table_keeps_images_outside_class_directories(tmp_path):
    for name in ("set/cat/1.png", "set/dog/2.png", "set/dog/new.png", "more/cat/3.png"):
        write_image(tmp_path / name)
    rows = "cat/1.png,cat\ndog/2.png,dog\n../more/cat/3.png,cat\ngone.png,cat"
    write_file(tmp_path / "set/list.csv", f"file,label\n{rows}")
    dataset = read_dataset(tmp_path / "set")
    assert read_labels(dataset) == ["cat", "dog", "dog", "cat"]
    assert len(dataset.skipped) == 1 and "gone.png was not found" in dataset.skipped[0]


def test_csv_classes_below_other_directories_are_not_redundant(tmp_path):
    write_image(tmp_path / "may/cat/1.png"), write_image(tmp_path / "june/dog/2.png")
    write_file(tmp_path / "list.csv", "file,label\n1.png,cat\n2.png,dog")
    assert read_labels(tmp_path) == ["cat", "dog"]
