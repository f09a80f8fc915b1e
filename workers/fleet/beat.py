"""Beat's scheduler, which does not depend on its machine's clock agreeing with any other."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from time import monotonic
from typing import Any

from celery import beat

from tasks.db.errors import Outage
from tasks.runtime.wakeups import MERGE_HEADER, Work, sweep
from workers import bootstrap, liveness

_ORIGIN = datetime.now(UTC) - timedelta(seconds=monotonic())


def _steady_now() -> datetime:
    """A time that never goes back. On the wall clock, beat would stall whenever that clock was set back."""
    return _ORIGIN + timedelta(seconds=monotonic())


class Scheduler(beat.Scheduler):
    """The schedule is kept in memory, so beat needs no disk, and a second beat only makes tasks run more often."""

    def Entry(self, **named: Any) -> Any:  # type: ignore[override]
        entry: Any = beat.ScheduleEntry(**named, last_run_at=_steady_now())
        entry.schedule.nowfun = _steady_now
        entry.options = {"headers": {MERGE_HEADER: f"periodic {entry.name}"}}
        return entry

    def apply_async(self, entry: Any, *arguments: Any, **named: Any) -> Any:
        """Send a periodic task, unless its queue has no worker or its previous run is still queued.

        Celery's `expires` would also stop runs from piling up, but workers would drop them all if beat's clock is slow.
        """
        liveness.heartbeat()
        queue = self.app.amqp.router.route({}, entry.task, entry.args, entry.kwargs)["queue"].name
        work = sweep(queue) if entry.task == sweep(queue).task else Work(entry.task, queue)
        work = replace(work, merge=entry.options["headers"][MERGE_HEADER])
        with suppress(Outage):  # Health reports the outage, and the task is sent at its next interval.
            if bootstrap.service().heartbeats.served([queue]) and bootstrap.broker().needed([work]):
                return super().apply_async(entry, *arguments, **named)
        return None
