"""A stored event that can no longer be decoded: every reader goes on, and says what it could not read."""

import json

import pytest

from models import Event, Live
from tasks.bigquery import event_copies
from tasks.journal import cursors
from tasks.journal.cursors import Cursor, Interest
from tasks.projection.live_runner import LiveRunner
from tests.events import recalled
from tests.trail import trails
from workers.http import frames

DAMAGE = {
    "not UTF-8": (lambda data: data.replace(b"cat", b"c\xff\0t"), "not valid JSON"),
    "not JSON": (lambda data: data[:-1], "not valid JSON"),
    "no time": (lambda data: data.replace(b"occurred_at", b"at"), "occurred_at is missing"),
    "a field": (lambda data: data.replace(b"recall_quality", b"q"), "recall_quality is missing"),
}


def damage(site, position, kind):
    """Returns the words that name the cause."""
    change, cause = DAMAGE[kind]
    data = bytes(site.value("SELECT data FROM projection_engine.journal WHERE position = %s", [position]))
    site.sql("UPDATE projection_engine.journal SET data = %s WHERE position = %s", [change(data), position])
    return cause


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.slow
def test_every_reader_goes_on_and_names_it(site, kind, caplog):
    events = [recalled(aggregate_id=f"ann-{number}", aggregate_version=2) for number in range(3)]
    site.append([*events, recalled("bob", title="猫 \\")])
    site.project()
    cause, database = damage(site, 2, kind), site.service.database

    steps = [json.loads(line) for line in site.cli("history", "ann", "--json").stdout.splitlines()]
    assert [bool(step["changes"]) for step in steps] == [True, False, True]
    assert [cause in (step["unreadable"] or "") for step in steps] == [False, True, False]
    assert cause in site.cli("history", "ann", "--item", "cat").stdout

    for point in (3, "2024-03-02"):
        shown = site.cli("show", "ann", "--at", point, "--json")
        assert json.loads(shown.stdout)["progress"]["total_reviews"] == 2
        assert "position 2" in shown.stderr and cause in shown.stderr

    for interest, count in ((Interest(), 4), (Interest("user:ann"), 3)):
        [(passed, _)] = cursors.advance(database, [Cursor(interest, 0)], False).steps.values()
        lines = frames.of_journal(passed).splitlines()
        sent = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
        assert (len(sent), sent[2]["event"]) == (count, events[2])
        assert sent[1]["event"] or cause in sent[1]["unreadable"]

    live = Live("all", state=list)

    @live.on
    def seen(event: Event, _: list, now: object) -> str:
        return event.event_id

    assert [update.position for update in LiveRunner(site.service, live, 0).step()] == [1, 3, 4]
    assert "skips position 2" in caplog.text and cause in caplog.text

    claimed = [
        event_copies.Claimed(at, at, "INSERT", None, one["event_id"], "ann", at) for at, one in enumerate(events, 1)
    ]
    assert len(event_copies.read(database, site.service.registry.parser, claimed)) == 3
    assert cause in site.cli("verify", status=1).output

    again = site.append([events[1], recalled("bob")])
    assert (again.accepted, len(again.rejections)) == (1, 1)

    assert site.json("erase", "bob", "--yes")["events"] == 2
    assert site.json("erase", "ann", "--yes")["events"] == 3
    assert site.rows("event_gaps_view") == site.rows("user_progress_view") == []


def test_a_lane_parks_only_the_key_of_an_event_that_is_not_text(site, trail):
    trail.deploy(lanes=1)
    site.append(events := [recalled(), recalled("bob")])
    cause = damage(site, 1, "not UTF-8")
    trail.exhaust_retries()
    assert trail.applied() == trails(events[1:])
    assert {cause in letter["error"] for letter in trail.letters()} == {True}


def test_an_erasure_says_what_it_could_not_read_and_still_takes_the_gap(site):
    site.append([recalled(aggregate_id="a", aggregate_version=2)])
    site.sql("UPDATE projection_engine.journal SET data = 'lost'")
    [warning] = site.json("erase", "ann", "--yes")["warnings"]
    assert "1 event" in warning and "position 1" in warning and site.rows("event_gaps_view") == []
