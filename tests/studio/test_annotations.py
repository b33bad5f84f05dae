"""Creating the first annotations, keyboard shortcuts, and the page layout."""

import os

import pytest
from PIL import Image
from playwright.sync_api import expect
from studio.driver import run_server_process
from studio.projects import (
    BLUE,
    GRASS,
    IMAGE_SIZE,
    RED,
    make_project,
    read_saved_boxes,
    write_scene,
)

from sightword.studio.edits import MethodEdit
from sightword.studio.workspace import Workspace


def test_new_project_two_labels_give_a_model(tmp_path, open_tab, exit_stack, backbone):
    _, url = exit_stack.enter_context(run_server_process(tmp_path / "new"))
    tab = open_tab(url)
    page = tab.page
    expect(page.get_by_text("Drop your photos here")).to_be_visible()
    expect(page.get_by_text("up to 200 MB")).to_be_visible()
    with page.expect_file_chooser() as chooser:
        page.get_by_text("Choose photos…").click()
    chooser.value.set_files(
        [write_scene(tmp_path / "one.png", 1), write_scene(tmp_path / "two.png", 2)]
    )
    tab.wait_for_image("one.png")
    for name, box in (("brick", RED), ("pool", BLUE)):
        tab.drag_box(*box)
        expect(page.locator("#new-class")).to_be_focused()
        page.keyboard.type(f"{name}\n")
        expect(page.locator(".entry", has_text=name).locator(".count")).to_have_text("1")
    tab.open_image("two.png")
    tab.drag_box(*RED)
    assert tab.wait_for_prediction() == "brick"
    expected = [("brick", None, RED), ("pool", None, BLUE)]
    assert read_saved_boxes(tmp_path / "new") == {"one.png": expected}


def test_single_class_fully_annotated_gives_a_model(tmp_path, open_tab):
    make_project(tmp_path, classes=("red",), shading=0)  # uniform background in all images
    tab = open_tab(tmp_path, "a.png")
    expect(tab.page.locator("#model-status")).to_have_text("Needs more labels")
    tab.page.get_by_label("Fully labelled").click()
    expect(tab.page.locator("#model-status")).to_contain_text("words")
    tab.drag_box(*GRASS)
    assert tab.wait_for_prediction() == "background"
    tab.press("Enter")
    tab.wait_until_saved()
    assert read_saved_boxes(tmp_path)["a.png"][1] == ("background", None, GRASS)


def test_shortcuts_accept_correct_and_undo_across_reload(project, open_tab):
    def press_and_read(*keys):
        tab.press(*keys)
        tab.wait_until_saved()
        return read_saved_boxes(project).get("c.png")

    tab = open_tab(project, "c.png")
    tab.drag_box(*RED)
    tab.wait_for_prediction()
    assert press_and_read("Enter") == [("red", None, RED)]
    tab.click(50, 50)
    assert press_and_read("2") == [("blue", None, RED)]
    tab.page.reload()
    tab.wait_for_image("c.png")
    assert press_and_read("Control+z") == [("red", None, RED)]
    assert press_and_read("Control+z") is None
    assert press_and_read("Control+Shift+z") == [("red", None, RED)]
    tab.click(50, 50)
    assert press_and_read("Delete") is None
    assert press_and_read("f") == []  # marked empty


def test_weights_missing_banner_offers_words_method(project, open_tab, exit_stack, tmp_path):
    Workspace(project).apply_edit(MethodEdit(method=None))
    missing_directory = str(tmp_path / "nothing")
    environment = os.environ | {
        "SIGHTWORD_WEIGHTS": missing_directory,
        "XDG_CACHE_HOME": missing_directory,
    }
    tab = open_tab(
        exit_stack.enter_context(run_server_process(project, env=environment))[1], "c.png"
    )
    expect(tab.page.get_by_role("alert")).to_contain_text("SIGHTWORD_WEIGHTS")
    tab.page.get_by_text("Use words instead").click()
    expect(tab.page.locator("#model-status")).to_have_text("words · 6 examples")


def test_new_class_input_autofocused_passes_shortcuts_through(tmp_path, open_tab):
    make_project(tmp_path, labeled=("a.png",), classes=("red",))
    tab = open_tab(tmp_path, "c.png")
    field = tab.page.locator("#new-class")
    tab.drag_box(*RED)
    expect(field).to_be_focused()
    tab.press("1", "Enter")
    tab.wait_until_saved()
    assert read_saved_boxes(tmp_path)["c.png"] == [("red", None, RED)]
    tab.drag_box(*BLUE)
    tab.press("l", "Escape")
    expect(field).to_have_value("")
    tab.drag_box(*BLUE)
    field.click()  # after an explicit click, digits are text
    tab.page.keyboard.type("1 euro\n")
    expect(tab.page.locator(".entry .name")).to_have_text(["red", "1 euro"])


def test_whole_tool_only_while_active_selects_opened_image(tmp_path, open_tab):
    make_project(tmp_path, labeled=(), unlabeled=("a.png", "b.png", "c.png"))
    tab = open_tab(tmp_path, "a.png")
    tab.press("w", "1", "ArrowRight")
    tab.wait_for_image("b.png")
    tab.press("2", "p", "ArrowRight")
    tab.wait_for_image("c.png")
    tab.press("3", "ArrowLeft")
    tab.wait_for_image("b.png")
    tab.press("1")
    tab.wait_until_saved()
    full_box = (0, 0, *IMAGE_SIZE)
    assert read_saved_boxes(tmp_path) == {
        "a.png": [("red", None, full_box)],
        "b.png": [("blue", None, full_box)],
    }


def test_enter_after_keyboard_navigation_accepts_prediction(project, open_tab):
    Image.open(project / "c.png").crop(RED).save(project / "d.png")
    tab = open_tab(project, "a.png")
    tab.page.get_by_title("d.png").focus()
    tab.press("Enter")
    tab.wait_for_image("d.png")
    tab.press("w")
    assert tab.wait_for_prediction() == "red"
    tab.press("Enter")
    tab.wait_until_saved()
    assert read_saved_boxes(project)["d.png"] == [("red", None, (0, 0, 64, 64))]


@pytest.mark.parametrize("width", [1000, 700, 400])
def test_layout_narrow_window_clips_no_panel_or_button(project, open_tab, width):
    tab = open_tab(project, "a.png")
    tab.page.set_viewport_size({"width": width, "height": 800})
    tab.wait_until("innerWidth < 1280")
    tab.click(50, 50)
    tab.wait_for_prediction()
    panel = tab.page.locator("#panel").bounding_box()
    assert panel["x"] + panel["width"] <= width and panel["y"] < 700
    is_unclipped = "nodes => nodes.map((node) => node.scrollWidth <= node.clientWidth)"
    assert tab.page.locator(".actions .clip, html").evaluate_all(is_unclipped) == [True] * 3
