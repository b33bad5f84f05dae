"""Points: the Point tool, and their import and export."""

import io
import json
import zipfile

import pytest
from playwright.sync_api import expect
from studio.api_client import post_json
from studio.projects import (
    BLUE,
    RED,
    make_box_mark,
    make_point_mark,
    make_project,
    read_saved_boxes,
    read_saved_points,
    write_scene,
)

from sightword.datasets import read_dataset
from sightword.studio.edits import ClassEdit, MarksEdit
from sightword.studio.label_import import find_external_labels, import_labels
from sightword.studio.workspace import Workspace


@pytest.fixture
def open_point_tool(tmp_path, open_tab):
    """Return a function that opens an unlabeled image with the Point tool, and no detections."""

    def open_point_tool(classes):
        tab = open_tab(make_project(tmp_path, labeled=(), classes=classes), "c.png")
        tab.press("x", "d")
        return tab

    return open_point_tool


def import_external_labels(root):
    workspace = Workspace(root)
    return import_labels(workspace, find_external_labels(workspace).dataset)


def test_point_tool_add_move_relabel_delete_and_undo_are_saved(tmp_path, open_point_tool):
    def read_points():
        tab.wait_until_saved()
        return read_saved_points(tmp_path)

    tab = open_point_tool(("red", "blue"))
    tab.click(50.5, 50.5)
    tab.press("2")  # chooses the class of the next point, and does not relabel the last
    tab.click(170.5, 100.5)
    assert read_points() == [("red", 50, 50), ("blue", 170, 100)]
    assert tab.read_pixel(50.5, 50.5).tolist() == [0xE6, 0x9F, 0x00]  # the first class color
    tab.drag((51.5, 50.5), (60.5, 40.5))
    assert read_points() == [("red", 60, 40), ("blue", 170, 100)]
    tab.drag((170.5, 100.5), (250, 100.5))  # past the image's edge
    assert read_points()[1] == ("blue", 239, 100)
    tab.click(60.5, 40.5)
    tab.press("2")
    assert read_points()[0] == ("blue", 60, 40)
    tab.press("b")
    tab.click(61.5, 41.5)
    tab.press("Delete", "x")
    with tab.hold_key("Alt"):
        tab.click(239.5, 100.5)
    assert read_points() == []
    tab.page.reload()
    tab.wait_for_image("c.png")
    tab.press(*["Control+z"] * 5)
    assert read_points() == [("red", 50, 50), ("blue", 170, 100)]


@pytest.mark.parametrize(("typed_text", "expected_name"), [("", "object"), ("cell\n", "cell")])
def test_point_tool_without_class_names_all_points(
    tmp_path, open_point_tool, typed_text, expected_name
):
    tab = open_point_tool(())
    tab.click(50.5, 50.5)
    expect(tab.page.locator("#new-class")).to_be_focused()
    tab.page.keyboard.type(typed_text)
    tab.click(100.5, 50.5)
    tab.click(150.5, 50.5)
    tab.wait_until_saved()
    assert sorted(read_saved_points(tmp_path)) == [(expected_name, x, 50) for x in (50, 100, 150)]


def test_object_with_point_and_box_is_saved_once(tmp_path, open_point_tool):
    tab = open_point_tool(("red", "blue"))
    tab.click(50.5, 50.5)
    tab.press("b")
    tab.drag_box(*RED)
    tab.press("1", "x")
    tab.click(52, 52)
    assert tab.wait_for_selection() == RED
    tab.wait_until_saved()
    assert read_saved_boxes(tmp_path) == {"c.png": [("red", None, RED)]}


@pytest.mark.parametrize("is_fully_annotated", [False, True])
@pytest.mark.parametrize("label_format", ["coco", "labelme", "masks"])
def test_points_download_and_import_round_trip(tmp_path, connect, label_format, is_fully_annotated):
    root = make_project(tmp_path / "project", labeled=(), unlabeled=("day/c.png",))
    workspace = Workspace(root)
    workspace.apply_edit(ClassEdit(id="blue", name="=1+1"))
    points = {"1": ("red", (0, 0)), "2": ("red", (1, 0)), "3": ("blue", (239, 159))}
    marks = [make_point_mark(key, *point) for key, point in points.items()]
    marks.append(make_box_mark("4", "red", BLUE))
    workspace.apply_edit(MarksEdit(image="day/c.png", put=marks, complete=is_fully_annotated))
    client = connect(root)
    url = post_json(client, f"export/{label_format}").json()["url"]
    zipfile.ZipFile(io.BytesIO(client.get(url).content)).extractall(tmp_path)
    download = tmp_path / f"labels-{label_format}"
    expected = [("=1+1", 239, 159), ("red", 0, 0), ("red", 1, 0)]
    assert sorted(read_saved_points(download)) == expected
    if label_format == "masks":
        assert ",=" not in (download / "points.csv").read_text()
    import_external_labels(download)
    assert read_dataset(download).dataset_format == "studio project"
    assert sorted(read_saved_points(download)) == expected
    (boxes,) = read_saved_boxes(download).values()
    assert ("red", None, BLUE) in boxes


def test_import_points_of_labeled_objects_are_omitted(tmp_path):
    make_project(tmp_path, labeled=(), classes=("red",))
    marks = [make_box_mark("1", "red", RED), make_point_mark("2", "red", (170, 100))]
    Workspace(tmp_path).apply_edit(MarksEdit(image="c.png", put=marks))
    rows = ["file,x,y,label", "c.png,50,50,red", "c.png,172,101,red", "c.png,120,30,red"]
    (tmp_path / "points.csv").write_text("\n".join(rows))
    assert import_external_labels(tmp_path).duplicate_count == 2
    assert sorted(read_saved_points(tmp_path)) == [("red", 120, 30), ("red", 170, 100)]


@pytest.mark.parametrize("is_stated", [False, True])
def test_import_completeness_is_explicit_only_if_file_or_user_states_it(tmp_path, is_stated):
    def read_flags():
        (sample,) = read_dataset(tmp_path).samples
        return sample.is_fully_annotated, sample.is_completeness_explicit

    write_scene(tmp_path / "a.png")
    document = {
        "images": [{"id": 1, "file_name": "a.png", **({"complete": True} if is_stated else {})}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [20, 20, 64, 64]}],
        "categories": [{"id": 1, "name": "red"}],
    }
    (tmp_path / "labels.json").write_text(json.dumps(document))
    import_external_labels(tmp_path)
    assert read_flags() == (True, is_stated)
    workspace = Workspace(tmp_path)
    inverses = [workspace.apply_edit(MarksEdit(image="a.png", complete=v)) for v in (False, True)]
    assert read_flags() == (True, True)
    for inverse in reversed(inverses):
        workspace.apply_edit(inverse)
    assert read_flags() == (True, is_stated)
