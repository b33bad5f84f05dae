import base64

from datasets.data_files import (
    BOXES,
    make_labelme,
    read_annotations,
    read_boxes,
    read_with_image,
    write_file,
    write_image,
)

from sightword.datasets import read_dataset


def test_labelme_flag_on_images_with_shapes_is_not_a_class(tmp_path):
    checked = {"flags": {"checked": True}}
    write_image(tmp_path / "b.png")
    write_file(tmp_path / "b.json", make_labelme([], "b.png") | checked)
    dataset = read_with_image(tmp_path, "a.json", make_labelme() | checked)
    assert read_boxes(dataset) == BOXES and [s.is_fully_annotated for s in dataset.samples] == [
        True,
        True,
    ]


def test_labelme_embedded_image_groups_and_ignored_areas_are_read(tmp_path):
    document = make_labelme(
        [*BOXES, ("cat", (50, 30, 60, 40)), ("__ignore__", (0, 0, 5, 5))], "gone.jpg"
    )
    document["imageData"] = base64.b64encode(write_image(tmp_path / "x.png").read_bytes()).decode()
    document["shapes"][0]["group_id"] = document["shapes"][2]["group_id"] = 0
    document["shapes"].append(
        {"label": "o", "shape_type": "circle", "points": [[30, 20], [36, 28]]}
    )
    dataset = read_dataset(write_file(tmp_path / "set" / "a.json", document))
    cat, _, circle = read_annotations(dataset)
    assert cat.region.area == 26 * 34 + 100 and circle.region.box == (20, 10, 40, 30)
    assert not dataset.samples[0].is_fully_annotated
