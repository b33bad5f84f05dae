import pytest
from datasets.data_files import (
    BOXES,
    HEIGHT,
    WIDTH,
    make_coco,
    make_label_studio,
    read_annotations,
    read_boxes,
    read_sample_names,
    read_with_image,
    write_file,
    write_image,
)
from PIL import Image

from sightword.runtime.errors import DataError


def make_task(*values):
    (task,) = make_label_studio([])
    task["annotations"][0]["result"] = [{"id": key, "value": value} for key, value in values]
    return [task]


def test_label_studio_shape_types_give_regions(tmp_path):
    rotated = {"x": 50, "y": 25, "width": 25, "height": 50, "rotation": 90}
    task = make_task(
        ("a", rotated),
        ("a", rotated | {"labels": ["box"]}),
        ("b", {"points": [[0, 0], [50, 0], [50, 50]], "polygonlabels": ["wedge"]}),
        ("c", {"x": 50, "y": 50, "radiusX": 25, "radiusY": 25, "ellipselabels": ["oval"]}),
        ("d", {"text": ["a remark"]}),
    )
    dataset = read_with_image(tmp_path, "project.json", task)
    expected = [("box", (8, 12, 32, 28)), ("wedge", (0, 0, 32, 24)), ("oval", (16, 12, 48, 36))]
    assert read_boxes(dataset) == expected and dataset.samples[0].is_fully_annotated


def test_label_studio_brush_rle_gives_mask(tmp_path):
    # Label Studio's own encoder gave this for columns 1 to 3 of rows 1 and 2, in 5×4 pixels.
    encoded = [0, 0, 0, 80, 57, 27, 254, 23, 0, 183, 255, 56, 5, 191, 252, 46, 0]  # fmt: skip
    write_image(tmp_path / "a.png", (5, 4))
    (brush,) = read_annotations(
        write_file(tmp_path / "p.json", make_task(("a", {"rle": encoded, "brushlabels": ["x"]})))
    )
    assert (brush.region.box, brush.region.area) == ((1, 1, 4, 3), 6)


def test_label_studio_cancelled_tasks_are_skipped_and_json_min_is_read(tmp_path):
    completed, cancelled = make_label_studio(
        image="/data/local-files/?d=my%20set/a.png"
    ) + make_label_studio(image="b.png")
    cancelled["annotations"][0]["was_cancelled"] = True
    write_image(tmp_path / "b.png")
    assert read_sample_names(read_with_image(tmp_path, "p.json", [completed, cancelled])) == [
        "a.png"
    ]
    values = [result["value"] for result in completed["annotations"][0]["result"]]
    task = {"image": "/data/upload/3/0a1b2c3d-a.png", "annotator": 1, "annotation_id": 1}
    assert read_boxes(read_with_image(tmp_path, "p.json", [task | {"label": values}])) == BOXES
    full_image = [("cat", (0, 0, WIDTH, HEIGHT))]
    assert read_boxes(read_with_image(tmp_path, "p.json", [task | {"choice": "cat"}])) == full_image


def test_label_studio_stored_size_shapes_follow_exif(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (HEIGHT, WIDTH)).save(tmp_path / "a.png", exif=exif)
    document = make_coco() | {"info": {"contributor": "Label Studio"}}
    document["images"][0].update(width=HEIGHT, height=WIDTH)
    assert read_boxes(write_file(tmp_path / "result.json", document)) == BOXES
    assert read_boxes(write_file(tmp_path / "tasks.json", make_label_studio())) == BOXES


@pytest.mark.parametrize(
    ("data", "targets"),
    [
        ({"before": "a.png", "after": "b.png"}, [{"to_name": "before"}, {"to_name": "after"}]),
        ({"image1": "a.png", "image2": "b.png"}, [{"to_name": "img-1"}, {"to_name": "img-2"}]),
        ({"pages": ["a.png", "b.png"]}, [{"item_index": 0}, {"item_index": 1}]),
    ],
)
def test_label_studio_results_land_on_their_image(tmp_path, data, targets):
    (task,) = make_label_studio()
    task["data"] = data
    for result, target in zip(task["annotations"][0]["result"], targets, strict=True):
        result |= target
    write_image(tmp_path / "b.png")
    samples = read_with_image(tmp_path, "p.json", [task]).samples
    labels = {sample.name: [a.label for a in sample.open()[1]] for sample in samples}
    assert labels == {"a.png": ["cat"], "b.png": ["dog"]}


def test_label_studio_reference_image_is_skipped_and_unknown_target_raises(tmp_path):
    (task,) = make_label_studio(BOXES[:1])
    task["data"] = {"reference": "b.png", "image": "a.png"}
    (result,) = task["annotations"][0]["result"]
    result["to_name"] = "image"
    write_image(tmp_path / "b.png")
    assert read_sample_names(read_with_image(tmp_path, "p.json", [task])) == ["a.png"]
    result["to_name"] = "view"
    with pytest.raises(DataError, match="to_name 'view' matches none"):
        read_with_image(tmp_path, "p.json", [task])
