"""Heartbeats of the workers and beat, kept as expiring keys in the broker.

A missing heartbeat means that a process is absent only if Redis would have stored it. If not, asking raises `Outage`.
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
_BEAT = "projections:heartbeat:beat"
_FAULT = "projections:heartbeat:fault:"


class Heartbeats:
    def __init__(self, broker: Redis, silence: float, time_to_return: float) -> None:
        self._silence, self._time_to_return = silence, time_to_return
        self._broker = broker
        self._refused_at = -math.inf

    def announce_queues(self, queues: Collection[str]) -> None:
        self._announce([_QUEUE + queue for queue in queues])

    def announce_fault(self, queues: Iterable[str], cause: str) -> None:
        """In place of a worker's heartbeat. It expires like one, so the worker repeats it while the cause lasts."""
        with suppress(Outage):
            self._announce([_FAULT + queue for queue in queues], cause)

    def announce_beat(self) -> None:
        self._announce([_BEAT])

    def check_writable(self) -> None:
        """Raise `Outage` unless Redis takes writes. One that is full or read-only still answers reads and PING."""
        with self._asking():
            self._broker.set(_NEVER_SET, 1, xx=True)

    def served(self, queues: Iterable[str]) -> set[str]:
        """Those of the queues that a worker consumes. Raises `Outage` if that cannot be known."""
        return {key.removeprefix(_QUEUE) for key in self._alive([_QUEUE + queue for queue in queues])}

    def beat_runs(self) -> bool:
        return bool(self._alive([_BEAT]))

    def faults(self, queues: Collection[str]) -> dict[str, str]:
        """For each of the queues that has a worker which cannot consume it, why."""
        with self._asking():
            causes: Any = self._broker.mget([_FAULT + queue for queue in queues]) if queues else []
        return {queue: cause.decode() for queue, cause in zip(queues, causes, strict=True) if cause}

    def advice(self, unserved: str) -> str:
        """Any token can read this, so it does not quote Redis."""
        if self.faults([unserved]):
            return "its worker could not take tasks, and `projections status` says why"
        return f"run `projections up` or `celery -A workers worker -Q {unserved}`"

    def _announce(self, keys: list[str], value: str = "1") -> None:
        pipeline = self._broker.pipeline(transaction=False)
        for key in (*keys, _ANYONE):
            pipeline.set(key, value, px=round(self._silence * 1000))
        with self._asking():
            pipeline.execute()

    def _alive(self, keys: list[str]) -> list[str]:
        self.check_writable()
        with self._asking():
            found: Any = self._broker.mget([*keys, _ANYONE])
            if not found.pop() and self._is_full():
                raise Outage(f"Redis holds no heartbeats, and may have evicted them: {FULL}").public()
        if not all(found) and monotonic() - self._refused_at < self._time_to_return:
            raise Outage("Redis has only just come back, so not all heartbeats have arrived yet").public()
        return [key for key, value in zip(keys, found, strict=True) if value]

    def _is_full(self) -> bool:
        with suppress(ResponseError):  # The user may not be allowed to ask.
            memory: Any = self._broker.info("memory")
            return bool(0 < memory.get("maxmemory", 0) * _NEARLY_FULL < memory["used_memory"])
        return False

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except RedisError as error:
            self._refused_at = monotonic()
            raise redis_outage(error) from None


def edition(projector: str, version: int, calendar: Calendar) -> str:
    """Announced beside a projector's queue, to tell whether any of its workers may write its tables."""
    return f"{projector} {version} {calendar}"


def with_columns(projector: str, columns: Iterable[str]) -> tuple[str, str]:
    """The same for its columns. Workers of a release announce neither of the two, and others the first in any case."""
    return f"{projector} columns", f"{projector} columns {crc32(' '.join(sorted(columns)).encode()):08x}"


def editions(projector: Projector, calendar: Calendar) -> list[str]:
    return [edition(projector.name, projector.version, calendar), *with_columns(projector.name, projector.columns)]
