"""Limits on request bodies: their size, the time that they may take, and the memory that all of them may hold."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from anyio import move_on_after
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

from tasks.runtime.timing import Timing

MAX_BODY_BYTES = 10 * 2**20
MAX_PUSH_BYTES = 15 * 2**20  # Pub/Sub's largest message, 10 MB, in base64 and with the most attributes.
PUSH_PATH = "/pubsub/push"
MAX_BYTES_IN_FLIGHT = 64 * 2**20
SMALL_BYTES = 64 * 2**10  # Uvicorn buffers this much for any connection, so a smaller body needs no room.


class Uploads:
    """A large body is not read on until there is room for all of it, so half-read ones cannot block each other."""

    def __init__(self, timing: Timing) -> None:
        self.timing = timing
        self._free = MAX_BYTES_IN_FLIGHT
        self._freed = asyncio.Event()

    @contextmanager
    def limited(self, receive: Receive, length: int | None, path: str) -> Iterator[Receive]:
        """The body keeps its room until the request has been answered. A chunked body has no `length`."""
        body = _Body(self, receive, length, MAX_PUSH_BYTES if path == PUSH_PATH else MAX_BODY_BYTES)
        try:
            yield body.receive
        finally:
            if body.reserved:
                self._free += body.reserved
                self._freed.set()
                self._freed = asyncio.Event()

    async def reserve(self, size: int) -> int:
        with move_on_after(seconds := self.timing.upload_queue):
            while size > self._free:
                await self._freed.wait()
            self._free -= size
            return size
        raise HTTPException(503, f"other large uploads left no room for {seconds:g} s; send the body again")


class _Body:
    def __init__(self, uploads: Uploads, receive: Receive, length: int | None, limit: int) -> None:
        self._uploads, self._receive, self._most_bytes, self._limit = uploads, receive, length or limit, limit
        self._received, self._complete = 0, False
        self._seconds_left = uploads.timing.upload_total
        self.reserved = 0

    async def receive(self) -> Message:
        if self._complete:  # A stream now waits for its client to leave, which has no deadline.
            return await self._receive()
        self._check_size(self._most_bytes)
        message = await self._next_in_time()
        self._received += len(message.get("body", b""))
        self._complete = not message.get("more_body")
        self._check_size(self._received)
        if self._received > SMALL_BYTES and not self.reserved:
            self.reserved = await self._uploads.reserve(self._most_bytes)
        return message

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise HTTPException(413, f"the body is too large; the limit is {self._limit >> 20} MB, so send it in parts")

    async def _next_in_time(self) -> Message:
        now = asyncio.get_running_loop().time
        started, timing = now(), self._uploads.timing
        with move_on_after(min(timing.upload_silence, self._seconds_left)):
            message = await self._receive()
            self._seconds_left -= now() - started
            return message
        limits = f"it may pause for {timing.upload_silence:g} s, and take {timing.upload_total:g} s in all"
        raise HTTPException(408, f"the body came too slowly: {limits}. Nothing was stored", {"Connection": "close"})
