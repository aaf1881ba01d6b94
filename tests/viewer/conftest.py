import os
import shutil
import urllib.parse

import pytest
from playwright.sync_api import sync_playwright
from viewing import settle


@pytest.fixture(scope="module")
def browser():
    names = [os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, filter(None, names))), None)
    assert path, "these tests need Chromium: run scripts/test, or name the program in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def open_page(browser):
    """`open_page(address, tab="memory")`. A console error or a foreign request fails the test."""
    context = browser.new_context(viewport={"width": 1440, "height": 860}, locale="en-US")
    context.set_default_timeout(90_000)
    faults = []

    def open_(address, **view):
        home = address.partition("?")[0]
        page = context.new_page()
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("pageerror", lambda error: faults.append(error.stack or error.message))
        page.on("request", lambda sent: sent.url.startswith(home) or faults.append(sent.url))
        page.goto(address + (f"#{urllib.parse.urlencode(view)}" if view else ""))
        if address.startswith("http"):
            settle(page)
        return page

    yield open_
    context.close()
    assert not faults


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.job)
