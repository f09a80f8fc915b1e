"""Reading archived events, for the other modules of this package.

A reader must read the journal's table first and the archive second, and drop repeats. Events move from the table to the
archive, so an event that is archived between the two reads is never missed. An event that moves back (`packing.unpack`)
could be missed, so readers other than lanes use a snapshot.

A function raises `Damaged` only if an event that it may need is in a damaged segment. With `placeholders`, it returns
an event of the type `segments.DAMAGED` for each such event instead.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from heapq import heappop, heappush
from operator import attrgetter

from models.events.keys import lane_of
from tasks.db import arrays
from tasks.db.database import Database, Statements
from tasks.journal import segments
from tasks.journal.segments import DAMAGED, DIGEST, WINDOW, Packed
from tasks.journal.stored_text import PAGE_BYTES, JournalRow

THROUGH = "(SELECT archived_through FROM projection_engine.head)"  # No later position is in the archive.
_AT_ONCE = 64  # Segments.
_MANY = 16

_READ = "SELECT id, ordering_key, first, offsets, data FROM projection_engine.segments WHERE id = ANY(%s::bigint[])"
_FROM = "SELECT id FROM projection_engine.segments WHERE id >= %s ORDER BY id LIMIT %s"
_OF_KEYS = """
    SELECT own.id FROM unnest(%s::text[], %s::bigint[], %s::bigint[]) wanted (key, after, through), LATERAL (
        SELECT id, first FROM projection_engine.segments
        WHERE ordering_key = key AND first + 0 <= through AND last > after OFFSET 0
    ) own ORDER BY key COLLATE "C", first
"""
_BETWEEN = f"""
    SELECT id, first, offsets FROM projection_engine.segments
    WHERE %(after)s < {THROUGH} AND first > %(after)s - {WINDOW} AND first <= %(through)s AND last > %(after)s
      AND slot %% %(lanes)s = %(lane)s
      AND EXISTS (SELECT FROM unnest(offsets) at WHERE first + at > %(after)s AND first + at <= %(through)s)
"""
_WITH_IDS = f"""
    SELECT DISTINCT segment FROM unnest(%s::text[]) id, LATERAL (
        SELECT segment FROM projection_engine.archived_ids WHERE digest = {DIGEST.format("id")} LIMIT %s
    ) found WHERE {THROUGH} > 0
"""
# Usually few segments have an event id, and the query starts from those. Otherwise it starts from the key's segments.
_UNDER_KEYS = f"""
    SELECT DISTINCT own.id FROM unnest(%s::text[], %s::text[]) wanted (key, id), LATERAL (
        SELECT ARRAY(
            SELECT segment FROM projection_engine.archived_ids WHERE digest = {DIGEST.format("wanted.id")} LIMIT {_MANY}
        ) OFFSET 0
    ) found (few), LATERAL (
        SELECT id FROM projection_engine.segments
        WHERE cardinality(few) < {_MANY} AND id = ANY(few) AND ordering_key || '' = key
        UNION ALL
        SELECT id FROM projection_engine.segments WHERE cardinality(few) = {_MANY} AND ordering_key = key AND EXISTS (
            SELECT FROM projection_engine.archived_ids
            WHERE digest = {DIGEST.format("wanted.id")} AND segment = segments.id OFFSET 0
        )
    ) own WHERE {THROUGH} > 0
"""


def snapshot(tx: Statements) -> AbstractContextManager[Statements]:
    """A new snapshot transaction, unless `tx` is already a transaction."""
    return tx.transaction(snapshot=True) if isinstance(tx, Database) else nullcontext(tx)


def through(tx: Statements) -> int:
    return int(tx.value(THROUGH))


def read(tx: Statements, ids: Sequence[int], lock: str = "") -> Iterator[tuple[int, str, dict[int, Packed]]]:
    """Each segment's id, key and events, in the order of `ids`. A segment that was deleted meanwhile is left out."""
    for some in arrays.chunks(ids, _AT_ONCE):
        found = {row[0]: row for row in tx.rows(f"{_READ} {lock}", [arrays.array(some)])}
        for number, key, *stored in (found[one] for one in some if one in found):
            yield number, key, segments.unpacked(number, *stored)


def of_keys(tx: Statements, spans: Sequence[tuple[str, int, int]], placeholders: bool = False) -> Iterator[JournalRow]:
    """The events in each span `(key, after, through)`, ordered by key and position.

    A key's segments can overlap after a merge, so a heap restores the order.
    """
    bounds, waiting = {key: range(after + 1, end + 1) for key, after, end in spans}, list[tuple[str, int, Packed]]()
    for _, key, events in read(tx, tx.values(_OF_KEYS, arrays.columns(spans))):
        while waiting and waiting[0][:2] < (key, min(events)):
            yield _pop(waiting, placeholders)
        for position in filter(bounds.get(key, ()).__contains__, events):
            heappush(waiting, (key, position, events[position]))
    while waiting:
        yield _pop(waiting, placeholders)


def _pop(waiting: list[tuple[str, int, Packed]], placeholders: bool) -> JournalRow:
    key, position, event = heappop(waiting)
    return segments.as_row(position, key, event, placeholders=placeholders)


def between(
    tx: Statements,
    after: int,
    end: int,
    wanted: Callable[[Packed], bool],
    *lane: int,
    among: Set[int] | None = None,
    placeholders: bool = False,
) -> tuple[list[JournalRow], int]:
    """The wanted events in order, and the position reached, which is before `end` if the events fill a page.

    `lane` is a lane's number and the count of lanes. With `among`, only those positions are read.
    """
    found, size = list[JournalRow](), 0
    for _, key, events in read(tx, _ids_between(tx, after, end, among, *lane)):
        if lane and lane_of(key, lane[1]) != lane[0]:  # A merge has just moved the segment to another lane.
            continue
        own = [
            segments.as_row(at, key, one, placeholders=placeholders)
            for at, one in events.items()
            if after < at <= end and (among is None or at in among) and (one.event_type == DAMAGED or wanted(one))
        ]
        found += own
        size += sum(map(_size, own))
        if size > 2 * PAGE_BYTES:
            found.sort(key=attrgetter("position"))
            while size > PAGE_BYTES and len(found) > 1:
                end, size = found[-1].position - 1, size - _size(found.pop())
    return sorted(found, key=attrgetter("position")), end


def _size(event: JournalRow) -> int:
    return len(event.text) + len(event.original or b"")


def spans_of(positions: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Ranges `(after, end)` that cover the positions. Positions that are close together share a range."""
    runs: dict[int, list[int]] = {}
    for position in positions:
        runs.setdefault(position // 2**15, []).append(position)
    return ((min(run) - 1, max(run)) for run in runs.values())


def _ids_between(
    tx: Statements, after: int, end: int, among: Set[int] | None, lane: int = 0, lanes: int = 1
) -> list[int]:
    found = tx.rows(_BETWEEN, {"after": after, "through": end, "lane": lane, "lanes": lanes})
    return [one for one, first, offsets in found if among is None or any(first + at in among for at in offsets)]


def ids_at(tx: Statements, positions: Set[int]) -> list[int]:
    """The ids of the segments that hold these events."""
    return sorted({one for span in spans_of(positions) for one in _ids_between(tx, *span, positions)})


def at(tx: Statements, positions: Set[int], placeholders: bool = False) -> Iterator[JournalRow]:
    for _, key, events in read(tx, ids_at(tx, positions)):
        yield from (segments.as_row(at, key, events[at], placeholders=placeholders) for at in events.keys() & positions)


def with_ids(tx: Statements, event_ids: Collection[str], most: int | None = None) -> Iterator[JournalRow]:
    """The events with these ids. With `most`, read at most that many segments per id, and skip damaged segments."""
    wanted = set(event_ids)
    for _, key, events in read(tx, tx.values(_WITH_IDS, [arrays.array(wanted), most]) if wanted else ()):
        readable = events if most else segments.intact(events)
        yield from (segments.as_row(at, key, one) for at, one in readable.items() if one.event_id in wanted)


def under_keys(tx: Statements, pairs: Collection[tuple[str, str]]) -> Iterator[JournalRow]:
    """The events with these pairs of key and id. No other key's segment is read."""
    for _, key, events in read(tx, tx.values(_UNDER_KEYS, arrays.columns(pairs)) if pairs else ()):
        own = segments.intact(events).items()
        yield from (segments.as_row(at, key, one) for at, one in own if (key, one.event_id) in pairs)


def ids_from(tx: Statements, first: int, limit: int) -> list[int]:
    return tx.values(_FROM, [first, limit])


def damaged_among(tx: Statements, ids: Sequence[int]) -> list[int]:
    return [number for number, _, events in read(tx, ids) if segments.is_damaged(events)]


def ids_after(tx: Statements, spans: Mapping[str, int]) -> list[int]:
    """The ids of each key's segments that have an event after the key's position."""
    return tx.values(_OF_KEYS, arrays.columns((key, after, 2**63 - 1) for key, after in spans.items())) if spans else []
