"""Choosing a round's work from the entries.

Changed source rows come first. Changed lookup rows and fills share the rest of the round, and an unfinished entry goes
to the back of the queue. So a row with many dependants does not delay other work.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from models.projection.derived import Derived
from models.projection.row import Key
from tasks.db.database import Statements
from tasks.derived import keys, owed, sources
from tasks.derived.owed import FILL, SOURCE, Entry, Pending
from tasks.projection.outbox import HISTORY, rank

_MOST_LOOKED_UP = 500  # Entries that a round reads, for each lookup.
_LEAST_SHARE = 4  # The fewest source rows that a round recomputes for each looked-up row that it takes.


@dataclass
class Work:
    causes: dict[Key, int] = field(default_factory=dict)  # The source keys to recompute, with their causes.
    entries: dict[Key, list[Entry | Pending]] = field(default_factory=dict)  # The source rows' own entries.
    done: list[Entry] = field(default_factory=list)  # The entries of lookups and fills that this round finishes.
    reached: dict[Entry, str] = field(default_factory=dict)  # The new cursors of the unfinished entries.
    fills: dict[Entry, list[Key]] = field(default_factory=dict)
    fresh_tries: set[Key] = field(default_factory=set)  # Keys to try as if they had never hung or crashed.
    horizon: int = 2**63 - 1  # The source rows' entries after this id are left to later rounds.

    def add(self, source_keys: Iterable[Key], cause: int) -> None:
        self.causes |= {key: max(cause, self.causes.get(key, HISTORY)) for key in source_keys}

    def advance(self, entry: Entry, found: Sequence[str], limit: int) -> None:
        if len(found) < limit:
            self.done.append(entry)
        else:
            self.reached[entry] = found[-1]


def take(tx: Statements, derived: Derived, size: int, bounds: Sequence[int]) -> Work:
    lookups, work, by_input = range(1, len(derived.inputs)), Work(), defaultdict[int, list[Entry]](list)
    most = {SOURCE: size, FILL: 1} | dict.fromkeys(lookups, _MOST_LOOKED_UP)
    for entry in owed.next_of(tx, derived.name, most):
        by_input[entry.input].append(entry)
    changed = by_input.pop(SOURCE, [])
    for key, entry in zip(keys.decode(derived.source, [one.key for one in changed]), changed, strict=True):
        work.entries.setdefault(key, []).append(entry)
        work.causes[key] = max(entry.cause, work.causes.get(key, HISTORY))
    work.horizon = changed[-1].id if len(changed) == size else work.horizon
    # Use less than a whole round, since a source row that changes now must wait for this round to end.
    room = max(max(size * 3 // 4 - len(work.causes), size // 4) // max(len(by_input), 1), 1)
    for number, entries in by_input.items():
        if number == FILL:
            _take_fill(tx, derived, entries[0], room, work)
        else:
            _take_dependants(tx, derived, _merged(entries, bounds, work), room, work)
    return work


def _take_fill(tx: Statements, derived: Derived, entry: Entry, room: int, work: Work) -> None:
    span = sources.Span(entry.after, owners=msgspec.json.decode(entry.key) or None)
    work.advance(entry, found := sources.page(tx, derived, span, room), room)
    work.fills[entry] = keys.decode(derived.source, found)
    work.add(work.fills[entry], HISTORY)
    work.fresh_tries.update(work.fills[entry])


def _merged(entries: list[Entry], bounds: Sequence[int], work: Work) -> list[Entry]:
    """Merges the entries of each looked-up row into one in progress and one that covers all later changes."""
    under_way, firsts = {one.key for one in entries if one.after}, dict[object, Entry]()
    for entry in sorted(entries, key=lambda one: one.since):  # Keep the oldest, since waits compare its time.
        if firsts.setdefault((entry.key, entry.after, rank(bounds, entry.cause)), entry) is not entry:
            work.done.append(entry)
    return [one for one in sorted(firsts.values()) if one.after or one.key not in under_way]


def _take_dependants(tx: Statements, derived: Derived, entries: list[Entry], room: int, work: Work) -> None:
    entries = entries[: room // _LEAST_SHARE + 1]
    share, table = max(room // len(entries), 1), derived.inputs[entries[0].input]
    pages = sources.dependants(tx, derived, table, [(one.key, one.after) for one in entries], share)
    for entry, found in zip(entries, pages, strict=True):
        work.advance(entry, found, share)
        work.add(keys.decode(derived.source, found), entry.cause)
