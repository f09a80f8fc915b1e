"""The loop. In a pass, one process holds a destination's lock, and each sink makes rounds until nothing is due."""

import logging
from collections.abc import Sequence
from concurrent import futures
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import inf
from time import monotonic

from tasks.db.errors import Problem
from tasks.outbox import records
from tasks.outbox.calls import Calls
from tasks.outbox.policy import Outcomes, Pace
from tasks.outbox.sink import Destination, Round, Sink
from tasks.runtime.service import Service

log = logging.getLogger(__name__)


@dataclass
class Delivered:
    count: int = 0
    more: bool = False


def locked(service: Service, destination: Destination, *, wait: bool) -> AbstractContextManager[Service | None]:
    """The lock is also the claim on the work: whatever an earlier holder left in flight, it has given up."""
    pause = service.settings.frozen_after_seconds + destination.silence
    return service.exclusively(destination.name, wait=wait, pause=pause)


def _due(service: Service, destination: Destination) -> list[Sink]:
    waits = records.waits(service.database, destination.sinks)
    return [sink for sink in destination.sinks if waits.get(sink.name, inf if sink.due else 0) <= 0]


def one_pass(
    service: Service, destination: Destination, sinks: Sequence[Sink] = (), *, wait: bool = False
) -> Delivered | None:
    """It starts with these sinks, or else with those that are due. None if another process has the lock."""
    if not (sinks := sinks or _due(service, destination)):
        return Delivered()
    with locked(service, destination, wait=wait) as alone, futures.ThreadPoolExecutor(len(destination.sinks)) as pool:
        if not alone:
            return None
        destination.before(alone)
        started = monotonic()
        latest = {sink.name: pool.submit(_rounds, alone, sink, started + destination.seconds) for sink in sinks}
        earlier = []
        # No other process can serve the sinks that are done, for as long as a slow one keeps the lock.
        while futures.wait(latest.values(), destination.recheck).not_done:
            for sink in _due(alone, destination) if monotonic() - started < destination.longest else ():
                if (last := latest.get(sink.name)) is None or last.done():
                    earlier += [last] if last else []
                    latest[sink.name] = pool.submit(_rounds, alone, sink, monotonic() + destination.seconds)
        count = sum(one.result().count for one in [*earlier, *latest.values()])
        return Delivered(count, destination.after(alone) or any(one.result().more for one in latest.values()))


def _rounds(service: Service, sink: Sink, ends: float) -> Delivered:
    delivered, policy = Delivered(), sink.policy
    while True:
        pace = Pace() if policy.items_wait else records.read(service.database, sink.name)
        if pace.wait:
            return Delivered(delivered.count)
        outcomes = call(sink, taken := sink.take(service, pace))
        delivered = Delivered(delivered.count + taken.settle(outcomes), taken.more)
        if not policy.items_wait and _backs_off(service, sink, pace, outcomes):
            return Delivered(delivered.count)
        if not taken.more or monotonic() > ends:
            return delivered


def call(sink: Sink, taken: Round) -> Outcomes:
    return taken.review(Calls(sink.name, sink.policy, taken.send).run(taken.lines, sink.policy.seconds))


def _backs_off(service: Service, sink: Sink, before: Pace, outcomes: Outcomes) -> bool:
    records.save(service.database, sink.name, before, pace := before.after(sink.policy, outcomes))
    if pace.problem and pace.problem != before.problem:
        log.warning("%s will be tried again: %r", sink.name, pace.problem)
    for _, error in outcomes:
        if error and not isinstance(error, Problem):  # A fault in the code, whose traceback belongs in the log.
            raise error
    return bool(pace.failures)
