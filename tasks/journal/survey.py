"""Questions about the journal that need no event's content: which keys it has, and how many events are waiting.

The functions that return `str` build SQL conditions for other packages' queries, and their arguments are SQL too.
"""

from collections.abc import Collection, Sequence
from typing import Any

from tasks.db import arrays
from tasks.db.database import Database, Statements
from tasks.journal import archive
from tasks.journal.entries import FOR_A_LANE
from tasks.journal.merges import OF_A_MERGE
from tasks.journal.segments import DAMAGED, WINDOW

_USUAL_SEGMENT = 100  # Events.

# Skips through the index of keys, `size` entries at a time.
_STARTS = """
    WITH RECURSIVE starts (key) AS (
        SELECT %(first)s::text COLLATE "C"
        UNION ALL
        SELECT (
            SELECT ordering_key FROM projection_engine.{table} WHERE ordering_key > key AND ordering_key < %(end)s
            ORDER BY ordering_key OFFSET %(size)s LIMIT 1
        ) FROM starts WHERE key IS NOT NULL
    )
    SELECT key FROM starts WHERE key IS NOT NULL LIMIT %(limit)s
"""
_KEYS = """
    SELECT DISTINCT ordering_key FROM projection_engine.journal
    WHERE ordering_key >= %(first)s AND ordering_key < %(end)s AND position + 0 >= %(from)s
    UNION SELECT ordering_key FROM projection_engine.segments
    WHERE ordering_key >= %(first)s AND ordering_key < %(end)s AND last >= %(from)s
"""
_KNOWN_KEYS = """
    SELECT key FROM unnest(%s::text[]) key, LATERAL (
        SELECT FROM projection_engine.journal WHERE ordering_key = key
        UNION ALL SELECT FROM projection_engine.segments WHERE ordering_key = key LIMIT 1
    ) found
"""
_TYPES = """
    SELECT event_type, count(*) AS events, max(received_at) AS last_received_at
    FROM projection_engine.journal GROUP BY event_type ORDER BY event_type
"""
_STARTING = "SELECT id FROM projection_engine.segments WHERE first > %s AND first <= %s"
# An archived event counts whatever its type.
_HAS_EVENTS = """(EXISTS (
    SELECT FROM projection_engine.journal
    WHERE ordering_key = %(key)s AND position > {after} AND position <= %(through)s
      AND (refolds OR {types} IS NULL OR event_type = ANY({types}))
) OR EXISTS (
    SELECT FROM projection_engine.segments WHERE ordering_key = %(key)s AND last > {after} AND first + 0 <= %(through)s
))"""
_WAITING = f"""
    SELECT event_type, count(*), count(*) FILTER (WHERE waits),
           extract(epoch FROM clock_timestamp() - min(received_at) FILTER (WHERE waits))::float
    FROM (
        SELECT event_type, received_at, position > (%(positions)s::bigint[])[slot %% %(lanes)s + 1] AS waits
        FROM projection_engine.journal
        WHERE position > %(after)s AND position <= %(through)s AND ordering_key <> ALL(%(except)s::text[])
          AND {FOR_A_LANE}
    ) events GROUP BY event_type
"""
_AGE_OF_NEXT = """
    SELECT extract(epoch FROM clock_timestamp() - received_at)::float FROM projection_engine.journal
    WHERE position > %s ORDER BY position LIMIT 1
"""
# The segment with the next archived event.
_NEXT_SEGMENT = f"""
    SELECT id, extract(epoch FROM clock_timestamp())::float FROM projection_engine.segments
    WHERE %(after)s < {archive.THROUGH} AND first > %(after)s - {WINDOW} AND last > %(after)s AND first <= coalesce(
        (SELECT min(first) FROM projection_engine.segments WHERE first > %(after)s), %(after)s
    ) ORDER BY (SELECT min(first + at) FROM unnest(offsets) at WHERE first + at > %(after)s) LIMIT 1
"""
_CHECKPOINT = "(%(positions)s::bigint[])[slot %% %(lanes)s + 1]"


def range_starts(tx: Statements, first: str, end: str, size: int, limit: int | None) -> list[str]:
    """The keys that cut the range from `first` to `end` into ranges of about `size` events."""
    asked, sizes = {"first": first, "end": end, "limit": limit}, {"journal": size, "segments": size // _USUAL_SEGMENT}
    starts = {key for table in sizes for key in tx.values(_STARTS.format(table=table), asked | {"size": sizes[table]})}
    return sorted(starts)[:limit]


def keys_between(tx: Statements, first: str, end: str, from_position: int) -> list[str]:
    return tx.values(_KEYS, {"first": first, "end": end, "from": from_position})


def known_keys(tx: Statements, keys: Collection[str]) -> set[str]:
    return set(tx.values(_KNOWN_KEYS, [arrays.array(keys)])) if keys else set()


def types(database: Database) -> list[Any]:
    """Count the events of each type, by reading the whole journal. Unreadable archived events count as `DAMAGED`."""
    with database.transaction(snapshot=True, by_key=False) as tx:
        found = {row["event_type"]: row for row in tx.records(_TYPES)}
        for after in range(0, archive.through(tx), WINDOW):
            for *_, events in archive.read(tx, tx.values(_STARTING, [after, after + WINDOW])):
                for one in events.values():
                    empty = {"event_type": one.event_type, "events": 0, "last_received_at": one.received_at}
                    row = found.setdefault(one.event_type, empty)
                    row |= {
                        "events": row["events"] + 1,
                        "last_received_at": max(row["last_received_at"], one.received_at),
                    }
    return [found[name] | ({"last_received_at": None} if name == DAMAGED else {}) for name in sorted(found)]


def has_events(tx: Statements, types: Sequence[str] | None, key: str, after: int, through: int) -> bool:
    asked = {"types": types, "key": key, "after": after, "through": through}
    return bool(tx.value(f"SELECT {has_events_after('%(after)s', '%(types)s::text[]')}", asked))


def has_events_after(after: str, types: str) -> str:
    """Whether the parameter `key` has an event of these types after a position, up to the parameter `through`."""
    return _HAS_EVENTS.format(after=after, types=types)


def waiting_by_type(
    tx: Statements, types: Sequence[str] | None, checkpoints: list[int], through: int, except_keys: Collection[str]
) -> list[tuple[str, int, int, float | None]]:
    """Each type's count of events after the lowest checkpoint, count of unapplied events, and their greatest age."""
    asked = {"through": through, "except": arrays.array(except_keys)}
    return tx.rows(_WAITING, unapplied_by(types, checkpoints) | asked)


def age_of_next(tx: Statements, position: int) -> float:
    """The seconds since the first event after this position was received, or 0 if there is none."""
    ages = [0.0, *tx.values(_AGE_OF_NEXT, [position])]
    for segment, now in tx.rows(_NEXT_SEGMENT, {"after": position}):
        later = (one for *_, events in archive.read(tx, [segment]) for at, one in events.items() if at > position)
        ages += (now - one.received_at.timestamp() for one in later if one.event_type != DAMAGED)
    return float(max(ages))


def is_merged(key: str) -> str:
    """Whether the key is merged into another."""
    return f"EXISTS (SELECT FROM projection_engine.aliases WHERE ordering_key = {key} OFFSET 0)"


def has_merge(key: str, received_from: str, received_by: str) -> str:
    """Whether the key has a `Merged` or `Moved` entry that was received between two times."""
    return f"""EXISTS (
        SELECT FROM projection_engine.journal
        WHERE ordering_key = {key} AND {OF_A_MERGE} AND received_at BETWEEN {received_from} AND {received_by} OFFSET 0
    )"""


def has_unapplied(key: str, received_by: str) -> str:
    """Whether the key has an unapplied event that was received by a time. Any unapplied archived event counts."""
    return f"""(EXISTS (
        SELECT FROM projection_engine.journal
        WHERE (ordering_key, position) > ({key}, %(after)s) AND ordering_key >= {key} AND ordering_key <= {key}
          AND position > {_CHECKPOINT} AND received_at <= {received_by} AND {FOR_A_LANE} OFFSET 0
    ) OR %(after)s < {archive.THROUGH} AND EXISTS (
        SELECT FROM projection_engine.segments WHERE ordering_key = {key} AND last > {_CHECKPOINT} OFFSET 0
    ))"""


def has_any_unapplied(received_by: str) -> str:
    """Like `has_unapplied`, for any key."""
    return f"""(%(after)s < {archive.THROUGH} OR {received_by} >= (
        SELECT received_at FROM projection_engine.journal
        WHERE position > %(after)s AND position > {_CHECKPOINT} AND {FOR_A_LANE} ORDER BY position LIMIT 1
    ))"""


def has_unapplied_merge(received_by: str) -> str:
    """Whether any `Merged` or `Moved` entry that was received by a time is unapplied."""
    return f"""({received_by} >= (
        SELECT min(received_at) FROM projection_engine.journal
        WHERE position > %(after)s AND position > {_CHECKPOINT} AND {OF_A_MERGE}
    ))"""


def unapplied_by(types: Sequence[str] | None, checkpoints: list[int]) -> dict[str, Any]:
    """The parameters that the `unapplied` conditions need, given a projector's types and its lanes' checkpoints."""
    return {"types": types, "positions": checkpoints, "lanes": len(checkpoints), "after": min(checkpoints)}
