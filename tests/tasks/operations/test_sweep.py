"""Redis holds only wake-ups, so the sweep must find every kind of waiting work from PostgreSQL alone."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psycopg2
import pytest

from models import RetryPolicy
from tasks.broker.names import queue_key
from tasks.deploy import registration
from tasks.operations import sweep
from tasks.projection import projector_state
from tasks.projection.checkpoints import Fenced
from tasks.refold import rebuild_jobs
from tests.events import recalled
from tests.interleaving import WAITING_FOR_A_LOCK, deliver
from tests.site import until
from tests.trail import trails


def swept(site, trail):
    """The tasks that a sweep sends."""
    sent = []
    sweep.sweep(replace(site.service, wake=sent.extend), trail.projector)
    return [(work.task, dict(work.arguments)) for work in sent]


def test_the_sweep_wakes_each_lane_that_is_behind_and_no_other(site, trail):
    site.append([recalled(f"user {number}") for number in range(9)])
    assert sorted(arguments["lane"] for _, arguments in swept(site, trail)) == [0, 1]
    site.project()
    assert swept(site, trail) == []


def test_the_sweep_replaces_a_lost_task_that_redis_still_records_as_waiting(site, trail):
    trail.deploy(lanes=1).site.take_over()
    site.append([recalled()])
    assert site.service.cache.delete(queue_key("trail")) == 1  # The queue.

    sweep.sweep(site.service, trail.projector)

    assert site.service.cache.llen(queue_key("trail")) == 1


def test_the_sweep_wakes_a_retry_once_it_is_due(site, trail):
    trail.deploy(retry=RetryPolicy(3, 600, 600))
    trail.break_on(bad := recalled())
    deliver(trail, [bad])
    assert swept(site, trail) == []

    site.sql("UPDATE projection_engine.parked SET retry_at = now()")
    assert swept(site, trail) == [("projections.retry_parked", {"projector": "trail"})]


def test_the_sweep_wakes_every_runner_of_an_unfinished_rebuild(site, trail):
    [rebuild_id] = rebuild_jobs.request(site.service, ["trail"], parallelism=2)
    assert swept(site, trail) == [
        ("projections.rebuild_chunks", {"projector": "trail", "rebuild_id": rebuild_id, "runner": runner})
        for runner in (0, 1)
    ]


def test_the_sweep_cuts_off_a_lane_s_holder_that_is_frozen_in_mid_copy(site, trail):
    """PostgreSQL counts such a session as active, so its idle timeout never ends it."""
    site.configure(FROZEN_AFTER_SECONDS=1)
    frozen = site.service.database.connect()
    frozen.cursor().execute("SELECT FROM projection_engine.checkpoints WHERE projector = 'trail' FOR UPDATE")
    reading, writing = os.pipe()

    def applied_after_a_sweep():
        sweep.sweep(site.service, trail.projector)
        deliver(trail, [])
        return trail.applied()

    with os.fdopen(reading) as silent, ThreadPoolExecutor() as pool, os.fdopen(writing, "w"):
        copying = pool.submit(frozen.cursor().copy_expert, "COPY trail FROM STDIN", silent)
        site.append(events := [recalled()])
        assert until(applied_after_a_sweep) == trails(events)
    assert isinstance(copying.exception(), psycopg2.Error)
    frozen.close()


def test_a_sweep_wakes_a_lane_whose_task_was_lost_from_a_busy_queue(site):
    broker, queue = site.service.broker, queue_key("stats")
    site.append([recalled()])
    broker.lset(queue, 0, "another task")
    sweep.sweep(site.service, site.service.registry.projector("stats"))
    assert broker.llen(queue) == 3


def test_sweeps_do_not_multiply_the_tasks_of_a_rebuild(site):
    rebuild_jobs.request(site.service, ["stats"])
    for _ in range(3):
        sweep.sweep(site.service, site.service.registry.projector("stats"))
    assert site.service.broker.llen(queue_key("stats")) == 2


def refusal(site):
    return projector_state.of(site.service.database, "trail").shut_out


def test_a_sweep_that_overlaps_the_adoption_of_its_version_records_no_refusal(site, trail):
    old, projector, onlooker = site.service, trail.projector, site.connect().database
    trail.deploy(version=2).site.take_over()
    with pytest.raises(Fenced):
        sweep.sweep(old, projector)
    assert "--adopt" in refusal(site)

    with ThreadPoolExecutor(1) as pool, old.database.transaction() as tx:
        rebuild_jobs.adopt_version(old, tx, projector)
        overlapping = pool.submit(sweep.sweep, old, projector)
        until(lambda: onlooker.value(WAITING_FOR_A_LOCK))

    assert refusal(site) is None
    assert overlapping.exception() is None


def test_a_refusal_for_another_calendar_ends_when_the_database_adopts_that_calendar(site, trail):
    in_tokyo = site.connect(STUDY_TIMEZONE="Asia/Tokyo")
    with pytest.raises(Fenced):
        sweep.sweep(in_tokyo, trail.projector)
    assert "Asia/Tokyo" in refusal(site)

    registration.adopt_calendar(in_tokyo)

    assert refusal(site) is None
