"""The page's list of objects, with a stub detector: the picture, the counts and the table agree."""

from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect
from studio.projects import make_box_mark, make_point_mark, read_saved_boxes, read_saved_points

import sightword
from sightword import Detection
from sightword.studio.edits import MarksEdit
from sightword.studio.quick_detection import QuickDetectorCache
from sightword.studio.workspace import Workspace

CONFIDENCES_BY_BOX = {
    (100, 30, 120, 50): 0.9,
    (160, 30, 180, 50): 0.8,
    (30, 110, 50, 130): 0.6,
    (90, 110, 110, 130): 0.3,
}
FIRST, SECOND, THIRD, WEAK = CONFIDENCES_BY_BOX


@pytest.fixture
def stub_detector(monkeypatch):
    """Make every model detect `CONFIDENCES_BY_BOX` as "red", and count its calls."""
    stub = SimpleNamespace(call_count=0)

    def detect(model, image, threshold):
        stub.call_count += 1
        return [
            Detection(box, "red", None, confidence, np.ones((20, 20), bool))
            for box, confidence in CONFIDENCES_BY_BOX.items()
            if confidence >= threshold
        ]

    monkeypatch.setattr(sightword.Model, "detect", detect)
    monkeypatch.setattr(sightword.Model, "detection_threshold", 0.5)
    monkeypatch.setattr(sightword.Model, "expected_count_error", 0.123)
    monkeypatch.setattr(QuickDetectorCache, "get_or_fit", lambda *_: None)
    return stub


@pytest.fixture
def tab(project, stub_detector, open_tab):
    tab = open_tab(project, "c.png")
    tab.press("d")
    assert_counts(tab, 3, 3)
    return tab


def assert_counts(tab, object_count, new_count):
    """Check the heading, the count beside the slider, the class counts and the table's rows."""
    tab.wait_until_saved()
    locate = tab.page.locator
    expect(locate("#detection-count")).to_have_text(f"{object_count} objects, {new_count} new")
    assert locate("#threshold-count").text_content() == str(object_count)
    assert sum(map(int, locate("#class-counts b").all_text_contents())) == object_count
    assert locate("#measurements tbody tr").count() == object_count


def is_outline_drawn(tab, box):
    """Return whether the middle of the box's left edge has the first class color, an orange."""
    red, _, blue = tab.read_pixel(box[0], (box[1] + box[3]) / 2)
    return red > 120 and blue < 40


def test_threshold_slider_applies_without_request_to_count_picture_and_download(
    project, tab, stub_detector
):
    requests = []
    tab.page.on("request", lambda request: "/detect" in request.url and requests.append(request))
    for threshold, expected_count in ((0.2, 4), (0.7, 2), (0.6, 3), (0.3, 4)):
        tab.page.locator("#detection-threshold").fill(str(threshold))
        assert_counts(tab, expected_count, expected_count)
        is_drawn = [is_outline_drawn(tab, box) for box in CONFIDENCES_BY_BOX]
        assert is_drawn == [index < expected_count for index in range(4)]
    tab.page.get_by_text("Reset").click()
    assert_counts(tab, 3, 3)
    assert (requests, stub_detector.call_count) == ([], 1)
    expect(tab.page.locator("#count-error")).to_contain_text("off by about 12%")

    tab.page.locator("#detection-threshold").fill("0.7")
    tab.press("a")
    assert_counts(tab, 2, 0)
    assert read_saved_boxes(project)["c.png"] == [("red", None, FIRST), ("red", None, SECOND)]
    tab.page.get_by_text("Export", exact=True).click()
    expect(tab.page.locator("#downloads")).to_contain_text("confidence of 70%")
    with tab.page.expect_request("**/api/export/counts") as request:
        tab.page.locator("#export-counts").click()
    assert request.value.post_data_json == {"threshold": 0.7}


@pytest.mark.parametrize(("key", "label"), [("2", "blue"), ("a", "red")])
def test_detection_enlarged_and_accepted_is_saved_once(project, tab, key, label):
    tab.click(110, 40)
    tab.drag(FIRST[2:], (140, 70))
    assert tab.wait_for_selection() == (100, 30, 140, 70)
    tab.press(key)
    if label == "red":  # the match must not depend on this tab's memory
        tab.wait_until_saved()
        tab.page.reload()
        tab.wait_for_image("c.png")
        tab.page.locator("#tool-detect[aria-pressed=false]").click()
    assert_counts(tab, 3, 0 if key == "a" else 2)
    expect(tab.page.locator("#measurements tbody td").nth(1)).to_have_text("1,600")
    tab.press("a")
    assert_counts(tab, 3, 0)
    expected = [(label, None, (100, 30, 140, 70)), ("red", None, SECOND), ("red", None, THIRD)]
    assert read_saved_boxes(project)["c.png"] == expected


def test_table_row_delete_removes_label_or_dismisses_detection(project, tab):
    rows = tab.page.locator("#measurements tbody tr")
    tab.drag_box(190, 100, 220, 140)  # an object that the detector misses
    tab.press("1")
    assert_counts(tab, 4, 3)
    tab.click(110, 40)
    tab.press("Enter")
    assert_counts(tab, 4, 2)
    rows.nth(1).click()
    tab.press("Delete")
    assert_counts(tab, 4, 3)
    assert read_saved_boxes(project)["c.png"] == [("red", None, (190, 100, 220, 140))]
    rows.nth(1).click()
    tab.press("Delete")
    assert_counts(tab, 3, 2)
    assert read_saved_boxes(project)["c.png"][1] == ("background", None, FIRST)
    assert [is_outline_drawn(tab, box) for box in (FIRST, SECOND)] == [False, True]
    tab.press("Control+z")
    assert_counts(tab, 4, 3)


def test_class_of_points_matches_accepts_and_dismisses_by_point(project, stub_detector, open_tab):
    points = [(108, 42), (10, 10), (230, 10), (230, 150)]
    marks = [make_point_mark(str(index), "red", point) for index, point in enumerate(points)]
    Workspace(project).apply_edit(MarksEdit(image="c.png", put=marks))
    tab = open_tab(project, "c.png")
    assert_counts(tab, 6, 2)  # shown without a key press
    areas = tab.page.locator("#measurements tbody td:nth-of-type(2)")
    expect(areas).to_have_text(["400", "–", "–", "–", "400", "400"])
    tab.press("x")
    with tab.hold_key("Alt"):
        tab.click(165, 35)
    assert_counts(tab, 5, 1)
    tab.press("a")
    assert_counts(tab, 5, 0)
    assert read_saved_points(project)[-1] == ("red", 39, 119)
    assert ("background", None, SECOND) in read_saved_boxes(project)["c.png"]


def test_detection_inside_label_of_other_class_is_counted(project, stub_detector, open_tab):
    mark = make_box_mark("1", "grass", (80, 10, 200, 70))
    Workspace(project).apply_edit(MarksEdit(image="c.png", put=[mark]))
    tab = open_tab(project, "c.png")
    tab.press("d")
    assert_counts(tab, 4, 3)


def test_unknown_answer_near_threshold_shows_distinct_numbers(project, open_tab):
    answer = {"label": None, "similarity": 0.5079, "threshold": 0.5121}
    tab = open_tab(project, "c.png")
    tab.page.route(
        "**/api/ask", lambda route: route.fulfill(json={"answer": answer, "nearest": []})
    )
    tab.drag_box(*FIRST)
    expect(tab.page.locator("#answer")).to_contain_text("similarity 0.508, where 0.512 is needed")
