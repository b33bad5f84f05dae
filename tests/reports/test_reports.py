"""The HTML reports and the contact sheet."""

import re
import shutil
from html import escape

import numpy as np
import pytest
from evaluation.synthetic_data import (
    COLORS,
    StubModel,
    make_crop,
    make_detection,
    make_patch,
    make_sample,
    make_split_image,
    train_color_model,
    train_model,
)
from PIL import Image

from sightword import evaluate, tune
from sightword.datasets import Annotation, Dataset
from sightword.images.geometry import Region
from sightword.reports import contact_sheet, write_report, write_tuning_report
from sightword.reports.validation_curves import select_slices
from sightword.runtime.errors import UsageError

MARKUP = "</script><em id=leak>$x^2$ & 猫"
LEFT, RIGHT = Region((0, 0, 64, 64)), Region((64, 0, 128, 64))
REPORT_TYPES = ["name", "segment", "detect", "tuning", "contact"]


def render_report(result, directory):
    write_report(result, directory / "report.html")
    return (directory / "report.html").read_text("utf-8")


def find_section_ids(page):
    return set(re.findall(r'<section id="([\w-]+)"', page))


@pytest.fixture(scope="module")
def color_model():
    return train_color_model()


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """Write every type of report, with a class name and a file name that contain HTML."""
    directory = tmp_path_factory.mktemp("pages")
    model = train_color_model(red=MARKUP)
    labels = [Annotation(MARKUP, LEFT), Annotation("green", RIGHT)]
    data = Dataset(
        [
            make_sample(
                make_split_image("red", "blue"), labels, MARKUP + "\udcff", is_fully_annotated=True
            ),
            make_sample(make_split_image("red", "green"), labels, is_fully_annotated=True),
            make_crop("blue", 20, "navy"),
            make_sample(directory / "gone.png", []),
        ],
        source=MARKUP,
        skipped=[MARKUP],
    )
    detections = [make_detection(LEFT.box, MARKUP, 0.9), make_detection(RIGHT.box, "green", 0.4)]
    stub = StubModel(model, detect=lambda *_, **__: detections, detection_threshold=0.3)
    for task in REPORT_TYPES[:3]:
        write_report(evaluate(stub, data, task), directory / f"{task}.html")
    crops = Dataset([make_crop(color, seed) for color in COLORS for seed in range(5)])
    write_tuning_report(tune(crops, "words", initial_words=24), directory / "tuning.html")
    contact_sheet(data, directory / "contact.html")
    return {report_type: directory / f"{report_type}.html" for report_type in REPORT_TYPES}


@pytest.fixture(scope="module")
def browser(skip_outside_ci):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        skip_outside_ci("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.mark.parametrize(
    ("report_type", "expected"),
    [
        ("name", "confusion mistakes examples reliability portraits histograms embedding settings"),
        ("segment", "classes confusion worst untaught left-out"),
        ("detect", "curve counts classes typical untaught left-out"),
        ("tuning", "methods method-words"),
        ("contact", "images left-out"),
    ],
)
def test_report_each_type_has_expected_sections_and_escapes_names(pages, report_type, expected):
    page = pages[report_type].read_text("utf-8")
    assert find_section_ids(page) >= set(expected.split())
    assert "<em" not in page and (report_type == "tuning" or escape(MARKUP) in page)


@pytest.mark.parametrize("report_type", REPORT_TYPES)
def test_report_in_browser_loads_without_network_or_errors(pages, browser, report_type):
    tab, problems = browser.new_page(), []
    tab.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
    tab.on("pageerror", lambda error: problems.append(error))
    tab.on("console", lambda message: problems.append(message.text))
    tab.goto(pages[report_type].as_uri())
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert tab.locator("#leak").count() == 0 and not problems


def test_embedding_drag_and_arrow_key_rotate_view(pages, browser):
    tab = browser.new_page()
    tab.goto(pages["name"].as_uri())
    assert tab.locator("#embedding button").all_text_contents() == [MARKUP, "blue", "green"]
    canvas = tab.locator("canvas")
    canvas.hover()
    views = [canvas.evaluate("canvas => canvas.toDataURL()")]
    tab.mouse.down()
    canvas.hover(position={"x": 100, "y": 100})
    tab.mouse.up()
    views.append(canvas.evaluate("canvas => canvas.toDataURL()"))
    canvas.press("ArrowLeft")
    assert len({*views, canvas.evaluate("canvas => canvas.toDataURL()")}) == 3


def test_confusion_matrix_in_browser_shows_counts(pages, browser):
    tab = browser.new_page()
    tab.goto(pages["name"].as_uri())
    green = tab.locator(".matrix tbody tr").nth(2).locator("th, td").all_text_contents()
    assert green == ["green", "", "1", "1", "50.0%", "0.0%"]


def test_write_report_phase_model_with_views_has_view_matrix_and_curves(tmp_path):
    samples = [make_crop(color, seed, "toy", color) for color in COLORS for seed in range(5)]
    page = render_report(evaluate(train_model(samples, "phase"), Dataset(samples)), tmp_path)
    assert "Confusion by view cluster" in page and "F-measure against K, for each d" in page
    assert "histograms" not in find_section_ids(page) and "lean high" in page


def test_write_report_only_unknown_classes_omits_validation_curves(tmp_path):
    model = train_model([make_crop("red", 0), make_crop("blue", 0)])
    for task in ("name", "segment"):
        page = render_report(evaluate(model, Dataset([make_crop("green", 1)]), task), tmp_path)
        assert "untaught" in find_section_ids(page) and "settings" not in find_section_ids(page)


@pytest.mark.parametrize("detections", [[], [make_detection(LEFT.box, "red", 0.9)]])
@pytest.mark.slow
def test_write_report_curve_without_crossing_has_no_equal_error_threshold(
    color_model, tmp_path, detections
):
    model = StubModel(color_model, detect=lambda *_, **__: detections, detection_threshold=0.5)
    scene = make_sample(
        make_split_image("red", "blue"), [Annotation("red", LEFT), Annotation("blue", RIGHT)]
    )
    page = render_report(evaluate(model, Dataset([scene]), "detect"), tmp_path)
    assert "balance at" not in page and ("never falls" in page) == bool(detections)


@pytest.mark.slow
def test_write_report_200_classes_has_bounded_size(tmp_path):
    colors = [tuple(row) for row in np.random.default_rng(0).integers(0, 255, (200, 3))]
    train_samples, test_samples = (
        [make_crop(color, seed, f"class {n}") for n, color in enumerate(colors)] for seed in (0, 1)
    )
    page = render_report(evaluate(train_model(train_samples), Dataset(test_samples)), tmp_path)
    assert "Most often confused" in page and "class 199" in page and len(page) < 1_500_000


def test_write_report_deleted_image_is_skipped_with_warning(color_model, tmp_path, caplog):
    Image.fromarray(make_patch("red", 9)).save(path := tmp_path / "a.png")
    scene = make_sample(path, [Annotation("blue", Region((0, 0, 32, 32)))])
    result = evaluate(color_model, Dataset([scene]))
    path.unlink()
    assert "could not be read again" in render_report(result, tmp_path) and "a.png" in caplog.text


def test_select_slices_other_settings_take_reference_values():
    trials = [{"K": k, "d": d, "a": a} for k in (5, 9, "auto") for d in (2, 3) for a in (0, 1, 2)]
    (grid_slice,) = select_slices([("K", "d")], trials, {"a": 2})
    assert grid_slice.fixed_settings == {"a": 2}
    assert [tuple(trials[i].values()) for i in grid_slice.trial_indices] == [
        (k, d, 2) for k in (5, 9) for d in (2, 3)
    ]


def test_contact_sheet_large_dataset_is_bounded_and_includes_rare_class(tmp_path):
    samples = [make_crop("red", seed) for seed in range(300)]
    samples[151] = make_crop("blue", 0, name="rare")
    contact_sheet(Dataset(samples), tmp_path / "sheet.html")
    page = (tmp_path / "sheet.html").read_text("utf-8")
    assert page.count("<img") == 90 and "<b>rare</b>" in page

    contact_sheet(Dataset(samples), tmp_path / "sheet.PNG")
    pixels = np.asarray(Image.open(tmp_path / "sheet.PNG"))
    assert max(pixels.shape) < 2500
    assert (np.abs(pixels - np.array(COLORS["blue"])).max(axis=2) < 30).sum() > 10_000
    with pytest.raises(UsageError, match=r"sheet\.txt"):
        contact_sheet(Dataset(samples), tmp_path / "sheet.txt")
