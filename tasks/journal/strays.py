"""Strays: a user's events that are stored under another key, because the field that names the user keys no event.

An example is an event of an undeclared type that has the user's id only in `metadata` or in an attribute.
"""

import json
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from models.errors import Invalid
from models.events.corrections import VOIDED
from models.events.documents import fields_of
from models.events.keys import slot_of, user_key, user_of
from models.events.owners import Owners, literal_part
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.journal import archive, browsing, corrections, entries, packing
from tasks.journal.segments import OnDamaged, Packed, is_damaged
from tasks.journal.selection import MENTIONS, sought

_UNDER_PREFIX = "ordering_key >= %(prefix)s AND ordering_key < left(%(prefix)s, -1) || ';'"
_MENTIONING = f"SELECT position FROM projection_engine.journal WHERE {_UNDER_PREFIX} AND ({MENTIONS})"
_LATER = """
    SELECT position FROM projection_engine.journal WHERE position > %s AND ordering_key || '' LIKE ANY(%s::text[])
"""
_SEGMENTS = f"SELECT id FROM projection_engine.segments WHERE {_UNDER_PREFIX}"
_MOVE = "UPDATE projection_engine.journal SET ordering_key = %s, slot = %s WHERE position = ANY(%s::bigint[])"


def of_keys(
    tx: Statements,
    owners: Owners,
    keys: Collection[str],
    on_damaged: OnDamaged = lambda *_: None,
    after: int | None = None,
) -> dict[str, list[int]]:
    """Maps each key that has strays to their positions, and to the positions of their voids.

    It searches all events under the key prefixes of `owners`, or only the recent events `after` a position.
    """
    users, found = set(filter(None, map(user_of, keys))), defaultdict[str, list[int]](list)
    if after is None:
        suspects = _mentioning(tx, owners.prefixes, sought(map(literal_part, users))) if users else set()
    else:
        suspects = set(tx.values(_LATER, [after, [f"{prefix}%" for prefix in owners.prefixes]]))
    owner_of = dict[tuple[str, str], set[str]]()  # By an event's key and id.
    for event in browsing.at(tx, suspects, on_damaged):
        if (user := owners.of_event(event.event_type, event.text, json.loads(event.attributes or "{}"))) in users:
            found[user_key(user)].append(event.position)
            owner_of.setdefault((event.ordering_key, event.event_id), set()).add(user_key(user))
    spans = dict.fromkeys((key for key, _ in owner_of), (0, entries.head(tx)))
    for void in (one for page in entries.of_keys(tx, [VOIDED], spans, placeholders=True) for one in page):
        with suppress(Invalid):
            for key in owner_of.get((void.ordering_key, str(fields_of(void.text).get("voided_event_id"))), ()):
                found[key].append(void.position)
    return found


def _mentioning(tx: Statements, prefixes: list[str], texts: list[str]) -> set[int]:
    def mentions(event: Packed) -> bool:
        return any(text.encode() in event.data or text in (event.attributes or "") for text in texts)

    found = set[int]()
    for prefix in prefixes:
        found.update(tx.values(_MENTIONING, {"prefix": prefix, "texts": texts}))
        for *_, events in archive.read(tx, tx.values(_SEGMENTS, {"prefix": prefix})):
            found.update(events if is_damaged(events) else (at for at, one in events.items() if mentions(one)))
    return found


def move(tx: Transaction, positions: Collection[int], ordering_key: str) -> None:
    """Move strays under a key that is being erased, to be deleted with its events.

    The caller holds the append lock and, if any of the strays is archived, every lane.
    """
    packing.unpack(tx, positions)
    tx.run(_MOVE, [ordering_key, slot_of(ordering_key), arrays.array(positions)])
    corrections.rekey(tx, dict.fromkeys(positions, ordering_key))
