"""The console's map, tables, inbox and groups. `test_layout` has the logic behind them."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.events import event, recalled
from tests.recording import commit
from tests.workers.http import ledger
from tests.workers.http.browsing import IN_CHROMIUM, click, press, region, signed_in
from tests.workers.http.serving import HOSTILE_IDS, bearing, serving

pytestmark = IN_CHROMIUM
MARKUP, HUGE, LONG = HOSTILE_IDS[0], "12345678901234567890.123456789", "a long note " * 20


def booked(user, team, amount, note=None):
    return event("Booked", user_id=user, team_id=team, amount=str(amount), note=note)


@pytest.fixture(scope="module")
def api(site):
    """No worker runs. `ledger` is paused while Bo leaves the team."""
    site.load(ledger.__name__, "examples.categories", "examples.handles")
    site.append([booked("ann", "a/b", HUGE, LONG), booked("bo", "a/b", 2, ""), booked(MARKUP, "a/b", 3, MARKUP)])
    site.append([recalled("ann"), *(booked(f"u{number}", "other", number) for number in range(10, 35))])
    site.project()
    site.cli("pause", "ledger")
    site.cli("pause", "handles")
    site.append([booked("bo", "other", 2)])
    commit(site, event("HandleClaimed", user_id=MARKUP, handle="neko"))
    with serving(site) as api:
        yield api


def add_filter(page, column, comparison, value=None):
    page.locator("[name=column]").select_option(column)
    page.locator("[name=comparison]").select_option(label=comparison)
    if value is not None:
        page.locator("[name=typed]").fill(value)
    click(page, "Add filter")


def first_column(page, card="Rows"):
    return region(page, card).locator("tbody td:first-child")


def fits(page):
    """At both widths. Axe is slow, and the narrow page has all that the wide one has."""
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 400})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not (results := Axe().run(page)).violations_count, results.generate_report()


def test_the_map_draws_each_edge_and_leads_to_a_table_that_says_it_is_stale(page):
    page.goto("/#/map")
    badges = page.get_by_role("list", name="Made from category_recalls")
    expect(badges).to_contain_text("waits for category_items, progress")
    expect(page.locator(".diagram path")).to_have_count(page.locator(".types li").count() + 4)
    expect(page.locator(".diagram path.lookup")).to_have_count(1)
    fits(page)
    press(page, "ledger: paused")
    expect(page.locator(".node:focus")).to_contain_text("ledger is paused, with 1 event waiting")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("main h1")).to_have_text("balances")
    expect(page.locator("main")).to_contain_text("These rows may be out of date (ledger: paused)")


def test_a_table_is_filtered_sorted_and_paged_in_the_address_and_keeps_its_values(page):
    page.goto("/#/tables/balances")
    click(page, "amount")
    expect(page.locator("[aria-sort=ascending]")).to_have_text("amount")
    click(page, "amount")
    add_filter(page, "note", "is null")
    add_filter(page, "amount", "is at least", "13")
    expect(first_column(page).last).to_have_text("u15")
    click(page, "Next page of rows")
    page.reload()
    expect(first_column(page)).to_have_text(["u14", "u13"])
    click(page, "Remove the filter note is null", "Remove the filter amount is at least 13")
    for note in (f'"{LONG}"', "", MARKUP):
        add_filter(page, "note", "is", note)
    expect(first_column(page).get_by_role("link")).to_have_text(["ann", MARKUP, "bo"])
    expect(page.get_by_role("cell", name=HUGE)).to_be_visible()
    page.locator("td summary").click()
    expect(page.locator("td pre")).to_have_text(LONG)
    fits(page)


def test_the_inbox_says_what_waits_and_what_helps(page):
    page.goto("/#/inbox")
    expect(page.locator("main .warning")).to_contain_text("no worker serves a projector.Resume handles")
    expect(page.get_by_role("row", name="HandleClaimed")).to_contain_text("It waits for handles to be resumed.")
    expect(page.get_by_role("link", name=MARKUP)).to_be_visible()
    fits(page)


def test_an_operator_finds_a_group_and_reads_a_table_as_it_does(page):
    page.goto("/#/groups?search=A/")
    expect(first_column(page, "team")).to_have_text(["a/b"])
    page.get_by_role("link", name="a/b").click()
    expect(first_column(page, "Members")).to_have_text([MARKUP, "ann", "bo may have left"])
    fits(page)
    page.get_by_role("link", name="balances").click()
    expect(first_column(page)).to_have_text([MARKUP, "ann"])
    expect(region(page, "Rows")).to_contain_text("1 member may have left the group")


def test_a_teacher_starts_on_their_group_and_is_refused_nothing(browser, api):
    token = bearing("read", groups=["team:a/b", "rivals:a/b"])["Authorization"].removeprefix("Bearer ")
    with signed_in(browser, api.base_url, token) as page:
        refused = []
        page.on("response", lambda response: response.status >= 400 and refused.append(response.url))
        expect(page.locator("main h1")).to_have_text("rivals:a/b")
        expect(region(page, "Members")).to_contain_text("not who the members are")
        expect(first_column(page, "Tables")).to_have_text(["learning_stats_daily"])
        page.get_by_role("link", name="All groups").click()
        page.get_by_role("link", name="team", exact=True).click()
        expect(first_column(page, "team")).to_have_text(["a/b"])
        page.get_by_role("link", name="a/b").click()
        expect(first_column(page, "Members").get_by_role("link")).to_have_text([MARKUP, "ann"])
        expect(page.get_by_role("row", name="ann")).to_contain_text("100%")
        page.get_by_role("link", name="ann", exact=True).click()
        expect(page.get_by_role("navigation", name="The learner").get_by_role("link")).to_have_text(
            ["Progress", "Rows"]
        )
        expect(page.locator(".figures")).to_contain_text("100%")
        page.go_back()
        page.get_by_role("link", name="richest").click()
        expect(first_column(page)).to_have_count(20)
        expect(first_column(page).get_by_role("link")).to_have_count(0)
        page.goto("/#/groups/team:other")
        expect(page.locator("main")).to_contain_text("Your token is not for this group.")
        assert refused == []
