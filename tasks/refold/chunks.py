"""Cutting a projector's ordering keys into ranges, so that a refold of everything needs little memory at a time."""

from collections.abc import Iterator
from itertools import pairwise

from models.projection.projector import Projector
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.journal import survey

Chunk = tuple[str, str]  # From the first key up to, but not including, the second.

ALL_KEYS = "", "\U0010ffff"
MAX_KEYS = 5000  # The most keys in one refold. Only rows without events can give a chunk many more.

_OWNERS = """
    SELECT DISTINCT "{owner}" FROM "{table}" WHERE "{owner}" >= %(first)s AND (%(end)s IS NULL OR "{owner}" < %(end)s)
"""


def of_key(ordering_key: str) -> Chunk:
    return ordering_key, f"{ordering_key}\x01"


def _whole(projector: Projector) -> list[Chunk]:
    """One range for each kind of key that the projector's rows belong to. `user;` sorts after every `user:...`."""
    return [(prefix, f"{prefix[:-1]};") for prefix in sorted({table.prefix for table in projector.tables})]


def cut(tx: Statements, first: str, end: str, size: int, limit: int | None = None) -> list[Chunk]:
    return list(pairwise([*survey.range_starts(tx, first, end, size, limit), end]))


def plan(tx: Statements, projector: Projector, size: int) -> list[Chunk]:
    return [chunk for first, end in _whole(projector) for chunk in cut(tx, first, end, size)]


def following(tx: Statements, projector: Projector, key: str, size: int) -> Chunk:
    """The chunk that starts at this key. Past the last key, it wraps around to the first chunk."""
    whole = _whole(projector)
    first, end = next(((max(first, key), end) for first, end in whole if key < end), whole[0])
    return cut(tx, first, end, size, limit=2)[0]


def keys_in(tx: Statements, projector: Projector, chunk: Chunk, from_position: int = 0) -> Iterator[list[str]]:
    """The chunk's keys with an event at or after the position, in groups.

    From the start of the journal, this includes keys that have rows but no events.
    """
    first, end = chunk
    keys = set(survey.keys_between(tx, first, end, from_position))
    for table in projector.tables if from_position <= 1 else ():
        if first.startswith(prefix := table.prefix):
            bounds = {"first": first[len(prefix) :], "end": end[len(prefix) :] if end.startswith(prefix) else None}
            owners = tx.values(_OWNERS.format(table=table.name, owner=table.owner), bounds)
            keys.update(prefix + owner for owner in owners)
    return map(list, arrays.chunks(sorted(keys), MAX_KEYS))
