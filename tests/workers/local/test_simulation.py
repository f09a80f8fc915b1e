import json
from collections import Counter, defaultdict
from datetime import UTC, date, datetime, timedelta
from itertools import count, islice

import msgspec
import pytest
from click.testing import CliRunner

from models.events.message import Message
from tests.events import PARSER
from workers.cli import main
from workers.local import simulation
from workers.local.simulation import Card, simulate, simulate_live

DAY = date(2025, 3, 31)


def run(*options):
    return CliRunner().invoke(main, ["simulate", *options])


@pytest.fixture(scope="module")
def events():
    return list(simulate(8, 20, 1, DAY))


def test_the_same_options_give_the_same_bytes_and_another_seed_other_events():
    first, again, other = (run("--users=3", "--days=5", "--until=2025-03-31", f"--seed={n}").stdout for n in (1, 1, 2))
    ids, other_ids = ({json.loads(line)["event_id"] for line in text.splitlines()} for text in (first, other))
    assert first == again
    assert ids and other_ids and not ids & other_ids


def test_it_goes_on_until_now():
    times = [json.loads(line)["occurred_at"] for line in run("--days=3").stdout.splitlines()]
    assert timedelta() <= datetime.now(UTC) - max(map(datetime.fromisoformat, times)) < timedelta(days=1)


@pytest.mark.parametrize("option", ["--until=2999-01-01", "--days=99999999999", "--users=0"])
def test_options_that_would_give_invalid_events_are_refused(option):
    result = run(option)
    assert result.exit_code != 0
    assert option.partition("=")[0] in result.stderr
    assert not result.stdout


def test_some_events_come_late_and_some_twice_but_all_come(events):
    arrivals = defaultdict(list)
    for event in events:
        if "user_id" in event:
            arrivals[event["user_id"]].append(event["aggregate_version"])
    assert len(arrivals) == 8
    for versions in arrivals.values():
        first_arrivals = list(dict.fromkeys(versions))
        assert first_arrivals != sorted(first_arrivals) == list(range(1, max(versions) + 1))
    by_id = {event["event_id"]: event for event in events}
    assert len(by_id) < len(events)
    assert all(event == by_id[event["event_id"]] for event in events)


def test_it_has_every_type_in_several_zones_and_names_every_item(events):
    assert len(Counter(event["event_type"] for event in events)) == 6
    assert len({event["timezone"] for event in events if "user_id" in event}) == 8
    named = {event["item_id"] for event in events if "title" in event}
    assert {event["item_id"] for event in events if "item_id" in event} == named


def test_learners_in_later_cohorts_study_as_they_would_in_the_first(events, monkeypatch):
    monkeypatch.setattr(simulation, "COHORT", 3)
    assert {e["event_id"]: e for e in simulate(8, 20, 1, DAY)} == {e["event_id"]: e for e in events}


def test_a_huge_simulation_streams():
    assert len(list(islice(simulate(10**9, 10_000, 1, DAY), 2000))) == 2000


def test_schedules_follow_sm2():
    card, seen = Card(0, DAY), []
    for quality in (5, 4, 3, 4, 1):
        card.review(quality, DAY)
        seen.append((card.repetitions, card.interval_days, card.easiness))
    assert seen == [(1, 1, 2.6), (2, 6, 2.6), (3, 16, 2.46), (4, 39, 2.46), (0, 1, 1.92)]


def test_live_events_occur_when_they_are_asked_for_and_are_all_valid(site):
    start, ticks = datetime.now(UTC) - timedelta(hours=1), count()
    live = list(islice(simulate_live([7, 8], 1, lambda: start + timedelta(milliseconds=next(ticks))), 3000))
    studied = [event for event in live if "user_id" in event]
    assert {event["user_id"] for event in studied} == {"usr_7", "usr_8"}
    assert all(timedelta() < event["occurred_at"] - start < timedelta(seconds=4) for event in studied)
    schedules = [event for event in studied if "scheduled_for" in event]
    assert {(one["scheduled_for"] - one["occurred_at"]).days - one["interval_days"] for one in schedules} == {0}
    receipt = site.append(map(msgspec.json.encode, live))
    assert receipt.duplicate and not receipt.rejections


def test_live_events_never_leave_a_gap():
    versions = defaultdict(list)
    for event in islice(simulate_live([7, 8], 1, lambda: datetime.fromisoformat(f"{DAY}T00:00Z")), 3000):
        versions[event.get("user_id")].append(event.get("aggregate_version"))
    for user in ("usr_7", "usr_8"):
        assert list(dict.fromkeys(versions[user])) == list(range(1, max(versions[user]) + 1))


@pytest.mark.parametrize("time", ["00:00", "00:40", "05:30", "11:05", "17:20", "23:59"])
@pytest.mark.parametrize("days_ago", [0, 1])
def test_at_any_time_of_day_nothing_is_from_the_future_or_missing(time, days_ago):
    now, last_day = datetime.fromisoformat(f"{DAY}T{time}Z"), DAY - timedelta(days=days_ago)
    sent, versions = list(simulate(20, 4, 1, last_day, now)), defaultdict(set)
    batch = PARSER.parse_all([Message(msgspec.json.encode(event)) for event in sent], now)
    assert (batch.invalid, [one.notices for one in batch.valid if one.notices]) == ([], [])
    assert sent == [event for event in simulate(20, 4, 1, last_day) if event["occurred_at"] <= now]
    for event in (one for one in sent if "user_id" in one):
        versions[event["user_id"]].add(event["aggregate_version"])
    assert [max(own) - len(own) for own in versions.values()] == [0] * 20
