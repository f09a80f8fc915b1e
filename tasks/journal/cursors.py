"""Reading the journal for many stream clients at once. A client is only a cursor, so it needs no buffer."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from heapq import merge
from operator import attrgetter
from time import monotonic

from models.events.message import Entry
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.journal import aliases, archive, entries
from tasks.journal.stored_text import entry_of

_PAGE_EVENTS = 1000
_WINDOW = 50_000  # Positions per read for a client that follows only some types.
_ROUND_SECONDS = 0.05
# The most reads for one person in a round, and the most bytes in a read. They leave part of each page to other people.
_READS_OF_A_PERSON, _READ_BYTES = 4, 2**19

_OF_KEYS = f"""
    SELECT after, {entries.COLUMNS}
    FROM unnest(%(keys)s::text[], %(after)s::bigint[]) wanted (key, after), CAST(%(through)s AS bigint) through,
    LATERAL (
        SELECT position, ordering_key, event_type, CASE
            WHEN sum(octet_length(data)) OVER (ROWS UNBOUNDED PRECEDING) - octet_length(data) < {_READ_BYTES} THEN data
        END AS data FROM (
            SELECT * FROM projection_engine.journal WHERE {entries.OF_KEY}
            ORDER BY ordering_key, position LIMIT %(share)s
        ) page
    ) own
"""


@dataclass(frozen=True)
class Interest:
    """What a client follows: one person's key or every key, and some event types or, if none is given, all."""

    ordering_key: str | None = None
    event_types: frozenset[str] = frozenset()
    limited: bool = False  # Whether the client has a user's token.

    def takes_type(self, event_type: str | None) -> bool:
        return not self.event_types or event_type in self.event_types


@dataclass(frozen=True)
class Cursor:
    interest: Interest
    position: int


@dataclass(frozen=True)
class Round:
    """The result of one call of `advance`."""

    head: int
    busy: bool  # Whether the projectors have a backlog, which streams should not compete with.
    steps: dict[Cursor, tuple[list[Entry], int]]  # For each cursor that moved, its events and its new position.
    archived: int = 0  # A cursor before this position may have missed archived events.
    people: dict[str, frozenset[str]] = field(default_factory=dict)  # All the keys that are merged with each key.


def advance(database: Statements, cursors: Iterable[Cursor], busy: bool, other_keys: Collection[str] = ()) -> Round:
    """Read the next events for the cursors that are behind. Equal cursors share a read.

    Cursors over every key are served in order until the round's time is up, and the rest do not move. All reads use one
    snapshot, so that no merge moves events between finding their key and reading them.
    """
    with archive.snapshot(database) as tx:
        head = entries.head(tx)
        behind = [cursor for cursor in dict.fromkeys(cursors) if cursor.position < head]
        keyed = [cursor for cursor in behind if cursor.interest.ordering_key]
        owners, people = _people(tx, {*other_keys, *(str(cursor.interest.ordering_key) for cursor in keyed)})
        steps = dict(_by_key(tx, list(_few_of_each(keyed, owners)), owners, head))
        ends = monotonic() + _ROUND_SECONDS
        for cursor in behind:
            if not cursor.interest.ordering_key and monotonic() < ends:
                steps[cursor] = _by_position(tx, cursor, head)
        return Round(head, busy, steps, archive.through(tx) if steps else 0, people)


def _people(tx: Statements, keys: Collection[str]) -> tuple[dict[str, str], dict[str, frozenset[str]]]:
    """Each key's owner, and for each key all the keys of the same person."""
    if not keys:
        return {}, {}
    owners, members = aliases.of_people(tx, keys), defaultdict(set)
    for key, owner in owners.items():
        members[owner].add(key)
    return owners, {key: frozenset(members[owners[key]]) for key in keys}


def _few_of_each(cursors: list[Cursor], owners: Mapping[str, str]) -> Iterator[Cursor]:
    """Limit each person to a few distinct positions, so that their clients cannot fill the round."""
    positions = defaultdict[str, set[int]](set)
    for cursor in cursors:
        own = positions[owners[str(cursor.interest.ordering_key)]]
        if cursor.position in own or len(own) < _READS_OF_A_PERSON:
            own.add(cursor.position)
            yield cursor


def why_gone(archived: int) -> str:
    return f"the events up to position {archived} are archived; read them with GET /api/events, and stream from there"


def _by_position(tx: Statements, cursor: Cursor, head: int) -> tuple[list[Entry], int]:
    """Read one window. Windows end on round numbers, so clients that started apart soon share their reads."""
    types = sorted(cursor.interest.event_types) or None
    window = _WINDOW if types else _PAGE_EVENTS
    through = min(head, (cursor.position // window + 1) * window)
    page = entries.of_lane(tx, types, cursor.position, through, _PAGE_EVENTS)
    return page.entries, page.entries[-1].position if page.full else through


def _by_key(
    tx: Statements, cursors: list[Cursor], owners: Mapping[str, str], head: int
) -> Iterator[tuple[Cursor, tuple[list[Entry], int]]]:
    """Read all the keys in one query. Each key gets a share of a page, so a long history delays no other key."""
    if not cursors:
        return
    # A merge stays under the merged user's key while their other events move to the owner, so both keys are read.
    named = {cursor: str(cursor.interest.ordering_key) for cursor in cursors}
    reads = {cursor: {(key, cursor.position), (owners[key], cursor.position)} for cursor, key in named.items()}
    starts = list(dict.fromkeys(start for own in reads.values() for start in own))
    keys, positions = arrays.columns(starts)
    share = max(_PAGE_EVENTS * 2 // len(starts), 1)
    found: dict[tuple[str, int], list[Entry]] = {start: [] for start in starts}
    ends = dict.fromkeys(starts, head)
    for after, *row in tx.rows(_OF_KEYS, {"keys": keys, "after": positions, "through": head, "share": share}):
        start = row[1], after
        if row[-1] is not None:
            found[start].append(entry_of(*row))
        if row[-1] is None or len(found[start]) == share:
            ends[start] = found[start][-1].position if found[start] else after
    for cursor, own in reads.items():
        end, passed = min(map(ends.__getitem__, own)), merge(*map(found.__getitem__, own), key=attrgetter("position"))
        yield (
            cursor,
            ([one for one in passed if one.position <= end and cursor.interest.takes_type(one.event_type)], end),
        )
