import re
from contextlib import closing, suppress
from dataclasses import replace
from unittest import mock

import pytest
from redis import ResponseError

from tasks.broker.heartbeats import Heartbeats
from tasks.broker.names import forget_processes, queue_key
from tasks.db.errors import Outage
from tasks.deploy import registration
from tasks.journal.append_signal import Tail
from tasks.runtime.wakeups import APPENDED, MERGE_HEADER, Work
from tests import other_app, redis_faults
from tests.events import recalled
from tests.readings import notes, reasons
from tests.redis_names import NAMES
from tests.site import ROOT, until
from workers import bootstrap
from workers.fleet import faults, remote_commands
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


def announce_database(service):
    service.heartbeats.announce_database(registration.database_id(service))


def test_a_broker_that_workers_of_another_database_use_gets_no_worker_and_no_command(site, new_site):
    staging = new_site()
    announce_database(site.service)
    site.take_over()

    with pytest.raises(Outage, match="workers of another PostgreSQL database"):
        staging.take_over()
    refused = staging.cli("replay", "--user", "ann", status=1)
    assert "its own CELERY_BROKER_URL" in refused.stderr
    assert not site.service.broker.exists(queue_key("maintenance"))

    forget_processes(site.service.broker)
    staging.take_over()


def test_two_deployments_that_started_together_are_both_refused_until_one_falls_silent(site, new_site):
    staging = new_site()
    for one in (site, staging):
        announce_database(one.service)
    for one in (site, staging):
        assert "its own CELERY_BROKER_URL" in one.cli("replay", "--user", "ann", status=1).stderr

    Heartbeats(site.service.broker, 0.05, 0).announce_database(registration.database_id(staging.service))
    own = {registration.database_id(site.service)}
    until(lambda: announce_database(site.service) or site.service.heartbeats.announced_databases() == own)
    site.take_over()


def test_the_broker_is_checked_once_for_many_commands():
    with mock.patch.object(registration, "check_broker", side_effect=Outage("shared")) as check:
        with mock.patch.object(bootstrap, "service"):
            results = remote_commands.run([Work("projections.replay", "stats", {"dead_letter_id": n}) for n in (1, 2)])
        assert ([*map(str, results)], check.call_count) == (["shared", "shared"], 1)


@pytest.mark.slow
def test_a_running_worker_announces_the_new_cluster_behind_its_url(site):
    site.append([recalled("ann")])
    site.worker(concurrency=1, TIMING__HEARTBEAT_SILENCE=5)
    until(lambda: site.service.broker.keys("projections:heartbeat:database*"))
    site.sql("""
        ALTER FUNCTION pg_control_system RENAME TO before_the_upgrade;
        CREATE FUNCTION pg_catalog.pg_control_system(OUT system_identifier int) LANGUAGE sql AS 'SELECT 1'
    """)

    def is_accepted():
        with suppress(Outage):
            registration.check_broker(site.service)
            return True

    until(is_accepted)
    assert site.service.heartbeats.announced_databases() == {registration.database_id(site.service)}
    site.cli("replay", "--user", "ann")


@pytest.mark.slow
def test_a_worker_waits_until_the_workers_of_another_database_have_left_the_broker(site, new_site):
    first = site.worker("stats", concurrency=1, TIMING__HEARTBEAT_SILENCE=8)
    until(site.service.heartbeats.announced_databases)
    second = new_site().start("worker", *CELERY, "worker", "-c", "1", "-Q", "stats", "-n", "second@test")
    until(lambda: "workers of another PostgreSQL database" in second.log.read_text())
    assert "second@test ready" not in second.log.read_text()
    first.stop()
    until(lambda: "second@test ready" in second.log.read_text())
