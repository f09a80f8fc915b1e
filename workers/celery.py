"""The Celery app that `celery -A workers` finds, and what its processes do when they start."""

import gc
import logging
import os
import sys
from dataclasses import replace
from functools import cache
from threading import Thread
from time import sleep
from typing import Any

from celery import Celery, bootsteps, signals

from tasks import presence, registration
from tasks.bigquery import switch
from tasks.errors import Outage
from tasks.service import Service
from workers import bootstrap, probe
from workers.broker import MERGE_HEADER
from workers.logs import configure_logging

log = logging.getLogger(__name__)


class App(Celery):
    in_pool = False

    def service(self) -> Service:
        return _expendable() if self.in_pool else bootstrap.service()


@cache
def _expendable() -> Service:
    return replace(bootstrap.service(), expendable=True)


app = App("projections", include=["tasks.declared.wake_ups", "tasks.declared.commands", "tasks.declared.bigquery"])
app.config_from_object("celeryconfig")


class Announce(bootsteps.StartStopStep):
    """On the consumer's own loop, so a worker that has stopped consuming falls silent."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _timer: Any = None

    def start(self, parent: Any) -> None:
        self._timer = parent.timer.call_repeatedly(presence.ANNOUNCE_SECONDS, self._announce, (parent,))
        self._announce(parent)

    def stop(self, parent: Any) -> None:
        if self._timer:
            self._timer.cancel()

    def _announce(self, consumer: Any) -> None:
        probe.turn()
        service = bootstrap.service()
        queues = [queue.name for queue in consumer.task_consumer.queues] if consumer.task_consumer else []
        served = [projector for projector in service.registry.projectors.values() if projector.name in queues]
        editions = [presence.edition(one.name, one.version, service.settings.calendar) for one in served]
        service.presence.announce_queues([*queues, *editions])


app.steps["consumer"].add(Announce)


@signals.celeryd_init.connect
@signals.setup_logging.connect
def _set_up_logging(**_: Any) -> None:
    configure_logging(bootstrap.service().settings)


@signals.celeryd_after_setup.connect
def _start_worker(instance: Any, **_: Any) -> None:
    instance.quiet = instance.quiet or not sys.stdout.isatty()  # The banner is no JSON.
    service, queues = bootstrap.service(), list(app.amqp.queues.consume_from)
    with bootstrap.exiting_on_problem():
        registration.check_queues(service, queues)
        while not _took_over(service, queues):
            sleep(1)
    service.database.close()
    gc.freeze()  # Or the collector would write to every page that the children share.


def _took_over(service: Service, queues: list[str]) -> bool:
    try:
        registration.take_over(service, queues)
        switch.worker_starts(service, queues)
    except Outage as outage:
        log.warning("%s; waiting for it", outage)
        probe.turn()
        return False
    return True


@signals.worker_process_init.connect
def _start_child(**_: Any) -> None:
    app.in_pool = True
    # Where cores are shared, appends and reads go first. Lanes then find fuller batches, which cost less per event.
    os.nice(5)


@signals.task_prerun.connect
def _start_task(task: Any, **_: Any) -> None:
    if merge := task.request.get(MERGE_HEADER):
        bootstrap.broker().started(merge)


@signals.beat_init.connect
def _start_beat(**_: Any) -> None:
    signals.before_task_publish.connect(lambda **_: probe.turn(), weak=False)
    probe.turn()
    Thread(target=_announce_beat, daemon=True).start()


def _announce_beat() -> None:
    while True:
        bootstrap.service().presence.announce_beat()
        sleep(presence.ANNOUNCE_SECONDS)
