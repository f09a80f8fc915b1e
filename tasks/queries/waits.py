"""Waiting until the read models reflect a write, or until it is clear that they will not."""

from collections.abc import Callable
from contextlib import closing, suppress
from datetime import datetime
from math import inf
from time import monotonic, sleep

from tasks.db.errors import Outage, Problem
from tasks.derived import sink
from tasks.inbox import entries as inbox
from tasks.journal import entries
from tasks.journal.append_signal import Tail
from tasks.projection import checkpoints
from tasks.queries.read_your_writes import Holdup, Look, Write, look
from tasks.runtime.service import Service
from tasks.runtime.wakeups import ADVANCED

_POLL_SECONDS = 0.25  # A signal can be lost, and a pause sends none.


class Wait:
    """The wait for a write. The caller does the sleeping, so that a waiting request needs no thread.

    Between checks the caller sleeps for `rest` seconds, and then waits up to `poll` seconds for the signal ADVANCED.

    An operator's wait has `notify`. It continues through an outage, and for as long as any projector can make progress.
    """

    def __init__(
        self, service: Service, write: Write, timeout: float = inf, notify: Callable[[str], object] | None = None
    ) -> None:
        self._service, self._write, self._timeout, self._notify = service, write, timeout, notify
        self._started = self._served_at = self._reported_at = monotonic()
        self._reported: set[str] = set()
        self._applied_by: datetime | None = None
        self.is_late = False

    @property
    def poll(self) -> float:
        return min(_POLL_SECONDS, max(self._started + self._timeout - monotonic(), 0))

    @property
    def rest(self) -> float:
        """This grows with the wait, so that a long wait does not check again at every signal for other writes."""
        return min((monotonic() - self._started) / 10, self.poll)

    def outcome(self) -> Look | None:
        """Check once. Returns None while the wait continues, and a result with holdups if it has given up."""
        self.is_late, timing = not self.poll, self._service.timing
        try:
            found = look(self._service, self._write, explain=self.is_late, applied_by=self._applied_by)
            self._applied_by = found.applied_by
        except Outage as outage:
            if not self._notify:
                raise
            found = Look([Holdup("", str(outage), unserved=True)])
        left, now = found.holdups, monotonic()
        if not all(one.unserved or one.stuck for one in left):
            self._served_at = now
        is_abandoned = self._timeout == inf and now - self._served_at >= timing.command_give_up
        if not left or self.is_late or is_abandoned or (all if self._notify else any)(one.stuck for one in left):
            return found
        if self._notify and now - self._reported_at >= timing.wait_report:
            self._reported_at = now
            self._report_and_wake(left, self._notify)
        return None

    def _report_and_wake(self, left: list[Holdup], notify: Callable[[str], object]) -> None:
        """Report each projector without a worker once, and wake the others in case beat is not running."""
        for one in left:
            if one.unserved and one.projector not in self._reported:
                self._reported.add(one.projector)
                notify(one.reason)
            elif one.projector in self._service.registry.derived:
                self._service.wake([sink.wake_up(one.projector)])
            elif not one.unserved and not one.stuck and one.projector in self._service.registry.projectors:
                with suppress(Outage):
                    checkpoints.wake_behind(self._service, self._service.registry.projector(one.projector))


def wait_for_projectors(
    service: Service,
    timeout: float | None = None,
    notify: Callable[[str], object] = lambda _: None,
    *,
    with_inbox: bool = True,
    makers: frozenset[str] | None = None,
) -> int:
    """Wait until all that is in the inbox and the journal now has been applied, and return the position.

    If the wait gives up, it raises `Problem` with the reasons.
    """
    ends = monotonic() + (inf if timeout is None else timeout)
    if with_inbox and (recorded := inbox.last_id(service.database)):
        _wait_out(service, Wait(service, Write(0, recorded=recorded), ends - monotonic(), notify))
    timeout = max(ends - monotonic(), 0)
    write = Write(entries.head(service.database), rows_only=False, makers=makers)
    return _wait_out(service, Wait(service, write, timeout, notify))


def _wait_out(service: Service, wait: Wait) -> int:
    with closing(Tail(service.broker, ADVANCED.task)) as signals:
        while (found := wait.outcome()) is None:
            sleep(wait.rest)
            signals.wait(wait.poll)
    if found.holdups:
        raise Problem("\n".join(one.reason for one in found.holdups))
    return found.position
