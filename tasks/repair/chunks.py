"""Cutting a projector's ordering keys into ranges, so that a refold of everything needs little memory at a time."""

from collections.abc import Iterator
from itertools import pairwise

from models.keys import PREFIXES
from models.projector import Projector
from tasks.database import Statements

Chunk = tuple[str, str]  # From the first key up to, but not including, the second.

MAX_KEYS = 5000  # In one refold. Only rows that no event explains can make a chunk hold many more.

# Hops along the index, `size` events at a time.
_STARTS = """
    WITH RECURSIVE starts (key) AS (
        SELECT %(first)s::text COLLATE "C"
        UNION ALL
        SELECT (
            SELECT ordering_key FROM projection_engine.journal WHERE ordering_key > key AND ordering_key < %(end)s
            ORDER BY ordering_key OFFSET %(size)s LIMIT 1
        ) FROM starts WHERE key IS NOT NULL
    )
    SELECT key FROM starts WHERE key IS NOT NULL LIMIT %(limit)s
"""
_KEYS = """
    SELECT DISTINCT ordering_key FROM projection_engine.journal
    WHERE ordering_key >= %s AND ordering_key < %s AND position + 0 >= %s
"""
_OWNERS = """
    SELECT DISTINCT "{owner}" FROM "{table}" WHERE "{owner}" >= %(first)s AND (%(end)s IS NULL OR "{owner}" < %(end)s)
"""


def of_key(ordering_key: str) -> Chunk:
    return ordering_key, f"{ordering_key}\x01"


def _whole(projector: Projector) -> list[Chunk]:
    """A range for each kind of key that its rows belong to: `user;` follows every `user:...`."""
    return [(prefix, f"{prefix[:-1]};") for prefix in sorted({PREFIXES[table.owner] for table in projector.tables})]


def _cut(tx: Statements, first: str, end: str, size: int, limit: int | None = None) -> list[Chunk]:
    return list(pairwise([*tx.values(_STARTS, {"first": first, "end": end, "size": size, "limit": limit}), end]))


def plan(tx: Statements, projector: Projector, size: int) -> list[Chunk]:
    return [chunk for first, end in _whole(projector) for chunk in _cut(tx, first, end, size)]


def following(tx: Statements, projector: Projector, key: str, size: int) -> Chunk:
    """The chunk that starts at this key; after the last, the first again."""
    whole = _whole(projector)
    first, end = next(((max(first, key), end) for first, end in whole if key < end), whole[0])
    return _cut(tx, first, end, size, limit=2)[0]


def keys_in(tx: Statements, projector: Projector, chunk: Chunk, from_position: int = 0) -> Iterator[list[str]]:
    """The keys with an event at or after that position; from the start, also those that have only rows."""
    first, end = chunk
    keys = set(tx.values(_KEYS, [first, end, from_position]))
    for table in projector.tables if from_position <= 1 else ():
        if first.startswith(prefix := PREFIXES[table.owner]):
            bounds = {"first": first[len(prefix) :], "end": end[len(prefix) :] if end.startswith(prefix) else None}
            owners = tx.values(_OWNERS.format(table=table.name, owner=table.owner), bounds)
            keys.update(prefix + owner for owner in owners)
    ordered = sorted(keys)
    return (ordered[start : start + MAX_KEYS] for start in range(0, len(ordered), MAX_KEYS))
