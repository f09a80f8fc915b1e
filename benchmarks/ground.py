"""The benchmarks' servers: PostgreSQL and Redis as `projections up` configures them, with a new database per run."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg2

from tasks.deploy.migrate import migrate
from tasks.runtime.service import Service
from workers.bootstrap import connect
from workers.local.stack.servers import Postgres, Redis
from workers.local.stack.stack import PROJECTIONS, WEB, Stack
from workers.settings import Settings, is_setting

ROOT = Path(__file__).parent.parent


@dataclass
class Ground:
    folder: Path
    postgres: Postgres
    redis: Redis

    def settings(self, **changes: Any) -> Settings:
        url = f"{self.postgres.url.rpartition('/')[0]}/measured"
        return Settings(
            database_url=url, redis_url=self.redis.url, projections_data_dir=self.folder / "stack", **changes
        )

    @contextmanager
    def empty(self, template: str = "template1", **changes: Any) -> Iterator[Service]:
        """A migrated database, with none of the service's processes running."""
        self._administer(
            "DROP DATABASE IF EXISTS measured WITH (FORCE)", f"CREATE DATABASE measured TEMPLATE {template}"
        )
        service = connect(self.settings(**changes))
        with closing(service.database):
            service.cache.flushall()
            migrate(service)
            self._administer("CHECKPOINT")
            yield service

    @contextmanager
    def running(self, without: tuple[str, ...] = WEB, **changes: Any) -> Iterator[Stack]:
        """Run the service on empty tables. By default it has the default settings, and neither the API nor Flower."""
        inherited = os.environ | {"PYTHONPATH": str(ROOT)}
        with self.empty(**changes), Stack(self.settings(**changes), without=without, inherited=inherited) as stack:
            yield stack

    def preload(self, file: Path) -> None:
        """Ingest the file, and keep the resulting database as the template for `preloaded`."""
        with self.running() as stack:
            command(stack, "ingest", file, "--wait")
        self._administer("DROP DATABASE IF EXISTS preloaded", "ALTER DATABASE measured RENAME TO preloaded")

    def preloaded(self) -> AbstractContextManager[Service]:
        return self.empty("preloaded")

    def vacuum(self) -> None:
        """After a load, or autovacuum would do it during the first measurements."""
        self._administer("VACUUM ANALYZE", url=self.settings().database)

    def _administer(self, *statements: str, url: str | None = None) -> None:
        with closing(psycopg2.connect(url or self.postgres.url)) as connection:
            connection.autocommit = True
            for statement in statements:
                connection.cursor().execute(statement)


@contextmanager
def ground() -> Iterator[Ground]:
    for name in [name for name in os.environ if is_setting(name) or name.startswith("BQ_SYNC")]:
        del os.environ[name]
    os.environ["NO_GCE_CHECK"] = "true"
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="projections-bench-")))
        found = Ground(folder, Postgres(folder / "postgres"), Redis(folder / "redis"))
        for server in (found.postgres, found.redis):
            cleanup.callback(server.stop)
            server.start()
        yield found


def command(stack: Stack, *arguments: object) -> None:
    """Run `projections ...` as a user would, including its startup. The command must succeed."""
    line = [*PROJECTIONS, *map(str, arguments)]
    done = subprocess.run(line, env=stack.environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"projections {arguments[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
