import math
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright
from studio.api_client import open_client
from studio.driver import (
    CHROMIUM_PATH,
    TIMEOUT_MILLISECONDS,
    StudioPage,
    launch_browser,
    run_server_thread,
)
from studio.projects import make_project

from sightword.studio import background_training


@pytest.fixture(autouse=True)
def disable_prefetching(request, monkeypatch):
    """Skip SAM's encoding of each image and the detector's fit, unless a test requests them."""
    monkeypatch.setattr(background_training, "IDLE_DELAY_SECONDS", math.inf)
    if "sam" not in request.fixturenames:
        monkeypatch.setattr("sightword.sam.selection.get_shared_sam", lambda: None)


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path / "project")


@pytest.fixture
def exit_stack(monkeypatch):  # depends on monkeypatch, so servers stop before patches are undone
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(exit_stack):
    """Return a function that starts a studio on a directory and returns an HTTP client for it."""

    def connect(directory, model=None):
        url = exit_stack.enter_context(run_server_thread(directory, model))
        return exit_stack.enter_context(open_client(url))

    return connect


# Not session-scoped: Playwright keeps an event loop running in this thread.
@pytest.fixture(scope="module")
def browser(skip_outside_ci):
    if not CHROMIUM_PATH:
        skip_outside_ci("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield launch_browser(playwright)


@pytest.fixture
def open_tab(browser, exit_stack):
    """Return a function that opens a tab on a URL, or on a new studio for a directory.

    The test fails on a script error, a status 500, a CSP violation or a request to another origin.
    """
    errors = []
    context = browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce")
    context.set_default_timeout(TIMEOUT_MILLISECONDS)

    def open_tab(target, image=None):
        is_url = isinstance(target, str)
        url = target if is_url else exit_stack.enter_context(run_server_thread(target))
        page, origin = context.new_page(), url.partition("?")[0]
        page.on("pageerror", errors.append)
        page.on("request", lambda sent: sent.url.startswith(origin) or errors.append(sent.url))
        page.on("response", lambda response: response.status == 500 and errors.append(response.url))
        page.on("console", lambda log: "Content Security" in log.text and errors.append(log.text))
        page.goto(f"{url}#image={image}" if image else url)
        tab = StudioPage(page)
        tab.url = url
        if image:
            tab.wait_for_image(image)
        return tab

    yield open_tab
    context.close()
    assert not errors
