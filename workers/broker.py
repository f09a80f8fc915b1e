"""Sending to the fleet: wake-ups, which may be lost, and commands, whose results are awaited.

Besides Celery's own, these keys are in the broker, and all of them expire:

    projections:waiting:NAME        a wake-up of that name is queued, so another need not be sent
    projections:alive:queue:NAME    a worker consumes that queue; or, for `NAME VERSION CALENDAR`, does so with those
    projections:alive:beat          beat runs
    projections:survived:NAME       the process that ran that fold lost the database, and did not die

The channel `projections:appended` is told when the journal grows.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from time import monotonic
from typing import Any

from redis import Redis, RedisError

from tasks.errors import Outage, Problem
from tasks.presence import Presence
from tasks.settings import Settings
from tasks.work import APPENDED, Work

log = logging.getLogger(__name__)

MERGE_HEADER = "projections_merge"
RESULT_SECONDS = 86_400
SOCKET_SECONDS = 5
_WAITING = "projections:waiting:"
_WAITING_SECONDS = 30
_QUIET_SECONDS = 2  # After a failure, so that a Redis that is away does not slow every append.


def connection_config(settings: Settings) -> dict[str, Any]:
    sockets = {"socket_timeout": SOCKET_SECONDS, "socket_connect_timeout": SOCKET_SECONDS, "socket_keepalive": True}
    verified = settings.broker.startswith("rediss:") and "ssl_cert_reqs" not in settings.broker
    url = f"{settings.broker}{'&' if '?' in settings.broker else '?'}ssl_cert_reqs=required" if verified else None
    return {
        "broker_url": url or settings.broker,
        "broker_read_url": url or settings.broker,
        "broker_write_url": url or settings.broker,
        "broker_pool_limit": settings.redis_pool_size,
        "broker_connection_max_retries": None,
        "broker_connection_retry_on_startup": True,
        "broker_channel_error_retry": True,
        "broker_transport_options": sockets
        | {"health_check_interval": 10, "visibility_timeout": 900, "max_retries": 0},
        "task_publish_retry": False,
        "result_backend": url or settings.broker,
        "result_expires": RESULT_SECONDS,
        "accept_content": ["json"],
        **{f"redis_{name}": value for name, value in sockets.items()},
    }


class Broker:
    def __init__(self, settings: Settings, redis: Redis) -> None:
        self._settings = settings
        self._redis = redis
        self._quiet_until = 0.0

    @cached_property
    def app(self) -> Any:
        """For sending only. Celery loads with the first task, so a command that only looks starts sooner."""
        from celery import Celery

        return Celery(set_as_current=False, changes=connection_config(self._settings))

    def wake(self, work: Iterable[Work]) -> None:
        if (work := list(work)) and monotonic() >= self._quiet_until:
            try:
                for one in self._not_waiting(work):
                    self._send(one.task, one.queue, one.arguments, **_wake_up_options(one))
            except (RedisError, Outage) as error:
                self._quiet_until = monotonic() + _QUIET_SECONDS
                log.warning("Redis is not available, so the workers will find this work on their next sweep: %s", error)

    def _not_waiting(self, work: Sequence[Work]) -> list[Work]:
        pipeline = self._redis.pipeline(transaction=False)
        for one in work:
            if one is APPENDED:
                pipeline.publish(one.task, "")
            elif one.merge:
                pipeline.set(_WAITING + one.merge, 1, ex=_WAITING_SECONDS, nx=not one.insist)
            else:
                pipeline.ping()
        return [one for one, fresh in zip(work, pipeline.execute(), strict=True) if fresh and one is not APPENDED]

    def started(self, merge: str) -> None:
        """Before the task looks for its work, so that whatever comes later sends a new one."""
        with suppress(RedisError):
            self._redis.delete(_WAITING + merge)

    def _send(self, task: str, queue: str, arguments: Mapping[str, Any], **options: Any) -> Any:
        from kombu.exceptions import OperationalError

        try:
            return self.app.send_task(task, kwargs=dict(arguments), queue=queue, **options)
        except (OperationalError, RedisError) as error:
            raise Outage(f"Redis is not available: {error}") from None

    def submit(self, work: Work) -> str:
        """Send a command, and return the id under which `result` will have its outcome."""
        if not Presence(self._redis).served([work.queue]):
            raise Problem(
                f"no worker serves the queue {work.queue}; "
                f"run `projections up` or `celery -A workers worker -Q {work.queue}`"
            )
        return str(self._send(work.task, work.queue, work.arguments).id)

    def result(self, task_id: str) -> Any:
        """What the command returned, the `Problem` that it raised, or None while it has not ended."""
        try:
            meta = self.app.backend.get_task_meta(task_id, cache=False)
        except RedisError as error:
            raise Outage(f"Redis is not available: {error}") from None
        if meta["status"] == "FAILURE":
            return meta["result"] if isinstance(meta["result"], Problem) else Problem(repr(meta["result"]))
        return meta["result"] if meta["status"] == "SUCCESS" else None


def _wake_up_options(work: Work) -> dict[str, Any]:
    return {"ignore_result": True, "countdown": work.delay or None, "headers": {MERGE_HEADER: work.merge}}
