"""Starting a studio server, and driving its page with Playwright. The benchmark uses this too."""

import re
import secrets
import shutil
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import numpy as np
from playwright.sync_api import expect

from sightword.studio.server import bind_socket, create_server, format_url
from sightword.studio.session import StudioSession

CHROMIUM_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
TIMEOUT_MILLISECONDS = 60_000
expect.set_options(timeout=TIMEOUT_MILLISECONDS)


def launch_browser(playwright):
    return playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=CHROMIUM_FLAGS)


@contextmanager
def run_server_thread(directory, model=None):
    """Run a studio in this process, and yield its URL with the token."""
    with bind_socket(0) as listener, closing(StudioSession(directory, model)) as session:
        server = create_server(session, token := secrets.token_hex(8))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield format_url(listener, token)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def run_server_process(directory, *options, port=0, **popen_options):
    """Run `sightword studio` in a subprocess, and yield the process and its URL."""
    arguments = ["studio", directory, "--port", port, "--no-browser", *options]
    command = [sys.executable, "-m", "sightword", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen_options) as process:
        try:
            yield process, re.search(r"http://127\.0\.0\.1:\S+", process.stdout.readline())[0]
        finally:
            process.terminate()


class StudioPage:
    """A page object for one tab. Coordinates are pixels of the open image."""

    def __init__(self, page):
        self.page = page

    def wait_for_image(self, name):
        expect(self.page.locator("#canvas")).to_have_attribute("data-image", name)

    def open_image(self, name):
        self.page.locator(f'.thumbnail[title="{name}"]').click()
        self.wait_for_image(name)

    def to_screen(self, *points):
        script = """async (points) => {
            const { imageToScreen } = await import("/js/viewport.js");
            // A banner that has just appeared moves the image one frame later.
            for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
            const { left, top } = document.getElementById("canvas").getBoundingClientRect();
            return points.map(imageToScreen).map(([x, y]) => [left + x, top + y]);
        }"""
        return self.page.evaluate(script, [list(point) for point in points])

    def drag(self, *points, release=True, steps=3):
        start, *waypoints = self.to_screen(*points)
        self.page.mouse.move(*start)
        self.page.mouse.down()
        for point in waypoints:
            self.page.mouse.move(*point, steps=steps)
        if release:
            self.page.mouse.up()

    def drag_box(self, x0, y0, x1, y1):
        self.drag((x0, y0), (x1, y1))

    def click(self, x, y):
        self.drag((x, y))

    @contextmanager
    def hold_key(self, key):
        self.page.keyboard.down(key)
        yield
        self.page.keyboard.up(key)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def wait_until(self, condition):
        """Wait until `condition`, a JavaScript expression that may use `state`, is truthy."""
        script = f"""async () => {{
            const {{ state }} = await import("/js/store.js");
            const deadline = performance.now() + {TIMEOUT_MILLISECONDS};
            while (!({condition})) {{
                if (performance.now() > deadline) throw new Error("wait_until timed out");
                await new Promise(requestAnimationFrame);
            }}
        }}"""
        self.page.evaluate(script)

    def wait_for_selection(self):
        """Return the selection's bounding box, once no selection is pending."""
        self.wait_until("state.selection && !state.pendingSelection")
        script = """async () => (await import("/js/shapes.js"))
            .getBoundingBox((await import("/js/store.js")).state.selection.shape)"""
        return tuple(self.page.evaluate(script))

    def read_pixel(self, x, y):
        """Return the RGB color that the canvas shows at a pixel of the image."""
        script = """async (point) => {
            const [x, y] = (await import("/js/viewport.js")).imageToScreen(point);
            await new Promise(requestAnimationFrame);
            const context = document.getElementById("canvas").getContext("2d");
            return [...context.getImageData(x, y, 1, 1).data];
        }"""
        return np.array(self.page.evaluate(script, [x, y])[:3])

    def click_row_action(self, name, action):
        """Click a button that appears while the pointer is over the class or view `name`."""
        self.page.locator(".entry", has_text=name).hover()
        self.page.get_by_label(f"{action} {name}").click()

    def add_class(self, name):
        self.page.locator("#new-class").fill(name)
        self.press("Enter")
        expect(self.page.locator("#classes").get_by_title(name, exact=True)).to_be_visible()
        self.wait_until_saved()

    def wait_until_saved(self):
        self.wait_until("!state.pendingSelection")
        expect(self.page.locator("#save-status")).to_have_text("Saved")

    def wait_for_prediction(self):
        """Return the displayed class name, once it is for the current selection and revision."""
        expect(self.page.locator("#answer")).to_have_attribute("data-selection", re.compile("."))
        return self.page.locator("#label").text_content()

    def wait_for_overlay(self):
        """Return the overlay's revision, once that is the current one."""
        canvas = self.page.locator("#canvas")
        self.wait_until_saved()
        expect(canvas).to_have_attribute("data-overlay", re.compile("."))
        return canvas.get_attribute("data-overlay")
