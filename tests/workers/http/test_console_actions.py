"""What can be done from the console, and that it says what really happened."""

import json
import re
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from tasks.refold import rebuild_jobs, replay
from tests.doubles.bigquery_fixtures import switch_on
from tests.events import created, merged, recalled
from tests.site import ROOT, until
from tests.workers.http.browsing import IN_CHROMIUM, click, frozen, press, region, told
from tests.workers.http.serving import HOSTILE_IDS, serving

pytestmark = IN_CHROMIUM
MARKUP = HOSTILE_IDS[0]


@pytest.fixture(scope="module")
def api(site, trail, bigquery):
    """No worker serves `sessions` or BigQuery's queues, so their work waits."""
    site.append([created("from before the sync")])
    modules = [
        site.variables["PROJECTOR_MODULES"],
        *(str(ROOT / f"examples/{one}.py") for one in ("reminders", "badges")),
    ]
    switch_on(site, bigquery, PROJECTOR_MODULES=",".join(modules))
    site.worker("progress", "stats", "trail", "reminders", "badges", "maintenance", concurrency=1)
    with serving(site) as api:
        yield api


def answer(page, text):
    """Type into the dialog's field, once that has the focus. A dialog may first ask the server what to say."""
    expect(page.get_by_role("dialog").get_by_role("textbox")).to_be_focused()
    page.keyboard.type(f"{text}\n")


def park(site, trail, users):
    for event in (events := [recalled(user) for user in users]):
        trail.break_on(event)
    site.append(events)
    until(lambda: len([one for one in trail.letters() if one["projector"]]) == len(events))
    return [one for one in trail.letters() if one["projector"]]


def test_dead_letters_are_paged_searched_and_acted_on_with_their_true_outcome(site, trail, page):
    site.append([(first := recalled("twice")), *(first | {"response_time_ms": number} for number in range(21))])
    *_, gone, discarded, failing = park(site, trail, [f"{MARKUP}{number}" for number in range(25)])
    page.goto("/#/dead-letters")
    expect(folds := region(page, "Events that a projector failed on")).to_contain_text("1\N{EN DASH}20 of 25")
    press(page, f"Retry dead letter {failing['id']}")
    told(page, "bad", "1 dead letter failed again: ValueError: no such luck")
    press(page, f"Discard dead letter {discarded['id']}")
    for named in (discarded["event_id"], discarded["ordering_key"], "trail"):
        expect(page.get_by_role("dialog")).to_contain_text(named)
    press(page, "Discard")
    told(page, "good", "1 dead letter discarded")
    with frozen(page, re.compile(r"/api/dead-letters\?")):
        replay.discard(site.service, gone["id"])
        click(page, f"Retry dead letter {gone['id']}")
        told(page, "warn", "1 dead letter had already been discarded")
    trail.fix()
    page.get_by_label("User", exact=True).fill(failing["ordering_key"].removeprefix("user:"))
    click(page, "Retry all events that a projector failed on", "Retry")
    told(page, "good", "1 dead letter resolved")
    page.go_back()
    click(page, "Retry all events that a projector failed on", "Retry")
    told(page, "good", "22 dead letters resolved")
    expect(folds).to_contain_text("None.")
    click(page, "Discard all conflicts on an event_id", "Discard")
    told(page, "good", "21 dead letters discarded")


def test_a_rebuild_asks_before_it_starts_again_and_its_outcome_stays(site, trail, page):
    click(page, "Rebuild sessions", "Rebuild", "Rebuild sessions")
    expect(page.get_by_role("dialog")).to_contain_text("A rebuild of sessions is running. Start again?")
    page.keyboard.press("Escape")
    click(page, "Cancel the rebuild of sessions")
    told(page, "good", "is cancelled")
    assert site.sql("SELECT projector, state FROM projection_engine.rebuilds") == [("sessions", "cancelled")]
    site.append([applied := recalled("refolded")])
    until(lambda: "refolded" in trail.applied())
    trail.break_on(applied)
    click(page, "Rebuild trail", "Rebuild")
    until(trail.parked)
    page.reload()
    expect(page.locator("#reasons")).to_contain_text("The last rebuild of sessions was cancelled before it began")
    expect(region(page, "Projectors").locator("tr", has_text="trail")).to_contain_text("1 failed")
    page.goto("/#/learners/refolded")
    click(page, "Replay refolded")
    told(page, "bad", "trail still fails: ValueError")
    trail.fix()
    click(page, "Replay refolded")
    told(page, "good", "trail has released the key")


def test_a_cancel_that_comes_too_late_says_so(site, page):
    click(page, "Rebuild sessions", "Rebuild", "Cancel the rebuild of sessions")
    told(page, "good", "is cancelled")
    click(page, "Rebuild sessions", "Rebuild")
    told(page, "good", "is requested")
    page.route("**/api/rebuilds/cancel*", lambda route: (site.cli("rebuild", "--cancel"), route.continue_()))
    click(page, "Cancel the rebuild of sessions")
    told(page, "warn", "nothing was cancelled")


def test_verify_lists_differences_says_when_the_list_is_cut_and_repairs(site, page):
    site.append(recalled("damaged", f"item {number}") for number in range(1001))
    until(lambda: len(site.rows("item_progress_view", user_id="damaged")) == 1001)
    site.sql("UPDATE item_progress_view SET total_reviews = 9007199254740993 WHERE user_id = 'damaged'")
    page.goto("/#/verify")
    page.get_by_label("Only this user").fill("damaged")
    click(page, "Verify the tables")
    expect(report := region(page, "Report")).to_contain_text("total_reviews is 9007199254740993, should be 1")
    page.reload()
    expect(report).to_contain_text(re.compile("1,001 differences.*The list is cut"))
    click(page, "Repair the rows that differ", "Repair")
    expect(report).to_contain_text("1,001 repaired")
    site.cli("verify", "--user", "damaged")
    page.goto("/#/verify?run=00000000-0000-4000-8000-000000000000")
    expect(report).to_contain_text("This run is not known")


def test_a_flush_answers_with_its_failure_and_failed_rows_and_a_backfill_are_shown(site, bigquery, page):
    page.goto("/#/bigquery")
    click(page, "Backfill item_mapping", "Backfill")
    told(page, "good", "1 row of item_mapping queued")
    # The first flush gets longer than the console's 4 s, which a slow machine could use up.
    page.route("**/flush?*", lambda route: route.continue_(url=route.request.url.replace("=4", "=40")), times=1)
    for fault, words in (("denied", "is denied"), ("hang", "has not answered within 4 s")):
        bigquery.heal()
        bigquery.fail(fault)
        click(page, "Flush the BigQuery queue")
        told(page, "bad", words)
    next(one for one in bigquery.tables["item_mapping"]["schema"]["fields"] if one["name"] == "title")["type"] = "INT64"
    bigquery.heal()
    site.append([created("word", "two")])
    click(page, "Flush the BigQuery queue")
    expect(region(page, "Failed rows")).to_contain_text("Cannot convert")
    click(page, "Clear invalid rows", "Clear")
    told(page, "good", "cleared")


def test_an_event_is_found_voided_and_restored(site, page):
    site.append([{"data": recalled("val", event_id=MARKUP), "attributes": {"origin": "app"}}])
    site.append([recalled("namesake", event_id=MARKUP)])
    page.goto("/#/events?user_id=val")
    page.get_by_role("link", name=MARKUP).click()
    expect(region(page, "What it changed")).to_contain_text("total_reviews 1")
    click(page, f"Void event {MARKUP}")
    page.get_by_label("Reason").fill("a test\N{HORIZONTAL ELLIPSIS}")
    click(page, "Void")
    told(page, "good", "1 event voided")
    until(lambda: not site.rows("user_item_totals", user_id="val"))
    click(page, f"Restore event {MARKUP}", "Restore")
    told(page, "good", "1 event restored")
    page.goto("/#/actions")
    expect(page.locator("tbody")).to_contain_text("reason: a test\N{HORIZONTAL ELLIPSIS}")


def test_a_learner_is_looked_into_exported_merged_and_erased(site, page):
    site.append([recalled("guest", at=datetime.now(UTC).isoformat()), recalled("guest"), recalled("host")])
    for tab, words in (
        ("history", "total_reviews 1 → 2"),
        ("past&at=2024-03-02", "of 1"),
        ("rows&table=trail", "event_ids"),
        ("messages", "Its time has not come"),
    ):
        page.goto(f"/#/learners/guest?tab={tab}")
        expect(page.locator("main")).to_contain_text(words)
    with page.expect_download() as download:
        click(page, "Export guest")
    assert len(json.loads(download.value.path().read_text())["events"]) == 2
    click(page, "Merge guest")
    answer(page, "host")
    expect(page.get_by_role("dialog")).to_contain_text("2 events and all later ones move to host, who has 1")
    click(page, "Merge")
    page.locator(".warning").get_by_role("link", name="host").click()
    click(page, "Erase host")
    answer(page, "erase")
    told(page, "warn", "pending: BigQuery still has the rows")
    expect(page.locator("main")).to_contain_text("This learner is being erased")


def test_a_reaction_and_a_projector_are_paused_and_lanes_are_changed(site, page):
    click(page, "Pause trail", "Resume trail", "Lanes of trail")
    page.get_by_role("spinbutton").fill("3")
    click(page, "Change")
    expect(region(page, "Projectors").locator("tr", has_text="trail")).to_contain_text("3 lanes")
    page.goto("/#/reactions")
    click(page, "Pause reminders")
    expect(page.locator("tbody")).to_contain_text("paused")


def test_a_derived_table_is_listed_paused_and_rebuilt(page):
    row = region(page, "Derived tables").locator("tr", has_text="badges")
    click(page, "Pause badges")
    expect(row).to_contain_text("paused")
    click(page, "Resume badges", "Rebuild badges", "Rebuild")
    expect(row).to_contain_text("finished")


def test_an_erasure_names_everyone_it_removes_and_its_question_does_not_outlive_the_screen(site, page):
    site.append([recalled("one"), recalled("other"), merged("one", "other")])
    page.goto("/#/learners/other")
    click(page, "Erase other")
    expect(dialog := page.get_by_role("dialog")).to_be_visible()
    page.goto("/#/learners/one")
    expect(dialog).to_have_count(0)
    click(page, "Erase one")
    expect(dialog).to_contain_text(re.compile("all are erased: other, one.*3 events"))


def test_every_failure_stays_until_it_is_dismissed(site, page):
    site.append(recalled(f"absent{number}") for number in range(4))
    page.route("**/api/replay?*", lambda route: route.abort())
    for number in range(4):
        page.goto(f"/#/learners/absent{number}")
        click(page, f"Replay absent{number}")
        expect(page.locator("#outcomes > .bad")).to_have_count(number + 1)
    page.reload()
    expect(page.locator("#outcomes > .bad")).to_have_count(4)


def test_a_history_says_when_it_was_loaded_and_a_page_turn_keeps_the_focus(site, page):
    site.append(recalled("pat") for _ in range(20))
    page.goto("/#/learners/pat?tab=history")
    expect(region(page, "History")).to_contain_text("Loaded at")
    site.append([recalled("pat")])
    click(page, "Refresh")
    press(page, "Next page of history")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_role("button", name="Next page of history")).to_be_focused()


def test_a_report_claims_no_scope_that_it_does_not_know(site, page):
    site.append([recalled("vera")])
    page.goto("/#/verify")
    page.get_by_label("Only this user").fill("vera")
    page.keyboard.press("Enter")
    expect(report := region(page, "Report")).to_contain_text(re.compile("vera.*0 differences"))
    page.goto("/#/verify?" + re.search(r"run=[\w-]+", page.url)[0])
    expect(report).to_contain_text("whose scope this address does not give")


def test_a_rebuild_that_started_while_the_question_was_open_is_asked_about(site, page):
    click(page, "Rebuild sessions")
    expect(page.get_by_role("dialog")).to_contain_text("Rebuild sessions?")
    (other,) = rebuild_jobs.request(site.service, ["sessions"])

    page.get_by_role("dialog").get_by_role("button", name="Rebuild").click()

    expect(page.get_by_role("dialog")).to_contain_text("A rebuild of sessions is running. Start again?")
    assert site.sql("SELECT id FROM projection_engine.rebuilds WHERE state = 'running'") == [(other,)]
