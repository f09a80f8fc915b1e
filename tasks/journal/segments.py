"""The archive's format. A segment is some of one key's events, in order, as MessagePack compressed with Zstandard.

Its row holds the key and the positions, so that a merge or a search needs no decompression. Segments are stored, so
this can only gain fields at the end, which older code ignores.
"""

from collections.abc import Sequence
from datetime import datetime

import msgspec
import zstandard

from tasks.db.errors import Problem
from tasks.journal.stored_text import Whole, text_of

WINDOW = 2**19  # No segment spans this many positions, which bounds the search for those that hold a position.
MOST_EVENTS, MOST_BYTES = 256, 2**20
DIGEST = "hashtextextended({}, 0)"  # Of an event's id. It only finds segments to look in, so a collision does no harm.


class Packed(msgspec.Struct, array_like=True, gc=False):
    """The journal's other columns."""

    event_type: str
    event_id: str
    received_at: datetime
    attributes: str | None
    refolds: bool | None
    original: bytes | None
    data: bytes
    history: bool | None = None  # Older segments end before it.


_decode = msgspec.msgpack.Decoder(list[Packed]).decode


def packed(events: Sequence[Packed]) -> bytes:
    return zstandard.ZstdCompressor(level=9, write_checksum=True).compress(msgspec.msgpack.encode(events))


def unpacked(segment_id: int, first: int, offsets: Sequence[int], data: memoryview) -> dict[int, Packed]:
    """By position."""
    try:
        return {first + at: one for at, one in zip(offsets, _decode(zstandard.decompress(data)), strict=True)}
    except (zstandard.ZstdError, msgspec.MsgspecError, ValueError):
        raise Problem(f"segment {segment_id} of the archive is damaged; restore its row from a backup") from None


def whole(position: int, key: str, one: Packed) -> Whole:
    rest = one.event_id, one.received_at, one.attributes, one.original, one.refolds, one.history
    return Whole(position, key, one.event_type, text_of(one.data), *rest)
