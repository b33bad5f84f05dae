"""Points in every format that has them."""

import numpy as np
import pytest
import tifffile
from datasets.data_files import (
    BOXES,
    HEIGHT,
    WIDTH,
    make_cell_counter,
    make_coco,
    make_cvat,
    make_label_studio,
    make_labelme,
    make_qupath,
    read_annotations,
    read_boxes,
    read_with_image,
    write_file,
    write_image,
)
from PIL import Image, ImageOps
from roifile import ROI_TYPE, ImagejRoi

from sightword.datasets import read_dataset, summarize_dataset
from sightword.reports import contact_sheet
from sightword.runtime.errors import DataError

POSITIONS = [(10, 12), (30, 40), (50, 20)]
GEESE = [("goose", x, y) for x, y in POSITIONS]
OBJECTS = [("object", x, y) for x, y in POSITIONS]


def read_points(data):
    return sorted((a.label, *a.region.box[:2]) for a in read_annotations(data) if a.region.is_point)


def make_point_roi(positions, name, **fields):
    roi = ImagejRoi.frompoints(positions, name=name)
    roi.roitype = ROI_TYPE.POINT
    for key, values in fields.items():
        setattr(roi, key, np.array(values))
    return roi.tobytes()


def make_dotdotgoose(positions=POSITIONS):
    points = {"a.png": {"goose": [{"x": x + 0.4, "y": y + 0.4} for x, y in positions]}}
    return {"classes": ["goose", "duck"], "points": points, "colors": {}}


def make_table(header, row):
    return "\n".join([header, *(row.format(x=x, y=y) for x, y in POSITIONS)])


def make_point_exports():
    labelme, coco, qupath, tasks = (
        make([]) for make in (make_labelme, make_coco, make_qupath, make_label_studio)
    )
    coco["categories"] = [{"id": 1, "name": "goose"}]
    regions = []
    for x, y in POSITIONS:
        labelme["shapes"].append({"label": "goose", "shape_type": "point", "points": [[x, y]]})
        coco["annotations"].append({"image_id": 7, "category_id": 1, "keypoints": [x, y, 2]})
        value = {"x": (x + 0.5) * 100 / WIDTH, "y": (y + 0.5) * 100 / HEIGHT, "width": 0.5}
        tasks[0]["annotations"][0]["result"].append(
            {"to_name": "img-1", "value": value | {"keypointlabels": ["goose"]}}
        )
        shape = {"name": "point", "cx": x, "cy": y}
        regions.append({"shape_attributes": shape, "region_attributes": {"bird": "goose", "id": x}})
    qupath["features"].append(
        {
            "type": "Feature",
            "geometry": {"type": "MultiPoint", "coordinates": POSITIONS},
            "properties": {"objectType": "annotation", "classification": {"name": "goose"}},
        }
    )
    markers = [(x, y, 1) for x, y in POSITIONS]
    cvat_points = '<points label="goose" points="10,12;30,40;50,20"/>'
    return {
        "labelme": ("a.json", labelme),
        "coco": ("all.json", coco),
        "cvat": ("all.xml", make_cvat([], extra_xml=cvat_points)),
        "labelstudio": ("all.json", tasks),
        "via": ("all.json", {"a": {"filename": "a.png", "regions": regions}}),
        "qupath": ("a.geojson", qupath),
        "imagej": ("a.roi", make_point_roi(POSITIONS, "goose")),
        "cellcounter": ("CellCounter_a.xml", make_cell_counter([("goose", markers), ("", [])])),
        "dotdotgoose": ("counts.pnt", make_dotdotgoose()),
        "csv": ("points.csv", make_table("file,x,y,label", "a.png,{x},{y},goose")),
    }


@pytest.mark.parametrize("tool", make_point_exports())
def test_points_of_each_tool_are_read_and_counted(tmp_path, tool):
    name, content = make_point_exports()[tool]
    dataset = read_with_image(tmp_path / "survey", name, content)
    assert (dataset.dataset_format, dataset.skipped) == (tool, [])
    assert dataset.samples[0].is_fully_annotated and not dataset.samples[0].is_completeness_explicit
    assert read_points(dataset) == read_points(tmp_path) == GEESE
    assert read_points(tmp_path / "survey" / name) == GEESE
    summary = summarize_dataset(dataset)
    assert (summary["points"], summary["classes"]) == (3, {"goose": 3})


@pytest.mark.parametrize(
    ("name", "header", "row", "expected"),
    [
        ("p.csv", "Image;X;Y;Class", "a.png;{x},5;{y},25;goose", GEESE),
        ("p.csv", "survey id,image,class,x,y", ",a.png,goose,{x}.0,{y}.0", GEESE),
        ("p.csv", "", "a.png,{x},{y},goose", GEESE),
        ("p.csv", "", "goose,{x},{y},a.png,64,48", GEESE),
        ("p.csv", "file,x,y,uuid", "a.png,{x},{y},f{x}", OBJECTS),
        ("p.csv", "file,cx,cy,comment", "a,{x},{y},", OBJECTS),
        ("a.csv", "index,axis-0,axis-1", "0,{y},{x}", OBJECTS),
        ("a.csv", " ,Area,Mean,X,Y", "1,0,7,{x}.5,{y}.5", OBJECTS),
        ("a.png-points.tsv", "x\ty\tclass\tname\tcolor", "{x}\t{y}\tgoose\t\t-1", GEESE),
    ],
)
def test_points_table_dialects_give_same_points(tmp_path, name, header, row, expected):
    assert read_points(read_with_image(tmp_path, name, make_table(header, row))) == expected


def test_points_table_of_image_positions_leaves_class_directories(tmp_path):
    write_image(tmp_path / "cat/a.png"), write_image(tmp_path / "dog/b.png")
    write_file(tmp_path / "sites.csv", "file,x,y\na.png,8.5,47.3\nb.png,8.6,47.1")
    assert read_dataset(tmp_path).dataset_format == "crops"


def test_points_imagej_results_of_calibrated_image_raise(tmp_path):
    metadata = {"unit": "um"}
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pixels, imagej=True, resolution=(2, 2), metadata=metadata)
    write_file(tmp_path / "a.csv", make_table(" ,X,Y", "1,{x},{y}"))
    with pytest.raises(DataError, match="in pixels or in µm"):
        read_dataset(tmp_path)


def test_points_on_border_are_kept_and_outside_are_skipped(tmp_path):
    text = "file,x,y\na.png,64,48\na.png,-0.3,0\na.png,70,5"
    dataset = read_with_image(tmp_path, "p.csv", text)
    assert read_points(dataset) == [("object", 0, 0), ("object", 63, 47)]
    assert "outside" in dataset.skipped[0]


@pytest.mark.parametrize("orientation", range(2, 9))
def test_points_dotdotgoose_ignores_exif(tmp_path, orientation):
    pixels, exif = np.zeros((HEIGHT, WIDTH), np.uint8), Image.Exif()
    pixels[12, 10], exif[274] = 255, orientation
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    write_file(tmp_path / "a.pnt", make_dotdotgoose([(10, 12)]))
    with Image.open(tmp_path / "a.png") as image:
        ((y, x),) = np.argwhere(np.array(ImageOps.exif_transpose(image)))
    assert read_points(tmp_path) == [("goose", x, y)]


def test_points_dotdotgoose_uncounted_image_is_not_a_negative(tmp_path):
    document = make_dotdotgoose()
    document["points"]["b.png"] = {}
    write_image(tmp_path / "b.png")
    dataset = read_with_image(tmp_path, "counts.pnt", document)
    assert len(dataset.samples) == 1 and "b.png has no points" in dataset.skipped[0]


def test_points_cell_counter_default_types_are_classes_only_if_several(tmp_path):
    types = [("Type 1", [(1, 2, 1)]), ("", [(3, 4, 1)])]
    for count, expected in (1, [("object", 1, 2)]), (2, [("Type 1", 1, 2), ("Type 2", 3, 4)]):
        write_image(tmp_path / "b.png")
        document = make_cell_counter(types[:count], "Counter Window - a.png")
        dataset = read_with_image(tmp_path, "markers.xml", document)
        assert (dataset.samples[0].name, read_points(dataset)) == ("a.png", expected)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("CellCounter_a.xml", make_cell_counter([("", [(10, 12, 2), (30, 40, 5)])], "a.tif")),
        ("a.roi", make_point_roi(POSITIONS[:2], "a", counters=[0, 0], counter_positions=[2, 5])),
        ("p.csv", "file,x,y,plane\na.tif,10,12,0\na.tif,30,40,2"),
        ("a.csv", "index,axis-0,axis-1,axis-2\n0,0.0,12,10\n1,2.0,40,30"),
    ],
)
def test_points_in_two_channel_stack_land_on_their_planes(tmp_path, name, content):
    stack = np.zeros((3, 2, HEIGHT, WIDTH), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "ZCYX"})
    write_file(tmp_path / name, content)
    assert [sample.image.index for sample in read_dataset(tmp_path).samples] == [0, 2]
    assert read_points(tmp_path) == OBJECTS[:2]


def test_points_imagej_counters_are_classes(tmp_path):
    dataset = read_with_image(
        tmp_path, "a_points.roi", make_point_roi(POSITIONS, "a_points", counters=[0, 0, 1])
    )
    assert read_points(dataset) == [("counter 1", 50, 20), *OBJECTS[:2]]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ('label="nose" points="10,10;50,5"', []),
        ('label="cat" points="17,23;50,30"', [("cat", 50, 30)]),
        ('label="flea" points="10,10;12,20"', [("flea", 10, 10), ("flea", 12, 20)]),
        ('label="ball" points="50,30"', [("ball", 50, 30)]),
        ('label="paw" points="10,10;12,20" group_id="1"', []),
    ],
)
def test_points_beside_boxes_are_objects_unless_keypoints(tmp_path, attributes, expected):
    document = make_cvat(extra_xml=f"<points {attributes}/>")
    dataset = read_with_image(tmp_path, "a.xml", document.replace("xtl", 'group_id="1" xtl', 1))
    assert (read_boxes(dataset)[:2], read_points(dataset)) == (BOXES, expected)
    assert dataset.samples[0].is_fully_annotated


def test_points_in_unnamed_frame_replace_it(tmp_path):
    frame = ImagejRoi(roitype=ROI_TYPE.RECT, right=40, bottom=40, name="0020-0020")
    write_file(tmp_path / "a/1.roi", frame.tobytes())
    dataset = read_with_image(
        tmp_path, "a/2.roi", make_point_roi([(5 * n, 9) for n in range(1, 7)], "0009-0015")
    )
    assert len(read_annotations(dataset)) == len(read_points(dataset)) == 6
    assert not dataset.samples[0].is_fully_annotated


def make_dot_mask(values, radius=0, background=0):
    mask = np.full((HEIGHT, WIDTH, *np.shape(values[0])), background, np.uint8)
    ys, xs = np.mgrid[:HEIGHT, :WIDTH]
    for (x, y), value in zip(POSITIONS, values, strict=True):
        mask[np.hypot(xs - x, ys - y) <= radius] = value
    return mask


@pytest.mark.parametrize(
    ("image", "name", "mask"),
    [
        ("images/a.png", "masks/a.png", make_dot_mask([255] * 3)),
        ("images/a.png", "labels/a.png", make_dot_mask([1] * 3, radius=2)),
        ("images/a.png", "dots/a.png", make_dot_mask([255] * 3, radius=4)),
        ("a.png", "a_mask.png", make_dot_mask([1, 2, 3])),
        ("a.png", "a_dots.png", make_dot_mask([0] * 3, background=255)),
        ("a.png", "a_points.jpg", make_dot_mask([255] * 3, radius=3)),
        ("001cell.png", "001dots.png", make_dot_mask([(255, 0, 0)] * 3)),
    ],
)
def test_points_dot_masks_give_centers(tmp_path, image, name, mask):
    write_image(tmp_path / image), write_file(tmp_path / name, mask)
    assert read_points(tmp_path) == OBJECTS
    assert read_dataset(tmp_path).samples[0].is_fully_annotated
    write_file(tmp_path / "classes.txt", "goose")
    assert read_points(tmp_path) == GEESE


@pytest.mark.parametrize(
    ("name", "content", "values"),
    [
        ("classes.txt", "goose\nduck", [1, 1, 2]),
        ("classes.txt", "background\ngoose\nduck", [1, 1, 2]),
        ("labelmap.txt", "goose:9,0,0::\nduck:0,9,0::", [(9, 0, 0), (9, 0, 0), (0, 9, 0)]),
    ],
)
def test_points_dot_mask_values_are_classes(tmp_path, name, content, values):
    write_file(tmp_path / name, content)
    dataset = read_with_image(tmp_path, "a_dots.png", make_dot_mask(values, radius=1))
    assert read_points(dataset) == [("duck", 50, 20), *GEESE[:2]]


def test_points_small_outlines_and_marked_photos_are_not_dot_masks(tmp_path):
    dataset = read_with_image(tmp_path / "1", "a_mask.png", make_dot_mask([255] * 3, radius=3))
    assert read_points(dataset) == []
    write_image(tmp_path / "2/a_points.png")
    assert read_points(read_with_image(tmp_path / "2", *make_point_exports()["csv"])) == GEESE


def test_points_tiny_outlines_of_differing_shapes_are_not_dots(tmp_path):
    for number, (height, width) in enumerate([(3, 2), (3, 3), (1, 3)]):
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        mask[10 : 10 + height, 20 : 20 + width] = 255
        write_image(tmp_path / f"{number}.png"), write_file(tmp_path / f"{number}_mask.png", mask)
    assert read_points(tmp_path) == []


@pytest.mark.parametrize(
    ("title", "cells", "expected"),
    [
        ("annotator", ["Ann", "Ann", "Bob"], ["object"] * 3),
        ("Date", ["2024-01-02"] * 3, ["object"] * 3),
        ("Type", ["1", "1", "2"], ["1", "1", "2"]),
        ("Counter", ["0"] * 3, ["object"] * 3),
    ],
)
def test_points_csv_extra_column_is_a_class_only_if_it_may_be_one(tmp_path, title, cells, expected):
    rows = [f"a.png,{x},{y},{cell}" for (x, y), cell in zip(POSITIONS, cells, strict=True)]
    dataset = read_with_image(tmp_path, "points.csv", "\n".join([f"file,x,y,{title}", *rows]))
    assert [label for label, *_ in read_points(dataset)] == expected


def test_points_csv_in_degrees_raises(tmp_path):
    with pytest.raises(DataError, match="map coordinates"):
        read_with_image(tmp_path, "points.csv", "file,x,y\na.png,11.501,48.1\na.png,11.502,48.1")


def test_points_contact_sheet_draws_visible_dots(tmp_path):
    write_file(tmp_path / "set/a.png", np.zeros((900, 1200), np.uint8))
    write_file(tmp_path / "set/p.csv", "file,x,y\na.png,100,100\na.png,1000,800")
    contact_sheet(read_dataset(tmp_path / "set"), tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as sheet:
        window = np.array(sheet)[238:258, 298:318]  # the second point, at a scale of 0.3
    assert np.count_nonzero(np.ptp(window, axis=2) > 50) >= 9
