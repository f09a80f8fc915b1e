"""The queries with which `verify` checks and repairs the journal's tables.

The functions that read need a snapshot, and those that write need the append lock.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from models.events.keys import slot_of
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.journal import archive, entries, packing, segments, survey
from tasks.journal.segments import DIGEST
from tasks.journal.stored_text import text_of, unescaped

NAME = "(journal)"  # Stands in place of a projector's name in reports and metrics.

_OF_KEYS = "ordering_key = ANY(%(keys)s::text[])"

_RECORDED_KEYS = """
    SELECT ordering_key FROM projection_engine.aliases WHERE ordering_key >= %(first)s AND ordering_key < %(end)s
    UNION SELECT ordering_key FROM projection_engine.corrections
    WHERE ordering_key >= %(first)s AND ordering_key < %(end)s
"""
_POSITIONS = f"SELECT position FROM projection_engine.journal WHERE {_OF_KEYS} ORDER BY position + 0"
_PAGE = f"""
    SELECT {entries.COLUMNS}, event_id, refolds, attributes
    FROM (SELECT * FROM projection_engine.journal WHERE {{}} ORDER BY position LIMIT {entries.PAGE_EVENTS}) page
"""
_SEGMENTS_AFTER = "SELECT id FROM projection_engine.segments WHERE id > %s AND last > %s ORDER BY id LIMIT 1000"
_SLOTS = f"""
    SELECT ordering_key, slot FROM projection_engine.journal WHERE {_OF_KEYS}
    UNION SELECT ordering_key, slot FROM projection_engine.segments WHERE {_OF_KEYS}
"""
_SET_SLOTS = """
    UPDATE projection_engine.{} stored SET slot = own.slot FROM unnest(%s::text[], %s::int[]) own (key, slot)
    WHERE ordering_key = key AND stored.slot <> own.slot
"""
_SET_KEYS = """
    UPDATE projection_engine.journal SET ordering_key = key, slot = own.slot
    FROM unnest(%s::bigint[], %s::text[], %s::int[]) own (at, key, slot) WHERE position = at
"""
_MARK = "UPDATE projection_engine.journal SET refolds = true WHERE position = ANY(%s::bigint[])"
_LINKS = f"""
    SELECT position, ordering_key, target_id, stamp, event_type IS NULL, device_mark,
           array_remove(array_agg(target ORDER BY target), NULL)
    FROM projection_engine.corrections WHERE {_OF_KEYS} GROUP BY 1, 2, 3, 4, 5, 6
"""
_LACKS_IDS = f"""
    SELECT DISTINCT own.segment FROM unnest(%s::bigint[], %s::text[]) own (segment, id) WHERE NOT EXISTS (
        SELECT FROM projection_engine.archived_ids WHERE digest = {DIGEST.format("id")} AND segment = own.segment
    )
"""
_SURPLUS_IDS = """
    SELECT segment FROM (SELECT segment, count(*) FROM projection_engine.archived_ids GROUP BY segment) ids
    LEFT JOIN projection_engine.segments ON id = segment WHERE count > coalesce(cardinality(offsets), 0)
"""
_DROP_IDS = "DELETE FROM projection_engine.archived_ids WHERE segment = ANY(%s::bigint[])"
_ADD_IDS = f"""
    INSERT INTO projection_engine.archived_ids SELECT {DIGEST.format("id")}, %s FROM unnest(%s::text[]) id
"""
# The lowest correct value of each column of the head. A lower one makes appends and readers skip needed work.
_HEAD = {
    "has_tombstones": "EXISTS (SELECT FROM projection_engine.tombstones)",
    "has_aliases": "EXISTS (SELECT FROM projection_engine.aliases)",
    "awaits_targets": "EXISTS (SELECT FROM projection_engine.corrections WHERE target IS NULL AND number = 0)",
    "archived_through": "(SELECT max(last) FROM projection_engine.segments)",
}


class Stored(NamedTuple):
    """The columns of an event that the checks need. Reading every column would take twice as long."""

    position: int
    ordering_key: str
    event_type: str
    text: str
    event_id: str
    refolds: bool | None
    attributes: str | None


class Link(NamedTuple):
    """The stored record of a void or an amendment, with the positions of its targets."""

    ordering_key: str
    target_id: str
    stamp: str
    is_void: bool
    device_mark: str | None
    targets: list[int]


def keys_between(tx: Statements, first: str, end: str) -> list[str]:
    """The keys in the range that have an event, an alias or the record of a correction."""
    return sorted({*survey.keys_between(tx, first, end, 0), *tx.values(_RECORDED_KEYS, {"first": first, "end": end})})


def events_of(tx: Statements, keys: Collection[str]) -> Iterator[Stored]:
    """The keys' recent and archived events, in no particular order."""
    positions, done = tx.values(_POSITIONS, {"keys": arrays.array(keys)}), 0
    while some := positions[done : done + entries.PAGE_EVENTS]:
        yield from (page := _page(tx, "position = ANY(%s::bigint[])", arrays.array(some)))
        done += len(page) or len(some)
    for _, events in _segments(tx, archive.ids_after(tx, dict.fromkeys(keys, 0))):
        yield from events or ()


def _page(tx: Statements, condition: str, value: object) -> list[Stored]:
    rows = tx.rows(_PAGE.format(condition), [value])
    return [Stored(at, key, kind, unescaped(text), *rest) for at, key, kind, text, *rest in rows if text is not None]


def with_damage(tx: Statements, keys: Collection[str]) -> set[str]:
    """The keys that have a damaged segment."""
    found = archive.read(tx, archive.ids_after(tx, dict.fromkeys(keys, 0)))
    return {key for _, key, events in found if segments.is_damaged(events)}


def recent_after(tx: Statements, after: int) -> Iterator[list[Stored]]:
    """Pages of the events that are not archived."""
    while page := _page(tx, "position > %s", after):
        yield page
        after = page[-1].position


def archived_after(tx: Statements, after: int) -> Iterator[tuple[int, list[Stored] | None]]:
    """The id and events of each segment that reaches past a position. A damaged segment has None as its events."""
    last = 0
    while ids := tx.values(_SEGMENTS_AFTER, [last, after]) if after < archive.through(tx) or not after else []:
        yield from _segments(tx, ids)
        last = ids[-1]


def _segments(tx: Statements, ids: Sequence[int]) -> Iterator[tuple[int, list[Stored] | None]]:
    for number, key, events in archive.read(tx, ids):
        own = (
            Stored(at, key, one.event_type, text_of(one.data), one.event_id, one.refolds, one.attributes)
            for at, one in events.items()
        )
        yield number, None if segments.is_damaged(events) else list(own)


def wrong_slots(tx: Statements, keys: Collection[str]) -> set[str]:
    return {key for key, slot in tx.rows(_SLOTS, {"keys": arrays.array(keys)}) if slot != slot_of(key)}


def set_slots(tx: Transaction, keys: Collection[str]) -> None:
    for table in ("journal", "segments") if keys else ():
        tx.run(_SET_SLOTS.format(table), arrays.columns((key, slot_of(key)) for key in keys))


def set_keys(tx: Transaction, keys: Mapping[int, str]) -> None:
    """Move entries to other keys, by position. It cannot move an archived entry."""
    if keys:
        tx.run(_SET_KEYS, arrays.columns((position, key, slot_of(key)) for position, key in keys.items()))


def mark(tx: Transaction, positions: Collection[int]) -> None:
    tx.run(_MARK, [arrays.array(positions)])


def links(tx: Statements, keys: Collection[str]) -> dict[int, Link]:
    return {row[0]: Link(*row[1:]) for row in tx.rows(_LINKS, {"keys": arrays.array(keys)})}


def lacking_ids(tx: Statements, ids: Collection[tuple[int, str]]) -> list[int]:
    """Given pairs of segment and event id, the segments for which `archived_ids` lacks a pair."""
    return tx.values(_LACKS_IDS, arrays.columns(ids)) if ids else []


def with_surplus_ids(tx: Statements) -> list[int]:
    return tx.values(_SURPLUS_IDS)


def index_again(tx: Transaction, ids: Sequence[int]) -> None:
    """Rewrite these segments' rows in `archived_ids`."""
    tx.advisory_lock(packing.LOCK, wait=True)
    ids = sorted(set(ids).difference(archive.damaged_among(tx, ids)))  # A damaged segment's ids cannot be rebuilt.
    tx.run(_DROP_IDS, [arrays.array(ids)])
    for number, _, events in archive.read(tx, ids):
        tx.run(_ADD_IDS, [number, arrays.array(one.event_id for one in events.values())])


def too_low_in_head(tx: Statements) -> list[str]:
    """The columns of the head whose value is lower than the other tables require."""
    return [name for name, least in _HEAD.items() if tx.value(f"SELECT {name} < {least} FROM projection_engine.head")]


def raise_in_head(tx: Transaction, names: Collection[str]) -> None:
    for name in names:
        tx.run(f"UPDATE projection_engine.head SET {name} = greatest({name}, {_HEAD[name]})")
