"""Crash markers. One is written before folds start and removed after them, so a marker left behind means a crash.

Markers are in Redis because a crash rolls back whatever its transaction wrote, and a second database connection could
deadlock behind a pooler. They are only clues: losing a marker costs one more crash, and no row depends on them.
"""

from collections.abc import Callable
from time import monotonic
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct, field, json
from redis import RedisError

from tasks.runtime.service import Service

Clue = TypeVar("Clue")

_KEPT_SECONDS = 86_400


class Crash(Struct, frozen=True):
    """The content of a crash marker: what a process was folding."""

    events: int
    isolating: bool = field(default=False, name="tracing")  # Released workers read and write this name.
    position: int | None = None
    digests: list[str] = []  # Identify the events of an append, whose positions a crash rolls back.


class Marker(Generic[Clue]):
    _quiet_until: ClassVar[float] = 0.0

    def __init__(self, service: Service, name: str, kind: type[Clue]) -> None:
        self._redis, self._key, self._kind = service.broker, f"projections:folding:{name}", kind
        self._pause, self._exists = service.timing.crash_marker_pause, False

    def read(self) -> Clue | None:
        stored = self._ask(lambda: self._redis.get(self._key))
        self._exists = stored is not None
        return json.decode(stored, type=self._kind) if stored else None

    def write(self, clue: Clue) -> None:
        if self._ask(lambda: self._redis.set(self._key, json.encode(clue), ex=_KEPT_SECONDS)):
            self._exists = True
        else:
            self.clear()  # An older marker would blame the wrong event.

    def clear(self) -> None:
        if self._exists:
            self._exists = False
            self._ask(lambda: self._redis.delete(self._key), insist=True)

    def _ask(self, command: Callable[[], Any], *, insist: bool = False) -> Any:
        try:
            return command() if insist or monotonic() >= Marker._quiet_until else None
        except RedisError:
            Marker._quiet_until = monotonic() + self._pause
            return None
