"""The Celery app that `celery -A workers` finds, and what its processes do when they start."""

import gc
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from threading import Thread
from time import sleep
from typing import Any

from billiard.process import current_process
from celery import Celery, signals
from celery.concurrency import prefork

from projections_cli import exit_on_name_clash
from tasks.db.errors import Outage, Problem
from tasks.deploy import registration
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service, Worker
from tasks.runtime.wakeups import MAINTENANCE_QUEUE, MERGE_HEADER
from workers import bootstrap, liveness
from workers.fleet import runner_process
from workers.fleet.consumer import RETRY_SECONDS, Timers, wait_for_redis
from workers.logs import configure_logging

log = logging.getLogger(__name__)


class App(Celery):
    service: Callable[[], Service] = staticmethod(bootstrap.service)  # A pool process replaces this with its own.
    concurrency = 1  # The size of this worker's pool.

    def on_configure(self) -> None:  # type: ignore[override]
        """Import our `celeryconfig` before Celery looks for one in the working directory."""
        exit_on_name_clash(["celeryconfig"])
        import_module("celeryconfig")


app = App(
    "projections",
    include=["tasks.celery_tasks.wakeups", "tasks.celery_tasks.commands", "tasks.celery_tasks.bigquery"],
    changes={"worker_consumer": "workers.fleet.consumer:Consumer"},
    fixups=[],  # Otherwise Celery would load a Django app into the worker if DJANGO_SETTINGS_MODULE were set.
)
app.config_from_object("celeryconfig")
app.steps["consumer"].add(Timers)


@signals.celeryd_init.connect
@signals.setup_logging.connect
def _set_up_logging(**_: Any) -> None:
    configure_logging(bootstrap.service().settings)


@signals.celeryd_after_setup.connect
def _start_worker(instance: Any, **_: Any) -> None:
    instance.quiet = instance.quiet or not sys.stdout.isatty()  # The banner is not JSON.
    service, queues = bootstrap.service(), list(app.amqp.queues.consume_from)
    with bootstrap.exiting_on_problem():
        registration.check_queues(service, queues)
        _check_pool(instance.pool_cls, service, queues)
        while not _took_over(service, queues):
            sleep(1)
    service.database.close()
    app.concurrency = instance.concurrency
    gc.freeze()  # Otherwise the garbage collector would write to every page that the pool processes share.


def _check_pool(pool: type, service: Service, queues: list[str]) -> None:
    folding = [queue for queue in queues if queue in service.registry.projectors or queue == MAINTENANCE_QUEUE]
    if folding and not issubclass(pool, prefork.TaskPool):
        raise Problem(
            "this pool runs tasks in the worker's own process, so one fold that loops or crashes would end the whole "
            f"worker; leave out -P to use the prefork pool, or leave out these queues: {', '.join(folding)}"
        )


def _took_over(service: Service, queues: list[str]) -> bool:
    try:
        registration.take_over(service, queues)
        for extension in extensions_of(service):
            extension.on_worker_start(service, queues)
    except Outage as outage:
        log.warning("%s; waiting for it", outage)
        liveness.heartbeat()
        return False
    return True


@signals.worker_process_init.connect
def _start_child(**_: Any) -> None:
    service, queues = bootstrap.service(), app.amqp.queues.consume_from
    served = [projector for name, projector in service.registry.projectors.items() if name in queues]
    service = replace(service, expendable=True, worker=Worker(served, min(app.concurrency, os.cpu_count() or 1)))
    app.service = lambda: service
    # Lower the tasks' priority below appends, reads and the runner. Tasks then find fuller batches, which cost less.
    if current_process().name != runner_process.NAME:
        os.nice(5)


@signals.task_prerun.connect
def _start_task(task: Any, **_: Any) -> None:
    if merge := task.request.get(MERGE_HEADER):
        bootstrap.broker().started(merge)


@signals.beat_init.connect
def _start_beat(sender: Any, **_: Any) -> None:
    liveness.heartbeat()
    wait_for_redis()
    Thread(target=_announce_beat, daemon=True).start()
    for entry in sender.scheduler.schedule.values():
        if entry.task == "projections.sweep":  # Make it due at once, to find the work lost while beat was down.
            entry.last_run_at -= entry.schedule.run_every


def _announce_beat() -> None:
    while True:
        try:
            bootstrap.service().heartbeats.announce_beat()
        except Outage:
            sleep(RETRY_SECONDS)
        else:
            sleep(bootstrap.service().timing.heartbeat_interval)
