"""The console in headless Chromium."""

import shutil
from contextlib import contextmanager
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.site import PATIENCE_SECONDS
from tests.workers.http.serving import TOKEN

# The whole browser loads its own interface for each page, which costs a second of CPU.
PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, PROGRAMS)), None)
FLAGS = ["--disable-gpu", "--disable-software-rasterizer", "--in-process-gpu", "--disable-quic"]
IN_CHROMIUM = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH; .ci/browser installs Debian's"),
]
expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        yield browser
        browser.close()


@contextmanager
def signed_in(browser, url, token=TOKEN):
    """Whatever a test does, no script may fail, no markup may take effect and no other host be asked."""
    page, faults = (
        browser.new_page(viewport={"width": 800, "height": 400}, base_url=str(url)),
        [],
    )  # Painting is costly.
    page.set_default_timeout(PATIENCE_SECONDS * 1000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith((str(url), "data:")) or faults.append(request.url))
    page.goto(f"/#token={quote(token)}")
    yield page
    assert page.locator("main.page img, dialog img").count() == 0
    page.close()
    assert faults == []


def press(page, name):
    """Reach a button with the Tab key alone, and press it."""
    button = page.get_by_role("button", name=name, exact=True)
    button.wait_for()
    for _ in range(300):
        if button.evaluate("button => button === document.activeElement"):
            return page.keyboard.press("Enter")
        page.keyboard.press("Tab")
    pytest.fail(f"Tab does not reach {name}")


def click(page, *names):
    for name in names:
        page.get_by_role("button", name=name, exact=True).click()


def told(page, tone, text):
    expect(page.locator(f"#outcomes > .{tone}", has_text=text)).to_be_visible()
    click(page.locator("#outcomes > div", has_text=text), "Dismiss")


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


@contextmanager
def frozen(page, pattern):
    """Requests that match get no answer meanwhile, so the page keeps what it shows."""
    page.route(pattern, lambda route: None)
    yield
    page.unroute(pattern)
