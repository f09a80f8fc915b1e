"""Uvicorn's HTTP protocol, with a deadline for the time in which the application is not answering a request.

Uvicorn's own timer starts only after a response, and any byte stops it. So a client could hold a connection for ever by
sending nothing, half of its headers, or part of a body that was refused.
"""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from tasks.runtime.timing import Timing

MAX_IDLE = 5000  # The keep-alive is long, and anyone who can reach /livez gets it.


class Protocol(H11Protocol):
    def __init__(self, timing: Timing, idle: dict["Protocol", asyncio.TimerHandle], **named: Any) -> None:
        """`idle` has the server's connections on which no request is being answered, the oldest first."""
        super().__init__(**named)
        self._timing, self._idle = timing, idle
        self._awaited: tuple[object, float] | None = None  # The last request, and the limit on what follows it.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_deadline()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._set_deadline()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._set_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._clear_deadline()
        super().connection_lost(exc)

    def _set_deadline(self) -> None:
        """Further bytes of the same headers or body do not extend it."""
        if self.conn.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):  # After an upgrade to a WebSocket too.
            return self._clear_deadline()
        if (
            self.conn.their_state is h11.SEND_BODY
        ):  # It was refused, but many clients read only once they have sent all.
            seconds = self._timing.upload_silence
        elif self.cycle is None or self.conn.trailing_data[0]:
            seconds = self._timing.http_headers
        else:
            seconds = self._timing.http_keep_alive
        if self._awaited != (self.cycle, seconds):
            self._clear_deadline()
            self._awaited, self._idle[self] = (self.cycle, seconds), self.loop.call_later(seconds, self._close)
        if len(self._idle) > MAX_IDLE:
            next(iter(self._idle))._close()

    def _clear_deadline(self) -> None:
        if timer := self._idle.pop(self, None):
            timer.cancel()

    def _close(self) -> None:
        self._clear_deadline()
        self.transport.close()
