"""Inline projectors: the append runs their step itself while their checkpoint is at the head."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from models.folding import Entry
from models.parsing import Parsed
from models.projector import Projector
from tasks import checkpoints
from tasks.batch import Batch, Refusal
from tasks.checkpoints import Lane
from tasks.database import Transaction
from tasks.lanes import watch_lane
from tasks.service import Service

_WITHDRAW = "DELETE FROM projection_engine.journal WHERE position = %s"


def apply(
    service: Service, tx: Transaction, new: Sequence[Parsed], after: int, lanes: Mapping[str, tuple[int, int]]
) -> tuple[set[str], dict[int, str]]:
    """The projectors that have applied the events, and the reason for each refused one, by its index in `new`."""
    ready = [one for name, one in service.registry.projectors.items() if one.inline and lanes.get(name) == (1, after)]
    held = [lane for one in ready if new and (lane := _hold(service, tx, one, after))]
    types = {event_type for lane in held for event_type in lane.projector.event_types or ()}
    entries = [
        Entry(position, parsed.ordering_key, parsed.event_type, parsed.text)
        for position, parsed in enumerate(new, after + 1)
        if parsed.event_type in types
    ]
    # After a death, the search for the event is left to the workers, which can afford to die.
    held = [lane for lane in held if not (entries and watch_lane(service, tx, lane).death)]
    refused = _sift(service, tx, held, entries)
    for lane in held:
        lane.move(tx, after + len(new))
    return {lane.projector.name for lane in held}, {position - after - 1: why for position, why in refused.items()}


def _hold(service: Service, tx: Transaction, projector: Projector, after: int) -> Lane | None:
    lane = checkpoints.try_lock(service, tx, projector, 0, wait=True)
    if lane is None or lane.paused or lane.shut_out:
        return None
    return lane if (lane.lanes, lane.position, lane.barrier) == (1, after, None) else None


def _sift(service: Service, tx: Transaction, held: list[Lane], entries: Sequence[Entry]) -> dict[int, str]:
    """Apply the entries in runs. Only one that is refused alone is rejected, so no verdict rests on a refused event."""
    # Time order writes a run key by key, which would let a later claim take a unique value first.
    singly = any(lane.projector.time_order and table.row.unique for lane in held for table in lane.projector.tables)
    refused: dict[int, str] = {}
    start, size = 0, len(entries)
    while run := entries[start : start + (1 if singly else size)]:
        try:
            with tx.savepoint():
                held[:] = [_advanced(service, tx, lane, run) for lane in held]
            start, size = start + len(run), 2 * len(run)
        except Refusal as refusal:
            if not (size := len(run) // 2):
                refused[run[0].position] = str(refusal)
                tx.run(_WITHDRAW, [run[0].position])
                start, size = start + 1, 1
    return refused


def _advanced(service: Service, tx: Transaction, lane: Lane, run: Sequence[Entry]) -> Lane:
    """A copy, since another projector may yet refuse the run."""
    lane = replace(lane, position=run[0].position - 1, tallies=lane.tallies.copy(), parked=lane.parked.copy())
    types = lane.projector.event_types or ()
    if own := [entry for entry in run if entry.event_type in types]:
        watch = watch_lane(service, tx, lane)
        with watch.running(len(own)):
            Batch(service, tx, lane, watch, appending=True).apply(own)
    return lane
