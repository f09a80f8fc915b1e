"""The dashboard in headless Chromium, against a real worker."""

import shutil
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.bigquery_fixtures import switch_on
from tests.events import created, recalled, scheduled
from tests.site import until
from tests.workers.http.serving import HOSTILE_IDS, TOKEN, serving

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = ["--disable-gpu", "--disable-software-rasterizer", "--in-process-gpu", "--disable-quic"]
MARKUP = HOSTILE_IDS[0]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH; .ci/browser installs Debian's"),
]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def api(site, trail):
    """No worker serves `sessions`, and there is no beat, so health has something to say."""
    with BigQueryDouble() as bigquery:
        switch_on(site, bigquery).worker("progress", "stats", "trail", "maintenance", concurrency=1)
        with serving(site) as api:
            yield api


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        yield browser.new_page(viewport={"width": 800, "height": 400})  # Painting is most of the cost.
        browser.close()


@pytest.fixture
def page(tab, api):
    """Signed in. Whatever a test does, no script may fail, no markup may take effect and no other host be asked."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: "Content Security Policy" in message.text and faults.append(message.text),
        "request": lambda request: request.url.startswith(str(api.base_url)) or faults.append(request.url),
    }
    for name, listener in listeners.items():
        tab.on(name, listener)
    tab.goto(f"{api.base_url}/#token={quote(TOKEN)}")
    yield tab
    assert tab.locator("main img, dialog img").count() == 0
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert faults == []


def press(page, name):
    """Reach a button with the Tab key alone, and press it."""
    button = page.get_by_role("button", name=name, exact=True)
    button.wait_for()
    for _ in range(100):
        if button.evaluate("button => button === document.activeElement"):
            return page.keyboard.press("Enter")
        page.keyboard.press("Tab")
    pytest.fail(f"Tab does not reach {name}")


def test_the_login_takes_only_the_token_and_leaves_it_nowhere(page):
    expect(page.locator("#health h1")).to_have_text("Degraded")
    assert "token" not in page.url
    press(page, "Sign out")
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("That is not this server's token.")
    expect(page.locator("#overview")).to_be_hidden()
    page.get_by_label("API token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#reasons")).to_contain_text("no worker serves the queue sessions")
    assert page.context.cookies() == []


def test_traffic_shows_in_the_charts_and_hostile_ids_stay_text(site, page):
    now = datetime.now(UTC).isoformat()
    expect(page.locator("#lag .legend")).to_contain_text("progress")
    site.append([*(recalled(user, at=now) for user in HOSTILE_IDS), recalled(session_id="waits")])
    for chart, projector in (("throughput", "progress"), ("lag", "sessions")):
        value = page.locator(f"#{chart} .legend li", has_text=projector).locator("b")
        expect(value).not_to_have_text("0")
    page.locator("#lag").press("ArrowLeft")
    expect(page.locator("#lag .legend")).to_contain_text("s ago")

    links = page.locator("#studying a")
    expect(links).to_have_count(len(HOSTILE_IDS))
    found = dict(links.evaluate_all("links => links.map((link) => [link.textContent, link.href])"))
    assert sorted(found) == sorted(HOSTILE_IDS)
    for user, address in found.items():
        page.goto(address)
        until(lambda user=user: page.locator("#learner h1").text_content() == user)
        expect(page.locator("#learner .figures")).to_contain_text("100%")


def test_a_learner_is_found_and_read_by_keyboard(site, page):
    user, week_ago = f"{MARKUP}/..", (datetime.now(UTC) - timedelta(7)).isoformat()
    due = [scheduled(user, f"item {number:02}") for number in range(12)]
    site.append([created("item 11", MARKUP), *due, *(recalled(user, at=week_ago) for _ in range(3))])
    until(lambda: all(site.rows(table, user_id=user) for table in ("item_progress_view", "learning_stats_daily")))
    page.keyboard.type(f"/{user}\n")
    reviews = page.get_by_role("region", name="Reviews due")
    expect(reviews).to_contain_text("1\N{EN DASH}10 of 12")
    press(page, "Next page of reviews")
    expect(reviews.locator("tbody tr").last).to_contain_text(MARKUP)
    page.locator(".heat-map").press("ArrowLeft")
    expect(page.locator(".key output")).to_contain_text("3 reviews")
    expect(page.locator(".heat .chosen.level-4")).to_have_count(1)
    page.keyboard.type("/nobody\n")
    expect(page.locator("#learner")).to_contain_text("there is no progress for the user 'nobody'")


def test_dead_letters_are_retried_and_discarded_by_keyboard(site, trail, page):
    events = [recalled(f"{MARKUP}{number}") for number in range(2)]
    for event in events:
        trail.break_on(event)
    site.append(events)
    until(lambda: len(trail.letters()) == 2)
    first, second = trail.letters()
    trail.fix()
    page.reload()
    press(page, f"Show dead letter {first['id']}")
    expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
    page.keyboard.press("Escape")
    press(page, f"Retry dead letter {first['id']}")
    expect(page.locator("#toast")).to_have_text("1 dead letter resolved")
    press(page, f"Discard dead letter {second['id']}")
    press(page, "Discard")
    expect(page.locator("#dead-letters")).to_contain_text("None.")
    assert [[one["id"] for one in trail.letters(state)] for state in ("resolved", "discarded")] == [
        [first["id"]],
        [second["id"]],
    ]


def test_a_rebuild_a_pause_and_the_bigquery_queue_are_shown_and_steered(site, page):
    site.append([created("flushed")])
    press(page, "Rebuild sessions")
    press(page, "Rebuild")
    expect(page.get_by_role("progressbar", name="Rebuild of sessions")).to_be_visible()
    press(page, "Cancel the rebuild of sessions")
    press(page, "Pause trail")
    expect(page.locator("#projectors tr", has_text="trail")).to_contain_text("paused")
    assert site.sql("SELECT projector, state FROM projection_engine.rebuilds") == [("sessions", "cancelled")]
    press(page, "Flush the BigQuery queue")
    expect(page.locator("#bigquery header")).to_contain_text("s ago")


def test_the_theme_follows_the_system_until_it_is_chosen(page):
    def dark():
        return page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 128")

    assert not dark()
    page.emulate_media(color_scheme="dark")
    assert dark()
    press(page, "Light theme")
    page.reload()
    assert not dark()


def test_the_reference_page_tries_an_operation(api, page):
    page.goto(f"{api.base_url}/docs")
    operation = page.locator("details", has=page.get_by_text("/api/bq-sync/status", exact=True))
    operation.locator("summary").press("Enter")
    operation.get_by_role("button", name="Send").press("Enter")
    expect(operation.locator("pre")).to_contain_text("queueStats")
