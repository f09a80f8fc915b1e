"""The events that a projector skips for good, in rebuilds too, because their dead letters were discarded."""

from collections.abc import Collection

from models.projection.projector import Projector
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.journal import lookup

_ADD = """
    INSERT INTO projection_engine.discards (projector, ordering_key, position)
    SELECT * FROM unnest(%s::text[], %s::text[], %s::bigint[]) ON CONFLICT DO NOTHING
"""
_OF_KEYS = """
    SELECT ordering_key, array_agg(position) FROM projection_engine.discards
    WHERE projector = %s AND ordering_key = ANY(%s::text[]) GROUP BY ordering_key
"""
_BY_POSITION = "SELECT position, array_agg(projector ORDER BY projector) FROM projection_engine.discards GROUP BY 1"
_POSITIONS = "SELECT position FROM projection_engine.discards WHERE ordering_key = ANY(%s::text[])"
_MOVE = """
    UPDATE projection_engine.discards SET ordering_key = moved.key
    FROM unnest(%s::bigint[], %s::text[]) moved (position, key)
    WHERE ordering_key = ANY(%s::text[]) AND discards.position = moved.position
"""


def add(tx: Statements, discarded: Collection[tuple[str, str, int]]) -> None:
    """Each item is a projector's name, an ordering key and a position."""
    if discarded:
        tx.run(_ADD, arrays.columns(discarded))


def of_keys(tx: Statements, projector: Projector, keys: Collection[str]) -> dict[str, set[int]]:
    return {key: set(positions) for key, positions in tx.rows(_OF_KEYS, [projector.name, arrays.array(keys)])}


def by_position(tx: Statements) -> dict[int, list[str]]:
    """The projectors that skip each event."""
    return dict(tx.rows(_BY_POSITION))


def follow_events(tx: Statements, keys: Collection[str]) -> None:
    """Move these keys' discards to the keys that their events now have."""
    events = lookup.identities(tx, tx.values(_POSITIONS, [arrays.array(keys)]))
    if found := [(one.position, one.ordering_key) for one in events]:
        tx.run(_MOVE, [*arrays.columns(found), arrays.array(keys)])
