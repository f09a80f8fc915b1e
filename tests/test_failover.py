"""Real failovers under load: to a synchronous standby of PostgreSQL, and through Redis Sentinel."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from threading import Event

import pytest
import redis

from tasks.db.errors import Outage
from tasks.deploy.migrate import migrate
from tests.databases import administer
from tests.events import recalled
from tests.site import Site, until
from workers.local.stack.ports import free_port
from workers.local.stack.programs import redis_program
from workers.local.stack.servers import Postgres

pytestmark = pytest.mark.slow


@contextmanager
def under_load(site):
    """Gives the events that were acknowledged. As a publisher would, it repeats a batch until that happens."""

    def publish():
        while not over.is_set():
            batch = [recalled(f"u{number}") for number in range(20)]
            until(lambda batch=batch: _appended(site, batch))
            acknowledged.extend(batch)
            over.wait(0.02)

    acknowledged, over = [], Event()
    site.worker()
    site.beat()
    with ThreadPoolExecutor(1) as pool:
        publishing = pool.submit(publish)
        try:
            until(lambda: len(acknowledged) > 400)
            yield
            before = len(acknowledged)
            until(lambda: len(acknowledged) > before + 400)
        finally:
            over.set()
        publishing.result()
    until(lambda: site.cli("wait", "--timeout", 20, status=None).exit_code == 0)
    assert site.value("SELECT sum(total_reviews) FROM user_item_totals") == len(acknowledged)
    site.cli("verify")


def _appended(site, batch):
    with suppress(Outage):
        return site.append(batch)


def test_no_event_is_lost_when_a_synchronous_standby_takes_over(tmp_path, redis_server):
    primary, standby = Postgres(tmp_path / "primary"), Postgres(tmp_path / "standby")
    with ExitStack() as cleanup:
        cleanup.callback(primary.kill)
        primary.start()
        standby._save("password", primary.password)
        backup = [primary.programs / "pg_basebackup", "-R", "--checkpoint=fast", "-D", standby.data, "-d", primary.url]
        subprocess.run(backup, check=True)
        cleanup.callback(standby.stop)
        standby.start()
        administer(primary, "ALTER SYSTEM SET synchronous_standby_names = '*'")
        administer(primary, "SELECT pg_reload_conf()")
        both = primary.url.replace("/postgres", f",127.0.0.1:{standby.port}/postgres?target_session_attrs=read-write")
        site = cleanup.enter_context(
            closing(Site(tmp_path / "site", DATABASE_URL=both, REDIS_URL=f"{redis_server.url[:-1]}3"))
        )
        migrate(site.service)
        until(lambda: site.sql("SELECT sync_state FROM pg_stat_replication") == [("sync",)])
        with under_load(site):
            primary.kill()
            administer(standby, "SELECT pg_promote()")
        assert site.value("SELECT inet_server_port()") == standby.port


def test_no_event_is_lost_and_celery_goes_on_when_sentinel_promotes_a_replica(site):
    first, second, watching = ports = [free_port() for _ in range(3)]
    watch = f"monitor main 127.0.0.1 {first} 1", "auth-pass main pw", "down-after-milliseconds main 500"
    configs = [
        "requirepass pw",
        f"requirepass pw\nmasterauth pw\nreplicaof 127.0.0.1 {first}",
        "\n".join(f"sentinel {one}" for one in watch),
    ]
    servers = []
    for port, config in zip(ports, configs, strict=True):
        (file := site.folder / f"{port}.conf").write_text(f"bind 127.0.0.1\nport {port}\ndir {site.folder}\n{config}\n")
        file.write_text(file.read_text() + "repl-diskless-sync-delay 0\n" * (port != watching))
        servers.append(site.start("redis", str(redis_program()), str(file), *["--sentinel"] * (port == watching)))
        until(lambda: "Ready to accept" in servers[-1].log.read_text() or "+slave" in servers[-1].log.read_text())
    site.configure(REDIS_URL=f"sentinel://:pw@127.0.0.1:{watching}/0?master=main")
    with under_load(site):
        servers[0].kill()
        until(lambda: "+switch-master" in servers[2].log.read_text())
    with redis.Redis("127.0.0.1", second, password="pw") as promoted:
        until(lambda: promoted.exists("projections:heartbeat:queue:maintenance", "projections:heartbeat:beat") == 2)
    assert site.json("replay", "--user", "u1")["ok"]
