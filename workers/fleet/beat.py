"""Beat's scheduler, which does not depend on its machine's clock agreeing with any other."""

from datetime import UTC, datetime, timedelta
from time import monotonic
from typing import Any

from celery import beat

from tasks.monitoring.queues import is_queued
from workers import bootstrap, liveness

_HEADER = "projections_periodic"
_ORIGIN = datetime.now(UTC) - timedelta(seconds=monotonic())


def _steady_now() -> datetime:
    """By the wall clock, beat would stand still for as long as that clock is set back."""
    return _ORIGIN + timedelta(seconds=monotonic())


class Scheduler(beat.Scheduler):
    """The schedule is kept in memory, so beat needs no disk, and a second beat only makes tasks run more often."""

    def Entry(self, **named: Any) -> Any:  # type: ignore[override]
        entry: Any = beat.ScheduleEntry(**named, last_run_at=_steady_now())
        entry.schedule.nowfun = _steady_now
        entry.options = {"headers": {_HEADER: f"<periodic {entry.name}>"}}
        return entry

    def apply_async(self, entry: Any, *arguments: Any, **named: Any) -> Any:
        """A task is not sent while its last run still waits, so runs do not pile up behind a missing worker.

        Celery's `expires` would have a worker compare beat's clock with its own, and drop every run if beat's is slow.
        """
        liveness.heartbeat()
        queue = self.app.amqp.router.route({}, entry.task, entry.args, entry.kwargs)["queue"].name
        if is_queued(bootstrap.service().broker, queue, entry.options["headers"][_HEADER]):
            return None
        return super().apply_async(entry, *arguments, **named)
