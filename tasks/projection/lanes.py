"""A lane's step: lock its checkpoint, read its next events, apply them and move the checkpoint, in one transaction."""

import logging
from collections.abc import Collection
from contextlib import suppress
from time import monotonic

from models.events.keys import lane_of
from models.events.message import Entry
from models.projection.projector import Projector
from tasks.db.database import Transaction
from tasks.db.errors import Busy, TooSlow
from tasks.journal import append_lock, entries, lookup
from tasks.projection import checkpoints, lane_count, shared_step
from tasks.projection.batch import Batch, PastCap
from tasks.projection.checkpoints import Lane
from tasks.projection.fold_watchdog import Watchdog, idle_limit
from tasks.projection.shared_step import DroppedOut
from tasks.runtime.service import Service
from tasks.runtime.wakeups import ADVANCED, project_lane

log = logging.getLogger(__name__)


def project(service: Service, projector: Projector, slot: int) -> None:
    """Apply one batch of the slot's lane. If more is left, queue another task, so that other lanes are not starved."""
    service = service.with_short_lock_timeout()
    if (lane := _run_batch(service, projector, slot)) is None:
        return
    if lane.position == lane.barrier:
        lane_count.replace_if_due(service, projector)
    # Check again after releasing the lane, because a task that found it locked has given up.
    elif lane.position < entries.head(service.database):
        service.wake([project_lane(projector.name, lane.number)])


def catch_up(service: Service, projector: Projector, keys: Collection[str], position: int) -> None:
    """Bring the keys' lanes to a position, in this process. A lane that is paused or stays locked is skipped."""
    lanes = len(checkpoints.of_lanes(service.database, projector)) or 1
    for slot in {lane_of(key, lanes) for key in keys}:
        reached = -1
        with suppress(Busy):
            while (lane := _step_when_free(service, projector, slot, position)) and reached < lane.position < position:
                reached = lane.position


def _step_when_free(service: Service, projector: Projector, slot: int, position: int) -> Lane | None:
    """Step the lane, waiting for its lock if need be. The holder may be a fenced worker that makes no progress."""
    ends = monotonic() + service.database.lock_wait
    while (lane := _fitting_step(service, projector, slot, share=False)) is None and monotonic() < ends:
        with service.database.transaction() as tx:
            if (held := checkpoints.lock(service, tx, projector, slot)).paused or held.position >= position:
                break
    return lane


def _run_batch(service: Service, projector: Projector, slot: int) -> Lane | None:
    try:
        lane = _fitting_step(service, projector, slot)
        if (
            lane
            and projector.inline
            and 0 < entries.head(service.database) - lane.position <= _size(service, projector)
        ):
            # Block appends during the last batch, so that the next append finds the lane at the head. The previous step
            # has shown that the lane can move, so appends do not wait for a lane that is stuck.
            lane = _fitting_step(service, projector, slot, holding_appends=True)
    except Busy:
        lanes = len(checkpoints.of_lanes(service.database, projector)) or 1
        service.wake([project_lane(projector.name, slot % lanes, delay=service.timing.lane_retry)])
        raise
    return lane


def _size(service: Service, projector: Projector) -> int:
    return min(full := service.batch_size(projector), service.worker.reduced_sizes.get(projector.name, full))


def _fitting_step(
    service: Service, projector: Projector, slot: int, *, holding_appends: bool = False, share: bool = True
) -> Lane | None:
    """A step whose batch is cut until it fits within `statement_timeout` and the cap on parked keys."""
    before = None
    while True:
        size = _size(service, projector)
        try:
            lane = step(service, projector, slot, before, holding_appends=holding_appends, share=share)
        except DroppedOut:
            share = False
            # The other projectors' tasks may have found their lanes locked, and left.
            service.wake(project_lane(one.name, slot) for one in service.worker.projectors if one != projector)
        except PastCap as cap:
            before = cap.position
        except TooSlow as too_slow:
            if size == 1:
                raise
            service.worker.reduced_sizes[projector.name] = size // 2
            log.warning("%s: %s; trying batches of %d events", projector.name, too_slow, size // 2)
        else:
            service.worker.reduced_sizes[projector.name] = size + size // 16 + 1
            return lane


def step(
    service: Service,
    projector: Projector,
    slot: int,
    before: int | None = None,
    *,
    holding_appends: bool = False,
    share: bool = False,
) -> Lane | None:
    """Apply one batch in one transaction. Returns None if the lane is locked or paused."""
    with service.database.transaction(idle=idle_limit(service, projector)) as tx:
        if holding_appends:
            append_lock.lock(service, tx)
        lane, locked = _try_lock(service, tx, projector, slot, share=share and not before)
        if lane is not None and len(locked) > 1 and not lane.is_free:
            raise DroppedOut(projector)
        if lane is None or lane.paused:
            return None
        if lane.fenced:
            raise checkpoints.Fenced(lane.fenced)
        end = min(bound for bound in (lane.head, lane.barrier, before and before - 1) if bound is not None)
        end = min(end, lane.position + _size(service, projector) * lane.lanes)
        if others := [one for one in locked if one is not lane and one.is_free]:
            shared_step.advance(service, tx, [one for one in locked if one.is_free], end)
            service.wake_after(tx, *(project_lane(one.projector.name, one.number) for one in others), ADVANCED)
        elif lane.position < end:
            lane.move(tx, _advance(service, tx, lane, end))
            service.wake_after(tx, ADVANCED)
    return lane


def _try_lock(
    service: Service, tx: Transaction, projector: Projector, slot: int, *, share: bool
) -> tuple[Lane | None, list[Lane]]:
    """The projector's lane, and all the lanes that were locked for a shared step."""
    if not share or not (among := shared_step.sharing_with(service, projector)):
        return checkpoints.try_lock(service, tx, projector, slot), []
    size, backlog = _size(service, projector), shared_step.BACKLOG
    locked = checkpoints.try_lock_with_others(service, tx, projector, slot, among=among, size=size, backlog=backlog)
    return next((one for one in locked if one.projector == projector), None), locked


def _advance(service: Service, tx: Transaction, lane: Lane, end: int) -> int:
    """Apply the next batch, and return the position that it brings the lane to."""
    watchdog = Watchdog(service, lane.projector, tx, lane.name)
    crash, size = watchdog.crash, _size(service, lane.projector)
    to_search = crash.events if crash and watchdog.crashed_outside_folds else 0
    size = min(size, (to_search + 1) // 2 or size)
    page = entries.of_lane(tx, lane.projector.event_types, lane.position, end, size, lane.number, lane.lanes)
    if not page.entries:
        return end
    batch = Batch(service, tx, lane, watchdog)
    batch.end = page.entries[-1].position + 1 if page.full else batch.end
    if crash and crash.position:
        _blame(tx, batch, lane, page.entries, crash.position)
    elif crash and len(page.entries) == 1:
        watchdog.blamed_position = page.entries[0].position
    with watchdog.running(len(page.entries)):
        batch.apply(page.entries)
    watchdog.still_to_search(to_search - len(page.entries))
    return int(min(end, batch.end - 1))


def _blame(tx: Transaction, batch: Batch, lane: Lane, page: list[Entry], position: int) -> None:
    """Park the key whose event was being folded when the last holder crashed. Retries show if it was the cause."""
    key = event.ordering_key if (event := lookup.at(tx, position)) else None
    first = next((entry.position for entry in page if entry.ordering_key == key), None)
    if key is not None and first is not None and key not in lane.parked:
        batch.crashed_on(key, position, first)
        batch.end = min(batch.end, max(first, position) + 1)
