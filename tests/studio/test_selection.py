"""The selection tools, SAM prompts, and the selection's prediction."""

import threading

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from studio.api_client import post_json
from studio.projects import (
    BLUE,
    FAST_SETTINGS,
    RED,
    read_saved_boxes,
    read_saved_masks,
    write_scene,
)

import sightword
from sightword.images.geometry import Region
from sightword.studio.edits import MarksEdit, MethodEdit
from sightword.studio.workspace import Workspace
from sightword.training.trainer import Trainer


def test_click_without_classes_selects_object(tmp_path, open_tab, sam):
    from skimage import data, filters, measure

    coins = data.coins()
    Image.fromarray(coins).save(tmp_path / "coins.png")
    Workspace(tmp_path).apply_edit(MethodEdit(method="words", settings=FAST_SETTINGS))
    components = measure.label(coins > filters.threshold_otsu(coins))
    top, left, bottom, right = measure.regionprops(components)[components[195, 212] - 1].bbox
    tab = open_tab(tmp_path, "coins.png")
    tab.click(212, 195)
    expect(tab.page.locator("#new-class")).to_be_focused()
    tab.add_class("coin")
    ((_, _, box),) = read_saved_boxes(tmp_path)["coins.png"]
    assert box == pytest.approx((left, top, right, bottom), abs=5)


def test_selection_with_any_tool_shows_prediction(project, open_tab):
    write_scene(project / "zebra.png", is_striped=True)
    tab = open_tab(project, "c.png")
    page = tab.page
    tab.drag(RED[:2], RED[2:], release=False)
    assert tab.wait_for_prediction() == "red"  # while still dragging
    page.mouse.up()
    expect(page.locator("#answer")).to_have_attribute("data-selection", "20,20,84,84")
    expected = sightword.train(project, "words", **FAST_SETTINGS).name(project / "c.png", box=RED)
    expect(page.locator("#confidence")).to_have_text(f"{expected.chance:.0%}")
    expect(page.locator(".candidate .clip")).to_have_text(
        [candidate.label for candidate in expected.ranking]
    )
    expect(page.locator("#nearest .example").first).to_have_text("red")
    expect(page.locator("#nearest img").first).to_have_js_property("naturalWidth", 64)

    tab.press("Escape", "l")
    tab.drag((145, 75), (200, 75), (200, 130), (145, 130))
    assert tab.wait_for_prediction() == "blue"
    tab.press("Escape", "s")
    tab.drag((30, 125), (100, 125))
    assert tab.wait_for_prediction() == "grass"
    tab.press("Escape", "o")
    tab.click(170, 100)
    assert tab.wait_for_prediction() == "blue"
    page.locator("#nearest .example").first.click()
    expect(page.locator("#caption")).not_to_contain_text("c.png")


def test_prediction_unknown_cannot_be_accepted(project, open_tab, backbone):
    from skimage.data import chelsea

    Workspace(project).apply_edit(MethodEdit(method="deep"))
    Image.fromarray(chelsea()).save(project / "cat.png")
    tab = open_tab(project, "cat.png")
    tab.press("w")
    assert tab.wait_for_prediction() == "Unknown"
    tab.press("Enter")
    expect(tab.page.get_by_text("Unknown cannot be accepted")).to_be_visible()
    assert "cat.png" not in read_saved_boxes(project)


def test_prediction_stale_cannot_be_accepted(project, open_tab, monkeypatch):
    tab = open_tab(project, "c.png")
    tab.drag_box(*RED)
    tab.wait_for_prediction()
    release, build = threading.Event(), Trainer.build_training_set
    monkeypatch.setattr(
        Trainer, "build_training_set", lambda *arguments: release.wait() and build(*arguments)
    )
    Workspace(project).apply_edit(MarksEdit(image="a.png", remove=["grass"]))
    try:
        expect(tab.page.locator("#answer")).to_contain_class("stale")
        expect(tab.page.locator("#jobs")).to_contain_text("Learning")
        tab.press("Enter")
    finally:
        release.set()
    assert tab.wait_for_prediction() == "red"
    assert "c.png" not in read_saved_boxes(project)


def test_sam_prompts_add_subtract_and_snap_box(project, open_tab, sam):
    tab = open_tab(project, "c.png")
    tab.press("o")
    tab.click(50.5, 50.5)
    assert tab.wait_for_selection() == pytest.approx(RED, abs=3)
    with tab.hold_key("Shift"):
        tab.click(170.5, 100.5)
    both = sightword.select(project / "c.png", points=[(50, 50), (170, 100)])[0]
    assert tab.wait_for_selection() == Region.from_mask(both).box
    with tab.hold_key("Alt"):
        tab.click(50, 50)
    assert tab.wait_for_selection() == pytest.approx(BLUE, abs=3)
    tab.drag_box(12, 10, 95, 92)
    tab.press("1")  # while the outline is pending
    tab.wait_until_saved()
    ((label, _, box),) = read_saved_boxes(project)["c.png"]
    assert (label, box) == ("red", pytest.approx(RED, abs=3))


def test_arrow_key_cycles_sam_outlines(project, open_tab, sam):
    from skimage.data import astronaut

    Image.fromarray(astronaut()).save(project / "pilot.png")
    masks = sightword.select(project / "pilot.png", points=[(225, 120)])
    boxes = [Region.from_mask(mask).box for mask in masks]
    assert len(set(boxes)) > 1
    tab = open_tab(project, "pilot.png")
    tab.click(225.5, 120.5)
    for box in [*boxes, boxes[0]]:
        assert tab.wait_for_selection() == box
        tab.press("ArrowDown")
    tab.press("1")
    tab.wait_until_saved()
    assert np.array_equal(read_saved_masks(project, "pilot.png")["red"], masks[1])


def test_sam_embedding_before_first_click_is_prefetched(project, open_tab, sam, monkeypatch):
    encoded, run = threading.Semaphore(0), sam._encoder.run
    monkeypatch.setattr(sam._encoder, "run", lambda feed: (run(feed), encoded.release())[0])
    tab = open_tab(project, "c.png")
    assert encoded.acquire(timeout=60)
    tab.click(50, 50)
    tab.wait_for_selection()
    assert not encoded.acquire(blocking=False)


def test_click_with_earlier_request_pending_wins(project, open_tab):
    tab, delayed_routes = open_tab(project, "c.png"), []
    tab.page.route("**/api/pick", lambda route: delayed_routes.append(route), times=1)
    tab.click(50, 50)
    tab.click(170, 100)
    assert tab.wait_for_selection() == pytest.approx(BLUE, abs=3)
    with tab.page.expect_response("**/api/pick") as late:
        delayed_routes[0].continue_()
    late.value.finished()
    assert tab.wait_for_prediction() == "blue"
    tab.click(50, 50)
    assert tab.wait_for_selection() == pytest.approx(RED, abs=3)


def test_pick_zoomed_window_returns_image_coordinates(tmp_path, connect):
    pixels = np.full((1500, 2000, 3), (70, 140, 60), np.uint8)
    pixels[900:930, 1200:1240] = (200, 40, 40)
    Image.fromarray(pixels).save(tmp_path / "large.png")
    prompts = {"image": "large.png", "points": [(1220, 915)], "window": (1100, 850, 1350, 1000)}
    outline = post_json(connect(tmp_path), "pick", **prompts).json()["outlines"][0]
    assert outline["box"] == pytest.approx((1200, 900, 1240, 930), abs=2)


def test_prediction_low_familiarity_shows_warning(project, open_tab):
    model = sightword.train(project)
    boxes = [(20, 20, right, 84) for right in range(230, 84, -10)]
    predictions = {box: model.name(project / "c.png", box=box) for box in boxes}
    uncertain_box = next(
        box for box, item in predictions.items() if item.label and item.familiarity < 0.75
    )
    tab = open_tab(project, "c.png")
    for box, count in ((RED, 0), (uncertain_box, 1)):
        tab.press("Escape")
        tab.drag_box(*box)
        tab.wait_for_prediction()
        expect(tab.page.get_by_text("something that you have not taught")).to_have_count(count)
