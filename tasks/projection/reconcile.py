"""The mechanism behind rebuild and verify: fold keys from empty, and compare with the stored rows.

The first pass takes no lock. A key that differs is then compared again, with the events that arrived meanwhile. To
report a difference, the second pass uses a snapshot, so it works on a replica. To repair one, it takes the lane's lock,
so readers see either the key's old rows or its new rows.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime

from models.events.keys import lane_of, slot_of
from models.projection.changes import Change
from models.projection.projector import Projector
from tasks.db import rows
from tasks.db.database import Statements, Transaction
from tasks.journal import entries, lookup, merges, tombstones
from tasks.projection import checkpoints, outbox, parked_keys, parking, watermarks
from tasks.projection.checkpoints import Lane
from tasks.projection.fold_watchdog import Watchdog, idle_limit
from tasks.projection.from_scratch import Refold
from tasks.projection.parking import Failure
from tasks.runtime.service import Service


@dataclass
class Outcome:
    changes: list[Change] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # Keys that an earlier refold parked. They need a retry.
    past_cap: bool = False  # Some failures could not be parked.


def lane_positions(tx: Statements, projector: Projector, keys: Collection[str]) -> dict[str, int]:
    if not (lanes := checkpoints.of_lanes(tx, projector)):
        checkpoints.check_known(tx, projector.name)
    return {key: lanes[lane_of(key, len(lanes))] for key in keys}


def positions(tx: Statements, projector: Projector, keys: Collection[str]) -> dict[str, int]:
    """How far each key's rows reflect the journal. A key whose refold has failed is left out."""
    known = lane_positions(tx, projector, keys)
    for key, parked in parked_keys.of_keys(tx, projector, keys).items():
        known[key] = parked.position
        if parked.failed_at <= parked.position:  # Its rows reflect the event that fails, so they cannot be compared.
            del known[key]
    return known


def yet_to_refold(tx: Statements, projector: Projector, keys: Collection[str]) -> set[str]:
    """The given keys whose rows may date from before a merge, a repair or a redaction."""
    owned = dict.fromkeys(filter(projector.owns, keys), 0)
    return merges.still_merging(tx, owned | positions(tx, projector, owned))


def _settled(tx: Statements, projector: Projector, keys: Collection[str]) -> set[str]:
    """The keys, less those of a merge that the projector has not reached. It will refold them when it gets there."""
    return set(keys) - merges.still_merging(tx, positions(tx, projector, keys))


@contextmanager
def locked(service: Service, projector: Projector, key: str, watchdog: Watchdog) -> Iterator[tuple[Transaction, Lane]]:
    with service.database.transaction(idle=idle_limit(service, projector)) as tx, watchdog.holding(tx):
        lane = checkpoints.lock(service, tx, projector, slot_of(key))
        if lane.fenced:
            raise checkpoints.Fenced(lane.fenced)
        yield tx, lane


def reconcile(
    service: Service, projector: Projector, keys: Collection[str], watchdog: Watchdog, *, repair: bool
) -> Outcome:
    """With `repair`, write the differences, and park any key that fails, leaving its rows as they are."""
    with service.database.transaction(snapshot=True) as snapshot:
        began: datetime = snapshot.value("SELECT now()")
        checkpoints.check_may_write(service, snapshot, projector)
        keys = _settled(snapshot, projector, keys)
        through = positions(snapshot, projector, keys)
        stored = rows.load_owned(snapshot, projector.tables, through)
    refold = Refold(service, projector, watchdog)
    refold.fold(service.database, through)
    outcome = Outcome(skipped=[key for key in keys if key not in through])
    doubtful = {*refold.failures, *refold.compare(stored, through)}
    if doubtful and not repair:
        with (
            service.database.transaction(snapshot=True, idle=idle_limit(service, projector)) as tx,
            watchdog.holding(tx),
        ):
            keys = _settled(tx, projector, doubtful - tombstones.erased(tx, doubtful, began))
            refold.fold(tx, through := positions(tx, projector, keys))
            found = (change for own in refold.differences(tx, through).values() for change in own)
            # A decimal's scale alone, as in 1.5 and 1.50, is not reported.
            outcome.changes = [change for change in found if change.before != change.after]
            outcome.failures = [refold.failures[key] for key in through if key in refold.failures]
    while doubtful and repair:
        with locked(service, projector, next(iter(doubtful)), watchdog) as (tx, lane):
            own = set(filter(lane.holds, doubtful))
            doubtful -= own
            _repair(service, tx, lane, refold, own - tombstones.erased(tx, own, began), outcome)
    return outcome


def _repair(service: Service, tx: Transaction, lane: Lane, refold: Refold, keys: set[str], outcome: Outcome) -> None:
    through = positions(tx, lane.projector, _settled(tx, lane.projector, keys))
    refold.fold(tx, through)
    through = {key: through[key] for key in _settled(tx, lane.projector, through)}  # A merge may have come meanwhile.
    outbox.caused_by(tx, outbox.HISTORY)
    outcome.changes += refold.store(tx, through)
    watermarks.forget(tx, lane.projector, through)
    if failed := [key for key in through if key in refold.failures]:
        outcome.failures += [refold.failures[key] for key in failed]
        surplus = set(parking.past_cap(service, tx, lane, failed))
        outcome.past_cap |= bool(surplus)
        parking.park(service, tx, lane, [(refold.failures[key], through[key]) for key in failed if key not in surplus])
        lane.move(tx, lane.position)


def in_background(
    service: Service, projector: Projector, name: str, groups: Iterable[Sequence[str]], *, repair: bool
) -> list[Outcome]:
    """Reconcile groups of keys, and park any key that kills the process. `service` holds the lock called `name`."""
    watchdog, outcomes = Watchdog(service, projector, service.database, name), []
    if watchdog.crash and watchdog.crash.position:
        _blame(service, projector, watchdog, watchdog.crash.position)
    with watchdog.running(0):
        for keys in ([key] for group in groups for key in group) if watchdog.crashed_outside_folds else groups:
            if watchdog.crashed_outside_folds:
                blame_crashes_on(service.database, projector, watchdog, keys[0])
            outcomes.append(reconcile(service, projector, keys, watchdog, repair=repair))
    return outcomes


def blame_crashes_on(tx: Statements, projector: Projector, watchdog: Watchdog, key: str) -> None:
    """Blame any crash from now on on this key, because the work that follows is on this key alone."""
    watchdog.blamed_position = watchdog.suspect or entries.first_of_key(tx, projector.event_types, key)
    watchdog.pause()


def _blame(service: Service, projector: Projector, watchdog: Watchdog, position: int) -> None:
    """Park the key that was being folded at the last crash. Retries show if it was the cause."""
    if event := lookup.at(service.database, position):
        key = event.ordering_key
        with locked(service, projector, key, watchdog) as (tx, lane):
            for reflected in positions(tx, projector, [key]).values():
                parking.park(service, tx, lane, [(Failure.crash(key, position, alone=False), reflected)])
                lane.move(tx, lane.position)
