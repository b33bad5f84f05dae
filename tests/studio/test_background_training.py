"""Retraining after edits, exclusion of unreadable images, and scheduling of slow heads."""

import io
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from PIL import Image
from playwright.sync_api import expect
from studio.api_client import add_box, classify_shape, post_json, wait_for_training
from studio.projects import BLUE, IMAGE_SIZE, RED, make_project, make_whole_image_mark, write_scene

import sightword
from sightword.runtime.progress import check_cancelled
from sightword.studio import background_training
from sightword.studio.quick_detection import QuickDetectorCache
from sightword.tasks.detection.task import DetectionTask
from sightword.training import trainer


def test_retraining_after_edit_samples_only_edited_image(project, connect, monkeypatch):
    client, sampled_names, sample_image = connect(project), [], trainer._sample_image
    classify_shape(client, kind="whole")
    monkeypatch.setattr(
        trainer,
        "_sample_image",
        lambda extractor, job: sampled_names.append(job[0].name) or sample_image(extractor, job),
    )
    add_box(client, "more", image="b.png", box=(22, 22, 80, 80))
    classify_shape(client, kind="whole")
    assert sampled_names == ["b.png"]


def test_prediction_after_rename_uses_current_revision(project, connect):
    client = connect(project)
    for name in ("rose", "ruby", "rust"):
        post_json(client, "edit", op="class", id="red", name=name)
        assert classify_shape(client, kind="box", box=RED)["label"] == name


@pytest.fixture
def stub_detector(monkeypatch):
    """Replace the detector's fit with one that signals `started` and blocks until `release`."""
    stub = SimpleNamespace(started=threading.Semaphore(0), release=threading.Event())

    def fit_head(self, name):
        stub.started.release()
        while not stub.release.wait(0.005):
            check_cancelled()
        return {}

    monkeypatch.setattr(DetectionTask, "fit_head", fit_head)
    monkeypatch.setattr(
        DetectionTask, "threshold", property(lambda self: len(self.get_head("objects")))
    )
    monkeypatch.setattr(QuickDetectorCache, "get_or_fit", lambda *_: None)
    monkeypatch.setattr(sightword.Model, "expected_count_error", None)
    monkeypatch.setattr(sightword.Model, "detect", lambda *_, **__: [])
    return stub


def test_detector_while_refitting_serves_stale_model(project, stub_detector, connect, monkeypatch):
    monkeypatch.setattr(background_training, "IDLE_DELAY_SECONDS", 0)
    stub_detector.release.set()
    client = connect(project)
    assert stub_detector.started.acquire(timeout=60)
    first = post_json(client, "detect", image="c.png").json()["revision"]
    stub_detector.release.clear()
    for mark_id, box in (
        ("1", RED),
        ("2", (22, 22, 70, 70)),
    ):  # the second edit cancels the first fit
        latest = add_box(client, mark_id, box=box).json()["state"]["revision"]
        assert stub_detector.started.acquire(timeout=60)
    assert post_json(client, "overlay", image="c.png").headers["x-revision"] == latest
    assert post_json(client, "detect", image="c.png", or_earlier=True).json()["revision"] == first
    stub_detector.release.set()
    assert post_json(client, "detect", image="c.png").json()["revision"] == latest
    assert not stub_detector.started.acquire(blocking=False)


def test_detector_fit_cancelled_can_be_restarted(project, stub_detector, open_tab):
    tab = open_tab(project, "c.png")
    tab.press("d")
    tab.page.locator("#jobs .toast", has_text="to detect").get_by_text("Cancel").click()
    expect(tab.page.locator("#detections")).to_be_hidden()
    stub_detector.release.set()
    tab.press("d")
    expect(tab.page.locator("#detection-count")).to_have_text("No object found")


def test_overlay_while_refiner_is_fitting_is_shown_unrefined(project, open_tab, monkeypatch):
    release, segment = threading.Event(), sightword.Model.segment

    def all_blue_if_refined(model, image, refine):
        result = segment(model, image, refine=False)
        blue = np.full_like(result.labels, result.classes.index("blue"))
        return replace(result, labels=blue) if refine else result

    monkeypatch.setattr(
        sightword.Model, "has_pixel_refiner", property(lambda model: release.wait(60))
    )
    monkeypatch.setattr(sightword.Model, "segment", all_blue_if_refined)
    tab = open_tab(project, "c.png")
    tab.press("m")
    tab.wait_for_overlay()
    coarse = tab.read_pixel(50, 50)
    tab.wait_until("window.coarse = state.overlay")
    release.set()
    tab.wait_until("state.overlay !== window.coarse")
    assert tab.read_pixel(50, 50)[2] > coarse[2] + 40


def write_jpeg(path):
    Image.open(write_scene(path.with_suffix(".bmp"), 8)).save(path)
    path.with_suffix(".bmp").unlink()
    complete_jpeg = path.read_bytes()
    return complete_jpeg, complete_jpeg[: len(complete_jpeg) // 2]


def test_training_truncated_or_resized_image_is_excluded(project, connect):
    complete_jpeg, truncated_jpeg = write_jpeg(project / "0.jpg")
    (project / "0.jpg").write_bytes(truncated_jpeg)
    client = connect(project)
    assert add_box(client, "1", image="0.jpg").status_code == 400
    (project / "0.jpg").write_bytes(complete_jpeg)
    add_box(client, "1", image="0.jpg").raise_for_status()
    (project / "0.jpg").write_bytes(truncated_jpeg)
    Image.new("RGB", (300, 300)).save(project / "b.png")
    add_box(client, "1").raise_for_status()
    state = wait_for_training(client)
    assert state["model"] == {"status": "ready", "examples": 4}
    assert ["0.jpg" in state["skipped"][0], "b.png" in state["skipped"][1]] == [True, True]
    assert post_json(client, "export/coco").json()["failed"] == 2
    Image.new("RGB", (100, 150)).save(project / "portrait.png")
    responses = [
        post_json(client, "certainty", images=[name]) for name in ("0.jpg", "portrait.png")
    ]
    assert [response.json()["values"][0] is None for response in responses] == [True, False]
    (project / "0.jpg").write_bytes(complete_jpeg)
    assert wait_for_training(client)["model"]["examples"] == 5


def test_training_image_with_other_channels_is_excluded_but_displayed(project, connect):
    stains = np.random.default_rng(0).integers(0, 255, (5, *IMAGE_SIZE[::-1]), np.uint8)
    tifffile.imwrite(project / "stains.tif", stains, imagej=True, metadata={"axes": "CYX"})
    client = connect(project)
    add_box(client, "1", image="stains.tif").raise_for_status()
    state = wait_for_training(client)
    assert state["model"]["examples"] == 6 and "stains.tif" in state["skipped"][0]
    assert client.get("/api/preview?name=stains.tif").status_code == 200


def test_preview_dim_16_bit_image_is_visible_and_unchanged_by_training(project, connect):
    values = np.random.default_rng(0).normal(1000, 3, IMAGE_SIZE[::-1])
    values[20:84, 20:84] += 200
    tifffile.imwrite(project / "dim.tif", values.astype(np.uint16))
    client = connect(project)
    jpeg = client.get("/api/preview?name=dim.tif").content
    pixels = np.asarray(Image.open(io.BytesIO(jpeg)), int)
    assert pixels[50, 50, 0] - pixels[120, 200, 0] > 100  # 12 through the range of 12 bits
    add_box(client, "1", image="dim.tif").raise_for_status()
    assert wait_for_training(client)["model"]["examples"] == 7
    assert client.get("/api/preview?name=dim.tif").content == jpeg


@pytest.mark.parametrize(
    ("class_name", "expected"), [("OK", "likely"), ("bolt", "possible"), ("scratch", None)]
)
def test_state_inspects_depends_on_class_name(tmp_path, connect, class_name, expected):
    make_project(tmp_path, labeled=(), classes=(class_name,))
    client, mark = connect(tmp_path), make_whole_image_mark(class_name)
    post_json(client, "edit", op="marks", image="c.png", put=[mark])
    assert wait_for_training(client)["inspects"] == expected


def test_training_on_first_object_is_abandoned_for_the_next(tmp_path, connect, monkeypatch):
    fit, has_started = trainer.Trainer.build_training_set, threading.Event()

    def block_first_fit(*arguments):
        is_first = not has_started.is_set()
        has_started.set()
        while is_first:
            check_cancelled()
            time.sleep(0.01)
        return fit(*arguments)

    client = connect(make_project(tmp_path, labeled=()))
    wait_for_training(client)
    monkeypatch.setattr(trainer.Trainer, "build_training_set", block_first_fit)
    add_box(client, "1")
    assert has_started.wait(60)
    add_box(client, "2", class_id="blue", box=BLUE)
    assert wait_for_training(client)["model"] == {"status": "ready", "examples": 2}
