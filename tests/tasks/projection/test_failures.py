"""One bad event costs one user one projector. Deaths and hangs, which need real workers, are in tests/workers."""

import pytest

from models import RetryPolicy
from models.events.keys import lane_of
from tasks.db.errors import NotFound, Outage, Problem
from tasks.operations import sweep
from tasks.projection import lanes
from tasks.refold import replay
from tests.databases import administer
from tests.events import recalled
from tests.interleaving import deliver, during_fold
from tests.trail import FAULTS, trails


@pytest.fixture
def events():
    return [recalled(user) for _ in range(4) for user in ("ann", "bob", "cyd", "dee")]


def park_ann(site, trail, events, fault="raise"):
    """On her second event."""
    trail.break_on(events[4], fault)
    site.append(events)
    trail.exhaust_retries()
    [letter] = trail.letters()
    return letter


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(one, marks=pytest.mark.slow)
            for one in ({"inline": True, "strict": False}, {"time_order": True})
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("raise", "ValueError: no such luck"),
        ("unwritable", "Unwritable"),
        ("wrong type", "a row of trail cannot be stored"),
        ("other user", "only its own rows"),
    ],
)
def test_a_failing_event_parks_its_user_and_a_retry_gives_the_calm_tables(site, trail, events, options, fault, error):
    trail.deploy(**options)
    site.take_over()
    letter = park_ann(site, trail, events, fault)

    assert (letter["projector"], letter["ordering_key"], letter["position"]) == ("trail", "user:ann", 5)
    assert (letter["event_id"], letter["attempts"]) == (events[4]["event_id"], 3)
    assert error in letter["error"]
    assert trail.applied().get("ann", []) in ([events[0]["event_id"]], [] if options.get("time_order") else None)
    assert trail.applied() | {"ann": None} == trails(events) | {"ann": None}
    assert site.rows("user_progress_view", user_id="ann")[0]["total_reviews"] == 4
    site.cli("verify")

    trail.fix()
    later = [recalled("ann")]
    site.append(later)
    site.project()
    assert replay.replay(site.service, dead_letter_id=letter["id"])["projectors"]["trail"]["outcome"] == "released"
    assert trail.applied() == trails(events + later)
    assert (trail.parked(), len(trail.letters("resolved"))) == ({}, 1)


def test_a_parked_user_s_later_events_wait_while_others_go_on(site, trail, events):
    park_ann(site, trail, events)
    deliver(trail, later := [recalled("ann"), recalled("bob")])
    assert trail.applied() == trails(events + later) | trails(events[:1])


def test_an_event_is_late_if_it_precedes_one_that_a_retry_applied(site, trail):
    trail.deploy(time_order=True)
    first, second, third = (recalled(at=f"2024-03-01T0{hour}:00:00Z") for hour in (1, 2, 3))
    deliver(trail, [first])
    trail.break_on(third)
    deliver(trail, [third])
    trail.fix()
    assert replay.replay(site.service, "user:ann")["projectors"]["trail"]["outcome"] == "released"

    deliver(trail, [second])
    assert trail.applied() == trails([first, second, third])


def test_a_passing_fault_leaves_no_dead_letter(site, trail, events):
    trail.deploy(retry=RetryPolicy(3, 60, 60))
    trail.break_on(events[4])
    site.append(events)
    site.project()
    assert trail.parked() == {"user:ann": 4}
    assert "1 more are still being retried" in site.cli("dlq", "list").stderr

    trail.fix()
    trail.exhaust_retries()
    assert (trail.applied(), site.rows("projection_engine.dead_letters")) == (trails(events), [])


def test_a_retry_goes_as_far_as_the_next_failing_event(site, trail, events):
    first = park_ann(site, trail, events)
    trail.fix()
    trail.break_on(events[12])

    assert not replay.replay(site.service, "user:ann")["ok"]
    trail.exhaust_retries()

    assert trail.applied()["ann"] == trails(events)["ann"][:3]
    assert [letter["id"] for letter in trail.letters("resolved")] == [first["id"]]
    assert [letter["position"] for letter in trail.letters()] == [13]


def test_a_discard_holds_through_rebuilds_and_pruning(site, trail, events):
    letter = park_ann(site, trail, events)
    replay.discard(site.service, letter["id"])
    without = trails(events[:4] + events[5:])
    assert (trail.applied(), trail.parked()) == (without, {})

    trail.fix()
    site.sql("UPDATE projection_engine.dead_letters SET closed_at = now() - interval '31 days'; TRUNCATE trail")
    sweep.prune(site.service)
    site.cli("verify", "--repair")

    assert (trail.applied(), site.rows("projection_engine.dead_letters")) == (without, [])
    assert "trail: discarded" in site.cli("history", "ann").stdout


def test_pruning_keeps_what_is_recent_or_still_open(site, trail, events):
    park_ann(site, trail, events)
    site.append([b"old"])
    site.sql("UPDATE projection_engine.rejected SET rejected_at = now() - interval '31 days'")
    site.sql("UPDATE projection_engine.dead_letters SET last_failed_at = now() - interval '99 days'")
    site.append([b"new"])

    sweep.prune(site.service)

    assert [bytes(row["data"]) for row in site.rows("projection_engine.rejected")] == [b"new"]
    assert len(trail.letters()) == 1


@pytest.mark.parametrize("condition", ["disk_full", "deadlock_detected", "admin_shutdown", "read_only_sql_transaction"])
def test_an_outage_uses_up_no_attempt(site, trail, events, condition):
    site.append(events)
    site.sql(f"""
        CREATE FUNCTION away() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE {condition}; END';
        CREATE TRIGGER away BEFORE INSERT ON trail EXECUTE FUNCTION away()
    """)
    for _ in range(5):
        with pytest.raises(Outage):
            lanes.project(site.service, trail.projector, 0)
    assert site.rows("projection_engine.dead_letters") == []

    site.sql("DROP TRIGGER away ON trail")
    site.project()
    assert trail.applied() == trails(events)


def test_a_projector_pauses_at_the_cap_on_parked_keys(site, trail):
    site.configure(MAX_PARKED_KEYS=5)
    trail.break_release("")
    site.append(recalled(f"user {number}") for number in range(40))
    trail.exhaust_retries()

    states = {one["name"]: (one["state"], one["parked"]) for one in site.json("status")["projectors"]}
    assert (states["trail"], states["stats"]) == (("paused_at_cap", 5), ("running", 0))
    assert "trail is paused at its cap" in site.cli("wait", status=1).stderr


def test_the_cap_counts_the_keys_of_all_lanes_that_fail_at_once(site, trail):
    site.configure(MAX_PARKED_KEYS=5)
    trail.deploy(lanes=2).break_release("")
    site.append(events := [recalled(f"user {number}") for number in range(40)])
    in_lane_0 = next(event for event in events if lane_of(f"user:{event['user_id']}", 2) == 0)

    other_lane = during_fold(trail, in_lane_0, lambda: lanes.project(site.service, trail.projector, 1))
    lanes.project(site.service, trail.projector, 0)
    other_lane()

    assert len(trail.parked()) == 5


def test_the_pause_at_the_cap_lifts_when_retries_release_the_keys(site, trail):
    site.configure(MAX_PARKED_KEYS=5)
    trail.deploy(retry=RetryPolicy(3, 60, 60)).break_release("")
    site.append(events := [recalled(f"user {number}") for number in range(40)])
    site.project()
    assert len(trail.parked()) == 5

    trail.fix()
    trail.exhaust_retries()
    site.project()
    assert trail.applied() == trails(events)


def test_a_row_past_the_size_limit_parks_its_key(site, trail, events):
    site.configure(MAX_ROW_BYTES=50_000)
    letter = park_ann(site, trail, events, "large")
    assert "MAX_ROW_BYTES is 50,000" in letter["error"]
    assert trail.applied() == trails(events) | trails(events[:1])


def test_replaying_what_is_applied_counts_nothing_twice(site, trail, events):
    site.append(events)
    site.project()
    before = site.tables()

    for named in ({"key": "user:ann"}, {"event_id": events[0]["event_id"]}):
        result = replay.replay(site.service, **named)
        assert {one["outcome"] for one in result["projectors"].values()} == {"unchanged"}
    assert site.tables() == before


@pytest.mark.parametrize(
    ("named", "error", "words"),
    [
        ({}, Problem, "exactly one"),
        ({"key": "user:ann", "dead_letter_id": 1}, Problem, "exactly one"),
        ({"key": "user:nobody"}, NotFound, "no user 'nobody'"),
        ({"event_id": ["e"]}, Problem, "event_id"),
        ({"dead_letter_id": "seven"}, Problem, "whole number"),
        ({"dead_letter_id": 7}, NotFound, "no dead letter 7"),
    ],
)
def test_a_replay_of_the_wrong_thing_says_so(site, named, error, words):
    with pytest.raises(error, match=words):
        replay.replay(site.service, **named)


def test_dead_letters_are_found_by_projector_user_and_error(site, trail, events):
    letter = park_ann(site, trail, events)
    site.append([events[1] | {"recall_quality": 0}])

    def found(*filters):
        return [one["ordering_key"] for one in site.json("dlq", "list", *filters)]

    assert found() == ["user:ann", "user:bob"]
    assert found("--projector", "trail") == found("--error", "NO SUCH") == ["user:ann"]
    assert found("--user", "bob") == ["user:bob"]
    assert found("--error", "%") == []
    assert "in recalled" in site.cli("dlq", "show", letter["id"]).stdout
    assert "give ids, a filter, or --all" in site.cli("dlq", "discard", status=1).stderr
    assert "no worker serves the queue trail" in site.cli("dlq", "retry", "--all", status=1).output
    assert "trail has 1 parked" in site.cli("wait", status=1).stderr
    assert "user:ann is parked in trail" in site.cli("show", "ann").stderr


def test_an_inline_refusal_rejects_the_event_for_every_projector_until_it_is_retried(site, trail, events):
    trail.deploy(inline=True)
    site.take_over()
    trail.break_on(events[4], "refuse")

    receipt = site.append([*events, b"\xff"])
    site.project()

    assert [one.reason for one in receipt.rejections][:1] == ["trail refused it: not today"]
    assert trail.applied() == trails(events[:4] + events[5:])
    assert site.rows("user_progress_view", user_id="ann")[0]["total_reviews"] == 3
    [refused] = site.json("rejected", "list", "--user", "ann", "--projector", "trail")
    [broken] = site.json("rejected", "list", "--error", "utf-8")
    assert site.json("rejected", "show", broken["id"])["data_base64"] == "/w=="
    assert site.json("rejected", "retry", refused["id"], status=1)["rejected"] == 1

    trail.fix()
    assert site.json("rejected", "retry", "--all", status=1) == {"accepted": 1, "duplicate": 0, "rejected": 1}
    assert trail.applied()["ann"][-1] == events[4]["event_id"]
    assert [one["id"] for one in site.json("rejected", "list")] == [broken["id"]]


def test_losing_the_database_in_mid_fold_is_not_taken_for_a_death(site, trail, postgres_server, monkeypatch):
    name = site.value("SELECT current_database()")

    def cut_off(_row):
        administer(postgres_server, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        backends = f"pg_stat_activity WHERE datname = '{name}'"
        administer(postgres_server, f"SELECT pg_terminate_backend(pid, 5000) FROM {backends}")

    monkeypatch.setitem(FAULTS, "cut off", cut_off)
    site.append(events := [recalled()])
    trail.break_on(events[0], "cut off")
    for _ in range(4):
        with pytest.raises(Outage):
            site.project()
        administer(postgres_server, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        assert trail.parked() == {}
    trail.fix()
    site.project()
    assert trail.applied() == trails(events)
