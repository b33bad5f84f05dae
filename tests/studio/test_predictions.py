"""Whole-image results on the page: overlays, detections, anomaly maps, tiles and planes."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image
from playwright.sync_api import expect
from studio.projects import (
    BLUE,
    FAST_SETTINGS,
    IMAGE_SIZE,
    RED,
    make_project,
    make_whole_image_mark,
    read_saved_boxes,
)
from videos import save_video

import sightword
from sightword.datasets import Annotation, Dataset
from sightword.images.geometry import Region
from sightword.studio.edits import MarksEdit
from sightword.studio.workspace import Workspace


def test_overlay_after_each_stroke_is_updated(tmp_path, open_tab):
    make_project(tmp_path, labeled=(), classes=("red", "blue"))
    tab = open_tab(tmp_path, "c.png")
    untinted = tab.read_pixel(172, 120)
    tab.press("p", "1")
    tab.drag((30, 40), (75, 40))
    tab.press("2")
    tab.drag((150, 90), (195, 90))
    first_revision = tab.wait_for_overlay()
    as_blue = tab.read_pixel(172, 120)
    assert as_blue[1] > untinted[1] + 20  # tinted sky blue

    tab.add_class("lawn")
    tab.drag((20, 130), (110, 130), (110, 20), (220, 20))
    assert tab.wait_for_overlay() != first_revision
    assert tab.read_pixel(60, 148)[0] < 60  # tinted green
    tab.press("o")
    tab.click(172, 120)
    tab.wait_for_selection()
    tab.press("ArrowUp")  # with the overlay on, the last outline is its segment
    assert tab.wait_for_prediction() == "blue"

    tab.press("e", "]", "]")
    tab.drag((145, 90), (200, 90))
    tab.wait_for_overlay()
    assert tab.read_pixel(172, 120)[2] < as_blue[2] - 20
    annotations = sightword.read_dataset(tmp_path).samples[0].open()[1]
    assert [(item.label, item.is_semantic_mask) for item in annotations] == [
        ("red", True),
        ("lawn", True),
    ]


def test_detections_accept_all_saves_labels(tmp_path, open_tab):
    make_project(tmp_path, classes=("red", "blue"))
    for image in ("a.png", "b.png"):
        Workspace(tmp_path).apply_edit(MarksEdit(image=image, is_fully_annotated=True))
    detections = sightword.train(tmp_path, "words", **FAST_SETTINGS).detect(tmp_path / "c.png")
    tab = open_tab(tmp_path, "c.png")
    tab.press("d")
    expect(tab.page.locator("#detections")).to_have_attribute("data-source", "model")
    expect(tab.page.locator("#detection-count")).to_contain_text(f", {len(detections)} new")
    counts = [f"{name}{sum(item.label == name for item in detections)}" for name in ("red", "blue")]
    expect(tab.page.locator("#class-counts li")).to_have_text(counts)
    areas = tab.page.locator("#measurements tbody td:nth-of-type(2)").all_text_contents()
    displayed_areas = [float(area.replace(",", "")) for area in areas]
    assert displayed_areas == pytest.approx([item.area for item in detections], rel=0.005)
    tab.press("a")
    tab.wait_until_saved()
    assert read_saved_boxes(tmp_path)["c.png"] == [
        (item.label, None, tuple(item.box)) for item in detections
    ]
    assert {item.label for item in detections} == {"red", "blue"}


def test_canvas_large_image_zoomed_loads_tiles_and_keeps_coordinates(project, open_tab):
    stripes = np.zeros((1200, 4200), np.uint8)
    stripes[:, ::2] = 255  # uniform gray when downscaled
    Image.fromarray(stripes).save(project / "large.png")
    tab = open_tab(project, "large.png")
    assert abs(tab.read_pixel(3000.5, 600)[0] - 128) < 40
    tab.page.mouse.move(*tab.to_screen((3000, 600))[0])
    while int(tab.page.locator("#scale").text_content().strip("%")) < 600:
        tab.page.mouse.wheel(0, -200)
    for _ in range(3600):  # frames
        if tab.read_pixel(3000.5, 600)[0] > 220:
            break
    assert tab.read_pixel(3000.5, 600)[0] > 220 > 35 > tab.read_pixel(3001.5, 600)[0]
    before = tab.to_screen((3000, 600))[0]
    tab.press("h")
    tab.drag((3000, 600), (2990, 600))
    assert tab.to_screen((3000, 600))[0][0] < before[0] - 50
    tab.press("b")
    tab.drag_box(2995, 590, 3010, 605)
    tab.press("1")
    tab.wait_until_saved()
    assert read_saved_boxes(project)["large.png"] == [("red", None, (2995, 590, 3010, 605))]
    tab.press("z")
    expect(tab.page.locator("#scale")).to_have_text("100%")
    (left, _), (right, _) = tab.to_screen((3000, 600), (3100, 600))
    assert right - left == pytest.approx(100)


def test_overlay_background_is_transparent(tmp_path, open_tab):
    make_project(tmp_path, classes=("red",), shading=0)
    for image in ("a.png", "b.png"):
        Workspace(tmp_path).apply_edit(MarksEdit(image=image, is_fully_annotated=True))
    tab = open_tab(tmp_path, "c.png")
    background, foreground = tab.read_pixel(120, 145), tab.read_pixel(50, 50)
    tab.press("m")
    tab.wait_for_overlay()
    assert (tab.read_pixel(120, 145) == background).all()
    assert (tab.read_pixel(50, 50) != foreground).any()


def test_detection_resized_or_dismissed_is_saved(tmp_path, open_tab):
    make_project(tmp_path, classes=("red", "blue"))
    for image in ("a.png", "b.png"):
        Workspace(tmp_path).apply_edit(MarksEdit(image=image, is_fully_annotated=True))
    tab = open_tab(tmp_path, "c.png")
    tab.press("d")
    expect(tab.page.locator("#detections")).to_have_attribute("data-source", "model")
    expect(tab.page.locator("#detection-count")).to_have_text("2 objects, 2 new")
    tab.click(50, 50)
    x0, y0, x1, y1 = tab.wait_for_selection()
    tab.drag((x1, y1), (95, 92))
    assert tab.wait_for_selection() == (x0, y0, 95, 92)
    tab.press("Enter")
    tab.click(170, 100)  # while the detections are stale
    tab.page.get_by_text("Dismiss", exact=True).click()
    tab.wait_until_saved()
    expect(tab.page.locator("#detection-count")).to_have_text("1 object, 0 new")
    red, dismissed = read_saved_boxes(tmp_path)["c.png"]
    assert red == ("red", None, (x0, y0, 95, 92))
    assert dismissed == ("background", None, pytest.approx(BLUE, abs=6))


def test_anomaly_map_normal_only_project_is_shown(tmp_path, open_tab):
    normal_names = [f"{number}.png" for number in range(6)]
    make_project(
        tmp_path, labeled=(), unlabeled=(*normal_names, "flawed.png"), classes=("good",), shading=3
    )
    mark = make_whole_image_mark("good")
    for image in normal_names:
        Workspace(tmp_path).apply_edit(MarksEdit(image=image, put=[mark]))
    anomalous = Image.open(tmp_path / "flawed.png")
    anomalous.paste((0, 0, 0), (170, 15, 200, 45))
    anomalous.save(tmp_path / "flawed.png")
    result = sightword.train(tmp_path).inspect(tmp_path / "flawed.png")
    tab = open_tab(tmp_path, "flawed.png")
    expect(tab.page.locator("#anomaly-result")).to_have_text("Flawed")
    expect(tab.page.locator("#anomaly-detail")).to_contain_text(f"scores {result.score:.2f}")
    assert tab.read_pixel(185, 30)[0] > 80
    normal_pixel = tab.read_pixel(60, 140)
    tab.press("i")
    assert tab.read_pixel(185, 30)[0] < 10
    assert (tab.read_pixel(60, 140) == normal_pixel).all()


def save_stack(path, frames):
    tifffile.imwrite(path, np.array(frames), photometric="rgb", metadata={"axes": "ZYXS"})


@pytest.mark.parametrize(("file", "save"), [("stack.tif", save_stack), ("clip.mp4", save_video)])
def test_marks_in_stack_or_video_belong_to_their_plane(project, open_tab, file, save):
    pixels = np.asarray(Image.open(project / "c.png"))
    save(project / file, [pixels, pixels[::-1].copy(), pixels[:, ::-1].copy()])
    mirrored = (IMAGE_SIZE[0] - RED[2], RED[1], IMAGE_SIZE[0] - RED[0], RED[3])
    tab = open_tab(project, file)
    tab.drag_box(*BLUE)
    tab.press("2")
    tab.page.locator("#planes input").fill("2")
    tab.wait_for_image(f"{file}, plane 2")
    assert tab.read_pixel(190, 50)[0] > 150
    tab.drag_box(*mirrored)
    tab.press("1")
    tab.wait_until_saved()
    tab.page.reload()
    tab.wait_for_image(f"{file}, plane 2")
    tab.press("PageUp")
    tab.wait_for_image(f"{file}, plane 1")
    expect(tab.page.locator("#clear-labels")).to_be_disabled()
    saved = read_saved_boxes(project)
    assert saved[file] == [("blue", None, BLUE)]
    assert saved[f"{file}, plane 2"] == [("red", None, mirrored)]
    image, _ = sightword.read_dataset(project).samples[-1].open()
    assert image.pixels()[50, 190, 0] > 150
    expect(tab.page.locator("#model-status")).to_have_text("words · 8 examples")


def test_detect_partial_corrections_in_new_domain_keep_other_objects(shared_data, backbone):
    dim, *bright = sightword.read_dataset(shared_data / "nuclei/train").samples
    truth = dim.open()[1]
    false_positive = Annotation("background", Region((428, 476, 442, 486)))
    corrected = replace(
        dim, annotate=lambda image: [truth[0], false_positive], is_fully_annotated=False
    )
    detections = sightword.train(Dataset([corrected, *bright])).detect(dim.image)
    assert len(detections) == pytest.approx(len(truth), rel=0.2)


def test_resize_note_image_at_other_scale_is_shown(project, open_tab):
    Image.open(project / "c.png").resize((960, 640), Image.BICUBIC).save(project / "large.png")
    assert sightword.train(project).estimate_resize_factor(project / "large.png") == pytest.approx(
        0.25
    )
    tab = open_tab(project, "large.png")
    tab.press("m")
    expect(tab.page.locator("#resize-note")).to_contain_text("25% of its size")
    tab.open_image("c.png")
    tab.wait_for_overlay()
    expect(tab.page.locator("#resize-note")).to_be_hidden()
