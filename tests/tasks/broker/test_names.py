import re
from contextlib import closing
from dataclasses import replace

import pytest
from redis import ResponseError

from tasks.broker.names import forget_processes, queue_key
from tasks.db.errors import Outage
from tasks.journal.append_signal import Tail
from tasks.runtime.wakeups import APPENDED, MERGE_HEADER
from tests import other_app, redis_faults
from tests.events import recalled
from tests.readings import notes, reasons
from tests.redis_names import NAMES
from tests.site import ROOT, until
from workers.fleet import faults
from workers.local.stack.stack import CELERY


def test_every_name_in_the_source_is_documented():
    source = "".join(path.read_text() for folder in ("tasks", "workers") for path in (ROOT / folder).rglob("*.py"))
    stems = set(re.findall(r'"(projections:[\w:-]+)', source))
    assert "projections:troubles" in stems
    assert [stem for stem in stems if not any(name.startswith(stem) for name in NAMES)] == []


def test_a_deployment_on_another_database_of_the_server_hears_no_signal(site):
    other = site.connect(CELERY_BROKER_URL=site.variables["REDIS_URL"].removesuffix("0") + "1")
    with closing(Tail(other.broker)) as tail:
        tail.wait()
        site.append([recalled()])
        other.wake([replace(APPENDED, arguments={"data": "its own"})])
        assert until(tail.wait) == [b"its own"]


def test_a_command_that_was_sent_without_the_prefix_is_reported(site):
    site.service.cache.set("bigquery", "the app's own")
    with other_app.connect(site.variables["REDIS_URL"]) as client:
        client.send_task("theirs.long", queue="maintenance", ignore_result=True)
        client.send_task("projections.maintain", queue="maintenance", ignore_result=True, headers={MERGE_HEADER: None})
        assert site.json("status")["queues"] == []
        client.send_task("projections.erase", kwargs={"user_id": "ann"}, queue="maintenance", ignore_result=True)
    [note] = notes(site.service, "commands wait in the Redis key maintenance")
    assert note in site.cli("status").stdout
    assert site.service.cache.llen("maintenance") == 3


def test_a_worker_s_fault_replaces_the_advice_to_start_one_and_shows_beside_a_healthy_worker(site):
    heartbeats, queues = site.service.heartbeats, site.service.registry.queues
    site.append([recalled("ann")])
    site.service.broker.set(queue_key("cache"), "no list")
    heartbeats.announce_fault(queues, "the cause")
    [reason] = reasons(site.service, "a worker of")
    assert all("could not take tasks: the cause" in said for said in (reason, site.cli("status").stdout))
    assert not reasons(site.service, "celery -A workers worker")
    for command in (["wait", "--timeout", 0], ["replay", "--user", "ann"]):
        assert "could not take tasks, and `projections status` says why" in site.cli(*command, status=1).stderr
    heartbeats.announce_queues(queues)
    assert reasons(site.service, "a worker of") == [reason] and "the cause" in site.cli("status").stdout


def test_a_refusal_names_an_old_redis_and_quotes_no_task(site, redis_server, monkeypatch):
    error = ResponseError("Command # 2 (HSET unacked ann) of pipeline caused error: syntax error")
    assert faults.refusal(site.service, [], error) == "Redis refuses a command: syntax error"
    with redis_faults.full(redis_server):
        assert faults.refusal(site.service, [], error) is None
    monkeypatch.setattr(site.service.broker, "info", lambda _: {"redis_version": "6.0.16"})
    assert faults.refusal(site.service, [], error) == "Redis is version 6.0.16, and 6.2 or later is needed"


def test_a_broker_that_workers_of_another_database_use_gets_no_worker_and_no_command(site, new_site):
    staging = new_site()
    site.take_over()
    site.service.heartbeats.announce_queues(site.service.registry.queues)
    site.take_over()

    with pytest.raises(Outage, match="workers of another PostgreSQL database"):
        staging.take_over()
    refused = staging.cli("replay", "--user", "ann", status=1)
    assert "its own CELERY_BROKER_URL" in refused.stderr
    assert not site.service.broker.exists(queue_key("maintenance"))

    forget_processes(site.service.broker)
    staging.take_over()


@pytest.mark.slow
def test_a_worker_waits_until_the_workers_of_another_database_have_left_the_broker(site, new_site):
    first = site.worker("stats", concurrency=1)
    second = new_site().start("worker", *CELERY, "worker", "-c", "1", "-Q", "stats", "-n", "second@test")
    until(lambda: "workers of another PostgreSQL database" in second.log.read_text())
    assert "second@test ready" not in second.log.read_text()
    first.stop()
    until(lambda: "second@test ready" in second.log.read_text())
