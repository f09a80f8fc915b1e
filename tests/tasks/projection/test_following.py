"""A task that stays with its projector under steady traffic."""

from dataclasses import replace

import pytest

from models.events.keys import lane_of
from tasks.broker.names import queue_key
from tasks.journal.entries import HEAD
from tasks.operations import control, sweep
from tasks.projection import checkpoints, following, lanes
from tasks.runtime.wakeups import follower_lease
from tests.events import recalled
from tests.interleaving import elsewhere, locking
from tests.site import until
from tests.trail import FAULTS, trails

OWN_LANE = lane_of("user:ann", 2)
OTHER = next(user for user in "bcdefgh" if lane_of(f"user:{user}", 2) != OWN_LANE)
LEASE = follower_lease("trail")


@pytest.fixture(autouse=True)
def no_hurry(site):
    limits = {"ROUND": 60, "STAY": 60, "YIELD": 60, "LEASE": 90, "TURN": 90}
    site.configure(**{f"TIMING__FOLLOWER_{name}": seconds for name, seconds in limits.items()})


@pytest.fixture
def on_fold(trail, monkeypatch):
    """`on_fold(event, action)` runs the action inside that event's fold, and returns the event."""

    def arrange(event, action):
        monkeypatch.setitem(FAULTS, event["event_id"], lambda _row: elsewhere(action))
        trail.break_on(event, event["event_id"])
        return event

    return arrange


@pytest.fixture
def redis(site):
    return site.service.broker


@pytest.fixture
def start(site, trail, on_fold, redis):
    """Runs one task, during whose first batch these events arrive. Returns all events, and the lanes that it woke."""

    def run(*later, woken=None, follower_queues=("stats",)):
        def arrive():
            site.append(later)
            redis.delete(*redis.keys("projections:queued:*"), *map(queue_key, site.service.registry.queues))

        woken = [] if woken is None else woken
        site.append([first := on_fold(recalled(), arrive)])

        def wake(work):
            woken.extend(one.arguments["lane"] for one in work if one.queue == "trail")

        lanes.project(replace(site.service, wake=wake, follower_queues=follower_queues), trail.projector, OWN_LANE)
        return [first, *later], woken

    return run


def test_one_task_applies_all_lanes_events_as_they_come_and_appends_send_no_other(site, trail, on_fold, start, redis):
    last = [recalled(), recalled(OTHER)]

    sent, woken = start(on_fold(recalled(OTHER), lambda: site.append(last)))

    assert trail.applied() == trails(sent + last)
    assert (woken, redis.llen(queue_key("trail")), redis.exists(LEASE)) == ([], 0, 0)
    site.append([recalled()])
    assert redis.llen(queue_key("trail")) == 1


def test_a_follower_wakes_the_lanes_that_it_leaves_behind(site, trail, on_fold, start):
    site.configure(TIMING__FOLLOWER_STAY=0)
    last_in_the_round = "ann" if OWN_LANE else OTHER

    sent, woken = start(on_fold(recalled(last_in_the_round), lambda: site.append([recalled()])))

    assert trail.applied() == trails(sent)
    assert sorted(woken) == [0, 1]


@pytest.mark.parametrize("cause", ["a task waits", "the lease has expired"])
def test_a_follower_gives_its_process_up(site, trail, on_fold, start, redis, cause):
    site.configure(TIMING__FOLLOWER_YIELD=0)

    def meanwhile():
        redis.lpush(queue_key("stats"), "a task") if cause == "a task waits" else redis.delete(LEASE)
        site.append([recalled()])

    sent, woken = start(on_fold(recalled("ann" if OWN_LANE else OTHER), meanwhile))

    assert trail.applied() == trails(sent)
    assert sorted(woken) == [0, 1]


def test_after_one_lane_s_lock_the_others_have_tasks_of_their_own(site, trail, start, redis):
    site.configure(TIMING__FOLLOWER_ROUND=1)
    site.append([recalled(OTHER)])
    site.project()

    with locking(site, f"SELECT FROM trail WHERE user_id = '{OTHER}' FOR UPDATE"):
        _, after_following = start(recalled(OTHER))
        assert 1 - OWN_LANE in after_following
        assert not redis.exists(LEASE)
        assert start(recalled())[1] == [OWN_LANE]


def test_after_a_slow_round_no_task_follows(trail, on_fold, start, monkeypatch):
    now = [0]
    monkeypatch.setattr(following, "monotonic", lambda: now[0])
    start(on_fold(recalled(OTHER), lambda: now.insert(0, 100)))

    sent, woken = start(recalled(OTHER))

    assert woken == [OWN_LANE]
    assert sent[-1]["event_id"] not in trail.applied()[OTHER]


def test_a_backlog_is_left_to_tasks(trail, start):
    trail.deploy(batch_size=2)

    sent, woken = start(*(recalled() for _ in range(6)))

    assert trail.applied() == trails(sent[:1])
    assert OWN_LANE in woken


def test_a_follower_makes_the_change_of_lanes_that_it_completes(site, trail, on_fold, start):
    def change():
        site.sql(f"UPDATE projection_engine.projectors SET wanted_lanes = 3, barrier = {HEAD} WHERE name = 'trail'")

    start(on_fold(recalled(OTHER), change))

    assert len(checkpoints.of_lanes(site.service.database, trail.projector)) == 3


def test_a_task_queues_up_again_where_it_may_not_follow(trail, start):
    sent, woken = start(recalled(OTHER), follower_queues=())

    assert (trail.applied(), woken) == (trails(sent[:1]), [OWN_LANE])


def test_a_sweep_wakes_lanes_whatever_the_lease_says(site, trail, redis):
    redis.set(LEASE, 1)
    site.append([recalled()])
    assert redis.llen(queue_key("trail")) == 0

    sweep.sweep(site.service, trail.projector)
    assert redis.llen(queue_key("trail")) == 2


@pytest.fixture
def followed(site, trail, redis):
    """A function that appends until a real worker follows. No beat runs, so no sweep makes up for a lost wake-up."""
    site.worker("trail", concurrency=3, TIMING__FOLLOWER_IDLE=1)  # So that a slow append does not end the following.
    sent = []

    def append_until_followed():
        while not redis.exists(LEASE):
            assert len(sent) < 20_000, "no task followed"
            site.append(batch := [recalled()])
            sent.extend(batch)
        return sent

    return append_until_followed


@pytest.mark.slow
def test_real_workers_follow_steady_traffic_through_a_change_of_lanes(site, trail, followed):
    followed()
    control.set_lanes(site.service, "trail", 3)
    sent = followed()
    site.append(batch := [recalled(f"user {number}") for number in range(50)])

    until(lambda: trail.applied() == trails(sent + batch))


@pytest.mark.slow
def test_a_fold_that_kills_the_follower_in_another_lane_parks_only_its_user(site, trail, followed):
    trail.break_on(deadly := recalled(OTHER), "kill")
    sent = followed()
    site.append([deadly, last := recalled()])

    until(lambda: f"user:{OTHER}" in trail.parked() and trail.applied() == trails([*sent, last]))
