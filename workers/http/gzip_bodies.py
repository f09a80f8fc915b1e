"""Unpacking a gzip request body in small pieces, so that `workers.http.uploads` can stop at the size limit."""

import zlib

from anyio.lowlevel import checkpoint
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

_PIECE_BYTES = 64 * 2**10
_MAX_MEMBERS = 10_000  # Concatenated gzip files. Empty ones cost time without reaching the size limit.
_GZIP = 16 + zlib.MAX_WBITS


class Unpacking:
    def __init__(self, receive: Receive, encoding: str) -> None:
        self._receive, self._encoding = receive, encoding
        self._member, self._members = zlib.decompressobj(_GZIP), 1
        self._packed, self._more = b"", True

    async def receive(self) -> Message:
        if self._encoding not in ("gzip", "x-gzip"):
            cause = f"Content-Encoding is {self._encoding[:40]!r}; send the body as gzip, or uncompressed"
            raise HTTPException(415, cause, {"Accept-Encoding": "gzip"})
        if self._more and not self._packed:
            if (message := await self._receive())["type"] != "http.request":
                return message
            self._packed, self._more = message.get("body", b""), message.get("more_body", False)
        await checkpoint()
        piece = self._next_piece()
        is_input_used_up = not (self._more or self._packed)
        if is_input_used_up and not (piece or self._member.eof):
            raise HTTPException(400, "the gzip body is cut short. Nothing was stored")
        return {"type": "http.request", "body": piece, "more_body": not (is_input_used_up and self._member.eof)}

    def _next_piece(self) -> bytes:
        if self._member.eof and self._packed:
            self._member, self._members = zlib.decompressobj(_GZIP), self._members + 1
        if self._members > _MAX_MEMBERS:
            raise HTTPException(413, f"the body joins over {_MAX_MEMBERS:,} gzip files; compress it as one")
        try:
            piece = self._member.decompress(self._packed, _PIECE_BYTES)
        except zlib.error as error:
            raise HTTPException(400, f"the body is not valid gzip ({error}). Nothing was stored") from None
        self._packed = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
        return piece
