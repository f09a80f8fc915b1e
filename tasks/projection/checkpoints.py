"""Lanes' checkpoint rows. Whoever holds one's lock is the only writer of that lane's rows.

Locks are taken in one order: the append lock, then lanes in ascending order, then a projector's own row.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from psycopg2.extras import Json

from models.events.calendar import Calendar
from models.events.keys import lane_of
from models.projection.projector import Projector
from tasks.db.database import Statements, Transaction
from tasks.db.errors import Problem
from tasks.db.prepared import Frequent
from tasks.journal.entries import HEAD
from tasks.projection import columns
from tasks.runtime.service import Service
from tasks.runtime.wakeups import project_lane

_LOCK = Frequent("""
    SELECT lane, lanes, position, tallies FROM projection_engine.checkpoints
    WHERE projector = %s AND lane = %s %% lanes FOR UPDATE
""")
_TRY_LOCK = Frequent(f"{_LOCK} SKIP LOCKED")
# A statement of its own, so that it sees all that was committed before the lock was granted.
_SURROUNDINGS = Frequent(f"""
    SELECT {HEAD}, barrier, paused, rebuild_owed IS NOT NULL, history_through,
           version, columns, study_timezone, day_starts_at,
           ARRAY(SELECT ordering_key FROM projection_engine.parked WHERE projector = name)
    FROM projection_engine.projectors, projection_engine.calendar WHERE name = %s
""")
_MOVE = Frequent("""
    UPDATE projection_engine.checkpoints
    SET position = %s, caught_up = caught_up OR %s, tallies = %s, updated_at = now() WHERE projector = %s AND lane = %s
""")
_LOCK_ALL = """
    SELECT lanes, position, caught_up, tallies FROM projection_engine.checkpoints
    WHERE projector = %s ORDER BY lane FOR UPDATE
"""
_EDITION = """
    SELECT version, columns, study_timezone, day_starts_at
    FROM projection_engine.projectors, projection_engine.calendar WHERE name = %s
"""
_BEHIND = f"""
    SELECT lane FROM projection_engine.checkpoints JOIN projection_engine.projectors ON name = projector
    WHERE name = %s AND paused IS NULL AND position < {HEAD}
"""
_POSITIONS = "SELECT position FROM projection_engine.checkpoints WHERE projector = %s ORDER BY lane"
_PARKED = "SELECT ordering_key FROM projection_engine.parked WHERE projector = %s"


class Fenced(Problem):
    """This process may not write: its projector's version or columns, or its calendar, are not the database's."""


@dataclass
class Lane:
    """A locked lane, and what its holder must know."""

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

    def holds(self, ordering_key: str) -> bool:
        return lane_of(ordering_key, self.lanes) == self.number

    def move(self, tx: Transaction, position: int) -> None:
        """In the transaction that wrote the rows, which is what makes each event count exactly once."""
        tx.run(_MOVE, [position, position >= self.head, Json(self.counters), self.projector.name, self.number])
        self.position = position


def try_lock(service: Service, tx: Transaction, projector: Projector, slot: int, *, wait: bool = False) -> Lane | None:
    locked = tx.row(_LOCK if wait else _TRY_LOCK, [projector.name, slot])
    if locked is None:
        return None
    number, lanes, position, counters = locked
    *state, version, kept, timezone, day_starts_at, parked = tx.row(_SURROUNDINGS, [projector.name])
    fenced = _why_fenced(service, projector, version, kept, Calendar(timezone, day_starts_at))
    head, barrier, paused, owed, history = state
    return Lane(
        projector, number, lanes, position, Counter(counters), head, barrier, paused, owed, history, fenced, set(parked)
    )


def lock(service: Service, tx: Transaction, projector: Projector, slot: int) -> Lane:
    """Wait for the lane. Tasks that find it locked meanwhile leave, so it is woken afterwards."""
    with _waiting_for_a_batch(service, tx):
        while (lane := try_lock(service, tx, projector, slot, wait=True)) is None:  # The lanes were just replaced.
            check_known(tx, projector.name)
    service.wake_after(tx, project_lane(projector.name, lane.number))
    return lane


def lock_all(service: Service, tx: Transaction, name: str) -> list[tuple[int, int, bool, dict[str, float]]]:
    """Each lane's `lanes`, `position`, `caught_up` and counters."""
    with _waiting_for_a_batch(service, tx):
        while not (lanes := tx.rows(_LOCK_ALL, [name])) or len(lanes) != lanes[0][0]:
            check_known(tx, name)
    if name in service.registry.projectors:
        service.wake_after(tx, *(project_lane(name, lane) for lane in range(len(lanes))))
    return lanes


@contextmanager
def _waiting_for_a_batch(service: Service, tx: Transaction) -> Iterator[None]:
    """A lane is normally held for a whole batch, so it is waited for longer than a table."""
    tx.limit_lock_waits(6 * service.database.lock_wait)
    yield
    tx.limit_lock_waits(service.database.lock_wait)


def of_lanes(tx: Statements, projector: Projector) -> list[int]:
    """Each lane's position. Empty if the database does not know the projector."""
    return tx.values(_POSITIONS, [projector.name])


def wake_behind(service: Service, projector: Projector, *, insist: bool = True) -> None:
    """Wake the lanes that are short of the head, unless the projector is paused. For `insist`, see `Work`."""
    behind = service.database.values(_BEHIND, [projector.name])
    service.wake([project_lane(projector.name, lane, insist=insist) for lane in behind])


def parked_keys(tx: Statements, projector: Projector) -> list[str]:
    return tx.values(_PARKED, [projector.name])


def check_may_write(service: Service, tx: Statements, projector: Projector) -> None:
    """An early check that saves useless work. The binding one is made when the lane is locked."""
    check_known(tx, projector.name)
    version, kept, *calendar = tx.row(_EDITION, [projector.name])
    if reason := _why_fenced(service, projector, version, kept, Calendar(*calendar)):
        raise Fenced(reason)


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
