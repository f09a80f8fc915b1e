"""Polling for new inbox entries, which a worker's runner does between its steps.

The app's commit cannot signal them: NOTIFY would take a lock that all commits share, and PgBouncer cannot LISTEN.
"""

import logging
from contextlib import suppress
from math import inf
from time import monotonic

from redis import RedisError

from tasks.broker import troubles
from tasks.db.errors import Outage, Problem
from tasks.inbox.moving import Mover
from tasks.projection.background import TaskFailed, reported
from tasks.runtime.service import Service

log = logging.getLogger(__name__)

_LEASE = "projections:inbox"


class Poller:
    """Polls while it holds a Redis lease. The lease only saves work, so without Redis every runner polls."""

    def __init__(self, service: Service, name: str) -> None:
        self._service, self._name, self._mover = service, name.encode(), Mover(service)
        self._error: Exception | None = None
        self._is_reported = True  # A previous process may have left a `Trouble` to clear.
        self._rewind_at = 0.0
        self.due_at = inf  # By the monotonic clock.

    def poll_if_due(self) -> None:
        if (now := monotonic()) < self.due_at:
            return
        timing, mover = self._service.timing, self._mover
        if now >= self._rewind_at:  # The cursor would miss entries restored from a dump, which have old xids.
            self._rewind_at = now + self._service.settings.flush_interval_seconds
            mover.rewind()
        try:
            more, self._error = mover.move(), None
        except Exception as error:
            self._error = error if mover.cursor.ever_used or not isinstance(error, Outage) else None
            self.due_at = monotonic() + timing.waiting_retry
        else:
            self.due_at = now if more else now + (timing.inbox_poll if mover.cursor.ever_used else timing.runner_tick)

    def renew(self, *, with_redis: bool) -> None:
        """Report any failure, and renew the lease. A failing runner lets it expire, since newer code may succeed."""
        waiting = self._mover.waiting  # No count is given, or every tick would log a new line.
        failure = self._error or (Problem(f"events must wait, the first because {waiting}") if waiting else None)
        if failure or (self._is_reported and with_redis):
            self._report(failure)
        if with_redis and not failure and not self._take_lease():
            self.due_at = inf
        elif self.due_at == inf:
            self.due_at = 0

    def release(self) -> None:
        with suppress(RedisError):
            if self.due_at < inf:
                self._service.broker.delete(_LEASE)

    def _take_lease(self) -> bool:
        broker, milliseconds = self._service.broker, round(self._service.timing.runner_lease * 1000)
        with suppress(RedisError):
            if broker.get(_LEASE) not in (None, self._name):
                return False
            broker.set(_LEASE, self._name, px=milliseconds)
        return True

    def _report(self, failure: Exception | None) -> None:
        self._is_reported = failure is not None
        try:
            with reported(self._service, troubles.INBOX, troubles.INBOX, None):
                if failure:
                    raise failure
        except TaskFailed:
            log.exception("The inbox's events could not be moved")
