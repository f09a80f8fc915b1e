"""Reading stored events with all their columns, in the journal's order and in bounded memory."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from tasks.db import arrays
from tasks.db.database import Statements
from tasks.journal import archive, segments
from tasks.journal.segments import OnDamaged, Packed
from tasks.journal.stored_text import ESCAPED, PAGE_BYTES, JournalRow, row_of

_AT_ONCE = 10_000
_OF_KEYS = """
    SELECT position FROM (
        SELECT position + 0 FROM projection_engine.journal WHERE ordering_key = ANY(%(keys)s::text[])
        UNION ALL
        SELECT first + unnest(offsets) FROM projection_engine.segments WHERE ordering_key = ANY(%(keys)s::text[])
    ) own (position) WHERE position > %(after)s AND position <= %(through)s ORDER BY position
"""
_PAGE = f"""
    SELECT position, ordering_key, event_type, {ESCAPED}, event_id, received_at, attributes, original FROM (
        SELECT *, sum(octet_length(data) + coalesce(octet_length(original), 0)) OVER (ORDER BY position) AS bytes
        FROM projection_engine.journal
        WHERE position = ANY(%(positions)s::bigint[]) AND (%(type)s IS NULL OR event_type = %(type)s)
          AND received_at >= coalesce(%(since)s::timestamptz, '-infinity')
          AND received_at < coalesce(%(until)s::timestamptz, 'infinity')
    ) sized WHERE bytes <= {PAGE_BYTES} ORDER BY position
"""


def positions_of(tx: Statements, keys: Sequence[str], after: int, through: int) -> list[int]:
    return tx.values(_OF_KEYS, {"keys": arrays.array(keys), "after": after, "through": through})


def at(tx: Statements, positions: Iterable[int], on_damaged: OnDamaged | None = None) -> Iterator[JournalRow]:
    return (event for page in pages(tx, sorted(positions), on_damaged=on_damaged) for event in page)


def pages(
    tx: Statements,
    positions: Sequence[int],
    event_type: str | None = None,
    received: tuple[datetime | None, datetime | None] = (None, None),
    *,
    on_damaged: OnDamaged | None = None,
) -> Iterator[list[JournalRow]]:
    """The events at these positions, which must be ascending.

    With `on_damaged`, an event in a damaged segment is reported to that callback and left out, instead of raising.
    """
    asked = {"type": event_type, "since": received[0], "until": received[1]}
    since, until = received

    def matches(event: Packed) -> bool:
        at = event.received_at
        return event_type in (None, event.event_type) and not (since and at < since) and not (until and at >= until)

    for some in arrays.chunks(positions, _AT_ONCE):
        left = list(some)
        while left:
            with archive.snapshot(tx) as view:
                page, end = _page(view, left, asked, matches, on_damaged is not None)
            events = [page[position] for position in sorted(page) if position <= end]
            if on_damaged:
                events = segments.without_damaged(events, on_damaged)
            if events:
                yield events
            left = left[bisect_right(left, end) :]


def _page(
    tx: Statements, left: list[int], asked: dict[str, Any], matches: Callable[[Packed], bool], placeholders: bool
) -> tuple[dict[int, JournalRow], int]:
    """One page of the events at the first positions in `left`, and the position that the page reaches."""
    page = {row[0]: row_of(row) for row in tx.rows(_PAGE, asked | {"positions": arrays.array(left)})}
    end = max(page, default=left[-1])
    missing = set(left[: bisect_right(left, end)]).difference(page)
    for span in archive.spans_of(sorted(missing)) if missing and min(missing) <= archive.through(tx) else ():
        found, reached = archive.between(tx, *span, matches, among=missing, placeholders=placeholders)
        page |= {one.position: one for one in found}
        if reached < span[1] or sum(len(one.text) for one in page.values()) > 2 * PAGE_BYTES:
            return page, reached
    return page, end
