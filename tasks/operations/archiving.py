"""Archiving old events, for the command and for beat."""

from dataclasses import dataclass
from datetime import timedelta
from math import inf
from time import monotonic

from tasks.audit import actions
from tasks.db.errors import Busy
from tasks.journal import compaction, packing
from tasks.runtime.service import Service
from tasks.runtime.wakeups import MAINTENANCE_QUEUE, Work

_SLICE_SECONDS = 20


@dataclass
class Archived:
    events: int  # Those that this run archived.
    through: int  # The position up to which events are archived.
    bytes_before: int
    bytes_after: int
    finished: bool


@actions.recorded("archive")
def archive(service: Service, days: float, seconds: float = inf) -> Archived:
    """Pack the events that were received over `days` ago. It can be stopped at any point, and run again."""
    events, ends, before = 0, monotonic() + seconds, compaction.size(service.database)
    with service.exclusively("archive", idle=60) as alone:
        if alone is None:
            raise Busy("another process is archiving; run this again when it has ended")
        through = packing.open_up_to(alone.database, timedelta(days=days))
        for moved in packing.pack(alone.database, through):
            events += moved
            if monotonic() > ends:
                return Archived(events, through, before, compaction.size(alone.database), finished=False)
    compaction.compact(service.database)
    return Archived(events, through, before, compaction.size(service.database), finished=True)


def archive_when_due(service: Service) -> None:
    """Archive for a limited time, and queue the rest behind the other maintenance tasks."""
    days = service.settings.archive_after_days
    if days is not None and not archive(service, days, _SLICE_SECONDS).finished:
        service.wake([Work("projections.archive_old_events", MAINTENANCE_QUEUE, merge="archive")])
