"""The service on a Redis that it shares with an app, and with that app's own Celery."""

import re
import sys
from contextlib import closing

import pytest
from redis import Redis

from tests import other_app
from tests.events import recalled
from tests.redis_names import client_as_documented, documented
from tests.site import PATIENCE_SECONDS, until
from tests.workers.test_flower import started
from workers.local.stack.stack import CELERY

pytestmark = pytest.mark.slow

LOGIN = "operator", "secret"


def workers_of(app):
    """A pooled connection would stay in a BRPOP, whose answer a later test's forked process would wait for."""
    with app.connection_for_write() as connection:
        return until(app.control.inspect(connection=connection).ping).keys()


def test_the_service_and_another_celery_app_neither_see_nor_affect_each_other(site):
    url, redis = site.variables["REDIS_URL"], site.service.cache
    redis.hset("sessions", "ann", "signed in")
    theirs = other_app.connect(url)
    running = theirs.send_task("theirs.long", queue="maintenance")
    command = "-m", "celery", "-A", "tests.other_app", "worker", "-c", "1", "-n", "theirs@test", "-Q", "maintenance"
    site.start("theirs", sys.executable, *command, "--without-mingle")
    until(lambda: redis.get("starts"))
    [(held, since)] = redis.zrange("unacked_index", 0, -1, withscores=True)
    redis.zadd("unacked_index", {held: since - 1800})  # Past our visibility timeout, and within theirs.
    for queue in other_app.QUEUES[1:] * 3:
        theirs.send_task("theirs.long", queue=queue, ignore_result=True)

    _, flower = started(site, API_TOKEN=LOGIN[1])
    flower.auth = LOGIN
    site.append([recalled("ann")])
    lengths = {one["name"]: one["messages"] for one in flower.get("/api/queues/length").json()["active_queues"]}
    assert (lengths["stats"], lengths["cache"]) == (1, 0)
    assert "no worker serves: catalog, progress, sessions, stats" in site.cli("status").stdout
    assert f"Purged {sum(lengths.values())} messages" in site.run("purge", "-f", program=CELERY).stdout

    site.worker(concurrency=1)
    site.cli("wait")
    with client_as_documented(url) as ours:
        replay = ours.send_task("projections.replay", kwargs={"user_id": "ann"}, queue="maintenance")
        assert replay.get(timeout=PATIENCE_SECONDS)["ordering_key"] == "user:ann"
        assert workers_of(ours) == {"worker-2@test"}
    assert workers_of(theirs) == {"theirs@test"}
    redis.rpush("finish", "user:ann")
    assert running.get(timeout=PATIENCE_SECONDS) == "user:ann"
    site.cli("erase", "ann", "--yes")

    assert until(lambda: flower.get("/api/workers").json()).keys() == {"worker-2@test"}
    assert running.id not in flower.get("/api/tasks").json()
    assert theirs.backend.get_task_meta(running.id, cache=False)["result"] == "user:ann"
    until(lambda: not redis.exists("unacked", "maintenance"))
    assert (redis.get("starts"), redis.hgetall("sessions")) == (b"1", {b"ann": b"signed in"})
    assert [redis.llen(queue) for queue in other_app.QUEUES[1:]] == [3, 3, 3]


def names_in(redis, commands):
    """The keys, channels and patterns of channels that the commands name."""
    for name, *arguments in commands:
        if name.upper().endswith(("PUBLISH", "SUBSCRIBE")):
            yield from arguments[: 1 if name.upper() == "PUBLISH" else None]
        elif arguments and name.upper() not in ("HELLO", "AUTH", "CLIENT", "PING", "SCAN", "INFO", "SCRIPT"):
            yield from redis.command_getkeys(name, *arguments)


def commands_during(monitor, redis):
    redis.echo("the end")
    while not (line := monitor.connection.read_response().decode()).endswith('"the end"'):
        yield tuple(word[:200] for word in re.findall(r'"((?:[^"\\]|\\.)*)"', line))


def test_every_key_and_channel_of_a_whole_flow_is_documented(site, trail, redis_server):
    redis = site.service.cache
    redis.mset({"user_progress:ann": 1, "due_items:ann:1": 1})
    with closing(Redis.from_url(redis_server.url, protocol=2)) as watching, watching.monitor() as monitor:
        processes = [site.beat(), started(site, API_TOKEN=LOGIN[1]), site.worker()]
        processes[1], flower = processes[1]
        trail.break_on(bad := recalled("bo"))
        site.append([recalled("ann"), bad])
        until(trail.parked)
        trail.fix()
        site.cli("replay", "--user", "bo")
        site.cli("wait")
        until(lambda: flower.get("/api/workers", auth=LOGIN).json() and not redis.keys("*:ann*"))
        flower.get("/api/queues/length", auth=LOGIN).raise_for_status()
        site.cli("erase", "bo", "--yes")
        site.cli("status")
        for process in processes:
            process.stop()
        commands = set(commands_during(monitor, redis))

    changing = [command for command in commands if command[0] not in ("KEYS", "LRANGE")]
    names = {*names_in(redis, changing), *(key.decode() for key in redis.scan_iter())}
    cached = {name for name in names if name.startswith(("user_progress:", "due_items:"))}
    assert {"user_progress:ann", "due_items:ann:1"} <= cached
    assert [name for name in names - cached if not documented(name)] == []
    for part in ("unacked_mutex", "pidbox", "celeryev", "celery-task-meta-", "_kombu.binding.", "rows", "beat"):
        assert any(part in name for name in names), part
    assert {command[1] for command in commands if command[0] == "LRANGE" and not documented(command[1])} <= {
        "maintenance",
        "bigquery",
    }
