"""Strays: a user's events that are stored under another key, because no field that keys events names the user."""

import json
from collections.abc import Collection
from contextlib import suppress

from models.errors import Invalid
from models.events.corrections import VOIDED
from models.events.documents import fields_of
from models.events.keys import slot_of
from models.events.owners import FALLBACK_PREFIXES, Owners, literal_part
from tasks.db import arrays
from tasks.db.database import Database, Statements, Transaction
from tasks.journal import archive, browsing, corrections, entries, packing
from tasks.journal.segments import OnDamaged, is_damaged
from tasks.journal.selection import MENTIONS

_UNDER_PREFIX = "ordering_key >= %(prefix)s AND ordering_key < left(%(prefix)s, -1) || ';'"
_MENTIONING = f"SELECT position FROM projection_engine.journal WHERE {_UNDER_PREFIX} AND ({MENTIONS})"
_SEGMENTS = f"SELECT id FROM projection_engine.segments WHERE {_UNDER_PREFIX}"
_MOVE = "UPDATE projection_engine.journal SET ordering_key = %s, slot = %s WHERE position = ANY(%s::bigint[])"


def of_user(database: Database, owners: Owners, user_id: str, on_damaged: OnDamaged) -> list[int]:
    """Their positions, with those of their voids. It searches every event that is under a fallback key."""
    positions, ids = list[int](), dict[str, set[str]]()
    for event in browsing.at(database, _mentioning(database, literal_part(user_id)), on_damaged):
        if owners.of_event(event.event_type, event.text, json.loads(event.attributes or "{}")) == user_id:
            positions.append(event.position)
            ids.setdefault(event.ordering_key, set()).add(event.event_id)
    for page in entries.of_keys(database, [VOIDED], dict.fromkeys(ids, (0, entries.head(database))), placeholders=True):
        for void in page:
            with suppress(Invalid):
                if str(fields_of(void.text).get("voided_event_id")) in ids[void.ordering_key]:
                    positions.append(void.position)
    return positions


def _mentioning(tx: Statements, text: str) -> set[int]:
    found, data = set[int](), text.encode()
    for prefix in FALLBACK_PREFIXES:
        found.update(tx.values(_MENTIONING, {"prefix": prefix, "text": text}))
        for *_, events in archive.read(tx, tx.values(_SEGMENTS, {"prefix": prefix})):
            own = (at for at, one in events.items() if data in one.data or text in (one.attributes or ""))
            found.update(events if is_damaged(events) else own)
    return found


def move(tx: Transaction, positions: Collection[int], ordering_key: str) -> None:
    """Put them under a key that is being erased, to be deleted with the rest. The caller holds the append lock."""
    packing.unpack(tx, positions)
    tx.run(_MOVE, [ordering_key, slot_of(ordering_key), arrays.array(positions)])
    corrections.rekey(tx, dict.fromkeys(positions, ordering_key))
