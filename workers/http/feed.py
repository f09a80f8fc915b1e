"""The loop behind every stream. It serves its clients in rounds, so that they share their reads.

A client gets its next chunk only when it has taken the last one, and while its quota has room. Events and rows each
have a feed of their own, so that the pauses and slow reads of one do not delay the other.
"""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from anyio import CapacityLimiter

from tasks.runtime.service import Service
from workers.http.quotas import Share
from workers.http.signals import Signals


@dataclass(eq=False)
class Subscriber:
    share: Share
    dropped: bool = field(default=False, init=False)


S = TypeVar("S", bound=Subscriber)


class Feed(ABC, Generic[S]):
    def __init__(self, service: Service, channel: str, look_anyway: float) -> None:
        self._service, self._thread = service, CapacityLimiter(1)
        self._waiting: dict[S, asyncio.Future[bytes]] = {}  # Those who have taken their last chunk, oldest first.
        self.wakeup = asyncio.Event()
        self.signals = Signals(service, channel, look_anyway, self._on_signals)

    async def serve(self) -> None:
        while await self.wakeup.wait():
            self.wakeup.clear()
            await asyncio.sleep(await self._round())

    @abstractmethod
    async def _round(self) -> float:
        """Read for those who are ready, and give them their chunks. Returns the pause before the next round."""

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
        return self._is_waiting(subscriber) and subscriber.share.has_room

    def _give(self, subscriber: S, chunk: bytes, *, is_last: bool = False) -> None:
        if chunk and self._is_waiting(subscriber):
            subscriber.dropped = is_last
            self._waiting[subscriber].set_result(chunk)
            subscriber.share.buffer(len(chunk))
