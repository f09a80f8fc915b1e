"""Reading the state of all projectors' lanes, without locks. `checkpoints` locks and moves them."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from models.events.keys import slot_of
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.db.prepared import Frequent
from tasks.journal import aliases, survey
from tasks.journal.entries import HEAD
from tasks.runtime.service import Service

_OF_ALL = f"""
    SELECT projector, lane, tallies, checkpoints.xmax::text,
           position < {HEAD} AND paused IS NULL AND updated_at < now() - %s * interval '1 second'
    FROM projection_engine.checkpoints JOIN projection_engine.projectors ON name = projector ORDER BY projector, lane
"""
_FAR_BEHIND = f"""
    SELECT FROM projection_engine.checkpoints JOIN projection_engine.projectors ON name = projector
    WHERE paused IS NULL GROUP BY name HAVING max(position) < {HEAD} - 1000 LIMIT 1
"""
_FIRST_LANES = Frequent("""
    SELECT projector, lanes, position, paused = 'operator', checked_types
    FROM projection_engine.checkpoints JOIN projection_engine.projectors ON name = projector WHERE lane = 0
""")
_OF_KEY = Frequent(f"""
    SELECT {HEAD}, {aliases.RESOLVED}, (
        SELECT jsonb_agg(jsonb_build_array(name, parked.position IS NOT NULL, retry_at IS NOT NULL, paused) ORDER BY at)
        FROM unnest(%(names)s::text[], %(types)s::text[]) WITH ORDINALITY wanted (name, types, at)
        JOIN projection_engine.projectors USING (name)
        JOIN projection_engine.checkpoints ON checkpoints.projector = name AND lane = %(slot)s::int %% lanes
        LEFT JOIN projection_engine.parked ON parked.projector = name AND parked.ordering_key = %(key)s
        WHERE {survey.has_events_after("coalesce(parked.position, checkpoints.position)", "types::text[]")}
    )
""")

# A short backlog is searched once, which usually saves looking at each key.
_BEHIND_AMONG = f"""
    SELECT key FROM unnest(%(keys)s::text[]) key
    WHERE ({HEAD} - %(after)s > 20000 OR {survey.has_any_unapplied("'infinity'")})
      AND {survey.has_unapplied("key", "'infinity'")}
"""


class LaneState(NamedTuple):
    projector: str
    number: int
    counters: dict[str, int]
    locked_by: str  # The id of the transaction that last locked it.
    stalled: bool


def of_all(tx: Statements, stalled_after: float = 0) -> list[LaneState]:
    return [LaneState(*row) for row in tx.rows(_OF_ALL, [stalled_after])]


def any_far_behind(tx: Statements) -> bool:
    """Whether any projector that is not paused has all its lanes over 1,000 positions behind the head."""
    return tx.row(_FAR_BEHIND) is not None


def of_first_lanes(tx: Statements) -> list[tuple[Any, ...]]:
    """Each projector's name, lane count, first lane's position, whether an operator paused it, and checked types."""
    return tx.rows(_FIRST_LANES)


def behind_among(tx: Statements, types: Sequence[str], positions: list[int], keys: Collection[str]) -> list[str]:
    """The keys with a correction, or an event of these types, after the position of their lane."""
    return tx.values(_BEHIND_AMONG, survey.unapplied_by(types, positions) | {"keys": arrays.array(keys)})


def behind_on_key(service: Service, named: str, through: int, key: str | None = None) -> tuple[int, str, list[Any]]:
    """The head, the key that `named` resolves to, and the projectors that have yet to apply that key's events.

    Each projector is a list: its name, whether the key is parked, whether it will be retried, and its `paused`. All
    come from one snapshot. The query is repeated for a merged key, since only Python can compute a key's slot.
    """
    key = key or named
    types = {one.name: one.event_types for one in service.registry.with_rows() if one.owns(key)}
    wanted = {"names": list(types), "types": [None if own is None else arrays.array(own) for own in types.values()]}
    asked = {"named": named, "key": key, "slot": slot_of(key), "through": through}
    head, owner, behind = service.database.row(_OF_KEY, wanted | asked)
    return (head, key, behind or []) if owner == key else behind_on_key(service, named, through, owner)
