"""The code blocks of docs/exporting.md, run without Sightword."""

import json
import os
import re
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
import scenes
from PIL import Image
from playwright.sync_api import sync_playwright
from studio.driver import CHROMIUM_PATH, launch_browser

DOCUMENT_PATH = Path(__file__).parents[2] / "docs/exporting.md"
ONNXRUNTIME_WEB_DIRECTORY = Path(__file__).parents[2] / "node_modules/onnxruntime-web/dist"


def read_code_block(language):
    (code,) = re.findall(rf"```{language}\n(.*?)```", DOCUMENT_PATH.read_text(), re.DOTALL)
    assert len(code.splitlines()) <= 10
    return code


@pytest.fixture
def directory(mask_export, tmp_path):
    """The two files that the examples open. The pixel that they query is inside a disc."""
    pixels = scenes.make_background((280, 168), 5)
    scenes.draw_shape(pixels, "disc", (30, 2, 90, 62))
    scenes.draw_shape(pixels, "cross", (170, 80, 230, 140))
    Image.fromarray(pixels).save(tmp_path / "field.jpg", quality=95)
    (tmp_path / "farm.onnx").symlink_to(mask_export.path)
    return tmp_path


def assert_output_matches(output_lines, model, directory):
    (name, familiarity), (pixel,), (labels,) = (line.split() for line in output_lines)
    prediction = model.name(directory / "field.jpg")
    assert (name, pixel) == (prediction.label or "unknown", "disc")
    assert float(familiarity) == pytest.approx(prediction.familiarity, abs=0.1)
    expected = model.segment(directory / "field.jpg").labels.ravel()
    assert (np.array(labels.split(","), int) == expected).mean() > 0.99


def test_python_example_without_sightword_matches_model(mask_export, directory):
    (site := directory / "site").mkdir()
    for package in map(distribution, ("onnxruntime", "numpy", "pillow")):
        for top_level in {file.parts[0] for file in package.files} - {".."}:
            (site / top_level).symlink_to(package.locate_file(top_level))
    script = read_code_block("python") + (
        "print(*labels.ravel(), sep=',')\n"
        "import importlib.util; assert not importlib.util.find_spec('sightword')"
    )
    environment = os.environ | {"PYTHONPATH": str(site), "ORT_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-S", "-c", script]  # without the installed packages
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert_output_matches(process.stdout.splitlines(), mask_export.model, directory)


@pytest.fixture
def browser(skip_outside_ci):
    if not (CHROMIUM_PATH and ONNXRUNTIME_WEB_DIRECTORY.is_dir()):
        skip_outside_ci("chromium or onnxruntime-web is missing; `make test` installs the latter")
    with sync_playwright() as playwright:
        yield launch_browser(playwright)


@pytest.fixture
def base_url(directory):
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_javascript_example_in_browser_matches_model(mask_export, directory, browser, base_url):
    (directory / "runtime").symlink_to(ONNXRUNTIME_WEB_DIRECTORY)
    imports = json.dumps({"imports": {"onnxruntime-web": "./runtime/ort.bundle.min.mjs"}})
    script = read_code_block("js") + "console.log(labels.data.join()); window.ended = true;"
    (directory / "index.html").write_text(
        f'<script type="importmap">{imports}</script>'
        "<script>onerror = onunhandledrejection = () => { window.ended = true }</script>"
        f'<script type="module">{script}</script>'
    )
    page, output_lines, errors = browser.new_page(), [], []
    page.on("console", lambda message: message.type == "log" and output_lines.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda request: base_url in request.url or errors.append(request.url))
    page.goto(base_url)
    page.wait_for_function("window.ended", timeout=300_000)
    assert errors == []
    assert_output_matches(output_lines, mask_export.model, directory)
