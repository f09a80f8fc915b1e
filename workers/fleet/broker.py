"""Sending tasks to the workers: wake-ups, which may be lost, and commands, whose results are awaited."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import compress
from time import monotonic
from typing import Any
from uuid import uuid4

from redis import Redis, RedisError

from tasks.audit import actors
from tasks.broker import progress, urls
from tasks.broker.errors import redis_outage
from tasks.broker.heartbeats import Heartbeats
from tasks.broker.names import CELERY_PREFIX, channel, queue_key
from tasks.broker.results import RESULT_SECONDS
from tasks.db.errors import Outage, Problem, StillFailing
from tasks.runtime.settings import EngineSettings
from tasks.runtime.wakeups import APPENDED, MERGE_HEADER, PROJECT, Work

log = logging.getLogger(__name__)

_QUEUED_FLAG = "projections:queued:"
_FLAG_MILLISECONDS = 10_000  # How long a flag outlives its task's due time, and so can suppress a lost task's resend.


def connection_config(settings: EngineSettings) -> dict[str, Any]:
    timeout = settings.timing.celery_timeout
    sockets = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "socket_keepalive": True}
    url, options = urls.for_celery(settings.broker, settings.timing.redis_timeout)
    options |= {"global_keyprefix": CELERY_PREFIX}
    return {
        **dict.fromkeys(("broker_url", "broker_read_url", "broker_write_url", "result_backend"), url),
        "broker_pool_limit": settings.redis_pool_size,
        "broker_connection_max_retries": None,
        "broker_connection_retry_on_startup": True,
        "broker_channel_error_retry": True,
        "result_backend_transport_options": options,
        "broker_transport_options": sockets
        | options
        | {"health_check_interval": 10, "visibility_timeout": 900, "max_retries": 0},
        "task_publish_retry": False,
        "result_expires": RESULT_SECONDS,
        "accept_content": ["json"],
        **{f"redis_{name}": value for name, value in sockets.items()},
    }


@contextmanager
def _reaching_redis(*wrappers: type[Exception]) -> Iterator[None]:
    errors: tuple[type[Exception], ...] = (RedisError, *wrappers)
    try:
        yield
    except errors as error:
        raise redis_outage(error) from None


class Broker:
    def __init__(self, settings: EngineSettings, redis: Redis) -> None:
        self._settings = settings
        self._redis = redis
        self._paused_until = 0.0

    @cached_property
    def app(self) -> Any:
        """Used only for sending. Celery is imported on first use, so that read-only commands start faster."""
        from celery import Celery

        return Celery(set_as_current=False, fixups=[], changes=connection_config(self._settings))

    def wake(self, work: Iterable[Work]) -> None:
        if (work := list(work)) and monotonic() >= self._paused_until:
            try:
                for one in self.needed(work):
                    self._send(one, ignore_result=True, countdown=one.delay or None, headers={MERGE_HEADER: one.merge})
            except Outage as outage:
                self._paused_until = monotonic() + self._settings.timing.wake_up_pause
                log.warning("%s. The workers will find this work on their next sweep", outage)

    def needed(self, work: Sequence[Work]) -> Sequence[Work]:
        """Publish the signals. Return the tasks that are not covered by a runner's lease or already queued."""
        with _reaching_redis():
            tasks = self._publish_and_drop_leased(work)
            merged = {one.merge: one for one in reversed(tasks) if one.merge}
            return [one for one in tasks if not one.merge] + self._flag_unqueued([*reversed(merged.values())])

    def _publish_and_drop_leased(self, work: Sequence[Work]) -> list[Work]:
        leases, pipeline = list({one.unless for one in work if one.unless}), self._redis.pipeline(transaction=False)
        if leases:
            pipeline.mget(leases)
        signals = [one for one in work if not one.queue]
        if any(one.task == PROJECT for one in work):
            signals.append(APPENDED)  # A runner gets this signal in place of the task.
        for name, data in dict.fromkeys((one.task, one.arguments.get("data", "")) for one in signals):
            pipeline.publish(channel(self._redis, name), data)
        answers = pipeline.execute()
        held = set(compress(leases, answers[0])) if leases else set()
        return [one for one in work if one.queue and one.unless not in held]

    def _flag_unqueued(self, work: Sequence[Work]) -> list[Work]:
        """Flag and return the tasks that are not queued. A flag is stale if its task is due and the queue is empty."""
        pipeline: Any = self._redis.pipeline(transaction=False)
        for one in work:
            pipeline.pttl(f"{_QUEUED_FLAG}{one.merge}").exists(queue_key(one.queue))
        answers = iter(pipeline.execute())
        asked = zip(work, answers, answers, strict=False)
        fresh = [one for one, left, queued in asked if left <= (0 if queued else _FLAG_MILLISECONDS)]
        for one in fresh:
            pipeline.set(f"{_QUEUED_FLAG}{one.merge}", 1, px=_FLAG_MILLISECONDS + round(one.delay * 1000))
        pipeline.execute()
        return fresh

    def started(self, merge: str) -> None:
        """A task calls this before it looks for work, so that work that arrives later sends a new wake-up."""
        with suppress(RedisError):
            self._redis.delete(_QUEUED_FLAG + merge)

    def _send(self, work: Work, **options: Any) -> Any:
        from kombu.exceptions import OperationalError

        with _reaching_redis(OperationalError):
            return self.app.send_task(work.task, kwargs=dict(work.arguments), queue=work.queue, **options)

    def submit(self, work: Work) -> str:
        """Send a command, and return the id under which `result` will have its outcome."""
        timing = self._settings.timing
        heartbeats = Heartbeats(self._redis, timing.heartbeat_silence, timing.heartbeat_return)
        if not heartbeats.served([work.queue]):
            raise Problem(f"no worker serves the queue {work.queue}; {heartbeats.advice(work.queue)}")
        task_id = str(uuid4())
        with _reaching_redis():
            self.app.backend.store_result(task_id, progress.noted(self._redis, "queued"), progress.STATE)
        self._send(work, task_id=task_id, headers={actors.HEADER: actors.current.get()})
        return task_id

    def progress_of(self, task_id: str) -> progress.TaskProgress:
        with _reaching_redis():
            meta = self.app.backend.get_task_meta(task_id, cache=False)
            return progress.read(self._redis, meta["result"] if meta["status"] == progress.STATE else None)

    def result(self, task_id: str) -> Any:
        """What the command returned, the `Problem` that it raised, or None while it has not ended."""
        with _reaching_redis():
            meta = self.app.backend.get_task_meta(task_id, cache=False)
        if isinstance(meta["result"], StillFailing):
            return meta["result"].args[1]
        if meta["status"] == "FAILURE":
            return meta["result"] if isinstance(meta["result"], Problem) else Problem(repr(meta["result"]))
        return meta["result"] if meta["status"] == "SUCCESS" else None
