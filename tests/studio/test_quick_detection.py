"""Counting from three labels of one class, with the real quick detector."""

import threading
import time

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from studio.api_client import post_json, wait_for_state
from studio.projects import FAST_SETTINGS, make_box_mark, make_point_mark

import sightword
from sightword.runtime.progress import check_cancelled
from sightword.studio.edits import ClassEdit, MarksEdit, MethodEdit
from sightword.studio.jobs import JobRegistry
from sightword.studio.workspace import Workspace

RADIUS = 11
CENTERS = [(x + y // 8, y) for y in (28, 78, 128) for x in (22, 68, 114, 160, 206)]


@pytest.fixture
def disc_project(tmp_path):
    """A project of one class, with an unlabeled image of a bright disc at each of `CENTERS`."""
    ys, xs = np.indices((160, 256))
    is_disc = np.any([np.hypot(xs - x, ys - y) < RADIUS for x, y in CENTERS], axis=0)
    pixels = np.where(is_disc, 190, 40) + np.random.default_rng(0).normal(0, 5, is_disc.shape)
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "discs.png")
    workspace = Workspace(tmp_path)
    workspace.apply_edit(MethodEdit(method="words", settings=FAST_SETTINGS))
    workspace.apply_edit(ClassEdit(id="disc", name="disc"))
    return tmp_path


@pytest.fixture
def release_detector(monkeypatch):
    """Block the fit of the model's own detector until the returned event is set."""
    release, get_threshold = threading.Event(), sightword.Model.detection_threshold.fget

    def wait_for_threshold(model):
        while not release.wait(0.05):
            check_cancelled()
        return get_threshold(model)

    monkeypatch.setattr(sightword.Model, "detection_threshold", property(wait_for_threshold))
    return release


def get_disc_box(x, y):
    return x - RADIUS, y - RADIUS, x + RADIUS, y + RADIUS


@pytest.mark.parametrize("tool_key", ["x", "b"])
def test_three_labels_show_quick_count_then_model_count(
    disc_project, release_detector, open_tab, tool_key
):
    tab = open_tab(disc_project, "discs.png")
    panel = tab.page.locator("#detections")
    tab.press(tool_key)
    for center in CENTERS[::7]:
        if tool_key == "x":
            tab.click(*center)
        else:
            tab.drag_box(*get_disc_box(*center))
            tab.press("1")
    tab.wait_until_saved()
    expect(panel).to_have_attribute("data-source", "quick")
    expect(panel).to_contain_text("15 objects, 12 new")
    expect(panel).to_contain_text("Training took 1 image as partly labelled")
    release_detector.set()
    expect(panel).to_have_attribute("data-source", "model")
    expect(panel).to_contain_text("15 objects, 12 new")
    expect(panel).to_contain_text("To measure the count error")
    release_detector.clear()
    tab.page.locator("#measurements tbody tr").last.click()
    tab.press("Enter")  # the new-class input must not take the focus
    expect(panel).to_contain_text("15 objects, 11 new")


def test_detect_after_small_correction_reuses_model_and_after_large_one_is_quick(
    disc_project, release_detector, connect
):
    def add_points(indices):
        marks = [make_point_mark(str(index), "disc", CENTERS[index]) for index in indices]
        return post_json(client, "edit", op="marks", image="discs.png", put=marks).json()["state"]

    def detect_without_waiting():
        response = post_json(client, "detect", image="discs.png", or_earlier=True).json()
        return response["revision"], response.get("quick", False)

    client = connect(disc_project)
    fitted_revision = add_points(range(5))["revision"]
    release_detector.set()
    assert len(post_json(client, "detect", image="discs.png").json()["found"]) == len(CENTERS)
    counts_url = post_json(client, "export/counts").json()["url"]
    assert f"discs.png,disc,{len(CENTERS)}," in client.get(counts_url).text
    release_detector.clear()
    add_points([5])
    assert detect_without_waiting() == (fitted_revision, False)
    assert (add_points(range(6, 10))["revision"], True) == detect_without_waiting()


def test_quick_detector_after_dismissals_omits_other_lookalikes(disc_project, connect):
    def detect_centers():
        found = post_json(client, "detect", image="discs.png", or_earlier=True).json()["found"]
        return np.array([np.reshape(item["box"]["box"], (2, 2)).mean(axis=0) for item in found])

    path, ys, xs = disc_project / "discs.png", *np.indices((160, 256))
    pixels = np.array(Image.open(path).convert("RGB"))
    for x, y in CENTERS[10:]:  # the last row gets a reddish tint
        pixels[np.hypot(xs - x, ys - y) < RADIUS, 1:] -= 25
    Image.fromarray(pixels).save(path)
    marks = [make_box_mark(str(i), "disc", get_disc_box(*CENTERS[i])) for i in (0, 3, 7)]
    workspace = Workspace(disc_project)
    workspace.apply_edit(MarksEdit(image="discs.png", put=marks))
    workspace.apply_edit(ClassEdit(id="bg", name="background"))
    client = connect(disc_project)
    assert len(detect_centers()) == 15
    marks = [make_box_mark(str(i), "bg", get_disc_box(*CENTERS[i])) for i in (10, 12)]
    post_json(client, "edit", op="marks", image="discs.png", put=marks)
    centers = detect_centers()
    assert len(centers) == 10 and centers[:, 1].max() < 100


def test_state_two_fully_annotated_images_report_count_error(disc_project, connect):
    Image.open(disc_project / "discs.png").point(lambda v: v * 0.9).save(disc_project / "dim.png")
    marks = [make_point_mark(str(i), "disc", center) for i, center in enumerate(CENTERS)]
    for name in ("discs.png", "dim.png"):
        Workspace(disc_project).apply_edit(MarksEdit(image=name, put=marks, complete=True))
    client = connect(disc_project)
    post_json(client, "detect", image="dim.png")
    detector = wait_for_state(client, lambda state: state["detector"]["is_fitted"])["detector"]
    assert (detector["complete"], detector["partial"]) == (2, 0)
    assert detector["count_error"] == sightword.train(disc_project).expected_count_error < 0.1


def test_job_cancellation_check_waits_for_urgent_job():
    jobs, events = JobRegistry(), []

    def run_training():
        with jobs.run_job("Learning"):
            check_cancelled()
            events.append("training")

    with jobs.run_job("Detecting", is_urgent=True):
        (thread := threading.Thread(target=run_training)).start()
        time.sleep(0.1)
        check_cancelled()
        events.append("urgent")
    thread.join()
    assert events == ["urgent", "training"]
