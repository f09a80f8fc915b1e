"""The archive's format. A segment is some of one key's events, in order, as MessagePack compressed with Zstandard.

The segment's row holds the key and the positions, so a search by either needs no decompression. Segments outlive
releases, so `Packed` may only gain fields at its end, where older code ignores them.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime

import msgspec
import zstandard

from models.events.envelope import EPOCH, RESERVED
from tasks.db.errors import Damaged
from tasks.journal.stored_text import JournalRow, text_of

WINDOW = 2**19  # No segment spans this many positions, which bounds the search for those that hold a position.
MOST_EVENTS, MOST_BYTES = 256, 2**20
DIGEST = "hashtextextended({}, 0)"  # Of an event's id. It only finds segments to look in, so a collision does no harm.
DAMAGED = f"{RESERVED}Damaged"  # The type of a placeholder for an event in a damaged segment. Its text is the cause.
DAMAGE = "of the archive is damaged"

OnDamaged = Callable[[int, str], object]  # Called with the position of an unreadable event, and the cause.


class Packed(msgspec.Struct, array_like=True, gc=False):
    """An archived event: the journal's columns other than the position, slot and key."""

    event_type: str
    event_id: str
    received_at: datetime
    attributes: str | None
    refolds: bool | None
    original: bytes | None
    data: bytes
    history: bool | None = None  # Older segments lack this field.


_decode = msgspec.msgpack.Decoder(list[Packed]).decode


def packed(events: Sequence[Packed]) -> bytes:
    return zstandard.ZstdCompressor(level=9, write_checksum=True).compress(msgspec.msgpack.encode(events))


def unpacked(segment_id: int, first: int, offsets: Sequence[int], data: memoryview) -> dict[int, Packed]:
    """A segment's events by position. A damaged segment gives placeholders, so only work that needs them fails."""
    try:
        return {first + at: one for at, one in zip(offsets, _decode(zstandard.decompress(data)), strict=True)}
    except (zstandard.ZstdError, msgspec.MsgspecError, ValueError, MemoryError):  # A damaged header can claim any size.
        placeholder = Packed(DAMAGED, "", EPOCH, None, True, None, why_damaged(segment_id).encode())
        return dict.fromkeys((first + at for at in offsets or [0]), placeholder)


def why_damaged(segment_id: int) -> str:
    return f"segment {segment_id} {DAMAGE}; restore its `data` from a backup"


def named_in(error: str) -> int | None:
    """The id of the damaged segment that an error text names, if it names one."""
    found = re.match(rf"(?:Damaged: )?segment ([0-9]{{1,18}}) {DAMAGE}", error)
    return int(found[1]) if found else None


def is_damaged(events: Mapping[int, Packed]) -> bool:
    return next(iter(events.values())).event_type == DAMAGED


def intact(events: dict[int, Packed]) -> dict[int, Packed]:
    """The segment's events. Raises `Damaged` if they are placeholders."""
    if is_damaged(events):
        raise Damaged(next(iter(events.values())).data.decode())
    return events


def without_damaged(events: Sequence[JournalRow], on_damaged: OnDamaged) -> list[JournalRow]:
    for one in events:
        if one.event_type == DAMAGED:
            on_damaged(one.position, one.text)
    return [one for one in events if one.event_type != DAMAGED]


def as_row(position: int, key: str, one: Packed, *, placeholders: bool = False) -> JournalRow:
    if one.event_type == DAMAGED and not placeholders:
        raise Damaged(one.data.decode())
    rest = one.event_id, one.received_at, one.attributes, one.original, one.refolds, one.history
    return JournalRow(position, key, one.event_type, text_of(one.data), *rest)
