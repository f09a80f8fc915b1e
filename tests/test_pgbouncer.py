"""The whole service behind a real PgBouncer in transaction mode, whose pool has a single connection."""

import json
import os
import shutil
from contextlib import closing
from datetime import UTC, datetime
from urllib.parse import urlsplit

import pytest
from psycopg2.errors import ReadOnlySqlTransaction

from models import RetryPolicy
from tasks.db.database import SecondConnection
from tasks.db.prepared import Frequent
from tests.doubles.bigquery_fixtures import bigquery, stats, sync_variables  # noqa: F401
from tests.doubles.bigquery_rows import differences
from tests.doubles.pubsub_fixtures import pubsub  # noqa: F401
from tests.doubles.receiver import SECRET, Receiver
from tests.events import created, recalled
from tests.recording import commit
from tests.site import until
from tests.trail import trails
from tests.workers.http.serving import answer, listening, serving
from workers.local.stack.ports import free_port
from workers.local.stack.stack import PROJECTIONS

PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
CONFIG = """
[databases]
{name} = host=127.0.0.1 port={server.port} user={server.username} password={server.password}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 1
query_wait_timeout = 60
"""
MODULE = """
from examples.categories import category_badges, in_category, recalls
from examples.difficulty import difficulty
from models import Export, Message, Notify, UserStreak, Webhook

hardest = Export.of(difficulty, "item_difficulty")
hello = Notify("hello", UserStreak, lambda row: [Message("hello", row.user_id)], Webhook({!r}, {!r}), first_delay=0.1)
"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PGBOUNCER, reason="`.ci/pgbouncer` installs PgBouncer")]


@pytest.fixture
def pooled(site):
    """From here on the site's commands and workers go through the pooler. Its `service` stays direct."""
    server, port = urlsplit(url := site.variables["DATABASE_URL"]), free_port()
    (config := site.folder / "pgbouncer.ini").write_text(CONFIG.format(name=server.path[1:], server=server, port=port))
    child = site.start("pgbouncer", PGBOUNCER, *(["--user", "nobody"] if os.geteuid() == 0 else []), str(config))
    until(lambda: not child.running or "process up" in child.log.read_text())
    assert child.running, child.log.read_text()
    return lambda: site.variables.update(DATABASE_URL=url.replace(f":{server.port}/", f":{port}/"))


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def api(site, trail, pooled, bigquery, pubsub, receiver):  # noqa: F811
    """Every role and integration, with a row from before the sync. No timeout ends a session that waits for itself."""
    site.append([created()])
    trail.deploy(retry=RetryPolicy(1, 0.01, 0.01))
    (module := site.folder / "pooled_extras.py").write_text(MODULE.format(receiver.url, SECRET))
    patient = {"FROZEN_AFTER_SECONDS": 3600, "BQ_SYNC_TIMEOUT_SECONDS": 600, "BQ_SYNC_INTERVAL_SECONDS": 0.5}
    modules = f"{site.variables['PROJECTOR_MODULES']},{module}"
    site.configure(PROJECTOR_MODULES=modules, **sync_variables(bigquery), **pubsub.env, **patient)
    pooled()
    for command in ("migrate", "bq setup", "pubsub setup"):
        site.cli(*command.split())
    site.beat(VERIFY_INTERVAL_SECONDS=1)
    site.start("bridge", *PROJECTIONS, "bridge")
    site.worker(concurrency=4)
    with serving(site) as api:
        yield api


def is_synced(site, double):
    exports, database = site.service.registry.exports.values(), site.service.database
    return list(stats(site)) == ["completed"] and not any(
        differences(database, one, double.latest(one.table, *one.key).values()) for one in exports
    )


def erased_in_bigquery(site):
    """Without the wait for requests that may still arrive."""
    return not site.sql("UPDATE projection_engine.bq_erasures SET due_at = now() RETURNING 1")


def test_the_whole_service_needs_only_one_connection(site, trail, api, bigquery, pubsub, receiver):  # noqa: F811
    users = [f"user {number}" for number in range(20)]
    events = [recalled(user, at=datetime.now(UTC).isoformat()) for user in users * 10]
    trail.break_on(events[105], "kill")
    site.service.cache.mset(cached := {"user_progress:user 1": "stale", "due_items:user 1:today": "stale"})
    (file := site.folder / "events.json").write_text(json.dumps(events[:-2]))
    site.cli("publish", file)

    until(lambda: site.rows("projection_engine.dead_letters", published=True))
    [letter] = pubsub.receive("progress-events-dlq-monitoring", 1)
    assert json.loads(letter.data)["event_id"] == events[105]["event_id"]
    trail.fix()
    assert [one["outcome"] for one in site.json("dlq", "retry", "--all")] == ["released"]
    commit(site, events[-2])
    until(lambda: trail.applied() == trails(events[:-1]))
    with listening(api, source="journal") as frames:
        assert answer(api.post("/api/events", json=events[-1]))["accepted"] == 1
        assert next(frames)["data"]["event"]["event_id"] == events[-1]["event_id"]
    site.cli("wait")
    assert answer(api.get("/api/tables/item_difficulty"))["items"][0]["learners"] == len(users)
    assert site.value("SELECT sum(recalls) FROM category_recalls") == len(events)
    until(lambda: set(receiver.bodies) == set(users))
    until(lambda: not site.service.cache.exists(*cached))

    assert answer(api.post("/api/bq-sync/backfill", json={}))["queued"]["item_mapping"] == 1
    site.cli("bq", "flush")
    until(lambda: is_synced(site, bigquery))

    for command in ("rebuild trail category_items", "lanes trail 3", "archive --days 0", "events export"):
        site.cli(*command.split())
    assert "BigQuery still has the rows" in site.cli("erase", "user 0", "--yes", status=1).output
    until(lambda: erased_in_bigquery(site))
    assert {row.get("user_id") for rows in bigquery.rows.values() for row in rows} == {None, *users[1:]}
    site.cli("wait")
    site.cli("verify")
    until(lambda: api.get("/health").json()["status"] == "healthy")

    assert trail.applied() == trails(event for event in events if event["user_id"] != "user 0")
    assert site.sql("SELECT * FROM pg_locks WHERE locktype = 'advisory' AND NOT granted") == []
    for child in site.children:
        assert SecondConnection.__name__ not in (log := child.log.read_text()) and "query_wait_timeout" not in log


def test_no_statement_is_prepared_in_a_session_that_clients_share(site, pooled):
    pooled()
    for client in (site.connect(), site.connect()):
        with client.database.transaction() as tx:
            assert [tx.value(Frequent("SELECT %s::int"), [number]) for number in range(20)] == list(range(20))
            assert tx.value("SELECT count(*) FROM pg_prepared_statements") == 0


def test_the_fence_works_through_the_pooler_and_no_client_inherits_a_declared_format(site, pooled):
    site.append([recalled()])
    pooled()
    site.cli("archive", "--days", 0)
    with closing(site.connect().database.connect()) as older, pytest.raises(ReadOnlySqlTransaction, match="too old"):
        older.cursor().execute("DELETE FROM item_progress_view")
