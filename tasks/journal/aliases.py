"""Merged users: which user each went into, and moving their events there."""

from collections.abc import Collection, Mapping

from models.events.corrections import MERGED, Aliases
from models.events.keys import slot_of
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.journal import packing

_KNOWN = "SELECT ordering_key, into_key FROM projection_engine.aliases WHERE ordering_key = ANY(%s::text[])"
_MERGED_INTO = "SELECT ordering_key FROM projection_engine.aliases WHERE into_key = %s ORDER BY position"
_ALL_MERGED_INTO = "SELECT ordering_key, into_key FROM projection_engine.aliases WHERE into_key = ANY(%s::text[])"
_FORGET = "DELETE FROM projection_engine.aliases WHERE into_key = %s"
_MOVES = (
    "unnest(%(olds)s::text[], %(intos)s::text[], %(slots)s::int[], %(positions)s::bigint[]) moves (old, new, slot, at)"
)
# A merge itself stays under the old key, where it makes the lane remove that key's rows.
_MOVE = f"""
    UPDATE projection_engine.head SET rewrites = rewrites + 1;
    UPDATE projection_engine.aliases SET into_key = new FROM {_MOVES} WHERE into_key = old;
    INSERT INTO projection_engine.aliases SELECT old, new, at FROM {_MOVES};
    UPDATE projection_engine.corrections SET ordering_key = new FROM {_MOVES} WHERE ordering_key = old;
    UPDATE projection_engine.journal SET ordering_key = new, slot = moves.slot FROM {_MOVES}
    WHERE ordering_key = old AND event_type <> '{MERGED}' RETURNING position, event_id, old
"""
_UNAPPLIED = """
    SELECT key FROM unnest(%s::text[], %s::bigint[]) wanted (key, through)
    WHERE (SELECT position FROM projection_engine.aliases WHERE ordering_key = key) > through
       OR (SELECT max(position) FROM projection_engine.aliases WHERE into_key = key) > through
"""


def of_keys(tx: Statements, keys: Collection[str]) -> Aliases:
    return Aliases(tx.rows(_KNOWN, [arrays.array(keys)]))


def resolved(tx: Statements, key: str) -> str:
    """The key that this one went into, or itself."""
    return of_keys(tx, [key]).resolved(key)


def of_person(tx: Statements, key: str) -> list[str]:
    """All the keys that are merged with this one, starting with the one that they went into."""
    final = resolved(tx, key)
    return [final, *tx.values(_MERGED_INTO, [final])]


def merged_into(tx: Statements, keys: Collection[str]) -> dict[str, str]:
    """Each key that went into one of these, with that one."""
    return dict(tx.rows(_ALL_MERGED_INTO, [arrays.array(keys)]))


def forget(tx: Transaction, final_key: str) -> None:
    tx.run(_FORGET, [final_key])


def move(tx: Transaction, merges: Mapping[str, tuple[str, int]]) -> dict[int, tuple[str, str]]:
    """Given each old key's final key and position, returns each moved event's id and old key, by its position."""
    olds, intos, slots, positions = arrays.columns((old, new, slot_of(new), at) for old, (new, at) in merges.items())
    moved = tx.rows(_MOVE, {"olds": olds, "intos": intos, "slots": slots, "positions": positions})
    archived = packing.rekey(tx, {old: new for old, (new, _) in merges.items()})
    return {position: (event_id, old) for position, event_id, old in moved} | archived


def still_merging(tx: Statements, through: Mapping[str, int]) -> set[str]:
    """The keys whose events have moved by a merge that comes after their position."""
    return set(tx.values(_UNAPPLIED, [arrays.array(through), arrays.array(through.values())]))
