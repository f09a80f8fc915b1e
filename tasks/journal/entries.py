"""Reading the journal, in pages that are bounded by count and by bytes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from heapq import merge
from itertools import chain, starmap
from operator import attrgetter
from typing import Any

from models.events.message import Entry
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.db.prepared import Frequent
from tasks.journal import archive
from tasks.journal.segments import DAMAGED, Packed
from tasks.journal.stored_text import ESCAPED, PAGE_BYTES, JournalRow, entry_of

PAGE_EVENTS = 10_000

# An event past the byte limit comes back without its text, which marks the end of the page.
COLUMNS = f"""
    position, ordering_key, event_type,
    CASE WHEN sum(octet_length(data)) OVER (ROWS UNBOUNDED PRECEDING) <= {PAGE_BYTES}
         THEN {ESCAPED} END
"""
# The key is bounded from both sides because, given equality, the planner may walk the whole journal by position.
OF_KEY = """
    (ordering_key, position) > (key, after) AND (ordering_key, position) <= (key, through)
    AND ordering_key >= key AND ordering_key <= key
"""
_BOUNDED = f"SELECT {COLUMNS}, refolds, history FROM ({{}}) entries"
_OF_TYPES = "(%(types)s::text[] IS NULL OR event_type = ANY(%(types)s::text[]))"
FOR_A_LANE = f"(refolds OR {_OF_TYPES})"
# A lane's events within a window of positions. The window bounds the work, however few events match.
# A row with no position comes first if the window starts in the archive.
_OF_LANE = Frequent(f"""
    SELECT NULL, NULL, NULL, NULL, NULL, NULL WHERE {archive.THROUGH} > %(after)s
    UNION ALL
    SELECT {COLUMNS}, refolds, history FROM (
        SELECT * FROM projection_engine.journal
        WHERE position > %(after)s AND position <= %(through)s AND slot %% %(lanes)s = %(lane)s AND {FOR_A_LANE}
        ORDER BY position LIMIT %(limit)s
    ) entries
""")
# The result is ordered by key and position, because a lateral subquery with a limit can only run as a nested loop.
_OF_KEYS = _BOUNDED.format(f"""
    SELECT own.* FROM unnest(%(keys)s::text[], %(after)s::bigint[], %(through)s::bigint[]) wanted (key, after, through),
    LATERAL (
        SELECT * FROM projection_engine.journal WHERE {OF_KEY} AND {_OF_TYPES} {{}}
        ORDER BY ordering_key, position LIMIT %(limit)s
    ) own LIMIT %(limit)s
""")
_MENTIONS = """
    AND (refolds OR event_type = ANY(%(any_text)s::text[])
         OR EXISTS (SELECT FROM unnest(%(texts)s::bytea[]) sought WHERE position(sought IN data) > 0))
"""
_RECEIVED_SINCE = f"""
    SELECT {COLUMNS}, received_at FROM (
        SELECT * FROM projection_engine.journal
        WHERE position > %(after)s AND position <= %(through)s AND received_at >= %(since)s AND {_OF_TYPES}
        ORDER BY position
    ) entries
"""
HEAD = "(SELECT position FROM projection_engine.head)"  # For other packages' queries.

_Span = tuple[str, int, int]


@dataclass(frozen=True)
class Page:
    entries: list[Entry]
    full: bool  # Whether more entries may follow.


@dataclass(frozen=True)
class Mention:
    """A filter for the events that contain one of the texts, are of one of the types, or are marked."""

    texts: Sequence[str]
    types: Sequence[str]

    def picks(self, one: JournalRow) -> bool:
        always = one.refolds or one.event_type == DAMAGED or one.event_type in self.types
        return always or any(text in one.text for text in self.texts)


def head(tx: Statements) -> int:
    return int(tx.value(HEAD))


def _page(rows: list[tuple[Any, ...]], limit: int) -> Page:
    full = len(rows) == limit or (bool(rows) and rows[-1][3] is None)
    while rows and rows[-1][3] is None:
        rows.pop()
    return Page(list(starmap(entry_of, rows)), full)


def of_lane(
    tx: Statements, types: Sequence[str] | None, after: int, through: int, limit: int, lane: int = 0, lanes: int = 1
) -> Page:
    """A lane's next events. An event in a damaged segment comes as a marked placeholder, whatever the types."""
    asked = {"types": types, "after": after, "through": through, "limit": limit, "lane": lane, "lanes": lanes}
    if not (found := tx.rows(_OF_LANE, asked)) or found[0][0] is not None:
        return _page(found, limit)
    page, wanted = _page(found[1:], limit), types and set(types)
    end = page.entries[-1].position if page.full else through

    def is_wanted(one: Packed) -> bool:
        return wanted is None or bool(one.refolds) or one.event_type in wanted

    archived, reached = archive.between(tx, after, end, is_wanted, lane, lanes, placeholders=True)
    both = {one.position: one.entry for one in archived} | {one.position: one for one in page.entries}
    kept = [both[position] for position in sorted(both) if position <= reached]
    return Page(kept[:limit], reached < through or len(kept) >= limit)


def of_keys(
    tx: Statements,
    types: Sequence[str] | None,
    spans: Mapping[str, tuple[int, int]],
    *,
    placeholders: bool = False,
    mention: Mention | None = None,
) -> Iterator[list[Entry]]:
    """Pages of each key's events within its span `(after, through)`, ordered by key and position."""
    left = [(key, after, through) for key, (after, through) in sorted(spans.items()) if after < through]
    sought = {"texts": [text.encode() for text in mention.texts], "any_text": mention.types} if mention else {}
    while left:
        keys, after, through = arrays.columns(left)
        asked = {"types": types, "keys": keys, "after": after, "through": through, "limit": PAGE_EVENTS}
        page = _page(tx.rows(_OF_KEYS.format(_MENTIONS if mention else ""), asked | sought), PAGE_EVENTS)
        covered, left = _split(left, page.entries[-1]) if page.full else (left, [])
        archived = archive.of_keys(tx, covered, placeholders)
        yield from _with_archived(page.entries, filter(mention.picks, archived) if mention else archived, types)


def _split(spans: list[_Span], last: Entry) -> tuple[list[_Span], list[_Span]]:
    """Split the spans into the part up to `last` and the part after it."""
    at = next(number for number, span in enumerate(spans) if span[0] == last.ordering_key)
    key, after, through = spans[at]
    return [*spans[:at], (key, after, last.position)], [(key, last.position, through), *spans[at + 1 :]]


def _with_archived(
    recent: list[Entry], archived: Iterator[JournalRow], types: Sequence[str] | None
) -> Iterator[list[Entry]]:
    if (first := next(archived, None)) is None:
        yield recent
        return
    known = {entry.position for entry in recent}
    older = (
        one
        for one in chain([first], archived)
        if one.position not in known and (types is None or one.event_type in types or one.event_type == DAMAGED)
    )
    page, size = list[Entry](), 0
    for entry in merge((one.entry for one in older), recent, key=attrgetter("ordering_key", "position")):
        page.append(entry)
        if (size := size + len(entry.text)) >= PAGE_BYTES or len(page) == PAGE_EVENTS:
            yield page
            page, size = [], 0
    yield page


def of_key(tx: Statements, types: Sequence[str] | None, key: str, after: int, through: int) -> Iterator[Entry]:
    return (entry for page in of_keys(tx, types, {key: (after, through)}) for entry in page)


def first_of_key(tx: Statements, types: Sequence[str] | None, key: str) -> int | None:
    pages = of_keys(tx, types, {key: (0, head(tx))}, placeholders=True)
    return next((entry.position for page in pages for entry in page), None)


def received_since(
    tx: Statements, types: Sequence[str] | None, after: int, through: int, since: datetime
) -> tuple[list[tuple[Entry, datetime]], int]:
    """A page of events with the time at which each was received, and the position that the page reaches."""
    found = tx.rows(_RECEIVED_SINCE, {"types": types, "after": after, "through": through, "since": since})
    reached = next((row[0] - 1 for row in found if row[3] is None), through)
    received = {row[0]: (entry_of(*row[:4]), row[4]) for row in found if row[3] is not None}
    if after < reached and after < archive.through(tx):
        archived, reached = archive.between(
            tx,
            after,
            reached,
            lambda one: one.received_at >= since and (types is None or one.event_type in types),
            placeholders=True,
        )
        received |= {one.position: (one.entry, one.received_at) for one in archived}
    return [received[position] for position in sorted(received) if position <= reached], reached
