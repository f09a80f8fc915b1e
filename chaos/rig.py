"""The service as in production, with two workers, and doubles for Google's services. All of it is on loopback.

Nothing supervises the processes: each fault restarts the processes that it killed, and any other exit fails the run.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from pydantic import SecretStr

from chaos import Failed, reactions
from chaos.proxy import ROOT, Proxy
from examples import categories
from tasks.bigquery import admin
from tasks.db.errors import Outage
from tasks.deploy.migrate import migrate
from tasks.pubsub.admin import set_up
from tasks.pubsub.client import PubSub
from tasks.runtime.service import Service
from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.pubsub import PubSubDouble
from workers.bootstrap import connect
from workers.local.stack.child import Child
from workers.local.stack.environment import child_environment
from workers.local.stack.servers import Postgres, Redis
from workers.local.stack.stack import CELERY, PROJECTIONS
from workers.settings import Settings, is_setting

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
    proxies: dict[str, Proxy]  # By server. The run's own `service` connects directly.
    pubsub: PubSubDouble
    bigquery: BigQueryDouble
    receiver: reactions.FlakyReceiver
    service: Service
    processes: dict[str, Child]
    threads: ThreadPoolExecutor
    over: bool = False
    jobs: list[Future[Any]] = field(default_factory=list)

    def in_background(self, job: Callable[[], object]) -> Future[Any]:
        """Run a job in a thread. It must end once `over` is set. If it raises, the next `check` raises its error."""
        self.jobs.append(self.threads.submit(job))
        return self.jobs[-1]

    def check(self) -> None:
        for job in self.jobs:
            if job.done():
                job.result()
        for child in (self.postgres, self.redis, *self.proxies.values(), *self.processes.values()):
            if not child.running:
                raise Failed(child.exit_report())

    def wait_out(self, obstacle: Callable[[], str | None], seconds: float = STUCK_SECONDS) -> None:
        """Wait until `obstacle()` returns nothing. After `seconds`, fail with the obstacle that it last returned."""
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
        """Retry the request through an outage, as a client would."""
        while not self.over:
            with suppress(Outage):
                request()
                return
            sleep(0.1)


@contextmanager
def running(folder: Path) -> Iterator[Rig]:
    for name in [name for name in os.environ if is_setting(name) or name.startswith("CELERY_")]:
        del os.environ[name]  # The caller's setting might name a real server.
    os.environ |= {"NO_GCE_CHECK": "true", "GRPC_VERBOSITY": "ERROR"}
    with ExitStack() as cleanup:
        threads = cleanup.enter_context(ThreadPoolExecutor(16))
        postgres, redis = Postgres(folder / "postgres"), Redis(folder / "redis")
        proxies = {server.name: Proxy(server) for server in (postgres, redis)}
        for server in (postgres, redis, *proxies.values()):
            cleanup.callback(server.stop)
            server.start()
        pubsub, bigquery = cleanup.enter_context(PubSubDouble()), cleanup.enter_context(BigQueryDouble())
        servers: dict[str, Any] = {"database_url": postgres.url, "redis_url": redis.url, "projections_data_dir": folder}
        google = {
            "pubsub_project_id": "chaos",
            "pubsub_emulator_host": pubsub.host,
            "bq_sync_api_endpoint": bigquery.url,
        }
        os.environ[reactions.URL] = (receiver := cleanup.enter_context(reactions.FlakyReceiver())).url
        modules = [reactions.__name__, categories.__name__]
        own = {"projector_modules": modules, "history_after_days": 36_500}  # The feed starts in 2001.
        service = connect(Settings(**servers | google | _BIGQUERY | own))
        _set_up(service)
        proxied = {"database_url": SecretStr(proxies["postgres"].url), "redis_url": SecretStr(proxies["redis"].url)}
        environment = child_environment(
            service.settings.model_copy(update=proxied), os.environ | {"PYTHONPATH": str(ROOT)}
        )
        processes = {name: Child(name, folder / "run", line, environment) for name, line in _COMMANDS.items()}
        for child in processes.values():
            cleanup.callback(child.kill)
            child.launch()
        rig = Rig(folder, postgres, redis, proxies, pubsub, bigquery, receiver, service, processes, threads)
        cleanup.callback(setattr, rig, "over", True)
        yield rig


def _set_up(service: Service) -> None:
    migrate(service)
    list(admin.set_up(service))
    with PubSub(service.settings) as client:
        set_up(client)
