import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from models.events.keys import lane_of
from tasks.journal import entries
from tasks.operations import control
from tasks.projection import checkpoints, lanes
from tasks.queries import backlog
from tasks.queries.read_your_writes import holdups_of_key
from tests.events import created, event, recalled
from tests.interleaving import WAITING_FOR_A_LOCK, deliver, during_fold, locking
from tests.site import until
from tests.trail import Deployment, trails


def flow(count, users=9):
    return [recalled(f"user {number % users}") for number in range(count)]


def status_of(site, name):
    return next(one for one in site.json("status")["projectors"] if one["name"] == name)


def test_a_task_that_finds_its_lane_locked_leaves_at_once(site, trail):
    site.append(flow(20))
    with site.connect().database.transaction() as tx:
        checkpoints.lock_all(site.service, tx, "trail")
        lanes.project(site.service, trail.projector, 0)
    assert trail.applied() == {}


def test_a_lane_s_holder_sees_to_an_event_whose_task_found_the_lane_locked(site, trail):
    site.append([first := recalled()])
    delivered = during_fold(trail, first, lambda: deliver(trail, [second]))
    second, woken = recalled(), []
    holder, lane = replace(site.service, wake=woken.extend), lane_of("user:ann", 2)

    lanes.project(holder, trail.projector, lane)
    delivered()
    for work in [work for work in woken if work.queue == "trail"]:
        lanes.project(site.service, trail.projector, work.arguments["lane"])

    assert trail.applied() == trails([first, second])


def test_rows_and_checkpoint_are_one_transaction(site, trail):
    site.append(events := flow(20))
    site.sql("""
        CREATE FUNCTION crash() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE crash_shutdown; END';
        CREATE TRIGGER crash BEFORE UPDATE ON projection_engine.checkpoints EXECUTE FUNCTION crash()
    """)
    with pytest.raises(Exception, match="not available"):
        lanes.project(site.service, trail.projector, 0)
    assert trail.applied() == {}

    site.sql("DROP TRIGGER crash ON projection_engine.checkpoints")
    site.project()
    assert trail.applied() == trails(events)


def test_lanes_change_while_they_stand_at_different_positions(site, trail):
    trail.deploy(batch_size=7)
    sent, chance = [], random.Random(4)
    for count in (5, 1, 16, 3):
        site.append(batch := flow(60))
        sent += batch
        lanes.step(site.service, trail.projector, chance.randrange(1024))
        control.set_lanes(site.service, "trail", count)
        site.append(batch := flow(30))
        sent += batch
        site.project()
        assert status_of(site, "trail")["lanes"] == count
    assert trail.applied() == trails(sent)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(("stats", 0), "1 to 1,024"), (("catalog", 2), "is inline"), (("stat", 2), "there is no projector 'stat'")],
)
def test_impossible_lanes_are_refused(site, arguments, words):
    assert words in site.cli("lanes", *arguments, status=1).stderr


def test_changing_between_inline_and_async_counts_nothing_twice(site, trail):
    sent = []
    for inline in (False, True, False, True):
        previous = site.service
        site.append(behind := flow(10))
        trail.deploy(inline=inline, strict=False)
        site.take_over()
        site.append(new := flow(10))
        site.service, current = previous, site.service
        site.append(from_old_process := flow(10))
        site.service = current
        sent += behind + new + from_old_process
        site.project()

    site.append(last := flow(5))
    assert trail.applied() == trails(sent + last)


def test_time_order_gives_the_same_rows_in_any_arrival_order(site, trail):
    trail.deploy(time_order=True)
    events = [recalled(f"user {minute % 3}", at=f"2024-03-01T09:{minute // 6:02}:00Z") for minute in range(60)]
    arriving = random.Random(1).sample(events, len(events))
    for start in range(0, 60, 4):
        site.append(arriving[start : start + 4])
        site.project()

    assert trail.applied() == trails(events)
    site.cli("verify")


@pytest.mark.parametrize("batches", [[[1], [4], [3]], [[2], [1, 4], [3]]], ids=["in order", "with a late event"])
def test_an_event_is_late_if_it_precedes_the_newest_of_the_last_batch(site, trail, batches):
    trail.deploy(time_order=True)
    at = {hour: recalled(at=f"2024-03-01T0{hour}:00:00Z") for batch in batches for hour in batch}
    for batch in batches:
        deliver(trail, [at[hour] for hour in batch])

    assert trail.applied() == trails(at[hour] for hour in sorted(at))


def test_a_new_projector_starts_from_the_beginning_and_is_reported_apart(site):
    site.append(events := flow(20))
    site.project()
    trail = Deployment(site).deploy()

    assert (status_of(site, "trail")["state"], status_of(site, "trail")["pending_events"]) == ("catching_up", 20)
    assert (site.json("status")["pending_events"], site.json("status")["lag_seconds"]) == (0, 0)
    site.project()
    assert (trail.applied(), status_of(site, "trail")["state"]) == (trails(events), "running")


def test_a_paused_projector_keeps_its_events_for_later(site, trail):
    site.cli("pause", "trail")
    site.cli("pause", "catalog")
    site.append([*(events := flow(20)), created()])
    site.project()
    assert (trail.applied(), site.rows("item_mapping"), site.json("status")["pending_events"]) == ({}, [], 0)
    assert "run `projections resume trail`" in site.cli("wait", status=1).stderr

    site.cli("resume", "trail")
    site.cli("resume", "catalog")
    site.project()
    assert (trail.applied(), len(site.rows("item_mapping"))) == (trails(events), 1)


def test_pending_counts_only_what_a_projector_handles_and_lag_is_time_waited(site):
    site.append([*flow(3), event("Novel"), created()])
    assert site.json("status")["lag_seconds"] < 3600  # The events occurred in 2024.
    site.sql("UPDATE projection_engine.journal SET received_at = now() - interval '2 hours' WHERE position = 2")

    status = site.json("status")
    assert (status["head"], status["pending_events"], status["lag_seconds"] // 3600) == (5, 3, 2)
    site.project()
    assert (site.json("status")["pending_events"], site.json("status")["lag_seconds"]) == (0, 0)


def test_lag_shows_one_stalled_lane_while_the_other_keeps_up(site):
    site.append([recalled("ann")])
    site.project()
    site.append([recalled("ann")])
    site.sql("UPDATE projection_engine.journal SET received_at = now() - interval '2 hours'")

    lanes.project(site.service, site.service.registry.projector("stats"), 1 - lane_of("user:ann", 2))

    stats = status_of(site, "stats")
    assert (stats["pending_events"], stats["lag_seconds"] // 3600) == (1, 2)


def test_a_backlog_beyond_the_window_is_estimated(site, monkeypatch):
    monkeypatch.setattr(backlog, "WINDOW", 10)
    site.append(one for _ in range(50) for one in (recalled(), event("Novel")))
    assert (status_of(site, "stats")["pending_events"], status_of(site, "stats")["pending_exact"]) == (50, False)


def test_wait_says_when_no_worker_serves_a_queue(site):
    assert site.cli("wait").stdout == "caught up to position 0\n"
    site.append(flow(1))
    assert "no worker serves the queue stats" in site.cli("wait", "--timeout", 0, status=1).stderr


def test_a_user_is_up_to_date_whatever_waits_for_others(site):
    site.append([recalled("ann")])
    site.project()
    position = site.append([recalled("bob")]).position

    assert holdups_of_key(site.service, "user:ann", position) == []
    assert [one.projector for one in holdups_of_key(site.service, "user:bob", position)] == [
        "progress",
        "sessions",
        "stats",
    ]


def test_large_events_are_read_in_pages_bounded_by_bytes(site, trail):
    site.append(events := [recalled(padding="x" * 900_000) for _ in range(12)])
    site.project()
    assert trail.applied() == trails(events)
    site.cli("verify", "trail")


def test_an_append_sends_no_task_to_a_paused_projector_and_resuming_does(site, trail):
    woken = []
    service = site.service = replace(site.service, wake=woken.extend)
    control.pause(service, "trail")
    woken.clear()

    site.append(flow(20))
    assert {"progress", "trail"} & {work.queue for work in woken} == {"progress"}

    control.resume(service, "trail")
    assert {work.merge for work in woken} >= {"trail 0", "trail 1"}


def test_resuming_wakes_the_lanes_for_an_append_that_saw_the_projector_paused(site, trail):
    control.pause(site.service, "trail")
    heads = []
    service = replace(site.service, wake=lambda work: heads.extend(entries.head(site.service.database) for _ in work))

    with ThreadPoolExecutor(1) as pool, site.connect().database.transaction() as append:
        append.run("UPDATE projection_engine.head SET position = 1")
        resumed = pool.submit(control.resume, service, "trail")
        until(lambda: resumed.done() or site.value(WAITING_FOR_A_LOCK))

    assert heads[-1] == 1


def test_catching_up_waits_for_a_holder_of_the_lane_who_gets_nowhere(site):
    site.append([recalled("ann")])
    progress, onlooker = site.service.registry.projector("progress"), site.connect().database

    with ThreadPoolExecutor(1) as pool:
        with locking(site, "SELECT FROM projection_engine.checkpoints FOR UPDATE"):
            done = pool.submit(lanes.catch_up, site.service, progress, ["user:ann"], 1)
            until(lambda: done.done() or onlooker.value(WAITING_FOR_A_LOCK))
        done.result()

    assert len(site.rows("item_progress_view")) == 1
