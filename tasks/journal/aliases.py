"""The table of aliases, which maps each merged user's key to its owner: the key that now holds their events.

The table is derived from the journal's merges; see `merges`.
"""

from collections.abc import Collection, Mapping

from models.events.merges import Aliases
from tasks.db import arrays
from tasks.db.database import Statements, Transaction

# SQL for the owner of the parameter `named`, for other packages' queries.
RESOLVED = "coalesce((SELECT into_key FROM projection_engine.aliases WHERE ordering_key = %(named)s), %(named)s)"
_ALL = "SELECT ordering_key, into_key FROM projection_engine.aliases"
_KNOWN = f"{_ALL} WHERE ordering_key = ANY(%s::text[])"
_MERGED_INTO = f"{_ALL} WHERE into_key = ANY(%s::text[]) ORDER BY position, ordering_key"
_FORGET = "DELETE FROM projection_engine.aliases WHERE into_key = ANY(%s::text[])"
# `position` is the journal's head before the append that gave the key its present owner.
_STORE = """
    INSERT INTO projection_engine.aliases SELECT *, %(position)s FROM unnest(%(keys)s::text[], %(owners)s::text[])
    ON CONFLICT (ordering_key) DO UPDATE SET into_key = excluded.into_key, position = excluded.position;
    DELETE FROM projection_engine.aliases WHERE ordering_key = ANY(%(keys)s::text[]) AND into_key = ordering_key
"""


def of_keys(tx: Statements, keys: Collection[str]) -> Aliases:
    return Aliases(tx.rows(_KNOWN, [arrays.array(keys)]) if keys else ())


def resolved(tx: Statements, key: str) -> str:
    """The key's owner, which is the key itself unless it was merged."""
    return of_keys(tx, [key]).resolved(key)


def of_person(tx: Statements, key: str) -> list[str]:
    """All the keys that are merged with this key, starting with their owner."""
    owner = resolved(tx, key)
    return [owner, *merged_into(tx, [owner])]


def merged_into(tx: Statements, keys: Collection[str]) -> dict[str, str]:
    """Maps each key that was merged into one of these keys to its owner."""
    return dict(tx.rows(_MERGED_INTO, [arrays.array(keys)]))


def of_people(tx: Statements, keys: Collection[str]) -> dict[str, str]:
    """Maps these keys, and all keys that are merged with them, to their owners."""
    known = of_keys(tx, keys)
    owners = {key: known.resolved(key) for key in keys}
    return {owner: owner for owner in owners.values()} | merged_into(tx, set(owners.values())) | owners


def forget(tx: Transaction, owners: Collection[str]) -> None:
    tx.run(_FORGET, [arrays.array(owners)])


def store(tx: Transaction, owners: Mapping[str, str], position: int) -> None:
    """Record the owners. A key that is its own owner loses its alias."""
    tx.run(_STORE, {"keys": arrays.array(owners), "owners": arrays.array(owners.values()), "position": position})
