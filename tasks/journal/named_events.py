"""Finding the events that an operator names by id. Many keys may share an id, so only a few keys are listed."""

from collections.abc import Collection
from itertools import product

from tasks.db import arrays
from tasks.db.arguments import named
from tasks.db.database import Statements
from tasks.db.errors import NotFound, Problem
from tasks.journal import aliases, lookup
from tasks.journal.lookup import HOLDERS, Identity

_MOST_LISTED = 10
# The first key that has each id, and some others.
_KEYS = f"""
    SELECT id, first || ARRAY(SELECT key FROM {HOLDERS} WHERE key <> first LIMIT {10 * _MOST_LISTED})
    FROM unnest(%s::text[]) id, LATERAL (SELECT key FROM {HOLDERS} LIMIT 1) found (first)
"""


def find(tx: Statements, event_ids: Collection[str], key: str | None) -> list[Identity]:
    """The person's events with these ids, in order. With no key, an id that several keys have is an error."""
    pairs = _sole_keys(tx, event_ids) if key is None else product(aliases.of_person(tx, key), event_ids)
    return sorted(lookup.identities_under(tx, set(pairs)))


def require(tx: Statements, event_ids: Collection[str], key: str | None) -> list[Identity]:
    """Like `find`, but raises `NotFound` if any id has no event."""
    found = find(tx, event_ids, key)
    if unknown := set(event_ids).difference(one.event_id for one in found):
        whose = f" of {named(key)}" if key else ""
        raise NotFound(f"the journal has no event {min(unknown)!r}{whose}; see `projections rejected list`")
    return found


def _sole_keys(tx: Statements, event_ids: Collection[str]) -> list[tuple[str, str]]:
    keys = dict(tx.rows(_KEYS, [arrays.array(set(event_ids))]))
    for event_id, own in keys.items():
        if len(own) > 1:
            raise Problem(
                f"several keys have an event {event_id!r}: {listed(list(map(repr, sorted(set(own)))))}; "
                "choose one with --user or --key, or with user_id or ordering_key in a request or a task"
            )
    return [(key, event_id) for event_id, (key,) in keys.items()]


def listed(choices: list[str]) -> str:
    return ", ".join(choices[:_MOST_LISTED]) + (" and more" if choices[_MOST_LISTED:] else "")
