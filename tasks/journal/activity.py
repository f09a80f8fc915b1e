"""Reading users' events key by key, to learn when each user was last active. `Moved` entries are left out."""

from collections.abc import Collection, Iterator

from models.events.corrections import MOVED
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.journal import archive, browsing, segments, survey
from tasks.journal.stored_text import JournalRow

# A loose index scan of both tables: it reads one index entry per key, however many events the user has.
_USERS = f"""
    WITH RECURSIVE keys (key) AS (
        SELECT greatest(%(after)s, 'user:')::text COLLATE "C"
        UNION ALL
        SELECT least(
            (SELECT min(ordering_key) FROM projection_engine.journal WHERE ordering_key > key),
            (SELECT min(ordering_key) FROM projection_engine.segments WHERE ordering_key > key)
        ) FROM keys WHERE key < 'user;'
    )
    SELECT key FROM keys WHERE key > greatest(%(after)s, 'user:') AND key < 'user;' AND NOT {survey.is_merged("key")}
    LIMIT %(limit)s
"""
# As in `entries.OF_KEY`, the key is bounded from both sides so that the planner must use the index of keys.
_RECENT = f"""
    SELECT key, position FROM unnest(%(keys)s::text[]) key, LATERAL (
        SELECT position FROM projection_engine.journal
        WHERE (ordering_key, position) > (key, %(after)s) AND ordering_key >= key AND ordering_key <= key
          AND event_type <> '{MOVED}'
        ORDER BY ordering_key DESC, position DESC LIMIT %(limit)s
    ) own
"""
_LAST_SEGMENTS = """
    SELECT key, id, last FROM unnest(%s::text[]) key, LATERAL (
        SELECT id, last FROM projection_engine.segments WHERE ordering_key >= key AND ordering_key <= key
        ORDER BY ordering_key DESC, first DESC LIMIT 1
    ) own
"""


def users_after(tx: Statements, key: str, limit: int) -> list[str]:
    """The next user keys in order, of users who have entries and are not merged into another user."""
    return tx.values(_USERS, {"after": key, "limit": limit})


def _positions(tx: Statements, keys: Collection[str], after: int, limit: int | None) -> list[tuple[str, int]]:
    return tx.rows(_RECENT, {"keys": arrays.array(keys), "after": after, "limit": limit})


def latest(tx: Statements, keys: Collection[str]) -> Iterator[JournalRow]:
    """The last event to arrive of each key. After a merge of archived events, it may be an earlier one."""
    recent = dict(_positions(tx, keys, 0, 1))
    yield from browsing.at(tx, recent.values())
    last = tx.rows(_LAST_SEGMENTS, [arrays.array(key for key in keys if key not in recent)])
    for _, key, events in archive.read(tx, [number for _, number, _ in last]):
        yield segments.as_row(position := max(events), key, events[position], placeholders=True)


def every(tx: Statements, keys: Collection[str], through: int) -> Iterator[JournalRow]:
    """All events of the keys. An event in a damaged segment comes as a placeholder."""
    for some in arrays.chunks(sorted(keys), 200):
        yield from browsing.at(tx, (position for _, position in _positions(tx, some, 0, None)))
        yield from archive.of_keys(tx, [(key, 0, through) for key in some], placeholders=True)


def since(tx: Statements, keys: Collection[str], position: int) -> set[str]:
    """The keys, among these, that have an event after this position."""
    found = {key for key, _ in _positions(tx, keys, position, 1)}
    if archive.through(tx) > position:
        found.update(key for key, _, last in tx.rows(_LAST_SEGMENTS, [arrays.array(keys)]) if last > position)
    return found
