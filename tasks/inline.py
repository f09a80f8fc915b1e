"""Inline projectors: the append runs their step itself while their checkpoint is at the head."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from models.folding import Entry
from models.parsing import Parsed
from models.projector import Projector
from tasks import checkpoints
from tasks.batch import Batch
from tasks.database import Transaction
from tasks.lanes import watch_lane
from tasks.service import Service

_WITHDRAW = "DELETE FROM projection_engine.journal WHERE position = ANY(%s)"


class _Refusal(Exception):
    """Undoes every inline projector's work, since none may keep an event that one of them refused."""


def apply(
    service: Service, tx: Transaction, new: Sequence[Parsed], after: int, lanes: Mapping[str, tuple[int, int]]
) -> tuple[set[str], dict[int, str]]:
    """The projectors that have applied the events, and the reason for each refused one, by its index in `new`."""
    ready = [one for name, one in service.registry.projectors.items() if one.inline and lanes.get(name) == (1, after)]
    refused: dict[int, str] = {}
    while new and ready:
        known = len(refused)
        with suppress(_Refusal), tx.savepoint():
            return {one.name for one in ready if _step(service, tx, one, new, after, refused)}, refused
        tx.run(_WITHDRAW, [[after + 1 + index for index in list(refused)[known:]]])
    return set(), refused


def _step(
    service: Service, tx: Transaction, projector: Projector, new: Sequence[Parsed], after: int, refused: dict[int, str]
) -> bool:
    lane = checkpoints.try_lock(service, tx, projector, 0, wait=True)
    if lane is None or (lane.lanes, lane.position) != (1, after) or lane.paused or lane.shut_out:
        return False
    if lane.barrier is not None:
        return False
    types = projector.event_types or ()
    entries = [
        Entry(after + 1 + index, parsed.ordering_key, parsed.event_type, parsed.text)
        for index, parsed in enumerate(new)
        if parsed.event_type in types and index not in refused
    ]
    if entries:
        watch = watch_lane(service, tx, lane)
        if watch.death:  # Leave the search for the event to the workers, which can afford to die.
            return False
        batch = Batch(service, tx, lane, watch, appending=True)
        with watch.running(len(entries)):
            batch.apply(entries)
        if batch.refusals:
            refused |= {at - after - 1: f"{projector.name} refused it: {why}" for at, why in batch.refusals.items()}
            raise _Refusal
    lane.move(tx, after + len(new))
    return True
