"""A derived table as a sink of the outbox. It has a queue and a lock of its own, so its trouble holds up no other."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from time import sleep

from models.projection.derived import Derived
from models.projection.row import Key
from tasks.db.database import Statements
from tasks.db.errors import Problem
from tasks.derived import owed, records, taking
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
    """Why its last round failed."""
    return paces.read(tx, sink_name(name)).problem


def destination(service: Service, derived: Derived) -> Destination:
    name, timing = sink_name(derived.name), service.timing
    sink = Sink(name, partial(_take, derived), _POLICY, owed.DUE, [derived.name, derived.name])
    # In a thread that stays. As tasks, a backlog would queue behind the lanes, and be left to one core at the end.
    seconds = timing.task_slice, derived.time_limit
    return Destination(name, derived.name, [sink], *seconds, hold=0, gather=_GATHER_SECONDS, has_status=True)


def _take(derived: Derived, service: Service, pace: Pace) -> Round:
    """The batch stands for its size. The entries are read with their rows, in the call."""
    if not service.database.value(owed.IS_DUE, [derived.name, derived.name]):
        return Round()
    if cause := records.why_fenced(service, derived, records.of(service.database, derived.name)):
        # No backoff, which would also hold up the workers that have the deployed code. One of those may be next.
        service.wake([replace(wake_up(derived.name), merge=f"pass on {derived.name}", delay=_PASS_ON_SECONDS)])
        raise Problem(cause)
    return Round(
        [[range(pace.batch_size(_POLICY))]], partial(_send, service.with_short_lock_timeout(), derived), more=True
    )


def _send(service: Service, derived: Derived, batch: Sequence[int]) -> None:
    recomputation = Recomputation(service, derived, lambda tx, bounds: taking.take(tx, derived, len(batch), bounds))
    if not recomputation.record.paused:
        recomputation.run()


def recompute(service: Service, derived: Derived, source_keys: Collection[Key]) -> None:
    """For an operator: from this process, and even during a pause."""
    left = list(source_keys)
    while left:
        work = taking.Work(dict.fromkeys(left[:SOURCES_AT_A_TIME], HISTORY), forgiven=set(left[:SOURCES_AT_A_TIME]))
        with loop.locked(service, destination(service, derived), wait=True) as alone:
            assert alone
            done = Recomputation(alone, derived, lambda *_: work).run()  # noqa: B023
        left = [key for key in left if key not in done]
    service.wake([wake_up(derived.name)])  # In place of the tasks that found the lock held.


def catch_up(service: Service, derived: Derived) -> None:
    """Do what is owed now, unless the table is paused. A worker that is at it already is left to it."""
    own, database, started = destination(service, derived), service.database, service.database.value("SELECT now()")
    paces.end_waits(database, own.sinks)
    while not records.require(service, database, derived).paused and owed.any_before(database, derived.name, started):
        if (delivered := loop.one_pass(service, own, own.sinks)) is None:
            sleep(_POLL_SECONDS)
        elif not delivered.more and (pace := paces.read(database, own.name)).failures:
            if pace.failures > 3:
                raise Problem(f"the derived table {derived.name} is left to the workers, as it fails: {pace.problem}")
            sleep(pace.wait)
    waking.wake_due(service, [own])
