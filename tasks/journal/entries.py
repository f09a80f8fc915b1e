"""Reading the journal, in pages that are bounded by count and by bytes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

from models.folding import Entry
from tasks import arrays
from tasks.database import Statements

PAGE_BYTES = 8 * 2**20
PAGE_EVENTS = 10_000

# An event past the byte limit comes back without its text, which marks the end of the page.
COLUMNS = f"""
    position, ordering_key, event_type,
    CASE WHEN sum(octet_length(data)) OVER (ROWS UNBOUNDED PRECEDING) <= {PAGE_BYTES}
         THEN convert_from(data, 'UTF8') END
"""
# The key is bounded from both sides because, given equality, the planner may walk the whole journal by position.
OF_KEY = """
    (ordering_key, position) > (key, after) AND (ordering_key, position) <= (key, through)
    AND ordering_key >= key AND ordering_key <= key
"""
_BOUNDED = f"SELECT {COLUMNS} FROM ({{}}) entries"
_OF_TYPES = "(%(types)s::text[] IS NULL OR event_type = ANY(%(types)s::text[]))"
# A lane's events within a window of positions. The window bounds the work, however few events match.
_OF_LANE = _BOUNDED.format(f"""
    SELECT * FROM projection_engine.journal
    WHERE position > %(after)s AND position <= %(through)s AND slot %% %(lanes)s = %(lane)s AND {_OF_TYPES}
    ORDER BY position LIMIT %(limit)s
""")
# Key after key, each in journal order: a lateral subquery with a limit can only run as a loop over the keys.
_OF_KEYS = _BOUNDED.format(f"""
    SELECT own.* FROM unnest(%(keys)s::text[], %(after)s::bigint[], %(through)s::bigint[]) wanted (key, after, through),
    LATERAL (
        SELECT * FROM projection_engine.journal WHERE {OF_KEY} AND {_OF_TYPES}
        ORDER BY ordering_key, position LIMIT %(limit)s
    ) own LIMIT %(limit)s
""")
_HEAD = "SELECT position FROM projection_engine.head"


@dataclass(frozen=True)
class Page:
    entries: list[Entry]
    full: bool  # More may follow its last entry.


def head(tx: Statements) -> int:
    return int(tx.value(_HEAD))


def _page(rows: list[tuple[Any, ...]], limit: int) -> Page:
    full = len(rows) == limit or (bool(rows) and rows[-1][3] is None)
    while rows and rows[-1][3] is None:
        rows.pop()
    return Page(list(starmap(Entry, rows)), full)


def of_lane(
    tx: Statements, types: Sequence[str] | None, after: int, through: int, limit: int, lane: int = 0, lanes: int = 1
) -> Page:
    asked = {"types": types, "after": after, "through": through, "limit": limit, "lane": lane, "lanes": lanes}
    return _page(tx.rows(_OF_LANE, asked), limit)


def of_keys(tx: Statements, types: Sequence[str] | None, spans: Mapping[str, tuple[int, int]]) -> Iterator[list[Entry]]:
    """Pages of each key's events after one position and through another."""
    left = [(key, after, through) for key, (after, through) in sorted(spans.items()) if after < through]
    while left:
        keys, after, through = map(arrays.array, zip(*left, strict=True))
        asked = {"types": types, "keys": keys, "after": after, "through": through, "limit": PAGE_EVENTS}
        page = _page(tx.rows(_OF_KEYS, asked), PAGE_EVENTS)
        yield page.entries
        if not page.full:
            return
        last = page.entries[-1]
        rest = [span for span in left if span[0] > last.ordering_key]
        left = [(last.ordering_key, last.position, spans[last.ordering_key][1]), *rest]


def key_at(tx: Statements, position: int) -> str | None:
    key: str | None = tx.value("SELECT ordering_key FROM projection_engine.journal WHERE position = %s", [position])
    return key
