import os
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from pgtasks.web import serve_in_background
from tests.web.support import create_client

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture
def start_dashboard(app):
    """Serves a dashboard, and returns a client that posts as the dashboard's own pages do."""
    with ExitStack() as stack:

        def start(**settings):
            url = stack.enter_context(serve_in_background(app, port=0, **settings))
            return stack.enter_context(create_client(url))

        yield start


@pytest.fixture
def client(start_dashboard):
    return start_dashboard()


@pytest.fixture(scope="module")
def browser():
    """For one module only: while Playwright runs, its event loop runs on the main thread."""
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if executable is None:
        reason = "the dashboard's browser tests need Chromium on PATH (apt-get install chromium)"
        (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(reason)
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def page(browser, app):
    """A tab on the dashboard. A script error or a CSP violation fails the test."""
    errors = []

    def record_csp_violation(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    with serve_in_background(app, port=0) as url, browser.new_context(base_url=url) as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", record_csp_violation)
        page.clock.install()
        yield page
    assert errors == []
