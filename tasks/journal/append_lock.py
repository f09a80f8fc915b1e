"""The append lock.

With a bare sequence, a slow transaction could commit position 10 after a reader had passed 11, and the event would be
skipped for good. So appends run one at a time: each locks the head's row, numbers its events from there, and commits.
"""

from collections import Counter
from dataclasses import dataclass
from time import monotonic

import msgspec

from tasks.db.database import Statements, Transaction
from tasks.db.errors import Busy, TooSlow
from tasks.db.prepared import Frequent
from tasks.runtime.service import Service

_ATTEMPT_SECONDS = 2
_HELD = "another session holds the append lock, so no event can be appended; `projections status` names it"
_READ = "SELECT position, has_tombstones, has_aliases, awaits_targets, tallies FROM projection_engine.head"
_TRY_LOCK = Frequent(f"{_READ} FOR UPDATE SKIP LOCKED")
_LOCK = f"""
    SAVEPOINT waiting; SET LOCAL lock_timeout = %s; SELECT FROM projection_engine.head FOR UPDATE;
    RELEASE waiting; SET LOCAL lock_timeout = %s; {_READ}
"""
_MOVE = """
    UPDATE projection_engine.head
    SET position = %s, has_tombstones = %s, has_aliases = %s, awaits_targets = %s, tallies = %s
"""


@dataclass
class Head:
    """The journal's last position and counters. Each flag, while false, lets the append skip a query."""

    position: int
    has_tombstones: bool
    has_aliases: bool
    awaits_targets: bool  # Some correction names an event that has not arrived.
    counters: Counter[str]

    def save(self, tx: Transaction) -> None:
        flags = self.has_tombstones, self.has_aliases, self.awaits_targets
        tx.queue(_MOVE, [self.position, *flags, msgspec.json.encode(self.counters).decode()])


def longest_wait(service: Service) -> float:
    return 3 * service.database.lock_wait


def lock(service: Service, tx: Transaction) -> Head:
    """Take the append lock, waiting up to `longest_wait`. If its holder is frozen, end the holder's session."""
    deadline, usual = monotonic() + longest_wait(service), service.database.lock_wait
    waits = [f"{min(usual, _ATTEMPT_SECONDS)}s", f"{usual}s"]
    found = tx.row(_TRY_LOCK)  # The lock is usually free, so first try without the cost of a savepoint.
    while not found:
        if monotonic() >= deadline:
            raise Busy(_HELD)
        try:
            found = tx.row(_LOCK, waits)
        except (Busy, TooSlow):  # The wait counts toward a statement_timeout too.
            tx.run("ROLLBACK TO waiting; RELEASE waiting")
            service.database.cut_off_frozen(tx)
    position, has_tombstones, has_aliases, awaits_targets, counters = found
    return Head(position, has_tombstones, has_aliases, awaits_targets, Counter(counters))


def stored_counters(tx: Statements) -> Counter[str]:
    return Counter(tx.value("SELECT tallies FROM projection_engine.head"))
