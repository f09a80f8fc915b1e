"""Uvicorn's HTTP protocol, with a deadline for the time in which the application is not answering a request.

Uvicorn's own timer starts only after a response, and any byte stops it. So a client could hold a connection for ever by
sending nothing, half of its headers, or part of a body that was refused.
"""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from tasks.runtime.timing import Timing


class Protocol(H11Protocol):
    _timer: asyncio.TimerHandle

    def __init__(self, timing: Timing, **named: Any) -> None:
        super().__init__(**named)
        self._timing = timing

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self.timeout_keep_alive, self._close_unless_answering)

    def on_response_complete(self) -> None:
        refused_early = self.conn.their_state is h11.SEND_BODY  # Many clients read no answer until they have sent all.
        seconds = self._timing.upload_silence if refused_early else self.timeout_keep_alive
        self._timer.cancel()
        self._timer = self.loop.call_later(seconds, self._close_unless_answering)
        super().on_response_complete()

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        self._timer.cancel()
        super().handle_websocket_upgrade(event)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _close_unless_answering(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
