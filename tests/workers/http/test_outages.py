"""A whole stack, each part of which stops in turn. /health must name the cause, and recover."""

import json
import re
import subprocess
import sys
from contextlib import closing, contextmanager

import psutil
import pytest
from playwright.sync_api import expect

from tests.events import recalled
from tests.site import ROOT, Site, until
from tests.timing import TIMING
from tests.workers.http.browsing import CHROMIUM, chromium, signed_in
from tests.workers.http.serving import TOKEN, answer, client, listening, refusal, serving
from workers.local.stack.stack import WORKER, Stack
from workers.settings import Settings

pytestmark = pytest.mark.slow

OTHER_QUEUES = ("catalog", "progress", "sessions", "maintenance", "cache", "bigquery")
PUBSUB = """
import json, sys
from tasks.pubsub import admin
from tests.doubles.pubsub_fixtures import Project, PubSubDouble

with PubSubDouble() as double, Project(double.host) as project:
    admin.set_up(project)
    print(json.dumps({name.lower(): value for name, value in project.env.items()}), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def pubsub():
    """In a process of its own: a fork beside a busy gRPC server can crash, and PostgreSQL is restarted by one."""
    with subprocess.Popen(
        [sys.executable, "-c", PUBSUB], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as double:
        yield json.loads(double.stdout.readline())


@pytest.fixture(scope="module")
def stack(tmp_path_factory, pubsub):
    queues = {"worker": ",".join(OTHER_QUEUES), "stats": "stats"}
    workers = {name: (*WORKER, "-n", f"{name}@%h", "-Q", own) for name, own in queues.items()}
    own = {"projections_data_dir": tmp_path_factory.mktemp("stack"), "metrics_port": 0, "api_token": TOKEN}
    settings = Settings(
        **pubsub, **own, worker_count=1, flush_interval_seconds=1, cache_invalidation=False, timing=TIMING
    )
    with Stack(settings, without=["flower"], extra=workers, drain_seconds=0) as stack:
        yield stack


@pytest.fixture
def api(stack):
    with client(stack.urls["api"]) as api:
        health_once(api, lambda found: found["status"] == "healthy")
        yield api


def health(api):
    response = api.get("/health")
    assert response.status_code == (503 if response.json()["status"] == "unhealthy" else 200)
    return response.json()


def health_once(api, condition):
    return until(lambda: condition(found := health(api)) and found)


def naming(api, cause):
    return health_once(api, lambda found: any(cause in reason for reason in found["reasons"]))


def recovers(api):
    position = answer(api.post("/api/events", json=recalled()))["position"]
    answer(api.get("/api/wait", params={"position": position, "timeout": 60}))
    found = health_once(api, lambda found: found["status"] == "healthy")
    assert (found["reasons"], found["lag_seconds"], found["pending_events"]) == ([], 0, 0)
    assert found["subscription_connected"] and found["database_connected"] and found["redis_connected"]


@contextmanager
def killed(stack, name):
    with (child := stack.children[name]).lock:
        child.kill()
        yield
        child.launch()


@contextmanager
def frozen(stack, name):
    (root := psutil.Process(stack.children[name].pid)).suspend()
    processes = [root, *root.children(recursive=True)]
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            process.resume()


def skip_the_silence(stack, *keys):
    """Move a dead process's last word back by as long as it counts. One that lived would speak again."""
    broker = stack.service.broker
    for key in (f"projections:heartbeat:{key}" for key in keys):
        assert broker.ttl(key) != -1, "it would never expire"
        broker.pexpire(key, broker.pttl(key) - round(stack.service.timing.heartbeat_silence * 1000))


def test_one_queue_s_worker_and_then_all_workers(stack, api):
    with killed(stack, "stats"):
        api.post("/api/events", json=recalled())
        skip_the_silence(stack, "queue:stats")
        health_once(api, lambda found: found["projectors"]["progress"]["pending_events"] == 0)
        found = naming(api, "no worker serves the queue stats")
        assert [name for name, one in found["projectors"].items() if one["status"] != "healthy"] == ["stats"]
        assert (found["status"], found["pending_events"]) == ("degraded", 1)
        assert health(api)["lag_seconds"] > found["lag_seconds"] > 0

        with killed(stack, "worker"):
            skip_the_silence(stack, *(f"queue:{queue}" for queue in OTHER_QUEUES))
            naming(api, "no worker is running")
            stack.service.database.run("UPDATE projection_engine.journal SET received_at = now() - interval '1 hour'")
            assert naming(api, "stats lags by")["status"] == "unhealthy"
            assert api.get("/livez").status_code == 200
    recovers(api)


def test_the_bridge(stack, api):
    with killed(stack, "bridge"):
        stack.service.database.run("UPDATE projection_engine.bridges SET reported_at = now() - interval '1 hour'")
        found = naming(api, "progress-projection has been silent")
        assert (found["status"], found["subscription_connected"]) == ("degraded", False)
    recovers(api)


def test_beat(stack, api):
    with killed(stack, "beat"):
        skip_the_silence(stack, "beat")
        assert naming(api, "beat is not running")["status"] == "degraded"
    recovers(api)


def test_redis(stack, api):
    with killed(stack, "redis"), listening(api, source="journal") as frames:
        position = answer(api.post("/api/events", json=recalled()))["position"]
        found = naming(api, "Redis is not available")
        assert (found["status"], found["redis_connected"], found["position"]) == ("degraded", False, position)
        assert next(frames)["data"]["position"] == position
    recovers(api)


def test_postgresql(stack, api):
    with listening(api, source="journal") as frames:
        with killed(stack, "postgres"):
            found = naming(api, "PostgreSQL is not available")
            assert (found["status"], found["database_connected"], found["lag_seconds"]) == ("unhealthy", False, None)
            assert "PostgreSQL is not available" in refusal(api.post("/api/events", json=recalled()), 503)
            assert "\nprojection_database_connected 0.0\n" in api.get("/metrics").text
            assert api.get("/livez").status_code == 200
        health_once(api, lambda found: found["database_connected"])
        recovers(api)
        assert next(frames)["data"]["position"] == health(api)["position"]


def test_health_answers_while_postgresql_and_redis_hang(stack, api, tmp_path):
    urls = {"DATABASE_URL": stack.service.settings.database, "REDIS_URL": stack.service.settings.broker}
    with (
        closing(Site(tmp_path, **urls)) as site,
        serving(site, TIMING__HEALTH_ANSWER=0.3) as hurried,
        frozen(stack, "postgres"),
        frozen(stack, "redis"),
    ):
        found = health(hurried)
    assert (found["status"], found["database_connected"], found["redis_connected"]) == ("unhealthy", False, False)
    assert found["reasons"] == ["PostgreSQL did not answer within 0.3 s", "Redis did not answer within 0.3 s"]
    recovers(api)


@pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH; .ci/browser installs Debian's")
def test_the_console_names_a_frozen_postgresql_and_is_not_cut_off(stack, api):
    """Loads that hang must leave the browser a connection for asking why."""
    with chromium() as browser, signed_in(browser, api.base_url) as page:
        expect(page.locator("#connections")).to_contain_text("PostgreSQLconnected")
        hanging = set()
        page.on("request", lambda one: re.search(r"/api/(token|status)\?", one.url) or hanging.add(one))
        for ending in ("requestfinished", "requestfailed"):
            page.on(ending, lambda one: hanging.discard(one))
        with frozen(stack, "postgres"):
            expect(page.locator("#reasons")).to_contain_text("PostgreSQL")
            for _ in range(4):
                page.wait_for_event("response", lambda response: "/api/token" in response.url)
            expect(page.locator("#health h1")).to_have_text("Unhealthy")
            assert 0 < len(hanging) <= 3
    recovers(api)


def test_the_server_logs_json_lines_without_secrets_and_stops_when_told(stack, api):
    with (server := stack.children["api"]).lock, listening(api, source="journal"):
        server.ask_to_stop()
        until(lambda: not server.running)
    log = server.log.read_text()
    lines = [json.loads(line) for line in log.splitlines()]
    assert any(line["message"] == f"serving on {stack.urls['api']}" for line in lines)
    assert [line for line in lines if line["severity"] == "ERROR"] == []
    for secret in (TOKEN, stack.children["postgres"].password, stack.children["redis"].password):
        assert secret not in log
