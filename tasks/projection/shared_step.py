"""Stepping several projectors in one transaction, with one read of the journal and one decode of each event.

A shared step recovers from no failure. A projector that fails, is slow or meets a lock **drops out**: the transaction
is rolled back, and the projector's own tasks take over for a while. They can park a key, halve a batch and report why.
"""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from math import inf
from operator import attrgetter
from time import monotonic

from models.events.message import Entry
from models.projection.driver import TimedOut
from models.projection.projector import Projector
from tasks.db.database import Transaction
from tasks.db.errors import Outage
from tasks.journal import entries
from tasks.projection import checkpoints, outbox
from tasks.projection.batch import Batch, Shared
from tasks.projection.checkpoints import Lane
from tasks.projection.fold_watchdog import Watchdog
from tasks.runtime.service import Service

log = logging.getLogger(__name__)

BACKLOG = 2000  # A lane that is more positions than this behind is left to tasks, which work side by side.
_TIME_APART = 20  # A projector stays out for this many times as long as it has held the others up.


class DroppedOut(Exception):
    def __init__(self, projector: Projector) -> None:
        self.projector = projector


def may_share(service: Service, projector: Projector) -> bool:
    return not projector.inline and monotonic() >= service.worker.apart_until.get(projector.name, 0)


def sharing_with(service: Service, projector: Projector) -> list[Projector]:
    """The projectors that may share a task's step with this one, itself included. Empty if it must go alone."""
    # A rollup's lock would be held while the next projector folds.
    able = [
        one for one in service.worker.projectors if may_share(service, one) and not service.registry.rollups_of(one)
    ]
    return able if projector in able and len(able) > 1 else []


def advance(service: Service, tx: Transaction, lanes: Sequence[Lane], end: int, *, in_runner: bool = False) -> None:
    """Apply the next batch to all the lanes. Outside the runner, they have the same number and keep crash markers."""
    projectors, first = {lane.projector for lane in lanes}, lanes[0]
    types = {kind for one in projectors for kind in one.event_types or ()}
    asked = None if any(one.event_types is None for one in projectors) else sorted(types)
    start, size = min(lane.position for lane in lanes), min(map(service.batch_size, projectors))
    page = entries.of_lane(tx, asked, start, end, size, *(() if in_runner else (first.number, first.lanes)))
    end = page.entries[-1].position if page.full and page.entries else end
    shared, reached = Shared(), []
    for lane in lanes:
        started, own = monotonic(), _own(lane, page.entries, any_lane=in_runner)
        try:
            applied = _apply(service, tx, lane, own, shared, in_runner) if own else inf
            if lane is lanes[-1]:  # If this fails, the last projector drops out, whichever was at fault.
                outbox.follow_up(service, tx, shared.changes)
        except (Exception, TimedOut) as error:
            name = lane.projector.name
            service.worker.apart_until[name] = monotonic() + _TIME_APART * (monotonic() - started)
            cause = error if isinstance(error, Outage) else type(error).__name__  # A fold's error may quote an event.
            log.info("%s goes on in tasks of its own for a while: %s", name, cause)
            raise DroppedOut(lane.projector) from None
        reached.append(max(lane.position, int(min(end, applied))))
    checkpoints.move(tx, list(zip(lanes, reached, strict=True)))


def _own(lane: Lane, page: list[Entry], *, any_lane: bool) -> list[Entry]:
    own = page[bisect_right(page, lane.position, key=attrgetter("position")) :]
    if (types := lane.projector.event_types) is not None:
        own = [one for one in own if one.event_type in types or one.refolds]
    return [one for one in own if lane.holds(one.ordering_key)] if any_lane and not lane.is_whole else own


def _apply(service: Service, tx: Transaction, lane: Lane, own: list[Entry], shared: Shared, in_runner: bool) -> float:
    """Apply the lane's entries. Returns the last position reached if slow folds ended the batch early, else inf."""
    if in_runner:
        limit = service.timing.runner_step * (1 + len(own) / 1000)
        tx.deadline, watchdog = monotonic() + limit, Watchdog(service, lane.projector, tx, limit=limit)
    else:
        watchdog = Watchdog(service, lane.projector, tx, lane.name, limit=service.timing.task_slice)
    if watchdog.crash:
        raise ChildProcessError
    with watchdog.running(len(own)):
        (batch := Batch(service, tx, lane, watchdog, shared=shared)).apply(own)
    tx.deadline = inf
    return batch.end - 1
