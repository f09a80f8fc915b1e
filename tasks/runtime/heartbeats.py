"""Who is alive. Workers and beat say so in the broker, which they need anyway."""

from collections.abc import Iterable
from typing import Any

from redis import Redis, RedisError

from models.calendar import Calendar
from tasks.errors import Outage

ANNOUNCE_SECONDS = 2
SILENT_SECONDS = 8
_QUEUE = "projections:alive:queue:"
_BEAT = "projections:alive:beat"
_SURVIVED = "projections:survived:"
_SURVIVAL_SECONDS = 86_400  # As long as a note of tasks.watch is kept.


class Presence:
    def __init__(self, broker: Redis) -> None:
        self.broker = broker

    def announce_queues(self, queues: Iterable[str]) -> None:
        self._announce(_QUEUE + queue for queue in queues)

    def announce_beat(self) -> None:
        self._announce([_BEAT])

    def served(self, queues: Iterable[str]) -> set[str]:
        """Those of the queues that a worker consumes. Raises `Outage` if Redis is away."""
        return {key.removeprefix(_QUEUE) for key in self._alive([_QUEUE + queue for queue in queues])}

    def beat_runs(self) -> bool:
        return bool(self._alive([_BEAT]))

    def announce_survival(self, fold: str) -> None:
        """The process that ran this fold is alive, and lost only its database."""
        self._announce([_SURVIVED + fold], _SURVIVAL_SECONDS)

    def survived(self, fold: str) -> bool:
        """True once for each announcement."""
        try:
            return bool(self.broker.delete(_SURVIVED + fold))
        except RedisError:
            return False

    def _announce(self, keys: Iterable[str], seconds: int = SILENT_SECONDS) -> None:
        pipeline = self.broker.pipeline(transaction=False)
        for key in keys:
            pipeline.set(key, 1, ex=seconds)
        try:
            pipeline.execute()
        except RedisError:
            return  # Silence is the truth then.

    def _alive(self, keys: list[str]) -> list[str]:
        try:
            found: Any = self.broker.mget(keys)
        except RedisError as error:
            raise Outage(f"Redis is not available: {error}") from None
        return [key for key, value in zip(keys, found, strict=True) if value]


def edition(projector: str, version: int, calendar: Calendar) -> str:
    """Announced beside a projector's queue, to tell whether any of its workers may write its tables."""
    return f"{projector} {version} {calendar}"
