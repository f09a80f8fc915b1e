"""Lanes' checkpoint rows. Whoever holds one's lock is the only writer of that lane's rows.

Locks are taken in one order: the append lock, then lanes in ascending order, then a projector's own row.
"""

from collections import Counter
from dataclasses import dataclass

from psycopg2.extras import Json

from models.calendar import Calendar
from models.keys import lane_of
from models.projector import Projector
from tasks.database import Statements, Transaction
from tasks.errors import Problem
from tasks.service import Service
from tasks.work import project_lane

_LOCK = """
    SELECT lane, lanes, position, tallies FROM projection_engine.checkpoints
    WHERE projector = %s AND lane = %s %% lanes FOR UPDATE
"""
# A statement of its own, so that it sees all that was committed before the lock was granted.
_SURROUNDINGS = """
    SELECT head.position, barrier, paused, version, study_timezone, day_starts_at,
           ARRAY(SELECT ordering_key FROM projection_engine.parked WHERE projector = name)
    FROM projection_engine.projectors, projection_engine.head, projection_engine.calendar WHERE name = %s
"""
_MOVE = """
    UPDATE projection_engine.checkpoints
    SET position = %s, caught_up = caught_up OR %s, tallies = %s, updated_at = now() WHERE projector = %s AND lane = %s
"""
_LOCK_ALL = """
    SELECT lanes, position, caught_up, tallies FROM projection_engine.checkpoints
    WHERE projector = %s ORDER BY lane FOR UPDATE
"""
_EDITION = """
    SELECT version, study_timezone, day_starts_at FROM projection_engine.projectors, projection_engine.calendar
    WHERE name = %s
"""
_IS_KNOWN = "SELECT EXISTS (SELECT FROM projection_engine.checkpoints WHERE projector = %s)"


class ShutOut(Problem):
    """This process has another version of a projector, or another calendar, than the tables."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"this process is shut out: {self.reason}"


@dataclass
class Lane:
    """A locked lane, and what its holder must know."""

    projector: Projector
    number: int
    lanes: int
    position: int
    tallies: Counter[str]
    head: int
    barrier: int | None
    paused: str | None
    shut_out: str | None  # Why this process may not write the lane.
    parked: set[str]

    def holds(self, ordering_key: str) -> bool:
        return lane_of(ordering_key, self.lanes) == self.number

    def move(self, tx: Transaction, position: int) -> None:
        """In the transaction that wrote the rows, which is what makes each event count exactly once."""
        tx.run(_MOVE, [position, position >= self.head, Json(self.tallies), self.projector.name, self.number])
        self.position = position


def try_lock(service: Service, tx: Transaction, projector: Projector, slot: int, *, wait: bool = False) -> Lane | None:
    locked = tx.row(_LOCK if wait else f"{_LOCK} SKIP LOCKED", [projector.name, slot])
    if locked is None:
        return None
    number, lanes, position, tallies = locked
    head, barrier, paused, version, timezone, day_starts_at, parked = tx.row(_SURROUNDINGS, [projector.name])
    shut_out = _disagreement(service, projector, version, Calendar(timezone, day_starts_at))
    return Lane(projector, number, lanes, position, Counter(tallies), head, barrier, paused, shut_out, set(parked))


def lock(service: Service, tx: Transaction, projector: Projector, slot: int) -> Lane:
    """Wait for the lane. Tasks that find it locked meanwhile leave, so it is woken afterwards."""
    while (lane := try_lock(service, tx, projector, slot, wait=True)) is None:  # The lanes were replaced meanwhile.
        _check_known(tx, projector.name)
    service.wake_after(tx, project_lane(projector.name, lane.number))
    return lane


def lock_all(service: Service, tx: Transaction, name: str) -> list[tuple[int, int, bool, dict[str, float]]]:
    """Each lane's `lanes`, `position`, `caught_up` and `tallies`."""
    while not (lanes := tx.rows(_LOCK_ALL, [name])) or len(lanes) != lanes[0][0]:
        _check_known(tx, name)
    if name in service.registry.projectors:
        service.wake_after(tx, *(project_lane(name, lane) for lane in range(len(lanes))))
    return lanes


def check_may_write(service: Service, tx: Statements, projector: Projector) -> None:
    """An early answer, for work that would be in vain. The one that counts comes with the lock."""
    _check_known(tx, projector.name)
    version, *calendar = tx.row(_EDITION, [projector.name])
    if reason := _disagreement(service, projector, version, Calendar(*calendar)):
        raise ShutOut(reason)


def _check_known(tx: Statements, name: str) -> None:
    if not tx.value(_IS_KNOWN, [name]):
        raise Problem(f"the database does not know the projector {name} yet; run `projections migrate`")


def _disagreement(service: Service, projector: Projector, version: int, calendar: Calendar) -> str | None:
    if projector.version != version:
        return f"it has version {projector.version} of {projector.name}, and the tables are at version {version}"
    if service.settings.calendar != calendar:
        return f"it has {service.settings.calendar}, and the tables have {calendar}"
    return None
