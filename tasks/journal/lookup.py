"""Finding events in the journal by their id or position."""

from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from itertools import chain
from math import inf
from typing import NamedTuple

from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.db.prepared import Frequent
from tasks.journal import archive, browsing, packing, segments
from tasks.journal.segments import DAMAGED, DIGEST, OnDamaged
from tasks.journal.stored_text import ESCAPED, JournalRow, row_of

_STORED = f"""
    SELECT position, ordering_key, event_type, {ESCAPED}, event_id, received_at, attributes
    FROM projection_engine.journal
"""
_IDS = "SELECT position, ordering_key, event_id, event_type FROM projection_engine.journal"
# A condition for a query that has the column `id`. Different ids can have one digest, so it compares the text too.
WITH_ID = "hashtext(event_id) = hashtext(id) AND event_id || '' = id"
# For a query that also has `key`. The `|| ''` keeps the planner off the index of keys, which is slow for a busy key.
UNDER_KEY = f"{WITH_ID} AND hashtext(ordering_key) = hashtext(key) AND ordering_key || '' = key"
_UNDER_KEYS = f"""
    SELECT own.* FROM unnest(%s::text[], %s::text[]) wanted (key, id), LATERAL ({_IDS} WHERE {UNDER_KEY} OFFSET 0) own
"""
_WITH_IDS = f"SELECT own.* FROM unnest(%s::text[]) id, LATERAL ({_IDS} WHERE {WITH_ID} LIMIT %s) own"
# The ids are looked up in the order of the index, so that one lookup finds the pages of the last in the CPU's cache.
_KNOWN = Frequent(f"""
    SELECT id FROM (SELECT id FROM unnest(%s::text[]) id ORDER BY hashtext(id)) ids, LATERAL (
        SELECT FROM projection_engine.journal WHERE {WITH_ID}
        UNION ALL
        SELECT FROM projection_engine.archived_ids WHERE {archive.THROUGH} > 0 AND digest = {DIGEST.format("id")}
        LIMIT 1
    ) found
""")
# For a query that has `id`: the key of each event with that id.
HOLDERS = f"""(
    SELECT ordering_key || '' FROM projection_engine.journal WHERE {WITH_ID}
    UNION ALL
    SELECT (SELECT ordering_key FROM projection_engine.segments WHERE segments.id = segment)
    FROM projection_engine.archived_ids WHERE digest = {DIGEST.format("id")}
) holders (key)"""
# For a query that has `key` and `id`: about how many events have both. It reads no segment.
COUNT_UNDER_KEY = f"""(SELECT count(*) FROM projection_engine.journal WHERE {UNDER_KEY}) + (
    SELECT count(*) FROM (SELECT {DIGEST.format("id")}) wanted (hash), projection_engine.archived_ids
    JOIN projection_engine.segments ON segments.id = segment WHERE digest = hash AND ordering_key = key
)"""
_ONLY_OF = f"""
    SELECT id, ARRAY(SELECT DISTINCT key FROM {HOLDERS}) FROM unnest(%(ids)s::text[]) id
    WHERE EXISTS (SELECT FROM {HOLDERS}) AND NOT EXISTS (SELECT FROM {HOLDERS} WHERE key <> ALL(%(keys)s::text[]))
"""
_RECEIVED_AT = """
    SELECT position, received_at FROM projection_engine.journal WHERE position <= %s ORDER BY position DESC LIMIT 1
"""
_ARCHIVED_AT_ONCE = 20_000  # Positions.


class Identity(NamedTuple):
    position: int
    ordering_key: str
    event_id: str
    event_type: str


def at(tx: Statements, position: int) -> JournalRow | None:
    """The event at a position: None if it was erased or refused, and a placeholder if its segment is damaged."""
    recent = map(row_of, tx.rows(f"{_STORED} WHERE position = %s", [position]))
    return next(chain(recent, archive.at(tx, {position}, placeholders=True)), None)


def known_ids(tx: Statements, event_ids: Collection[str]) -> set[str]:
    """The ids, among these, that a stored event has. Archived ids match by digest, so a false match is possible."""
    return set(tx.values(_KNOWN, [arrays.array(event_ids)]))


def ids_only_of(tx: Statements, keys: Collection[str], event_ids: Collection[str]) -> dict[str, list[str]]:
    """The ids, among these, that belong to events of these keys and of no other key, each with its keys."""
    return dict(tx.rows(_ONLY_OF, {"keys": arrays.array(keys), "ids": arrays.array(event_ids)})) if event_ids else {}


def with_ids(tx: Statements, event_ids: Collection[str], most: int | None = None) -> Iterator[JournalRow]:
    """The events with these ids. Many keys can share an id, so `most` roughly limits the events for each id."""
    recent = tx.values(_WITH_IDS, [arrays.array(event_ids), most]) if event_ids else []
    return _rows(tx, recent, archive.with_ids(tx, event_ids, most))


def under_keys(tx: Statements, pairs: Collection[tuple[str, str]]) -> Iterator[JournalRow]:
    """The events with these pairs of key and id. The key is the one that an event has after merges."""
    recent = tx.values(_UNDER_KEYS, arrays.columns(pairs)) if pairs else []
    return _rows(tx, recent, archive.under_keys(tx, pairs))


def _rows(tx: Statements, recent: list[int], archived: Iterable[JournalRow]) -> Iterator[JournalRow]:
    yield from browsing.at(tx, known := set(recent))
    yield from (one for one in archived if one.position not in known)


def identities_under(tx: Statements, pairs: Collection[tuple[str, str]]) -> set[Identity]:
    found = set(map(Identity._make, tx.rows(_UNDER_KEYS, arrays.columns(pairs)))) if pairs else set()
    return found.union(map(_identity, archive.under_keys(tx, pairs)))


def _identity(event: JournalRow) -> Identity:
    return Identity(event.position, event.ordering_key, event.event_id, event.event_type)


def identities(tx: Statements, positions: Collection[int], *, placeholders: bool = False) -> Iterator[Identity]:
    found = list(map(Identity._make, tx.rows(f"{_IDS} WHERE position = ANY(%s::bigint[])", [arrays.array(positions)])))
    archived = archive.at(tx, set(positions).difference(one.position for one in found), placeholders)
    return chain(found, map(_identity, archived))


def identities_of(tx: Statements, event_ids: Collection[str]) -> set[Identity]:
    found = set(map(Identity._make, tx.rows(_WITH_IDS, [arrays.array(event_ids), None])))
    return found.union(map(_identity, archive.with_ids(tx, event_ids)))


def identities_after(tx: Transaction, position: int, limit: int, on_damaged: OnDamaged) -> list[Identity]:
    """The next events after a position. It takes the archive's lock, so archiving and erasures wait for `tx`."""
    tx.advisory_lock(packing.LOCK, wait=True)
    page = f"{_IDS} WHERE position > %s ORDER BY position LIMIT %s"
    recent = list(map(Identity._make, tx.rows(page, [position, limit])))
    end = min(archive.through(tx), recent[-1].position if len(recent) == limit else inf)
    while position < end:
        through = int(min(position + _ARCHIVED_AT_ONCE, end))
        found, position = archive.between(tx, position, through, lambda _: True, placeholders=True)
        if found := segments.without_damaged(found, on_damaged):
            return sorted([*map(_identity, found), *(one for one in recent if one.position <= position)])
    return recent


def attributes_at(tx: Statements, positions: Collection[int]) -> dict[int, str]:
    """The attributes, as JSON, of the recent events at these positions that have any."""
    sql = "SELECT position, attributes FROM projection_engine.journal WHERE position = ANY(%s::bigint[])"
    return dict(tx.rows(f"{sql} AND attributes IS NOT NULL", [arrays.array(positions)]))


def received_by(tx: Statements, position: int) -> datetime | None:
    """When the last event up to this position was received."""
    recent = tx.row(_RECEIVED_AT, [position]) or (0, None)
    archived = archive.at(
        tx, {*range(max(recent[0], position - _ARCHIVED_AT_ONCE) + 1, position + 1)}, placeholders=True
    )
    archived = (one for one in archived if one.event_type != DAMAGED)
    received_at: datetime | None = max([recent, *((one.position, one.received_at) for one in archived)])[1]
    return received_at
