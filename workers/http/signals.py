"""Wake-up signals from Redis pub/sub, delivered to the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from time import monotonic

from anyio import CapacityLimiter, to_thread

from tasks.broker import urls
from tasks.journal.append_signal import Tail
from tasks.runtime.service import Service

_LINGER_SECONDS = 10  # Stay subscribed this long, so that short waits share one subscription.


class Signals:
    """One Redis channel. It is subscribed to only while it is needed, so that an idle server does no work."""

    def __init__(
        self, service: Service, name: str, seconds: float, on_signals: Callable[[list[bytes]], object] = lambda _: None
    ) -> None:
        """A signal can be lost, so listeners are also woken, with no data, after `seconds` of silence."""
        # A subscription keeps its connection, so it must not take one from the pool that requests use.
        self._broker = urls.client(service.settings.broker, 1, service.timing.redis_timeout)
        self._name, self._seconds, self._on_signals = name, seconds, on_signals
        self._needs, self._needed_until, self._is_needed = 0, 0.0, asyncio.Event()
        self.next = asyncio.Event()  # Read this before querying the database, so that no signal is missed in between.

    @contextmanager
    def needed(self) -> Iterator[None]:
        self._needs += 1
        self._is_needed.set()
        try:
            yield
        finally:
            self._needs, self._needed_until = self._needs - 1, monotonic() + _LINGER_SECONDS

    async def listen(self) -> None:
        thread = CapacityLimiter(1)
        while await self._is_needed.wait():
            with closing(Tail(self._broker, self._name)) as tail:
                while self._needs or monotonic() < self._needed_until:
                    received = await to_thread.run_sync(
                        tail.wait, self._seconds, abandon_on_cancel=True, limiter=thread
                    )
                    self._on_signals(received)
                    self.next.set()
                    self.next = asyncio.Event()
            self._is_needed.clear()
