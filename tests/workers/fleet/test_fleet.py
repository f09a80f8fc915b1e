"""Real Celery workers and beat: deadly events, deploys, the Celery command line, and Redis going away."""

import json
import os
import signal

import psutil
import pytest

from models import RetryPolicy
from tests.events import recalled
from tests.site import runner_of, until
from tests.timing import SOON_AFTER_THE_TIME_LIMIT
from tests.trail import Deployment, trails
from workers.local.stack.servers import Redis
from workers.local.stack.stack import CELERY

pytestmark = pytest.mark.slow


def flow(count, users=20):
    return [recalled(f"user {number % users}") for number in range(count)]


def pool_of(worker):
    return psutil.Process(worker.pid).children()


def test_workers_consume_again_after_redis_restarts(site, tmp_path):
    redis = Redis(tmp_path / "redis")
    site.children.append(redis)
    redis.start()
    site.configure(REDIS_URL=redis.url)
    trail = Deployment(site).deploy()
    worker, events = site.worker("trail", TIMING__RUNNER_LEASE=1), []
    runner_of(worker).suspend()  # It would need no task.

    for losses in (1, 2):
        redis.kill()
        until(lambda losses=losses: worker.log.read_text().count("Connection to broker lost") >= losses)
        redis.start()
        until(lambda: site.service.heartbeats.served(["trail"]))
        site.append(batch := flow(30))
        events += batch
        until(lambda sent=events: trail.applied() == trails(sent))
    assert redis.password not in worker.log.read_text()


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("kill", "WorkerLost"),
        ("exit", "WorkerLost"),
        ("hang", "TimedOut"),
        ("hang in C", "WorkerLost"),
        ("kill while writing", "WorkerLost"),
    ],
)
def test_an_event_that_kills_or_hangs_its_worker_parks_one_user(site, trail, fault, error):
    if "hang" in fault:
        site.configure(**SOON_AFTER_THE_TIME_LIMIT)
    trail.deploy(
        time_limit=1 if "hang" in fault else 60, retry=RetryPolicy(0 if fault == "hang in C" else 1, 0.01, 0.01)
    )
    events = flow(200)
    trail.break_on(events[105], fault)
    site.worker("trail")
    site.append(events)

    [letter] = until(trail.letters)
    expected = trails(events) | {"user 5": trails(events[:105])["user 5"]}
    until(lambda: trail.applied() == expected)
    assert (letter["event_id"], letter["error"].split(":")[0]) == (events[105]["event_id"], error)

    trail.fix()
    assert [one["outcome"] for one in site.json("dlq", "retry", "--all")] == ["released"]
    assert trail.applied() == trails(events)


def test_a_frozen_worker_is_cut_off_and_counts_nothing_when_it_thaws(site, trail):
    trail.deploy(time_limit=1, lanes=1)
    events = flow(40)
    trail.break_on(events[10], "freeze")
    site.append(events)  # First, so that a task meets them. A frozen runner would be killed, and never thaw.
    worker = site.worker("trail", FROZEN_AFTER_SECONDS=1, **SOON_AFTER_THE_TIME_LIMIT)
    [frozen] = until(lambda: [one for one in pool_of(worker) if one.status() == psutil.STATUS_STOPPED])
    trail.fix()
    site.beat()

    until(lambda: trail.applied() == trails(events))
    os.kill(frozen.pid, signal.SIGCONT)
    site.append(later := flow(40))
    until(lambda: trail.applied() == trails(events + later))
    assert trail.letters() == []


def test_a_rebuild_goes_on_after_an_event_kills_its_worker(site, trail):
    trail.deploy(retry=RetryPolicy(0))
    site.append(events := flow(100))
    site.project()
    site.sql("UPDATE trail SET mark = 'old'")
    trail.break_on(events[7], "kill")
    site.worker("trail")

    [ended] = site.json("rebuild", "trail", "--batch-size", 20, status=1)

    assert (ended["state"], ended["keys"], ended["keys_failed"]) == ("done", 20, 1)
    assert site.sql("SELECT user_id FROM trail WHERE mark = 'old'") == [("user 7",)]
    assert trail.applied() == trails(events)


def test_the_sampled_verify_parks_a_key_whose_applied_event_starts_to_kill(site, trail):
    trail.deploy(retry=RetryPolicy(0))
    site.append(events := flow(100))
    site.project()
    trail.break_on(events[7], "kill")
    worker = site.worker("trail")
    site.beat(VERIFY_INTERVAL_SECONDS=0.2)

    [letter] = until(trail.letters)
    until(lambda: worker.log.read_text().count("exited with 'signal 9") >= 3)
    sampled = site.service.broker.info("commandstats")["cmdstat_hdel"]["calls"]
    until(lambda: site.service.broker.info("commandstats")["cmdstat_hdel"]["calls"] > sampled + 20)

    assert letter["event_id"] == events[7]["event_id"]
    assert worker.log.read_text().count("exited with 'signal 9") == 3  # Unexplained, located, and tried alone.
    assert "trail: 1 parked" in site.cli("status").stdout


def test_the_whole_night_of_a_bad_deploy(site, trail):
    def state():
        return next(one for one in site.json("status")["projectors"] if one["name"] == "trail")

    site.configure(MAX_PARKED_KEYS=5)
    site.append(events := flow(40))
    site.project()
    good = site.variables["PROJECTOR_MODULES"]
    site.beat()
    site.worker("trail")

    trail.deploy(mark="bad", version=2)
    trail.break_release("bad")
    bad = site.worker("trail", TIMING__HEARTBEAT_SILENCE=2)
    until(lambda: state()["state"] == "paused_at_cap" and state()["shut_out"])
    site.append(meanwhile := flow(40, users=30))

    bad.stop()
    site.configure(PROJECTOR_MODULES=good)
    until(lambda: "rebuild trail --adopt" in site.cli("status").stdout)
    site.cli("rebuild", "trail", "--adopt", status=None)
    site.cli("dlq", "retry", "--all")
    site.cli("resume", "trail")

    until(lambda: trail.applied() == trails(events + meanwhile))
    assert [state()[name] for name in ("state", "version", "parked", "shut_out")] == ["running", 1, 0, None]
    site.cli("verify", "trail")


def test_the_celery_command_line_replays_and_runs_every_operator_command(site, trail):
    events = flow(40)
    trail.break_on(events[0])
    trail.break_on(events[1])
    site.append([*events, events[2] | {"recall_quality": 0}])
    trail.exhaust_retries()
    trail.fix()
    site.worker()

    task_id = site.run("call", "projections.replay", "--kwargs", '{"user_id": "user 0"}', program=CELERY).stdout.strip()
    assert "'outcome': 'released'" in site.run("result", task_id, program=CELERY).stdout
    assert 0 < site.service.cache.ttl(f"projections:celery:celery-task-meta-{task_id}") <= 86_400
    conflict, letter = json.loads(site.run("projections", "dlq", "list", "--json", program=CELERY).stdout)

    assert "is a conflict" in site.cli("dlq", "retry", conflict["id"], status=1).stdout
    assert [one["outcome"] for one in site.json("dlq", "discard", conflict["id"], letter["id"])] == [
        "closed",
        "released",
    ]
    assert trail.applied() == trails(events[:1] + events[2:])
    assert "no user 'nobody'" in site.cli("replay", "--user", "nobody", status=1).stderr
    assert site.cli("lanes", "trail", 3).stdout == "trail has 3 lanes\n"


def test_a_worker_that_cannot_work_says_why_and_exits(site):
    assert "there is no queue stat;" in site.run("worker", "-Q", "stat", program=CELERY, status=1).stderr
    said = site.run("worker", program=CELERY, status=1, DAY_STARTS_AT=4).stderr
    assert "takes a rebuild" in said
    assert "Traceback" not in said


def test_a_retired_projector_s_letters_can_be_discarded_and_hold_up_no_others(site, trail):
    trail.break_on(bad := recalled())
    site.append([bad, bad | {"recall_quality": 0}])
    trail.exhaust_retries()
    site.configure(PROJECTOR_MODULES="")
    site.worker("maintenance", concurrency=1)
    [retried] = site.json("dlq", "retry", "--all", status=1)
    assert "no worker serves the queue trail" in retried["error"]
    assert [one["outcome"] for one in site.json("dlq", "discard", "--all")] == ["closed", "closed"]
