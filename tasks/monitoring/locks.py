"""The locks that hold up the service's work, and the sessions that hold them.

The service waits for a lock only briefly, so its waiting sessions are seldom visible. This module looks for holders.
PostgreSQL does not list row locks, so they are inferred from a transaction id and a weak lock on the table.
"""

from collections.abc import Iterator
from contextlib import suppress
from time import monotonic, sleep

from tasks.db import held_locks
from tasks.db.database import Database
from tasks.db.errors import Busy
from tasks.db.held_locks import BLOCKING_WRITES, MODES, ROW_MODES, Lock
from tasks.projection import lane_state
from tasks.projection.lane_state import LaneState
from tasks.runtime.extension import Finding, Report, Verdict
from tasks.runtime.service import Service

WATCH_SECONDS = 1  # If this role cannot see a transaction's age, its lock must last this long to be reported.
# By table, how long the service's own sessions may hold row locks unreported. A slow fold holds its checkpoint.
OWN_SECONDS = {"head": 10, "checkpoints": 60}
MOST_NAMED = 5


def report(service: Service) -> Report:
    """Uses the spare connection, so it works even if every connection of the pool is waiting for a lock."""
    database, least_age = service.database.spare, service.timing.lock_held
    owners = {
        name: writer.name
        for writer in service.registry.writers()
        for name in (
            *(table.name for table in writer.tables),
            *writer.views,
            *(one.name for one in service.registry.rollups_of(writer)),
        )
    }
    found = held_locks.on_tables(database, owners)
    blocking = [lock for lock in found if _may_block(lock, found)]
    if not (lasting := _lasting(database, blocking, list(owners), least_age)):
        return Report()
    checkpoints = _checkpoints(database, least_age)
    findings: dict[str, list[Finding]] = {}
    for lock in _strongest(lasting):
        findings.setdefault(lock.holder.transaction, []).append(_finding(lock, found, checkpoints, owners))
    return Report(list(_capped(findings)))


def _may_block(lock: Lock, found: list[Lock]) -> bool:
    if lock.holder.is_autovacuum:  # Autovacuum cancels itself when another session waits.
        return False
    if lock.mode in BLOCKING_WRITES:
        return True
    if not (lock.mode in ROW_MODES and lock.granted and lock.xids):
        return False
    if lock.holder.is_ours:
        limit = OWN_SECONDS.get(lock.table) if lock.of_engine else None
        return limit is not None and not lock.waits_for and (lock.seconds or 0) >= limit
    return not lock.of_engine or lock.table in OWN_SECONDS or _is_waited_for(lock, found)


def _is_waited_for(lock: Lock, found: list[Lock]) -> bool:
    return any(one.holder.is_ours and lock.holder.pid in one.waits_for and one.table == lock.table for one in found)


def _lasting(database: Database, locks: list[Lock], names: list[str], least_age: float) -> list[Lock]:
    hidden, ends = [lock for lock in locks if lock.seconds is None], monotonic() + WATCH_SECONDS
    while hidden and monotonic() < ends:
        sleep(WATCH_SECONDS / 10)
        still = {(lock.holder.transaction, lock.table, lock.mode) for lock in held_locks.on_tables(database, names)}
        hidden = [lock for lock in hidden if (lock.holder.transaction, lock.table, lock.mode) in still]
    return [lock for lock in locks if lock.seconds is not None and lock.seconds >= least_age] + hidden


def _strongest(locks: list[Lock]) -> list[Lock]:
    """The strongest lock of each transaction on each table."""
    weakest_first = sorted(locks, key=lambda lock: MODES.index(lock.mode))
    return list({(lock.holder.transaction, lock.qualified): lock for lock in weakest_first}.values())[::-1]


def _checkpoints(database: Database, stalled_after: float) -> list[LaneState]:
    with suppress(Busy), database.transaction(by_key=False, lock_wait=0.05) as tx:
        return lane_state.of_all(tx, stalled_after)
    return []


def _finding(lock: Lock, found: list[Lock], checkpoints: list[LaneState], owners: dict[str, str]) -> Finding:
    """The public wording leaves out the session's user and application name."""
    verdict, what, effect = _effect(lock, found, checkpoints, owners)
    ahead = {f"; ahead is {one.holder}" for one in found if not lock.granted and one.holder.pid in lock.waits_for}
    words = lock.describe(what, "another session") + effect
    return Finding(verdict, words, lock.describe(what) + effect + "".join(ahead))


def _effect(
    lock: Lock, found: list[Lock], checkpoints: list[LaneState], owners: dict[str, str]
) -> tuple[Verdict, str, str]:
    """The verdict, a phrase for what is locked (empty for a whole table), and a phrase for the consequence."""
    if lock.mode in BLOCKING_WRITES:
        return "degraded", "", f", which blocks {'reads and writes' if lock.mode == MODES[-1] else 'writes'}"
    rows = f"row locks in {lock.qualified}"
    if lock.of_engine and lock.table == "head":
        return "degraded", f"the append lock, the row of {lock.qualified}", ", so no event gets in"
    if lock.of_engine:
        lanes = [f"{one.projector} lane {one.number}" for one in checkpoints if one.locked_by in lock.xids]
        return "degraded", f"{rows} ({', '.join(lanes)})" if lanes and lock.table == "checkpoints" else rows, ""
    owner, rows = owners[lock.table], f"{rows}, as its {lock.mode} lock on the table suggests"
    if _is_waited_for(lock, found):
        return "degraded", rows, f", and {owner} is waiting for it"
    if any(one.projector == owner and one.stalled for one in checkpoints):
        return "degraded", rows, f", and a lane of {owner} is not moving"
    return "healthy", rows, f"; {owner} will wait if it needs one of those rows"


def _capped(by_transaction: dict[str, list[Finding]]) -> Iterator[Finding]:
    """At most `MOST_NAMED` findings per transaction and a count of the rest, since one may lock every table."""
    for findings in by_transaction.values():
        findings.sort(key=lambda finding: finding.verdict == "healthy")
        yield from findings[:MOST_NAMED]
        if more := findings[MOST_NAMED:]:
            words = f"the same session has locks on {len(more)} more of the service's tables and views"
            yield Finding(more[0].verdict, words)
