"""The queries on the inbox table. An entry is read as a `Message` whose `index` is the entry's id."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime

from models.events.message import Message
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.db.prepared import Frequent

PAGE = 2000
_PAGE_BYTES = 16 * 2**20

SINCE = "SELECT recorded_at FROM projection_engine.inbox ORDER BY id"

# A page starts at the first entry of the transactions that have ended since the previous read. Starting at the lowest
# id would also be correct, but while any transaction stays open, that would scan every dead row deleted since it began.
# `id + 0` keeps the planner from looking for that minimum along the primary key.
_READ = Frequent(f"""
    WITH snapshots AS (SELECT %(seen)s::pg_snapshot AS seen, pg_current_snapshot() AS now), ended AS (
        SELECT id FROM projection_engine.inbox
        WHERE xid >= (SELECT pg_snapshot_xmax(seen)::text::bigint FROM snapshots)
          AND xid < (SELECT pg_snapshot_xmax(now)::text::bigint FROM snapshots)
        UNION ALL SELECT id FROM projection_engine.inbox WHERE xid = ANY(ARRAY(
            SELECT open::text::bigint FROM snapshots, pg_snapshot_xip(seen) open WHERE pg_visible_in_snapshot(open, now)
        ))
    ), page AS (
        SELECT *, row_number() OVER by_id <= %(most)s::int
                  AND sum(octet_length(event)) OVER by_id - octet_length(event) < {_PAGE_BYTES} AS fits
        FROM (
            SELECT id, event, recorded_at FROM projection_engine.inbox
            WHERE id >= (SELECT least(%(unread)s::bigint, min(id + 0)) FROM ended) ORDER BY id LIMIT %(most)s::int + 1
        ) found WINDOW by_id AS (ORDER BY id)
    )
    SELECT pg_current_snapshot()::text, min(id) FILTER (WHERE NOT fits),
           (SELECT is_called FROM projection_engine.inbox_id_seq), pg_postmaster_start_time(), now(),
           array_agg(event) FILTER (WHERE fits), array_agg(recorded_at) FILTER (WHERE fits),
           array_agg(id) FILTER (WHERE fits)
    FROM page
""")
_DELETE = Frequent("DELETE FROM projection_engine.inbox WHERE id = ANY(%s::bigint[])")
_LAST = "SELECT max(id) FROM projection_engine.inbox"
_ANY_THROUGH = "SELECT EXISTS (SELECT FROM projection_engine.inbox WHERE id <= %s)"
_MARK = """
    UPDATE projection_engine.inbox SET erased_keys = array_remove(erased_keys, %(key)s) || %(key)s::text
    WHERE id = ANY(%(ids)s::bigint[])
"""
_MARKED = "SELECT DISTINCT unnest(erased_keys) FROM projection_engine.inbox WHERE erased_keys IS NOT NULL"


@dataclass(frozen=True)
class Cursor:
    """Every entry that the snapshot `seen` shows has been read, except those from the id `unread` on."""

    seen: str | None = None
    unread: int | None = 0
    ever_used: bool = False  # Whether anything was ever recorded.
    server_start: datetime | None = None
    caught_up_at: datetime | None = None  # Any entry that has not been read was committed after this.


def read(tx: Statements, cursor: Cursor, *, most: int | None = None) -> tuple[list[Message], Cursor]:
    """The next committed entries, in the order in which they were recorded. Some may have been read before.

    `published_at` approximates the entry's commit time, so that an app's long transaction does not count as lag.
    """
    asked = {"seen": cursor.seen, "unread": cursor.unread, "most": PAGE if most is None else most}
    since = cursor.caught_up_at
    seen, unread, ever_used, server_start, now, events, times, ids = tx.row(_READ, asked)
    found = sorted(zip(ids, events, times, strict=True)) if ids else []
    page = [Message(event.encode(), published_at=max(at, since or at), index=number) for number, event, at in found]
    return page, Cursor(seen, unread, ever_used, server_start, now if unread is None else since)


def pages(tx: Statements) -> Iterator[list[Message]]:
    cursor = Cursor()
    while cursor.unread is not None:
        page, cursor = read(tx, cursor)
        yield page


def delete(tx: Statements, ids: Collection[int]) -> int:
    return int(tx.run(_DELETE, [arrays.array(ids)]).rowcount)


def last_id(tx: Statements) -> int:
    """The highest id in the inbox, or 0 if it is empty."""
    return tx.value(_LAST) or 0


def any_through(tx: Statements, last: int) -> bool:
    return bool(tx.value(_ANY_THROUGH, [last]))


def mark_erased(tx: Statements, ids: Collection[int], key: str) -> None:
    tx.run(_MARK, {"ids": arrays.array(ids), "key": key})


def erased_keys(tx: Statements) -> set[str]:
    return set(tx.values(_MARKED))
