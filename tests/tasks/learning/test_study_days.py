"""A date means the learner's own study day."""

import json
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest

from tasks.db.arguments import checked_time_or_day
from tasks.db.errors import BadRequest
from tasks.learning import learners, streaks
from tests.events import amended, created, event, merged, recalled, scheduled, voided
from workers.local.simulation import simulate

BERLIN, NEW_YORK, TOKYO, HONOLULU = "Europe/Berlin", "America/New_York", "Asia/Tokyo", "Pacific/Honolulu"
DAY = timedelta(days=1)


def by_the_contract(events, today, starts_at):
    """For a learner who stays in one zone. It compares wall-clock dates, and never works out when a day ends."""

    def day_of(one, field="occurred_at"):
        return (
            one[field].astimezone(ZoneInfo(one["timezone"])).replace(tzinfo=None) - timedelta(hours=starts_at)
        ).date()

    own = {one["event_id"]: one for one in events if day_of(one) <= today}.values()
    studied = {day_of(one) for one in own if one["event_type"].startswith(("Item", "LearningSessionCompleted"))}
    streak, last = 0, today if today in studied else today - DAY
    while last - streak * DAY in studied:
        streak += 1
    schedules = sorted((one for one in own if "scheduled_for" in one), key=lambda one: one["aggregate_version"])
    due = list({one["item_id"]: day_of(one, "scheduled_for") for one in schedules}.values())
    return {
        "today": today,
        "timezone": events[0]["timezone"],
        "current_streak": streak,
        "last_study_date": max(studied),
        "total_reviews": sum("recall_quality" in one for one in own),
        "items_due_today": due.count(today),
        "items_overdue": sum(day < today for day in due),
    }


@pytest.mark.parametrize(
    ("starts_at", "days", "last_day"),
    [(0, 11, date(2025, 11, 3)), pytest.param(9, 24, date(2025, 3, 31), marks=pytest.mark.slow)],
)
def test_each_day_of_learners_in_tokyo_berlin_and_new_york_agrees_with_the_contract(
    new_site, starts_at, days, last_day
):
    site = new_site(migrated=False, DAY_STARTS_AT=starts_at)
    site.cli("migrate")
    events = list(simulate(3, days, 1, last_day))  # The clocks change in Berlin and in New York.
    site.append(events)
    site.project()

    for user in ("usr_1", "usr_2", "usr_3"):
        own = [one for one in events if one.get("user_id") == user]
        for day in (last_day - ago * DAY for ago in range(-2, days)):
            expected = by_the_contract(own, day, starts_at)
            row = learners.past_progress(site.service, user, learners.past(site.service, f"user:{user}", day))
            assert {name: row[name] for name in expected} == expected


def end_of(site, day, key="user:ann"):
    then = learners.past(site.service, key, date.fromisoformat(day))
    assert str(then.day) == day
    return f"{(then.instant + timedelta.resolution).astimezone(UTC):%d %H:%M}", then.timezone


@pytest.mark.parametrize(
    ("starts_at", "ends"),
    [
        (0, ["29 23:00", "30 22:00", "25 22:00", "26 23:00"]),
        (2, ["30 01:00", "31 00:00", "26 00:00", "27 01:00"]),  # In March 02:00 is skipped, and in October repeated.
        (4, ["30 02:00", "31 02:00", "26 03:00", "27 03:00"]),
    ],
)
def test_a_day_on_which_the_clocks_change_has_23_or_25_hours(new_site, starts_at, ends):
    site = new_site(migrated=False, DAY_STARTS_AT=starts_at)
    site.cli("migrate")
    site.append([recalled(timezone=BERLIN)])

    assert [end_of(site, f"2025-{day}")[0] for day in ("03-29", "03-30", "10-25", "10-26")] == ends


def test_a_flight_west_lengthens_a_day_and_one_east_cuts_it_short(site):
    stops = [("01T03", TOKYO), ("02T05", HONOLULU), ("05T02", TOKYO)]
    site.append(recalled(at=f"2024-03-{at}:00:00Z", timezone=zone) for at, zone in stops)

    assert end_of(site, "2024-02-29") == ("29 15:00", TOKYO), "before any study, it is the first zone"
    assert end_of(site, "2024-03-01") == ("02 10:00", HONOLULU)
    assert end_of(site, "2024-03-04") == ("05 02:00", HONOLULU)
    assert end_of(site, "2024-03-05") == ("05 15:00", TOKYO)


def test_the_zone_is_that_of_the_last_study_event_as_corrected_and_merged(site):
    site.append([first := recalled(timezone=TOKYO), scheduled(at="2024-03-02T00:00:00Z", timezone=HONOLULU)])
    zones = [end_of(site, "2024-03-05")[1]]
    later = recalled("guest", at="2024-03-03T09:00:00Z", timezone=NEW_YORK)
    for more in (
        [amended(first, timezone=BERLIN)],
        [later, merged("guest", "ann")],
        [voided(later)],
        [recalled(at="2024-03-04T09:00:00Z")],
    ):
        site.append(more)
        zones.append(end_of(site, "2024-03-05")[1])

    assert zones == [TOKYO, BERLIN, NEW_YORK, BERLIN, "UTC"]


def test_without_study_events_any_event_that_names_a_zone_sets_it(new_site):
    site = new_site(migrated=False, LEARNING_MODELS="false", STUDY_TIMEZONE=NEW_YORK)
    site.cli("migrate")
    site.append([event("Paid", user_id="ann", timezone=TOKYO), event("Paid", "2024-03-02T00:00:00Z", user_id="ann")])
    site.append([created()])

    assert end_of(site, "2024-03-05") == ("05 15:00", TOKYO)
    assert end_of(site, "2024-03-05", "item:cat") == end_of(site, "2024-03-05", "user:nobody") == ("06 05:00", NEW_YORK)
    assert streaks.explained(site.service, "user:ann", learners.past(site.service, "user:ann", 1)) is None


def test_show_names_the_day_and_the_zone(site):
    site.append([recalled(timezone=BERLIN), created(timezone=TOKYO)])
    site.project()

    shown = site.cli("show", "ann", "--at", "2 Mar 2024")
    assert "day       2024-03-02 in Europe/Berlin\n" in shown.stdout and "current 1," in shown.stdout
    assert shown.stderr == "as of 2024-03-02 22:59:59Z, the end of 2024-03-02 in Europe/Berlin\n"
    assert (
        "during 2024-03-03 in Asia/Tokyo" in site.cli("show", "--key", "item:cat", "--at", "2024-03-02 16:00Z").stderr
    )


def test_a_date_in_a_filter_is_each_events_own_study_day(site):
    times = {
        "tokyo": ("01T15:00", TOKYO),
        "tokyo before": ("01T14:59", TOKYO),
        "new york": ("03T04:59", NEW_YORK),
        "new york before": ("02T04:59", NEW_YORK),
        "new york after": ("03T05:00", NEW_YORK),
        "no zone": ("02T00:00", None),
    }
    sent = {name: recalled(event_id=name, at=f"2024-03-{at}:00Z", timezone=zone) for name, (at, zone) in times.items()}
    site.append([*sent.values(), amended(sent["tokyo before"], timezone="Australia/Sydney")])
    site.project()
    day, own = ("--since", "2 Mar 2024", "--until", "2024-03-03"), ["tokyo", "new york", "no zone"]

    assert [one["event_id"] for one in site.json("events", "list", *day)] == own
    assert [json.loads(line)["event_id"] for line in site.cli("events", "export", *day).stdout.splitlines()] == own
    steps = map(json.loads, site.cli("history", "ann", "--json", *day).stdout.splitlines())
    assert {step["event"]["event_id"]: step["study_day"] for step in steps} == dict.fromkeys(
        [*own, "tokyo before"], "2024-03-02"
    )
    site.cli("events", "void", *day, "--yes")
    assert [one["event_id"] for one in site.json("events", "list") if one["corrected"] == "voided"] == own
    assert site.value("SELECT details ->> 'since' FROM projection_engine.actions WHERE action = 'void'") == "2024-03-02"


def test_a_date_of_arrival_is_a_day_in_study_timezone(site):
    site.append([recalled(timezone=TOKYO)])
    site.sql("UPDATE projection_engine.journal SET received_at = '2024-03-01T23:00Z'")

    assert len(site.json("events", "list", "--received-since", "1 Mar 2024", "--received-until", "2 Mar 2024")) == 1


@pytest.mark.parametrize("text", ["3 Sept 2026", "03 sep 2026", "Thu, 3 September 2026", " 2026-09-03 "])
def test_a_date_can_be_written_as_the_console_writes_it(text):
    assert checked_time_or_day("since", text) == date(2026, 9, 3)
    assert checked_time_or_day("since", "2026-09-03 12:00:00Z") == datetime.combine(date(2026, 9, 3), time(12), UTC)


@pytest.mark.parametrize("text", ["31 Sept 2026", "3 Septic 2026", "3 Sept", "3/9/2026", "2026-09-03 12:00", True])
def test_what_is_no_date_or_is_ambiguous_is_refused(text):
    with pytest.raises(BadRequest, match=r"^since "):
        checked_time_or_day("since", text)
