"""The read models on real PostgreSQL: each column's value, and the same rows however the events arrive."""

import re
from datetime import UTC, date, datetime, timedelta
from random import Random

import psycopg2
import pytest

from models import Calendar
from models.events.calendar import ZONE_NAMES, offset_periods
from tasks.deploy.migrate import migrate
from tests.events import completed, created, event, recalled, scheduled, started, studied
from tests.site import ROOT

PAGE = (ROOT / "docs/reference/read-models.md").read_text()
READ_MODELS = re.findall(r"^## `(\w+)`", PAGE, re.MULTILINE)
LARGEST = 2_147_483_647


def at(text):
    return datetime.fromisoformat(f"2024-{text}Z")


def iso(text):
    return at(text).isoformat()


def feed(site, *events):
    assert site.append(events).rejections == []
    site.project()


def documented(read_model):
    section = PAGE.partition(f"## `{read_model}`")[2].partition("\n## ")[0]
    return [
        name for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE) for name in re.findall(r"`(\w+)`", cell)
    ]


def public(site, read_model):
    """Every column that the page promises, and no other."""
    return [{name: row[name] for name in documented(read_model)} for row in site.rows(read_model)]


def values(site, read_model, *columns):
    return [tuple(row[name] for name in columns) for row in site.rows(read_model)]


def set_clock(site, instant):
    """One view reads the clock for all the others. Give it a stopped one."""
    site.sql(f"CREATE OR REPLACE FUNCTION stopped() RETURNS timestamptz RETURN '{instant}'::timestamptz")
    query = site.value("SELECT pg_get_viewdef('study_today_view')").replace("now()", "stopped()")
    site.sql(f"CREATE OR REPLACE VIEW study_today_view AS {query}")


def use_calendar(site, zone, day_starts_at):
    site.configure(STUDY_TIMEZONE=zone, DAY_STARTS_AT=day_starts_at)
    migrate(site.service, adopt_calendar=True)


def test_item_progress(site):
    feed(
        site,
        recalled(at=iso("03-02T09:00"), quality=5, response_time_ms=1000, progress_id="p-b"),
        recalled(at=iso("03-04T09:00"), quality=3, response_time_ms=2001, progress_id="p-Z"),
        recalled(at=iso("03-03T09:00"), quality=2),
        recalled(at=iso("03-03T10:00"), quality=4),
        scheduled(at=iso("03-05T09:00"), due=iso("03-20T09:00"), interval_days=15, easiness_factor=2.65),
        studied(at=iso("03-01T09:00")),
        studied(item="dog", at=iso("03-01T10:00")),
    )
    assert public(site, "item_progress_view") == [
        {
            "user_id": "ann",
            "item_id": "cat",
            "progress_id": "p-Z",
            "total_reviews": 4,
            "successful_reviews": 3,
            "average_response_time_ms": 1500,
            "last_reviewed": at("03-04T09:00"),
            "repetition_number": 2,
            "easiness_factor": 2.65,
            "interval_days": 15,
            "next_review_date": at("03-20T09:00"),
            "stability": pytest.approx(0.675),
            "difficulty": pytest.approx(0.5),
            "created_at": at("03-01T09:00"),
            "updated_at": at("03-05T09:00"),
        },
        {
            "user_id": "ann",
            "item_id": "dog",
            "progress_id": "p-dog",
            "total_reviews": 0,
            "successful_reviews": 0,
            "average_response_time_ms": 0,
            "last_reviewed": None,
            "repetition_number": 0,
            "easiness_factor": 2.5,
            "interval_days": 0,
            "next_review_date": None,
            "stability": 0.5,
            "difficulty": pytest.approx(5 / 9),
            "created_at": at("03-01T10:00"),
            "updated_at": at("03-01T10:00"),
        },
    ]


def test_the_calendar_has_each_items_latest_schedule_by_version_then_time_then_id(site):
    feed(
        site,
        scheduled(item="a", at=iso("03-01T08:00"), due=iso("03-10T16:00"), aggregate_version=10, timezone="Asia/Tokyo"),
        scheduled(item="a", at=iso("03-01T09:00"), aggregate_version=9),
        scheduled(item="b", at=iso("03-01T09:00"), due=iso("03-12T16:00"), event_id="1"),
        scheduled(item="b", at="2024-03-01T17:00:00+09:00", event_id="2"),
        scheduled(item="c", due=iso("03-13T16:00"), event_id="a"),
        scheduled(item="c", event_id="Z"),
        studied(item="unscheduled"),
    )
    assert public(site, "review_calendar_view") == [
        {"user_id": "ann", "item_id": "a", "scheduled_for": at("03-10T16:00"), "date": date(2024, 3, 11)},
        {"user_id": "ann", "item_id": "b", "scheduled_for": at("03-12T16:00"), "date": date(2024, 3, 12)},
        {"user_id": "ann", "item_id": "c", "scheduled_for": at("03-13T16:00"), "date": date(2024, 3, 13)},
    ]


def test_sessions(site):
    feed(
        site,
        completed(at=iso("03-01T09:31"), ended_at=iso("03-01T09:30"), duration_seconds=1799, completion_reason="Done"),
        completed(at=iso("03-01T09:20"), completion_reason="superseded"),
        started(at=iso("03-01T09:00"), session_type="Review", planned_items=20),
        started(at=iso("03-01T08:00"), session_type="superseded"),
        *(recalled(session_id=session) for session in ("s1", "s1", "s2", None)),
        studied(session_id="s3"),
    )
    assert public(site, "learning_session_view") == [
        {
            "user_id": "ann",
            "session_id": "s1",
            "started_at": at("03-01T09:00"),
            "session_type": "Review",
            "planned_items": 20,
            "actual_items": 2,
            "ended_at": at("03-01T09:30"),
            "duration_minutes": 29,
            "completion_reason": "Done",
            "status": "completed",
        },
        {"user_id": "ann", "session_id": "s2", "actual_items": 1, "status": "active"}
        | dict.fromkeys(("started_at", "session_type", "planned_items"))
        | dict.fromkeys(("ended_at", "duration_minutes", "completion_reason")),
    ]


def test_daily_stats(site):
    tokyo = {"timezone": "Asia/Tokyo"}
    feed(
        site,
        *(recalled(at=iso("03-01T00:30"), quality=quality, **tokyo) for quality in range(6) for _ in range(quality)),
        recalled(at=iso("02-29T15:00"), quality=5, **tokyo),
        *(studied(study_type=kind) for kind in ("FirstTime", "Review", None)),
        completed(duration_seconds=90, items_studied=4),
        completed(at=iso("03-02T00:05"), ended_at=iso("03-01T23:55"), duration_seconds=100, items_studied=3),
        started(at=iso("03-03T09:00")),
        scheduled(at=iso("03-04T09:00")),
    )
    assert public(site, "learning_stats_daily") == [
        {
            "user_id": "ann",
            "date": date(2024, 3, 1),
            **{f"recall_quality_{quality}": count for quality, count in enumerate((0, 1, 2, 3, 4, 6))},
            "hour_distribution": {"0": 1, "9": 15},
            "new_items": 1,
            "review_items": 2,
            "study_sessions": 2,
            "items_studied": 7,
            "total_study_time_minutes": 3,
        }
    ]


def test_days_and_hours_follow_the_wall_clock_through_its_changes(site):
    use_calendar(site, "Europe/Berlin", 4)
    instants = ("03-31T00:59", "03-31T01:00", "03-31T02:00", "10-27T00:30", "10-27T01:30", "10-27T02:59", "10-27T03:00")
    feed(site, *(recalled(at=iso(instant)) for instant in instants))
    assert values(site, "learning_stats_daily", "date", "hour_distribution") == [
        (date(2024, 3, 30), {"1": 1, "3": 1}),
        (date(2024, 3, 31), {"4": 1}),
        (date(2024, 10, 26), {"2": 2, "3": 1}),
        (date(2024, 10, 27), {"4": 1}),
    ]


def test_a_late_event_joins_two_streaks_and_a_streak_lapses_after_a_day_off(site):
    set_clock(site, at("03-04T23:59:59"))
    feed(site, *(studied(at=iso(f"{day}T09:00")) for day in ("02-26", "02-27", "02-28", "03-01", "03-02", "03-03")))
    feed(site, studied(at=iso("02-25T09:00")))
    row = {"user_id": "ann", "last_study_date": date(2024, 3, 3), "today": date(2024, 3, 4)}
    assert public(site, "user_streak_view") == [row | {"longest_streak": 4, "latest_streak": 3, "current_streak": 3}]
    feed(site, completed(at=iso("02-29T09:00")))
    assert public(site, "user_streak_view") == [row | {"longest_streak": 8, "latest_streak": 8, "current_streak": 8}]
    set_clock(site, at("03-05T00:00"))
    assert values(site, "user_streak_view", "latest_streak", "current_streak") == [(8, 0)]
    assert values(site, "user_progress_view", "longest_streak", "current_streak") == [(8, 0)]


def test_a_review_from_a_clock_that_is_ahead_hides_no_streak(site):
    set_clock(site, at("03-06T12:00"))
    feed(site, *(recalled(at=iso(f"03-0{day}T09:00")) for day in (1, 2, 3, 4, 5, 8)))
    assert values(site, "user_streak_view", "latest_streak", "current_streak") == [(1, 5)]
    assert values(site, "user_progress_view", "current_streak") == [(5,)]


def test_show_gives_that_streak_now_and_at_a_position(site):
    now = datetime.now(UTC)
    zone = f"Etc/GMT{now.hour - 12:+}"  # It is noon there, so the day does not change during the test.
    feed(site, *(recalled(at=(now + timedelta(days)).isoformat(), timezone=zone) for days in (-5, -4, -3, -2, -1, 2)))
    for point in ([], ["--at", 6]):
        shown = site.json("show", "ann", *point)["progress"]
        assert (shown["current_streak"], shown["timezone"]) == (5, zone)


def test_the_current_streak_is_the_longest_run_that_ends_yesterday_or_later(site):
    calendars = [f"{number:07b}" for number in range(1, 2**7)]  # Every way to study in a week. Each is a user's id.
    studied_on = [(user, day) for user in calendars for day, mark in enumerate(user, 1) if mark == "1"]
    feed(site, *(studied(user, at=iso(f"03-0{day}T09:00")) for user, day in studied_on))
    for today in range(1, 10):
        set_clock(site, at(f"03-0{today}T12:00"))
        expected = [
            (user, max((len(run[0]) for run in re.finditer("1+", user) if run.end() >= today - 1), default=0))
            for user in calendars
        ]
        assert values(site, "user_streak_view", "user_id", "current_streak") == expected
        assert values(site, "user_progress_view", "user_id", "current_streak") == expected


def test_a_flight_across_the_date_line_can_skip_a_study_day(site):
    before = recalled(at="2024-03-01T22:00:00-08:00", timezone="America/Los_Angeles")
    feed(site, before, recalled(at="2024-03-03T09:00:00+11:00", timezone="Australia/Sydney"))
    assert values(site, "learning_stats_daily", "date") == [(date(2024, 3, 1),), (date(2024, 3, 3),)]
    assert values(site, "user_progress_view", "longest_streak", "timezone") == [(1, "Australia/Sydney")]


def test_user_progress(site):
    set_clock(site, at("03-03T12:00"))
    feed(
        site,
        *(recalled(at=iso(f"03-0{day}T09:00"), quality=quality) for day, quality in ((1, 5), (1, 2), (2, 3), (2, 4))),
        scheduled(item="cat", due=iso("04-01T09:00"), repetition_number=3, interval_days=30),
        scheduled(item="dog", due=iso("03-03T23:00"), repetition_number=3, interval_days=29.9),
        scheduled(item="eel", due=iso("03-02T23:59"), repetition_number=2, interval_days=30),
        scheduled(item="fox", repetition_number=5, interval_days=90),
        scheduled(item="fox", due=iso("02-01T09:00"), at=iso("03-02T09:00"), repetition_number=0),
        *(completed(session=session, duration_seconds=100) for session in ("s1", "s2")),
        started(session="s3", at=iso("03-03T08:00")),
        completed("bo", at=iso("02-01T09:00")),
        started("cy", at=iso("03-01T09:00")),
        event("BadgeEarned", user_id="di"),
    )
    ann, bo, cy = public(site, "user_progress_view")
    assert ann == {
        "user_id": "ann",
        "total_items_learned": 4,
        "items_mastered": 1,
        "items_in_review": 3,
        "mastery_percentage": 25,
        "total_reviews": 4,
        "average_recall_rate": 0.75,
        "active_sessions": 1,
        "total_study_time_minutes": 3,
        "last_activity": at("03-03T08:00"),
        "updated_at": at("03-03T08:00"),
        "next_review_date": at("02-01T09:00"),
        "last_study_date": date(2024, 3, 2),
        "longest_streak": 2,
        "current_streak": 2,
        "items_due_today": 1,
        "items_overdue": 2,
        "today": date(2024, 3, 3),
        "timezone": "UTC",
    }
    assert (bo["active_sessions"], bo["total_study_time_minutes"], bo["current_streak"]) == (0, 10, 0)
    assert cy == dict.fromkeys(ann, 0) | {
        "user_id": "cy",
        "active_sessions": 1,
        "last_activity": at("03-01T09:00"),
        "updated_at": at("03-01T09:00"),
        "next_review_date": None,
        "last_study_date": None,
        "today": date(2024, 3, 3),
        "timezone": "UTC",
    }


def test_today_is_in_the_zone_of_the_users_last_study_event(site):
    use_calendar(site, "Asia/Kolkata", 4)
    for user, zone in (("east", "Pacific/Kiritimati"), ("home", None), ("west", "Pacific/Pago_Pago")):
        feed(
            site,
            studied(user, at=iso("03-01T20:00"), timezone=zone),
            studied(user, at=iso("02-01T09:00"), timezone="Europe/Paris", aggregate_version=5),
            scheduled(user, at=iso("03-02T09:00"), due=iso("03-03T12:00"), timezone="Asia/Tokyo"),
        )
    feed(site, scheduled("idle", due=iso("03-03T12:00"), timezone="Asia/Tokyo"))
    # For east, home, idle and west: the day of March that it is, the current streak, items due, items overdue.
    for now, *expected in [
        ("03-02T13:59:59", (2, 1, 0, 0), (2, 1, 0, 0), (2, 0, 0, 0), (1, 1, 0, 0)),
        ("03-02T14:00:00", (3, 1, 1, 0), (2, 1, 0, 0), (2, 0, 0, 0), (1, 1, 0, 0)),
        ("03-02T22:30:00", (3, 1, 1, 0), (3, 0, 1, 0), (3, 0, 1, 0), (2, 1, 0, 0)),
        ("03-03T14:59:59", (4, 0, 0, 1), (3, 0, 1, 0), (3, 0, 1, 0), (2, 1, 0, 0)),
        ("03-03T15:00:00", (4, 0, 0, 1), (3, 0, 1, 0), (3, 0, 1, 0), (3, 0, 1, 0)),
    ]:
        set_clock(site, at(now))
        found = values(site, "user_progress_view", "today", "current_streak", "items_due_today", "items_overdue")
        assert [(today.day, *rest) for today, *rest in found] == expected, now


@pytest.mark.parametrize("day_starts_at", [0, 23])
def test_what_is_due_is_counted_in_the_farthest_zones_whatever_the_readers_zone(site, day_starts_at):
    use_calendar(site, "UTC", day_starts_at)
    set_clock(site, at("03-10T23:30"))
    hours = [at("03-07T00:00") + timedelta(hours=hour) for hour in range(7 * 24)]
    due = [(instant, zone) for instant in hours for zone in ("Pacific/Kiritimati", "Etc/GMT+12")]
    feed(site, *(scheduled(item=item, due=when.isoformat(), timezone=zone) for item, (when, zone) in enumerate(due)))
    overdue = sum(Calendar("UTC", day_starts_at).study_day(*one) < date(2024, 3, 10) for one in due)
    for zone in ("Pacific/Kiritimati", "Etc/GMT+12"):
        counts = f"SET LOCAL timezone = '{zone}'; SELECT items_due_today, items_overdue FROM user_progress_view"
        assert site.sql(counts) == [(48, overdue)]


def test_today_follows_the_real_clock_in_every_zone(site):
    rows = site.sql("SELECT timezone, today, now() FROM study_today_view")
    assert {zone for zone, _, _ in rows} == ZONE_NAMES
    assert [zone for zone, today, now in rows if today != Calendar().study_day(now, zone)] == []


def test_today_follows_the_changes_of_the_clocks_to_come(site):
    use_calendar(site, "UTC", 3)
    now = datetime.now(UTC)
    changes = [since for since, _ in offset_periods("Europe/Berlin", now, now + timedelta(days=400)) if since]
    assert len(changes) >= 2
    for instant in (change + timedelta(seconds=seconds) for change in changes for seconds in (-1, 0, 3599, 3600)):
        set_clock(site, instant)
        today = site.value("SELECT today FROM study_today_view WHERE timezone = 'Europe/Berlin'")
        assert today == Calendar("Europe/Berlin", 3).study_day(instant, None)


def test_item_mapping_has_the_latest_of_each_item_as_soon_as_the_append_returns(site):
    tags = ["N5", 'a "b", {c}\\', "NULL", ""]
    site.append([created(at=iso("03-02T09:00"), entry_id=7, category="noun", tags=tags), created(title="older")])
    site.append([created("dog", "old", category="noun", tags=["x"]), created("dog", "犬")])
    assert public(site, "item_mapping") == [
        {"item_id": "cat", "entry_id": "7", "title": "猫", "category": "noun", "tags": tags},
        {"item_id": "dog", "entry_id": None, "title": "犬", "category": None, "tags": []},
    ]


def test_gaps_open_split_and_close_over_events_of_every_type(site):
    def arrive(*versions):
        feed(site, *(event("BadgeEarned", aggregate_id="a", aggregate_version=version) for version in versions))
        return values(site, "event_gaps_view", "missing_from", "missing_to")

    before = site.value("SELECT now()")
    feed(site, recalled(aggregate_id="a", aggregate_version=3), recalled(aggregate_version=9))
    [gap] = public(site, "event_gaps_view")
    assert before <= gap.pop("noticed_at") <= site.value("SELECT now()")
    assert gap == {"aggregate_id": "a", "missing_from": 1, "missing_to": 2}
    assert arrive(LARGEST, 6) == [(1, 2), (4, 5), (7, LARGEST - 1)]
    assert arrive(2, 1, 8, 4, 4) == [(5, 5), (7, 7), (9, LARGEST - 1)]


def test_a_duplicate_is_dropped_and_in_a_conflict_the_first_stands(site):
    first = recalled(quality=5)
    for accepted in (1, 0):
        receipt = site.append([first, dict(reversed(first.items())), first | {"recall_quality": 0}, b"{"])
        assert (receipt.accepted, receipt.duplicate) == (accepted, 2 - accepted)
        conflict, broken = (rejection.reason for rejection in receipt.rejections)
        assert "conflicts with an earlier event" in conflict and "not valid JSON" in broken
    site.project()
    assert values(site, "item_progress_view", "total_reviews", "successful_reviews") == [(1, 1)]
    assert site.sql("SELECT event_id FROM projection_engine.dead_letters") == [(first["event_id"],)]


def test_extreme_values_break_no_view(site):
    user, item = "😀" * 200, "".join(map(chr, Random(1).sample(range(0x20000, 0x2A000), 200)))
    huge = {"interval_days": LARGEST, "easiness_factor": LARGEST, "repetition_number": LARGEST}
    longest = {"duration_seconds": None, "duration_minutes": LARGEST, "items_studied": LARGEST}
    feed(
        site,
        *(recalled(user, item, progress_id=item, session_id=item, response_time_ms=LARGEST) for _ in range(3)),
        scheduled(user, item, "8999-12-31T23:59:59Z", progress_id=item, timezone="Pacific/Kiritimati", **huge),
        *(completed(user, at="2024-03-01T23:59:00+23:59", **longest) for _ in range(2)),
        recalled("tiny", quality=0, at="1970-01-01T00:00:00Z", timezone="Etc/GMT+12"),
        scheduled("tiny", due="1970-01-01T00:00:00Z", interval_days=5e-324, easiness_factor=0, timezone="Etc/GMT+12"),
        created(item, "x" * 500_000, aggregate_id=item, aggregate_version=LARGEST),
    )
    assert all(site.rows(read_model) for read_model in READ_MODELS)
    assert values(site, "item_progress_view", "average_response_time_ms", "stability", "difficulty") == [
        (0, 0, 1),
        (LARGEST, 1, 0),
    ]
    assert values(site, "review_calendar_view", "date") == [(date(1969, 12, 31),), (date(9000, 1, 1),)]
    assert values(site, "learning_stats_daily", "items_studied") == [(0,), (2 * LARGEST,)]
    assert values(site, "user_progress_view", "total_study_time_minutes", "items_overdue") == [(0, 1), (2 * LARGEST, 0)]


def generated(random):
    """Few ids, instants and versions, so that ties are common, on the days around two changes of the clocks."""
    pick = random.choice

    def instant():
        return pick([at("03-08T00:00"), at("03-29T00:00")]) + timedelta(
            days=random.randrange(5), hours=pick([1, 7, 23])
        )

    def one(number):
        user, item, session = f"user{random.randrange(4)}", pick("abc"), pick("st")
        of_item = {"user": user, "item": item, "progress_id": pick("pQr")}
        schedule = {"interval_days": pick([0.5, 29, 30]), "easiness_factor": pick([1.3, 2.5, 4.1])}
        of_type = pick(
            [
                studied(**of_item, study_type=pick(["FirstTime", None])),
                recalled(**of_item, quality=pick(range(6)), session_id=pick([session, None]), response_time_ms=number),
                scheduled(**of_item, **schedule, due=instant().isoformat(), repetition_number=pick([2, 3])),
                started(user, session, planned_items=number),
                completed(user, session, duration_seconds=number, ended_at=pick([instant().isoformat(), None])),
                created(item, f"title {number}", tags=pick([None, [str(number)]])),
                event("BadgeEarned", user_id=user),
            ]
        )
        return of_type | {
            "event_id": f"{pick('aZé')}{number}",
            "occurred_at": instant().isoformat(),
            "timezone": pick([None, "America/New_York", "Europe/Berlin", "Asia/Kathmandu", "Pacific/Kiritimati"]),
            "aggregate_id": pick([None, f"{user}-{item}"]),
            "aggregate_version": pick([None, None, 1, 2, 4, 9, 10, 10]),
        }

    return list(map(one, range(250)))


def everything(site):
    tables = site.tables() | {read_model: site.rows(read_model) for read_model in READ_MODELS}
    return tables | {"event_gaps_view": values(site, "event_gaps_view", "aggregate_id", "missing_from", "missing_to")}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_any_order_duplication_and_batching_gives_equal_rows(new_site, seed):
    random, zone, day_starts_at = Random(seed), ("UTC", "America/Santiago")[seed % 2], seed // 2 * 4
    events = generated(random)
    plain, *scrambled = sites = [new_site(BATCH_SIZE=size) for size in (1000, 9, 60)]
    for site in sites:
        use_calendar(site, zone, day_starts_at)
        set_clock(site, at("04-01T12:00"))
    feed(plain, *sorted(events, key=lambda one: one["occurred_at"]))
    expected = everything(plain)
    assert all(expected.values())
    for site in scrambled:
        arrivals = events + random.choices(events, k=100)
        random.shuffle(arrivals)
        while arrivals:
            size = random.choice([1, 2, 20, 120])
            assert site.append(arrivals[:size]).rejections == []
            del arrivals[:size]
            if not arrivals or random.random() < 0.5:
                site.project()
        assert everything(site) == expected


def test_the_documented_grants_let_a_role_read_every_read_model_and_nothing_else(site):
    feed(site, *generated(Random(0)))
    [grants] = [block for block in re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL) if "GRANT" in block]
    site.sql("REVOKE ALL ON SCHEMA public FROM PUBLIC")
    connection = psycopg2.connect(site.variables["DATABASE_URL"])  # Never committed: a role outlives its database.
    cursor = connection.cursor()
    cursor.execute(f"{grants}; SET ROLE progress_reader; SAVEPOINT granted")
    for read_model in READ_MODELS:
        cursor.execute(f"SELECT * FROM {read_model}")
        assert len(cursor.fetchall()) == len(site.rows(read_model)) > 0
    for forbidden in ("TABLE projection_engine.journal", "TABLE user_item_totals", "DELETE FROM item_mapping"):
        with pytest.raises(psycopg2.errors.InsufficientPrivilege):
            cursor.execute(forbidden)
        cursor.execute("ROLLBACK TO granted")
    connection.close()


def test_the_page_names_every_table_and_column(site):
    columns = site.sql("SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'public'")
    internal = PAGE.partition("## What is public")[2]
    assert len(READ_MODELS) == 8
    for table, column in columns:
        assert column in documented(table) or f"`{column if table in READ_MODELS else table}`" in internal
