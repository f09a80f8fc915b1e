"""Trying a key again: refold it up to its lane's checkpoint and release it. Replay is the same, parked or not."""

from dataclasses import dataclass
from time import monotonic

from models.keys import digest_of
from models.projector import Projector
from tasks import checkpoints, entries, parking, refold, time_marks, tombstones
from tasks.checkpoints import Lane
from tasks.database import Statements, Transaction
from tasks.errors import Problem
from tasks.parking import Failure
from tasks.refolding import Refolding, discards
from tasks.registry import Sink
from tasks.service import Service
from tasks.watch import Watch, idle_limit
from tasks.work import SLICE_SECONDS, retry_parked

# At the cap retries go on, so that a passing fault clears; an operator's pause stops them.
_DUE = """
    SELECT ordering_key FROM projection_engine.parked JOIN projection_engine.projectors ON name = projector
    WHERE projector = %(projector)s AND retry_at <= clock_timestamp() AND paused IS DISTINCT FROM 'operator'
      AND (%(key)s IS NULL OR ordering_key = %(key)s)
    ORDER BY retry_at
"""
_PARKED = """
    SELECT parked.position, letter.position
    FROM projection_engine.parked JOIN projection_engine.dead_letters letter ON letter.id = dead_letter_id
    WHERE parked.projector = %s AND parked.ordering_key = %s
"""


@dataclass(frozen=True)
class Attempt:
    outcome: str  # released, mended, unchanged or failed
    rows_changed: int = 0
    error: str | None = None


def due(tx: Statements, projector: Projector, key: str | None = None) -> list[str]:
    return tx.values(_DUE, {"projector": projector.name, "key": key})


def retry_due(service: Service, projector: Projector) -> None:
    slice_ends = monotonic() + SLICE_SECONDS
    for key in due(service.database, projector):
        if monotonic() > slice_ends:
            return service.wake([retry_parked(projector.name)])
        with service.database.transaction(idle=idle_limit(projector)) as tx:
            if tx.claim(_name(projector, key)) and due(tx, projector, key):
                _attempt(service, tx, projector, key)
    return None


def attempt(service: Service, projector: Projector, key: str) -> Attempt:
    """One attempt now, whether or not one is due."""
    with service.database.transaction(idle=idle_limit(projector)) as tx:
        tx.claim(_name(projector, key), wait=True)
        return _attempt(service, tx, projector, key)


def _name(projector: Projector, key: str) -> str:
    return f"retry {projector.name} {digest_of(key).hex()}"


def _attempt(service: Service, claim: Transaction, projector: Projector, key: str) -> Attempt:
    checkpoints.check_may_write(service, claim, projector)
    watch = Watch(service, projector, claim, _name(projector, key))
    _, watch.suspect = claim.row(_PARKED, [projector.name, key]) or (None, None)
    refolding = Refolding(service, projector, watch)
    with watch.running(1):
        failure = None
        if watch.death and watch.death.position:
            failure = Failure.death(key, watch.death.position, alone=True)
        elif projector.tables:
            refolding.fold(claim, refold.lane_positions(claim, projector, [key]))
        with refold.locked(service, projector, key, watch) as (tx, lane):
            if tombstones.erased(tx, [key]):
                return Attempt("unchanged")
            stands_at, _ = tx.row(_PARKED, [projector.name, key]) or (lane.position, None)
            changed = 0
            if failure is None and isinstance(projector, Sink):
                failure, stands_at = _resume(tx, lane, projector, key, stands_at)
            elif failure is None:
                failure, stands_at, changed = _mend(tx, lane, refolding, key, stands_at)
            return _conclude(service, tx, lane, key, failure, stands_at, changed)


def _mend(
    tx: Transaction, lane: Lane, refolding: Refolding, key: str, stands_at: int
) -> tuple[Failure | None, int, int]:
    """Take the rows as far as they go: to the checkpoint, or to just before the event that fails."""
    through, failure = lane.position, None
    time_marks.forget(tx, lane.projector, [key])
    while True:
        refolding.fold(tx, {key: through})
        changed = len(refolding.store(tx, [key]))
        if key not in refolding.failures:
            return failure, through, changed
        failure = refolding.failures[key]
        if (through := failure.position - 1) <= stands_at or lane.projector.time_order:
            return failure, stands_at, 0


def _resume(tx: Transaction, lane: Lane, sink: Sink, key: str, stands_at: int) -> tuple[Failure | None, int]:
    discarded = discards(tx, sink, [key]).get(key, ())
    for page in entries.of_keys(tx, None, {key: (stands_at, lane.position)}):
        for entry in (entry for entry in page if entry.position not in discarded):
            try:
                with tx.savepoint():
                    sink.feed(tx, [entry])
            except Problem:
                raise
            except Exception as error:
                return Failure.of(key, entry.position, error), entry.position - 1
    return None, lane.position


def _conclude(
    service: Service, tx: Transaction, lane: Lane, key: str, failure: Failure | None, stands_at: int, changed: int
) -> Attempt:
    if failure:
        parking.park(service, tx, lane, [(failure, stands_at)])
        lane.move(tx, lane.position)
        return Attempt("failed", changed, failure.error)
    outcome = "released" if key in lane.parked else "mended" if changed else "unchanged"
    parking.release(tx, lane, [key])
    return Attempt(outcome, changed)
