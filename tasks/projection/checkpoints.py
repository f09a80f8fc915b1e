"""Lanes' checkpoint rows. Whoever holds the lock on a checkpoint is the only writer of that lane's rows.

Locks are taken in one order: the append lock, then lanes in ascending order, then the projector's own row.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from models.events.calendar import Calendar
from models.events.keys import lane_of
from models.projection.projector import Projector
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.db.errors import Problem
from tasks.db.prepared import Frequent
from tasks.journal.entries import HEAD
from tasks.projection import columns, projector_state
from tasks.runtime.service import Service
from tasks.runtime.wakeups import project_lane

_OF = "SELECT projector, lane, lanes, position, tallies FROM projection_engine.checkpoints WHERE"
_LOCK = Frequent(f"{_OF} projector = %s AND lane = %s %% lanes FOR UPDATE")
_TRY_LOCK = Frequent(f"{_LOCK} SKIP LOCKED")
_READ = f"{_OF} projector = ANY(%s::text[]) ORDER BY projector, lane"
_TRY_LOCK_BEHIND = Frequent(f"{_OF} projector = ANY(%s::text[]) AND position < {HEAD} FOR UPDATE SKIP LOCKED")
_FREE = "(SELECT name FROM projection_engine.projectors WHERE paused IS NULL AND barrier IS NULL)"
# One statement takes all the locks. With two, tasks that start together would each get one lane, and share nothing.
# A lane that is a little behind is taken too. It catches up in this step, so that the next steps can be shared.
_TRY_LOCK_WITH_OTHERS = Frequent(f"""
    WITH own AS ({_OF} projector = %(name)s AND lane = %(slot)s %% lanes FOR UPDATE SKIP LOCKED)
    TABLE own UNION ALL
    SELECT others.* FROM own, least({HEAD} - own.position, %(size)s::bigint * own.lanes) span, LATERAL (
        {_OF} projector = ANY(%(others)s::text[]) AND lane = own.lane AND lanes = own.lanes AND projector IN {_FREE}
          AND own.projector IN {_FREE} AND span > %(backlog)s::bigint
          AND position >= own.position - 2 * span AND position < own.position + span
        LIMIT ceil(%(served)s::numeric * own.lanes / %(processes)s::int) - 1 FOR UPDATE SKIP LOCKED
    ) others
""")
# This is a separate statement, so that it sees everything that was committed before the lock was granted.
_PROJECTOR_STATE = Frequent(f"""
    SELECT name, {HEAD}, barrier, paused, rebuild_owed IS NOT NULL, history_through,
           version, columns, study_timezone, day_starts_at,
           ARRAY(SELECT ordering_key FROM projection_engine.parked WHERE projector = name)
    FROM projection_engine.projectors, projection_engine.calendar WHERE name = ANY(%s::text[])
""")
_MOVE = Frequent("""
    UPDATE projection_engine.checkpoints stored
    SET position = moved.position, caught_up = caught_up OR at_head, updated_at = now(),
        tallies = coalesce(moved.tallies, stored.tallies)
    FROM jsonb_to_recordset(%s::jsonb) moved (projector text, lane int, position bigint, at_head bool, tallies jsonb)
    WHERE stored.projector = moved.projector AND stored.lane = moved.lane
""")
_LOCK_ALL = """
    SELECT lanes, position, caught_up, tallies FROM projection_engine.checkpoints
    WHERE projector = %s ORDER BY lane FOR UPDATE
"""
_BEHIND = f"""
    SELECT lane FROM projection_engine.checkpoints JOIN projection_engine.projectors ON name = projector
    WHERE name = %s AND paused IS NULL AND position < {HEAD}
"""
# The projector's row is locked too, to see a pause or a new version that came after the statement's snapshot.
_PASS_OVER = Frequent("""
    UPDATE projection_engine.checkpoints SET position = %(through)s, caught_up = true, updated_at = now()
    WHERE lane = 0 AND projector = (
        SELECT name FROM projection_engine.checkpoints JOIN projection_engine.projectors ON name = projector
        WHERE name = %(name)s AND version = %(version)s AND paused IS NULL AND barrier IS NULL
          AND lanes = 1 AND position = %(after)s
        FOR UPDATE OF checkpoints SKIP LOCKED FOR SHARE OF projectors SKIP LOCKED
    )
""")
_POSITIONS = "SELECT position FROM projection_engine.checkpoints WHERE projector = %s ORDER BY lane"
_PARKED = "SELECT ordering_key FROM projection_engine.parked WHERE projector = %s"


class Fenced(Problem):
    """This process may not write, because its projector's version, columns or calendar differ from the database's."""


@dataclass
class Lane:
    """A lane's checkpoint, with the state of its projector that the lock's holder needs."""

    projector: Projector
    number: int
    lanes: int
    position: int
    counters: Counter[str]
    head: int
    barrier: int | None
    paused: str | None
    rebuild_owed: bool
    history_through: int  # The events up to here were stored before the projector was first deployed.
    fenced: str | None  # Why this process may not write the lane.
    parked: set[str]
    numbers: set[int]  # This lane's number, and those of other locked lanes that move together with it.

    @property
    def name(self) -> str:
        return f"lane {self.projector.name} {self.number}"

    @property
    def is_free(self) -> bool:
        """Whether this process may advance the lane all the way to the head."""
        return not (self.paused or self.fenced) and self.barrier is None

    @property
    def is_whole(self) -> bool:
        return len(self.numbers) == self.lanes

    def holds(self, ordering_key: str) -> bool:
        return lane_of(ordering_key, self.lanes) in self.numbers

    def move(self, tx: Transaction, position: int) -> None:
        move(tx, [(self, position)])


def move(tx: Transaction, moves: Sequence[tuple[Lane, int]]) -> None:
    """Move the checkpoints. Doing so in the transaction that wrote the rows makes each event count exactly once."""
    records = []
    for lane, position in moves:
        lane.position = position
        both = {"projector": lane.projector.name, "position": position, "at_head": position >= lane.head}
        records += [
            both | {"lane": one, "tallies": lane.counters if one == lane.number else None} for one in lane.numbers
        ]
    tx.run(_MOVE, [msgspec.json.encode(records).decode()])


def try_lock(service: Service, tx: Transaction, projector: Projector, slot: int, *, wait: bool = False) -> Lane | None:
    found = _lanes(service, tx, [projector], tx.rows(_LOCK if wait else _TRY_LOCK, [projector.name, slot]))
    return found[0] if found else None


def try_lock_behind(service: Service, tx: Transaction, projectors: Sequence[Projector]) -> list[Lane]:
    """Lock the projectors' lanes that are behind the head, skipping any that another transaction holds."""
    return _lanes(service, tx, projectors, tx.rows(_TRY_LOCK_BEHIND, [_names(projectors)]))


def try_lock_with_others(
    service: Service, tx: Transaction, own: Projector, slot: int, *, among: Sequence[Projector], size: int, backlog: int
) -> list[Lane]:
    """Lock a lane and, if it is more than `backlog` behind, lanes of other projectors with its keys and backlog.

    It takes no more than this process's share of the worker's lanes, so that the other processes have work.
    """
    worker, others = service.worker, _names([one for one in among if one != own])
    asked = {"name": own.name, "slot": slot, "others": others, "size": size, "backlog": backlog}
    found = tx.rows(_TRY_LOCK_WITH_OTHERS, asked | {"served": len(worker.projectors), "processes": worker.processes})
    return _lanes(service, tx, among, found)


def read(service: Service, tx: Statements, projectors: Sequence[Projector]) -> list[Lane]:
    """Read all lanes of the projectors, without locking them."""
    return _lanes(service, tx, projectors, tx.rows(_READ, [_names(projectors)]))


def _names(projectors: Sequence[Projector]) -> str:
    return arrays.array(one.name for one in projectors)


def _lanes(service: Service, tx: Statements, projectors: Sequence[Projector], rows: list[Any]) -> list[Lane]:
    """Build the lanes in the projectors' order, so that all transactions lock their tables in the same order."""
    around = {name: rest for name, *rest in tx.rows(_PROJECTOR_STATE, [_names(projectors)])} if rows else {}
    found = []
    for projector in (one for one in projectors if one.name in around):
        head, barrier, paused, owed, history, version, kept, timezone, day_starts_at, parked = around[projector.name]
        fenced = _why_fenced(service, projector, version, kept, Calendar(timezone, day_starts_at))
        state = head, barrier, paused, owed, history, fenced, set(parked)
        found += [
            Lane(projector, number, lanes, position, Counter(counters), *state, {number})
            for name, number, lanes, position, counters in rows
            if name == projector.name
        ]
    return found


def lock(service: Service, tx: Transaction, projector: Projector, slot: int) -> Lane:
    """Wait for the lane's lock. The lane is woken after the commit, because tasks that find it locked give up."""
    with _waiting_for_a_batch(service, tx):
        while (lane := try_lock(service, tx, projector, slot, wait=True)) is None:  # The lanes were just replaced.
            check_known(tx, projector.name)
    service.wake_after(tx, project_lane(projector.name, lane.number))
    return lane


def lock_all(service: Service, tx: Transaction, name: str) -> list[tuple[int, int, bool, dict[str, float]]]:
    """Lock every lane of a projector. Returns each lane's `lanes`, `position`, `caught_up` and counters."""
    with _waiting_for_a_batch(service, tx):
        while not (lanes := tx.rows(_LOCK_ALL, [name])) or len(lanes) != lanes[0][0]:
            check_known(tx, name)
    if name in service.registry.projectors:
        service.wake_after(tx, *(project_lane(name, lane) for lane in range(len(lanes))))
    return lanes


def lock_every_projector(service: Service, tx: Transaction) -> None:
    """Lock all lanes of every projector that the database knows. Inline projectors come first, as in an append."""
    known = projector_state.of_all(tx)
    inline = [name for name, one in service.registry.projectors.items() if one.inline and name in known]
    for name in dict.fromkeys([*inline, *known]):
        lock_all(service, tx, name)


@contextmanager
def _waiting_for_a_batch(service: Service, tx: Transaction) -> Iterator[None]:
    """Allow a longer lock wait than for a table, because a lane is normally held for a whole batch."""
    tx.limit_lock_waits(6 * service.database.lock_wait)
    yield
    tx.limit_lock_waits(service.database.lock_wait)


def of_lanes(tx: Statements, projector: Projector) -> list[int]:
    """Each lane's position. Empty if the database does not know the projector."""
    return tx.values(_POSITIONS, [projector.name])


def wake_behind(service: Service, projector: Projector) -> None:
    """Wake the lanes that are short of the head, unless the projector is paused."""
    behind = service.database.values(_BEHIND, [projector.name])
    service.wake([project_lane(projector.name, lane) for lane in behind])


def pass_over(tx: Transaction, projector: Projector, after: int, through: int) -> bool:
    """Move an inline projector's lane past new events that it ignores. False if it is locked, stopped or behind."""
    asked = {"name": projector.name, "version": projector.version, "after": after, "through": through}
    return bool(tx.run(_PASS_OVER, asked).rowcount)


def parked_keys(tx: Statements, projector: Projector) -> list[str]:
    return tx.values(_PARKED, [projector.name])


def check_may_write(service: Service, tx: Statements, projector: Projector) -> None:
    """Raise `Fenced` early, to save useless work. The binding check is made when the lane is locked."""
    if not (lanes := read(service, tx, [projector])):
        check_known(tx, projector.name)
    elif lanes[0].fenced:
        raise Fenced(lanes[0].fenced)


def check_known(tx: Statements, name: str) -> None:
    if not tx.row(_POSITIONS, [name]):
        raise Problem(f"the database does not know the projector {name} yet; run `projections migrate`")


def _why_fenced(
    service: Service, projector: Projector, version: int, kept: list[str] | None, calendar: Calendar
) -> str | None:
    name, own = projector.name, service.settings.calendar
    if projector.version != version:
        versions = f"{name} is at version {version} in the database, but this process has version {projector.version}"
        if projector.version > version:
            return f"{versions}; start a worker of the new version"
        return f"{versions}; deploy the newer code, or run `projections rebuild {name} --adopt`"
    if own != calendar:
        return f"the database has {calendar}, but this process has {own}; restart it with the database's values"
    return columns.why_fenced(projector, kept)
