"""Edits of classes and marks, undo, and the save status."""

import errno
import os
import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import expect
from studio.api_client import add_box, open_client, post_json
from studio.driver import run_server_process
from studio.projects import BLUE, IMAGE_SIZE, RED, make_box_mark, read_file_tree, read_saved_boxes

from sightword.datasets import read_dataset
from sightword.runtime.errors import UsageError
from sightword.studio.edits import ClassEdit, MarksEdit, ViewEdit
from sightword.studio.workspace import Workspace


def test_edits_concurrent_servers_lose_nothing(project, connect, exit_stack):
    _, url = exit_stack.enter_context(run_server_process(project))
    other_client = exit_stack.enter_context(open_client(url))
    clients = [connect(project), other_client]

    def submit_edits(index):
        add_box(clients[index % 2], f"m{index}").raise_for_status()
        post_json(clients[index % 2], "edit", op="class", id=f"c{index}", name=f"class {index}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(submit_edits, range(24)))
    assert len(read_saved_boxes(project)["c.png"]) == 24
    assert [len(client.get("/api/state").json()["classes"]) for client in clients] == [27, 27]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"op": "class", "id": "x", "name": "red"}, "is taken"),
        ({"op": "class", "id": "x", "name": "void"}, "without a label"),
        ({"op": "class", "id": "red", "colour": "url(x)"}, "colour"),
        ({"op": "method", "method": "magic"}, "unknown method"),
        ({"op": "marks", "image": "a.png", "put": [make_box_mark("x", "none", RED)]}, "deleted"),
        (
            {"op": "marks", "image": "a.png", "put": [make_box_mark("x", "red", (900, 0, 950, 9))]},
            "outside",
        ),
    ],
)
def test_edit_invalid_is_rejected_without_writes(project, connect, edit, message):
    before, response = read_file_tree(project), post_json(connect(project), "edit", **edit)
    assert response.status_code == 400
    assert message in response.json()["error"]
    assert read_file_tree(project) == before


def test_edit_disk_full_preserves_files(project, connect, monkeypatch):
    client, before = connect(project), read_file_tree(project)
    monkeypatch.setattr(os, "fsync", MagicMock(side_effect=OSError(errno.ENOSPC, "No space left")))
    assert "No space left" in add_box(client, "1", image="a.png").json()["error"]
    assert (
        "No space left" in post_json(client, "edit", op="class", id="red", name="x").json()["error"]
    )
    assert read_file_tree(project) == before


def make_diagonal_stroke(mark_id, class_id, y):
    shape = {"kind": "stroke", "paths": [[(10, y), (200, 100 - y)]], "radius": 9}
    return {"id": mark_id, "class_id": class_id, "paint": True, "shape": shape}


EDITS = [
    MarksEdit(image="a.png", put=[make_diagonal_stroke("p", "grass", 10)]),
    MarksEdit(
        image="a.png",
        put=[make_diagonal_stroke("q", "blue", 80), make_diagonal_stroke("r", None, 30)],
    ),
    MarksEdit(image="a.png", remove=["p", "red"], is_fully_annotated=True),
    MarksEdit(image="c.png", put=[make_box_mark("s", "blue", BLUE)]),
    MarksEdit(image="b.png", put=[make_box_mark("red", "blue", BLUE)]),
    ClassEdit(id="blue", name="sky"),
    ClassEdit(id="red", deleted=True),
    ViewEdit(class_id="blue", id="v", name="top"),
]


def test_undo_any_edit_order_restores_each_state(project):
    def read_state():
        samples = read_dataset(project).samples
        return [
            (sample.name, sample.is_fully_annotated, item.label, item.region.digest)
            for sample in samples
            for item in sample.open()[1]
        ]

    @settings(derandomize=True, deadline=None, max_examples=10)
    @given(st.permutations(EDITS))
    def check_order(edits):
        workspace = Workspace(project)
        steps = [(read_state(), workspace.apply_edit(edit)) for edit in edits]
        for before, undo in reversed(steps):
            workspace.apply_edit(undo)
            assert read_state() == before

    check_order()


def test_class_panel_add_rename_recolor_and_delete_are_saved(project, open_tab):
    def run_action(name, action, text=None):
        tab.click_row_action(name, action)
        if text:
            page.keyboard.type(f"{text}\n")
            expect(page.locator(".entry", has_text=text)).to_be_visible()
        tab.wait_until_saved()

    tab = open_tab(project, "c.png")
    page = tab.page
    run_action("blue", "Rename", "pool")
    run_action("pool", "Add a view to", "above")
    tab.drag_box(*BLUE)
    page.get_by_title("above", exact=True).click()
    run_action("above", "Rename", "aerial")
    assert read_saved_boxes(project)["c.png"] == [("pool", "aerial", BLUE)]
    run_action("aerial", "Delete")
    assert read_saved_boxes(project)["c.png"] == [("pool", None, BLUE)]
    run_action("pool", "Delete")
    assert [label for label, _, _ in read_saved_boxes(project)["a.png"]] == ["red", "grass"]
    page.locator(".toast", has_text="its 3 labels").get_by_text("Undo").click()
    page.get_by_label("Colour of pool").fill("#123456")
    tab.wait_until_saved()
    assert read_saved_boxes(project)["a.png"][1] == ("pool", None, BLUE)
    assert "#123456" in (project / "sightword-project.json").read_text()


def test_edits_second_tab_and_killed_server_lose_nothing(project, open_tab, exit_stack):
    process, url = exit_stack.enter_context(run_server_process(project))
    tabs = [open_tab(url, "c.png"), open_tab(url, "c.png")]
    for tab, box, key in zip(tabs, (RED, BLUE), "12", strict=True):
        tab.drag_box(*box)
        tab.press(key)
        tab.wait_until_saved()
    expect(tabs[0].page.locator(".entry .count")).to_have_text(["3", "3", "2"])
    tabs[0].press("Control+z")  # undoes this tab's edit, not the other tab's
    tabs[0].wait_until_saved()
    process.kill()
    process.wait()
    expect(tabs[0].page.get_by_text("The studio has stopped.")).to_be_visible()
    assert read_saved_boxes(project)["c.png"] == [("blue", None, BLUE)]
    tabs[0].drag_box(*RED)
    tabs[0].press("1")  # queued until the server is back
    _, url = exit_stack.enter_context(
        run_server_process(project, port=re.search(r":(\d+)/", url)[1])
    )
    expect(tabs[0].page.get_by_text("has been started again")).to_be_visible()
    open_tab(url)
    tabs[0].wait_until_saved()
    assert read_saved_boxes(project)["c.png"] == [("blue", None, BLUE), ("red", None, RED)]


def test_edit_queue_disk_full_waits_for_retry(project, open_tab, monkeypatch):
    tab = open_tab(project, "c.png")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", MagicMock(side_effect=OSError(errno.ENOSPC, "No space left")))
        for box, key in ((RED, "1"), (BLUE, "2")):
            tab.drag_box(*box)
            tab.press(key)
            expect(tab.page.locator("#save-status")).to_have_text("Not saved yet")
        expect(tab.page.get_by_role("alert")).to_contain_text("No space left")
        assert "c.png" not in read_saved_boxes(project)
    tab.page.get_by_text("Try again").click()
    tab.wait_until_saved()
    assert read_saved_boxes(project)["c.png"] == [("red", None, RED), ("blue", None, BLUE)]


def test_save_status_after_rejection_stays_until_next_save(project, open_tab):
    tab = open_tab(project, "c.png")
    tab.press("c")
    tab.page.keyboard.type("void\n")
    expect(tab.page.locator("#save-status")).to_have_text("Last edit not saved")
    tab.press("Control+z")  # with nothing to undo
    tab.wait_until('state.saveStatus !== "saving"')
    assert tab.page.locator("#save-status").text_content() == "Last edit not saved"
    tab.press("f")
    tab.wait_until_saved()


def test_delete_double_click_deletes_one_class_and_toast_undoes_it(project, open_tab):
    tab = open_tab(project, "c.png")
    page, names = tab.page, tab.page.locator(".entry .name")
    tab.click_row_action("red", "Delete")
    expect(names).to_have_text(["blue", "grass"])
    expect(page.get_by_label("Delete blue")).to_have_css("width", "24px")  # under the pointer now
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    tab.press("f")
    tab.wait_until_saved()
    expect(names).to_have_text(["blue", "grass"])
    page.locator(".toast").get_by_text("Undo").click()
    expect(names).to_have_text(["red", "blue", "grass"])
    assert read_saved_boxes(project)["c.png"] == []


def test_undo_with_other_tabs_labels_is_rejected_and_any_tab_restores_class(project, open_tab):
    first = open_tab(project, "c.png")
    second = open_tab(first.url, "c.png")
    first.add_class("pool")
    second.drag_box(*BLUE)
    second.page.get_by_title("pool", exact=True).click()
    second.wait_until_saved()
    first.press("Control+z")
    expect(first.page.get_by_role("alert")).to_contain_text("has been given labels since")
    assert read_saved_boxes(project)["c.png"] == [("pool", None, BLUE)]
    first.click_row_action("pool", "Delete")
    expect(first.page.locator(".entry")).to_have_count(3)
    first.add_class("pool")
    second.page.get_by_text("Deleted (1)").click()
    second.page.get_by_label("Restore pool").click()
    second.wait_until_saved()
    assert read_saved_boxes(project)["c.png"] == [("pool (2)", None, BLUE)]


def test_undo_mark_changed_meanwhile_is_rejected(project):
    workspace = Workspace(project)
    undo = workspace.apply_edit(MarksEdit(image="c.png", put=[make_box_mark("x", "red", RED)]))
    Workspace(project).apply_edit(MarksEdit(image="c.png", put=[make_box_mark("x", "blue", RED)]))
    with pytest.raises(UsageError, match="changed since"):
        workspace.apply_edit(undo)
    assert read_saved_boxes(project)["c.png"] == [("blue", None, RED)]


def test_edit_from_before_image_resize_is_rejected(project, open_tab):
    tab = open_tab(project, "a.png")
    tab.page.get_by_text("Clear labels").click()
    tab.wait_until_saved()
    for name in ("a.png", "b.png"):
        Image.open(project / name).resize((480, 320)).save(project / name)
    with pytest.raises(UsageError, match="resized"):  # as sent by a tab with the old image
        Workspace(project).apply_edit(
            MarksEdit(image="a.png", size=IMAGE_SIZE, put=[make_box_mark("x", "red", RED)])
        )
    tab.press("Control+z")
    expect(tab.page.get_by_text("Not taken back: a.png has been resized")).to_be_visible()
    assert not (project / "sightword-labels/a.png.json").exists()

    old = (project / "sightword-labels/b.png.json").read_text()
    tab.open_image("b.png")
    expect(tab.page.locator("#image-problem")).to_contain_text("when it was 240 × 160")
    tab.page.get_by_text("Clear labels").click()
    tab.press("Control+z")
    tab.wait_until_saved()
    assert (project / "sightword-labels/b.png.json").read_text() == old
