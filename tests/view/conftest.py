"""Headless Chromium, for the tests of the page."""

import os
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright
from view.viewer_stores import (
    robot_store,
    serving,
)

expect.set_options(timeout=30_000)
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "No chromium is on PATH. On Debian: apt-get install chromium"
        )
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        yield launched
        launched.close()


@pytest.fixture
def visit(browser):
    """Opens a store's page. Afterwards, nothing may have thrown, broken the CSP or left the viewer's address."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    page, faults, requested, viewers = context.new_page(), [], [], []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    page.on("request", lambda request: requested.append(request.url))
    with ExitStack() as stack:

        def serve(store, port=0):
            viewers.append(stack.enter_context(serving(store, port)))
            return viewers[-1]

        def open_page(store, address=""):
            open_page.viewer = serve(store)
            page.goto(open_page.viewer.url + address)
            return page

        open_page.serve, open_page.stop = serve, stack.close
        yield open_page
        context.close()
    assert not faults
    assert all(url.startswith(("data:", *(viewer.url.partition("?")[0] for viewer in viewers))) for url in requested)


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return robot_store(tmp_path_factory.mktemp("robot") / "s")
