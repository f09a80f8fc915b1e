"""A Redis that is away, full, read-only or silent: what is reported, and that the workers go on."""

import json
import os
import signal

import psutil
import pytest

from models import RetryPolicy
from tasks.broker import heartbeats
from tasks.broker.names import queue_key
from tasks.db.errors import Outage
from tasks.monitoring.health import judge
from tasks.monitoring.health_inputs import Reader
from tasks.refold import rebuild_jobs
from tasks.runtime.wakeups import project_lane
from tests import redis_faults
from tests.events import recalled
from tests.readings import reasons
from tests.redis_faults import REFUSALS
from tests.redis_names import client_as_documented
from tests.site import PATIENCE_SECONDS, runner_of, until
from tests.trail import trails
from workers.local.stack.servers import Redis
from workers.local.stack.stack import CELERY

pytestmark = pytest.mark.slow


@pytest.fixture
def redis(site, tmp_path):
    server = Redis(tmp_path / "redis")
    site.children.append(server)
    server.start()
    site.configure(REDIS_URL=server.url)
    return server


def flow(count=20):
    return [recalled(f"user {number % 5}") for number in range(count)]


def alive(processes):
    return {one for one in processes if one.is_running() and one.status() != psutil.STATUS_ZOMBIE}


def children(worker):
    return alive(psutil.Process(worker.pid).children())


def until_it_consumes(redis):
    """A result shows that the task came through Redis, and was not run by the runner."""
    with client_as_documented(redis.url) as app:
        sent = app.send_task("projections.dlq_list", queue="trail")
        assert sent.get(timeout=PATIENCE_SECONDS) == []


@pytest.mark.parametrize("refusal", REFUSALS)
def test_status_and_health_name_the_refusal_and_blame_no_process(site, redis, refusal):
    with refusal(redis):
        assert site.append([recalled()]).accepted == 1
        health, status = judge(site.service, Reader(site.service).read(30)), site.cli("status").stdout
    [reason] = health.reasons
    assert REFUSALS[refusal] in reason and REFUSALS[refusal] in status
    assert not health.redis_connected and {one.served for one in health.projectors.values()} == {None}
    assert "no worker serves" not in status and redis.password not in reason + status


def test_missing_heartbeats_count_only_once_they_have_had_time_to_return(site, redis, monkeypatch):
    monkeypatch.setattr(heartbeats, "monotonic", lambda: now)
    now, beats = 0, site.service.heartbeats
    with redis_faults.full(redis), pytest.raises(Outage):
        beats.beat_runs()
    beats.announce_queues(["stats"])
    assert beats.served(["stats"]) == {"stats"}
    with pytest.raises(Outage, match="only just come back"):
        beats.beat_runs()
    now += site.service.timing.heartbeat_return
    assert not beats.beat_runs()


def test_a_redis_that_may_have_evicted_the_heartbeats_blames_no_process(site, redis):
    cache, beats = site.service.cache, site.service.heartbeats
    with redis_faults.configured(redis, **{"maxmemory": "8mb", "maxmemory-policy": "volatile-ttl"}):
        beats.announce_beat()
        while cache.exists("projections:heartbeat:anyone"):
            cache.set(os.urandom(8), bytes(4000), ex=3600)
        with pytest.raises(Outage, match=r"may have evicted them: it is full"):
            beats.beat_runs()


def test_a_wake_up_is_merged_while_its_task_waits_and_sent_again_once_that_is_lost(site):
    broker, flag = site.service.broker, "projections:queued:stats 0"

    def queued_after_wake():
        site.service.wake([project_lane("stats", 0)])
        return broker.llen(queue_key("stats"))

    assert queued_after_wake() == 1
    assert queued_after_wake() == 1
    broker.delete(queue_key("stats"))
    assert queued_after_wake() == 1
    broker.delete(queue_key("stats"))
    broker.delete(flag)
    site.service.wake([project_lane("stats", 0, delay=600)])
    broker.delete(queue_key("stats"))  # A worker holds a task until it is due.
    assert queued_after_wake() == 0


@pytest.mark.parametrize(
    "refusal",
    REFUSALS,
)
def test_a_worker_projects_through_a_refusal_and_then_consumes_again(site, redis, trail, refusal):
    worker = site.worker("trail", concurrency=1)
    with refusal(redis):
        site.append(events := flow())
        until(lambda: trail.applied() == trails(events) and REFUSALS[refusal] in worker.log.read_text())
    until_it_consumes(redis)
    lines = [json.loads(line) for line in worker.log.read_text().splitlines()]
    assert any(REFUSALS[refusal] in line["message"] for line in lines)
    assert redis.password not in str(lines)


def test_without_redis_the_runner_retries_and_rebuilds_for_its_own_queues(site, redis, trail):
    trail.deploy(retry=RetryPolicy(1000, 0.01, 0.01))
    _, events = site.worker("trail", concurrency=1), flow()
    trail.break_on(events[7])
    with redis_faults.full(redis):
        site.append(events)
        until(trail.parked)
        trail.fix()
        until(lambda: trail.applied() == trails(events))
        site.sql("UPDATE trail SET mark = 'old'")
        rebuild_jobs.request(site.service, ["trail"])
        until(lambda: not site.rows("trail", mark="old"))
        assert site.rows("user_progress_view") == []  # It is not this worker's.
    site.append(later := flow())
    until(lambda: trail.applied() == trails(events + later))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_without_redis_the_runner_is_replaced_when_it_dies_and_ends_with_its_worker(site, redis, trail, ending):
    worker, events = site.worker("trail", concurrency=1), flow()
    pool = children(worker) - {first := runner_of(worker)}
    with redis_faults.stopped(redis):
        first.kill()
        first.wait()
        site.append(events)
        until(lambda: trail.applied() == trails(events))
        [second] = children(worker) - pool
        os.kill(worker.pid, ending)
        until(lambda: not worker.running and not alive([second]))


def test_a_worker_that_cannot_consume_says_why_projects_meanwhile_and_recovers(site, redis, trail):
    broker = site.service.broker

    def until_status_says(cause):
        until(lambda: f"a worker of trail could not take tasks: {cause}" in site.cli("status").stdout)

    def allow(*rules):
        broker.execute_command("ACL", "SETUSER", "worker", "on", ">secret", "~projections:*", "+@all", *rules)

    allow("resetchannels")
    url = f"redis://worker:secret@127.0.0.1:{redis.port}/0"
    worker = site.start(
        "worker", *CELERY, "worker", "-c", "1", "-Q", "trail", REDIS_URL=url, TIMING__HEARTBEAT_SILENCE=1
    )
    until_status_says("Redis refuses a command: ")
    broker.hset(queue_key("trail"), "not", "a list")
    allow("allchannels")
    until_status_says(cause := "another program has written projections:celery:trail in Redis")
    until(lambda: reasons(site.service, "could not take tasks"))
    site.append(events := flow())
    until(lambda: trail.applied() == trails(events))
    assert cause in worker.log.read_text()

    broker.delete(queue_key("trail"))
    broker.lpush(queue_key("trail"), "no JSON", "{}")
    until_it_consumes(redis)
    until(lambda: not site.service.heartbeats.faults(["trail"]))


def test_a_worker_that_starts_finds_the_work_that_nobody_woke_it_for(site, trail):
    site.append(events := flow())
    site.service.broker.flushall()
    site.worker("trail", concurrency=1)
    until(lambda: trail.applied() == trails(events))
