"""Adding events to the journal, in COPY's binary format for speed, and deleting them."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from struct import Struct

from models.events.keys import slot_of
from models.events.parsed import Parsed
from tasks.db import arrays, formats
from tasks.db.database import Database, Transaction
from tasks.journal import archive, packing

_COPY = """
    COPY projection_engine.journal
        (position, received_at, slot, event_id, event_type, ordering_key, attributes, refolds, history, original, data)
    FROM STDIN (FORMAT binary)
"""
_DELETE_AT = """
    DELETE FROM projection_engine.journal WHERE position = ANY(%(positions)s::bigint[]);
    UPDATE projection_engine.corrections SET target = NULL WHERE target = ANY(%(positions)s::bigint[])
"""
_SOME_OF_KEYS = "SELECT position FROM projection_engine.journal WHERE ordering_key = ANY(%s::text[]) LIMIT 10000"
_SEGMENTS_AT_ONCE = 40
_HEADER, _TRAILER, _NULL = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff", b"\xff\xff\xff\xff"
_POSTGRES_EPOCH, _MICROSECOND = datetime(2000, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
# The number of fields; the length and value of position, received_at and slot; the length of event_id.
_start = Struct("!hiqiqihi").pack
_length = Struct("!i").pack
_TRUE = _length(1) + b"\x01"


def attributes_text(attributes: Mapping[str, str] | None) -> str | None:
    return json.dumps(dict(attributes), sort_keys=True) if attributes else None


def _field(text: str | None) -> bytes:
    return _NULL if text is None else _length(len(data := text.encode())) + data


def insert(tx: Transaction, events: Sequence[Parsed], after: int, now: datetime) -> None:
    if not events:
        return
    if any(parsed.refolds for parsed in events):
        formats.require(tx, "events were corrected or users merged")
    rows, received = bytearray(_HEADER), (now - _POSTGRES_EPOCH) // _MICROSECOND
    keys = {key: (slot_of(key), _field(key)) for key in {parsed.ordering_key for parsed in events}}
    types = {name: _field(name) for name in {parsed.event_type for parsed in events}}
    attributes: dict[tuple[tuple[str, str], ...], bytes] = {}
    for position, parsed in enumerate(events, after + 1):
        message, event_id = parsed.message, parsed.event.event_id.encode()
        slot, key = keys[parsed.ordering_key]
        sent = _NULL
        if message.attributes and not (sent := attributes.get(items := tuple(message.attributes.items()), b"")):
            sent = attributes[items] = _field(attributes_text(message.attributes))
        at = (min(message.published_at, now) - _POSTGRES_EPOCH) // _MICROSECOND if message.published_at else received
        rows += _start(11, 8, position, 8, at, 2, slot, len(event_id))
        rows += event_id
        rows += types[parsed.event_type]
        rows += key
        rows += sent
        rows += _TRUE if parsed.refolds else _NULL
        rows += _TRUE if parsed.history else _NULL
        if parsed.rewritten:
            rows += _length(len(message.data)) + message.data + _field(parsed.text)
        else:
            rows += _NULL + _length(len(message.data))
            rows += message.data
    rows += _TRAILER
    tx.copy(_COPY, bytes(rows))


def withdraw(tx: Transaction, *positions: int) -> None:
    """Delete events. A correction of a deleted event goes back to waiting for its target."""
    tx.run(_DELETE_AT, {"positions": arrays.array(positions)})


def delete_keys(database: Database, ordering_keys: Sequence[str]) -> int:
    """Delete the keys' events in short transactions, each under the archive's lock. Returns the number of events."""
    total = 0
    while True:
        with database.transaction() as tx:
            tx.advisory_lock(packing.LOCK, wait=True)
            archived = archive.ids_after(tx, dict.fromkeys(ordering_keys, 0))[:_SEGMENTS_AT_ONCE]
            recent = tx.values(_SOME_OF_KEYS, [arrays.array(ordering_keys)])
            if not (positions := [*recent, *packing.delete_segments(tx, archived)]):
                return total
            withdraw(tx, *positions)
        total += len(positions)
