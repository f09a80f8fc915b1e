"""The console's rejected messages, gaps and notices, and its Pub/Sub indicator."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tasks.pubsub.admin import set_up
from tests.doubles.pubsub import PubSubDouble
from tests.doubles.pubsub_fixtures import Project
from tests.events import event, recalled
from tests.site import PROJECTIONS
from tests.tasks.ingest.test_resent import broken
from tests.workers.http.browsing import IN_CHROMIUM, chromium, click, signed_in, told
from tests.workers.http.serving import HOSTILE_IDS, answer, serving

pytestmark = IN_CHROMIUM
MARKUP = HOSTILE_IDS[0]


@pytest.fixture(scope="module")
def pubsub():
    with PubSubDouble(idle_seconds=0.2) as double, Project(double.host, double) as project:
        set_up(project)
        yield project


@pytest.fixture(scope="module")
def api(site, pubsub):
    site.configure(**pubsub.env)
    with serving(site) as api:
        yield api


@pytest.fixture(scope="module")
def page(api):
    with chromium() as browser, signed_in(browser, api.base_url) as page:
        yield page


def test_a_gap_leads_to_its_learner_and_its_message_which_stops_counting_once_it_is_sent_correctly(site, page):
    first, second = (recalled(MARKUP, aggregate_id="a", aggregate_version=version) for version in (1, 2))
    site.append([broken(first), second])
    page.goto("/#/gaps")
    expect(page.locator("tbody").get_by_role("link", name=MARKUP)).to_be_visible()
    page.get_by_role("link", name="Message 1").click()
    expect(page.locator("main pre")).to_contain_text("superb")
    page.set_viewport_size({"width": 360, "height": 400})
    assert not (results := Axe().run(page)).violations_count, results.generate_report()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    site.append([first])
    page.reload()
    expect(page.locator("main .pill")).to_have_text("sent correctly")
    expect(page.locator("main").get_by_role("button")).to_have_count(0)
    page.get_by_role("link", name=first["event_id"]).click()
    expect(page.locator("main")).to_contain_text("ItemRecalled")


def test_all_that_match_are_those_of_the_form_as_it_stands(site, page):
    site.append(broken(recalled(user)) for user in ("bob", "bob", "cy"))
    page.goto("/#/rejected")
    expect(page.locator("tbody tr")).to_have_count(3)
    page.get_by_label("User", exact=True).fill("user:bob")
    click(page, "Dismiss all rejected messages")
    expect(page.locator("dialog")).to_contain_text("Dismiss 2 rejected messages?User: bob")
    click(page.locator("dialog"), "Dismiss")
    told(page, "good", "2 messages dismissed")
    page.goto("/#/rejected")
    expect(page.locator("tbody tr")).to_have_count(1)
    click(page, "Retry all rejected messages")
    click(page.locator("dialog"), "Retry")
    told(page, "bad", "1 message rejected again")
    page.goto("/#/rejected?state=dismissed")
    expect(page.locator("tbody tr")).to_have_count(2)


def test_a_notice_is_dismissed(site, page):
    site.append([event("ItemRecaled")])
    page.goto("/#/notices")
    click(page, "Dismiss the notice unhandled_type of ItemRecaled")
    told(page, "good", "1 notice dismissed")
    expect(page.locator("main .empty")).to_have_text("None.")


def test_the_pubsub_indicator_follows_a_real_bridge(site, api, page, pubsub):
    def shows(word, cause=None):
        expect(page.locator("#connections li", has_text="Pub/Sub")).to_have_text(f"Pub/Sub{word}")
        found = answer(api.get("/api/status"))
        assert found["subscription_connected"] == (cause is None)
        assert [cause in one for one in found["reasons"] if "bridge" in one] == ([True] if cause else [])

    page.goto("/#/")
    shows("away", "no bridge has pulled")
    bridge = site.start("bridge", *PROJECTIONS, "bridge")
    shows("connected")
    pubsub.double.stop()
    shows("away", "Pub/Sub is not available")
    pubsub.double.start()
    shows("connected")
    bridge.stop()
    site.sql("UPDATE projection_engine.bridges SET reported_at = now() - interval '1 hour'")
    shows("away", "has been silent")
