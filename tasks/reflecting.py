"""Whether the read models reflect a client's write yet. One look; the waiting is the caller's."""

from dataclasses import dataclass

from tasks import entries, waiting
from tasks.service import Service
from tasks.waiting import Holdup

_EVENT = "SELECT position, ordering_key FROM projection_engine.journal WHERE event_id = %s"


@dataclass(frozen=True)
class Write:
    """A position, for one ordering key or for all; or an event, which names both once it has arrived."""

    position: int
    ordering_key: str | None = None
    event_id: str | None = None


def look(service: Service, write: Write, *, explain: bool = False) -> tuple[int | None, list[Holdup]]:
    """The write's position, if it is in the journal, and what holds it up. `explain` also asks after the workers."""
    position, key = write.position, write.ordering_key
    if write.event_id is not None:
        if (found := service.database.row(_EVENT, [write.event_id])) is None:
            return None, [Holdup("", f"the event {write.event_id!a} has not arrived, or it was rejected")]
        position, key = found
    elif position > (head := entries.head(service.database)):
        return None, [Holdup("", f"there is no position {position} yet; the journal's head is at {head}")]
    if key is None:
        keeping_rows = {projector.name for projector in service.registry.with_rows()}
        return position, [one for one in waiting.holdups(service, position) if one.projector in keeping_rows]
    holdups = waiting.holdups_of_key(service, key, position)
    if holdups and explain:
        unserved = {one.projector: one for one in reversed(waiting.holdups(service, position)) if one.unserved}
        holdups = [one if one.stuck else unserved.get(one.projector, one) for one in holdups]
    return position, holdups
