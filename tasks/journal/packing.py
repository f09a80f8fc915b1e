"""Moving events into the archive and out of it. Each step is one transaction, so a kill loses nothing.

Corrections and merges are few, and other tables refer to them, so they stay in the journal's table.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import timedelta

from msgspec.structs import astuple

from models.events.envelope import RESERVED
from models.events.keys import slot_of
from tasks.db import arrays, formats
from tasks.db.database import Database, Transaction
from tasks.journal import archive, segments
from tasks.journal.segments import DIGEST, WINDOW, Packed
from tasks.journal.stored_text import PAGE_BYTES, text_of

LOCK = "archive step"  # The advisory lock that is held while events move into or out of the archive.
_STEP_EVENTS = 5000
_COLUMNS = ", ".join(Packed.__struct_fields__)
_MOVABLE = f"NOT starts_with(event_type, '{RESERVED}')"

_BOUND = f"""
    SELECT coalesce((
        SELECT position - 1 FROM projection_engine.journal
        WHERE position > {archive.THROUGH} AND received_at > now() - %s ORDER BY position LIMIT 1
    ), (SELECT position FROM projection_engine.head))
"""
_RAISE = "UPDATE projection_engine.head SET archived_through = %(bound)s WHERE archived_through < %(bound)s"
_FIRST = f"""
    SELECT position FROM projection_engine.journal
    WHERE position > %s AND position <= %s AND {_MOVABLE} ORDER BY position LIMIT 1
"""
_IN_WINDOW = f"""
    SELECT array_agg(position ORDER BY position),
           array_agg(octet_length(data) + coalesce(octet_length(original), 0) ORDER BY position)
    FROM projection_engine.journal WHERE position >= %s AND position <= %s AND {_MOVABLE} GROUP BY ordering_key || ''
"""
# An event that is being erased, merged or reread is left for the next run.
_TAKE = f"""
    DELETE FROM projection_engine.journal WHERE position = ANY(ARRAY(
        SELECT position FROM projection_engine.journal WHERE position = ANY(%s::bigint[]) AND {_MOVABLE}
        FOR UPDATE SKIP LOCKED
    )) RETURNING position, ordering_key, {_COLUMNS}
"""
_STORE = f"""
    WITH stored AS (
        INSERT INTO projection_engine.segments (first, last, slot, ordering_key, offsets, data)
        SELECT first, last, slot, key, offsets::int[], decode(data, 'hex')
        FROM unnest(%s::bigint[], %s::bigint[], %s::int[], %s::text[], %s::text[], %s::text[])
            sent (first, last, slot, key, offsets, data)
        RETURNING id, first
    )
    INSERT INTO projection_engine.archived_ids SELECT {DIGEST.format("event_id")}, id
    FROM unnest(%s::text[], %s::bigint[]) events (event_id, first) JOIN stored USING (first) ORDER BY 1
"""
_DROP = f"""
    DELETE FROM projection_engine.segments WHERE id = %(id)s;
    DELETE FROM projection_engine.archived_ids WHERE segment = %(id)s
        AND digest = ANY(ARRAY(SELECT {DIGEST.format("id")} FROM unnest(%(event_ids)s::text[]) id))
"""
_DROP_UNKNOWN_IDS = "DELETE FROM projection_engine.archived_ids WHERE segment = %s"  # It reads the whole table.
_PUT_BACK = f"INSERT INTO projection_engine.journal (position, slot, ordering_key, {_COLUMNS}) VALUES "
_REKEY = """
    UPDATE projection_engine.segments SET ordering_key = new, slot = moves.slot
    FROM unnest(%s::bigint[], %s::text[], %s::int[]) moves (id, new, slot) WHERE segments.id = moves.id
"""
_SHRINK = f"""
    UPDATE projection_engine.segments SET (first, last, slot, ordering_key, offsets, data)
        = (%s, %s, %s, %s, %s::int[], decode(%s, 'hex')) WHERE id = %s;
    DELETE FROM projection_engine.archived_ids WHERE segment = %s
        AND digest = ANY(ARRAY(SELECT {DIGEST.format("id")} FROM unnest(%s::text[]) id))
"""
_REKEYED_AT_ONCE = 40  # Segments.


def open_up_to(database: Database, age: timedelta) -> int:
    """Raise the archive's limit to just before the first event that is younger than `age`, and return the limit."""
    database.run(_RAISE, {"bound": database.value(_BOUND, [age])})
    return archive.through(database)


def pack(database: Database, through: int) -> Iterator[int]:
    """Archive the events up to a position, and yield the number of events that each step moved."""
    after = 0
    while (first := database.value(_FIRST, [after, through])) is not None:
        after, step, events, size = min(first + WINDOW - 1, through), list[list[int]](), 0, 0
        for positions, its_size in _cut(database.rows(_IN_WINDOW, [first, after])):
            step.append(positions)
            events, size = events + len(positions), size + its_size
            if events >= _STEP_EVENTS or size >= PAGE_BYTES:
                yield _move(database, step)
                step, events, size = [], 0, 0
        yield _move(database, step)


def _cut(by_key: Sequence[tuple[list[int], list[int]]]) -> Iterator[tuple[list[int], int]]:
    """Cut each key's events into segments, and yield each segment's positions and bytes."""
    for positions, sizes in by_key:
        start, size = 0, 0
        for end, one in enumerate(sizes, 1):
            size += one
            if end == len(sizes) or end - start == segments.MOST_EVENTS or size >= segments.MOST_BYTES:
                yield positions[start:end], size
                start, size = end, 0


def _move(database: Database, step: list[list[int]]) -> int:
    planned = {position: number for number, own in enumerate(step) for position in own}
    with database.transaction() as tx:
        tx.advisory_lock(LOCK, wait=True)
        groups = defaultdict[tuple[int, str], dict[int, Packed]](dict)
        for position, key, *columns in (taken := sorted(tx.rows(_TAKE, [arrays.array(planned)]))):
            groups[planned[position], key][position] = Packed(*columns)
        if groups:
            formats.require(tx, "events were archived")
            tx.run("SET LOCAL enable_hashjoin = on")
            _store(tx, [(key, events) for (_, key), events in groups.items()])
    return len(taken)


def _store(tx: Transaction, groups: Sequence[tuple[str, Mapping[int, Packed]]]) -> None:
    stored = [_as_stored(key, events) for key, events in groups]
    ids = [(one.event_id, next(iter(events))) for _, events in groups for one in events.values()]
    tx.run(_STORE, [*arrays.columns(stored), *arrays.columns(ids)])


def _as_stored(key: str, events: Mapping[int, Packed]) -> tuple[int, int, int, str, str, str]:
    first, data = min(events), segments.packed(list(events.values()))
    return first, max(events), slot_of(key), key, arrays.array(at - first for at in events), data.hex()


def _take_out(tx: Transaction, ids: Sequence[int]) -> Iterator[tuple[str, dict[int, Packed]]]:
    for number, key, events in archive.read(tx, ids, "FOR UPDATE"):
        tx.run(_DROP, {"id": number, "event_ids": arrays.array(one.event_id for one in events.values())})
        if segments.is_damaged(events):
            tx.run(_DROP_UNKNOWN_IDS, [number])
        yield key, events


def unpack(tx: Transaction, positions: Collection[int]) -> None:
    """Move the segments that hold these events back to the journal's table.

    A lane that is reading meanwhile could miss them, so the caller must lock every lane, or have their keys refolded.
    """
    tx.advisory_lock(LOCK, wait=True)
    for key, events in _take_out(tx, archive.ids_at(tx, set(positions))):
        rows = [(position, slot_of(key), key, *astuple(one)) for position, one in segments.intact(events).items()]
        tx.run(_PUT_BACK + ", ".join(["%s"] * len(rows)), rows)


def overwrite(tx: Transaction, new: Mapping[int, tuple[bytes, str | None]]) -> None:
    """Replace archived events' data and attributes, and drop their originals. The events stay in their segments."""
    for number, _, events in archive.read(tx, archive.ids_at(tx, new.keys()), "FOR UPDATE"):
        for position in segments.intact(events).keys() & new.keys():
            (events[position].data, events[position].attributes), events[position].original = new[position], None
        tx.run(
            "UPDATE projection_engine.segments SET data = %s WHERE id = %s",
            [segments.packed([*events.values()]), number],
        )


def delete_segments(tx: Transaction, ids: Sequence[int]) -> list[int]:
    """Delete the segments, and return the positions of their events."""
    return [position for _, events in _take_out(tx, ids) for position in events]


def rekey(
    tx: Transaction, spans: Mapping[str, int], owner: Callable[[str, str, str], str]
) -> Iterator[dict[int, tuple[str, str, str]]]:
    """Move each key's archived events after its position to the key that `owner(key, event_type, text)` returns.

    Yields each batch once it has moved, as each event's id, old key and new key, by position.
    """
    for ids in arrays.chunks(archive.ids_after(tx, spans), _REKEYED_AT_ONCE):
        moved, unsplit = dict[int, tuple[str, str, str]](), list[tuple[int, str, int]]()
        for number, key, events in archive.read(tx, ids, "FOR UPDATE"):
            if key not in spans:  # Another merge has just moved the segment.
                continue
            groups = defaultdict[str, dict[int, Packed]](dict)
            for position, one in segments.intact(events).items():
                groups[new := owner(key, one.event_type, text_of(one.data))][position] = one
                if new != key:
                    moved[position] = one.event_id, key, new
            if len(groups) > 1:
                _split(tx, number, key if key in groups else new, groups)
            elif new != key:
                unsplit.append((number, new, slot_of(new)))
        if unsplit:
            tx.run(_REKEY, arrays.columns(unsplit))
        if moved:
            yield moved


def _split(tx: Transaction, number: int, key: str, groups: dict[str, dict[int, Packed]]) -> None:
    """Split a segment by owner. The events of `key` keep the row, so a reader that has listed it still finds them."""
    kept = groups.pop(key)
    gone = {one.event_id for events in groups.values() for one in events.values()}
    gone -= {one.event_id for one in kept.values()}
    tx.run(_SHRINK, [*_as_stored(key, kept), number, number, arrays.array(gone)])
    _store(tx, list(groups.items()))
