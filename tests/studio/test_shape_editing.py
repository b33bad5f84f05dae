"""Editing the shapes of marks and paint."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect
from scipy.ndimage import binary_erosion
from studio.projects import (
    BLUE,
    GRASS,
    IMAGE_SIZE,
    RED,
    make_paint_mark,
    make_whole_image_mark,
    read_saved_boxes,
    read_saved_masks,
)

from sightword.datasets.project.annotations import region_to_shape
from sightword.images.geometry import Region
from sightword.studio.edits import MarksEdit
from sightword.studio.geometry import Lasso, drawn_shape_to_region
from sightword.studio.workspace import Workspace


def make_mask_mark(mark_id, class_id, mask, paint=True):
    shape = region_to_shape(Region.from_mask(mask)).model_dump()
    return {"id": mark_id, "class_id": class_id, "paint": paint, "shape": shape}


def rasterize_boxes(*boxes):
    return np.any([Region(box).rasterize((0, 0, *IMAGE_SIZE)) for box in boxes], axis=0)


def test_box_handle_drag_resizes_mark(project, open_tab):
    tab = open_tab(project, "a.png")
    tab.click(50, 50)
    tab.drag((84, 84), (100, 90))
    tab.wait_until_saved()
    tab.drag((20, 55), (10, 30))  # the left side moves only horizontally
    tab.wait_until_saved()
    assert read_saved_boxes(project)["a.png"][0] == ("red", None, (10, 20, 100, 90))
    tab.press("Control+z", "Control+z")
    tab.wait_until_saved()
    assert read_saved_boxes(project)["a.png"][0] == ("red", None, RED)


def test_mask_stretch_add_and_subtract_are_saved(project, open_tab):
    corner = rasterize_boxes(RED) & ~rasterize_boxes((52, 20, 84, 52))
    Workspace(project).apply_edit(
        MarksEdit(image="c.png", put=[make_mask_mark("m", "red", corner, False)])
    )
    tab = open_tab(project, "c.png")
    tab.click(30, 70)
    tab.drag((84, 52), (148, 52))
    tab.wait_until_saved()
    expected = rasterize_boxes((20, 20, 148, 84)) & ~rasterize_boxes((84, 20, 148, 52))
    assert np.array_equal(read_saved_masks(project, "c.png")["red"], expected)
    with tab.hold_key("Shift"):
        tab.drag_box(30, 80, 50, 120)
    with tab.hold_key("Alt"):
        tab.drag_box(120, 40, 160, 100)
    tab.wait_until_saved()
    expected = (expected | rasterize_boxes((30, 80, 50, 120))) & ~rasterize_boxes(
        (120, 40, 160, 100)
    )
    assert np.array_equal(read_saved_masks(project, "c.png")["red"], expected)
    assert len(read_saved_boxes(project)["c.png"]) == 1


def test_mask_component_is_relabeled_edited_and_deleted_separately(project, open_tab):
    def read_masks():
        tab.wait_until_saved()
        return {name: mask.tolist() for name, mask in read_saved_masks(project, "c.png").items()}

    mark = make_mask_mark("m", "red", rasterize_boxes(RED, BLUE, GRASS))
    Workspace(project).apply_edit(MarksEdit(image="c.png", put=[mark]))
    tab = open_tab(project, "c.png")
    tab.click(170, 100)
    assert tab.wait_for_selection() == BLUE
    tab.press("2")
    assert read_masks() == {
        "red": rasterize_boxes(RED, GRASS).tolist(),
        "blue": rasterize_boxes(BLUE).tolist(),
    }
    tab.click(50, 120)
    assert tab.wait_for_selection() == GRASS
    tab.press("Delete")
    tab.click(50, 50)
    assert tab.wait_for_selection() == RED
    with tab.hold_key("Alt"):
        tab.drag_box(60, 10, 100, 95)
    assert read_masks() == {
        "red": rasterize_boxes((20, 20, 60, 84)).tolist(),
        "blue": rasterize_boxes(BLUE).tolist(),
    }
    tab.click_row_action("blue", "Delete")
    assert read_masks() == {"red": rasterize_boxes((20, 20, 60, 84)).tolist()}


def test_label_overlapping_selection_replaces_mark(project, open_tab):
    mark = make_whole_image_mark("red")
    Workspace(project).apply_edit(MarksEdit(image="c.png", put=[mark]))
    tab = open_tab(project, "c.png")
    tab.click(50, 50)
    tab.press("2")
    tab.wait_until_saved()
    assert read_saved_boxes(project)["c.png"] == [("blue", None, (0, 0, *IMAGE_SIZE))]
    tab.drag_box(15, 10, 225, 150)
    tab.press("3")
    tab.wait_until_saved()
    assert read_saved_boxes(project)["c.png"] == [("grass", None, (0, 0, *IMAGE_SIZE))]
    tab.open_image("a.png")
    tab.drag_box(21, 22, 85, 84)
    tab.press("2")
    tab.wait_until_saved()
    assert read_saved_boxes(project)["a.png"][0] == ("blue", None, (21, 22, 85, 84))
    assert len(read_saved_boxes(project)["a.png"]) == 3


def test_eraser_on_paint_spares_enclosing_box(project, open_tab):
    stroke = make_paint_mark("p", "grass", (50, 50), radius=1)
    Workspace(project).apply_edit(MarksEdit(image="a.png", put=[stroke]))
    tab = open_tab(project, "a.png")
    expect(tab.page.locator(".entry .count")).to_have_text(["2", "2", "3"])
    tab.press("e")
    for point in ((50, 50), (50, 50), (70, 70), (170, 100)):
        tab.click(*point)
        tab.wait_until_saved()
    assert read_saved_boxes(project)["a.png"] == [("red", None, RED), ("grass", None, GRASS)]
    expect(tab.page.locator(".entry .count")).to_have_text(["2", "1", "2"])


def test_image_with_all_paint_erased_is_unlabeled(project):
    line = [(30, 30), (70, 40)]
    put = [make_paint_mark("p", "red", *line), make_paint_mark("e", None, *line, radius=9)]
    workspace = Workspace(project)
    workspace.apply_edit(MarksEdit(image="c.png", put=put))
    assert (
        list(workspace.snapshot.training_marks)
        == list(read_saved_boxes(project))
        == ["a.png", "b.png"]
    )


def test_lasso_wound_twice_has_no_hole(project, open_tab):
    def make_square(x0, y0, x1, y1):
        return [(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)]

    tab = open_tab(project, "c.png")
    undimmed = tab.read_pixel(50, 50)
    tab.press("l")
    tab.drag(*make_square(*RED), *make_square(26, 26, 78, 78), steps=1)
    assert tab.wait_for_prediction() == "red"
    assert (tab.read_pixel(50, 50) == undimmed).all()  # inside the selection, so not dimmed
    tab.press("1")
    tab.wait_until_saved()
    assert (read_saved_masks(project, "c.png")["red"] != rasterize_boxes(RED)).sum() < 130


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 10**6))
def test_lasso_random_path_follows_nonzero_winding_rule(seed):
    points = np.random.default_rng(seed).uniform(0, 40, (7, 2))
    centers = np.add(*np.meshgrid(np.arange(40) + 0.5, 1j * (np.arange(40) + 0.5)))
    rays = (points @ [1, 1j])[:, None, None] - centers
    winding_numbers = np.angle(np.roll(rays, -1, axis=0) / rays).sum(axis=0) / (2 * np.pi)
    mask = drawn_shape_to_region(Lasso(paths=[points.tolist()]), (40, 40)).rasterize((0, 0, 40, 40))
    # Simple polygons are rasterized by pycocotools, which rounds to a fifth of a pixel.
    assert not binary_erosion(mask != (np.abs(winding_numbers) > 0.5), np.ones((2, 2))).any()
