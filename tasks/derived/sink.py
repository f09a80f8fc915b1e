"""A derived table as an outbox sink. Each has its own queue and lock, so its failures delay no other table."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from time import sleep

from models.projection.derived import Derived
from models.projection.row import Key
from tasks.db.database import Statements
from tasks.db.errors import Problem
from tasks.derived import choosing, owed, records
from tasks.derived.recomputing import Recomputation
from tasks.outbox import loop, waking
from tasks.outbox import records as paces
from tasks.outbox.policy import Pace, Policy
from tasks.outbox.sink import Destination, Round, Sink
from tasks.projection.outbox import HISTORY
from tasks.runtime.service import Service
from tasks.runtime.wakeups import Work

SOURCES_AT_A_TIME = 2000
_POLICY = Policy(batch_size=SOURCES_AT_A_TIME, first_delay=0.25, last_delay=5, regrow=5)
_GATHER_SECONDS, _POLL_SECONDS, _PASS_ON_SECONDS = 0.02, 0.05, 0.5


def sink_name(name: str) -> str:
    return f"derived table {name}"


def wake_up(name: str) -> Work:
    return waking.wake_up(sink_name(name), name, gathers=True)


def problem(tx: Statements, name: str) -> str | None:
    """Why the table's last round failed, or None."""
    return paces.read(tx, sink_name(name)).problem


def destination(service: Service, derived: Derived) -> Destination:
    name, timing = sink_name(derived.name), service.timing
    sink = Sink(name, partial(_take, derived), _POLICY, owed.DUE, [derived.name, derived.name])
    # A long-lived thread does the work. As tasks, a backlog would queue behind the lanes and finish on one core.
    seconds = timing.task_slice, derived.time_limit
    return Destination(name, derived.name, [sink], *seconds, hold=0, gather=_GATHER_SECONDS, has_status=True)


def _take(derived: Derived, service: Service, pace: Pace) -> Round:
    """The batch is a placeholder that only gives the size. `_send` reads the entries with their rows."""
    if not service.database.value(owed.IS_DUE, [derived.name, derived.name]):
        return Round()
    if cause := records.why_fenced(service, derived, records.of(service.database, derived.name)):
        # Pass the work on to another worker. A backoff would also delay the workers that have the deployed code.
        service.wake([replace(wake_up(derived.name), merge=f"pass on {derived.name}", delay=_PASS_ON_SECONDS)])
        raise Problem(cause)
    return Round(
        [[range(pace.batch_size(_POLICY))]], partial(_send, service.with_short_lock_timeout(), derived), more=True
    )


def _send(service: Service, derived: Derived, batch: Sequence[int]) -> None:
    recomputation = Recomputation(service, derived, lambda tx, bounds: choosing.take(tx, derived, len(batch), bounds))
    if not recomputation.record.paused:
        recomputation.run()


def recompute(service: Service, derived: Derived, source_keys: Collection[Key]) -> None:
    """Recomputes these source rows in this process, even while the table is paused."""
    left = list(source_keys)
    while left:
        work = choosing.Work(
            dict.fromkeys(left[:SOURCES_AT_A_TIME], HISTORY), fresh_tries=set(left[:SOURCES_AT_A_TIME])
        )
        with loop.locked(service, destination(service, derived), wait=True) as session:
            assert session
            done = Recomputation(session, derived, lambda *_: work).run()  # noqa: B023
        left = [key for key in left if key not in done]
    service.wake([wake_up(derived.name)])  # Replaces the tasks that gave up while we held the lock.


def catch_up(service: Service, derived: Derived) -> None:
    """Does the work that is pending now, unless the table is paused. If a worker is doing it, this waits."""
    target, database, started = destination(service, derived), service.database, service.database.value("SELECT now()")
    paces.end_waits(database, target.sinks)
    while not records.require(service, database, derived).paused and owed.any_before(database, derived.name, started):
        if (delivered := loop.one_pass(service, target, target.sinks)) is None:
            sleep(_POLL_SECONDS)
        elif not delivered.more and (pace := paces.read(database, target.name)).failures:
            if pace.failures > 3:
                raise Problem(
                    f"the derived table {derived.name} keeps failing, so the workers will retry it: {pace.problem}"
                )
            sleep(pace.wait)
    waking.wake_due(service, [target])
