"""The loop behind every stream. It serves its clients in rounds, so that they share database reads.

A client gets its next chunk only after it has received the previous chunk, and only while its quota has room. Events
and rows have separate feeds, so that one's pauses and slow reads do not delay the other.
"""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from anyio import CapacityLimiter

from tasks.runtime.service import Service
from workers.http.quotas import Usage
from workers.http.signals import Signals


@dataclass(eq=False)
class Subscriber:
    usage: Usage
    dropped: bool = field(default=False, init=False)


S = TypeVar("S", bound=Subscriber)


class Feed(ABC, Generic[S]):
    def __init__(self, service: Service, channel: str, poll_seconds: float) -> None:
        self._service, self._thread = service, CapacityLimiter(1)
        self._waiting: dict[S, asyncio.Future[bytes]] = {}  # Subscribers that await a chunk, oldest first.
        self.wakeup = asyncio.Event()
        self.signals = Signals(service, channel, poll_seconds, self._on_signals)

    async def serve(self) -> None:
        while await self.wakeup.wait():
            self.wakeup.clear()
            await asyncio.sleep(await self._round())

    @abstractmethod
    async def _round(self) -> float:
        """Read for the ready subscribers, and give them their chunks. Return the seconds to pause afterwards."""

    def _on_signals(self, signals: list[bytes]) -> None:
        self.wakeup.set()

    async def _next_chunk(self, subscriber: S) -> bytes:
        self._waiting[subscriber] = asyncio.get_running_loop().create_future()
        self.wakeup.set()
        try:
            return await self._waiting[subscriber]
        finally:
            del self._waiting[subscriber]

    def _is_waiting(self, subscriber: S) -> bool:
        return subscriber in self._waiting and not self._waiting[subscriber].done()

    def _is_ready(self, subscriber: S) -> bool:
        return self._is_waiting(subscriber) and subscriber.usage.has_room

    def _give(self, subscriber: S, chunk: bytes, *, is_last: bool = False) -> None:
        if chunk and self._is_waiting(subscriber):
            subscriber.dropped = is_last
            self._waiting[subscriber].set_result(chunk)
            subscriber.usage.buffer(len(chunk))
