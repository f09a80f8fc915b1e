"""The whole service behind a real PgBouncer in transaction mode, whose pool has a single connection."""

import os
import shutil
from urllib.parse import urlsplit

import pytest

from models import RetryPolicy
from tasks.db.prepared import Frequent
from tests.events import created, recalled
from tests.site import until
from tests.trail import trails
from workers.local.stack.ports import free_port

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


def test_lanes_retries_rebuilds_and_commands_need_only_one_connection(site, trail, pooled):
    trail.deploy(retry=RetryPolicy(1, 0.01, 0.01))
    pooled()
    events = [recalled(f"user {number % 20}") for number in range(200)]
    trail.break_on(events[105], "kill")
    site.cli("migrate")
    site.worker(concurrency=4)
    site.beat(VERIFY_INTERVAL_SECONDS=1)
    site.append([created(), *events])

    until(trail.letters)
    trail.fix()
    assert [one["outcome"] for one in site.json("dlq", "retry", "--all")] == ["released"]
    site.cli("rebuild", "trail")
    site.cli("lanes", "trail", 3)
    site.cli("erase", "user 0", "--yes")
    site.cli("wait")
    site.cli("verify")

    assert trail.applied() == trails(event for event in events if event["user_id"] != "user 0")
    assert site.sql("SELECT * FROM pg_locks WHERE locktype = 'advisory' AND NOT granted") == []


def test_no_statement_is_prepared_in_a_session_that_clients_share(site, pooled):
    pooled()
    for client in (site.connect(), site.connect()):
        with client.database.transaction() as tx:
            assert [tx.value(Frequent("SELECT %s::int"), [number]) for number in range(20)] == list(range(20))
            assert tx.value("SELECT count(*) FROM pg_prepared_statements") == 0
