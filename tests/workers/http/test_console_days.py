"""A learner's days in the console, and paging both ways."""

import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.events import amended, recalled, voided
from tests.workers.http.browsing import IN_CHROMIUM, click, region
from tests.workers.http.studying import arrive, review, study

pytestmark = IN_CHROMIUM


def test_a_day_of_the_heat_map_leads_to_one_screen_that_explains_its_streak(site, page):
    sent = study(site, "ann", [*range(1, 18), 19, 20])
    arrive(site, 22, review("ann", 18), voided(sent[17]))
    site.project()
    page.set_viewport_size({"width": 1280, "height": 900})
    page.goto("/#/learners/ann")
    expect(page.locator(".as-of")).to_contain_text("in Europe/Berlin")
    page.locator(".heat rect").last.click()

    expect(page.locator(".as-of")).to_contain_text("20 Mar 2024 in Europe/Berlin")
    expect(streak := region(page, "Streak")).to_contain_text(
        "3 days, from 18 Mar 2024 to 20 Mar 2024. 17 Mar 2024 counts as"
    )
    expect(streak).to_contain_text("streak 2 (now 3)")
    expect(streak.locator(".run b")).to_have_text(["18 Mar", "19 Mar", "20 Mar"])
    expect(streak.locator(".missed b")).to_have_text("17 Mar")
    rows = region(page, "Late and corrected events").locator("tbody tr")
    expect(rows).to_contain_text([re.compile("18 Mar.*late", re.DOTALL), re.compile("17 Mar.*voided", re.DOTALL)])
    expect(rows.last).to_be_in_viewport()
    assert Axe().run(page).response["violations"] == []

    page.get_by_label("A study day").fill("16 Mar 2024")
    page.keyboard.press("Enter")
    expect(streak).to_contain_text("16 days")
    expect(streak).not_to_contain_text("other figures")
    rows.last.get_by_role("link", name="17 Mar 2024").click()
    expect(region(page, "History").locator("tbody tr")).to_have_text([re.compile(sent[17]["event_id"])])


@pytest.mark.parametrize(("tab", "noun"), [("history", "history"), ("rows&table=item_progress_view", "rows")])
def test_a_list_with_a_start_pages_both_ways_and_keeps_its_place_through_a_reload(site, page, tab, noun):
    site.append(recalled(noun, f"item{number:02}") for number in range(45))
    site.project()
    firsts = ["item44", "item24", "item04"] if tab == "history" else ["item00", "item20", "item40"]
    page.goto(f"/#/learners/{noun}?tab={tab}")

    for button, number in (("Next", 1), ("Next", 2), (None, 2), ("Previous", 1), ("Previous", 0)):
        click(page, f"{button} page of {noun}") if button else page.reload()
        expect(page.locator("tbody tr").first).to_contain_text(firsts[number])
    expect(page.get_by_role("button", name=f"Previous page of {noun}")).to_be_disabled()


def test_history_shows_the_item_the_grade_as_amended_and_the_arrival(site, page):
    arrive(site, 9, sent := review("cy", 2), amended(sent, recall_quality=1) | {"reason": "a typo"})
    site.project()
    page.goto("/#/learners/cy?tab=history")

    expect(page.locator("tbody tr").first).to_contain_text(re.compile(f"Amends {sent['event_id']}.*a typo"))
    cells = page.locator("tbody tr").last.locator("td")
    expect(cells).to_contain_text(
        ["recall_quality 4 → 1", "cat", "1", "2 Mar 2024 in Europe/Berlin", "03-09 12:00:00Z"]
    )
