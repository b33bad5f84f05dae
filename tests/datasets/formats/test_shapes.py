import pickle

import numpy as np
import pytest
from datasets.data_files import (
    BOXES,
    HEIGHT,
    TOOLS,
    WIDTH,
    make_coco,
    make_cvat,
    make_label_studio,
    make_labelme,
    make_qupath,
    make_via,
    make_voc,
    make_yolo,
    read_annotations,
    read_boxes,
    read_with_image,
    write_export,
    write_file,
    write_image,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import sightword
from sightword.datasets import read_dataset, summarize_dataset
from sightword.runtime.errors import DataError


def make_export_with_unknown_shape(tool):
    if tool == "cvat":
        return "a.xml", make_cvat(extra_xml='<cuboid label="x"/>')
    if tool == "voc":
        return "a.xml", make_voc().replace(
            "</annotation>", "<object><name>x</name></object></annotation>"
        )
    document = {
        "labelme": make_labelme,
        "via": make_via,
        "qupath": make_qupath,
        "studio": make_label_studio,
    }[tool]()
    if tool == "labelme":
        document["shapes"].append({"label": "x", "shape_type": "blob"})
    elif tool == "via":
        document["a"]["regions"].append({"shape_attributes": {"name": "blob"}})
    elif tool == "qupath":
        document["features"].append({"geometry": {"type": "Blob"}})
    else:
        document[0]["annotations"][0]["result"].append({"value": {"vertices": []}})
    return "a.json", document


@pytest.mark.parametrize("tool", ["cvat", "voc", "labelme", "via", "qupath", "studio"])
def test_shapes_unknown_type_skips_only_that_shape(tmp_path, tool):
    dataset = read_with_image(tmp_path, *make_export_with_unknown_shape(tool))
    assert (read_boxes(dataset), dataset.samples[0].is_fully_annotated, len(dataset.skipped)) == (
        BOXES,
        False,
        1,
    )


TAGS = {"a": ["cat"], "b": ["dog"], "c": [], "d": ["cat", "dog"]}


def make_tagged_exports(tool):
    if tool == "labelme":
        return {
            f"{name}.json": make_labelme([], f"{name}.png")
            | {"flags": {t: t in tags for t in ("cat", "dog")}}
            for name, tags in TAGS.items()
        }
    if tool == "cvat":
        return {
            f"{name}.xml": make_cvat(
                [], f"{name}.png", "".join(f'<tag label="{t}"/>' for t in tags)
            )
            for name, tags in TAGS.items()
        }
    images = [{"id": name, "file_name": f"{name}.png"} for name in TAGS]
    labels = [{"image_id": name, "category_id": t} for name, tags in TAGS.items() for t in tags]
    categories = [{"id": t, "name": t} for t in ("cat", "dog")]
    return {"all.json": {"images": images, "annotations": labels, "categories": categories}}


@pytest.mark.parametrize("tool", ["labelme", "cvat", "coco"])
def test_tags_single_label_gives_crop(tmp_path, tool):
    for name in TAGS:
        write_image(tmp_path / f"{name}.png")
    for name, content in make_tagged_exports(tool).items():
        write_file(tmp_path / name, content)
    dataset = read_dataset(tmp_path)
    assert read_boxes(dataset) == [("cat", (0, 0, WIDTH, HEIGHT)), ("dog", (0, 0, WIDTH, HEIGHT))]
    assert [(s.is_crop, s.is_fully_annotated) for s in dataset.samples] == [(True, False)] * 2
    assert "several labels" in dataset.skipped[0] and "c.png: it has no label" in dataset.skipped[1]


seeded_settings = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def make_span_strategy(side):
    return st.lists(st.integers(0, side), min_size=2, max_size=2, unique=True).map(sorted)


any_box = st.builds(
    lambda xs, ys: (xs[0], ys[0], xs[1], ys[1]),
    make_span_strategy(WIDTH),
    make_span_strategy(HEIGHT),
)


@seeded_settings
@given(st.lists(st.tuples(st.sampled_from(["cat", "dog"]), any_box), min_size=1, max_size=4))
@pytest.mark.slow
def test_formats_same_boxes_give_same_regions(tmp_path_factory, boxes):
    for tool in TOOLS:
        root = tmp_path_factory.mktemp(tool)
        write_export(root, tool, boxes)
        assert read_boxes(root) == boxes


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    "reference", ["a.png", "/home/old/photos/a.png", r"C:\Users\Zoë\A.PNG", r"..\x\a.jpg"]
)
@pytest.mark.parametrize(
    ("images", "labels"), [(".", "."), ("JPEGImages", "Annotations"), ("my pics", "labels")]
)
def test_formats_stale_image_paths_resolve_from_directory_or_file(
    tmp_path, tool, reference, images, labels
):
    file = write_export(tmp_path, tool, image=reference, images=images, labels=labels)
    dataset = pickle.loads(pickle.dumps(read_dataset(tmp_path)))
    assert (dataset.dataset_format, dataset.skipped, dataset.samples[0].is_fully_annotated) == (
        tool,
        [],
        True,
    )
    assert read_boxes(dataset) == read_boxes(file) == read_boxes(file.parent) == BOXES


@pytest.mark.parametrize("tool", TOOLS)
def test_formats_bom_and_crlf_are_ignored(tmp_path, tool):
    write_export(tmp_path, tool)
    for path in [*tmp_path.glob("*.*[tnlv]")]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_boxes(tmp_path) == BOXES


@pytest.mark.parametrize("tool", TOOLS)
def test_shapes_outside_image_are_clipped_or_skipped(tmp_path, tool):
    write_export(
        tmp_path, tool, [("cat", (60, 40, 70, 50)), ("dog", (70, 0, 80, 9)), ("cat", (3, 3, 4, 4))]
    )
    write_image(tmp_path / "extra.jpg")
    assert read_boxes(tmp_path) == [("cat", (60, 40, 64, 48)), ("cat", (3, 3, 4, 4))]
    outside, unlabeled = read_dataset(tmp_path).skipped
    assert "'dog' lies outside" in outside and "extra.jpg" in unlabeled


@pytest.mark.parametrize("tool", ["coco", "labelme", "voc", "cvat"])
@pytest.mark.parametrize("orientation", range(5, 9))
def test_shapes_in_stored_orientation_follow_exif(tmp_path, tool, orientation):
    write_export(tmp_path, tool, BOXES[:1])
    stored = np.zeros((HEIGHT, WIDTH), np.uint8)
    stored[6:40, 4:30] = 255
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as image:
        assert read_boxes(tmp_path) == [("cat", ImageOps.exif_transpose(image).getbbox())]


def test_shapes_resized_image_raises(tmp_path):
    write_export(tmp_path, "coco")
    write_image(tmp_path / "a.png", (32, 24))
    with pytest.raises(DataError, match=r"all\.json.*64×48 image, but .*a\.png is 32×24"):
        read_boxes(tmp_path)
    assert len(summarize_dataset(read_dataset(tmp_path))["errors"]) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", make_yolo() + "1 0.5 0.5\n", "line 3"),
        ("a.txt", "0 30 20 10 10\n", "fractions"),
        ("a.txt", "5 .5 .5 .1 .1\n", "class 5"),
        ("a.txt", make_yolo().replace(".", ","), "line 1"),
        ("a.txt", make_yolo().encode("utf-16"), "UTF-8"),
        ("a.xml", make_voc()[:-9], "not valid XML"),
        ("a.xml", make_voc().replace("xmin", "left"), "'xmin' is missing"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]>' + make_voc(), "Entities"),
        ("all.json", '{"images": [{"id', "not valid JSON"),
        ("all.json", make_coco() | {"categories": [{"id": 1, "name": "cat"}]}, "category id 3"),
        ("all.json", make_coco([("cat", (0, 0, float("nan"), 4))]), "finite"),
        ("all.json", "", "not valid JSON"),
        ("all.xml", "<annotations><track/></annotations>", "video"),
    ],
)
def test_formats_malformed_file_raises_with_cause(tmp_path, name, content, message):
    write_image(tmp_path / "a.png")
    write_file(tmp_path / "classes.txt", "cat\ndog")
    write_file(tmp_path / name, content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read_dataset(tmp_path)


# The regions were counted in the files themselves.
REAL_REGION_COUNTS = {
    "coco/cvat_export": 23, "coco/labelme_export": 12, "coco/panopticapi_rle": 50,
    "cvat/images_1.1": 23, "cvat/datumaro_synthetic/export_project": 5,
    "cvat/datumaro_synthetic/export_task": 4, "labelme/2label": 23, "labelme/bbox_detection": 9,
    "labelme/embedded_imagedata": 4, "labelme/instance_segmentation": 12, "labelme/primitives": 6,
    "labelme/semantic_segmentation": 16, "voc/cvat_export": 20, "voc/labelimg": 25,
    "voc/labelme_bbox": 9, "voc/labelme_seg": 10, "voc/voc2012_original": 3, "yolo/det_coco8": 13,
    "yolo/det_cvat_export": 18, "yolo/det_labelimg": 25, "yolo/seg_coco8": 13,
}  # fmt: skip


@pytest.mark.parametrize("name", REAL_REGION_COUNTS)
def test_formats_real_exports_count_and_train(shared_data, name):
    dataset = read_dataset(shared_data / "formats" / name)
    summary = summarize_dataset(dataset)
    assert summary["regions"] == len(read_annotations(dataset)) == REAL_REGION_COUNTS[name]
    assert set(summary["classes"]) <= set(
        sightword.train(dataset, method="words", initial_words=30).classes
    )


def test_formats_real_exports_of_same_labels_agree(shared_data):
    def read_digests(name):
        return sorted(
            (a.label, a.region.digest) for a in read_annotations(shared_data / "formats" / name)
        )

    panoptic = "coco/panopticapi_rle/panoptic_"
    assert read_digests(panoptic + "coco_detection_format.json") == read_digests(
        panoptic + "examples.json"
    )
    assert read_digests("coco/labelme_export") == read_digests("labelme/instance_segmentation")
    berries = [
        [d for d in read_digests(name) if d[0] == "strawberry"]
        for name in ("cvat/images_1.1", "coco/cvat_export", "yolo/det_cvat_export")
    ]
    assert berries[0] == berries[1] == berries[2]
