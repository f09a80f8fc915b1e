"""Merged users: which user each went into. The table follows from the journal's merges; see `merges`."""

from collections.abc import Collection, Mapping

from models.events.merges import Aliases
from tasks.db import arrays
from tasks.db.database import Statements, Transaction

# For other packages' queries, with the parameter `named`.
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
    """The key that this one went into, or itself."""
    return of_keys(tx, [key]).resolved(key)


def of_person(tx: Statements, key: str) -> list[str]:
    """All the keys that are merged with this one, starting with the one that they went into."""
    final = resolved(tx, key)
    return [final, *merged_into(tx, [final])]


def merged_into(tx: Statements, keys: Collection[str]) -> dict[str, str]:
    """Each key that went into one of these, with that one."""
    return dict(tx.rows(_MERGED_INTO, [arrays.array(keys)]))


def of_people(tx: Statements, keys: Collection[str]) -> dict[str, str]:
    """These keys and all that are merged with them, each with the key that has its events now."""
    known = of_keys(tx, keys)
    owners = {key: known.resolved(key) for key in keys}
    return {owner: owner for owner in owners.values()} | merged_into(tx, set(owners.values())) | owners


def forget(tx: Transaction, final_keys: Collection[str]) -> None:
    tx.run(_FORGET, [arrays.array(final_keys)])


def store(tx: Transaction, owners: Mapping[str, str], position: int) -> None:
    """A key that is its own owner is merged no longer."""
    tx.run(_STORE, {"keys": arrays.array(owners), "owners": arrays.array(owners.values()), "position": position})
