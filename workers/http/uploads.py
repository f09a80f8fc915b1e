"""Limits on request bodies: the size and duration of each, and the memory that all of them hold together."""

import asyncio

from anyio import move_on_after
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

from tasks.runtime.timing import Timing
from workers.http.gzip_bodies import Unpacking

MAX_BODY_BYTES = 10 * 2**20
MAX_PUSH_BYTES = 15 * 2**20  # Pub/Sub's largest message, 10 MB, in base64 and with the most attributes.
PUSH_PATH = "/pubsub/push"
MAX_BYTES_IN_FLIGHT = 64 * 2**20
SMALL_BYTES = 64 * 2**10  # Uvicorn buffers this much anyway, so a smaller body needs no reservation.


class Uploads:
    """The memory budget for large bodies. A body reserves its full size, so half-read bodies cannot deadlock."""

    def __init__(self, timing: Timing) -> None:
        self.timing = timing
        self._free = MAX_BYTES_IN_FLIGHT
        self._freed = asyncio.Event()

    def release(self, size: int) -> None:
        self._free += size
        self._freed.set()
        self._freed = asyncio.Event()

    async def reserve(self, size: int) -> int:
        with move_on_after(seconds := self.timing.upload_queue):
            while size > self._free:
                await self._freed.wait()
            self._free -= size
            return size
        raise HTTPException(503, f"other large uploads left no room for {seconds:g} s; send the body again")


class Body:
    """One request's body, which keeps its reservation until closed. The size limit applies both packed and unpacked."""

    def __init__(self, uploads: Uploads, receive: Receive, headers: Headers, path: str) -> None:
        self._uploads, self._receive = uploads, receive
        self._limit = MAX_PUSH_BYTES if path == PUSH_PATH else MAX_BODY_BYTES
        self._length = None if "transfer-encoding" in headers else int(headers.get("content-length", 0))
        encoding = ", ".join(headers.getlist("content-encoding")).lower()
        # Pub/Sub never compresses a push. There the header is a publisher's attribute, so the data stays as it is.
        is_packed = encoding not in ("", "identity") and self._length != 0 and path != PUSH_PATH
        self._unpacking = Unpacking(self._next_in_time, encoding) if is_packed else None
        self._most_bytes = self._limit if is_packed else self._length or self._limit
        self._sent = self._received = self._reserved = 0
        self._complete, self._seconds_left = False, uploads.timing.upload_total

    async def receive(self) -> Message:
        if self._complete:  # A stream is waiting for the client to disconnect, which has no deadline.
            return await self._receive()
        self._check_size(self._length or 0)
        message = await (self._unpacking.receive() if self._unpacking else self._next_in_time())
        self._received += len(message.get("body", b""))
        self._complete = not message.get("more_body")
        self._check_size(max(self._received, self._sent))
        if self._received > SMALL_BYTES and not self._reserved:
            self._reserved = await self._uploads.reserve(self._received if self._complete else self._most_bytes)
        if self._complete:
            self._shrink_reservation(self._received)
        return message

    def close(self) -> None:
        self._shrink_reservation(0)
        self._unpacking = None  # Break the reference cycle, so that the buffers are freed at once.

    def _shrink_reservation(self, size: int) -> None:
        if self._reserved > size:
            self._uploads.release(self._reserved - size)
            self._reserved = size

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise HTTPException(413, f"the body is too large; the limit is {self._limit >> 20} MB, so send it in parts")

    async def _next_in_time(self) -> Message:
        now = asyncio.get_running_loop().time
        started, timing = now(), self._uploads.timing
        with move_on_after(min(timing.upload_silence, self._seconds_left)):
            message = await self._receive()
            self._seconds_left -= now() - started
            self._sent += len(message.get("body", b""))
            return message
        limits = f"it may pause for {timing.upload_silence:g} s, and take {timing.upload_total:g} s in all"
        raise HTTPException(408, f"the body came too slowly: {limits}. Nothing was stored", {"Connection": "close"})
