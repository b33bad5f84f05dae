"""The studio, timed inside headless Chromium: python benchmarks/studio.py [BENCHMARK]...

Each latency runs from the pointer event to the frame that shows the result.
"""

import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from common import DATA_DIRECTORY, print_table, run_benchmarks
from PIL import Image
from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/studio"))
from driver import StudioPage, launch_browser, run_server_process

from sightword import read_dataset
from sightword.studio.edits import MethodEdit
from sightword.studio.label_import import find_external_labels, import_labels
from sightword.studio.workspace import Workspace

ROUNDS = int(os.environ.get("ROUNDS", "20"))
LABEL_INTERVAL_MILLISECONDS = 1000  # the time that a user takes to find the next object
TRAINING_DIRECTORY = DATA_DIRECTORY / "msrc9/train"

# Sets `latency` to a promise of the time from the next `event` to a new, non-empty `attribute`.
LATENCY_SCRIPT = """([event, id, attribute]) => {
    const node = document.getElementById(id);
    const before = node.getAttribute(attribute);
    window.latency = new Promise((resolve) => addEventListener(event, ({ timeStamp }) => {
        const observer = new MutationObserver(() => {
            if (["", before].includes(node.getAttribute(attribute))) return;
            observer.disconnect();
            requestAnimationFrame(() => resolve(performance.now() - timeStamp));
        });
        observer.observe(node, { attributeFilter: [attribute] });
    }, { once: true, capture: true }));
}"""

# Sets `latency` to a promise of the time from the next `event` to the detections of three labels.
DETECTION_LATENCY_SCRIPT = """async (event) => {
    const { state } = await import("/js/store.js");
    const panel = document.getElementById("detections");
    window.latency = new Promise((resolve) => addEventListener(event, async ({ timeStamp }) => {
        while (!(state.server.classes[0].count === 3 && panel.dataset.source))
            await new Promise(requestAnimationFrame);
        resolve(performance.now() - timeStamp);
    }, { once: true, capture: true }));
}"""

IS_READY_SCRIPT = """() => {
    const thumbnails = [...document.querySelectorAll(".thumbnail img")];
    const loaded = thumbnails.length && thumbnails.every((image) => image.naturalWidth);
    return loaded && document.getElementById("canvas").dataset.image && performance.now();
}"""

# Dispatches one wheel event in each frame, zooming in and then out.
ZOOM_SCRIPT = """async (frames) => {
    const canvas = document.getElementById("canvas");
    const intervals = [];
    let last = await new Promise(requestAnimationFrame);
    for (let frame = 0; frame < frames; frame++) {
        const deltaY = frame % 120 < 60 ? -25 : 25;
        canvas.dispatchEvent(new WheelEvent("wheel", { deltaY, clientX: 640, clientY: 400 }));
        const now = await new Promise(requestAnimationFrame);
        intervals.push(now - last);
        last = now;
    }
    return intervals;
}"""


@contextmanager
def open_studio(directory, image_name=""):
    """Start a studio server on `directory`, and yield its page in a browser."""
    with sync_playwright() as playwright, run_server_process(directory) as (_, url):
        page = launch_browser(playwright).new_page(viewport={"width": 1440, "height": 860})
        page.goto(f"{url}#image={image_name}")
        yield StudioPage(page)


@contextmanager
def create_annotated_project(method):
    """Yield a project of 20 images with masks, and the name of its first image."""
    with tempfile.TemporaryDirectory() as directory:
        root, paths = Path(directory), sorted((TRAINING_DIRECTORY / "images").iterdir())[::6]
        for subdirectory in ("images", "masks"):
            (root / subdirectory).mkdir()
        shutil.copy(TRAINING_DIRECTORY / "labelmap.txt", root)
        for path in paths:
            shutil.copy(path, root / "images")
            shutil.copy(TRAINING_DIRECTORY / "masks" / f"{path.stem}.png", root / "masks")
        workspace = Workspace(root)
        import_labels(workspace, find_external_labels(workspace).dataset)
        workspace.apply_edit(MethodEdit(method=method))
        yield root, f"images/{paths[0].name}"


def format_latency(milliseconds):
    """Format the median and the 95th percentile."""
    median, p95 = np.percentile(milliseconds, (50, 95))
    return f"{median:.0f} ms (95th percentile {p95:.0f})"


def benchmark_teaching():
    """Time the prediction for a new box, and the overlay update after a stroke."""
    rows = []
    for method in ("deep", "words", "phase"):
        with (
            create_annotated_project(method) as (root, image_name),
            open_studio(root, image_name) as studio,
        ):
            studio.wait_for_image(image_name)
            studio.drag_box(10, 10, 100, 100)
            studio.wait_for_prediction()
            predictions = [_time_prediction(studio, index) for index in range(ROUNDS)]
            studio.press("Escape", "p")
            studio.wait_for_overlay()
            strokes = [_time_stroke(studio, index) for index in range(ROUNDS)]
        rows.append((f"{method}: answer for a new selection", format_latency(predictions), "50 ms"))
        rows.append((f"{method}: stroke to updated overlay", format_latency(strokes), "300 ms"))
    print_table("The studio with 20 labelled photos", rows)


def _time_prediction(studio, index):
    studio.press("Escape")
    x, y = 10 + 7 * index % 100, 10 + 11 * index % 80
    studio.drag((x, y), release=False)
    (corner,) = studio.to_screen((x + 90, y + 90))
    studio.page.evaluate(LATENCY_SCRIPT, ["pointermove", "answer", "data-selection"])
    studio.page.mouse.move(*corner)
    milliseconds = studio.page.evaluate("latency")
    studio.page.mouse.up()
    return milliseconds


def _time_stroke(studio, index):
    y = 10 + 9 * index % 190
    studio.page.evaluate(LATENCY_SCRIPT, ["pointerup", "canvas", "data-overlay"])
    studio.drag((20, y), (60, y + 4))
    return studio.page.evaluate("latency")


def benchmark_clicking():
    """Time the first click on each image, after its embedding has been prefetched."""
    with (
        create_annotated_project("deep") as (root, image_name),
        open_studio(root, image_name) as studio,
    ):
        studio.page.locator("#order").select_option("name")
        studio.wait_for_image(image_name)
        studio.drag_box(10, 10, 100, 100)
        studio.wait_for_prediction()
        studio.press("o")
        clicks = []
        for _ in range(ROUNDS):
            with studio.page.expect_response("**/api/ask"):  # the last prefetch request
                studio.press("ArrowRight")
            studio.page.evaluate(LATENCY_SCRIPT, ["pointerup", "canvas", "data-outline"])
            studio.click(110, 110)
            clicks.append(studio.page.evaluate("latency"))
            studio.wait_for_prediction()
    print_table("The Object tool", [("click to outline", format_latency(clicks), "100 ms")])


def benchmark_with_detections():
    """Time the overlay update while the detector is refitted after each stroke."""
    with (
        create_annotated_project("deep") as (root, image_name),
        open_studio(root, image_name) as studio,
    ):
        studio.wait_for_image(image_name)
        studio.press("d", "p")
        studio.wait_until("state.detections")
        studio.wait_for_overlay()
        strokes = [_time_stroke(studio, index) for index in range(ROUNDS)]
    rows = [("deep: stroke to updated overlay", format_latency(strokes), "300 ms")]
    print_table("While the detector refits after each stroke", rows)


def benchmark_counting():
    """Time the first detections after the third point or box, each in a new studio process."""
    rows = []
    for dataset_name, tool in (("nuclei", "point"), ("nuclei", "box"), ("marrow", "point")):
        latencies = []
        for sample in read_dataset(DATA_DIRECTORY / dataset_name / "train").samples:
            image, annotations = sample.open()
            indices = np.random.default_rng(0).choice(len(annotations), 3, replace=False)
            boxes = [annotations[index].region.box for index in indices]
            with tempfile.TemporaryDirectory() as directory:
                shutil.copy(image.path, directory)
                with open_studio(directory, image.path.name) as studio:
                    studio.wait_for_image(image.path.name)
                    latencies.append(_time_first_detections(studio, tool, boxes))
        title = f"{dataset_name}: third {tool} to detections"
        rows.append((title, format_latency(latencies), "2,000 ms"))
    print_table("Counting from three labels", rows)


def _time_first_detections(studio, tool, boxes):
    studio.add_class("cell")
    studio.press("x" if tool == "point" else "b")
    for index, (x0, y0, x1, y1) in enumerate(boxes, 1):
        studio.page.wait_for_timeout(LABEL_INTERVAL_MILLISECONDS)
        if index == len(boxes):
            event = "pointerup" if tool == "point" else "keydown"
            studio.page.evaluate(DETECTION_LATENCY_SCRIPT, event)
        if tool == "point":
            studio.click((x0 + x1) / 2, (y0 + y1) / 2)
        else:
            studio.drag_box(x0, y0, x1, y1)
            studio.press("1")
    return studio.page.evaluate("latency")


def benchmark_large_folder():
    """Time the first page load of a directory with 5,000 images."""
    paths = sorted((TRAINING_DIRECTORY / "images").iterdir())
    with tempfile.TemporaryDirectory() as directory:
        for index in range(5000):
            shutil.copyfile(paths[index % len(paths)], Path(directory, f"{index:04}.jpg"))
        with open_studio(directory) as studio:
            milliseconds = studio.page.wait_for_function(IS_READY_SCRIPT).json_value()
    title = "from opening the page to the first image and a screen of thumbnails"
    print_table("A folder of 5,000 images", [(title, f"{milliseconds:.0f} ms", "2,000 ms")])


def benchmark_large_photo():
    """Time the page load and zooming with a 24-megapixel image."""
    tile = np.asarray(Image.open(min((TRAINING_DIRECTORY / "images").iterdir())))
    with tempfile.TemporaryDirectory() as directory:
        Image.fromarray(np.tile(tile, (20, 29, 1))[:4000, :6000]).save(Path(directory, "a.jpg"))
        with open_studio(directory) as studio:
            load_milliseconds = studio.page.wait_for_function(IS_READY_SCRIPT).json_value()
            intervals = studio.page.evaluate(ZOOM_SCRIPT, 12 * ROUNDS)
    rows = [
        ("from opening the page to the photo", f"{load_milliseconds:.0f} ms", ""),
        (
            "between frames while zooming, without a GPU",
            format_latency(intervals),
            "17 ms is 60 a second",
        ),
    ]
    print_table("A 24-megapixel photo", rows)


if __name__ == "__main__":
    run_benchmarks(
        [
            benchmark_teaching,
            benchmark_clicking,
            benchmark_with_detections,
            benchmark_counting,
            benchmark_large_folder,
            benchmark_large_photo,
        ]
    )
