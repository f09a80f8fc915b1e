"""The service as in production, with two workers, and doubles for Google's services. All of it is on loopback.

Nothing supervises the processes: a fault starts again what it killed, and any other exit fails the run.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from chaos import Failed
from tasks.bigquery import admin
from tasks.errors import Outage
from tasks.migrations import migrate
from tasks.pubsub.admin import set_up
from tasks.pubsub.client import PubSub
from tasks.service import Service
from tasks.settings import Settings
from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.pubsub import PubSubDouble
from workers.bootstrap import connect
from workers.stack.child import Child
from workers.stack.environment import child_environment
from workers.stack.servers import Postgres, Redis
from workers.stack.stack import CELERY, PROJECTIONS

STUCK_SECONDS = 120
_WORKER = (*CELERY, "worker", "--concurrency=2", "--without-gossip", "--without-mingle")
_COMMANDS = {
    "worker-1": (*_WORKER, "--hostname=worker-1@chaos"),
    "worker-2": (*_WORKER, "--hostname=worker-2@chaos"),
    "beat": (*CELERY, "beat"),
    "bridge": (*PROJECTIONS, "bridge"),
}
# Only BigQuery's waits are shortened. Every timeout that recovery depends on keeps its default.
_BIGQUERY: dict[str, Any] = {
    "bq_sync_enabled": True,
    "bq_sync_project_id": "chaos",
    "bq_sync_batch_size": 500,
    "bq_sync_interval_seconds": 1,
    "bq_sync_retry_seconds": 0.05,
}


@dataclass
class Rig:
    folder: Path
    postgres: Postgres
    redis: Redis
    pubsub: PubSubDouble
    bigquery: BigQueryDouble
    service: Service
    processes: dict[str, Child]
    threads: ThreadPoolExecutor
    over: bool = False
    jobs: list[Future[Any]] = field(default_factory=list)

    def in_background(self, job: Callable[[], object]) -> Future[Any]:
        """A job must end once `over` is set. If it raises, the next `check` does."""
        self.jobs.append(self.threads.submit(job))
        return self.jobs[-1]

    def check(self) -> None:
        for job in self.jobs:
            if job.done():
                job.result()
        for child in (self.postgres, self.redis, *self.processes.values()):
            if not child.running:
                raise Failed(child.obituary())

    def wait_out(self, obstacle: Callable[[], str | None], seconds: float = STUCK_SECONDS) -> None:
        """Until `obstacle` names none."""
        deadline = monotonic() + seconds
        while True:
            self.check()
            try:
                found = obstacle()
            except Outage as outage:
                found = str(outage)
            if not found:
                return
            if monotonic() > deadline:
                raise Failed(f"stuck for {seconds:.0f} s: {found}")
            sleep(0.2)

    def insist(self, request: Callable[[], object]) -> None:
        """As any client would through an outage."""
        while not self.over:
            with suppress(Outage):
                request()
                return
            sleep(0.1)


@contextmanager
def running(folder: Path) -> Iterator[Rig]:
    for name in [name for name in os.environ if name.lower() in Settings.model_fields or name.startswith("CELERY_")]:
        del os.environ[name]  # It might point at something real.
    os.environ |= {"NO_GCE_CHECK": "true", "GRPC_VERBOSITY": "ERROR"}
    with ExitStack() as cleanup:
        threads = cleanup.enter_context(ThreadPoolExecutor(16))
        postgres, redis = Postgres(folder / "postgres"), Redis(folder / "redis")
        for server in (postgres, redis):
            cleanup.callback(server.stop)
            server.start()
        pubsub, bigquery = cleanup.enter_context(PubSubDouble()), cleanup.enter_context(BigQueryDouble())
        servers: dict[str, Any] = {"database_url": postgres.url, "redis_url": redis.url, "projections_data_dir": folder}
        google = {
            "pubsub_project_id": "chaos",
            "pubsub_emulator_host": pubsub.host,
            "bq_sync_api_endpoint": bigquery.url,
        }
        service = connect(Settings(**servers | google | _BIGQUERY))
        _set_up(service)
        environment = child_environment(
            service.settings, os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}
        )
        processes = {name: Child(name, folder / "run", line, environment) for name, line in _COMMANDS.items()}
        for child in processes.values():
            cleanup.callback(child.kill)
            child.launch()
        rig = Rig(folder, postgres, redis, pubsub, bigquery, service, processes, threads)
        cleanup.callback(setattr, rig, "over", True)
        yield rig


def _set_up(service: Service) -> None:
    migrate(service)
    list(admin.set_up(service))
    with PubSub(service.settings) as client:
        set_up(client)
