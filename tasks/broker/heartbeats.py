"""Heartbeats of the workers and beat, kept as expiring keys in the broker.

A missing heartbeat proves that a process is absent only if Redis is storing heartbeats. Otherwise reads raise `Outage`.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any
from zlib import crc32

from redis import Redis, RedisError, ResponseError

from models.events.calendar import Calendar
from models.projection.projector import Projector
from tasks.broker.errors import FULL, redis_outage
from tasks.db.errors import Outage

_NEARLY_FULL = 0.98  # A server that evicts keys stays just under its limit.
_NEVER_SET = "projections:heartbeat:probe"
_ANYONE = "projections:heartbeat:anyone"
_QUEUE = "projections:heartbeat:queue:"
_DATABASES = "projections:heartbeat:databases"
_BEAT = "projections:heartbeat:beat"
_FAULT = "projections:heartbeat:fault:"


class Heartbeats:
    def __init__(self, broker: Redis, silence: float, time_to_return: float) -> None:
        self._silence, self._time_to_return = silence, time_to_return
        self._broker = broker
        self._failed_at = -math.inf

    def announce_queues(self, queues: Collection[str]) -> None:
        self._announce([_QUEUE + queue for queue in queues])

    def announce_fault(self, queues: Iterable[str], cause: str) -> None:
        """Record why a worker cannot take tasks. The record expires, so the worker repeats it like a heartbeat."""
        with suppress(Outage):
            self._announce([_FAULT + queue for queue in queues], cause)

    def announce_beat(self) -> None:
        self._announce([_BEAT])

    def announce_database(self, database_id: str) -> None:
        """Each id is scored with the time at which it expires, so one deployment does not hide another."""
        with suppress(RedisError):
            now, pipeline = self._redis_time(), self._broker.pipeline(transaction=False)
            pipeline.zadd(_DATABASES, {database_id: now + self._silence})
            pipeline.zremrangebyscore(_DATABASES, 0, now)
            pipeline.pexpire(_DATABASES, round(self._silence * 1000))
            pipeline.execute()

    def check_writable(self) -> None:
        """Raise `Outage` unless Redis accepts writes. A full or read-only server still answers reads and PING."""
        with self._errors_as_outage():
            self._broker.set(_NEVER_SET, 1, xx=True)

    def served(self, queues: Iterable[str]) -> set[str]:
        """The given queues that have a worker. Raises `Outage` if that cannot be known."""
        return {key.removeprefix(_QUEUE) for key in self._alive([_QUEUE + queue for queue in queues])}

    def announced_databases(self) -> set[str]:
        """The ids of the databases that the running workers use. Empty if Redis is unavailable."""
        with suppress(RedisError):
            found: Any = self._broker.zrangebyscore(_DATABASES, self._redis_time(), "+inf")
            return {one.decode() for one in found}
        return set()

    def beat_runs(self) -> bool:
        return bool(self._alive([_BEAT]))

    def faults(self, queues: Collection[str]) -> dict[str, str]:
        """The cause, by queue, for each given queue whose worker cannot take tasks."""
        with self._errors_as_outage():
            causes: Any = self._broker.mget([_FAULT + queue for queue in queues]) if queues else []
        return {queue: cause.decode() for queue, cause in zip(queues, causes, strict=True) if cause}

    def advice(self, unserved: str) -> str:
        """What to do about an unserved queue. Any token can read this, so it quotes no error from Redis."""
        if self.faults([unserved]):
            return "its worker could not take tasks, and `projections status` says why"
        return f"run `projections up` or `celery -A workers worker -Q {unserved}`"

    def _announce(self, keys: list[str], value: str = "1") -> None:
        pipeline = self._broker.pipeline(transaction=False)
        for key in (*keys, _ANYONE):
            pipeline.set(key, value, px=round(self._silence * 1000))
        with self._errors_as_outage():
            pipeline.execute()

    def _alive(self, keys: list[str]) -> list[str]:
        self.check_writable()
        with self._errors_as_outage():
            found: Any = self._broker.mget([*keys, _ANYONE])
            if not found.pop() and self._is_full():
                raise Outage(f"Redis holds no heartbeats, and may have evicted them: {FULL}").public()
        if not all(found) and monotonic() - self._failed_at < self._time_to_return:
            raise Outage("Redis has only just come back, so not all heartbeats have arrived yet").public()
        return [key for key, value in zip(keys, found, strict=True) if value]

    def _redis_time(self) -> float:
        clock: Any = self._broker.time()
        return float(clock[0] + clock[1] / 1e6)

    def _is_full(self) -> bool:
        with suppress(ResponseError):  # The Redis user may lack the permission for INFO.
            memory: Any = self._broker.info("memory")
            return bool(0 < memory.get("maxmemory", 0) * _NEARLY_FULL < memory["used_memory"])
        return False

    @contextmanager
    def _errors_as_outage(self) -> Iterator[None]:
        try:
            yield
        except RedisError as error:
            self._failed_at = monotonic()
            raise redis_outage(error) from None


def edition(projector: str, version: int, calendar: Calendar) -> str:
    """The name of a heartbeat that gives a worker's version and calendar, which shows whether the worker is fenced."""
    return f"{projector} {version} {calendar}"


def with_columns(projector: str, columns: Iterable[str]) -> tuple[str, str]:
    """The names of two heartbeats: "this worker reports its columns", which older releases omit, and which columns."""
    return f"{projector} columns", f"{projector} columns {crc32(' '.join(sorted(columns)).encode()):08x}"


def editions(projector: Projector, calendar: Calendar) -> list[str]:
    return [edition(projector.name, projector.version, calendar), *with_columns(projector.name, projector.columns)]
