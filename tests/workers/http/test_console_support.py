"""Support work in the console: no token meets a dead end, and an action acts on what the page shows."""

import re
import time
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.events import amended, recalled
from tests.site import until
from tests.workers.http.browsing import IN_CHROMIUM, click, region, signed_in, told
from tests.workers.http.serving import TOKEN, bearing, serving

pytestmark = IN_CHROMIUM


@pytest.fixture(scope="module")
def api(site, trail):
    """The tests do the workers' work themselves."""
    site.append([recalled("usr_10", event_id="evt-0123456789-abcdef"), recalled("bob")])
    site.project()
    with serving(site) as api:
        yield api


def token(scope, **claims):
    return bearing(scope, **claims)["Authorization"].split()[1]


def find(page, typed):
    page.get_by_label("Find a learner by id").fill(typed)
    page.keyboard.press("Enter")


def actions(page):
    return page.locator(".title .actions button")


def test_void_all_takes_the_form_as_it_is_states_it_and_restore_all_keeps_an_amendment(site, page):
    hours = [recalled("hana", at=f"2024-03-01T{hour:02}:30:00Z") for hour in (8, 9, 9, 10)]
    site.append([*hours, amended(hours[1], recall_quality=0)])
    page.goto("/#/events")
    page.get_by_label("User", exact=True).fill(" user:hana")
    page.get_by_label("Type").fill("ItemRecalled\n")
    click(page, "Search")
    expect(page.locator("#total")).to_have_text("4 events")
    page.get_by_label("Occurred since").fill("2024-03-01 09:00:00Z")
    page.get_by_label("Occurred before").fill("2024-03-01 10:00Z")
    click(page, "Void all that match")
    expect(dialog := page.get_by_role("dialog")).to_contain_text("Void 2 events?")
    stated = ["User: hana", "Type: ItemRecalled", "Occurred since: 2024-03-01 09:00:00Z", re.compile("before.*10:00Z")]
    expect(dialog.get_by_label("The filter").locator("li")).to_have_text(stated)
    page.get_by_label("Reason").fill("a bad release")
    click(page, "Void")
    told(page, "good", "2 events voided")
    expect(page.locator("tbody .pill")).to_have_text(["voided"] * 2)
    click(page, "Restore all that match", "Restore")
    expect(page.locator("tbody .pill")).to_have_text(["amended"])
    page.get_by_role("link", name=hours[1]["event_id"]).click()
    expect(region(page, "New values").locator("tbody td")).to_have_text(["recall_quality", "4", "0"])
    expect(region(page, "Corrections")).to_contain_text(re.compile("voided.*API_TOKEN.*a bad release"))
    page.goto("/#/learners/hana?tab=history")
    expect(page.locator("tbody tr").first).to_contain_text("Restores")


def test_a_field_is_redacted(site, page):
    site.append([recalled("rita", event_id="noted", note="a secret")])
    page.goto("/#/events/noted")
    click(page, "Redact event noted")
    page.get_by_label("The fields").fill("note, ")
    click(page, "Continue")
    page.get_by_label("Type redact to confirm").fill("redact")
    click(page, "Redact")
    expect(page.locator("#outcomes")).to_contain_text("removed 'note' from 1 event")
    expect(region(page, "Content")).not_to_contain_text("a secret")


def test_a_merge_into_an_id_with_a_space_warns_and_is_undone(site, page):
    site.append([recalled("guest")])
    page.goto("/#/learners/guest")
    click(page, "Merge guest")
    page.get_by_label("The user who stays").fill("bob ")
    click(page, "Continue")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("has a space.*no events.*may have meant 'bob'"))
    click(page, "Merge")
    told(page, "warn", "if that was a mistake, unmerge 'guest'")
    expect(page.locator(".warning q")).to_have_text("bob")
    click(page, "Unmerge guest", "Unmerge")
    told(page, "good", "no longer merged")
    expect(actions(page)).to_have_text(["Export", "Replay", "Merge", "Erase"])


def test_an_unknown_or_erased_id_says_so_and_offers_only_what_helps(site, page):
    find(page, "usr_10 ")
    expect(page.locator("main")).to_contain_text("There is no such learner. The id has a space")
    expect(actions(page)).to_have_count(0)
    page.get_by_role("link", name="usr_10", exact=True).click()
    expect(page.locator(".figures")).to_be_visible()
    site.append([recalled("eli")])
    find(page, "user:eli")
    click(page, "Erase eli")
    page.get_by_label("Type erase to confirm").fill("erase")
    click(page, "Erase")
    expect(page.locator("main")).to_contain_text("This learner was erased. Nothing")
    expect(actions(page)).to_have_text(["Readmit"])
    click(page, "Readmit eli", "Readmit")
    expect(page.locator("main")).to_contain_text("on are accepted, and none has come")


@pytest.mark.parametrize(
    ("screen", "button", "slow"),
    [("learners/bob", "Erase bob", "users/-/erasure"), ("events?user_id=bob", "Void all that match", "events/void")],
)
def test_a_question_that_comes_late_is_not_asked_on_another_page(page, screen, button, slow):
    held = []
    page.goto(f"/#/{screen}")
    page.route(f"**/api/{slow}?*", lambda route: held.append((route, route.fetch())))
    click(page, button)
    until(lambda: page.wait_for_timeout(20) or held)
    find(page, "usr_10")
    expect(page.locator("h1")).to_have_text("usr_10")
    held[0][0].fulfill(response=held[0][1])
    expect(page.locator(".figures")).to_be_visible()
    page.wait_for_event("requestfinished")
    assert page.locator("dialog, #outcomes > *").count() == 0


@pytest.mark.parametrize(
    ("scope", "claims", "start", "screens"),
    [
        ("read", {}, "Learners", ["Learners", "Groups", "Events", "Tables"]),
        ("read", {"sub": "bob"}, "bob", ["Learners", "Events", "Tables"]),
        ("erase", {}, "Learners", ["Learners"]),
        ("write", {}, "Overview", []),
    ],
)
def test_each_token_starts_where_it_can_work_and_every_link_that_it_gets_opens(
    browser, api, scope, claims, start, screens
):
    with signed_in(browser, api.base_url, token(scope, **claims)) as page:
        refused = []
        page.on("response", lambda response: response.status == 403 and refused.append(response.url))
        expect(page.locator("h1")).to_have_text(start)
        expect(page.get_by_role("navigation", name="Screens").get_by_role("link")).to_have_text(screens)
        if not screens:
            return expect(page.locator("main")).to_contain_text("needs a token with the scope read, operate or erase")
        links = set()
        for screen in ["learners/bob", *(["events", "learners/bob?tab=history"] if scope == "read" else [])]:
            page.goto(f"/#/{screen}")
            expect(page.locator("main .loaded").first).to_be_attached()
            links |= set(page.locator("a[href^='#']").evaluate_all("all => all.slice(0, 16).map((one) => one.hash)"))
        for link in sorted(links):
            page.goto(f"/{link}")
            expect(page.locator("main h1")).to_be_visible()
            expect(page.get_by_text("Loading…")).to_have_count(0)
            assert "cannot open" not in page.locator("main").inner_text(), link
        assert refused == []


def test_an_operator_who_cannot_read_gets_no_link_to_events_and_learns_that_an_id_is_unknown(browser, api):
    with signed_in(browser, api.base_url, token("operate erase")) as page:
        find(page, "item:nothing")
        expect(page.locator("main")).to_contain_text("There is no such learner.")
        assert page.locator("a[href^='#/events'], .title .actions button").count() == 0


def test_an_expired_token_says_so_and_a_shared_link_keeps_its_place_through_signing_in(browser, api):
    with signed_in(browser, api.base_url, token("read", exp=time.time() - 3600)) as page:
        expect(page.get_by_role("alert")).to_have_text("The token has expired. Give another.")
        page.goto(shared := "/#/events?user_id=bob")
        page.get_by_label("API token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.get_by_label("User", exact=True)).to_have_value("bob")
        click(page, "Sign out")
        # The browser reports the first change of the address only after the second has been made.
        page.evaluate("links => links.forEach((link) => location.assign(link))", [shared, f"/#token={quote(TOKEN)}"])
        expect(page.get_by_label("User", exact=True)).to_have_value("bob")


def test_a_learner_is_listed_while_still_being_retried_and_the_states_are_explained(site, trail, page):
    trail.break_on(broken := recalled("pia"))
    site.append([broken])
    site.project()
    site.sql("UPDATE projection_engine.dead_letters SET state = 'retrying'")
    page.get_by_role("link", name="1 dead letter", exact=True).click()
    page.get_by_label("User", exact=True).fill("user:pia")
    click(page, "Search")
    expect(page.locator("tbody")).to_contain_text(re.compile("pia.*trail.*retrying.*no such luckItemRecalled"))
    expect(page.locator(".explained")).to_contain_text(re.compile("workers try again.*no attempts left"))
    page.get_by_label("State").select_option("discarded")
    click(page, "Discard all events that a projector failed on")
    told(page, "warn", "no open dead letter matches")


def test_an_event_is_opened_by_its_id_and_the_user_in_the_form(site, page):
    site.append([recalled(user, event_id="same") for user in ("one", "two")])
    page.goto("/#/events")
    page.get_by_label("User", exact=True).fill("two")
    page.get_by_label("Event id").fill("same ")
    click(page, "Open")
    expect(region(page, "Event")).to_contain_text("Keytwo")


def test_actions_and_loads_that_hang_leave_the_page_its_connections_for_asking_why(site, page):
    site.append(recalled(f"invalid {number}", quality=9) for number in range(6))
    page.goto("/#/rejected")
    expect(buttons := page.get_by_role("button", name=re.compile("^Retry rejected message"))).to_have_count(6)
    held = []
    page.route("**/api/rejected**", lambda route: held.append(route))
    for button in buttons.all():
        button.click()
    for _ in range(2):
        page.wait_for_event("response", lambda response: "/api/token" in response.url)
    assert len(held) == 4


def test_a_list_that_hangs_gives_up_its_connection_when_its_screen_is_left(page):
    page.evaluate("() => { AbortSignal.timeout = () => new AbortController().signal; }")  # No deadline may end it.
    page.route("**/api/gaps?limit=20&*", lambda route: None)
    with page.expect_request("**/api/gaps?limit=20&*") as sent:
        page.goto("/#/gaps")
    with page.expect_event("requestfailed", lambda request: request == sent.value):
        page.goto("/#/notices")


@pytest.mark.parametrize("width", [360, 800])
def test_no_id_breaks_across_lines(site, page, width):
    site.cli("events", "void", "--user", "usr_10", "--reason", "a long reason " * 9 + "about usr_10", "--yes")
    site.cli("events", "restore", "--user", "usr_10", "--yes")
    page.set_viewport_size({"width": width, "height": 600})
    lines = """() => {
        const found = [], texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
        while (texts.nextNode()) for (const id of texts.currentNode.data.matchAll(/usr_10|evt-0123456789-abcdef/g)) {
            if (texts.currentNode.parentElement.closest("pre")) continue;
            const range = new Range();
            range.setStart(texts.currentNode, id.index);
            range.setEnd(texts.currentNode, id.index + id[0].length);
            found.push(new Set([...range.getClientRects()].map((box) => box.top)).size);
        }
        return found;
    }"""
    for screen in ("events?user_id=usr_10", "events/evt-0123456789-abcdef", "actions", "learners/usr_10?tab=history"):
        page.goto(f"/#/{screen}")
        expect(page.locator("tbody").first).to_be_visible()
        assert max(page.evaluate(lines)) == 1, screen  # One that is folded away has no line.
