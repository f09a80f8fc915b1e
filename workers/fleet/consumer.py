"""A worker's connection to Redis: its heartbeat, and what it does from losing Redis until it consumes again."""

import logging
from collections.abc import Callable, Sequence
from time import sleep
from typing import Any

from celery import bootsteps
from celery.worker import consumer, state
from kombu.exceptions import OperationalError
from redis import ConnectionError as RedisConnectionError

from tasks.broker import heartbeats
from tasks.db.errors import Outage
from tasks.runtime.wakeups import sweep
from workers import bootstrap, liveness
from workers.fleet import faults
from workers.fleet.runner_process import RunnerProcess

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25


def wait_for_redis(meanwhile: Callable[[], object] = lambda: None) -> None:
    """Return once Redis takes writes. Celery's own backoff grows to 30 s, and it does not notice a full Redis."""
    reported = None
    while True:
        try:
            bootstrap.service().heartbeats.check_writable()
            break
        except Outage as outage:
            if str(outage) != reported:
                log.warning("%s. Waiting for it", reported := str(outage))
        liveness.heartbeat()
        meanwhile()
        sleep(RETRY_SECONDS)
    if reported:
        log.info("Redis is back")


class Consumer(consumer.Consumer):
    connection_errors: tuple[type[Exception], ...]

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.runner = RunnerProcess(self.app, self.hostname)
        self.connection_errors += (OperationalError,)  # Redis's errors, as kombu wraps them when it publishes.
        self.refusal: str | None = None  # Why Redis refuses this worker's commands. None while it consumes.

    @property
    def queues(self) -> list[str]:
        return list(self.app.amqp.queues.consume_from)

    @property
    def projectors(self) -> list[str]:
        return [name for name in bootstrap.service().registry.projectors if name in self.queues]

    def on_connection_error_before_connected(self, exc: Exception) -> None:
        super().on_connection_error_before_connected(exc)
        self._pause_if_refused(exc)

    def on_connection_error_after_connected(self, exc: Exception) -> None:
        super().on_connection_error_after_connected(exc)
        self._pause_if_refused(exc)

    def _pause_if_refused(self, error: Exception) -> None:
        """Report the cause and pause. Celery treats a refused command as a lost connection, and retries at once."""
        service = bootstrap.service()
        if cause := faults.refusal(service, self.queues, error):
            if cause != self.refusal:
                log.error("This worker cannot take tasks: %s", cause)
            self.refusal = cause
            service.heartbeats.announce_fault(self.queues, cause)
            liveness.heartbeat()
            self._while_disconnected()
            sleep(service.timing.heartbeat_interval)

    def ensure_connected(self, conn: Any) -> Any:
        """Connect once Redis works. If that fails, Celery restarts the consumer, which calls this again."""
        wait_for_redis(self._while_disconnected)
        return conn.ensure_connection(max_retries=0, reraise_as_library_errors=False)

    def _while_disconnected(self) -> None:
        state.maybe_shutdown()
        self.runner.ensure_running(self.projectors)

    def shutdown(self) -> None:
        self.runner.stop()
        super().shutdown()


class Timers(bootsteps.StartStopStep):
    """The worker's timers. They run on the consumer's loop, so a worker that stops consuming sends no heartbeat."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _timers: Sequence[Any] = ()

    def start(self, parent: Any) -> None:
        timing, self._swept = bootstrap.service().timing, False
        self._timers = [
            parent.timer.call_repeatedly(timing.heartbeat_interval, self._announce, (parent,)),
            parent.timer.call_repeatedly(timing.lost_task_check, self._replace_dead_children, (parent,)),
        ]
        if not parent.refusal:  # After a refusal, the worker must consume for one interval first.
            self._announce(parent)

    def stop(self, parent: Any) -> None:
        for timer in self._timers:
            timer.cancel()

    def _replace_dead_children(self, consumer: Any) -> None:
        """Celery checks for dead pool processes only every 5 s, and the lost task's lane would stall meanwhile."""
        consumer.pool.maintain_pool()
        consumer.runner.ensure_running(consumer.projectors)

    def _announce(self, consumer: Any) -> None:
        liveness.heartbeat()
        service = bootstrap.service()
        queues = [queue.name for queue in consumer.task_consumer.queues] if consumer.task_consumer else []
        served = [projector for projector in service.registry.projectors.values() if projector.name in queues]
        editions = [key for one in served for key in heartbeats.editions(one, service.settings.calendar)]
        try:
            service.heartbeats.announce_queues([*queues, *editions])
        except Outage as outage:
            # An idle consumer would not notice a Redis that is full or silent. This makes it drop its connections.
            raise RedisConnectionError(str(outage)) from None
        consumer.refusal = None
        if not self._swept:
            self._swept = True
            consumer.runner.ensure_running(consumer.projectors)
            service.wake(map(sweep, consumer.projectors))  # Wake-ups were lost with the last connection or worker.
