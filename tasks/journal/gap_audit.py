"""Checking the stored gaps against the journal's events.

An aggregate's events can be under any keys, so the whole journal is read. The versions go to a temporary SQLite file,
which keeps memory bounded and needs no write to PostgreSQL.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby, islice
from operator import itemgetter

from models.events.gaps import Run, Senders, joined, outside
from models.events.keys import digest_of
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.journal import gaps, tombstones
from tasks.journal.gaps import Version

_AT_ONCE = 1000  # Aggregates.
_SHOWN_RUNS = 5

_WITH_GAPS = f"""
    SELECT DISTINCT aggregate_id FROM projection_engine.gaps WHERE %(after)s IS NULL OR aggregate_id > %(after)s
    ORDER BY 1 LIMIT {_AT_ONCE}
"""
_AGGREGATES = """
    SELECT id, highest, listed FROM unnest(%s::text[], %s::uuid[]) wanted (id, digest)
    JOIN projection_engine.aggregates USING (digest)
"""
_GAPS = """
    SELECT aggregate_id, missing_from, missing_to, noticed_at, NOT EXISTS (
        SELECT FROM projection_engine.shown_gaps WHERE (aggregate_id, missing_to) = (gaps.aggregate_id, gaps.missing_to)
    ) FROM projection_engine.gaps WHERE aggregate_id = ANY(%s::text[])
"""
_REPLACE = """
    DELETE FROM projection_engine.gaps WHERE aggregate_id = %(id)s;
    INSERT INTO projection_engine.gaps (aggregate_id, missing_from, missing_to, noticed_at, digest)
    SELECT %(id)s, first, last, coalesce(noticed_at, now()), %(digest)s
    FROM unnest(%(firsts)s::int[], %(lasts)s::int[], %(times)s::timestamptz[]) sent (first, last, noticed_at);
    INSERT INTO projection_engine.aggregates AS known (digest, highest, listed)
    SELECT %(digest)s, %(highest)s, true WHERE %(highest)s > 0
    ON CONFLICT (digest) DO UPDATE
    SET highest = excluded.highest, listed = CASE WHEN known.listed IS NOT NULL THEN true END
"""
_SET_SENDERS = "UPDATE projection_engine.aggregates SET sender = %s, trusted = %s WHERE digest = %s"
_ADD_SENDERS = """
    INSERT INTO senders VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
    SET key = CASE WHEN key = excluded.key THEN key END, trusted = max(trusted, excluded.trusted),
        has_device = has_device OR excluded.has_device
"""


class Received:
    """The versions that the journal has of each aggregate."""

    def __init__(self) -> None:
        self.is_whole = True  # False once an event could not be read, whose version may be any.
        self._file = sqlite3.connect("")
        self._file.execute("CREATE TABLE runs (id TEXT, first, last, PRIMARY KEY (id, first, last)) WITHOUT ROWID")
        self._file.execute("CREATE TABLE senders (id TEXT PRIMARY KEY, key TEXT, trusted, has_device) WITHOUT ROWID")

    def add(self, versions: Iterable[Version]) -> None:
        runs = defaultdict[str, list[Run]](list)
        for aggregate_id, version in versions:
            runs[aggregate_id].append((version, version))
        self._store((name, *run) for name, own in runs.items() for run in joined(own))

    def add_senders(self, found: Mapping[str, Senders]) -> None:
        rows = ((name, one.key, one.trusted, one.has_device) for name, one in found.items())
        self._file.executemany(_ADD_SENDERS, rows)

    def senders_of(self, aggregate_id: str) -> Senders | None:
        row = self._file.execute("SELECT * FROM senders WHERE id = ?", [aggregate_id]).fetchone()
        return Senders(*row[1:]) if row else None

    def add_those_with_gaps(self, tx: Statements) -> None:
        """Include every aggregate that has a stored gap, so that it is checked even if it has no event."""
        after = None
        while found := tx.values(_WITH_GAPS, {"after": after}):
            self._store((name, 0, 0) for name in found)
            after = found[-1]

    def _store(self, runs: Iterable[tuple[str, int, int]]) -> None:
        self._file.executemany("INSERT OR IGNORE INTO runs VALUES (?, ?, ?)", runs)

    def groups(self) -> Iterator[dict[str, list[Run]]]:
        by_id = groupby(self._file.execute("SELECT * FROM runs ORDER BY id"), itemgetter(0))
        each = ((name, joined(row[1:] for row in rows if row[1])) for name, rows in by_id)
        return iter(lambda: dict(islice(each, _AT_ONCE)), {})

    def of(self, aggregate_ids: Iterable[str]) -> dict[str, list[Run]]:
        sql = "SELECT first, last FROM runs WHERE id = ? AND first > 0"
        return {name: joined(self._file.execute(sql, [name])) for name in aggregate_ids}

    def close(self) -> None:
        self._file.close()


@dataclass
class Aggregate:
    """What is stored about an aggregate and, in the `right_` fields, what should be stored."""

    id: str
    highest: int = 0
    listed: bool | None = True
    gaps: dict[Run, datetime] = field(default_factory=dict)
    hidden: list[Run] = field(default_factory=list)  # The gaps that the view `shown_gaps` leaves out.
    right_senders: Senders | None = None  # None if its events cannot tell.
    right_highest: int = 0  # 0 if it has no event of its own.
    right_gaps: list[Run] = field(default_factory=list)

    def fault(self, received: list[Run], erased: list[Run], *, may_hide: bool) -> str | None:
        """Compute the right gaps, and describe how the stored state differs, if it does.

        With `may_hide`, a version that is neither in the journal nor in a gap is assumed to have been received.
        """
        known, stored = joined([*received, *erased]), joined(self.gaps)
        highest = max(known[-1][1] if known else 0, self.highest if may_hide else 0)
        within = [(max(first, 1), min(last, highest)) for first, last in stored if first <= highest]
        missing = outside(joined([*known, *(outside(within, highest) if may_hide else ())]), highest)
        if known != erased:
            self.right_highest, self.right_gaps = highest, missing
        elif stored == missing and (received or may_hide):  # An erasure is under way, or another key has the versions.
            return None
        if stored != self.right_gaps:
            return f"the aggregate {self.id!r} has the gaps {_shown(stored)}, should have {_shown(self.right_gaps)}"
        if self.right_highest and self.highest != highest:
            return f"the highest version of the aggregate {self.id!r} is {self.highest}, should be {highest}"
        if self.right_highest and self.listed is False:
            return f"the aggregate {self.id!r} counts as erased, but has events"
        if self.right_senders and (hidden := list(filter(self.right_senders.hides, stored))) != joined(self.hidden):
            return f"the aggregate {self.id!r} hides the gaps {_shown(joined(self.hidden))}, not {_shown(hidden)}"
        return None

    def mend(self, tx: Transaction) -> None:
        """Store the right gaps, under the append lock. A new gap keeps the age of a stored gap that it overlaps."""
        times = [
            min((at for (low, high), at in self.gaps.items() if low <= last and high >= first), default=None)
            for first, last in self.right_gaps
        ]
        firsts, lasts = (arrays.array(run[end] for run in self.right_gaps) for end in (0, 1))
        own = {"id": self.id, "digest": digest_of(self.id).hex(), "highest": self.right_highest}
        tx.run(_REPLACE, own | {"firsts": firsts, "lasts": lasts, "times": arrays.array(times)})
        if self.right_senders:
            tx.run(_SET_SENDERS, [*gaps.columns_of(self.right_senders), own["digest"]])


def _stored(tx: Statements, received: dict[str, list[Run]]) -> dict[str, Aggregate]:
    ids = arrays.array(received)
    found = {name: Aggregate(name) for name in received}
    for name, highest, listed in tx.rows(_AGGREGATES, [ids, arrays.array(digest_of(one).hex() for one in received)]):
        found[name] = Aggregate(name, highest, listed)
    for name, first, last, noticed_at, is_hidden in tx.rows(_GAPS, [ids]):
        found[name].gaps[first, last] = noticed_at
        if is_hidden:
            found[name].hidden.append((first, last))
    return found


def unaccounted(tx: Statements, received: dict[str, list[Run]]) -> Iterator[tuple[str, Run]]:
    """The versions that are not in `received`, not erased, and in no gap."""
    erased = gaps.erased_versions(tx, received)
    for name, one in _stored(tx, received).items():
        known = joined([*received[name], *erased.get(name, ()), *one.gaps])
        yield from ((name, run) for run in outside(known, one.highest) if one.listed is not False)


def faults(tx: Statements, received: dict[str, list[Run]], journal: Received) -> Iterator[tuple[Aggregate, str]]:
    erased, has_legacy_erasure = gaps.erased_versions(tx, received), tombstones.any_legacy(tx)
    for name, one in _stored(tx, received).items():
        may_hide = not journal.is_whole or (one.listed is None and has_legacy_erasure)
        one.right_senders = None if may_hide or name in erased else journal.senders_of(name)
        if fault := one.fault(received[name], erased.get(name, []), may_hide=may_hide):
            yield one, fault


def _shown(runs: Sequence[Run]) -> str:
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:_SHOWN_RUNS]]
    return f"[{', '.join(texts)}{', ...' if len(runs) > _SHOWN_RUNS else ''}]"
