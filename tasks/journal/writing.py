"""The journal's rows in COPY's binary format, the cheapest way into PostgreSQL."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from struct import Struct

from models.keys import slot_of
from models.parsing import Parsed
from tasks.database import Transaction

_COPY = """
    COPY projection_engine.journal (position, received_at, slot, event_id, event_type, ordering_key, attributes, data)
    FROM STDIN (FORMAT binary)
"""
_HEADER, _TRAILER, _NULL = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff", b"\xff\xff\xff\xff"
_POSTGRES_EPOCH, _MICROSECOND = datetime(2000, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
# The number of fields; the length and value of position, received_at and slot; the length of event_id.
_start = Struct("!hiqiqihi").pack
_length = Struct("!i").pack


def attributes_text(attributes: Mapping[str, str] | None) -> str | None:
    return json.dumps(dict(attributes), sort_keys=True) if attributes else None


def _field(text: str | None) -> bytes:
    return _NULL if text is None else _length(len(data := text.encode())) + data


def insert(tx: Transaction, events: Sequence[Parsed], after: int, now: datetime) -> None:
    if not events:
        return
    parts, received = [_HEADER], (now - _POSTGRES_EPOCH) // _MICROSECOND
    middles: dict[tuple[str, str], tuple[int, bytes]] = {}
    attributes: dict[tuple[tuple[str, str], ...], bytes] = {}
    for position, parsed in enumerate(events, after + 1):
        message, event_id = parsed.message, parsed.event.event_id.encode()
        if (middle := middles.get(alike := (parsed.event_type, parsed.ordering_key))) is None:
            middle = middles[alike] = slot_of(parsed.ordering_key), _field(alike[0]) + _field(alike[1])
        sent = _NULL
        if message.attributes and not (sent := attributes.get(items := tuple(message.attributes.items()), b"")):
            sent = attributes[items] = _field(attributes_text(message.attributes))
        at = (message.published_at - _POSTGRES_EPOCH) // _MICROSECOND if message.published_at else received
        start = _start(8, 8, position, 8, at, 2, middle[0], len(event_id))
        parts += start, event_id, middle[1], sent, _length(len(message.data)), message.data
    parts.append(_TRAILER)
    tx.copy(_COPY, b"".join(parts))
