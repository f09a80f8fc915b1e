"""Finding events in the journal by their id or position."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from itertools import chain
from math import inf
from typing import NamedTuple

from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.db.prepared import Frequent
from tasks.journal import archive, packing
from tasks.journal.stored_text import ESCAPED, PAGE_BYTES, Whole, whole_of

_STORED = f"""
    SELECT position, ordering_key, event_type, {ESCAPED}, event_id, received_at, attributes
    FROM projection_engine.journal
"""
_SIZES = Frequent("""
    SELECT event_id, octet_length(data) FROM projection_engine.journal WHERE event_id = ANY(%s::text[])
    UNION ALL SELECT NULL, 1 FROM projection_engine.head WHERE archived_through > 0
""")
_IDS = "SELECT position, ordering_key, event_id FROM projection_engine.journal"
_RECEIVED_AT = """
    SELECT position, received_at FROM projection_engine.journal WHERE position <= %s ORDER BY position DESC LIMIT 1
"""
_ARCHIVED_AT_ONCE = 20_000  # Positions.


class Identity(NamedTuple):
    position: int
    ordering_key: str
    event_id: str


def at(tx: Statements, position: int) -> Whole | None:
    """None if the event was erased or refused."""
    recent = map(whole_of, tx.rows(f"{_STORED} WHERE position = %s", [position]))
    return next(chain(recent, archive.at(tx, {position})), None)


def pages_of_ids(tx: Statements, event_ids: Collection[str]) -> list[list[str]]:
    """Those of the ids that are stored, in groups that `with_ids` can read in bounded memory."""
    sizes = dict(tx.rows(_SIZES, [arrays.array(event_ids)]))
    if sizes.pop(None, None):
        sizes |= {one.event_id: len(one.text) for one in archive.with_ids(tx, set(event_ids) - sizes.keys())}
    pages: dict[int, list[str]] = defaultdict(list)
    total = 0
    for event_id, size in sizes.items():
        pages[(total := total + size) // PAGE_BYTES].append(event_id)
    return list(pages.values())


def with_ids(tx: Statements, event_ids: Collection[str]) -> Iterator[Whole]:
    found = list(map(whole_of, tx.rows(f"{_STORED} WHERE event_id = ANY(%s::text[])", [arrays.array(event_ids)])))
    return chain(found, archive.with_ids(tx, set(event_ids).difference(one.event_id for one in found)))


def _identity(event: Whole) -> Identity:
    return Identity(event.position, event.ordering_key, event.event_id)


def identities(tx: Statements, positions: Collection[int]) -> Iterator[Identity]:
    found = list(map(Identity._make, tx.rows(f"{_IDS} WHERE position = ANY(%s::bigint[])", [arrays.array(positions)])))
    return chain(found, map(_identity, archive.at(tx, set(positions).difference(one.position for one in found))))


def identities_of(tx: Statements, event_ids: Collection[str]) -> Iterator[Identity]:
    found = list(map(Identity._make, tx.rows(f"{_IDS} WHERE event_id = ANY(%s::text[])", [arrays.array(event_ids)])))
    return chain(found, map(_identity, archive.with_ids(tx, set(event_ids).difference(one.event_id for one in found))))


def identities_after(tx: Transaction, position: int, limit: int) -> list[Identity]:
    """An erasure of these events waits for the transaction. Events that are being erased are left out."""
    tx.advisory_lock(packing.LOCK, wait=True)  # Or those that are being archived would be left out too.
    page = f"{_IDS} WHERE position > %s ORDER BY position LIMIT %s FOR SHARE SKIP LOCKED"
    recent = list(map(Identity._make, tx.rows(page, [position, limit])))
    end = min(archive.through(tx), recent[-1].position if len(recent) == limit else inf)
    for after in range(position, int(end), _ARCHIVED_AT_ONCE):
        found, reached = archive.between(
            tx, after, int(min(after + _ARCHIVED_AT_ONCE, end)), lambda *_: True, lock="FOR SHARE SKIP LOCKED"
        )
        if found:
            return sorted([*map(_identity, found), *(one for one in recent if one.position <= reached)])
    return recent


def attributes_at(tx: Statements, positions: Collection[int]) -> dict[int, str]:
    """As JSON, for those that have any."""
    sql = "SELECT position, attributes FROM projection_engine.journal WHERE position = ANY(%s::bigint[])"
    return dict(tx.rows(f"{sql} AND attributes IS NOT NULL", [arrays.array(positions)]))


def received_by(tx: Statements, position: int) -> datetime | None:
    """When the last event up to this position was received."""
    recent = tx.row(_RECEIVED_AT, [position]) or (0, None)
    archived = archive.at(tx, range(max(recent[0], position - _ARCHIVED_AT_ONCE) + 1, position + 1))
    received_at: datetime | None = max([recent, *((one.position, one.received_at) for one in archived)])[1]
    return received_at
