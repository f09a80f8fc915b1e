"""Retrying a key: refold it up to its lane's checkpoint, and release it if it is parked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic

from models.events.keys import digest_of
from models.projection.projector import Projector
from tasks.db import bisection
from tasks.db.database import Transaction
from tasks.journal import entries, tombstones
from tasks.projection import checkpoints, discards, parked_keys, parking, reconcile, watermarks
from tasks.projection.checkpoints import Lane
from tasks.projection.fold_watchdog import Watchdog, idle_limit
from tasks.projection.from_scratch import Refold
from tasks.projection.history import Causes
from tasks.projection.parking import Failure
from tasks.runtime.manifest import Feeder
from tasks.runtime.service import Service
from tasks.runtime.wakeups import retry_parked


@dataclass(frozen=True)
class Attempt:
    outcome: str  # released, mended, unchanged or failed
    rows_changed: int = 0
    error: str | None = None


def retry_due(service: Service, projector: Projector) -> None:
    service, slice_ends = service.with_short_lock_timeout(), monotonic() + service.timing.task_slice
    for tried, key in enumerate(parked_keys.due(service.database, projector)):
        if tried and monotonic() > slice_ends:
            return service.wake([retry_parked(projector.name)])
        with service.exclusively(_name(projector, key), idle=idle_limit(service, projector)) as alone:
            if not alone:
                continue
            if parked_keys.due(alone.database, projector, key):
                _attempt(alone, projector, key)
        _wake_if_due_again(service, projector, key)
    return None


def attempt(service: Service, projector: Projector, key: str) -> Attempt:
    """Retry the key now, whether or not a retry is due."""
    with service.exclusively(_name(projector, key), wait=True, idle=idle_limit(service, projector)) as alone:
        assert alone
        tried = _attempt(alone, projector, key)
    _wake_if_due_again(service, projector, key)
    return tried


def _wake_if_due_again(service: Service, projector: Projector, key: str) -> None:
    """Check again after releasing the key's lock, because a task that found it held has given up."""
    if parked_keys.due(service.database, projector, key) and not tombstones.erased(service.database, [key]):
        service.wake([retry_parked(projector.name)])


def _name(projector: Projector, key: str) -> str:
    return f"retry {projector.name} {digest_of(key).hex()}"


def _attempt(service: Service, projector: Projector, key: str) -> Attempt:
    database = service.database
    checkpoints.check_may_write(service, database, projector)
    watchdog = Watchdog(service, projector, database, _name(projector, key))
    if parked := parked_keys.of_keys(database, projector, [key]).get(key):
        watchdog.suspect = parked.failed_at
    crashed_at = watchdog.crash and watchdog.crash.position
    failure = Failure.crash(key, crashed_at, alone=True) if crashed_at else None
    refold = Refold(service, projector, watchdog)
    with watchdog.running(1):
        if watchdog.isolating and not failure:
            reconcile.blame_crashes_on(database, projector, watchdog, key)
        if projector.tables and not failure:
            refold.fold(database, reconcile.lane_positions(database, projector, [key]))
        with reconcile.locked(service, projector, key, watchdog) as (tx, lane):
            if tombstones.erased(tx, [key]):
                return Attempt("unchanged")
            reflected, changed = parked_keys.of_keys(tx, projector, [key]).get(key, lane).position, 0
            if failure is None and isinstance(projector, Feeder):
                failure, reflected = _resume(tx, lane, projector, key, reflected)
            elif failure is None:
                causes = partial(Causes, service, tx, lane, watchdog)
                failure, reflected, changed = _refold(tx, lane, refold, causes, key, reflected)
            return _conclude(service, tx, lane, key, failure, reflected, changed)


def _refold(
    tx: Transaction, lane: Lane, refold: Refold, causes: Callable[[], Causes], key: str, reflected: int
) -> tuple[Failure | None, int, int]:
    """Refold the key to the checkpoint, or to just before the event that fails.

    Returns the failure, the position that the rows now reflect, and the number of rows changed.
    """
    through, failure = lane.position, None
    watermarks.forget(tx, lane.projector, [key])
    while True:
        refold.fold(tx, {key: through})
        if key not in refold.failures:
            held = entries.of_key(tx, None, key, reflected, through)
            types = lane.projector.event_types or ()
            causes().of_refold(
                {key: (reflected, through)}, (one for one in held if one.refolds or one.event_type in types)
            )
        changed = len(refold.store(tx, {key: reflected}))
        if key not in refold.failures:
            return failure, through, changed
        # Keep the first failure: a shorter refold may fail on an event that a later correction voids.
        failure = failure or refold.failures[key]
        if (through := refold.failures[key].position - 1) <= reflected or lane.projector.time_order:
            return failure, reflected, 0


def _resume(tx: Transaction, lane: Lane, feeder: Feeder, key: str, reflected: int) -> tuple[Failure | None, int]:
    """Hand a feeder the events that it has missed, up to the first that fails."""
    discarded = discards.of_keys(tx, feeder, [key]).get(key, ())
    for page in entries.of_keys(tx, None, {key: (reflected, lane.position)}, placeholders=True):
        kept = [entry for entry in page if entry.position not in discarded]
        for entry, error in bisection.culprits(tx, kept, partial(feeder.feed, tx), Exception):
            return Failure.of(key, entry.position, error), entry.position - 1
    return None, lane.position


def _conclude(
    service: Service, tx: Transaction, lane: Lane, key: str, failure: Failure | None, reflected: int, changed: int
) -> Attempt:
    if failure:
        parking.park(service, tx, lane, [(failure, reflected)])
        lane.move(tx, lane.position)
        return Attempt("failed", changed, failure.error)
    outcome = "released" if key in lane.parked else "mended" if changed else "unchanged"
    parking.release(tx, lane, [key])
    if lane.paused:
        tx.after_commit.append(lambda: parking.lift_cap(service, lane.projector))
    return Attempt(outcome, changed)
