"""A lane's step: lock its checkpoint, read its next events, apply them and move the checkpoint, in one transaction."""

from models.folding import Entry
from models.projector import Projector
from tasks import checkpoints, control, entries, head
from tasks.batch import Batch
from tasks.checkpoints import Lane
from tasks.database import Transaction
from tasks.parking import Failure
from tasks.service import Service
from tasks.watch import Death, Watch, idle_limit
from tasks.work import project_lane

_BEHIND = """
    SELECT head.position - checkpoints.position FROM projection_engine.head, projection_engine.checkpoints
    WHERE projector = %s AND lane = %s %% lanes
"""


def project(service: Service, projector: Projector, slot: int) -> None:
    """One batch of the slot's lane. For more it queues up again, so that a busy lane starves no other."""
    if (lane := step(service, projector, slot)) is None:
        return
    if lane.position == lane.barrier:
        control.replace_lanes(service, projector)
    # A task that found the lane locked has left, so the holder looks again once it has let go.
    elif lane.position < entries.head(service.database):
        service.wake([project_lane(projector.name, lane.number)])


def step(service: Service, projector: Projector, slot: int) -> Lane | None:
    """Returns None if the lane is someone else's or may not move."""
    with service.database.transaction(idle=idle_limit(projector)) as tx:
        if projector.inline and 0 < (tx.value(_BEHIND, [projector.name, slot]) or 0) <= service.batch_size(projector):
            head.lock(service, tx)  # Hold appends for the last stretch, so that they find the lane at the head.
        lane = checkpoints.try_lock(service, tx, projector, slot)
        if lane is None or lane.paused:
            return None
        if lane.shut_out:
            raise checkpoints.ShutOut(lane.shut_out)
        end = lane.head if lane.barrier is None else lane.barrier
        if lane.position < end:
            lane.move(tx, _advance(service, tx, lane, end))
    return lane


def watch_lane(service: Service, tx: Transaction, lane: Lane) -> Watch:
    return Watch(service, lane.projector, tx, f"lane {lane.projector.name} {lane.number}")


def _advance(service: Service, tx: Transaction, lane: Lane, end: int) -> int:
    """Apply the next batch, and return the position that it brings the lane to."""
    watch = watch_lane(service, tx, lane)
    size = _size_after(watch.death, service.batch_size(lane.projector))
    end = min(end, lane.position + size * lane.lanes)
    page = entries.of_lane(tx, lane.projector.event_types, lane.position, end, size, lane.number, lane.lanes)
    if not page.entries:
        return end
    batch = Batch(service, tx, lane, watch)
    batch.end = page.entries[-1].position + 1 if page.full else batch.end
    if watch.death and watch.death.position:
        _blame(tx, batch, lane, page.entries, watch.death.position)
    with watch.running(len(page.entries)):
        batch.apply(page.entries)
    return int(min(end, batch.end - 1))


def _size_after(death: Death | None, size: int) -> int:
    """A careful batch that died between folds was too large."""
    return max(1, death.events // 2) if death and death.careful and death.position is None else size


def _blame(tx: Transaction, batch: Batch, lane: Lane, page: list[Entry], position: int) -> None:
    """Park the key whose event was being folded when the last holder died. Its retries show if it was to blame."""
    key = entries.key_at(tx, position)
    first = next((entry.position for entry in page if entry.ordering_key == key), None)
    if key is not None and first is not None and key not in lane.parked:
        batch.fail(Failure.death(key, position, alone=False), first if lane.projector.time_order else None)
        batch.end = min(batch.end, max(first, position) + 1)
