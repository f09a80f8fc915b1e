"""Uvicorn's protocols, with deadlines for clients that stop sending or stop reading.

Uvicorn's own timer starts only after a response, and any byte cancels it. Without these deadlines, a client could hold
a connection forever by sending nothing, half of its headers, or part of a refused body.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from tasks.runtime.timing import Timing

MAX_IDLE = 5000  # Idle connections. The keep-alive is long, and needs no token.
_MAX_UNSENT_PONGS = 100


class Client:
    """A request's `state.client`. It watches the write buffer, since ASGI does not say when bytes have left it."""

    def __init__(self, transport: asyncio.Transport, slow_seconds: float) -> None:
        self.transport, self._slow_seconds = transport, slow_seconds
        self.blocks_others: Callable[[], bool] = lambda: False  # Set by a stream.

    async def drain(self) -> bool:
        """Wait until the write buffer is empty. Return False if the client has left, or was cut off for being slow."""
        started = moved_at = monotonic()
        while unsent := self.transport.get_write_buffer_size():
            await asyncio.sleep(min(0.001 + (monotonic() - started) / 4, 0.5))
            if self.transport.get_write_buffer_size() < unsent:
                moved_at = monotonic()
            if monotonic() > moved_at + self._slow_seconds or self.blocks_others():
                self.close()
        return not self.transport.is_closing()

    def close(self) -> None:
        """Abort the connection if bytes are unsent, because an orderly close would keep them in memory."""
        if self.transport.get_write_buffer_size():
            self.transport.abort()


class SocketProtocol(WebSocketsSansIOProtocol):
    def __init__(self, **named: Any) -> None:
        super().__init__(**named)
        self._unsent_pongs = 0
        self.close_timeout = 1  # A refused socket counts against no quota, so it must not linger.

    def handle_ping(self) -> None:
        """Uvicorn buffers a pong for every ping, so cut off a client that pings and does not read."""
        super().handle_ping()
        self._unsent_pongs = self._unsent_pongs + 1 if self.transport.get_write_buffer_size() else 0
        if self._unsent_pongs > _MAX_UNSENT_PONGS:
            self.transport.abort()


class Protocol(H11Protocol):
    def __init__(self, timing: Timing, idle: dict["Protocol", asyncio.TimerHandle], **named: Any) -> None:
        """`idle` is shared by the server's connections. It holds those with no request in progress, oldest first."""
        super().__init__(**named)
        self._timing, self._idle = timing, idle
        self._deadline_for: tuple[object, float] | None = (
            None  # The request and the time limit of the present deadline.
        )

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {"client": Client(transport, self._timing.slow_client)}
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
        """Set the deadline for the client's next step. More bytes of the same headers or body do not extend it."""
        if self.conn.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):  # This also holds for a WebSocket.
            return self._clear_deadline()
        # The body was refused, but many clients send all of it before they read.
        if self.conn.their_state is h11.SEND_BODY:
            seconds = self._timing.upload_silence
        elif self.cycle is None or self.conn.trailing_data[0]:
            seconds = self._timing.http_headers
        else:
            seconds = self._timing.http_keep_alive
        if self._deadline_for != (self.cycle, seconds):
            self._clear_deadline()
            self._deadline_for, self._idle[self] = (self.cycle, seconds), self.loop.call_later(seconds, self._close)
        if len(self._idle) > MAX_IDLE:
            next(iter(self._idle))._close()

    def _clear_deadline(self) -> None:
        if timer := self._idle.pop(self, None):
            timer.cancel()

    def _close(self) -> None:
        self._clear_deadline()
        self.transport.close()
